"""An analog array: exact sums of digits times cells, a conversion of each, and shift-and-add into the accumulator.

Cells are int16 in fixed point, two rows to a 32-bit lane, and the spec keeps every column's sum within a lane.
"""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.registers import FixedRegister, limited, magnitude
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import (
    across,
    bit_length,
    differs,
    down,
    fill,
    height,
    keep_separate,
    store,
    total,
    width,
)
from hwsim.arith.vector_dots import pair_dot
from hwsim.datapaths.analog.conversion import COLUMN_FIELDS, AdcSettings, Readings, convert
from hwsim.datapaths.layout import Rows, Share, Terms, TileCorner, load_terms, store_terms

_GOLDEN, _FIRST, _SECOND = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


class Cut(NamedTuple):
    """An operand's digits. Each has a row in `digits`: its first bit, its mask, and 1 if it counts negatively."""

    digits: Array
    has_signs: int
    constant: int
    halvings: int


class CellGrid(NamedTuple):
    """The cells, by batch, panel of columns, plane, weight slice and pair of rows."""

    cells: Array
    planes: int
    group_pairs: Array
    """Where each group of active rows begins, and the last ends."""
    places: Array
    """The row of each k, among those pairs' halves."""


class DigitStrip(NamedTuple):
    """Scratch for some rows of the left operand: their digits by plane, pass and row, and sums by row and group."""

    pairs: Array
    halves: Array
    line: Array
    energies: Array
    input_sums: Array
    registers: Array
    """For a tile: each group's total, the accumulators, those without a limit, and their overflows."""


def tile_shapes(isa: str) -> tuple[Shape, Shape, Shape]:
    """The tiles for sums and for conversions, and a row of 64-bit registers."""
    rows = 8 if isa == "avx512" else 4
    return Shape(isa, 32, rows, 2), Shape(isa, 32, rows // 2, 2), Shape(isa, 64, 1, 4)


@inlined
def _row_key(key: int, conversion: int) -> int:
    """The top half of `arith.random.hashed`."""
    state = np.uint64(conversion + 1) * _GOLDEN + np.uint64(key)
    state = (state ^ (state >> np.uint64(30))) * _FIRST
    state = (state ^ (state >> np.uint64(27))) * _SECOND
    return np.int32((state ^ (state >> np.uint64(31))) >> np.uint64(32))  # type: ignore[return-value]


@inlined
def _cut_row(
    a: Rows, at: int, inputs: Cut, grid: CellGrid, strip: DigitStrip, row: int, rows: int, has_energy: bool
) -> None:
    line, groups, passes = strip.line, len(grid.group_pairs) - 1, len(inputs.digits) // 3
    length = len(line)
    for k in range(len(a.ks)):
        line[np.uint64(grid.places[k])] = a.data[np.uint64(at + a.ks[k])]
    for group in range(groups):
        part, added = line[2 * grid.group_pairs[group] : 2 * grid.group_pairs[group + 1]], 0
        for i in range(len(part)):
            added += part[i]
        strip.input_sums[row * groups + group] = added
    for step in range(passes):
        shift, mask = np.int32(inputs.digits[3 * step]), np.int32(inputs.digits[3 * step + 1])
        digits = strip.halves[(step * rows + row) * length :][:length]
        if inputs.has_signs:
            for i in range(length):
                size = np.int32(np.int32(abs(line[i])) >> shift) & mask
                digits[i] = -size if line[i] < 0 else size
        else:
            for i in range(length):
                digits[i] = np.int32(line[i] >> shift) & mask
        if grid.planes > 1:
            sizes = strip.halves[((passes + step) * rows + row) * length :][:length]
            for i in range(length):
                sizes[i] = abs(digits[i])
        for group in range(groups if has_energy else 0):
            part, added = digits[2 * grid.group_pairs[group] : 2 * grid.group_pairs[group + 1]], 0
            for i in range(len(part)):
                added += part[i] * part[i]
            strip.energies[(row * groups + group) * passes + step] = added


@inlined
def _sum(
    like: Tile, pairs: Array, a_at: int, stride: int, cells: Array, b_at: int, count: int, out: Array, at: int
) -> None:
    keep_separate(like)
    sums, wide = fill(like, 0), width(like)
    for pair in range(count):
        sums += pair_dot(down(like, pairs, a_at + pair, stride), across(like, cells, b_at + pair * wide))
    store(sums, out, at, wide, height(like), wide)


@inlined
def _add_shifted(long: Shape, values: Array, rows: int, shift: int, is_negative: int, totals: Array, at: int) -> None:
    wide = width(long)
    for row in range(rows):
        x, before = across(long, values, row * wide) << shift, across(long, totals, at + row * wide)
        store(before - x if is_negative else before + x, totals, at + row * wide, 0, 1, wide)


@inlined
def _add(long: Shape, x: Tile, register: FixedRegister, registers: Array, at: int, is_live: Tile) -> int:
    """One addend of a row of accumulators. Gives the bit length of their sums without a limit."""
    plane, wide, x = len(registers) // 4, width(long), x & is_live
    wanted, unlimited = across(long, registers, plane + at) + x, across(long, registers, 2 * plane + at) + x
    held = limited(wanted, register)
    store(held, registers, plane + at, 0, 1, wide)
    store(unlimited, registers, 2 * plane + at, 0, 1, wide)
    store(across(long, registers, 3 * plane + at) + differs(held, wanted), registers, 3 * plane + at, 0, 1, wide)
    return int(bit_length(magnitude(unlimited)))


@kernel
def accumulate(
    shape: Shape,
    half: Shape,
    long: Shape,
    job: Share,
    a: Rows,
    read_keys: Terms,
    inputs: Cut,
    weights: Cut,
    grid: CellGrid,
    adc: AdcSettings,
    start: Terms,
    finish: Terms,
    register: FixedRegister,
    out: Terms,
    counts: Terms,
    codes: Array,
    strip: DigitStrip,
    scratch: Readings,
) -> tuple[int, int, int, int]:
    """Returns the overflows, the largest unlimited sum's bit length, and the sums that were clipped and unmeasured.

    `counts` and `codes`, unless empty, receive each output's overflows, and the codes by conversion and output.
    """
    cols, tall, wide = out.row_stride, height(shape), width(shape)
    groups, passes, slices = len(grid.group_pairs) - 1, len(inputs.digits) // 3, len(weights.digits) // 3
    pairs, panels, size = grid.group_pairs[groups], -(-cols // wide), tall * wide
    strip_rows, registers = len(strip.input_sums) // groups, strip.registers
    overflows = seen = clipped = unmeasured = 0
    for batch in range(job.first_batch, job.end_batch):
        for top in range(job.first_row, job.end_row, strip_rows):
            count = min(strip_rows, job.end_row - top)
            for row in range(count):
                at = a.batches[batch] + a.rows[top + row]
                _cut_row(a, at, inputs, grid, strip, row, strip_rows, adc.has_cell_noise != 0)
            for col in range(job.first_col, job.end_col, wide):
                panel = batch * panels + col // wide
                is_live = across(long, adc.columns, ((panel * groups * slices + 1) * COLUMN_FIELDS - 1) * wide)
                for row in range(0, count, tall):
                    rows = min(tall, count - row)
                    registers[:] = 0
                    for i in range(tall):
                        scratch.is_live[i] = -(i < rows)
                    for i in range(rows):
                        first = load_terms(long, start, TileCorner(batch, top + row + i, col, 1, cols - col))
                        seen = max(seen, _add(long, first, register, registers, i * wide, is_live))

                    for group in range(groups):
                        begin, length = grid.group_pairs[group], grid.group_pairs[group + 1] - grid.group_pairs[group]
                        for digit in range(slices):
                            column = ((panel * groups + group) * slices + digit) * COLUMN_FIELDS * wide
                            for step in range(passes):
                                for plane in range(grid.planes):  # Loads take both operands' magnitudes.
                                    a_at = (((plane == 1) * passes + step) * strip_rows + row) * pairs + begin
                                    b_at = (((panel * grid.planes + plane) * slices + digit) * pairs + begin) * wide
                                    _sum(
                                        fill(shape, 0),
                                        strip.pairs,
                                        a_at,
                                        pairs,
                                        grid.cells,
                                        b_at,
                                        length,
                                        scratch.sums,
                                        plane * size,
                                    )
                                conversion = (group * passes + step) * slices + digit
                                for i in range(rows):
                                    key = read_keys.data[batch * read_keys.batch_stride + top + row + i]
                                    scratch.keys[i] = _row_key(key, conversion)
                                    scratch.energies[i] = strip.energies[((row + i) * groups + group) * passes + step]
                                shift = inputs.digits[3 * step] + weights.digits[3 * digit]
                                is_negative = inputs.digits[3 * step + 2] ^ weights.digits[3 * digit + 2]
                                for i in range(0, rows, height(half)):
                                    code, value, is_clipped, is_unmeasured = convert(
                                        fill(half, 0), adc, scratch, i, column, digit
                                    )
                                    clipped -= total(is_clipped)
                                    if len(adc.measured):
                                        unmeasured -= total(is_unmeasured)
                                    if len(codes):
                                        at = (
                                            conversion * len(out.data)
                                            + batch * out.batch_stride
                                            + (top + row + i) * cols
                                            + col
                                        )
                                        store(code, codes, at, cols, rows - i, cols - col)
                                    store(value, scratch.lanes, 0, wide, height(half), wide)
                                    _add_shifted(
                                        long, scratch.lanes, height(half), shift, is_negative, registers, i * wide
                                    )
                        for i in range(rows):
                            known = weights.constant * strip.input_sums[(row + i) * groups + group]
                            addend = across(long, registers, i * wide) + known
                            addend = (addend + ((addend >> 1) & weights.halvings)) >> weights.halvings  # Ties to even.
                            seen = max(seen, _add(long, addend, register, registers, i * wide, is_live))
                        registers[:size] = 0

                    for i in range(rows):
                        place = TileCorner(batch, top + row + i, col, 1, cols - col)
                        seen = max(
                            seen, _add(long, load_terms(long, finish, place), register, registers, i * wide, is_live)
                        )
                        store_terms(across(long, registers, size + i * wide), out, place)
                        events = across(long, registers, 3 * size + i * wide)
                        store_terms(events, counts, place)
                        overflows += total(events)
    return overflows, seen, clipped, unmeasured
