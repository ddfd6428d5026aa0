"""The parts of a network whose results are reconstructed one after another: single layers, or residual blocks."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from torch.fx import Node

from hwsim.frontend.network import Network
from hwsim.frontend.operators import CLAMPS, consumers, is_float, kind, only_consumer

# A skip connection around more layers than this, as in a U-Net, does not hold them together.
MOST_LAYERS = 8
_ACTIVATIONS = CLAMPS | {"gelu", "silu"}


@dataclass(frozen=True)
class Block:
    nodes: list[Node]
    """The block's nodes in the graph's order. All of `inputs` are computed before the first."""
    layers: list[Node]
    inputs: list[Node]
    outputs: list[Node]


def single_layers(network: Network, layers: Collection[Node]) -> list[Block]:
    """A block for each layer, with the activation function that follows it."""
    parts = ([node, *_activations_after(network, node)] for node in network.graph.nodes if node in layers)
    return [_block(network, nodes, layers) for nodes in parts]


def residual_blocks(network: Network, layers: Collection[Node]) -> list[Block]:
    """The graph is cut wherever all that it has worked out passes through one tensor."""
    return [_block(network, nodes, layers) for nodes in _between_cuts(network, layers) if set(nodes) & set(layers)]


def with_all_uses(network: Network, blocks: list[Block], shared: Iterable[Collection[Node]]) -> list[Block]:
    """Join the blocks from a weight's first use to its last, so that its rounding is learned once, on all of them."""
    number = {layer: index for index, block in enumerate(blocks) for layer in block.layers}
    reach = list(range(len(blocks)))
    for layers in shared:
        first = min(number[layer] for layer in layers)
        reach[first] = max(reach[first], *(number[layer] for layer in layers))
    order = [node for node in network.graph.nodes if node.op == "call_function" and node not in network.constants]
    joined, first = [], 0
    for index, last in enumerate(accumulate(reach, max)):
        if index == last:
            group, first = blocks[first : last + 1], last + 1
            joined.append(group[0] if len(group) == 1 else _spanning(network, order, group))
    return joined


def _spanning(network: Network, order: list[Node], blocks: list[Block]) -> Block:
    inside = {node for block in blocks for node in block.nodes}
    places = [place for place, node in enumerate(order) if node in inside]
    return _block(network, order[places[0] : places[-1] + 1], {layer for block in blocks for layer in block.layers})


def _between_cuts(network: Network, layers: Collection[Node]) -> Iterator[list[Node]]:
    trunk, nodes, waiting = _trunk(network, layers), list[Node](), dict[Node, set[Node]]()
    for node in network.graph.nodes:
        if node in layers and sum(x in layers for x in nodes) == MOST_LAYERS:
            yield nodes
            nodes = []
        if node.op == "call_function" and node not in network.constants:
            nodes.append(node)
        if node in trunk:
            waiting[node] = {user for user in consumers(node) if user.op != "output"}
        waiting = {x: rest for x, users in waiting.items() if (rest := users - {node})}
        if len(waiting) <= 1 and not any(_activations_after(network, x) for x in waiting):
            yield nodes
            nodes = []


def _trunk(network: Network, layers: Collection[Node]) -> set[Node]:
    """The first layers' inputs and all that is computed from them. Masks and rotary tables are not among these."""
    nodes = [node for node in network.graph.nodes if node not in network.constants]
    later = _descendants(nodes, layers)
    return _descendants(nodes, _ancestors(nodes, [x for x in layers if x.args[0] not in later], floats_only=True))


def _descendants(nodes: list[Node], roots: Collection[Node]) -> set[Node]:
    """The roots, and the nodes that depend on them through float tensors."""
    found = set(roots)
    for node in nodes:
        if is_float(node) and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _ancestors(nodes: list[Node], ends: Collection[Node], floats_only: bool) -> set[Node]:
    found = set(ends)
    for node in reversed(nodes):
        if (is_float(node) or not floats_only) and not found.isdisjoint(node.users):
            found.add(node)
    return found


def _activations_after(network: Network, node: Node) -> list[Node]:
    user = only_consumer(node)
    if user is None or kind(user) not in _ACTIVATIONS or set(user.all_input_nodes) - network.constants.keys() != {node}:
        return []
    return [user, *_activations_after(network, user)]


def _block(network: Network, nodes: list[Node], layers: Collection[Node]) -> Block:
    own = [node for node in nodes if node in layers]
    changed = _descendants(nodes, own)
    outputs = [node for node in nodes if node in changed and not set(consumers(node)) <= set(nodes)]
    # No gradient would reach a layer that only an argmax or a comparison reads.
    reached = _ancestors(nodes, outputs, floats_only=True)
    outputs += [layer for layer in own if layer not in reached]
    needed = _ancestors(nodes, outputs, floats_only=False)
    nodes = [node for node in nodes if node in needed]
    read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes)
    return Block(nodes, own, [x for x in read if x not in needed and x not in network.constants], outputs)
