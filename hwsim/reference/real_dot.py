"""One output of a datapath on real numbers: floats, fused units, block scales and wide fixed point."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import reduce
from itertools import groupby
from typing import NamedTuple

from hwsim.arith.modes import Rounding
from hwsim.reference import reals
from hwsim.reference.faults import LOAD
from hwsim.reference.reals import Neighbours, Real, add, is_finite, is_negative, multiply, real
from hwsim.reference.rounding import bits_needed, exponent, power_of_two, round_to_integer
from hwsim.spec import Spec
from hwsim.spec.sections import EXACT, Addend, FlushC
from hwsim.spec.stages import Register, least_scale, scales_in_fused_unit


class Term(NamedTuple):
    """The operands of one multiplier, and where their product belongs in the sum."""

    a: float
    b: float
    slot: int
    """Its place in the array's sequence, in which idle multipliers count too."""
    block: object = None
    """The terms of one block have equal values here. It is None without block scales."""
    scales: tuple[float, float] = (1.0, 1.0)
    looked_up: float | None = None
    """The product, where a table gives it."""

    @property
    def scale(self) -> Real:
        return real(self.scales[0] * self.scales[1])


class RealDot(NamedTuple):
    register: Real
    events: Counter[str]
    """The number of overflows under each stage's name, and of underflows under `underflow`."""
    bits_needed: int


def _power(x: Real, least_normal: float = 0.0) -> Fraction:
    """Return 2**e for x's exponent e, or 0 for a zero. A subnormal has the exponent of the least normal number."""
    return max(power_of_two(exponent(Fraction(x)) - 1), Fraction(least_normal)) if x else Fraction(0)


def _cut(x: Real, power: Fraction, bits: int | None, mode: Rounding) -> Fraction:
    """Keep so many bits of x below this power of two."""
    assert bits is not None
    step: Fraction = power / 2**bits
    return step and round_to_integer(Fraction(x) / step, mode) * step


class FloatDot:
    """A float datapath. `least_normals` has each operand format's least normal number, or 0 if it has none."""

    def __init__(self, spec: Spec, least_normals: tuple[float, float], neighbours: Neighbours) -> None:
        self.spec, self.registers, self.partial_terms = spec, spec.registers, spec.partial_terms
        self.least_normals, self.neighbours = least_normals, neighbours
        self.force: Callable[[str, int, Real], Real] | None = None
        """It gives what a faulty register holds, from its stage, the write's last slot and the sound number."""
        self.scales_inside = scales_in_fused_unit(spec)
        self.least_scales = least_scale(spec.inputs), least_scale(spec.weights)

    def dot(self, terms: Sequence[Term], start: Real, draw: Callable[[int], int]) -> RealDot:
        """Compute one output. `draw(n)` is the n-th random number of this output."""
        self.events: Counter[str] = Counter()
        self.draw, held, has_partial = draw, self._flushed(start), self.registers.partial is not None
        held = self._forced("accumulator", LOAD, held)
        self.unlimited = self.least = self.most = Fraction(start) if is_finite(start) else Fraction(0)
        for number, trees in enumerate(self._partial_sums(self._in_order(terms))):
            scale = trees[0][0].scale
            held = held if self.force is None else self._flushed(held)  # A fault may have left a subnormal.
            if not has_partial:
                held = self._after_tree("accumulator", held, trees[0], scale, 2 * number)
                held = self._forced("accumulator", trees[0][-1].slot, held)
                continue
            partial: Real = 0.0
            for tree in trees:
                partial = self._after_tree("partial", partial, tree, Fraction(1), 2 * tree[-1].slot + 1)
                partial = self._forced("partial", tree[-1].slot, partial)
            held = self._added("accumulator", held, multiply(partial, scale), 2 * number)
            held = self._forced("accumulator", trees[-1][-1].slot, held)
        point = power_of_two(self.registers.accumulator.fraction_bits)
        return RealDot(held, self.events, max(bits_needed(int(end * point)) for end in (self.least, self.most)))

    def _forced(self, stage: str, slot: int, x: Real) -> Real:
        return x if self.force is None else self.force(stage, slot, x)

    def _flushed(self, c: Real) -> Real:
        register, mode = self.registers.accumulator, self.spec.accumulator.flush_c
        least = register.least_normal
        if not (register.flushes and mode is not FlushC.NEVER and -least < c < least):
            return c
        has_sign = mode is FlushC.SIGNED and getattr(register.format, "has_negative_zero", False)
        return -0.0 if has_sign and is_negative(c) else 0.0

    def _in_order(self, terms: Sequence[Term]) -> Sequence[Term]:
        """Move each product to the slot that `tree.order` gives it."""
        if len(order := self.spec.tree.sequence) == 1:
            return terms
        moved = (t._replace(slot=t.slot - t.slot % len(order) + order.index(t.slot % len(order))) for t in terms)
        return sorted(moved, key=lambda term: term.slot)

    def _partial_sums(self, terms: Sequence[Term]) -> Iterator[list[list[Term]]]:
        """Yield the adder trees of each addend of the accumulator. Partial sums and trees restart with each block."""
        spec, has_partial = self.spec, self.registers.partial is not None
        is_exact_tree = spec.tree.format is None and spec.fused.alignment_bits is None
        for block, members in groupby(terms, lambda term: None if self.scales_inside else term.block):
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
        spec, register = self.spec, getattr(self.registers, stage)
        if spec.fused.takes_register:
            return self._written(stage, self._fused(tree, held, register), step)
        if spec.fused.alignment_bits is not None:
            return self._added(stage, held, multiply(self._fused(tree, 0.0, register), scale), step)
        sums = [multiply(real(t.a), real(t.b)) if t.looked_up is None else real(t.looked_up) for t in tree]
        if self.registers.product is not None:
            sums = [
                self._forced("product", t.slot, self._written("product", x, 0)) for t, x in zip(tree, sums, strict=True)
            ]
        if self.registers.tree is None:
            is_lone = spec.tree.size == 1 and (tree[0].block is None or stage == "partial")
            total = reduce(lambda x, y: add(x, y, register.rounding), sums)
            total = total if is_lone or spec.tree.signed_zero else total or 0.0
            return self._added(stage, held, multiply(total, scale), step)
        while len(sums) > 1:  # Neighbours are added in pairs; one that is left over passes on as it is.
            pairs = [self._added("tree", x, y, 0) for x, y in zip(sums[::2], sums[1::2], strict=False)]
            sums = pairs + sums[2 * len(pairs) :]
        return self._added(stage, held, multiply(sums[0], scale), step)

    def _fused(self, tree: list[Term], c: Real, register: Register) -> Real:
        """Add the products, or their groups, and c. Each is first cut to some bits below the largest exponent."""
        unit, products = self.spec.fused, {term: self._whole_product(term, register) for term in tree}
        if not all(map(is_finite, [*products.values(), c])):
            return reduce(add, products.values(), c)
        groups = list(self._groups(products)) if unit.group_size else []
        powers = [power for _, power in groups] or [self._power_of(term) for term in tree]
        is_early = unit.addend is Addend.EARLY
        top = max(*powers, _power(c, register.least_normal) * is_early)
        if top and unit.exponent_floor is not None:
            top = max(top, Fraction(register.least_normal) * power_of_two(unit.exponent_floor))
        kept = [_cut(x, top, unit.alignment_bits, unit.sum_rounding) for x, _ in groups]
        total = sum(kept or [self._aligned(term, x, top) for term, x in products.items()], Fraction(0))
        if is_early:
            total += self._aligned_register(c, top, unit.rounding)
        elif unit.sum_bits is not None:
            total = self._late_sum(total, top, c, register)
        return total or 0.0

    def _whole_product(self, term: Term, register: Register) -> Real:
        x = multiply(multiply(real(term.a), real(term.b)), term.scale if self.scales_inside else Fraction(1))
        if self.spec.fused.product_overflow and is_finite(x) and abs(Fraction(x)) > register.largest:
            self.events["product"] += 1
            return -math.inf if is_negative(x) else math.inf
        return x

    def _power_of(self, term: Term) -> Fraction:
        """Return 2**e for the exponent at which a product enters the unit, or 0 for a zero."""
        unit, (a_least, b_least) = self.spec.fused, self.least_normals
        if unit.group_size and unit.exact_groups:  # A fixed-point sum has no exponent but that of its scales.
            power = Fraction(bool(term.a and term.b))
        elif unit.normalize:
            power = _power(Fraction(term.a) * Fraction(term.b))
        else:
            power = _power(term.a, a_least) * _power(term.b, b_least)
        return power * math.prod(map(_power, term.scales, self.least_scales)) if self.scales_inside else power

    def _groups(self, products: dict[Term, Real]) -> Iterator[tuple[Fraction, Fraction]]:
        """Yield each group's sum and the power of two of its exponent. No group spans two blocks."""
        unit = self.spec.fused
        for _, members in groupby(products, lambda t: (t.slot // (unit.group_size or 1), t.block)):
            group = list(members)
            top = max(map(self._power_of, group))
            kept = (Fraction(products[t]) if unit.exact_groups else self._aligned(t, products[t], top) for t in group)
            yield sum(kept, Fraction(0)), top

    def _late_sum(self, total: Fraction, top: Fraction, c: Real, register: Register) -> Fraction:
        """A narrow adder joins the products' sum and c. It has one guard bit, which goes once the sum is normalized."""
        unit, c_power = self.spec.fused, _power(c, register.least_normal)
        top, mode = max(top, c_power, Fraction(register.least_normal)), unit.sum_rounding
        is_dropped = unit.max_addend_shift is not None and c_power * 2**unit.max_addend_shift < top
        total = _cut(total, top / 2, unit.sum_bits, mode) + self._aligned_register(0.0 if is_dropped else c, top, mode)
        return _cut(total, _power(total, register.least_normal), unit.sum_bits, mode)

    def _aligned(self, term: Term, product: Real, top: Fraction) -> Fraction:
        return _cut(product, top, self.spec.fused.alignment_bits, self.spec.fused.rounding)

    def _aligned_register(self, c: Real, top: Fraction, mode: Rounding) -> Fraction:
        return _cut(c, top, self.spec.fused.alignment_bits, mode)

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
