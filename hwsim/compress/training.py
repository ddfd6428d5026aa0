"""A model that trains with the accelerator's quantizers, or with the simulator itself in its forward pass."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from hwsim.arith.arrays import Array
from hwsim.compress.checkpoints import Calibrated
from hwsim.compress.differentiable import Change, run_nodes
from hwsim.compress.in_the_loop import on_another_chip, simulated, with_probes_of
from hwsim.compress.job import Job
from hwsim.compress.quantizer import Quantizer
from hwsim.compress.registry import Maker
from hwsim.compress.slots import WIDEST_LEARNED, Slot, WeightSlot
from hwsim.datapaths import datapath_of
from hwsim.engine.accelerator import Accelerator
from hwsim.errors import ModelError
from hwsim.frontend.builder import Builder
from hwsim.frontend.calls import Call, beside, flatten_call, to_torch
from hwsim.frontend.compiler import lowered, simulation
from hwsim.frontend.isolation import isolated
from hwsim.frontend.operators import arguments
from hwsim.frontend.simulation import Simulation
from hwsim.frontend.weights import quantize_bias
from hwsim.frontend.windows import without_padding_mask
from hwsim.graph.batches import checked_inputs, sample_count, split
from hwsim.graph.cache import has_cache
from hwsim.graph.program import Program
from hwsim.spec.sections import Inputs


class Layer(nn.Module):
    """A layer's weights, with any BatchNorm folded in."""

    is_array_layer = True
    mask: Tensor | None

    def __init__(self, slot: WeightSlot, weight: nn.Parameter, quantizer: Quantizer, is_pruned: bool) -> None:
        super().__init__()
        self.node, self.weight, self.quantizer = slot.node, weight, quantizer
        self.register_buffer("mask", torch.from_numpy(slot.weights != 0) if is_pruned else None)

    def kept(self) -> Tensor:
        return self.weight if self.mask is None else self.weight * self.mask


class Trainable(nn.Module):
    """Takes and returns what the model does. `compile` gives the simulation of its present codes and scales."""

    holds_array_layers = True

    def __init__(
        self,
        job: Job,
        chip: Accelerator,
        makers: tuple[Maker, Maker],
        model: nn.Module,
        hardware_in_the_loop: bool,
        vary_chip: bool,
    ) -> None:
        super().__init__()
        self._job, self.chip, self._slots = job, chip, job.slots()
        self.hardware_in_the_loop, self.vary_chip, self._samples_seen = hardware_in_the_loop, vary_chip, 0
        first = simulation(job.capture, chip).program
        self._first, self._has_cache = {node.name: node.args[2] for node in first.layers}, has_cache(first)
        network, slots = job.network, self._slots
        frozen = {name for name, x in model.named_parameters(remove_duplicate=False) if not x.requires_grad}
        self._nodes = self._trained_nodes({name for name, _ in model.named_parameters(remove_duplicate=False)})
        held = {node: nn.Parameter(self._start(node), network.sources.get(node) not in frozen) for node in self._nodes}
        self.layers = nn.Module()
        for slot in slots.weights.values():
            self._place(
                slot.name, Layer(slot, held[slot.node.all_input_nodes[1]], makers[0](slot), job.is_pruned(slot.name))
            )
        weights = {layer.all_input_nodes[1] for layer in slots.weights}
        self._nodes = [node for node in self._nodes if node not in weights or len(node.users) > 1]
        self.others = nn.ParameterList(held[node] for node in self._nodes)
        self._activations = list(dict.fromkeys([*slots.written.values(), *slots.read.values(), *slots.cached.values()]))
        self.activations = nn.ModuleList((makers[1] if _is_narrow(x) else Quantizer)(x) for x in self._activations)
        probes = [x for layer in self._first.values() for x in (layer.probe, layer.right_probe) if x is not None]
        fixed = [node for node, x in network.constants.items() if node not in held and isinstance(x, Tensor)]
        self._calibrated = Calibrated(network, slots, probes, fixed)

    def get_extra_state(self) -> dict[str, Any]:
        return self._calibrated.state() | {"samples_seen": self._samples_seen}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._calibrated.restore(state)
        self._samples_seen = state["samples_seen"]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Trainable":
        """Copies share the graph and the calibration. Each call first gives the graph its own weights."""
        slots = (quantizer.slot for quantizer in self.quantizers)
        shared = (
            self._job,
            self.chip,
            self._slots,
            self._first,
            self._calibrated,
            *self._job.network.graph.nodes,
            *slots,
        )
        twin = memo[id(self)] = type(self).__new__(type(self))
        memo.update({id(x): x for x in shared})
        vars(twin).update(deepcopy(vars(self), memo))
        return twin

    def __reduce__(self) -> Any:
        raise ModelError("a Trainable cannot be pickled; save its state_dict(), or compile it and save that")

    def _trained_nodes(self, parameters: Collection[str]) -> list[Node]:
        network = self._job.network
        of_layers = {arguments(layer)[part] for layer in self._slots.by_use for part in ("weight", "bias")}
        return [
            node
            for node, value in network.constants.items()
            if node in of_layers
            or (network.sources.get(node) in parameters and value.is_floating_point() and node not in network.codes)
        ]

    def _start(self, node: Node) -> Tensor:
        """Training goes on from the codes that a post-training method chose."""
        network = self._job.network
        chosen = [network.chosen_weights.get(user) for user in node.users if user.args[1:2] == (node,)]
        if chosen and chosen[0] is not None and all(codes is chosen[0] for codes in chosen):
            return torch.from_numpy(chosen[0].dequantize(np.float32)).contiguous()
        start: Tensor = network.constants[node].clone(memory_format=torch.contiguous_format)
        return start

    def _place(self, name: str, layer: Layer) -> None:
        """Under its own name, so that patterns and `get_submodule` find it."""
        *path, last = name.split(".")
        parent = self.layers
        for part in path:
            if part not in parent._modules:
                parent._modules[part] = nn.Module()
            parent = parent._modules[part]  # type: ignore[assignment]
        layer._modules.update(getattr(parent._modules.get(last), "_modules", {}))
        parent._modules[last] = layer

    @property
    def quantizers(self) -> list[Quantizer]:
        return [module for module in self.modules() if isinstance(module, Quantizer)]

    def penalty(self) -> Tensor | float:
        """What the quantizers ask to have added to the loss."""
        return sum(quantizer.penalty() for quantizer in self.quantizers)

    @isolated()
    def forward(self, *args: Any, first_sample: int | None = None, **kwargs: Any) -> Any:
        interface, network = self._job.capture.interface, self._job.network
        kwargs = without_padding_mask(kwargs) if self._has_cache else kwargs
        inputs = checked_inputs(interface.inputs, flatten_call(interface, Call(args, kwargs)))
        if first_sample is None:  # Each training sample meets noise of its own.
            first_sample = self._samples_seen * self.training
            self._samples_seen += sample_count(interface.inputs, inputs) * self.training
        constants, weights = self._published()
        sums: dict[Node, list[Array]] = {}
        exact, size = None, None
        if self.hardware_in_the_loop:
            program, builder = self._program()
            program = on_another_chip(program, first_sample) if self.vary_chip and self.training else program
            exact, sums, size = simulated(program, builder, self.chip.backend, inputs, first_sample)

        quantizer_of = dict(zip(self._activations, self.activations, strict=True))
        before: dict[tuple[Node, Node], Change] = {edge: quantizer_of[x] for edge, x in self._slots.read.items()}
        before |= {(layer, layer.all_input_nodes[1]): partial(_instead, x) for layer, x in weights.items()}
        before |= {edge: _composed(quantizer_of[x], before.get(edge)) for edge, x in self._slots.cached.items()}
        before |= self._rounded_biases(quantizer_of)
        pieces = []
        for number, (count, batch) in enumerate(split(interface.inputs, inputs, size)):
            after: dict[Node, Change] = {node: partial(_through, found[number]) for node, found in sums.items()}
            after |= {x: _composed(after.get(x), quantizer_of[slot]) for x, slot in self._slots.written.items()}
            values = constants | dict(zip(network.inputs, map(to_torch, batch), strict=True))
            run_nodes(network.graph.nodes, values, before, after)
            outputs = zip(map_arg(network.outputs, values.__getitem__), interface.output_axes, strict=True)
            pieces.append([x if axis is None else x.narrow(axis, 0, count) for x, axis in outputs])
        joined = zip(zip(*pieces, strict=True), interface.output_axes, strict=True)
        leaves = [parts[0] if axis is None else torch.cat(parts, axis) for parts, axis in joined]
        if exact is not None:
            leaves = [_through(x, y) if isinstance(x, np.ndarray) else x for x, y in zip(exact, leaves, strict=True)]
        leaves = [beside((args, kwargs), x) if isinstance(x, Tensor) else x for x in leaves]
        return pytree.tree_unflatten(leaves, network.output_spec)

    def _published(self) -> tuple[dict[Node, Any], dict[Node, Tensor]]:
        """The network's constants and each layer's rounded weights, with gradients. The network gets their values."""
        network, layers = self._job.network, [module for module in self.modules() if isinstance(module, Layer)]
        kept = {layer: layer.kept() for layer in layers}
        own = dict(zip(self._nodes, self.others, strict=True)) | {x.node.all_input_nodes[1]: kept[x] for x in layers}
        if any(x.device.type != "cpu" or x.dtype != torch.float32 for x in own.values()):
            raise ModelError("a Trainable runs in float32 on the CPU, as the simulator does")
        network.constants.update({node: x.detach() for node, x in own.items()})
        rounded = {layer.node: layer.quantizer(kept[layer]) for layer in layers}
        return network.constants | own, {use: rounded[slot.node] for use, slot in self._slots.by_use.items()}

    def _rounded_biases(self, quantizer_of: dict[Slot, Any]) -> dict[tuple[Node, Node], Change]:
        """With few bits, the accumulator's unit is coarse enough to matter."""
        changes: dict[tuple[Node, Node], Change] = {}
        layers = (module for module in self.modules() if isinstance(module, Layer))
        uses = [(layer, use) for layer in layers for use in self._slots.weights[layer.node].uses]
        for layer, slot in uses:
            if slot.bias is None or slot.input_scale is None or datapath_of(slot.spec).bias_fraction_bits is None:
                continue
            source, growth = self._slots.of_input(slot.node), 1.0
            if source is not None:
                learned = quantizer_of[source].quantized(torch.zeros(1, dtype=torch.float32))
                growth = learned.scale.item() / source.start.scale.item()
            unit = slot.input_scale * growth * layer.quantizer.latest.scale.reshape(-1)
            held = np.ldexp(quantize_bias(slot.bias, unit, slot.spec) * unit, -slot.spec.fraction_bits.bias)
            changes[slot.node, arguments(slot.node)["bias"]] = partial(_through, held)
        return changes

    def _program(self) -> tuple[Program, Builder]:
        for slot in self._slots.static:
            self._job.choose(slot, slot.start)
        for quantizer in self.quantizers:
            self._job.take(quantizer)
        program, builder = lowered(self._job.capture, self.chip.spec)
        return with_probes_of(self._first, program), builder

    @isolated()
    def compile(self) -> Simulation:  # type: ignore[override]
        with torch.no_grad():
            self._published()
        program = self._program()[0]
        replace(self._job, quantizers=[*self._job.quantizers, *self.quantizers]).check(program)
        capture = self._job.capture.copy()
        constants = capture.network.constants  # Training may go on, and must not change this float twin.
        constants.update({node: x.clone() for node, x in constants.items() if isinstance(x, Tensor)})
        sim = simulation(capture, self.chip)
        return Simulation(replace(sim.program, nodes=program.nodes), self.chip.kernels, sim.twin)


def _is_narrow(slot: Slot) -> bool:
    return isinstance(slot.settings, Inputs) or slot.format.bits <= WIDEST_LEARNED


def _instead(value: Tensor, x: Tensor) -> Tensor:
    return value


def _through(exact: Array, x: Tensor) -> Tensor:
    """The simulator's numbers, with x's gradient."""
    values = to_torch(exact).reshape(x.shape)
    return values + (x - x.detach()).nan_to_num(0) if x.requires_grad else values


def _composed(first: Change | None, second: Change | None) -> Change:
    return lambda x: reduce(lambda y, change: change(y), filter(None, (first, second)), x)
