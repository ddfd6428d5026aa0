"""Models in .onnx files."""

from pathlib import Path

from hwsim.errors import needing_extra
from hwsim.models.loaded import LoadedModel
from hwsim.models.preprocess import MAX_EDGE, Preprocess


def load_onnx(path: Path) -> LoadedModel:
    """Reading one runs no code from it."""
    with needing_extra("onnx", "reading an ONNX model"):
        from hwsim.frontend.importers.onnx import read_onnx
    module = read_onnx(path)
    shape = module.example_inputs[0].shape[1:] if module.example_inputs else ()
    is_image = len(shape) == 3 and shape[0] in (1, 3) and max(shape) <= MAX_EDGE // 2
    return LoadedModel(module, Preprocess.for_shape(shape) if is_image else None)
