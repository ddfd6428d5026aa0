# The arithmetic of PyTorch's fbgemm engine, and of its x86 engine on a CPU without VNNI.
# docs/runtimes.md has the formulas, and what does not match.
version: 1
name: fbgemm
description: PyTorch's fbgemm engine; bias, scale and adds in float32
evidence: "Matched runtime: torch 2.13's fbgemm kernels"

array:
  timing: unmodelled      # software: there are no cycles to count

inputs: {format: uint8, symmetric: false}
weights: {format: int8, granularity: channel}
outputs: {format: uint8, symmetric: false, calibration: mse, headroom: 1}
zero_points: subtract

accumulator: {bits: 32, overflow: wrap}
bias:
  position: output
  method: fused           # with one weight scale, a fused multiply-add; with one for each channel, a division

requantize:
  method: float32
  division: float32

elementwise:
  quantize: fused
  add: dequantized
  average: fused
  window_average: quotients
  rescale: dequantized
