"""The built-in quantizers. `codes` serves the simulator, and `forward` gives the same numbers with gradients."""

import math
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from hwsim.arith.arrays import Array
from hwsim.arith.rounding import signed_width
from hwsim.compress.slots import Slot, WeightSlot
from hwsim.datapaths import datapath_of
from hwsim.datapaths.integer import IntegerDatapath
from hwsim.datapaths.integer.operands import integers
from hwsim.errors import FormatError, ModelError, SpecError
from hwsim.formats import IntegerFormat, QTensor
from hwsim.formats.scaling import Calibration
from hwsim.formats.spans import element_of, span_of
from hwsim.frontend.weights import in_torch_layout
from hwsim.graph.layer import layer_proven_bits
from hwsim.graph.program import Program, spec_of
from hwsim.spec.sections import ZeroPoints
from hwsim.spec.stages import product_table

# A scale's logarithm moves this many times as fast as a weight would under the same optimizer.
_SCALE_GAIN = 4.0
_BISECTIONS = 10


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
        """Scales shaped as `slot.start.scale`, or None for the spec's own. An activation's must not depend on x."""
        return None

    def codes(self, x: Array, scale: Array | None) -> QTensor:
        """The hardware rounds activations itself, so for those this must stay the nearest code."""
        return self.slot.nearest(x, scale)

    def penalty(self) -> Tensor | float:
        """A term to add to the training loss."""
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


class AccumulatorAware(Quantizer):
    """After A2Q (Colbert et al., 2023): a channel's scale grows with its weights' L1 norm, until its worst sum fits."""

    name = "accumulator_aware"

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        if not isinstance(slot, WeightSlot):
            return
        if pe := slot.spec.pe.name:
            raise SpecError(f"{slot.name}: accumulator_aware cannot bound the sums of the PE {pe}")
        if type(datapath_of(slot.spec)) is not IntegerDatapath:
            raise SpecError(f"{slot.name}: accumulator_aware needs a digital array with a fixed-point accumulator")
        if slot.start.zero_point.any():
            raise SpecError(f"{slot.name}: accumulator_aware needs signed weights with weights.symmetric: true")

    def scale(self, x: Tensor) -> Tensor | None:
        if not isinstance(slot := self.slot, WeightSlot):
            return None
        weights = x.detach().numpy()
        own = slot.nearest(weights).scale
        too_fine, fits = own / 2, own
        while (load := self._load(slot, weights, fits)).max() > 1:
            too_fine, fits = np.where(load > 1, fits, too_fine), np.where(load > 1, fits * np.maximum(load, 2), fits)
            if not np.isfinite(fits.astype(np.float32)).all():
                raise SpecError(f"{slot.name}: no scale makes weights of {slot.format} fit the accumulator")
        is_held = fits > own
        for _ in range(_BISECTIONS * is_held.any()):
            middle = np.where(is_held, np.sqrt(too_fine * fits), own)
            is_safe = self._load(slot, weights, middle) <= 1
            too_fine, fits = np.where(is_safe, too_fine, middle), np.where(is_safe, middle, fits)
        norms = (x.abs().flatten(1).sum(1) if own.ndim else x.abs().sum()).reshape(own.shape).clamp(min=1e-30)
        return torch.tensor(fits) * torch.where(torch.tensor(is_held), norms / norms.detach(), 1)

    def _load(self, slot: WeightSlot, weights: Array, scale: Array) -> Array:
        """For each scale, the largest sum in any order and any use, over the largest that the accumulator holds."""
        codes = slot.nearest(weights, scale)
        loads = np.max([self._load_of_use(use, codes) for use in slot.uses], axis=0)
        return np.asarray(loads.reshape(scale.shape) if scale.ndim else loads.max())

    @staticmethod
    def _load_of_use(slot: WeightSlot, codes: QTensor) -> Array:
        """Each output channel's worst sum in one layer, over the largest that the accumulator holds."""
        spec = slot.spec
        values, inputs = codes.values.reshape(codes.shape[0], -1), spec.inputs.number_format
        positive, negative = np.maximum(values, 0).sum(1), np.maximum(-values, 0).sum(1)
        step = inputs.step if isinstance(inputs, IntegerFormat) else 0
        zero = None if slot.input_zero_point is None else slot.input_zero_point * step
        bias: Array | float = 0.0
        if slot.bias is not None and slot.input_scale is not None:
            bias = slot.bias / (slot.input_scale * codes.scale.reshape(-1))
        reach = np.zeros(len(values))
        for centre in (0, inputs.min_value, inputs.max_value) if zero is None else (0, zero):
            above, below = inputs.max_value - centre, centre - inputs.min_value
            highest, lowest = above * positive + below * negative, below * positive + above * negative
            reach = np.max([reach, highest + np.maximum(bias, 0), lowest - np.minimum(bias, 0)], axis=0)
        # Each product that is rounded on its way in may gain a unit, and so may the bias.
        points = spec.fraction_bits
        rounded = values.shape[1] * (min(points) < points.exact_product)
        load = (np.ldexp(reach, points.accumulator) + rounded + 0.5) / (math.ldexp(1, spec.accumulator.bits - 1) - 1)
        return np.asarray(load)

    def check(self, program: Program) -> None:
        uses = {use.name: use for use in self.slot.uses} if isinstance(self.slot, WeightSlot) else {}
        for node in (node for node in program.layers if node.name in uses):
            spec, (_, weights, layer) = spec_of(program, node), node.args
            if (needed := layer_proven_bits(spec, weights, layer, layer.gemm.k) or 0) > spec.accumulator.bits:
                raise ModelError(
                    f"{node.name}: accumulator_aware can prove only {needed} bits on this datapath, "
                    f"and accumulator.bits is {spec.accumulator.bits}"
                )
            if spec.partial.bits and (needed := _partial_sum_bits(uses[node.name], weights)) > spec.partial.bits:
                raise ModelError(
                    f"{node.name}: accumulator_aware bounds only the accumulator, and a partial sum may need {needed} "
                    f"bits, but partial.bits is {spec.partial.bits}; raise it, or lower partial.terms"
                )


def _partial_sum_bits(slot: WeightSlot, weights: QTensor) -> int:
    """A width that holds any `partial.terms` products of one output channel, whatever their order along k."""
    spec, fmt, points = slot.spec, span_of(slot.spec.inputs.number_format), slot.spec.fraction_bits
    zeros = (fmt.low, fmt.high) if slot.input_zero_point is None else (slot.input_zero_point,)
    zeros = zeros if spec.zero_points is ZeroPoints.SUBTRACT else (0,)
    rows = integers(spec, in_torch_layout(weights, slot.start.ndim), "weights").reshape(slot.start.shape[0], -1)
    ends = [rows * float(fmt.low - max(zeros)), rows * float(fmt.high - min(zeros)), np.zeros(rows.shape)]
    if (table := product_table(spec)) is not None:
        ends = [np.full(rows.shape, end) for end in (table.min(initial=0), table.max(initial=0))]
    terms = min(spec.partial_terms or rows.shape[1], rows.shape[1])
    least = np.sort(np.min(ends, axis=0))[:, :terms].sum(1).min()
    most = np.sort(np.max(ends, axis=0))[:, -terms:].sum(1).max()
    # Each product that loses bits on its way may move by a unit of the coarser register.
    coarsest, shift = min(points.product, points.partial), points.partial - points.exact_product
    slack = terms << (points.partial - coarsest) if coarsest < points.exact_product else 0
    return signed_width(math.floor(math.ldexp(least, shift)) - slack, math.ceil(math.ldexp(most, shift)) + slack)
