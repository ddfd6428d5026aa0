# The tensor core of NVIDIA's V100, on fp16 operands.
version: 1
name: v100-fp16
description: V100 tensor core, fp16; blocks of 4 products aligned to 23 bits, 23-bit result
evidence: "Measured silicon: 5,000 recorded dot products for each operand and result type"

array: {timing: unmodelled}

inputs: {format: fp16}
weights: {format: fp16}
outputs: {format: fp32}

tree: {size: 4}
fused:
  alignment_bits: 23      # kept below the block's largest exponent, c's included
  exponent_floor: -5      # that exponent is at least -131 for fp32, and -19 for fp16
  rounding: toward_zero
  normalize: false        # a product's significand lies in [0, 4)
  addend: early
  result_bits: 23
  result_rounding: toward_zero
# With rounding null, a register of at least result_bits takes result_rounding; fp16 takes nearest_even.
partial: {rounding: null}
accumulator: {format: fp32, rounding: null, nan: all_ones}
bias: {position: output}
