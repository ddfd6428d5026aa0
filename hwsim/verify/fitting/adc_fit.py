"""A whole log's fit by chip and condition, the spread between chips, and the spec that follows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import chdtrc, ndtri

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, suggest
from hwsim.spec import Spec
from hwsim.verify.fitting.chip_fit import ChipFit, fit_chip, named
from hwsim.verify.fitting.column_fits import LEAST_EFFECT, SIGNIFICANCE
from hwsim.verify.fitting.likelihood import BEND, BOW, GAIN, NAMES, OFFSET, SIGMA, mean_input
from hwsim.verify.fitting.reads import Converter, Histogram, Log, run_starts


@dataclass(frozen=True)
class Spreads:
    """Standard deviations of the `NAMES`, less what the estimates' own errors add."""

    total: Array
    within_chips: Array
    """The spread between a chip's columns, or NaN if no chip's columns were fitted alone."""
    between_chips: Array
    """The spread of a term that all columns of a chip share."""
    matters: Array
    """Whether that term is beyond chance, and large enough to show."""

    @classmethod
    def of(cls, adc: Converter, fits: list[ChipFit]) -> "Spreads":
        values = [fit.model[fit.is_sound] for fit in fits]
        errors = [fit.columns.errors[fit.is_sound] if fit.columns_differ else fit.pooled.errors for fit in fits]
        total = _true_variance(np.concatenate(values), np.concatenate(errors))
        alone = [~np.isnan(fit.columns.values[:, 0]) for fit in fits]
        each = [
            _true_variance(fit.columns.values[own], fit.columns.errors[own]) * fit.columns_differ
            for fit, own in zip(fits, alone, strict=True)
            if own.any()
        ]
        within = np.mean(each, axis=0) if each else np.full(len(NAMES), np.nan)

        # The means of chips differ by chance too, since each has only so many columns and reads.
        means, mean_errors = np.swapaxes([fit.typical for fit in fits], 0, 1)
        sizes = np.array([max(own.sum(), 1) for own in alone])[:, None]
        chance = np.mean(np.nan_to_num(within) / sizes + np.nan_to_num(mean_errors) ** 2, axis=0)
        seen, freedom = means.var(0, ddof=1), len(fits) - 1
        between = np.maximum(seen - chance, 0)
        is_real = chdtrc(freedom, freedom * seen / np.maximum(chance, 1e-24)) < SIGNIFICANCE
        # Mean squares of what each term multiplies, over the ADC's range.
        weights = np.array([np.mean(adc.low**2 + adc.low * adc.high + adc.high**2) / 3, 1, 8 / 15, 8 / 105, 1])
        shows = between * weights > LEAST_EFFECT**2 * (means[:, SIGMA].mean() ** 2 + adc.step**2 / 12)
        return cls(np.sqrt(total), np.sqrt(within), np.sqrt(between), is_real & shows)

    def to_dict(self) -> dict[str, Any]:
        return {"between_chips": named(self.between_chips), "within_chips": named(self.within_chips)}

    @property
    def notes(self) -> list[str]:
        terms = ", ".join(f"{NAMES[k]} σ {self.between_chips[k]:.3g}" for k in np.flatnonzero(self.matters))
        note = f"whole chips differ ({terms}), which a spec has no key for, so --chips will understate it"
        return [f"{note}: fit each --chip"] * bool(terms)


def _true_variance(values: Array, errors: Array) -> Array:
    return np.asarray(np.maximum(values.var(0, ddof=1) - np.mean(np.nan_to_num(errors) ** 2, axis=0), 0))


_KEYS = ("columns.gain", "columns.offset", "columns.bow", "columns.bend", "reads.noise")
_MOST_RANGES = 64
_ALREADY_IN_THE_LOG: dict[str, Any] = {
    **dict.fromkeys(("columns.gain_spread", "columns.offset_spread", "columns.inl_spread"), 0),
    **dict.fromkeys(("reads.adc_noise", "reads.cell_noise", "macro.wire_resistance"), 0),
    **dict.fromkeys(("cells.programming_error", "cells.mismatch", "cells.stuck_low", "cells.stuck_high"), 0),
    **dict.fromkeys(("cells.drift", "cells.flicker_noise"), 0),
    **dict.fromkeys(("cells.faults", "cells.conductances", "adc.table", "adc.table_sums"), None),
    **dict(zip(_KEYS, (1, 0, 0, 0, 0), strict=True)),
    "cells.compensate_drift": False,
    "macro.effects": True,
}
"""The codes show all of these together, so a fitted spec that kept one would count it twice."""


def rounded(x: Array) -> Array:
    """Round to six digits of the largest value, which keeps a spec's file short."""
    return np.asarray(np.round(x, 5 - int(np.log10(np.abs(x).max() or 1))) + 0.0)


@dataclass(frozen=True)
class AdcFit:
    """The ADC's input is gain·ideal + offset + sigma·N(0, 1), for the mean of the sound columns."""

    start: Spec
    groups: dict[tuple[str | None, str | None], ChipFit]
    """The fit of each chip and condition."""
    source: str
    notes: tuple[str, ...] = ()

    @property
    def working(self) -> dict[tuple[str | None, str | None], ChipFit]:
        """The groups whose codes follow their input, or all if none does."""
        return {key: fit for key, fit in self.groups.items() if fit.follows_input} or self.groups

    @property
    def spreads(self) -> Spreads | None:
        """The spreads of several chips under one condition, or else None."""
        if len(self.working) < 2 or len({when for _, when in self.groups}) > 1:
            return None
        return Spreads.of(Converter.of(self.start), list(self.working.values()))

    @property
    def chip_notes(self) -> list[str]:
        dead = [" at ".join(filter(None, key)) for key in self.groups if key not in self.working]
        notes = [f"left out, since their codes do not follow the ideal sums: {', '.join(dead)}"] * bool(dead)
        return notes + (spreads.notes if (spreads := self.spreads) else [])

    @property
    def typical(self) -> Array:
        return np.asarray(np.mean([fit.typical[0] for fit in self.working.values()], axis=0))

    @property
    def gain(self) -> float:
        return float(self.typical[GAIN])

    @property
    def offset(self) -> float:
        return float(self.typical[OFFSET])

    @property
    def sigma(self) -> float:
        return float(self.typical[SIGMA])

    @property
    def adequate(self) -> bool:
        return not any(fit.problems for fit in self.groups.values())

    @property
    def misfit(self) -> float | None:
        return max((fit.misfit for fit in self.working.values() if fit.misfit is not None), default=None)

    @property
    def measured(self) -> list[list[float]]:
        """The ranges of sums that were read, with no gap of more than a step."""
        sums = np.unique(np.concatenate([fit.reads.ideal for fit in self.working.values()]))
        gaps = np.diff(sums)
        widest = np.argsort(-gaps, kind="stable")[: _MOST_RANGES - 1]
        ends = np.sort(widest[gaps[widest] > max(Converter.of(self.start).step, 2)])
        return list(np.column_stack([sums[np.r_[0, ends + 1]], sums[np.r_[ends, -1]]]).tolist())

    def to_dict(self) -> dict[str, Any]:
        adc = Converter.of(self.start)
        groups = [
            {"chip": chip, "condition": when} | fit.to_dict() | {"transfer": transfer_curves(adc, fit)}
            for (chip, when), fit in self.groups.items()
        ]
        whole = named(self.typical) | {"adequate": self.adequate, "misfit": self.misfit, "measured": self.measured}
        rest: dict[str, Any] = groups[0] if len(groups) == 1 else {"groups": groups}
        rest |= {"spreads": spreads.to_dict()} if (spreads := self.spreads) else {}
        return whole | rest | {"notes": [*rest.get("notes", ()), *self.notes], "start_spec": self.start.to_dict()}

    @property
    def spec(self) -> Spec:
        """The fitted spec. With several chips, it describes their population."""
        fits, conditions = list(self.working.values()), list(dict.fromkeys(str(when) for _, when in self.groups))
        if len(conditions) > 1:
            raise DataError(f"a spec describes one condition; give --condition, and {suggest('', conditions)}")
        if len(self.groups) > 1 and fits[0].tables:
            raise DataError(
                f"a table describes one chip; give --chip, and {suggest('', [str(x) for x, _ in self.groups])}"
            )
        changes = self._of_many(spreads.total) if (spreads := self.spreads) else self._of_one(fits[0])
        words = {"name": f"{self.start.name.removesuffix('-fitted')}-fitted", "evidence": self._evidence(fits)}
        words["description"] = f"{self.start.name}, with the errors that its ADC codes showed"
        ruled = [key for rule in self.start.layers for key, _ in rule.settings if key in _ALREADY_IN_THE_LOG]
        if ruled := [key for key in ruled if key != "macro.effects"]:
            raise DataError(f"a layer rule of {self.start.name} sets {ruled[0]}, which the fit replaces; drop the rule")
        return self.start.updated(_ALREADY_IN_THE_LOG | changes | words | {"adc.measured": self.measured})

    def _of_one(self, fit: ChipFit) -> dict[str, Any]:
        shape = (-1, fit.cols) if len(fit.model) > fit.cols else (fit.cols,)
        if (tables := fit.tables) is not None:
            each = tables.tables[tables.of_unit.reshape(shape)]
            return {
                "adc.table": np.round(tables.tables[0] if tables.is_shared else each, 7),
                "adc.table_sums": tables.sums,
            }
        columns = (rounded(x) for x in fit.model.T)
        return {key: x.reshape(shape) if np.ptp(x) else float(x[0]) for key, x in zip(_KEYS, columns, strict=True)}

    def _of_many(self, spreads: Array) -> dict[str, Any]:
        found = dict(zip(_KEYS, self.typical, strict=True))
        found["columns.gain_spread"] = min(spreads[GAIN] / max(abs(self.gain), 1e-9), 1)
        found["columns.offset_spread"] = spreads[OFFSET]
        found["columns.inl_spread"] = np.hypot(spreads[BOW], spreads[BEND]) / np.sqrt(2) / Converter.of(self.start).step
        return {key: float(rounded(x)) for key, x in found.items()}

    def _evidence(self, fits: list[ChipFit]) -> str:
        (chip, condition), count = next(iter(self.working)), sum(fit.reads.count.sum() for fit in fits)
        what = f"{count:,.0f} reads" if fits[0].reads.is_counted else "probabilities"
        which = [f"{len(fits)} chips"] if len(fits) > 1 else [f"chip {chip}"] * (chip is not None)
        which += [f"condition {condition}"] * (condition is not None)
        parts = [f"{'Tabulated from' if fits[0].tables else 'Fitted to'} {what} in {', '.join([self.source, *which])}"]
        scored = "not scored" if self.misfit is None else f"held-out misfit {self.misfit:.3f}"
        parts.append(scored + ", NOT adequate" * (not self.adequate))
        if faults := sum(len(fit.faults) for fit in fits):
            parts.append(f"{faults} faulty columns" + " are left out" * (len(fits) > 1))
        return "; ".join([*parts, *self.chip_notes, f"the geometry is that of {self.start.name}"])


def fit_log(spec: Spec, log: Log, source: str, tabular: bool, chip: str | None, condition: str | None) -> AdcFit:
    for position, (name, wanted) in enumerate((("chip", chip), ("condition", condition))):
        there = [str(key[position]) for key in log if key[position] is not None]
        if wanted is not None and wanted not in there:
            raise DataError(
                f"{source} has no {name} '{wanted}'; {suggest(wanted, there) if there else 'it names none'}"
            )
        log = {key: reads for key, reads in log.items() if wanted in (None, key[position])}
    groups = {}
    for key, reads in log.items():
        try:
            groups[key] = fit_chip(spec, reads, tabular)
        except DataError as error:
            raise DataError(f"{', '.join([source, *filter(None, key)])}: {error}") from error
    found = AdcFit(spec, groups, source)
    return replace(found, notes=tuple(found.chip_notes))


_MOST_POINTS = 160
_NOISE = ndtri((np.arange(100) + 0.5) / 100)
"""Equally likely draws. Unlike a sum over the codes, their cost does not grow with the ADC's bits."""


def transfer_curves(adc: Converter, fit: ChipFit) -> list[dict[str, Any]]:
    """Return the sound columns' mean code at each sum, measured and fitted, for each distinct kind of ADC."""
    reads = fit.reads[fit.is_sound[fit.reads.unit]] if fit.is_sound.any() else fit.reads
    if adc.is_shared:
        return [{"slice": None} | _curve(adc, reads, fit.model)]
    return [{"slice": k} | _curve(adc, reads[reads.slice == k], fit.model) for k in np.unique(reads.slice).tolist()]


def _curve(adc: Converter, reads: Histogram, model: Array) -> dict[str, Any]:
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


def _mean_codes(adc: Converter, reads: Histogram, model: Array) -> Array:
    starts = run_starts(reads.unit, reads.slice, reads.ideal)
    distinct = reads[starts]
    level, sigma = mean_input(adc, distinct, model)[0], model[distinct.unit, SIGMA]
    total = sum(adc.codes(level + sigma * draw, distinct.slice) for draw in _NOISE)
    return np.repeat(total / len(_NOISE), np.diff(starts, append=len(reads)))
