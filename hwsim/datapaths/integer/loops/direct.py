"""Kernels for small products, which sum one product at a time and need no packing of the left operand.

Operands are flat (G, M, K) and (G, K, N). Zero points have one entry for each row of a or column of b.
"""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import across, bit_length, fill, load, maximum, minimum, store, width
from hwsim.arith.vector_dots import pair_dot
from hwsim.datapaths.layout import Rows


class PackedRight(NamedTuple):
    """b in panels as wide as a tile, in its own type. Then, for each column, Σ(b − zero point) and the zero point."""

    panels: Array
    sums: Array
    zeros: Array
    depth: int
    cols: int


def tile_shape(isa: str) -> Shape:
    return Shape(isa, 32, rows=1, vectors=4)


@kernel
def pack(shape: Shape, b: Array, right: PackedRight, has_panels: bool) -> None:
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
def _start(shape: Shape, b: PackedRight, bias: Array, batch: int, col: int, a_zero: int, a_sum: int) -> Tile:
    """Σ(a − za)(b − zb) = Σab − za·Σ(b − zb) − zb·Σa."""
    at, left = batch * b.cols + col, b.cols - col
    start = load(shape, bias, col, 0, 1, left) if len(bias) else fill(shape, 0)
    return start - load(shape, b.sums, at, 0, 1, left) * a_zero - load(shape, b.zeros, at, 0, 1, left) * a_sum


@kernel
def starts(
    shape: Shape,
    first_row: int,
    end_row: int,
    rows: int,
    a: Array,
    a_zeros: Array,
    b: PackedRight,
    bias: Array,
    out: Array,
) -> None:
    """What each accumulator begins with, for another kernel. Rows are counted through all G matrices."""
    for row in range(first_row, end_row):
        a_sum = _row_sum(a, row, b.depth)
        for col in range(0, b.cols, width(shape)):
            start = _start(shape, b, bias, row // rows, col, a_zeros[row], a_sum)
            store(start, out, row * b.cols + col, 0, 1, b.cols - col)


@kernel
def accumulate(
    shape: Shape, first: int, end: int, rows: int, a: Array, a_zeros: Array, b: PackedRight, bias: Array, out: Array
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
def row_sums(first_row: int, end_row: int, a: Rows, out: Array) -> None:
    """Adds Σa over k to (G, M, lanes), for folding the right operand's zero points in any other kernel."""
    for batch in range(len(a.batches)):
        for row in range(first_row, end_row):
            at, sums = a.batches[batch] + a.rows[row], out[batch, row]
            if len(sums) == 1:
                whole = 0
                for k in a.ks:
                    whole += a.data[at + k]
                sums[0] = whole
                continue
            for k in a.ks:
                numbers = a.data[at + k :]
                for lane in range(len(sums)):
                    sums[lane] += numbers[lane]


@inlined
def _is_within(x: Array, low: int, high: int) -> bool:
    outside = 0
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            outside |= (x[i, j] < low) | (x[i, j] > high)
    return not outside


@kernel
def small_product(a: Array, b: Array, held: Array, unlimited: Array, limits: Array) -> tuple[int, int]:
    """Adds a @ b to both, one product at a time. Returns the overflows, and the or of the unlimited magnitudes.

    `limits` has the ranges of a, b and the register, and 1 if that wraps. For a number outside them it returns −1s.
    """
    low, high, wraps = limits[4], limits[5], limits[6]
    if not (
        _is_within(a, limits[0], limits[1]) and _is_within(b, limits[2], limits[3]) and _is_within(held, low, high)
    ):
        return -1, -1
    overflows = seen = 0
    for i in range(a.shape[0]):
        own, free = held[i], unlimited[i]
        for j in range(len(own)):
            seen |= own[j] ^ (own[j] >> 63)
        for k in range(a.shape[1]):
            factor, row = a[i, k], b[k]
            for j in range(len(own)):
                product = factor * row[j]
                whole, exact = free[j] + product, own[j] + product
                kept = ((exact - low) & (high - low)) + low if wraps else min(max(exact, low), high)
                free[j], own[j] = whole, kept
                seen |= whole ^ (whole >> 63)
                overflows += kept != exact
    return overflows, seen
