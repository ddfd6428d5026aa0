"""Matching the arguments of a call to a program's inputs. Only a call with tensors needs torch."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array, as_numbers
from hwsim.errors import ModelError, OperandError, suggest
from hwsim.graph.program import Program, Ref, refs

if TYPE_CHECKING:
    from torch import Tensor


class ModelCall(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_torch(x: object) -> bool:
    """Nothing can be a torch tensor before torch has been imported."""
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(x: object) -> bool:
    return isinstance(x, np.ndarray) or is_torch(x)


def copied(array: Array) -> Array:
    """A copy, in float32 if it holds floats."""
    return np.array(array, np.float32 if array.dtype.kind == "f" else None, order="C")


def to_torch(array: Array) -> "Tensor":
    import torch

    return torch.from_numpy(copied(array))


def beside(inputs: Any, result: "Tensor") -> "Tensor":
    """Move the result to the device of the inputs, where a model's own would be."""
    devices = (x.device for x in tensors_in(inputs) if is_torch(x) and x.device.type != "cpu")
    return result.to(next(devices, result.device))


def tensors_in(tree: Any) -> list[Any]:
    """The tensors and arrays in nested lists, tuples, mappings and dataclasses."""
    if is_tensor(tree):
        return [tree]
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif is_dataclass(tree):
        tree = [getattr(tree, field.name) for field in fields(tree)]
    return [x for item in tree for x in tensors_in(item)] if isinstance(tree, list | tuple) else []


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
    named = by_name(program.positional, call)
    for name in program.required:
        if name not in named:
            raise OperandError(f"the input '{name}' is missing, and the model was compiled with it")
    found = dict(_matched(program.parameters, named, ""))
    return [found[index] for index in range(len(found))]


def _matched(expected: Any, given: Any, name: str) -> Iterator[tuple[int, Array]]:
    if isinstance(expected, Ref):
        yield expected.index, as_numbers(given, name)
    elif isinstance(expected, dict) and isinstance(given, Mapping):
        for key in given:
            if key not in expected and given[key] is not None:
                raise OperandError(
                    f"the model was compiled without the input '{key}'; {suggest(str(key), map(str, expected))}"
                )
        for key, item in expected.items():
            if key in given:
                yield from _matched(item, given[key], f"{name}.{key}".lstrip("."))
            elif isinstance(item, Ref | dict | list | tuple):
                raise OperandError(f"the input '{key}' is missing")
    elif isinstance(expected, list | tuple) and isinstance(given, list | tuple) and len(given) == len(expected):
        for position, pair in enumerate(zip(expected, given, strict=True)):
            yield from _matched(*pair, f"{name}[{position}]")
    elif is_tensor(given) or given != expected:
        raise OperandError(f"the input '{name}' is not what the model was compiled with; compile it again")
