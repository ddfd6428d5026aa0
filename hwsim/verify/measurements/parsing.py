"""A text file as bit patterns or numbers, in two passes: one for the spelling, and one for the values."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from hwsim.verify.measurements import digits
from hwsim.verify.measurements.contents import Numbers, Patterns
from hwsim.verify.measurements.decimal_text import read_decimals
from hwsim.verify.measurements.pattern_text import read_patterns
from hwsim.verify.measurements.radix import notation_of
from hwsim.verify.measurements.survey import Survey
from hwsim.verify.measurements.tokens import Source

C = TypeVar("C", Patterns, Numbers)


def parse(source: Source, radix: int | None, widths: tuple[int, ...], exact: bool = False) -> Patterns | Numbers:
    """`widths` are the bits that a word is expected to have. With `exact`, fractions do not pass through float64."""
    survey = Survey(source)
    notation = notation_of(source, survey, radix, widths)
    has_bases = notation.prefixed or any(survey.tallies[digits.BASED_BINARY :])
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
