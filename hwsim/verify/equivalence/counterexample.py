"""Shrinking a sum on which the sides differ: first to fewer products, then to smaller codes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.verify.equivalence.comparing import size_of
from hwsim.verify.equivalence.miter import CodeSet, Miter, Stimulus
from hwsim.verify.words import Word

_PLACES_TRIED, _MOST_CODES_SHRUNK, _MOST_ROUNDS = 8, 16, 400
_LONG = 1 << 12


class Coded(NamedTuple):
    """A number as its bit pattern and as its value."""

    code: int
    value: int | float
    bits: int

    @classmethod
    def each_of(cls, codes: Array, word: Word) -> list["Coded"]:
        stored = word.stored(codes.ravel())
        values = stored if word.format is None and not word.fraction_bits else word.values(stored)
        return [cls(*pair, word.bits) for pair in zip(codes.ravel().tolist(), values.tolist(), strict=True)]

    def __str__(self) -> str:
        return f"0x{self.code:0{-(-self.bits // 4)}x} ({self.value})"


@dataclass(frozen=True)
class Counterexample:
    """One sum, and the accumulator that each side ends with. The lists run along k."""

    start: Coded
    a: list[Coded]
    b: list[Coded]
    a_scales: list[Coded]
    """The scale of each product's block. It is empty without blocks."""
    b_scales: list[Coded]
    result: Coded
    expected: Coded

    @classmethod
    def of(cls, miter: Miter, single: Stimulus) -> "Counterexample":
        single = miter.in_whole_steps(single)
        tensors = miter.workload(single).tensors
        a_scales, b_scales = (
            Coded.each_of(np.repeat(x.word.patterns(x.stored), block)[: single.depth], x.word) if x and block else []
            for x, block in zip(map(tensors.get, ("input_scales", "weight_scales")), miter.blocks, strict=True)
        )
        result, expected = (Coded.each_of(x.word.patterns(x.stored), x.word)[0] for x in miter.results(single))
        a, b = Coded.each_of(single.a, miter.a.word), Coded.each_of(single.b, miter.b.word)
        return cls(Coded.each_of(single.start, miter.starts.word)[0], a, b, a_scales, b_scales, result, expected)


def shrunk(miter: Miter, single: Stimulus) -> Stimulus:
    """Take the best change that keeps the sides apart, until there is none."""
    for _ in range(_MOST_ROUNDS):
        before = single
        single = _shortened(miter, single)
        if single.depth > _LONG:  # Each trial of such a sum is slow, and nobody reads its codes.
            break
        single = _smallest_failing(miter, _with_smaller_codes(miter, single)) or single
        if single is before:
            break
    for side in (0, 1):
        scales = (None, single.scales[1]) if side == 0 else (single.scales[0], None)
        single = _smallest_failing(miter, [single._replace(scales=scales)]) or single
    return single


def _shortened(miter: Miter, single: Stimulus) -> Stimulus:
    """Cut out runs of products, from half of the sum down to one."""
    length = 1 << single.depth.bit_length()
    while length := length // 2:
        while single.depth > length and (shorter := _smallest_failing(miter, _without_a_run(miter, single, length))):
            single = shorter
    return single


def _runs(depth: int, length: int) -> Iterator[Array]:
    """Yield masks of runs along k: the first, the last, and some between."""
    places = 2 if depth > _LONG else _PLACES_TRIED
    for first in np.unique(np.linspace(0, depth - length, places).astype(int)):
        yield (np.arange(depth) >= first) & (np.arange(depth) < first + length)


def _taken(single: Stimulus, is_kept: Array) -> Stimulus:
    a_scales, b_scales = single.scales
    scales = None if a_scales is None else a_scales[:, :, is_kept], None if b_scales is None else b_scales[:, is_kept]
    return Stimulus(single.a[:, :, is_kept], single.b[:, is_kept], single.start, scales)


def _without_a_run(miter: Miter, single: Stimulus, length: int) -> Iterator[Stimulus]:
    yield from (_taken(single, ~run) for run in _runs(single.depth, length))
    if miter.takes_start:  # The first products may only have served to reach a certain accumulator.
        is_first = np.arange(single.depth) < length
        reached = miter.results(_taken(single, is_first))[1].stored
        yield _taken(single, ~is_first)._replace(start=miter.starts.repaired(reached, single.start))


def _with_smaller_codes(miter: Miter, single: Stimulus) -> Iterator[Stimulus]:
    for length in {single.depth >> shift for shift in range(single.depth.bit_length())}:
        for run in _runs(single.depth, length):
            a, b = np.where(run, miter.a.zero, single.a), np.where(run[:, None], miter.b.zero, single.b)
            if size_of(zeroed := single._replace(a=a, b=b)) < size_of(single):
                yield zeroed
    yield from (single._replace(a=a) for a in _one_smaller(miter.a, single.a))
    yield from (single._replace(b=b) for b in _one_smaller(miter.b, single.b))
    yield from (single._replace(start=start) for start in _one_smaller(miter.starts, single.start))


def _one_smaller(codes: CodeSet, given: Array) -> Iterator[Array]:
    """Yield copies with one code made smaller: by a shift, or by a power of two."""
    for at in np.flatnonzero(given)[:_MOST_CODES_SHRUNK]:
        code = int(given.flat[at])
        tried = {x for bit in range(code.bit_length()) for x in (code >> bit + 1, code - (1 << bit), (1 << bit) - 1)}
        smaller = codes.masked(np.array(sorted(tried), np.uint64))
        for other in smaller[codes.contains(smaller)]:
            changed = given.copy()
            changed.flat[at] = other
            yield changed


def _smallest_failing(miter: Miter, candidates: Iterable[Stimulus]) -> Stimulus | None:
    """Run single sums of one length as a batch."""
    if not (singles := sorted(candidates, key=size_of)):
        return None
    a, b, start = (np.concatenate(parts) for parts in zip(*(single[:3] for single in singles), strict=True))
    a_scales, b_scales = (
        None if parts[0] is None else np.concatenate(parts) for parts in zip(*(x.scales for x in singles), strict=True)
    )
    differs, _ = miter.differing(*miter.results(Stimulus(a, b, start, (a_scales, b_scales))))
    return singles[differs.argmax()] if differs.any() else None
