"""From floats to formats that are not integers, or whose scales run along k, and back."""

import numpy as np

from hwsim.arith.arrays import Array, locate
from hwsim.arith.buffers import memory_order
from hwsim.errors import DataError
from hwsim.formats import BlockFormat, Format, QTensor
from hwsim.formats.qtensor import along_axis
from hwsim.formats.quantize import apply_scales, choose_ranges, quantize_blocks
from hwsim.formats.scaling import ScaleRule, float32_scale
from hwsim.graph.step import Step


def encode(step: Step, x: Array, fmt: Format, scale: float) -> QTensor:
    """x / scale, worked out in float64, to the nearest value. It saturates."""
    low, high, (order, back) = x.min(initial=0), x.max(initial=0), memory_order(x)
    if np.isnan(high) and fmt.nan_codes is None:
        raise DataError(f"{locate(np.isnan(x), x, 'its input')}, which {fmt} cannot hold")
    least, most = np.float64(fmt.min_value * scale), np.float64(fmt.max_value * scale)
    if not least <= low <= high <= most:
        step.clipped = int(np.count_nonzero(x < least) + np.count_nonzero(x > most))
    return apply_scales(x.transpose(order), fmt, np.asarray(scale), np.zeros((), np.int64)).transposed(back)


def encode_blocks(step: Step, x: Array, rule: ScaleRule, axis: int, size: int, tensor_scale: float | None) -> QTensor:
    """With a scale for every `size` values along an axis, from those values. None takes the tensor's own scale too."""
    order, back = memory_order(x)
    in_order = x.transpose(order)
    block = along_axis(in_order.shape, back[axis], size)
    if isinstance(rule.format, BlockFormat):
        outer = None if tensor_scale is None else np.asarray(tensor_scale)
        return quantize_blocks(in_order, rule.format, block, outer).transposed(back)
    scales, zeros = rule.for_range(*choose_ranges(in_order, rule, block))
    return apply_scales(in_order, rule.format, float32_scale(scales), zeros, block).transposed(back)


def decode(step: Step, x: QTensor) -> Array:
    """value·scale, rounded once to float32."""
    order, back = memory_order(x.stored)
    return x.transposed(order).dequantize(np.float32).transpose(back)
