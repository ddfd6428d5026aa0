"""The units beside the array, on the kernels and on the reference. Both give the same bits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from hwsim.arith import floats
from hwsim.arith.arrays import Array, locate
from hwsim.arith.buffers import aligned, flat, memory_order
from hwsim.arith.threads import over_rows
from hwsim.arith.tile import instruction_sets
from hwsim.engine import dynamic, runtimes
from hwsim.engine.kernels import ranges
from hwsim.engine.multipliers import elementwise_settings
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.rescaling import Rescaler, ScaledTerm, clamp_of
from hwsim.engine.runtimes import ScaledCodes
from hwsim.errors import DataError, HwsimError, suggest
from hwsim.formats import QTensor
from hwsim.formats.scaling import ScaleRule
from hwsim.reference import floats as exact_floats
from hwsim.reference import output as exact_output
from hwsim.reference import runtimes as exact_runtimes
from hwsim.spec.sections import Average, Elementwise, QuantizeMethod, Sum

Combiner = Callable[..., tuple[Array, int]]
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_SCRATCH_NUMBERS, _NO_FLOATS = 2048, flat(np.empty(0, np.float32))


@dataclass(frozen=True)
class KernelBackend:
    """A method that returns a pair gives the output's integers, and how many of them were clipped."""

    isa: str

    def combiner(
        self, unit: Elementwise, terms: Sequence[ScaledTerm], offset: Array | float, grid: QuantParams
    ) -> Combiner:
        """A function that sums one or two tensors, one for each term, and an offset that is shaped like a ratio."""
        multipliers, constant, shift = elementwise_settings(unit, [term.ratio for term in terms], offset)
        zero_points = [term.zero_point for term in terms]
        return Rescaler(self.isa, zero_points, multipliers, constant, shift, unit.rounding, clamp_of(grid), grid.dtype)

    def quantize(
        self, x: Array, grid: QuantParams, method: QuantizeMethod = QuantizeMethod.RECIPROCAL
    ) -> tuple[Array, int]:
        """float32 numbers, by default as nearest_even(f32(x·f32(1 / unit)))."""
        if method is QuantizeMethod.FUSED:
            return _nearest_codes(runtimes.multiply_add(x, runtimes.reciprocal(grid.unit), _zero_point(grid)), grid)
        if method is QuantizeMethod.UNFUSED:
            with np.errstate(over="ignore"):
                return _nearest_codes(np.asarray(x * runtimes.reciprocal(grid.unit) + _zero_point(grid)), grid)
        if method in (QuantizeMethod.DIVIDE, QuantizeMethod.TFLITE):
            with np.errstate(over="ignore"):
                steps = np.asarray(x / runtimes.single(grid.unit))
            if method is QuantizeMethod.TFLITE:  # Ties go away from zero. The sum is exact in float64.
                steps = np.asarray(np.trunc(steps + np.copysign(0.5, steps, dtype=np.float64)), np.float32)
            return _nearest_steps(steps, 1.0, grid)
        return _nearest_steps(x, 1 / grid.unit, grid)

    def quantize_dynamically(self, x: Array, rule: ScaleRule, axes: Sequence[int] | None) -> QTensor:
        """Quantize by the range over `axes`, which count from the end, or over the whole tensor."""
        return dynamic.quantized(x, rule, axes)

    def add(self, unit: Elementwise, method: Sum, terms: Sequence[ScaledCodes], grid: QuantParams) -> tuple[Array, int]:
        """One or two terms of the same shape, by any method but `multiplier` and `tflite`."""
        if method is Sum.DEQUANTIZED:
            return _nearest_steps(runtimes.dequantized_sum(terms), runtimes.reciprocal(grid.unit), grid)
        if method is Sum.FUSED:
            return _nearest_codes(runtimes.fused_sum(terms, grid), grid)
        multipliers, shift = runtimes.ratio_multipliers(unit, terms, grid)
        zeros, clamp = [term.zero_point for term in terms], clamp_of(grid)
        rescaler = Rescaler(self.isa, zeros, list(multipliers), np.array(0), shift, unit.rounding, clamp, grid.dtype)
        return rescaler(*(term.x for term in terms))

    def average(self, method: Average, sums: Array, counts: Array, unit: float, grid: QuantParams) -> tuple[Array, int]:
        """Average in float32, from sums of distances to a zero point. The counts broadcast against the sums."""
        own, target, sizes = runtimes.single(unit), runtimes.single(grid.unit), counts.astype(np.float32)
        ratios = own / (target * sizes) if method is Average.FLOAT32 else own / target / sizes
        if method is not Average.FUSED:
            return _nearest_steps(np.asarray(sums.astype(np.float32) * ratios), 1.0, grid)
        # The ratio may vary, so the exact product is the addend.
        products = np.asarray(sums.astype(np.float32).astype(np.float64) * ratios)
        return _nearest_codes(runtimes.multiply_add(np.full(sums.shape, _zero_point(grid)), 1.0, products), grid)

    def function(self, name: str, x: Array) -> Array:
        """Apply a named function. It and the methods below take and give float32, and those work on the last axis."""
        return floats.apply_function(name, x)

    def total(self, x: Array) -> Array:
        return _along_rows(floats.totals, x, 1)[..., 0]

    def softmax(self, x: Array) -> Array:
        return _along_rows(floats.softmax, x, x.shape[-1])

    def normalize(self, x: Array, epsilon: float, weight: Array | None = None, bias: Array | None = None) -> Array:
        affine = [_NO_FLOATS if one is None else flat(one, np.float32) for one in (weight, bias)]
        return _along_rows(floats.normalize, x, x.shape[-1], float(epsilon), *affine)


def _nearest_steps(x: Array, scale: np.float32 | float, grid: QuantParams, adds_zero: bool = True) -> tuple[Array, int]:
    (order, back), factor = memory_order(x), float(scale)
    in_order, limits = x.transpose(order), _limits(grid.low, grid.high, grid.zero_point * adds_zero, grid.clips)
    source, out = flat(in_order, np.float32), aligned(x.size, grid.dtype)
    clipped = 0
    for count, has_nan in over_rows(lambda i, j: ranges.quantize(source[i:j], factor, limits, out[i:j]), x.size, 1):
        if has_nan:
            _refuse_nans(x, grid)
        clipped += count
    return out.reshape(in_order.shape).transpose(back), clipped


@lru_cache(maxsize=1024)
def _limits(low: int, high: int, zero_point: int, clips: tuple[bool, bool]) -> Array:
    least, most = low - zero_point, high - zero_point
    limits = least, most, least if clips[0] else -math.inf, most if clips[1] else math.inf, zero_point
    return np.array(limits, np.float32 if max(-low, high) + abs(zero_point) < 1 << 24 else np.float64)


def _refuse_nans(x: Array, grid: QuantParams) -> None:
    if (is_nan := np.isnan(x)).any():
        raise DataError(f"{locate(is_nan, x, 'its input')}, which {grid.format} cannot hold")


def _nearest_codes(x: Array, grid: QuantParams) -> tuple[Array, int]:
    """Round floats that already include the zero point, and clamp them."""
    return _nearest_steps(x, 1.0, grid, adds_zero=False)


def _zero_point(grid: QuantParams) -> np.float32:
    return np.float32(grid.zero_point)


def _along_rows(kernel: Callable[..., None], x: Array, out_cols: int, *settings: Array | float) -> Array:
    count, cols = math.prod(x.shape[:-1]), x.shape[-1]
    source, out = (
        flat(x, np.float32).reshape(count, cols),
        aligned(count * out_cols, np.float32).reshape(count, out_cols),
    )
    room = max(cols, _SCRATCH_NUMBERS)
    over_rows(lambda i, j: kernel(source[i:j], np.empty(room), out[i:j], *settings), count, 4 * cols)
    return out.reshape(*x.shape[:-1], out_cols)


class ReferenceBackend:
    """Hands every single number to the reference."""

    isa = None

    def combiner(
        self, unit: Elementwise, terms: Sequence[ScaledTerm], offset: Array | float, grid: QuantParams
    ) -> Combiner:
        def one(constant: float, *numbers: Any) -> int:
            centred = [(numbers[2 * i] - term.zero_point, numbers[2 * i + 1]) for i, term in enumerate(terms)]
            return exact_output.combine(unit, centred, constant)

        def combine(*tensors: Array) -> tuple[Array, int]:
            parts = [offset, *(part for x, term in zip(tensors, terms, strict=True) for part in (x, term.ratio))]
            return clamped(each(one, *parts), np.broadcast_shapes(*map(np.shape, parts)), grid)

        return combine

    def quantize(
        self, x: Array, grid: QuantParams, method: QuantizeMethod = QuantizeMethod.RECIPROCAL
    ) -> tuple[Array, int]:
        _refuse_nans(x, grid)
        finite = np.clip(x, -_FLOAT32_MAX, _FLOAT32_MAX)
        results = each(lambda v: exact_runtimes.quantize(method, v, grid.unit, grid.zero_point), finite)
        return clamped(results, x.shape, grid)

    def quantize_dynamically(self, x: Array, rule: ScaleRule, axes: Sequence[int] | None) -> QTensor:
        return dynamic.quantized_in_numpy(x, rule, axes)

    def add(self, unit: Elementwise, method: Sum, terms: Sequence[ScaledCodes], grid: QuantParams) -> tuple[Array, int]:
        def one(*numbers: int) -> int:
            codes = [(x, term.zero_point, term.unit) for x, term in zip(numbers, terms, strict=True)]
            return exact_runtimes.add(unit, method, codes, grid.unit, grid.zero_point)

        return clamped(each(one, *(term.x for term in terms)), terms[0].x.shape, grid)

    def average(self, method: Average, sums: Array, counts: Array, unit: float, grid: QuantParams) -> tuple[Array, int]:
        results = each(
            lambda x, n: exact_runtimes.average(method, x, n, unit, grid.unit, grid.zero_point), sums, counts
        )
        return clamped(results, sums.shape, grid)

    def function(self, name: str, x: Array) -> Array:
        return _by_row(lambda row: [exact_floats.FUNCTIONS[name](row[0])], x[..., None], 1)[..., 0]

    def total(self, x: Array) -> Array:
        return _by_row(lambda row: [exact_floats.total(row)], x, 1)[..., 0]

    def softmax(self, x: Array) -> Array:
        return _by_row(exact_floats.softmax, x, x.shape[-1])

    def normalize(self, x: Array, epsilon: float, weight: Array | None = None, bias: Array | None = None) -> Array:
        out = _by_row(lambda row: exact_floats.normalize(row, epsilon), x, x.shape[-1])
        with np.errstate(all="ignore"):
            out = out if weight is None else out * flat(weight, np.float32)
            return out if bias is None else out + flat(bias, np.float32)


def each(function: Callable[..., Any], *arrays: Array | float) -> list[Any]:
    """Call a function on Python numbers, for each element of the broadcast arrays."""
    columns = [array.ravel().tolist() for array in np.broadcast_arrays(*arrays)]
    return [function(*numbers) for numbers in zip(*columns, strict=True)]


def clamped(results: list[int], shape: tuple[int, ...], grid: QuantParams) -> tuple[Array, int]:
    """The reference's results with the zero point and the clamp, and how many were clipped."""
    counts_low, counts_high = grid.clips
    shifted = [result + grid.zero_point for result in results]
    held = [max(grid.low, min(x, grid.high)) for x in shifted]
    clipped = sum((counts_low and x < grid.low) or (counts_high and x > grid.high) for x in shifted)
    return np.array(held, grid.dtype).reshape(shape), clipped


def _by_row(function: Callable[[list[float]], list[float]], x: Array, cols: int) -> Array:
    rows = [function(x[at].tolist()) for at in np.ndindex(x.shape[:-1])]
    with np.errstate(over="ignore"):
        return np.array(rows, np.float32).reshape(*x.shape[:-1], cols)


Backend = KernelBackend | ReferenceBackend


def backend_named(kernels: str) -> Backend:
    """`vector` is the widest instruction set that the host has."""
    choices = ("vector", *instruction_sets(), "reference")
    if kernels not in choices:
        raise HwsimError(f"there are no '{kernels}' kernels on this machine; {suggest(str(kernels), choices)}")
    if kernels == "reference":
        return ReferenceBackend()
    return KernelBackend(instruction_sets()[0] if kernels == "vector" else kernels)
