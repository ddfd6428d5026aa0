# The int8 array as language models usually run on it: W8A8, with a scale for each token. A scale for attention's
# values would have to span the tokens, so theirs is static. Decoding with a KV cache then gives the bits of one pass.
version: 1
name: int8-llm
description: The int8 array with a scale for each token, and a static one for attention's values
evidence: "Definition only: it models no particular chip"

inputs:
  dynamic: true
  granularity: token
  calibration: minmax
cache:
  static_values: true
