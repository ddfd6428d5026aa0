"""Quantization-aware training, with the accelerator's quantizers or the simulator itself in the forward pass."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from hwsim.arith.arrays import Array
from hwsim.compress.job import Job
from hwsim.compress.pruning import masked_modules
from hwsim.compress.quantizer import Quantizer
from hwsim.compress.registry import Maker, maker_of, methods_of
from hwsim.compress.slots import WIDEST_LEARNED, Slot, Slots, WeightSlot
from hwsim.datapaths import datapath_of
from hwsim.engine.accelerator import Accelerator, accelerator
from hwsim.engine.backend import Backend
from hwsim.errors import ModelError
from hwsim.formats import QTensor
from hwsim.frontend.builder import Builder
from hwsim.frontend.calls import ModelCall, beside, by_name, flatten_call, to_torch
from hwsim.frontend.capture import Capture
from hwsim.frontend.decoding import fitted_inputs
from hwsim.frontend.isolation import isolated
from hwsim.frontend.network import Change, Network, run_nodes
from hwsim.frontend.operators import arguments
from hwsim.frontend.pipeline import lowered, simulation
from hwsim.frontend.simulation import Simulation
from hwsim.frontend.weights import quantize_bias
from hwsim.graph.batches import checked_inputs, sample_count, split
from hwsim.graph.cache import runs_rows_alone, with_empty_cache
from hwsim.graph.executor import Event, Executor
from hwsim.graph.layer import Layer
from hwsim.graph.program import Program
from hwsim.io import StrPath
from hwsim.progress import Progress, silently
from hwsim.spec.sections import Inputs

_SCALES, _CODES = ("scale", "zero_point", "tensor_scale"), ("stored", "scale", "zero_point")


def _is_like(given: object, own: object) -> bool:
    """Whether the two are built alike. Tensors' shapes may differ, since some follow the calibration's samples."""
    if isinstance(own, list | tuple):
        return isinstance(given, list | tuple) and len(given) == len(own) and all(map(_is_like, given, own))
    if isinstance(own, Tensor):
        return isinstance(given, Tensor)
    return given is None if own is None else isinstance(given, int | float)


@dataclass
class Calibrated:
    """A trainable model's calibration. It goes into the state dict, since another calibration would differ."""

    network: Network
    slots: Slots
    probes: list[QTensor]
    constants: list[Node]
    """The constants that are not trained, SmoothQuant's factors among them."""

    def _parts(self) -> list[tuple[QTensor, str]]:
        starts = [slot.start for slot in (*self.slots.static, *self.slots.weights.values(), *self.slots.read.values())]
        return [*product(starts, _SCALES), *product(self.probes, _CODES)]

    @property
    def _uses(self) -> list[WeightSlot]:
        return [use for slot in self.slots.weights.values() for use in slot.uses]

    def state(self) -> dict[str, Any]:
        """The state holds only types that `torch.load` takes with `weights_only`."""
        return {
            "parts": [torch.tensor(getattr(x, part).copy()) for x, part in self._parts()],
            "inputs": [(slot.input_scale, slot.input_zero_point) for slot in self._uses],
            "constants": [self.network.constants[node] for node in self.constants],
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Load a state. Nothing changes unless all of it fits."""
        own = self.state()
        if not isinstance(state, dict) or not all(_is_like(state.get(key), own[key]) for key in own):
            raise ModelError("this state is damaged, or was saved for another model, accelerator or list of methods")
        parts: list[Tensor] = state["parts"]
        for (x, part), value in zip(self._parts(), parts, strict=True):
            setattr(x, part, value.cpu().numpy().copy())
        for slot, (scale, zero_point) in zip(self._uses, state["inputs"], strict=True):
            vars(slot).update(input_scale=scale, input_zero_point=zero_point)
        self.network.constants.update(zip(self.constants, state["constants"], strict=True))


class TrainableLayer(nn.Module):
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
        self._first, self._fits_masks = {node.name: node.args[2] for node in first.layers}, runs_rows_alone(first)
        network, slots = job.network, self._slots
        frozen = {name for name, x in model.named_parameters(remove_duplicate=False) if not x.requires_grad}
        self._nodes = self._trained_nodes({name for name, _ in model.named_parameters(remove_duplicate=False)})
        held = {node: nn.Parameter(self._start(node), network.sources.get(node) not in frozen) for node in self._nodes}
        self.layers = nn.Module()
        for slot in slots.weights.values():
            weight = held[slot.node.all_input_nodes[1]]
            self._place(slot.name, TrainableLayer(slot, weight, makers[0](slot), job.is_pruned(slot.name)))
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
        shared = [self._job, self.chip, self._slots, self._first, self._calibrated, *self._job.network.graph.nodes]
        shared += [quantizer.slot for quantizer in self.quantizers]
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

    def _place(self, name: str, layer: TrainableLayer) -> None:
        """Register a layer under its own name, so that patterns and `get_submodule` find it."""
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

    @property
    def _layers(self) -> list[TrainableLayer]:
        return [module for module in self.modules() if isinstance(module, TrainableLayer)]

    def penalty(self) -> Tensor | float:
        """What the quantizers ask to have added to the loss."""
        return sum(quantizer.penalty() for quantizer in self.quantizers)

    @isolated()
    def forward(self, *args: Any, first_sample: int | None = None, **kwargs: Any) -> Any:
        interface, network = self._job.capture.interface, self._job.network
        call = ModelCall(args, kwargs)
        if self._fits_masks:
            call = ModelCall((), fitted_inputs(interface, by_name(interface.positional, call)))
        inputs = checked_inputs(interface.inputs, flatten_call(interface, call))
        if first_sample is None:  # Each training sample meets noise of its own.
            first_sample = self._samples_seen * self.training
            self._samples_seen += sample_count(interface.inputs, inputs) * self.training
        constants, weights = self._published()
        sums: dict[Node, list[Array]] = {}
        exact, size = None, None
        if self.hardware_in_the_loop:
            program, builder = self._program()
            if self.vary_chip and self.training:
                seed = (program.spec.seed + 1 + first_sample) % 2**64
                program = replace(program, spec=program.spec.updated({"seed": seed}))
            exact, sums, size = _simulate(program, builder, self.chip.backend, inputs, first_sample)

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
        network, layers = self._job.network, self._layers
        kept = {layer: layer.kept() for layer in layers}
        own = dict(zip(self._nodes, self.others, strict=True)) | {x.node.all_input_nodes[1]: kept[x] for x in layers}
        if any(x.device.type != "cpu" or x.dtype != torch.float32 for x in own.values()):
            raise ModelError("a Trainable runs in float32 on the CPU, as the simulator does")
        network.constants.update({node: x.detach() for node, x in own.items()})
        rounded = {layer.node: layer.quantizer(kept[layer]) for layer in layers}
        return network.constants | own, {use: rounded[slot.node] for use, slot in self._slots.by_use.items()}

    def _rounded_biases(self, quantizer_of: dict[Slot, Any]) -> dict[tuple[Node, Node], Change]:
        """Round each bias to the accumulator's unit, which with few bits is coarse enough to matter."""
        changes: dict[tuple[Node, Node], Change] = {}
        uses = [(layer, use) for layer in self._layers for use in self._slots.weights[layer.node].uses]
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
        return _with_probes_of(self._first, program), builder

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


@isolated()
def prepare(
    model: torch.nn.Module,
    chip: Accelerator | StrPath,
    calibration: Iterable[Any] | None = None,
    *,
    example: Any = None,
    quantizer: Any = "ste",
    inputs: Any = None,
    methods: Any = (),
    hardware_in_the_loop: bool = False,
    vary_chip: bool = False,
    progress: Progress = silently,
) -> Trainable:
    """A copy of the model for the user's own training loop. `inputs` is the activations' quantizer, if it differs.

    With `hardware_in_the_loop`, the forward pass is the simulator; with `vary_chip`, on another analog chip each call.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, Trainable):
        raise ModelError(f"prepare takes a float torch.nn.Module, not {type(model).__name__}")
    chip, steps = accelerator(chip), methods_of(methods)
    makers = maker_of(quantizer), maker_of(quantizer if inputs is None else inputs)
    job = Job(Capture(model, calibration, example), chip.spec, progress, pruned=masked_modules(model))
    for step in steps:
        step(job)
    return Trainable(job, chip, makers, model, hardware_in_the_loop or vary_chip, vary_chip)


def _with_probes_of(first: Mapping[str, Layer], program: Program) -> Program:
    """Calibrated ADCs keep the inputs that they were ranged on, so that training does not move them unseen."""

    def ranged(node: Any) -> Any:
        kept = {key: getattr(first[node.name], key) for key in ("probe", "right_probe", "is_sample_major")}
        return replace(node, args=(*node.args[:2], replace(node.args[2], **kept)))

    return replace(program, nodes=tuple(ranged(node) if node.op == "layer" else node for node in program.nodes))


def _simulate(
    program: Program, builder: Builder, backend: Backend, inputs: list[Array], first_sample: int
) -> tuple[list[Any], dict[Node, list[Array]], int | None]:
    """The simulator's outputs, each layer's sums before any clamp by batch, and the size of those batches."""
    sums, sizes, network = defaultdict[Node, list[Array]](list), [], builder.network

    def watch(event: Event) -> None:
        if (result := event.step.result) is None:
            return
        found, origin, bias = event.output, builder.origins[event.node.name], event.args[2].float_bias
        if isinstance(found, QTensor):
            found = result.dequantize() + (0 if bias is None else bias)
        is_turned = origin.args[0] in network.constants and found.ndim > 1
        sums[origin].append(found.swapaxes(-1, -2) if is_turned else found)
        sizes.append(event.size)

    outputs = Executor(program, backend).run(with_empty_cache(program, inputs), first_sample, watch)
    return outputs[: len(network.outputs)], sums, max(sizes, default=None)
