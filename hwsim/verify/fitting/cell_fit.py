"""The change of a cell's conductance since programming, by level and time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.spec import Spec
from hwsim.verify.fitting.adc_fit import rounded
from hwsim.verify.fitting.reads import flattened, require_analog

LEAST_READS = 30
"""A level with fewer at a typical time joins its neighbour."""
MOST_TIMES, MOST_LEVELS, BINS = 32, 256, 32
_TIME_GAP, _WIDEST_TIME = 0.1, 0.5
"""Both spans are in decades."""
_EARLIEST_DATE = 1e9
"""As Unix time, this is in 2001. As an age, it is 32 years."""


@dataclass(frozen=True)
class CellFit:
    """A fitted table of cells, in µS and seconds. Matrices are times by levels."""

    start: Spec
    source: str
    levels: Array
    times: Array
    shifts: Array
    spreads: Array
    counts: Array
    beyond_3_sigma: float
    """The share of reads beyond 3σ; a Gaussian has 0.0027."""
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name).tolist() for name in ("levels", "times", "shifts", "spreads", "counts")}
        rest = {"beyond_3_sigma": self.beyond_3_sigma, "notes": list(self.notes), "start_spec": self.start.to_dict()}
        return arrays | rest

    @property
    def spec(self) -> Spec:
        """The table takes the place of the device model and of every other random error of a cell."""
        cells = {f"table_{name}": getattr(self, name) for name in ("levels", "times", "shifts", "spreads")}
        switches = {"model": "table", "drift": 1, "programming_error": 0, "flicker_noise": 0, "mismatch": 0}
        time = float(np.clip(self.start.cells.time, *self.times[[0, -1]]))
        words = {
            "name": f"{self.start.name.removesuffix('-fitted')}-fitted",
            "description": f"{self.start.name}, with measured changes of conductance",
            "evidence": f"Cells fitted to {self.counts.sum():,} reads in {self.source}, as Gaussians, with "
            f"{self.beyond_3_sigma:.1%} of them beyond 3σ; the rest is that of {self.start.name}",
        }
        return self.start.updated({"cells": cells | switches | {"time": time}} | words)


def fit_cells(spec: Spec, columns: Mapping[str, ArrayLike], source: str = "arrays") -> CellFit:
    """Fit `time`, `conductance`, and one of `target`, `first` and `cell`. `level` may group the cells."""
    require_analog(spec)
    given = flattened(columns)
    for name in given.keys() - {"cell", "level"}:
        if not np.isfinite(given[name]).all():
            raise DataError(f"{source}: a {name} is not a finite number")
    time, now, notes = given["time"].astype(np.float64), given["conductance"], []
    if (time < 0).any():
        raise DataError(f"{source}: a time is {time.min():g}, but times count from programming")
    if time.size and time.min() > _EARLIEST_DATE:
        raise DataError(f"{source}: times from {time.min():.0f} s on are dates; subtract the time of programming")
    is_later = time > 0
    if "target" in given:
        before = given["target"]
        notes += ["reads at time 0 were left out, since the table is in log time"] * (not is_later.all())
    elif "first" in given:
        before = given["first"]
    else:
        order = np.argsort(time, kind="stable")
        first = order[np.unique(given["cell"][order], return_index=True)[1]]
        own = first[np.unique(given["cell"], return_inverse=True)[1]]
        before, is_later = now[own], time > time[own]
    if "target" not in given:
        notes.append("changes count from each cell's first read, so they leave out the error of programming it")
    if is_later.sum() < LEAST_READS:
        raise DataError(f"{source} has {is_later.sum()} reads after the first, and a fit needs {LEAST_READS}")

    before, change, time = before[is_later], (now - before)[is_later], time[is_later]
    when = _time_groups(time)
    level = _level_groups(before, given["level"][is_later] if "level" in given else None, when.max() + 1)
    levels = rounded(np.maximum(np.bincount(level, before) / np.bincount(level), 0))
    times = np.array([float(f"{np.median(time[when == k]):.6g}") for k in range(when.max() + 1)])
    shape, at = (len(times), len(levels)), when * len(levels) + level
    counts: Array = np.bincount(at, minlength=np.prod(shape))
    shifts: Array = np.bincount(at, change, len(counts)) / np.maximum(counts, 1)
    spreads = np.sqrt(np.bincount(at, (change - shifts[at]) ** 2, len(counts)) / np.maximum(counts - 1, 1))
    beyond = float(np.mean(np.abs(change - shifts[at]) > 3 * spreads[at]))

    counts, shifts, spreads = (x.reshape(shape) for x in (counts, shifts, spreads))
    is_known = counts >= LEAST_READS // 3
    if not is_known.any(1).all():
        raise DataError(f"{source}: no level has {LEAST_READS // 3} reads near {times[is_known.any(1).argmin()]:g} s")
    for table in (shifts, spreads):
        table[:] = [np.interp(levels, levels[known], row[known]) for row, known in zip(table, is_known, strict=True)]
    if not is_known.all():
        notes.append(f"{(~is_known).sum()} entries have too few reads, and come from the levels beside them")
    if beyond > 0.01:
        notes.append(f"{beyond:.1%} of the changes lie beyond 3σ, against 0.3% of the Gaussian ones that a run draws")
    if not spec.cells.g_max / 10 <= levels[-1] <= 10 * spec.cells.g_max:
        raise DataError(
            f"{source}: levels reach {levels[-1]:.3g} µS, but cells.g_max is {spec.cells.g_max:g}; "
            "check the unit, or give the chip's as --set cells.g_max=MICROSIEMENS"
        )
    if levels[-1] < spec.cells.g_max / 2:
        notes.append(f"no cell was read from {levels[-1]:.3g} µS up to cells.g_max, which is {spec.cells.g_max:g}")
    if not times[0] <= spec.cells.time <= times[-1]:
        notes.append(f"the spec's cells.time is the nearest that was measured, in place of {spec.cells.time:g} s")
    return CellFit(spec, source, levels, times, rounded(shifts), rounded(spreads), counts, beyond, tuple(notes))


def _time_groups(time: Array) -> Array:
    """Few times stand for themselves. Many are clock readings, and are cut at their gaps in log time."""
    decades, found = np.unique(np.log10(time), return_inverse=True)
    if len(decades) <= MOST_TIMES and np.diff(decades).min(initial=1) > 0.01:
        return np.asarray(found)
    burst = np.r_[0, np.cumsum(np.diff(decades) > _TIME_GAP)]
    part = (decades - decades[np.searchsorted(burst, burst)]) // _WIDEST_TIME
    return np.asarray(np.r_[0, np.cumsum((np.diff(burst) != 0) | (np.diff(part) != 0))][found])


def _level_groups(before: Array, labels: Array | None, times: int) -> Array:
    """Return each read's level, numbered by ascending conductance."""
    found = np.unique(before if labels is None else labels, return_inverse=True)[1]
    if found.max() >= MOST_LEVELS:
        low, high = np.quantile(before, [0.001, 0.999])
        edges = np.linspace(low, high, BINS + 1)[1:-1]
        found = np.unique(np.searchsorted(edges, before), return_inverse=True)[1]
    sizes = np.bincount(found)
    joined, group, held = np.zeros(len(sizes), np.int64), 0, 0
    for level in np.argsort(np.bincount(found, before) / sizes):
        joined[level], held = group, held + sizes[level]
        if held >= LEAST_READS * times:
            group, held = group + 1, 0
    return np.asarray(np.minimum(joined, max(group - 1, 0))[found])
