"""The arguments of a model call: finding them in a batch, and matching them to a program's inputs."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from hwsim.arith.arrays import Array, as_numbers
from hwsim.errors import DataError, ModelError, OperandError, suggest
from hwsim.graph.program import Program, Ref, map_leaves, refs

_LABEL_KEYS = ("label", "labels")


class ModelCall(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_tensor(x: object) -> bool:
    return isinstance(x, torch.Tensor | np.ndarray)


def to_torch(array: Array) -> torch.Tensor:
    """A copy, in float32 if it holds floats."""
    return torch.from_numpy(np.array(array, np.float32 if array.dtype.kind == "f" else None, order="C"))


def beside(inputs: Any, result: torch.Tensor) -> torch.Tensor:
    """Move the result to the device of the inputs, where a model's own would be."""
    devices = (x.device for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.device.type != "cpu")
    return result.to(next(devices, result.device))


def _prepared(leaf: Any) -> Any:
    if not is_tensor(leaf):
        return leaf
    tensor = to_torch(as_numbers(leaf, "the input"))
    return tensor.bool() if leaf.dtype in (torch.bool, np.bool_) else tensor


class Signature:
    """The named parameters of a model's `forward`."""

    def __init__(self, model: torch.nn.Module) -> None:
        found = inspect.signature(model.forward).parameters.values()
        self.parameters = {p.name: p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.required = [name for name, p in self.parameters.items() if p.default is p.empty]

    def is_default(self, name: str, value: Any) -> bool:
        default = self.parameters[name].default if name in self.parameters else None
        return type(default) is type(value) and bool(default == value)

    def positional_names(self, count: int) -> tuple[str, ...]:
        """The names of the positional parameters, made up where there are fewer than `count`."""
        names = [name for name, p in self.parameters.items() if p.kind is not p.KEYWORD_ONLY]
        return (*names, *(f"input_{i}" for i in range(len(names), count)))

    def example_call(self, example: Any) -> ModelCall:
        """The call for an example: a tensor, a tuple of positional inputs or a dict of keyword inputs."""
        if isinstance(example, Mapping):
            call = ModelCall((), {k: v for k, v in example.items() if k not in _LABEL_KEYS or k in self.required})
        else:
            call = ModelCall(tuple(example) if isinstance(example, tuple | list) else (example,), {})
        if not any(map(is_tensor, pytree.tree_leaves(call))):
            raise DataError(
                f"a batch is a tensor, a dict of keyword inputs or an (input, label) pair, not {type(example).__name__}"
            )
        return ModelCall(*map_leaves(_prepared, tuple(call)))

    def calibration_calls(self, batches: Any) -> Iterator[ModelCall]:
        """As `example_call`, but a tuple ends in labels after the inputs that the model needs. One batch will do."""
        if is_tensor(batches) or isinstance(batches, Mapping):
            batches = [batches]
        if isinstance(batches, str) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
            raise DataError(f"calibration is an iterable of batches, not {type(batches).__name__}")
        for batch in batches:
            if isinstance(batch, tuple | list) and batch:
                batch = batch[: max(len(self.required), 1)] if is_tensor(batch[0]) else batch[0]
            call = self.example_call(batch)
            if next(filter(is_tensor, pytree.tree_leaves(call))).numel():
                yield call


def by_name(positional: Sequence[str], call: ModelCall) -> dict[str, Any]:
    if len(call.args) > len(positional):
        raise OperandError(f"the model takes at most {len(positional)} positional inputs, not {len(call.args)}")
    return dict(zip(positional, call.args, strict=False)) | call.kwargs


def as_keywords(program: Program, batch: Any) -> dict[str, Any]:
    """A data set's batch, which is one tensor or several by name, as keyword inputs."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if (count := len([*refs(program.parameters)])) != 1:
        raise ModelError(f"the model takes {count} tensors, but a data set gives one; run it from Python")
    return {program.inputs[0].name: batch}


def flatten_call(program: Program, call: ModelCall) -> list[Array]:
    """The call's tensors, in the order of the program's inputs. All else must be as when it was compiled."""
    found: dict[int, Array] = {}

    def match(expected: Any, given: Any, name: str) -> None:
        if isinstance(expected, Ref):
            found[expected.index] = as_numbers(given, name)
        elif isinstance(expected, dict) and isinstance(given, Mapping):
            for key in given:
                if key not in expected and given[key] is not None:
                    raise OperandError(
                        f"the model was compiled without the input '{key}'; {suggest(str(key), map(str, expected))}"
                    )
            for key, item in expected.items():
                if key in given:
                    match(item, given[key], f"{name}.{key}".lstrip("."))
                elif isinstance(item, Ref | dict | list | tuple):
                    raise OperandError(f"the input '{key}' is missing")
        elif isinstance(expected, list | tuple) and isinstance(given, list | tuple) and len(given) == len(expected):
            for position, pair in enumerate(zip(expected, given, strict=True)):
                match(*pair, f"{name}[{position}]")
        elif is_tensor(given) or given != expected:
            raise OperandError(f"the input '{name}' is not what the model was compiled with; compile it again")

    named = by_name(program.positional, call)
    for name in program.required:
        if name not in named:
            raise OperandError(f"the input '{name}' is missing, and the model was compiled with it")
    match(program.parameters, named, "")
    return [found[index] for index in range(len(found))]
