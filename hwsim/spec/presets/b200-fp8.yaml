# FP8 on NVIDIA's B200 through mma.sync, which makes two passes through the fp16 tensor core and adds c last.
# Either operand may be fp8_e5m2. This is not the native tcgen05 path.
version: 1
name: b200-fp8
description: B200 mma.sync, fp8; two blocks of 16 products aligned to 25 bits, then c to nearest even
evidence: "Measured silicon: 5,000 recorded E4M3 dot products for each result type; the alignment is b200-fp16's"

array: {timing: unmodelled}

inputs: {format: fp8_e4m3, calibration: minmax}
weights: {format: fp8_e4m3, granularity: tensor}
outputs: {format: fp32}

tree:
  size: 16
  order: 0 1 4 5 8 9 12 13 16 17 20 21 24 25 28 29 2 3 6 7 10 11 14 15 18 19 22 23 26 27 30 31
fused:
  alignment_bits: 25
  exponent_floor: -7
  rounding: toward_zero
  addend: early           # the partial sum, which starts at 0
  result_bits: 23
  result_rounding: toward_zero
partial: {follows_accumulator: true, terms: 32, rounding: null}
accumulator: {format: fp32, rounding: nearest_even, nan: all_ones}
bias: {position: output}
