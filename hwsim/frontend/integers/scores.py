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
    """`computed` holds the layers and all that follows from them."""
    found = {}
    node: Any = softmax.args[0]
    while len(ops.consumers(node)) == 1:
        if step := _masking(network, node, computed):
            found[node], node = step, step.scores
        elif kind(node) in ops.RESHAPES:
            node = node.args[0]
        elif (parts := affine_parts(network, node)) and parts[1].ndim == 0 and parts[1] > 0 and not parts[2].any():
            node = parts[0]
        else:
            break
    return found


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
            if scores in computed and other not in computed and isinstance(other, Node):
                if name == "add":
                    return Masking(scores, other) if ops.is_float(other) else None
                return Masking(scores) if _removes(network, other) else None
    return None
