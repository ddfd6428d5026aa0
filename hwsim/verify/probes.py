"""The codes and numbers at which a format is most likely to be wrong, and what exact arithmetic says of them."""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Rounding
from hwsim.formats import Format, IntegerFormat
from hwsim.formats.base import MAX_TABLE_BITS
from hwsim.formats.guards import checked_midpoints
from hwsim.formats.neighbours import TINY
from hwsim.reference.rounding import CodedValue, Situation, rounds_up, situation

_SAMPLED = 6000
_FLOAT64_MAX = float(np.finfo(np.float64).max)


def code_at(rank: Array, order: str, bits: int) -> Array:
    """The codes in the order of their values. Sign and magnitude has both zeros."""
    half = 1 << (bits - 1)
    if order == "sign_magnitude":
        return np.where(rank < half, 2 * half - 1 - rank, rank - half)
    return rank ^ half if order == "twos_complement" else rank


class ExactGap(NamedTuple):
    below: CodedValue
    above: CodedValue
    midpoint: Fraction


class CodeSample:
    """A format's codes with their values: all of them up to 16 bits, and otherwise runs of neighbours."""

    def __init__(self, fmt: Format) -> None:
        self.format, self.is_exhaustive = fmt, fmt.bits <= MAX_TABLE_BITS
        ranks = np.arange(1 << fmt.bits) if self.is_exhaustive else self._sampled_ranks()
        codes = code_at(ranks, fmt.code_order or "unsigned", fmt.bits)
        self.ranks, self.codes = ranks[fmt.is_code(codes)], codes[fmt.is_code(codes)]
        self.values = fmt.decode(self.codes)

    def _sampled_ranks(self) -> Array:
        """Sample ranks around both ends, the middle and each change of the top bits, and at random."""
        fmt, rng = self.format, np.random.default_rng(0)
        count, powers = 1 << fmt.bits, 1 << np.arange(fmt.bits)
        marks = [0, count // 2, count]
        centres = [np.arange(1025) << (fmt.bits - 10), rng.integers(count, size=_SAMPLED)]
        centres += [mark + sign * powers for mark in marks for sign in (-1, 1)]
        ranks = np.unique(np.add.outer(np.concatenate(centres), np.arange(-2, 2)))
        return ranks[(ranks >= 0) & (ranks < count)]

    @cached_property
    def ladder(self) -> tuple[Array, Array, Array]:
        """The distinct finite values, rising; the lowest code of each; and whether the next is its neighbour."""
        finite = np.flatnonzero(np.isfinite(self.values))
        by_code = finite[np.argsort(self.codes[finite])]
        values, first, index = np.unique(self.values[by_code] + 0.0, return_index=True, return_inverse=True)
        lowest, highest = np.full(len(values), 1 << 62), np.full(len(values), -1)
        np.minimum.at(lowest, index, self.ranks[by_code])
        np.maximum.at(highest, index, self.ranks[by_code])
        is_adjacent = (lowest[1:] - highest[:-1] == 1) & (self.format.code_order is not None)
        return values, self.codes[by_code][first], is_adjacent | self.is_exhaustive

    def zero_code(self, is_negative: bool) -> int | None:
        """The zero with this sign, or else the other."""
        zeros = np.flatnonzero(self.values == 0)
        ranked = sorted((np.signbit(self.values[i]) != is_negative, self.codes[i]) for i in zeros)
        return int(ranked[0][1]) if ranked else None

    @cached_property
    def gaps(self) -> list[ExactGap]:
        values, codes, is_adjacent = self.ladder
        steps = [CodedValue(Fraction(value), code) for value, code in zip(values.tolist(), codes.tolist(), strict=True)]
        pairs = [pair for pair, adjacent in zip(pairwise(steps), is_adjacent, strict=True) if adjacent]
        for i, (below, above) in enumerate(pairs):
            if not below.number or not above.number:
                zero = CodedValue(Fraction(0), self.zero_code(not above.number))
                pairs[i] = (below, zero) if below.number else (zero, above)
        return self.with_midpoints(pairs)

    def with_midpoints(self, pairs: list[tuple[CodedValue, CodedValue]]) -> list[ExactGap]:
        ends = np.array([[_nearest(end.number) for end in pair] for pair in pairs])
        own = checked_midpoints(self.format, *ends.T) if pairs else None
        halfway = ((below.number + above.number) / 2 for below, above in pairs)
        midpoints: Iterator[Fraction] = halfway if own is None else map(Fraction, np.asarray(own).tolist())
        if self.format.ties_go_up:  # Below any float's last place.
            midpoints = (midpoint - Fraction(1, 2**1100) for midpoint in midpoints)
        return [ExactGap(*pair, midpoint) for pair, midpoint in zip(pairs, midpoints, strict=True)]

    def past_the_end(self, is_negative: bool) -> ExactGap | None:
        """The gap beyond the range. None where the format has no value of this sign, or never overflows."""
        fmt, (values, codes, is_adjacent) = self.format, self.ladder
        end, before, sign = (0, 1, -1) if is_negative else (-1, -2, 1)
        last, past = CodedValue(Fraction(values[end]), int(codes[end])), fmt.past_max
        if past == math.inf or (sign * last.number <= 0 and not isinstance(fmt, IntegerFormat)):
            return None
        if past is None and not is_adjacent[end]:
            return None
        beyond = 2 * last.number - Fraction(values[before]) if past is None else sign * Fraction(past)
        if past == _FLOAT64_MAX:  # It stands for 2**1024.
            beyond = Fraction(sign * 2**1024)
        return self.with_midpoints(
            [(CodedValue(beyond, None), last) if is_negative else (last, CodedValue(beyond, None))]
        )[0]

    def beyond(self, is_negative: bool) -> Array:
        """Finite numbers outside the range."""
        end, sign = self.ladder[0][0 if is_negative else -1].item(), -1 if is_negative else 1
        gap = self.past_the_end(is_negative)
        near = [] if gap is None else Probes([gap]).x.tolist()
        others = [math.nextafter(end, sign * math.inf), end * 2, end / 2, end * 1e6, 0.0, sign * TINY, sign * 1e308]
        return np.array([x for x in [*near, *others] if sign * x > sign * end and math.isfinite(x)], np.float64)


def _beside(x: Array, dtype: type) -> list[Array]:
    with np.errstate(over="ignore", under="ignore"):
        narrow: Array = x.astype(dtype)
        return [narrow, np.nextafter(narrow, dtype(-np.inf)), np.nextafter(narrow, dtype(np.inf))]


class Probes:
    """Numbers inside gaps: each midpoint, and the float64 and float32 numbers beside it and beside each value."""

    def __init__(self, gaps: list[ExactGap]) -> None:
        self.gaps = gaps
        marks = np.array([[_nearest(x) for x in (g.below.number, g.midpoint, g.above.number)] for g in gaps])
        marks = marks.reshape(-1, 3)
        rows = np.concatenate([*_beside(marks, np.float64), *_beside(marks[:, 1:2], np.float32)], axis=1)
        found = [
            (x, index, at)
            for index, (gap, row, (low, _, high)) in enumerate(zip(gaps, rows.tolist(), marks.tolist(), strict=True))
            for x, at in _inside(gap, low, high, row)
        ]
        self.x = np.array([x for x, _, _ in found], np.float64)
        self.gap_index = np.array([index for _, index, _ in found], np.int64)
        numbering: dict[Situation, int] = {}
        self._situation_index = np.array([numbering.setdefault(at, len(numbering)) for _, _, at in found], np.int64)
        self._situations = list(numbering)
        self._codes = np.array([[-1 if v.code is None else v.code for v in gap[:2]] for gap in gaps], np.int64)

    def codes(self, mode: Rounding) -> Array:
        """The right code for each number; −1 where it overflows."""
        goes_up = np.array([rounds_up(at, mode) for at in self._situations], np.int64)[self._situation_index]
        return self._codes.reshape(-1, 2)[self.gap_index, goes_up]


def _nearest(x: Fraction) -> float:
    return (_FLOAT64_MAX if x > 0 else -_FLOAT64_MAX) if abs(x.numerator) >= x.denominator << 1024 else float(x)


def _inside(gap: ExactGap, low: float, high: float, candidates: list[float]) -> Iterator[tuple[float, Situation]]:
    numbers = [x for x in set(candidates) if x and low < x < high] + ([0.0, -0.0] if low < 0 < high else [])
    for x in numbers:
        yield x, situation(Fraction(x), math.copysign(1, x) < 0, *gap)
