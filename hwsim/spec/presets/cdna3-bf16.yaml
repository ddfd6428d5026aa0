# The matrix core of AMD's CDNA 3 (MI300), on bf16 operands.
version: 1
name: cdna3-bf16
description: CDNA 3 matrix core, bf16; blocks of 8 products aligned to 24 bits, then c, rounding down
evidence: "Model only: equals mmasim 2.1's CDNA 3 MFMA; no recordings"

array: {timing: unmodelled}

inputs: {format: bf16}
weights: {format: bf16}
outputs: {format: fp32}

tree: {size: 8}
fused:
  alignment_bits: 24      # kept below the block's largest exponent
  rounding: toward_zero
  addend: late
  sum_bits: 31            # the width of the adder that takes c
  sum_rounding: floor
  product_overflow: true  # a product beyond fp32's range is infinite
  negative_zero: true
accumulator: {format: fp32, rounding: nearest_even, nan: all_ones}
bias: {position: output}
