"""Float arithmetic that loses nothing: each result comes with what rounding took from it."""

import numpy as np

from hwsim.arith.jit import inlined
from hwsim.arith.rounding import CEIL, FLOOR, NEAREST_AWAY, NEAREST_EVEN, NEAREST_UP, ODD, TOWARD_ZERO
from hwsim.arith.tile import Tile
from hwsim.arith.vector import equal, fill, less, negative, where
from hwsim.arith.vector_floats import absolute, constant, minus, multiply_add, nearest_whole, plus, times, truncated

Pair = tuple[Tile, Tile]
"""Two floats that stand for their exact sum."""


@inlined
def is_finite(x: Tile) -> Tile:
    return less(absolute(x), constant(x, np.inf))


@inlined
def is_nonzero(x: Tile) -> Tile:
    return less(fill(x, 0), absolute(x))


@inlined
def with_sign_of(magnitude: Tile, x: Tile) -> Tile:
    return magnitude | (x & constant(x, -0.0))


@inlined
def two_sum(x: Tile, y: Tile) -> Pair:
    """Knuth's sum and its error. The second part is NaN where the first is not finite."""
    total = plus(x, y)
    y_part = minus(total, x)
    return total, plus(minus(x, minus(total, y_part)), minus(y, y_part))


@inlined
def two_product(x: Tile, y: Tile) -> Pair:
    product = times(x, y)
    return product, where(is_finite(product), multiply_add(x, y, product ^ constant(x, -0.0)), 0)


@inlined
def normalized(high: Tile, low: Tile) -> Pair:
    """The nearest float to the sum, and the rest. Zeros keep their sign, and infinity and NaN stand alone."""
    counts = is_finite(high) & is_nonzero(low)
    total, error = two_sum(high, low)
    return where(counts, total, high), where(counts, error, 0)


@inlined
def to_odd(high: Tile, low: Tile) -> Tile:
    """The odd one of a normalized pair's two neighbours. It rounds to two fewer bits as the exact sum does."""
    return where(is_nonzero(low), (high + negative(high ^ low)) | 1, high)


@inlined
def pair_sum(x: Tile, x_low: Tile, y: Tile, y_low: Tile) -> tuple[Tile, Tile, Tile]:
    """A normalized pair, and all ones where two floats were too few."""
    high, carry = two_sum(x, y)
    low, lost = two_sum(x_low, y_low)
    low, more_lost = two_sum(low, carry)
    high, low = normalized(high, low)
    return high, low, is_finite(high) & (is_nonzero(lost) | is_nonzero(more_lost))


@inlined
def whole(x: Tile, mode: int, draw: Tile) -> Tile:
    """x rounded to a whole number. `draw` is a float in [0, 1), for stochastic rounding of the magnitude."""
    if mode == NEAREST_EVEN:
        return nearest_whole(x)
    if mode == TOWARD_ZERO:
        return truncated(x)
    inner, one, half = truncated(absolute(x)), constant(x, 1.0), constant(x, 0.5)
    rest = absolute(minus(absolute(x), inner))
    if mode == FLOOR:
        goes_out = is_nonzero(rest) & x
    elif mode == CEIL:
        goes_out = is_nonzero(rest) & (x ^ -1)
    elif mode == NEAREST_AWAY:
        goes_out = less(half - 1, rest)
    elif mode == NEAREST_UP:
        goes_out = less(half - 1 - negative(x), rest)
    elif mode == ODD:
        goes_out = is_nonzero(rest) & equal(truncated(times(inner, half)), times(inner, half))
    else:
        goes_out = less(minus(one, draw) - 1, rest)
    return with_sign_of(where(goes_out, plus(inner, one), inner), x)
