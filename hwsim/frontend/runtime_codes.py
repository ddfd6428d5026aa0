"""Pairing the tensors of one simulated batch with its runtime's, and counting where they differ.

A runtime fuses and names operations in its own way, so quantized tensors are paired by their scale and size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.quant_params import QuantParams
from hwsim.formats import IntegerFormat, QTensor
from hwsim.frontend.importers.runtime import RuntimeLayer, RuntimeResult, RuntimeTensor
from hwsim.graph.elementwise import unit_of
from hwsim.graph.executor import Event
from hwsim.graph.plain import MOVES
from hwsim.graph.program import Place
from hwsim.graph.torchao_rule import TorchaoRule

_SAME_SCALE = 2.0**-21
_MOST_AXES = 5


@dataclass(frozen=True)
class Comparison:
    name: str
    """The layer or operation, as in a trace; or `output`."""
    tensor: str
    """`codes`, `input codes` or `floats`."""
    compared: int
    different: int
    largest: float
    """In codes; for floats, as a share of the tensor's largest magnitude."""
    position: int
    """Its place in the program."""

    def __add__(self, other: "Comparison") -> "Comparison":
        counts = self.compared + other.compared, self.different + other.different
        return Comparison(self.name, self.tensor, *counts, max(self.largest, other.largest), self.position)


def float_tolerance(epsilon: float) -> float:
    """Floats count as equal within this share of their tensor's largest magnitude."""
    return max(1e-4, 2 * epsilon)


def compare_batch(
    events: Sequence[Event], outputs: Sequence[Any], result: RuntimeResult, epsilon: float
) -> Iterator[Comparison]:
    """`events` has every node of the program, in order."""
    yield from _static_codes(events, result.tensors)
    yield from _float_layers(events, result.layers, epsilon)
    for number, (ours, theirs) in enumerate(zip(outputs, result.outputs, strict=True)):
        if isinstance(ours, np.ndarray):
            name, position = "output" if len(outputs) == 1 else f"output {number}", len(events) + number
            if ours.dtype.kind == "f":
                yield _of_floats(name, ours, theirs, epsilon, position)
            else:
                yield _of_codes(name, "codes", ours.astype(np.int64) - np.reshape(theirs, ours.shape), position)


def _of_codes(name: str, tensor: str, differences: Array, position: int) -> Comparison:
    different, largest = int(np.count_nonzero(differences)), int(np.abs(differences).max(initial=0))
    return Comparison(name, tensor, differences.size, different, largest, position)


def _of_floats(name: str, ours: Array, theirs: Array, epsilon: float, position: int) -> Comparison:
    theirs = np.asarray(theirs, np.float64).reshape(ours.shape)
    size = float(np.abs(theirs).max(initial=0, where=np.isfinite(theirs))) or 1.0
    is_off = ~np.isclose(ours, theirs, 0, float_tolerance(epsilon) * size, equal_nan=True)
    with np.errstate(invalid="ignore"):
        shares = np.nan_to_num(np.abs(ours - theirs)[is_off] / size, nan=1.0, posinf=1.0)
    return Comparison(name, "floats", ours.size, int(is_off.sum()), float(shares.max(initial=0)), position)


class _Simulated(NamedTuple):
    """The codes that one node makes, in each layout that the program gives them."""

    position: int
    event: Event
    views: list[Array]

    def pairs_with(self, tensor: RuntimeTensor) -> bool:
        has_scale = math.isclose(unit_of(self.event.output), tensor.scale, rel_tol=_SAME_SCALE)
        return has_scale and tensor.codes.size == self.views[0].size

    def differences(self, tensor: RuntimeTensor) -> Array:
        """In the layout that fits best. A clamp that joined the output stage acts on the runtime's codes too."""
        zero, last = int(self.event.output.zero_point.item()), self.event.args[-1]
        theirs = tensor.codes.astype(np.int64) + (zero - tensor.zero_point)
        candidates = [theirs]
        if isinstance(grid := getattr(last, "grid", last), QuantParams):
            candidates.append(theirs.clip(grid.low, grid.high))
        best = None
        for found in (view - x for view in self.views for each in candidates for x in _layouts(each, view.shape)):
            if not found.any():
                return np.asarray(found)
            best = found if best is None or np.abs(found).sum() < np.abs(best).sum() else best
        return np.asarray(best)


def _layouts(x: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    yield x.reshape(shape)
    x, wanted = x.squeeze(), tuple(n for n in shape if n != 1)
    for axes in list(permutations(range(x.ndim)))[1:] if x.ndim <= _MOST_AXES else ():
        if (turned := x.transpose(axes)).shape == wanted:
            yield turned.reshape(shape)


def _simulated(events: Sequence[Event]) -> list[_Simulated]:
    found: list[_Simulated] = []
    makers: dict[int, _Simulated] = {}
    for position, event in enumerate(events):
        x = event.output
        is_codes = isinstance(x, QTensor) and isinstance(x.format, IntegerFormat) and x.scale.size == 1
        if not is_codes or x.zero_point.size != 1:
            continue
        maker = makers.get(id(event.args[0])) if event.node.place is Place.LAYOUT else None
        if maker is None or maker.views[0].size != x.stored.size or unit_of(maker.event.output) != unit_of(x):
            found.append(maker := _Simulated(position, event, []))
        maker.views.append(
            x.stored + (maker.event.output.zero_point.item() - x.zero_point.astype(np.int64).reshape(()))
        )
        makers[id(x)] = maker
    return found


def _static_codes(events: Sequence[Event], tensors: Sequence[RuntimeTensor]) -> Iterator[Comparison]:
    """Many tensors may share a scale. One that equals a simulated tensor is not held against any other."""
    equalled: set[int] = set()
    unequal: list[tuple[_Simulated, dict[int, Comparison]]] = []
    for ours in _simulated(events):
        name, position = ours.event.node.name, ours.position
        pairs = {number: x for number, x in enumerate(tensors) if ours.pairs_with(x)}
        found = {number: _of_codes(name, "codes", ours.differences(x), position) for number, x in pairs.items()}
        if equal := [number for number, one in found.items() if not one.different]:
            equalled.update(equal)
            yield found[equal[0]]
        elif (
            ours.event.node.op not in MOVES
        ):  # A slice changes no code, so it is just not one of the runtime's tensors.
            unequal.append((ours, found))
    for _, found in unequal:
        if left := [one for number, one in found.items() if number not in equalled]:
            yield min(left, key=lambda one: one.different)


def _float_layers(events: Sequence[Event], layers: Sequence[RuntimeLayer], epsilon: float) -> Iterator[Comparison]:
    """torchao does not hand out its input codes, so they are worked out from the floats that its layer took."""
    makers = {id(event.output): event for event in events}
    on_array = {event.node.name: (i, event) for i, event in enumerate(events) if event.node.place is Place.ARRAY}
    for layer in layers:
        if (name := layer.name or next(iter(on_array), "")) not in on_array:
            continue
        position, event = on_array[name]
        ours, quantizer = event.args[0], makers[id(event.args[0])]
        if isinstance(rule := quantizer.args[1], TorchaoRule) and layer.inputs.size == ours.stored.size:
            theirs = rule.quantize(layer.inputs.reshape(ours.shape), quantizer.args[2] is not None)
            yield _of_codes(name, "input codes", _in_order(ours) - _in_order(theirs), position - 1)
        if isinstance(event.output, np.ndarray) and event.output.size == layer.outputs.size:
            yield _of_floats(name, event.output, layer.outputs, epsilon, position)


def _in_order(x: QTensor) -> Array:
    """Numbers that count a format's values upwards. Small floats have a sign and a magnitude."""
    codes, sign = x.stored.astype(np.int64), 1 << x.format.bits - 1
    return codes if isinstance(x.format, IntegerFormat) else np.where(codes & sign, sign - codes, codes)
