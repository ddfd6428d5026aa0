"""Watching the float network on real data, to learn the range of each tensor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat, memory_order
from hwsim.engine.kernels import ranges
from hwsim.formats.scaling import LEAST_STORED_SCALE, Calibration, ScaleRule, float32_scale
from hwsim.frontend.experts import WithStandIns
from hwsim.frontend.network import Network
from hwsim.spec.sections import Tensors


class Distribution:
    """The exact ends of a tensor's values, and a histogram with 128 bins an octave."""

    def __init__(self) -> None:
        self.low = self.high = np.float32(0)
        self._bins = np.zeros(ranges.BINS, np.int64)

    def add(self, x: Array) -> None:
        values = flat(x.transpose(memory_order(x)[0]), np.float32)
        self.low, self.high = values.min(initial=self.low), values.max(initial=self.high)
        ranges.count_top_bits(values.view(np.uint32), self._bins)

    @classmethod
    def pooled(cls, parts: Iterable["Distribution"]) -> "Distribution":
        whole = cls()
        for part in parts:
            whole.low, whole.high = min(whole.low, part.low), max(whole.high, part.high)
            whole._bins += part._bins
        return whole

    def _filled_bins(self) -> tuple[Array, Array]:
        used, dropped = np.flatnonzero(self._bins), ranges.DROPPED_BITS
        return used, (used << dropped | 1 << (dropped - 1)).astype(np.uint32).view(np.float32)

    def extent(self, floor: float) -> float:
        """The largest magnitude among the values above `floor`, to within a bin."""
        middles = self._filled_bins()[1]
        return float(np.abs(middles[middles > floor]).max(initial=0))

    def choose_range(self, rule: ScaleRule) -> tuple[Array, Array]:
        ends = np.array([self.low], np.float64), np.array([self.high], np.float64)
        if rule.calibration is Calibration.MINMAX or not self._bins.any():
            return ends
        used, middles = self._filled_bins()
        samples = np.where(np.abs(middles) < LEAST_STORED_SCALE, 0, np.clip(middles, *ends))
        return rule.choose_range(samples[None], self._bins[used][None])

    def scaling(self, tensors: Tensors) -> tuple[float, int]:
        """The scale and the zero point."""
        low, high = self.choose_range(tensors.rule)
        if self.low == self.high and tensors.number_format.has_zero:
            high = high + 1  # Only zeros were seen. A scale of 1 would coarsen the bias and magnify analog noise.
        scale, zero = tensors.rule.for_range(low * tensors.headroom, high * tensors.headroom)
        return float32_scale(scale).item(), zero.item()


@dataclass
class Ranges:
    """The distributions of some tensors. The network runs only once one of them is asked for."""

    network: Network
    watched: set[Node]
    batches: Iterable[Sequence[Array]]
    seen: dict[Node, Distribution]

    def __contains__(self, node: object) -> bool:
        return node in self.watched

    def __getitem__(self, node: Node) -> Distribution:
        if node not in self.seen:
            fresh = {one: Distribution() for one in self.watched - self.seen.keys()}

            def watch(node: Node, value: Any) -> None:
                if node in fresh:
                    fresh[node].add(value.float().numpy())

            evaluator = WithStandIns(self.network)
            for batch in self.batches:
                self.network.run(batch, watch, evaluator)
            self.seen |= fresh
        return self.seen[node]
