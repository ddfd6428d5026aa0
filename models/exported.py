"""Programs from torch.export, in memory or in .pt2 files."""

import importlib
import os
import zipfile
from pathlib import Path

import torch
from torch.export import ExportedProgram

from hwsim.errors import ModelError, first_line
from hwsim.frontend.isolation import muted
from hwsim.models.hugging_face import import_transformers
from hwsim.models.loaded import LoadedModel
from hwsim.models.preprocess import MAX_EDGE, Preprocess

MAX_GROWTH_BYTES = 1 << 30
"""How much more a file may unpack to than its size. torch itself compresses nothing."""


def load_pt2(path: Path) -> LoadedModel:
    """A file that torch.export.save wrote. Loading one may unpickle, and so run code."""
    try:
        with muted():
            with zipfile.ZipFile(path) as archive:
                _check_members(path, archive)
                _register_what_it_uses(path, archive)
            with open(path, "rb") as file:
                return from_program(torch.export.load(file))
    except ModelError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        # torch logs the cause, and then raises an error that only points to the log.
        if "warnings above" in reason or isinstance(error, zipfile.BadZipFile):
            reason = "it is damaged, uses unknown operators, or is not from this version's torch.export.save"
        raise ModelError(f"cannot load {path}: {reason}") from error


def from_program(program: ExportedProgram) -> LoadedModel:
    """The program as a module. Its mode was fixed at export, and .eval() on it raises."""
    names = program.graph_signature.user_inputs
    inputs = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    tensors = [value for value in inputs if isinstance(value, torch.Tensor) and value.ndim]
    return LoadedModel(program.module(), _image_preprocess(tensors[0]) if len(tensors) == 1 else None)


def _image_preprocess(example: torch.Tensor) -> Preprocess | None:
    shape = example.shape[1:]
    is_static = all(isinstance(size, int) and size <= MAX_EDGE // 2 for size in shape)
    is_image = example.is_floating_point() and is_static and len(shape) == 3 and shape[0] in (1, 3)
    return Preprocess.for_shape(shape) if is_image else None


def _check_members(path: Path, archive: zipfile.ZipFile) -> None:
    members = archive.infolist()
    if sum(member.file_size for member in members) > os.path.getsize(path) + MAX_GROWTH_BYTES:
        raise ModelError(f"{path} unpacks to more than the limit of {MAX_GROWTH_BYTES >> 30} GiB above its size")
    # torch writes checksums unless told not to, but never compares them.
    if any(member.CRC for member in members) and (name := archive.testzip()):
        raise ModelError(f"{path} is damaged: {name!r} does not match its checksum")


def _register_what_it_uses(path: Path, archive: zipfile.ZipFile) -> None:
    """A graph names its operators and output classes, but torch does not import their owners."""
    graphs = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/model.json"))
    if b"torch.ops.quantized_decomposed." in graphs:
        importlib.import_module("torch.ao.quantization.fx._decomposed")
    if b"torch.ops.torchao." in graphs:
        importlib.import_module("torchao.quantization")
    if b"transformers.modeling_outputs." in graphs:
        import_transformers(str(path))
        importlib.import_module("transformers.modeling_outputs")
