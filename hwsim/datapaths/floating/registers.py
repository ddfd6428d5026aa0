"""Writing exact sums to registers of any format, in float lanes. Rare cases are kept out of line."""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined
from hwsim.arith.rounding import CEIL, FLOOR, NEAREST_EVEN, ODD, TOWARD_ZERO
from hwsim.arith.tile import Tile
from hwsim.arith.vector import (
    any_negative,
    equal,
    fill,
    gather,
    height,
    keep_separate,
    less,
    load,
    maximum,
    negative,
    store,
    where,
    width,
)
from hwsim.arith.vector_floats import absolute, constant, mantissa_bits, minus, over, plus, times, to_float
from hwsim.datapaths.floating.error_free import (
    is_finite,
    is_nonzero,
    normalized,
    pair_sum,
    to_odd,
    two_sum,
    whole,
    with_sign_of,
)

ABSENT, FLOAT, TABLE, FIXED = range(4)
# The tiles of `Scratch.cells`. The first six count events; LOST marks outputs that two floats could not hold.
PRODUCT, TREE, PARTIAL, ACCUMULATOR, UNDERFLOW, LOST = range(6)
STREAM, UNLIMITED, UNLIMITED_LOW, PEAK, LEAVES = range(6, 11)
_GOLDEN, _MIX, _MORE_MIX = (n - (1 << 64) for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class LaneRegister(NamedTuple):
    kind: int
    stage: int
    rounding: int
    mantissa_bits: int
    least: float
    """The least normal number; in fixed point the unit, or 0 if no addend needs rounding."""
    largest: float
    """In fixed point, the magnitude of the lower end."""
    overflowed: float
    has_negative_zero: int
    flushes: int
    random_bits: int
    wraps: int
    first_step: int
    probes: int
    """Where a table's steps begin in `Scratch`, and how many halvings find one."""
    least_power: float
    """The power of two below which a float's last place shrinks no further."""
    always_overflows: int


class Scratch(NamedTuple):
    cells: Array
    """Tiles of integers as wide as the lanes; then one more number, which is set once any event is counted."""
    starts: Array
    values: Array
    events: Array
    """For registers that are tables: from each pattern in `starts` on, the value held and the event counted."""


@inlined
def recall(like: Tile, memory: Scratch, cell: int) -> Tile:
    return load(like, memory.cells, cell * height(like) * width(like), width(like), height(like), width(like))


@inlined
def remember(x: Tile, memory: Scratch, cell: int) -> None:
    store(x, memory.cells, cell * height(x) * width(x), width(x), height(x), width(x))


@inlined
def count(happened: Tile, memory: Scratch, event: int) -> None:
    if any_negative(happened):
        remember(recall(happened, memory, event) - negative(happened), memory, event)
        memory.cells[len(memory.cells) - 1] = 1


@inlined
def _draws(like: Tile, memory: Scratch, step: int, bits: int) -> Tile:
    """SplitMix64 from each output's own stream, as fractions of so many bits."""
    state = recall(like, memory, STREAM) + (step + 1) * _GOLDEN
    state = (state ^ ((state >> 30) & ((1 << 34) - 1))) * _MIX
    state = (state ^ ((state >> 27) & ((1 << 37) - 1))) * _MORE_MIX
    state = state ^ ((state >> 31) & ((1 << 33) - 1))
    return times(to_float((state >> (64 - bits)) & ((1 << bits) - 1)), constant(like, 1 / (1 << bits)))


@inlined
def _looked_up(x: Tile, register: LaneRegister, memory: Scratch) -> Tile:
    keep_separate(x)
    key, at = plus(x, fill(x, 0)) ^ constant(x, -0.0), fill(x, register.first_step)
    for probe in range(register.probes - 1, -1, -1):
        at = where(less(key, gather(at + (1 << probe), memory.starts)), at, at + (1 << probe))
    event = gather(at, memory.events)
    count(equal(event, fill(x, 1)), memory, register.stage)
    count(equal(event, fill(x, 2)), memory, UNDERFLOW)
    return gather(at, memory.values)


@inlined
def _carefully(high: Tile, low: Tile, register: LaneRegister, memory: Scratch, step: int) -> Tile:
    keep_separate(high)
    is_wider = register.mantissa_bits < mantissa_bits(high)  # If not, the lane's own rounding was the right one.
    x, mode = where(is_finite(high), to_odd(high, low), high) if is_wider else high, register.rounding
    if register.kind == TABLE:
        return _looked_up(x, register, memory)
    least, largest, infinity = constant(x, register.least), constant(x, register.largest), constant(x, np.inf)
    power = maximum(x & infinity, constant(x, register.least_power))
    unit = times(power, constant(x, 1 / (1 << register.mantissa_bits)))
    draws = _draws(x, memory, step, register.random_bits) if register.random_bits else x
    held = absolute(times(whole(over(x, unit), mode, draws), unit))
    if register.flushes:
        held = where(less(held, least), 0, held)
    count(less(absolute(x), least) & (equal(held, absolute(x)) ^ -1), memory, UNDERFLOW)
    is_over = is_finite(x) & less(largest, held)
    count(is_over, memory, register.stage)
    stops = x if mode == CEIL else x ^ -1 if mode == FLOOR else fill(x, -1 if mode in (TOWARD_ZERO, ODD) else 0)
    stops = stops & (register.always_overflows - 1)
    held = where(
        is_over | equal(absolute(x), infinity), where(stops & is_over, largest, constant(x, register.overflowed)), held
    )
    held = with_sign_of(held, x)
    return held if register.has_negative_zero else plus(held, fill(x, 0))


@inlined
def rounded(high: Tile, low: Tile, register: LaneRegister, memory: Scratch, step: int) -> Tile:
    """A normalized pair in a register that has a format. Normal numbers in the two usual modes are rounded here."""
    magnitude, mode = absolute(high), register.rounding
    is_unusual = (constant(high, register.largest) - 1 - magnitude) | (
        (magnitude - 1 - constant(high, register.least)) & (0 - magnitude)
    )
    if register.kind != FLOAT or (mode != NEAREST_EVEN and mode != TOWARD_ZERO) or any_negative(is_unusual):
        return _carefully(high, low, register, memory, step)
    dropped = mantissa_bits(high) - register.mantissa_bits
    if dropped:
        high, low_bits = to_odd(high, low), (1 << dropped) - 1
        if mode == NEAREST_EVEN:
            high += ((high >> dropped) & 1) + (low_bits >> 1)
        high = high & ~low_bits
    return high if register.has_negative_zero else plus(high, fill(high, 0))


@inlined
def added(held: Tile, x: Tile, register: LaneRegister, memory: Scratch, step: int) -> Tile:
    """held + x, rounded once."""
    high, low = two_sum(held, x)
    if register.rounding == FLOOR:
        high = where(is_nonzero(high), high, with_sign_of(fill(x, 0), held | x))
    return rounded(high, low, register, memory, step)


@inlined
def _pair_added(held: Tile, x: Tile, x_low: Tile, register: LaneRegister, memory: Scratch, step: int) -> Tile:
    """The two small parts are first joined and rounded to odd (Boldo and Melquiond, 2008)."""
    high, low = two_sum(held, x)
    rest, beyond = two_sum(low, x_low)
    high, low = normalized(high, to_odd(rest, beyond))
    if register.rounding == FLOOR:
        high = where(is_nonzero(high), high, with_sign_of(fill(x, 0), held | x))
    return rounded(high, low, register, memory, step)


@inlined
def note_unlimited(x: Tile, x_low: Tile, memory: Scratch) -> None:
    """Follow what an accumulator with no limit would hold, and its peak. −2**n needs no more bits than 2**n − 1."""
    high, low, lost = pair_sum(recall(x, memory, UNLIMITED), recall(x, memory, UNLIMITED_LOW), x, x_low)
    count(lost, memory, LOST)
    remember(high, memory, UNLIMITED)
    remember(low, memory, UNLIMITED_LOW)
    remember(maximum(recall(x, memory, PEAK), absolute(to_odd(high, low)) + negative(high)), memory, PEAK)


@inlined
def _fixed_sum(
    held: Tile, held_low: Tile, x: Tile, x_low: Tile, register: LaneRegister, memory: Scratch
) -> tuple[Tile, Tile]:
    keep_separate(x)
    unit, limit = constant(x, register.least), constant(x, register.largest)
    if register.least:
        steps, low_steps = over(to_odd(x, x_low), unit), over(x_low, unit)
        is_short = less(absolute(steps), constant(x, 2.0**51))
        is_whole = equal(whole(over(x, unit), TOWARD_ZERO, x), over(x, unit)) & equal(
            whole(low_steps, TOWARD_ZERO, x), low_steps
        )
        count((is_short | is_whole) ^ -1, memory, LOST)
        x, x_low = where(is_short, times(whole(steps, register.rounding, x), unit), x), where(is_short, 0, x_low)
        if register.stage == ACCUMULATOR:
            note_unlimited(x, x_low, memory)
    high, low, lost = pair_sum(held, held_low, x, x_low)
    count(lost | (is_finite(high) ^ -1), memory, LOST)
    is_over = less(limit - 1, absolute(to_odd(high, low)) + negative(high))
    if any_negative(is_over):
        count(is_over, memory, register.stage)
        is_long = less(times(unit, constant(x, 2.0**51)), absolute(high) if register.wraps else limit)
        count(is_over & is_long, memory, LOST)
        if register.wraps:
            turn = plus(limit, limit)
            inside = minus(high, times(whole(over(plus(high, limit), turn), FLOOR, x), turn))
        else:
            inside = where(high, with_sign_of(limit, high), minus(limit, unit))
        high, low = where(is_over, inside, high), where(is_over, 0, low)
    return plus(high, fill(x, 0)), low


@inlined
def accumulated(
    held: Tile, held_low: Tile, x: Tile, x_low: Tile, register: LaneRegister, memory: Scratch, step: int
) -> tuple[Tile, Tile]:
    """A register of any kind, after adding a normalized pair. Only fixed point uses the second float."""
    keep_separate(x)
    if register.kind == FIXED:
        return _fixed_sum(held, held_low, x, x_low, register, memory)
    if any_negative(is_nonzero(x_low)):
        return _pair_added(held, x, x_low, register, memory, step), held_low
    return added(held, x, register, memory, step), held_low
