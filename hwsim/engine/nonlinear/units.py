"""A programmed unit, on the kernels or on the reference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat
from hwsim.arith.threads import over_rows
from hwsim.engine.backend import clamped
from hwsim.engine.kernels import nonlinear as kernels
from hwsim.engine.nonlinear.settings import INPUT_BITS, inputs_of
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.rescaling import clamp_of
from hwsim.reference import nonlinear
from hwsim.reference.nonlinear import (
    MANTISSA_BITS,
    SHIFT_GUARD_BITS,
    Activation,
    Curve,
    Logistic,
    Norm,
    PolynomialExp,
    ShiftExp,
    Softmax,
    Table,
)

Run = Callable[[Array], tuple[Array, int]]
"""A function from stored integers to the target's, and how many were clipped. Rows lie along the last axis."""


def _shifted(x: Array, left: Array | int) -> Array:
    return np.asarray(x << np.maximum(left, 0) >> np.clip(np.negative(left), 0, 63))


def values(curve: Curve, q: Array) -> Array:
    if isinstance(curve, Table):
        entries, at = np.array(curve.entries), np.clip(q, curve.first, curve.last) - curve.first
        out = entries[at >> curve.shift]
        if curve.interpolates:
            fraction = at & ((1 << curve.shift) - 1)
            out = out * ((1 << curve.shift) - fraction) + entries[(at >> curve.shift) + 1] * fraction
    elif isinstance(curve, Logistic):
        rising, falling = values(curve.exp, np.minimum(q, 0)), values(curve.exp, np.minimum(-q, 0))
        out = (1 << curve.reciprocal_bits) // (rising + falling) * rising
    elif isinstance(curve, PolynomialExp):
        x = _shifted(q, curve.before)
        z = x // -curve.ln2
        out = _shifted(np.square(x + z * curve.ln2 + curve.b) + curve.c, -z)
    elif isinstance(curve, ShiftExp):
        x = _shifted(q, curve.before)
        p = x + (x >> 1) - (x >> 4)
        z = p // -curve.one
        out = _shifted((p + (z + 2) * curve.one) << SHIFT_GUARD_BITS, -z)
    else:
        x = _shifted(q, curve.before)
        out = curve.one + np.sign(x) * (curve.one - np.square(np.maximum(curve.b - np.abs(x), 0)))
    return np.asarray(out >> curve.after)


def _rows(x: Array, target: QuantParams) -> tuple[Array, Array]:
    shape = (x.size // x.shape[-1], x.shape[-1])
    return flat(x, np.result_type(np.int16, x)).reshape(shape), aligned(x.size, target.dtype).reshape(shape)


def activation(unit: Activation, source: QuantParams, target: QuantParams) -> Run:
    q, (multiplier, shift) = inputs_of(source), unit.scale
    raw = (values(unit.curve, q) - unit.offset) * (q if unit.times_input else 1)
    results = flat((raw * multiplier + (1 << shift >> 1)) >> shift)

    def run(x: Array) -> tuple[Array, int]:
        codes, out = (array[:, 0] for array in _rows(x[..., None], target))
        clipped = over_rows(
            lambda i, j: kernels.look_up(codes[i:j], source.format.low, results, clamp_of(target), out[i:j]),
            x.size,
            1,
        )
        return out.reshape(x.shape), sum(clipped)

    return run


def softmax(unit: Softmax, source: QuantParams, target: QuantParams) -> Run:
    powers = flat(values(unit.exp, -np.arange(1 << INPUT_BITS)), np.int32)
    masked = source.format.low - 1 if unit.masked is None else unit.masked + source.zero_point
    settings = (masked, powers, 1 << unit.reciprocal_bits, *unit.scale, clamp_of(target))

    def run(x: Array) -> tuple[Array, int]:
        rows, out = _rows(x, target)
        clipped = over_rows(
            lambda i, j: kernels.softmax(rows[i:j], *settings, np.empty(x.shape[-1], np.int32), out[i:j]), *rows.shape
        )
        return out.reshape(x.shape), sum(clipped)

    return run


def _reciprocal_roots(unit: Norm, squares: Array) -> Array:
    root = np.sqrt(squares).astype(np.int64)
    root -= root * root > squares
    root += (root + 1) * (root + 1) <= squares
    if unit.rsqrt is None:
        return np.asarray((1 << unit.reciprocal_bits) // root)
    pairs = np.frexp(root)[1].astype(np.int64) - MANTISSA_BITS // 2
    return _shifted(values(unit.rsqrt, _shifted(squares, -2 * pairs)), unit.reciprocal_bits - unit.rsqrt_bits - pairs)


def norm(unit: Norm, source: QuantParams, target: QuantParams) -> Run:
    zero, drop = source.zero_point, -unit.before
    leaving = unit.after, flat(np.array(unit.multipliers)), flat(np.array(unit.offsets)), unit.shift, clamp_of(target)

    def run(x: Array) -> tuple[Array, int]:
        rows, out = _rows(x, target)

        def work(first: int, end: int) -> int:
            means, squares = np.empty((2, end - first), np.int64)
            kernels.moments(rows[first:end], zero, drop, unit.subtracts_mean, means, squares)
            factors = _reciprocal_roots(unit, np.maximum(squares + unit.epsilon, 1))
            return kernels.normalize(rows[first:end], zero, drop, means, factors, *leaving, out[first:end])

        clipped = sum(over_rows(work, *rows.shape))
        return out.reshape(x.shape), clipped

    return run


Settings = Activation | Softmax | Norm


@dataclass(frozen=True)
class Unit:
    settings: Settings
    source: QuantParams
    target: QuantParams
    is_reference: bool = False

    def __call__(self, x: Array) -> tuple[Array, int]:
        """The target's integers, and how many were clipped. Softmax and norms work along the last axis."""
        if not x.size:
            return np.empty(x.shape, self.target.dtype), 0
        return self._by_reference(x) if self.is_reference else self._kernels(x)

    @cached_property
    def _kernels(self) -> Run:
        if isinstance(self.settings, Activation):
            return activation(self.settings, self.source, self.target)
        if isinstance(self.settings, Softmax):
            return softmax(self.settings, self.source, self.target)
        return norm(self.settings, self.source, self.target)

    def _by_reference(self, x: Array) -> tuple[Array, int]:
        unit, results = self.settings, []
        for row in (np.atleast_2d(x).reshape(-1, *x.shape[-1:] or (1,)) - np.int64(self.source.zero_point)).tolist():
            if isinstance(unit, Activation):
                results += [nonlinear.activate(unit, q) for q in row]
            else:
                results += nonlinear.softmax(unit, row) if isinstance(unit, Softmax) else nonlinear.normalize(unit, row)
        return clamped(results, x.shape, self.target)
