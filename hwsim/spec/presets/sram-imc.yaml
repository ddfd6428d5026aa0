# A bit-serial, bit-parallel SRAM macro that sums charge: one weight bit a column, one input bit a cycle.
# It is the common scheme of such macros, and no particular chip: fit your own with `hwsim fit`.
version: 1
name: sram-imc
description: bit-serial SRAM macro; 256×64 one-bit cells, 7-bit ADC, 1% capacitor mismatch, read noise
evidence: "Definition only: its mismatch and noise are round figures, not measurements"

array: {compute: analog, rows: 256, cols: 64}

inputs: {format: uint8}
weights: {format: int8, granularity: channel}

macro:
  count: 1                # every tile of every layer is loaded into the same macro
  mapping: twos_complement
  cell_bits: 1
  dac_bits: 1
adc: {bits: 7, range: calibrated}
cells: {mismatch: 0.01}
reads: {noise: 0.15}      # Gaussian, ahead of the ADC, in units of one cell's product
