"""Which words a file's bit patterns, integers or reals stand for.

A real that the word cannot hold is an error, unless it was only printed short.
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from hwsim.arith.arrays import Array, as_float64, integer_dtype, pattern_dtype
from hwsim.arith.modes import Rounding
from hwsim.formats import Format, get_format
from hwsim.verify.measurements.contents import Patterns, Reading, Scalars, shown
from hwsim.verify.words import Word, as_bytes, from_bytes


@dataclass(frozen=True)
class Meaning:
    word: Word | None
    reading: Reading
    rounds: bool

    def of(self, contents: Patterns | Scalars) -> tuple[Word, Scalars]:
        """The word that was used, and numbers in its stored form."""
        if isinstance(contents, Patterns):
            return self._of_patterns(contents)
        if not contents.is_whole:
            return self._of_reals(contents)
        return self._of_integers(contents)

    def _of_patterns(self, given: Patterns) -> tuple[Word, Scalars]:
        word, bits, signed = self.word, self.reading.bits, self.reading.signed
        found = _as_numbers(given)
        top = int(found.items.max()).bit_length()
        if bits and top > bits:
            narrowed = _without_extension(found.items, top, bits) if top >= given.bits - given.spare_bits else None
            if narrowed is None:
                found.refuse(
                    found.items >> bits != 0, lambda i: f"{shown(found.items[i], '#x')} does not fit in --bits {bits}"
                )
            found, top = replace(found, items=narrowed), bits
        width = bits or given.bits
        if word is None:
            if signed is None and top == width and not given.has_signs:
                found.refuse(
                    found.items >> (width - 1) != 0,
                    lambda i: f"{shown(found.items[i], '#x')} has its top bit set; give --signed or --unsigned",
                )
            word = Word(width, signed is not False or given.has_signs)
            return word, _twos_complement(found, width) if word.signed else found
        if word.format is not None:
            return word, self._codes(found, word.format, top, width, given.spare_bits)
        if not (word.signed or signed or given.has_signs) or (signed is False and bits not in (None, word.bits)):
            return word, found
        if bits or (given.has_signs and width > word.bits):
            return word, _twos_complement(found, width)
        if given.is_fixed_width and top == width < word.bits and signed is not False:
            if signed is None:
                found.refuse(
                    found.items >> (width - 1) != 0,
                    lambda i: (
                        f"{shown(found.items[i], '#x')} has its top bit set, but the words have {width} bits and "
                        f"{word} has {word.bits}; give --bits {width} if it is negative, or else --bits {word.bits}"
                    ),
                )
            return word, _twos_complement(found, width)
        if top <= word.bits:
            return word, _twos_complement(found, word.bits)
        return word, _of_wider_register(found, word, top, width, given.spare_bits)

    def _codes(self, found: Scalars, fmt: Format, top: int, width: int, spare_bits: int) -> Scalars:
        if top > fmt.bits:
            codes = _without_extension(found.items, top, fmt.bits) if top >= width - spare_bits else None
            if codes is None and width in (32, 64):
                floats = found.items.astype(f"u{width // 8}", copy=False).view(f"f{width // 8}")
                found = replace(found, items=floats).noting(f"read as float{width} bit patterns")
                return as_codes(found, fmt, self.rounds)
            if codes is None:
                found.refuse(
                    found.items >> fmt.bits != 0, lambda i: f"{shown(found.items[i], '#x')} is too wide for {fmt}"
                )
            found = replace(found, items=codes)
        codes = found.items.astype(pattern_dtype(fmt.bits), copy=False)
        is_fine = fmt.is_code(codes) if found.unknown is None else fmt.is_code(codes) | found.unknown
        if (bad := ~is_fine).any():
            found.refuse(bad, lambda i: f"{codes[i]:#x} is a bit pattern that {fmt} leaves out")
        return replace(found, items=codes)

    def _of_integers(self, given: Scalars) -> tuple[Word, Scalars]:
        word, signed, items = self.word, self.reading.signed, given.items
        low, high = int(items.min()), int(items.max())
        if signed is False and low < 0:
            given.refuse(items < 0, lambda i: f"{shown(items[i])} is negative, in spite of --unsigned")
        if word is None:
            return self._own_word(given, low, high), given
        if word.format is not None or word.fraction_bits:
            if self._are_values(given, word, low, high):
                return word, as_stored(replace(given, last_places=None), word, self.rounds)
            if self.reading.decimals is None and (low or high):
                given = given.noting(f"integers are read as {'codes' if word.format else 'last places'} of {word}")
        bits = self.reading.bits or word.bits
        if word.format is None:
            if not word.signed or signed or low < 0 or not high >> (bits - 1):
                return word, given
            if signed is None and not given.is_text and items.dtype.kind == "u":
                given = given.noting(f"unsigned integers are read as patterns of {bits} bits, in two's complement")
            elif signed is None and high >> bits:
                return word, given
            elif signed is None:
                given.refuse(
                    items >> (bits - 1) != 0,
                    lambda i: (
                        f"{shown(items[i])} is too large for {bits} signed bits, and no number has a minus sign; "
                        "give --unsigned if they are bit patterns, or --signed if they are not"
                    ),
                )
        if high >= 1 << bits or low < -(1 << (bits - 1)):
            bits = max(bits, _container(low, high, low < 0))
        return replace(self, reading=replace(self.reading, signed=None))._of_patterns(as_patterns(given, bits))

    def _own_word(self, given: Scalars, low: int, high: int) -> Word:
        signed, bits, dtype = self.reading.signed, self.reading.bits, given.items.dtype
        is_typed = not given.is_text and dtype.kind in "iu"
        signed = (dtype.kind == "i" if is_typed else True) if signed is None else signed
        least = _container(low, high, signed)
        word = Word(bits or (max(8 * dtype.itemsize, least) if is_typed else least), signed)
        if low < word.limits[0] or high > word.limits[1]:
            bad = (given.items < word.limits[0]) | (given.items > word.limits[1])
            given.refuse(
                bad, lambda i: f"{shown(given.items[i])} is outside {word}; check --bits, --signed and --unsigned"
            )
        return word

    def _are_values(self, given: Scalars, word: Word, low: int, high: int) -> bool:
        if self.reading.decimals:
            return self.reading.decimals == "values"
        if word.format is None:
            largest = max(-low, high) * 2**word.fraction_bits
            if not given.is_text or not largest or largest > 1 << word.bits > max(-low, high):
                return False
        elif low < 0 or (not high and word.values(np.zeros(1, np.uint8))[0] == 0):
            return True
        elif not given.is_text and given.items.dtype.kind == "u":
            return False
        given.refuse(
            given.items == (high or low),
            lambda i: f"{shown(given.items[i])} could be a value of {word} or its code; give --decimals values|codes",
        )

    def _of_reals(self, given: Scalars) -> tuple[Word, Scalars]:
        word = self.word
        if self.reading.decimals == "codes":
            return self._of_integers(as_stored(given, Word(64), self.rounds))
        if word and word.fraction_bits and are_integers_and_nans(given):
            return self._of_integers(as_stored(given, Word(64), False))
        if word is None:
            if given.format is None and are_integers_beyond_float32(given):
                return self._of_integers(replace(as_stored(given, Word(64), False), is_text=True))
            word = Word.of(given.format or get_format("fp32"))
        stored = as_stored(given, word, self.rounds)
        # Spreadsheets and MATLAB keep integers in floats, and those may be bit patterns like any others.
        return (word, stored) if word.format or word.fraction_bits else self._of_integers(stored)


def as_patterns(given: Scalars, bits: int) -> Patterns:
    """The low `bits` of integers."""
    rows = as_bytes(Word(bits).patterns(given.items), bits)
    unknown = None if given.unknown is None else np.repeat(given.unknown[:, None] * np.uint8(255), rows.shape[1], 1)
    return Patterns(
        path=given.path, items=rows, unknown=unknown, shape=given.shape, where=given.where, notes=given.notes, bits=bits
    )


def _as_numbers(given: Patterns) -> Scalars:
    """Return patterns as unsigned integers, which are 0 where any bit is unknown."""
    items, unknown = from_bytes(given.items), None
    if given.unknown is not None:
        unknown = from_bytes(given.unknown) != 0 if given.bits <= 64 else np.asarray(given.unknown.any(axis=1))
        items[unknown] = 0
    return Scalars(
        path=given.path, items=items, unknown=unknown, shape=given.shape, where=given.where, notes=given.notes
    )


def _twos_complement(found: Scalars, bits: int) -> Scalars:
    return replace(found, items=Word(bits).stored(found.items))


def _without_extension(patterns: Array, wide: int, narrow: int) -> Array | None:
    """Patterns of `narrow` bits, if these are such patterns with their signs extended to `wide`."""
    signed, word = Word(wide).stored(patterns), Word(narrow)
    return (
        word.patterns(signed) if word.limits[0] <= int(signed.min()) and int(signed.max()) <= word.limits[1] else None
    )


def _of_wider_register(found: Scalars, word: Word, top: int, width: int, spare_bits: int) -> Scalars:
    def misfits(bits: int) -> int:
        items = Word(bits).stored(found.items)
        return int(np.count_nonzero((items < word.limits[0]) | (items > word.limits[1])))

    counts = {bits: misfits(bits) for bits in ((width, top) if width - spare_bits <= top < width else (width,))}
    bits = min(counts, key=counts.__getitem__)
    found = _twos_complement(found, bits)
    if counts[bits] or bits != width:
        return found.noting(f"read as two's complement of {bits} bits, wider than {word}; --bits sets another width")
    return found


def _container(low: int, high: int, signed: bool) -> int:
    bits = max(high, ~low, 0).bit_length() + signed
    return next((size for size in (8, 16, 32, 64) if bits <= size), bits)


def narrowest(stored: Array, word: Word) -> Array:
    """Return numbers in the word's own type, or in a wider one if some lie outside it."""
    low, high = min(int(stored.min()), word.limits[0]), max(int(stored.max()), word.limits[1])
    if max(high, ~low).bit_length() + (low < 0) > 64:
        return stored.astype(object, copy=False)
    return stored.astype(integer_dtype(low, high) if low < 0 else pattern_dtype(high.bit_length()), copy=False)


_PIECE = 1 << 18
# A tie that was printed is off by just half a digit, and float64 does not compute that exactly.
_HALF = 0.5 + 1e-6
_FLOAT_TYPES = {"fp16": np.dtype(np.float16), "fp32": np.dtype(np.float32)}


def as_stored(given: Scalars, word: Word, rounds: bool) -> Scalars:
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


def as_codes(given: Scalars, fmt: Format, rounds: bool) -> Scalars:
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


def are_integers_and_nans(given: Scalars) -> bool:
    """Whether text is real only for its NaNs."""
    return given.last_places is not None and not given.last_places.any() and bool((given.items != given.items).any())


def are_integers_beyond_float32(given: Scalars) -> bool:
    items = given.items
    with np.errstate(all="ignore"):
        return bool((np.isnan(items) | (items % 1 == 0)).all() and (np.abs(items.astype(np.float32) - items) > 0).any())


def _pieces(given: Scalars) -> list[slice]:
    return [slice(first, first + _PIECE) for first in range(0, len(given), _PIECE)]


def _is_off(given: Scalars, piece: slice, values: Array, nearest: Array) -> Array:
    is_off = (values != nearest) & ~np.isnan(values)
    if given.last_places is not None and is_off.any():
        with np.errstate(all="ignore"):
            slack = _HALF * 10.0 ** given.last_places[piece].astype(np.float64)
            is_off &= ~((np.abs(values - nearest) <= slack) & np.isfinite(nearest))
    return np.asarray(is_off)


def _as_wide_last_places(given: Scalars, word: Word, rounds: bool) -> Scalars:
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


def _settled(given: Scalars, stored: Array, is_nan: Array, is_off: Array, name: str, rounds: bool) -> Scalars:
    unknown = is_nan if given.unknown is None else is_nan | given.unknown
    if (is_off := is_off & ~unknown).any():
        if not rounds:
            given.refuse(is_off, lambda i: f"{shown(given.items[i])} is no value of {name}")
        given = given.noting(f"{np.count_nonzero(is_off):,} numbers are rounded to {name}")
    stored[unknown] = 0
    return replace(given, items=stored, unknown=unknown, last_places=None)
