"""Exact products of small integers into a 32-bit lane, with zero points folded into the start.

Operands are flat (G, M, K) and (G, K, N). Zero points and scales have one entry for each row of a or column of b.
"""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import across, bit_length, fill, load, maximum, minimum, store, width
from hwsim.arith.vector_dots import pair_dot


class Right(NamedTuple):
    """b in panels as wide as a tile, in its own type. Then, for each column, Σ(b − zero point) and the zero point."""

    panels: Array
    sums: Array
    zeros: Array
    depth: int
    cols: int


def tile_shape(isa: str) -> Shape:
    return Shape(isa, 32, rows=1, vectors=4)


@kernel
def pack(shape: Shape, b: Array, right: Right, has_panels: bool) -> None:
    """Fills in the sums, and the panels if there is room for them."""
    depth, cols, wide, at = right.depth, right.cols, width(shape), 0
    for batch in range(len(right.sums) // cols):
        for col in range(0, cols, wide):
            sums = fill(shape, 0) - load(shape, right.zeros, batch * cols + col, 0, 1, cols - col) * depth
            for k in range(depth):
                line = load(shape, b, (batch * depth + k) * cols + col, 0, 1, cols - col)
                sums += line
                if has_panels:
                    store(line, right.panels, at, 0, 1, wide)
                    at += wide
            store(sums, right.sums, batch * cols + col, 0, 1, cols - col)


@inlined
def _row_sum(a: Array, row: int, depth: int) -> int:
    numbers, whole = a[row * depth : (row + 1) * depth], np.int32(0)
    for k in range(len(numbers)):
        whole = np.int32(whole + numbers[k])
    return int(whole)


@inlined
def _start(shape: Shape, b: Right, bias: Array, batch: int, col: int, a_zero: int, a_sum: int) -> Tile:
    """Σ(a − za)(b − zb) = Σab − za·Σ(b − zb) − zb·Σa."""
    at, left = batch * b.cols + col, b.cols - col
    start = load(shape, bias, col, 0, 1, left) if len(bias) else fill(shape, 0)
    return start - load(shape, b.sums, at, 0, 1, left) * a_zero - load(shape, b.zeros, at, 0, 1, left) * a_sum


@kernel
def starts(
    shape: Shape, first_row: int, end_row: int, rows: int, a: Array, a_zeros: Array, b: Right, bias: Array, out: Array
) -> None:
    """What each accumulator begins with, for another kernel. Rows are counted through all G matrices."""
    for row in range(first_row, end_row):
        a_sum = _row_sum(a, row, b.depth)
        for col in range(0, b.cols, width(shape)):
            start = _start(shape, b, bias, row // rows, col, a_zeros[row], a_sum)
            store(start, out, row * b.cols + col, 0, 1, b.cols - col)


@kernel
def accumulate(
    shape: Shape, first: int, end: int, rows: int, a: Array, a_zeros: Array, b: Right, bias: Array, out: Array
) -> int:
    """Sum some panels without a limit, a row at a time. Returns the bit length of the largest running sum.

    With few rows the time goes into reading b, so looking at every running sum costs less than bounding them.
    """
    depth, cols, wide = b.depth, b.cols, width(shape)
    per_batch = -(-cols // wide)
    least = most = fill(shape, 0)
    for panel in range(first, end):
        batch, col = panel // per_batch, panel % per_batch * wide
        for row in range(batch * rows, (batch + 1) * rows):
            sums = _start(shape, b, bias, batch, col, a_zeros[row], _row_sum(a, row, depth))
            least, most = minimum(least, sums), maximum(most, sums)
            numbers = a[row * depth : (row + 1) * depth]
            for k in range(len(numbers)):
                sums += pair_dot(across(shape, b.panels, (panel * depth + k) * wide), numbers[k] & 0xFFFF)
                least, most = minimum(least, sums), maximum(most, sums)
            store(sums, out, row * cols + col, 0, 1, cols - col)
    return int(bit_length(most | (least ^ -1) & (least >> 31)))


@kernel
def to_floats(
    first_row: int, end_row: int, rows: int, x: Array, a_scales: Array, b_scales: Array, unit: float, out: Array
) -> None:
    """f32(x·(a's scale·b's scale·unit)), with the products taken in float64."""
    cols = len(x) // len(a_scales)
    for row in range(first_row, end_row):
        sums, floats, own = x[row * cols : (row + 1) * cols], out[row * cols :], b_scales[row // rows * cols :]
        scale = a_scales[row]
        for n in range(len(sums)):
            floats[n] = np.float64(sums[n]) * (scale * own[n] * unit)
