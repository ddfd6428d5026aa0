"""Elementwise operations on codes: sums, rescaling, selection, and the conversions between codes and floats."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hwsim.arith.arrays import Array, locate, with_axes
from hwsim.arith.buffers import aligned, flat, memory_order
from hwsim.arith.threads import over_rows
from hwsim.engine.backend import ReferenceBackend
from hwsim.engine.kernels import ranges
from hwsim.engine.output import Quantize
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.rescaling import ScaledTerm
from hwsim.engine.runtimes import ScaledCodes
from hwsim.engine.tflite import settings as tflite
from hwsim.engine.tflite.operators import Operator
from hwsim.errors import DataError
from hwsim.formats import BlockFormat, Format, IntegerFormat, QTensor
from hwsim.formats.qtensor import along_axis
from hwsim.formats.quantize import apply_scales, choose_ranges, quantize_blocks
from hwsim.formats.scaling import LEAST_STORED_SCALE, ScaleRule, float32_scale
from hwsim.graph.plain import OTHERS
from hwsim.graph.step import Step
from hwsim.graph.torchao_rule import TorchaoRule
from hwsim.reference.tflite import Settings
from hwsim.spec.sections import Elementwise, Rescale, Sum


def unit_of(x: QTensor) -> float:
    """The real distance between neighbouring codes of a tensor with one scale."""
    assert isinstance(x.format, IntegerFormat)
    return float(x.scale.item()) * x.format.step


def params_of(x: QTensor) -> QuantParams:
    """The quantization of a tensor of integers with one scale."""
    assert isinstance(x.format, IntegerFormat)
    return QuantParams.whole(x.format, x.scale.item(), x.zero_point.item())


def on_operator(step: Step, program: Callable[..., Settings], tensors: Sequence[QTensor], grid: QuantParams) -> QTensor:
    """Run one of TFLite's operators. `program` gives its settings, from the operands' and the result's quantization."""
    sources, operands = tuple(map(params_of, tensors)), tuple(x.stored for x in tensors)
    if (key := (step.name, sources)) not in step.packed:
        is_reference = isinstance(step.backend, ReferenceBackend)
        step.packed[key] = Operator(program(*sources, grid), sources, grid, is_reference)
    step.operator = step.packed[key], operands
    return _codes(step, step.packed[key](*operands), grid)


def tflite_method(unit: Elementwise, factors: Sequence[Array | float], offset: Array | float) -> bool:
    """Whether a weighted sum is a plain sum, difference or change of scale that the unit leaves to TFLite's method."""
    if any(map(np.ndim, (offset, *factors))) or offset != 0 or factors[0] != 1 or abs(factors[-1]) != 1:
        return False
    return unit.rescale is Rescale.TFLITE if len(factors) == 1 else unit.add is Sum.TFLITE


def combine(
    step: Step, tensors: Sequence[Array], terms: Sequence[ScaledTerm], offset: Array | float, grid: QuantParams
) -> QTensor:
    """Sum integers on the elementwise unit."""
    return _codes(step, step.backend.combiner(step.spec.elementwise, terms, offset, grid)(*tensors), grid)


def _codes(step: Step, outcome: tuple[Array, int], grid: QuantParams) -> QTensor:
    step.clipped += outcome[1]
    return grid.tensor(outcome[0])


def weighted_sum(
    step: Step, tensors: Sequence[QTensor], factors: Sequence[Array | float], offset: Array | float, grid: QuantParams
) -> QTensor:
    """Compute Σ factor·tensor + offset in real terms: a residual add, a change of scale, or an unfolded BatchNorm."""
    if tflite_method(step.spec.elementwise, factors, offset):
        program = tflite.rescale if len(tensors) == 1 else partial(tflite.add, sign=int(factors[1]))
        return on_operator(step, program, tensors, grid)
    units = [(x.zero_point.item(), unit_of(x)) for x in tensors]
    numbers = [(x.shape, x.tobytes()) if isinstance(x, np.ndarray) else x for x in (offset, *factors)]
    return step.kept((units, numbers), _adder, step, units, factors, offset, grid)(step, tensors)


def _adder(
    step: Step,
    units: Sequence[tuple[int, float]],
    factors: Sequence[Array | float],
    offset: Array | float,
    grid: QuantParams,
) -> Callable[[Step, Sequence[QTensor]], QTensor]:
    unit = step.spec.elementwise
    if all(np.ndim(x) == 0 and x == 1 for x in factors) and np.ndim(offset) == 0 and offset == 0:
        if len(units) == 2 and unit.add is not Sum.MULTIPLIER:
            return partial(_added, unit.add, grid)
        if len(units) == 1 and unit.rescale is Rescale.DEQUANTIZED:
            return partial(_added, Sum.DEQUANTIZED, grid)
        if len(units) == 1 and unit.rescale is Rescale.QUANTIZER:
            return lambda step, tensors: quantize(step, dequantize(step, tensors[0]), grid)
    terms = [
        ScaledTerm(zero, np.float64(1) * factor * own / grid.unit)
        for (zero, own), factor in zip(units, factors, strict=True)
    ]
    combiner = step.backend.combiner(unit, terms, np.float64(1) * offset / grid.unit, grid)
    return lambda step, tensors: _codes(step, combiner(*[x.stored for x in tensors]), grid)


def _added(method: Sum, grid: QuantParams, step: Step, tensors: Sequence[QTensor]) -> QTensor:
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    order, back = memory_order(with_axes(max((x.stored for x in tensors), key=np.size), len(shape)))
    terms = [
        ScaledCodes(np.broadcast_to(x.stored, shape).transpose(order), x.zero_point.item(), unit_of(x)) for x in tensors
    ]
    stored, step.clipped = step.backend.add(step.spec.elementwise, method, terms, grid)
    return grid.tensor(stored.transpose(back))


def relabel(step: Step, x: QTensor, grid: QuantParams) -> QTensor:
    """Move codes to another zero point and format that hold them all. No bit is lost."""
    moved = grid.zero_point - x.zero_point.item()
    return grid.tensor((x.stored + np.int64(moved) if moved else x.stored).astype(grid.dtype, copy=False))


def clamp_codes(step: Step, x: QTensor, grid: QuantParams) -> QTensor:
    return grid.tensor(np.clip(x.stored, grid.low, grid.high))


def concatenate(step: Step, tensors: Sequence[QTensor], axis: int) -> QTensor:
    """Join tensors that have the same format, scale and zero point."""
    return tensors[0].rearranged(lambda _: np.concatenate([x.stored for x in tensors], axis))


def quantize(step: Step, x: Array, grid: QuantParams) -> QTensor:
    stored, step.clipped = Quantize(grid, step.spec.elementwise.quantize).on(step.backend, x)
    return grid.tensor(stored)


def quantize_dynamically(
    step: Step, x: Array, rule: ScaleRule | TorchaoRule, axes: Sequence[int] | None, mutes_zeros: bool = False
) -> QTensor:
    """Quantize by the minimum and maximum over `axes`, or over the whole tensor.

    With `mutes_zeros`, a vector of zeros has the least scale in place of 1, which would magnify analog noise.
    """
    if isinstance(rule, TorchaoRule):
        return rule.quantize(x, axes is not None)
    codes = step.backend.quantize_dynamically(x, rule, axes)
    if not mutes_zeros:
        return codes
    is_live = x.any() if axes is None else x.any(tuple(axes), keepdims=True)
    scale = np.where(is_live, codes.scale, LEAST_STORED_SCALE)
    return QTensor.from_storage(codes.stored, codes.format, scale, codes.zero_point)


def dequantize(step: Step, x: QTensor) -> Array:
    """Compute f32(code − zero point)·f32(scale) in float32."""
    order, back = memory_order(x.stored)
    in_order, zero, unit = x.stored.transpose(order), float(x.zero_point.item()), unit_of(x)
    source, out = flat(in_order), aligned(in_order.size, np.float32)
    over_rows(lambda first, end: ranges.dequantize(source[first:end], zero, unit, out[first:end]), len(out), 1)
    return out.reshape(in_order.shape).transpose(back)


def encode(step: Step, x: Array, fmt: Format, scale: float) -> QTensor:
    """Round x / scale, taken in float64, to the nearest value of a format that is no integer. It saturates."""
    low, high, (order, back) = x.min(initial=0), x.max(initial=0), memory_order(x)
    if np.isnan(high) and fmt.nan_codes is None:
        raise DataError(f"{locate(np.isnan(x), x, 'its input')}, which {fmt} cannot hold")
    least, most = np.float64(fmt.min_value * scale), np.float64(fmt.max_value * scale)
    if not least <= low <= high <= most:
        step.clipped = int(np.count_nonzero(x < least) + np.count_nonzero(x > most))
    return apply_scales(x.transpose(order), fmt, np.asarray(scale), np.zeros((), np.int64)).transposed(back)


def encode_blocks(step: Step, x: Array, rule: ScaleRule, axis: int, size: int, tensor_scale: float | None) -> QTensor:
    """Quantize with a scale for every `size` values along an axis. Without `tensor_scale`, x sets that too."""
    order, back = memory_order(x)
    in_order = x.transpose(order)
    block = along_axis(in_order.shape, back[axis], size)
    if isinstance(rule.format, BlockFormat):
        outer = None if tensor_scale is None else np.asarray(tensor_scale)
        return quantize_blocks(in_order, rule.format, block, outer).transposed(back)
    scales, zeros = rule.for_range(*choose_ranges(in_order, rule, block))
    return apply_scales(in_order, rule.format, float32_scale(scales), zeros, block).transposed(back)


def decode(step: Step, x: QTensor) -> Array:
    """Compute value·scale, rounded once to float32."""
    order, back = memory_order(x.stored)
    return x.transposed(order).dequantize(np.float32).transpose(back)


def extreme(step: Step, x: QTensor, function: str, axes: int | Sequence[int] | None, keepdims: bool) -> QTensor | Array:
    """Take amax, amin, argmax or argmin of codes."""
    found = np.asarray(OTHERS[function](x.stored, axes, keepdims))
    return found.astype(np.int64) if function.startswith("arg") else x.rearranged(lambda _: found)


def select(step: Step, test: Array, if_true: QTensor, if_false: QTensor, grid: QuantParams) -> QTensor:
    """Pick codes from two tensors that both have the grid's scale and zero point."""
    return grid.tensor(np.where(test, if_true.stored, if_false.stored).astype(grid.dtype, copy=False))


def choose(step: Step, function: str, x: QTensor, y: QTensor, grid: QuantParams) -> QTensor:
    """Take the maximum or the minimum of two tensors that both have the grid's scale and zero point."""
    pick = np.maximum if function == "maximum" else np.minimum
    return grid.tensor(np.asarray(pick(x.stored, y.stored), grid.dtype))


def whole_numbers(step: Step, x: Array, grid: QuantParams) -> QTensor:
    """Turn integers or booleans, such as a mask, into codes with a scale of 1."""
    held = np.clip(x.astype(np.int64), grid.low, grid.high)
    step.clipped = int(np.count_nonzero(held != x))
    return grid.tensor(held.astype(grid.dtype))
