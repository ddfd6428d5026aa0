"""QONNX's FloatQuant, which rounds to a small float format."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwsim.arith.arrays import Array
from hwsim.errors import ModelError
from hwsim.formats import FloatFormat, Format
from hwsim.formats.catalogue import named_formats
from hwsim.formats.floats import Specials
from hwsim.frontend.importers.onnx.nodes import QONNX, OnnxNode, OnnxStep, operator
from hwsim.frontend.importers.onnx.quantized import checked_scale, only
from hwsim.frontend.minifloats import round_to_format
from hwsim.frontend.schemes import Scheme, dequantize_blocks

FLOAT_QUANT, _STORED = f"{QONNX}.FloatQuant", "hwsim.DequantizeFloats"
_MOST_BITS = 16
_ROUNDINGS = {
    "ROUND": "nearest_even",
    "HALF_EVEN": "nearest_even",
    "HALF_UP": "nearest_away",
    "FLOOR": "floor",
    "CEIL": "ceil",
    "DOWN": "toward_zero",
}


def _format(node: OnnxNode) -> tuple[Format, float]:
    """The format, and the largest magnitude that the node gives. qonnx takes every format to have subnormals."""
    exponent, mantissa, bias, largest = (only(node.array(index), "format") for index in range(2, 6))
    if exponent % 1 or mantissa % 1 or bias % 1 or not (exponent > 0 and 0 <= mantissa < _MOST_BITS - exponent):
        raise ModelError(f"its format must have whole-numbered fields and at most {_MOST_BITS} bits")
    fields = int(exponent), int(mantissa)
    fmt = FloatFormat(*fields, Specials.FINITE, int(bias))
    largest = min(largest, fmt.max_value)
    if largest <= 0 or largest not in fmt.value_table:
        raise ModelError(f"its max_val {largest:g} is no positive value of its format")
    named = (x for x in named_formats().values() if isinstance(x, FloatFormat) and x.max_value == largest)
    return next((x for x in named if (x.exponent_bits, x.mantissa_bits, x.bias) == (*fields, bias)), fmt), largest


def _rounded(node: OnnxNode, x: Tensor, scale: float) -> Tensor:
    node.choice("saturation", 1)
    (fmt, largest), mode = _format(node), node.get("rounding_mode", "ROUND").upper()
    if mode not in _ROUNDINGS:
        raise ModelError(f"rounding_mode={mode!r} is not supported")
    values: Tensor = round_to_format(x, scale, str(fmt), largest, _ROUNDINGS[mode])
    return values


@operator(FLOAT_QUANT, "has_inf has_nan has_subnormal rounding_mode saturation signed")
def _quantize(node: OnnxNode) -> Tensor:
    scale = checked_scale(node.array(1))
    if isinstance(node.value(0), np.ndarray):
        return _rounded(node, node.tensor() / node.tensor(1), 1.0) * node.tensor(1)
    return _rounded(node, node.tensor(), only(scale, "scale"))


def as_stored_floats(node: OnnxNode) -> tuple[OnnxStep, list[Array]]:
    """For a FloatQuant of a layer's weights, the step that gives the same from their codes, and its inputs."""
    x, scale = node.array(0), checked_scale(node.array(1))
    if not np.isfinite(x).all():
        raise ModelError("its constant holds NaN or infinity")
    values = _rounded(node, torch.from_numpy(x / scale), 1.0).numpy()
    scale = scale.reshape(np.broadcast_shapes(scale.shape, (1,) * values.ndim))
    scheme = Scheme(str(_format(node)[0]), "channel" if scale.size > 1 else "tensor").to_json()
    step = replace(node.step, op=_STORED, attributes={"scheme": scheme})
    return step, [values, scale, np.zeros(scale.shape, np.int16)]


@operator(_STORED, "scheme")
def _dequantize(node: OnnxNode) -> Any:
    return dequantize_blocks(*node.tensors(), node["scheme"])
