"""The unit on arrays. A curve is worked out once for every input, and the kernels look it up."""

from collections.abc import Callable

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat
from hwsim.arith.threads import over_rows
from hwsim.engine.fast import clamp_of
from hwsim.engine.grid import Grid
from hwsim.engine.nonlinear.settings import INPUT_BITS, inputs_of
from hwsim.kernels import nonlinear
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
"""From stored integers to those on the target's grid, and how many were clipped. Rows lie along the last axis."""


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


def _rows(x: Array, target: Grid) -> tuple[Array, Array]:
    shape = (x.size // x.shape[-1], x.shape[-1])
    return flat(x, np.result_type(np.int16, x)).reshape(shape), aligned(x.size, target.dtype).reshape(shape)


def activation(unit: Activation, source: Grid, target: Grid) -> Run:
    q, (multiplier, shift) = inputs_of(source), unit.scale
    raw = (values(unit.curve, q) - unit.offset) * (q if unit.times_input else 1)
    results = flat((raw * multiplier + (1 << shift >> 1)) >> shift)

    def run(x: Array) -> tuple[Array, int]:
        codes, out = (array[:, 0] for array in _rows(x[..., None], target))
        clipped = over_rows(
            lambda i, j: nonlinear.look_up(codes[i:j], source.format.low, results, clamp_of(target), out[i:j]),
            x.size,
            1,
        )
        return out.reshape(x.shape), sum(clipped)

    return run


def softmax(unit: Softmax, source: Grid, target: Grid) -> Run:
    powers = flat(values(unit.exp, -np.arange(1 << INPUT_BITS)), np.int32)
    masked = source.format.low - 1 if unit.masked is None else unit.masked + source.zero_point
    settings = (masked, powers, 1 << unit.reciprocal_bits, *unit.scale, clamp_of(target))

    def run(x: Array) -> tuple[Array, int]:
        rows, out = _rows(x, target)
        clipped = over_rows(
            lambda i, j: nonlinear.softmax(rows[i:j], *settings, np.empty(x.shape[-1], np.int32), out[i:j]), *rows.shape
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


def norm(unit: Norm, source: Grid, target: Grid) -> Run:
    zero, drop = source.zero_point, -unit.before
    leaving = unit.after, flat(np.array(unit.multipliers)), flat(np.array(unit.offsets)), unit.shift, clamp_of(target)

    def run(x: Array) -> tuple[Array, int]:
        rows, out = _rows(x, target)

        def work(first: int, end: int) -> int:
            means, squares = np.empty((2, end - first), np.int64)
            nonlinear.moments(rows[first:end], zero, drop, unit.subtracts_mean, means, squares)
            factors = _reciprocal_roots(unit, np.maximum(squares + unit.epsilon, 1))
            return nonlinear.normalize(rows[first:end], zero, drop, means, factors, *leaving, out[first:end])

        clipped = sum(over_rows(work, *rows.shape))
        return out.reshape(x.shape), clipped

    return run
