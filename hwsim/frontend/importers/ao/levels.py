"""The values that a quantized activation can take, and how torch rounds to them."""

from typing import NamedTuple

import torch
import torch.ao.quantization.fx._decomposed  # Registers the operators of a dynamic quantizer.
from torch import Tensor

from hwsim.errors import ModelError
from hwsim.frontend.quantizers import on_grid

_CODES = {torch.quint8: (0, 255), torch.qint8: (-128, 127), torch.qint32: (-(1 << 31), (1 << 31) - 1)}


def code_range(dtype: torch.dtype) -> tuple[int, int]:
    if dtype not in _CODES:
        raise ModelError(f"the model quantizes to {dtype}; hwsim imports quint8, qint8 and qint32")
    return _CODES[dtype]


class Levels(NamedTuple):
    scale: float
    zero_point: int
    low: int
    high: int

    def moved(self, scale: float, zero_point: int) -> "Levels":
        """Other values for the same codes: a quantized operator returns the dtype that it takes."""
        return Levels(float(scale), int(zero_point), self.low, self.high)

    def nearest(self, x: Tensor) -> Tensor:
        return on_grid(x, *self, by_reciprocal=True)


def codes_by_channel(x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int) -> Tensor:
    shape = [-1 if i == axis % x.ndim else 1 for i in range(x.ndim)]
    steps = (x * (1 / scales.float()).reshape(shape)).round()
    return (steps.double() + zero_points.reshape(shape)).clamp(low, high).long()


def dynamically_quantized(x: Tensor, low: int, high: int, is_symmetric: bool = False) -> Tensor:
    """In the operators that a dynamic PT2E model has."""
    ops, dtype = torch.ops.quantized_decomposed, torch.int8 if low < 0 else torch.uint8
    choose = ops.choose_qparams_symmetric if is_symmetric else ops.choose_qparams
    scale, zero_point = choose.tensor(x, low, high, torch.finfo(torch.float32).eps, dtype)
    codes = ops.quantize_per_tensor.tensor(x, scale, zero_point, low, high, dtype)
    values: Tensor = ops.dequantize_per_tensor.tensor(codes, scale, zero_point, low, high, dtype)
    return values
