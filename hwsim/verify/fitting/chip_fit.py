"""The fit of one chip under one condition: the simplest model that its reads call for, and its score."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.spec import Spec
from hwsim.spec.arrays import MAX_NUMBERS
from hwsim.verify.fitting.column_fits import (
    IGNORE_THE_SUM,
    LEAST_COLUMN_READS,
    MOST_MISFIT,
    Candidates,
    Fault,
    FitScore,
    Trends,
    find_faults,
    find_misshapen,
    follows_input,
    informative_reads,
    is_significant,
    score,
    with_shared_noise,
)
from hwsim.verify.fitting.likelihood import (
    GAIN,
    NAMES,
    OFFSET,
    SIGMA,
    Estimate,
    code_ends,
    crosses_one_threshold,
    maximize,
    mean_input,
    straight_start,
)
from hwsim.verify.fitting.reads import Converter, Histogram

MOST_ROWS = 2049
"""More sums than this share rows, a quarter of a step apart."""
_LEAST_SPANS = 32
"""A row stands for no more than this part of the sums, however wide a step is."""


def nearest(ascending: Array, x: Array) -> Array:
    return np.searchsorted((ascending[1:] + ascending[:-1]) / 2, x)


def _fill(table: Array, sums: Array) -> Array:
    """Turns counts into probabilities, in place. Returns how far each row is from the read one that it took."""
    total = table.sum(-1)
    read = np.flatnonzero(total)
    source = read[nearest(sums[read], sums)]
    table[:] = table[source] / total[source, None]
    return np.asarray(np.abs(sums[source] - sums))


@dataclass(frozen=True)
class CodeTables:
    sums: Array
    tables: Array
    """The last table is that of the sound columns together."""
    of_unit: Array
    reads_in_a_row: float
    """How many reads the average read's row rests on."""
    borrowers: int
    """Columns with a table of their own that took rows from the others."""

    @classmethod
    def of(cls, adc: Converter, reads: Histogram, has_own: Array, is_sound: Array, is_deaf: Array) -> "CodeTables":
        """A column that was not read at a sum takes its nearest row that was, if that is close or it `is_deaf`.

        Otherwise it takes the row of the sound columns that have its kind of ADC.
        """
        sums = np.unique(reads.ideal)
        if len(sums) > MOST_ROWS:
            stride = max(adc.step / 4, np.ptp(adc.edges[:, 1:-1]) / MOST_ROWS)
            _, bins = np.unique(np.rint(reads.ideal / stride), return_inverse=True)
            sums = np.bincount(bins, reads.count * reads.ideal) / np.bincount(bins, reads.count)
        if (size := len(sums) * adc.levels * (len(has_own) if has_own.any() else 1)) > MAX_NUMBERS:
            raise DataError(
                f"the tables would hold {size:,} numbers, past the limit of {MAX_NUMBERS:,}; drop --tabular"
            )
        has_own = has_own & (reads.total(1.0, len(has_own)) > 0)
        of_unit, rows = np.where(has_own, np.cumsum(has_own) - 1, has_own.sum()), nearest(sums, reads.ideal)
        counts = np.zeros((has_own.sum() + 1, len(sums), adc.levels))
        np.add.at(counts, (of_unit[reads.unit], rows, reads.code), reads.count * has_own[reads.unit])
        np.add.at(counts[-1], (rows, reads.code), reads.count * is_sound[reads.unit])
        totals = counts.sum(-1)
        gaps = np.array([_fill(table, sums) for table in counts])
        slices = reads.slice[np.searchsorted(reads.unit, np.flatnonzero(has_own))]
        close, borrowers = min(adc.step / 2, np.ptp(sums) / _LEAST_SPANS), 0
        for number in np.unique(slices[np.isin(slices, reads.slice[is_sound[reads.unit]])]):
            pooled = np.zeros(counts.shape[1:])
            np.add.at(pooled, (rows, reads.code), reads.count * is_sound[reads.unit] * (reads.slice == number))
            borrows = gaps[:-1] > _fill(pooled, sums) + close
            borrows &= ((slices == number) & ~is_deaf[has_own])[:, None]
            np.copyto(counts[:-1], pooled, where=borrows[..., None])
            borrowers += int(borrows.any(1).sum())
        used = totals[of_unit[is_sound]]
        return cls(sums, counts, of_unit, float((used**2).sum() / used.sum()), borrowers)

    @property
    def is_shared(self) -> bool:
        return len(self.tables) == 1

    def cumulative(self, reads: Histogram) -> tuple[Array, Array]:
        """The probability of a lower code than each read's, and of one no higher."""
        at = self.of_unit[reads.unit], nearest(self.sums, reads.ideal), reads.code
        up_to = self.tables.cumsum(-1)[at]
        return up_to - self.tables[at], up_to


LEAST_READS, LEAST_TABLE_READS = 20, 10
_LEAST_UNCLIPPED = 3
"""A fit needs one read each for gain, offset and sigma."""


def named(values: Array) -> dict[str, float | None]:
    return {name: float(x) if np.isfinite(x) else None for name, x in zip(NAMES, values, strict=True)}


@dataclass(frozen=True)
class ChipFit:
    """Arrays have a row for each column of each macro, of gain, offset, bow, bend and sigma."""

    reads: Histogram
    cols: int
    pooled: Estimate
    """One model for all sound columns, whose sigma takes in their differences."""
    columns: Estimate
    """Each column's own fit, or NaN if it could not be fitted alone."""
    model: Array
    """The parameters that the fitted spec gets."""
    is_sound: Array
    columns_differ: bool
    is_curved: bool
    faults: dict[int, Fault]
    tables: CodeTables | None
    score: FitScore
    follows_input: bool
    correlation: float
    problems: tuple[str, ...]
    """The reasons why the fit is not adequate."""
    notes: tuple[str, ...]

    @property
    def typical(self) -> tuple[Array, Array]:
        """The mean of the sound columns, with its standard errors."""
        if not self.columns_differ:
            return self.pooled.values[0], self.pooled.errors[0]
        own = ~np.isnan(self.columns.values[:, GAIN])
        return self.model[own].mean(0), np.sqrt((self.columns.errors[own] ** 2).sum(0)) / own.sum()

    @property
    def misfit(self) -> float | None:
        """The held-out misfit, or None for a matrix that is kept as a table, of which nothing can be held out."""
        return None if self.tables and not self.reads.is_counted else self.score.misfit

    def place(self, unit: int) -> dict[str, int]:
        return {"macro": unit // self.cols, "column": unit % self.cols}

    def to_dict(self) -> dict[str, Any]:
        def estimate(values: Array, errors: Array) -> dict[str, Any]:
            return named(values) | {"errors": named(errors) if self.reads.is_counted else None}

        own = np.flatnonzero(~np.isnan(self.columns.values[:, GAIN])).tolist()
        return estimate(*self.typical) | {
            "adequate": not self.problems,
            "misfit": self.misfit,
            "misfit_error": self.score.error,
            "correlation": self.correlation,
            "reads": round(self.reads.count.sum()) if self.reads.is_counted else None,
            "nonlinear": self.is_curved,
            "columns_differ": self.columns_differ,
            "pooled": estimate(self.pooled.values[0], self.pooled.errors[0]),
            "columns": [self.place(k) | estimate(self.columns.values[k], self.columns.errors[k]) for k in own],
            "faults": [self.place(unit) | {"kind": kind} for unit, kind in self.faults.items()],
            "problems": list(self.problems),
            "notes": list(self.notes),
        }


def fit_chip(spec: Spec, reads: Histogram, tabular: bool) -> ChipFit:
    adc, units = Converter.of(spec), spec.array.cols * ((spec.macro.count or 1) if reads.names_macros else 1)
    _require_enough(adc, reads)
    faults = find_faults(adc, reads, units)
    is_sound = (reads.total(1.0, units) > 0) & ~np.isin(np.arange(units), list(faults))
    sound = reads[is_sound[reads.unit]]
    follows, correlation = follows_input(adc, sound)
    pooled, is_curved = Candidates.of(adc, together := sound.pooled(), 1, follows).chosen(adc)
    informative = informative_reads(adc, sound, pooled.values[0], units)
    is_own = (informative > 0) & (reads.names_columns and follows)
    is_own &= is_own.sum() > 1

    each = Candidates.of(adc, sound[is_own[sound.unit]], units, bool(is_own.any()))
    if (is_misshapen := find_misshapen(adc, each.reads, (each.curve or each.line).values, informative)).any():
        faults |= dict.fromkeys(np.flatnonzero(is_misshapen).tolist(), "misshapen")
        faults, is_sound, is_own = dict(sorted(faults.items())), is_sound & ~is_misshapen, is_own & ~is_misshapen
        sound, each = reads[is_sound[reads.unit]], each.only(is_own)
        is_own &= is_own.sum() > 1
        follows, correlation = follows_input(adc, sound)
        pooled, is_curved = Candidates.of(adc, together := sound.pooled(), 1, follows).chosen(adc)
    shared, (columns, curves) = np.repeat(pooled.values, units, axis=0), each.chosen(adc)
    differ = False
    if is_own.any():
        rival = maximize(adc, each.reads.pooled(), pooled.values, curves or is_curved)
        differ = is_significant(columns, rival, (is_own.sum() - 1) * (5 if curves else 3))
    is_curved = curves if differ else is_curved

    def assembled(fitted: Estimate) -> Array:
        """Columns without a fit of their own get the mean of those with one."""
        if not differ:
            return np.repeat(fitted.values, units, axis=0)
        return np.where(is_own[:, None], with_shared_noise(fitted, is_own), fitted.values[is_own].mean(0))

    training, held_out = sound.split()
    if differ:
        trial = assembled(maximize(adc, training[is_own[training.unit]], columns.values, is_curved))
    else:
        trial = assembled(maximize(adc, training.pooled(), shared[:1], is_curved))
    position = adc.position(mean_input(adc, held_out, trial)[0], held_out.slice)
    below, up_to = map(ndtr, code_ends(adc, held_out, trial))

    tables, notes = None, _column_notes(reads, is_own, is_sound, differ)
    if follows and crosses_one_threshold(together, 1)[0]:
        notes.append("the codes cross one threshold, which cannot tell gain from noise, so gain is taken to be 1")
    if tabular:
        has_own = (is_own & differ) | (is_sound & (not adc.is_shared))
        is_deaf = np.isin(np.arange(units), [unit for unit, kind in faults.items() if kind in IGNORE_THE_SUM])
        tried = CodeTables.of(adc, training if reads.is_counted else sound, has_own, is_sound, is_deaf)
        below, up_to = tried.cumulative(held_out)
        notes += ["the table is the matrix itself, so nothing was held out"] * (not reads.is_counted)
        tables = CodeTables.of(adc, reads, has_own | np.isin(np.arange(units), list(faults)), is_sound, is_deaf)
        if tables.borrowers:
            notes.append(f"{tables.borrowers} columns were not read near some sums, and take the pooled table's rows")
        if tables.reads_in_a_row < LEAST_TABLE_READS:
            notes.append(f"a row of the table rests on about {tables.reads_in_a_row:.0f} reads, so it is coarse")
    scored = score(held_out, below, up_to, position)

    problems = [f"the codes do not follow the ideal sums: their correlation is {correlation:.2f}"] * (not follows)
    if follows and not scored.is_good:
        advice = "more reads of each sum may help" if tabular else "--tabular assumes no shape"
        problems.append(f"its misfit on held-out reads is {scored.misfit:.2f}, above {MOST_MISFIT:g}; {advice}")
    if len(faults) >= is_sound.sum():
        problems.append(f"{len(faults)} of the {len(faults) + is_sound.sum()} columns that were read are faulty")
    model = assembled(columns if differ else pooled)
    model[list(faults)] = _faulty(adc, reads, units, faults)
    columns = replace(columns, values=np.where(is_own[:, None], columns.values, np.nan))
    found_out = faults, tables, scored, follows, correlation, tuple(problems), tuple(notes)
    return ChipFit(reads, spec.array.cols, pooled, columns, model, is_sound, differ, is_curved, *found_out)


def _require_enough(adc: Converter, reads: Histogram) -> None:
    if reads.count.sum() < LEAST_READS or np.ptp(reads.ideal) == 0:
        found = f"{reads.count.sum():.0f} at {len(np.unique(reads.ideal))}"
        raise DataError(f"a fit needs {LEAST_READS} reads or more, at two ideal sums or more, and there are {found}")
    is_clipped = ~adc.holds(reads.ideal, reads.slice) & (reads.code == adc.codes(reads.ideal, reads.slice))
    if reads.count[~is_clipped].sum() < _LEAST_UNCLIPPED:
        raise DataError(
            "the reads are clipped, so gain, offset and sigma cannot be estimated; "
            f"log sums within the ADC's range, from {adc.low.min():g} to {adc.high.max():g}"
        )


def _faulty(adc: Converter, reads: Histogram, units: int, faults: dict[int, Fault]) -> Array:
    """A line and noise, fitted to each. One that never moves gets no gain, and an offset well inside its code."""
    own = reads[np.isin(reads.unit, list(faults))]
    trends, rows = Trends(adc, own, units), list(faults)
    start = straight_start(adc, own, units)
    start[:, GAIN], start[:, OFFSET] = 0, trends.level * adc.step
    start[:, SIGMA] = np.sqrt(trends.given + 0.25) * adc.step
    values = maximize(adc, own, start, is_curved=False).values
    values[[unit for unit in rows if faults[unit] in IGNORE_THE_SUM], GAIN] = 0
    return np.asarray(np.where(trends.given[:, None] < 1e-9, start * [0, 1, 0, 0, 0], values)[rows])


def _column_notes(reads: Histogram, is_own: Array, is_sound: Array, differ: bool) -> list[str]:
    if not reads.names_columns:
        return ["the data names no columns, so sigma takes in their differences"]
    if not is_own.any():
        return [f"columns were not fitted alone, which takes {LEAST_COLUMN_READS} reads each around a threshold"]
    rest = int((is_sound & ~is_own).sum() + (reads.total(1.0, len(is_own)) == 0).sum())
    notes = [f"{rest} columns have too few reads within the ADC's range, or none, and get the others' mean"] * bool(
        rest
    )
    return notes + ["the columns do not differ significantly, so they share one model"] * (not differ)
