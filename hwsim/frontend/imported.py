"""The scales, codes and implied quantizers that an already quantized model brings with it."""

import math
import operator
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.engine.quant_params import QuantParams
from hwsim.errors import ModelError
from hwsim.formats import Format, IntegerFormat, QTensor
from hwsim.formats.qtensor import Block
from hwsim.formats.scaling import ScaleRule
from hwsim.frontend.folding import affine_parts
from hwsim.frontend.network import Network, dtype_name, module_path
from hwsim.frontend.operators import (
    AFFINE,
    AVERAGES,
    CLAMPS,
    MATMULS,
    MOVE_NAMES,
    PRODUCTS,
    QUANTIZERS,
    arguments,
    consumers,
    kind,
)
from hwsim.frontend.quantizers import Levels, storage_for
from hwsim.spec import Spec
from hwsim.spec.sections import Operands, Tensors, ZeroPoints

_FINE_FORMAT, _FINE_BITS = IntegerFormat(32), 12
_MOST_GAIN_BITS = 6
_INTEGER_OPS = AFFINE | AVERAGES | CLAMPS | set(MOVE_NAMES) | {"max_pool2d", "cat", "constant_pad_nd"}
IMPLIED = "is_implied"
"""The key in `meta` that marks a node which hwsim added, and which the model itself does not run."""
SCHEME = "scheme"
"""The key in `meta` under which a layer that torchao quantized has its `schemes.Scheme`."""
_MEANS = AVERAGES - {"sum"}
_PICKS = set(MOVE_NAMES) | {"max_pool2d"}
_WITHIN_THE_RANGE = _MEANS | CLAMPS | _PICKS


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


def format_of(dtype: torch.dtype) -> IntegerFormat:
    return IntegerFormat(min(8 * dtype.itemsize, 32), dtype.is_signed)


def stated_type(node: Any) -> torch.dtype | None:
    """The type in which the model itself holds an activation's codes; None if it leaves the tensor in float."""
    while kind(node) in _PICKS | CLAMPS | {"constant_pad_nd"} and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node.all_input_nodes[0].meta["val"].dtype if kind(node) == "dequantize_per_tensor" else None


def layer_types(network: Network, layer: Node) -> str:
    """What follows a quantized layer's kind in a `kind:` pattern of a layer rule."""
    dtype = next((stated_type(x) for x in layer.args[:2] if x not in network.constants), None)
    if dtype is None:
        return ""
    weights, bias = (network.codes.get(x) for x in (layer.args[1], arguments(layer).get("bias")))  # type: ignore[arg-type]
    endings = {
        "/int32": dtype is torch.int16 and bias is not None and bias[0].dtype is torch.int32,
        "/batched": kind(layer) in MATMULS and weights is not None and weights[0].ndim > 2,
        "/wide": weights is not None and weights[0].dtype is torch.int16,
    }
    return f"/{dtype_name(dtype)}" + "".join(ending for ending, holds in endings.items() if holds)


def static_grid(network: Network, node: Node, preferred: Format) -> QuantParams | None:
    """A static quantizer's grid, moved into the preferred format if that holds it."""
    if kind(node) not in QUANTIZERS or scale_chooser(node) is not None:
        return None
    given: dict[str, Any] = {name: network.resolved(value) for name, value in arguments(node).items()}
    if any(isinstance(given[name], Node) for name in ("scale", "zero_point", "quant_min", "quant_max")):
        raise ModelError(f"{node.name} has a scale that the model works out in a way that hwsim does not know")
    own = format_of(given["dtype"])
    zero_point, low, high = (int(given[name]) for name in ("zero_point", "quant_min", "quant_max"))
    grid = QuantParams(own, float(given["scale"]), zero_point, low, high)
    return (isinstance(preferred, IntegerFormat) and refitted(grid, preferred)) or grid


def offset_into(fmt: IntegerFormat, low: int, high: int, zero_point: int | None) -> int | None:
    """What to add to codes so that they fit the format: nothing if possible, else what clears the zero point."""
    offsets = (0, -(zero_point or 0), fmt.low - low)
    return next((offset for offset in offsets if fmt.low <= low + offset and high + offset <= fmt.high), None)


def refitted(grid: QuantParams, fmt: IntegerFormat) -> QuantParams | None:
    """The same real values in another format: uint8 with zero point z is int8 with z − 128."""
    ends = min(grid.low, grid.zero_point), max(grid.high, grid.zero_point)
    offset = offset_into(fmt, *ends, grid.zero_point)
    if offset is None:
        return None
    return QuantParams(fmt, grid.unit / fmt.step, grid.zero_point + offset, grid.low + offset, grid.high + offset)


def fine_grid(network: Network, node: Node) -> QuantParams | None:
    """32-bit codes for a tensor that the model left in float, with 2**12 steps for each of the next quantizer's."""
    waiting, seen = deque([(node, 1.0)]), set()
    while waiting:
        source, gain = waiting.popleft()
        for user in consumers(source):
            if (grid := static_grid(network, user, _FINE_FORMAT)) is not None:
                # PT2E models get no extra bits, since that would change their programs' results.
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
    """The weights' QTensor, from integers, scales and zero points that all have the weights' shape."""
    codes, fmt = parts[0], integer_format(spec.weights, where, "weights")
    refuse_groups(spec.weights, where, "weights")
    first = tuple(slice(1) if axis - codes.ndim in k_axes else slice(None) for axis in range(codes.ndim))
    if any((part != part[first]).any() for part in parts[1:]):
        raise ModelError(f"{where} has weight scales that change along k, which cannot leave an integer sum")
    scale, zero = parts[1][first], parts[2][first].astype(np.int64)
    if (scale == scale.flat[0]).all() and (zero == zero.flat[0]).all():
        scale, zero = np.asarray(scale.flat[0]), np.asarray(zero.flat[0])
    elif spec.weights.granularity == "tensor":
        raise ModelError(f"{where} has a weight scale for each channel, but weights.granularity is tensor")
    if (weights := fitted_weights(codes, scale, zero, None, spec, where)) is None:
        low, high = _ends(codes, zero)
        raise ModelError(f"{where} has weight codes from {low} to {high}, but weights.format is {fmt}")
    return weights


def _ends(codes: Array, zero: Array) -> tuple[int, int]:
    return int(min(codes.min(), zero.min())), int(max(codes.max(), zero.max()))


def fitted_weights(
    codes: Array, scale: Array, zero: Array, block: Block | None, spec: Spec, where: str
) -> QTensor | None:
    """Integer weights in `weights.format`, with their zero points moved if need be. None if they do not fit."""
    fmt = integer_format(spec.weights, where, "weights")
    if (offset := offset_into(fmt, *_ends(codes, zero), int(zero.flat[0]))) is None:
        return None
    if spec.zero_points is ZeroPoints.UNSUPPORTED and (zero + offset).any():
        raise ModelError(f"{where} has weights with a zero point, but zero_points is unsupported")
    return QTensor.from_storage(
        fmt.clipped(codes.astype(np.int64) + offset), fmt, scale / fmt.step, zero + offset, block
    )


def add_implied_quantizers(network: Network) -> None:
    """Add the quantizers that an imported model implies, but does not spell out."""
    own = list(network.graph.nodes)
    for node in own:
        if kind(node) == "dequantize_per_channel":
            raise ModelError(
                f"{module_path(node) or 'the model'} gives an activation a scale for each channel; "
                "only weights may have those"
            )
        if isinstance(levels := getattr(node.meta.get(SCHEME), "inputs", None), Levels):
            with network.graph.inserting_before(node):
                node.update_arg(0, _on_grid(node.args[0], levels, by_reciprocal=True))
        if kind(node) in PRODUCTS and node.args[1] in network.codes:
            _requantize_input(network, node)
        if kind(node) in PRODUCTS:
            _restate_codes(network, node)
        if kind(node) in QUANTIZERS and arguments(node).get("zero_point_first"):
            _round_after_the_zero_point(network, node)
    for node in set(network.graph.nodes).difference(own):
        node.meta[IMPLIED] = True


def _requantize_input(network: Network, layer: Node) -> None:
    """An average between a fake-quantizer and a layer is rounded to its input's grid, as `convert` would have it."""
    x: Any = layer.args[0]
    source, is_averaged = x, False
    while kind(source) in _WITHIN_THE_RANGE:
        source, is_averaged = source.args[0], is_averaged or kind(source) in _MEANS
    quantizer = source.args[0] if kind(source) == "dequantize_per_tensor" else source
    # Only torch.ao's quantizers multiply by the reciprocal.
    if not (is_averaged and kind(quantizer) in QUANTIZERS and arguments(quantizer).get("by_reciprocal")):
        return
    with network.graph.inserting_before(layer):
        layer.update_arg(0, _on_grid(x, quantizer.args[1:5], by_reciprocal=True))
    network.notes.append(
        f"{module_path(layer) or 'the model'}: its input is an average that no fake-quantizer follows; "
        "it is rounded to the scale before the average, as in the converted model"
    )


def _restate_codes(network: Network, layer: Node) -> None:
    """Codes that were looked up, joined or added on one scale reach a layer with no quantizer. They keep their grid."""
    if any(x in network.constants and x not in network.codes for x in layer.args[:2]):
        return
    for x in layer.all_input_nodes:
        start: Any = x
        while kind(start) in _PICKS | {"relu"}:
            start = start.args[0]
        if x not in network.constants and kind(start) != "dequantize_per_tensor" and (levels := _levels(network, x)):
            with network.graph.inserting_before(layer):
                layer.replace_input_with(x, _on_grid(x, levels))


def _levels(network: Network, node: Any) -> Levels | None:
    """The levels of a tensor whose elements are all codes with one static scale and zero point."""
    name = kind(node)
    if node in network.codes:
        codes, scales, zeros = network.codes[node]
        if codes.is_floating_point() and (codes % 1).any():
            return None
        if not codes.numel() or scales.min() != scales.max() or zeros.min() != zeros.max() or zeros.max() % 1:
            return None
        zero = int(zeros.max())
        return Levels(float(scales.max()), zero, min(int(codes.min()), zero), max(int(codes.max()), zero))
    if name == "dequantize_per_tensor" and kind(node.args[0]) in QUANTIZERS:
        own = [network.resolved(x) for x in node.args[0].args[1:5]]
        return None if any(isinstance(x, Node) for x in own) else Levels(float(own[0]), *map(int, own[1:]))
    if name in _PICKS | {"relu"}:
        levels = _levels(network, node.args[0])
        return levels._replace(low=max(levels.low, levels.zero_point)) if levels and name == "relu" else levels
    if name != "cat" and (name != "add" or arguments(node)["alpha"] != 1):
        return None
    parts: list[Levels] = []
    for x in node.args[0] if name == "cat" else node.args[:2]:
        if (levels := _levels(network, x)) is None or (parts and levels.scale != parts[0].scale):
            return None
        parts.append(levels)
    lows, highs = [x.low - x.zero_point for x in parts], [x.high - x.zero_point for x in parts]
    low, high = (min(lows), max(highs)) if name == "cat" else (sum(lows), sum(highs))
    return parts[0]._replace(low=low + parts[0].zero_point, high=high + parts[0].zero_point)


def _round_after_the_zero_point(network: Network, quantizer: Node) -> None:
    """QONNX rounds x/scale + zero point, and a chip adds the zero point last. If it is odd, they differ at ties.

    So the zero point is added to the values, which are rounded, and then it is taken off again.
    """
    x, scale, zero, low, high = list[Any](quantizer.args[:5])
    if zero % 2 == 0 or not _can_tie(network, x, scale):
        return
    with network.graph.inserting_before(quantizer):
        rounded = _on_grid(_inserted(torch.ops.aten.add.Tensor, x, zero * scale), (scale, 0, low, high))
        quantizer.update_arg(0, _inserted(torch.ops.aten.sub.Tensor, rounded, zero * scale))


def _can_tie(network: Network, x: Node, scale: float) -> bool:
    """Whether the scale is in a simple ratio to an earlier one. Otherwise float32's own noise decides near a tie."""
    if (levels := _levels(network, x)) and levels.scale == scale:
        return False
    waiting, seen = [x], {x}
    while waiting:
        node = waiting.pop()
        if (levels := _levels(network, node)) or node in network.inputs:
            if _is_simple(torch.tensor(scale / (levels.scale if levels else 1))):
                return True
        elif kind(node) not in PRODUCTS or all(
            y in network.codes and _is_simple(network.codes[y][1])
            for y in node.all_input_nodes[:2]
            if y in network.constants
        ):
            earlier = {y for y in node.all_input_nodes if y not in seen and y not in network.constants}
            waiting, seen = [*waiting, *earlier], seen | earlier
    return False


def _is_simple(ratios: torch.Tensor) -> bool:
    """Whether any ratio has at most eight significant bits."""
    return bool((ratios.float().frexp().mantissa * 256 % 1 == 0).any())


def _on_grid(x: Node, levels: Any, by_reciprocal: bool = False) -> Node:
    dtype, ops = storage_for(*levels[2:]), torch.ops.hwsim
    codes = _inserted(ops.quantize_per_tensor.default, x, *levels, dtype, by_reciprocal, dtype=dtype)
    return _inserted(ops.dequantize_per_tensor.default, codes, *levels[:2])


def _inserted(target: Any, x: Node, *settings: Any, dtype: torch.dtype = torch.float32) -> Node:
    """A new node with the shape and the module path of its input."""
    node = x.graph.call_function(target, (x, *settings))
    node.meta = x.meta | {"val": x.meta["val"].to(dtype)}
    return node
