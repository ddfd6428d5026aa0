"""Finding LayerNorm and RMSNorm, whether they are one operator or spelled out."""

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


def _last_axes(mean: Any) -> int:
    """How many last axes a mean is over; 0 for any other node."""
    if kind(mean) != "mean" or not arguments(mean).get("keepdim"):
        return 0
    rank = len(shape_of(mean))
    axes = sorted(axis % rank for axis in arguments(mean)["dim"] or ())
    return len(axes) if axes == list(range(rank - len(axes), rank)) else 0


def _is_power(network: Network, node: Any, exponent: float) -> bool:
    if kind(node) != "pow":
        return kind(node) == {0.5: "sqrt", -0.5: "rsqrt"}.get(exponent, "mul") and len(set(node.args)) == 1
    given = network.resolved(node.args[1])
    return not isinstance(given, Node) and bool((torch.as_tensor(given) == exponent).all())


def _spelled_out(network: Network, mean: Node) -> Norm | None:
    """x / √(mean(x²) + ε), where x may be a tensor less its own mean."""
    square: Any = mean.args[0] if (axes := _last_axes(mean)) else None
    if not _is_power(network, square, 2) or only_consumer(square) is not mean:
        return None
    x, nodes, epsilon = square.args[0], list[Any]([square, mean]), 0.0
    user: Any = only_consumer(mean)
    if user and (parts := affine_parts(network, user)) and parts[2].numel() == 1 and (parts[1] == 1).all():
        nodes.append(user)
        epsilon, user = float(parts[2]), only_consumer(user)
    last: Any = user and only_consumer(user)
    if user is None or last is None or epsilon < 0 or len(shape_of(last)) != len(shape_of(x)):
        return None
    multiplies = _is_power(network, user, -0.5) and kind(last) == "mul" and set(last.args) == {x, user}
    divides = _is_power(network, user, 0.5) and kind(last) == "div" and last.args == (x, user) and not last.kwargs
    if not (multiplies or divides):
        return None
    nodes += [user, last]
    if kind(x) == "sub" and not x.kwargs and set(consumers(x)) <= set(nodes):
        source, centre = list[Any](x.args[:2])
        if _last_axes(centre) == axes and centre.args[0] is source and only_consumer(centre) is x:
            return Norm(source, (centre, x, *nodes), axes, True, epsilon)
    return Norm(x, tuple(nodes), axes, False, epsilon)


def _with_affine(network: Network, norm: Norm) -> Norm:
    """Constant factors and offsets that follow, and are the same for every row."""
    while (user := only_consumer(norm.nodes[-1])) and (parts := affine_parts(network, user)):
        if shape_of(user) != shape_of(norm.source) or any(n > 1 for x in parts[1:] for n in x.shape[: -norm.axes]):
            break
        factor, offset = (x.reshape(x.shape[-norm.axes :]) for x in parts[1:])
        norm = replace(norm, nodes=(*norm.nodes, user), weight=norm.weight * factor, bias=norm.bias * factor + offset)
    return norm
