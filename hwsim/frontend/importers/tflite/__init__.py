"""A .tflite file as a torch module that takes and returns what the file does: its layout and its integer types."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwsim.arith.arrays import Array
from hwsim.errors import ModelError, OperandError, first_line, ignoring_warnings
from hwsim.frontend.calls import ModelCall
from hwsim.frontend.importers.interpreter import GraphInterpreter, with_ports
from hwsim.frontend.importers.runtime import Runtime, RuntimeResult, RuntimeTensor
from hwsim.frontend.importers.sources import NoSourceError
from hwsim.frontend.importers.tflite.files import TensorInfo, load_bytes, read_subgraphs
from hwsim.frontend.importers.tflite.graph import Graph, Plan
from hwsim.frontend.importers.tflite.nodes import torch_type
from hwsim.frontend.importers.tflite.recurrent import PARTS
from hwsim.frontend.network import dtype_name
from hwsim.io import StrPath


class TfliteModule(GraphInterpreter):
    """Interprets the graph with torch's operations and `frontend.quantizers`."""

    has_fixed_images = True

    def __init__(self, graph: Graph, content: bytes, shapes: Sequence[Sequence[int]] | None) -> None:
        """Without `shapes`, the module plans anew for each call, and torch.export cannot capture it."""
        plan = None if shapes is None else Plan(graph, shapes)
        parts = [f"{step.path}.{part}" for step in graph.steps for part in ("", *PARTS.get(step.operator.op, ()))]
        super().__init__(map(torch.from_numpy, plan.arrays.values() if plan else ()), parts)
        self._graph, self._content, self._plan = graph, content, plan
        if plan is not None:
            pairs = zip(self.ports, plan.input_shapes, strict=True)
            self.example_inputs = tuple(torch.zeros(shape, dtype=torch_type(port)) for port, shape in pairs)

    @property
    def ports(self) -> list[TensorInfo]:
        return [self._graph.tensors[index] for index in self._graph.inputs]

    @property
    def onnx_batch_size(self) -> int | None:
        """The batch size that the graph fixes, if any. Compiling feeds it such batches."""
        return None if self._plan is None or self._plan.takes_batches else next(iter(self._plan.input_shapes[0]), None)

    @property
    def import_notes(self) -> list[str]:
        note = (
            "each sample starts from the model's initial state, as after LiteRT's reset_all_variables; "
            "hwsim.read_tflite(path, pass_state=True) carries it from call to call"
        )
        return [note] if self._graph.states and not self._graph.passes_state else []

    def initial_state(self) -> list[Array]:
        """What the first call passes after the file's own inputs, under `pass_state`."""
        return [
            np.full(info.shape, info.zero_points[:1].sum() if info.data is None else info.data, info.type)
            for info in map(self._graph.tensors.__getitem__, self._graph.states)
        ]

    def sized_for(self, call: ModelCall) -> "TfliteModule":
        """The module for inputs of these lengths, along the axes that the file leaves free."""
        if self._plan is not None:
            return self
        try:
            inputs = inspect.signature(self.forward).bind(*call.args, **call.kwargs).args
        except TypeError as error:
            raise OperandError(f"the TFLite model takes other inputs: {error}") from error
        if [x.ndim for x in inputs] != [len(port.shape) for port in self.ports]:
            raise OperandError(f"the TFLite model takes inputs with {[len(x.shape) for x in self.ports]} axes")
        shapes = [
            [x.shape[axis] if axis and axis in port.free_axes else n for axis, n in enumerate(port.shape)]
            for port, x in zip(self.ports, inputs, strict=True)
        ]
        return type(self)(self._graph, self._content, shapes)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if (plan := self._plan) is None:
            return self.sized_for(ModelCall(tuple(inputs), {})).run(inputs)
        for index, shape, x in zip(self._graph.inputs, plan.input_shapes, inputs, strict=True):
            name, dtype, fixed = (
                self._graph.names[index],
                torch_type(self._graph.tensors[index]),
                int(plan.takes_batches),
            )
            if x.ndim != len(shape) or any(n != m for n, m in zip(x.shape[fixed:], shape[fixed:], strict=True)):
                raise OperandError(f"the TFLite input {name!r} has the shape {shape}, not {tuple(x.shape)}")
            if x.is_floating_point() != dtype.is_floating_point:
                raise OperandError(f"the TFLite input {name!r} takes {dtype_name(dtype)}, not {dtype_name(x.dtype)}")
        typed = [
            x if x.dtype == torch_type(port) else x.to(torch_type(port))
            for x, port in zip(inputs, self.ports, strict=True)
        ]
        return plan.run(typed, {index: self.constant(at) for at, index in enumerate(plan.arrays)}, self.within)

    def runtime(self) -> Runtime:
        """LiteRT's reference kernels, which keep every tensor."""
        if self._graph.passes_state:
            raise NoSourceError("LiteRT keeps the state inside the model; check the file without pass_state")
        svdfs = (step.operator for step in self._graph.steps if step.operator.op == "SVDF")
        if any(self._graph.tensors[x.inputs[-1]].type == "int8" for x in svdfs):
            raise NoSourceError("only LiteRT for microcontrollers has an SVDF with an 8-bit state")  # LiteRT crashes.
        try:
            from ai_edge_litert import interpreter
        except ImportError:
            raise NoSourceError("LiteRT is not installed; pip install ai-edge-litert") from None
        load = partial(
            interpreter.Interpreter,
            model_content=self._content,
            experimental_op_resolver_type=interpreter.OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=True,
            num_threads=1,
        )

        def run(inputs: Sequence[Array]) -> RuntimeResult:
            try:
                with ignoring_warnings():  # It warns that preserving tensors takes memory.
                    return self._results(load(), inputs)  # A new interpreter has the initial state.
            except (ValueError, RuntimeError) as error:
                raise NoSourceError(f"LiteRT does not run it ({first_line(error)})") from error

        return Runtime("LiteRT's reference kernels", "tflite", run)

    def _results(self, interpreter: Any, inputs: Sequence[Array]) -> RuntimeResult:
        graph = self._graph
        for index, x in zip(graph.inputs, inputs, strict=True):
            if x.shape != graph.tensors[index].shape:
                interpreter.resize_tensor_input(index, x.shape)
        interpreter.allocate_tensors()
        for index, x in zip(graph.inputs, inputs, strict=True):
            interpreter.set_tensor(index, np.asarray(x, graph.tensors[index].type))
        interpreter.invoke()
        tensors = [
            RuntimeTensor(step.path, interpreter.get_tensor(index), info.scales.item(), info.zero_points.item())
            for step in graph.steps
            for index in step.operator.outputs
            if (info := graph.tensors[index]).scales.size == 1
        ]
        return RuntimeResult([interpreter.get_tensor(index) for index in graph.outputs], tensors)


def module_of(path: StrPath, pass_state: bool) -> TfliteModule:
    content = load_bytes(path)
    graph = Graph.of(read_subgraphs(content, path), pass_state)
    ports = [graph.tensors[index] for index in graph.inputs]
    if any(0 in port.shape for port in ports):
        raise ModelError(f"{path} has an input without elements")
    # Only the batch may be free in a module that is to be captured.
    shapes = None if any(set(port.free_axes) - {0} for port in ports) else [port.shape for port in ports]
    names = ([graph.names[index] for index in side] for side in (graph.inputs, graph.outputs))
    return with_ports(TfliteModule, *names)(graph, content, shapes)
