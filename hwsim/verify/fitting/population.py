"""How the sound columns of several chips vary: within a chip, and from one chip to the next."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc

from hwsim.arith.arrays import Array
from hwsim.verify.fitting.chip_fit import ChipFit, named
from hwsim.verify.fitting.column_fits import LEAST_EFFECT, SIGNIFICANCE
from hwsim.verify.fitting.converter import Converter
from hwsim.verify.fitting.likelihood import NAMES, SIGMA


@dataclass(frozen=True)
class Spreads:
    """Standard deviations of the `NAMES`, less what the estimates' own errors add."""

    total: Array
    within_chips: Array
    """NaN if no chip's columns were fitted alone."""
    between_chips: Array
    """Of a term that all columns of a chip share."""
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
