"""Weights that cannot overflow the accumulator, whatever the input."""

import math

import numpy as np
import torch
from torch import Tensor

from hwsim.arith.arrays import Array
from hwsim.compress.quantizer import Quantizer
from hwsim.compress.slots import Slot, WeightSlot
from hwsim.datapaths import datapath_of
from hwsim.datapaths.integer import IntegerDatapath
from hwsim.errors import ModelError, SpecError
from hwsim.formats import IntegerFormat, QTensor
from hwsim.graph.executor import spec_of
from hwsim.graph.layer import layer_proven_bits
from hwsim.graph.program import Program

_BISECTIONS = 10


class AccumulatorAware(Quantizer):
    """After A2Q (Colbert et al., 2023): a channel's scale grows with its weights' L1 norm, until its worst sum fits."""

    name = "accumulator_aware"

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        if not isinstance(slot, WeightSlot):
            return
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
        """By channel."""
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
        names = {use.name for use in self.slot.uses} if isinstance(self.slot, WeightSlot) else ()
        for node in (node for node in program.layers if node.name in names):
            spec, (_, weights, layer) = spec_of(program, node), node.args
            if (needed := layer_proven_bits(spec, weights, layer, layer.gemm.k) or 0) > spec.accumulator.bits:
                raise ModelError(
                    f"{node.name}: accumulator_aware can prove only {needed} bits on this datapath, "
                    f"and accumulator.bits is {spec.accumulator.bits}"
                )
