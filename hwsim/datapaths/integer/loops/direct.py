"""Kernels for small products, which sum one product at a time and need no packing of the left operand.

Operands are flat (G, M, K) and (G, K, N). a has one zero point, or one for each row.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import bit_length, fill, load, maximum, minimum, prefetch, store, width
from hwsim.arith.vector_dots import pair_dot
from hwsim.datapaths.layout import Rows

PANEL = 64
_PREFETCH_DISTANCE = 8192


class RightOperand(NamedTuple):
    """b[g, k, n] is data[g·depth·cols + k·k_stride + n // PANEL·panel_stride + n % PANEL]."""

    data: Array
    k_stride: int
    panel_stride: int
    depth: int
    cols: int
    zeros: Array
    """Each column's zero point, or nothing if all are 0."""
    sums: Array
    """Each column's Σ(b − zero point), or nothing if a has no zero point."""
    scales: Array


@cache
def tile_shape(isa: str) -> Shape:
    return Shape(isa, 32, rows=1, vectors=4)


@inlined
def _top(b: RightOperand, batch: int, col: int) -> int:
    return batch * b.depth * b.cols + col // PANEL * b.panel_stride + col % PANEL


@kernel
def column_sums(shape: Shape, b: RightOperand, count: int, out: Array) -> None:
    for batch in range(count):
        for col in range(0, b.cols, width(shape)):
            top, at, left = _top(b, batch, col), batch * b.cols + col, b.cols - col
            sums = load(shape, b.zeros, at, 0, 1, left) * -b.depth if len(b.zeros) else fill(shape, 0)
            for k in range(b.depth):
                sums += load(shape, b.data, top + k * b.k_stride, 0, 1, left)
            store(sums, out, at, 0, 1, left)


@inlined
def _row_sum(a: Array, row: int, b: RightOperand) -> int:
    """Σa, if b's zero points need it."""
    numbers, whole = a[row * b.depth : (row + 1) * b.depth], np.int32(0)
    for k in range(len(numbers) if len(b.zeros) else 0):
        whole = np.int32(whole + numbers[k])
    return int(whole)


@inlined
def _start(shape: Shape, b: RightOperand, bias: Array, batch: int, col: int, a_zero: int, a_sum: int) -> Tile:
    """Σ(a − za)(b − zb) = Σab − za·Σ(b − zb) − zb·Σa."""
    at, left = batch * b.cols + col, b.cols - col
    start = load(shape, bias, col, 0, 1, left) if len(bias) else fill(shape, 0)
    if a_zero:
        start -= load(shape, b.sums, at, 0, 1, left) * a_zero
    if a_sum:
        start -= load(shape, b.zeros, at, 0, 1, left) * a_sum
    return start


@kernel
def starts(
    shape: Shape, first: int, end: int, rows: int, a: Array, a_zeros: Array, b: RightOperand, bias: Array, out: Array
) -> None:
    """What some rows' accumulators begin with, for another kernel. Rows are counted through all G matrices."""
    for row in range(first, end):
        a_zero, a_sum = a_zeros[min(row, len(a_zeros) - 1)], _row_sum(a, row, b)
        for col in range(0, b.cols, width(shape)):
            start = _start(shape, b, bias, row // rows, col, a_zero, a_sum)
            store(start, out, row * b.cols + col, 0, 1, b.cols - col)


@kernel
def accumulate(
    shape: Shape,
    first: int,
    end: int,
    rows: int,
    a: Array,
    a_zeros: Array,
    a_scales: Array,
    b: RightOperand,
    bias: Array,
    out: Array,
    floats: Array,
) -> int:
    """Sum some panels without a limit, a row at a time. Returns the bit length of the largest running sum.

    With few rows the time goes into reading b, so looking at every running sum costs less than bounding them.
    Unless `floats` is empty, it gets the sums times their scales.
    """
    depth, cols, per_batch = b.depth, b.cols, -(-b.cols // PANEL)
    least = most = fill(shape, 0)
    for panel in range(first, end):
        batch, first_col = panel // per_batch, panel % per_batch * PANEL
        for row in range(batch * rows, (batch + 1) * rows):
            numbers = a[row * depth : (row + 1) * depth]
            a_zero, a_sum = a_zeros[min(row, len(a_zeros) - 1)], _row_sum(a, row, b)
            for col in range(first_col, min(first_col + PANEL, cols), width(shape)):
                sums, at = _start(shape, b, bias, batch, col, a_zero, a_sum), _top(b, batch, col)
                least, most = minimum(least, sums), maximum(most, sums)
                for k in range(len(numbers)):
                    prefetch(shape, b.data, at + _PREFETCH_DISTANCE)
                    sums += pair_dot(load(shape, b.data, at, 0, 1, cols - col), numbers[k] & 0xFFFF)
                    least, most, at = minimum(least, sums), maximum(most, sums), at + b.k_stride
                store(sums, out, row * cols + col, 0, 1, cols - col)
            if len(floats):
                at, count = row * cols + first_col, min(PANEL, cols - first_col)
                held, scaled, b_scales = out[at:], floats[at:], b.scales[batch * cols + first_col :]
                a_scale = a_scales[min(row, len(a_scales) - 1)]
                for n in range(count):
                    scaled[n] = np.float64(held[n]) * (a_scale * b_scales[n])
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
