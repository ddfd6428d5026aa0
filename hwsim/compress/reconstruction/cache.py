"""The calibration data as it reaches each block, in the float network and in the one that is quantized so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.compress.differentiable import Change, run_nodes
from hwsim.frontend.calls import to_torch
from hwsim.frontend.network import Network

Changes = Mapping[tuple[Node, Node], Change]


@dataclass(frozen=True)
class Pair:
    """One batch's values in both networks."""

    exact: dict[Node, Any]
    rounded: dict[Node, Any]

    @property
    def bytes(self) -> int:
        tensors = {id(x): x for x in (*self.exact.values(), *self.rounded.values()) if isinstance(x, Tensor)}
        return sum(x.nbytes for x in tensors.values())


class Cache:
    """Moves through the graph once. A batch that found no room at one block starts again from its inputs."""

    def __init__(self, network: Network, batches: Sequence[list[Array]], most_bytes: float) -> None:
        self._network, self._batches, self._most_bytes = network, batches, most_bytes
        self._nodes = list(network.graph.nodes)
        self._last_user = {used: node for node in self._nodes for used in node.all_input_nodes}
        self._place, self._pairs = 0, list[Pair]()

    def before(self, node: Node, changes: Changes) -> list[Pair]:
        """What is still needed at this node, for as many batches as fit. It is valid until the next call."""
        place, room = self._nodes.index(node), self._most_bytes
        earlier, self._pairs = self._pairs, []
        for batch in self._batches:
            pair, first = (earlier.pop(0), self._place) if earlier else (self._entering(batch), 0)
            self._advance(pair.exact, self._nodes[first:place], {})
            self._advance(pair.rounded, self._nodes[first:place], changes)
            if (room := room - pair.bytes) < 0:
                break
            self._pairs.append(pair)
            while sum(x.bytes for x in earlier) > room:
                earlier.pop()
        self._place = place
        return self._pairs

    def _entering(self, batch: list[Array]) -> Pair:
        values = dict(zip(self._network.inputs, map(to_torch, batch), strict=True))
        return Pair(values, dict(values))

    @torch.no_grad()
    def _advance(self, values: dict[Node, Any], nodes: list[Node], changes: Changes) -> None:
        constants = self._network.constants
        for node in nodes:
            if node.op == "call_function" and node not in constants:
                known = {x: constants[x] if x in constants else values[x] for x in node.all_input_nodes}
                run_nodes([node], known, changes, {})
                values[node] = known[node]
                for used in known:
                    if self._last_user.get(used, node) is node:
                        values.pop(used, None)
