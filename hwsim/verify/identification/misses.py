"""The outputs that a spec gets wrong, and what sets them apart from those that it gets right."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import HwsimError
from hwsim.formats.spans import least_normal
from hwsim.spec import Spec
from hwsim.verify.identification.evidence import Evidence
from hwsim.verify.vectors.signals import Signal

MOST_LISTED, _MOST_SHOWN_PRODUCTS = 100, 8
_LEAST_SHARE, _LEAST_SURPRISE = 0.3, 9.0
"""A trait is told if this share of the misses has it, and chance would do that less than once in e^9 times."""
_DIFFERENCES = ("zero_sign", "nan_code")
"""These say all that is wrong with an output."""
_Traits = Iterator[tuple[str, str, Array]]
"""Each has a kind, a phrase that follows the words "the misses", and the outputs that have it."""


@dataclass(frozen=True)
class Miss:
    name: str
    tensor: str
    index: tuple[int, ...]
    expected: int | float | str
    measured: int | float | str
    operands: dict[str, list[int | float | str]]
    """`c`, and `a` and `b` if the sum is short."""


@dataclass(frozen=True)
class Trait:
    kind: str
    text: str
    count: int
    """The misses that have it, and none of the traits before it."""


@dataclass(frozen=True)
class Misses:
    count: int
    cases: tuple[Miss, ...]
    """The first `MOST_LISTED`."""
    shared: tuple[Trait, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class _Outcome:
    evidence: Evidence
    tensor: str
    expected: Signal
    wrong: Array

    @property
    def measured(self) -> Signal:
        return self.evidence.workload.tensors[self.tensor]


def misses_of(spec: Spec, evidence: Sequence[Evidence]) -> Misses:
    outcomes = [found for one in evidence if (found := _outcome(spec, one))]
    if not any(one.wrong.any() for one in outcomes):
        return Misses(0, (), ())
    wrong = np.concatenate([one.wrong.flat[one.evidence.positions] for one in outcomes])
    traits: dict[tuple[str, str], Array] = {}
    first = 0
    for one in outcomes:
        for kind, text, has in chain(_of_results(one), _of_operands(one), _of_overflows(spec, one), _of_places(one)):
            known = np.broadcast_to(has, one.wrong.shape).flat[one.evidence.positions]
            traits.setdefault((kind, text), np.zeros_like(wrong))[first : first + len(known)] = known
        first += one.evidence.count
    cases = (_miss(one, int(flat)) for one in outcomes for flat in np.flatnonzero(one.wrong))
    return Misses(int(wrong.sum()), tuple(islice(cases, MOST_LISTED)), tuple(_shared(traits, wrong)))


def _outcome(spec: Spec, evidence: Evidence) -> _Outcome | None:
    """Wrong accumulators go before the outputs that follow from them. Return None if the spec gives no results."""
    with suppress(HwsimError):
        sums = evidence.of_the_array()
        part = sums if len(missed := sums.missed(spec)) else evidence
        tensor, expected = list(part.predicted(spec).items())[-1]
        wrong = np.zeros(expected.stored.shape, bool)
        wrong.flat[missed if part is sums else part.missed(spec)] = True
        return _Outcome(evidence, tensor, expected, wrong)
    return None


def _miss(one: _Outcome, flat: int) -> Miss:
    at = np.unravel_index([flat], one.wrong.shape)
    tensors, operands = one.evidence.workload.dots(*at).tensors, {}
    for name, tensor in (("a", "inputs"), ("b", "weights"), ("c", "start")):
        if (x := tensors.get(tensor)) and x.stored.size <= _MOST_SHOWN_PRODUCTS:
            operands[name] = [x.word.shown(number) for number in x.stored.flat]
    expected, measured = (x.word.shown(x.stored.flat[flat]) for x in (one.expected, one.measured))
    index = tuple(map(int, np.unravel_index(flat, one.evidence.shape)))
    return Miss(one.evidence.workload.name, one.tensor, index, expected, measured, operands)


def _shared(traits: dict[tuple[str, str], Array], wrong: Array) -> Iterator[Trait]:
    """Take the most telling trait, and then go on with the misses that lack it."""
    left, total = wrong.copy(), int(wrong.sum())

    def trait(kind: str, text: str, has: Array, remark: str = "") -> Trait:
        count = int(np.count_nonzero(has & left))
        some = "All" if count == total else f"{count:,} {'of the' if left.sum() == total else 'other'}"
        return Trait(kind, f"{some} misses {text}{remark}", count)

    for (kind, text), has in traits.items():
        if kind in _DIFFERENCES and (has & left).any():
            yield trait(kind, text, has)
            left &= ~has
    conditions = {key: has for key, has in traits.items() if key[0] not in (*_DIFFERENCES, "last_place")}
    while left.any() and not wrong.all():
        key = max(conditions, key=lambda key: _surprise(conditions[key][left], conditions[key][~wrong]))
        if _surprise((has := conditions[key])[left], has[~wrong]) < _LEAST_SURPRISE:
            break
        count = np.count_nonzero(has[~wrong])
        yield trait(
            *key, has, f"; {count:,} of the {np.count_nonzero(~wrong):,} matches do" if count else "; no match does"
        )
        left &= ~has
    for (kind, text), has in traits.items():
        if kind == "last_place" and left.any() and has[left].mean() >= 0.9:
            yield trait(kind, text, has)


def _surprise(of_misses: Array, of_matches: Array) -> float:
    """The logarithm of the odds against so many misses having a trait, if they had it as often as the matches do."""
    share, usual = float(of_misses.mean()), (int(of_matches.sum()) + 1) / (len(of_matches) + 2)
    if of_misses.sum() < 2 or share < max(_LEAST_SHARE, min(2 * usual, 1)):
        return 0
    rest = (1 - share) * math.log((1 - share) / (1 - usual)) if share < 1 else 0
    return min(len(of_misses), len(of_matches)) * (share * math.log(share / usual) + rest)


def _is_subnormal(signal: Signal) -> Array:
    x, fmt = np.abs(signal.values), signal.word.format
    return np.asarray((x > 0) & (x < (least_normal(fmt) if fmt else 0)))


def _of_results(one: _Outcome) -> _Traits:
    x, y = one.expected.values, one.measured.values
    yield "zero_sign", "differ only in the sign of zero", (x == 0) & (y == 0)
    yield "nan_code", "differ only in the code of NaN", np.isnan(x) & np.isnan(y)
    yield "nan", "have a NaN as the spec's result or the chip's", np.isnan(x) | np.isnan(y)
    yield "infinity", "have an infinity as the spec's result or the chip's", np.isinf(x) | np.isinf(y)
    yield "zero", "are zero on the chip", y == 0
    yield "negative", "have a negative result", x < 0
    yield "positive", "have a positive result", x > 0
    steps = one.expected.stored.astype(object) - one.measured.stored.astype(object)
    yield "last_place", f"are off by one {one.expected.word.unit}", np.abs(steps) == 1


def _of_operands(one: _Outcome) -> _Traits:
    tensors = one.evidence.workload.tensors
    a, b, c = tensors["inputs"], tensors["weights"], tensors.get("start")

    def in_operands(in_a: Array, in_b: Array) -> Array:
        return np.asarray(in_a.any(axis=2, keepdims=True) | in_b.any(axis=1, keepdims=True))

    subnormal = {"operand": in_operands(_is_subnormal(a), _is_subnormal(b))}
    subnormal |= {"c": _is_subnormal(c)} if c else {}
    subnormal["result"] = _is_subnormal(one.expected) | _is_subnormal(one.measured)
    yield from (("subnormal", f"have a subnormal {what}", has) for what, has in subnormal.items())
    yield "subnormal", "have a subnormal operand, c or result", sum(subnormal.values(), np.zeros((), int)) > 0
    for kind, what, test in (("nan", "a NaN", np.isnan), ("infinity", "an infinity", np.isinf)):
        has = in_operands(test(a.values), test(b.values)) | (test(c.values) if c else False)
        yield kind, f"have {what} among a, b and c", has
    if a.word.signed and b.word.signed:
        least_a, least_b = (x.stored == x.word.limits[0] for x in (a, b))
        yield "least_operand", "have an operand with the most negative code", in_operands(least_a, least_b)
        both = least_a.astype(np.float32) @ least_b.astype(np.float32) > 0
        yield "least_operand", "multiply the two most negative codes", both


def _of_overflows(spec: Spec, one: _Outcome) -> _Traits:
    with suppress(HwsimError):
        yield "overflow", "overflow a register of this spec", one.evidence.on(spec).sums().overflow_map() > 0


def _of_places(one: _Outcome) -> _Traits:
    tiling, shape = one.evidence.workload.tiling, one.wrong.shape
    places = {"column": (2, shape[2]), "row": (1, shape[1])}
    for name, axis in zip(("array row", "array column"), tiling.axes, strict=False):
        places |= {} if axis == "k" else {name: ("gmn".index(axis), tiling.edges[axis])}
    for name, (position, period) in places.items():
        if shape[position] > 1 and one.wrong.any():
            lines = np.indices(shape, sparse=True)[position] % period
            line = int(np.bincount(np.broadcast_to(lines, shape)[one.wrong]).argmax())
            yield name.split()[-1], f"lie in {name} {line}", lines == line
