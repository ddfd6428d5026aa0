"""Comparing each layer of a simulation with the float network that it was made from."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.formats import QTensor
from hwsim.frontend.builder import chain
from hwsim.frontend.capture import Capture
from hwsim.frontend.isolation import isolated
from hwsim.frontend.network import Network
from hwsim.frontend.operators import clamp_bounds
from hwsim.graph.batches import checked_inputs, split
from hwsim.graph.executor import Event, Executor


@dataclass
class FloatTwin:
    capture: Capture
    origins: dict[str, Node]

    @property
    def network(self) -> Network:
        return self.capture.network

    @isolated()
    def sqnr_db(self, executor: Executor, inputs: Sequence[Array]) -> dict[str, float | None]:
        """10·log10(Σ float² / Σ (simulated − float)²) of each layer's outputs; None where a sum is 0."""
        layers = set(self.origins.values())
        expected: dict[Node, Array] = {}
        powers: dict[str, Array] = defaultdict(lambda: np.zeros(2))

        def keep(node: Node, value: Any) -> None:
            if node in layers:
                expected[node] = value.float().numpy()

        def compare(event: Event) -> None:
            if event.node.name not in self.origins:
                return
            origin, simulated = self.origins[event.node.name], event.output
            signal = expected.pop(origin)
            if isinstance(simulated, QTensor):
                simulated = simulated.dequantize()
                for bounds in filter(None, map(clamp_bounds, chain(origin))):
                    signal = np.clip(signal, *bounds)
            if origin.args[0] in self.network.constants and min(signal.ndim, simulated.ndim) > 1:
                simulated = simulated.swapaxes(-1, -2)
            noise = simulated.reshape(signal.shape) - signal
            powers[event.node.name] += [np.square(x, dtype=np.float64).sum() for x in (signal, noise)]

        specs = executor.program.inputs
        # One sample at a time, since all of its float outputs are held at once.
        for number, (_, batch) in enumerate(split(specs, checked_inputs(specs, inputs), 1)):
            self.network.run(batch[: len(self.network.inputs)], keep)
            executor.run_batch(batch, number, 1, compare)
        return {
            name: 10 * math.log10(s / n) if 0 < s < math.inf and 0 < n < math.inf else None
            for name, (s, n) in powers.items()
        }
