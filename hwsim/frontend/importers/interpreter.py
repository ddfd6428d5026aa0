"""What the importers of graph files share: a torch module that runs the graph, its names, and padding."""

import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

MAX_ELEMENTS = 1 << 28
"""The most that one tensor may hold. A few bytes of a file can ask for any number."""
# `Names` calls a layer after its weights unless they have this name, which PT2E gives them.
_BUFFER = "_frozen_param{}"


class _Scope(nn.Module):
    """torch.export records the path of the module that an operation runs in, and that becomes its name."""

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class GraphInterpreter(nn.Module):
    """Holds a graph's constants as buffers, and a submodule for each path that names an operation."""

    example_inputs: tuple[Tensor, ...] | None = None

    def __init__(self, constants: Iterable[Tensor], paths: Iterable[str]) -> None:
        super().__init__()
        for number, constant in enumerate(constants):
            self.register_buffer(_BUFFER.format(number), constant)
        for path in paths:
            self._scope(path)
        self.training = False

    def _scope(self, path: str) -> nn.Module:
        """The submodule at a path. It is not reached through attributes, since a node may be called `type` or `to`."""
        scope: Any = self
        for part in filter(None, path.split(".")):
            if part not in scope._modules:
                scope._modules[part] = _Scope().eval()
            scope = scope._modules[part]
        found: nn.Module = scope
        return found

    def constant(self, number: int) -> Tensor:
        return self.get_buffer(_BUFFER.format(number))

    def within(self, path: str, run: Callable[[], Any]) -> Any:
        """Call a function, whose operations are named after the path."""
        return self._scope(path)(run) if path else run()

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError


Interpreter = TypeVar("Interpreter", bound=GraphInterpreter)


def with_forward(
    base: type[Interpreter],
    signature: inspect.Signature,
    inputs_of: Callable[[inspect.BoundArguments], Sequence[Tensor]],
    result_of: Callable[[list[Tensor]], Any],
) -> type[Interpreter]:
    """A subclass whose `forward` has this signature, which torch.export and `Signature` both read."""

    def forward(self: GraphInterpreter, /, *args: Any, **kwargs: Any) -> Any:
        return result_of(self.run(inputs_of(signature.bind(*args, **kwargs))))

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = signature.replace(parameters=[own, *signature.parameters.values()])
    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})


def with_ports(base: type[Interpreter], inputs: Iterable[str], outputs: Sequence[str]) -> type[Interpreter]:
    """A subclass that takes the inputs in order or by name. It returns one tensor, or several in a dict."""
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in identifiers(inputs)]
    return with_forward(
        base,
        inspect.Signature(parameters),
        lambda bound: bound.args,
        lambda results: results[0] if len(results) == 1 else dict(zip(outputs, results, strict=True)),
    )


def identifiers(names: Iterable[str]) -> list[str]:
    """A distinct Python parameter name for each input's name."""
    chosen: list[str] = []
    for name in names:
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        name = name if name.isidentifier() else f"input_{name}"
        while keyword.iskeyword(name) or name in ("self", "first_sample", "layers", *chosen):
            name += "_"
        chosen.append(name)
    return chosen


def dotted(name: str) -> str:
    """A node's name as a module path."""
    return ".".join(re.sub(r"[^\w-]", "_", part) for part in re.split(r"[/.]", name) if part)


def pad_with(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last axes with a constant."""
    ends = [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair]
    return torch.constant_pad_nd(x, ends, value) if any(ends) else x


def pad_from_itself(x: Tensor, before: Sequence[int], after: Sequence[int], mode: str) -> Tensor:
    """Pad the last axes by picking elements, so that codes stay codes. The modes are numpy.pad's."""
    for axis, first, last in zip(range(x.ndim - len(before), x.ndim), before, after, strict=True):
        if first or last:
            length = x.shape[axis]
            places = torch.arange(-first, length + last)
            if mode == "reflect":
                places = length - 1 - (places.remainder(max(2 * length - 2, 1)) - length + 1).abs()
            if mode == "symmetric":
                places = torch.minimum(places.remainder(2 * length), (-1 - places).remainder(2 * length))
            x = x.index_select(axis, places.remainder(length) if mode == "wrap" else places.clamp(0, length - 1))
    return x
