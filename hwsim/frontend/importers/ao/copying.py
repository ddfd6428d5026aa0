"""A copy of a module tree, with stand-ins for all that torch.export cannot capture. Float weights are shared."""

import copy
import re
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from hwsim.frontend.importers.ao.fake import frozen, is_a, is_fake_quantizer
from hwsim.frontend.importers.ao.packed import reference_weights, unpacked

PATH = "_hwsim_path"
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
    for name, child in module._modules.items():
        if child is not None:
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
    """Or a zero point. As buffers, their values would be unknown while the model is exported."""
    if isinstance(module, GraphModule):
        return value.ndim == 0 and _FX_SCALE.search(name) is not None
    return value.numel() == 1 and name.removeprefix("output_") in ("scale", "zero_point")
