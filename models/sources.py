"""Finding and loading a model from the name that a user gives."""

import os
import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from hwsim.errors import ModelError, needing_extra, suggest
from hwsim.frontend.importers import is_tflite, read_tflite
from hwsim.frontend.kinds import task_of
from hwsim.io import StrPath
from hwsim.models.audio import AudioFeatures
from hwsim.models.dataset import Dataset
from hwsim.models.exported import load_pt2
from hwsim.models.hugging_face import class_names_of, load_hugging_face
from hwsim.models.loaded import InputType, LoadedModel, chosen_preprocess
from hwsim.models.preprocess import Preprocess, Preprocessor
from hwsim.models.tokenizer import Tokenizer
from hwsim.models.zoo import BUILTIN, DIGIT_NAMES, DIGIT_SHAPE, load_builtin, load_digits
from hwsim.usercode import function_in, import_file, running

__all__ = ["LoadedModel", "load_model"]

_Reader = Preprocessor | Tokenizer | AudioFeatures
_FORMS = (
    "a built-in name, a Hugging Face owner/name or folder, file.py:function, a .pt2, .onnx or .tflite file "
    "or a saved program"
)
_HUB_ID = re.compile(r"\w[\w-]*/\w[\w.-]*", re.ASCII)
_REBUILD = "pass file.py:function, where the function builds the model"
_CHECKPOINT = f"is a checkpoint; {_REBUILD} and loads it, or a .pt2 file from torch.export.save"
_OTHER_RUNTIME = f"is for another runtime; {_REBUILD}, or an .onnx, .tflite or .pt2 file"
_ADVICE = {
    **dict.fromkeys([".pt", ".pth", ".ckpt", ".bin", ".pkl"], _CHECKPOINT),
    **dict.fromkeys([".h5", ".keras", ".pb"], _OTHER_RUNTIME),
    ".safetensors": f"holds only weights; pass its Hugging Face folder, or {_REBUILD.removeprefix('pass ')}",
}


def load_model(name: str, preprocess: StrPath | None = None, image_size: int | None = None) -> LoadedModel:
    """A built-in model, a Hugging Face id or folder, an .onnx, .tflite or .pt2 file, or `file.py:function`.

    Only the last runs code, and only a name of the form owner/name that is not a path reaches the network.
    `preprocess` is "imagenet", "unit", "raw" or a file of settings, and takes the place of the model's own.
    """
    model = _load(name, with_processor=preprocess is None)
    takes = model.takes or _exported_input(model.module)
    if preprocess is not None and (model.tokenizer or model.audio) and model.reader.kind != "image2text":
        raise ModelError(f"--preprocess is for images, and {name} takes {'audio' if model.audio else 'text'}")
    return replace(model, takes=takes, preprocess=chosen_preprocess(preprocess, image_size, model.preprocess, takes))


def _exported_input(module: nn.Module) -> InputType | None:
    nodes = module.graph.find_nodes(op="placeholder") if isinstance(module, torch.fx.GraphModule) else ()
    tensors = [x for node in nodes if isinstance(x := node.meta.get("val"), torch.Tensor) and x.ndim]
    if len(tensors) != 1:
        return None
    shape = tuple(length if isinstance(length, int) else None for length in tensors[0].shape[1:])
    return InputType(str(tensors[0].dtype).removeprefix("torch."), shape)


def _load(name: str, with_processor: bool) -> LoadedModel:
    if name in BUILTIN:
        return _load_builtin(name)
    location = os.path.expanduser(name)
    if os.path.isdir(location):
        if not os.path.isfile(os.path.join(location, "config.json")):
            raise ModelError(f"the folder {name} has no config.json; pass one that save_pretrained wrote")
        return load_hugging_face(location, with_processor)

    file, _, function = location.rpartition(":")
    if file.endswith(".py") and function:
        return _load_function(_existing(file), function)
    suffix = Path(location.removesuffix(":")).suffix.lower()
    if suffix == ".py":
        raise ModelError(f"name the function that builds the model, as in {name.removesuffix(':')}:build")
    if suffix == ".pt2":
        return LoadedModel(load_pt2(_existing(location)))
    if suffix == ".onnx":
        return _load_onnx(_existing(location))
    if is_tflite(location):
        return _load_tflite(_existing(location))
    if suffix in _ADVICE:
        raise ModelError(f"{name} {_ADVICE[suffix]}")
    if os.path.exists(location):
        raise ModelError(f"{name} is not a model; pass {_FORMS}")
    if _HUB_ID.fullmatch(name) and suffix != ".hwsim":
        return load_hugging_face(name, with_processor)
    if suffix or "/" in name or os.sep in name:
        raise ModelError(f"there is no file or folder '{name}'; pass {_FORMS}")
    raise ModelError(
        f"no built-in model or folder is called '{name}' (a Hugging Face id reads owner/name); {suggest(name, BUILTIN)}"
    )


def _load_builtin(name: str) -> LoadedModel:
    return LoadedModel(
        load_builtin(name),
        Preprocess.for_shape(DIGIT_SHAPE),
        DIGIT_NAMES,
        data=Dataset.from_arrays(*load_digits("test")),
        calibration=Dataset.from_arrays(*load_digits("calibration")),
    )


def _existing(file: str) -> Path:
    if not os.path.isfile(file):
        raise ModelError(f"there is no file '{file}'; pass {_FORMS}")
    return Path(file)


def _load_function(path: Path, function_name: str) -> LoadedModel:
    """Run the file, call the function with no arguments, and put the model it returns in eval mode."""
    label = f"{path}:{function_name}"
    source = import_file(path, ModelError, label)
    result: object = getattr(source, function_name, None)
    if not isinstance(result, nn.Module | ExportedProgram):
        function = function_in(source, path, function_name, ModelError)
        with running(path, ModelError, label):
            result = function()

    model, readers = result, []
    if isinstance(result, tuple) and result and all(isinstance(x, _Reader | None) for x in result[1:]):
        model, *readers = result
    if not isinstance(model, nn.Module | ExportedProgram):
        raise ModelError(
            f"{label} returned {type(model).__name__}; return an nn.Module, an ExportedProgram, "
            "or one of them paired with a Preprocess, a Tokenizer or AudioFeatures"
        )
    with running(path, ModelError, label):
        module = model.module() if isinstance(model, ExportedProgram) else _in_eval(model)
    preprocess = next((x for x in readers if isinstance(x, Preprocessor)), None)
    audio = next((x for x in readers if isinstance(x, AudioFeatures)), None)
    tokenizer = next((x for x in readers if isinstance(x, Tokenizer)), None)
    if tokenizer and not (audio or preprocess):  # Otherwise it only spells out what the model writes.
        tokenizer = tokenizer.for_model(module.forward)
    task = task_of(module)
    has_classes = task is not None and task["kind"] in ("detection", "segmentation", "tokens")
    names = class_names_of(module.config) if has_classes or (audio and task == {"kind": "classification"}) else None
    return LoadedModel(module, preprocess, names, tokenizer=tokenizer, audio=audio, task=task)


def _in_eval(module: nn.Module) -> nn.Module:
    try:
        module.eval()
    except NotImplementedError:
        # An exported or PT2E module refuses, since its mode is fixed; any modules around it still need it.
        for part in module.modules():
            part.training = False
    return module


def _load_onnx(path: Path) -> LoadedModel:
    with needing_extra("onnx", "reading an ONNX model"):
        from hwsim.frontend.importers.onnx import read_onnx
    module = read_onnx(path)
    port, *others = module._onnx.ports
    if others or not port.shape:
        return LoadedModel(module)
    return LoadedModel(module, takes=InputType(str(port.dtype).removeprefix("torch."), tuple(port.shape[1:])))


def _load_tflite(path: Path) -> LoadedModel:
    module = read_tflite(path)
    port, *others = module.ports
    if others or not port.shape:
        return LoadedModel(module)
    shape = tuple(None if axis in port.free_axes else length for axis, length in enumerate(port.shape))[1:]
    codes = (port.scales.item(), port.zero_points.item()) if port.scales.size == 1 else ()
    return LoadedModel(module, takes=InputType(port.type, shape, *codes))
