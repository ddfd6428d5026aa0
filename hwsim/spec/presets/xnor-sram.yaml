# XNOR-SRAM (Yin, Jiang, Seo and Seok, IEEE JSSC 2020): 256 rows of ±1 products, and an 11-level ADC for each column.
# It is for binary networks, such as digits-bnn. `hwsim fit` replaces its noise with that of your own chip.
version: 1
name: xnor-sram
description: XNOR-SRAM macro; 256×64 binary cells, 11-level ADC from −60 to 60, read noise
evidence: "Documentation only: the published geometry, and the noise that healthy chips of that design show"

array: {compute: analog, rows: 256, cols: 64}

inputs: {format: binary, calibration: minmax}
weights: {format: binary, granularity: channel}

macro:
  count: 1                # every tile of every layer is loaded into the same macro
  mapping: xnor
adc: {levels: 11, low: -60, high: 60}
reads: {noise: 4}         # Gaussian, ahead of the ADC, in units of the sum
