"""Models that a function in the user's own Python file builds."""

from dataclasses import replace
from pathlib import Path

from torch import nn
from torch.export import ExportedProgram

from hwsim.errors import ModelError
from hwsim.models.exported import from_program
from hwsim.models.loaded import LoadedModel
from hwsim.models.preprocess import Preprocessor
from hwsim.models.tokenizer import Tokenizer
from hwsim.usercode import function_in, import_file, running


def load_function(path: Path, function_name: str) -> LoadedModel:
    """Run the file, call the function with no arguments, and put the model it returns in eval mode."""
    label = f"{path}:{function_name}"
    source = import_file(path, ModelError, label)
    result: object = getattr(source, function_name, None)
    if not isinstance(result, nn.Module | ExportedProgram):
        function = function_in(source, path, function_name, ModelError)
        with running(path, ModelError, label):
            result = function()

    model, reader = result, None
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Preprocessor | Tokenizer | None):
        model, reader = result
    if not isinstance(model, nn.Module | ExportedProgram):
        raise ModelError(
            f"{label} returned {type(model).__name__}; return an nn.Module, an ExportedProgram, "
            "or one of them paired with a Preprocess or a Tokenizer"
        )
    with running(path, ModelError, label):
        loaded = from_program(model) if isinstance(model, ExportedProgram) else LoadedModel(_in_eval(model))
    if isinstance(reader, Tokenizer):
        return replace(loaded, tokenizer=reader.for_model(loaded.module.forward))
    return replace(loaded, preprocess=reader)


def _in_eval(module: nn.Module) -> nn.Module:
    try:
        module.eval()
    except NotImplementedError:
        # An exported or PT2E module refuses, since its mode is fixed; any modules around it still need it.
        for part in module.modules():
            part.training = False
    return module
