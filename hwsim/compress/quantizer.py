"""A quantizer has two faces: `codes` for the simulator, and `forward` for training, which gives the same numbers."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from hwsim.arith.arrays import Array
from hwsim.compress.slots import Slot, WeightSlot
from hwsim.errors import FormatError
from hwsim.formats import IntegerFormat, QTensor
from hwsim.formats.scaling import Calibration
from hwsim.formats.spans import element_of
from hwsim.graph.program import Program

# A scale's logarithm moves this many times as fast as a weight would under the same optimizer.
_SCALE_GAIN = 4.0


class Quantizer(nn.Module):
    """Rounds to the nearest code, and passes gradients straight through wherever it does not clip.

    One is made for each tensor. A subclass may learn a `scale`, and may choose a weight's `codes` in any way.
    """

    name: ClassVar[str] = "ste"
    needs_training: ClassVar[bool] = False

    def __init__(self, slot: Slot) -> None:
        super().__init__()
        self.slot, self.latest = slot, slot.start
        """The codes of the weights that `forward` last saw."""

    @property
    def is_for_weights(self) -> bool:
        return isinstance(self.slot, WeightSlot)

    def scale(self, x: Tensor) -> Tensor | None:
        """In the shape of `slot.start.scale`; None for the spec's own choice. An activation's must not depend on x."""
        return None

    def codes(self, x: Array, scale: Array | None) -> QTensor:
        """The hardware rounds activations itself, so for those this must stay the nearest code."""
        return self.slot.nearest(x, scale)

    def penalty(self) -> Tensor | float:
        """For the training loss."""
        return 0.0

    def check(self, program: Program) -> None:
        """Raise if the finished program breaks a promise of this quantizer's."""

    def slope(self, quotients: Tensor, rounded: Tensor, is_inside: Tensor) -> Tensor:
        """The result's derivative by the scale, from x / scale before and after rounding."""
        return rounded - quotients * is_inside

    def quantized(self, x: Tensor) -> QTensor:
        return self._quantized(x, self.scale(x))

    def forward(self, x: Tensor) -> Tensor:
        scale = self.scale(x)
        codes = self._quantized(x, scale)
        self.latest = codes if self.is_for_weights else self.latest
        values = torch.from_numpy(codes.dequantize(np.float32))
        if not torch.is_grad_enabled():
            return values
        steps, zeros = (torch.tensor(codes.spread(part), dtype=x.dtype) for part in (codes.scale, codes.zero_point))
        element, quotients = element_of(codes.format), x.detach() / steps
        step, slack = (element.step, element.step / 2) if isinstance(element, IntegerFormat) else (0, 1e-4)
        shifted = quotients + zeros * step
        is_inside = (shifted >= element.min_value - slack) & (shifted <= element.max_value + slack)
        out = values + (x - x.detach()) * is_inside
        if scale is None or not scale.requires_grad:
            return out
        places = codes.spread(np.arange(scale.numel()).reshape(scale.shape))
        change = (scale - scale.detach()).reshape(-1)[torch.tensor(places)].to(x.dtype)
        return out + change * self.slope(quotients, values / steps, is_inside)

    def _quantized(self, x: Tensor, scale: Tensor | None) -> QTensor:
        try:
            return self.codes(x.detach().numpy(), None if scale is None else scale.detach().double().numpy())
        except FormatError as error:
            raise FormatError(f"{self.slot.name}: {error}") from error

    def extra_repr(self) -> str:
        return f"{self.slot.name}, {self.slot.format}"


class LearnedStep(Quantizer):
    """LSQ (Esser et al., 2020), with each scale learned as its logarithm. Weights start at the least squared error."""

    name = "lsq"
    needs_training = True
    first: Tensor

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        self.learns = slot.has_free_scale and self._takes_part()
        if self.learns:
            scale = slot.start.scale
            if isinstance(slot, WeightSlot) and not (slot.is_chosen or slot.start.zero_point.any()):
                scale = slot.recalibrated(Calibration.MSE).scale
            self.register_buffer("first", torch.tensor(scale))
            self.growth = nn.Parameter(torch.zeros(scale.shape, dtype=torch.float32))

    def _takes_part(self) -> bool:
        """Weights that start as zeros give no scale to start from, and follow the spec's rule as they grow."""
        return not isinstance(self.slot, WeightSlot) or bool(self.slot.weights.any())

    def scale(self, x: Tensor) -> Tensor | None:
        return self.first * torch.exp(_SCALE_GAIN * self.growth) if self.learns else None


class LearnedClip(LearnedStep):
    """PACT (Choi et al., 2018): only what is clipped moves an activation's range, and a penalty draws that in."""

    name = "pact"

    def __init__(self, slot: Slot, decay: float = 1e-4) -> None:
        super().__init__(slot)
        self.decay = decay

    def _takes_part(self) -> bool:
        return not self.is_for_weights

    def slope(self, quotients: Tensor, rounded: Tensor, is_inside: Tensor) -> Tensor:
        return rounded * ~is_inside

    def penalty(self) -> Tensor | float:
        return self.decay * torch.exp(2 * _SCALE_GAIN * self.growth).sum() if self.learns else 0.0
