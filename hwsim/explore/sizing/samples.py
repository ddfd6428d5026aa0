"""The samples that a search may look at, and those held out to check it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, ModelError
from hwsim.frontend.calls import as_keywords
from hwsim.frontend.simulation import Simulation
from hwsim.models.dataset import Dataset, Inputs, Labels
from hwsim.models.evaluate import BatchOutputs, classes_of, outputs_of, threshold_of
from hwsim.models.fidelity import Fidelity


class SampleBatch(NamedTuple):
    first_sample: int
    size: int
    inputs: Inputs
    labels: Labels | None


@dataclass(frozen=True)
class Scores:
    """Top-1, or how closely the baseline is followed: the agreement with its classes, or R² against its outputs."""

    samples: int
    baseline: float
    sized: float
    lost: int | None
    """Samples that the baseline gets right and the sized hardware does not. R² has no such count."""
    sqnr_db: float | None
    """The SQNR of the sized hardware's outputs against the baseline's."""

    @property
    def points_lost(self) -> float:
        return round(100 * (self.baseline - self.sized), 9)


def halves(data: Dataset, batch_size: int, in_order: bool) -> tuple[list[SampleBatch], list[SampleBatch]]:
    """The even and the odd samples, so that data sorted by class gives two like halves."""
    if len(data) < 2:
        raise DataError("sizing needs at least 2 samples: half to search on, and half to check the answer")
    found: tuple[list[SampleBatch], list[SampleBatch]] = [], []
    done = 0
    for numbers, inputs, labels in data.groups(2 * batch_size, in_order):
        for parity, batches in enumerate(found):
            if size := int((chosen := np.asarray(numbers) % 2 == parity).sum()):
                batches.append(
                    SampleBatch(done, size, some(inputs, chosen), None if labels is None else labels[chosen])
                )
                done += size
    return found


def some(inputs: Inputs, chosen: Array | slice) -> Inputs:
    return {name: x[chosen] for name, x in inputs.items()} if isinstance(inputs, dict) else inputs[chosen]


class Judge:
    """Scores simulations against a baseline on one half, and counts the samples that it runs."""

    def __init__(self, batches: Sequence[SampleBatch], metric: str) -> None:
        self.batches, self.samples, self.simulated = batches, sum(batch.size for batch in batches), 0
        self._metric = metric
        self._baseline: list[BatchOutputs] = []
        self.classes: list[Array] = []
        """The baseline's classes, by batch. R² needs none."""

    @property
    def outputs_a_sample(self) -> int:
        return self._baseline[0].logits.size // self.batches[0].size

    def set_baseline(self, sim: Simulation) -> None:
        self._baseline = list(self._outputs(sim))
        pairs = zip(self.batches, self._baseline, strict=True)
        self.classes = [] if self._metric == "r2" else [_classes(sim, *pair) for pair in pairs]
        if self._metric == "r2" and (own := self._scores_of_values(self._baseline).sized) != 1:
            fault = "hold a NaN" if own == 0 else "do not vary"
            raise DataError(f"the baseline's outputs {fault} over half of the samples, so they cannot judge a width")

    def score(self, sim: Simulation) -> Scores:
        if self._metric == "r2":
            return self._scores_of_values(self._outputs(sim))
        *_, scores = self._running_scores(sim)
        return scores

    def passing_score(self, sim: Simulation, budget: float) -> Scores | None:
        """The scores, or None once the losses are over the budget. A lucky gain does not pay for a loss."""
        for scores in [self.score(sim)] if self._metric == "r2" else self._running_scores(sim):
            if (scores.points_lost if scores.lost is None else round(100 * scores.lost / self.samples, 9)) > budget:
                return None
        return scores

    def _scores_of_values(self, outputs: Iterable[BatchOutputs]) -> Scores:
        fidelity = Fidelity()
        for found, expected in zip(outputs, self._baseline, strict=True):
            fidelity.add(found.tensors, expected.tensors)
        return Scores(self.samples, 1.0, math.nan if fidelity.r2 is None else fidelity.r2, None, fidelity.sqnr_db)

    def _running_scores(self, sim: Simulation) -> Iterator[Scores]:
        """The scores after each batch, as shares of the whole half."""
        fidelity, before, right, lost = Fidelity(), 0, 0, 0
        sides = zip(self.batches, self._outputs(sim), self._baseline, self.classes, strict=True)
        for batch, found, expected, classes in sides:
            fidelity.add(found.tensors, expected.tensors)
            truth = classes if batch.labels is None else batch.labels
            was_right, is_right = ((x == truth) & (x >= 0) for x in (classes, _classes(sim, batch, found)))
            before, right = before + int(was_right.sum()), right + int(is_right.sum())
            lost += int(np.sum(was_right & ~is_right))
            yield Scores(self.samples, before / self.samples, right / self.samples, lost, fidelity.sqnr_db)

    def _outputs(self, sim: Simulation) -> Iterator[BatchOutputs]:
        for batch in self.batches:
            self.simulated += batch.size
            yield outputs_of(sim(**as_keywords(sim.program, batch.inputs), first_sample=batch.first_sample), batch.size)


def _classes(sim: Simulation, batch: SampleBatch, outputs: BatchOutputs) -> Array:
    if (chosen := classes_of(outputs.logits, batch.size, batch.labels, threshold_of(sim.program))) is None:
        raise ModelError(f"the model's output of shape {outputs.logits.shape} has no classes; size it by the metric r2")
    return chosen
