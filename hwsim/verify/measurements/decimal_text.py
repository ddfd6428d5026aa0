"""Decimal text as integers, floats or exact fractions."""

from decimal import Decimal
from fractions import Fraction

import numpy as np

from hwsim.arith.arrays import Array, integer_dtype
from hwsim.verify.measurements import digits
from hwsim.verify.measurements.contents import Numbers
from hwsim.verify.measurements.interpreting import run
from hwsim.verify.measurements.limits import check_size
from hwsim.verify.measurements.radix import Notation
from hwsim.verify.measurements.survey import Survey
from hwsim.verify.measurements.tokens import Batch, Source, Spelling

# Up to these, a significand and a power of ten are exact in float64, so one operation rounds them correctly.
_MAX_SIGNIFICAND = 1 << 53
_POWERS_OF_TEN = np.array([float(10**n) for n in range(23)])


def read_decimals(source: Source, survey: Survey, notation: Notation, exact: bool) -> Numbers:
    is_real = bool(survey.traits & (digits.REAL | digits.BARE_EXPONENT))
    is_long = notation.bare.longest > digits.MAX_INT64_DIGITS
    dtype = np.dtype(object if (exact if is_real else is_long) else np.float64)
    if not is_real and not is_long:
        dtype = integer_dtype(0, 10 ** max(notation.bare.longest, 0) - 1)
    check_size(source.path, survey.size, dtype.itemsize)
    _check_marks(source, survey)
    items = np.zeros(survey.size, dtype)
    has_unknown = survey.tallies[digits.BLANK] or survey.traits & digits.UNKNOWN
    unknown = np.zeros(survey.size, bool) if has_unknown else None
    last_places = np.zeros(survey.size, np.int16) if is_real else None
    for batch in source.batches():
        spelling = Spelling(batch)
        is_unknown = spelling.kinds == digits.BLANK
        batch.check(spelling.traits & (digits.LETTER | digits.UNKNOWN) * ~is_unknown, "is not a decimal number")
        if unknown is not None:
            unknown[batch.addresses] = is_unknown
        if last_places is not None:
            last_places[batch.addresses] = spelling.extents
        if dtype.kind == "O":
            found = np.zeros(len(batch), object)
            found[~is_unknown] = list(map(_exactly, _plain_words(batch, ~is_unknown)))
        else:
            found = np.empty(len(batch), np.int64)
            run(digits.fill_integers, batch.text, spelling.firsts, batch.ends, spelling.traits, found)
        items[batch.addresses] = _floats(batch, spelling, found) if dtype.kind == "f" else found
    return Numbers(
        path=source.path,
        items=items,
        unknown=unknown,
        shape=survey.shape,
        where=source.where,
        notes=source.notes
        + notation.notes
        + ("commas are read as decimal points",) * bool(survey.traits & digits.COMMA),
        is_text=True,
        last_places=last_places,
    )


def _floats(batch: Batch, spelling: Spelling, significands: Array) -> Array:
    magnitudes, steps, traits = np.abs(significands), np.abs(spelling.extents), spelling.traits
    powers = _POWERS_OF_TEN.take(steps, mode="clip")
    floats: Array = np.where(spelling.extents < 0, magnitudes / powers, magnitudes * powers)
    floats *= np.where(traits & digits.NEGATIVE, -1.0, 1.0)
    is_nan_or_infinity = traits & (digits.REAL | digits.DIGIT) == digits.REAL
    is_hard = (magnitudes > _MAX_SIGNIFICAND) | (steps >= len(_POWERS_OF_TEN)) | is_nan_or_infinity
    floats[is_hard] = list(map(float, _plain_words(batch, is_hard)))
    batch.check(np.isinf(floats) & ~is_nan_or_infinity, "is too large for float64")
    return floats


def _plain_words(batch: Batch, chosen: Array) -> list[bytes]:
    return b" ".join(batch.words(chosen)).replace(b",", b".").replace(b"_", b"").split()


def _exactly(word: bytes) -> int | Fraction | float:
    # Decimal has no limit on digits, which int has. Exponents past the widest word would take for ever.
    _, _, exponent = word.lower().partition(b"e")
    if len(exponent.lstrip(b"+-0")) > 4 or not (number := Decimal(word.decode())).is_finite():
        return float(word)
    return int(number) if number == number.to_integral_value() else Fraction(number)


def _check_marks(source: Source, survey: Survey) -> None:
    """Refuse points and commas that may mark thousands."""
    traits, has_semicolons = survey.traits, source.cells is not None and source.cells.delimiter == ";"
    suspect = 0
    if traits & digits.POINT and traits & digits.COMMA:
        suspect, problem = digits.COMMA, "has a comma, but other numbers have a point; use one decimal mark"
    elif traits & digits.GROUPED and not traits & digits.UNGROUPED:
        is_foreign = traits & digits.POINT and traits & digits.WHOLE if has_semicolons else traits & digits.COMMA
        suspect = digits.GROUPED if is_foreign else 0
        problem = "could have a decimal mark or a thousands separator; save the numbers without separators"
    for batch in source.batches() if suspect else ():
        batch.check(Spelling(batch).traits & suspect, problem)
