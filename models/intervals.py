"""How far a score on some samples may lie from the score on all data like them."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from hwsim.arith.arrays import Array

CONFIDENCE = 0.95
FOLDS = 20
_Z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)

Interval = tuple[float, float]


def folds_of(numbers: Sequence[int]) -> Array:
    return np.asarray(np.remainder(numbers, FOLDS))


def t_interval(centre: float, error: float, count: int) -> Interval:
    """Student's interval, from the standard error of `count` observations."""
    reach = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * error
    return centre - reach, centre + reach


def clipped(interval: Interval, bounds: Interval) -> Interval:
    return max(interval[0], bounds[0]), min(interval[1], bounds[1])


@dataclass(frozen=True, eq=False)
class Estimate:
    """A score, and its values on the same data with one part left out at a time: the jackknife."""

    value: float
    left_out: Array
    each: Array | None = None
    """Each sample's own score, if `value` is their mean."""

    @classmethod
    def of_mean(cls, each: Array) -> "Estimate":
        """On a mean, leaving out single samples gives Student's interval."""
        with np.errstate(all="ignore"):
            return cls(float(each.mean()), (each.sum() - each) / (len(each) - 1), each)

    @classmethod
    def of_folds(cls, numbers: Sequence[int], score: Callable[[Array], float]) -> "Estimate":
        """`score` takes a mask of the samples that count."""
        folds = folds_of(numbers)
        others = [folds != fold for fold in np.unique(folds)]
        return cls(score(folds >= 0), np.array([score(kept) for kept in others if kept.any()]))

    @property
    def rights(self) -> Array | None:
        """Which samples are right, if each is either right or wrong."""
        return self.each == 1 if self.each is not None and np.isin(self.each, (0, 1)).all() else None

    def interval(self, bounds: Interval = (-math.inf, math.inf)) -> Interval | None:
        if self.rights is not None:
            return _wilson(self.value, len(self.rights))
        found = _jackknife(self.value, self.left_out)
        return found and clipped(found, bounds)

    def interval_of_difference(self, other: "Estimate") -> Interval | None:
        """The interval of this score minus another on the same samples, where what is hard for both cancels."""
        if (mine := self.rights) is not None and (theirs := other.rights) is not None:
            return _bonett_price(int(np.sum(mine & ~theirs)), int(np.sum(theirs & ~mine)), len(mine))
        with np.errstate(invalid="ignore"):
            return _jackknife(self.value - other.value, self.left_out - other.left_out)


def _jackknife(value: float, left_out: Array) -> Interval | None:
    """Parts that all give one value show no spread, which is no proof that there is none."""
    if (count := len(left_out)) < 2 or not np.isfinite([value, *left_out]).all() or not np.ptp(left_out):
        return None
    return t_interval(value, math.sqrt((count - 1) * left_out.var()), count)


def _wilson(share: float, count: int) -> Interval:
    pull = _Z**2 / count
    centre, reach = share + pull / 2, math.sqrt(pull * (share * (1 - share) + pull / 4))
    return clipped(((centre - reach) / (1 + pull), (centre + reach) / (1 + pull)), (0, 1))


def _bonett_price(gained: int, lost: int, count: int) -> Interval:
    """Paired shares, by Bonett and Price (2012). It has a width even where no sample differs."""
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    reach = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return clipped((up - down - reach, up - down + reach), (-1, 1))
