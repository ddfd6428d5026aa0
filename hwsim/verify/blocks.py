"""The scaling of a block format, against exact fractions."""

import math
from fractions import Fraction

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.formats import BlockFormat, Format, quantize
from hwsim.formats.blocks import BlockRule, has_own_scale_rule
from hwsim.formats.lookup import LEAST_SIZE
from hwsim.reference.rounding import exponent, power_of_two
from hwsim.verify.findings import Check

_MOST_COLUMNS = 1 << 12


def _sticky(x: Fraction) -> float:
    """A float that lies on the same side as x of every number of up to 52 bits."""
    nearest = float(x)
    if nearest == x or Fraction(nearest) / Fraction(math.ulp(nearest)) % 2:
        return nearest
    return math.nextafter(nearest, math.inf if x > nearest else -math.inf)


def _scale(fmt: Format, wanted: Fraction, mode: str) -> Fraction:
    return Fraction(float(fmt.decode(fmt.encode(max(_sticky(wanted), fmt.least_positive), mode))))


def _samples(fmt: BlockFormat) -> Array:
    """Rows with a ragged last block, of many sizes. Some have a largest number just where a rule changes."""
    rng, columns = np.random.default_rng(0), min(2 * fmt.block_size + 1, _MOST_COLUMNS)
    rows, top = max(LEAST_SIZE // columns + 1, 16), min(max(fmt.max_value, -fmt.min_value), 1e20)
    x = rng.uniform(-0.45, 0.45, (rows, columns))
    for row, edge in enumerate(np.array([1, math.frexp(top)[0]], np.float32)):
        x[3 * row : 3 * row + 3, 0] = np.nextafter(edge, np.array([0, edge, 2], np.float32))
    x[6], x[7] = 0, x[7] * 1e-38
    return np.ldexp(x, rng.integers(-12, 8, (rows, 1))).astype(np.float32)


def check_blocks(fmt: BlockFormat) -> Check:
    name = "block scaling"
    if type(fmt) is not BlockFormat:
        return Check(name, 0, skipped="it rounds in steps of its own, so exact fractions do not define it")
    x = _samples(fmt)
    q, size = quantize(x, fmt), fmt.block_size
    outer, largest, wrong = Fraction(q.tensor_scale.item()), Fraction(fmt.full_scale), []
    is_usual = not has_own_scale_rule(fmt)
    for row, column in np.ndindex(q.scale.shape):
        span = slice(column * size, (column + 1) * size)
        numbers, scale = [Fraction(v) for v in x[row, span].tolist()], Fraction(q.scale.item(row, column))
        amax = max(map(abs, numbers))
        if amax and fmt.rule is BlockRule.FLOOR:
            right = outer * _scale(fmt.scale, power_of_two(exponent(amax / outer) - exponent(largest)), "floor")
        elif amax and is_usual:
            right = outer * _scale(
                fmt.scale, amax / outer / largest, "ceil" if fmt.rule is BlockRule.CEIL else "nearest_even"
            )
        else:
            right = scale
        values = fmt.decode(fmt.encode([_sticky(number / (scale or 1)) for number in numbers]))
        if scale != right:
            wrong.append((amax, f"has the scale {float(scale)!r}, not {float(right)!r}"))
        elif not np.array_equal(q.format.decode(q.codes[row, span]), values):
            wrong.append((amax, "has elements that are not its numbers over its scale, rounded once"))
    first = f"a block whose largest magnitude is {float(min(wrong)[0])!r} {min(wrong)[1]}" if wrong else None
    return Check(name, q.scale.size, len(wrong), first)
