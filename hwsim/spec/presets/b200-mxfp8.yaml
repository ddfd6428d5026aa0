# Block-scaled tcgen05.mma on NVIDIA's Blackwell, kind::mxf8f6f4.
# Either operand may be mxfp8_e5m2, mxfp6_e3m2, mxfp6_e2m3 or mxfp4.
version: 1
name: b200-mxfp8
description: Blackwell tensor core, MXFP8; blocks of 32 scaled products aligned to 25 bits
evidence: "Model only: equals mmasim 2.1's tcgen05.mma, kind::mxf8f6f4; no recordings"

array: {timing: unmodelled}

inputs: {format: mxfp8_e4m3}
weights: {format: mxfp8_e4m3}
outputs: {format: fp32}

tree: {size: 32}
fused:
  alignment_bits: 25      # kept below the largest exponent, the scales' and c's included
  exponent_floor: -7
  rounding: toward_zero
  addend: early
  result_bits: 23
  result_rounding: toward_zero
  always_to_infinity: true
accumulator: {format: fp32, rounding: null, nan: all_ones}
convolution: {channel_block: 32}   # a short block of channels is filled with zeros
bias: {position: output}
