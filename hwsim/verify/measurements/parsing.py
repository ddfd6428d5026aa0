"""The second pass over a text file, which turns its words into bit patterns or numbers."""

from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import TypeVar

import numpy as np

from hwsim.arith.arrays import Array, integer_dtype
from hwsim.errors import DataError
from hwsim.verify.measurements import digits
from hwsim.verify.measurements.contents import Numbers, Patterns
from hwsim.verify.measurements.interpreting import run
from hwsim.verify.measurements.radix import NAMES, Notation, notation_of
from hwsim.verify.measurements.reading import MAX_WORD_BITS, check_size
from hwsim.verify.measurements.survey import Survey, Tally
from hwsim.verify.measurements.tokens import Batch, Source, Spelling

C = TypeVar("C", Patterns, Numbers)

_DIGIT_BITS = {2: 1, 8: 3, 10: 0, 16: 4}
_FOREIGN_TRAITS = {
    2: digits.DIGIT | digits.LETTER | digits.REAL,
    8: digits.LETTER | digits.REAL | digits.BARE_EXPONENT,
    10: digits.LETTER,
    16: digits.REAL,
}


def parse(source: Source, radix: int | None, widths: tuple[int, ...], exact: bool = False) -> Patterns | Numbers:
    """`widths` are the bits that a word is expected to have. With `exact`, fractions do not pass through float64."""
    survey = Survey(source)
    notation = notation_of(source, survey, radix, widths)
    has_bases = notation.prefixed or any(survey.tallies[digits.BASED_BINARY :])
    if notation.radix == 10 and not has_bases and not source.is_memory:
        return _with_gaps(_numbers(source, survey, notation, exact), source, survey)
    return _with_gaps(_patterns(source, survey, notation, widths), source, survey)


def _with_gaps(contents: C, source: Source, survey: Survey) -> C:
    if survey.is_in_order:
        return contents
    is_gap = np.ones(survey.size, bool)
    for batch in source.batches():
        is_gap[batch.addresses] = False
    gaps = int(np.count_nonzero(is_gap))
    if again := survey.words - (survey.size - gaps):
        contents = contents.noting(f"{again:,} words are written over by later ones at the same address")
    if not gaps:
        return contents
    is_bits = isinstance(contents, Patterns)
    unknown = contents.unknown
    if unknown is None:
        unknown = np.zeros(contents.items.shape, np.uint8 if is_bits else bool)
    unknown[is_gap] = 255 if is_bits else True
    return replace(contents, unknown=unknown).noting(f"{gaps:,} addresses are never written, and count as unknown")


def _numbers(source: Source, survey: Survey, notation: Notation, exact: bool) -> Numbers:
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
        _check_digits(batch, spelling.traits & digits.LETTER, 10)
        is_unknown = spelling.kinds == digits.BLANK
        if unknown is not None:
            if (bad := (spelling.traits & digits.UNKNOWN != 0) & ~is_unknown).any():
                batch.refuse(np.argmax(bad), "is not a decimal number")
            unknown[batch.addresses] = is_unknown
        if last_places is not None:
            last_places[batch.addresses] = spelling.extents
        if is_real or is_long:
            convert = float if dtype.kind == "f" else _exactly
            found = np.zeros(len(batch), dtype)
            words = b" ".join(batch.words(~is_unknown)).replace(b",", b".").replace(b"_", b"").split()
            found[~is_unknown] = list(map(convert, words))
        else:
            found = np.empty(len(batch), np.int64)
            run(digits.fill_integers, batch.text, spelling.firsts, batch.ends, spelling.traits, found)
        items[batch.addresses] = found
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
        if (bad := Spelling(batch).traits & suspect).any():
            batch.refuse(np.argmax(bad), problem)


def _check_digits(batch: Batch, bad: Array, radix: int) -> None:
    if bad.any():
        batch.refuse(np.argmax(bad != 0), f"is not a {NAMES[radix]} number")


def _patterns(source: Source, survey: Survey, notation: Notation, widths: tuple[int, ...]) -> Patterns:
    radixes = np.array([notation.radix] * 4 + [2, 8, 10, 16], np.uint8)
    # Lengths in bits from here on.
    extent, spare_bits = _scaled(notation.bare, _DIGIT_BITS[notation.radix]), 3 if notation.radix == 16 else 0
    if not notation.bare:
        spare_bits = 0
    for kind in notation.prefixed:
        radixes[kind] = 16 if kind == digits.LIKE_HEX else 2
        extent |= _scaled(survey.tallies[kind], _DIGIT_BITS[int(radixes[kind])])
        spare_bits = 3 if kind == digits.LIKE_HEX else spare_bits
    for tally in survey.tallies[digits.BASED_BINARY :]:
        extent |= tally
    has_signs = bool(survey.traits & (digits.NEGATIVE | digits.SIGNED))
    bits = extent.longest
    if not extent or extent.shortest == 0 or has_signs:
        # Decimals have no width, and a sign must reach the top of the expected word.
        bits = max(bits, *widths) if widths else bits if extent and extent.width else max(bits, 64)
    bits = source.bits or bits
    if bits > MAX_WORD_BITS:
        raise DataError(f"{source.path} has words wider than the limit of {MAX_WORD_BITS:,} bits")
    check_size(source.path, survey.size, size := -(-bits // 8))
    rows = np.zeros((survey.size, size), np.uint8)
    has_unknown = survey.tallies[digits.BLANK] or (survey.traits | notation.bare.traits) & digits.UNKNOWN
    unknown = np.zeros((survey.size if has_unknown else 0, size), np.uint8)
    for batch in source.batches():
        _fill(batch, notation, radixes, bits, rows, unknown)
    return Patterns(
        path=source.path,
        items=rows,
        unknown=unknown if has_unknown else None,
        shape=survey.shape,
        where=source.where,
        notes=source.notes + notation.notes,
        bits=bits,
        spare_bits=0 if source.bits or has_signs else spare_bits,
        is_fixed_width=bool(source.bits) or extent.width == bits,
        has_signs=has_signs,
    )


def _scaled(tally: Tally, factor: int) -> Tally:
    return Tally(tally.traits, tally.shortest * factor, tally.longest * factor) if tally else tally


def _fill(batch: Batch, notation: Notation, kind_radixes: Array, bits: int, rows: Array, unknown: Array) -> None:
    spelling = Spelling(batch)
    kinds, traits = spelling.kinds, spelling.traits
    for kind in {digits.LIKE_HEX, digits.LIKE_BINARY}.difference(notation.prefixed):
        spelling.firsts[kinds == kind] -= 2
    radixes = kind_radixes.take(kinds)
    for radix in set(kind_radixes[kinds.min() : kinds.max() + 1].tolist()):
        foreign = _FOREIGN_TRAITS[radix] | (digits.REAL | digits.BARE_EXPONENT) * (radix == 10)
        _check_digits(batch, (traits & foreign != 0) & (radixes == radix), radix)
    sizes = np.where((kinds >= digits.BASED_BINARY) & (spelling.extents > 0), spelling.extents, np.int32(bits))
    is_blank = kinds == digits.BLANK
    is_rare = (traits & (digits.NEGATIVE | digits.SIGNED) != 0) | (radixes == 8) | (radixes == 10) | is_blank
    steps = ((radixes >> 2) | (radixes == 2)) * ~is_rare
    # Where an address may come twice, the words must be written in the order of the file.
    is_ordered = not is_rare.any() or bool((np.diff(batch.addresses) > 0).all())
    if not is_ordered:
        last = len(batch) - 1 - np.unique(batch.addresses[::-1], return_index=True)[1]
        is_kept = np.isin(np.arange(len(batch)), last)
        is_rare, is_blank, steps = is_rare & is_kept, is_blank & is_kept, steps * is_kept
    fields = (spelling.firsts, batch.ends, steps, np.minimum(sizes, bits), batch.addresses, rows, unknown)
    if (index := run(digits.fill_patterns, batch.text, *fields)) >= 0:
        batch.refuse(index, f"does not fit in {min(sizes[index], bits)} bits")
    if len(unknown):
        rows[batch.addresses[is_blank]], unknown[batch.addresses[is_blank]] = 0, 255
    for index in np.flatnonzero(is_rare & ~is_blank).tolist():
        pattern = _rare_pattern(batch, spelling, index, int(radixes[index]), min(int(sizes[index]), bits))
        address = batch.addresses[index]
        rows[address] = np.frombuffer(((pattern or 0) % (1 << bits)).to_bytes(rows.shape[1], "big"), np.uint8)
        if len(unknown):
            unknown[address] = 255 if pattern is None else 0


def _rare_pattern(batch: Batch, spelling: Spelling, index: int, radix: int, size: int) -> int | None:
    """A decimal or octal word, or one with a sign. None if it is unknown."""
    traits = int(spelling.traits[index])
    word = batch.text[spelling.firsts[index] : batch.ends[index]].replace(b"_", b"")
    if traits & digits.UNKNOWN or b"x" in word.lower():
        return None
    if radix == 8 and (b"8" in word or b"9" in word):
        batch.refuse(index, "is not an octal number")
    number = int(Decimal(word.decode())) if radix == 10 else int(word, radix)
    if number >> size or (traits & digits.NEGATIVE and number > 1 << (size - 1)):
        batch.refuse(index, f"does not fit in {size} bits")
    if traits & digits.NEGATIVE:
        return -number
    return number - (number >> (size - 1) << size) if traits & digits.SIGNED else number
