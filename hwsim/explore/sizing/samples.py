"""The samples that a search may look at, and those held out to check it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.frontend.simulation import Simulation
from hwsim.io.spool import Spool
from hwsim.models.dataset import Group, Inputs, each_input
from hwsim.models.evaluate import kept_results
from hwsim.models.fidelity import Fidelity, r2
from hwsim.models.metrics import Metric, loss_of
from hwsim.models.scoring import Reference, Scorer, finite
from hwsim.models.task import Task


@dataclass(frozen=True)
class Scores:
    """A metric's scores on one half of the samples: against their labels, or else against the baseline's outputs."""

    samples: int
    baseline: float
    sized: float | None
    """None if it is not finite."""
    lost: int | None
    """Samples that the baseline gets right and the sized hardware does not, where each is right or wrong."""
    sqnr_db: float | None
    """The SQNR of the sized hardware's outputs against the baseline's."""
    points_lost: float


def points_lost(metric: Metric, score: float | None, baseline: float) -> float:
    """Percentage points of a share, or else percent of the baseline's score."""
    if score is None:
        return math.inf
    loss, whole = loss_of(metric, score, baseline), 1 if metric.is_share else abs(baseline)
    return round(100 * loss / whole, 9) if whole else math.inf if loss > 0 else 0.0


def halves(task: Task, batch_size: int, in_order: bool) -> tuple[Spool[Group], Spool[Group]]:
    """The even and the odd samples, so that data sorted by class gives two like halves. They are numbered anew."""
    if len(task.data) < 2:
        raise DataError("sizing needs at least 2 samples: half to search on, and half to check the answer")
    found, done = (Spool[Group](), Spool[Group]()), 0
    for numbers, inputs, labels in task.groups(2 * batch_size, in_order):
        for parity, batches in enumerate(found):
            if size := len(chosen := np.flatnonzero(np.asarray(numbers) % 2 == parity)):
                own = (
                    labels[chosen]
                    if isinstance(labels, np.ndarray)
                    else labels and [labels[i] for i in chosen.tolist()]
                )
                batches.put(len(batches), Group(range(done, done + size), some(inputs, chosen), own))
                done += size
    return found


def some(inputs: Inputs, chosen: Array | slice) -> Inputs:
    return each_input(lambda x: x[chosen], inputs)


class Judge:
    """Scores simulations against a baseline on one half, and counts the samples that it runs."""

    baseline: Reference

    def __init__(self, task: Task, batches: Mapping[int, Group]) -> None:
        self.task, self.batches, self.simulated = task, batches, 0
        self.samples = sum(len(batch.numbers) for batch in batches.values())

    def set_baseline(self, sim: Simulation) -> None:
        task, metric = self.task, self.task.metric
        self.baseline = kept_results(task, self._counted(), partial(task.as_baseline, sim))
        if metric.name == "r2" and (own := self._own_r2()) != 1:
            fault = "hold a NaN" if own == 0 else "do not vary"
            raise DataError(f"the baseline's outputs {fault} over half of the samples, so they cannot judge a width")
        if metric.takes_labels and self.baseline.score.score is None:
            raise DataError(f"the baseline's {metric.title} is not finite, so it cannot judge a width")

    def score(self, sim: Simulation) -> Scores:
        *_, scorer = self._running(sim)
        return self._scores(scorer)

    def passing_score(self, sim: Simulation, budget: float) -> Scores | None:
        """The scores, or None once the losses are over the budget. A lucky gain does not pay for a loss."""
        for scorer in self._running(sim):
            if round(100 * (self._lost(scorer) or 0) / self.samples, 9) > budget:
                return None
        scores = self._scores(scorer)
        return scores if scores.points_lost <= budget else None

    def _own_r2(self) -> float | None:
        meter, kept = Fidelity(), self.baseline.kept.values() if self.baseline.kept else ()
        return finite(r2(np.sum([meter.powers(x.compared, x.compared) for x in kept], axis=0)))

    def _counted(self) -> Iterator[Group]:
        for batch in self.batches.values():
            self.simulated += len(batch.numbers)
            yield batch

    def _running(self, sim: Simulation) -> Iterator[Scorer]:
        """The scorer, after each batch."""
        task, scorer = self.task, Scorer(self.task)
        for batch in self._counted():
            expected = self.baseline.expected(batch.numbers)
            scorer.add(batch.numbers, task.targets(batch), task.simulate(sim, batch, expected), 0, expected)
            yield scorer

    def _lost(self, scorer: Scorer) -> int | None:
        if not self.task.metric.counts_samples:
            return None
        before = self.baseline.rows
        return sum(1 for number, is_right in scorer.sheet.rows.items() if before.get(number, True) and not is_right)

    def _scores(self, scorer: Scorer) -> Scores:
        # A baseline agrees with itself in full.
        before, after = self.baseline.score.score, scorer.score().score
        before = 1.0 if before is None else before
        lost = points_lost(self.task.metric, after, before)
        return Scores(self.samples, before, after, self._lost(scorer), scorer.sqnr_db, lost)
