"""Handing a float datapath's outputs to the reference, for their sums or for a trace."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cached_property, partial

import numpy as np

from hwsim.arith.arrays import Array, bit_patterns
from hwsim.arith.modes import Rounding
from hwsim.arith.random import Noise, rounding_noise, stream_key
from hwsim.datapaths.floating.operands import FloatOperand
from hwsim.datapaths.floating.result import accumulator_codes
from hwsim.datapaths.gather import Dims, Meeting
from hwsim.datapaths.interface import Mac, Walk
from hwsim.datapaths.plan import Call, Plan
from hwsim.datapaths.result import Sums
from hwsim.formats.qtensor import exact_codes
from hwsim.formats.spans import least_normal
from hwsim.reference.real_dot import FloatDot, Term
from hwsim.reference.reals import Real, multiply, real
from hwsim.reference.rounding import CodedValue, exponent
from hwsim.spec.stages import Register

STAGES = ("bias", "product", "tree", "partial", "accumulator")


def neighbours(register: Register, x: Fraction) -> tuple[CodedValue, CodedValue, Fraction]:
    """Where a number lies among a format's values. How it is rounded is left to the reference."""
    fmt, is_negative = register.format, x < 0
    assert fmt is not None
    magnitude = float(abs(x))
    magnitude = math.nextafter(magnitude, 0) if magnitude > abs(x) else magnitude
    with np.errstate(all="ignore"):
        gap = [np.ravel(part)[0].item() for part in fmt.half_lines[is_negative].gap(np.array([magnitude]))]
    sign = -1 if is_negative else 1
    inner, outer = CodedValue(sign * Fraction(gap[2]), gap[0]), CodedValue(sign * Fraction(gap[3]), gap[1])
    below, above = (outer, inner) if is_negative else (inner, outer)
    return below, above, sign * (Fraction(gap[4]) + Fraction(gap[5]))


class _FlatOperand:
    """An operand's numbers, scales and codes, by position in C order. The last position is padding."""

    def __init__(self, x: FloatOperand, has_table: bool) -> None:
        self.numbers, self.scales, self.block = np.append(x.numbers(), 0.0), np.append(x.scales(), 1.0), x.block
        self.codes = np.append(x.codes(), 0) if has_table else None


class FloatReference:
    """The reference, with one plan's right operand."""

    def __init__(self, plan: Plan) -> None:
        self.spec = spec = plan.datapath.spec
        self.forced = plan.datapath.forced
        formats, multiplier = (spec.inputs.number_format, spec.weights.number_format), spec.product.multiplier
        self.b, self.table = (
            FloatOperand.of(plan.b, spec.weights),
            None if multiplier is None else multiplier.table(*formats)[0],
        )
        self.least_normals = least_normal(formats[0]), least_normal(formats[1])

    @classmethod
    def of(cls, plan: Plan) -> "FloatReference":
        return plan.kept("reference", lambda: cls(plan))

    @cached_property
    def _right(self) -> _FlatOperand:
        return _FlatOperand(self.b, self.table is not None)

    def sums(self, call: Call) -> Sums:
        shape = call.gather.shape
        none = Sums(
            np.zeros(shape), np.zeros((1,) * len(shape)), dict.fromkeys(STAGES, 0), 1, np.zeros(shape, np.int32)
        )
        return self.completed(none, np.ndindex(shape), call)

    def completed(self, sums: Sums, outputs: Iterable[Dims], call: Call) -> Sums:
        """The sums, with these outputs worked out."""
        unit, events, bits = (
            FloatDot(self.spec, self.least_normals, neighbours),
            Counter[str](),
            sums.observed_bits or 1,
        )
        registers, counts = sums.registers.astype(np.float64), np.array(sums.overflow_map)
        remainders = np.zeros(registers.shape) if sums.remainders is None else np.array(sums.remainders)
        for at, terms, start, key in self._each(call, outputs):
            unit.force = partial(self._force, at[0]) if self.forced else None
            dot = unit.dot(terms, start, partial(_draw, key))
            registers[at] = nearest = _nearest_float(dot.register)
            rest = dot.register - Fraction(nearest) if isinstance(dot.register, Fraction) else 0
            if rest != _nearest_float(rest):
                remainders = remainders.astype(object, copy=False)
            remainders[at], counts[at] = rest, dot.events.total() - dot.events["underflow"]
            events, bits = events + dot.events, max(bits, dot.bits_needed)
        overflows = {stage: sums.overflows[stage] + events[stage] for stage in STAGES}
        underflows, is_fixed = sums.underflows + events["underflow"], self.spec.registers.accumulator.format is None
        return Sums(registers, sums.output_bias, overflows, bits, counts, underflows, remainders if is_fixed else None)

    def walks(self, call: Call) -> Iterator[Walk]:
        for at, terms, start, key in self._each(call, np.ndindex(call.gather.shape)):
            unit = _WatchedDot(self.spec, self.least_normals, neighbours)
            unit.steps, unit.force = [], partial(self._force, at[0]) if self.forced else None
            end = unit.dot(terms, start, partial(_draw, key)).register
            yield Walk(start, unit.steps, end)

    def _force(self, g: int, stage: str, slot: int, x: Real) -> Real:
        keep, toggle = self.forced[stage].of(g, slot) if stage in self.forced else (-1, 0)
        register = getattr(self.spec.registers, stage)
        if (keep, toggle) == (-1, 0):
            return x
        if (fmt := register.format) is None:
            unit = Fraction(2) ** -register.fraction_bits
            return (int(Fraction(x) / unit) & keep ^ toggle) * unit or 0.0
        value = np.array([np.nan if x != x else float(x)])
        codes = accumulator_codes(self.spec, value) if stage == "accumulator" else exact_codes(fmt, value, stage)
        return real(fmt.decode(bit_patterns(codes.astype(np.int64) & keep ^ toggle, fmt.bits)).item())

    def _each(self, call: Call, outputs: Iterable[Dims]) -> Iterator[tuple[Dims, list[Term], Real, int]]:
        """Each output's terms, its start, and the key of its draws."""
        left = _FlatOperand(FloatOperand.of(call.a, self.spec.inputs), self.table is not None)
        shape, meetings = call.gather.shape, call.gather.meetings()
        starts, keys = np.broadcast_to(call.start, shape), np.broadcast_to(self.keys(call), shape)
        for at in outputs:
            terms = [self._term(left, slot, one) for slot, one in enumerate(meetings(at)) if one is not None]
            yield at, terms, real(starts.item(at)), int(keys[at])

    def keys(self, call: Call) -> Array:
        """The key of each output's random draws."""
        if not self.spec.sums_at_random:
            return np.zeros((), np.int64)
        return (call.noise or Noise(stream_key(self.spec.seed), 0)).keys(call.gather.shape)

    def _term(self, left: _FlatOperand, slot: int, at: Meeting) -> Term:
        right = self._right
        blocks = [at.channel // size for size in (left.block, right.block) if size]
        return Term(
            left.numbers.item(at.a),
            right.numbers.item(at.b),
            slot,
            (at.tap, *blocks) if blocks else None,
            (left.scales.item(at.a), right.scales.item(at.b)),
            None if self.table is None else self.table.item(left.codes[at.a], right.codes[at.b]),  # type: ignore[index]
        )


def _draw(key: int, number: int) -> int:
    return int(rounding_noise(key % (1 << 64), (), first=number))


def _nearest_float(x: Fraction | float) -> float:
    try:
        return float(x)
    except OverflowError:
        return float(np.finfo(np.float64).max) * (1 if x > 0 else -1)


class _WatchedDot(FloatDot):
    """Notes each product's registers as the reference writes them."""

    steps: list[Mac]

    def _after_tree(self, stage: str, held: Real, tree: list[Term], scale: Real, step: int) -> Real:
        own = [
            Mac(
                t.slot,
                real(t.a),
                real(t.b),
                multiply(real(t.a), real(t.b)) if t.looked_up is None else real(t.looked_up),
            )
            for t in tree
        ]
        self.steps += own
        for mac, term, following in zip(own, tree, [*(t.block for t in tree[1:]), None], strict=True):
            mac.scale = None if term.block == following else term.scale
        self._unrounded, self._by_slot = list(own), {mac.k: mac for mac in own}
        return super()._after_tree(stage, held, tree, scale, step)

    def _forced(self, stage: str, slot: int, x: Real) -> Real:
        held = super()._forced(stage, slot, x)
        if self.force is not None and self.steps:
            setattr(self._by_slot[slot], stage, held)
        return held

    def _aligned(self, term: Term, product: Real, top: Fraction) -> Fraction:
        mac, kept = self._by_slot[term.slot], super()._aligned(term, product, top)
        mac.aligned, mac.last_place = kept, exponent(top) - 1 - (self.spec.fused.alignment_bits or 0) if top else None
        return kept

    def _aligned_register(self, c: Real, top: Fraction, mode: Rounding) -> Fraction:
        self.steps[-1].aligned_register = kept = super()._aligned_register(c, top, mode)
        return kept

    def _written(self, stage: str, x: Real, step: int) -> Real:
        before, held = self.events[stage], super()._written(stage, x, step)
        at = self._unrounded.pop(0) if stage == "product" else self.steps[-1]
        setattr(at, stage, held)
        at.overflows += [stage] * (self.events[stage] > before)
        return held
