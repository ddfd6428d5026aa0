# The tensor core of NVIDIA's H100, on FP8 operands.
# Either operand may be fp8_e5m2. This is cuBLAS's fast mode, one chain over all of k. For its other mode, set
# partial.format to fp32 and partial.terms to 128.
version: 1
name: h100-fp8
description: H100 tensor core, fp8; blocks of 32 products aligned to 13 bits, 13-bit result
evidence: "Measured silicon: 5,000 recorded dot products for each operand type, all with c = 0"

array: {timing: unmodelled}

inputs: {format: fp8_e4m3, calibration: minmax}
weights: {format: fp8_e4m3, granularity: tensor}
outputs: {format: fp32}

tree: {size: 32}
fused:
  alignment_bits: 13      # kept below the block's largest exponent, c's included
  exponent_floor: -7      # that exponent is at least -133 for fp32, and -21 for fp16
  rounding: toward_zero
  normalize: false        # a product's significand lies in [0, 4)
  addend: early
  result_bits: 13
  result_rounding: toward_zero
# With rounding null, a register of at least result_bits takes result_rounding; fp16 takes nearest_even.
partial: {rounding: null}
accumulator: {format: fp32, rounding: null, nan: all_ones}
bias: {position: output}
