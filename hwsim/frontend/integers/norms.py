"""Finding LayerNorm and RMSNorm, whether they are one operator or spelled out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hwsim.frontend.folding import affine_parts
from hwsim.frontend.network import Network
from hwsim.frontend.operators import arguments, consumers, kind, only_consumer, shape_of

_ONE, _ZERO = torch.ones((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)


@dataclass(frozen=True)
class Norm:
    source: Node
    nodes: tuple[Node, ...]
    """All that it replaces. The last has its result."""
    axes: int
    subtracts_mean: bool
    epsilon: float
    weight: Tensor = _ONE
    bias: Tensor = _ZERO

    @property
    def label(self) -> str:
        return "layer_norm" if self.subtracts_mean else "rms_norm"


def find_norms(network: Network) -> Iterator[Norm]:
    for node in network.graph.nodes:
        if norm := _operator(network, node) or _spelled_out(network, node):
            yield _with_affine(network, norm)


def _operator(network: Network, node: Node) -> Norm | None:
    if kind(node) != "layer_norm":
        return None
    given = arguments(node)
    weight, bias = (network.resolved(given[key]) for key in ("weight", "bias"))
    if isinstance(weight, Node) or isinstance(bias, Node):
        return None
    parts = _ONE if weight is None else weight.double(), _ZERO if bias is None else bias.double()
    return Norm(given["input"], (node,), len(given["normalized_shape"]), True, given["eps"], *parts)


def _last_axes(total: Any, name: str = "mean") -> int:
    """How many last axes a mean or a sum is over; 0 for any other node."""
    if kind(total) != name or not arguments(total).get("keepdim"):
        return 0
    rank = len(shape_of(total))
    axes = sorted(axis % rank for axis in arguments(total)["dim"] or ())
    return len(axes) if axes == list(range(rank - len(axes), rank)) else 0


def _centred(x: Any, axes: int) -> Node | None:
    """The tensor of which x is the distance from its mean."""
    is_centred = kind(x) == "sub" and not x.kwargs and _last_axes(x.args[1]) == axes and x.args[1].args[0] is x.args[0]
    return x.args[0] if is_centred else None


def _is_power(network: Network, node: Any, exponent: float) -> bool:
    if kind(node) != "pow":
        return kind(node) == {0.5: "sqrt", -0.5: "rsqrt"}.get(exponent, "mul") and len(set(node.args)) == 1
    given = network.resolved(node.args[1])
    return not isinstance(given, Node) and bool((torch.as_tensor(given) == exponent).all())


def _spelled_out(network: Network, total: Node) -> Norm | None:
    """x / √(a·Σx² + ε), where x may be a tensor less its own mean, which the model may work out twice."""
    square: Any = total.args[0] if (axes := _last_axes(total) or _last_axes(total, "sum")) else None
    if not _is_power(network, square, 2) or only_consumer(square) is not total:
        return None
    x, nodes, epsilon = square.args[0], {square, total}, 0.0
    share = 1.0 if kind(total) == "mean" else float(math.prod(shape_of(x)[-axes:]))
    if kind(total) == "sum" and not all(isinstance(n, int) for n in x.meta["val"].shape[-axes:]):
        return None
    root: Any = only_consumer(total)
    while root and (parts := affine_parts(network, root)) and parts[1].numel() == parts[2].numel() == 1:
        nodes.add(root)
        share, epsilon, root = share * float(parts[1]), epsilon * float(parts[1]) + float(parts[2]), only_consumer(root)
    last: Any = root and only_consumer(root)
    if last is None or epsilon < 0 or share <= 0 or last.kwargs or len(last.all_input_nodes) != 2:
        return None
    [scaled] = (one for one in last.all_input_nodes if one is not root)
    multiplies = _is_power(network, root, -0.5) and kind(last) == "mul"
    if not (multiplies or (_is_power(network, root, 0.5) and kind(last) == "div" and last.args[1] is root)):
        return None
    if shape_of(last) != shape_of(x):
        return None
    nodes |= {root, last}
    settings = epsilon / share, _ONE / math.sqrt(share)
    if (source := _centred(x, axes)) is not None and source is _centred(scaled, axes):
        whole = nodes | {x, scaled, x.args[1], scaled.args[1]}
        if all(set(consumers(one)) <= whole for one in whole - {last}):
            return Norm(source, tuple(sorted(whole)), axes, True, *settings)
    return Norm(x, tuple(sorted(nodes)), axes, False, *settings) if scaled is x else None


def _with_affine(network: Network, norm: Norm) -> Norm:
    """Constant factors and offsets that follow, and are the same for every row."""
    while (user := only_consumer(norm.nodes[-1])) and (parts := affine_parts(network, user)):
        if shape_of(user) != shape_of(norm.source) or any(n > 1 for x in parts[1:] for n in x.shape[: -norm.axes]):
            break
        factor, offset = (x.reshape(x.shape[-norm.axes :]) for x in parts[1:])
        norm = replace(norm, nodes=(*norm.nodes, user), weight=norm.weight * factor, bias=norm.bias * factor + offset)
    return norm
