"""What calibration gave a trainable model. It goes into the state dict, since another calibration would differ."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hwsim.compress.slots import Slots, WeightSlot
from hwsim.errors import ModelError
from hwsim.formats import QTensor
from hwsim.frontend.network import Network

_SCALES, _CODES = ("scale", "zero_point", "tensor_scale"), ("stored", "scale", "zero_point")


def _is_like(given: object, own: object) -> bool:
    """Whether the two are built alike. Tensors' shapes may differ, since some follow the calibration's samples."""
    if isinstance(own, list | tuple):
        return isinstance(given, list | tuple) and len(given) == len(own) and all(map(_is_like, given, own))
    if isinstance(own, Tensor):
        return isinstance(given, Tensor)
    return given is None if own is None else isinstance(given, int | float)


@dataclass
class Calibrated:
    network: Network
    slots: Slots
    probes: list[QTensor]
    constants: list[Node]
    """Those that are not trained, SmoothQuant's factors among them."""

    def _parts(self) -> list[tuple[QTensor, str]]:
        starts = [slot.start for slot in (*self.slots.static, *self.slots.weights.values(), *self.slots.read.values())]
        return [
            (x, part)
            for tensors, parts in ((starts, _SCALES), (self.probes, _CODES))
            for x in tensors
            for part in parts
        ]

    @property
    def _uses(self) -> list[WeightSlot]:
        return [use for slot in self.slots.weights.values() for use in slot.uses]

    def state(self) -> dict[str, Any]:
        """Only what `torch.load` takes with `weights_only`."""
        return {
            "parts": [torch.tensor(getattr(x, part).copy()) for x, part in self._parts()],
            "inputs": [(slot.input_scale, slot.input_zero_point) for slot in self._uses],
            "constants": [self.network.constants[node] for node in self.constants],
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Changes nothing unless all of the state fits."""
        own = self.state()
        if not isinstance(state, dict) or not all(_is_like(state.get(key), own[key]) for key in own):
            raise ModelError("this state is damaged, or was saved for another model, accelerator or list of methods")
        parts: list[Tensor] = state["parts"]
        for (x, part), value in zip(self._parts(), parts, strict=True):
            setattr(x, part, value.cpu().numpy().copy())
        for slot, (scale, zero_point) in zip(self._uses, state["inputs"], strict=True):
            vars(slot).update(input_scale=scale, input_zero_point=zero_point)
        self.network.constants.update(zip(self.constants, state["constants"], strict=True))
