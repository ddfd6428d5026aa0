"""The search for a spec that explains the evidence, and what it found."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, count, groupby
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Rounding
from hwsim.datapaths import datapath_of
from hwsim.engine.accelerator import Accelerator
from hwsim.engine.output import has_readout
from hwsim.errors import DataError, HwsimError, SpecError
from hwsim.spec import Spec, load_spec
from hwsim.spec.keys import Settings, datapath_keys
from hwsim.verify.identification.evidence import Clues, Evidence, merged
from hwsim.verify.identification.misses import Misses, misses_of
from hwsim.verify.identification.multipliers import ApproximateMultiplier
from hwsim.verify.identification.space import (
    OUTPUT_STAGE,
    Moves,
    is_searchable,
    parts_of,
    presets_like,
    single_settings,
)
from hwsim.verify.vectors import Workload, directed
from hwsim.verify.vectors.recipes import Dice, saturating
from hwsim.verify.vectors.signals import RESULTS

EFFORT = 6000
_LEAST_BITS = 32
"""Results with less information may fit one of the thousands of specs that a search tries by chance."""
_SAMPLE_OUTPUTS, _INTEGER_PRODUCTS, _FLOAT_PRODUCTS = 768, 200_000, 40_000
_FOLLOWED = 3
_NEGLIGIBLE = 0.02
"""A change that mends no larger a share of the misses says nothing about the chip."""
_SWITCHES = ("fused.alignment_bits", "tree.format", "product.drop_bits")


class Rating(NamedTuple):
    is_perfect: bool
    worth: float
    behaviour: int
    """A hash that is equal for specs that the sample cannot tell apart."""


def changes(start: Spec, spec: Spec) -> Settings:
    """The settings in which a spec differs from `start`, without widths that follow from a format."""
    before, after = start.flat(), spec.flat()
    derived = {f"{stage}.bits" for stage in ("product", "partial", "accumulator") if after[f"{stage}.format"]}
    return {key: after[key] for key in datapath_keys() if after[key] != before[key] and key not in derived}


def _without_implied(start: Spec, settings: Settings) -> Settings:
    """Leave out what the other settings bring with them, such as the overflow mode of a register's new format."""
    whole = _moved(start, settings)
    for key in list(settings) if whole else ():
        if _moved(start, rest := {other: x for other, x in settings.items() if other != key}) == whole:
            settings = rest
    return settings


def built_in_twin(spec: Spec) -> Spec:
    """The same spec without a user's own PE."""
    return spec.updated({"pe.model": None, "pe.verilog": None})


def _moved(spec: Spec, move: Settings) -> Spec | None:
    """Apply a move. Return None if that gives no valid spec, or another kind of datapath."""
    try:
        found = spec.updated(move)
    except HwsimError:
        return None
    old, new = datapath_of(spec), datapath_of(found)
    return found if type(new) is type(old) and (new.kernels or not old.kernels) else None


class Search:
    """A best-first search on a sample, which takes in what each find gets wrong. It tries up to `effort` specs."""

    def __init__(self, start: Spec, evidence: Sequence[Evidence], effort: int) -> None:
        self.start, self.evidence, self.effort, self.clues = start, evidence, effort, Clues.of(evidence)
        self.tried, self._dice = 0, Dice("identify")
        self._chosen: list[Array] = [np.empty(0, np.int64) for _ in evidence]
        self._take_in([one.positions for one in evidence], 2)

    def _take_in(self, positions: Sequence[Array], share: int) -> None:
        offering = sum(len(flat) > 0 for flat in positions) or 1
        products = _INTEGER_PRODUCTS if has_readout(self.start) else _FLOAT_PRODUCTS
        for i, (one, flat) in enumerate(zip(self.evidence, positions, strict=True)):
            most = max(min(_SAMPLE_OUTPUTS, products // one.workload.sizes.k) // (share * offering), 8)
            self._chosen[i] = np.union1d(self._chosen[i], flat if len(flat) <= most else self._dice.choice(flat, most))
        self._sample = merged(one.at(flat) for one, flat in zip(self.evidence, self._chosen, strict=True) if len(flat))

    def score(self, spec: Spec) -> Rating | None:
        self.tried += 1
        try:
            outcomes = [one.outcome(spec) for one in self._sample]
        except HwsimError:
            return None
        worth = sum(float(one.matches.sum() + one.likeness.sum() / 2) for one in outcomes)
        predictions = (one.predicted for one in outcomes)
        bits = tuple(tuple(x.flat) if x.dtype == object else x.astype(np.int64).tobytes() for x in predictions)
        return Rating(all(one.matches.all() for one in outcomes), worth, hash(bits))

    def missed(self, spec: Spec) -> list[Array]:
        try:
            return [one.missed(spec) for one in self.evidence]
        except HwsimError:
            return [one.positions for one in self.evidence]

    def misses(self, spec: Spec) -> int:
        return sum(map(len, self.missed(spec)))

    def explains(self, spec: Spec) -> bool:
        """Whether the spec matches all of the evidence."""
        score = self.score(spec)
        return score is not None and score.is_perfect and not self.misses(spec)

    def run(self, first: Spec, parts: Sequence[Moves]) -> Spec:
        """Return a spec that explains everything, or else the nearest."""
        found, best, fewest, is_stuck = first, first, None, False
        while True:
            missed = self.missed(found)
            if fewest is None or sum(map(len, missed)) < fewest:
                best, fewest = found, sum(map(len, missed))
            if not fewest or is_stuck:
                return self._simplified(best)
            self._take_in(missed, 2 if found is first else 4)
            found, is_perfect = self._best_first(found, parts)
            is_stuck = not is_perfect

    def _best_first(self, first: Spec, parts: Sequence[Moves]) -> tuple[Spec, bool]:
        score, order = self.score(first), count()
        best, seen = (-np.inf if score is None else score.worth, first), {score and score.behaviour}
        queue = [(-best[0], next(order), first, tuple(parts))]
        while queue and self.tried < self.effort:
            rank, _, spec, pending = heapq.heappop(queue)
            if pending[1:]:
                heapq.heappush(queue, (rank, next(order), spec, pending[1:]))
            for score, child in self._leaders(spec, pending[0](spec, self.clues), seen):
                if score.is_perfect:
                    return child, True
                seen.add(score.behaviour)
                best = max(best, (score.worth, child), key=lambda pair: pair[0])
                other_parts = tuple(x for x in parts if x is not pending[0])
                heapq.heappush(queue, (-score.worth, next(order), child, other_parts))
        return best[1], False

    def _leaders(self, spec: Spec, moves: Iterable[Settings], seen: set[int | None]) -> Iterator[tuple[Rating, Spec]]:
        """Yield the best few specs that behave in a new way. Of those that behave alike, the closest to the start."""
        children = filter(None, (_moved(spec, move) for move in moves))
        scored = [(score, child) for child in children if (score := self.score(child)) and score.behaviour not in seen]
        scored.sort(key=lambda pair: pair[0], reverse=True)
        for _, (score, alike) in zip(range(_FOLLOWED), groupby(scored, lambda pair: pair[0]), strict=False):
            yield score, min((child for _, child in alike), key=lambda child: len(changes(self.start, child)))

    def _simplified(self, spec: Spec) -> Spec:
        """Take back each change, pair of changes or whole section that the evidence does not call for."""
        before, missed = self.start.flat(), self.missed(spec)
        while True:
            keys, now = list(changes(self.start, spec)), spec.flat()
            sections = [tuple(group) for _, group in groupby(keys, lambda key: key.partition(".")[0])]
            for undone in dict.fromkeys([tuple(keys), *sections, *combinations(keys, 1), *combinations(keys, 2)]):
                # A key that does nothing can only be set beside its switch.
                switches = {key: now[key] for key in _SWITCHES}
                simpler = _moved(spec, switches | {key: before[key] for key in undone})
                if simpler and len(changes(self.start, simpler)) < len(keys) and self._is_as_good(simpler, missed):
                    spec = simpler
                    break
            else:
                return spec

    def _is_as_good(self, spec: Spec, missed: Sequence[Array]) -> bool:
        """Whether the spec misses no more than these outputs, give or take what chance does where nothing fits."""
        if not (total := sum(map(len, missed))):
            return self.explains(spec)
        own = self.missed(spec)
        won = sum(len(np.setdiff1d(theirs, ours, True)) for theirs, ours in zip(missed, own, strict=True))
        return sum(map(len, own)) - total <= max(3 * math.sqrt(won), _NEGLIGIBLE * total)


@dataclass(frozen=True, eq=False)
class Identification:
    accelerator: Accelerator
    """It explains every output if `matched` is `total`, and is otherwise the nearest that was found."""
    matched: int
    total: int
    changes: Settings
    """The settings that differ from the spec that the search started at."""
    tried: int
    notes: tuple[str, ...] = ()
    _evidence: Sequence[Evidence] = field(default=(), repr=False)
    preset: str | None = None
    """The preset that matches, if it has a PE that no key describes."""
    multiplier: ApproximateMultiplier | None = None
    flags: str | None = None
    """The flags for other formats, if the numbers make sense only in those."""
    linear_error: str | None = None
    """What the chip computes, if a zero point, an offset or a factor gives its sums."""

    @property
    def fits(self) -> bool:
        return self.matched == self.total

    @cached_property
    def misses(self) -> Misses:
        """The outputs that the accelerator gets wrong, and what they share."""
        return misses_of(self.accelerator.spec, () if self.fits else self._evidence)

    @cached_property
    def matching_presets(self) -> tuple[str, ...]:
        """The presets on the built-in PE that explain every output too. They may differ where the data is silent."""
        if not (self.fits and self.changes) or self.preset or self.multiplier:
            return ()
        spec, search = self.accelerator.spec, Search(self.accelerator.spec, self._evidence, 0)
        alike = (name for name, preset in presets_like(spec) if not preset.pe.name and search.explains(preset))
        return tuple(name for name in alike if load_spec(name).inputs.format == spec.inputs.format)

    @cached_property
    def ambiguous(self) -> dict[str, tuple[Any, ...]]:
        """Each key that can move on its own without losing a match, with all of its values that were seen to fit."""
        if not self.fits or self.accelerator.spec.pe.name:
            return {}
        spec, search, found = self.accelerator.spec, Search(self.accelerator.spec, self._evidence, 0), {}
        own = spec.flat()
        for key, values in single_settings(spec, search.clues).items():
            rivals = ((value, _moved(spec, {key: value})) for value in values if value != own[key])
            fitting = [x for x, rival in rivals if rival and _is_another(spec, rival, key) and search.explains(rival)]
            if fitting:
                fitting = sorted([own[key], *fitting], key=lambda x: (x is None, x if isinstance(x, int) else 0))
                found[key] = tuple(fitting)
        return found

    @property
    def vectors(self) -> list[Workload]:
        """Directed vectors whose results tell the values of `ambiguous` apart."""
        return self._separation[0]

    @property
    def inseparable(self) -> dict[str, tuple[Any, ...]]:
        """The part of `ambiguous` that those leave open too. Mostly, no operands can tell these values apart."""
        return self._separation[1]

    @cached_property
    def _separation(self) -> tuple[list[Workload], dict[str, tuple[Any, ...]]]:
        spec, own = self.accelerator.spec, self.accelerator.spec.flat()
        rivals = {
            (key, x): spec.updated({key: x}) for key, values in self.ambiguous.items() for x in values if x != own[key]
        }
        # Values of one key that have given the same results so far.
        classes = [(key, list(values)) for key, values in self.ambiguous.items()]
        names, chosen = RESULTS[:1] if not Clues.of(self._evidence).has_outputs else RESULTS, list[Workload]()
        for case in self._candidates(rivals):
            finer = []
            for key, values in classes:
                by_results: dict[object, list[Any]] = {}
                for value in values:
                    by_results.setdefault(_results(case, rivals.get((key, value), spec), names), []).append(value)
                finer += [(key, alike) for alike in by_results.values()]
            if len(finer) > len(classes):
                split = dict.fromkeys(key for key, values in classes if (key, values) not in finer)
                purpose = f"tells apart values of {', '.join(split)}"
                chosen.append(replace(case.on(spec), name=f"{case.name}_{len(chosen)}", purpose=purpose).solved())
            if not (classes := [(key, values) for key, values in finer if len(values) > 1]):
                break
        return chosen, {key: tuple(values) for key, values in classes if own[key] in values}

    def _candidates(self, rivals: dict[tuple[str, Any], Spec]) -> Iterator[Workload]:
        """A spec's own vectors stop at its limits, so those of the longest and widest rivals are needed too."""
        yield from directed(self.accelerator.spec)
        for key, values in self.ambiguous.items():
            last = key, [x for x in values if x is not None][-1]
            if key.endswith(("bits", "size", "terms")) and last in rivals:
                yield from directed(rivals[last])

    def to_dict(self) -> dict[str, Any]:
        counts = {"fits": self.fits, "matched": self.matched, "total": self.total, "tried": self.tried}
        rest: dict[str, Any] = {"changes": self.changes, "ambiguous": self.ambiguous, "notes": self.notes}
        rest |= {"preset": self.preset, "flags": self.flags, "misses": self.misses.to_dict()}
        rest |= {"matching_presets": self.matching_presets, "linear_error": self.linear_error}
        rest["multiplier"] = self.multiplier and self.multiplier.to_dict()
        return counts | rest | {"spec": self.accelerator.spec.to_dict()}


def _is_another(spec: Spec, rival: Spec, key: str) -> bool:
    """Whether the rival is more than another spelling, as where a rounding of null stands for a mode."""
    has_spellings = key == "fused.result_bits" or key.endswith(("accumulator.rounding", "partial.rounding"))
    return rival.registers != spec.registers or not has_spellings


def _results(case: Workload, spec: Spec, names: Sequence[str]) -> object:
    try:
        tensors = case.on(spec).solved().tensors
    except HwsimError:
        return None
    return tuple(tuple(np.ravel(tensors[name].stored).tolist()) for name in names if name in tensors)


def explain(
    start: Spec,
    evidence: Sequence[Evidence],
    effort: int | None = None,
    notes: Sequence[str] = (),
    first_move: Settings | None = None,
    *,
    as_given: bool = False,
) -> Identification:
    """The spec that explains the evidence with the fewest changes from `start` that the search comes upon.

    A PE of the user's own gives way to the built-in one, unless the start is to be checked `as_given`.
    """
    require_digital(start)
    if start.pe.name and not as_given:
        notes = [
            *notes,
            f"the search took the built-in PE in place of {start.pe.name}; hwsim pe check compares the two",
        ]
        start = built_in_twin(start)
    evidence = [one for one in evidence if one.count]
    if not evidence:
        raise DataError("no measured output is known, so there is nothing to explain")
    results = {name: x for name in RESULTS if (x := _known_results(evidence, name)).size}
    for name, x in results.items():
        if (x == x[0]).all():
            what = f"every measured number of the {name} is the same" if x.size > 1 else "one output is known"
            raise DataError(f"{what}, and constant data identifies no datapath; check the reset, and vary the operands")
    spec = start = saturating(start.model_copy(update={"layers": ()}))  # A chip that gave an output did not raise.
    spec, effort = spec.updated(_undrawn(spec, evidence) | (first_move or {})), EFFORT if effort is None else effort
    search = Search(start, [one.of_the_array() for one in evidence], effort)
    spec, tried = search.run(spec, parts_of(spec, search.clues)), search.tried
    if has_readout(spec) and (parts := [part for one in evidence if (part := one.of_the_output_stage())]):
        search = Search(spec, parts, effort)
        spec, tried = search.run(spec, OUTPUT_STAGE), tried + search.tried
    total = sum(one.count for one in evidence)
    matched = total - Search(start, evidence, 0).misses(spec)
    found = _without_implied(start, changes(start, spec))
    if matched == total and all(one.ignores_inputs(spec) for one in evidence):
        # Vectors for the bias and the requantizer leave the multipliers idle on purpose.
        is_on_purpose = (found or "outputs" in results) and all(one.ignores_inputs(start) for one in evidence)
        if not is_on_purpose:
            raise DataError("these outputs are what inputs of zero give, so they show nothing of the datapath")
    if matched == total and found and sum(map(_information_bits, results.values())) < _LEAST_BITS:
        raise DataError(
            "too few outputs differ from each other to tell a datapath from one that fits by chance; "
            "measure more, such as those of hwsim export --directed"
        )
    if found:
        evidence_text = f"Matches {matched:,} of {total:,} measured outputs"
        evidence_text += ", but for the codes of NaN" * any(one.ignores_nan_codes for one in evidence)
        spec = spec.updated({"name": "identified", "description": "", "evidence": evidence_text})
    return Identification(Accelerator(spec), matched, total, found, tried, tuple(notes), evidence)


def require_digital(spec: Spec) -> None:
    if not (spec.pe.name or is_searchable(spec)):
        raise SpecError("identify matches bits, which an analog array does not repeat; use hwsim fit")


def _known_results(evidence: Sequence[Evidence], name: str) -> Array:
    parts = [one.workload.tensors[name].stored.flat[one.positions] for one in evidence if name in one.workload.tensors]
    return np.concatenate(parts) if parts else np.empty(0)


def _information_bits(results: Array) -> int:
    """A rough count: each result but those of the commonest value has the bits that their range needs."""
    values, counts = np.unique(results, return_counts=True)
    return int(results.size - counts.max()) * (int(values[-1]) - int(values[0])).bit_length()


def _undrawn(spec: Spec, evidence: Sequence[Evidence]) -> Settings:
    """Draws that are not given cannot be matched."""
    given = {name for one in evidence for name in one.workload.tensors}
    keys = [key for key, value in spec.flat().items() if value == Rounding.STOCHASTIC]
    return {key: "nearest_even" for key in keys if ("draws" if key.startswith("requantize") else "keys") not in given}
