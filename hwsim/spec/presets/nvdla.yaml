# NVIDIA's NVDLA v1, full configuration, in int8 mode.
# For int16, set inputs.format and weights.format to int16, accumulator.bits to 48 and array.cols to 16.
#
# The output stage is the SDP's first per-channel unit, X1, which computes
#   sat32(nearest_away((x + (bias << bias_shift)) · multiplier / 2^shift))
# with an int16 bias and multiplier for each channel, and one of each shift for the layer. The converter behind it,
#   sat(nearest_away((x − offset) · scale / 2^shift)),
# has one setting for all channels. Layers leave it at offset 0, scale 1 and shift 0, so that it only saturates.
# NVIDIA's compiler divides the work in the same way for a scale per filter, but rounds its settings in its own way.
version: 1
name: nvdla
description: NVDLA v1; 64-channel adder trees, saturating 34-bit accumulator, 16-bit bias and multiplier
evidence: "Matched RTL: sums, readout, X1 and converter equal simulations of those units; cycles are not checked"

array:
  rows: 64                # channels in one step
  cols: 32                # kernels in one step
  dataflow: ws
  timing: broadcast       # not systolic: one step a cycle

inputs: {format: int8, symmetric: true}
weights: {format: int8, granularity: channel}
outputs: {format: int8, calibration: mse, headroom: 1}
zero_points: unsupported

convolution:              # outermost first: channel block, kernel row, kernel column
  channel_block: 64
  order: hwc
tree: {size: 64}          # an exact sum over one block of channels
accumulator: {bits: 34, overflow: saturate}
bias: {position: output, bits: 32, operand_bits: 16}

requantize:
  readout_shift: 0        # the readout is sat32(nearest_away(x / 2^readout_shift)); the chip takes 0 to 31
  readout_bits: 32
  readout_rounding: nearest_away
  readout_guard_bits: 16  # it sees no more bits below the point
  multiplier_bits: 16
  shared_shift: true
  rounding: nearest_away
