"""The backend that runs the numba kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat, largest_magnitude
from hwsim.arith.modes import Rounding
from hwsim.arith.rounding import signed_range
from hwsim.arith.threads import over_rows
from hwsim.engine import dynamic, runtimes
from hwsim.engine.backend import Codes, Loaded, LoadedReals, Term
from hwsim.engine.grid import Grid
from hwsim.engine.multipliers import elementwise_settings, requantizer_settings
from hwsim.engine.operands import Filters, Matrices
from hwsim.engine.ports import Reals
from hwsim.engine.real_fast import RealKernels
from hwsim.engine.rescaling import NO_INTEGERS, rescaled
from hwsim.engine.rows import Rows
from hwsim.engine.window import Window
from hwsim.formats import QTensor
from hwsim.formats.scaling import ScaleRule
from hwsim.kernels import floats, output
from hwsim.spec import Spec
from hwsim.spec.sections import Average, Elementwise, Method, Quantizer, Requantize, Sum

_ONE, _ZERO = np.array(1), np.array(0)


def clamp_of(grid: Grid) -> output.Clamp:
    return output.Clamp(grid.zero_point, grid.low, grid.high, *map(int, grid.clips))


def _register_clamp(bits: int) -> output.Clamp:
    return output.Clamp(0, *signed_range(bits), 1, 1)


@dataclass(frozen=True)
class KernelBackend:
    isa: str

    def load_matrices(self, spec: Spec, b: Array, b_zero: Array) -> Loaded:
        return Matrices(self.isa, spec, b, b_zero)

    def load_filters(self, spec: Spec, filters: Array, zero: Array, window: Window, groups: int) -> Loaded:
        return Filters(self.isa, spec, filters, zero, window, groups)

    def load_reals(self, spec: Spec, b: Reals, window: Window | None, groups: int) -> LoadedReals:
        return RealKernels(self.isa, spec, b, window, groups)

    def read_out(self, stage: Requantize, registers: Array, bias: Array) -> tuple[Array, int]:
        x, events, wide = registers, 0, np.dtype(np.int64)
        if stage.readout_shift or stage.readout_bits < 8 * x.itemsize:
            shift, clamp = np.array(stage.readout_shift), _register_clamp(stage.readout_bits)
            dtype = wide if stage.readout_shift < 0 else x.dtype
            x, events = rescaled(self.isa, [Term(x, 0, _ONE)], _ZERO, shift, stage.readout_rounding, clamp, dtype)
        if bias.any():
            dtype = x.dtype if largest_magnitude(x) + largest_magnitude(bias) < 1 << 31 else wide
            x, more = rescaled(self.isa, [Term(x, 0, _ONE)], bias, _ZERO, Rounding.FLOOR, _register_clamp(64), dtype)
            events += more
        return x, events

    def requantize(
        self, stage: Requantize, x: Array, scale: Array, grid: Grid, noise: Array | None
    ) -> tuple[Array, int]:
        multiplier, shift = requantizer_settings(stage, scale)
        draws = NO_INTEGERS if noise is None else flat(noise)
        if stage.method is Method.FLOAT32:
            return _scale_in_float32(x, multiplier, stage.rounding, draws, grid)
        first_shift = stage.multiplier_bits - 1 if stage.double_rounding else 0
        terms = [Term(x, 0, multiplier)]
        return rescaled(self.isa, terms, _ZERO, shift, stage.rounding, clamp_of(grid), grid.dtype, first_shift, draws)

    def combine(self, unit: Elementwise, terms: Sequence[Term], offset: Array | float, grid: Grid) -> tuple[Array, int]:
        multipliers, constant, shift = elementwise_settings(unit, [term.ratio for term in terms], offset)
        scaled = [term._replace(ratio=m) for term, m in zip(terms, multipliers, strict=True)]
        return rescaled(self.isa, scaled, constant, shift, unit.rounding, clamp_of(grid), grid.dtype)

    def quantize(self, x: Array, grid: Grid, method: Quantizer = Quantizer.RECIPROCAL) -> tuple[Array, int]:
        if method is Quantizer.FUSED:
            return _nearest_codes(runtimes.multiply_add(x, runtimes.reciprocal(grid.unit), _zero_point(grid)), grid)
        if method is Quantizer.UNFUSED:
            with np.errstate(over="ignore"):
                return _nearest_codes(np.asarray(x * runtimes.reciprocal(grid.unit) + _zero_point(grid)), grid)
        if method is Quantizer.DIVIDE:
            with np.errstate(over="ignore"):
                return _nearest_steps(np.asarray(x / runtimes.single(grid.unit)), 1.0, grid)
        return _nearest_steps(x, 1 / grid.unit, grid)

    def quantize_dynamically(self, x: Array, rule: ScaleRule, axes: Sequence[int] | None) -> QTensor:
        return dynamic.quantized(x, rule, axes)

    def add_offsets(self, x: Array, offsets: Array) -> Array:
        return runtimes.multiply_add(x, 1.0, offsets)

    def add(self, unit: Elementwise, method: Sum, terms: Sequence[Codes], grid: Grid) -> tuple[Array, int]:
        if method is Sum.DEQUANTIZED:
            return _nearest_steps(runtimes.dequantized_sum(terms), runtimes.reciprocal(grid.unit), grid)
        if method is Sum.FUSED:
            return _nearest_codes(runtimes.fused_sum(terms, grid), grid)
        multipliers, shift = runtimes.ratio_multipliers(unit, terms, grid)
        scaled = [Term(term.x, term.zero_point, m) for term, m in zip(terms, multipliers, strict=True)]
        return rescaled(self.isa, scaled, _ZERO, shift, unit.rounding, clamp_of(grid), grid.dtype)

    def average(self, method: Average, sums: Array, counts: Array, unit: float, grid: Grid) -> tuple[Array, int]:
        own, target, sizes = runtimes.single(unit), runtimes.single(grid.unit), counts.astype(np.float32)
        ratios = own / (target * sizes) if method is Average.FLOAT32 else own / target / sizes
        if method is not Average.FUSED:
            return _nearest_steps(sums, ratios, grid)
        # The ratio may vary, so the exact product is the addend.
        products = np.asarray(sums.astype(np.float32).astype(np.float64) * ratios)
        return _nearest_codes(runtimes.multiply_add(np.full(sums.shape, _zero_point(grid)), 1.0, products), grid)

    def function(self, name: str, x: Array) -> Array:
        number, source, out = floats.FUNCTIONS.index(name), flat(x), np.empty(x.size, np.float32)
        over_rows(lambda first, end: floats.elementwise(number, source[first:end], out[first:end]), x.size, 4)
        return out.reshape(x.shape)

    def total(self, x: Array) -> Array:
        return _along_rows(floats.totals, x, 1)[..., 0]

    def softmax(self, x: Array) -> Array:
        return _along_rows(floats.softmax, x, x.shape[-1])

    def normalize(self, x: Array, epsilon: float) -> Array:
        return _along_rows(floats.normalize, x, x.shape[-1], float(epsilon))


def _scale_in_float32(
    x: Array, scale: Array, rounding: Rounding, noise: Array, grid: Grid, other_clamp: output.Clamp | None = None
) -> tuple[Array, int]:
    rows, source, clamp = Rows.of(x, scale), flat(x), other_clamp or clamp_of(grid)
    scales, out = rows.spread(scale, np.float32), aligned(x.size, grid.dtype)
    clipped = over_rows(
        lambda first, end: output.scale_in_float32(
            first, end, rows.cols, source, scales, rows.stride, rounding.number, noise, clamp, out
        ),
        rows.count,
        rows.cols,
    )
    return out.reshape(x.shape), sum(clipped)


def _nearest_steps(x: Array, scale: Array | np.float32 | float, grid: Grid) -> tuple[Array, int]:
    return _scale_in_float32(x, np.asarray(scale, np.float32), Rounding.NEAREST_EVEN, NO_INTEGERS, grid)


def _nearest_codes(x: Array, grid: Grid) -> tuple[Array, int]:
    """Of floats that already include the zero point."""
    return _scale_in_float32(
        x, np.ones((), np.float32), Rounding.NEAREST_EVEN, NO_INTEGERS, grid, clamp_of(grid)._replace(zero_point=0)
    )


def _zero_point(grid: Grid) -> np.float32:
    return np.float32(grid.zero_point)


def _along_rows(kernel: Callable[..., None], x: Array, out_cols: int, *settings: float) -> Array:
    count, cols = math.prod(x.shape[:-1]), x.shape[-1]
    source, out = flat(x).reshape(count, cols), np.empty((count, out_cols), np.float32)
    over_rows(lambda first, end: kernel(source[first:end], np.empty(cols), out[first:end], *settings), count, 4 * cols)
    return out.reshape(*x.shape[:-1], out_cols)
