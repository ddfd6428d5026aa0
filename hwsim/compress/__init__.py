"""Winning accuracy back: post-training methods, training with the accelerator's quantizers, and pruning."""

from hwsim.compress.job import Job, Method
from hwsim.compress.pruning import GradualPruner, prune
from hwsim.compress.quantizer import Quantizer
from hwsim.compress.registry import register
from hwsim.compress.slots import Slot, WeightSlot
from hwsim.compress.training import Trainable, prepare

__all__ = [
    "GradualPruner",
    "Job",
    "Method",
    "Quantizer",
    "Slot",
    "Trainable",
    "WeightSlot",
    "prepare",
    "prune",
    "register",
]
