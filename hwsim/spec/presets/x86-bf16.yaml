# The VDPBF16PS instruction of AVX-512, chained along k. hwsim does not carry a NaN's sign and payload.
version: 1
name: x86-bf16
description: x86 VDPBF16PS; fp32 fused multiply-adds, the odd one of each pair first, no subnormals
evidence: "Measured silicon: 8,192 dot products recorded on an AMD Zen 5, but for the sign and payload of NaN"

array: {timing: unmodelled}

inputs: {format: bf16, flush_subnormals: true}
weights: {format: bf16, flush_subnormals: true}
outputs: {format: fp32}

tree: {order: 1 0}
accumulator: {format: fp32, rounding: nearest_even, flush_subnormals: true, tininess: after_rounding}
bias: {position: output}
