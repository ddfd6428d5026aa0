"""Simplifying the float network: constants, operations that do nothing, BatchNorm, and 3-D convolutions."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hwsim.errors import ModelError
from hwsim.frontend import operators as ops
from hwsim.frontend.network import Network, evaluate, layers_sharing_weights, merge_shared_weights, module_path
from hwsim.frontend.operators import arguments, feeds_softmax, is_float, kind, only_consumer, shape_of

aten = torch.ops.aten
# A constant past this is a mask, which no integer grid can hold beside the numbers that it masks.
_MASK_SIZE = 1e4
# Factors whose product is this near 1 differ only by float32's rounding.
_CANCELLED = 2.0**-22
_NO_STEP = torch.ones((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)


def simplify(network: Network) -> None:
    for node in list(network.graph.nodes):
        if node.op != "call_function":
            continue
        if kind(node) in ops.VIEWS and not isinstance(node.args[1], torch.dtype):
            node.target = aten.reshape.default  # A view may have relied on a copy that is about to go.
        if kind(node) == "squeeze":
            _fix_squeezed_axes(node)
        if kind(node) in ops.CHECKS:
            network.graph.erase_node(node)
        elif (same := _passed_through(network, node)) is not None:
            node.replace_all_uses_with(same)
        elif _is_random(node):
            raise ModelError(
                f"{node.target} draws random numbers, so the model would not be repeatable; is dropout on?"
            )
        elif all(used in network.constants for used in node.all_input_nodes) and kind(node) != "begin_loop":
            _fold_constant(network, node)
    _remove_dead(network)
    unscalable = {x for layers in layers_sharing_weights(network) if _factors_differ(network, layers) for x in layers}
    for node in list(network.graph.nodes):
        if kind(node) in ops.PRODUCTS and node not in network.constants:
            _fold_affine_into(network, node, node not in unscalable)
            if kind(node) in ops.CONVOLUTIONS and len(shape_of(node)) == 5:
                _convolve_in_2d(network, node)
    _remove_dead(network)
    merge_shared_weights(network)


def _fix_squeezed_axes(node: Node) -> None:
    """Squeeze only axes that always have length 1, or a batch of one would lose its axis."""
    shape, listed = node.all_input_nodes[0].meta["val"].shape, arguments(node).get("dim")
    axes = range(len(shape)) if listed is None or not shape else [listed] if isinstance(listed, int) else listed
    node.target, node.kwargs = aten.squeeze.dims, {}
    node.args = (node.args[0], [axis for axis in axes if str(shape[axis]) == "1"])


def _is_random(node: Node) -> bool:
    return bool(kind(node)) and torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]


def _passed_through(network: Network, node: Node) -> Any:
    """The argument that a node merely hands on, if any."""
    name = kind(node)
    if name in ops.IDENTITIES:
        return node.args[0]
    if name == "_to_copy" and is_float(node) and is_float(source := node.all_input_nodes[0]):
        if source.meta["val"].dtype is not torch.float64:
            return source
        node.kwargs, node.meta["val"] = {"dtype": torch.float32}, node.meta["val"].float()  # Or it would meet float32.
    if name == "where" and len(node.args) == 3 and is_float(node.args[1]):
        mask: Any = node.args[0]
        while kind(mask) == "expand" and mask not in network.constants:
            mask = mask.args[0]
        if mask in network.constants and network.constants[mask].all() and shape_of(node) == shape_of(node.args[1]):  # type: ignore[arg-type]
            return node.args[1]
    return None


def _fold_constant(network: Network, node: Node) -> None:
    with torch.no_grad():
        network.constants[node] = evaluate(node, network.constants)
    if kind(node) in ops.PRODUCTS and all(network.constants[x].any() for x in node.all_input_nodes[:2]):
        where = module_path(node) or "the model"
        network.notes.append(f"{where}: a {kind(node)} of constants was worked out at compile time, in float")
    first = next(iter(node.all_input_nodes), None)
    unmasked = next((x for x in node.all_input_nodes if not network.sources.get(x, "").endswith("mask")), first)
    if source := network.sources.get(unmasked) or network.sources.get(first):  # type: ignore[arg-type]
        network.sources[node] = source
    if kind(node) in ops.DEQUANTIZERS:
        codes, scale, zero = map(network.resolved, node.args[:3])
        shape = [1] * codes.ndim
        if kind(node) == "dequantize_per_channel":
            shape[node.args[3]] = -1  # type: ignore[index]
        scale, zero = (torch.as_tensor(scale, dtype=torch.float64), torch.as_tensor(0 if zero is None else zero))
        network.codes[node] = (codes, *(x.reshape(shape).expand(codes.shape) for x in (scale, zero)))
    elif kind(node) in ops.MOVE_NAMES and first in network.codes:
        moved = (evaluate(node, network.constants | {first: part.contiguous()}) for part in network.codes[first])
        network.codes[node] = tuple(moved)
    elif kind(node) == "cat" and all(x in network.codes for x in node.all_input_nodes):
        parts = (network.codes[x] for x in arguments(node)["tensors"])
        network.codes[node] = tuple(torch.cat(same, arguments(node)["dim"]) for same in zip(*parts, strict=True))
    elif kind(node) in ("_to_copy", "mul") and is_float(node) and (scaled := _scaled_codes(network, node)):
        network.codes[node] = scaled


def _scaled_codes(network: Network, node: Node) -> tuple[Tensor, ...] | None:
    """The codes of weights that the model holds as int8 and turns into floats itself, with or without a scale."""
    result, operands = network.constants[node], [*node.args[:2], 1.0][:2]
    for x, other in (operands, operands[::-1]):
        held, factor = network.resolved(x), torch.as_tensor(network.resolved(other), dtype=torch.float64)
        is_weight = result.ndim >= 2 and getattr(held, "shape", ()) == result.shape
        if not is_weight or factor.shape == result.shape or not (factor > 0).all():
            continue
        if x in network.codes:
            codes, scale, zero = network.codes[x]  # type: ignore[index]
            return codes, scale * factor, zero
        if held.dtype == torch.int8:
            return held, factor.expand(held.shape), torch.zeros((), dtype=torch.int64).expand(held.shape)
    return None


def _remove_dead(network: Network) -> None:
    """Folded constants become placeholders, so that what they were made from can go."""
    for node in reversed(list(network.graph.nodes)):
        if node in network.constants:
            node.op, node.target, node.args, node.kwargs = "placeholder", node.name, (), {}
        is_check = kind(node) == "_assert_scalar"
        if not (node.users or node.op == "output" or is_check or node in network.inputs):
            network.graph.erase_node(node)
            network.constants.pop(node, None)
            network.codes.pop(node, None)


def affine_parts(network: Network, node: Node) -> tuple[Node, Tensor, Tensor] | None:
    """(x, factor, offset) if the node is x·factor + offset, with constants that are no mask."""
    if kind(node) not in ops.AFFINE or not is_float(node) or arguments(node).get("rounding_mode") is not None:
        return None
    first, second = map(network.resolved, node.args[:2])
    alpha = arguments(node).get("alpha", 1)
    if isinstance(first, Node) == isinstance(second, Node) or isinstance(alpha, Node):
        return None
    x, constant = (first, second) if isinstance(first, Node) else (second, first)
    one, constant = torch.ones((), dtype=torch.float64), torch.as_tensor(constant, dtype=torch.float64)
    if kind(node) == "div" and x is second:
        return None
    if kind(node) in ("mul", "div"):
        factor, offset = constant if kind(node) == "mul" else 1 / constant, 0 * one
    else:
        alpha = -alpha if kind(node) == "sub" else alpha
        factor, offset = (one, constant * alpha) if x is first else (one * alpha, constant)
    is_mask = not (offset.abs() < _MASK_SIZE).all() or (offset.any() and feeds_softmax(node))
    return (x, factor, offset) if factor.isfinite().all() and not is_mask else None


def _factors_differ(network: Network, layers: list[Node]) -> bool:
    """Whether folding would give each of these layers its own copy of the weights that they share."""

    def factor_after(node: Node) -> Tensor:
        factor = _NO_STEP[0]
        while (user := only_consumer(node)) and (parts := affine_parts(network, user)):
            factor, node = factor * parts[1], user
        return factor

    first, *others = map(factor_after, layers)
    return not all(torch.equal(first, other) for other in others)


def _fold_affine_into(network: Network, layer: Node, may_scale: bool) -> None:
    """Take the per-channel factors and offsets after a layer, BatchNorm's among them, into its weights and bias."""
    constants = network.constants
    weights: Any = layer.args[1]
    if weights not in constants or arguments(layer).get("transposed"):
        return
    if kind(layer) in ops.MATMULS:
        if constants[weights].ndim != 2:
            return
        turned = network.add_constant(constants[weights].T, weights)
        if weights in network.codes:
            network.codes[turned] = tuple(part.T for part in network.codes[weights])
        layer.target, layer.args, weights = aten.linear.default, (layer.args[0], turned), turned
    if constants[weights].ndim < 2:
        return
    channels = len(constants[weights])
    trailing = constants[weights].ndim - 2 if kind(layer) in ops.CONVOLUTIONS else 0

    def per_channel(x: Tensor) -> Tensor | None:
        fits = x.ndim <= len(shape_of(layer)) and (
            x.numel() == 1 or (x.ndim > trailing and x.shape[-1 - trailing] == x.numel() == channels)
        )
        return x.reshape(-1).expand(channels) if fits else None

    # Weight codes cannot take a factor, so steps wait until their factors cancel, as those of a QAT ConvBn do.
    waiting: list[Node] = []
    factor, offset = _NO_STEP
    while (user := only_consumer(waiting[-1] if waiting else layer)) and (parts := affine_parts(network, user)):
        given = arguments(layer)
        more, added = per_channel(parts[1]), per_channel(parts[2])
        if more is None or added is None or (given["bias"] is not None and given["bias"] not in constants):
            return
        if given["bias"] in network.codes:
            return
        waiting.append(user)
        factor, offset = factor * more, offset * more + added
        if weights in network.codes or not may_scale:
            if ((factor - 1).abs() > _CANCELLED * (len(waiting) > 1)).any():
                continue
        elif (factor != 1).any():
            scaled = constants[weights] * factor.reshape(-1, *(1,) * (constants[weights].ndim - 1))
            weights = given["weight"] = network.add_constant(scaled.float(), weights)
        codes = _added_codes(network, user) if given["bias"] is None and len(waiting) == 1 else None
        bias = offset if given["bias"] is None else constants[given["bias"]] * factor + offset
        given["bias"] = network.add_constant(bias.float(), weights)
        if codes is not None:
            network.codes[given["bias"]] = tuple(part.reshape(-1).expand(channels) for part in codes)
        layer.args, layer.kwargs = tuple(given.values()), {}
        while waiting:
            step = waiting.pop()
            step.replace_all_uses_with(layer)
            network.graph.erase_node(step)
        factor, offset = _NO_STEP


def _convolve_in_2d(network: Network, layer: Node) -> None:
    """A 3-D convolution is a 2-D one for each output depth, whose channels are the input's at each depth tap."""
    given, shape = arguments(layer), shape_of(layer.all_input_nodes[1])
    x, is_lone = given["input"], len(shape_of(layer)) == 4
    if given["weight"] not in network.constants:
        return

    def then(op: Any, *args: Any) -> Node:
        return ops.insert(layer, op, *args)

    stride, dilation = (list(given[key]) * (3 // len(given[key])) for key in ("stride", "dilation"))
    if isinstance(padding := given["padding"], str):
        total = dilation[0] * (shape[2] - 1) * (padding == "same")
        ends, op = [total // 2, total - total // 2], aten.conv2d.padding
    else:
        first, *padding = list(padding) * (3 // len(padding))
        ends, op = [first, first], aten.conv2d.default
    x = then(aten.unsqueeze.default, x, 0) if is_lone else x
    x = then(aten.constant_pad_nd.default, x, [0, 0, 0, 0, *ends], 0) if any(ends) else x
    x = then(aten.unfold.default, x, 2, dilation[0] * (shape[2] - 1) + 1, stride[0])
    x = then(aten.permute.default, then(aten.slice.Tensor, x, -1, None, None, dilation[0]), [0, 2, 1, 5, 3, 4])
    _, depth, channels, taps, *image = shape_of(x)
    x = then(aten.reshape.default, x, [-1, channels * taps, *image])
    filters = then(aten.reshape.default, given["weight"], [shape[0], -1, *shape[3:]])
    _fold_constant(network, filters)
    y = then(op, x, filters, given["bias"], stride[1:], padding, dilation[1:], given["groups"])
    y = then(aten.reshape.default, y, [-1] * (not is_lone) + [depth, *shape_of(y)[1:]])
    layer.replace_all_uses_with(then(aten.transpose.int, y, -4, -3))


def _added_codes(network: Network, node: Node) -> tuple[Tensor, ...] | None:
    """The codes of a bias that came quantized, if the node just adds it."""
    if kind(node) != "add" or arguments(node)["alpha"] != 1:
        return None
    return next((network.codes[x] for x in node.all_input_nodes if x in network.codes), None)
