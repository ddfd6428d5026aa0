"""One output of a datapath on real numbers: floats, fused units, block scales and wide fixed point."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import reduce
from itertools import groupby
from typing import NamedTuple

from hwsim.reference import reals
from hwsim.reference.reals import Neighbours, Real, add, is_finite, multiply, real
from hwsim.reference.rounding import bits_needed, exponent, power_of_two, round_to_integer
from hwsim.spec import Spec
from hwsim.spec.sections import EXACT, Addend


class Term(NamedTuple):
    """The operands of one multiplier, and where their product belongs in the sum."""

    a: float
    b: float
    slot: int
    """Its place in the array's sequence, in which idle multipliers count too."""
    block: object = None
    """The terms of one block have equal values here. It is None without block scales."""
    scale: float = 1.0
    looked_up: float | None = None
    """The product, where a table gives it."""


class RealDot(NamedTuple):
    register: Real
    events: Counter[str]
    """The number of overflows under each stage's name, and of underflows under `underflow`."""
    bits_needed: int


class FloatDot:
    """A float datapath. `least_normals` has each operand format's least normal number, or 0 if it has none."""

    def __init__(self, spec: Spec, least_normals: tuple[float, float], neighbours: Neighbours) -> None:
        self.spec, self.registers, self.partial_terms = spec, spec.registers, spec.partial_terms
        self.least_normals, self.neighbours = least_normals, neighbours

    def dot(self, terms: Sequence[Term], start: Real, draw: Callable[[int], int]) -> RealDot:
        """Compute one output. `draw(n)` is the n-th random number of this output."""
        self.events: Counter[str] = Counter()
        self.draw, held, has_partial = draw, start, self.registers.partial is not None
        self.unlimited = self.least = self.most = Fraction(start) if is_finite(start) else Fraction(0)
        for number, trees in enumerate(self._partial_sums(terms)):
            scale = real(trees[0][0].scale)
            if not has_partial:
                held = self._after_tree("accumulator", held, trees[0], scale, 2 * number)
                continue
            partial: Real = 0.0
            for tree in trees:
                partial = self._after_tree("partial", partial, tree, Fraction(1), 2 * tree[-1].slot + 1)
            held = self._added("accumulator", held, multiply(partial, scale), 2 * number)
        point = power_of_two(self.registers.accumulator.fraction_bits)
        return RealDot(held, self.events, max(bits_needed(int(end * point)) for end in (self.least, self.most)))

    def _partial_sums(self, terms: Sequence[Term]) -> Iterator[list[list[Term]]]:
        """Yield the adder trees of each addend of the accumulator. Partial sums and trees restart with each block."""
        spec, has_partial = self.spec, self.registers.partial is not None
        is_exact_tree = spec.tree.format is None and spec.fused.alignment_bits is None
        for block, members in groupby(terms, lambda term: term.block):
            in_block = list(members)
            first = 0 if block is None else in_block[0].slot
            if block is not None and is_exact_tree and not has_partial:
                yield [in_block]
                continue
            length = (self.partial_terms or 1 << 62) if has_partial else spec.tree.size
            for _, in_partial in groupby(in_block, lambda term: (term.slot - first) // length):  # noqa: B023
                trees = groupby(in_partial, lambda term: (term.slot - first) % length // spec.tree.size)  # noqa: B023
                yield [list(tree) for _, tree in trees]

    def _after_tree(self, stage: str, held: Real, tree: list[Term], scale: Real, step: int) -> Real:
        spec = self.spec
        if spec.fused.alignment_bits is not None and spec.fused.addend is Addend.EARLY:
            return self._written(stage, self._fused(tree, held, getattr(self.registers, stage).least_normal), step)
        if spec.fused.alignment_bits is not None:
            return self._added(stage, held, multiply(self._fused(tree, 0.0, 0.0), scale), step)
        sums = [multiply(real(t.a), real(t.b)) if t.looked_up is None else real(t.looked_up) for t in tree]
        if self.registers.product is not None:
            sums = [self._written("product", product, 0) for product in sums]
        if self.registers.tree is None:
            is_lone = spec.tree.size == 1 and (tree[0].block is None or stage == "partial")
            return self._added(stage, held, multiply(sums[0] if is_lone else reduce(add, [0.0, *sums]), scale), step)
        while len(sums) > 1:  # Neighbours are added in pairs; one that is left over passes on as it is.
            pairs = [self._added("tree", x, y, 0) for x, y in zip(sums[::2], sums[1::2], strict=False)]
            sums = pairs + sums[2 * len(pairs) :]
        return self._added(stage, held, multiply(sums[0], scale), step)

    def _fused(self, tree: list[Term], c: Real, c_least_normal: float) -> Real:
        """Add the products and c, each first cut to the alignment bits below the largest exponent."""
        addends = [multiply(real(term.a), real(term.b)) for term in tree] + [c]
        if not all(map(is_finite, addends)):
            return reduce(add, addends)
        return sum(self._aligned(tree, addends, c_least_normal)[0]) or 0.0

    def _aligned(self, tree: list[Term], addends: list[Real], c_least_normal: float) -> tuple[list[Fraction], Fraction]:
        """Return the products and c after alignment, and the value of their last place."""
        unit = self.spec.fused
        assert unit.alignment_bits is not None

        def power(x: Real, least: float) -> Fraction:
            return max(power_of_two(exponent(Fraction(x)) - 1), Fraction(least)) if x else Fraction(0)

        if unit.normalize:
            powers = [power(product, 0) for product in addends[:-1]]
        else:
            powers = [power(term.a, self.least_normals[0]) * power(term.b, self.least_normals[1]) for term in tree]
        step = max([*powers, power(addends[-1], c_least_normal)]) / 2**unit.alignment_bits
        return [step and round_to_integer(Fraction(x) / step, unit.rounding) * step for x in addends], step

    def _added(self, stage: str, held: Real, x: Real, step: int) -> Real:
        register = getattr(self.registers, stage)
        if register.format is not None:
            return self._written(stage, add(held, x, register.rounding), step)
        x = reals.on_grid(register, x)
        if stage == "accumulator" and is_finite(x) and self.spec.accumulator.format != EXACT:
            self.unlimited += Fraction(x)
            self.least, self.most = min(self.least, self.unlimited), max(self.most, self.unlimited)
        return self._written(stage, add(held, x), step)

    def _written(self, stage: str, x: Real, step: int) -> Real:
        register = getattr(self.registers, stage)
        if register.format is None:
            written = reals.to_fixed_point(register, x)
        elif register.mantissa_bits is None:
            written = reals.to_other_format(register, x, self.neighbours)
        else:
            unused = 32 - register.random_bits
            written = reals.to_float(register, x, self.draw(step) >> unused << unused if register.random_bits else 0)
        self.events[stage] += written.overflowed
        self.events["underflow"] += written.underflowed
        return written.held
