"""One product through a double-buffered SRAM: the blocks that fit, their DRAM traffic, and their time.

The product is cut into blocks along m, k and n, with k innermost. In each step the array works on one block, while
the DRAM brings the next one's operands and takes the last one's finished outputs. A step ends when both are done.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths.timing import Sizes, Tiling

_Index = list[Array]
"""A block's place: its product, and its number along the outer axis, the inner axis and k."""


class Job(NamedTuple):
    """A product, with the bits that each of its parts takes in the SRAM and brings over the DRAM's channel."""

    tiling: Tiling
    cycles: int
    """Of the array, if the product is one block."""
    row_step: int
    """Blocks are multiples of it along m: whole rows of an image. Along k, they take channels with all their taps."""
    row_bits: float
    """Of the left operand, for each m over all of k. A convolution has its image's, and not its patches'."""
    halo_bits: float
    """What the blocks of a cut image each read beyond their own rows."""
    weight_bits: float
    sum_bits: int
    output_bits: float
    moves_inputs: bool
    moves_weights: bool
    moved_output_bits: float
    """For each output: what is written to DRAM, and what the steps after the layer read from it."""
    vector_cycles: float
    """For each output."""
    holds_inputs: bool
    """Whether the whole input and output have room, so that no input is read twice."""


class Room(NamedTuple):
    """In bits: the most that may go to input blocks, weight blocks, sums, weights and sums together, and all."""

    inputs: float = math.inf
    weights: float = math.inf
    sums: float = math.inf
    weights_and_sums: float = math.inf
    total: float = math.inf


class Blocking(NamedTuple):
    """A block's extents. Each field is a number, or an array with one for each of several blockings."""

    m: Any
    k: Any
    n: Any
    is_m_outer: Any


class Schedule(NamedTuple):
    blocking: Blocking
    cycles: float
    array_cycles: float
    dram_bits: float


def blockings(job: Job) -> Blocking:
    """Each axis whole, or halved again and again down to one tile, in both orders."""
    tiling = job.tiling

    def extents(axis: str) -> list[int]:
        size, edge = tiling.sizes.along(axis)[0], tiling.edges.get(axis, tiling.lanes if axis == "k" else 1)
        unit = edge if axis != "m" else job.row_step * -(-edge // job.row_step)
        units = -(-size // unit)
        return sorted({min(-(-units // 2**halvings) * unit, size) for halvings in range(units.bit_length() + 1)})

    return Blocking(*(x.ravel() for x in np.meshgrid(*map(extents, "mkn"), [False, True], indexing="ij")))


def footprints(job: Job, block: Blocking) -> Room:
    """What the blocks need. Operands have two buffers each, and the last block's outputs wait beside the sums."""
    sizes = job.tiling.sizes
    inputs = 2 * (block.m * job.row_bits + job.halo_bits * (block.m < sizes.m)) * block.k / sizes.k
    weights, sums = 2 * block.k * block.n * job.weight_bits, block.m * block.n * job.sum_bits
    outputs = block.m * block.n * job.output_bits
    inputs, outputs = (x * (not job.holds_inputs) for x in (inputs, outputs))
    return Room(inputs, weights, sums + outputs, weights + sums, inputs + weights + sums + outputs)


def quickest(job: Job, room: Room, bits_per_cycle: float) -> Schedule | None:
    """Of the blockings that fit; then the one with the least traffic. None if none fits."""
    options = blockings(job)
    fits = np.all([need <= most for need, most in zip(footprints(job, options), room, strict=True)], axis=0)
    if not fits.any():
        return None
    options = Blocking(*(np.asarray(x)[fits] for x in options))
    cycles, array_cycles, dram_bits = timed(job, options, bits_per_cycle)
    best = np.lexsort((dram_bits, cycles.round(6)))[0]
    return Schedule(
        Blocking(*(np.asarray(x)[best].item() for x in options)),
        *(x[best].item() for x in (cycles, array_cycles, dram_bits)),
    )


def timed(job: Job, block: Blocking, bits_per_cycle: float) -> tuple[Array, Array, Array]:
    """The cycles in all, those of the array, and the DRAM's bits, for each of these blockings.

    Along an axis, the steps between the first and the last but one are all alike, so four of them stand for all.
    """
    steps = _Steps(job, block)
    index, repeats = [], np.ones((), np.int64)
    for axis, count in enumerate(steps.counts):
        kinds = [(0, 1), (count - 1, count > 1), (count - 2, count > 2), (1, np.maximum(count - 3, 0))][: count.max()]
        places, times = (np.array(np.broadcast_arrays(count, *x)[1:]) for x in zip(*kinds, strict=True))
        shape = (len(kinds), *[1] * (3 - axis), -1)
        index.append(places.reshape(shape))
        repeats = repeats * times.reshape(shape)
    (following, has_next), (previous, has_previous) = steps.neighbour(index, 1), steps.neighbour(index, -1)
    moved = steps.loaded(following) * has_next + steps.stored(previous) * has_previous
    array = steps.array_cycles(index)
    busy = array + steps.finished(index) * job.vector_cycles
    ends = steps.loaded([0 * x for x in steps.counts]) + steps.stored([x - 1 for x in steps.counts])

    def total(x: Array) -> Array:
        return np.asarray((x * repeats).sum((0, 1, 2, 3)))

    return total(np.maximum(busy, moved / bits_per_cycle)) + ends / bits_per_cycle, total(array), total(moved) + ends


class _Steps:
    def __init__(self, job: Job, block: Blocking) -> None:
        self.job, self.block, self.sizes = job, block, job.tiling.sizes
        self.along = {axis: np.asarray(-(-getattr(self.sizes, axis) // getattr(block, axis))) for axis in "mkn"}
        outer, inner = (np.where(block.is_m_outer, self.along[a], self.along[b]) for a, b in ("mn", "nm"))
        self.counts = [np.full_like(outer, self.sizes.g), outer, inner, self.along["k"]]

    def neighbour(self, index: _Index, direction: int) -> tuple[_Index, Array]:
        """The next or the previous step, and whether there is one."""
        moved, carry = [], np.ones((), bool)
        for place, count in zip(index[::-1], self.counts[::-1], strict=True):
            wraps = place == (count - 1 if direction > 0 else 0)
            moved.append(np.where(carry, np.where(wraps, count - 1 - place, place + direction), place))
            carry = carry & wraps
        return moved[::-1], ~carry

    def _place(self, index: _Index, axis: str) -> Array:
        return index[3] if axis == "k" else np.where(self.block.is_m_outer == (axis == "m"), index[1], index[2])

    def _extent(self, index: _Index, axis: str) -> Array:
        whole = getattr(self.block, axis)
        return np.asarray(np.minimum(whole, getattr(self.sizes, axis) - self._place(index, axis) * whole))

    def loaded(self, index: _Index) -> Array:
        """An operand's block stays for as long as the steps use it one after the other."""
        job, (m, k, n) = self.job, (self._extent(index, axis) for axis in "mkn")
        is_deep, is_cut = self.along["k"] > 1, self.along["m"] > 1
        inputs_return = (is_deep | (is_cut & ~self.block.is_m_outer)) & (not job.holds_inputs)
        weights_return = is_deep | ((self.along["n"] > 1) & self.block.is_m_outer)
        inputs = (m * job.row_bits + job.halo_bits * is_cut * (not job.holds_inputs)) * k / self.sizes.k
        return np.asarray(
            inputs * job.moves_inputs * (inputs_return | (self._place(index, "n") == 0))
            + k * n * job.weight_bits * job.moves_weights * (weights_return | (self._place(index, "m") == 0))
        )

    def finished(self, index: _Index) -> Array:
        """The outputs that a step completes."""
        return np.asarray(self._extent(index, "m") * self._extent(index, "n") * (index[3] == self.along["k"] - 1))

    def stored(self, index: _Index) -> Array:
        return self.finished(index) * self.job.moved_output_bits

    def array_cycles(self, index: _Index) -> Array:
        """A sparse or an analog array takes the same share of a dense one's cycles for each block."""
        tiling = self.job.tiling
        share = self.job.cycles / (self.sizes.g * int(tiling.beats_of(self.sizes)))
        return tiling.beats_of(Sizes(1, *(self._extent(index, axis) for axis in "mkn"))) * share  # type: ignore[arg-type]
