"""The geometry of a sliding window."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from hwsim.arith.arrays import Array
from hwsim.errors import OperandError

Sides = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """By (height, width). Padding is (before, after) on each axis."""

    size: Sides
    stride: Sides = (1, 1)
    padding: tuple[Sides, Sides] = ((0, 0), (0, 0))
    dilation: Sides = (1, 1)

    @classmethod
    def of(cls, size: object, stride: object = 1, padding: object = 0, dilation: object = 1) -> "Window":
        """From torch's forms: one number or two for each, and also "same" or "valid" for the padding."""
        sizes, strides = sides(size, "kernel size", 1), sides(stride, "stride", 1)
        dilations = sides(dilation, "dilation", 1)
        if isinstance(padding, str) and padding in ("same", "valid"):
            if padding == "same" and strides != (1, 1):
                raise OperandError("padding 'same' needs a stride of 1; give the padding as numbers")
            height, width = ((n - 1) * d * (padding == "same") for n, d in zip(sizes, dilations, strict=True))
        else:
            height, width = (2 * n for n in sides(padding, "padding", 0))
        return cls(sizes, strides, ((height // 2, -(-height // 2)), (width // 2, -(-width // 2))), dilations)

    def span(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def padded_size(self, height: int, width: int) -> Sides:
        return height + sum(self.padding[0]), width + sum(self.padding[1])

    def output_size(self, height: int, width: int) -> Sides:
        padded = self.padded_size(height, width)
        if padded[0] < self.span(0) or padded[1] < self.span(1):
            raise OperandError(
                f"a {self.span(0)}×{self.span(1)} window does not fit a padded input of {padded[0]}×{padded[1]}"
            )
        rows, cols = ((padded[axis] - self.span(axis)) // self.stride[axis] + 1 for axis in (0, 1))
        return rows, cols

    def views(self, images: Array, fill: Array | int, dtype: DTypeLike) -> Array:
        """NCHW, padded with `fill`, as (N, C, output row, output column, tap row, tap column)."""
        (count, channels, height, width), ((top, _), (side, _)) = images.shape, self.padding
        padded = np.full((count, channels, *self.padded_size(height, width)), fill, dtype)
        padded[:, :, top : top + height, side : side + width] = images
        views = sliding_window_view(padded, (self.span(0), self.span(1)), (2, 3))
        return views[:, :, :: self.stride[0], :: self.stride[1], :: self.dilation[0], :: self.dilation[1]]


def sides(given: object, what: str, least: int) -> Sides:
    listed = given.tolist() if isinstance(given, np.ndarray) else given
    numbers: list[Any] = list(listed) if isinstance(listed, list | tuple) else [listed]
    if len(numbers) not in (1, 2) or not all(hasattr(n, "__index__") and n >= least for n in numbers):
        raise OperandError(f"{what} must be one or two whole numbers of at least {least}, not {given!r}")
    return int(numbers[0]), int(numbers[-1])
