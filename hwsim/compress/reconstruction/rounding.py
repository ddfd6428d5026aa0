"""What reconstruction learns: each weight's choice between its two neighbours, and each activation's scale."""

import numpy as np
import torch
from torch import Tensor

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Rounding
from hwsim.compress.quantizer import LearnedStep
from hwsim.compress.reconstruction.draws import in_fast_layout
from hwsim.compress.slots import WeightSlot
from hwsim.formats import Format, IntegerFormat, QTensor
from hwsim.formats.spans import element_of

_SHRINKS = np.arange(20, 4, -1) / 20


class SoftRounding:
    """A layer's weights, each a share of the way from the value below it to the value above."""

    def __init__(self, slot: WeightSlot, fit_scales: bool) -> None:
        self.slot, weights = slot, torch.tensor(slot.weights)
        is_fitted = fit_scales and slot.has_free_scale and slot.settings.headroom == 1
        self._scale = _least_error_scale(slot, weights) if is_fitted else slot.start.scale
        low, high, nearest = (
            _rounded(slot, weights, self._scale, mode)
            for mode in (Rounding.FLOOR, Rounding.CEIL, Rounding.NEAREST_EVEN)
        )
        is_fixed = (weights == 0) | (high <= low)  # Pruned, clipped, or a value of the format already.
        self._low = in_fast_layout(nearest.where(is_fixed, low))
        self._gap = in_fast_layout((high - low).masked_fill_(is_fixed, 0))
        self.shares = in_fast_layout(((weights - low) / self._gap).masked_fill_(is_fixed, 0)).requires_grad_()

    def soft(self, float_weights: Tensor) -> Tensor:
        return torch.addcmul(self._low, self._gap, self.shares)

    @torch.no_grad()
    def harden(self, push: float) -> None:
        """A step down AdaRound's penalty 1 − (2·share − 1)². It bypasses Adam, so the loss's size does not matter."""
        self.shares.mul_(1 + 2 * push).sub_(push).clamp_(0, 1)

    def codes(self) -> QTensor:
        return self.slot.nearest((self._low + self._gap * (self.shares > 0.5)).contiguous().numpy(), self._scale)


class ActivationStep(LearnedStep):
    """LSQ, with integers rounded in torch alone for speed."""

    def _takes_part(self) -> bool:
        return self.slot.settings.headroom == 1

    def forward(self, x: Tensor) -> Tensor:
        fmt, scale = self.slot.format, self.scale(x)
        if scale is None or not _is_plain_integer(fmt):
            return super().forward(x)
        assert isinstance(fmt, IntegerFormat)
        step: float = self.slot.usable(scale.detach().numpy()).item() * fmt.step
        zero = self.slot.start.zero_point.item()
        clipped = x.clamp((fmt.low - zero) * step, (fmt.high - zero) * step)
        quotients = clipped.detach() / step
        rounded = quotients.round()
        if not torch.is_grad_enabled():
            return rounded.mul_(step)
        out: Tensor = clipped + (rounded - quotients).mul_(step)
        if not scale.requires_grad:
            return out
        change = (scale - scale.detach()).reshape(()).float() * fmt.step
        return torch.addcmul(out, change, self.slope(quotients, rounded, clipped == x))


def _is_plain_integer(fmt: Format) -> bool:
    return isinstance(fmt, IntegerFormat) and not fmt.has_own_encode


def _rounded(slot: WeightSlot, weights: Tensor, scale: Array, mode: Rounding) -> Tensor:
    fmt, start = element_of(slot.format), slot.start
    scales = torch.tensor(start.spread(scale), dtype=torch.float32)
    quotients = weights / scales.where(scales != 0, 1)
    if not isinstance(fmt, IntegerFormat):
        return torch.tensor(fmt.decode(fmt.encode(quotients.numpy(), mode)), dtype=torch.float32).mul_(scales)
    zeros = torch.tensor(start.spread(start.zero_point), dtype=torch.float32)
    whole = {Rounding.FLOOR: Tensor.floor_, Rounding.CEIL: Tensor.ceil_, Rounding.NEAREST_EVEN: Tensor.round_}[mode]
    return whole(quotients.div_(fmt.step)).clamp_(fmt.low - zeros, fmt.high - zeros).mul_(scales * fmt.step)


def _least_error_scale(slot: WeightSlot, weights: Tensor) -> Array:
    """The spec's scales, each shrunk to its least squared error. Zero points stay as they are."""
    start = slot.start
    places = torch.tensor(start.spread(np.arange(start.scale.size).reshape(start.scale.shape)))
    scales, errors = np.stack([slot.usable(start.scale * shrink) for shrink in _SHRINKS]), []
    for scale in scales:
        squares = _rounded(slot, weights, scale, Rounding.NEAREST_EVEN).sub_(weights).square_()
        sums = squares.new_zeros(scale.size).index_add_(
            0, places.flatten(), squares.sum_to_size(places.shape).flatten()
        )
        errors.append(sums.numpy().reshape(scale.shape))
    return np.asarray(np.take_along_axis(scales, np.argmin(errors, axis=0, keepdims=True), 0)[0])
