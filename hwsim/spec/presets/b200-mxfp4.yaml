# Block-scaled tcgen05.mma on NVIDIA's Blackwell, kind::mxf4.
version: 1
name: b200-mxfp4
description: Blackwell tensor core, MXFP4; 4 exact sums of 16 products, scaled and aligned to 35 bits
evidence: "Model only: equals mmasim 2.1's tcgen05.mma, kind::mxf4; no recordings"

array: {timing: unmodelled}

inputs: {format: mxfp4}
weights: {format: mxfp4}
outputs: {format: fp32}

tree: {size: 64}
fused:
  group_size: 16
  exact_groups: true
  alignment_bits: 35      # kept below the largest exponent of the scales and c
  exponent_floor: -13
  rounding: toward_zero
  sum_rounding: toward_zero
  addend: early
  result_bits: 23
  result_rounding: toward_zero
  always_to_infinity: true
accumulator: {format: fp32, rounding: null, nan: all_ones}
convolution: {channel_block: 32}   # a short block of channels is filled with zeros
bias: {position: output}
