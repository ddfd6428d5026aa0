"""Running the output stage's kernels: multiply by integers, shift, round and clamp."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hwsim.arith.arrays import Array, with_axes
from hwsim.arith.buffers import aligned, flat, largest_magnitude, memory_order
from hwsim.arith.clamping import NEAR, Clamp
from hwsim.arith.modes import Rounding
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import over_rows
from hwsim.arith.tile import Shape
from hwsim.datapaths.plan import Latest
from hwsim.engine.kernels import output
from hwsim.engine.quant_params import QuantParams

# A tensor whose settings repeat is cut into rows of about this length, in whole tiles.
_FLAT_COLS, _TILE_COLS = 512, 32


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
        period = math.prod(varied)
        if period != math.prod(varied[-1:]) or not period:
            return cls(x.shape, -(-x.size // _FLAT_COLS), _FLAT_COLS, _FLAT_COLS)
        cols = math.lcm(period, _TILE_COLS) if period < _FLAT_COLS else period
        cols *= max(_FLAT_COLS // cols, 1)
        return cls(x.shape, -(-x.size // cols), cols, 0)

    def spread(self, setting: Array, dtype: type = np.int64) -> Array:
        if self.stride:
            return flat(np.broadcast_to(setting, self.shape), dtype)
        return flat(np.broadcast_to(setting.reshape(-1), (self.cols // setting.size, setting.size)), dtype)


NO_INTEGERS, _NO_FLOATS = flat(np.empty(0, np.int64)), flat(np.empty(0))
_CHECK = SelfCheck("the output stage", output.rescale, output.rescale_to_even)
_tile = cache(Shape)


class ScaledTerm(NamedTuple):
    """(x − zero_point)·ratio, where the ratio broadcasts against the tensor x."""

    zero_point: int
    ratio: Array | float


def clamp_of(grid: QuantParams) -> Clamp:
    return Clamp(grid.zero_point, grid.low, grid.high, *map(int, grid.clips))


class _Launch(NamedTuple):
    """What a `Rescaler` works out for tensors of one layout."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    back: tuple[int, ...]
    rows: RowView
    source_dtype: np.dtype
    lane_bits: int
    factors: output.Factors | output.FloatFactors


@dataclass
class Rescaler:
    """(Σ (x − zero point)·multiplier + offset) / 2**shift for one or two tensors, rounded and clamped.

    Tensors and settings broadcast against each other. The results lie in memory as the largest tensor does.
    """

    isa: str
    zero_points: Sequence[int]
    multipliers: Sequence[Array]
    offset: Array
    shift: Array
    rounding: Rounding
    clamp: Clamp
    dtype: np.dtype
    first_shift: int = 0
    _launch: Latest[_Launch] = field(default_factory=Latest, init=False)

    def __call__(self, *tensors: Array, draws: Array | None = None) -> tuple[Array, int]:
        """The results, and how many were clipped. `draws` are for stochastic rounding."""
        layout = [(x.shape, x.strides, x.dtype, _magnitude(x)) for x in tensors]
        shape, order, back, rows, source_dtype, lane_bits, factors = self._launch.get(layout, self._prepare, tensors)

        def source(x: Array, dtype: DTypeLike) -> Array:
            return flat((x if x.shape == shape else np.broadcast_to(x, shape)).transpose(order), dtype)

        x = source(tensors[0], source_dtype)
        given: tuple[Any, ...] = x, source(tensors[1], source_dtype) if len(tensors) > 1 else x[:0], factors
        loop: Callable[..., int] = output.rescale_to_even
        vectors = 4
        if isinstance(factors, output.Factors):
            loop, vectors = output.rescale, 2
            given += (NO_INTEGERS if draws is None else source(draws, draws.dtype),)

        def run(isa: str) -> tuple[Array, int]:
            tile, out = _tile(isa, lane_bits, 1, vectors), aligned(len(x), self.dtype)
            clipped = over_rows(
                lambda i, j: loop(tile, i, j, rows.cols, *given, self.clamp, out), rows.count, rows.cols
            )
            return out.reshape(rows.shape).transpose(back), sum(clipped)

        return _CHECK(self.isa, run)

    def _prepare(self, tensors: Sequence[Array]) -> _Launch:
        shape = np.broadcast_shapes(*(x.shape for x in (*tensors, *self.multipliers, self.offset, self.shift)))
        largest = with_axes(max(tensors, key=np.size), len(shape))
        (order, back), left, clamp = memory_order(largest), np.maximum(-self.shift, 0), self.clamp
        settings = self.shift + left, *(np.asarray(x, np.int64) << left for x in (self.offset, *self.multipliers))
        shift, offset, *multipliers = (with_axes(np.asarray(x), len(shape)).transpose(order) for x in settings)
        rows = RowView.of(np.broadcast_to(largest, shape).transpose(order), *multipliers, offset, shift)
        sizes = [
            (_magnitude(x) + abs(zero), largest_magnitude(multiplier))
            for x, zero, multiplier in zip(tensors, self.zero_points, multipliers, strict=True)
        ]
        whole = largest_magnitude(offset) + sum(x * multiplier for x, multiplier in sizes)
        # A lone product may be longer than a float64, since a fused multiply-add rounds it only once.
        is_lone = len(tensors) == 1 and not (offset.any() or self.zero_points[0])
        source_dtype = np.result_type(np.int16, *tensors)
        launch = partial(_Launch, shape, order, back, rows, source_dtype)
        if (
            self.rounding is Rounding.NEAREST_EVEN
            and not self.first_shift
            and (max(sizes[0]) if is_lone else whole) < 1 << 53
            and (most := whole >> int(shift.min(initial=64))) < 1 << 50
            and max(abs(end - clamp.zero_point) for end in (clamp.low, clamp.high)) < NEAR
            and max(self.dtype.itemsize, source_dtype.itemsize) <= 4
        ):
            offset = offset - sum(zero * x for zero, x in zip(self.zero_points, multipliers, strict=True))
            are_uniform = all(x.size == 1 for x in (*multipliers, offset, shift))
            floats = [rows.spread(np.ldexp(x, -shift), np.float64) for x in (*multipliers, offset)]
            of_other, added = floats[1] if len(tensors) > 1 else _NO_FLOATS, _NO_FLOATS if is_lone else floats[-1]
            return launch(64, output.FloatFactors(floats[0], of_other, added, rows.stride, are_uniform, most >= NEAR))
        factors = output.Factors(
            rows.spread(multipliers[0]),
            rows.spread(multipliers[1]) if len(tensors) > 1 else NO_INTEGERS,
            rows.spread(offset) if offset.any() else NO_INTEGERS,
            rows.spread(shift),
            rows.stride,
            self.zero_points[0],
            self.zero_points[-1],
            self.first_shift,
            self.rounding.number,
        )
        return launch(64 if whole + (1 << largest_magnitude(shift)) + abs(clamp.zero_point) < 1 << 63 else 128, factors)


def _magnitude(x: Array) -> int:
    return 1 << (largest_magnitude(x).bit_length() if x.itemsize == 8 else 8 * x.itemsize - 1)


def requantized_in_float32(
    x: Array, scale: Array, rounding: Rounding, noise: Array, grid: QuantParams
) -> tuple[Array, int]:
    rows, source, clamp = RowView.of(x, scale), flat(x), clamp_of(grid)
    scales, out = rows.spread(scale, np.float32), aligned(x.size, grid.dtype)
    clipped = over_rows(
        lambda first, end: output.scale_in_float32(
            first, end, rows.cols, source, scales, rows.stride, rounding.number, noise, clamp, out
        ),
        rows.count,
        rows.cols,
    )
    return out.reshape(x.shape), sum(clipped)
