"""Running the output stage's kernels: multiply by integers, shift, round and clamp."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat, largest_magnitude
from hwsim.arith.modes import Rounding
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import over_rows
from hwsim.arith.tile import Shape
from hwsim.engine.backend import Term
from hwsim.engine.rows import Rows
from hwsim.kernels import output

NO_INTEGERS, _NO_FLOATS = flat(np.empty(0, np.int64)), flat(np.empty(0))
_CHECK = SelfCheck("the output stage", output.rescale, output.rescale_to_even)


def rescaled(
    isa: str,
    terms: Sequence[Term],
    offset: Array,
    shift: Array,
    rounding: Rounding,
    clamp: output.Clamp,
    dtype: np.dtype,
    first_shift: int = 0,
    noise: Array = NO_INTEGERS,
) -> tuple[Array, int]:
    """The result, and how many were clipped. The terms' ratios are integer multipliers here."""
    left = np.maximum(-shift, 0)
    multipliers = [np.asarray(term.ratio, np.int64) << left for term in terms]
    offset, shift = np.asarray(offset << left), np.asarray(shift + left)
    sizes = [
        (_magnitude(t.x) + abs(t.zero_point), largest_magnitude(m)) for t, m in zip(terms, multipliers, strict=True)
    ]
    whole = largest_magnitude(offset) + sum(x * multiplier for x, multiplier in sizes)
    # A lone product may be longer than a float64, since a fused multiply-add rounds it only once.
    is_exact = whole < 1 << 53 or (len(terms) == 1 and not offset.any() and max(sizes[0]) < 1 << 53)
    in_floats = (
        rounding is Rounding.NEAREST_EVEN
        and not first_shift
        and is_exact
        and whole >> int(shift.min(initial=64)) < 1 << 50
        and max(dtype.itemsize, *(term.x.itemsize for term in terms)) <= 4
    )
    rows = Rows.of(terms[0].x, *multipliers, offset, shift)

    def spread(setting: Array | None) -> Array:
        if setting is None:
            return _NO_FLOATS if in_floats else NO_INTEGERS
        return rows.spread(np.ldexp(setting, -shift), np.float64) if in_floats else rows.spread(setting)

    common = np.result_type(np.int16, *(term.x for term in terms))
    x = flat(terms[0].x, common)
    other = flat(terms[1].x, common) if len(terms) > 1 else x[:0]
    factors = output.Factors(
        spread(multipliers[0]),
        spread(multipliers[1] if len(terms) > 1 else None),
        spread(offset if offset.any() else None),
        NO_INTEGERS if in_floats else rows.spread(shift),
        rows.stride,
        terms[0].zero_point,
        terms[-1].zero_point,
        first_shift,
        rounding.number,
    )
    if in_floats:
        return _CHECK(isa, partial(_run, output.rescale_to_even, 64, rows, (x, other, factors, clamp), dtype))
    bits = 64 if whole + (1 << largest_magnitude(shift)) + abs(clamp.zero_point) < 1 << 63 else 128
    return _CHECK(isa, partial(_run, output.rescale, bits, rows, (x, other, factors, noise, clamp), dtype))


def _run(
    kernel: Callable[..., int], bits: int, rows: Rows, given: tuple[object, ...], dtype: np.dtype, isa: str
) -> tuple[Array, int]:
    tile = Shape(isa, bits, rows=1, vectors=4 if kernel is output.rescale_to_even else 2)
    out = aligned(math.prod(rows.shape), dtype)
    clipped = over_rows(lambda first, end: kernel(tile, first, end, rows.cols, *given, out), rows.count, rows.cols)
    return out.reshape(rows.shape), sum(clipped)


def _magnitude(x: Array) -> int:
    return largest_magnitude(x) if x.itemsize == 8 else 1 << (8 * x.itemsize - 1)
