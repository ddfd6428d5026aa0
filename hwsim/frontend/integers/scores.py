"""What happens to attention's scores on their way to softmax: factors, position biases and masks."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from hwsim.frontend import operators as ops
from hwsim.frontend.folding import affine_parts
from hwsim.frontend.network import Network
from hwsim.frontend.operators import kind
from hwsim.graph.nonlinear import MASK_LEVEL


class Masking(NamedTuple):
    """The scores gain `other`; or, with `kept_if`, stay only where `other` has that value; or, with neither, pass."""

    scores: Node
    other: Any = None
    kept_if: bool | None = None


def find_maskings(network: Network, softmax: Node, computed: Collection[Node]) -> dict[Node, Masking]:
    """`computed` holds the layers and all else that is no mask."""
    return _on_the_way(network, softmax.args[0], computed)


def _on_the_way(network: Network, node: Any, computed: Collection[Node]) -> dict[Node, Masking]:
    if len(ops.consumers(node)) != 1:
        return {}
    if step := _masking(network, node, computed):
        return {node: step} | _on_the_way(network, step.scores, computed)
    if kind(node) in ops.RESHAPES:
        return _on_the_way(network, node.args[0], computed)
    if (parts := affine_parts(network, node)) and parts[1].ndim == 0 and parts[1] > 0 and not parts[2].any():
        return _on_the_way(network, parts[0], computed)
    if kind(node) == "add" and not node.kwargs:  # A bias that the model computes may come after the mask.
        for scores, other in (node.args[:2], node.args[1::-1]):
            if isinstance(scores, Node) and (earlier := _on_the_way(network, scores, computed)):
                return {node: Masking(scores, other)} | earlier
    return {}


def _removes(network: Network, argument: Any) -> bool:
    """Whether it is a constant so low that it stands for −∞."""
    if kind(argument) == "full":
        argument = argument.args[1]
    value = network.resolved(argument)
    return value is not None and not isinstance(value, Node) and bool((torch.as_tensor(value) <= MASK_LEVEL).all())


def _masking(network: Network, node: Node, computed: Collection[Node]) -> Masking | None:
    name, args = kind(node), list[Any](node.args)
    if name == "where":
        for kept_if, scores, fill in ((True, args[1], args[2]), (False, args[2], args[1])):
            if isinstance(network.resolved(scores), Node) and _removes(network, fill):
                return Masking(scores, args[0], kept_if)
    elif (bounds := ops.clamp_bounds(node)) is not None:
        return Masking(args[0]) if _removes(network, bounds[0]) and bounds[1] is None else None
    elif name in ("add", "maximum") and not node.kwargs:
        for scores, other in (args[:2], args[1::-1]):
            if scores in computed and other not in computed:
                if name == "add":
                    return Masking(scores, other) if ops.is_float(other) or not isinstance(other, Node) else None
                return Masking(scores) if _removes(network, other) else None
    return None
