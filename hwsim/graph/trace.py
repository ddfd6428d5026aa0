"""Every intermediate value of a run."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array, with_axes
from hwsim.arith.modes import Rounding
from hwsim.datapaths.floating.result import nearest_start
from hwsim.datapaths.result import Overflows
from hwsim.engine.multipliers import bias_settings, elementwise_settings, requantizer_settings
from hwsim.engine.nonlinear.units import Unit
from hwsim.engine.output import bias_operand_bits
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.tflite.operators import Operator
from hwsim.errors import OperandError, UnknownNameError, suggest
from hwsim.formats import QTensor
from hwsim.graph.elementwise import unit_of
from hwsim.graph.executor import Event
from hwsim.graph.layer import Layer
from hwsim.graph.program import Node, Place, Program, Ref, leaves, spec_of
from hwsim.graph.tflite import runs_tflite_operator
from hwsim.spec import Spec
from hwsim.spec.rules import matching
from hwsim.spec.sections import Elementwise

UNIT_OPS = ("activate", "look_up", "integer_softmax", "integer_norm", "multiply")


def has_unit(program: Program, node: Node) -> bool:
    """Whether an operation's trace shows how its unit is programmed."""
    return node.op in UNIT_OPS or runs_tflite_operator(node, spec_of(program, node))


class ProductScale(NamedTuple):
    """The elementwise unit rounds x·y·multiplier / 2**shift."""

    multiplier: int
    shift: int
    rounding: Rounding

    @classmethod
    def of(cls, unit: Elementwise, ratio: float) -> "ProductScale":
        (multiplier,), _, shift = elementwise_settings(unit, [ratio], 0.0)
        return cls(int(multiplier), int(shift), unit.rounding)


@dataclass(frozen=True, eq=False)
class OpTrace:
    """An operation off the array. Tensors are `QTensor`s or float32 arrays."""

    name: str
    op: str
    operands: list[QTensor | Array]
    outputs: QTensor | Array
    samples: tuple[int, ...] = ()
    unit: Unit | None = field(default=None, repr=False)
    """The non-linear unit that ran an integer softmax, norm or activation function."""
    product: ProductScale | None = None
    """The rescaling of a product of two tensors. Its operands are broadcast to its shape."""
    target: QuantParams | None = field(default=None, repr=False)
    """The format, scale and clamp of the unit's or the product's results."""
    row_axes: tuple[int, ...] = ()
    """The axes that a softmax or a norm works along; the last axis for an activation function or a product."""
    operator: Operator | None = field(default=None, repr=False)
    """The operator of TFLite's that ran, with its settings."""
    operator_inputs: tuple[Array, ...] = field(default=(), repr=False)
    """Its operands, constants included, in the result's shape. A pool's and a mean's are the sums and the counts."""


@dataclass(frozen=True, eq=False)
class LayerTrace:
    """A layer on the array. conv1d appears as a conv2d one pixel high."""

    name: str
    spec: Spec = field(repr=False)
    layer: Layer = field(repr=False)
    inputs: QTensor
    weights: QTensor
    """The right operand: (K, N) for a linear layer, OIHW for a convolution, or an activation."""
    bias: Array | None = field(repr=False)
    """What the array is loaded with, before zero points are folded in; float32 where it is added after the array.

    Under a float `bias.method`, float64 in the units of the readout.
    """
    accumulators: Array = field(repr=False)
    """Before the output stage: signed integers in fixed point, and otherwise values."""
    multiplier: Array | None = field(repr=False)
    shift: Array | None = field(repr=False)
    outputs: QTensor | Array
    """After any ReLU or clamp that joined the output stage."""
    overflows: Overflows | None
    """Like `underflows`, None on a user's own PE, which hides them. It has `inexact`."""
    observed_bits: int | None
    underflows: int | None
    nans: int
    _events: Sequence[Event] = field(repr=False)

    @property
    def samples(self) -> tuple[int, ...]:
        """The index of each sample, as `first_sample` counts them."""
        return _samples(self._events)

    @property
    def compiled_weights(self) -> QTensor:
        """`weights` before any fault in their memory."""
        return self.weights if self.layer.kind == "matmul" else _read_only(self._events[0].args[1])

    @property
    def ranged_spec(self) -> Spec:
        """The spec with the ranges that calibrated ADCs took."""
        result = self._events[0].step.result
        return self.spec if result is None else result.spec

    @property
    def inexact(self) -> int | None:
        """On a user's own PE, how many accumulators differ from exact arithmetic."""
        counts = [event.step.result.inexact for event in self._events if event.step.result]
        return None if None in counts else sum(filter(None, counts))

    def accumulator_codes(self) -> Array:
        """The accumulators' bit patterns."""
        return np.asarray(_joined(self._events, [e.step.result.codes for e in self._events if e.step.result]))

    def adc_codes(self, ideal: bool = False) -> Array:
        """Return the codes by output, group of active rows, pass and weight slice; or, if `ideal`, the exact sums."""
        found = [event.step.result and event.step.result.conversions for event in self._events]
        if not all(found):
            raise OperandError(f"{self.name} runs on the digital array, which has no ADC")
        return np.asarray(_joined(self._events, [one.sums() if ideal else one.codes() for one in found if one]))

    def overflow_map(self) -> Array:
        """The overflow events of each accumulator."""
        return np.asarray(_joined(self._events, [e.step.result.overflow_map() for e in self._events if e.step.result]))


class Trace(dict[str, Any]):
    """`LayerTrace`s and `OpTrace`s by name, in the order in which they ran. A loop has them for each turn."""

    idle: Collection[str] = ()
    """The names within experts that no token went to."""

    @property
    def layers(self) -> list[LayerTrace]:
        return [one for one in self.values() if isinstance(one, LayerTrace)]

    def __missing__(self, name: str) -> Any:
        if name in self.idle:
            raise UnknownNameError(f"{name} did not run, since no token of these samples went to its expert")
        raise UnknownNameError(f"nothing is called '{name}' in this trace; {suggest(str(name), self)}")


class Recorder:
    """Watches a run and keeps the nodes that the patterns match, or all that compute something."""

    def __init__(self, program: Program, patterns: Iterable[str] | None) -> None:
        kinds = {node.name: node.kind for node in program.nodes if node.place is not Place.LAYOUT}
        self._names, self._events = set(matching(patterns, kinds)), dict[str, list[Event]]()

    def __call__(self, event: Event) -> None:
        if event.node.name in self._names and not (event.node.op == "put_rows" and event.args[0].is_idle):
            self._events.setdefault(event.step.turn_name, []).append(event)

    def trace(self) -> Trace:
        trace = Trace((name, _record(events)) for name, events in self._events.items())
        trace.idle = self._names - trace.keys()
        return trace


def _record(events: Sequence[Event]) -> LayerTrace | OpTrace:
    node, spec, name = events[0].node, events[0].step.spec, events[0].step.turn_name
    by_event = [_computed(event) for event in events]
    operands = [_joined(events, pieces) for pieces in zip(*by_event, strict=True)]
    outputs = _joined(events, [event.output for event in events])
    if node.place is not Place.ARRAY:
        programming = _of_operator(events) or (_programming(events[0]) if node.op in UNIT_OPS else {})
        return OpTrace(name, node.label, operands, outputs, _samples(events), **programming)
    layer: Layer = node.args[2]
    results = [event.step.result for event in events if event.step.result is not None]
    plans = [event.step.plan for event in events if event.step.plan is not None]
    multiplier = shift = None
    if layer.grid is not None and (step := layer.output_stage(spec, results[0].scales).requantizer):
        multiplier, shift = requantizer_settings(spec.requantize, step.scale.reshape(-1))
    registers = _joined(events, [result.stored for result in results])
    is_preloaded = layer.bias is not None and layer.bias.dtype == np.float64
    bias = nearest_start(spec, layer.array_bias)[0] if is_preloaded else layer.bias
    if layer.array_bias is layer.bias and (bits := bias_operand_bits(spec)):
        bias = np.left_shift(*bias_settings(layer.bias, bits, -layer.bias.ndim))
    bias = layer.offsets if bias is None else bias
    stages, is_seen = events[0].step.overflows.by_stage, results[0].datapath.sees_overflows
    overflows = Overflows({stage: sum(event.step.overflows[stage] for event in events) for stage in stages})
    return LayerTrace(
        name,
        spec,
        layer if name == node.name else replace(layer, weights_of=layer.weights_of or node.name),
        _joined(events, [event.step.inputs for event in events]),
        _joined(events, [plan.weights for plan in plans]) if layer.kind == "matmul" else _read_only(plans[0].weights),
        None if bias is None else bias.reshape(-1).copy(),
        registers.astype(np.int64 if registers.dtype.kind == "i" else registers.dtype, order="C"),
        multiplier,
        shift,
        outputs,
        overflows if is_seen else None,
        max(result.observed_bits or 0 for result in results) or None,
        sum(result.underflows or 0 for result in results) if is_seen else None,
        sum(result.nans for result in results),
        events,
    )


def _samples(events: Sequence[Event]) -> tuple[int, ...]:
    return tuple(event.step.first_sample + i for event in events for i in range(event.samples))


def _of_operator(events: Sequence[Event]) -> dict[str, Any]:
    if not (runs := [event.step.operator for event in events if event.step.operator]):
        return {}
    node, axes = events[0].node, tuple(range(events[0].output.ndim))
    axis = node.args[1] if node.op == "tflite_softmax" else -1
    by_event = [
        [np.broadcast_to(x if axis == -1 else np.moveaxis(x, -1, axis), event.output.shape) for x in operands]
        for event, (_, operands) in zip(events, runs, strict=True)
    ]
    operator, inputs = runs[0][0], tuple(_joined(events, pieces) for pieces in zip(*by_event, strict=True))
    return {"operator": operator, "operator_inputs": inputs, "target": operator.target, "row_axes": axes[axis:][:1]}


def _programming(event: Event) -> dict[str, Any]:
    op, unit, axes = event.node.op, event.step.unit, tuple(range(event.output.ndim))
    row_axes = axes[-event.args[1] :] if op == "integer_norm" else axes[-1:]
    if op == "integer_softmax":
        row_axes = (axes[event.args[1]],)
    if unit is not None:
        return {"unit": unit, "target": unit.target, "row_axes": row_axes}
    x, y, grid = event.args
    product = ProductScale.of(event.step.spec.elementwise, unit_of(x) * unit_of(y) / grid.unit)
    return {"product": product, "target": grid, "row_axes": row_axes}


def _computed(event: Event) -> list[QTensor | Array]:
    """The tensors among a node's arguments that are not constants, and both factors of a product."""
    if event.node.op == "multiply":  # A factor may have no axis of samples along which to join its batches.
        return [x.rearranged(lambda stored: np.broadcast_to(stored, event.output.shape)) for x in event.args[:2]]
    pairs = zip(leaves(event.node.args), leaves(event.args), strict=True)
    return [x for leaf, x in pairs if isinstance(leaf, Ref) and isinstance(x, QTensor | np.ndarray)]


def _joined(events: Sequence[Event], pieces: Sequence[Any]) -> Any:
    """One tensor from those of a call that ran as several batches."""
    first = pieces[0]
    if (len(events) == 1 and events[0].samples == events[0].size) or first.ndim == 0:
        return first

    def join(arrays: Iterable[Array]) -> Array:
        return np.concatenate([x[: -(-len(x) * e.samples // e.size)] for x, e in zip(arrays, events, strict=True)])

    if not isinstance(first, QTensor):
        return join(pieces)

    block = first.block if first.block and first.block[0] == 1 else None

    def scaling(name: str) -> Array:
        arrays = [with_axes(getattr(piece, name), first.ndim) for piece in pieces]
        arrays = arrays if block else [piece.spread(x) for x, piece in zip(arrays, pieces, strict=True)]
        if all(x.size == 1 and x.item() == arrays[0].item() for x in arrays):
            return np.asarray(arrays[0].item())
        return join(np.broadcast_to(x, (p.shape[0], *x.shape[1:])) for x, p in zip(arrays, pieces, strict=True))

    scale, zero, outer = map(scaling, ("scale", "zero_point", "tensor_scale"))
    return QTensor.from_storage(join(p.stored for p in pieces), first.format, scale, zero, block, outer)


def _read_only(weights: QTensor) -> QTensor:
    """A trace must not be a way to change the program."""
    stored, scale, zero = (array.view() for array in (weights.stored, weights.scale, weights.zero_point))
    for view in (stored, scale, zero):
        view.flags.writeable = False
    return QTensor.from_storage(stored, weights.format, scale, zero, weights.block, weights.tensor_scale.copy())
