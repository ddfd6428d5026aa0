"""The usual error figures of an approximate unit, over uniformly distributed codes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.verify.equivalence.miter import Miter, Stimulus, is_finite
from hwsim.verify.equivalence.stimuli import Stimuli, all_vectors, combinations
from hwsim.verify.vectors.recipes import Dice
from hwsim.verify.vectors.signals import Signal

_TILE, _TILES_A_BATCH = 64, 64
"""The sums of one matrix product share their operands, so a sample is made of many small ones."""


@dataclass(frozen=True)
class ErrorStatistics:
    """The error is the first side's value less the second's, after one step on uniform, finite operand codes."""

    start: str
    """Where the accumulator starts: `zero` or `uniform`."""
    is_exhaustive: bool
    sums: int
    not_finite: int
    """Sums that gave an infinity or a NaN on either side. They count towards `error_rate` alone."""
    error_rate: float
    mean_error: float
    mean_absolute: float
    worst_case: float
    mean_relative: float
    """The mean of |error / second side's value|, where that value is not zero."""


def error_statistics(stimuli: Stimuli) -> list[ErrorStatistics]:
    """A step from zero shows the multiplier's errors, and one from a uniform start adds the adder's."""
    miter, dice, step = stimuli.miter, Dice("pe errors", stimuli.seed), stimuli.step
    a, b = (replace(codes, accepts=is_finite) for codes in (miter.a, miter.b))
    sums, zero = stimuli.sums // 4 // step, miter.starts.zero

    def sampled() -> Iterator[Stimulus]:
        tiles = max(sums // _TILE**2, 1)
        for g in np.diff([*range(0, tiles, _TILES_A_BATCH), tiles]).tolist():
            yield Stimulus(a.uniform(dice, g, _TILE, step), b.uniform(dice, g, step, _TILE), zero[None, None])

    def listed(repeats: int) -> Iterator[Stimulus]:
        return combinations(all_vectors(a, step), all_vectors(b, step), np.repeat(zero, repeats))

    is_listed, repeats = stimuli.can_list(step), sums >> step * (a.bits + b.bits)
    found = [_measured(miter, "zero", is_listed, listed(1) if is_listed else sampled())]
    if miter.takes_start:
        operands = listed(repeats) if is_listed and repeats else sampled()
        started = (x._replace(start=_uniform_starts(miter, dice, *x.a.shape[:2], x.b.shape[2])) for x in operands)
        found.append(_measured(miter, "uniform", False, started))
    return found


def _uniform_starts(miter: Miter, dice: Dice, *shape: int) -> Array:
    """Fixed point keeps to the middle half of its range, since one wrapped sum would outweigh all other errors."""
    starts = miter.starts
    if starts.format is not None:
        return replace(starts, accepts=is_finite).uniform(dice, *shape)
    return starts.masked(starts.word.stored(starts.uniform(dice, *shape)) >> 1)


def _errors(first: Signal, second: Signal, expected: Array) -> Array:
    with np.errstate(invalid="ignore"):
        errors = np.asarray(first.values - expected)
    if first.word.bits <= 53:
        return errors
    # float64 has lost the values' low bits, and int64 holds every difference that is small enough to need them.
    exact = np.ldexp(first.stored.astype(np.int64) - second.stored.astype(np.int64), -first.word.fraction_bits)
    return np.where(np.abs(errors) < 2.0 ** (62 - first.word.fraction_bits), exact, errors)


def _measured(miter: Miter, start: str, is_exhaustive: bool, stimuli: Iterable[Stimulus]) -> ErrorStatistics:
    sums = wrong = finite = nonzero = 0
    total = absolute = relative = worst = 0.0
    for stimulus in stimuli:
        first, second = miter.results(stimulus)
        errors = _errors(first, second, expected := second.values)
        sums, wrong = sums + errors.size, wrong + int(np.count_nonzero(miter.differing(first, second)[0]))
        errors, expected = errors[is_number := np.isfinite(errors)], expected[is_number]
        ratios = np.abs(errors[expected != 0] / expected[expected != 0])
        finite, nonzero = finite + errors.size, nonzero + ratios.size
        total, absolute, relative = total + errors.sum(), absolute + np.abs(errors).sum(), relative + ratios.sum()
        worst = max(worst, float(np.abs(errors).max(initial=0)))
    means = float(total / max(finite, 1)), float(absolute / max(finite, 1))
    return ErrorStatistics(
        start, is_exhaustive, sums, sums - finite, wrong / sums, *means, worst, float(relative / max(nonzero, 1))
    )
