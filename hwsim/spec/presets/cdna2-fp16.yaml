# The matrix core of AMD's CDNA 2 (MI200), on fp16 operands.
version: 1
name: cdna2-fp16
description: CDNA 2 matrix core, fp16; a tree of 4 products in fp32, no subnormals
evidence: "Model only: equals mmasim 2.1's CDNA 2 MFMA; no recordings"

array: {timing: unmodelled}

inputs: {format: fp16, flush_subnormals: true, flush_to_positive: true}
weights: {format: fp16, flush_subnormals: true, flush_to_positive: true}
outputs: {format: fp32}

product: {format: fp32, flush_subnormals: true}
tree: {size: 4, format: fp32, flush_subnormals: true}
accumulator: {format: fp32, rounding: nearest_even, flush_subnormals: true, flush_c: positive}
bias: {position: output}
