"""Models in .onnx files."""

from pathlib import Path

from hwsim.errors import needing_extra
from hwsim.models.loaded import LoadedModel
from hwsim.models.recipes import InputType


def load_onnx(path: Path) -> LoadedModel:
    """Reading one runs no code from it."""
    with needing_extra("onnx", "reading an ONNX model"):
        from hwsim.frontend.importers.onnx import read_onnx
    module = read_onnx(path)
    port, *others = module._onnx.ports
    if others or not port.shape:
        return LoadedModel(module)
    return LoadedModel(module, takes=InputType(str(port.dtype).removeprefix("torch."), tuple(port.shape[1:])))
