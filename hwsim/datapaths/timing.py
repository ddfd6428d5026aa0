"""Where and when the array works on each product."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.spec.sections import Dataflow, PeArray, Timing

_AXES = {Dataflow.WEIGHT_STATIONARY: "knm", Dataflow.OUTPUT_STATIONARY: "mnk", Dataflow.INPUT_STATIONARY: "kmn"}


class Gemm(NamedTuple):
    """`count` products of an (m, k) and a (k, n) matrix. `slots` is k plus the multipliers left idle."""

    count: int  # type: ignore[assignment]
    m: int
    n: int
    k: int
    slots: int

    @property
    def macs(self) -> int:
        return self.count * self.m * self.n * self.k

    def per_sample(self, samples: int, is_convolution: bool) -> "Gemm":
        """One sample's share of a batch. A convolution's count is its groups, which no batch changes."""
        if self.count % samples == 0 and not is_convolution:
            return self._replace(count=self.count // samples)
        return self._replace(m=self.m // samples) if self.m % samples == 0 else self


class Savings(NamedTuple):
    """Of N:M support and zero skipping, against the same array without them."""

    macs: int = 0
    cycles: int = 0
    misfit: str | None = None
    """Why the weights do not meet the array's pattern, and so run without it."""


NO_SAVINGS = Savings()


class Sizes(NamedTuple):
    """g products of an (m, k) and a (k, n) matrix; or one position in them."""

    g: int
    m: int
    k: int
    n: int

    def along(self, axes: str) -> tuple[int, ...]:
        return tuple(getattr(self, axis) for axis in axes)


class PeCycle(NamedTuple):
    """Where and when one product is worked out."""

    tile: int
    row: int
    col: int
    cycle: int | None


@dataclass(frozen=True)
class Tiling:
    """Tiles follow each other for each product, then across the array, and innermost down it."""

    array: PeArray
    sizes: Sizes
    rate: Fraction = Fraction(1)
    """The products that a PE takes in a cycle."""

    @property
    def lanes(self) -> int:
        """The neighbours along k that a PE takes together, in one beat. At a whole rate, a beat is a cycle."""
        return math.ceil(self.rate)

    def _beat_of(self, axis: str, position: int) -> int:
        return position // self.lanes if axis == "k" else position

    def _cycles_of(self, beats: int) -> int:
        return math.ceil(beats * self.lanes / self.rate)

    @property
    def axes(self) -> str:
        """Which of m, k and n runs down the array, which across it, and which streams through."""
        return _AXES[self.array.dataflow]

    @property
    def edges(self) -> dict[str, int]:
        """A tile's extent along each of the two axes that lie on the array."""
        return {
            self.axes[0]: self.array.rows * (self.lanes if self.axes[0] == "k" else 1),
            self.axes[1]: self.array.cols,
        }

    def tiles_along(self, axis: str) -> int:
        return -(-self.sizes.along(axis)[0] // self.edges[axis])

    @property
    def count(self) -> int:
        return self.sizes.g * self.tiles_along(self.axes[0]) * self.tiles_along(self.axes[1])

    @property
    def padded(self) -> Sizes:
        return self.sizes._replace(**{axis: self.tiles_along(axis) * edge for axis, edge in self.edges.items()})

    @property
    def is_skewed(self) -> bool:
        """Whether operands pass from PE to PE, so that each works a cycle after those above it and to its left."""
        return self.array.timing in (Timing.SYSTOLIC, Timing.OVERLAPPED)

    @property
    def lead(self) -> int:
        """The beats from a tile's start to its first product: the loading of what stays in the PEs."""
        load = self.array.rows * (self.is_skewed and self.array.dataflow is not Dataflow.OUTPUT_STATIONARY)
        return load + (self.array.timing is Timing.OVERLAPPED)

    def _period(self, streamed: Array | int) -> Array:
        """The beats from the start of a tile with so long a stream to the start of the next."""
        array = self.array
        if array.timing is Timing.OVERLAPPED:
            return np.asarray(np.maximum(-(-streamed // array.burst) * array.burst, array.rows))
        return np.asarray(streamed + self.lead + (array.rows + array.cols - 2) * self.is_skewed)

    @property
    def _latency(self) -> int:
        """What overlapped tiles pay only once: a load or an unload, the skew, and a cycle at each end."""
        return self._cycles_of(2 * self.array.rows + self.array.cols) * (self.array.timing is Timing.OVERLAPPED)

    @cached_property
    def cycles_per_tile(self) -> int | None:
        """Without stalls. The systolic counts are SCALE-Sim's, which prints one less in all."""
        if self.array.timing is Timing.UNMODELLED:
            return None
        (streamed,) = self.sizes.along(self.axes[2])
        return self._cycles_of(int(self._period(self._beat_of(self.axes[2], streamed - 1) + 1)))

    @property
    def cycles(self) -> int | None:
        if self.cycles_per_tile is None:
            return None
        return (self.count * self.cycles_per_tile + self._latency) * all(self.sizes)

    def beats_of(self, block: Sizes) -> Array:
        """For one product of this size, without the latency. The sizes may be arrays."""
        down, across = (-(-getattr(block, axis) // edge) for axis, edge in self.edges.items())
        return np.asarray(
            down * across * self._period(self._beat_of(self.axes[2], getattr(block, self.axes[2]) - 1) + 1)
        )

    def cycles_at(self, depths: Array) -> int | None:
        """If each (g, m, n) output takes only so many products. Those that share the array wait for the longest."""
        if self.cycles_per_tile is None:
            return None
        for axis in self.edges.keys() - {"k"}:
            starts = np.arange(0, self.sizes.along(axis)[0], self.edges[axis])
            depths = np.maximum.reduceat(depths, starts, "gmn".index(axis))
        streams = depths
        if "k" in self.edges:  # A vector streams through as many tiles along k as its products fill.
            passes = np.moveaxis(-(-depths // self.edges["k"]), "gmn".index(self.axes[2]), -1)
            lines, width = math.prod(passes.shape[:2]), int(passes.max()) + 1
            bins = passes.reshape(lines, -1) + width * np.arange(lines)[:, None]
            streams = np.bincount(bins.ravel(), minlength=lines * width).reshape(lines, width)[:, :0:-1].cumsum(1)
        return int(self._period(streams[streams > 0]).sum()) + self._latency * bool(streams.any())

    def place(self, at: Sizes) -> PeCycle:
        """Of one product. Cycles count from 0."""
        down, across, streamed = at.along(self.axes)
        down, streamed = self._beat_of(self.axes[0], down), self._beat_of(self.axes[2], streamed)
        (tile_row, row), (tile_col, col) = divmod(down, self.array.rows), divmod(across, self.array.cols)
        tile = (at.g * self.tiles_along(self.axes[1]) + tile_col) * self.tiles_along(self.axes[0]) + tile_row
        if self.cycles_per_tile is None:
            return PeCycle(tile, row, col, None)
        delay = self.lead + (row + col) * self.is_skewed
        return PeCycle(tile, row, col, tile * self.cycles_per_tile + self._cycles_of(delay + streamed))

    def last_place(self, g: int, m: int, n: int) -> PeCycle:
        """Where an output is finished: at the foot of its column, or in the PE that holds it."""
        return self.place(Sizes(g, m, self.padded.k - 1, n))

    def extent(self, tile: int) -> tuple[int, dict[str, range]]:
        """The product that a tile belongs to, and its share of m, k and n, without padding."""
        rest, tile_row = divmod(tile, self.tiles_along(self.axes[0]))
        g, tile_col = divmod(rest, self.tiles_along(self.axes[1]))
        shares = {axis: range(getattr(self.sizes, axis)) for axis in "mkn"}
        for (axis, edge), number in zip(self.edges.items(), (tile_row, tile_col), strict=True):
            shares[axis] = shares[axis][number * edge : (number + 1) * edge]
        return g, shares
