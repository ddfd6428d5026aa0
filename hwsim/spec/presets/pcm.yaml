# Phase-change memory, with the statistical model of Nandakumar et al. (2019) as AIHWKit 1.1 has it.
version: 1
name: pcm
description: PCM crossbar; 512×512 differential pairs, 8-bit DAC and ADC, programming error, drift and 1/f noise
evidence: "Documentation only: a published model of measured devices, in a macro of no particular chip"

array: {compute: analog, rows: 512, cols: 512}

inputs: {format: uint8}
weights: {format: int8, granularity: channel}
zero_points: subtract     # so that an input of 0 drives no current

macro: {mapping: differential}   # one pair for each weight; each tile has a macro of its own
adc: {bits: 8, range: calibrated}
cells:
  model: pcm
  g_max: 25               # µS
  programming_error: 1    # each of these three is a factor on the model's effect; 0 switches it off
  drift: 1
  flicker_noise: 1
  time: 0                 # seconds since programming
  compensate_drift: true
