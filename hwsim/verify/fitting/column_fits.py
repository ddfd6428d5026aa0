"""Judging columns: which are faulty, which can be fitted alone, and how well a line or a curve explains them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtr, ndtri

from hwsim.arith.arrays import Array
from hwsim.verify.fitting.likelihood import (
    GAIN,
    OFFSET,
    SIGMA,
    Estimate,
    code_ends,
    maximize,
    mean_input,
    straight_start,
)
from hwsim.verify.fitting.reads import Converter, Histogram, run_starts

SIGNIFICANCE = 1e-3
LEAST_EFFECT = 0.1
"""To matter, a term must also move the ADC's input by this share of a read's error, RMS."""
LEAST_COLUMN_READS = 30
_REACH = 3
"""A read is informative up to this many sigmas beyond the outer thresholds."""


@dataclass(frozen=True)
class Candidates:
    """Each unit's best line, and its best curve if the codes allow one."""

    reads: Histogram
    line: Estimate
    curve: Estimate | None

    @classmethod
    def of(cls, adc: Converter, reads: Histogram, units: int, may_curve: bool) -> "Candidates":
        line = maximize(adc, reads, straight_start(adc, reads, units), is_curved=False)
        if not may_curve or np.ptp(reads.code) < 4:  # A curve has four parameters, and needs as many thresholds.
            return cls(reads, line, None)
        return cls(reads, line, maximize(adc, reads, line.values, is_curved=True))

    def only(self, is_kept: Array) -> "Candidates":
        """Units are fitted apart, so the others' fits stand."""

        def kept(found: Estimate) -> Estimate:
            return replace(found, log_likelihood=found.log_likelihood * is_kept)

        return Candidates(self.reads[is_kept[self.reads.unit]], kept(self.line), self.curve and kept(self.curve))

    def chosen(self, adc: Converter) -> tuple[Estimate, bool]:
        """Return the estimate that the reads call for, and whether it is the curve."""
        reads, line, curve = self.reads, self.line, self.curve
        if curve is None:
            return line, False
        inside = reads[adc.holds(reads.ideal, reads.slice)]
        apart = mean_input(adc, inside, curve.values)[0] - mean_input(adc, inside, line.values)[0]
        variance = line.values[inside.unit, SIGMA] ** 2 + adc.step**2 / 12
        matters = inside.count @ apart**2 > LEAST_EFFECT**2 * (inside.count @ variance)
        is_kept = bool(matters) and is_significant(curve, line, 2 * len(np.unique(reads.unit)))
        return curve if is_kept else line, is_kept


def informative_reads(adc: Converter, reads: Histogram, pooled: Array, units: int) -> Array:
    """Each unit's reads that need not clip, or 0 if they are too few to fit it alone, or cross no threshold.

    A comparator's range is narrower than its noise, so those that the `pooled` line brings near a threshold count too.
    """
    y, reach = pooled[GAIN] * reads.ideal + pooled[OFFSET], _REACH * pooled[SIGMA]
    is_near = (y >= adc.edges[reads.slice, 1] - reach) & (y <= adc.edges[reads.slice, -2] + reach)
    counts = np.zeros(units)
    for some in (reads[adc.holds(reads.ideal, reads.slice)], replace(reads, ideal=y)[is_near]):
        trends = Trends(adc, some, units)
        counts = np.where(counts > 0, counts, trends.reads * (trends.reads >= LEAST_COLUMN_READS) * trends.is_exercised)
    return counts


def is_significant(richer: Estimate, simpler: Estimate, more_parameters: int) -> bool:
    """The likelihood-ratio test."""
    gained = richer.log_likelihood.sum() - simpler.log_likelihood.sum()
    return bool(chdtrc(more_parameters, max(2 * gained, 0)) < SIGNIFICANCE)


def with_shared_noise(columns: Estimate, is_own: Array) -> Array:
    """Sigmas that differ only by chance, by Cochran's Q, are replaced by their RMS."""
    values, sigma, error = columns.values.copy(), columns.values[is_own, SIGMA], columns.errors[is_own, SIGMA]
    common = np.sqrt(np.mean(sigma**2))
    if sigma.all() and chdtrc(len(sigma) - 1, ((np.log(sigma / common) * sigma / error) ** 2).sum()) >= SIGNIFICANCE:
        values[:, SIGMA] = common
    return values


Fault = Literal["dead", "stuck", "scrambled", "misshapen"]
IGNORE_THE_SUM = ("dead", "stuck")
LEAST_CORRELATION = 0.3
_SCATTER = 4
"""A column is scrambled if its codes lie so many times as far from their line as the median column's."""


class Trends:
    """For each unit, how the levels read go with those of a perfect ADC. Variances are in squared steps."""

    def __init__(self, adc: Converter, reads: Histogram, units: int) -> None:
        self.reads = reads.total(1.0, units)
        n = np.maximum(self.reads, 1e-300)
        x = np.clip(reads.ideal, adc.low[reads.slice], adc.high[reads.slice]) / adc.step
        y = adc.values(reads.code, reads.slice) / adc.step
        self.level = reads.total(y, units) / n
        dx, dy = x - (reads.total(x, units) / n)[reads.unit], y - self.level[reads.unit]
        asked, self.given, shared = (reads.total(z, units) / n for z in (dx * dx, dy * dy, dx * dy))
        perfect = adc.codes(reads.ideal, reads.slice)
        self.is_exercised = (
            reads.total((perfect - (reads.total(perfect, units) / n)[reads.unit]) ** 2, units) > 0.15 * n
        )
        """Whether a perfect ADC's codes would vary enough to judge it by."""
        self.correlation = np.clip(shared / np.sqrt(np.maximum(asked * self.given, 1e-12)), -1 + 1e-9, 1 - 1e-9)
        self.scatter = self.given * (1 - self.correlation**2)

    def z_above(self, correlation: float) -> Array:
        """Fisher's test."""
        return np.asarray((np.arctanh(self.correlation) - np.arctanh(correlation)) * np.sqrt(np.abs(self.reads - 3)))


def follows_input(adc: Converter, reads: Histogram) -> tuple[bool, float]:
    """Return whether the codes follow the ideal sums, and their correlation."""
    trend = Trends(adc, replace(reads, unit=0 * reads.unit), 1)
    return bool(trend.correlation[0] >= LEAST_CORRELATION and trend.z_above(0)[0] > 3), float(trend.correlation[0])


def find_faults(adc: Converter, reads: Histogram, units: int) -> dict[int, Fault]:
    """Columns are judged against the best tenth, so that a noisy chip is not taken for a broken one."""
    trends = Trends(adc, reads, units)
    is_tried = (trends.reads >= 8) & trends.is_exercised
    if is_tried.sum() < 2 or (good := np.quantile(trends.correlation[is_tried], 0.9)) < LEAST_CORRELATION:
        return {}
    is_constant = trends.given < 1e-9
    is_deaf = is_tried & (trends.correlation < good / 2) & ((trends.z_above(good) < -5) | is_constant)
    usual = np.median(trends.scatter[is_tried & ~is_deaf])
    is_wild = is_tried & (trends.reads >= 30) & (trends.scatter > max(_SCATTER**2 * usual, 1))
    faults: dict[int, Fault] = {}
    for unit in np.flatnonzero(is_deaf | is_wild).tolist():
        own_slice = reads.slice[np.searchsorted(reads.unit, [unit])]
        zero = adc.values(adc.codes(np.zeros(1), own_slice), own_slice)[0] / adc.step
        if not is_deaf[unit] or trends.given[unit] > 4 * usual + 0.5:
            faults[unit] = "scrambled"
        else:
            faults[unit] = "dead" if abs(trends.level[unit] - zero) <= 0.5 + np.sqrt(trends.given[unit]) else "stuck"
    return faults


MOST_MISFIT = 0.1
_SCORE_CLASSES, _SCORE_BANDS, _LEAST_IN_A_BAND, _LEAST_SCORED = 10, (1, 6, 32), 50, 5


class FitScore(NamedTuple):
    misfit: float
    """The share of reads that would have to move to another tenth of their predicted distribution, beyond chance."""
    error: float
    """The misfit's standard error, if the model is right."""

    @property
    def is_good(self) -> bool:
        return self.misfit <= MOST_MISFIT + 3 * self.error


def score(reads: Histogram, below: Array, up_to: Array, position: Array) -> FitScore:
    """Score a model by its probabilities of a code `below` each read's, and of one `up_to` it.

    A right model spreads reads evenly over that probability, at every input. Reads beyond the ADC's range are scored
    apart: nearly any model gets them right, and they would hide a misfit within it.
    """
    order, scores = np.argsort(position, kind="stable"), [FitScore(0.0, 0.0)]
    inside, outside = order[np.abs(position[order]) <= 1], order[np.abs(position[order]) > 1]
    for rows in (inside, outside):
        if (count := reads.count[rows].sum()) >= _LEAST_SCORED:
            weight = count / max(count, reads.count[inside].sum())  # A few reads beyond the range count for little.
            found = _scores(reads[rows], below[rows], up_to[rows], position[rows])
            scores += [FitScore(float(weight * x.misfit), float(weight * x.error)) for x in found]
    return max(scores, key=lambda x: (not x.is_good, x.misfit))


def _scores(reads: Histogram, below: Array, up_to: Array, position: Array) -> Iterator[FitScore]:
    """Score bands of the input. Wide ones show a wrong shape through little data, and narrow ones a wrong mean."""
    count, total, width = reads.count, float(reads.count.sum()), np.maximum(up_to - below, 1e-12)
    edges = np.arange(_SCORE_CLASSES + 1)[:, None] / _SCORE_CLASSES
    shares = np.diff(np.clip((edges - np.minimum(below, 1 - width)) / width, 0, 1), axis=0)
    firsts = run_starts(position)  # Reads of one input stay together, since they are in the order of their codes.
    for bands in {max(min(most, total // _LEAST_IN_A_BAND), 1) for most in _SCORE_BANDS}:
        starts = firsts[run_starts((np.cumsum(count) - count)[firsts] * bands // total)]
        sizes = np.add.reduceat(count, starts)
        mean, square = (np.add.reduceat(count * x, starts, axis=1) / sizes for x in (shares, shares * shares))
        noise = np.maximum(square - mean * mean, 0) / np.maximum(sizes - 1, 1) * reads.is_counted
        beyond_chance = (np.abs(mean - 1 / _SCORE_CLASSES) - np.sqrt(2 / np.pi * noise)).sum(0) @ sizes
        # Classes within a band move together, so their errors are added, and not their variances.
        error = np.sqrt((1 - 2 / np.pi) * noise @ sizes**2).sum()
        yield FitScore(max(float(beyond_chance), 0.0) / (2 * total), float(error) / (2 * total))


_FALSE_ALARMS = 1e-3
"""The chance that any sound column of a chip is called misshapen."""
_CLASSES, _BANDS, _RESIDUES, _DRAWS = 5, 8, 32, 2_000_000


def find_misshapen(adc: Converter, reads: Histogram, values: Array, informative: Array) -> Array:
    """Whether each unit misfits its own `values` by more than the median one does, and by more than chance.

    Misfits are shares of its `informative` reads, so that clipped ones hide nothing.
    """
    found, tried = np.zeros(len(values), bool), np.unique(reads.unit)
    if len(tried) < 2:
        return found
    measures = _in_bands(adc, reads, values), _of_codes(adc, reads, values)
    z = -ndtri(_FALSE_ALARMS / (len(measures) * len(tried)))
    for apart, variance in measures:
        twice = 2 * informative[tried]
        misfit = (np.abs(apart) - np.sqrt(2 / np.pi * variance))[tried].sum((1, 2)) / twice
        # Classes move together, so their errors are added, and not their variances.
        error = np.sqrt((1 - 2 / np.pi) * variance[tried].sum(1)).sum(1) / twice
        usual = np.quantile(misfit, 0.5, method="lower")
        # Cell errors make reads err alike, so columns can scatter by more than sampling says.
        error = np.maximum(error, 1.4826 * np.quantile(np.abs(misfit - usual), 0.5, method="lower"))
        found[tried] |= misfit - max(usual, 0) > np.maximum(MOST_MISFIT, MOST_MISFIT / 2 + z * error)
    return found


def _in_bands(adc: Converter, reads: Histogram, values: Array) -> tuple[Array, Array]:
    """Reads beyond their share, and the variance of that: by unit, band of the sum and fifth of the prediction."""
    below, up_to = map(ndtr, code_ends(adc, reads, values))
    width = np.maximum(up_to - below, 1e-12)
    below = np.minimum(below, 1 - width)
    band = np.clip(np.floor((adc.position(reads.ideal, reads.slice) + 1) * _BANDS / 2) + 1, 0, _BANDS + 1)
    at, shape = reads.unit * (_BANDS + 2) + band.astype(np.int64), (len(values), _BANDS + 2, _CLASSES)
    apart, variance = np.empty((2, shape[0] * shape[1], _CLASSES))
    sizes, before = np.bincount(at, reads.count, len(apart)), np.zeros(len(reads))
    for k in range(_CLASSES):
        reached = np.clip(((k + 1) / _CLASSES - below) / width, 0, 1)
        excess, before = reached - before - 1 / _CLASSES, reached
        apart[:, k], variance[:, k] = (np.bincount(at, reads.count * x, len(apart)) for x in (excess, excess**2))
    variance -= apart**2 / np.maximum(sizes, 2)[:, None]
    return apart.reshape(shape), np.maximum(variance, 0).reshape(shape)


def _of_codes(adc: Converter, reads: Histogram, values: Array) -> tuple[Array, Array]:
    """Like `_in_bands`, by the low bits of unclipped codes, since a larger sigma hides a stuck bit from the bands."""

    def counted(codes: Array) -> Array:
        count = reads.count * ((codes > 0) & (codes < adc.levels - 1))
        return np.bincount(reads.unit * _RESIDUES + codes % _RESIDUES, count, len(values) * _RESIDUES)

    # Stratified draws cost the same however many codes the noise spans.
    y, sigma = mean_input(adc, reads, values)[0] + 1e-10 * adc.step, values[reads.unit, SIGMA]
    strata, within = int(np.clip(_DRAWS // len(reads), 4, 32)), np.random.default_rng(0).uniform(1e-9, 1, len(reads))
    draws = (adc.codes(y + sigma * ndtri((k + within) / strata), reads.slice) for k in range(strata))
    expected = np.sum([counted(codes) for codes in draws], axis=0) / strata
    shape = len(values), _RESIDUES, 1
    return (counted(reads.code) - expected).reshape(shape), expected.reshape(shape)
