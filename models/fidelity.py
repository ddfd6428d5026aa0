"""How closely outputs follow a reference's, whatever they mean."""

import math
from collections.abc import Sequence

import numpy as np

from hwsim.arith.arrays import Array

# JSON has no infinity, so equal outputs show as this, and a NaN as its negative.
LIMIT_DB = 240.0


class Fidelity:
    """Measures the powers of signal, noise and variation. They add up over samples, for `sqnr_db` and `r2`."""

    def __init__(self) -> None:
        self._means: dict[tuple[int, int], tuple[int, Array]] = {}
        """The count and the mean of the reference's rows so far, by tensor and length."""

    def powers(self, found: Sequence[Array], expected: Sequence[Array]) -> Array:
        """One sample's powers, of shape (tensors, 3), from its row of each tensor."""
        return np.array([self._of(number, *pair) for number, pair in enumerate(zip(found, expected, strict=True))])

    def _of(self, tensor: int, found: Array, expected: Array) -> tuple[float, float, float]:
        exact, noise = np.where(np.isfinite(expected), expected, 0).astype(np.float64), math.inf
        if found.shape == expected.shape:
            differs = found != expected  # A masked score may be the same infinity on both sides.
            noise = _power(found[differs].astype(np.float64) - expected[differs])
        # Welford's update, in which a large mean costs no precision.
        count, mean = self._means.get((tensor, exact.size), (0, exact))
        step = exact - mean
        self._means[tensor, exact.size] = count + 1, mean + step / (count + 1)
        return _power(exact), math.inf if math.isnan(noise) else noise, _power(step) * count / (count + 1)


def _power(x: Array) -> float:
    return float(np.einsum("i,i", x, x))


def sqnr_db(powers: Array) -> float:
    """The worst tensor's, so that a large tensor cannot hide a small one. NaN if all are zero on both sides."""
    ratios = [signal / noise if noise else math.inf for signal, noise, _ in powers.tolist() if signal or noise]
    levels = (min(max(10 * math.log10(x), -LIMIT_DB), LIMIT_DB) if x else -LIMIT_DB for x in ratios)
    return min(levels, default=math.nan)


def r2(powers: Array) -> float:
    """The worst tensor's 1 − noise / the reference's variation over samples, and at least 0. NaN if none varies."""
    if np.isinf(powers[:, 1]).any():
        return 0.0
    return min((max(1 - noise / varied, 0.0) for _, noise, varied in powers.tolist() if varied), default=math.nan)
