"""An ONNX model (float, QDQ, QLinear or QONNX) as a torch module."""

import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hwsim.errors import OperandError
from hwsim.frontend.importers.onnx.files import load_proto, path_of
from hwsim.frontend.importers.onnx.graph import Graph, run_step
from hwsim.frontend.importers.onnx.nodes import OnnxNode, Value, as_tensor, for_torch
from hwsim.frontend.importers.onnx.runtimes import runtime_of
from hwsim.frontend.importers.runtime import Runtime
from hwsim.frontend.network import dtype_name

# `Names` calls a layer after its weights unless they have this name, which PT2E gives them.
_BUFFER = "_frozen_param{}"


class _Scope(nn.Module):
    """torch.export records the path of the module that an operation runs in, and that becomes its name."""

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class OnnxModule(nn.Module):
    """Interprets the graph with torch's operations and `frontend.quantizers`."""

    example_inputs: tuple[Tensor, ...] | None = None
    origin: Any = None
    """The path or ModelProto that was read."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._onnx = graph
        for number, array in enumerate(graph.constants.values()):
            self.register_buffer(_BUFFER.format(number), torch.from_numpy(for_torch(array)))
        for step in graph.steps:
            self._scope(step.path)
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

    @property
    def onnx_batch_size(self) -> int | None:
        """The batch size that the graph fixes, if any. Compiling feeds it such batches."""
        return next(iter(self._onnx.ports[0].shape or ()), None)

    def runtime(self) -> Runtime:
        return runtime_of(self._onnx, self.origin)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        graph = self._onnx
        values: dict[str, Value] = dict(graph.constants)
        held = {id(x): getattr(self, _BUFFER.format(number)) for number, x in enumerate(graph.constants.values())}
        for port, x in zip(graph.ports, inputs, strict=True):
            stated = x.shape if port.shape is None else port.shape
            if len(stated) != x.ndim or any(n is not None and n != m for n, m in zip(stated, x.shape, strict=True)):
                raise OperandError(f"the ONNX input {port.name!r} has the shape {stated}, not {tuple(x.shape)}")
            if x.is_floating_point() != port.dtype.is_floating_point:
                wanted = "floats" if port.dtype.is_floating_point else "integers"
                raise OperandError(f"the ONNX input {port.name!r} takes {wanted}, not {dtype_name(x.dtype)}")
            values[port.name] = x if x.dtype == port.dtype else x.to(port.dtype)
        last_user = {name: step for step in graph.steps for name in step.inputs if name not in graph.outputs}
        for step in graph.steps:
            run = partial(run_step, OnnxNode(step, [values[name] if name else None for name in step.inputs], held))
            values |= self._scope(step.path)(run) if step.path else run()
            for name in step.inputs:
                if last_user.get(name) is step:
                    values.pop(name, None)
        return [as_tensor(values[name]) for name in graph.outputs]


def module_with(
    graph: Graph,
    signature: inspect.Signature,
    inputs_of: Callable[[inspect.BoundArguments], Sequence[Tensor]],
    result_of: Callable[[list[Tensor]], Any],
) -> OnnxModule:
    """A module whose `forward` has this signature, which torch.export and `Signature` both read."""

    class Imported(OnnxModule):
        def forward(self, /, *args: Any, **kwargs: Any) -> Any:
            return result_of(self.run(inputs_of(signature.bind(*args, **kwargs))))

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(Imported.forward)["__signature__"] = signature.replace(parameters=[own, *signature.parameters.values()])
    return Imported(graph)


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


def read_onnx(source: Any) -> OnnxModule:
    """Read a path, a ModelProto or qonnx's ModelWrapper. The module returns one tensor, or several in a dict."""
    proto, path = load_proto(source)
    graph = Graph.of(proto, path, path_of)
    names = identifiers(port.name for port in graph.ports)
    module = module_with(
        graph,
        inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]),
        lambda bound: bound.args,
        lambda results: results[0] if len(results) == 1 else dict(zip(graph.outputs, results, strict=True)),
    )
    module.example_inputs, module.origin = graph.example(), path or proto
    return module
