"""Weights that several layers use: the steps of a recurrent layer, a module that is called twice, tied layers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from hwsim.frontend.network import Network
from hwsim.frontend.operators import PRODUCTS, arguments, kind


def weights_of(network: Network, layer: Node) -> Node | None:
    """The layer's constant operand. A product of two activations has none."""
    return next((x for x in layer.args[:2] if isinstance(x, Node) and x in network.constants), None)


def layers_sharing_weights(network: Network) -> Iterator[list[Node]]:
    """Groups of layers whose weights come from one parameter and are equal. Equal values alone do not tie layers."""
    by_source = defaultdict[object, list[tuple[Node, list[Node]]]](list)
    for layer in network.graph.nodes:
        if kind(layer) in PRODUCTS and layer not in network.constants and (weights := weights_of(network, layer)):
            groups = by_source[network.sources.get(weights, weights)]
            if group := next((layers for first, layers in groups if _are_equal(network, first, weights)), None):
                group.append(layer)
            else:
                groups.append((weights, [layer]))
    return (layers for groups in by_source.values() for _, layers in groups if len(layers) > 1)


def merge_shared_weights(network: Network) -> None:
    """Folding gives each use of a weight its own copy. This leaves one constant for all, and likewise for a bias."""
    for layers in layers_sharing_weights(network):
        kept: list[Node] = []
        for layer in layers:
            for own in (weights_of(network, layer), arguments(layer).get("bias")):
                if own is None or own not in network.constants:
                    continue
                first = next((x for x in kept if _are_equal(network, x, own)), None)
                if first is None:
                    kept.append(own)
                    continue
                layer.replace_input_with(own, first)
                _drop_if_unused(network, own)


def change_shared_constant(network: Network, users: Sequence[Node], position: int, value: torch.Tensor) -> None:
    """Give these nodes one new constant as their argument at this position."""
    first, *others = users
    network.change_constant(first, position, value)
    for user in others:
        old: Any = user.args[position]
        user.update_arg(position, first.args[position])
        _drop_if_unused(network, old)


def _drop_if_unused(network: Network, constant: Node) -> None:
    if not constant.users:
        network.graph.erase_node(constant)
        del network.constants[constant]
        network.codes.pop(constant, None)


def _are_equal(network: Network, a: Node, b: Node) -> bool:
    left, right = ([network.constants[x], *network.codes.get(x, ())] for x in (a, b))
    return a is b or (len(left) == len(right) and all(map(torch.equal, left, right)))


def joined(groups: Iterable[Iterable[Node]]) -> dict[Node, tuple[Node, ...]]:
    """The group of each node, after groups that have a node in common have been joined."""
    found: dict[Node, tuple[Node, ...]] = {}
    for group in groups:
        members = tuple(dict.fromkeys(x for node in group for x in found.get(node, (node,))))
        found |= dict.fromkeys(members, members)
    return found
