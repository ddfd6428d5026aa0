"""Hex and binary words, and Verilog literals, as rows of bytes."""

from decimal import Decimal

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.verify.measurements import digits
from hwsim.verify.measurements.contents import Patterns
from hwsim.verify.measurements.interpreting import run
from hwsim.verify.measurements.limits import check_size
from hwsim.verify.measurements.radix import NAMES, Notation
from hwsim.verify.measurements.survey import Survey, Tally
from hwsim.verify.measurements.tokens import Batch, Source, Spelling
from hwsim.verify.words import MAX_WORD_BITS

_DIGIT_BITS = {2: 1, 8: 3, 10: 0, 16: 4}
_FOREIGN_TRAITS = {
    2: digits.DIGIT | digits.LETTER | digits.REAL,
    8: digits.LETTER | digits.REAL | digits.BARE_EXPONENT,
    10: digits.LETTER,
    16: digits.REAL,
}


def read_patterns(source: Source, survey: Survey, notation: Notation, widths: tuple[int, ...]) -> Patterns:
    radixes = np.array([notation.radix] * 4 + [2, 8, 10, 16], np.uint8)
    # Lengths in bits from here on.
    extent = _scaled(notation.bare, _DIGIT_BITS[notation.radix])
    spare_bits = 3 if notation.bare and notation.radix == 16 else 0
    for kind in notation.prefixed:
        radixes[kind] = 16 if kind == digits.LIKE_HEX else 2
        extent |= _scaled(survey.tallies[kind], _DIGIT_BITS[int(radixes[kind])])
        spare_bits = 3 if kind == digits.LIKE_HEX else spare_bits
    for tally in survey.tallies[digits.BASED_BINARY :]:
        extent |= tally
    extent = extent or _scaled(survey.tallies[digits.BLANK], _DIGIT_BITS[notation.radix])
    has_signs = bool(survey.traits & (digits.NEGATIVE | digits.SIGNED))
    bits = extent.longest
    if extent.shortest == 0:  # Decimals have no width of their own.
        bits = max(bits, *(widths or (64,)))
    elif has_signs and (widths or not extent.width):  # A sign must reach the top of the expected word.
        bits = max(bits, widths[0] if widths else 64)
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
        batch.check((traits & foreign != 0) & (radixes == radix), f"is not a {NAMES[radix]} number")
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
