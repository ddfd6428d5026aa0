"""Softmax, norms, activation functions and products of two tensors, on codes."""

import math
from collections.abc import Callable

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import memory_order
from hwsim.engine.backend import ReferenceBackend
from hwsim.engine.nonlinear import settings
from hwsim.engine.nonlinear.units import Settings, Unit
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.rescaling import ScaledTerm
from hwsim.engine.tflite import settings as tflite
from hwsim.errors import DataError, SpecError, warn
from hwsim.formats import IntegerFormat, QTensor
from hwsim.graph.elementwise import combine, on_operator, params_of, unit_of
from hwsim.graph.step import Step
from hwsim.spec.sections import Multiply

_LEAST_RECIPROCAL_BITS = 4
MASK_LEVEL = -4096.0
"""A number that is added to a score, and is no greater than this, removes it."""


def _unit(step: Step, x: QTensor, grid: QuantParams, program: Callable[[QuantParams], Settings], *shape: int) -> Unit:
    """Return the node's unit. It is programmed on first use, so that a program can move to another method or size."""
    key = f"{step.name} {shape}"
    if key not in step.packed:
        if not step.spec.nonlinear.works_on_codes:
            raise SpecError("it was compiled for integers, but its nonlinear.method is float; compile the model again")
        source = params_of(x)
        step.packed[key] = Unit(program(source), source, grid, isinstance(step.backend, ReferenceBackend))
    unit: Unit = step.packed[key]
    step.unit = unit
    return unit


def _pointwise(step: Step, x: QTensor, grid: QuantParams, program: Callable[[QuantParams], Settings]) -> QTensor:
    order, back = memory_order(x.stored)
    stored, step.clipped = _unit(step, x, grid, program)(x.stored.transpose(order))
    return grid.tensor(stored.transpose(back))


def activate(step: Step, x: QTensor, name: str, factor: float, grid: QuantParams) -> QTensor:
    unit, function = step.spec.nonlinear, step.backend.function
    return _pointwise(step, x, grid, lambda source: settings.activation(unit, name, factor, source, grid, function))


def look_up(step: Step, x: QTensor, exact: Array, grid: QuantParams) -> QTensor:
    """Any function of one tensor. `exact` has its result for each of the format's codes, in ascending order."""
    return _pointwise(step, x, grid, lambda source: settings.table_activation(step.spec.nonlinear, exact, source, grid))


def softmax(step: Step, x: QTensor, axis: int, has_mask: bool, grid: QuantParams) -> QTensor:
    def program(source: QuantParams) -> Settings:
        return settings.softmax(step.spec.nonlinear, source, grid, has_mask, step.backend.function)

    unit = step.spec.nonlinear
    if x.shape[axis] << unit.value_bits + _LEAST_RECIPROCAL_BITS > 1 << unit.reciprocal_bits:
        warn(
            f"{step.name}: the reciprocal of a flat row of {x.shape[axis]:,} scores keeps under "
            f"{_LEAST_RECIPROCAL_BITS} bits; raise nonlinear.reciprocal_bits, or lower nonlinear.value_bits"
        )
    stored, step.clipped = _unit(step, x, grid, program)(np.moveaxis(x.stored, axis, -1))
    return grid.tensor(np.moveaxis(stored, -1, axis))


def norm(
    step: Step,
    x: QTensor,
    axes: int,
    subtracts_mean: bool,
    weight: Array,
    bias: Array,
    epsilon: float,
    grid: QuantParams,
) -> QTensor:
    """Normalize over the last `axes` axes, against which `weight` and `bias` broadcast."""
    row = x.shape[-axes:]

    def program(source: QuantParams) -> Settings:
        weights, biases = (np.broadcast_to(part, row).reshape(-1) for part in (weight, bias))
        return settings.norm(step.spec.nonlinear, source, grid, subtracts_mean, weights, biases, epsilon)

    stored, step.clipped = _unit(step, x, grid, program, *row)(x.stored.reshape(*x.shape[:-axes], math.prod(row)))
    return grid.tensor(stored.reshape(x.shape))


def _centred(x: QTensor, dtype: type) -> Array:
    return np.asarray(np.subtract(x.stored, x.zero_point.item(), dtype=dtype))


def multiply(step: Step, x: QTensor, y: QTensor, grid: QuantParams) -> QTensor:
    """The exact product of two tensors of at most 31 bits, through the elementwise unit."""
    if step.spec.elementwise.multiply is Multiply.TFLITE:
        return on_operator(step, tflite.multiply, [x, y], grid)
    bits = sum(t.format.bits + bool(t.zero_point.any() or t.format.min_value == 0) for t in (x, y))
    dtype = np.int32 if bits <= 32 else np.int64
    product = np.asarray(_centred(x, dtype) * _centred(y, dtype))
    return combine(step, [product], [ScaledTerm(0, unit_of(x) * unit_of(y) / grid.unit)], 0.0, grid)


def add_to_scores(step: Step, x: QTensor, addend: QTensor | Array, has_mask: bool, grid: QuantParams) -> QTensor:
    """Attention's scores plus other codes, or plus a bias or a mask, which is first rounded to the grid's steps."""
    is_kept: Array = np.ones((), bool)
    if not isinstance(addend, QTensor):
        if np.isnan(addend).any():
            raise DataError("the mask holds NaN")
        is_kept, wide = np.asarray(addend > MASK_LEVEL), QuantParams.whole(IntegerFormat(32), grid.scale)
        addend = wide.tensor(step.backend.quantize(np.where(is_kept, addend, 0).astype(np.float32), wide)[0])
    terms = [ScaledTerm(one.zero_point.item(), unit_of(one) / grid.unit) for one in (x, addend)]
    scores = x.stored
    if has_mask:
        is_kept = is_kept & (scores != settings.MASKED)
        scores = np.where(is_kept, scores, 0)
    return _masked(combine(step, [scores, addend.stored], terms, 0.0, grid).stored, is_kept, grid)


def mask_scores(step: Step, x: QTensor, test: Array, kept_if: bool, has_mask: bool, grid: QuantParams) -> QTensor:
    """The grid has x's scale."""
    is_kept = test == kept_if
    if has_mask:
        is_kept = is_kept & (x.stored != settings.MASKED)
    return _masked(np.clip(_centred(x, np.int32), grid.low, grid.high).astype(grid.dtype), is_kept, grid)


def _masked(stored: Array, is_kept: Array, grid: QuantParams) -> QTensor:
    return grid.tensor(np.where(is_kept, stored, grid.dtype.type(settings.MASKED)))
