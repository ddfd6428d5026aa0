"""Real numbers as words. One that the word cannot hold is an error, unless it was only printed short."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from hwsim.arith.arrays import Array, as_float64, pattern_dtype
from hwsim.arith.modes import Rounding
from hwsim.formats import Format
from hwsim.verify.measurements.contents import Numbers, shown
from hwsim.verify.words import Word

_PIECE = 1 << 18
# A tie that was printed is off by just half a digit, and float64 does not compute that exactly.
_HALF = 0.5 + 1e-6
_FLOAT_TYPES = {"fp16": np.dtype(np.float16), "fp32": np.dtype(np.float32)}


def as_stored(given: Numbers, word: Word, rounds: bool) -> Numbers:
    if word.format is not None:
        return as_codes(given, word.format, rounds)
    floats = given.items.dtype.kind == "f"
    with np.errstate(invalid="ignore"):
        largest = float(np.fmax.reduce(np.abs(given.items), initial=0)) if floats else math.inf
    if math.frexp(largest)[1] + word.fraction_bits > 62 or largest == math.inf:
        return _as_wide_last_places(given, word, rounds)
    stored, is_nan, is_off = np.empty(len(given), np.int64), np.isnan(given.items), np.empty(len(given), bool)
    for piece in _pieces(given):
        values = np.where(is_nan[piece], 0, given.items[piece]).astype(np.float64)
        stored[piece] = places = np.rint(np.ldexp(values, word.fraction_bits))
        is_off[piece] = _is_off(given, piece, values, np.ldexp(places, -word.fraction_bits))
    return _settled(given, stored, is_nan, is_off, str(word), rounds)


def as_codes(given: Numbers, fmt: Format, rounds: bool) -> Numbers:
    dtype = pattern_dtype(fmt.bits)
    if fmt.name in _FLOAT_TYPES and given.items.dtype == _FLOAT_TYPES[fmt.name]:  # This keeps each NaN's payload.
        return replace(given, items=given.items.view(dtype))
    codes, is_nan, is_off = np.empty(len(given), dtype), np.zeros(len(given), bool), np.empty(len(given), bool)
    for piece in _pieces(given):
        values = as_float64(given.items[piece])
        if fmt.nan_codes is None:
            is_nan[piece] = np.isnan(values)
            values = np.where(is_nan[piece], 0, values)
        found = fmt.codes_or_none(values, Rounding.NEAREST_EVEN, saturate=False)
        if (overflows := found < 0).any():
            found[overflows] = fmt.encode(values[overflows])
        codes[piece] = found
        is_off[piece] = _is_off(given, piece, values, fmt.decode(found)) & ~is_nan[piece]
    return _settled(given, codes, is_nan, is_off, fmt.name, rounds)


def are_integers_and_nans(given: Numbers) -> bool:
    """Whether text is real only for its NaNs."""
    return given.last_places is not None and not given.last_places.any() and bool((given.items != given.items).any())


def are_integers_beyond_float32(given: Numbers) -> bool:
    items = given.items
    with np.errstate(all="ignore"):
        return bool((np.isnan(items) | (items % 1 == 0)).all() and (np.abs(items.astype(np.float32) - items) > 0).any())


def _pieces(given: Numbers) -> list[slice]:
    return [slice(first, first + _PIECE) for first in range(0, len(given), _PIECE)]


def _is_off(given: Numbers, piece: slice, values: Array, nearest: Array) -> Array:
    is_off = (values != nearest) & ~np.isnan(values)
    if given.last_places is not None and is_off.any():
        with np.errstate(all="ignore"):
            slack = _HALF * 10.0 ** given.last_places[piece].astype(np.float64)
            is_off &= ~((np.abs(values - nearest) <= slack) & np.isfinite(nearest))
    return np.asarray(is_off)


def _as_wide_last_places(given: Numbers, word: Word, rounds: bool) -> Numbers:
    stored, is_nan, is_off = np.zeros(len(given), object), np.zeros(len(given), bool), np.zeros(len(given), bool)
    scale = Fraction(2) ** word.fraction_bits
    for index, number in enumerate(given.items.tolist()):
        if isinstance(number, float) and not math.isfinite(number):
            if not math.isnan(number):
                given.refuse(np.arange(index + 1) == index, lambda _: f"{word} has no infinity")
            is_nan[index] = True
            continue
        stored[index] = round(places := Fraction(number) * scale)
        if error := abs(stored[index] - places) / scale:
            printed = given.last_places
            is_off[index] = printed is None or 2 * error > Fraction(10) ** int(printed[index])
    return _settled(given, stored, is_nan, is_off, str(word), rounds)


def _settled(given: Numbers, stored: Array, is_nan: Array, is_off: Array, name: str, rounds: bool) -> Numbers:
    unknown = is_nan if given.unknown is None else is_nan | given.unknown
    if (is_off := is_off & ~unknown).any():
        if not rounds:
            given.refuse(is_off, lambda i: f"{shown(given.items[i])} is no value of {name}")
        given = given.noting(f"{np.count_nonzero(is_off):,} numbers are rounded to {name}")
    stored[unknown] = 0
    return replace(given, items=stored, unknown=unknown, last_places=None)
