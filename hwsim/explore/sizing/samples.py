"""The samples that a search may look at, and those held out to check it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, ModelError
from hwsim.frontend.calls import as_keywords
from hwsim.frontend.simulation import Simulation
from hwsim.models.dataset import Dataset, Inputs, Labels
from hwsim.models.evaluate import classes_of, logits_of


class Batch(NamedTuple):
    first_sample: int
    size: int
    inputs: Inputs
    labels: Labels | None


@dataclass(frozen=True)
class Scores:
    """Top-1; without labels, the share of samples that keep the baseline's class."""

    samples: int
    baseline: float
    sized: float
    lost: int
    """Samples that the baseline gets right and the sized hardware does not."""

    @property
    def points_lost(self) -> float:
        return round(100 * (self.baseline - self.sized), 9)


def halves(data: Dataset, batch_size: int, in_order: bool) -> tuple[list[Batch], list[Batch]]:
    """The even and the odd samples, so that data sorted by class gives two like halves."""
    if len(data) < 2:
        raise DataError("sizing needs at least 2 samples: half to search on, and half to check the answer")
    found: tuple[list[Batch], list[Batch]] = [], []
    done = 0
    for numbers, inputs, labels in data.groups(2 * batch_size, in_order):
        for parity, batches in enumerate(found):
            if size := int((chosen := np.asarray(numbers) % 2 == parity).sum()):
                batches.append(Batch(done, size, some(inputs, chosen), None if labels is None else labels[chosen]))
                done += size
    return found


def some(inputs: Inputs, chosen: Array | slice) -> Inputs:
    return {name: x[chosen] for name, x in inputs.items()} if isinstance(inputs, dict) else inputs[chosen]


class Judge:
    """Scores simulations against a baseline on one half, and counts the samples that it runs."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self.batches, self.samples, self.simulated = batches, sum(batch.size for batch in batches), 0
        self._truth: list[Array] = []
        self._was_right: list[Array] = []

    def set_baseline(self, sim: Simulation) -> None:
        chosen = list(self._classes(sim))
        self._truth = [
            x if batch.labels is None else batch.labels for x, batch in zip(chosen, self.batches, strict=True)
        ]
        self._was_right = [x == truth for x, truth in zip(chosen, self._truth, strict=True)]

    def score(self, sim: Simulation, most_lost: int | None = None) -> Scores | None:
        """None as soon as more samples than that are lost."""
        right = lost = 0
        for chosen, truth, was_right in zip(self._classes(sim), self._truth, self._was_right, strict=True):
            right += int(np.sum(chosen == truth))
            lost += int(np.sum(was_right & (chosen != truth)))
            if most_lost is not None and lost > most_lost:
                return None
        baseline = sum(int(x.sum()) for x in self._was_right)
        return Scores(self.samples, baseline / self.samples, right / self.samples, lost)

    def _classes(self, sim: Simulation) -> Iterator[Array]:
        for batch in self.batches:
            logits = logits_of(sim(**as_keywords(sim.program, batch.inputs), first_sample=batch.first_sample))
            self.simulated += batch.size
            if (chosen := classes_of(logits, batch.size, batch.labels)) is None:
                raise ModelError(
                    f"sizing compares top-1, but the model's output of shape {logits.shape} has no classes"
                )
            yield chosen
