"""A copy of a module tree, with plain stand-ins for packed weights and all else that torch.export cannot capture."""

import copy
import re
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from hwsim.frontend.importers.ao.fake import frozen, is_a, is_fake_quantizer
from hwsim.frontend.importers.ao.torchao_layers import is_torchao_layer, make_plain
from hwsim.frontend.quantizers import dequantize_per_channel, dequantize_per_tensor

PATH = "_hwsim_path"
ORIGINAL = "_hwsim_original"
"""The attribute of a copy that holds the user's model, in a tuple so that it is no submodule."""
_QUANTIZED_PACKAGE = re.compile(r"torch\.ao\.nn\.(\w+\.)?quantized\.")
_FX_SCALE = re.compile(r"(^|_)(scale|zero_point)_\d+$")
_QUANTIZING = (torch.quantize_per_tensor, torch.quantize_per_channel, torch.quantize_per_tensor_dynamic)


def is_quantized_op(function: Any) -> bool:
    return getattr(function, "_qualified_op_name", "").startswith("quantized::")


def is_converted(module: nn.Module) -> bool:
    if isinstance(module, GraphModule):
        return any(node.target in _QUANTIZING or is_quantized_op(node.target) for node in module.graph.nodes)
    is_quantized = any(_QUANTIZED_PACKAGE.match(base.__module__) for base in type(module).__mro__)
    return is_quantized and not is_a(module, "FloatFunctional", "FXFloatFunctional")


def copied(model: nn.Module) -> nn.Module:
    copies: dict[int, nn.Module] = {}
    root = _copy(model, "", copies, is_dynamic=False)
    # A plain list of submodules, or a bound method, must not lead back to the user's model.
    for twin in copies.values():
        vars(twin).update({key: _redirected(x, copies) for key, x in vars(twin).items() if key != "_modules"})
    vars(root)[ORIGINAL] = (model,)
    return root


def _redirected(value: Any, copies: dict[int, nn.Module]) -> Any:
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if type(value) in (list, tuple):
        return type(value)(_redirected(item, copies) for item in value)
    if type(value) is dict:
        return {key: _redirected(item, copies) for key, item in value.items()}
    return copies.get(id(value), value)


def _copy(module: nn.Module, path: str, copies: dict[int, nn.Module], is_dynamic: bool) -> nn.Module:
    if id(module) in copies:
        return copies[id(module)]
    if is_fake_quantizer(module):
        return copies.setdefault(id(module), frozen(module, path or "(the model itself)"))
    if is_a(module, "PlaceholderObserver", "NoopObserver", "ReuseInputObserver"):
        return copies.setdefault(id(module), nn.Identity())
    # Not copy.copy: quantized modules and GraphModules would pack or compile themselves again.
    twin = copies[id(module)] = object.__new__(type(module))
    state = vars(twin)
    state.update({key: copy.copy(x) if isinstance(x, dict | set) else x for key, x in vars(module).items()})
    state.update({PATH: path, "training": False})
    is_dynamic = is_dynamic or _has_dynamic_layers(module)
    if is_torchao_layer(module):
        make_plain(twin, path)
    for name, child in module._modules.items():
        if child is not None and name in twin._modules:
            twin._modules[name] = _copy(child, f"{path}.{name}".lstrip("."), copies, is_dynamic)
    _replace_state(twin, is_dynamic)
    if is_a(module, "ReferenceQuantizedModule") and (weights := reference_weights(module)) is not None:
        twin._modules["_packed_params"], state["get_weight"] = weights, weights.values
    return twin


def _has_dynamic_layers(module: nn.Module) -> bool:
    if isinstance(module, GraphModule):
        return any(is_quantized_op(node.target) and "dynamic" in str(node.target) for node in module.graph.nodes)
    return any(".quantized.dynamic." in base.__module__ for base in type(module).__mro__)


def _replace_state(twin: nn.Module, is_dynamic: bool) -> None:
    state, has_scales = vars(twin), is_converted(twin)
    for store in (state, state["_buffers"], state["_parameters"]):
        for name, value in list(store.items()):
            if isinstance(value, torch.ScriptObject):
                twin._modules[name] = unpacked(store.pop(name), is_dynamic)
            elif not isinstance(value, Tensor):
                continue
            elif has_scales and _is_scale(twin, name, value):
                state[name] = store.pop(name).item()
            elif value.is_quantized:
                twin._buffers[name] = store.pop(name).dequantize()
            elif value.device.type != "cpu" or (value.is_floating_point() and value.dtype != torch.float32):
                moved = value.detach().to("cpu", torch.float32 if value.is_floating_point() else value.dtype)
                store[name] = nn.Parameter(moved, False) if isinstance(value, nn.Parameter) else moved


def _is_scale(module: nn.Module, name: str, value: Tensor) -> bool:
    """Whether it is a scale or a zero point. As a buffer, its value would be unknown during export."""
    if isinstance(module, GraphModule):
        return value.ndim == 0 and _FX_SCALE.search(name) is not None
    return value.numel() == 1 and name.removeprefix("output_") in ("scale", "zero_point")


class Packed(nn.Module):
    """The stand-in for packed parameters. The base class serves kinds whose operators are all refused."""


class UnpackedWeights(Packed):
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
    def of(cls, quantized: Tensor) -> "UnpackedWeights":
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


class UnpackedEmbedding(Packed):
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
        return UnpackedEmbedding(packed)
    if not (kind.startswith(("Conv", "Linear")) and ".quantized." in packed._type().qualified_name()):
        return Packed()
    quantized, bias = packed.unpack()
    if not quantized.is_quantized:
        return Packed()
    weights = UnpackedWeights.of(quantized)
    weights.bias = None if bias is None else bias.detach().clone()
    if kind.startswith("Conv"):
        keys = ["stride", "padding", "dilation", "groups"] + ["output_padding"] * packed.transpose()
        weights.geometry = {key: getattr(packed, key)() for key in keys}
    elif is_dynamic:
        weights.can_reduce_range = _heeds_reduce_range(packed, quantized.shape[1])
    return weights


def _heeds_reduce_range(packed: Any, width: int) -> bool:
    """Find by trial whether the kernel heeds reduce_range. qnnpack does not, and packed weights hide their engine."""
    probe = torch.arange(8.0 * width).sin().reshape(8, width)
    full, reduced = (torch.ops.quantized.linear_dynamic(probe, packed, reduce) for reduce in (False, True))
    return not torch.equal(full, reduced)


def reference_weights(layer: Any) -> UnpackedWeights | None:
    """The codes of a reference-quantized layer, which quantizes its weights at each call. None if they stay floats."""
    if layer.weight_qscheme not in (torch.per_tensor_affine, torch.per_channel_affine):
        return None
    quantized = layer.get_quantized_weight().detach()
    if quantized.is_quantized:
        return UnpackedWeights.of(quantized)
    axis = layer.weight_axis_int if layer.weight_qscheme == torch.per_channel_affine else None
    if quantized.is_floating_point():
        return None
    return UnpackedWeights(quantized, layer.weight_scale, layer.weight_zero_point, axis)
