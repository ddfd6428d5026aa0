"""Where a simulation's error comes from: each layer's own, by cause, and its effect on the model's output."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.datapaths import datapath_of
from hwsim.datapaths.result import summed_squares
from hwsim.errors import ModelError
from hwsim.formats import QTensor
from hwsim.formats.quantize import apply_scales
from hwsim.frontend.isolation import isolated
from hwsim.frontend.network import Network, evaluate
from hwsim.frontend.operators import arguments, kind
from hwsim.frontend.simulation import Simulation
from hwsim.graph.batches import checked_inputs, split
from hwsim.graph.control import with_stand_ins
from hwsim.graph.executor import OPS, Event, Executor
from hwsim.graph.layer import Layer, run_layer
from hwsim.graph.program import Place
from hwsim.graph.step import Step
from hwsim.models.dataset import Inputs
from hwsim.models.task import Task, task_for
from hwsim.progress import Progress, silently
from hwsim.spec import Spec

PROBE_SAMPLES = 4
PARTS = ("weights", "inputs", "accumulation", "analog")
_QUANTIZERS = ("quantize_dynamically", "encode", "encode_blocks")
# An error this far below the signal is the rounding of the float64 arithmetic that measures it.
_FLOOR = 1e-24


@dataclass(frozen=True)
class LayerErrors:
    """Signal over error, in dB, so the lowest is the worst. None where there is no error."""

    name: str
    weights_db: float | None
    inputs_db: float | None
    accumulation_db: float | None
    analog_db: float | None
    total_db: float | None
    output_db: float | None
    """The ratio at the float model's output, when only this layer errs."""
    cause: str | None
    """The largest of the four parts."""
    rank: int
    """1 for the layer that moves the output most."""


@isolated()
def error_sources(
    sim: Simulation, data: Any, samples: int = PROBE_SAMPLES, progress: Progress = silently
) -> list[LayerErrors]:
    """Each layer runs alone on the float model's inputs to it, so that no layer is blamed for an earlier one."""
    if (twin := sim.twin) is None:
        raise ModelError("error sources need the float model, which a saved program does not hold")
    task = task_for(sim.program, data, "sqnr")
    network, executor = twin.network, Executor(with_stand_ins(sim.program), sim.chip.backend)
    powers: dict[str, Counter[str]] = {node.name: Counter() for node in sim.program.layers}
    origins = [twin.origins[name] for name in powers]
    inputs = program_inputs(sim, task, next(task.groups(samples)).inputs)
    batches = list(split(sim.program.inputs, checked_inputs(sim.program.inputs, inputs), None))
    with progress("Tracing errors", len(powers) * len(batches)) as advance:
        for count, batch in batches:
            uses, expected = _float_run(network, batch, origins)
            events = _events(executor, batch, count)
            quantizers = {id(event.output): event for event in events if event.node.op in _QUANTIZERS}
            by_name = {event.node.name: event for event in events}
            for (name, own), origin in zip(powers.items(), origins, strict=True):
                totals = []
                for floats in uses[origin]:
                    errors = _LayerAlone(by_name[name], origin, floats, network).errors(quantizers)
                    found = errors | {"signal": floats[origin].numpy()}
                    own.update({key: summed_squares(x) for key, x in found.items()})
                    totals.append(errors["total"])
                moved = _output_with(network, batch, origin, iter(totals)) - expected
                own.update({"logits": summed_squares(expected), "output": summed_squares(moved)})
                advance(1)
    worst_first = sorted(powers, key=lambda name: -np.nan_to_num(powers[name]["output"], nan=math.inf))
    return [_summary(name, own, worst_first.index(name) + 1) for name, own in powers.items()]


def _events(executor: Executor, batch: list[Array], samples: int) -> list[Event]:
    """Run a batch, and keep the events of the layers and of the steps that quantize their operands."""
    events = []

    def keep(event: Event) -> None:
        if event.node.place is Place.ARRAY or event.node.op in _QUANTIZERS:
            events.append(event)

    executor.run_batch(batch, 0, samples, keep)
    return events


def _summary(name: str, powers: Counter[str], rank: int) -> LayerErrors:
    def decibels(part: str, signal: str = "signal") -> float | None:
        if not powers[signal] or powers[part] <= _FLOOR * powers[signal]:
            return None
        # JSON has no infinity, so NaNs and infinities show as the opposite of the floor.
        return 10 * math.log10(powers[signal] / powers[part] if math.isfinite(powers[part]) else _FLOOR)

    parts = {part: decibels(part) for part in PARTS}
    cause = min(((db, part) for part, db in parts.items() if db is not None), default=(0, None))[1]
    weights, inputs, accumulation, analog = parts.values()
    total, output = decibels("total"), decibels("output", "logits")
    return LayerErrors(name, weights, inputs, accumulation, analog, total, output, cause, rank)


def _float_run(
    network: Network, batch: Sequence[Array], layers: Sequence[Node]
) -> tuple[dict[Node, list[dict[Node, Any]]], Array]:
    """The operands and the result of each use of each layer, and the model's output. An idle expert has no use."""
    uses: dict[Node, list[dict[Node, Any]]] = {layer: [] for layer in layers}

    def keep(node: Node, values: Mapping[Node, Any]) -> Any:
        result = evaluate(node, values)
        if node in uses and result.numel():
            uses[node].append({node: result} | {x: values[x] for x in node.all_input_nodes})
        return result

    return uses, _first_tensor(network.run(batch[: len(network.inputs)], evaluator=keep))


def _output_with(network: Network, batch: Sequence[Array], layer: Node, errors: Iterator[Array]) -> Array:
    def add(node: Node, value: Any) -> None:
        if node is layer and value.numel():
            value.add_(torch.from_numpy(next(errors)).to(value.dtype))

    return _first_tensor(network.run(batch[: len(network.inputs)], add))


def _first_tensor(outputs: Sequence[Any]) -> Array:
    for x in outputs:
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            return np.asarray(x.double().numpy())
    raise ModelError("the model has no float output on which to rank its layers")


class _LayerAlone:
    """The float model's operands of one layer, laid out as the array takes them."""

    def __init__(self, event: Event, origin: Node, floats: dict[Node, Any], network: Network) -> None:
        self.event, self.shape = event, tuple(floats[origin].shape)
        self.layer: Layer = event.args[2]
        operands: Any = origin.args[:2]
        left, right = (floats[node].double().numpy() for node in operands)
        turns_right, self.is_turned = kind(origin) == "linear", False
        if origin.args[0] in network.constants:  # W·x runs as (xᵀ·Wᵀ)ᵀ.
            left, right, self.is_turned = right, left, right.ndim > 1 and left.ndim > 1
            left, turns_right = left.swapaxes(-1, -2) if left.ndim > 1 and not turns_right else left, True
        right = right.swapaxes(-1, -2) if turns_right and right.ndim > 1 else right
        shape = event.args[0].shape
        shape = shape if left.size == math.prod(shape) else (-1, *shape[1:])  # An expert gets other rows in float.
        self.left, self.right = left.reshape(shape), right.reshape(event.args[1].shape)
        bias, is_in_the_sum = arguments(origin).get("bias"), self.layer.array_bias.ndim > 0
        self.bias = floats[bias].double().numpy() if is_in_the_sum and bias is not None else np.zeros(())

    def errors(self, quantizers: dict[int, Event]) -> dict[str, Array]:
        """The layer's error by cause and in total, in the float model's layout."""
        (a, b, layer), spec = self.event.args, self.event.step.spec
        a = _rounded_like(self.left, a, quantizers)
        b = _rounded_like(self.right, b, quantizers) if layer.kind == "matmul" else b
        inputs, weights = real_values(a), real_values(b)
        exact, of_codes = self._product(self.left, self.right), self._product(inputs, weights)
        sums = self._sums(spec, a, b)
        twin = datapath_of(spec).without_noise
        digital = sums if twin is spec else self._sums(twin, a, b)
        errors = {"accumulation": digital - of_codes, "analog": sums - digital, "total": sums - exact}
        if layer.kind == "matmul":
            errors["inputs"] = of_codes - exact
        else:
            errors["inputs"] = self._product(inputs, self.right) - exact
            errors["weights"] = self._product(self.left, weights) - exact
        return {part: (x.swapaxes(-1, -2) if self.is_turned else x).reshape(self.shape) for part, x in errors.items()}

    def _sums(self, spec: Spec, a: QTensor, b: QTensor) -> Array:
        result = rerun(self.event, spec, a, b, self.layer)[0].result
        assert result is not None
        return result.dequantize()

    def _product(self, left: Array, right: Array) -> Array:
        if (window := self.layer.window) is None:
            return np.asarray(left @ right + self.bias.reshape(-1))
        padded, filters = torch.tensor(np.pad(left, ((0, 0), (0, 0), *window.padding))), torch.tensor(right)
        sums = torch.conv2d(padded, filters, None, window.stride, 0, window.dilation, self.layer.groups)
        return np.asarray(sums.numpy() + self.bias.reshape(-1, 1, 1))


def _rounded_like(x: Array, operand: QTensor, quantizers: dict[int, Event]) -> QTensor:
    """Quantize x with the step that made the operand, which may choose scales as it runs, or else with its scale."""
    if (made := quantizers.get(id(operand))) is None:
        return apply_scales(x, operand.format, operand.scale, operand.zero_point, operand.block)
    rounded: QTensor = OPS[made.node.op](made.step, x.astype(np.float32), *made.args[1:])
    return rounded


def program_inputs(sim: Simulation, task: Task, inputs: Inputs) -> list[Array]:
    return sim.program_inputs((), task.probe(sim, inputs))


def rerun(event: Event, spec: Spec, a: QTensor, b: QTensor, layer: Layer) -> tuple[Step, QTensor | Array]:
    """Run a layer again on other operands or other hardware, with the event's random draws."""
    step = Step(event.node.name, spec, event.step.backend, event.step.first_sample, {}, event.size)
    return step, run_layer(step, a, b, layer)


def real_values(x: QTensor | Array) -> Array:
    return x.dequantize() if isinstance(x, QTensor) else np.asarray(x, np.float64)
