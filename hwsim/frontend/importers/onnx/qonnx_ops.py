"""QONNX's quantizers, which take and give floats, and have any number of bits."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwsim.arith.arrays import Array
from hwsim.errors import ModelError
from hwsim.frontend.importers.onnx.nodes import QONNX, Node, Step, operator
from hwsim.frontend.importers.onnx.quantized import checked_scale, only
from hwsim.frontend.quantizers import on_grid

QUANTIZERS = (f"{QONNX}.Quant", f"{QONNX}.IntQuant", f"{QONNX}.BipolarQuant")
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "ROUND": torch.round,
    "HALF_EVEN": torch.round,
    "FLOOR": torch.floor,
    "CEIL": torch.ceil,
    "DOWN": torch.trunc,
    "ROUND_TO_ZERO": torch.trunc,
    "UP": lambda x: x.sign() * x.abs().ceil(),
    "HALF_UP": lambda x: x.sign() * (x.abs() + 0.5).floor(),
    "HALF_DOWN": lambda x: x.sign() * (x.abs() - 0.5).ceil(),
    "DPU": lambda x: torch.where((x < 0) & (x - x.floor() == 0.5), x.ceil(), x.round()),
}


def _rounding(node: Node, default: str) -> Callable[[Tensor], Tensor]:
    mode = node.get("rounding_mode", default).upper()
    if mode not in _ROUNDINGS:
        raise ModelError(f"rounding_mode={mode!r} is not supported")
    return _ROUNDINGS[mode]


def _bits(node: Node, index: int) -> int:
    bits = np.unique(node.array(index))
    if bits.size != 1 or bits[0] not in range(1, 33):
        raise ModelError(f"its bit width must be one whole number from 1 to 32, not {bits[:4].tolist()}")
    return int(bits[0])


def _code_range(node: Node, bits: int) -> tuple[int, int]:
    narrow = node.get("narrow", 0)
    return (narrow - (1 << bits - 1), (1 << bits - 1) - 1) if node.get("signed", 1) else (0, (1 << bits) - 1 - narrow)


def _is_bipolar(node: Node) -> bool:
    """QONNX reads one signed bit as ±1."""
    return node.step.op.endswith("BipolarQuant") or (_bits(node, 3) == 1 and bool(node.get("signed", 1)))


def _zero_point(node: Node) -> Array:
    zero = node.array(2) if node.has(2) else np.zeros(())
    if (zero != np.rint(zero)).any():
        raise ModelError("its zero point is no integer, so no code stands for 0")
    return zero.astype(np.int64)


def as_stored_codes(node: Node) -> tuple[Step, list[Array]]:
    """For a quantizer of a constant, the DequantizeLinear that gives the same, and its inputs."""
    x, scale, zero = node.array(0), checked_scale(node.array(1)), _zero_point(node)
    if not np.isfinite(x).all():
        raise ModelError("its constant holds NaN or infinity")
    steps = np.asarray(x / scale + zero.astype(np.float32))
    if _is_bipolar(node):
        codes, (low, high) = np.where(steps >= 0, 1, -1), (-1, 1)
    else:
        low, high = _code_range(node, _bits(node, 3))
        codes = _rounding(node, "ROUND")(torch.from_numpy(steps)).double().numpy()
    codes = codes.clip(low, high)
    codes = np.asarray(codes, np.int8 if -128 <= codes.min() <= codes.max() < 128 else np.int64)
    shape = np.broadcast_shapes(scale.shape, zero.shape, (1,) * codes.ndim)
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(axes) > 1:
        raise ModelError(f"it has scales of shape {shape}; they must be by tensor or by channel")
    step = replace(node.step, op="DequantizeLinear", attributes={"axis": axes[0] if axes else 0})
    return step, [codes, *(np.broadcast_to(part, shape).flatten() for part in (scale, zero))]


def _quantize(node: Node) -> Tensor:
    x, scale, zero = node.tensor(), only(checked_scale(node.array(1)), "scale"), only(_zero_point(node), "zero point")
    if _is_bipolar(node):
        return on_grid(torch.where(x >= -zero * scale, 1.0 - zero, -1.0 - zero) * scale, scale, zero, -1, 1)
    low, high = _code_range(node, _bits(node, 3))
    if (rounded := _rounding(node, "ROUND")) is not torch.round:
        return on_grid((rounded(x / scale + zero) - zero) * scale, scale, zero, low, high)
    return on_grid(x, scale, zero, low, high, zero_point_first=True)


for _op in QUANTIZERS:
    operator(_op, "narrow rounding_mode signed")(_quantize)


@operator(f"{QONNX}.Trunc", "narrow rounding_mode signed")
def _truncate(node: Node) -> Tensor:
    """Drops low bits. The first version has no output scale, keeps the input's, and does not clamp."""
    scale: Any = only(checked_scale(node.array(1)), "scale")
    if _zero_point(node).any():
        raise ModelError("a zero point is not supported here")
    if node.has(5):
        result_scale = only(checked_scale(node.array(4)), "scale")
        dropped, (low, high) = round(np.log2(result_scale / scale)), _code_range(node, _bits(node, 5))
    else:
        result_scale, bits = scale, _bits(node, 4)
        dropped, low, high = _bits(node, 3) - bits, -(1 << bits - 1), (1 << bits) - 1
    # Ties are common here, so they are settled on whole numbers and not by a division of scales.
    codes = _rounding(node, "FLOOR")((node.tensor() / scale).round() * 2.0**-dropped)
    return on_grid(codes * result_scale, result_scale, 0, low, high)
