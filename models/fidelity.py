"""How closely outputs follow a reference's, whatever they mean."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths.result import summed_squares

# JSON has no infinity, so equal outputs show as this, and a NaN as its negative.
LIMIT_DB = 240.0


class _Moments:
    """Sums over samples. They are taken about the first sample, so that a large mean costs no precision."""

    def __init__(self, first: Array) -> None:
        self.origin, self.count, self.sums, self.squares = first.copy(), 0, np.zeros(first.size), 0.0

    def add(self, rows: Array) -> None:
        shifted = rows - self.origin
        self.count += len(rows)
        self.sums += shifted.sum(axis=0)
        self.squares += summed_squares(shifted)

    @property
    def variation(self) -> float:
        return max(self.squares - summed_squares(self.sums) / self.count, 0)


@dataclass
class _Powers:
    """Summed squares of one output tensor."""

    signal: float = 0.0
    noise: float = 0.0
    by_length: dict[int, _Moments] = field(default_factory=dict)

    def add(self, found: Array, expected: Array) -> None:
        exact = np.where(np.isfinite(expected), expected, 0).astype(np.float64)
        self.signal += summed_squares(exact)
        self.by_length.setdefault(exact.shape[1], _Moments(exact[0])).add(exact)
        if found.shape != expected.shape:
            self.noise = math.inf
            return
        differs = found != expected  # A masked score may be the same infinity on both sides.
        noise = summed_squares(found[differs].astype(np.float64) - expected[differs])
        self.noise += math.inf if math.isnan(noise) else noise

    @property
    def sqnr_db(self) -> float | None:
        if not self.signal and not self.noise:
            return None
        ratio = self.signal / self.noise if self.noise else math.inf
        return min(max(10 * math.log10(ratio), -LIMIT_DB), LIMIT_DB) if ratio else -LIMIT_DB

    @property
    def r2(self) -> float | None:
        if math.isinf(self.noise):
            return 0.0
        variation = sum(moments.variation for moments in self.by_length.values())
        return max(1 - self.noise / variation, 0.0) if variation else None


class Fidelity:
    """Each figure is that of the worst output tensor, so that a large tensor cannot hide a small one."""

    def __init__(self) -> None:
        self._tensors: dict[int, _Powers] = defaultdict(_Powers)

    def add(self, found: Sequence[Array], expected: Sequence[Array]) -> None:
        """Add a batch. Each tensor has a row for each sample."""
        for number, pair in enumerate(zip(found, expected, strict=True)):
            self._tensors[number].add(*pair)

    @property
    def sqnr_db(self) -> float | None:
        return min((db for x in self._tensors.values() if (db := x.sqnr_db) is not None), default=None)

    @property
    def r2(self) -> float | None:
        """1 − error power / the reference's variance over samples, and at least 0. Constant outputs get 0."""
        return min((r2 for x in self._tensors.values() if (r2 := x.r2) is not None), default=None)
