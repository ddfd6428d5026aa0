"""A spec's ADCs, as a fit sees them."""

from dataclasses import dataclass

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths.analog import AnalogDatapath
from hwsim.errors import SpecError
from hwsim.spec import Spec
from hwsim.spec.analog import AdcRange
from hwsim.spec.arrays import array_of
from hwsim.spec.slicing import adc_ends


def require_analog(spec: Spec) -> None:
    AnalogDatapath.of(spec, f"{spec.name} is digital, and a fit needs an analog array, such as --hw xnor-sram")


@dataclass(frozen=True)
class Converter:
    """Arrays have an entry for each weight slice, whose ADCs may differ in range."""

    low: Array
    high: Array
    edges: Array
    """Code c stands for inputs from edges[:, c] to edges[:, c + 1]; the outer two are infinite."""

    @classmethod
    def of(cls, spec: Spec) -> "Converter":
        require_analog(spec)
        if (levels := spec.adc.level_count) is None:
            raise SpecError("an ideal ADC has no codes to fit; give --set adc.bits=N")
        if spec.adc.range is AdcRange.CALIBRATED:
            raise SpecError(
                f"{spec.name} calibrates its ADC's range for each layer; "
                "give the bench's, as --set adc.low=SUM --set adc.high=SUM, or --set adc.range=full"
            )
        low, high = np.array(adc_ends(spec, spec.slicing), np.float64).T
        if spec.adc.thresholds is None:
            inner = low[:, None] + (high - low)[:, None] * (np.arange(1, levels) - 0.5) / (levels - 1)
        else:
            inner = np.broadcast_to(array_of(spec.adc.thresholds), (len(low), levels - 1))
        return cls(low, high, np.pad(inner, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf)))

    @property
    def levels(self) -> int:
        return int(self.edges.shape[1]) - 1

    @property
    def step(self) -> float:
        """The mean one."""
        return float(np.mean(self.high - self.low)) / (self.levels - 1)

    @property
    def is_shared(self) -> bool:
        return bool((self.edges == self.edges[0]).all())

    def position(self, y: Array, slices: Array) -> Array:
        """−1 at the lowest level, and 1 at the highest."""
        return np.asarray((2 * y - (self.low + self.high)[slices]) / (self.high - self.low)[slices])

    def holds(self, y: Array, slices: Array) -> Array:
        return np.asarray(np.abs(self.position(y, slices)) <= 1)

    def codes(self, y: Array, slices: Array) -> Array:
        codes = np.empty(len(y), np.int64)
        for number, edges in enumerate(self.edges):
            codes[slices == number] = np.searchsorted(edges[1:-1], y[slices == number], side="right")
        return codes

    def values(self, codes: Array, slices: Array) -> Array:
        """Midway between each code's edges, and the level itself for the outer two."""
        values = (self.edges[:, :-1] + self.edges[:, 1:]) / 2
        values[:, 0], values[:, -1] = self.low, self.high
        return np.asarray(values[slices, codes])
