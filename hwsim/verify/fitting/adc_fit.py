"""A whole log's fit, by chip and condition, and the spec that follows from it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, suggest
from hwsim.spec import Spec
from hwsim.verify.fitting.chip_fit import ChipFit, fit_chip, named
from hwsim.verify.fitting.converter import Converter
from hwsim.verify.fitting.likelihood import BEND, BOW, GAIN, OFFSET, SIGMA
from hwsim.verify.fitting.population import Spreads
from hwsim.verify.fitting.reads import Log
from hwsim.verify.fitting.transfer import transfer_curves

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
    """To six digits of the largest, which keeps a spec's file short."""
    return np.asarray(np.round(x, 5 - int(np.log10(np.abs(x).max() or 1))) + 0.0)


@dataclass(frozen=True)
class AdcFit:
    """The ADC's input is gain·ideal + offset + sigma·N(0, 1), for the mean of the sound columns."""

    start: Spec
    groups: dict[tuple[str | None, str | None], ChipFit]
    """By chip and condition."""
    source: str
    notes: tuple[str, ...] = ()

    @property
    def working(self) -> dict[tuple[str | None, str | None], ChipFit]:
        """The groups whose codes follow their input, or all if none does."""
        return {key: fit for key, fit in self.groups.items() if fit.follows_input} or self.groups

    @property
    def spreads(self) -> Spreads | None:
        """For several chips under one condition."""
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
        """With several chips, it describes their population."""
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
