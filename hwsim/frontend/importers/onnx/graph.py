"""An ONNX graph as checked steps and constants, with all that depends on constants alone worked out."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import AttributeProto, ModelProto, NodeProto, ValueInfoProto, checker, shape_inference
from torch import Tensor

from hwsim.arith.arrays import Array
from hwsim.errors import HwsimError, ModelError, first_line
from hwsim.frontend.importers.interpreter import MAX_ELEMENTS
from hwsim.frontend.importers.onnx import fused, recurrent, resize  # noqa: F401 - They enter their operators.
from hwsim.frontend.importers.onnx.dynamic import with_dynamic_layers
from hwsim.frontend.importers.onnx.elementwise import HALVES
from hwsim.frontend.importers.onnx.files import numpy_type, read_tensor, without_functions
from hwsim.frontend.importers.onnx.float_quant import FLOAT_QUANT, as_stored_floats
from hwsim.frontend.importers.onnx.nodes import (
    OPERATORS,
    QONNX,
    Codes,
    OnnxNode,
    OnnxStep,
    Value,
    operator,
    torch_type,
)
from hwsim.frontend.importers.onnx.qonnx import (
    CHANNELS_LAST,
    QUANTIZERS,
    as_stored_codes,
    weight_names,
    with_annotated_codes,
)
from hwsim.frontend.importers.onnx.sizes import on_lengths

_COPIES = 16
"""How many tensors may be worked out from each stored one, beside MAX_ELEMENTS that come from nothing."""
_EXAMPLE_SEQUENCE = 16
OLDEST_OPSET = 6
_DOMAINS = {
    "ai.onnx": "",
    "qonnx.custom_op.channels_last": CHANNELS_LAST,
    **dict.fromkeys(["qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas", "finn"], QONNX),
}
_DYNAMIC = (
    "it is supported only in the layers that ONNX Runtime's quantize_dynamic writes; use that, or quantize_static"
)
_REASONS = {
    **dict.fromkeys(["DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"], _DYNAMIC),
    **dict.fromkeys(["If", "Loop", "Scan"], "control flow is not supported; export the model with fixed choices"),
    **dict.fromkeys(
        ["NonMaxSuppression", "NonZero", "Compress", "Unique"],
        "its result's shape depends on the data; export the model without this step",
    ),
    "finn.custom_op.fpgadataflow": "it is one of FINN's hardware blocks; pass the model from before they are inferred",
}
_SETTINGS = {"Pad": (2,), "Clip": (1, 2), "Pow": (1,), "Range": (0, 1, 2), "Resize": (1, 2), "Upsample": (1,)}
"""The float inputs that are plain numbers to their operator, even if a quantizer has turned them into codes."""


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
        """A shape to compile with. None if an axis is free that a program has to fix, such as an image's height."""
        if self.shape is None:
            return None
        is_sequence = len(self.shape) == 3 or (len(self.shape) == 2 and not self.dtype.is_floating_point)
        chosen = dict(enumerate([1, _EXAMPLE_SEQUENCE] if is_sequence else [1]))
        shape = tuple(length or chosen.get(axis, 0) for axis, length in enumerate(self.shape))
        return shape if all(shape) else None


@dataclass
class _Budget:
    """A limit on the elements that reading a model allocates. A few bytes of a file can ask for any number."""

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
    steps: list[OnnxStep]
    outputs: list[str]
    is_qonnx: bool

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
        is_qonnx = any(step.op.startswith(QONNX) for step in steps)
        steps = list(with_annotated_codes(model, steps, constants))
        data = {x for step in steps for i, x in enumerate(step.inputs) if i not in _SETTINGS.get(step.op, ())}
        weights = weight_names(steps)
        steps = [left for step in steps if (left := _folded(step, constants, budget, data, weights)) is not None]
        used = {name for step in steps for name in step.inputs} | set(outputs)
        return cls(ports, {name: x for name, x in constants.items() if name in used}, steps, outputs, is_qonnx)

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

    def try_on(self, shapes: Sequence[Sequence[int]]) -> dict[str, Value]:
        """Every value, with its shape but no data."""
        values: dict[str, Value] = dict(self.constants)
        for port, shape in zip(self.ports, shapes, strict=True):
            values[port.name] = torch.empty(tuple(shape), dtype=port.dtype, device="meta")
        for step in self.steps:
            values |= _without_data(step, values)
        return values


def _without_data(step: OnnxStep, values: Mapping[str, Value]) -> dict[str, Value]:
    """Run a step for its shapes alone, which takes no memory."""
    inputs = [values[name] if name else None for name in step.inputs]
    arrays = [x for x in inputs if isinstance(x, np.ndarray)]
    with torch.device("meta"):
        held = {id(x): torch.empty(x.shape, dtype=torch_type(x.dtype)) for x in arrays}
        results = run_step(OnnxNode(step, inputs, held))
    most = max(MAX_ELEMENTS, *map(_elements, inputs), 0)
    if (largest := max(map(_elements, results.values()), default=0)) > most:
        raise ModelError(f"{step} gives a tensor of {largest:,} elements, which is too large to simulate")
    return results


def _elements(value: Value | None) -> int:
    return 0 if value is None else math.prod((value.floats if isinstance(value, Codes) else value).shape)


def _folded(
    step: OnnxStep, constants: dict[str, Array], budget: _Budget, data: set[str], weights: set[str]
) -> OnnxStep | None:
    """Add a step's results to the constants if it can be run now, and else return it. Codes of `data` stay codes."""
    keeps_codes = step.op.endswith("DequantizeLinear") and not data.isdisjoint(step.outputs)
    if keeps_codes or not all(name in constants for name in step.inputs if name):
        return step
    node = OnnxNode(step, [constants[name] if name else None for name in step.inputs])
    if step.op in QUANTIZERS or (step.op == FLOAT_QUANT and not weights.isdisjoint(step.outputs)):
        with blaming(step):
            step, parts = as_stored_floats(node) if step.op == FLOAT_QUANT else as_stored_codes(node)
            names = tuple(f"{step.outputs[0]}\0{part}" for part in ("codes", "scale", "zero point"))
        # A weight that is quantized in the same way at each use is stored once.
        shared = f"{step.inputs[0]}\0shared codes"
        first = constants.setdefault(shared, parts[0])
        if first.dtype == parts[0].dtype and np.array_equal(first, parts[0]):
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


class ShapeError(ModelError):
    """A node that fails on these inputs, and may work on others."""


@operator("Constant", "value value_float value_floats value_int value_ints")
def _constant(node: OnnxNode) -> Value:
    [(attribute, value)] = node.step.attributes.items()
    return np.asarray(value, np.float32 if "float" in attribute else np.int64 if "int" in attribute else None)


def domain_of(node: NodeProto) -> str:
    """Early QONNX files state no domain for their quantizers."""
    domain = _DOMAINS.get(node.domain, node.domain)
    return domain or QONNX * (f"{QONNX}.{node.op_type}" in OPERATORS and node.op_type not in OPERATORS)


def read_steps(model: ModelProto, model_path: Path | None, path_of: Callable[[NodeProto], str]) -> list[OnnxStep]:
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if opset < OLDEST_OPSET:
        raise ModelError(f"the model has ONNX opset {opset}; convert it to {OLDEST_OPSET} or later")
    steps, outputs = [], [output.name for output in model.graph.output]
    defined = {"", *(entry.name for entry in model.graph.input), *(tensor.name for tensor in model.graph.initializer)}
    for node in model.graph.node:
        op = f"{domain_of(node)}.{node.op_type}".lstrip(".")
        name = node.name or next(iter(node.output), "")
        step = OnnxStep(name, op, "", opset, tuple(node.input), tuple(node.output), {})
        with blaming(step):
            if missing := [name for name in node.input if name not in defined]:
                raise ModelError(f"no earlier node gives its input {missing[0]!r}")
            if repeated := [name for name in node.output if name and name in defined]:
                raise ModelError(f"its output {repeated[0]!r} has the name of an earlier tensor")
            attributes = {entry.name: _attribute(entry, model_path) for entry in node.attribute}
            steps.append(replace(step, path=path_of(node), attributes=attributes))
        defined.update(node.output)
    if missing := [name for name in outputs if not name or name not in defined]:
        raise ModelError(f"no ONNX node gives the graph's output {missing[0]!r}")
    steps, used = _needed(list(with_dynamic_layers(steps)), outputs)
    for step in steps:
        with blaming(step):
            _check_supported(step, used)
    return list(with_typed_casts(model, steps))


def _needed(steps: list[OnnxStep], outputs: list[str]) -> tuple[list[OnnxStep], set[str]]:
    """The steps that the outputs depend on, and the tensors that are read."""
    kept, used = [], set(outputs)
    for step in reversed(steps):
        if not used.isdisjoint(step.outputs):
            kept.append(step)
            used.update(filter(None, step.inputs))
    return kept[::-1], used


def _check_supported(step: OnnxStep, used: set[str]) -> None:
    if (entry := OPERATORS.get(step.op)) is None:
        reason = _REASONS.get(step.op) or _REASONS.get(step.op.rpartition(".")[0])
        raise ModelError(reason or "this operator is not supported")
    if unknown := [name for name in step.attributes if name not in entry.attributes]:
        raise ModelError(f"the attribute {unknown[0]} is not supported")
    if not (entry.has_many_outputs or used.isdisjoint(step.outputs[1:])):
        raise ModelError("only its first output is supported")


def _attribute(entry: AttributeProto, model_path: Path | None) -> Any:
    if entry.type == AttributeProto.TENSOR:
        return read_tensor(entry.t, model_path)
    value = onnx.helper.get_attribute_value(entry)
    return value.decode() if isinstance(value, bytes) else value


@contextmanager
def blaming(step: OnnxStep) -> Iterator[None]:
    try:
        yield
    except HwsimError as error:
        raise ModelError(f"{step}: {error}") from error
    except Exception as error:  # torch and numpy raise many kinds for operands that do not suit them.
        raise ShapeError(f"{step} fails: {first_line(error)}") from error


def run_step(node: OnnxNode) -> dict[str, Value]:
    """The step's outputs by name."""
    with blaming(node.step):
        result: Any = on_lengths(node)
        entry, first = OPERATORS[node.step.op], next(iter(node.values), None)
        codes = first if entry.keeps_codes and isinstance(first, Codes) else None
        if result is None:
            result = entry.run(node if codes is None else node.on(codes.floats, *node.values[1:]))
        results = result[: len(node.step.outputs)] if entry.has_many_outputs else [result]
        return {
            name: replace(codes, floats=value)
            if codes and isinstance(value, Tensor) and value.is_floating_point()
            else value
            for name, value in zip(node.step.outputs, results, strict=entry.has_many_outputs)
        }


def with_typed_casts(model: ModelProto, steps: list[OnnxStep]) -> Iterator[OnnxStep]:
    """CastLike becomes Cast. A cast to half precision is left out if its input has that type, or stands for codes."""
    needs_types = any(step.op == "CastLike" or _is_to_half(step) for step in steps)
    types = dict(_element_types(model)) if needs_types else {}
    dequantized = {name for step in steps if _dequantizes(step) for name in step.outputs}
    for step in steps:
        if step.op == "CastLike" and len(step.inputs) == 2 and (to := types.get(step.inputs[1])):
            step = replace(step, op="Cast", inputs=step.inputs[:1], attributes={"to": to})
        if _is_to_half(step) and any(x in dequantized or types.get(x) == step.attributes["to"] for x in step.inputs):
            step = replace(step, op="Identity", attributes={})
        yield step


def _is_to_half(step: OnnxStep) -> bool:
    return step.op == "Cast" and step.attributes.get("to") in list(HALVES)


def _dequantizes(step: OnnxStep) -> bool:
    return step.op.endswith("DequantizeLinear") or step.op.startswith(QONNX)


def _element_types(model: ModelProto) -> Iterator[tuple[str, int]]:
    try:
        graph = shape_inference.infer_shapes(model).graph
    except (shape_inference.InferenceError, checker.ValidationError) as error:
        raise ModelError(f"cannot infer the types of the ONNX model's casts: {first_line(error)}") from error
    yield from ((x.name, x.type.tensor_type.elem_type) for x in (*graph.output, *graph.input, *graph.value_info))
    yield from ((x.name, x.data_type) for x in graph.initializer)
