# The matrix core of AMD's CDNA 1 (MI100), on bf16 operands.
version: 1
name: cdna1-bf16
description: CDNA 1 matrix core, bf16; 2 products and c summed exactly, rounded once
evidence: "Model only: equals mmasim 2.1's CDNA 1 MFMA; no recordings"

array: {timing: unmodelled}

inputs: {format: bf16}
weights: {format: bf16}
outputs: {format: fp32}

tree: {size: 2, signed_zero: false}
accumulator: {format: fp32, rounding: nearest_even}
bias: {position: output}
