"""The output stage: from accumulators to the next tensor."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array, locate, with_axes
from hwsim.arith.buffers import memory_order
from hwsim.arith.modes import Rounding
from hwsim.arith.random import Noise
from hwsim.engine.backend import Backend
from hwsim.engine.factors import FactoredResult, scaled_to_floats
from hwsim.engine.grid import Grid
from hwsim.engine.multipliers import requantizer_settings
from hwsim.engine.real_result import RealResult
from hwsim.engine.result import Overflows, Result
from hwsim.engine.runtimes import divided, product_scale, reciprocal
from hwsim.errors import OperandError, warn
from hwsim.formats import Format, IntegerFormat, QTensor
from hwsim.spec import Spec
from hwsim.spec.sections import Division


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


def scale_after_readout(spec: Spec, scale: Array) -> Array:
    """A scale for a result's values, as one for the integers that leave the readout."""
    return np.asarray(np.ldexp(scale, spec.requantize.readout_shift - spec.fraction_bits.accumulator))


def scale_to_grid(result: Result, left: QTensor, grid: Grid) -> Array:
    """What takes a layer's values to the grid's steps. Its left operand has one scale."""
    division = result.spec.requantize.division
    if division is Division.FLOAT64:
        return np.asarray(result.scale / grid.unit)
    own = left.scale.item()
    return divided(division, product_scale(division, own, np.asarray(result.scale / own)), grid.unit)


def separate_scales(result: Result, left: QTensor) -> tuple[Array, Array]:
    """The input's and the weights', in float32. oneDNN is handed the first as its reciprocal."""
    own = left.scale.item()
    rest = scale_after_readout(result.spec, np.asarray(result.scale / own))
    return np.asarray(np.float32(1) / reciprocal(own)), rest.astype(np.float32)


def scaled_in_turn(x: Array, first: Array, second: Array) -> Array:
    return np.asarray(x.astype(np.float32) * first.astype(np.float32) * second.astype(np.float32))


def requantize(
    backend: Backend, result: Result, scale: Array, grid: Grid, draws: Noise, offsets: Array | None = None
) -> Output:
    """Multiply the result's values by `scale` and round them to the grid's steps. `offsets` join the readout."""
    stage, scale = result.spec.requantize, scale_after_readout(result.spec, scale)
    largest = np.asarray(scale.max(initial=0.0))
    if requantizer_settings(stage, largest)[0] == 0 and largest:  # This also refuses what is too large.
        warn("a scale is too small for requantize.shift or max_shift: its multiplier is 0")
    order, back = memory_order(result.stored)

    def in_memory_order(x: Array) -> Array:
        return with_axes(x, len(order)).transpose(order)

    x, overflows = backend.read_out(stage, in_memory_order(result.stored), in_memory_order(result.output_bias))
    if offsets is not None:
        x = backend.add_offsets(x, in_memory_order(offsets))
    is_stochastic = stage.rounding is Rounding.STOCHASTIC
    noise = in_memory_order(draws.of_shape(result.shape)) if is_stochastic else None
    stored, clipped = backend.requantize(stage, x, in_memory_order(scale), grid, noise)
    return Output(stored.transpose(back), overflows, clipped)


def to_float32(backend: Backend, result: Result) -> Output:
    """f32(x·scale), with the product taken in float64; on a datapath on real numbers, f32(f32(x)·f32(scale))."""
    if isinstance(result, RealResult):
        floats = result.as_float32()
        with np.errstate(all="ignore"):
            if (result.scale != 1).any():
                floats *= result.scale.astype(np.float32)
        return Output(floats, 0, 0)
    x, overflows = backend.read_out(result.spec.requantize, result.stored, result.output_bias)
    if isinstance(result, FactoredResult) and result.factors is not None:
        unit = float(scale_after_readout(result.spec, np.ones(())))
        return Output(scaled_to_floats(x, result.factors, unit), overflows, 0)
    return Output(np.asarray(x * scale_after_readout(result.spec, result.scale), np.float32), overflows, 0)


def requantize_in_float(
    backend: Backend, result: Result, scale: Array, fmt: Format, zero_point: Array, mode: Rounding, draws: Noise
) -> Requantized:
    """f32(f32(value)·f32(scale)), rounded to any format."""
    values = to_float32(backend, replace(result, scale=np.ones(())))
    with np.errstate(all="ignore"):
        x = np.asarray(values.array * scale.astype(np.float32), np.float64)
    if fmt.nan_codes is None and np.isnan(x).any():
        raise OperandError(f"{locate(np.isnan(x), x, 'output')}, and {fmt} has no NaN")
    noise = draws.of_shape(x.shape).reshape(-1) if mode is Rounding.STOCHASTIC else 0
    if isinstance(fmt, IntegerFormat):
        steps = fmt.rounded_steps(x.reshape(-1), mode, noise) + zero_point.item()
        stored = fmt.clipped(steps)
        clipped = np.count_nonzero(stored != steps)
    else:
        codes = (
            fmt.encode(x, mode, seed=draws.key + draws.first_sample)
            if fmt.has_own_encode
            else fmt.codes_or_none(x.reshape(-1), mode, True, noise)
        )
        stored, clipped = fmt.to_storage(codes), np.count_nonzero((x < fmt.min_value) | (x > fmt.max_value))
    own_scale = result.scale / scale
    tensor = Requantized.from_storage(
        stored.reshape(x.shape),
        fmt,
        own_scale.reshape(()) if own_scale.size == 1 else own_scale,
        zero_point.reshape(()),
    )
    tensor.overflows, tensor.clipped = Overflows({"readout": values.readout_overflows}), int(clipped)
    return tensor
