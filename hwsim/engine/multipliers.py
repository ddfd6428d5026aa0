"""Turning real scales into the integer multipliers and shifts that hardware is programmed with."""

from collections.abc import Sequence

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.rounding import NEAREST_AWAY, round_float
from hwsim.errors import OperandError
from hwsim.spec.sections import MAX_LEFT_SHIFT, Elementwise, Requantize, RequantizeMethod


def _full_width_shift(scale: Array, bits: int, key: str) -> Array:
    fraction, exponent = np.frexp(scale)
    rounds_up_to_one = np.ldexp(fraction, bits - 1) >= (1 << (bits - 1)) - 0.5
    shift = np.asarray(bits - 1 - exponent - rounds_up_to_one, np.int64)
    if (shift < -MAX_LEFT_SHIFT).any() or not np.isfinite(scale).all():
        raise OperandError(f"a scale of {scale.max():.6g} is too large for {key}: {bits}")
    return shift


def _multiplier(scale: Array | float, shift: Array) -> Array:
    return np.asarray(round_float(np.ldexp(scale, shift), NEAREST_AWAY, 0), np.int64)


def requantizer_settings(stage: Requantize, scale: Array) -> tuple[Array, Array]:
    """(M, s) with scale ≈ M / 2**s. With a float32 scale, M is that number and s is 0."""
    if stage.method is RequantizeMethod.FLOAT32:
        if (scale > np.finfo(np.float32).max).any():
            raise OperandError(f"a scale of {scale.max():.6g} is too large for float32")
        return scale.astype(np.float32), np.zeros(scale.shape, np.int64)
    bits = stage.multiplier_bits
    if stage.shift is not None:
        if (scale >= np.ldexp((1 << (bits - 1)) - 0.5, -stage.shift)).any():
            raise OperandError(
                f"a scale of {scale.max():.6g} does not fit requantize.multiplier_bits: {bits} "
                f"at requantize.shift: {stage.shift}"
            )
        shift = np.full(scale.shape, stage.shift)
        return _multiplier(scale, shift), shift
    wanted = _full_width_shift(scale, bits, "requantize.multiplier_bits")
    shift = np.asarray(np.minimum(wanted, stage.max_shift))
    return np.where(stage.flush_small_scales & (wanted > shift), 0, _multiplier(scale, shift)), shift


def elementwise_settings(
    unit: Elementwise, ratios: Sequence[Array | float], offset: Array | float
) -> tuple[list[Array], Array, Array]:
    """The multipliers of each term, the offset, and the shift that they share."""
    # The offset has a say only where it would outgrow 64 bits.
    largest = np.max(np.abs(np.broadcast_arrays(*ratios, np.ldexp(offset, -28))), axis=0)
    shift = np.minimum(_full_width_shift(largest, unit.multiplier_bits, "elementwise.multiplier_bits"), 62)
    return [_multiplier(ratio, shift) for ratio in ratios], _multiplier(offset, shift), np.asarray(shift)
