"""Quantizing a layer's input as torchao does while a model runs.

`ScaleRule` works in float64 and maps the largest magnitude to 127. torchao rounds every step to the model's float type
and maps it to 127.5, so its codes need steps of their own. They follow torchao 0.18 on a CPU.
"""

from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array, locate
from hwsim.errors import DataError
from hwsim.formats import BlockFormat, Format, IntegerFormat, QTensor, get_format
from hwsim.formats.qtensor import along_axis, spread
from hwsim.formats.quantize import apply_scales, quantize_blocks

_ONE, _NO_ZERO_POINT = np.ones(()), np.zeros((), np.int64)


class TorchaoRule(NamedTuple):
    """Saved programs hold these fields."""

    format: Format
    method: str
    """For integers, torchao's MappingType; for MX, its ScaleCalculationMode; or else `float8` or `nvfp4`."""
    low: int = 0
    high: int = 0
    """The range of integer codes."""
    least: float | None = None
    most: float | None = None
    """Bounds on an integer format's scale, or on the magnitude that sets a float8 scale."""
    group: int | None = None
    """How many neighbours along the last axis share a scale."""
    tensor_scale: float | None = None
    """NVFP4's second scale, if it is static."""
    precision: str = "float32"
    scale_precision: str = "float32"
    """The float types of the model's activations, and of the scales."""

    @property
    def zero_point(self) -> int | None:
        """None if it changes from call to call."""
        return None if self.method == "asymmetric" else (self.low + self.high + 1) // 2

    def quantize(self, x: Array, by_token: bool) -> QTensor:
        if (bad := ~np.isfinite(rounded := _rounded(x, self.precision))).any():
            raise DataError(f"{locate(bad, x, 'its input')}, so no scale can be chosen in {self.precision}")
        x, block = rounded, along_axis(x.shape, -1, self.group) if self.group else None
        if self.method == "nvfp4":
            return self._in_nvfp4(x, block)
        sharing = x.reshape(*x.shape[:-1], -1, self.group or x.shape[-1]) if by_token else x
        axis = -1 if by_token else None
        lowest, highest = np.asarray(sharing.min(axis, initial=0)), np.asarray(sharing.max(axis, initial=0))
        if isinstance(self.format, IntegerFormat):
            return self._in_integers(self.format, x, lowest, highest)
        largest = np.maximum(-lowest, highest)
        scale = self._float8_scale(largest) if self.method == "float8" else self._mx_scale(largest)
        quotients = (x / spread(scale, x.shape, block)).astype(np.float32)
        stored = apply_scales(quotients, self.format, _ONE, _NO_ZERO_POINT).stored
        return QTensor.from_storage(stored, self.format, scale, 0, block)

    def _in_integers(self, fmt: IntegerFormat, x: Array, lowest: Array, highest: Array) -> QTensor:
        steps, precision = self.high - self.low, self.precision
        if self.method == "asymmetric":
            scale = _rounded(highest - lowest, precision) / np.float32(steps)
        else:
            scale = np.maximum(-lowest, highest) / np.float32(steps / 2)
        scale = _rounded(np.maximum(scale, np.float32(self.least)), precision)
        zero: Any = self.zero_point
        if zero is None:
            zero = np.clip(self.low - np.rint(_rounded(lowest / scale, precision)), self.low, self.high)
        scale = _rounded(scale, self.scale_precision)
        products = x * _rounded(np.float32(1) / scale, self.scale_precision)
        if precision == self.scale_precision:
            products = _rounded(products, precision)
        codes = np.clip(np.rint(products) + zero, self.low, self.high)
        return QTensor.from_storage(fmt.clipped(codes), fmt, scale.astype(np.float64) / fmt.step, zero)

    def _float8_scale(self, largest: Array) -> Array:
        """A vector of zeros gets the scale 1. torchao divides it by 0."""
        largest = _rounded(np.clip(largest, self.least or 0, self.most or np.inf), self.precision)
        scale = _rounded(largest / np.float32(self.format.max_value), self.precision)
        return np.where(scale == 0, np.float32(1), scale)

    def _mx_scale(self, largest: Array) -> Array:
        fmt = self.format
        assert isinstance(fmt, BlockFormat)
        top_exponent = np.frexp(fmt.max_value)[1]
        if self.method == "rceil":
            fraction, exponent = np.frexp(largest / np.float32(fmt.max_value))
            exponent = exponent - (fraction == 0.5)
        else:
            fraction, exponent = np.frexp(largest)
            half_step = 2.0 ** -(getattr(fmt.element, "mantissa_bits", 0) + 2)
            rounds_up = {"floor": False, "ceil": fraction > 0.5, "even": fraction >= 1 - half_step}[self.method]
            exponent = exponent + rounds_up - top_exponent
        scale = np.where(fraction == 0, 0, np.ldexp(1.0, exponent))
        return np.asarray(np.clip(scale, fmt.scale.least_positive, fmt.scale.max_value))

    def _in_nvfp4(self, x: Array, block: tuple[int, ...] | None) -> QTensor:
        fmt = get_format("nvfp4_torchao")
        assert isinstance(fmt, BlockFormat)
        codes = quantize_blocks(x, fmt, block, None if self.tensor_scale is None else np.asarray(self.tensor_scale))
        return QTensor.from_storage(codes.stored, self.format, codes.scale, 0, block, codes.tensor_scale)


def _rounded(x: Array, precision: str) -> Array:
    """Round to a float type. The result is float32."""
    dtype = import_module("ml_dtypes").bfloat16 if precision == "bfloat16" else precision  # It is slow to import.
    return np.asarray(np.asarray(x, dtype), np.float32)
