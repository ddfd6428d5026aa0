"""Running the float network with gradients, and with quantizers where the accelerator has them."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node

from hwsim.frontend.network import evaluate

Change = Callable[[Tensor], Tensor]


def run_nodes(
    nodes: Iterable[Node],
    values: dict[Node, Any],
    before: Mapping[tuple[Node, Node], Change],
    after: Mapping[Node, Change],
) -> None:
    """Add the nodes' results to `values`. `before` changes what one node gets from another, and `after` its result."""
    for node in nodes:
        if node.op == "call_function" and node not in values:
            changed = {x: before[node, x](values[x]) for x in node.all_input_nodes if (node, x) in before}
            value = evaluate(node, ChainMap(changed, values))
            values[node] = after[node](value) if node in after else value
