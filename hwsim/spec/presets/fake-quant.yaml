# The int8 array, for models that were trained with fake quantizers and so add their bias in float.
version: 1
name: fake-quant
description: int8, with a bias 12 bits finer than the accumulator
evidence: "Definition only: it models no particular chip"

bias:
  position: output
requantize:
  readout_shift: -12      # the readout appends these bits, and the bias fills them
