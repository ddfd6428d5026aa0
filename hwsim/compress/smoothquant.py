"""SmoothQuant (Xiao et al., 2023): a factor for each input channel moves its outliers into the weights."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hwsim.compress.job import Job, Method
from hwsim.compress.slots import has_plain_weights
from hwsim.errors import DataError, ModelError, SpecError
from hwsim.frontend.network import Network, joined
from hwsim.frontend.operators import consumers, kind, shape_of

# A channel that calibration never saw move must not get an enormous factor.
_LEAST_SHARE = 1e-4


@dataclass
class SmoothQuant(Method):
    name = "smoothquant"
    alpha: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.alpha <= 1:
            raise SpecError(f"smoothquant: alpha must be from 0 to 1, not {self.alpha}")

    def __call__(self, job: Job) -> None:
        job.refuse_if_rounded(self.name)
        network, readers = job.network, defaultdict[Node, list[Node]](list)
        for node in network.graph.nodes:
            if kind(node) == "linear" and has_plain_weights(network, node):
                readers[node.all_input_nodes[0]].append(node)
        if not readers:
            raise ModelError("smoothquant works on linear layers with float weights, and the model has none")
        peaks = {x: torch.zeros(shape_of(x)[-1], dtype=torch.float32) for x in readers}

        def watch(node: Node, value: Any) -> None:
            if node in peaks and value.numel():  # An expert may get no tokens.
                peaks[node] = torch.maximum(peaks[node], value.abs().reshape(-1, value.shape[-1]).amax(0))

        job.observe("SmoothQuant", job.batches(self.name), watch)
        # All the inputs that meet one weight take the same factors, so that it stays one tensor.
        operands = joined(layer.all_input_nodes[:2] for layers in readers.values() for layer in layers)
        for group in dict.fromkeys(operands.values()):
            inputs, weights = [x for x in group if x in readers], [x for x in group if x not in readers]
            input_peaks = torch.stack([peaks[x] for x in inputs]).amax(0)
            if not input_peaks.isfinite().all():
                raise DataError("smoothquant meets NaN or infinity on the calibration data")
            weight_peaks = torch.stack([network.constants[w].abs().amax(0) for w in weights]).amax(0)
            factors = _floored(input_peaks) ** self.alpha / _floored(weight_peaks) ** (1 - self.alpha)
            for x in inputs:
                smoothed = _divided(network, x, readers[x], factors)
                for layer in readers[x]:
                    layer.update_arg(0, smoothed)
            for w in weights:
                layers = [layer for x in inputs for layer in readers[x] if layer.args[1] is w]
                network.change_constant(layers, 1, network.constants[w] * factors)
        job.capture.forget_ranges()


def _floored(peaks: Tensor) -> Tensor:
    return peaks.clamp(min=_LEAST_SHARE * peaks.max()) if peaks.any() else torch.ones_like(peaks)


def _divided(network: Network, x: Node, layers: list[Node], factors: Tensor) -> Node:
    """A norm's weight and bias take the factors at no cost, if nothing else reads it."""
    constants = [i for i, arg in enumerate(x.args) if isinstance(arg, Node) and arg in network.constants]
    has_weights = kind(x) == "mul" or (kind(x) == "layer_norm" and 2 in constants)
    if has_weights and constants and set(consumers(x)) == set(layers):
        for position in constants:
            network.change_constant([x], position, network.constants[x.args[position]] / factors)  # type: ignore[index]
        return x
    with network.graph.inserting_before(layers[0]):
        product = network.graph.call_function(torch.ops.aten.mul.Tensor, (x, network.add_constant(1 / factors, x)))
    product.meta = layers[0].meta | {"val": x.meta["val"]}
    return product
