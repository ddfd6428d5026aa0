"""Pruning: masks on an ordinary nn.Module, and a method that prunes as a model is compiled."""

from hwsim.compress.pruning.layers import load_pruned, masks, remove_masks
from hwsim.compress.pruning.pruner import GradualPruner, prune
from hwsim.compress.pruning.selection import weight_mask

__all__ = ["GradualPruner", "load_pruned", "masks", "prune", "remove_masks", "weight_mask"]
