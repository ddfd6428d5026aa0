# The tensor core of NVIDIA's Ada, on FP8 operands.
# Either operand may be fp8_e5m2. This is cuBLAS's fast mode, one chain over all of k. For its other mode, set
# partial.format to fp32 and partial.terms to 128.
version: 1
name: ada-fp8
description: Ada tensor core, fp8; blocks of 16 products aligned to 13 bits, 13-bit result
evidence: "Measured silicon: recorded dot products, and edge cases and GEMMs from an RTX 4060"

array: {timing: unmodelled}

inputs: {format: fp8_e4m3, calibration: minmax}
weights: {format: fp8_e4m3, granularity: tensor}
outputs: {format: fp32}

tree: {size: 16}
fused:
  alignment_bits: 13      # kept below the block's largest exponent, c's included
  exponent_floor: -6      # that exponent is at least -132 for fp32, and -20 for fp16
  rounding: toward_zero
  normalize: false        # a product's significand lies in [0, 4)
  addend: early
  result_bits: 13
  result_rounding: toward_zero
# With rounding null, a register of at least result_bits takes result_rounding; fp16 takes nearest_even.
partial: {rounding: null}
accumulator: {format: fp32, rounding: null, nan: all_ones}
bias: {position: output}
