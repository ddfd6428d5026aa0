"""Watching the float network on real data, to learn the range of each tensor."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat, memory_order
from hwsim.engine.grid import Grid
from hwsim.formats import IntegerFormat
from hwsim.formats.scaling import LEAST_STORED_SCALE, Calibration, ScaleRule, float32_scale
from hwsim.frontend.network import Network
from hwsim.kernels import histogram
from hwsim.spec.sections import Tensors


class Distribution:
    """The exact ends of a tensor's values, and a histogram with 128 bins an octave."""

    def __init__(self) -> None:
        self.low = self.high = np.float32(0)
        self._bins = np.zeros(histogram.BINS, np.int64)

    def add(self, x: Array) -> None:
        values = flat(x.transpose(memory_order(x)[0]), np.float32)
        self.low, self.high = values.min(initial=self.low), values.max(initial=self.high)
        histogram.count(values.view(np.uint32), self._bins)

    def choose_range(self, rule: ScaleRule) -> tuple[Array, Array]:
        ends = np.array([self.low], np.float64), np.array([self.high], np.float64)
        if rule.calibration is Calibration.MINMAX or not self._bins.any():
            return ends
        used = np.flatnonzero(self._bins)
        middles = (
            (used << histogram.DROPPED_BITS | 1 << (histogram.DROPPED_BITS - 1)).astype(np.uint32).view(np.float32)
        )
        samples = np.where(np.abs(middles) < LEAST_STORED_SCALE, 0, np.clip(middles, *ends))
        return rule.choose_range(samples[None], self._bins[used][None])

    def grid(self, tensors: Tensors) -> Grid:
        assert isinstance(tensors.number_format, IntegerFormat)
        low, high = self.choose_range(tensors.rule)
        scale, zero = tensors.rule.for_range(low * tensors.headroom, high * tensors.headroom)
        return Grid.whole(tensors.number_format, float32_scale(scale).item(), zero.item())


def calibrate(
    network: Network, watched: Iterable[Node], batches: Iterable[Sequence[Array]]
) -> dict[Node, Distribution]:
    seen = {node: Distribution() for node in watched}

    def watch(node: Node, value: Any) -> None:
        if node in seen:
            seen[node].add(value.float().numpy())

    for batch in batches:
        network.run(batch, watch)
    return seen
