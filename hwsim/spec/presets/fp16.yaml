# The float twin of int8: each exact product is added to the accumulator, and the sum is rounded once.
version: 1
name: fp16
description: 16×16 weight-stationary fp16 array; one fused multiply-add at a time, in fp16
evidence: "Definition only: it models no particular chip"

inputs: {format: fp16}
weights: {format: fp16}
outputs: {format: fp32}   # what the accumulator holds leaves the array unchanged

product:
  format: null            # exact; with a format, each product is rounded first
accumulator:
  format: fp16            # any format, or exact
  rounding: nearest_even
  overflow: ieee          # ieee, saturate or error
  flush_subnormals: false
