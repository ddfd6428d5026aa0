"""A graph as steps and constants, with all that depends on constants alone worked out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from onnx import ModelProto, NodeProto, ValueInfoProto
from torch import Tensor

from hwsim.arith.arrays import Array
from hwsim.errors import ModelError
from hwsim.frontend.importers.onnx.files import numpy_type, read_tensor
from hwsim.frontend.importers.onnx.functions import without_functions
from hwsim.frontend.importers.onnx.nodes import Codes, Node, Step, Value, torch_type
from hwsim.frontend.importers.onnx.qonnx_ops import QUANTIZERS, as_stored_codes
from hwsim.frontend.importers.onnx.steps import ShapeError, blaming, read_steps, run_step

MAX_ELEMENTS = 1 << 28
_COPIES = 16
"""How many tensors may be worked out from each stored one, beside MAX_ELEMENTS that come from nothing."""
_EXAMPLE_SEQUENCE = 16


@dataclass(frozen=True)
class Port:
    """An input of the graph. A free length is None, and so is a shape that the graph does not state."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | None, ...] | None

    @classmethod
    def of(cls, entry: ValueInfoProto) -> "Port":
        stated = entry.type.tensor_type
        try:
            dtype = torch_type(numpy_type(stated.elem_type))
        except ModelError as error:
            raise ModelError(f"the ONNX input {entry.name!r} must be a tensor of numbers: {error}") from error
        shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in stated.shape.dim)
        if math.prod(length or 1 for length in shape) > MAX_ELEMENTS:
            raise ModelError(f"the ONNX input {entry.name!r} claims the shape {shape}, which is too large to simulate")
        return cls(entry.name, dtype, shape if stated.HasField("shape") else None)

    @property
    def example_shape(self) -> tuple[int, ...] | None:
        """None if an axis is free that a program has to fix, such as an image's height."""
        if self.shape is None:
            return None
        is_sequence = len(self.shape) == 3 or (len(self.shape) == 2 and not self.dtype.is_floating_point)
        chosen = dict(enumerate([1, _EXAMPLE_SEQUENCE] if is_sequence else [1]))
        shape = tuple(length or chosen.get(axis, 0) for axis, length in enumerate(self.shape))
        return shape if all(shape) else None


@dataclass
class _Budget:
    """Of the elements that reading a model allocates. A few bytes of a file can ask for any number."""

    most: int
    spent: int = 0

    def spend(self, count: int, spender: object) -> None:
        self.spent += count
        if self.spent > self.most:
            raise ModelError(f"with {spender}, the inputs and constants pass the limit of {self.most:,} elements")


@dataclass(frozen=True)
class Graph:
    ports: list[Port]
    constants: dict[str, Array]
    steps: list[Step]
    outputs: list[str]

    @classmethod
    def of(cls, model: ModelProto, model_path: Path | None, path_of: Callable[[NodeProto], str]) -> "Graph":
        model = without_functions(model)
        steps = read_steps(model, model_path, path_of)
        constants = {tensor.name: read_tensor(tensor, model_path) for tensor in model.graph.initializer}
        ports = [Port.of(entry) for entry in model.graph.input if entry.name not in constants]
        if not ports:
            raise ModelError("the ONNX model has no inputs")
        outputs = [entry.name for entry in model.graph.output]
        literals = (x for step in steps for x in step.attributes.values() if isinstance(x, np.ndarray))
        budget = _Budget(MAX_ELEMENTS + _COPIES * sum(x.size for x in (*constants.values(), *literals)))
        for port in ports:
            budget.spend(math.prod(port.example_shape or ()), f"the ONNX input {port.name!r}")
        steps = [left for step in steps if (left := _folded(step, constants, budget)) is not None]
        used = {name for step in steps for name in step.inputs} | set(outputs)
        return cls(ports, {name: x for name, x in constants.items() if name in used}, steps, outputs)

    def example(self) -> tuple[Tensor, ...] | None:
        """Inputs of the stated shapes. Trying the graph on those shapes finds its faults before anything is run."""
        shapes = [shape for port in self.ports if (shape := port.example_shape) is not None]
        if len(shapes) < len(self.ports):
            return None
        try:
            self.try_on(shapes)
        except ShapeError:
            if any(None in (port.shape or ())[1:] for port in self.ports):
                return None
            raise
        # Ones are valid token ids, and a mask of them hides nothing.
        return tuple(torch.ones(shape, dtype=port.dtype) for port, shape in zip(self.ports, shapes, strict=True))

    def try_on(self, shapes: Sequence[Sequence[int]]) -> None:
        values: dict[str, Value] = dict(self.constants)
        for port, shape in zip(self.ports, shapes, strict=True):
            values[port.name] = torch.empty(tuple(shape), dtype=port.dtype, device="meta")
        for step in self.steps:
            values |= _without_data(step, values)


def _without_data(step: Step, values: Mapping[str, Value]) -> dict[str, Value]:
    """Run a step for its shapes alone, which takes no memory."""
    inputs = [values[name] if name else None for name in step.inputs]
    arrays = [x for x in inputs if isinstance(x, np.ndarray)]
    with torch.device("meta"):
        held = {id(x): torch.empty(x.shape, dtype=torch_type(x.dtype)) for x in arrays}
        results = run_step(Node(step, inputs, held))
    most = max(MAX_ELEMENTS, *map(_elements, inputs), 0)
    if (largest := max(map(_elements, results.values()), default=0)) > most:
        raise ModelError(f"{step} gives a tensor of {largest:,} elements, which is too large to simulate")
    return results


def _elements(value: Value | None) -> int:
    return 0 if value is None else math.prod((value.floats if isinstance(value, Codes) else value).shape)


def _folded(step: Step, constants: dict[str, Array], budget: _Budget) -> Step | None:
    """Add a step's results to the constants if it can be run now, and else return it. Codes stay codes."""
    if step.op.endswith("DequantizeLinear") or not all(name in constants for name in step.inputs if name):
        return step
    node = Node(step, [constants[name] if name else None for name in step.inputs])
    if step.op in QUANTIZERS:
        with blaming(step):
            step, parts = as_stored_codes(node)
            names = tuple(f"{step.outputs[0]}\0{part}" for part in ("codes", "scale", "zero point"))
        # A weight that is quantized in the same way at each use is stored once.
        shared = f"{step.inputs[0]}\0shared codes"
        if np.array_equal(constants.setdefault(shared, parts[0]), parts[0]):
            names = (shared, *names[1:])
        constants.update(zip(names, parts, strict=True))
        return replace(step, inputs=names)
    results = _without_data(step, constants)
    if any(isinstance(value, Codes) for value in results.values()):
        return step
    budget.spend(sum(map(_elements, results.values())), step)
    if not all(isinstance(value, np.ndarray) for value in results.values()):
        results = run_step(node)
    constants.update({name: np.array(x.numpy() if isinstance(x, Tensor) else x) for name, x in results.items()})
    return None
