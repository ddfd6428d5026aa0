"""Quantizing a layer's weights and bias."""

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths import datapath_of
from hwsim.engine.runtimes import divided
from hwsim.formats import BlockFormat, QTensor
from hwsim.formats.qtensor import along_axis
from hwsim.formats.quantize import apply_scales, choose_ranges, quantize_blocks
from hwsim.formats.scaling import float32_scale, quiet_where_zero
from hwsim.formats.spans import is_cast, working_magnitude
from hwsim.spec import Spec
from hwsim.spec.sections import BiasMethod, Division, Granularity

# As multiples of the largest product of the operand formats.
_SMALL_BIAS, _LARGEST_BIAS = 1 << 4, 1 << 12
# The range of weights that are all zero: far below any that matter, yet within a requantizer's reach.
_RANGE_OF_ZEROS = 2.0**-16


def quantize_weights(
    weights: Array, k_axes: tuple[int, ...], spec: Spec, bias_per_input: Array | None
) -> tuple[QTensor, int]:
    """The weights' codes, and the number of channels whose scale was widened to keep their bias in bounds.

    `bias_per_input` is each channel's bias over the input's scale, and broadcasts against the weights.
    """
    rule = spec.weights.rule
    if size := spec.weights.block_size:
        groups = along_axis(weights.shape, k_axes[0], size)
        if isinstance(rule.format, BlockFormat):
            return quantize_blocks(weights, rule.format, groups), 0
        scale, zero = rule.for_range(*choose_ranges(weights, rule, groups))
        return apply_scales(weights, rule.format, float32_scale(scale), zero, groups), 0
    per_channel = spec.weights.granularity is Granularity.CHANNEL
    channel = tuple(n if axis in k_axes else 1 for axis, n in enumerate(weights.shape, -weights.ndim))
    low, high = choose_ranges(weights, rule, channel if per_channel else None)
    widened = 0
    is_empty = not (low.any() or high.any())
    if bias_per_input is not None and (per_channel or is_empty) and not is_cast(rule.format):
        # BatchNorm leaves dead channels, whose bias outweighs all that their weights can add. At their own tiny
        # scale it would need more bits than any sum in the layer, so they take the widest live channel's.
        extent = np.maximum(-low, high)
        as_weight = np.abs(bias_per_input) / max(working_magnitude(spec.inputs.number_format), 1)
        as_weight = as_weight if per_channel else as_weight.max()
        whole = np.abs(weights, dtype=np.float64).sum(k_axes if per_channel else None, keepdims=per_channel)
        is_dead = as_weight > np.maximum(whole, _SMALL_BIAS * extent)
        wanted = np.maximum(np.max(extent, where=~is_dead, initial=0.0), as_weight / _LARGEST_BIAS)
        widens = is_dead & (wanted > extent)
        high, widened = np.where(widens, wanted, high), int(np.count_nonzero(widens))
    if rule.format.has_zero and not (low.any() or high.any()):
        high = high + _RANGE_OF_ZEROS
    scale, zero = rule.for_range(low, high)
    scale = quiet_where_zero(scale, low == high)
    return apply_scales(weights, rule.format, float32_scale(scale), zero), widened


def with_quiet_zero_channels(weights: QTensor, k_axes: tuple[int, ...]) -> QTensor:
    """Shrink the scales of all-zero imported channels. Some quantizers give them 1, which magnifies analog noise."""
    is_zero = (weights.stored == weights.zero_point).all(k_axes, keepdims=True)
    if weights.scale.shape != is_zero.shape:
        return weights
    scale = quiet_where_zero(weights.scale, is_zero)
    return QTensor.from_storage(weights.stored, weights.format, scale, weights.zero_point)


def in_array_layout(weights: QTensor) -> QTensor:
    """Turn weights from torch's layout: a linear layer's become (K, N), and a conv1d's one pixel high."""
    if weights.ndim != 3:
        return weights.transposed((1, 0)) if weights.ndim == 2 else weights
    parts = (x[:, :, None] if x.ndim else x for x in (weights.stored, weights.scale, weights.zero_point))
    block = weights.block and (*weights.block[:2], 1, weights.block[2])
    return QTensor.from_storage(next(parts), weights.format, next(parts), next(parts), block, weights.tensor_scale)


def in_torch_layout(weights: QTensor, axes: int) -> QTensor:
    if axes != 3:
        return in_array_layout(weights)
    parts = (x[:, :, 0] if x.ndim else x for x in (weights.stored, weights.scale, weights.zero_point))
    block = weights.block and (*weights.block[:2], weights.block[3])
    return QTensor.from_storage(next(parts), weights.format, next(parts), next(parts), block, weights.tensor_scale)


def quantize_bias(bias: Array, scale: Array, spec: Spec) -> Array:
    """`scale` is the accumulators'."""
    return datapath_of(spec).quantized_bias(divided(spec.requantize.division, bias, scale))


def bias_offsets(bias: Array, scale: Array, spec: Spec, is_per_channel: bool) -> Array:
    """What a float32 output stage adds to the readout. A fused product is not rounded, and float64 holds it."""
    steps = divided(Division.FLOAT32, bias, scale)
    if spec.bias.method is BiasMethod.FUSED and not is_per_channel:
        steps = bias.astype(np.float64) * divided(Division.FLOAT32, np.ones(1), scale)
    return np.asarray(np.ldexp(steps, spec.fraction_bits.bias))
