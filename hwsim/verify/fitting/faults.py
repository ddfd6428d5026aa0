"""Columns whose codes do not follow their sums."""

from dataclasses import replace
from typing import Literal

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.verify.fitting.converter import Converter
from hwsim.verify.fitting.reads import Reads

Fault = Literal["dead", "stuck", "scrambled", "misshapen"]
IGNORE_THE_SUM = ("dead", "stuck")
LEAST_CORRELATION = 0.3
_SCATTER = 4
"""A column is scrambled if its codes lie so many times as far from their line as the median column's."""


class Trends:
    """For each unit, how the levels read go with those of a perfect ADC. Variances are in squared steps."""

    def __init__(self, adc: Converter, reads: Reads, units: int) -> None:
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


def follows_input(adc: Converter, reads: Reads) -> tuple[bool, float]:
    """With the correlation."""
    trend = Trends(adc, replace(reads, unit=0 * reads.unit), 1)
    return bool(trend.correlation[0] >= LEAST_CORRELATION and trend.z_above(0)[0] > 3), float(trend.correlation[0])


def find_faults(adc: Converter, reads: Reads, units: int) -> dict[int, Fault]:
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
