"""Cast and CastLike. torch holds several ONNX types in wider ones, so their rounding and wrapping are spelled out."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from onnx import ModelProto, TensorProto, checker, helper, shape_inference
from torch import Tensor

from hwsim.errors import ModelError, first_line
from hwsim.frontend.importers.onnx.files import numpy_type
from hwsim.frontend.importers.onnx.nodes import QONNX, Node, Step, Value, code_range, operator, torch_type
from hwsim.frontend.network import dtype_name
from hwsim.frontend.quantizers import round_to_bfloat16, round_to_float16

_HALVES = {TensorProto.FLOAT16: round_to_float16, TensorProto.BFLOAT16: round_to_bfloat16}


@operator("Cast", "to saturate round_mode")
def _cast(node: Node) -> Value:
    value, dtype = node.value(0), numpy_type(node["to"])
    if isinstance(value, np.ndarray) and value.dtype != object:
        wide = value if value.dtype.kind in "fiub" else value.astype(np.int8)
        with np.errstate(all="ignore"):
            return wide.astype(helper.tensor_dtype_to_np_dtype(node["to"])).astype(dtype)
    x = node.tensor()
    if node["to"] in _HALVES:
        rounded: Tensor = _HALVES[node["to"]](x.float())
        return rounded
    held = torch_type(dtype)
    if dtype.kind in "fb" or dtype.itemsize == 8 or dtype_name(held) == dtype.name:
        return x.to(held)
    low, high = code_range(dtype)
    if x.is_floating_point():  # ONNX's tests give 0 for a float that is out of range.
        return torch.where((x > low - 1) & (x < high + 1), x, 0).to(held)
    return ((x.long() - low).remainder(high - low + 1) + low).to(held)


@operator("CastLike", "saturate round_mode")
def _cast_like(node: Node) -> Tensor:
    """Only where ONNX cannot infer the type, as after an operator of another domain."""
    return node.tensor().to(node.tensor(1).dtype)


def with_typed_casts(model: ModelProto, steps: list[Step]) -> Iterator[Step]:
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


def _is_to_half(step: Step) -> bool:
    return step.op == "Cast" and step.attributes.get("to") in list(_HALVES)


def _dequantizes(step: Step) -> bool:
    return step.op.endswith("DequantizeLinear") or step.op.startswith(QONNX)


def _element_types(model: ModelProto) -> Iterator[tuple[str, int]]:
    try:
        graph = shape_inference.infer_shapes(model).graph
    except (shape_inference.InferenceError, checker.ValidationError) as error:
        raise ModelError(f"cannot infer the types of the ONNX model's casts: {first_line(error)}") from error
    yield from ((x.name, x.type.tensor_type.elem_type) for x in (*graph.output, *graph.input, *graph.value_info))
    yield from ((x.name, x.data_type) for x in graph.initializer)
