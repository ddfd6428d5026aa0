"""The backend that hands every single number to the reference."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine import dynamic
from hwsim.engine.backend import STAGES, Codes, Loaded, LoadedReals, Sums, Term
from hwsim.engine.grid import Grid
from hwsim.engine.ports import Reals
from hwsim.engine.real_slow import RealReference
from hwsim.engine.window import Window
from hwsim.formats import QTensor
from hwsim.formats.scaling import ScaleRule
from hwsim.reference import floats, output, runtimes
from hwsim.reference.convolution import window_pairs
from hwsim.reference.dot import Pair, dot
from hwsim.spec import Spec
from hwsim.spec.sections import Average, Elementwise, Quantizer, Requantize, Sum
from hwsim.spec.stages import product_table

_Operands = Callable[..., tuple[Sequence[Pair], tuple[int, int]]]
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _sums(spec: Spec, shape: tuple[int, ...], operands: _Operands, start: Array, bias: Array) -> Sums:
    start, bias = np.broadcast_to(start, shape), np.broadcast_to(bias, shape)
    table = product_table(spec)
    # A negative index counts from the end, as two's complement does.
    multiply = operator.mul if table is None else table.item
    dots = [dot(spec, *operands(*at), int(start[at]), int(bias[at]), multiply) for at in np.ndindex(shape)]
    overflows = sum((one.overflows for one in dots), Counter())
    columns = np.array([(d.register, d.output_bias, d.overflows.total()) for d in dots], np.int64).reshape(-1, 3)
    registers, output_bias, overflow_map = (column.reshape(shape) for column in columns.T)
    observed_bits = max((one.bits_needed for one in dots), default=1)
    return Sums(registers, output_bias, {stage: overflows[stage] for stage in STAGES}, observed_bits, overflow_map)


@dataclass
class _Matrices:
    spec: Spec
    b: Array
    b_zero: Array

    def multiply(self, a: Array, a_zero: Array, start: Array, bias: Array, map_overflows: bool) -> Sums:
        shape = (*a.shape[:2], self.b.shape[2])
        a_zeros, b_zeros = np.broadcast_to(a_zero, shape), np.broadcast_to(self.b_zero, shape)

        def operands(g: int, m: int, n: int) -> tuple[Sequence[Pair], tuple[int, int]]:
            pairs = list(zip(a[g, m].tolist(), self.b[g, :, n].tolist(), strict=True))
            return pairs, (int(a_zeros[g, m, n]), int(b_zeros[g, m, n]))

        return _sums(self.spec, shape, operands, start, bias)


@dataclass
class _Filters:
    spec: Spec
    filters: Array
    zero: Array
    window: Window
    groups: int

    def multiply(self, a: Array, a_zero: Array, start: Array, bias: Array, map_overflows: bool) -> Sums:
        window, images, kernels = self.window, a.tolist(), self.filters.tolist()
        a_zeros = np.broadcast_to(a_zero.reshape(-1), len(a)).tolist()
        channels = self.filters.shape[1]

        def operands(n: int, y: int, x: int, o: int) -> tuple[Sequence[Pair], tuple[int, int]]:
            first = o // (len(kernels) // self.groups) * channels
            corner = y * window.stride[0] - window.padding[0][0], x * window.stride[1] - window.padding[1][0]
            image = images[n][first : first + channels]
            pairs = window_pairs(self.spec.convolution, image, kernels[o], corner, window.dilation, a_zeros[n])
            return pairs, (a_zeros[n], int(self.zero[o]))

        return _sums(self.spec, (len(a), *window.output_size(*a.shape[2:]), len(kernels)), operands, start, bias)


def _each(function: Callable[..., Any], *arrays: Array | float) -> list[Any]:
    """Call a function on Python numbers, for each element of the broadcast arrays."""
    columns = [array.ravel().tolist() for array in np.broadcast_arrays(*arrays)]
    return [function(*numbers) for numbers in zip(*columns, strict=True)]


def on_grid(results: list[int], shape: tuple[int, ...], grid: Grid) -> tuple[Array, int]:
    counts_low, counts_high = grid.clips
    shifted = [result + grid.zero_point for result in results]
    held = [max(grid.low, min(x, grid.high)) for x in shifted]
    clipped = sum((counts_low and x < grid.low) or (counts_high and x > grid.high) for x in shifted)
    return np.array(held, grid.dtype).reshape(shape), clipped


def _by_row(function: Callable[[list[float]], list[float]], x: Array, cols: int) -> Array:
    rows = [function(x[at].tolist()) for at in np.ndindex(x.shape[:-1])]
    with np.errstate(over="ignore"):
        return np.array(rows, np.float32).reshape(*x.shape[:-1], cols)


class ReferenceBackend:
    def load_matrices(self, spec: Spec, b: Array, b_zero: Array) -> Loaded:
        return _Matrices(spec, b, b_zero)

    def load_filters(self, spec: Spec, filters: Array, zero: Array, window: Window, groups: int) -> Loaded:
        return _Filters(spec, filters, zero, window, groups)

    def load_reals(self, spec: Spec, b: Reals, window: Window | None, groups: int) -> LoadedReals:
        return RealReference(spec, b, window, groups)

    def read_out(self, stage: Requantize, registers: Array, bias: Array) -> tuple[Array, int]:
        pairs = _each(lambda register, b: output.read_out(stage, register, b), registers, bias)
        return np.array([x for x, _ in pairs], np.int64).reshape(registers.shape), sum(n for _, n in pairs)

    def requantize(
        self, stage: Requantize, x: Array, scale: Array, grid: Grid, noise: Array | None
    ) -> tuple[Array, int]:
        draws = 0 if noise is None else noise
        return on_grid(_each(lambda *numbers: output.requantize(stage, *numbers), x, scale, draws), x.shape, grid)

    def combine(self, unit: Elementwise, terms: Sequence[Term], offset: Array | float, grid: Grid) -> tuple[Array, int]:
        def one(constant: float, *numbers: Any) -> int:
            centred = [(numbers[2 * i] - term.zero_point, numbers[2 * i + 1]) for i, term in enumerate(terms)]
            return output.combine(unit, centred, constant)

        results = _each(one, offset, *(part for term in terms for part in (term.x, term.ratio)))
        return on_grid(results, terms[0].x.shape, grid)

    def quantize(self, x: Array, grid: Grid, method: Quantizer = Quantizer.RECIPROCAL) -> tuple[Array, int]:
        finite = np.clip(x, -_FLOAT32_MAX, _FLOAT32_MAX)
        results = _each(lambda v: runtimes.quantize(method, v, grid.unit, grid.zero_point), finite)
        return on_grid(results, x.shape, grid)

    def quantize_dynamically(self, x: Array, rule: ScaleRule, axes: Sequence[int] | None) -> QTensor:
        return dynamic.quantized_in_numpy(x, rule, axes)

    def add_offsets(self, x: Array, offsets: Array) -> Array:
        return np.array([*map(float, _each(runtimes.add_offset, x, offsets))], np.float32).reshape(x.shape)

    def add(self, unit: Elementwise, method: Sum, terms: Sequence[Codes], grid: Grid) -> tuple[Array, int]:
        def one(*numbers: int) -> int:
            codes = [(x, term.zero_point, term.unit) for x, term in zip(numbers, terms, strict=True)]
            return runtimes.add(unit, method, codes, grid.unit, grid.zero_point)

        return on_grid(_each(one, *(term.x for term in terms)), terms[0].x.shape, grid)

    def average(self, method: Average, sums: Array, counts: Array, unit: float, grid: Grid) -> tuple[Array, int]:
        results = _each(lambda x, n: runtimes.average(method, x, n, unit, grid.unit, grid.zero_point), sums, counts)
        return on_grid(results, sums.shape, grid)

    def function(self, name: str, x: Array) -> Array:
        return _by_row(lambda row: [floats.FUNCTIONS[name](row[0])], x[..., None], 1)[..., 0]

    def total(self, x: Array) -> Array:
        return _by_row(lambda row: [floats.total(row)], x, 1)[..., 0]

    def softmax(self, x: Array) -> Array:
        return _by_row(floats.softmax, x, x.shape[-1])

    def normalize(self, x: Array, epsilon: float) -> Array:
        return _by_row(lambda row: floats.normalize(row, epsilon), x, x.shape[-1])
