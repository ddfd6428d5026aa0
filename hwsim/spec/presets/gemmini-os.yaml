# Gemmini (UC Berkeley) in its default configuration, output-stationary.
# A PE's sum wraps at 20 bits on every step, as the RTL's does. (Gemmini's functional model keeps 32 bits there.)
# Gemmini's software, tiled_matmul_auto in gemmini.h, moves that sum to the accumulator after each tile along k.
# This preset assumes:
# - tiles of 1,024 terms, which the default memories give whenever m and n are both above 112. A narrower product
#   may get longer ones, up to 8,192 terms for 16 by 16; set partial.terms to 16 times the tile_K of your own run.
# - that a convolution is unrolled to a matrix product, since that software has no output-stationary convolution.
# - no shift in the PE, as in that software. A shift of s is accumulator.fraction_bits: -s.
version: 1
name: gemmini-os
description: Gemmini, output-stationary; 20-bit PEs, wrapping 32-bit accumulator, float32 scale
evidence: "Matched RTL: sums and scaling equal simulations of its units; the tiles along k are read from gemmini.h"

array:
  rows: 16
  cols: 16
  dataflow: os
  timing: overlapped      # the last tile's sums leave while the mesh computes
  burst: 16               # a request to the mesh has 16 rows

inputs: {format: int8, symmetric: true}
weights:
  format: int8
  granularity: tensor     # the readout has one scale
outputs: {format: int8, calibration: mse, headroom: 1}
zero_points: unsupported

partial: {bits: 20, overflow: wrap, terms: 1024}
accumulator: {bits: 32, overflow: wrap}
bias: {position: first, bits: 32}

requantize:               # sat8(nearest_even(f32(f32(x) · scale)))
  method: float32
  rounding: nearest_even
