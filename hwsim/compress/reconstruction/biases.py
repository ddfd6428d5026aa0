"""Bias correction: a layer with few weights a channel cannot round so that its mean error cancels."""

import torch
from torch import Tensor
from torch.fx import Node

from hwsim.compress.differentiable import run_nodes
from hwsim.compress.reconstruction.blocks import Block
from hwsim.compress.reconstruction.cache import Changes, Pair
from hwsim.frontend.network import Network


@torch.no_grad()
def mean_error(network: Network, block: Block, layer: Node, pairs: list[Pair], changes: Changes) -> Tensor:
    """By how much each of the layer's channels falls short of the float network's."""
    nodes, channel_axis = block.nodes[: block.nodes.index(layer) + 1], 1 - network.constants[layer.args[1]].ndim  # type: ignore[index]
    total, count = torch.zeros((), dtype=torch.float64), 0
    for pair in pairs:
        exact, rounded = network.constants | pair.exact, network.constants | pair.rounded
        run_nodes(nodes, exact, {}, {})
        run_nodes(nodes, rounded, changes, {})
        errors = (exact[layer] - rounded[layer]).movedim(channel_axis, 0).unsqueeze(-1).flatten(1)
        total, count = total + errors.sum(1), count + errors.shape[1]
    return (total / count).float()
