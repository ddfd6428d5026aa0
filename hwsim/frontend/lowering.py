"""Choosing what each operation of the network becomes: integer wherever it can be, and else float."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from hwsim.datapaths.gather import Window
from hwsim.engine.quant_params import QuantParams
from hwsim.formats import IntegerFormat
from hwsim.frontend import imported
from hwsim.frontend import operators as ops
from hwsim.frontend.builder import Builder, Value
from hwsim.frontend.caching import CacheLowering
from hwsim.frontend.capture import unsupported
from hwsim.frontend.fixed_point import lower_integer_kernel
from hwsim.frontend.folding import affine_parts
from hwsim.frontend.integers.lowering import UnitLowering
from hwsim.frontend.integers.tflite import TfliteLowering
from hwsim.frontend.layers import LayerLowering
from hwsim.frontend.network import dtype_name
from hwsim.frontend.operators import arguments, kind
from hwsim.frontend.regions import RegionLowering
from hwsim.graph.nonlinear import MASK_LEVEL
from hwsim.graph.plain import SCALAR
from hwsim.graph.program import Place

_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory", "non_blocking", "memory_format")


class Lowering:
    def __init__(self, builder: Builder, samples: int) -> None:
        self.builder, self.network, self.samples = builder, builder.network, samples
        self.values = builder.values
        self._merged: dict[Node, tuple[Node, torch.Tensor, torch.Tensor]] = {}
        """Multiplications that wait to be done together with the addition after them."""
        self.plan, self.unit, self.cache = builder.plan, UnitLowering(builder), CacheLowering(builder, samples)
        self.regions = RegionLowering(builder)
        self.tflite = TfliteLowering(builder, self._average)

    def run(self) -> None:
        for node in self.network.graph.nodes:
            if node.op != "call_function" or node in self.plan.inner:
                continue
            if "choose_qparams" in kind(node.args[0] if node.target is operator.getitem else node):
                continue  # The layer that follows works the scale out.
            value = (
                self.regions.lower(node) or self.cache.lower(node) or self.tflite.lower(node) or self.unit.lower(node)
            )
            value = value or self._structural(node) or self._in_integers(node)
            self.values[node] = value or self._in_float(node)

    def _emit(self, node: Node, op: str, place: Place, *args: Any, grid: QuantParams | None = None) -> Value:
        label = kind(node).lstrip("_") or op
        return Value(self.builder.emit(op, self.builder.names.within(node, label), place, *args), grid)

    def _derived(self, node: Node, op: str, place: Place, x: Value, *args: Any) -> Value:
        """Emit an operation on x whose result has x's quantization parameters."""
        return replace(x, ref=self._emit(node, op, place, x.ref, *args).ref)

    def _weighted_sum(self, node: Node, terms: list[Value], factors: Any, offset: Any, target: QuantParams) -> Value:
        refs = [x.ref for x in terms]
        return self._emit(node, "weighted_sum", Place.INTEGER, refs, factors, offset, target, grid=target)

    def _structural(self, node: Node) -> Value | None:
        """Layers, shapes, moves and imported quantizers."""
        builder, name = self.builder, kind(node)
        source: Any = node.args[0] if node.args else None
        if name in ops.PRODUCTS:
            return LayerLowering(builder, node, self.samples).lower()
        if not name and getattr(node.target, "__name__", "") in SCALAR:
            return self._emit(node, "scalar", Place.LAYOUT, node.target.__name__, *builder.plain(node.args))  # type: ignore[union-attr]
        if name in ops.SIZES:
            return self._emit(node, "size", Place.LAYOUT, self.values[source].ref, arguments(node).get("dim"))
        if name == "_assert_scalar":
            return self._emit(node, "require", Place.LAYOUT, *builder.plain(node.args[:2]))
        if name in ops.MOVE_NAMES:
            value = self.values.get(source) or Value(builder.plain(source))
            settings = builder.plain(list(arguments(node).values())[1:])
            return self._derived(node, ops.MOVE_NAMES[name], Place.LAYOUT, value, *settings)
        if name == "max_pool2d":
            given, value = arguments(node), self.values[source]
            place = Place.INTEGER if value.grid else Place.FLOAT
            return self._derived(node, "max_pool", place, value, _pool_window(given), given["ceil_mode"])
        if name == "integer_kernel":
            return lower_integer_kernel(builder, node)
        if name == "top_indices":
            value = self.values.get(source) or Value(builder.plain(source))
            place = Place.INTEGER if value.grid else Place.FLOAT if ops.is_float(source) else Place.LAYOUT
            return self._emit(node, "top_indices", place, value.ref, *builder.plain(node.args[1:4]))
        if name == "dequantize_per_tensor" and (self.values[source].is_imported or imported.scale_chooser(node)):
            return self.values[source]
        if name in ops.QUANTIZERS:
            grid = imported.static_grid(self.network, node, builder.spec.inputs.number_format)
            return self.values[source] if grid is None else self._quantized(source, grid)
        return None

    def _quantized(self, source: Node, grid: QuantParams) -> Value:
        own = self.builder.grid_of(source)
        if own is not None and own.lies_within(grid):
            return replace(self.values[source], is_imported=True)
        name = self.builder.names.within(source, "").rstrip(".") or source.name
        return replace(self.builder.on_grid(source, grid, name), is_imported=True)

    def _output_grid(self, node: Node) -> QuantParams | None:
        name, spec = self.builder.named(node, kind(node), kind(node))
        return self.builder.output_grid(node, spec, name)

    def _in_integers(self, node: Node) -> Value | None:
        builder, name = self.builder, kind(node)
        if not ops.is_float(node) or not any(builder.grid_of(x) for x in node.all_input_nodes):
            return None
        if name in ops.AFFINE:
            return self._affine(node) or self._scaled_by_size(node) or self._sum_of_two(node) or self.unit.product(node)
        if name == "neg" and node in self.plan.arithmetic and (target := self._output_grid(node)) is not None:
            return self._weighted_sum(node, [self.values[node.all_input_nodes[0]]], [-1.0], 0.0, target)
        if name == "cat":
            return self._concatenation(node)
        value = self.values.get(node.args[0])  # type: ignore[arg-type]
        if value is None or value.grid is None:
            return None
        if (bounds := ops.clamp_bounds(node)) is not None:
            needs_float = any(self._needs_float(node, bound or 0, value.grid) for bound in bounds)
            if needs_float or not value.grid.meets(*bounds):
                return None
            grid = value.grid.clamped(*bounds)
            if grid == value.grid:  # It has joined an output stage.
                return value
            return self._derived(node, "clamp_codes", Place.INTEGER, replace(value, grid=grid), grid)
        if name == "constant_pad_nd" and arguments(node)["value"] == 0:
            zero = value.grid.zero_point
            grid = replace(value.grid, low=min(value.grid.low, zero), high=max(value.grid.high, zero))
            amounts = builder.plain(node.args[1])
            return self._derived(node, "pad", Place.LAYOUT, replace(value, grid=grid), amounts, zero)
        if name in ops.AVERAGES and (target := self._output_grid(node)) is not None:
            return self._average(node, value.ref, Place.INTEGER, target)
        return None

    def _needs_float(self, node: Node, constant: float, grid: QuantParams) -> bool:
        """Whether a constant is below one step, yet not 0. Such a one keeps a logarithm or a division finite."""
        return 0 < abs(constant) < grid.unit and self.builder.named(node, kind(node))[1].nonlinear.allow_float

    def _affine(self, node: Node) -> Value | None:
        """A tensor of codes times a constant, plus a constant."""
        parts = affine_parts(self.network, node)
        if parts is None or (grid := self.builder.grid_of(parts[0])) is None:
            return None
        x, factor, offset = parts
        if x in self._merged:
            x, factor, offset = (self._merged[x][0], self._merged[x][1] * factor, self._merged[x][2] * factor + offset)
        elif factor.ndim == offset.ndim == 0 and factor > 0 and offset == 0:
            grid = replace(grid, scale=grid.scale * float(factor))
            return self._derived(node, "relabel", Place.LAYOUT, replace(self.values[x], grid=grid), grid)
        target = self._output_grid(node)
        if target is None or (offset.ndim == 0 and self._needs_float(node, float(offset), target)):
            return None
        user = ops.only_consumer(node)
        following = affine_parts(self.network, user) if user and len(node.users) == 1 else None
        if user and following and following[2].ndim and not self.plan.takes(user) and self._output_grid(user):
            self._merged[node] = x, factor, offset
            return self.values[x]
        return self._weighted_sum(node, [self.values[x]], [factor.numpy()], offset.numpy(), target)

    def _scaled_by_size(self, node: Node) -> Value | None:
        """Codes times factors that follow from an image's size, as those of an interpolation do."""
        if kind(node) != "mul" or self.network.other_sizes is None or len(node.all_input_nodes) != 2:
            return None
        factor, x = sorted(node.all_input_nodes, key=self.plan.from_input.__contains__)
        is_known = factor not in self.plan.from_input and factor not in self.network.constants and ops.is_float(factor)
        if not (is_known and self.builder.grid_of(x)) or (target := self._output_grid(node)) is None:
            return None
        return self._weighted_sum(node, [self.values[x]], [self.builder.plain(factor)], 0.0, target)

    def _sum_of_two(self, node: Node) -> Value | None:
        builder, alpha = self.builder, arguments(node).get("alpha")
        terms: Any = node.args[:2]
        is_sum = kind(node) in ("add", "sub") and not isinstance(alpha, Node)
        if not (is_sum and all(self._can_be_codes(x, node) for x in terms) and (target := self._output_grid(node))):
            return None
        name, spec = builder.named(node, kind(node), kind(node))
        if not (isinstance(spec.outputs.number_format, IntegerFormat) or all(map(builder.grid_of, terms))):
            return None
        grids = (builder.grid_of(x) or builder.calibrated(x, spec.outputs, name) for x in terms)
        codes = [builder.on_grid(x, grid, name) for x, grid in zip(terms, grids, strict=True)]
        factors = [1.0, float(alpha if kind(node) == "add" else -alpha)]  # type: ignore[arg-type, operator]
        return self._weighted_sum(node, codes, factors, 0.0, target)

    def _can_be_codes(self, node: Any, user: Node) -> bool:
        """A float tensor may be a mask that calibration never saw. One that also feeds the array is not."""
        if self.builder.grid_of(node):
            return True
        if (seen := self.builder.seen) is None or node not in seen:
            return False
        if user in self.plan.arithmetic:
            may_be_a_mask = node in self.plan.from_input - self.plan.computed and ops.feeds_softmax(user)
            return bool(seen[node].low > MASK_LEVEL) and not may_be_a_mask
        return not self.builder.is_imported and any(kind(other) in ops.PRODUCTS for other in node.users)

    def _concatenation(self, node: Node) -> Value | None:
        builder, axis = self.builder, arguments(node)["dim"]
        parts = _not_empty(node.args[0])
        if not all(self._can_be_codes(x, node) or (ops.is_float(x) and x not in self.plan.from_input) for x in parts):
            return None
        if (target := self._output_grid(node)) is None:
            return None
        refs = [builder.on_grid(x, target, builder.names.within(node, "cat")).ref for x in parts]
        return self._emit(node, "concatenate", Place.LAYOUT, refs, axis, grid=target)

    def _average(self, node: Node, x: Any, place: Place, grid: QuantParams | None) -> Value:
        name, given = kind(node), arguments(node)
        if name == "avg_pool2d":
            settings = (_pool_window(given), given["ceil_mode"], given["count_include_pad"], given["divisor_override"])
            return self._emit(node, "average_pool", place, x, *settings, grid, grid=grid)
        if name in ("mean", "sum"):
            rank = len(ops.shape_of(node.all_input_nodes[0]))
            axes = sorted(axis % rank for axis in given.get("dim") or range(rank)) if rank else []
            keepdim = given.get("keepdim", False)
            return self._emit(node, "reduce_sum", place, x, axes, keepdim, name == "mean", grid, grid=grid)
        size = self.builder.plain(given["output_size"])
        return self._emit(node, "adaptive_average_pool", place, x, size, grid, grid=grid)

    def _in_float(self, node: Node) -> Value:
        builder, name = self.builder, kind(node)
        if name not in ops.KNOWN or not isinstance(node.meta.get("val"), torch.Tensor):
            raise unsupported(node)
        given = {key: value for key, value in arguments(node).items() if key not in _TENSOR_OPTIONS}
        if name == "cat":
            given["tensors"] = _not_empty(given["tensors"])
        args, dtype = builder.plain(list(given.values())), dtype_name(node.meta["val"].dtype)
        is_data = node in self.plan.from_input and node not in self.plan.masks
        computes = is_data and any(map(ops.is_float, [node, *node.all_input_nodes]))
        place = Place.FLOAT if computes and name not in ("cat", "constant_pad_nd", "slice_scatter") else Place.LAYOUT
        if name in ops.AVERAGES:
            return self._average(node, args[0], place, None)
        if name in ops.FUNCTIONS:
            function = "gelu_tanh" if given.get("approximate") == "tanh" else name
            return self._emit(node, "function", place, function, args[0])
        if name in ops.SOFTMAXES:
            return Value(builder.emit("softmax", builder.names.within(node, "softmax"), place, *args[:2]))
        if name == "layer_norm":
            return self._emit(node, "layer_norm", place, args[0], len(args[1]), *args[2:5])
        if name == "pow":
            return self._emit(node, "power", place, *args, dtype)
        if name == "constant_pad_nd":
            return self._emit(node, "pad", place, *args)
        if name in ops.CLAMPS:
            bounds = ops.clamp_bounds(node) or builder.plain([given.get("min"), given.get("max")])
            return self._emit(node, "plain", place, "clamp", dtype, args[0], *bounds)
        if name == "round" and given.get("decimals"):
            raise unsupported(node)
        function = "cast" if name in ("_to_copy", "scalar_tensor") else name
        return self._emit(node, "plain", place, function, dtype, *args)


def _pool_window(given: dict[str, Any]) -> Window:
    size = given["kernel_size"]
    return Window.of(size, given["stride"] or size, given["padding"], given.get("dilation", 1))


def _not_empty(tensors: Any) -> list[Node]:
    """torch.cat passes over tensors of shape (0,), whatever the others' shape."""
    return [x for x in tensors if ops.shape_of(x) != (0,)] or list(tensors)
