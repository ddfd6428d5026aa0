"""Telling a model's inputs from the targets, among the named arrays of a file or of a sample."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from hwsim.errors import DataError
from hwsim.graph.program import Program, refs

_INPUT_KEYS = {
    *("x", "input", "inputs", "image", "images", "img", "data", "features"),
    *("pixel_values", "input_ids", "input_features", "input_values"),
}
_LABEL_KEYS = {"y", "label", "labels", "target", "targets"}
_SPLIT = "(?:train|test|val|valid|validation|eval|calib|calibration)"
_SPLIT_AFFIX = re.compile(f"^{_SPLIT}_|_{_SPLIT}$")


@dataclass(frozen=True)
class Arguments:
    """The names under which a model takes tensors, and those among them that it cannot do without."""

    names: tuple[str, ...] = ()
    required: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: Any) -> Self:
        """The arguments of a module or a program. None stands for a model that is not known."""
        if isinstance(model, Program):
            names = tuple(name for name, value in model.parameters.items() if any(True for _ in refs(value)))
            # An encoder-decoder makes its decoder's inputs itself.
            return cls(names, tuple(name for name in names if not name.startswith("decoder_")))
        try:
            found = inspect.signature(model.forward).parameters.values()
        except (AttributeError, ValueError):  # TorchScript has no signature, and an ONNX file's path no forward.
            return cls()
        named = [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        required = tuple(each.name for each in named if each.default is each.empty)
        # transformers gives every argument a default, and takes the targets as one.
        main = tuple(each.name for each in named if each.name == getattr(model, "main_input_name", None))
        names = tuple(each.name for each in named if each.name in required or each.name not in ("label", "labels"))
        return cls(names, required or main)


class Roles(NamedTuple):
    inputs: dict[str, str] | str
    """The key of each argument by its name, or the key of the only input."""
    labels: str | None

    @property
    def keys(self) -> list[str]:
        return [self.inputs] if isinstance(self.inputs, str) else list(self.inputs.values())


def roles_of(keys: Sequence[str], arguments: Arguments, where: object) -> Roles:
    """Keys that are named like the model's arguments are its inputs. A model's only input may have any usual name."""
    if not keys:
        raise DataError(f"{where} holds no arrays")
    stems = {key: _SPLIT_AFFIX.sub("", key.lower()) for key in keys}
    inputs = {name: name for name in arguments.names if name in keys}
    # An optional argument called y or target is there for the loss, unless the targets have a name of their own.
    if not any(stems[key] in _LABEL_KEYS for key in keys if key not in inputs):
        inputs = {name: name for name in inputs if name in arguments.required or stems[name] not in _LABEL_KEYS}
    others = [key for key in keys if key not in inputs]
    labels = [key for key in others if stems[key] in _LABEL_KEYS]
    if sorted(keys) == ["arr_0", "arr_1"] and len(arguments.required) < 2:  # np.savez(path, x, y)
        return Roles("arr_0", "arr_1")
    first = (arguments.required or arguments.names or ("",))[0]
    if len(arguments.required) < 2 and first not in inputs:
        usual = [key for key in others if stems[key] in _INPUT_KEYS] or [key for key in others if key not in labels]
        if len(usual) == 1:
            inputs = {first: usual[0]} | inputs
    if len(arguments.required) > 1 or inputs:
        for name in arguments.required:
            if name not in inputs:
                raise DataError(f"{where} lacks the model's input {name!r}; it has {_listed(keys)}")
    if not inputs or len(labels) > 1:
        wanted = f"each input by its argument's name ({_listed(arguments.names[:4])})" if arguments.names else ""
        raise DataError(
            f"{where}: cannot tell the inputs and the labels among {_listed(keys)}; "
            f"""call {wanted or "one array 'inputs'"}, and at most one 'labels'"""
        )
    is_first_alone = list(inputs) == [first] and first == (arguments.names or ("",))[0]
    return Roles(inputs[first] if is_first_alone else inputs, labels[0] if labels else None)


def check_unused(name: str, numbers: int, arguments: Arguments, lacks_labels: bool) -> None:
    """An array with these many `numbers` for each sample may be a misspelt input, or labels under another name."""
    if numbers > 1:
        takes = f"the model takes {_listed(arguments.names)}" if arguments.names else "one array is the input"
        raise DataError(f"{name} would be left unused, since {takes}; rename it, or leave it out")
    if lacks_labels:
        raise DataError(f"{name} has a number for each sample; call it 'labels', or leave it out")


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(map(repr, keys[:12])) + (", ..." if len(keys) > 12 else "")
