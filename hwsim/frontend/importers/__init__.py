"""Models that were quantized elsewhere, rewritten with `frontend.quantizers` so that torch.export can capture them."""

import os
from typing import Any

import torch
from torch.export import ExportedProgram

from hwsim.errors import ModelError, needing_extra
from hwsim.frontend.calls import Call


def as_module(model: Any) -> tuple[torch.nn.Module, Any]:
    """Whatever `compile` takes as a module, and an example input if the model states its shapes."""
    if isinstance(model, ExportedProgram):
        return model.module(), None
    if isinstance(model, torch.nn.Module):
        return model, getattr(model, "example_inputs", None) if _is_from(model, __name__) else None
    if not isinstance(model, str | os.PathLike) and not _is_from(model, "onnx", "qonnx"):
        raise ModelError(
            f"compile takes a torch.nn.Module, an ExportedProgram or an ONNX model, not {type(model).__name__}"
        )
    with needing_extra("onnx", "reading an ONNX model"):
        from hwsim.frontend.importers.onnx import read_onnx
    return as_module(read_onnx(model))


def with_own_quantizers(model: torch.nn.Module, call: Call) -> torch.nn.Module:
    """A module that takes and returns the same. The model is left as it is."""
    if any(_is_from(part, "brevitas") for part in model.modules()):
        with needing_extra("onnx", "importing a Brevitas model"):
            from hwsim.frontend.importers.brevitas import from_brevitas
        return from_brevitas(model, call)
    from hwsim.frontend.importers.ao import from_torch_ao

    return from_torch_ao(model)


def _is_from(value: object, *packages: str) -> bool:
    return any(f"{base.__module__}.".startswith(f"{name}.") for base in type(value).__mro__ for name in packages)
