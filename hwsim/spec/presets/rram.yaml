# Resistive memory, with the conductance errors that Wan et al. (2022) measured, as AIHWKit 1.1 has them.
version: 1
name: rram
description: RRAM crossbar; 256×256 differential pairs, 8-bit DAC and ADC, programming error and relaxation
evidence: "Documentation only: a published fit of measured devices, in a macro of no particular chip"

array: {compute: analog, rows: 256, cols: 256}

inputs: {format: uint8}
weights: {format: int8, granularity: channel}
zero_points: subtract     # so that an input of 0 drives no current

macro: {mapping: differential}   # one pair for each weight; each tile has a macro of its own
adc: {bits: 8, range: calibrated}
cells:
  model: rram
  g_max: 40               # µS
  programming_error: 1    # the error after a second; a factor on the model's, and 0 switches it off
  drift: 1                # what relaxation adds to that, up to a day
  time: 1                 # seconds since programming
