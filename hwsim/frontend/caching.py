"""Giving a language model's program its cache: keys and values, and the states of state-space layers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch.fx import Node

from hwsim.arith.arrays import Array, integer_dtype
from hwsim.formats import BlockFormat, IntegerFormat
from hwsim.formats.scaling import Calibration
from hwsim.formats.spans import is_cast
from hwsim.frontend.builder import Builder, OperandRounding, Value
from hwsim.frontend.layers import LayerLowering, Moves, encoded
from hwsim.frontend.operators import kind, shape_of
from hwsim.frontend.roles import Role, role_of
from hwsim.graph.cache import PARTS
from hwsim.graph.program import Axis, Input, Place, Program, Ref, map_leaves
from hwsim.spec.sections import Granularity, Inputs

_BATCH, _PAST = Axis("batch", 1, None), Axis("past", 0, None)
_FLOAT_BITS = 32
_FIRST_KEYS = Ref(-1 << 32)
"""Stands for the input with the first layer's keys, whose tokens are its last axis."""
_KEYS, _CROSS = (Role.SCORES, Role.CROSS_SCORES), (Role.CROSS_SCORES, Role.CROSS_CONTEXT)
_Operand = tuple[Ref, int | None, float | None]


class CacheLowering:
    """The inputs and outputs that the float network lacks. Until `added_to`, those inputs are numbered below 0."""

    def __init__(self, builder: Builder, samples: int) -> None:
        self.builder, self.samples = builder, samples
        self.inputs = [Input("logits_to_keep", "int64", (), False)]
        self.outputs: list[Ref] = []
        self.values = self.bits = 0
        """The size of one token in the cache."""
        self.cross_bits = self.state_bits = 0
        """The size of one of the encoder's tokens in cross-attention's cache, and of all states."""
        self._lengths: dict[str, Ref] = {}

    def lower(self, node: Node) -> Value | None:
        """Lower a scan, or a node that has a role. Return None for any other."""
        role = role_of(node)
        if kind(node) == "linear_scan":
            return self._scan(node)
        if role is None:
            return None
        if role in (Role.SCORES, Role.CONTEXT, *_CROSS):
            return _CachedProduct(self, node).lower()
        if role is Role.HISTORY:
            return self._with_history(node)
        if role is Role.CACHED_TOKENS:
            return Value(self._past)
        if role is Role.WANTED:
            ends: tuple[Any, Ref] = self._length("scalar", "first_wanted", "sub", self._new, Ref(-1)), self._new
        else:
            total = self._length("scalar", "tokens", "add", self._new, self._past)
            ends = self._past if role is Role.POSITIONS else 0, total
        return Value(self._host("plain", role.value, "arange", "int64", *ends))

    def _host(self, op: str, name: str, *args: Any) -> Ref:
        return self.builder.emit(op, name, Place.LAYOUT, *args)

    def _length(self, op: str, name: str, *args: Any) -> Ref:
        if name not in self._lengths:
            self._lengths[name] = self._host(op, name, *args)
        return self._lengths[name]

    @property
    def _new(self) -> Ref:
        return self._length("size", "new_tokens", Ref(len(self.builder.network.inputs) - 1), 1)

    @property
    def _past(self) -> Ref:
        return self._length("size", "cached_tokens", _FIRST_KEYS, -1)

    def _state(self, name: str, dtype: str, shape: tuple[int, ...], bits: int) -> Ref:
        """An input of a fixed size, which is all zeros before the first token."""
        self.inputs.append(Input(name, dtype, (_BATCH, *shape), True))
        self.state_bits += math.prod(shape) * bits
        return Ref(-len(self.inputs))

    def _scan(self, node: Node) -> Value:
        builder, name = self.builder, self.builder.names.within(node, "scan")
        decay, added = builder.plain(node.args)
        if role_of(node) is not Role.STATE:
            return Value(builder.emit("linear_scan", name, Place.FLOAT, decay, added, None))
        state = self._state(f"{name}.state", "float32", (1, *shape_of(node)[2:]), _FLOAT_BITS)
        states = builder.emit("linear_scan", name, Place.FLOAT, decay, added, state)
        self.outputs.append(self._host("index_select", f"{name}.state", states, 1, np.array([-1])))
        return Value(states)

    def _with_history(self, node: Node) -> Value:
        """The node pads a convolution's input with zeros. Codes stay codes if 0 is among them."""
        builder, name, x = self.builder, self.builder.names.within(node, "history"), node.all_input_nodes[0]
        grid, reach = builder.grid_of(x), shape_of(node)[-1] - shape_of(x)[-1]
        if grid is not None and grid.low <= grid.zero_point <= grid.high:
            new, dtype, bits = builder.values[x], "int64", grid.format.bits
        else:
            new, dtype, bits = Value(builder.plain(x)), "float32", _FLOAT_BITS
        whole = self._host("with_history", name, new.ref, self._state(name, dtype, (shape_of(x)[1], reach), bits))
        self.outputs.append(self._host("last_inputs", f"{name}.last", whole, reach))
        return replace(new, ref=whole)

    def extended(self, new: Ref, name: str, axis: int, parts: list[tuple[Any, list[int]]], is_coded: bool) -> Ref:
        """Append new tokens to a cached tensor. `parts` has the type and shape of its codes, scales and zero points."""
        past = []
        for part, (dtype, shape) in zip(PARTS, parts, strict=False):
            lengths = (_PAST if i == axis else n for i, n in enumerate(shape[1:], 1 - len(shape)))
            self.inputs.append(Input(f"{name}.{part}", np.dtype(dtype).name, (_BATCH, *lengths), True))
            past.append(Ref(-len(self.inputs)))
        whole = self._host("extend_cache", name, new, past, axis)
        for part in PARTS[: len(parts)]:
            self.outputs.append(self._host("cache_part", f"{name}.{part}", whole, part) if is_coded else whole)
        return whole

    def added_to(self, program: Program) -> Program:
        if not self.outputs:
            return program
        own, keys = len(program.inputs), next((i for i, x in enumerate(self.inputs) if _PAST in x.shape), 0)

        def renumbered(leaf: Any) -> Any:
            leaf = Ref(-1 - keys) if leaf is _FIRST_KEYS else leaf
            if not isinstance(leaf, Ref) or 0 <= leaf.index < own:
                return leaf
            return Ref(own - 1 - leaf.index if leaf.index < 0 else leaf.index + len(self.inputs))

        return replace(
            program,
            inputs=(*program.inputs, *self.inputs),
            nodes=tuple(replace(node, args=map_leaves(renumbered, node.args)) for node in program.nodes),
            outputs=map_leaves(renumbered, (*program.outputs, *self.outputs)),
            output_axes=(*program.output_axes, *(0 for _ in self.outputs)),
            notes=(*program.notes, *self._notes()),
            metadata=program.metadata | {"cache_bits": self.bits, "state_bits": self.state_bits},
        )

    def _notes(self) -> Iterator[str]:
        if self.state_bits:
            yield f"the states of the state-space layers hold {self.state_bits:,} bits, for any number of tokens"
        if self.cross_bits:
            yield f"cross-attention's cache holds {self.cross_bits:,} bits for each of the encoder's positions"
        if self.values:
            each = self.bits / self.values
            yield f"the KV cache holds {self.bits:,} bits a token, {each:.4g} a value with its scales"


class _CachedProduct(LayerLowering):
    """One of attention's products. Where a token's codes do not depend on other tokens, the cache holds the codes."""

    def __init__(self, cache: CacheLowering, node: Node) -> None:
        super().__init__(cache.builder, node, cache.samples)
        self.cache, self.takes_keys, self.is_cross = cache, role_of(node) in _KEYS, role_of(node) in _CROSS
        self.token_axis, self.head_axis = (-1, -2) if self.takes_keys else (-2, -1)
        self.shape = list(shape_of(self.b))
        self.width, self.cache_name = self.shape[self.head_axis], f"{self.name}.cache"

    def _activation(self, node: Node, k_axes: tuple[int, ...], moves: Moves, channels: int = 0) -> _Operand:
        if node is not self.b:
            return super()._activation(node, k_axes, moves, channels)
        own = self.spec
        if own.cache.static_values and not self.takes_keys and not own.inputs.block_size:
            static = own.inputs.model_copy(update={"dynamic": False, "granularity": Granularity.TENSOR})
            self.spec = own.model_copy(update={"inputs": static})
        operand = self._cached(node, k_axes, moves)
        self.spec = own
        return operand

    def _cached(self, node: Node, k_axes: tuple[int, ...], moves: Moves) -> _Operand:
        builder, port, stored = self.builder, self.spec.inputs, self._stored_port()
        held: Inputs | None
        operand: _Operand
        # Only this product reads the node, so its value can be replaced.
        if stored is not None:
            builder.values[node] = self._through(stored)
        grid = builder.grid_of(node)
        if self.is_cross:  # They are computed once, so the cache holds what the array takes.
            self.cache.cross_bits += self.shape[1] * self._bits_of_a_head(stored or port)
            return super()._activation(node, k_axes, moves)
        if stored and grid and grid.format == port.number_format and not port.block_size:
            held, operand = stored, (self._extend_codes(builder.values[node].ref, stored), grid.zero_point, grid.scale)
        elif self._is_by_token(port):
            new, zero, scale = super()._activation(node, k_axes, moves)
            held, operand = stored or port, (self._extend_codes(new, port), zero, scale)
        else:
            parts = [(np.float32, self.shape)]
            whole = self.cache.extended(builder.plain(node), self.cache_name, self.token_axis, parts, False)
            builder.values[node] = Value(whole)
            held, operand = stored, super()._activation(node, k_axes, moves)
        self.cache.values += self.shape[1] * self.width
        self.cache.bits += self.shape[1] * self._bits_of_a_head(held)
        return operand

    def _stored_port(self) -> Inputs | None:
        """The cache's format and scaling, as a spec's `inputs` would state them."""
        cache = self.spec.cache
        if cache.format is None:
            return None
        fmt, span = cache.format.meaning, cache.granularity
        is_scaled_by_token = span == "token" and not isinstance(fmt, BlockFormat) and not is_cast(fmt)
        granularity = span if isinstance(span, int) else self.width if is_scaled_by_token else Granularity.TENSOR
        settings = {"format": cache.format, "symmetric": cache.symmetric, "granularity": granularity}
        return Inputs(calibration=Calibration.MINMAX).model_copy(update=settings)

    def _through(self, port: Inputs) -> Value:
        builder, name = self.builder, self.cache_name
        if isinstance(port.number_format, IntegerFormat) and not port.block_size:
            builder.cached[self.node, self.b] = OperandRounding(port)
            return builder.on_grid(self.b, builder.calibrated(self.b, port, name), name)
        if not self.spec.nonlinear.allow_float:
            raise self.refuse("without floats, its cache needs an integer cache.format and cache.granularity: tensor")
        codes, scale = encoded(builder, builder.plain(self.b), self.b, port, name, self.head_axis)
        builder.cached[self.node, self.b] = OperandRounding(port, port.block_size, scale)
        return Value(builder.emit("decode", f"{name}.dequantize", Place.CONVERSION, codes))

    def _is_by_token(self, port: Inputs) -> bool:
        """Whether a token's codes depend on no other token. Scales run along k, which for values is the tokens."""
        if port.block_size:
            has_tensor_scale = getattr(port.number_format, "tensor_scale", None) is not None
            return self.takes_keys and not (port.dynamic and has_tensor_scale)
        return not port.dynamic or (self.takes_keys and port.granularity is Granularity.TOKEN)

    def _scales(self, port: Inputs) -> int:
        """The number of scales that one token has in one head."""
        return -(-self.width // port.block_size) if port.block_size else int(port.dynamic)

    def _extend_codes(self, new: Ref, port: Inputs) -> Ref:
        fmt, by_scale = port.number_format, list(self.shape)
        by_scale[self.head_axis] = self._scales(port)
        example: Array = fmt.to_storage(np.zeros(1, np.uint8))
        parts = [(integer_dtype(fmt.low, fmt.high) if isinstance(fmt, IntegerFormat) else example.dtype, self.shape)]
        if self._scales(port):
            parts += [(np.dtype(np.float64), by_scale)] + [(np.dtype(np.int64), by_scale)] * _has_zero_points(port)
        return self.cache.extended(new, self.cache_name, self.token_axis, parts, True)

    def _bits_of_a_head(self, port: Inputs | None) -> int:
        """A scale with no format of its own counts as float32, as in `QTensor.bits_per_value`."""
        if port is None:
            return self.width * _FLOAT_BITS
        fmt = port.number_format
        scale = fmt.scale.bits if isinstance(fmt, BlockFormat) else _FLOAT_BITS * (not is_cast(fmt))
        return self.width * fmt.bits + self._scales(port) * (scale + fmt.bits * _has_zero_points(port))


def _has_zero_points(port: Inputs) -> bool:
    fmt = port.number_format
    return isinstance(fmt, IntegerFormat) and not (port.symmetric and fmt.signed)
