"""Looking for a spec that explains the evidence: best first on a sample, which takes in what each find gets wrong."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, groupby
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths import datapath_of
from hwsim.errors import HwsimError
from hwsim.spec import Spec
from hwsim.spec.keys import Settings, datapath_keys
from hwsim.verify.identification.evidence import Clues, Evidence, merged
from hwsim.verify.identification.moves import Moves
from hwsim.verify.vectors.bench import Dice

_SAMPLE_OUTPUTS, _SAMPLE_PRODUCTS = 768, 200_000
_FOLLOWED = 3
_SWITCHES = ("fused.alignment_bits", "tree.format", "product.drop_bits")


class Score(NamedTuple):
    is_perfect: bool
    worth: float
    behaviour: int
    """Equal for specs that the sample cannot tell apart."""


def changes(start: Spec, spec: Spec) -> Settings:
    """The settings in which a spec differs from `start`, without widths that follow from a format."""
    before, after = start.flat(), spec.flat()
    derived = {f"{stage}.bits" for stage in ("product", "partial", "accumulator") if after[f"{stage}.format"]}
    return {key: after[key] for key in datapath_keys() if after[key] != before[key] and key not in derived}


def moved(spec: Spec, move: Settings) -> Spec | None:
    """None if that is no spec, or one of another kind."""
    try:
        found = spec.updated(move)
    except HwsimError:
        return None
    old, new = datapath_of(spec), datapath_of(found)
    return found if type(new) is type(old) and (new.kernels or not old.kernels) else None


class Search:
    """`effort` is how many specs it may try."""

    def __init__(self, start: Spec, evidence: Sequence[Evidence], effort: int) -> None:
        self.start, self.evidence, self.effort, self.clues = start, evidence, effort, Clues.of(evidence)
        self.tried, self._dice = 0, Dice("identify")
        self._chosen: list[Array] = [np.empty(0, np.int64) for _ in evidence]
        self._take_in([one.positions for one in evidence], 2)

    def _take_in(self, positions: Sequence[Array], share: int) -> None:
        offering = sum(len(flat) > 0 for flat in positions) or 1
        for i, (one, flat) in enumerate(zip(self.evidence, positions, strict=True)):
            most = max(min(_SAMPLE_OUTPUTS, _SAMPLE_PRODUCTS // one.workload.sizes.k) // (share * offering), 8)
            self._chosen[i] = np.union1d(self._chosen[i], flat if len(flat) <= most else self._dice.choice(flat, most))
        self._sample = merged(one.at(flat) for one, flat in zip(self.evidence, self._chosen, strict=True) if len(flat))

    def score(self, spec: Spec) -> Score | None:
        self.tried += 1
        try:
            outcomes = [one.outcome(spec) for one in self._sample]
        except HwsimError:
            return None
        worth = sum(float(one.matches.sum() + one.likeness.sum() / 2) for one in outcomes)
        bits = tuple(
            tuple(x.flat) if (x := one.predicted).dtype == object else x.astype(np.int64).tobytes() for one in outcomes
        )
        return Score(all(one.matches.all() for one in outcomes), worth, hash(bits))

    def missed(self, spec: Spec) -> list[Array]:
        try:
            return [one.missed(spec) for one in self.evidence]
        except HwsimError:
            return [one.positions for one in self.evidence]

    def explains(self, spec: Spec) -> bool:
        """All of the evidence."""
        score = self.score(spec)
        return score is not None and score.is_perfect and not any(map(len, self.missed(spec)))

    def run(self, first: Spec, parts: Sequence[Moves]) -> Spec:
        """A spec that explains everything, or else the nearest."""
        found, best, fewest, is_stuck = first, first, None, False
        while True:
            missed = self.missed(found)
            if fewest is None or sum(map(len, missed)) < fewest:
                best, fewest = found, sum(map(len, missed))
            if not fewest or is_stuck:
                return self._simplified(best, fewest)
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
                heapq.heappush(
                    queue, (-score.worth, next(order), child, tuple(x for x in parts if x is not pending[0]))
                )
        return best[1], False

    def _leaders(self, spec: Spec, moves: Iterable[Settings], seen: set[int | None]) -> Iterator[tuple[Score, Spec]]:
        """The best few that behave in a new way. Of those that behave alike, the one that is closest to the start."""
        children = filter(None, (moved(spec, move) for move in moves))
        scored = [(score, child) for child in children if (score := self.score(child)) and score.behaviour not in seen]
        scored.sort(key=lambda pair: pair[0], reverse=True)
        for _, (score, alike) in zip(range(_FOLLOWED), groupby(scored, lambda pair: pair[0]), strict=False):
            yield score, min((child for _, child in alike), key=lambda child: len(changes(self.start, child)))

    def _simplified(self, spec: Spec, missed: int) -> Spec:
        """Takes back each change, or whole section of changes, that the evidence does not call for."""
        before = self.start.flat()
        while True:
            keys, now = list(changes(self.start, spec)), spec.flat()
            sections = [list(group) for _, group in groupby(keys, lambda key: key.partition(".")[0])]
            for undone in [*sections, *([key] for key in keys)]:
                # A key that does nothing can only be set beside its switch.
                switches = {key: now[key] for key in _SWITCHES}
                simpler = moved(spec, switches | {key: before[key] for key in undone})
                if (
                    simpler
                    and len(changes(self.start, simpler)) < len(keys)
                    and sum(map(len, self.missed(simpler))) <= missed
                ):
                    spec = simpler
                    break
            else:
                return spec
