"""The built-in models of a memory cell. Their logarithms and powers are hwsim's own, which no CPU changes."""

import numpy as np

from hwsim.arith import floats
from hwsim.arith.arrays import Array
from hwsim.errors import SpecError
from hwsim.spec.analog import Cells, Device, Normal, registered_devices
from hwsim.spec.arrays import array_of


def _function(name: str, x: Array | float) -> Array:
    return floats.apply_function(name, np.asarray(x, np.float32))


def log(x: Array | float) -> Array:
    return _function("log", x)


def exp(x: Array | float) -> Array:
    return _function("exp", x)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    result = np.zeros_like(x)
    for coefficient in reversed(coefficients):
        result = result * x + coefficient
    return result


class Linear(Device):
    """A cell whose settings are the amounts themselves: σ as a share of the range, and a uniform drift's exponent."""

    def programming_error(self, cells: Cells, target: Array, normal: Normal) -> Array:
        return (cells.g_max - cells.g_min) * normal("error")

    def drift(self, cells: Cells, target: Array, programmed: Array, normal: Normal) -> Array:
        return programmed * float((exp(-cells.drift * log(1 + cells.time)) - 1) / cells.drift)


class Pcm(Device):
    """Nandakumar et al. (2019), as in AIHWKit 1.1. Errors scale with `g_max`, and were measured at 25 µS."""

    FIRST_READ, READ_TIME, G_MAX = 20.0, 250e-9, 25.0

    def programming_error(self, cells: Cells, target: Array, normal: Normal) -> Array:
        sigma = _polynomial((0.26348, 1.9650, -1.1731), target / cells.g_max) * (cells.g_max / self.G_MAX)
        return np.asarray(sigma * normal("error"))

    def drift(self, cells: Cells, target: Array, programmed: Array, normal: Normal) -> Array | float:
        if not cells.time:
            return 0.0
        level = log(np.maximum(target / cells.g_max, 1e-7))
        mean, spread = np.clip(0.0244 - 0.0155 * level, 0.049, 0.1), np.clip(-0.0059 - 0.0125 * level, 0.008, 0.045)
        exponent = np.abs(mean + spread * normal("exponent"))
        return np.asarray(programmed * (exp(-exponent * log(1 + cells.time / self.FIRST_READ)) - 1))

    def flicker_noise(self, cells: Cells, programmed: Array, drifted: Array, normal: Normal) -> Array:
        power = exp(0.65 * log(np.maximum(programmed / cells.g_max, 1e-7)))
        size = np.minimum(0.0088 / np.maximum(power, 1e-3), 0.2)
        bandwidth = np.sqrt(log((self.FIRST_READ + cells.time + self.READ_TIME) / (2 * self.READ_TIME)))
        return np.asarray(drifted * size * bandwidth * normal("noise"))


class Rram(Device):
    """Wan et al. (2022), as in AIHWKit 1.1: σ after a second and after a day, at a `g_max` of 40 µS.

    In between, relaxation adds variance evenly in log time. That is our interpolation.
    """

    SECOND, DAY = (0.348, 16.030, -43.853, 45.393, -16.815), (0.701, 22.086, -50.773, 47.095, -16.458)
    G_MAX = 40.0

    def _sigma(self, coefficients: tuple[float, ...], cells: Cells, target: Array) -> Array:
        return _polynomial(coefficients, target / cells.g_max) * (cells.g_max / self.G_MAX)

    def programming_error(self, cells: Cells, target: Array, normal: Normal) -> Array:
        return np.asarray(self._sigma(self.SECOND, cells, target) * normal("error"))

    def drift(self, cells: Cells, target: Array, programmed: Array, normal: Normal) -> Array | float:
        if cells.time <= 1:
            return 0.0
        first, last = (np.square(self._sigma(fit, cells, target)) for fit in (self.SECOND, self.DAY))
        return np.asarray(np.sqrt(np.maximum(last - first, 0) * (log(cells.time) / log(86_400))) * normal("relaxation"))


class MeasuredTable(Device):
    """A cell whose drift is interpolated between measured levels and log times, and is flat beyond them."""

    def drift(self, cells: Cells, target: Array, programmed: Array, normal: Normal) -> Array | float:
        if not cells.time:
            return 0.0
        parts = (cells.table_levels, cells.table_times, cells.table_shifts, cells.table_spreads)
        levels, times, *tables = (np.atleast_1d(array_of(part or 0.0)) for part in parts)
        now = (_between(log(times).astype(np.float64), log(cells.time), table) for table in tables)
        shift, spread = (_between(levels, programmed, by_level) for by_level in now)
        return np.asarray(shift + spread * normal("change"))


def _between(knots: Array, x: Array, values: Array) -> Array:
    """Interpolate along the first axis, flat beyond the ends. np.interp may fuse its steps on some CPUs."""
    low = np.clip(np.searchsorted(knots, x) - 1, 0, len(knots) - 1)
    high = np.minimum(low + 1, len(knots) - 1)
    share = np.clip((x - knots[low]) / np.maximum(knots[high] - knots[low], 1e-30), 0, 1)
    return np.asarray(values[low] + share * (values[high] - values[low]))


_BUILT_IN = {"linear": Linear(), "pcm": Pcm(), "rram": Rram(), "table": MeasuredTable()}


def device_named(name: str) -> Device:
    if (device := (_BUILT_IN | registered_devices()).get(name)) is None:
        raise SpecError(f"the device '{name}' is not registered here; load its plug-in")
    return device
