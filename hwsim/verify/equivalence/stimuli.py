"""The groups of sums that a check tries: exhaustive ones where they are small enough, directed and random ones."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.verify.equivalence.miter import CodeSet, Miter, Stimulus
from hwsim.verify.identification.search import built_in_twin
from hwsim.verify.vectors import Workload, directed
from hwsim.verify.vectors.recipes import Dice, Palette

EVERY_STEP, EVERY_PAIR = "every step", "every pair"
USUAL_DEPTH, MOST_DEPTH = 4096, 1 << 19
_BATCH = 1 << 18
_MOST_LISTED_BITS = 20
"""An operand's codes, or its vectors of codes, are listed only up to this many bits."""


class StimulusGroup(NamedTuple):
    name: str
    description: str
    stimuli: Iterable[Stimulus]


def all_vectors(codes: CodeSet, length: int = 1) -> Array:
    listed = np.concatenate(list(codes.chunks()))
    return np.stack(np.meshgrid(*[listed] * length, indexing="ij"), -1).reshape(-1, length)


def combinations(rows: Array, columns: Array, starts: Array) -> Iterator[Stimulus]:
    """Yield batches in which every row of a meets every column of b, from every start."""
    total, height = len(rows) * len(starts), max(_BATCH // len(columns), 1)
    for first in range(0, total, height):
        start, row = np.divmod(np.arange(first, min(first + height, total)), len(rows))
        yield Stimulus(rows[row][None], columns.T[None], starts[start][None, :, None])


def depth_to_overflow(miter: Miter) -> int:
    """The number of largest products that take a fixed-point accumulator from zero past either limit."""
    word, (a, b) = miter.starts.word, (codes.values(codes.corners) for codes in (miter.a, miter.b))
    products = np.outer(a[np.isfinite(a)], b[np.isfinite(b)])
    reach = min(end for end in (products.max(), -products.min()) if end > 0)
    return 0 if word.format else math.ceil(2.0 ** (word.bits - 1 - word.fraction_bits) / reach) + 2


@dataclass
class Stimuli:
    miter: Miter
    sums: int
    """About the most sums in a group."""
    exhaustive_sums: int
    """The most sums in an exhaustive group."""
    depth: int
    """The most products in a sum."""
    seed: int

    def __post_init__(self) -> None:
        self.dice, self.step = Dice("pe check", self.seed), min(self.miter.step, self.depth)

    def groups(self) -> Iterator[StimulusGroup]:
        miter = self.miter
        if miter.takes_start and self.step == miter.step and self.can_list(miter.step, miter.starts.bits):
            yield self._every_step()
        else:
            yield from self._single_products()
            yield from self._every_start()
            yield self._random_steps()
        if self.depth > 1:
            yield from (self._directed(), self._random_sums(), self._long_sums())

    def can_list(self, products: int, start_bits: int = 0) -> bool:
        """Whether an exhaustive group has room for all operands of so many products."""
        bits = [codes.bits * products for codes in (self.miter.a, self.miter.b)]
        return max(bits) <= _MOST_LISTED_BITS and 1 << sum(bits) + start_bits <= self.exhaustive_sums

    # Exhaustive groups

    def _every_step(self) -> StimulusGroup:
        miter = self.miter
        stimuli = (
            stimulus
            for length in range(1, miter.step + 1)
            for starts in miter.starts.chunks()
            for stimulus in combinations(all_vectors(miter.a, length), all_vectors(miter.b, length), starts)
        )
        products = "one product" if miter.step == 1 else f"up to {miter.step} products"
        return StimulusGroup(EVERY_STEP, f"all operands of {products}, from every start", stimuli)

    def _single_products(self) -> Iterator[StimulusGroup]:
        miter = self.miter
        a, b = miter.a.corners[:, None], miter.b.corners[:, None]
        yield self._from_corners("corners", "each pair of corner operands", a, b)
        if self.can_list(1):
            all_a, all_b = all_vectors(miter.a), all_vectors(miter.b)
            yield self._from_corners(EVERY_PAIR, "all operands of one product", all_a, all_b)
            if len(all_a) * len(all_b) * self.step**2 <= 16 * self.sums:
                a, b = all_a, all_b
        else:
            yield from self._every_operand()
        if self.step > 1:
            yield self._lanes("every pair" if len(a) > len(miter.a.corners) else "each pair of corners", a, b)

    def _lanes(self, operands: str, a: Array, b: Array) -> StimulusGroup:
        """The work grows with the square of the lanes, so a very long tree has only its first ones tried."""
        lanes = min(self.step, max(math.isqrt(32 * self.sums // (len(a) * len(b))), 2))
        stimuli = (combinations(*self._in_lane(a, b, lane), self.miter.starts.zero) for lane in range(1, lanes))
        description = f"{operands}, alone at each k from 1 to {lanes - 1}, from zero"
        return StimulusGroup("lanes", description, chain.from_iterable(stimuli))

    def _from_corners(self, name: str, operands: str, a: Array, b: Array) -> StimulusGroup:
        starts = self.miter.starts.corners[: max(self.sums // (len(a) * len(b)), 1)]
        description = f"{operands}, from {f'{len(starts)} corner starts' if len(starts) > 1 else 'zero'}"
        return StimulusGroup(name, description, combinations(a, b, starts))

    def _in_lane(self, a: Array, b: Array, lane: int) -> tuple[Array, Array]:
        return np.c_[np.tile(self.miter.a.zero, (len(a), lane)), a], np.c_[
            np.tile(self.miter.b.zero, (len(b), lane)), b
        ]

    def _every_operand(self) -> Iterator[StimulusGroup]:
        miter = self.miter
        for name, own, other in (("input", miter.a, miter.b), ("weight", miter.b, miter.a)):
            if own.bits <= _MOST_LISTED_BITS and (room := self.sums >> own.bits + 2):
                listed, corners = all_vectors(own), other.corners[: room + 1, None]
                a, b = (listed, corners) if own is miter.a else (corners, listed)
                description = f"all its codes, each with {len(corners)} corners of the other operand, from zero"
                yield StimulusGroup(f"every {name}", description, combinations(a, b, miter.starts.zero))

    def _every_start(self) -> Iterator[StimulusGroup]:
        starts = self.miter.starts

        def stimuli() -> Iterator[Stimulus]:
            for codes in starts.chunks():
                rows = -(-len(codes) // 512)
                for _ in range(min(max(self.sums >> starts.bits + 2, 1), 16) if rows else 0):
                    a, b = self.miter.a.uniform(self.dice, 1, rows, 1), self.miter.b.uniform(self.dice, 1, 1, 512)
                    yield Stimulus(a, b, np.resize(codes, (1, rows, 512)))

        if self.miter.takes_start and 1 << starts.bits <= self.exhaustive_sums:
            yield StimulusGroup("every start", "all the accumulator's values, with a random product", stimuli())

    # Directed groups

    def _directed(self) -> StimulusGroup:
        return StimulusGroup("directed", "overflow, ties, cancellation and special values", self.directed())

    def directed(self) -> Iterator[Stimulus]:
        """Yield the vectors of `hwsim export --directed` for each side's settings, without the output stage's."""
        twins = (built_in_twin(spec).updated({"sparsity.pattern": None}) for spec in self.miter.specs)
        for spec in {twin.tree.size: twin for twin in twins}.values():
            cases = (x for x in directed(spec, self.seed) if not x.name.startswith(("requantize", "readout")))
            yield from map(self._of_workload, cases)

    def _of_workload(self, case: Workload) -> Stimulus:
        miter, depth = self.miter, min(case.sizes.k, self.depth)

        def codes(name: str, axis: int, block: int | None = 1) -> Array:
            signal = case.tensors[name]
            return signal.word.patterns(signal.stored).astype(np.uint64).take(np.arange(depth) // (block or 1), axis)

        loaded = case.tensors.get("start") or case.tensors.get("bias")
        start = miter.starts.zero.reshape(1, 1, 1)
        if loaded is not None:
            start = miter.starts.repaired(loaded.stored, start)
        a_block, b_block = case.blocks
        scales = (
            codes("input_scales", 2, a_block) if a_block else None,
            codes("weight_scales", 1, b_block) if b_block else None,
        )
        a, b = miter.a.repaired(codes("inputs", 2), miter.a.zero), miter.b.repaired(codes("weights", 1), miter.b.zero)
        return Stimulus(a, b, start, scales)

    def _long_sums(self) -> StimulusGroup:
        def runs(codes: CodeSet) -> Array:
            assert codes.format is not None
            ends = codes.nearest([codes.format.min_value, codes.format.max_value, 1.0])[:, None]
            turning = np.where(np.arange(self.depth) < self.depth // 2, ends[:2], ends[1::-1])
            return np.concatenate([np.repeat(ends, self.depth, 1), turning, self._of_like_size(codes, 2, self.depth)])

        stimulus = Stimulus(runs(self.miter.a)[None], runs(self.miter.b).T[None], self.miter.starts.zero[None, None])
        return StimulusGroup("long sums", f"runs of {self.depth:,} products, from zero", [stimulus])

    # Random groups

    def _random_steps(self) -> StimulusGroup:
        stimuli = self._random_batches(self.step, self.sums // 4 // max(math.isqrt(self.step), self.step // 4))
        starts = "random and aimed starts" if self.miter.takes_start else "zero"
        return StimulusGroup("random steps", f"one step, from {starts}", stimuli)

    def _lengths(self) -> list[int]:
        """Sums that end just before, with and just after each tree, partial sum and block."""
        specs = self.miter.specs
        groups = {*self.miter.blocks, *(x for spec in specs for x in (spec.tree.size, spec.partial_terms))}
        lengths = {n for size in groups if size for n in (size - 1, size, size + 1, 2 * size + 1)}
        return sorted({min(n, self.depth) for n in lengths | {2, 3, 5, 9, 17, 67, 259} if n > 1})

    def _random_sums(self) -> StimulusGroup:
        lengths = self._lengths()
        stimuli = chain.from_iterable(self._random_batches(k, self.sums // (4 * len(lengths) * k)) for k in lengths)
        return StimulusGroup("random sums", f"2 to {lengths[-1]:,} products", stimuli)

    def _random_batches(self, depth: int, sums: int) -> Iterator[Stimulus]:
        edge = min(max(math.isqrt(sums), 4), 256)
        return (self.random(depth, edge) for _ in range(max(sums // edge**2, 1)))

    def random(self, depth: int, edge: int) -> Stimulus:
        miter = self.miter
        a, b = self._operands(miter.a, edge, depth), self._operands(miter.b, edge, depth).T
        a_scales, b_scales = (None if codes is None else self._scales(codes, edge, depth) for codes in miter.scales)
        scales = None if a_scales is None else a_scales[None], None if b_scales is None else b_scales.T[None]
        return Stimulus(a[None], b[None], self._starts(a, b)[None], scales)

    def _operands(self, codes: CodeSet, rows: int, depth: int) -> Array:
        """Each row has one style. Cleared low bits make ties, and zeros leave a few terms alone."""
        dice = self.dice
        styles = codes.uniform(dice, rows, depth), dice.choice(codes.corners, rows, depth)
        drawn = np.choose(dice.choice([0, 0, 1, 2, 2, 2], rows, 1), [*styles, self._of_like_size(codes, rows, depth)])
        cleared = np.maximum(dice.between(-codes.bits, codes.bits * 3 // 4, rows, 1), 0).astype(np.uint64)
        is_kept = dice.uniform(rows, depth) < dice.choice([1, 1, 3 / depth], rows, 1)
        return np.where(is_kept, codes.repaired(drawn >> cleared << cleared, drawn), codes.zero)

    def _of_like_size(self, codes: CodeSet, rows: int, depth: int) -> Array:
        """Draw rows whose numbers are within a factor of 16, with random signs or with one."""
        assert codes.format is not None
        dice, (low, high) = self.dice, Palette(codes.format).exponents
        usual = high if codes.word.format is None else min(max(low, 0), high)
        exponents = np.where(dice.uniform(rows, 1) < 0.5, usual, dice.between(low, high, rows, 1))
        signs = np.where(dice.uniform(rows, depth) < dice.choice([0, 0.5, 0.5, 1], rows, 1), -1, 1)
        sizes = np.ldexp(1 + dice.uniform(rows, depth), exponents - dice.between(0, 3, rows, depth))
        return codes.nearest(signs * sizes)

    def _scales(self, codes: CodeSet, rows: int, depth: int) -> Array:
        dice = self.dice
        usual = codes.nearest(np.ldexp(1 + dice.uniform(rows, depth), dice.between(-4, 3, rows, depth)))
        styles = codes.nearest(1.0), usual, codes.uniform(dice, rows, depth), dice.choice(codes.corners, rows, depth)
        return codes.repaired(np.choose(dice.choice([0, 0, 1, 1, 2, 3], rows, 1), styles), styles[0])

    def _starts(self, a: Array, b: Array) -> Array:
        """Starts are uniform, or corners, or aimed: the sum cancels, lands beside a corner, or overlaps the start."""
        dice, miter, starts, shape = self.dice, self.miter, self.miter.starts, (len(a), b.shape[1])
        if not miter.takes_start:
            return starts.zero[None]
        corners, reach = dice.choice(starts.corners, *shape), min(starts.word.bits, 28)
        with np.errstate(all="ignore"):
            total = np.einsum("mk,kn", miter.a.values(a), miter.b.values(b))
            overlapping = np.ldexp(total * (4 * dice.uniform(*shape) - 2), dice.between(-reach, reach, *shape))
            aims = np.choose(dice.between(0, 2, *shape), [-total, starts.values(corners) - total, overlapping])
            aimed = starts.nearest(aims) + dice.choice([0, 0, 1, -1], *shape).astype(np.uint64)
        styles = starts.zero, corners, dice.bits(*shape), aimed
        return starts.repaired(np.choose(dice.choice([0, 1, 2, 3, 3, 3], *shape), styles), corners)
