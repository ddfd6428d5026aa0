"""A model's main subgraph as checked, named steps, and its plan for inputs of one shape."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwsim.errors import HwsimError, ModelError, first_line
from hwsim.frontend.importers.interpreter import MAX_ELEMENTS, dotted
from hwsim.frontend.importers.tflite import layout, recurrent  # noqa: F401  (Importing them fills the table.)
from hwsim.frontend.importers.tflite.files import MAX_AXES, Operator, Subgraph, TensorInfo
from hwsim.frontend.importers.tflite.nodes import OPERATORS, Grid, Node, Run, torch_type

_TRIAL_BATCH = 3
_LONGEST_PATH = 16
_CUSTOM_ADVICE = {
    "edgetpu-custom-op": "it is code for the Edge TPU; pass the file from before edgetpu_compiler",
    "ethos-u": "it is code for the Ethos-U; pass the file from before Vela",
    "TFLite_Detection_PostProcess": "convert the model without its post-processing",
}
_CONTROL_FLOW = "control flow is not supported; convert the model with fused or unrolled recurrent layers"
_REASONS = dict.fromkeys(["WHILE", "IF"], _CONTROL_FLOW)
_VARIABLE_SET_UP = ("CALL_ONCE", "VAR_HANDLE")
# TensorFlow ends a name with the operation that made the tensor.
_LAYER_ENDINGS = {
    "CONV_2D": re.compile(r"/(Conv2D|convolution|conv1d)(_Fold)?\d*(/ReadVariableOp.*)?$"),
    "DEPTHWISE_CONV_2D": re.compile(r"/(depthwise|Conv2D)(_Fold)?\d*(/ReadVariableOp.*)?$"),
    "TRANSPOSE_CONV": re.compile(r"/conv2d_transpose\d*$"),
    "FULLY_CONNECTED": re.compile(r"(/Tensordot)?/MatMul\d*(/ReadVariableOp.*)?$"),
}
_ENDING = re.compile(
    r"/(Relu6?|BiasAdd|Add(V2)?|Mul|add|sub|mul|concat|AvgPool|MaxPool|Mean|Softmax|Sigmoid|Tanh|Reshape|Pad)\d*$"
)


class Step(NamedTuple):
    number: int
    operator: Operator
    path: str

    def __str__(self) -> str:
        return f"TFLite operator {self.number} ({self.operator.op}{f' {self.path[:80]!r}' if self.path else ''})"


@contextmanager
def blaming(step: Step) -> Iterator[None]:
    try:
        yield
    except HwsimError as error:
        raise ModelError(f"{step}: {error}") from error
    except Exception as error:  # torch and numpy raise many kinds for operands that do not suit them.
        raise ModelError(f"{step} does not fit its tensors: {first_line(error)}") from error


def _paths(graph: Subgraph) -> Iterator[str]:
    """The converter joins the names of all that it fused with semicolons, and adds those of shared constants.

    So a layer is named by the part that ends in its own operation, and that the fewest tensors have.
    """
    uses = Counter(part for info in graph.tensors for part in set(info.name.split(";")))
    for number, operator in enumerate(graph.operators):
        results, weights = ([graph.tensors[i].name for i in x if i >= 0] for x in (operator.outputs, operator.inputs))
        parts = [part for name in results[:1] for part in name.split(";") if part] or [
            f"{operator.op.lower()}_{number}"
        ]
        name = _ENDING.sub("", next((x for x in parts if "/Relu" not in x), parts[0]))
        if ending := _LAYER_ENDINGS.get(operator.op):
            own = ([*filter(ending.search, x)] for x in (";".join(weights[1:2]).split(";"), parts))
            name = ending.sub("", min(next(filter(None, own), [name]), key=uses.__getitem__))
        yield ".".join(dotted(name).split(".")[-_LONGEST_PATH:]) or operator.op.lower()


def _check_supported(step: Step, tensors: Sequence[TensorInfo]) -> None:
    operator = step.operator
    if operator.op == "CUSTOM":
        advice = _CUSTOM_ADVICE.get(operator.custom_name, "convert the model with built-in operators only")
        raise ModelError(f"the custom operator {operator.custom_name[:80]!r} is not supported; {advice}")
    if operator.op not in OPERATORS:
        raise ModelError(_REASONS.get(operator.op, "this operator is not supported"))
    for index in (*operator.inputs, *operator.outputs):
        if index >= 0 and tensors[index].defect:
            raise ModelError(f"its tensor {tensors[index].name[:60]!r} {tensors[index].defect}")


def _with_variables_as_tensors(graphs: Sequence[Subgraph]) -> Subgraph:
    """A resource variable's handle becomes a variable tensor, with the value that CALL_ONCE gives it."""
    main, initial = graphs[0], dict[Any, TensorInfo]()

    def names(graph: Subgraph) -> dict[int, Any]:
        handles = (x for x in graph.operators if x.op == "VAR_HANDLE")
        return {i: (x.options.get("Container"), x.options.get("SharedName")) for x in handles for i in x.outputs}

    called = {x.options.get("InitSubgraphIndex", 0) for x in main.operators if x.op == "CALL_ONCE"}
    for graph in (graph for number, graph in enumerate(graphs) if number in called):
        handles = names(graph)
        for operator in graph.operators:
            if operator.op == "ASSIGN_VARIABLE" and len(operator.inputs) == 2:
                initial[handles.get(operator.inputs[0])] = graph.tensors[operator.inputs[1]]
    tensors, handles, first = list(main.tensors), names(main), dict[Any, int]()
    same = {index: first.setdefault(name, index) for index, name in handles.items()}
    operators = [replace(x, inputs=tuple(same.get(i, i) for i in x.inputs)) for x in main.operators]
    for operator in operators:
        if operator.op == "READ_VARIABLE" and operator.inputs and operator.outputs and operator.inputs[0] in handles:
            name, read = handles[operator.inputs[0]], tensors[operator.outputs[0]]
            value = initial.get(name)
            if value is None or value.data is None or value.type != read.type:
                raise ModelError(f"the TFLite variable {name[1]!r} is read, but no constant is its first value")
            tensors[operator.inputs[0]] = replace(read, name=name[1] or "", data=value.data, is_variable=True)
    return replace(main, tensors=tensors, operators=operators)


@dataclass(frozen=True)
class Graph:
    tensors: Sequence[TensorInfo]
    steps: Sequence[Step]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    names: Mapping[int, str]
    """The names of the inputs, the outputs and the states."""
    states: tuple[int, ...]
    passes_state: bool
    """Whether the states follow the inputs and the outputs."""

    @classmethod
    def of(cls, graphs: Sequence[Subgraph], passes_state: bool) -> "Graph":
        main = _with_variables_as_tensors(graphs)
        steps = [Step(number, *pair) for number, pair in enumerate(zip(main.operators, _paths(main), strict=True))]
        steps = [step for step in steps if step.operator.op not in _VARIABLE_SET_UP]
        # A custom operator is the likelier cause of any other refusal.
        for step in sorted(steps, key=lambda step: step.operator.op != "CUSTOM"):
            with blaming(step):
                _check_supported(step, main.tensors)
        read = dict.fromkeys(i for step in steps for i in step.operator.inputs if i >= 0)
        states, names = tuple(i for i in read if main.tensors[i].is_variable), dict[int, str]()
        for index in dict.fromkeys((*main.inputs, *main.outputs, *states)):
            info = main.tensors[index]
            if info.defect:
                raise ModelError(f"the TFLite tensor {info.name[:60]!r} {info.defect}")
            name = main.port_names.get(index) or info.name or f"tensor_{index}"
            names[index] = f"{name}_{index}" if name in names.values() else name
        # A converter may list a constant among the inputs.
        inputs = tuple(dict.fromkeys(i for i in main.inputs if main.tensors[i].data is None))
        if not inputs:
            raise ModelError("the TFLite model has no inputs")
        passed = states * passes_state
        return cls(
            main.tensors,
            steps,
            inputs + passed,
            tuple(dict.fromkeys(main.outputs + passed)),
            names,
            states,
            passes_state,
        )


Within = Callable[[str, Callable[[], Any]], Any]


def _unnamed(path: str, run: Callable[[], Any]) -> Any:
    return run()


class Plan:
    """The steps that are left for inputs of these shapes, once all that follows from constants and shapes is known.

    Making it runs the graph without data, which finds its faults before any memory is spent.
    """

    def __init__(self, graph: Graph, input_shapes: Sequence[Sequence[int]]) -> None:
        self.graph, self.input_shapes = graph, [tuple(shape) for shape in input_shapes]
        self.arrays = {i: info.data for i, info in enumerate(graph.tensors) if info.data is not None}
        self.shapes: dict[int, tuple[int, ...]] = {}
        """The shapes of the tensors that depend on the inputs."""
        self.steps: list[Step] = []
        self._spent = 0
        with torch.device("meta"):
            run = self._started(self._blank_inputs(None), self._blank_constants(), None, _unnamed)
        self.shapes.update({i: tuple(run.values[i].shape) for i in graph.inputs if i not in graph.states})
        for step in graph.steps:
            self._add(step, run)
        if missing := [graph.names[i] for i in graph.outputs if i not in run.values and i not in run.states]:
            raise ModelError(f"no TFLite operator gives the model's output {missing[0][:60]!r}")
        used = {i for step in self.steps for i in step.operator.inputs} | set(graph.outputs)
        self.arrays = {i: x for i, x in self.arrays.items() if i in used}
        self.takes_batches = self._takes_batches()

    def _blank_inputs(self, batch: int | None) -> list[Tensor]:
        pairs = zip(self.graph.inputs, self.input_shapes, strict=True)
        return [torch.empty((batch, *x[1:]) if batch else x, dtype=torch_type(self.graph.tensors[i])) for i, x in pairs]

    def _blank_constants(self) -> dict[int, Tensor]:
        return {i: torch.from_numpy(x).to("meta") for i, x in self.arrays.items()}

    def _add(self, step: Step, run: Run) -> None:
        operator, tensors = step.operator, self.graph.tensors
        with torch.device("meta"):
            results = _run_step(step, run)
        with blaming(step):
            for index, y in results.items():
                wanted = torch.float32 if tensors[index].is_quantized else torch_type(tensors[index])
                if y.dtype != wanted or index in run.values:
                    raise ModelError(f"its output {tensors[index].name[:60]!r} has the wrong type, or is written twice")
                if y.numel() > MAX_ELEMENTS or y.ndim > MAX_AXES:
                    raise ModelError(f"it gives the shape {tuple(y.shape)}, which is too large to simulate")
        run.values.update(results)
        inputs = [i for i in operator.inputs if i >= 0]
        # Quantized constants are left to the capture, which keeps track of their codes.
        is_plain = not any(tensors[i].is_quantized or tensors[i].is_variable for i in (*inputs, *operator.outputs))
        if operator.op in ("SHAPE", "RANK") or (is_plain and all(i in self.arrays for i in inputs)):
            self._spent += sum(y.numel() for y in results.values())
            if self._spent > MAX_ELEMENTS + sum(x.size for i in inputs if (x := tensors[i].data) is not None):
                raise ModelError(f"with {step}, the computed constants pass the limit of {MAX_ELEMENTS:,} elements")
            values = {i: torch.from_numpy(self.arrays[i]) if i in self.arrays else run.values[i] for i in inputs}
            self.arrays.update(
                {i: np.array(y.numpy()) for i, y in _run_step(step, replace(run, values=values)).items()}
            )
            return
        self.steps.append(step)
        if any(i in self.shapes or tensors[i].is_variable for i in inputs):
            self.shapes.update({i: tuple(y.shape) for i, y in results.items()})

    def _takes_batches(self) -> bool:
        """Whether a file that was written for one sample can run many at once, which is far quicker."""
        shapes = [*self.shapes.values(), *(self.graph.tensors[i].shape for i in self.graph.states)]
        if any(len(shape) < 2 or shape[0] != 1 for shape in shapes):
            return False
        try:
            with torch.device("meta"):
                run = self._started(self._blank_inputs(_TRIAL_BATCH), self._blank_constants(), _TRIAL_BATCH, _unnamed)
                for step in self.steps:
                    run.values.update(_run_step(step, run))
        except ModelError:
            return False
        return all(run.values[i].shape == (_TRIAL_BATCH, *shape[1:]) for i, shape in self.shapes.items())

    def _started(self, inputs: Sequence[Tensor], constants: dict[int, Tensor], batch: Any, within: Within) -> Run:
        graph = self.graph
        read = {i for step in graph.steps for i in step.operator.inputs}
        run = Run(graph.tensors, self.arrays, constants, self.shapes, batch, {}, within, graph.inputs[0], read)
        for index, x in zip(graph.inputs, inputs, strict=True):
            info = graph.tensors[index]
            held = run.states if index in graph.states else run.values
            held[index] = Grid.of(info).from_integers(x) if info.is_quantized else x
        return run

    def run(self, inputs: Sequence[Tensor], constants: dict[int, Tensor], within: Within) -> list[Tensor]:
        run = self._started(inputs, constants, inputs[0].shape[0] if self.takes_batches else None, within)
        last_user = {i: step for step in self.steps for i in step.operator.inputs}
        for step in self.steps:
            run.values.update(within(step.path, partial(_run_step, step, run)))
            for index in set(step.operator.inputs) - {*self.graph.outputs, run.first_input}:
                if last_user[index] is step:
                    run.values.pop(index, None)
        return [self._result(run, index) for index in self.graph.outputs]

    def _result(self, run: Run, index: int) -> Tensor:
        info, y = self.graph.tensors[index], run.states[index] if index in run.states else run.values[index]
        is_codes = info.is_quantized and (index in run.states or index not in self.arrays)
        return Grid.of(info).to_integers(y) if is_codes else y


def _run_step(step: Step, run: Run) -> dict[int, Tensor]:
    """The step's outputs by tensor."""
    with blaming(step):
        entry, node = OPERATORS[step.operator.op], Node(step.operator, step.path, run)
        found = entry.run(node)
        results = found if isinstance(found, list) else [found]
        if len(results) != len(step.operator.outputs):
            raise ModelError(f"it has {len(step.operator.outputs)} outputs, where {len(results)} are expected")
        pairs = zip(step.operator.outputs, results, strict=True)
        return {index: entry.finish(node, run.tensors[index], y) for index, y in pairs}
