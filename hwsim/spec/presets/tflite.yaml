# The arithmetic of TensorFlow Lite's (LiteRT's) reference kernels, for int8, uint8 and 16x8 models.
version: 1
name: tflite
description: TFLite's integer kernels; zero points, 32-bit multiplier, double rounding
evidence: "Matched runtime: LiteRT 2.4.1's reference kernels"

array:
  timing: unmodelled      # software: there are no cycles to count

inputs: {format: int8, symmetric: false}
weights: {format: int8, granularity: channel}
outputs: {format: int8, symmetric: false, calibration: mse, headroom: 1}
zero_points: subtract

accumulator: {bits: 32, overflow: wrap}
bias: {position: last, bits: 32}

requantize:
  multiplier_bits: 32
  double_rounding: true   # nearest_up to the product's high word, then `rounding` for the rest of the shift
  rounding: nearest_away
  flush_small_scales: true

elementwise:
  add: tflite
  multiply: tflite
  rescale: tflite
  average: tflite_mean
  window_average: tflite_pool
  quantize: tflite

nonlinear:
  method: tflite

layers:
  "kind:linear":          # fully-connected layers round once
    requantize.double_rounding: false
    requantize.rounding: nearest_up

  # The rest is for models that came quantized, by the types of each layer's input and bias.
  "kind:linear/*":
    requantize: {method: float64, rounding: nearest_away}
  "kind:conv/int16":
    inputs.format: int16
    accumulator.bits: 64
    bias.bits: 64
    requantize: {reduced_bits: 16, double_rounding: false, rounding: nearest_up}
  "kind:conv/int16/int32":
    accumulator.bits: 32
    bias.bits: 32
    requantize: {method: multiplier, reduced_bits: null, double_rounding: true, rounding: nearest_away}
  "kind:conv/*/wide":     # an SVDF's weights over time
    weights.format: int16
    accumulator.bits: 32
    bias.bits: 32
    requantize: {method: multiplier, reduced_bits: null, double_rounding: true, rounding: nearest_away}
  "kind:linear/int16":
    inputs.format: int16
    accumulator.bits: 64
    bias.bits: 64
  "kind:matmul/int16":
    inputs.format: int16
    accumulator.bits: 64
    requantize: {reduced_bits: 16, double_rounding: false, rounding: nearest_up}
  "kind:linear/*/batched":
    requantize: {method: multiplier, double_rounding: true, rounding: nearest_away}
  "kind:linear/int16/batched":
    requantize: {reduced_bits: 16, double_rounding: false, rounding: nearest_up}
