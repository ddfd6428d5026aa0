"""One dot product, term by term, as the reference works it out."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine import ports
from hwsim.engine.real_slow import RealReference, draw, neighbours
from hwsim.engine.schedule import sum_ends
from hwsim.formats import QTensor
from hwsim.kernels.layout import CONTINUES, ENDS_PARTIAL
from hwsim.reference.dot import dot
from hwsim.reference.real_dot import Datapath, Term
from hwsim.reference.reals import Real, multiply, real
from hwsim.spec import Spec
from hwsim.spec.sections import Addend
from hwsim.spec.stages import product_table

Number = int | Real
"""On an integer datapath, what a register holds; otherwise a value."""


@dataclass
class Step:
    """A register that this product does not write is None."""

    k: int
    a: Number
    b: Number
    product: Number
    tree: Number | None = None
    partial: Number | None = None
    accumulator: Number | None = None
    aligned: Number | None = None
    """What a fused unit keeps of the product."""
    last_place: int | None = None
    """The exponent that it is cut at."""
    aligned_register: Number | None = None
    """What it keeps of the register, beside its last product."""
    scale: Number | None = None
    overflows: list[str] = field(default_factory=list)

    @property
    def sum(self) -> Number | None:
        """What the PE hands on."""
        return next((x for x in (self.partial, self.accumulator, self.tree) if x is not None), None)


@dataclass
class Walk:
    """The accumulator before the first product and after a bias that comes last, and the steps in between."""

    start: Number
    steps: list[Step]
    end: Number


def walks(spec: Spec, a: QTensor, b: QTensor, start: Array, bias: Array, keys: Array) -> Iterator[Walk]:
    """Of each product of (G, 1, K) and (G, K, 1). The other arrays have an entry for each."""
    if spec.is_integer:
        table, ends = product_table(spec), sum_ends(spec, np.arange(a.shape[2])).tolist()
        left, right = (
            (ports.integers(x, port, "an operand") - x.zero_point).reshape(len(start), -1).tolist()
            for x, port in ((a, spec.inputs), (b, spec.weights))
        )
        for row, col, first, loaded in zip(left, right, start.tolist(), bias.tolist(), strict=True):
            yield _integer_walk(spec, list(zip(row, col, strict=True)), first, loaded, table, ends)
        return
    reference = RealReference(spec, ports.Reals.of(b, spec.weights, "b", (-2,))[0], None, 1)
    terms = reference.terms(ports.Reals.of(a, spec.inputs, "a", (-1,))[0], np.ndindex(len(start), 1, 1))
    for own, first, key in zip(terms, start.tolist(), keys.tolist(), strict=True):
        watched = _Watched(spec, reference.least_normals, neighbours)
        watched.steps = []
        end = watched.dot(own, real(first), partial(draw, key)).register
        yield Walk(real(first), watched.steps, end)


def _integer_walk(
    spec: Spec, pairs: list[tuple[int, int]], start: int, bias: int, table: Array | None, ends: list[int]
) -> Walk:
    writes: dict[str, list[tuple[int, int]]] = {stage: [] for stage in ("bias", "product", "partial", "accumulator")}
    times = operator.mul if table is None else table.item
    end = dot(spec, pairs, (0, 0), start, bias, times, lambda stage, *write: writes[stage].append(write)).register
    queues = {stage: iter(found) for stage, found in writes.items()}
    first, steps, tree = next(queues["accumulator"])[1], [], 0
    for k, (pair, ends_here) in enumerate(zip(pairs, ends, strict=True)):
        steps.append(step := Step(k, *pair, 0))
        written = ["product"] + ["partial"] * (ends_here != CONTINUES and spec.partial.bits is not None)
        for stage in written + ["accumulator"] * (ends_here == ENDS_PARTIAL):
            wanted, held = next(queues[stage])
            setattr(step, stage, held)
            step.overflows += [stage] * (wanted != held)
        tree += int(step.product)
        step.tree, tree = tree if spec.tree.size > 1 else None, tree * (ends_here == CONTINUES)
    return Walk(first, steps, end)


class _Watched(Datapath):
    steps: list[Step]

    def _after_tree(self, stage: str, held: Real, tree: list[Term], scale: Real, step: int) -> Real:
        own = [
            Step(
                t.slot,
                real(t.a),
                real(t.b),
                multiply(real(t.a), real(t.b)) if t.looked_up is None else real(t.looked_up),
            )
            for t in tree
        ]
        self.steps += own
        own[-1].scale = None if tree[0].block is None else real(tree[0].scale)
        self._unrounded = list(own)
        return super()._after_tree(stage, held, tree, scale, step)

    def _aligned(self, tree: list[Term], addends: list[Real], c_least_normal: float) -> tuple[list[Fraction], Fraction]:
        aligned, last_place = super()._aligned(tree, addends, c_least_normal)
        for step, kept in zip(self.steps[-len(tree) :], aligned, strict=False):
            step.aligned = kept
            step.last_place = (
                last_place.numerator.bit_length() - last_place.denominator.bit_length() if last_place else None
            )
        if self.spec.fused.addend is Addend.EARLY:
            self.steps[-1].aligned_register = aligned[-1]
        return aligned, last_place

    def _written(self, stage: str, x: Real, step: int) -> Real:
        before, held = self.events[stage], super()._written(stage, x, step)
        at = self._unrounded.pop(0) if stage == "product" else self.steps[-1]
        setattr(at, stage, held)
        at.overflows += [stage] * (self.events[stage] > before)
        return held
