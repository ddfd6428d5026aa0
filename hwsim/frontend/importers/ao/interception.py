"""Running a converted model on floats, while keeping track of which of them torch would hold as codes."""

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from hwsim.errors import ModelError
from hwsim.frontend.importers.ao import operators
from hwsim.frontend.importers.ao.copying import PATH, is_quantized_op
from hwsim.frontend.importers.ao.levels import Levels, code_range, codes_by_channel, dynamically_quantized
from hwsim.frontend.importers.ao.packed import Packed
from hwsim.frontend.quantizers import dequantize_per_channel

_SCALES = ("output_scale", "scale", "Y_scale_i")
_ZERO_POINTS = ("output_zero_point", "zero_point", "Y_zero_point_i")


def intercepted(copy: nn.Module) -> nn.Module:
    """Changes the module's class, and so is for a copy."""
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
    """The same for a function, its method, its in-place form and a property."""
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
        return self._rounded(input, Levels(float(scale), int(zero_point), *code_range(dtype)))

    def _quantized_op(self, op: Any, levels: Levels | None, args: Any, kwargs: dict[str, Any]) -> Any:
        full_name, name = f"quantized.{op.__name__}", op.__name__
        has_relu = "_relu" in name and "leaky" not in name
        name = (name.replace("_relu", "") if has_relu else name).removesuffix("_scalar")
        finish: Callable[[Tensor], Tensor] = torch.relu if has_relu else lambda x: x
        if name in operators.RETURNING_FLOATS:
            return finish(operators.RETURNING_FLOATS[name](*args, **kwargs))
        if name not in {*operators.RESCALING, "relu6", "dropout"}:
            raise _unknown(full_name)
        if levels is None:
            raise _refusal(full_name, "gets floats, which torch refuses too; put a QuantStub before it")
        if name == "relu6":
            return self._ordinary_op(name, lambda: nn.functional.relu6(*args, **kwargs), levels)
        if name == "dropout":  # It hands its input on, scale and all.
            return self._rounded(args[0], levels)
        if name in operators.WITH_A_NUMBER and len(args) + len(kwargs) == 2:
            x, number = sorted([*args, *kwargs.values()], key=lambda x: not isinstance(x, Tensor))
            if isinstance(number, Tensor):
                raise _refusal(full_name, "takes its constant from a tensor; pass a Python number")
            result, levels = operators.WITH_A_NUMBER[name](x, levels, number)
            return self._rounded(finish(result), levels)
        given = _in_schema_order(op, args, kwargs)
        scale, zero_point = (given.pop(next(key for key in keys if key in given)) for keys in (_SCALES, _ZERO_POINTS))
        return self._rounded(finish(operators.RESCALING[name](*given.values())), levels.moved(scale, zero_point))

    def _ordinary_op(self, name: str, run: Callable[[], Any], levels: Levels) -> Any:
        answers = {"is_quantized": True, "q_scale": levels.scale, "q_zero_point": levels.zero_point}
        if name in answers:
            return answers[name]
        if name == "int_repr":
            raise _refusal(name, "reads a tensor's codes, which hwsim does not import; use dequantize()")
        if name in operators.WITH_FIXED_LEVELS:
            levels = operators.fixed_levels(name, levels)

        def held(x: Any) -> Any:
            if not (isinstance(x, Tensor) and x.is_floating_point()):
                return x
            if name in operators.KEEPING_LEVELS or name in operators.WITH_FIXED_LEVELS:
                is_in_place = x in self._levels
                x = x.copy_(levels.nearest(x)) if is_in_place else levels.nearest(x)
            elif name not in operators.KEEPING_CODES:
                raise _refusal(name, "takes a quantized tensor, which hwsim does not import; dequantize it first")
            self._levels[x] = levels
            return x

        result = run()
        return result if isinstance(result, torch.Size) else pytree.tree_map(held, result)


def _quantize_by_channel(input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: torch.dtype) -> Any:
    codes = codes_by_channel(input, scales, zero_points, axis, *code_range(dtype))
    return dequantize_per_channel(codes, scales, zero_points, axis)


def _quantize_dynamically(input: Tensor, dtype: torch.dtype, reduce_range: bool) -> Tensor:
    low, high = code_range(dtype)
    return dynamically_quantized(input, *((low // 2, high // 2) if reduce_range else (low, high)))
