"""Turning a plan's operations into steps of the program."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.engine.nonlinear.settings import INPUT_BITS, inputs_of, table_activation
from hwsim.engine.nonlinear.units import Unit
from hwsim.engine.quant_params import QuantParams
from hwsim.errors import ModelError
from hwsim.formats import IntegerFormat
from hwsim.frontend.builder import Builder, Value, chain
from hwsim.frontend.integers.patterns import Masking, NormPattern, Pointwise
from hwsim.frontend.integers.plan import EXTREMES
from hwsim.frontend.operators import MOVE_NAMES, arguments, feeds_softmax, is_float, kind
from hwsim.graph.nonlinear import MASK_LEVEL
from hwsim.graph.program import Place
from hwsim.spec import Spec
from hwsim.spec.base import BoundName
from hwsim.spec.sections import Approximation

_SCORES = IntegerFormat(INPUT_BITS)
_PRODUCT_BITS = 31
_NOTABLE_ERROR = 0.02
# A score this far below another has an exponential of 0 in any unit.
_VANISHING = 24


class UnitLowering:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.plan = builder, builder.plan

    def lower(self, node: Node) -> Value | None:
        """Lower a node that the non-linear unit takes. Return None for any other."""
        plan = self.plan
        if isinstance(function := plan.functions.get(node), NormPattern):
            return self._norm(node, function)
        if function is not None:
            return self._pointwise(node, function)
        if node in plan.softmaxes:
            return self._softmax(node)
        if node in plan.maskings:
            return self._masking(node, plan.maskings[node])
        if node in plan.arithmetic and any(map(self.builder.grid_of, node.all_input_nodes)):
            return self._selection(node)
        if node in plan.tables:
            name, spec = self.builder.named(node, kind(node))
            table = self._operand(node.all_input_nodes[0], name, spec)
            settings = self.builder.plain(list(arguments(node).values())[1:])
            ref = self.builder.emit(MOVE_NAMES[kind(node)], name, Place.LAYOUT, table.ref, *settings)
            return replace(table, ref=ref)
        return None

    def product(self, node: Node) -> Value | None:
        """Lower the elementwise product of two tensors, at least one of which is codes already."""
        terms: Any = node.args[:2]
        if node not in self.plan.arithmetic or kind(node) != "mul" or not all(_is_tensor(x) for x in terms):
            return None
        name, spec = self.builder.named(node, "mul")
        x, y = (self._operand(term, name, spec, _PRODUCT_BITS).ref for term in terms)
        return self._emit("multiply", name, x, y, grid=self._target(node, name, spec))

    def _selection(self, node: Node) -> Value | None:
        builder, function = self.builder, kind(node)
        (name, spec), args = self.builder.named(node, function), list[Any](arguments(node).values())
        if function in EXTREMES:
            x = builder.values[args[0]]
            ref = builder.emit("extreme", name, Place.INTEGER, x.ref, function, *builder.plain(args[1:]))
            return replace(x, ref=ref) if is_float(node) else Value(ref)
        if function not in ("where", "maximum", "minimum") or feeds_softmax(node):
            return None
        target, sides = self._target(node, name, spec), args[-2:]
        if not all(is_float(x) or not isinstance(x, Node) for x in sides):
            return None
        on_target = [
            builder.on_grid(x, target, name).ref if isinstance(x, Node) else builder.constant(np.array(x), target)
            for x in sides
        ]
        if function == "where":
            return self._emit("select_codes", name, builder.plain(args[0]), *on_target, grid=target)
        return self._emit("choose", name, function, *on_target, grid=target)

    def _emit(self, op: str, name: str, *args: Any, grid: QuantParams) -> Value:
        return Value(self.builder.emit(op, name, Place.INTEGER, *args, grid), grid)

    def _operand(self, node: Node, name: str, spec: Spec, most_bits: int = 32) -> Value:
        """A tensor as codes of at most `most_bits` bits."""
        own, outputs = self.builder.grid_of(node), spec.outputs
        if not is_float(node):
            grid = QuantParams.whole(IntegerFormat(most_bits), 1)
            return Value(self.builder.emit("whole_numbers", name, Place.LAYOUT, self.builder.plain(node), grid), grid)
        if own is not None and own.format.bits <= most_bits:
            return self.builder.values[node]
        if own is not None or outputs.number_format.bits > most_bits:
            outputs = outputs.model_copy(update={"format": BoundName(IntegerFormat(most_bits))})
        return self.builder.on_grid(node, self.builder.calibrated(node, outputs, f"the input of {name}"), name)

    def _target(self, node: Node, name: str, spec: Spec) -> QuantParams:
        grid = self.builder.output_grid(node, spec, name)
        return grid or self.builder.calibrated([*chain(node)][-1], spec.outputs, name)

    def _norm(self, node: Node, norm: NormPattern) -> Value:
        name, spec = self.builder.named(node, norm.label)
        if not (norm.weight.isfinite().all() and norm.bias.isfinite().all()):
            raise ModelError(f"{name} has a weight or a bias that is not finite")
        parts = (part.float().numpy().copy() for part in (norm.weight, norm.bias))
        x, target = self._operand(norm.source, name, spec).ref, self._target(node, name, spec)
        return self._emit("integer_norm", name, x, norm.axes, norm.subtracts_mean, *parts, norm.epsilon, grid=target)

    def _pointwise(self, node: Node, function: Pointwise) -> Value:
        name, spec = self.builder.named(node, function.label)
        x, target = self._operand(function.source, name, spec, INPUT_BITS), self._target(node, name, spec)
        if known := function.named():
            return self._emit("activate", name, x.ref, *known, grid=target)
        if spec.nonlinear.method is not Approximation.TABLE:
            self.builder.notes.append(f"{name}: {spec.nonlinear.method} has no form of this function, so it is a table")
        assert x.grid is not None
        exact = function(torch.from_numpy(inputs_of(x.grid) * x.grid.unit).float()).numpy()
        defined = np.flatnonzero(~np.isnan(exact))
        if not len(defined):
            raise ModelError(f"{name} is NaN for every input")
        # Outside its domain, as for the root of a negative number, it keeps the value at the domain's edge.
        edges = defined[np.searchsorted(defined, np.arange(len(exact))).clip(max=len(defined) - 1)]
        self._note_coarse_table(name, spec, exact[edges], x.grid, target)
        return self._emit("look_up", name, x.ref, exact[edges], grid=target)

    def _note_coarse_table(self, name: str, spec: Spec, exact: Array, source: QuantParams, target: QuantParams) -> None:
        """Add a note if the table is far off, as evenly spaced entries are at a pole or a step."""
        codes = np.arange(source.low, source.high + 1)
        unit = Unit(table_activation(spec.nonlinear, exact, source, target), source, target)
        found = unit(codes.astype(source.dtype))[0]
        steps = exact[codes - source.format.low] / np.float64(target.unit)
        wanted = np.clip(steps + target.zero_point, target.low, target.high)
        if (error := np.abs(found - wanted).max()) > max(_NOTABLE_ERROR * np.ptp(wanted), 1):
            self.builder.notes.append(
                f"{name}: its table is off by up to {error * target.unit:.3g}, in a range of "
                f"{np.ptp(wanted) * target.unit:.3g}; raise nonlinear.entries"
            )

    def _softmax(self, node: Node) -> Value:
        name, spec = self.builder.named(node, "softmax")
        x, target = self._operand(node.all_input_nodes[0], name, spec, INPUT_BITS), self._target(node, name, spec)
        return self._emit("integer_softmax", name, x.ref, node.args[1], x.has_mask, grid=target)

    def _masking(self, node: Node, masking: Masking) -> Value:
        builder, (name, spec) = self.builder, self.builder.named(node, "mask")
        if masking.other is None:
            return builder.values[masking.scores]
        x = self._operand(masking.scores, name, spec, INPUT_BITS)
        other: Any = masking.other
        if other in self.plan.computed:
            other = self._operand(other, name, spec).ref
        else:
            other = builder.plain(other) if isinstance(other, Node) else np.array(other, np.float32)
        assert x.grid is not None
        own = max(x.grid.high - x.grid.zero_point, x.grid.zero_point - x.grid.low - 1)
        if masking.kept_if is not None and own <= _SCORES.high:
            grid = _scores(x.grid.unit)
            value = self._emit("mask_scores", name, x.ref, other, masking.kept_if, x.has_mask, grid=grid)
            return replace(value, has_mask=True)
        if masking.kept_if is not None:
            fills = (0.0, -np.inf) if masking.kept_if else (-np.inf, 0.0)
            other = builder.emit("plain", f"{name}.where", Place.LAYOUT, "where", "float32", other, *fills)
        reach = 2 * own * x.grid.unit  # Without calibration, there is room for a bias as large as the scores.
        if builder.seen is not None:
            reach = max(reach / 2, builder.seen[node].extent(MASK_LEVEL / 2) * spec.outputs.headroom)
        if masking.other in self.plan.masks:  # Calibration may never have seen it mask anything.
            reach = max(reach, own * x.grid.unit + _VANISHING)
        grid = _scores(float(np.float32(reach / _SCORES.high)))
        return replace(self._emit("add_to_scores", name, x.ref, other, x.has_mask, grid=grid), has_mask=True)


def _is_tensor(x: Any) -> bool:
    return isinstance(x, Node) and isinstance(x.meta.get("val"), torch.Tensor)


def _scores(unit: float) -> QuantParams:
    """The quantization of masked scores. The format's lowest code is kept for −∞."""
    return QuantParams(_SCORES, unit, 0, -_SCORES.high, _SCORES.high)
