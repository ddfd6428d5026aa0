"""Which columns can be fitted alone, and whether a line or a curve describes them."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc

from hwsim.arith.arrays import Array
from hwsim.verify.fitting.converter import Converter
from hwsim.verify.fitting.faults import Trends
from hwsim.verify.fitting.likelihood import GAIN, OFFSET, SIGMA, Estimate, maximize, mean_input, straight_start
from hwsim.verify.fitting.reads import Reads

SIGNIFICANCE = 1e-3
LEAST_EFFECT = 0.1
"""To matter, a term must also move the ADC's input by this share of a read's error, RMS."""
LEAST_COLUMN_READS = 30
_REACH = 3
"""In sigmas beyond the outer thresholds."""


@dataclass(frozen=True)
class Candidates:
    """Each unit's best line, and its best curve if the codes allow one."""

    reads: Reads
    line: Estimate
    curve: Estimate | None

    @classmethod
    def of(cls, adc: Converter, reads: Reads, units: int, may_curve: bool) -> "Candidates":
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
        """With whether it is the curve."""
        reads, line, curve = self.reads, self.line, self.curve
        if curve is None:
            return line, False
        inside = reads[adc.holds(reads.ideal, reads.slice)]
        apart = mean_input(adc, inside, curve.values)[0] - mean_input(adc, inside, line.values)[0]
        variance = line.values[inside.unit, SIGMA] ** 2 + adc.step**2 / 12
        matters = inside.count @ apart**2 > LEAST_EFFECT**2 * (inside.count @ variance)
        is_kept = bool(matters) and is_significant(curve, line, 2 * len(np.unique(reads.unit)))
        return curve if is_kept else line, is_kept


def informative_reads(adc: Converter, reads: Reads, pooled: Array, units: int) -> Array:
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
