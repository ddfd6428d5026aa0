"""One-shot pruning as a step of compiling."""

from dataclasses import dataclass

import torch

from hwsim.compress.job import Job, Method
from hwsim.compress.pruning.selection import By, Target, chosen_masks, magnitudes
from hwsim.frontend.sharing import change_shared_constant


@dataclass
class Prune(Method):
    name = "prune"
    sparsity: str = ""
    """A share or an N:M pattern. Without one, each layer that has a `sparsity.pattern` takes that."""
    by: str = "magnitude"

    def __post_init__(self) -> None:
        Target.of(self.sparsity or "2:4", self.by, None)

    def __call__(self, job: Job) -> None:
        job.refuse_if_rounded(self.name)
        slots = list(job.slots().weights.values())
        slots = [slot for slot in slots if self.sparsity or slot.spec.sparsity.pattern] or slots
        targets = [Target.of(self.sparsity or None, self.by, slot.spec) for slot in slots]
        scores = [magnitudes(torch.from_numpy(slot.weights)) for slot in slots]
        if targets[0].by is By.GLOBAL:
            masks = chosen_masks(scores, targets[0])
        else:
            masks = [chosen_masks([own], target)[0] for own, target in zip(scores, targets, strict=True)]
        for slot, mask in zip(slots, masks, strict=True):
            layers = [use.node for use in slot.uses]
            change_shared_constant(job.network, layers, 1, torch.from_numpy(slot.weights * mask))
        job.pruned |= {use.name for slot in slots for use in slot.uses}
        job.capture.forget_ranges()
