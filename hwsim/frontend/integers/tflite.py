"""Lowering to TFLite's operators, where the spec's keys ask for them and the operands are codes of up to 16 bits."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from hwsim.engine.quant_params import QuantParams
from hwsim.engine.tflite import settings
from hwsim.errors import ModelError
from hwsim.formats import IntegerFormat
from hwsim.frontend import imported
from hwsim.frontend.builder import Builder, Value
from hwsim.frontend.integers.tflite_patterns import OTHER, Pattern
from hwsim.frontend.operators import AVERAGES, arguments, is_float, kind
from hwsim.graph.program import Place
from hwsim.spec import Spec
from hwsim.spec.sections import Approximation, Average, Multiply, Rescale, Sum

# A converter makes these of several steps of a float model, such as a norm's, which hwsim keeps together in float.
_ONLY_IF_QUANTIZED = (OTHER, "exp", "log", "rsqrt", "abs", "squared_difference")
_WITH_FIXED_TARGET = ("softmax", "sigmoid", "tanh")
# LiteRT takes a scale this near to the prescribed one.
_NEAR = 1e-3


class TfliteLowering:
    def __init__(self, builder: Builder, average: Callable[[Node, Any, Place, QuantParams], Value]) -> None:
        self.builder, self.network, self.average = builder, builder.network, average

    def lower(self, node: Node) -> Value | None:
        """Return None for a node that is no operator of TFLite's here."""
        if not (is_float(node) or node in self.builder.plan.tflite):
            return None
        if (pattern := self.builder.plan.tflite.get(node)) is not None:
            return self._pattern(node, pattern)
        if kind(node) == "resize_bilinear":
            return self._resize(node)
        if kind(node) in ("add", "sub", "mul"):
            return self._arithmetic(node)
        if kind(node) in AVERAGES:
            return self._pool(node)
        return self._concatenation(node) if kind(node) == "cat" and self.builder.is_imported else None

    def _emit(self, op: str, name: str, *args: Any, grid: QuantParams) -> Value:
        return Value(self.builder.emit(op, name, Place.INTEGER, *args, grid), grid)

    def _grid(self, node: Any) -> QuantParams | None:
        """The quantization of a tensor of codes, or of a constant that came quantized with one scale."""
        grid = self.builder.grid_of(node)
        if isinstance(node, Node) and node in self.network.codes:
            codes, scales, zeros = self.network.codes[node]
            if not codes.is_floating_point() and scales.unique().numel() == zeros.unique().numel() == 1:
                grid = QuantParams.whole(imported.format_of(codes.dtype), float(scales.max()), int(zeros.max()))
        return grid if grid is not None and grid.format.bits <= settings.WIDE_BITS else None

    def _codes(self, node: Node) -> Any:
        if node in self.network.codes and (grid := self._grid(node)):
            return grid.tensor(self.network.codes[node][0].numpy().astype(grid.dtype))
        return self.builder.values[node].ref

    def _target(self, node: Node, name: str, spec: Spec) -> QuantParams | None:
        grid = self.builder.output_grid(node, spec, name)
        return grid if grid is not None and grid.format.bits <= settings.WIDE_BITS else None

    def _relabelled(self, x: Value, grid: QuantParams | None, name: str) -> Value:
        if grid is None or grid == x.grid:
            return x
        return replace(x, ref=self.builder.emit("relabel", f"{name}.relabel", Place.LAYOUT, x.ref, grid), grid=grid)

    def _as_stated(self, node: Node, name: str) -> Value:
        """Codes in the model's own integer type, for the operators whose results depend on it."""
        x, dtype = self.builder.values[node], imported.stated_type(node)
        return (
            self._relabelled(x, imported.refitted(x.grid, imported.format_of(dtype)), name) if x.grid and dtype else x
        )

    def _arithmetic(self, node: Node) -> Value | None:
        """A product of two tensors, or a sum with a quantized constant. Other sums are lowered as on any chip."""
        terms: Any = node.args[:2]
        if not all(map(self._grid, terms)) or arguments(node).get("alpha", 1) != 1:
            return None
        name, spec = self.builder.named(node, kind(node))
        if kind(node) == "mul":
            is_taken = spec.elementwise.multiply is Multiply.TFLITE or spec.nonlinear.method is Approximation.TFLITE
            is_taken &= self.builder.is_imported or terms[0] is not terms[1]  # A float model squares for a variance.
        else:
            is_taken = spec.elementwise.add is Sum.TFLITE and any(x in self.network.codes for x in terms)
        if not is_taken or (target := self._target(node, name, spec)) is None:
            return None
        codes = [*map(self._codes, terms)]
        if kind(node) == "mul":
            return self._emit("multiply", name, *codes, grid=target)
        return self._emit("weighted_sum", name, codes, [1.0, 1.0 if kind(node) == "add" else -1.0], 0.0, grid=target)

    def _pool(self, node: Node) -> Value | None:
        """TFLite's pool keeps its input's quantization."""
        source, (name, spec) = node.all_input_nodes[0], self.builder.named(node, kind(node).lstrip("_"))
        method = spec.elementwise.window_average if kind(node) == "avg_pool2d" else spec.elementwise.average
        if method is not Average.TFLITE_POOL or (own := self.builder.grid_of(source)) is None:
            return None
        keeps_range = kind(node) != "sum" and not arguments(node).get("divisor_override")
        if keeps_range and not self.builder.is_imported:
            target = replace(own, low=min(own.low, own.zero_point), high=max(own.high, own.zero_point))
        elif (target := self.builder.output_grid(node, spec, name)) is None:  # type: ignore[assignment]
            return None
        return self.average(node, self._as_stated(source, name).ref, Place.INTEGER, target)

    def _resize(self, node: Node) -> Value:
        source, name = node.all_input_nodes[0], self.builder.names.within(node, kind(node))
        if self.builder.grid_of(source) is None:
            raise ModelError(f"{name} takes codes, and its input has no static quantizer")
        x = self._as_stated(source, name)
        ref = self.builder.emit("tflite_resize", name, Place.INTEGER, x.ref, *self.builder.plain(node.args[1:]))
        return self._relabelled(replace(x, ref=ref), self.builder.grid_of(source), name)

    def _concatenation(self, node: Node) -> Value | None:
        """uint8 tensors are rescaled as they are joined. Signed ones have a rescaling of their own before that."""
        parts, (name, spec) = arguments(node)["tensors"], self.builder.named(node, "cat")
        are_unsigned = all(self.builder.grid_of(x) and imported.stated_type(x) is torch.uint8 for x in parts)
        if spec.elementwise.rescale is not Rescale.TFLITE or not are_unsigned:
            return None
        if (target := self._target(node, name, spec)) is None:
            return None

        def rescaled(part: Node) -> Value:
            own = self.builder.grid_of(part)
            if own and (own.unit, own.zero_point) == (target.unit, target.zero_point):
                return self.builder.on_grid(part, target, name)
            codes = self._as_stated(part, name).ref
            return self._emit("tflite_rescale", f"{name}.rescale", codes, grid=target)

        refs = [rescaled(part).ref for part in parts]
        return Value(self.builder.emit("concatenate", name, Place.LAYOUT, refs, arguments(node)["dim"]), target)

    def _pattern(self, node: Node, pattern: Pattern) -> Value | None:
        builder, x, last = self.builder, pattern.sources[0], pattern.nodes[-1]
        if (pattern.name in _ONLY_IF_QUANTIZED and not builder.is_imported) or (source := self._grid(x)) is None:
            return None
        is_float_slope = pattern.name == "prelu" and pattern.sources[1] not in self.network.codes
        if not (is_float_slope or all(map(self._grid, pattern.sources))):
            return None
        name, spec = builder.named(last, pattern.name)
        if (target := self._pattern_target(pattern, source, name, spec)) is None:
            return None
        if node is not last:
            return next(builder.values[one] for one in pattern.sources if one in builder.values)  # Nothing reads it.
        if pattern.name == "softmax":
            return self._emit("tflite_softmax", name, self._codes(x), last.args[1], grid=target)
        if pattern.function is not None:
            return self._function(pattern, name, source, target)
        other = pattern.sources[1]
        if is_float_slope:
            second = builder.constant(builder.plain(other), builder.calibrated(other, spec.outputs, name))
        else:
            second = self._codes(other)
        return self._emit("tflite_binary", name, self._codes(x), second, pattern.name, grid=target)

    def _pattern_target(self, pattern: Pattern, source: QuantParams, name: str, spec: Spec) -> QuantParams | None:
        if not isinstance(spec.outputs.number_format, IntegerFormat) and not self.builder.is_imported:
            return None
        if pattern.name not in _WITH_FIXED_TARGET:
            return self._target(pattern.nodes[-1], name, spec)
        fixed = settings.fixed_target(pattern.name, source)
        if not self.builder.is_imported:
            return fixed
        if (own := self._target(pattern.nodes[-1], name, spec)) is None:
            return None
        if settings.is_wide(source):
            return own if math.isclose(own.unit, fixed.unit, rel_tol=_NEAR) else fixed
        is_share = math.isclose(math.ldexp(own.unit, own.format.bits), 1, rel_tol=_NEAR)
        return own if is_share or pattern.name != "softmax" else fixed

    def _function(self, pattern: Pattern, name: str, source: QuantParams, target: QuantParams) -> Value:
        x = self._codes(pattern.sources[0])
        if pattern.name == "silu":  # TFLite has no such operator, and its converters write these two.
            fixed = settings.fixed_target("sigmoid", source)
            gate = self._emit("tflite_function", f"{name}.sigmoid", x, "sigmoid", 0.0, grid=fixed)
            return self._emit("multiply", name, x, gate.ref, grid=target)
        if settings.has_kernel(pattern.name, source):
            return self._emit("tflite_function", name, x, pattern.name, pattern.slope, grid=target)
        assert pattern.function is not None
        exact = pattern.function(torch.from_numpy(settings.table_inputs(source))).numpy()
        # Outside its domain, as for the logarithm of a negative number, a function gives the lowest code.
        return self._emit("tflite_table", name, x, np.where(np.isnan(exact), -np.inf, exact), grid=target)
