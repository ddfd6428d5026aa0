"""Weights that torch has packed for its kernels, as modules that hold plain tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from hwsim.frontend.quantizers import dequantize_per_channel, dequantize_per_tensor


class Packed(nn.Module):
    """As it is, this stands for a kind that only operators that are refused take."""


class Weights(Packed):
    weight: Tensor
    scales: Tensor
    zero_points: Tensor
    bias: Tensor | None

    def __init__(self, codes: Tensor, scales: Tensor, zero_points: Tensor, axis: int | None) -> None:
        super().__init__()
        self.axis = axis
        self.register_buffer("weight", codes.contiguous())
        self.register_buffer("bias", None)
        if axis is None:
            self.scale, self.zero_point = float(scales), int(zero_points)
        else:
            self.register_buffer("scales", scales.float())
            self.register_buffer("zero_points", zero_points.long())
        self.geometry: dict[str, Any] = {}
        """A convolution's keyword arguments."""
        self.can_reduce_range = False
        """Whether the kernel that it was packed for heeds a dynamic operator's `reduce_range`."""

    @classmethod
    def of(cls, quantized: Tensor) -> "Weights":
        if quantized.qscheme() == torch.per_tensor_affine:
            scale = torch.tensor(quantized.q_scale(), dtype=torch.float64)
            return cls(quantized.int_repr(), scale, torch.tensor(quantized.q_zero_point()), None)
        scales, zero_points = quantized.q_per_channel_scales(), quantized.q_per_channel_zero_points()
        return cls(quantized.int_repr(), scales, zero_points, quantized.q_per_channel_axis())

    def values(self) -> Tensor:
        values: Tensor
        if self.axis is None:
            values = dequantize_per_tensor(self.weight, self.scale, self.zero_point)
        else:
            values = dequantize_per_channel(self.weight, self.scales, self.zero_points, self.axis)
        return values


class Table(Packed):
    """An embedding's rows, as torch's own kernel decodes them. Its zero points are no integers."""

    weight: Tensor

    def __init__(self, packed: Any) -> None:
        super().__init__()
        ops = torch.ops.quantized
        rows = ops.embedding_bag_unpack(packed)
        look_up = ops.embedding_4bit if rows.dtype == torch.quint4x2 else ops.embedding_byte
        self.register_buffer("weight", look_up(packed, torch.arange(len(rows))))


def unpacked(packed: Any, is_dynamic: bool) -> Packed:
    kind = packed._type().name()
    if kind.startswith("Embedding"):
        return Table(packed)
    if not (kind.startswith(("Conv", "Linear")) and ".quantized." in packed._type().qualified_name()):
        return Packed()
    quantized, bias = packed.unpack()
    if not quantized.is_quantized:
        return Packed()
    weights = Weights.of(quantized)
    weights.bias = None if bias is None else bias.detach().clone()
    if kind.startswith("Conv"):
        keys = ["stride", "padding", "dilation", "groups"] + ["output_padding"] * packed.transpose()
        weights.geometry = {key: getattr(packed, key)() for key in keys}
    elif is_dynamic:
        weights.can_reduce_range = _heeds_reduce_range(packed, quantized.shape[1])
    return weights


def _heeds_reduce_range(packed: Any, width: int) -> bool:
    """qnnpack does not, and packed weights do not tell their engine, which may no longer be the current one."""
    probe = torch.arange(8.0 * width).sin().reshape(8, width)
    full, reduced = (torch.ops.quantized.linear_dynamic(probe, packed, reduce) for reduce in (False, True))
    return not torch.equal(full, reduced)


def reference_weights(layer: Any) -> Weights | None:
    """Of a reference-quantized layer, which quantizes its float weights at each call. None if they stay floats."""
    if layer.weight_qscheme not in (torch.per_tensor_affine, torch.per_channel_affine):
        return None
    quantized = layer.get_quantized_weight().detach()
    if quantized.is_quantized:
        return Weights.of(quantized)
    axis = layer.weight_axis_int if layer.weight_qscheme == torch.per_channel_affine else None
    return (
        None if quantized.is_floating_point() else Weights(quantized, layer.weight_scale, layer.weight_zero_point, axis)
    )
