"""One conversion of an analog array, for a tile: from the sum of a column's cells to an ADC's code and value."""

from typing import NamedTuple

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.series import IR_DROP, LOG2, MIXERS, NORMAL, NORMAL_SHIFT
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import across, down, fill, height, keep_separate, load, maximum, minimum, negative, store, width
from hwsim.arith.vector_floats import (
    absolute,
    constant,
    minus,
    multiply_add,
    nearest_whole,
    over,
    square_root,
    times,
    to_float,
    to_integer,
)

_SIGN, _MANTISSA, _ONE = -(1 << 31), (1 << 23) - 1, 127 << 23


@inlined
def mixed(x: Tile) -> Tile:
    x = x * MIXERS[0]
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MIXERS[1]
    return x ^ ((x >> 16) & 0xFFFF)


@inlined
def _quartic(c: tuple[float, ...], x: Tile) -> Tile:
    inner = multiply_add(multiply_add(constant(x, c[4]), x, constant(x, c[3])), x, constant(x, c[2]))
    return multiply_add(multiply_add(inner, x, constant(x, c[1])), x, constant(x, c[0]))


@inlined
def normal(bits: Tile) -> Tile:
    tail = to_float((bits & 0x7FFFFFFF) | 1)
    octaves = minus(constant(tail, 127 + 31 + NORMAL_SHIFT), to_float(tail >> 23))
    size = _quartic(NORMAL, square_root(minus(octaves, _quartic(LOG2, (tail & _MANTISSA) | _ONE))))
    return size ^ (bits & _SIGN)


@kernel
def normals(line: Shape, bits: Array, out: Array) -> None:
    for at in range(0, len(bits), width(line)):
        store(normal(load(line, bits, at, 0, 1, len(bits) - at)), out, at, 0, 1, len(bits) - at)


# What each column has, a tile's width of each after the other. The first seven are float32.
GAIN, OFFSET, BOW, BEND, SIGMA, VALUE_STEP, VALUE_LOW, NOISE_KEY, TABLE_KEY, TABLE_AT, IS_LIVE = range(11)
COLUMN_FIELDS = 11
# What the columns of each weight slice share.
LOW_EDGE, HIGH_EDGE, STEP, MIDDLE, PER_HALF_RANGE, LOAD_SCALE, CELL_VARIANCE = range(7)
ADC_FIELDS = 7
_SIGN, _MOST_VALUE = -(1 << 31), float(1 << 30)


class AdcSettings(NamedTuple):
    """The columns and ADCs, for the kernel. Arrays that are not used are empty, and numbers 0."""

    columns: Array
    adcs: Array
    fraction_bits: int
    top_code: int
    """0 for an ideal ADC."""
    has_ir_drop: int
    has_cell_noise: int
    is_bent: int
    is_noisy: int
    thresholds: Array
    values: Array
    table_edges: Array
    """The boundaries between the sums of the table's rows."""
    table: Array
    """For each row, how many of the 2**32 draws lie below each code but the first."""
    measured: Array


class Readings(NamedTuple):
    """Scratch. `sums` has a tile of sums, then IR drop's loads, then its far sums; the next three, one for each row."""

    sums: Array
    keys: Array
    energies: Array
    is_live: Array
    levels: Array
    lanes: Array


@inlined
def _at_most(x: Tile, limit: float) -> Tile:
    """x, with its magnitude held to the limit."""
    return minimum(absolute(x), constant(x, limit)) | (x & _SIGN)


@inlined
def _reached(edges: Array, first: int, end: int, x: float) -> int:
    """How many of these ascending edges are at most x."""
    low, high = first, end
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if edges[middle] <= x else (low, middle)
    return low - first


@inlined
def _looked_up(y: Tile, draws: Tile, adc: AdcSettings, scratch: Readings, column: int) -> Tile:
    """Codes by a table or by thresholds, lane by lane. Their values are left in `levels`."""
    keep_separate(y)
    tall, wide = height(y), width(y)
    store(y, scratch.levels, 0, wide, tall, wide)
    store(draws, scratch.lanes, 0, wide, tall, wide)
    for lane in range(tall * wide):
        if len(adc.table):
            row = _reached(adc.table_edges, 0, len(adc.table_edges), scratch.levels[lane])
            first = adc.columns[column + TABLE_AT * wide + lane % wide] + row * adc.top_code
            code = _reached(adc.table, first, first + adc.top_code, scratch.lanes[lane] & 0xFFFFFFFF)
        else:
            code = _reached(adc.thresholds, 0, adc.top_code, scratch.levels[lane])
        scratch.lanes[lane], scratch.levels[lane] = code, adc.values[code] if len(adc.values) else code
    return load(y, scratch.lanes, 0, wide, tall, wide)


@inlined
def convert(
    like: Tile, adc: AdcSettings, scratch: Readings, row: int, column: int, digit: int
) -> tuple[Tile, Tile, Tile, Tile]:
    """The codes, their values, and all ones where a sum was clipped, and where it lay outside the measured ones."""
    tall, wide, own, ends = height(like), width(like), adc.columns, digit * ADC_FIELDS
    plane, unit = len(scratch.sums) // 3, constant(like, 1 / (1 << adc.fraction_bits))
    exact = load(like, scratch.sums, row * wide, wide, tall, wide)
    s = times(to_float(exact), unit)
    is_live = across(like, own, column + IS_LIVE * wide) & down(like, scratch.is_live, row, 1)
    is_unmeasured = is_live if len(adc.measured) else fill(like, 0)
    for i in range(0, len(adc.measured), 2):
        is_unmeasured = is_unmeasured & negative(
            minus(s, constant(s, adc.measured[i])) | minus(constant(s, adc.measured[i + 1]), s)
        )

    if adc.has_ir_drop:
        a = times(
            to_float(load(like, scratch.sums, plane + row * wide, wide, tall, wide)),
            constant(s, adc.adcs[ends + LOAD_SCALE]),
        )
        share = multiply_add(
            multiply_add(constant(a, IR_DROP[3]), a, constant(a, IR_DROP[2])), a, constant(a, IR_DROP[1])
        )
        far = times(to_float(load(like, scratch.sums, 2 * plane + row * wide, wide, tall, wide)), unit)
        s = multiply_add(_at_most(times(share, a), 1.0) ^ _SIGN, far, s)
    y = multiply_add(s, across(like, own, column + GAIN * wide), across(like, own, column + OFFSET * wide))
    if adc.is_bent:
        u = _at_most(
            times(minus(y, constant(y, adc.adcs[ends + MIDDLE])), constant(y, adc.adcs[ends + PER_HALF_RANGE])), 1.0
        )
        bump = multiply_add(across(like, own, column + BEND * wide), u, across(like, own, column + BOW * wide))
        y = multiply_add(multiply_add(u ^ _SIGN, u, constant(u, 1.0)), bump, y)
    keys = down(like, scratch.keys, row, 1)
    if adc.is_noisy:
        sigma = across(like, own, column + SIGMA * wide)
        if adc.has_cell_noise:
            energy = down(like, scratch.energies, row, 1)
            sigma = square_root(multiply_add(energy, constant(y, adc.adcs[ends + CELL_VARIANCE]), times(sigma, sigma)))
        y = multiply_add(normal(mixed(keys ^ across(like, own, column + NOISE_KEY * wide))), sigma, y)

    value_step = across(like, own, column + VALUE_STEP * wide)
    if not adc.top_code:  # Only what the effects add goes through floats, so that a clean sum stays exact.
        whole = exact >> adc.fraction_bits
        rest = minus(times(y, value_step), to_float(whole))
        value = whole + to_integer(nearest_whole(_at_most(rest, _MOST_VALUE)))
        return value, value, fill(like, 0), is_unmeasured
    above = minus(y, constant(y, adc.adcs[ends + LOW_EDGE]))
    is_clipped = is_live & negative(above | minus(constant(y, adc.adcs[ends + HIGH_EDGE]), y))
    if len(adc.table) or len(adc.thresholds):
        code = _looked_up(y, mixed(keys ^ across(like, own, column + TABLE_KEY * wide)), adc, scratch, column)
        level = load(like, scratch.levels, 0, wide, tall, wide)
    else:
        code = to_integer(
            minimum(maximum(over(above, constant(y, adc.adcs[ends + STEP])), 0), constant(y, adc.top_code))
        )
        level = to_float(code)
    value = multiply_add(level, value_step, across(like, own, column + VALUE_LOW * wide))
    return code, to_integer(nearest_whole(_at_most(value, _MOST_VALUE))), is_clipped, is_unmeasured
