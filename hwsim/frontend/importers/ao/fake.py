"""Fake-quantizers, frozen at their present scales."""

from collections.abc import Callable
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Registers the operators of a dynamic quantizer.
from torch import Tensor, nn

from hwsim.errors import ModelError
from hwsim.frontend.quantizers import Levels, fake_quantize_channels

_PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric, torch.per_channel_affine_float_qparams)
_SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)


def is_a(module: nn.Module, *class_names: str) -> bool:
    """Like isinstance, but by name, since torchao has its own copies of torch.ao's classes."""
    return any(base.__name__ in class_names and base.__module__.startswith("torch") for base in type(module).__mro__)


def is_fake_quantizer(module: nn.Module) -> bool:
    return is_a(module, "FakeQuantizeBase")


class _Frozen(nn.Module):
    def __init__(self, function: Callable[..., Tensor], *settings: Any) -> None:
        super().__init__()
        self.function, self.settings = function, settings

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.settings)


def _per_tensor(x: Tensor, *levels: Any) -> Tensor:
    # PT2E puts quantizers on integer tensors too, and they pass through.
    return Levels(*levels).nearest(x) if x.is_floating_point() else x


def _refuse(x: Tensor, reason: str) -> Tensor:
    """The refusal waits for a call, since a model may hold quantizers that it never uses."""
    raise ModelError(reason)


class _PerChannel(nn.Module):
    scales: Tensor
    zero_points: Tensor

    def __init__(self, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int) -> None:
        super().__init__()
        self.axis, self.low, self.high = axis, low, high
        self.register_buffer("scales", scales)
        self.register_buffer("zero_points", zero_points)

    def forward(self, x: Tensor) -> Tensor:
        # Zero points that are floats belong to an embedding's table, which never reaches the array.
        run = torch.fake_quantize_per_channel_affine if self.zero_points.is_floating_point() else fake_quantize_channels
        values: Tensor = run(x, self.scales, self.zero_points, self.axis % x.ndim, self.low, self.high)
        return values


def frozen(quantizer: Any, path: str) -> nn.Module:
    if not quantizer.fake_quant_enabled[0]:
        return nn.Identity()
    known = ("FakeQuantize", "_LearnableFakeQuantize", "LearnableFakeQuantize")
    if not is_a(quantizer, *known) or not type(quantizer).forward.__module__.startswith("torch"):
        name = type(quantizer).__name__
        return _Frozen(_refuse, f"{path} is a {name}, a fake-quantizer whose arithmetic hwsim does not know")
    observer, is_learnable = quantizer.activation_post_process, not is_a(quantizer, "FakeQuantize")
    limits = quantizer if is_learnable else observer
    low, high = limits.quant_min, limits.quant_max
    if getattr(observer, "is_dynamic", False):
        return _Frozen(dynamically_quantized, low, high, quantizer.qscheme in _SYMMETRIC)
    if _is_uncalibrated(quantizer):
        return _Frozen(_refuse, f"the fake-quantizer {path} has seen no data; train or calibrate the model first")
    scales, zero_points = (x.detach().cpu().clone() for x in (quantizer.scale, quantizer.zero_point))
    if is_learnable:
        scales = scales.clamp(min=float(quantizer.eps))
        zero_points = (zero_points * (quantizer.qscheme not in _SYMMETRIC)).round().clamp(low, high).long()
    elif is_a(quantizer, "FusedMovingAvgObsFakeQuantize"):
        scales, zero_points = _from_running_range(quantizer)
    if not (scales.isfinite() & (scales > 0)).all():
        return _Frozen(_refuse, f"the fake-quantizer {path} has a scale that is not a positive number")
    if quantizer.qscheme in _PER_CHANNEL:
        return _PerChannel(scales.float(), zero_points, quantizer.ch_axis, low, high)
    return _Frozen(_per_tensor, float(scales.float()), int(zero_points), low, high)


def _is_uncalibrated(quantizer: Any) -> bool:
    """Whether its observer has no range, and nobody has set a scale by hand."""
    least = getattr(quantizer.activation_post_process, "min_val", None)
    has_no_range = least is not None and (least.numel() == 0 or bool(least.isposinf().all()))
    return has_no_range and bool((quantizer.scale == 1).all())


def _from_running_range(quantizer: Any) -> tuple[Tensor, Tensor]:
    """The fused kernel works its scale out at each call, so the stored one may be stale."""
    observer = quantizer.activation_post_process
    least, most = (x.cpu().float().clone() for x in (observer.min_val, observer.max_val))
    scales, zero_points = least.new_ones(least.numel()), torch.zeros(least.numel(), dtype=torch.int32)
    observes, quantizes = torch.tensor([0]), torch.tensor([1])
    settings = (0.0, observer.quant_min, observer.quant_max, 0, quantizer.is_per_channel, quantizer.is_symmetric_quant)
    zeros = least.new_zeros(least.numel(), 1)
    torch.fused_moving_avg_obs_fake_quant(zeros, observes, quantizes, least, most, scales, zero_points, *settings)
    return scales, zero_points


def dynamically_quantized(x: Tensor, low: int, high: int, is_symmetric: bool = False) -> Tensor:
    """Quantize and dequantize x with the operators that a dynamic PT2E model has."""
    ops, dtype = torch.ops.quantized_decomposed, torch.int8 if low < 0 else torch.uint8
    choose = ops.choose_qparams_symmetric if is_symmetric else ops.choose_qparams
    scale, zero_point = choose.tensor(x, low, high, torch.finfo(torch.float32).eps, dtype)
    codes = ops.quantize_per_tensor.tensor(x, scale, zero_point, low, high, dtype)
    values: Tensor = ops.dequantize_per_tensor.tensor(codes, scale, zero_point, low, high, dtype)
    return values
