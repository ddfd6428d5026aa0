"""Running the output stage's kernels: multiply by integers, shift, round and clamp."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat, largest_magnitude
from hwsim.arith.modes import Rounding
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import over_rows
from hwsim.arith.tile import Shape
from hwsim.engine.kernels import output
from hwsim.engine.quant_params import QuantParams

# Where one setting serves a whole tensor, the tensor is cut into rows of this length.
_FLAT_COLS = 512


@dataclass(frozen=True)
class RowView:
    """A tensor seen as rows, so that settings which broadcast against it repeat on each or have their own."""

    shape: tuple[int, ...]
    count: int
    cols: int
    stride: int

    @classmethod
    def of(cls, x: Array, *settings: Array) -> "RowView":
        varied = np.broadcast_shapes(*(setting.shape for setting in settings))
        by_column = x.ndim > 0 and x.shape[-1] > 1 and np.prod(varied) == np.prod(varied[-1:]) > 1
        cols = x.shape[-1] if by_column else _FLAT_COLS
        return cls(x.shape, -(-x.size // cols), cols, 0 if by_column or np.prod(varied) == 1 else cols)

    def spread(self, setting: Array, dtype: type = np.int64) -> Array:
        if self.stride:
            return flat(np.broadcast_to(setting, self.shape), dtype)
        return flat(np.broadcast_to(setting.reshape(-1), self.cols), dtype)


NO_INTEGERS, _NO_FLOATS = flat(np.empty(0, np.int64)), flat(np.empty(0))
_CHECK = SelfCheck("the output stage", output.rescale, output.rescale_to_even)


class ScaledTerm(NamedTuple):
    """(x − zero_point)·ratio, where ratio is one number or one for each position on x's last axis."""

    x: Array
    zero_point: int
    ratio: Array | float


def clamp_of(grid: QuantParams) -> output.Clamp:
    return output.Clamp(grid.zero_point, grid.low, grid.high, *map(int, grid.clips))


def rescaled(
    isa: str,
    terms: Sequence[ScaledTerm],
    offset: Array,
    shift: Array,
    rounding: Rounding,
    clamp: output.Clamp,
    dtype: np.dtype,
    first_shift: int = 0,
    noise: Array = NO_INTEGERS,
) -> tuple[Array, int]:
    """The result, and how many were clipped. The terms' ratios are integer multipliers here."""
    left = np.maximum(-shift, 0)
    multipliers = [np.asarray(term.ratio, np.int64) << left for term in terms]
    offset, shift = np.asarray(offset << left), np.asarray(shift + left)
    sizes = [
        (_magnitude(t.x) + abs(t.zero_point), largest_magnitude(m)) for t, m in zip(terms, multipliers, strict=True)
    ]
    whole = largest_magnitude(offset) + sum(x * multiplier for x, multiplier in sizes)
    # A lone product may be longer than a float64, since a fused multiply-add rounds it only once.
    is_exact = whole < 1 << 53 or (len(terms) == 1 and not offset.any() and max(sizes[0]) < 1 << 53)
    in_floats = (
        rounding is Rounding.NEAREST_EVEN
        and not first_shift
        and is_exact
        and whole >> int(shift.min(initial=64)) < 1 << 50
        and max(dtype.itemsize, *(term.x.itemsize for term in terms)) <= 4
    )
    rows = RowView.of(terms[0].x, *multipliers, offset, shift)

    def spread(setting: Array | None) -> Array:
        if setting is None:
            return _NO_FLOATS if in_floats else NO_INTEGERS
        return rows.spread(np.ldexp(setting, -shift), np.float64) if in_floats else rows.spread(setting)

    common = np.result_type(np.int16, *(term.x for term in terms))
    x = flat(terms[0].x, common)
    other = flat(terms[1].x, common) if len(terms) > 1 else x[:0]
    factors = output.Factors(
        spread(multipliers[0]),
        spread(multipliers[1] if len(terms) > 1 else None),
        spread(offset if offset.any() else None),
        NO_INTEGERS if in_floats else rows.spread(shift),
        rows.stride,
        terms[0].zero_point,
        terms[-1].zero_point,
        first_shift,
        rounding.number,
    )
    if in_floats:
        return _CHECK(isa, partial(_run, output.rescale_to_even, 64, rows, (x, other, factors, clamp), dtype))
    bits = 64 if whole + (1 << largest_magnitude(shift)) + abs(clamp.zero_point) < 1 << 63 else 128
    return _CHECK(isa, partial(_run, output.rescale, bits, rows, (x, other, factors, noise, clamp), dtype))


def _run(
    kernel: Callable[..., int], bits: int, rows: RowView, given: tuple[object, ...], dtype: np.dtype, isa: str
) -> tuple[Array, int]:
    tile = Shape(isa, bits, rows=1, vectors=4 if kernel is output.rescale_to_even else 2)
    out = aligned(math.prod(rows.shape), dtype)
    clipped = over_rows(lambda first, end: kernel(tile, first, end, rows.cols, *given, out), rows.count, rows.cols)
    return out.reshape(rows.shape), sum(clipped)


def _magnitude(x: Array) -> int:
    return largest_magnitude(x) if x.itemsize == 8 else 1 << (8 * x.itemsize - 1)


def requantized_in_float32(
    x: Array, scale: Array, rounding: Rounding, noise: Array, grid: QuantParams, other_clamp: output.Clamp | None = None
) -> tuple[Array, int]:
    rows, source, clamp = RowView.of(x, scale), flat(x), other_clamp or clamp_of(grid)
    scales, out = rows.spread(scale, np.float32), aligned(x.size, grid.dtype)
    clipped = over_rows(
        lambda first, end: output.scale_in_float32(
            first, end, rows.cols, source, scales, rows.stride, rounding.number, noise, clamp, out
        ),
        rows.count,
        rows.cols,
    )
    return out.reshape(x.shape), sum(clipped)
