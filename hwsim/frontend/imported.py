"""Scales and codes that a quantized model brings with it."""

import math
import operator
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.engine.quant_params import QuantParams
from hwsim.errors import ModelError
from hwsim.formats import Format, IntegerFormat, QTensor
from hwsim.formats.scaling import ScaleRule
from hwsim.frontend.folding import affine_parts
from hwsim.frontend.network import Network
from hwsim.frontend.operators import AFFINE, AVERAGES, CLAMPS, MOVE_NAMES, QUANTIZERS, arguments, consumers, kind
from hwsim.spec import Spec
from hwsim.spec.sections import Operands, Tensors, ZeroPoints

_FINE_FORMAT, _FINE_BITS = IntegerFormat(32), 12
_MOST_GAIN_BITS = 6
_INTEGER_OPS = AFFINE | AVERAGES | CLAMPS | set(MOVE_NAMES) | {"max_pool2d", "cat", "constant_pad_nd"}


def is_quantized(network: Network) -> bool:
    return bool(network.codes) or any(kind(node) in QUANTIZERS for node in network.graph.nodes)


def scale_chooser(quantizer: Node) -> Node | None:
    """The node that works out a dynamic quantizer's scale; None for a static one."""
    scale = quantizer.args[1]
    if isinstance(scale, Node) and scale.target is operator.getitem and "choose_qparams" in kind(scale.args[0]):
        return scale.all_input_nodes[0]
    return None


def integer_format(port: Tensors, where: str, section: str) -> IntegerFormat:
    if not isinstance(port.number_format, IntegerFormat):
        raise ModelError(f"{where} has integer codes of its own, but {section}.format is {port.format}")
    return port.number_format


def refuse_groups(port: Operands, where: str, section: str) -> None:
    if port.block_size:
        raise ModelError(
            f"{where} has scales of its own, but {section}.granularity asks for groups of {port.block_size}"
        )


def dynamic_rule(chooser: Node, port: Tensors, where: str) -> ScaleRule:
    low, high = chooser.args[1:3]
    fmt = integer_format(port, where, "inputs")
    is_symmetric = "symmetric" in kind(chooser)
    # torch's x86 kernels leave the top bit unused.
    if (low, high) == (0, 127) and fmt.high >= 127 and fmt.bits > 7 and fmt.step == 1 and not is_symmetric:
        return ScaleRule(IntegerFormat(7, False), symmetric=False)
    if high - low != fmt.high - fmt.low:  # type: ignore[operator]
        raise ModelError(f"{where} quantizes its input to {low}..{high} as it runs, but inputs.format is {fmt}")
    return ScaleRule(fmt, symmetric=is_symmetric)


def static_grid(network: Network, node: Node, preferred: Format) -> QuantParams | None:
    """A static quantizer's grid, moved into the preferred format if that holds it."""
    if kind(node) not in QUANTIZERS or scale_chooser(node) is not None:
        return None
    given: dict[str, Any] = {name: network.resolved(value) for name, value in arguments(node).items()}
    if any(isinstance(given[name], Node) for name in ("scale", "zero_point", "quant_min", "quant_max")):
        raise ModelError(f"{node.name} has a scale that the model works out in a way that hwsim does not know")
    own = IntegerFormat(8 * given["dtype"].itemsize, given["dtype"].is_signed)
    grid = QuantParams(
        own, float(given["scale"]), int(given["zero_point"]), int(given["quant_min"]), int(given["quant_max"])
    )
    return (isinstance(preferred, IntegerFormat) and refitted(grid, preferred)) or grid


def _offset_into(fmt: IntegerFormat, low: int, high: int, zero_point: int | None) -> int | None:
    """What to add to codes so that they fit the format: nothing if possible, else what clears the zero point."""
    offsets = (0, -(zero_point or 0), fmt.low - low)
    return next((offset for offset in offsets if fmt.low <= low + offset and high + offset <= fmt.high), None)


def refitted(grid: QuantParams, fmt: IntegerFormat) -> QuantParams | None:
    """The same real values in another format: uint8 with zero point z is int8 with z − 128."""
    ends = min(grid.low, grid.zero_point), max(grid.high, grid.zero_point)
    offset = _offset_into(fmt, *ends, grid.zero_point)
    if offset is None:
        return None
    return QuantParams(fmt, grid.unit / fmt.step, grid.zero_point + offset, grid.low + offset, grid.high + offset)


def fine_grid(network: Network, node: Node) -> QuantParams | None:
    """For a tensor that the model left in float: 2**12 steps for each of the next quantizer's, in 32 bits."""
    waiting, seen = deque([(node, 1.0)]), set()
    while waiting:
        source, gain = waiting.popleft()
        for user in consumers(source):
            if (grid := static_grid(network, user, _FINE_FORMAT)) is not None:
                # The bits of a PT2E program stay as they were released.
                bits = _FINE_BITS + (_bits_of(gain) if str(user.target).startswith("hwsim.") else 0)
                return replace(QuantParams.whole(_FINE_FORMAT, 1), scale=math.ldexp(grid.unit, -bits))
            if kind(user) in _INTEGER_OPS and user not in seen:
                seen.add(user)
                parts = affine_parts(network, user)
                waiting.append((user, gain * (1 if parts is None else float(parts[1].abs().max()))))
    return None


def _bits_of(gain: float) -> int:
    """An unfolded BatchNorm magnifies the steps before it. A dead channel's huge factor must not clip the others."""
    return min(math.ceil(math.log2(gain)), _MOST_GAIN_BITS) if gain else 0


def imported_weights(parts: list[Array], k_axes: tuple[int, ...], spec: Spec, where: str) -> QTensor:
    """From integers, scales and zero points that all have the weights' shape."""
    codes, fmt = parts[0].astype(np.int64), integer_format(spec.weights, where, "weights")
    refuse_groups(spec.weights, where, "weights")
    first = tuple(slice(1) if axis - codes.ndim in k_axes else slice(None) for axis in range(codes.ndim))
    if any((part != part[first]).any() for part in parts[1:]):
        raise ModelError(f"{where} has weight scales that change along k, which cannot leave an integer sum")
    scale, zero = parts[1][first], parts[2][first].astype(np.int64)
    if (scale == scale.flat[0]).all() and (zero == zero.flat[0]).all():
        scale, zero = np.asarray(scale.flat[0]), np.asarray(zero.flat[0])
    elif spec.weights.granularity == "tensor":
        raise ModelError(f"{where} has a weight scale for each channel, but weights.granularity is tensor")
    low, high = int(min(codes.min(), zero.min())), int(max(codes.max(), zero.max()))
    offset = _offset_into(fmt, low, high, int(zero.flat[0]))
    if offset is None:
        raise ModelError(f"{where} has weight codes from {low} to {high}, but weights.format is {fmt}")
    if spec.zero_points is ZeroPoints.UNSUPPORTED and (zero + offset).any():
        raise ModelError(f"{where} has weights with a zero point, but zero_points is unsupported")
    return QTensor.from_storage(fmt.clipped(codes + offset), fmt, scale / fmt.step, zero + offset)
