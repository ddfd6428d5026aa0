"""Maximum likelihood through an ADC's steps and clipping, for many columns at once."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from hwsim.arith.arrays import Array
from hwsim.verify.fitting.reads import Converter, Histogram, run_starts

NAMES = ("gain", "offset", "bow", "bend", "sigma")
GAIN, OFFSET, BOW, BEND, SIGMA = range(5)
GLITCHES = 1e-6
"""The likelihood lets this share of reads give any code, so that one wild read cannot set the noise."""
LEAST_SIGMA = 1e-4
"""The smallest sigma, in ADC steps."""
_MOST_CURVE = 0.25
"""The largest bow or bend, as a share of the ADC's range. More turns the curve back, like a broken column."""
_MOST_ROUNDS, _MOST_HALVINGS, _SETTLED, _FAR = 60, 12, 2e-3, 40


@dataclass(frozen=True)
class Estimate:
    """A row for each unit, of the `NAMES`."""

    values: Array
    errors: Array
    """Standard errors, or NaN where nothing was estimated."""
    log_likelihood: Array


def mean_input(adc: Converter, reads: Histogram, values: Array) -> tuple[Array, Array]:
    """What the ADC sees before noise, and where that lay in its range before the nonlinearity."""
    gain, offset, bow, bend = (values[:, k][reads.unit] for k in range(SIGMA))
    straight = gain * reads.ideal + offset
    u = np.clip(adc.position(straight, reads.slice), -1, 1)
    return straight + (1 - u * u) * (bow + bend * u), u


def code_ends(adc: Converter, reads: Histogram, values: Array) -> tuple[Array, Array]:
    """The edges of each read's code, in standard deviations from the mean input."""
    y, sigma = mean_input(adc, reads, values)[0], np.maximum(values[:, SIGMA], 1e-12 * adc.step)[reads.unit]
    y += 1e-10 * adc.step  # An input that lies on a threshold reaches it.
    low, high = (np.clip((adc.edges[reads.slice, reads.code + k] - y) / sigma, -_FAR, _FAR) for k in (0, 1))
    return low, high


def crosses_one_threshold(reads: Histogram, units: int) -> Array:
    """A unit that crosses one threshold shows only its noise over its gain, so its gain is not estimated."""
    highest, lowest = np.zeros(units, np.int64), np.full(units, np.iinfo(np.int64).max)
    np.maximum.at(highest, reads.unit, reads.code)
    np.minimum.at(lowest, reads.unit, reads.code)
    return np.asarray(highest - lowest == 1)


def straight_start(adc: Converter, reads: Histogram, units: int) -> Array:
    """Least squares, leaning on the reads that were not clipped."""
    weights = np.where((reads.code > 0) & (reads.code < adc.levels - 1), 1, 1e-4)
    n = np.maximum(reads.total(weights, units), 1e-300)
    x, y = reads.ideal, adc.values(reads.code, reads.slice)
    mean_x, mean_y = (reads.total(weights * z, units) / n for z in (x, y))
    dx, dy = x - mean_x[reads.unit], y - mean_y[reads.unit]
    xx, xy, yy = (reads.total(weights * z, units) / n for z in (dx * dx, dx * dy, dy * dy))
    gain = np.where(crosses_one_threshold(reads, units), np.sign(xy), xy / np.maximum(xx, 1e-12))
    sigma = np.sqrt(np.maximum(yy - 2 * gain * xy + gain * gain * xx, adc.step**2 / 4))
    return np.column_stack([gain, mean_y - gain * mean_x, 0 * gain, 0 * gain, sigma])


def maximize(adc: Converter, reads: Histogram, start: Array, is_curved: bool) -> Estimate:
    """Newton's method on 1/sigma and the others over sigma, in which the straight model's likelihood is concave."""
    free = [GAIN, OFFSET, *[BOW, BEND] * is_curved]
    values, errors = start.copy(), np.full(start.shape, np.nan)
    values[:, SIGMA] = np.maximum(values[:, SIGMA], LEAST_SIGMA * adc.step)
    best, active = _log_likelihood(adc, reads, values), reads
    keeps_gain = crosses_one_threshold(reads, len(values))
    most = np.zeros((len(values), 1))
    most[reads.unit, 0] = _MOST_CURVE * (adc.high - adc.low)[reads.slice]
    for _ in range(_MOST_ROUNDS):
        if not len(active):
            break
        units, gradient, information = _derivatives(adc, active, values, free)
        kept = keeps_gain[units]
        gradient[kept, GAIN] = information[kept, GAIN, 1:] = information[kept, 1:, GAIN] = 0
        scale = np.sqrt(np.einsum("uii->ui", information) + 1e-100)
        outer = scale[:, :, None] * scale[:, None, :]
        covariance = np.linalg.inv(information / outer + 1e-10 * np.eye(len(free) + 1)) / outer
        errors[units[:, None], [*free, SIGMA]] = values[units, SIGMA, None] * np.sqrt(np.einsum("uii->ui", covariance))
        steps, before = np.zeros(values.shape), best.copy()
        steps[units[:, None], [*free, SIGMA]] = move = np.einsum("uij,uj->ui", covariance, gradient)
        trying = active[np.isin(active.unit, units[(move * gradient).sum(1) > _SETTLED])]
        for _ in range(_MOST_HALVINGS):
            if not len(trying):
                break
            tried = _moved(values, steps, LEAST_SIGMA * adc.step)
            tried[:, [BOW, BEND]] = np.clip(tried[:, [BOW, BEND]], -most, most)
            found = _log_likelihood(adc, trying, tried)
            is_better = (found > best) & (trying.total(1.0, len(values)) > 0)
            values[is_better], best[is_better] = tried[is_better], found[is_better]
            trying, steps = trying[~is_better[trying.unit]], steps / 2
        active = active[(best - before > _SETTLED / 4)[active.unit]]
    errors[keeps_gain, GAIN] = np.nan
    return _without_needless_noise(adc, reads, Estimate(values, errors, best))


def _moved(values: Array, steps: Array, least_sigma: float) -> Array:
    """Steps are in standard deviations of the noise, and sigma's is the relative change of 1/sigma."""
    steps = steps / np.maximum(np.maximum(-2 * steps[:, SIGMA], steps[:, SIGMA] / 4), 1)[:, None]
    sigma = values[:, SIGMA] / (1 + steps[:, SIGMA])
    moved = values + sigma[:, None] * steps
    moved[:, SIGMA] = np.maximum(sigma, least_sigma)
    return np.asarray(moved)


def _probability(adc: Converter, low: Array, high: Array) -> Array:
    flip = np.where(low > 0, -1, 1)  # The lower tail keeps its digits.
    return np.asarray(np.abs(ndtr(flip * high) - ndtr(flip * low)) + GLITCHES / adc.levels)


def _log_likelihood(adc: Converter, reads: Histogram, values: Array) -> Array:
    return reads.total(np.log(_probability(adc, *code_ends(adc, reads, values))), len(values))


def _derivatives(adc: Converter, reads: Histogram, values: Array, free: list[int]) -> tuple[Array, Array, Array]:
    """For the units that have reads: the gradient, and the observed information."""
    a, b = code_ends(adc, reads, values)
    p = _probability(adc, a, b)
    at_a, at_b = (np.exp(-z * z / 2) / (np.sqrt(2 * np.pi) * p) for z in (a, b))
    by_mean, by_scale = at_a - at_b, b * at_b - a * at_a
    # Information comes from the Gaussian part alone, which keeps it positive where a read may be a glitch.
    share = np.maximum(1 - GLITCHES / adc.levels / p, 1e-12)
    mean_mean = reads.count * (by_mean**2 / share + by_scale)
    mean_scale = reads.count * (by_mean * by_scale / share + a * a * at_a - b * b * at_b)
    scale_scale = reads.count * (by_scale**2 / share + b * b * b * at_b - a * a * a * at_a)

    slopes = [reads.ideal, np.ones(len(reads))]
    if BOW in free:
        u, half = mean_input(adc, reads, values)[1], (adc.high - adc.low)[reads.slice] / 2
        bow, bend = values[reads.unit, BOW], values[reads.unit, BEND]
        chain = 1 + (np.abs(u) < 1) * (bend * (1 - 3 * u * u) - 2 * bow * u) / half
        slopes = [reads.ideal * chain, chain, 1 - u * u, (1 - u * u) * u]

    starts, last = run_starts(reads.unit), len(slopes)
    gradient = np.column_stack([np.add.reduceat(reads.count * x, starts) for x in (*(by_mean * slopes), by_scale)])
    information = np.empty((len(starts), last + 1, last + 1))
    information[:, last, last] = np.abs(np.add.reduceat(scale_scale, starts))
    for i, slope in enumerate(slopes):
        information[:, i, last] = information[:, last, i] = np.add.reduceat(mean_scale * slope, starts)
        for j in range(i + 1):
            information[:, i, j] = information[:, j, i] = np.add.reduceat(mean_mean * slope * slopes[j], starts)
    is_lost = np.add.reduceat(reads.count * share * (np.abs(by_mean) > 0), starts) < 1e-6
    information[is_lost], gradient[is_lost] = 1e-18 * np.eye(last + 1), 0
    return reads.unit[starts], gradient, information


def _without_needless_noise(adc: Converter, reads: Histogram, found: Estimate) -> Estimate:
    """Where a line gives every code, the likelihood is flat around it. The ideal line is then taken, if it is one."""
    values, errors, likelihood = found.values.copy(), found.errors.copy(), found.log_likelihood.copy()
    has_reads = reads.total(1.0, len(values)) > 0
    for line in (found.values * [1, 1, 1, 1, 0], np.broadcast_to([1.0, 0, 0, 0, 0], values.shape)):
        low, high = code_ends(adc, reads, line)
        is_exact = has_reads & (reads.total((low > 0) | (high <= 0), len(values)) == 0)
        values[is_exact], errors[is_exact], likelihood[is_exact] = line[is_exact], np.nan, 0
    return replace(found, values=values, errors=errors, log_likelihood=likelihood)
