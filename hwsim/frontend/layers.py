"""Mapping convolutions and matrix products to the array."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from torch.fx import Node

from hwsim.arith.arrays import Array, locate
from hwsim.arith.mapped import mapped_copy
from hwsim.datapaths import datapath_of
from hwsim.datapaths.gather import Window, convolution_gemm, matmul_gemm
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.runtimes import product_scale
from hwsim.errors import ModelError, OperandError
from hwsim.formats import BlockFormat, FloatFormat, IntegerFormat, QTensor
from hwsim.formats.scaling import Calibration, ScaleRule
from hwsim.frontend import imported, minifloats, schemes
from hwsim.frontend.builder import Builder, OperandRounding, Value, chain
from hwsim.frontend.operators import DEQUANTIZERS, EXAMPLE_ROWS, arguments, is_float, kind, shape_of
from hwsim.frontend.weights import (
    bias_offsets,
    in_array_layout,
    quantize_bias,
    quantize_weights,
    with_quiet_zero_channels,
)
from hwsim.graph.layer import Layer
from hwsim.graph.plain import MOVES
from hwsim.graph.program import Place, Ref
from hwsim.graph.torchao_rule import TorchaoRule
from hwsim.spec import Spec
from hwsim.spec.sections import BiasMethod, Division, Granularity, Tensors, ZeroPoints

_ROWS, _COLUMNS, _WINDOW = (-1,), (-2,), (-3, -2, -1)
# Anything wider is a grid that stands in for a tensor which the model left in float.
_WIDEST_OWN_CODES = 16
Moves = Sequence[tuple[Any, ...]]
"""Operations of `MOVES`, each with its arguments."""
_NO_MOVES: Moves = ()
_TURN: Moves = [("transpose", -1, -2)]


def _apply(moves: Moves, x: Array) -> Array:
    for op, *settings in moves:
        x = MOVES[op](x, *settings)
    return x


class LayerLowering:
    """One layer on its way into the program. `samples` is the batch size of the example."""

    def __init__(self, builder: Builder, node: Node, samples: int) -> None:
        self.builder, self.node, self.samples, self.given = builder, node, samples, arguments(node)
        self.name = builder.names.layers[node]
        self.kind = builder.layer_kind(node)
        self.spec = builder.layer_spec(node)
        self.datapath = datapath_of(self.spec)
        self.constants, self.uses = builder.network.constants, builder.uses.get(node, [node])
        self.a: Any = node.args[0]
        self.b: Any = node.args[1]

    def refuse(self, reason: str) -> ModelError:
        return ModelError(f"layer {self.name} ({self.node.target}) cannot run on the array: {reason}")

    def lower(self) -> Value:
        if not is_float(self.node):
            raise self.refuse("it multiplies integer tensors; convert them to float in the model")
        if self.given.get("bias") is not None and self.given["bias"] not in self.constants:
            raise self.refuse("its bias is computed from the input; add it after the layer")
        if 0 in shape_of(self.a) + shape_of(self.b):
            raise self.refuse("an operand is empty")
        return self._convolution() if self.kind == "conv" else self._product()

    def _convolution(self) -> Value:
        given, dimensions = self.given, len(shape_of(self.b)) - 2
        if self.b not in self.constants or self.a in self.constants:
            raise self.refuse("its filters are computed from the input")
        # conv1d is a conv2d one pixel high, and a lone image is a batch of one.
        added = [-2] * (dimensions == 1) + [0] * (len(shape_of(self.a)) == dimensions + 1)

        def two_sides(value: Any, height: int) -> Any:
            return [height, *np.atleast_1d(value).tolist()] if dimensions == 1 and not isinstance(value, str) else value

        shape = shape_of(self.b) if dimensions == 2 else (*shape_of(self.b)[:2], 1, shape_of(self.b)[2])
        stride, dilation, groups = two_sides(given["stride"], 1), two_sides(given["dilation"], 1), given["groups"]
        window = Window.of(shape[2:], stride, two_sides(given["padding"], 0), dilation)
        moves = [("unsqueeze", axis) for axis in added]
        a, zero, scale = self._activation(self.a, _WINDOW, moves, shape[1] * (groups > 1))
        filters, sum_scale = self._weights([("reshape", shape)], _WINDOW, scale)
        pixels = math.prod(shape_of(self.node)) // shape[0]
        gemm = convolution_gemm(self.spec.convolution, pixels, shape, groups)
        layer = Layer("conv", gemm, self._grid(scale is not None), None, (zero, 0), window, groups)
        return self._emit(a, filters, self._with_bias(layer, sum_scale), [("squeeze", axis) for axis in added])

    def _product(self) -> Value:
        has_bias, turns_b = self.given.get("bias") is not None, kind(self.node) == "linear"
        a_moves, b_moves, after = _NO_MOVES, _NO_MOVES, _NO_MOVES
        if self.a in self.constants:  # W·x is (xᵀ·Wᵀ)ᵀ, which has the weights on the right.
            if has_bias:
                raise self.refuse("its input is constant and its weights are not; add the bias after the layer")
            self.a, self.b = self.b, self.a
            if len(shape_of(self.a)) > 1:
                a_moves, after = _NO_MOVES if turns_b else _TURN, _TURN
            turns_b = True
        if len(shape_of(self.b)) == 1:
            b_moves, after = [("unsqueeze", -1)], [("squeeze", -1)]
        elif turns_b:
            b_moves = _TURN

        a, a_zero, a_scale = self._activation(self.a, _ROWS, a_moves)
        b: Ref | QTensor
        if self.kind == "matmul":
            b, b_zero, b_scale = self._activation(self.b, _COLUMNS, b_moves)
            scale = None if a_scale is None or b_scale is None else self._sum_scale(a_scale, np.array(b_scale))
        else:
            (b, scale), b_zero = self._weights(b_moves, _COLUMNS, a_scale), 0
        a_shape, b_shape = (
            _apply(moves, np.broadcast_to(0, shape_of(x))).shape for x, moves in ((self.a, a_moves), (self.b, b_moves))
        )
        gemm = matmul_gemm((1, *a_shape), b_shape)
        layer = Layer(self.kind, gemm, self._grid(scale is not None), None, (a_zero, b_zero))
        return self._emit(a, b, self._with_bias(layer, scale), after)

    def _grid(self, is_static: bool) -> QuantParams | None:
        """The quantization of the layer's result. Dynamic scales are applied in float, so they give None."""
        return self.builder.output_grid(self.node, self.spec, f"layer {self.name}") if is_static else None

    def _moved(self, ref: Ref, moves: Moves) -> Ref:
        for op, *settings in moves:
            ref = self.builder.emit(op, f"{self.name}.{op}", Place.LAYOUT, ref, *settings)
        return ref

    def _activation(
        self, node: Node, k_axes: tuple[int, ...], moves: Moves, channels: int = 0
    ) -> tuple[Ref, int | None, float | None]:
        """The operand, its zero point and its scale; None for what changes from call to call."""
        builder, port = self.builder, self.spec.inputs
        if (scheme := self.node.meta.get(imported.SCHEME)) and isinstance(scheme.inputs, TorchaoRule):
            own = schemes.input_rule(scheme, self.spec, f"layer {self.name}")
            operands = self._moved(builder.plain(node), moves), own, [-1] if scheme.by_token else None
            codes = builder.emit("quantize_dynamically", f"{self.name}.quantize", Place.FLOAT, *operands)
            return codes, own.zero_point, None
        if (scale := minifloats.own_scale(node, port, f"layer {self.name}")) is not None:
            floats = self._moved(builder.plain(node), moves)
            codes = builder.emit("encode", f"{self.name}.quantize", Place.CONVERSION, floats, port.number_format, scale)
            return codes, 0, scale
        chooser = imported.scale_chooser(node) if kind(node) in DEQUANTIZERS else None
        is_imported = chooser is not None or builder.values[node].is_imported
        if is_imported:
            imported.refuse_groups(port, f"layer {self.name}", "inputs")
        else:
            builder.read[self.node, node] = OperandRounding(port)
        is_encoded = port.block_size or not (isinstance(port.number_format, IntegerFormat) or port.dynamic)
        if is_encoded and not is_imported:
            key = (node, port, k_axes, tuple(moves), channels)
            if key not in builder.operands:
                floats = self._moved(builder.plain(node), moves)
                builder.operands[key] = encoded(builder, floats, node, port, self.name, k_axes[0], channels)
            codes, scale = builder.operands[key]
            size = port.block_size and block_size_within(port.block_size, channels)
            builder.read[self.node, node] = OperandRounding(port, size, scale)
            return codes, 0, scale
        if chooser is None and (builder.values[node].is_imported or not port.dynamic):
            value = builder.operand(node, self.spec, self.name)
            assert value.grid is not None
            return self._moved(value.ref, moves), value.grid.zero_point, value.grid.scale
        if chooser is None:
            rule = ScaleRule(port.number_format, port.rule.symmetric, port.power_of_two, headroom=port.headroom)
        else:
            rule = imported.dynamic_rule(chooser, port, f"layer {self.name}")
        has_zero = isinstance(rule.format, IntegerFormat) and not (rule.symmetric and rule.format.signed)
        if has_zero and self.spec.zero_points is ZeroPoints.UNSUPPORTED:
            raise self.refuse("its dynamic scales need zero points, but zero_points is unsupported")
        axes = list(k_axes) if chooser is None and port.granularity is Granularity.TOKEN else None
        floats = self._moved(builder.plain(node), moves)
        settings = (rule, axes, True) if self.datapath.holds_weights_in_cells else (rule, axes)
        codes = builder.emit("quantize_dynamically", f"{self.name}.quantize", Place.FLOAT, floats, *settings)
        return codes, None if has_zero else 0, None

    def _finite(self, node: Node, what: str) -> Array:
        values: Array = self.constants[node].float().numpy()
        if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
            where = locate(~np.isfinite(values), values, what)
            raise ModelError(f"layer {self.name}: {where} (after folding any BatchNorm)")
        return values

    def _weights(
        self, moves: Moves, k_axes: tuple[int, ...], input_scale: float | None
    ) -> tuple[QTensor, Array | None]:
        """The quantized weights, and the accumulators' scale if that is static."""
        self.builder.input_scales[self.node], stored = input_scale, self.builder.stored_weights
        if self.node is self.uses[0]:
            own = stored[self.node] = copy(self._quantized_weights(moves, k_axes, input_scale))
            if self.builder.is_large:
                own.stored = mapped_copy(own.stored)
        weights = stored[self.uses[0]]
        outer = weights.scale if weights.block is None else weights.tensor_scale
        return weights, None if input_scale is None else self._sum_scale(input_scale, outer.reshape(-1))

    def _quantized_weights(self, moves: Moves, k_axes: tuple[int, ...], input_scale: float | None) -> QTensor:
        network = self.builder.network
        if (chosen := network.chosen_weights.get(self.node)) is not None:
            return in_array_layout(chosen)
        if self.b in network.codes:
            parts = [_apply(moves, part.numpy()) for part in network.codes[self.b]]
            if scheme := self.node.meta.get(imported.SCHEME):
                weights = schemes.kept_weights(scheme, parts, k_axes, self.spec, f"layer {self.name}")
            else:
                weights = imported.imported_weights(parts, k_axes, self.spec, f"layer {self.name}")
            return with_quiet_zero_channels(weights, k_axes) if self.datapath.holds_weights_in_cells else weights
        bias_per_input, biases = None, dict.fromkeys(arguments(use).get("bias") for use in self.uses)
        sizes = [np.abs(self._finite(bias, "bias")) for bias in biases if bias in self.constants]
        if sizes and input_scale is not None and self.datapath.takes_bias:
            channels = (-1, 1, 1, 1) if self.kind == "conv" else (-1,)
            bias_per_input = reduce(np.maximum, sizes).reshape(channels) / input_scale
        floats = _apply(moves, self._finite(self.b, "weight"))
        weights, widened = quantize_weights(floats, k_axes, self.spec, bias_per_input)
        if widened:
            self.builder.notes.append(
                f"{self.name}: {widened} channels have a bias but next to no weights; their weight scale "
                "was widened, or the bias would not fit a register that holds the layer's sums"
            )
        if self.spec.zero_points is ZeroPoints.UNSUPPORTED and weights.zero_point.any():
            raise self.refuse(f"its weights need a zero point in {weights.format}, but zero_points is unsupported")
        return weights

    def _sum_scale(self, left: float, right: Array) -> Array:
        return product_scale(self.spec.requantize.division, left, right)

    def _with_bias(self, layer: Layer, scale: Array | None) -> Layer:
        """`scale` is the accumulators'."""
        if self.given.get("bias") is None:
            return layer
        spec, bias = self.spec, self._finite(self.given["bias"], "bias").reshape(-1)
        shape, is_float_bias = (-1, 1, 1) if self.kind == "conv" else (-1,), spec.bias.method is not BiasMethod.INTEGER
        joins_floats = spec.bias.method is BiasMethod.SCALED or (is_float_bias and layer.grid is None)
        if scale is None or not self.datapath.takes_bias or joins_floats:
            return replace(layer, bias=bias.reshape(shape).copy())
        is_fixed_point = self.datapath.bias_fraction_bits is not None and not is_float_bias
        if is_fixed_point and (steps := self._own_bias_steps(scale)) is not None:
            return replace(layer, bias=self.datapath.quantized_bias(steps).reshape(shape))
        try:
            if is_float_bias:
                return replace(layer, offsets=bias_offsets(bias, scale, spec, self._is_per_channel).reshape(shape))
            held = quantize_bias(bias, scale, spec)
        except OperandError as error:
            raise self.refuse(str(error)) from error
        return replace(layer, bias=held.reshape(shape), bias_error=self._bias_error(bias, held, scale, layer.grid))

    def _own_bias_steps(self, scale: Array) -> Array | None:
        """The codes of a bias that came quantized at the accumulators' scale. float32 cannot hold all their bits."""
        if (parts := self.builder.network.codes.get(self.given["bias"])) is None:
            return None
        codes, own, zero = (part.double().numpy().reshape(-1) for part in parts)
        return codes - zero if np.allclose(own, scale, rtol=2.0**-22, atol=0) else None

    def _bias_error(self, bias: Array, held: Array, scale: Array, grid: QuantParams | None) -> float:
        """The bias's mean rounding error in output steps. 0 unless an imported model's own codes could differ by it."""
        spec = self.spec
        if not self.builder.is_imported or grid is None or grid.format.bits > _WIDEST_OWN_CODES:
            return 0.0
        if held.dtype != np.int64 or spec.requantize.division is not Division.FLOAT64:
            return 0.0
        errors = np.ldexp(held.astype(np.float64), -spec.fraction_bits.bias) * scale - bias
        return float(np.abs(errors).mean() / grid.unit)

    @property
    def _is_per_channel(self) -> bool:
        """Whether the model or the spec declares per-channel scales, even if all channels have the same one."""
        if (parts := self.builder.network.codes.get(self.b)) is not None:
            # A folded constant keeps the name of the operation that made it.
            return self.b.name.startswith("dequantize_per_channel") or bool(parts[1].min() < parts[1].max())
        return self.kind != "matmul" and self.spec.weights.granularity is Granularity.CHANNEL

    def _for_one_sample(self, layer: Layer) -> Layer:
        """`layer.gemm` comes as the product of the whole example."""
        is_convolution = self.kind == "conv"
        if (opener := self.builder.experts.get(self.node)) is not None:
            rows = opener.meta["share"] * math.prod(shape_of(opener.all_input_nodes[0])) / self.samples
            one_row, whole = layer.gemm.per_sample(EXAMPLE_ROWS, is_convolution), max(round(rows), 1)
            return replace(layer, gemm=one_row._replace(m=one_row.m * whole), runs=rows / whole)
        loop: Any = self.builder.loops.get(self.node)
        turns = shape_of(loop.args[0])[loop.args[1]] if loop else 1
        return replace(layer, gemm=layer.gemm.per_sample(self.samples, is_convolution), runs=turns)

    def _emit(self, a: Ref, b: Ref | QTensor, layer: Layer, moves: Moves) -> Value:
        layer = self._for_one_sample(layer)
        if self.node is not self.uses[0]:
            layer = replace(layer, weights_of=self.builder.names.layers[self.uses[0]])
        ref = self.builder.emit("layer", self.name, Place.ARRAY, a, b, layer)
        self.builder.origins[self.name] = self.node
        if layer.grid is None:
            ref = rounded_outputs(self.builder, ref, self.node, self.spec, self.name)
        return Value(self._moved(ref, moves), layer.grid)


def encoded(
    builder: Builder, floats: Ref, node: Node, port: Tensors, name: str, axis: int = -1, channels: int = 0
) -> tuple[Ref, float | None]:
    """The codes, and the static scale that is left for after the sum; None if that changes from call to call.

    `node` is what calibration saw. Blocks run along `axis`, and do not span groups of so many `channels`.
    """
    fmt, size, what = port.number_format, getattr(port, "block_size", None), f"{name}.quantize"
    headroom = port.headroom
    if size is None and isinstance(fmt, BlockFormat):
        size = fmt.block_size
    if size is None:
        scale = builder.scaling(node, port, name)[0]
        return builder.emit("encode", what, Place.CONVERSION, floats, fmt, scale), scale

    outer: float | None = 1.0
    if isinstance(fmt, BlockFormat) and fmt.tensor_scale is not None:
        outer = None
        if not getattr(port, "dynamic", False):
            seen = builder.distribution(node, name)
            outer = fmt.tensor_scale_for(np.asarray(headroom * float(max(-seen.low, seen.high)))).item()
    size = block_size_within(size, channels)
    rule = replace(port.rule, calibration=Calibration.MINMAX)
    return builder.emit("encode_blocks", what, Place.CONVERSION, floats, rule, axis, size, outer), outer


def block_size_within(size: int, channels: int) -> int:
    """Blocks do not span a convolution's groups."""
    if channels <= 1 or channels % size == 0:
        return size
    common = math.gcd(size, channels)
    return common if common > 1 else max(n for n in range(1, min(size, channels) + 1) if channels % n == 0)


def rounded_outputs(builder: Builder, floats: Ref, node: Node, spec: Spec, name: str) -> Ref:
    """A layer's float results in `outputs.format`, unless they go straight back into the array."""
    fmt, end = spec.outputs.number_format, [*chain(node)][-1]
    holds_float32 = isinstance(fmt, FloatFormat) and fmt == FloatFormat(8, 23)
    if isinstance(fmt, IntegerFormat) or holds_float32 or builder.only_port(end) is not None:
        return floats
    codes, _ = encoded(builder, floats, end, spec.outputs, f"{name}.outputs")
    return builder.emit("decode", f"{name}.outputs.dequantize", Place.CONVERSION, codes)
