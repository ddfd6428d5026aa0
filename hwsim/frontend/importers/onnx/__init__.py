"""An ONNX model (float, QDQ, QLinear or QONNX) as a torch module."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hwsim.errors import OperandError
from hwsim.frontend.importers.interpreter import GraphInterpreter, with_ports
from hwsim.frontend.importers.onnx.files import load_proto, path_of
from hwsim.frontend.importers.onnx.graph import Graph, run_step
from hwsim.frontend.importers.onnx.nodes import OnnxNode, Value, as_tensor, for_torch
from hwsim.frontend.importers.onnx.runtimes import runtime_of
from hwsim.frontend.importers.runtime import Runtime
from hwsim.frontend.network import dtype_name


class OnnxModule(GraphInterpreter):
    """Interprets the graph with torch's operations and `frontend.quantizers`."""

    origin: Any = None
    """The path or ModelProto that was read."""

    def __init__(self, graph: Graph) -> None:
        constants = (torch.from_numpy(for_torch(array)) for array in graph.constants.values())
        super().__init__(constants, (step.path for step in graph.steps))
        self._onnx = graph

    @property
    def onnx_batch_size(self) -> int | None:
        """The batch size that the graph fixes, if any. Compiling feeds it such batches."""
        return next(iter(self._onnx.ports[0].shape or ()), None)

    def runtime(self) -> Runtime:
        return runtime_of(self._onnx, self.origin)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        graph = self._onnx
        values: dict[str, Value] = dict(graph.constants)
        held = {id(x): self.constant(number) for number, x in enumerate(graph.constants.values())}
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
            values |= self.within(step.path, run)
            for name in step.inputs:
                if last_user.get(name) is step:
                    values.pop(name, None)
        return [as_tensor(values[name]) for name in graph.outputs]


def read_onnx(source: Any) -> OnnxModule:
    """Read a path, a ModelProto or qonnx's ModelWrapper. The module returns one tensor, or several in a dict."""
    proto, path = load_proto(source)
    graph = Graph.of(proto, path, path_of)
    module = with_ports(OnnxModule, (port.name for port in graph.ports), graph.outputs)(graph)
    module.example_inputs, module.origin = graph.example(), path or proto
    return module
