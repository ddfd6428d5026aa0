"""From the words of a text file to bit patterns or numbers: their radix is chosen, and then they are read."""

from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from typing import TypeVar

import numpy as np

from hwsim.arith.arrays import Array, integer_dtype
from hwsim.errors import DataError
from hwsim.io.text import suffix_of
from hwsim.verify.measurements import lexer
from hwsim.verify.measurements.contents import Patterns, Scalars, check_size
from hwsim.verify.measurements.lexer import run
from hwsim.verify.measurements.tokens import Batch, Source, Spelling, Survey, WordTally
from hwsim.verify.words import MAX_WORD_BITS

C = TypeVar("C", Patterns, Scalars)


def parse(source: Source, radix: int | None, widths: tuple[int, ...], exact: bool = False) -> Patterns | Scalars:
    """Read words that are expected to have one of `widths` bits. With `exact`, fractions avoid float64."""
    with source.held():
        survey = Survey(source)
        notation = notation_of(source, survey, radix, widths)
        has_bases = notation.prefixed or any(survey.tallies[lexer.BASED_BINARY :])
        if notation.radix == 10 and not has_bases and not source.is_memory:
            return _with_gaps(read_decimals(source, survey, notation, exact), source, survey)
        return _with_gaps(read_patterns(source, survey, notation, widths), source, survey)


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


NAMES = {16: "hex", 10: "decimal", 8: "octal", 2: "binary"}
_SUFFIX_RADIXES = {".hex": 16, ".memh": 16, ".memb": 2, ".dec": 10}
_CONTAINERS = (8, 16, 32, 64)


@dataclass(frozen=True)
class Notation:
    radix: int
    """The radix of the words that have no prefix."""
    bare: WordTally
    prefixed: tuple[int, ...]
    """The kinds of word, among LIKE_HEX and LIKE_BINARY, that do start with a prefix."""
    notes: tuple[str, ...] = ()


def notation_of(source: Source, survey: Survey, given: int | None, widths: tuple[int, ...]) -> Notation:
    """Choose the radix. `widths` are the bits that a word is expected to have; the first is that of one number."""
    stated = source.radix or given or _SUFFIX_RADIXES.get(suffix_of(source.path))
    plain = bare = survey.tallies[lexer.PLAIN]
    prefixed = []
    for kind, trait in ((lexer.LIKE_BINARY, lexer.LETTER), (lexer.LIKE_HEX, lexer.UNKNOWN)):
        if not (unprefixed := survey.tallies[kind].lengthened(2, trait | lexer.BIT)):
            continue
        if kind == lexer.LIKE_HEX:
            is_digits = _is_among(unprefixed, bare) and bool(bare.width or plain.traits & lexer.PADDED)
            # No program writes a prefix on only some words, but for printf's bare 0.
            is_digits |= stated == 16 and bare.longest > 1 and unprefixed.longest <= max(_hex_widths(widths), default=0)
            is_digits |= stated == 2 and not unprefixed.traits & (lexer.DIGIT | lexer.LETTER)
        else:
            could_be_words = not plain and unprefixed.width in _hex_widths(widths)
            if could_be_words and not stated:
                _ask(source, kind, "hex or binary")
            is_hex = stated == 16 or bool(plain.traits & lexer.LETTER)
            is_digits = stated != 2 and (is_hex or could_be_words or _is_among(unprefixed, plain))
        if is_digits and stated != 10:
            bare |= unprefixed
        else:
            prefixed.append(kind)
    # A simulator writes 0x12 for a word of 16 bits whose second digit is unknown.
    like_hex = survey.tallies[lexer.LIKE_HEX].lengthened(2, 0)
    if not bare and lexer.LIKE_HEX in prefixed and like_hex.width in _hex_widths(widths) and not source.radix:
        remedy = f"if 0x is a prefix, give --bits {4 * (like_hex.longest - 2)}"
        _refuse_first(source, lexer.LIKE_HEX, f"is as wide as a word whose second digit is unknown; {remedy}")
    based = survey.tallies[lexer.BASED_HEX].traits
    if based & lexer.SUFFIXED and not based & lexer.LETTER and source.cells and not widths and stated != 16:
        _refuse_first(
            source, lexer.BASED_HEX, "could be hex or hours; give --radix hex, or put the unit in the heading"
        )
    if stated:
        return Notation(stated, bare, tuple(prefixed))
    if not bare:
        blank = survey.tallies[lexer.BLANK]
        return Notation(2 if blank.width in widths else 10 if source.cells else 16, bare, tuple(prefixed))
    radix = _by_digits(source, bare, widths)
    is_evident = bare.traits & (lexer.LETTER | lexer.REAL | lexer.NEGATIVE) or (source.cells and radix == 10)
    notes = () if is_evident or bare.longest == 1 else (f"read as {NAMES[radix]}",)
    return Notation(radix, bare, tuple(prefixed), notes)


def _is_among(some: WordTally, plain: WordTally) -> bool:
    fits = plain.shortest <= some.shortest and some.longest <= plain.longest
    return fits and not plain.traits & (lexer.NEGATIVE | lexer.REAL)


def _by_digits(source: Source, bare: WordTally, widths: tuple[int, ...]) -> int:
    traits, width = bare.traits, bare.width or 0
    if traits & lexer.REAL:
        return 10
    if traits & lexer.LETTER:
        if width > 4 and width - 1 in widths and width not in _hex_widths(widths):
            _refuse_first(source, lexer.PLAIN, "is too long for hex; if the b means binary, save the bus in hex")
        return 16
    if traits & lexer.NEGATIVE or bare.longest == 1:
        return 10
    only_bits = not traits & lexer.DIGIT
    # In a table, 10 and 11 are far more likely to be decimal than two bits.
    is_spelt_out = not source.cells or traits & lexer.PADDED or width >= 8
    if only_bits and is_spelt_out and (width >= widths[0] if widths else width in _CONTAINERS or width > 16):
        return 16 if width in _hex_widths(widths[1:]) and width not in widths else 2
    if (traits & lexer.PADDED and width in _hex_widths(widths)) or (traits & lexer.UNKNOWN and not only_bits):
        return 16
    if source.cells and not (width and traits & lexer.PADDED):
        return 10
    # As hex or binary, these would be too long for the word.
    if widths and not width and not only_bits and max(_hex_widths(widths)) < bare.longest <= len(str(1 << widths[0])):
        return 10
    _ask(source, lexer.PLAIN, "hex, decimal or binary" if only_bits else "hex or decimal")
    return 16


def _hex_widths(widths: tuple[int, ...]) -> list[int]:
    return [-(-bits // 4) for bits in widths]


def _refuse_first(source: Source, kind: int, problem: str) -> None:
    for batch in source.batches():
        batch.check(Spelling(batch).kinds == kind, problem)


def _ask(source: Source, kind: int, choices: str) -> None:
    """Ask for --radix, unless every word has one digit after its zeros, which all radixes read alike."""
    flags = "|".join(name[:3] for name in ("hex", "decimal", "binary") if name in choices)
    for batch in source.batches():
        is_bare = Spelling(batch).kinds == kind
        for index, word in zip(np.flatnonzero(is_bare), batch.words(is_bare), strict=True):
            if len(word.lstrip(b"+0_")) > 1:
                batch.refuse(index, f"could be {choices}; give --radix {flags}")


# Up to these, a significand and a power of ten are exact in float64, so one operation rounds them correctly.
_MAX_SIGNIFICAND = 1 << 53
_POWERS_OF_TEN = np.array([float(10**n) for n in range(23)])


def read_decimals(source: Source, survey: Survey, notation: Notation, exact: bool) -> Scalars:
    is_real = bool(survey.traits & (lexer.REAL | lexer.BARE_EXPONENT))
    is_long = notation.bare.longest > lexer.MAX_INT64_DIGITS
    dtype = np.dtype(object if (exact if is_real else is_long) else np.float64)
    if not is_real and not is_long:
        dtype = integer_dtype(0, 10 ** max(notation.bare.longest, 0) - 1)
    check_size(source.path, survey.size, dtype.itemsize)
    _check_marks(source, survey)
    items = np.zeros(survey.size, dtype)
    has_unknown = survey.tallies[lexer.BLANK] or survey.traits & lexer.UNKNOWN
    unknown = np.zeros(survey.size, bool) if has_unknown else None
    last_places = np.zeros(survey.size, np.int16) if is_real else None
    for batch in source.batches():
        spelling = Spelling(batch)
        at = slice(batch.addresses[0], batch.addresses[-1] + 1) if survey.is_in_order else batch.addresses
        is_unknown = spelling.kinds == lexer.BLANK
        batch.check(spelling.traits & (lexer.LETTER | lexer.UNKNOWN) * ~is_unknown, "is not a decimal number")
        if unknown is not None:
            unknown[at] = is_unknown
        if last_places is not None:
            last_places[at] = spelling.extents
        if dtype.kind == "O":
            found = np.zeros(len(batch), object)
            found[~is_unknown] = list(map(_exactly, _plain_words(batch, ~is_unknown)))
        else:
            found = np.empty(len(batch), np.int64)
            run(lexer.fill_integers, batch.text, spelling.firsts, batch.ends, spelling.traits, found)
        items[at] = _floats(batch, spelling, found) if dtype.kind == "f" else found
    return Scalars(
        path=source.path,
        items=items,
        unknown=unknown,
        shape=survey.shape,
        where=source.where,
        notes=source.notes
        + notation.notes
        + ("commas are read as decimal points",) * bool(survey.traits & lexer.COMMA),
        is_text=True,
        last_places=last_places,
    )


def _floats(batch: Batch, spelling: Spelling, significands: Array) -> Array:
    magnitudes, steps, traits = np.abs(significands), np.abs(spelling.extents), spelling.traits
    powers = _POWERS_OF_TEN.take(steps, mode="clip")
    floats: Array = np.where(spelling.extents < 0, magnitudes / powers, magnitudes * powers)
    floats *= np.where(traits & lexer.NEGATIVE, -1.0, 1.0)
    is_nan_or_infinity = traits & (lexer.REAL | lexer.DIGIT) == lexer.REAL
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
    if traits & lexer.POINT and traits & lexer.COMMA:
        suspect, problem = lexer.COMMA, "has a comma, but other numbers have a point; use one decimal mark"
    elif traits & lexer.GROUPED and not traits & lexer.UNGROUPED:
        is_foreign = traits & lexer.POINT and traits & lexer.WHOLE if has_semicolons else traits & lexer.COMMA
        suspect = lexer.GROUPED if is_foreign else 0
        problem = "could have a decimal mark or a thousands separator; save the numbers without separators"
    for batch in source.batches() if suspect else ():
        batch.check(Spelling(batch).traits & suspect, problem)


_DIGIT_BITS = {2: 1, 8: 3, 10: 0, 16: 4}
_FOREIGN_TRAITS = {
    2: lexer.DIGIT | lexer.LETTER | lexer.REAL,
    8: lexer.LETTER | lexer.REAL | lexer.BARE_EXPONENT,
    10: lexer.LETTER,
    16: lexer.REAL,
}


def read_patterns(source: Source, survey: Survey, notation: Notation, widths: tuple[int, ...]) -> Patterns:
    radixes = np.array([notation.radix] * 4 + [2, 8, 10, 16], np.uint8)
    # Lengths in bits from here on.
    extent = _scaled(notation.bare, _DIGIT_BITS[notation.radix])
    spare_bits = 3 if notation.bare and notation.radix == 16 else 0
    for kind in notation.prefixed:
        radixes[kind] = 16 if kind == lexer.LIKE_HEX else 2
        extent |= _scaled(survey.tallies[kind], _DIGIT_BITS[int(radixes[kind])])
        spare_bits = 3 if kind == lexer.LIKE_HEX else spare_bits
    for tally in survey.tallies[lexer.BASED_BINARY :]:
        extent |= tally
    extent = extent or _scaled(survey.tallies[lexer.BLANK], _DIGIT_BITS[notation.radix])
    has_signs = bool(survey.traits & (lexer.NEGATIVE | lexer.SIGNED))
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
    has_unknown = survey.tallies[lexer.BLANK] or (survey.traits | notation.bare.traits) & lexer.UNKNOWN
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


def _scaled(tally: WordTally, factor: int) -> WordTally:
    return WordTally(tally.traits, tally.shortest * factor, tally.longest * factor) if tally else tally


def _fill(batch: Batch, notation: Notation, kind_radixes: Array, bits: int, rows: Array, unknown: Array) -> None:
    spelling = Spelling(batch)
    kinds, traits = spelling.kinds, spelling.traits
    for kind in {lexer.LIKE_HEX, lexer.LIKE_BINARY}.difference(notation.prefixed):
        spelling.firsts[kinds == kind] -= 2
    radixes = kind_radixes.take(kinds)
    for radix in set(kind_radixes[kinds.min() : kinds.max() + 1].tolist()):
        foreign = _FOREIGN_TRAITS[radix] | (lexer.REAL | lexer.BARE_EXPONENT) * (radix == 10)
        batch.check((traits & foreign != 0) & (radixes == radix), f"is not a {NAMES[radix]} number")
    sizes = np.where((kinds >= lexer.BASED_BINARY) & (spelling.extents > 0), spelling.extents, np.int32(bits))
    is_blank = kinds == lexer.BLANK
    is_rare = (traits & (lexer.NEGATIVE | lexer.SIGNED) != 0) | (radixes == 8) | (radixes == 10) | is_blank
    steps = ((radixes >> 2) | (radixes == 2)) * ~is_rare
    # Where an address may come twice, the words must be written in the order of the file.
    is_ordered = not is_rare.any() or bool((np.diff(batch.addresses) > 0).all())
    if not is_ordered:
        last = len(batch) - 1 - np.unique(batch.addresses[::-1], return_index=True)[1]
        is_kept = np.isin(np.arange(len(batch)), last)
        is_rare, is_blank, steps = is_rare & is_kept, is_blank & is_kept, steps * is_kept
    fields = (spelling.firsts, batch.ends, steps, np.minimum(sizes, bits), batch.addresses, rows, unknown)
    if (index := run(lexer.fill_patterns, batch.text, *fields)) >= 0:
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
    if traits & lexer.UNKNOWN or b"x" in word.lower():
        return None
    if radix == 8 and (b"8" in word or b"9" in word):
        batch.refuse(index, "is not an octal number")
    number = int(Decimal(word.decode())) if radix == 10 else int(word, radix)
    if number >> size or (traits & lexer.NEGATIVE and number > 1 << (size - 1)):
        batch.refuse(index, f"does not fit in {size} bits")
    if traits & lexer.NEGATIVE:
        return -number
    return number - (number >> (size - 1) << size) if traits & lexer.SIGNED else number
