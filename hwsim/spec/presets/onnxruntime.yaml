# The arithmetic of ONNX Runtime's QLinear operators on x86-64. docs/runtimes.md has the formulas, and what does not match.
version: 1
name: onnxruntime
description: ONNX Runtime's QLinear kernels; integer bias, scale and adds in float32
evidence: "Matched runtime: ONNX Runtime 1.32's CPU kernels on x86-64"

array:
  timing: unmodelled      # software: there are no cycles to count

inputs: {format: uint8, symmetric: false}
weights: {format: int8, granularity: channel}
outputs: {format: uint8, symmetric: false, calibration: mse, headroom: 1}
zero_points: subtract

accumulator: {bits: 32, overflow: wrap}
bias: {position: first, bits: 32}

requantize:
  method: float32
  division: float32

elementwise:
  quantize: divide
  add: fused
  average: float32
  window_average: float32
  rescale: quantizer
