"""Giving an imported model the quantizers that it implies, but does not spell out."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from hwsim.errors import ModelError
from hwsim.frontend.naming import module_path
from hwsim.frontend.network import Network
from hwsim.frontend.operators import AVERAGES, CLAMPS, MOVE_NAMES, PRODUCTS, QUANTIZERS, arguments, kind
from hwsim.frontend.quantizers import storage_for

_MEANS = AVERAGES - {"sum"}
_PICKS = set(MOVE_NAMES) | {"max_pool2d"}
_WITHIN_THE_RANGE = _MEANS | CLAMPS | _PICKS


class _Levels(NamedTuple):
    scale: float
    zero_point: int
    low: int
    high: int


def inherit_grids(network: Network) -> None:
    for node in list(network.graph.nodes):
        if kind(node) == "dequantize_per_channel":
            raise ModelError(
                f"{module_path(node) or 'the model'} gives an activation a scale for each channel; "
                "only weights may have those"
            )
        if kind(node) in PRODUCTS and node.args[1] in network.codes:
            _requantize_input(network, node)
        if kind(node) in PRODUCTS:
            _restate_codes(network, node)
        if kind(node) in QUANTIZERS and arguments(node).get("zero_point_first"):
            _round_after_the_zero_point(network, node)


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


def _levels(network: Network, node: Any) -> _Levels | None:
    """Those of a tensor whose elements are all codes with one static scale and zero point."""
    name = kind(node)
    if node in network.codes:
        codes, scales, zeros = network.codes[node]
        if not codes.numel() or scales.min() != scales.max() or zeros.min() != zeros.max() or zeros.max() % 1:
            return None
        zero = int(zeros.max())
        return _Levels(float(scales.max()), zero, min(int(codes.min()), zero), max(int(codes.max()), zero))
    if name == "dequantize_per_tensor" and kind(node.args[0]) in QUANTIZERS:
        own = [network.resolved(x) for x in node.args[0].args[1:5]]
        return None if any(isinstance(x, Node) for x in own) else _Levels(float(own[0]), *map(int, own[1:]))
    if name in _PICKS | {"relu"}:
        levels = _levels(network, node.args[0])
        return levels._replace(low=max(levels.low, levels.zero_point)) if levels and name == "relu" else levels
    if name != "cat" and (name != "add" or arguments(node)["alpha"] != 1):
        return None
    parts: list[_Levels] = []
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
    """Whether any has at most eight significant bits."""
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
