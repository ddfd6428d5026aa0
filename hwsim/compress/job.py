"""The interface of a post-training method, and the job that it works on."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.compress.quantizer import Quantizer
from hwsim.compress.slots import DynamicSlot, Slot, Slots, WeightSlot, find_slots
from hwsim.errors import DataError, ModelError
from hwsim.formats import QTensor
from hwsim.frontend.capture import Capture
from hwsim.frontend.network import Network
from hwsim.frontend.operators import arguments
from hwsim.frontend.pipeline import lowered
from hwsim.graph.program import Program, spec_of
from hwsim.progress import Progress, silently
from hwsim.spec import Spec
from hwsim.spec.sparsity import has_zero


@dataclass
class Job:
    capture: Capture
    spec: Spec
    progress: Progress = silently
    quantizers: list[Quantizer] = field(default_factory=list)
    """The quantizers that check the finished program."""
    pruned: set[str] = field(default_factory=set)
    """The layers, or their modules, whose zeros must stay."""
    has_corrected_biases: bool = False

    @property
    def network(self) -> Network:
        return self.capture.network

    def batches(self, method: str) -> list[list[Array]]:
        if not self.capture.has_data:
            raise DataError(f"{method} needs calibration data: pass calibration= (--calibration on the command line)")
        return self.capture.keep_batches()

    def observe(self, title: str, batches: list[list[Array]], watch: Callable[[Node, Any], None]) -> None:
        """Run the float network on the batches, with a progress bar. `watch` sees every tensor."""
        with self.progress(title, len(batches)) as advance:
            for batch in batches:
                self.network.run(batch, watch)
                advance(1)

    def slots(self) -> Slots:
        """The tensors that get quantized, as they stand after the methods so far."""
        self.capture.keep_batches()
        slots = find_slots(lowered(self.capture, self.spec)[1])
        if not slots.weights:
            raise ModelError("the model has no convolution or linear layer with float weights, so nothing to compress")
        return slots

    def choose(self, slot: Slot, codes: QTensor) -> None:
        """Set a weight's codes, or an activation's scale."""
        if isinstance(slot, WeightSlot):
            if not isinstance(codes, QTensor) or (codes.shape, codes.format) != (slot.start.shape, slot.format):
                raise ModelError(
                    f"{slot.name}: its quantizer must give {slot.format} codes of shape {slot.start.shape}"
                )
            self.network.chosen_weights |= {use.node: codes for use in slot.uses}
        elif not isinstance(slot, DynamicSlot):
            self.network.chosen_scales[slot.node, slot.settings] = codes.scale.item(), codes.zero_point.item()

    def change_bias(self, slot: WeightSlot, bias: Tensor) -> None:
        """Set a layer's bias, in the float network too and in the later uses that share it. It need not have one."""
        old = arguments(slot.node)["bias"]
        layers = [use.node for use in slot.uses if arguments(use.node)["bias"] is old]
        for layer in layers:
            given = arguments(layer)
            layer.args, layer.kwargs = tuple((given | {"bias": old or given["weight"]}).values()), {}
        self.network.change_constant(layers, 2, bias.float())
        self.has_corrected_biases = True

    def take(self, quantizer: Quantizer, weights: Array | None = None) -> None:
        slot = quantizer.slot
        if not isinstance(slot, DynamicSlot):
            with torch.no_grad():
                own = slot.weights if isinstance(slot, WeightSlot) else np.zeros(1, np.float32)
                x = torch.tensor(own if weights is None else weights)
                self.choose(slot, quantizer.quantized(x))

    def is_pruned(self, layer: str) -> bool:
        return not self.pruned.isdisjoint((layer, layer.partition(":")[0]))

    def check(self, program: Program) -> None:
        for node in program.layers:
            if self.is_pruned(node.name) and not has_zero(fmt := spec_of(program, node).weights.number_format):
                raise ModelError(f"{node.name} is pruned, but weights.format is {fmt}, which has no zero")
        for quantizer in self.quantizers:
            quantizer.check(program)

    def refuse_if_rounded(self, method: str) -> None:
        if self.network.chosen_weights or self.network.chosen_scales:
            raise ModelError(f"{method} changes the float weights, so it must come before the methods that round them")

    def slots_to_round(self, method: str) -> Slots:
        """The slots for a method that rounds the float weights. It keeps earlier scales, but would lose all else."""
        if self.has_corrected_biases:
            raise ModelError(f"{method} rounds the weights anew, so it must come before the biases are corrected")
        slots = self.slots()
        for slot in slots.weights.values():
            if slot.is_chosen and not np.array_equal(slot.start.dequantize(), slot.nearest(slot.weights).dequantize()):
                raise ModelError(
                    f"{method} rounds the weights anew, and would discard the codes that an earlier method chose "
                    f"for {slot.name}; use only one of the two"
                )
        return slots


class Method(ABC):
    """A post-training step. It changes the job's network, or chooses codes and scales for its slots."""

    name: ClassVar[str]

    @abstractmethod
    def __call__(self, job: Job) -> None: ...


@dataclass
class RoundWeights(Method):
    """The method that rounds every weight with a quantizer, without training."""

    make: Callable[[Slot], Quantizer]

    def __call__(self, job: Job) -> None:
        for slot in job.slots().weights.values():
            job.quantizers.append(self.make(slot))
            job.take(job.quantizers[-1], slot.start.dequantize(np.float32) if slot.is_chosen else None)
