"""The mean code at each ideal sum, as it was measured and as the fit has it."""

from typing import Any

import numpy as np
from scipy.special import ndtri

from hwsim.arith.arrays import Array
from hwsim.verify.fitting.chip_fit import ChipFit
from hwsim.verify.fitting.converter import Converter
from hwsim.verify.fitting.likelihood import SIGMA, mean_input
from hwsim.verify.fitting.reads import Reads, run_starts

_MOST_POINTS = 160
_NOISE = ndtri((np.arange(100) + 0.5) / 100)
"""Equally likely draws. Unlike a sum over the codes, their cost does not grow with the ADC's bits."""


def transfer_curves(adc: Converter, fit: ChipFit) -> list[dict[str, Any]]:
    """Of the sound columns: one curve, or one for each weight slice where their ADCs differ."""
    reads = fit.reads[fit.is_sound[fit.reads.unit]] if fit.is_sound.any() else fit.reads
    if adc.is_shared:
        return [{"slice": None} | _curve(adc, reads, fit.model)]
    return [{"slice": k} | _curve(adc, reads[reads.slice == k], fit.model) for k in np.unique(reads.slice).tolist()]


def _curve(adc: Converter, reads: Reads, model: Array) -> dict[str, Any]:
    sums, rank = np.unique(reads.ideal, return_inverse=True)
    point = rank * min(len(sums), _MOST_POINTS) // len(sums)

    def mean(x: Array) -> Array:
        return np.asarray(np.bincount(point, reads.count * x) / np.bincount(point, reads.count))

    measured = mean(reads.code)
    curve = {
        "ideal": mean(reads.ideal),
        "measured": measured,
        "spread": np.sqrt(mean((reads.code - measured[point]) ** 2)),
        "fitted": mean(_mean_codes(adc, reads, model)),
    }
    return {key: np.round(x, 4).tolist() for key, x in curve.items()}


def _mean_codes(adc: Converter, reads: Reads, model: Array) -> Array:
    starts = run_starts(reads.unit, reads.slice, reads.ideal)
    distinct = reads[starts]
    level, sigma = mean_input(adc, distinct, model)[0], model[distinct.unit, SIGMA]
    total = sum(adc.codes(level + sigma * draw, distinct.slice) for draw in _NOISE)
    return np.repeat(total / len(_NOISE), np.diff(starts, append=len(reads)))
