# The arithmetic of PyTorch's qnnpack engine on x86-64. docs/runtimes.md has the formulas, and what does not match.
version: 1
name: qnnpack
description: PyTorch's qnnpack engine; integer bias, float32 scale, adds in integers
evidence: "Matched runtime: torch 2.13's qnnpack kernels on x86-64"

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
  division: reciprocal    # the scale and the bias are multiplied by a float32 reciprocal

elementwise:
  quantize: fused
  add: float32_ratios
  rounding: nearest_away
  average: float32
  window_average: float32
  rescale: dequantized
