"""Models that were quantized elsewhere, rewritten with `frontend.quantizers` so that torch.export can capture them."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.export import ExportedProgram

from hwsim.errors import ModelError, needing_extra
from hwsim.frontend.calls import ModelCall
from hwsim.io import StrPath

if TYPE_CHECKING:
    from hwsim.frontend.importers.tflite import TfliteModule


def as_module(model: Any) -> tuple[torch.nn.Module, Any]:
    """Whatever `compile` takes as a module, and an example input if the model states its shapes."""
    if isinstance(model, ExportedProgram):
        return as_module(model.module())
    if isinstance(model, torch.nn.Module):
        _check_importable(model)
        return model, getattr(model, "example_inputs", None) if _is_from(model, __name__) else None
    if isinstance(model, str | os.PathLike) and is_tflite(model):
        return as_module(read_tflite(model))
    if not isinstance(model, str | os.PathLike) and not _is_from(model, "onnx", "qonnx"):
        raise ModelError(f"compile takes a torch.nn.Module, an ExportedProgram or an ONNX model, not {_what(model)}")
    with needing_extra("onnx", "reading an ONNX model"):
        from hwsim.frontend.importers.onnx import read_onnx
    return as_module(read_onnx(model))


def is_tflite(path: StrPath) -> bool:
    return os.fspath(path).lower().endswith((".tflite", ".lite"))


def read_tflite(path: StrPath, *, pass_state: bool = False) -> "TfliteModule":
    """A .tflite file as a module for `compile`. It returns one tensor, or several in a dict.

    With `pass_state`, the states of recurrent and streaming layers follow the file's own inputs and outputs.
    """
    with needing_extra("tflite", "reading a .tflite file"):
        from hwsim.frontend.importers.tflite import module_of
    return module_of(path, pass_state)


def _what(value: object) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__}; pass an instance of it"
    if isinstance(value, Mapping):
        return "a dict; load a state dict into its model first"
    return f"{type(value).__name__}{'; call it in the forward of a module' if callable(value) else ''}"


def _check_importable(model: torch.nn.Module) -> None:
    if isinstance(model, torch.jit.ScriptModule):
        raise ModelError("a TorchScript module cannot be captured; pass the module that it was made from, or ONNX")
    for path, module in model.named_modules():
        where = f"the module {path}" if path else "the model"
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        for x in tensors:
            if torch.nn.parameter.is_lazy(x):
                raise ModelError(f"{where} is lazy and has no weights yet; call the model once first")
            if x.is_meta:
                raise ModelError(f"{where} is on the meta device and has no weights; load them first")
            if _is_from(x, "torchao"):
                continue  # Its importer reads it, or names it.
            if x.layout != torch.strided or (_is_wrapper(x) and _is_wrapper(x.cpu())):
                what = type(x).__name__ if x.layout == torch.strided else x.layout
                raise ModelError(f"{where} holds a {what} tensor; replace it with a plain, dense one")


def _is_wrapper(x: torch.Tensor) -> bool:
    """Whether it is a subclass with operators of its own. That of a device's back end is plain once on the CPU."""
    return type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def with_own_quantizers(model: torch.nn.Module, call: ModelCall) -> torch.nn.Module:
    """A module that takes and returns the same. The model is left as it is."""
    if _is_from(model, f"{__name__}.tflite"):
        return cast("TfliteModule", model).sized_for(call)
    if any(_is_from(part, "brevitas") for part in model.modules()):
        with needing_extra("onnx", "importing a Brevitas model"):
            from hwsim.frontend.importers.brevitas import from_brevitas
        return from_brevitas(model, call)
    from hwsim.frontend.importers.ao import from_torch_ao

    return from_torch_ao(model)


def _is_from(value: object, *packages: str) -> bool:
    return any(f"{base.__module__}.".startswith(f"{name}.") for base in type(value).__mro__ for name in packages)
