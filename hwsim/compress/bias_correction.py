"""Bias correction (Nagel et al., 2019): each bias takes up the mean error that rounding its weights causes."""

from collections import defaultdict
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
        ranks = {slot.node.all_input_nodes[0]: slot.start.ndim - 1 for slot in slots}

        def watch(node: Node, x: Any) -> None:
            """A layer is linear, so its mean error is its error on the mean input."""
            if node in ranks:
                samples = x.reshape(-1, *x.shape[-ranks[node] :])
                sums[node, samples.shape[1:]] += samples.sum(0, keepdim=True)
                counts[node] += len(samples)

        with job.progress("Correcting biases", len(batches)) as advance:
            for batch in batches:
                job.network.run(batch, watch)
                advance(1)
        for slot in slots:
            source = slot.node.all_input_nodes[0]
            error = sum(_error(slot, x) for (node, _), x in sums.items() if node is source) / counts[source]
            if not torch.as_tensor(error).isfinite().all():
                raise DataError(f"bias_correction: {slot.name} meets NaN or infinity on the calibration data")
            job.choose(slot, slot.start)
            job.change_bias(slot, torch.as_tensor(0.0 if slot.bias is None else slot.bias) - error)


def _error(slot: WeightSlot, x: Tensor) -> Tensor:
    """By output channel, over the positions of one sample."""
    given = list(arguments(slot.node).values())
    difference = torch.from_numpy(slot.start.dequantize(np.float32) - slot.weights)
    errors: Tensor = slot.node.target(x, difference, None, *given[3:])  # type: ignore[operator]
    return errors.reshape(len(difference), -1).mean(1)
