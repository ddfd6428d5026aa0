"""Running the groups of stimuli on both sides, and what it proves if they agree."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths import datapath_of
from hwsim.datapaths.floating.result import accumulator_codes
from hwsim.formats import IntegerFormat
from hwsim.progress import Progress, silently
from hwsim.spec import Spec
from hwsim.spec.stages import product_span
from hwsim.verify.equivalence.miter import Miter, Stimulus
from hwsim.verify.equivalence.stimuli import EVERY_PAIR, EVERY_STEP, StimulusGroup
from hwsim.verify.vectors.signals import Signal

_KEPT_OF_A_GROUP = 32


@dataclass
class Coverage:
    """One group of sums that both sides ran."""

    name: str
    description: str
    sums: int = 0
    differing: int = 0


@dataclass
class MiterRun:
    miter: Miter
    coverage: list[Coverage] = field(default_factory=list)
    failures: list[Stimulus] = field(default_factory=list)
    """Single sums on which the sides differ: the smallest of each batch."""
    other_nans: int = 0
    """How many sums gave NaNs of different codes, and were counted as equal."""
    is_closed: bool = True
    """Whether each result of the group `EVERY_STEP` was also one of its starts."""

    @classmethod
    def of(cls, miter: Miter, groups: Iterable[StimulusGroup], progress: Progress = silently) -> "MiterRun":
        run = cls(miter)
        with progress("Sums compared", None) as advance:
            for group in groups:
                run._compare(group, advance)
        return run

    @property
    def sums(self) -> int:
        return sum(covered.sums for covered in self.coverage)

    @property
    def differing(self) -> int:
        return sum(covered.differing for covered in self.coverage)

    def _compare(self, group: StimulusGroup, advance: Callable[[int], None]) -> None:
        covered, failures = Coverage(group.name, group.description), []
        for stimulus in group.stimuli:
            results = self.miter.results(stimulus)
            differs, other_nans = self.miter.differing(*results)
            advance(differs.size)
            covered.sums += differs.size
            covered.differing += int(np.count_nonzero(differs))
            self.other_nans += other_nans
            if differs.any():
                failures.append(_smallest(stimulus, differs))
            if group.name == EVERY_STEP and self.is_closed:
                self.is_closed = all(map(self._can_be_loaded, self.miter.specs, results))
        self.coverage.append(covered)
        self.failures += sorted(failures, key=size_of)[:_KEPT_OF_A_GROUP]

    def _can_be_loaded(self, spec: Spec, result: Signal) -> bool:
        if result.word.format is None or not spec.pe.name:
            return True
        is_own_code = accumulator_codes(spec, result.values) == result.stored
        return bool((is_own_code & (self.miter.has_nan | np.isfinite(result.values))).all())

    @property
    def obstacle_to_proof(self) -> str | None:
        """Why sums that were not tried might still differ. None if none can, by induction over the steps."""
        miter, names = self.miter, {covered.name for covered in self.coverage}
        for spec in miter.specs:
            if spec.pe.keeps_its_sum or (spec.pe.model is not None and spec.pe.model.has_state):
                return f"the PE {spec.pe.name} keeps a state of its own"
        if any(miter.blocks):
            return "block scales were only sampled"
        if any(spec.partial.bits for spec in miter.specs):
            return "a partial sum carries over from step to step"
        if len({spec.tree.size for spec in miter.specs}) > 1:
            return "the sides take different numbers of products in a step"
        if EVERY_STEP in names:
            return None if self.is_closed else "a PE gives codes, such as other NaNs, that cannot be loaded as a start"
        bits = miter.step * (miter.a.bits + miter.b.bits)
        if len({spec.accumulator.overflow for spec in miter.specs}) == 1 and all(map(_only_multiplies, miter.specs)):
            return None if EVERY_PAIR in names else f"there are 2^{bits} pairs of operands"
        return f"a step has 2^{bits + miter.starts.word.bits} cases"


def _only_multiplies(spec: Spec) -> bool:
    """Whether hwsim's own adder takes each product unchanged, so that a step from zero shows all of it."""
    point, formats = spec.fraction_bits, (spec.inputs.number_format, spec.weights.number_format)
    has_integers = datapath_of(spec).dtype.kind == "i" and all(isinstance(fmt, IntegerFormat) for fmt in formats)
    if spec.tree.size > 1 or not has_integers:
        return False
    if spec.pe.netlist is not None:
        return "acc" not in spec.pe.netlist.widths and len(spec.pe.netlist.out) < spec.accumulator.bits
    fits = product_span(spec).most.bit_length() + 1 < spec.accumulator.bits
    return fits and not spec.pe.name and point.accumulator == point.exact_product


def size_of(single: Stimulus) -> tuple[int, int, int]:
    """Counterexamples are ordered by their products, then their operands' codes, then their start's."""
    return single.depth, int(single.a.sum() + single.b.sum()), int(single.start.item())


def _smallest(stimulus: Stimulus, differs: Array) -> Stimulus:
    sizes = stimulus.a.sum(2)[:, :, None] + stimulus.b.sum(1)[:, None]
    is_least = differs & (sizes == sizes[differs].min())
    starts = np.broadcast_to(stimulus.start, differs.shape)[is_least]
    return stimulus.single_sums(*np.unravel_index(np.flatnonzero(is_least)[[starts.argmin()]], differs.shape))
