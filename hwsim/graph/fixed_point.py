"""Integer kernels that a .tflite file defines and no spec does: the LSTM's cell, and moves between codes and integers.

A kernel takes and returns steps, which are codes less their zero point, as int64. The LSTM follows LiteRT's, whose
logistic and tanh are the 16-bit ones of gemmlowp's fixedpoint.h.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.quant_params import QuantParams
from hwsim.formats import QTensor
from hwsim.graph.step import Step

_LOW, _HIGH = -32768, 32767
_ONE = _HIGH
"""The nearest that Q0.15 comes to 1."""
GATE_INTEGER_BITS = 3
"""A gate's sum is a Q3.12 number."""


def _saturated(x: Array) -> Array:
    return np.asarray(np.clip(x, _LOW, _HIGH))


def _shifted(x: Array, bits: int) -> Array:
    """x / 2**bits, with ties rounded away from zero."""
    return np.asarray((x + (1 << bits - 1) - (x < 0)) >> bits) if bits else x


def _times(x: Array, y: Array | int) -> Array:
    """The rounded high half of the doubled 16-bit product."""
    return _saturated(np.right_shift(x * y + (1 << 14), 15))


def _q15(value: float) -> int:
    return round(value * 32768)


def _exponential(x: Array, integer_bits: int) -> Array:
    """exp(x) in Q0.15 for x ≤ 0: a Taylor series about −1/8 for x modulo 1/4, and a factor for each higher bit."""
    fraction_bits = 15 - integer_bits
    quarter = 1 << fraction_bits - 2
    rest = x % quarter - quarter
    offset = (rest << integer_bits) + _q15(1 / 8)
    square = _times(offset, offset)
    higher = _times(_shifted(_times(square, square), 2) + _times(square, offset), _q15(1 / 3))
    centre = _q15(math.exp(-1 / 8))
    result = _saturated(centre + _times(offset + _shifted(higher + square, 1), centre))
    for power in range(-2, integer_bits):
        result = np.where((rest - x) >> fraction_bits + power & 1, _times(result, _q15(math.exp(-(2**power)))), result)
    return np.where(x == 0, _ONE, result)


def _twice_reciprocal(x: Array) -> Array:
    """2 / (1 + x) in Q2.13 for x from 0 to 1, by three Newton-Raphson steps."""
    half = (x + _ONE + 1) >> 1
    guess = _q15(48 / 17 / 4) + _times(half, _q15(-32 / 17 / 4))
    for _ in range(3):
        guess = guess + _saturated(_times(guess, _q15(1 / 4) - _times(half, guess)) << 2)
    return guess


@cache
def _table(is_tanh: bool, integer_bits: int) -> Array:
    """The function in Q0.15 for every 16-bit input, lowest first."""
    x = np.arange(_LOW, _HIGH + 1)
    if is_tanh:
        size = _saturated((_twice_reciprocal(_exponential(-abs(x), integer_bits + 1)) - _q15(1 / 4)) << 2)
        return np.asarray(np.sign(x) * size)
    upper = _saturated(_twice_reciprocal(_exponential(-abs(x), integer_bits)) << 1)
    return np.select([x > 0, x < 0], [upper, _ONE - upper], _q15(1 / 2))


def rescale(x: Array, factor: float) -> Array:
    """Multiply by a 31-bit fraction and shift, rounding after each. A float32 factor fits the fraction exactly."""
    fraction, exponent = math.frexp(factor)
    if exponent < -31:
        return np.zeros_like(x)
    wrapped = (x << min(max(exponent, 0), 32)).astype(np.int32).astype(np.int64)
    return _shifted((wrapped * round(math.ldexp(fraction, 31)) + (1 << 30)) >> 31, max(-exponent, 0))


def lstm_gate(from_input: Array, from_state: Array, input_factor: float, state_factor: float, is_tanh: float) -> Array:
    """Rescale a gate's two sums of products to Q3.12, add them, and apply its function."""
    total = _saturated(_saturated(rescale(from_input, input_factor)) + rescale(from_state, state_factor))
    return np.asarray(_table(bool(is_tanh), GATE_INTEGER_BITS)[total - _LOW])


def lstm_cell(cell: Array, forget: Array, admit: Array, candidate: Array, integer_bits: float) -> Array:
    """The next cell state. The gates are in Q0.15."""
    return _shifted(cell * forget, 15) + _shifted(admit * candidate, 15 + int(integer_bits))


def lstm_output(cell: Array, gate: Array, integer_bits: float, factor: float, offset: float) -> Array:
    return rescale(gate * _table(True, int(integer_bits))[cell - _LOW], factor) + int(offset)


KERNELS: dict[str, Callable[..., Array]] = {
    "codes": lambda x, offset: x + int(offset),
    "initial_state": lambda like, steps: np.broadcast_to(steps, like.shape),
    "rescale": rescale,
    "lstm_gate": lstm_gate,
    "lstm_coupled_gate": lambda forget: _ONE - forget,
    "lstm_cell": lstm_cell,
    "lstm_output": lstm_output,
}
MOVING_KERNELS = ("codes", "initial_state")
"""The kernels that compute nothing."""


def integer_kernel(
    step: Step, kernel: str, tensors: Sequence[Any], settings: Sequence[float], result: QuantParams | str
) -> QTensor | Array:
    """Run a kernel on codes or plain integers. `result` is a grid, or else the type of plain integers."""
    steps = (
        x.stored - x.zero_point.astype(np.int64) if isinstance(x, QTensor) else x.astype(np.int64) for x in tensors
    )
    found = np.asarray(KERNELS[kernel](*steps, *settings))
    if isinstance(result, str):
        return found.astype(result)
    codes = found + result.zero_point
    past_the_ends = zip((codes < result.low, codes > result.high), result.clips, strict=True)
    step.clipped = sum(int(np.count_nonzero(is_past)) for is_past, counts in past_the_ends if counts)
    return result.tensor(np.asarray(np.clip(codes, result.low, result.high), result.dtype))
