# The tensor core of NVIDIA's B200, on tf32 operands.
version: 1
name: b200-tf32
description: B200 tensor core, tf32; blocks of 8 products aligned to 25 bits, 23-bit result
evidence: "Measured silicon for 4 products; that a block has 8 is from documentation"

array: {timing: unmodelled}

inputs: {format: tf32}
weights: {format: tf32}
outputs: {format: fp32}

tree: {size: 8}
fused:
  alignment_bits: 25      # kept below the block's largest exponent, c's included
  exponent_floor: -7      # that exponent is at least -133 for fp32, and -21 for fp16
  rounding: toward_zero
  normalize: false        # a product's significand lies in [0, 4)
  addend: early
  result_bits: 23
  result_rounding: toward_zero
# With rounding null, a register of at least result_bits takes result_rounding; fp16 takes nearest_even.
partial: {rounding: null}
accumulator: {format: fp32, rounding: null, nan: all_ones}
bias: {position: output}
