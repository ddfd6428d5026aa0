# The tensor core of NVIDIA's A100, on fp16 operands.
version: 1
name: a100-fp16
description: A100 tensor core, fp16; blocks of 8 products aligned to 24 bits, 23-bit result
evidence: "Measured silicon: 5,000 recorded dot products for each operand and result type"

array: {timing: unmodelled}

inputs: {format: fp16}
weights: {format: fp16}
outputs: {format: fp32}

tree: {size: 8}
fused:
  alignment_bits: 24      # kept below the block's largest exponent, c's included
  exponent_floor: -6      # that exponent is at least -132 for fp32, and -20 for fp16
  rounding: toward_zero
  normalize: false        # a product's significand lies in [0, 4)
  addend: early
  result_bits: 23
  result_rounding: toward_zero
# With rounding null, a register of at least result_bits takes result_rounding; fp16 takes nearest_even.
partial: {rounding: null}
accumulator: {format: fp32, rounding: null, nan: all_ones}
bias: {position: output}
