"""Choosing the radix of the words that do not state their own."""

from dataclasses import dataclass

import numpy as np

from hwsim.verify.measurements import digits
from hwsim.verify.measurements.survey import Survey, Tally
from hwsim.verify.measurements.text import suffix_of
from hwsim.verify.measurements.tokens import Source, Spelling

NAMES = {16: "hex", 10: "decimal", 8: "octal", 2: "binary"}
_SUFFIX_RADIXES = {".hex": 16, ".memh": 16, ".memb": 2, ".dec": 10}
_CONTAINERS = (8, 16, 32, 64)


@dataclass(frozen=True)
class Notation:
    radix: int
    """Of the bare words."""
    bare: Tally
    prefixed: tuple[int, ...]
    """Those of LIKE_HEX and LIKE_BINARY that do start with a prefix."""
    notes: tuple[str, ...] = ()


def notation_of(source: Source, survey: Survey, given: int | None, widths: tuple[int, ...]) -> Notation:
    """`widths` are the bits that a word is expected to have; the first is that of one number."""
    stated = source.radix or given or _SUFFIX_RADIXES.get(suffix_of(source.path))
    plain = bare = survey.tallies[digits.PLAIN]
    prefixed = []
    for kind, trait in ((digits.LIKE_BINARY, digits.LETTER), (digits.LIKE_HEX, digits.UNKNOWN)):
        if not (unprefixed := survey.tallies[kind].lengthened(2, trait | digits.BIT)):
            continue
        if kind == digits.LIKE_HEX:
            is_digits = _is_among(unprefixed, bare) and bool(bare.width or plain.traits & digits.PADDED)
            # No program writes a prefix on only some words, but for printf's bare 0.
            is_digits |= stated == 16 and bare.longest > 1 and unprefixed.longest <= max(_hex_widths(widths), default=0)
            is_digits |= stated == 2 and not unprefixed.traits & (digits.DIGIT | digits.LETTER)
        else:
            could_be_words = not plain and unprefixed.width in _hex_widths(widths)
            if could_be_words and not stated:
                _ask(source, kind, "hex or binary")
            is_hex = stated == 16 or bool(plain.traits & digits.LETTER)
            is_digits = stated != 2 and (is_hex or could_be_words or _is_among(unprefixed, plain))
        if is_digits and stated != 10:
            bare |= unprefixed
        else:
            prefixed.append(kind)
    # A simulator writes 0x12 for a word of 16 bits whose second digit is unknown.
    like_hex = survey.tallies[digits.LIKE_HEX].lengthened(2, 0)
    if not bare and digits.LIKE_HEX in prefixed and like_hex.width in _hex_widths(widths) and not source.radix:
        remedy = f"if 0x is a prefix, give --bits {4 * (like_hex.longest - 2)}"
        _refuse_first(source, digits.LIKE_HEX, f"is as wide as a word whose second digit is unknown; {remedy}")
    based = survey.tallies[digits.BASED_HEX].traits
    if based & digits.SUFFIXED and not based & digits.LETTER and source.cells and not widths and stated != 16:
        _refuse_first(
            source, digits.BASED_HEX, "could be hex or hours; give --radix hex, or put the unit in the heading"
        )
    if stated:
        return Notation(stated, bare, tuple(prefixed))
    if not bare:
        blank = survey.tallies[digits.BLANK]
        return Notation(2 if blank.width in widths else 10 if source.cells else 16, bare, tuple(prefixed))
    radix = _by_digits(source, bare, widths)
    is_evident = bare.traits & (digits.LETTER | digits.REAL | digits.NEGATIVE) or (source.cells and radix == 10)
    notes = () if is_evident or bare.longest == 1 else (f"read as {NAMES[radix]}",)
    return Notation(radix, bare, tuple(prefixed), notes)


def _is_among(some: Tally, plain: Tally) -> bool:
    fits = plain.shortest <= some.shortest and some.longest <= plain.longest
    return fits and not plain.traits & (digits.NEGATIVE | digits.REAL)


def _by_digits(source: Source, bare: Tally, widths: tuple[int, ...]) -> int:
    traits, width = bare.traits, bare.width or 0
    if traits & digits.REAL:
        return 10
    if traits & digits.LETTER:
        if width > 4 and width - 1 in widths and width not in _hex_widths(widths):
            _refuse_first(source, digits.PLAIN, "is too long for hex; if the b means binary, save the bus in hex")
        return 16
    if traits & digits.NEGATIVE or bare.longest == 1:
        return 10
    only_bits = not traits & digits.DIGIT
    # In a table, 10 and 11 are far more likely to be decimal than two bits.
    is_spelt_out = not source.cells or traits & digits.PADDED or width >= 8
    if only_bits and is_spelt_out and (width >= widths[0] if widths else width in _CONTAINERS or width > 16):
        return 16 if width in _hex_widths(widths[1:]) and width not in widths else 2
    if (traits & digits.PADDED and width in _hex_widths(widths)) or (traits & digits.UNKNOWN and not only_bits):
        return 16
    if source.cells and not (width and traits & digits.PADDED):
        return 10
    # As hex or binary, these would be too long for the word.
    if widths and not width and not only_bits and max(_hex_widths(widths)) < bare.longest <= len(str(1 << widths[0])):
        return 10
    _ask(source, digits.PLAIN, "hex, decimal or binary" if only_bits else "hex or decimal")
    return 16


def _hex_widths(widths: tuple[int, ...]) -> list[int]:
    return [-(-bits // 4) for bits in widths]


def _refuse_first(source: Source, kind: int, problem: str) -> None:
    for batch in source.batches():
        batch.check(Spelling(batch).kinds == kind, problem)


def _ask(source: Source, kind: int, choices: str) -> None:
    """Returns if every word has a single digit after its zeros, which all radixes read alike."""
    flags = "|".join(name[:3] for name in ("hex", "decimal", "binary") if name in choices)
    for batch in source.batches():
        is_bare = Spelling(batch).kinds == kind
        for index, word in zip(np.flatnonzero(is_bare), batch.words(is_bare), strict=True):
            if len(word.lstrip(b"+0_")) > 1:
                batch.refuse(index, f"could be {choices}; give --radix {flags}")
