"""From a graph's nodes to steps, refusing those that have no operator here; and running one step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, ModelProto, NodeProto
from torch import Tensor

from hwsim.errors import HwsimError, ModelError, first_line
from hwsim.frontend.importers.onnx import elementwise, qonnx_ops, quantized, resizing  # noqa: F401  (fill the table)
from hwsim.frontend.importers.onnx.casts import with_typed_casts
from hwsim.frontend.importers.onnx.files import read_tensor
from hwsim.frontend.importers.onnx.nodes import MICROSOFT, OPERATORS, QONNX, Codes, Node, Step, Value, operator
from hwsim.frontend.importers.onnx.sizes import on_lengths

OLDEST_OPSET = 11
_DOMAINS = {"ai.onnx": ""} | dict.fromkeys(
    ["qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas"], QONNX
)
_DYNAMIC = (
    "dynamic quantization is not imported, since its scales span the whole batch; "
    "use quantize_static, or run the float model with inputs.dynamic"
)
_REASONS = {
    **dict.fromkeys(["DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"], _DYNAMIC),
    **dict.fromkeys([f"{MICROSOFT}.DynamicQuantizeMatMul", f"{MICROSOFT}.MatMulIntegerToFloat"], _DYNAMIC),
    **dict.fromkeys(["If", "Loop", "Scan"], "control flow is not supported; export the model with fixed choices"),
}


class ShapeError(ModelError):
    """A node that fails on these inputs, and may work on others."""


@operator("Constant", "value value_float value_floats value_int value_ints")
def _constant(node: Node) -> Value:
    [(attribute, value)] = node.step.attributes.items()
    return np.asarray(value, np.float32 if "float" in attribute else np.int64 if "int" in attribute else None)


def read_steps(model: ModelProto, model_path: Path | None, path_of: Callable[[NodeProto], str]) -> list[Step]:
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if opset < OLDEST_OPSET:
        raise ModelError(f"the model has ONNX opset {opset}; convert it to {OLDEST_OPSET} or later")
    graph, steps = model.graph, []
    used = {name for node in graph.node for name in node.input} | {output.name for output in graph.output}
    defined = {"", *(entry.name for entry in graph.input), *(tensor.name for tensor in graph.initializer)}
    for node in graph.node:
        op = f"{_DOMAINS.get(node.domain, node.domain)}.{node.op_type}".lstrip(".")
        name = node.name or next(iter(node.output), "")
        step = Step(name, op, "", opset, tuple(node.input), tuple(node.output), {})
        with blaming(step):
            if op not in OPERATORS:
                raise ModelError(_REASONS.get(op, "this operator is not supported"))
            if unknown := [entry.name for entry in node.attribute if entry.name not in OPERATORS[op].attributes]:
                raise ModelError(f"the attribute {unknown[0]} is not supported")
            if missing := [name for name in node.input if name not in defined]:
                raise ModelError(f"no earlier node gives its input {missing[0]!r}")
            if not OPERATORS[op].has_many_outputs and any(name and name in used for name in node.output[1:]):
                raise ModelError("only its first output is supported")
            attributes = {entry.name: _attribute(entry, model_path) for entry in node.attribute}
            steps.append(replace(step, path=path_of(node), attributes=attributes))
        defined.update(node.output)
    if missing := [output.name for output in graph.output if output.name not in defined - {""}]:
        raise ModelError(f"no ONNX node gives the graph's output {missing[0]!r}")
    return list(with_typed_casts(model, steps))


def _attribute(entry: AttributeProto, model_path: Path | None) -> Any:
    if entry.type == AttributeProto.TENSOR:
        return read_tensor(entry.t, model_path)
    value = onnx.helper.get_attribute_value(entry)
    return value.decode() if isinstance(value, bytes) else value


@contextmanager
def blaming(step: Step) -> Iterator[None]:
    try:
        yield
    except HwsimError as error:
        raise ModelError(f"{step}: {error}") from error
    except Exception as error:  # torch and numpy raise many kinds for operands that do not suit them.
        raise ShapeError(f"{step} fails: {first_line(error)}") from error


def run_step(node: Node) -> dict[str, Value]:
    """The step's outputs by name."""
    with blaming(node.step):
        result: Any = on_lengths(node)
        entry, first = OPERATORS[node.step.op], next(iter(node.values), None)
        codes = first if entry.keeps_codes and isinstance(first, Codes) else None
        if result is None:
            result = entry.run(node if codes is None else node.on(codes.floats, *node.values[1:]))
        results = result if entry.has_many_outputs else [result]
        return {
            name: replace(codes, floats=value) if codes is not None and isinstance(value, Tensor) else value
            for name, value in zip(node.step.outputs, results, strict=entry.has_many_outputs)
        }
