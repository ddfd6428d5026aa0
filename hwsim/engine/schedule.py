"""The order of products along k, where sums end, and how long the array takes."""

import math
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.tiling import Sizes, Tiling
from hwsim.kernels.layout import CONTINUES, ENDS_PARTIAL, ENDS_TREE
from hwsim.spec import Spec
from hwsim.spec.sections import Convolution, Timing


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


class Taps(NamedTuple):
    """For each k of a convolution: its channel, kernel row and column, and its slot in the array's sequence."""

    channel: Array
    row: Array
    col: Array
    slot: Array


def convolution_taps(order: Convolution, channels: int, height: int, width: int) -> Taps:
    block = order.channel_block or channels
    channel, row, col = np.indices((channels, height, width)).reshape(3, -1)
    position = {"c": (channel % block, block), "h": (row, height), "w": (col, width)}
    slot = channel // block
    for axis in order.order:
        slot = slot * position[axis][1] + position[axis][0]
    ascending = np.argsort(slot)
    return Taps(channel[ascending], row[ascending], col[ascending], slot[ascending])


def convolution_slots(order: Convolution, channels: int, height: int, width: int) -> int:
    block = order.channel_block or channels
    return -(-channels // block) * block * height * width


def sum_ends(spec: Spec, slots: Array) -> Array:
    """Marks the last product of each adder tree and partial sum. Without partial sums, each tree ends one."""
    if spec.partial.bits is None:
        partial = tree = slots // spec.tree.size
    elif spec.partial_terms is None:
        partial, tree = np.zeros_like(slots), slots // spec.tree.size
    else:
        partial, tree = slots // spec.partial_terms, slots % spec.partial_terms // spec.tree.size
    ends = np.full(len(slots), ENDS_PARTIAL, np.uint8)
    within_partial = np.where(tree[1:] != tree[:-1], ENDS_TREE, CONTINUES)
    ends[:-1] = np.where(partial[1:] != partial[:-1], ENDS_PARTIAL, within_partial)
    return ends


def cycles(spec: Spec, gemm: Gemm, saved: Savings = NO_SAVINGS) -> int | None:
    """An analog array reads one group of active rows of one macro in a cycle."""
    if spec.is_analog and spec.array.timing is not Timing.UNMODELLED:
        slicing = spec.slicing
        reads = -(-gemm.slots // slicing.active_rows) * -(-gemm.n // slicing.outputs_per_macro)
        return gemm.count * gemm.m * reads * len(slicing.inputs.digits)
    dense = Tiling.of(spec, Sizes(gemm.count, gemm.m, gemm.slots, gemm.n)).cycles
    return None if dense is None else dense - saved.cycles


def utilization(spec: Spec, gemm: Gemm, saved: Savings = NO_SAVINGS) -> float | None:
    """The share of PE cycles that do a multiply-accumulate."""
    taken = cycles(spec, gemm, saved)
    digits = math.prod(spec.slicing.counts) if spec.is_analog else 1
    return (gemm.macs - saved.macs) * digits / (taken * spec.array.rows * spec.array.cols) if taken else None
