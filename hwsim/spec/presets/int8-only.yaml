# The int8 array in a chip that has no float unit. The first quantizer turns the input into codes,
# and the last step turns the result back; a float step between them is an error.
version: 1
name: int8-only
description: The int8 array with softmax, norms and activations from interpolated tables; no float step
evidence: "Definition only: it models no particular chip"

outputs:
  format: int16           # the residual stream, and the inputs of norms, softmax and activations

nonlinear:
  method: table           # table, ibert or ivit
  entries: 513
  interpolate: true
  reciprocal_bits: 38     # long rows of softmax need more than I-BERT's 32
  allow_float: false
