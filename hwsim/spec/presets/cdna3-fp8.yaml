# The matrix core of AMD's CDNA 3 (MI300), on FP8 operands. Either may be fp8_e5m2fnuz.
version: 1
name: cdna3-fp8
description: CDNA 3 matrix core, fp8; even and odd products aligned apart to 24 bits, then c, rounding down
evidence: "Model only: equals mmasim 2.1's CDNA 3 MFMA; no recordings"

array: {timing: unmodelled}

inputs: {format: fp8_e4m3fnuz, calibration: minmax}
weights: {format: fp8_e4m3fnuz, granularity: tensor}
outputs: {format: fp32}

tree: {size: 16, order: 0 2 4 6 8 10 12 14 1 3 5 7 9 11 13 15}
fused:
  group_size: 8
  alignment_bits: 24      # kept below a group's largest exponent, and then below the larger of the two
  rounding: toward_zero
  addend: late
  sum_bits: 31            # the width of the adder that takes c
  sum_rounding: floor
  max_addend_shift: 25    # a c that lies further below the products is dropped
  negative_zero: true
accumulator: {format: fp32, rounding: nearest_even, nan: all_ones}
bias: {position: output}
