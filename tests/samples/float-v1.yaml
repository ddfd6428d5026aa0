version: 1
name: fp16
description: ''
evidence: ''
array:
  rows: 16
  cols: 16
  dataflow: ws
  timing: systolic
  compute: digital
inputs:
  format: fp16
  symmetric: false
  power_of_two: false
  calibration: mse
  percentile: 99.99
  headroom: 1.0
  granularity: tensor
  flush_subnormals: false
  dynamic: false
weights:
  format: fp16
  symmetric: true
  power_of_two: false
  calibration: minmax
  percentile: 99.99
  headroom: 1.0
  granularity: channel
  flush_subnormals: false
outputs:
  format: fp32
  symmetric: true
  power_of_two: false
  calibration: minmax
  percentile: 99.99
  headroom: 2.0
zero_points: fold
product:
  multiplier: null
  drop_bits: 0
  rounding: floor
  bits: null
  format: null
  overflow: saturate
  flush_subnormals: false
tree:
  size: 2
  format: null
  rounding: nearest_even
  overflow: ieee
  flush_subnormals: false
fused:
  alignment_bits: null
  rounding: toward_zero
  normalize: false
  addend: early
  result_bits: null
  result_rounding: nearest_even
partial:
  bits: null
  overflow: saturate
  fraction_bits: null
  rounding: nearest_even
  flush_subnormals: false
  random_bits: 16
  format: null
  terms: null
accumulator:
  bits: null
  overflow: ieee
  fraction_bits: null
  rounding: nearest_even
  flush_subnormals: true
  random_bits: 16
  format: fp16
  nan: quiet
bias:
  position: first
  bits: 64
  method: integer
convolution:
  order: hwc
  channel_block: null
requantize:
  method: multiplier
  division: float64
  rounding: nearest_even
  multiplier_bits: 32
  shift: null
  max_shift: 62
  flush_small_scales: false
  double_rounding: false
  readout_shift: 0
  readout_bits: 64
  readout_rounding: nearest_away
elementwise:
  multiplier_bits: 23
  rounding: nearest_even
  add: multiplier
  rescale: multiplier
  average: multiplier
  window_average: multiplier
  quantize: reciprocal
nonlinear:
  method: float
  allow_float: true
  entries: 513
  interpolate: true
  value_bits: 16
  reciprocal_bits: 32
  multiplier_bits: 23
sparsity:
  pattern: null
  skip: null
cache:
  format: null
  granularity: token
  symmetric: true
  static_values: false
seed: 0
read_seed: 0
layers: {}
