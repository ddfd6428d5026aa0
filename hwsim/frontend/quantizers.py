"""Quantizers that survive torch.export. Every importer writes its model with these, as PT2E does with torch's."""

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
    codes = quantize_per_tensor(
        x, scale, zero_point, low, high, storage_for(low, high), by_reciprocal, zero_point_first
    )
    values: Tensor = dequantize_per_tensor(codes, scale, zero_point)
    return values
