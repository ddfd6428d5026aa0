"""A programmed operator of TFLite, on arrays or on the reference."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwsim.arith.arrays import Array, with_axes
from hwsim.arith.buffers import aligned, flat, largest_magnitude, memory_order
from hwsim.arith.threads import over_rows
from hwsim.engine.backend import clamped, each
from hwsim.engine.kernels.nonlinear import look_up
from hwsim.engine.nonlinear.settings import inputs_of
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.rescaling import clamp_of
from hwsim.reference import tflite as reference
from hwsim.reference.tflite import (
    EXP_OF_AN_EIGHTH,
    EXP_OF_POWERS,
    GUESS_OFFSET,
    GUESS_SLOPE,
    ROOT_HALF,
    THIRD,
    Add,
    HardSwish,
    LeakyRelu,
    Lookup,
    Mean,
    Multiply,
    Pointwise,
    Pool,
    Rescale,
    Rsqrt,
    Settings,
    Sigmoid,
    Softmax8,
    Softmax16,
)

_TABLE_BITS = 16
"""An operator whose operands have no more bits than this together is worked out once for all of them."""
_INT32_MAX = (1 << 31) - 1
Numbers = Array | int


def _up(x: Numbers, shift: Numbers) -> Array:
    """Shift right, with ties up."""
    return np.asarray(x + (1 << shift >> 1) >> shift)


def _away(x: Array, shift: Numbers) -> Array:
    """Shift right, with ties away from zero."""
    return _up(x - ((x < 0) & (shift > 0)), shift)


def _high(a: Numbers, b: Numbers) -> Array:
    return _up(a * b, 31)


def _scaled(x: Array, multiplier: Numbers, exponent: Numbers) -> Array:
    first, whole = 31 - np.maximum(exponent, 0), 0
    if largest_magnitude(x) >> 31:  # The product might pass 64 bits, so its high part is taken apart.
        whole, x = np.clip(x >> first, -(1 << 31), 1 << 31) * multiplier, x & (1 << first) - 1
    return _away(whole + _up(x * multiplier, first), np.clip(np.negative(exponent), 0, 62))


def _bit_length(x: Array) -> Array:
    return np.asarray(np.frexp(x)[1], np.int64)


def _hard_swish(unit: HardSwish, q: Array) -> Array:
    x, (multiplier, exponent) = q << 7, unit.gate
    gate = _up(np.clip(x << max(exponent - 1, 0), -32768, 32767) * multiplier, 15)
    gate = np.clip(gate << 1, -32768, 32767) if exponent > 0 else _away(gate, -exponent)
    product = (gate + 32768 >> 1) * _up(x * unit.scale.multiplier, 15)
    whole = np.sign(product) * (np.abs(product) >> 15)
    return _away(whole << max(unit.scale.exponent, 0), max(-unit.scale.exponent, 0))


def _rsqrt(unit: Rsqrt, q: Array) -> Array:
    pairs = 29 - _bit_length(np.maximum(q, 1)) >> 1
    half, x = np.maximum(q, 1) << 2 * pairs - 2, np.full(q.shape, 1 << 28)
    for _ in range(5):
        cube = np.minimum(_high(_high(x, x), x) << 6, _INT32_MAX)
        x = np.minimum(_high(3 << 27, x) - _high(half, cube) << 3, _INT32_MAX)
    roots = np.where(q == 1, 1 << 20, _up(_high(x, ROOT_HALF), 22 - pairs))
    return np.where(q > 0, _scaled(roots, unit.scale.multiplier, unit.scale.exponent - 20), unit.largest)


def _interpolated(entries: Array, at: Array) -> Array:
    return np.asarray(entries[at >> 7] + _up(np.diff(entries)[at >> 7] * (at & 127), 7))


def _sigmoid(unit: Sigmoid, q: Array) -> Array:
    x, bits, entries = _up(q * unit.multiplier, unit.shift), 9 - unit.is_tanh, np.array(unit.entries)
    index = np.minimum(np.abs(x) >> bits, 254)
    y = (entries[index] << bits) + np.diff(entries)[index] * (np.abs(x) & (1 << bits) - 1)
    y = np.where(np.abs(x) >> bits > 254, 0xFFFF00 if unit.is_tanh else 0x1FFFC00, y)
    if unit.is_tanh:
        return np.asarray(np.where(x < 0, (1 << 23) - y + 127, y - (1 << 23) + 128) >> 8)
    return np.where(x < 0, (1 << 25) - y + 511, y + 512) >> 10


def _pointwise(unit: Pointwise, q: Array, other: Numbers = 1) -> Array:
    match unit:
        case Rescale() | Multiply():
            return _scaled(q * other, *unit.scale)
        case Add():
            second = _scaled(np.asarray(other) << unit.left_shift, *unit.second)
            total = _scaled(q << unit.left_shift, *unit.first) + unit.sign * second
            return _scaled(np.square(total) if unit.is_squared else total, *unit.scale)
        case Mean():
            spare = np.minimum(_bit_length(np.asarray(other)) - 1, min(32, 31 + unit.scale.exponent))
            return _scaled(q, (unit.scale.multiplier << spare) // other, unit.scale.exponent - spare)
        case Pool():
            total = q + unit.zero_point * other
            return _scaled(np.sign(total) * ((np.abs(total) + other // 2) // other) - unit.zero_point, *unit.scale)
        case LeakyRelu():
            return np.where(q < 0, unit.sign * _scaled(q * other, *unit.negative), _scaled(q, *unit.positive))
        case HardSwish():
            return _hard_swish(unit, q)
        case Rsqrt():
            return _rsqrt(unit, q)
        case Lookup():
            entries = np.array(unit.entries)
            return _interpolated(entries, q - unit.first) if unit.interpolates else np.asarray(entries[q - unit.first])
        case Sigmoid():
            return _sigmoid(unit, q)


def _powers(unit: Softmax8 | Softmax16, distances: Array) -> Array:
    """The exponentials of the inputs that lie so far below their row's largest."""
    a = _scaled(-distances, *unit.scale)
    if isinstance(unit, Softmax16):
        return _interpolated(np.array(unit.entries[:513]), np.maximum(a + 0xFFFF, 0))
    x = (a & 0xFFFFFF) - (1 << 23) << 5
    x2 = _high(x, x)
    series = x + _away(_high(_away(_high(x2, x2), 2) + _high(x2, x), THIRD) + x2, 1)
    powers = EXP_OF_AN_EIGHTH + _high(EXP_OF_AN_EIGHTH, series)
    for bit, factor in enumerate(EXP_OF_POWERS, 24):
        powers = np.where(~a >> bit & 1, _high(powers, factor), powers)
    return np.where(distances > unit.radius, 0, np.where(a == 0, _INT32_MAX, powers))


def _normalized(unit: Softmax8 | Softmax16, powers: Array) -> Array:
    total = (powers if isinstance(unit, Softmax16) else _up(powers, 12)).sum(-1, keepdims=True)
    length = _bit_length(total)
    if isinstance(unit, Softmax16):
        mantissa = np.minimum(_up(total << 17, length) - 0x10000, 0xFFFF)
        return _up(powers * _interpolated(np.array(unit.entries[513:]), mantissa), length - 1)
    half = total << np.maximum(31 - length, 0) >> np.maximum(length - 31, 0)
    x = GUESS_OFFSET + _high(half, GUESS_SLOPE)
    for _ in range(3):
        x += _high(x, (1 << 29) - _high(half, x)) << 2
    return _up(_high(np.minimum(x << 1, _INT32_MAX), powers), length + 11 - unit.bits)


@dataclass(frozen=True)
class Operator:
    settings: Settings
    sources: tuple[QuantParams, ...]
    target: QuantParams
    is_reference: bool = False

    def __call__(self, *operands: Array) -> tuple[Array, int]:
        """The target's integers, and how many were clipped. Operands broadcast; softmax works along the last axis."""
        unit, shape = self.settings, np.broadcast_shapes(*(x.shape for x in operands))
        if not math.prod(shape):
            return np.empty(shape, self.target.dtype), 0
        if self.is_reference:
            return clamped(self._by_reference(operands), shape, self.target)
        if isinstance(unit, Softmax8 | Softmax16):
            distances = np.subtract(operands[0].max(-1, keepdims=True), operands[0], dtype=np.int32)
            return self.target.held(_normalized(unit, self._table[distances]))
        if sum(source.format.bits for source in self.sources) <= _TABLE_BITS:
            return self._looked_up([with_axes(x, len(shape)) for x in operands])
        return self.target.held(_pointwise(unit, *map(np.atleast_1d, self._centred(operands))).reshape(shape))

    def _centred(self, operands: tuple[Array, ...]) -> list[Array]:
        return [np.asarray(x - np.int64(grid.zero_point)) for x, grid in zip(operands, self.sources, strict=True)]

    def _by_reference(self, operands: tuple[Array, ...]) -> list[int]:
        unit, centred = self.settings, self._centred(operands)
        if isinstance(unit, Softmax8 | Softmax16):
            rows = centred[0].reshape(-1, centred[0].shape[-1]).tolist()
            return [result for row in rows for result in reference.softmax(unit, row)]
        return each(lambda *numbers: reference.pointwise(unit, *numbers), *centred)

    @cached_property
    def _table(self) -> Array:
        """The results for all operands; for softmax, the exponentials by distance."""
        if isinstance(self.settings, Softmax8 | Softmax16):
            return _powers(self.settings, np.arange(1 << self.sources[0].format.bits))
        return flat(_pointwise(self.settings, *np.ix_(*map(inputs_of, self.sources))), np.int64)

    def _looked_up(self, operands: list[Array]) -> tuple[Array, int]:
        places, least = operands[0], self.sources[0].format.low
        for x, source in zip(operands[1:], self.sources[1:], strict=True):
            count = source.format.high - source.format.low + 1
            places, least = np.multiply(places, count, dtype=np.int32) + x, least * count + source.format.low
        (order, back), table, clamp = memory_order(np.asarray(places)), self._table, clamp_of(self.target)
        in_order = np.asarray(places).transpose(order)
        codes, out = flat(in_order, np.result_type(np.int16, places)), aligned(in_order.size, self.target.dtype)
        clipped = over_rows(lambda i, j: look_up(codes[i:j], least, table, clamp, out[i:j]), len(out), 1)
        return out.reshape(in_order.shape).transpose(back), sum(clipped)
