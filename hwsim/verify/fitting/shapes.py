"""Columns whose codes follow their sums, but in no way that the model allows, as with a stuck bit."""

import numpy as np
from scipy.special import ndtr, ndtri

from hwsim.arith.arrays import Array
from hwsim.verify.fitting.converter import Converter
from hwsim.verify.fitting.likelihood import SIGMA, code_ends, mean_input
from hwsim.verify.fitting.reads import Reads
from hwsim.verify.fitting.scoring import MOST_MISFIT

_FALSE_ALARMS = 1e-3
"""For a whole chip."""
_CLASSES, _BANDS, _RESIDUES, _DRAWS = 5, 8, 32, 2_000_000


def find_misshapen(adc: Converter, reads: Reads, values: Array, informative: Array) -> Array:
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


def _in_bands(adc: Converter, reads: Reads, values: Array) -> tuple[Array, Array]:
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


def _of_codes(adc: Converter, reads: Reads, values: Array) -> tuple[Array, Array]:
    """The same, by the low bits of unclipped codes: a larger sigma hides a stuck one from the bands."""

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
