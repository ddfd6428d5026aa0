"""Turning a model's outputs into its scores, a batch at a time and in any order."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import ModelError
from hwsim.io.spool import Spool
from hwsim.models import fidelity
from hwsim.models.dataset import gathered
from hwsim.models.intervals import Estimate, Interval
from hwsim.models.measures import divergence
from hwsim.models.metrics import METRICS, Metric
from hwsim.models.outputs import Outputs
from hwsim.models.task import Expected, Task, UndefinedScoreError

# Without labels, agreement is withheld if more of float's samples than this share one class,
_MOST_IN_ONE_CLASS = 0.9
# or if it is above this while R² is below it.
_GOOD_SCORE = 0.9


def finite(x: float) -> float | None:
    return x if math.isfinite(x) else None


@dataclass
class Score:
    """`score` is None if there is nothing to score against, or if it is not finite."""

    score: float | None
    seconds: float
    interval: Interval | None = None
    metric: Metric = field(default=METRICS["top1"], repr=False)
    estimate: Estimate | None = field(default=None, repr=False, compare=False)

    @property
    def top1(self) -> float | None:
        return self.score if self.metric.name == "top1" else None

    @property
    def perplexity(self) -> float | None:
        return self.score if self.metric.name == "perplexity" else None

    def to_dict(self) -> dict[str, Any]:
        scores = {"top1": None, self.metric.name: self.score, "score": self.score}
        return scores | {"interval": self.interval and list(self.interval), "seconds": self.seconds}


class Classes:
    """Each sample's class, as long as the outputs are class scores."""

    def __init__(self) -> None:
        self.chosen: dict[int, int] | None = {}
        self._first: Array | None = None
        self.is_constant = self.is_like_a_probability = True

    def add(self, numbers: Sequence[int], outputs: Outputs) -> None:
        if self.chosen is None or (scores := outputs.scores) is None or (classes := outputs.classes()) is None:
            self.chosen = None
            return
        self.chosen.update(zip(numbers, classes.tolist(), strict=True))
        self._first = scores[0] if self._first is None else self._first
        self.is_constant &= all(np.array_equal(row, self._first) for row in scores)
        is_lone = scores.shape[1] == 1 and not outputs.threshold
        self.is_like_a_probability &= is_lone and bool(((scores > 0) & (scores <= 1)).all())

    def in_order(self) -> Array | None:
        return np.array([self.chosen[number] for number in sorted(self.chosen)]) if self.chosen else None

    def is_stuck_beside(self, reference: "Classes") -> bool:
        """Outputs that never change agree with nothing, though they give some samples the reference's class."""
        return bool(self.chosen) and self.is_constant and not reference.is_constant


@dataclass
class Reference:
    """The results of the float model, or of a baseline, that any number of simulations are compared with."""

    score: Score
    classes: Classes
    rows: Mapping[int, Any]
    """What each sample added to its score."""
    kept: Spool[Expected] | None = None

    def expected(self, numbers: Sequence[int]) -> list[Expected] | None:
        return None if self.kept is None else [self.kept[number] for number in numbers]


class Digest:
    """Hashes logits in the order of their samples, whatever order they come in."""

    def __init__(self) -> None:
        self.sha256, self._next, self._early = hashlib.sha256(), 0, Spool[Array]()

    def add(self, numbers: Sequence[int], logits: Array) -> None:
        rows = np.array_split(logits.astype("<f4", copy=False).ravel(), len(numbers))
        for number, row in zip(numbers, rows, strict=True):
            if number != self._next:
                self._early.put(number, row)
                continue
            due: Array | None = row
            while due is not None:
                self.sha256.update(due.data)
                self._next += 1
                due = self._early.get(self._next)


class TokenAgreement:
    """How closely a language model's predictions follow float's, at every position."""

    def __init__(self) -> None:
        self.positions, self.agreed, self.divergence = 0, 0, 0.0

    def add(self, found: Outputs, exact: Outputs) -> None:
        for mine, theirs in zip(found.logits[:, :-1], exact.logits[:, :-1], strict=True):
            self.positions += len(mine)
            self.divergence += divergence(theirs, mine)
            self.agreed += int(np.sum((mine.argmax(-1) == theirs.argmax(-1)) & ~np.isnan(mine.max(-1))))


class Scorer:
    def __init__(self, task: Task) -> None:
        self.task, self.sheet, self.classes = task, task.metric.sheet(), Classes()
        self.powers: dict[int, Array] = {}
        """What `Fidelity` measured, by sample."""
        self._fidelity, self._seconds, self._is_scored, self._has_class_0 = fidelity.Fidelity(), 0.0, False, False

    def add(
        self,
        numbers: Sequence[int],
        targets: Any,
        outputs: Outputs,
        seconds: float,
        expected: Sequence[Expected] | None = None,
    ) -> None:
        task, self._seconds = self.task, self._seconds + seconds
        if task.has_classes:
            self.classes.add(numbers, outputs)
        if task.data.labelled:
            task.data.check_classes(outputs.logits.size // len(numbers))
        if targets is None and expected is not None:
            targets = gathered([one.target for one in expected])
        if targets is not None and task.metric.rows is not None:
            self.sheet.add(numbers, outputs, targets)
            self._is_scored = True
            self._has_class_0 |= task.metric.name == "top1" and not np.all(targets)
        for sample, (number, one) in enumerate(zip(numbers, expected or (), strict=False)):
            if one.compared:
                self.powers[number] = self._fidelity.powers([x[sample] for x in outputs.compared], one.compared)

    def add_reference(self, numbers: Sequence[int], targets: Any, outputs: Outputs, seconds: float) -> list[Expected]:
        """Score a reference's batch, against itself where there are no labels."""
        expected = self.task.expected(outputs)
        if targets is None and self.task.metric.takes_labels:
            targets = gathered([one.target for one in expected])
        self.add(numbers, targets, outputs, seconds)
        return expected

    def score(self, reference: Reference | None = None) -> Score:
        metric, estimate = self.task.metric, None
        if metric.name == "agreement" and reference is not None and self.classes.is_stuck_beside(reference.classes):
            estimate = Estimate.of_mean(np.zeros(len(self.sheet.rows)))
        elif self._is_scored:
            estimate = self.sheet.estimate()
            if math.isnan(estimate.value) and metric.undefined:
                raise UndefinedScoreError(f"{metric.title} has no value, since {metric.undefined}")
        elif metric.rows is None and self.powers:
            estimate = metric.estimate(self.powers)
        if estimate is None:
            return Score(None, self._seconds, None, metric)
        return Score(finite(estimate.value), self._seconds, estimate.interval(metric.bounds), metric, estimate)

    def as_reference(self, kept: Spool[Expected] | None = None) -> Reference:
        if self._has_class_0 and self.classes.chosen and self.classes.is_like_a_probability:
            raise ModelError(
                "the model's one output stays between 0 and 1, so its sign cannot give the labels; "
                "end the model in its logit or in a sigmoid, or give data without labels"
            )
        return Reference(self.score(), self.classes, self.sheet.rows, kept)

    @property
    def sqnr_db(self) -> float | None:
        return finite(fidelity.sqnr_db(self._summed_powers())) if self.powers else None

    @property
    def r2(self) -> float | None:
        return finite(fidelity.r2(self._summed_powers())) if self.powers else None

    def _summed_powers(self) -> Array:
        return np.asarray(np.sum([self.powers[number] for number in sorted(self.powers)], axis=0))

    def agreement(self, reference: Reference) -> tuple[float | None, str | None]:
        """The share of samples with the reference's class, or why it would mislead."""
        found, expected = self.classes.in_order(), reference.classes.in_order()
        if found is None or expected is None:
            return None, None
        if self.classes.is_stuck_beside(reference.classes):
            return 0.0, None
        agreement = float(np.mean((found == expected) & (expected >= 0)))
        if self.task.metric.counts_samples:
            return agreement, None
        if np.unique(expected, return_counts=True)[1].max() > _MOST_IN_ONE_CLASS * len(expected):
            return None, "nearly all of float's outputs have one class or sign"
        if agreement > _GOOD_SCORE > (self.r2 or 0):
            return None, "the values differ much, and no labels say that only their classes matter"
        return agreement, None
