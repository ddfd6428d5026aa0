"""The output stage: from accumulators to the next tensor."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array, with_axes
from hwsim.arith.buffers import memory_order
from hwsim.arith.modes import Rounding
from hwsim.arith.random import rounding_noise
from hwsim.engine.backend import Backend
from hwsim.engine.grid import Grid
from hwsim.engine.multipliers import requantizer_settings
from hwsim.engine.result import Overflows, Result
from hwsim.errors import HwsimWarning, OperandError
from hwsim.formats import QTensor
from hwsim.spec import Spec


class Output(NamedTuple):
    array: Array
    readout_overflows: int
    clipped: int


class Requantized(QTensor):
    """What `Accelerator.requantize` gives: a tensor, with what happened on the way to it."""

    overflows: Overflows
    """Of the readout."""
    clipped: int


def checked_first_sample(first_sample: object) -> int:
    if not isinstance(first_sample, int | np.integer) or not 0 <= first_sample < 1 << 40:
        raise OperandError(f"first_sample must be a whole number from 0 to 2**40, not {first_sample!r}")
    return int(first_sample)


class Noise(NamedTuple):
    """Draws for stochastic rounding. Index i on the first axis is sample first_sample + i."""

    key: int
    first_sample: int

    def of_shape(self, shape: tuple[int, ...]) -> Array:
        return rounding_noise(self.key, shape, first=self.first_sample * math.prod(shape[1:]))


def scale_after_readout(spec: Spec, scale: Array) -> Array:
    """A scale for a result's values, as one for the integers that leave the readout."""
    return np.asarray(np.ldexp(scale, spec.requantize.readout_shift - spec.fraction_bits.accumulator))


def requantize(backend: Backend, result: Result, scale: Array, grid: Grid, draws: Noise) -> Output:
    """Multiply the result's values by `scale` and round them to the grid's steps."""
    stage, scale = result.spec.requantize, scale_after_readout(result.spec, scale)
    largest = np.asarray(scale.max(initial=0.0))
    if requantizer_settings(stage, largest)[0] == 0 and largest:  # This also refuses what is too large.
        warnings.warn(
            "a scale is too small for requantize.shift or max_shift: its multiplier is 0", HwsimWarning, stacklevel=3
        )
    order, back = memory_order(result.registers)

    def in_memory_order(x: Array) -> Array:
        return with_axes(x, len(order)).transpose(order)

    x, overflows = backend.read_out(stage, in_memory_order(result.registers), in_memory_order(result.output_bias))
    is_stochastic = stage.rounding is Rounding.STOCHASTIC
    noise = in_memory_order(draws.of_shape(result.shape)) if is_stochastic else None
    stored, clipped = backend.requantize(stage, x, in_memory_order(scale), grid, noise)
    return Output(stored.transpose(back), overflows, clipped)


def to_float32(backend: Backend, result: Result) -> Output:
    """f32(x·scale), with the product taken in float64."""
    x, overflows = backend.read_out(result.spec.requantize, result.registers, result.output_bias)
    return Output(np.asarray(x * scale_after_readout(result.spec, result.scale), np.float32), overflows, 0)
