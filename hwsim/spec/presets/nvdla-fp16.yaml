# NVIDIA's NVDLA v1, full configuration, in fp16 mode. No built-in stage describes its MAC cell, so it is a PE that
# ships with hwsim: it aligns 64 products to a radix-16 exponent, and adds them to a 48-bit float accumulator.
# The result is that accumulator, rounded to fp32. The unit after it (SDP) is not modelled: the bias is added in float32.
version: 1
name: nvdla-fp16
description: NVDLA v1 in fp16 mode; 64-channel MAC cells, 48-bit float accumulator
evidence: "Matched RTL: the MAC cell and the accumulator of nvdla/hw, with its own compressor tree"

array:
  rows: 64                # channels in one step
  cols: 16                # kernels in one step
  dataflow: ws
  timing: broadcast       # not systolic: one step a cycle

inputs: {format: fp16}
weights: {format: fp16}
outputs: {format: fp32}

convolution:              # outermost first: channel block, kernel row, kernel column
  channel_block: 64
  order: hwc
pe: {model: nvdla_fp16}
tree: {size: 64}
accumulator: {format: fp32}
bias: {position: output}  # the chip's accumulator starts at 0
