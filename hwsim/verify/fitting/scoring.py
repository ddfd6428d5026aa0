"""How well a model explains reads that it was not fitted on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.verify.fitting.reads import Reads, run_starts

MOST_MISFIT = 0.1
_CLASSES, _BANDS, _LEAST_IN_A_BAND, _LEAST_SCORED = 10, (1, 6, 32), 50, 5


class Score(NamedTuple):
    misfit: float
    """The share of reads that would have to move to another tenth of their predicted distribution, beyond chance."""
    error: float
    """Its standard error, if the model is right."""

    @property
    def is_good(self) -> bool:
        return self.misfit <= MOST_MISFIT + 3 * self.error


def score(reads: Reads, below: Array, up_to: Array, position: Array) -> Score:
    """`below` and `up_to` are the model's probabilities of a lower code than each read's, and of one no higher.

    A right model spreads reads evenly over that probability, at every input. Reads beyond the ADC's range are scored
    apart: nearly any model gets them right, and they would hide a misfit within it.
    """
    order, scores = np.argsort(position, kind="stable"), [Score(0.0, 0.0)]
    inside, outside = order[np.abs(position[order]) <= 1], order[np.abs(position[order]) > 1]
    for rows in (inside, outside):
        if (count := reads.count[rows].sum()) >= _LEAST_SCORED:
            weight = count / max(count, reads.count[inside].sum())  # A few reads beyond the range count for little.
            found = _scores(reads[rows], below[rows], up_to[rows], position[rows])
            scores += [Score(float(weight * x.misfit), float(weight * x.error)) for x in found]
    return max(scores, key=lambda x: (not x.is_good, x.misfit))


def _scores(reads: Reads, below: Array, up_to: Array, position: Array) -> Iterator[Score]:
    """In bands of the input: wide ones show a wrong shape through little data, and narrow ones a wrong mean."""
    count, total, width = reads.count, float(reads.count.sum()), np.maximum(up_to - below, 1e-12)
    edges = np.arange(_CLASSES + 1)[:, None] / _CLASSES
    shares = np.diff(np.clip((edges - np.minimum(below, 1 - width)) / width, 0, 1), axis=0)
    firsts = run_starts(position)  # Reads of one input stay together, since they are in the order of their codes.
    for bands in {max(min(most, total // _LEAST_IN_A_BAND), 1) for most in _BANDS}:
        starts = firsts[run_starts((np.cumsum(count) - count)[firsts] * bands // total)]
        sizes = np.add.reduceat(count, starts)
        mean, square = (np.add.reduceat(count * x, starts, axis=1) / sizes for x in (shares, shares * shares))
        noise = np.maximum(square - mean * mean, 0) / np.maximum(sizes - 1, 1) * reads.is_counted
        beyond_chance = (np.abs(mean - 1 / _CLASSES) - np.sqrt(2 / np.pi * noise)).sum(0) @ sizes
        # Classes within a band move together, so their errors are added, and not their variances.
        error = np.sqrt((1 - 2 / np.pi) * noise @ sizes**2).sum()
        yield Score(max(float(beyond_chance), 0.0) / (2 * total), float(error) / (2 * total))
