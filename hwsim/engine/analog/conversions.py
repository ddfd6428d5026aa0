"""What an analog array's ADCs did during one product."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import HwsimError


@dataclass(frozen=True, eq=False)
class Conversions:
    count: int
    clipped: int
    """Inputs that lay more than half a step outside the ADC's levels."""
    unmeasured: int
    """Sums outside those that the spec's figures were measured on."""
    codes: Callable[[], Array] = field(repr=False)
    """The result's axes, then the group of active rows, the pass and the weight slice. It runs the product again."""
    sums: Callable[[], Array] = field(repr=False)
    """What an ideal column has in each of those places."""
    _powers: Callable[[], tuple[float, float]] = field(repr=False)

    @cached_property
    def powers(self) -> tuple[float, float]:
        """The summed squares of what a digital array would hold, and of this one's errors."""
        return self._powers()

    @property
    def snr_db(self) -> float | None:
        return decibels(*self.powers)

    def __getstate__(self) -> dict[str, object]:
        """The operands do not travel along."""
        return vars(self) | {"powers": self.powers, "codes": _gone, "sums": _gone, "_powers": _gone}


def _gone() -> Array:
    raise HwsimError("a pickled result has no operands to run again; take its codes first")


def decibels(signal: float, noise: float) -> float | None:
    """None without either."""
    return 10 * math.log10(signal / noise) if signal and noise else None


def summed_squares(x: Array) -> float:
    return float(np.square(x, dtype=np.float64).sum())
