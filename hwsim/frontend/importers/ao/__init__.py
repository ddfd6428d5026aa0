"""torch.ao models, eager or FX, converted or still with fake-quantizers, and torchao's.

A converted model runs on floats: each quantized operator becomes a float operation and a rounding.
"""

import functools
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from hwsim.errors import ModelError
from hwsim.frontend.importers.ao.copying import (
    PATH,
    Packed,
    UnpackedEmbedding,
    UnpackedWeights,
    copied,
    is_converted,
    is_quantized_op,
)
from hwsim.frontend.importers.ao.fake import dynamically_quantized, is_fake_quantizer
from hwsim.frontend.importers.ao.torchao_layers import has_torchao_layers
from hwsim.frontend.quantizers import Levels, fake_quantize_channels

_CODES = {torch.quint8: (0, 255), torch.qint8: (-128, 127), torch.qint32: (-(1 << 31), (1 << 31) - 1)}
_SCALES = ("output_scale", "scale", "Y_scale_i")
_ZERO_POINTS = ("output_zero_point", "zero_point", "Y_zero_point_i")


def from_torch_ao(model: nn.Module) -> nn.Module:
    """A copy that torch.export can capture, with floats for quantized tensors; any other model as it is."""
    if any(map(is_converted, model.modules())):
        return _intercepted(copied(model))
    return copied(model) if any(map(is_fake_quantizer, model.modules())) or has_torchao_layers(model) else model


def _convolution(function: Callable[..., Tensor], dimensions: int, x: Tensor, packed: UnpackedWeights) -> Tensor:
    weights = packed.values()
    # torch packs a 1-D convolution as one that is one pixel high.
    geometry = {key: x if key == "groups" else x[-dimensions:] for key, x in packed.geometry.items()}
    return function(x, weights.squeeze(2) if weights.ndim > dimensions + 2 else weights, packed.bias, **geometry)


def _linear(x: Tensor, packed: UnpackedWeights) -> Tensor:
    return functional.linear(x, packed.values(), packed.bias)


def _dynamic_linear(x: Tensor, packed: UnpackedWeights, reduce_range: bool = False) -> Tensor:
    return _linear(dynamically_quantized(x, 0, 127 if reduce_range and packed.can_reduce_range else 255), packed)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)


def _instance_norm(x: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    return functional.group_norm(x, x.shape[1], weight, bias, eps)


def _embedding(table: UnpackedEmbedding, indices: Tensor, pruned_weights: bool = False) -> Tensor:
    return functional.embedding(indices, table.weight)


_conv2d = partial(_convolution, functional.conv2d, 2)

# These take their arguments in the order of torch's schema, without the output's scale and zero point.
# prelu is left out: torch 2.13's kernel can scale positive inputs too, so there is no one result to follow.
_RESCALING: dict[str, Callable[..., Tensor]] = {
    "conv1d": partial(_convolution, functional.conv1d, 1),
    "conv2d": _conv2d,
    "conv_transpose1d": partial(_convolution, functional.conv_transpose1d, 1),
    "conv_transpose2d": partial(_convolution, functional.conv_transpose2d, 2),
    "conv2d_add": lambda x, other, packed: _conv2d(x, packed) + other,
    "linear": _linear,
    "linear_leaky_relu": lambda x, packed, slope: functional.leaky_relu(_linear(x, packed), slope),
    "linear_tanh": lambda x, packed: _linear(x, packed).tanh(),
    "add": torch.add,
    "mul": torch.mul,
    "matmul": torch.matmul,
    "cat": torch.cat,
    **dict.fromkeys(["batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"], _batch_norm),
    "layer_norm": functional.layer_norm,
    "group_norm": functional.group_norm,
    "instance_norm": _instance_norm,
    "hardswish": functional.hardswish,
    "leaky_relu": lambda x, slope, inplace: functional.leaky_relu(x, slope),
    "elu": torch.ops.aten.elu,
    "celu": torch.celu,
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
}
_RETURNING_FLOATS: dict[str, Callable[..., Tensor]] = {
    "linear_dynamic": _dynamic_linear,
    "embedding_byte": _embedding,
    "embedding_4bit": _embedding,
}


def _plus_number(x: Tensor, levels: Levels, number: float) -> tuple[Tensor, Levels]:
    """The number is rounded to whole steps. They move the zero point, and stretch the scale if that runs out."""
    scale, zero_point, low, high = levels
    steps = round(number / scale)
    wanted = zero_point - steps
    held = min(max(wanted, low), high)
    return x + steps * scale, levels.moved((high - low + abs(wanted - held)) / (high - low) * scale, held)


def _times_number(x: Tensor, levels: Levels, number: float) -> tuple[Tensor, Levels]:
    if number == 0:
        return x * 0, levels.moved(1, 0)
    zero_point = levels.zero_point if number > 0 else levels.high + levels.low - levels.zero_point
    return x * number, levels.moved(levels.scale * abs(number), zero_point)


_WITH_A_NUMBER = {"add": _plus_number, "mul": _times_number}

# Ordinary functions and methods that take quantized tensors, by name.
_KEEPING_CODES = {
    "reshape", "reshape_as", "view", "view_as", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose",
    "t", "T", "mT", "movedim", "swapaxes", "expand", "expand_as", "repeat", "repeat_interleave", "flip", "narrow",
    "select", "index_select", "getitem", "chunk", "split", "unbind", "contiguous", "clone", "detach", "cpu", "to",
    "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "dropout", "dropout1d", "dropout2d", "relu", "max_pool1d",
    "max_pool2d", "adaptive_max_pool2d", "max", "min",
}  # fmt: skip
_KEEPING_LEVELS = {
    "avg_pool1d", "avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "mean", "interpolate", "pad", "cat",
    "concat", "stack", "clamp", "clip", "hardtanh", "relu6", "leaky_relu", "threshold", "gelu", "masked_fill",
}  # fmt: skip
# The span of the results, and the share of it that lies below zero.
_WITH_FIXED_LEVELS = {"sigmoid": (1, 0.0), "hardsigmoid": (1, 0.0), "tanh": (2, 0.5)}


def _fixed_levels(name: str, given: Levels) -> Levels:
    (span, negative), count = _WITH_FIXED_LEVELS[name], given.high - given.low + 1
    return given.moved(span / count, given.low + int(negative * count))


def _code_range(dtype: torch.dtype) -> tuple[int, int]:
    if dtype not in _CODES:
        raise ModelError(f"the model quantizes to {dtype}; hwsim imports quint8, qint8 and qint32")
    return _CODES[dtype]


def _intercepted(copy: nn.Module) -> nn.Module:
    """Make a module run on floats. This changes its class, so pass a copy."""
    original = type(copy).forward

    @functools.wraps(original)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _QuantizedAsFloat():
            return original(self, *args, **kwargs)

    # torch.export would interpret a GraphModule's graph, and pass over its forward.
    base = nn.Module if isinstance(copy, GraphModule) else type(copy)
    copy.__class__ = type(type(copy).__name__, (base,), {"forward": forward})
    return copy


def _refusal(name: str, reason: str) -> ModelError:
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    path = next((vars(x)[PATH] for x in callers if isinstance(x, nn.Module) and PATH in vars(x)), "")
    return ModelError(f"{name} in {path or 'the model'} {reason}")


def _unknown(name: str) -> ModelError:
    return _refusal(name, "is a quantized operation that hwsim does not import; leave it in float (qconfig = None)")


def _name_of(function: Any) -> str:
    """One name for a function, its method, its in-place form and a property."""
    name: str = getattr(function, "__name__", str(function))
    return (function.__self__.__name__ if name == "__get__" else name).strip("_")


def _in_schema_order(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    overload = "new" if "new" in op.overloads() else "default"
    names = [argument.name for argument in getattr(op, overload)._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    return {name: given[name] for name in names if name in given}


class _QuantizedAsFloat(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._levels: Any = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        leaves = pytree.tree_leaves((args, kwargs))
        levels = next((self._levels[x] for x in leaves if isinstance(x, Tensor) and x in self._levels), None)
        if is_quantized_op(func):
            return self._quantized_op(func, levels, args, kwargs)
        if any(isinstance(x, Packed) for x in leaves) or name.startswith("quantized_"):
            raise _unknown(name)
        if func is torch.quantize_per_tensor:
            return self._quantize(*args, **kwargs)
        if func is torch.quantize_per_channel:
            return _quantize_by_channel(*args, **kwargs)
        if func is torch.quantize_per_tensor_dynamic:
            return _quantize_dynamically(*args, **kwargs)
        if name == "dequantize":
            return pytree.tree_map(torch.clone, args[0])
        if levels is None:
            return func(*args, **kwargs)
        return self._ordinary_op(name, functools.partial(func, *args, **kwargs), levels)

    def _rounded(self, x: Tensor, levels: Levels) -> Tensor:
        rounded = levels.nearest(x)
        self._levels[rounded] = levels
        return rounded

    def _quantize(self, input: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(scale, Tensor) or isinstance(zero_point, Tensor):
            raise _refusal("quantize_per_tensor", "takes its scale or zero point from a tensor; pass Python numbers")
        return self._rounded(input, Levels(float(scale), int(zero_point), *_code_range(dtype)))

    def _quantized_op(self, op: Any, levels: Levels | None, args: Any, kwargs: dict[str, Any]) -> Any:
        full_name, name = f"quantized.{op.__name__}", op.__name__
        has_relu = "_relu" in name and "leaky" not in name
        name = (name.replace("_relu", "") if has_relu else name).removesuffix("_scalar")
        finish: Callable[[Tensor], Tensor] = torch.relu if has_relu else lambda x: x
        if name in _RETURNING_FLOATS:
            return finish(_RETURNING_FLOATS[name](*args, **kwargs))
        if name not in {*_RESCALING, "relu6", "dropout"}:
            raise _unknown(full_name)
        if levels is None:
            raise _refusal(full_name, "gets floats, which torch refuses too; put a QuantStub before it")
        if name == "relu6":
            return self._ordinary_op(name, lambda: nn.functional.relu6(*args, **kwargs), levels)
        if name == "dropout":  # It hands its input on, scale and all.
            return self._rounded(args[0], levels)
        if name in _WITH_A_NUMBER and len(args) + len(kwargs) == 2:
            x, number = sorted([*args, *kwargs.values()], key=lambda x: not isinstance(x, Tensor))
            if isinstance(number, Tensor):
                raise _refusal(full_name, "takes its constant from a tensor; pass a Python number")
            result, levels = _WITH_A_NUMBER[name](x, levels, number)
            return self._rounded(finish(result), levels)
        given = _in_schema_order(op, args, kwargs)
        scale, zero_point = (given.pop(next(key for key in keys if key in given)) for keys in (_SCALES, _ZERO_POINTS))
        return self._rounded(finish(_RESCALING[name](*given.values())), levels.moved(scale, zero_point))

    def _ordinary_op(self, name: str, run: Callable[[], Any], levels: Levels) -> Any:
        answers = {"is_quantized": True, "q_scale": levels.scale, "q_zero_point": levels.zero_point}
        if name in answers:
            return answers[name]
        if name == "int_repr":
            raise _refusal(name, "reads a tensor's codes, which hwsim does not import; use dequantize()")
        if name in _WITH_FIXED_LEVELS:
            levels = _fixed_levels(name, levels)

        def held(x: Any) -> Any:
            if not (isinstance(x, Tensor) and x.is_floating_point()):
                return x
            if name in _KEEPING_LEVELS or name in _WITH_FIXED_LEVELS:
                is_in_place = x in self._levels
                x = x.copy_(levels.nearest(x)) if is_in_place else levels.nearest(x)
            elif name not in _KEEPING_CODES:
                raise _refusal(name, "takes a quantized tensor, which hwsim does not import; dequantize it first")
            self._levels[x] = levels
            return x

        result = run()
        return result if isinstance(result, torch.Size) else pytree.tree_map(held, result)


def _quantize_by_channel(input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: torch.dtype) -> Any:
    return fake_quantize_channels(input, scales, zero_points, axis, *_code_range(dtype))


def _quantize_dynamically(input: Tensor, dtype: torch.dtype, reduce_range: bool) -> Tensor:
    low, high = _code_range(dtype)
    return dynamically_quantized(input, *((low // 2, high // 2) if reduce_range else (low, high)))
