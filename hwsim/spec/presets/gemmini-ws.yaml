# Gemmini (UC Berkeley) in its default configuration, weight-stationary.
# A column adds its 16 products at 20 bits, which they cannot overflow; the accumulator adds the columns' sums.
version: 1
name: gemmini-ws
description: Gemmini, weight-stationary; 20-bit PEs, wrapping 32-bit accumulator, float32 scale
evidence: "Matched RTL: sums, cycles and scaling equal simulations of the mesh, accumulator and scaling unit"

array:
  rows: 16
  cols: 16
  dataflow: ws
  timing: overlapped      # the next weights load while the mesh computes
  burst: 16               # a request to the mesh has 16 rows

inputs: {format: int8, symmetric: true}
weights:
  format: int8
  granularity: tensor     # the readout has one scale
outputs: {format: int8, calibration: mse, headroom: 1}
zero_points: unsupported

partial: {bits: 20, overflow: wrap}
accumulator: {bits: 32, overflow: wrap}
bias: {position: first, bits: 32}

requantize:               # sat8(nearest_even(f32(f32(x) · scale)))
  method: float32
  rounding: nearest_even
