# OCP MX: each block of 32 products is summed exactly, multiplied by its two scales, and added to a float32
# accumulator with one rounding. Set both formats to mxfp6_e2m3, mxfp4, mxint8, nvfp4 or bfp8_16 for those.
version: 1
name: mxfp8
description: 16×16 array of MXFP8 E4M3; exact block sums, then the scales, then an fp32 accumulator
evidence: "Definition only: the MX specification leaves a dot product's inner precision open"

inputs: {format: mxfp8_e4m3}
weights: {format: mxfp8_e4m3}
outputs: {format: fp32}

accumulator: {format: fp32, rounding: nearest_even}
bias: {position: output}
