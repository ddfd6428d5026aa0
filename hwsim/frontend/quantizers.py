"""Quantizers that survive torch.export. Every importer writes its model with these, as PT2E does with torch's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hwsim.errors import ModelError

_STORAGE = (torch.uint8, torch.int8, torch.int16, torch.int32)


@torch.library.custom_op("hwsim::quantize_per_tensor", mutates_args=())
def quantize_per_tensor(
    input: Tensor,
    scale: float,
    zero_point: int,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    by_reciprocal: bool = False,
    zero_point_first: bool = False,
) -> Tensor:
    """torch.ao multiplies by the scale's reciprocal, and QONNX adds the zero point before it rounds. Both move ties."""
    steps = input * (1 / scale) if by_reciprocal else input / scale
    codes = (steps + zero_point).round().double() if zero_point_first else steps.round().double() + zero_point
    return codes.clamp(quant_min, quant_max).to(dtype)


@torch.library.custom_op("hwsim::dequantize_per_tensor", mutates_args=())
def dequantize_per_tensor(input: Tensor, scale: float, zero_point: int) -> Tensor:
    return (input.long() - zero_point).float() * scale


@torch.library.custom_op("hwsim::dequantize_per_channel", mutates_args=())
def dequantize_per_channel(input: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> Tensor:
    shape = [-1 if i == axis else 1 for i in range(input.ndim)]
    return (input.long() - zero_points.reshape(shape)).float() * scales.reshape(shape).float()


@torch.library.custom_op("hwsim::round_to_float16", mutates_args=())
def round_to_float16(input: Tensor) -> Tensor:
    """The result is float32, as every float of a program is."""
    return input.half().float()


@torch.library.custom_op("hwsim::round_to_bfloat16", mutates_args=())
def round_to_bfloat16(input: Tensor) -> Tensor:
    return input.bfloat16().float()


quantize_per_tensor.register_fake(lambda x, scale, zero, low, high, dtype, *_: torch.empty_like(x, dtype=dtype))
for _op in (dequantize_per_tensor, dequantize_per_channel, round_to_float16, round_to_bfloat16):
    _op.register_fake(lambda x, *_: torch.empty_like(x, dtype=torch.float32))


def storage_for(low: int, high: int) -> torch.dtype:
    for dtype in _STORAGE:
        if torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max:
            return dtype
    raise ModelError(f"codes from {low} to {high} need more than 32 bits")


def on_grid(
    x: Tensor,
    scale: float,
    zero_point: int,
    low: int,
    high: int,
    by_reciprocal: bool = False,
    zero_point_first: bool = False,
) -> Tensor:
    """An activation's nearest values with codes from `low` to `high`, as floats."""
    dtype = storage_for(low, high)
    codes = quantize_per_tensor(x, scale, zero_point, low, high, dtype, by_reciprocal, zero_point_first)
    values: Tensor = dequantize_per_tensor(codes, scale, zero_point)
    return values


class Levels(NamedTuple):
    """The values that a quantized activation can take."""

    scale: float
    zero_point: int
    low: int
    high: int

    def moved(self, scale: float, zero_point: int) -> "Levels":
        """Other values for the same codes: a quantized operator returns the dtype that it takes."""
        return Levels(float(scale), int(zero_point), self.low, self.high)

    def nearest(self, x: Tensor) -> Tensor:
        return on_grid(x, *self, by_reciprocal=True)


def fake_quantize_channels(x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int) -> Any:
    """Round x as torch.ao does, with a scale for each channel. A constant keeps its codes."""
    shape = [-1 if i == axis % x.ndim else 1 for i in range(x.ndim)]
    steps = (x * (1 / scales.float()).reshape(shape)).round()
    codes = (steps.double() + zero_points.reshape(shape)).clamp(low, high).long()
    return dequantize_per_channel(codes, scales, zero_points, axis)
