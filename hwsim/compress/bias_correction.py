"""Bias correction (Nagel et al., 2019): each bias takes up the mean error that rounding its weights causes."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from hwsim.compress.job import Job, Method
from hwsim.compress.slots import WeightSlot
from hwsim.errors import DataError
from hwsim.frontend.operators import arguments


class BiasCorrection(Method):
    name = "bias_correction"

    def __call__(self, job: Job) -> None:
        batches, slots = job.batches(self.name), job.slots().weights.values()
        sums, counts = defaultdict[tuple[Node, Any], Any](float), defaultdict[Node, int](int)
        ranks = {use.node.all_input_nodes[0]: slot.start.ndim - 1 for slot in slots for use in slot.uses}

        def watch(node: Node, x: Any) -> None:
            """A layer is linear, so its mean error is its error on the mean input."""
            if node in ranks:
                samples = x.reshape(-1, *x.shape[-ranks[node] :])
                sums[node, samples.shape[1:]] += samples.sum(0, keepdim=True)
                counts[node] += len(samples)

        job.observe("Correcting biases", batches, watch)
        for slot in slots:
            job.choose(slot, slot.start)
            by_bias = defaultdict[Node | None, list[WeightSlot]](list)
            for use in slot.uses:
                by_bias[arguments(use.node)["bias"]].append(use)
            for uses in by_bias.values():
                if not (count := sum(counts[use.node.all_input_nodes[0]] for use in uses)):
                    continue  # No token went to this expert.
                total = sum(_error(use, x) for use in uses for (node, _), x in sums.items() if node is use.node.args[0])
                error = torch.as_tensor(total / count)
                if not error.isfinite().all():
                    raise DataError(f"bias_correction: {slot.name} meets NaN or infinity on the calibration data")
                first = replace(uses[0], later_uses=tuple(uses[1:]))
                job.change_bias(first, torch.as_tensor(0.0 if first.bias is None else first.bias) - error)


def _error(slot: WeightSlot, x: Tensor) -> Tensor:
    """Each output channel's mean error from the rounded weights, over the positions of one sample."""
    given = list(arguments(slot.node).values())
    difference = torch.from_numpy(slot.start.dequantize(np.float32) - slot.weights)
    errors: Tensor = slot.node.target(x, difference, None, *given[3:])  # type: ignore[operator]
    return errors.reshape(len(difference), -1).mean(1)
