"""Watching the float network on real data, to learn the range of each tensor."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat, memory_order
from hwsim.engine.grid import Grid
from hwsim.errors import DataError
from hwsim.formats.scaling import Calibration, ScaleRule
from hwsim.frontend.network import Network
from hwsim.kernels import histogram
from hwsim.spec.sections import Tensors

# Scales are float32 numbers, as in every runtime, and their products must be too.
LEAST_SCALE = 2.0**-60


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
        samples = np.where(np.abs(middles) < LEAST_SCALE, 0, np.clip(middles, *ends))
        return rule.choose_range(samples[None], self._bins[used][None])

    def grid(self, tensors: Tensors, name: str, headroom: float = 1.0) -> Grid:
        if not np.isfinite([self.low, self.high]).all():
            raise DataError(f"{name} meets NaN or infinity on the calibration data")
        low, high = self.choose_range(tensors.rule)
        scale, zero = tensors.rule.for_range(low * headroom, high * headroom)
        return Grid.whole(tensors.number_format, float32_scale(scale).item(), zero.item())


def float32_scale(scale: Array) -> Array:
    return np.asarray(np.maximum(scale, LEAST_SCALE).astype(np.float32), np.float64)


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
