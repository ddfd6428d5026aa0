"""Naming the built-in datapath that is nearest to a PE, from operands of the check's own choice."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hwsim.arith.rounding import signed_range, signed_width
from hwsim.datapaths.floating.result import accumulator_codes
from hwsim.engine.accelerator import Accelerator
from hwsim.spec import Spec
from hwsim.spec.keys import Settings
from hwsim.verify.equivalence.comparing import MiterRun
from hwsim.verify.equivalence.miter import Miter, Stimulus
from hwsim.verify.equivalence.stimuli import Stimuli
from hwsim.verify.identification import Evidence, explain
from hwsim.verify.identification.search import built_in_twin, changes

_EFFORT_ON_SINGLES, _EFFORT = 500, 1500
"""The specs that one search may try."""
_ROUNDS = 3
_EDGE, _MOST_FAILURES = 24, 8


@dataclass(frozen=True)
class NearestDatapath:
    accelerator: Accelerator
    changes: Settings
    """The keys in which it differs from the built-in datapath that the search started at."""
    sums: int
    differing: int
    """Both count a whole check of the PE against this datapath."""

    @property
    def is_exact(self) -> bool:
        return not self.differing


def nearest_datapath(stimuli: Stimuli, run: MiterRun) -> NearestDatapath:
    """Describe the first side that is a user's PE. The search starts at the other side, or else at the PE's twin."""
    chip, other = sorted(run.miter.chips, key=lambda one: not one.spec.pe.name)
    base = built_in_twin(chip.spec) if other.spec.pe.name else other.spec
    if other.spec.pe.name:
        run = _run_against(chip, base, stimuli)
    finds = [_find(base, base, run)]
    if run.differing:
        miter = Miter(chip, Accelerator(base), run.miter.exact_nans)
        finds += _searched(miter, replace(stimuli, miter=miter), _spread(run.failures))
    return min(finds, key=lambda one: one.differing / one.sums)


def _searched(miter: Miter, stimuli: Stimuli, failures: list[Stimulus]) -> Iterator[NearestDatapath]:
    """Search, run the whole check on the find, and search again with the sums that it got wrong."""
    chip, base = miter.chips[0], miter.specs[1]
    # Single products are quick to search, and a PE that no datapath explains usually shows it there.
    singles = [stimuli.random(1, _EDGE), *(one for one in failures if one.depth == 1)]
    spec, fits = _explained(base, _measured(miter, singles), _EFFORT_ON_SINGLES)
    evidence = _measured(miter, [*singles, stimuli.random(stimuli.step, _EDGE), *stimuli.directed(), *failures])
    for _ in range(_ROUNDS if fits else 1):
        if fits:
            spec, fits = _explained(base, evidence, _EFFORT)
        if not changes(base, spec):
            return
        run = _run_against(chip, spec, stimuli)
        yield _find(base, spec, run)
        if not (fits and run.differing):
            return
        evidence += [_evidence(run.miter, one) for one in _spread(run.failures)]


def _explained(base: Spec, evidence: list[Evidence], effort: int) -> tuple[Spec, bool]:
    """The binary point is pinned, so that a datapath that drops a product's low bits keeps the accumulator's codes."""
    pinned = {} if base.accumulator.format else {"accumulator.fraction_bits": base.fraction_bits.accumulator}
    found = explain(base.updated(pinned), evidence, effort)
    spec = found.accelerator.spec
    unpinned = spec.updated({key: base.flat()[key] for key in pinned})
    return unpinned if unpinned.fraction_bits == spec.fraction_bits else spec, found.fits


def _run_against(chip: Accelerator, spec: Spec, stimuli: Stimuli) -> MiterRun:
    miter = Miter(chip, Accelerator(spec), stimuli.miter.exact_nans)
    return MiterRun.of(miter, replace(stimuli, miter=miter, exhaustive_sums=stimuli.sums).groups())


def _find(base: Spec, spec: Spec, run: MiterRun) -> NearestDatapath:
    return NearestDatapath(Accelerator(spec), changes(base, spec), run.sums, run.differing)


def _spread(failures: list[Stimulus]) -> list[Stimulus]:
    return failures[:: 1 + len(failures) // _MOST_FAILURES]


def _evidence(miter: Miter, stimulus: Stimulus) -> Evidence:
    measured = miter.results(stimulus)[0]
    if miter.has_nan and not miter.exact_nans:
        own_nan = accumulator_codes(miter.specs[1], np.array(np.nan))
        measured = measured.holding(np.where(np.isnan(measured.values), own_nan, measured.stored))
    return Evidence(miter.workload(stimulus).with_tensors(accumulators=measured))


def _measured(miter: Miter, stimuli: list[Stimulus]) -> list[Evidence]:
    """Run the PE. Starts that are wider than any result are left out, since a narrower accumulator cannot hold them."""
    evidence = [_evidence(miter, stimulus) for stimulus in stimuli]
    results = [one.workload.tensors["accumulators"] for one in evidence]
    if results[0].word.format is not None:
        return evidence
    low, high = signed_range(max(signed_width(int(x.stored.min()), int(x.stored.max())) for x in results))
    kept = []
    for one, result in zip(evidence, results, strict=True):
        start = one.workload.tensors["start"]
        fits = (start.stored >= low) & (start.stored <= high)
        workload = one.workload.with_tensors(start=start.holding(np.where(fits, start.stored, 0)))
        kept.append(Evidence(workload, np.broadcast_to(fits, result.stored.shape)))
    return kept
