"""Choosing a scale and a zero point for a range of numbers."""

from dataclasses import dataclass

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Choice
from hwsim.formats.base import Format
from hwsim.formats.blocks import checked_rule
from hwsim.formats.integer import IntegerFormat
from hwsim.formats.neighbours import TINY

# Below this a range counts as empty, so that reciprocals and products of scales stay finite.
LEAST_SCALE = 1e-150
# In a network, scales are float32 numbers, as in every runtime, and their products must be too.
LEAST_STORED_SCALE = 2.0**-60
_MSE_SHRINK = np.arange(100, 4, -1) / 100


class Calibration(Choice):
    MINMAX = "minmax"
    PERCENTILE = "percentile"
    MSE = "mse"


@dataclass(frozen=True)
class ScaleRule:
    """How numbers are fitted to a format."""

    format: Format
    symmetric: bool = True
    power_of_two: bool = False
    calibration: Calibration = Calibration.MINMAX
    percentile: float = 99.99
    headroom: float = 1.0
    """A factor on the range that was chosen."""

    def for_range(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The scales and zero points that cover each [low, high], and 0 exactly."""
        fmt = self.format
        low, high = np.minimum(low, 0.0), np.maximum(high, 0.0)
        if not isinstance(fmt, IntegerFormat):
            scale = self._without_zero_point(low, high)
            return scale, np.zeros(scale.shape, np.int64)
        if self.symmetric:
            # An unsigned format holds negative numbers around its middle code.
            zero = np.where(low < 0, 0 if fmt.signed else 1 << (fmt.bits - 1), 0)
            return self._usable(np.maximum(-low, high) / (np.maximum(fmt.high - zero, 1) * fmt.step)), zero
        span = fmt.max_value - fmt.min_value
        scale = self._usable(high / span - low / span)
        return scale, np.asarray(np.clip(fmt.low - np.rint(low / (scale * fmt.step)), fmt.low, fmt.high), np.int64)

    def choose_range(self, samples: Array, counts: Array) -> tuple[Array, Array]:
        """The range to cover for each row of `samples`, where samples[i, j] occurs counts[i, j] times."""
        low = np.min(samples, axis=1, initial=0.0, where=counts > 0)
        high = np.max(samples, axis=1, initial=0.0, where=counts > 0)
        if self.calibration == Calibration.MINMAX or samples.size == 0:
            return low, high
        if self.calibration == Calibration.MSE:
            return self._least_error_range(samples, counts, low, high)
        if self.symmetric:
            limit = _percentile(np.abs(samples), counts, self.percentile)
            inner = -limit, limit
        else:
            inner = (-_percentile(-samples, counts, self.percentile), _percentile(samples, counts, self.percentile))
        # Where nearly everything is zero, the few other numbers are all that there is to keep.
        is_empty = (inner[0] >= 0) & (inner[1] <= 0)
        return np.where(is_empty, low, np.maximum(low, inner[0])), np.where(is_empty, high, np.minimum(high, inner[1]))

    def _without_zero_point(self, low: Array, high: Array) -> Array:
        fmt = self.format
        amax = high if fmt.min_value >= 0 else -low if fmt.max_value <= 0 else np.maximum(-low, high)
        if type(fmt).scale_for is Format.scale_for and fmt.min_value < 0 < fmt.max_value != -fmt.min_value:
            scale = np.maximum(low / fmt.min_value, high / fmt.max_value)
        else:
            scale = checked_rule(fmt.scale_for, np.asarray(amax), fmt.name)
        # Only a scale of 0 gives zeros in a format that has none.
        return np.where((amax == 0) & (not fmt.has_zero), 0.0, self._usable(scale, least=TINY))

    def _usable(self, scale: Array, least: float = LEAST_SCALE) -> Array:
        scale = np.where(scale < least, 1.0, scale)
        if self.power_of_two:
            fraction, exponent = np.frexp(scale)
            scale = np.asarray(np.ldexp(1.0, exponent - (fraction == 0.5)))
        return scale

    def _least_error_range(self, samples: Array, counts: Array, low: Array, high: Array) -> tuple[Array, Array]:
        least = self._squared_error(samples, counts, low, high)
        # The ends of a lopsided range are searched one after the other.
        for moves_low, moves_high in [(True, True)] if self.symmetric else [(False, True), (True, False)]:
            widest = low, high
            for shrink in _MSE_SHRINK[1:]:
                ends = widest[0] * (shrink if moves_low else 1), widest[1] * (shrink if moves_high else 1)
                error = self._squared_error(samples, counts, *ends)
                low, high = np.where(error < least, ends[0], low), np.where(error < least, ends[1], high)
                least = np.minimum(error, least)
        return low, high

    def _squared_error(self, samples: Array, counts: Array, low: Array, high: Array) -> Array:
        fmt = self.format
        scale, zero = self.for_range(low[:, None], high[:, None])
        if isinstance(fmt, IntegerFormat):
            step = scale * fmt.step
            kept = np.clip(np.rint(samples / step), fmt.low - zero, fmt.high - zero) * step
        else:
            kept = fmt.decode(fmt.encode(samples / np.where(scale == 0, 1, scale))) * scale
        return np.asarray(np.sum(np.square(kept - samples) * counts, axis=1))


def quiet_where_zero(scale: Array, is_zero: Array) -> Array:
    """Any scale suits a block of zeros. The least of the others keeps it from magnifying an analog array's noise."""
    return np.where(is_zero, np.minimum(scale, np.min(scale, where=~is_zero, initial=np.inf)), scale)


def float32_scale(scale: Array) -> Array:
    return np.asarray(np.maximum(scale, LEAST_STORED_SCALE).astype(np.float32), np.float64)


def _percentile(samples: Array, counts: Array, percent: float) -> Array:
    """The least sample of each row that `percent` of the row does not exceed."""
    order = np.argsort(samples, axis=1)
    running = np.cumsum(np.take_along_axis(counts, order, axis=1), axis=1)
    rank = np.argmax(running * 100 >= running[:, -1:] * percent, axis=1, keepdims=True)
    return np.take_along_axis(samples, np.take_along_axis(order, rank, axis=1), axis=1)[:, 0]
