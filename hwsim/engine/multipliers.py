"""Turning scales and biases into the integer operands and shifts that hardware is programmed with."""

from collections.abc import Sequence

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.rounding import NEAREST_AWAY, round_float, signed_range
from hwsim.errors import OperandError
from hwsim.spec.sections import MAX_LEFT_SHIFT, Elementwise, Requantize, RequantizeMethod


def _farthest(scale: Array) -> float:
    return float(scale.flat[np.abs(scale).argmax()])


def channel_maximum(x: Array, axis: int) -> Array:
    """The maximum over the channels, which lie along this axis of the accumulators, counted from the end."""
    return np.asarray(x.max(axis, keepdims=True)) if x.ndim >= -axis and x.size else x


def _full_width_shift(scale: Array, bits: int, key: str) -> Array:
    fraction, exponent = np.frexp(np.abs(scale))
    rounds_up_to_one = np.ldexp(fraction, bits - 1) >= (1 << (bits - 1)) - 0.5
    shift = np.asarray(bits - 1 - exponent - rounds_up_to_one, np.int64)
    if (shift < -MAX_LEFT_SHIFT).any() or not np.isfinite(scale).all():
        raise OperandError(f"a scale of {_farthest(scale):.6g} is too large for {key}: {bits}")
    return shift


def _multiplier(scale: Array | float, shift: Array) -> Array:
    return np.asarray(round_float(np.ldexp(scale, shift), NEAREST_AWAY, 0), np.int64)


def requantizer_settings(stage: Requantize, scale: Array, channel_axis: int = -1) -> tuple[Array, Array]:
    """(M, s) with scale ≈ M / 2**s. With a float scale, M is that number and s is 0."""
    multiplier, shift = _full_settings(stage, scale, channel_axis)
    dropped = stage.multiplier_bits - (stage.reduced_bits or stage.multiplier_bits)
    if stage.method is not RequantizeMethod.MULTIPLIER or dropped <= 0:
        return multiplier, shift
    kept = np.minimum(multiplier + (1 << dropped - 1), signed_range(stage.multiplier_bits)[1]) >> dropped
    return np.asarray(kept << dropped), shift


def _full_settings(stage: Requantize, scale: Array, channel_axis: int) -> tuple[Array, Array]:
    if stage.method is RequantizeMethod.FLOAT64:
        return scale, np.zeros(scale.shape, np.int64)
    if stage.method is RequantizeMethod.FLOAT32:
        if (np.abs(scale) > np.finfo(np.float32).max).any():
            raise OperandError(f"a scale of {_farthest(scale):.6g} is too large for float32")
        return scale.astype(np.float32), np.zeros(scale.shape, np.int64)
    bits = stage.multiplier_bits
    if stage.shift is not None:
        _check_fit(scale, bits, stage.shift, f"at requantize.shift: {stage.shift}")
        shift = np.full(scale.shape, stage.shift)
        return _multiplier(scale, shift), shift
    if stage.shared_shift:
        _check_fit(scale, bits, 0, "with requantize.shared_shift, which never shifts left")
        shared = _full_width_shift(channel_maximum(np.abs(scale), channel_axis), bits, "requantize.multiplier_bits")
        # One more bit may still fit, since two's complement reaches further below zero than above.
        is_full = channel_maximum(_misfits(scale, bits, shared + 1), channel_axis)
        wanted = np.broadcast_to(shared + ~is_full, scale.shape)
    else:
        wanted = _full_width_shift(scale, bits, "requantize.multiplier_bits")
    shift = np.asarray(np.minimum(wanted, stage.max_shift))
    return np.where(stage.flush_small_scales & (wanted > shift), 0, _multiplier(scale, shift)), shift


def _misfits(scale: Array, bits: int, shift: Array | int) -> Array:
    low, high = signed_range(bits)
    return np.asarray((scale <= np.ldexp(low - 0.5, -shift)) | (scale >= np.ldexp(high + 0.5, -shift)))


def _check_fit(scale: Array, bits: int, shift: int, condition: str) -> None:
    if (bad := _misfits(scale, bits, shift)).any():
        raise OperandError(
            f"a scale of {_farthest(scale[bad]):.6g} does not fit requantize.multiplier_bits: {bits} {condition}"
        )


def bias_settings(bias: Array, bits: int, channel_axis: int) -> tuple[Array, Array]:
    """(B, s) with bias ≈ B·2**s, where B has so many bits and the channels share s. Ties go to even."""
    largest = channel_maximum(np.maximum(bias, ~bias), channel_axis)
    shift = np.asarray(np.searchsorted(1 << np.arange(63), largest >> (bits - 1), "right"), np.int64)
    floor = bias >> shift
    rounds_up = 2 * (bias - (floor << shift)) + (floor & 1) > 1 << shift
    return np.asarray(floor + (rounds_up & (floor < signed_range(bits)[1]))), shift


def elementwise_settings(
    unit: Elementwise, ratios: Sequence[Array | float], offset: Array | float
) -> tuple[list[Array], Array, Array]:
    """The multipliers of each term, the offset, and the shift that they share."""
    # The offset has a say only where it would outgrow 64 bits.
    largest = np.max(np.abs(np.broadcast_arrays(*ratios, np.ldexp(offset, -28))), axis=0)
    shift = np.minimum(_full_width_shift(largest, unit.multiplier_bits, "elementwise.multiplier_bits"), 62)
    return [_multiplier(ratio, shift) for ratio in ratios], _multiplier(offset, shift), np.asarray(shift)
