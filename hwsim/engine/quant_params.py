"""The format, scale, zero point and clamp of a tensor with one static scale."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hwsim.arith.arrays import Array, integer_dtype
from hwsim.formats import IntegerFormat, QTensor


@dataclass(frozen=True)
class QuantParams:
    """Results are clamped to [low, high], in the format's steps. That is how a ReLU joins an output stage."""

    format: IntegerFormat
    scale: float
    zero_point: int
    low: int
    high: int

    @classmethod
    def whole(cls, fmt: IntegerFormat, scale: float, zero_point: int = 0) -> "QuantParams":
        return cls(fmt, float(scale), int(zero_point), fmt.low, fmt.high)

    @cached_property
    def unit(self) -> float:
        """The real distance between neighbouring codes."""
        return self.scale * self.format.step

    @cached_property
    def dtype(self) -> np.dtype[np.signedinteger]:
        # The array's kernels read int16, so nothing narrower is worth converting to and from.
        return integer_dtype(self.format.low, self.format.high, least_bytes=2)

    @cached_property
    def clips(self) -> tuple[bool, bool]:
        """Whether passing `low`, and `high`, counts as clipping: what a ReLU cuts off is no loss."""
        return self.low == self.format.low != self.zero_point, self.high == self.format.high

    def clamped(self, low: float | None, high: float | None) -> "QuantParams":
        """The same grid, with results also held between two real numbers."""

        def nearest(x: float) -> int:
            return int(np.clip(np.rint(x / self.unit) + self.zero_point, self.low, self.high))

        return replace(
            self, low=self.low if low is None else nearest(low), high=self.high if high is None else nearest(high)
        )

    def meets(self, low: float | None, high: float | None) -> bool:
        """Whether the grid has a value between two real numbers, to the nearest code."""
        least, most = ((end - self.zero_point) * self.unit for end in (self.low - 0.5, self.high + 0.5))
        return (low is None or low <= most) and (high is None or high >= least)

    def lies_within(self, other: "QuantParams") -> bool:
        """Whether all of its codes are codes of the other, with the same meaning."""
        return (
            replace(self, low=other.low, high=other.high) == other and other.low <= self.low <= self.high <= other.high
        )

    def held(self, steps: Array) -> tuple[Array, int]:
        """The codes for whole numbers of steps from the zero point, and how many of them were clipped."""
        codes = steps + self.zero_point
        clipped = self.clips[0] * np.count_nonzero(codes < self.low) + self.clips[1] * np.count_nonzero(
            codes > self.high
        )
        return np.asarray(np.clip(codes, self.low, self.high), self.dtype), int(clipped)

    def tensor(self, stored: Array) -> QTensor:
        return QTensor.from_storage(stored, self.format, self.scale, self.zero_point)
