"""Choosing the ADCs' ranges once, from the sums that some inputs give."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.random import hashed, stream_key
from hwsim.formats import QTensor
from hwsim.spec import Spec
from hwsim.spec.analog import IDEAL
from hwsim.spec.sections import Operands
from hwsim.spec.slicing import covering

_CODES_AT_ONCE, _SUMS_KEPT = 1 << 22, 1 << 20
_SHRINK, _TRIES = 0.9375, 96
RANDOM_ROWS = 128


def ideal_twin(spec: Spec) -> Spec:
    """The same array without errors, whose ADC codes are the ideal sums."""
    adc = {"adc.bits": IDEAL, "adc.range": "full", "adc.table": None, "adc.table_sums": None}
    rest = {"macro.effects": False, "reads.adc_noise": 0, "columns.inl_spread": 0, "accumulator.overflow": "wrap"}
    return spec.updated(adc | rest)


def digital_twin(spec: Spec) -> Spec:
    """What the analog array equals when it is ideal: a group of active rows is an adder tree."""
    overflow = "saturate" if spec.accumulator.overflow == "error" else spec.accumulator.overflow
    return spec.updated(
        {"array.compute": "digital", "tree.size": spec.slicing.active_rows, "accumulator.overflow": overflow}
    )


def random_operand(port: Operands, shape: tuple[int, ...]) -> QTensor:
    """Every finite code is as likely. They stand in for calibration data, which a lone product does not have."""
    fmt = port.number_format
    codes = np.flatnonzero(np.isfinite(fmt.value_table) & fmt.is_code(np.arange(1 << fmt.bits)))
    return QTensor(codes[hashed(stream_key("ranging"), shape) % np.uint64(len(codes))], fmt)


def some_of(probe: QTensor, first_axis: slice) -> QTensor:
    zeros = probe.zero_point[first_axis] if probe.zero_point.ndim else probe.zero_point
    return QTensor.from_storage(probe.stored[first_axis], probe.format, 1.0, zeros)


def ranged(spec: Spec, sums_of: Callable[[slice], Array], rows: int) -> Spec:
    """Fix the ADCs' ranges. `sums_of` gives the ideal sums of some rows, by pass and slice on its last axes."""
    one = sums_of(slice(1))
    step, stride = max(_CODES_AT_ONCE // max(one.size, 1), 1), max(rows * one.size // _SUMS_KEPT, 1) | 1
    pieces = (sums_of(slice(first, first + step)).reshape(-1, *one.shape[-2:]) for first in range(0, rows, step))
    sums = np.concatenate(
        [
            x[hashed(number, (max(len(x) // stride, min(len(x), 1)),)) % np.uint64(max(len(x), 1))] if stride > 1 else x
            for number, x in enumerate(pieces)
        ]
    )
    weights = [float(digit.weight) ** 2 for digit in spec.slicing.inputs.digits]
    ends = [_least_error(sums[..., digit].T, weights, spec.adc.level_count or 2) for digit in range(sums.shape[-1])]
    return spec.updated({"adc.low": [low for low, _ in ends], "adc.high": [high for _, high in ends]})


def _least_error(by_pass: Iterable[Array], weights: list[float], levels: int) -> tuple[float, float]:
    """Clipping against rounding, each pass by its weight in the result. Sums are exact, so any CPU chooses alike."""
    histograms = [np.unique(sums, return_counts=True) for sums in by_pass]
    values = np.concatenate([x for x, _ in histograms]).astype(np.float64)
    shares = np.concatenate([n * weight for (_, n), weight in zip(histograms, weights, strict=True)])
    low = min(values.min(initial=0), 0)
    high = max(values.max(initial=0), 0)
    active = math.fsum(shares[values != 0].tolist())
    if low < 0:
        low, high = min(low, -high), max(high, -low)
    best, least = covering(low, high, levels), math.inf
    for _ in range(_TRIES):
        ends = covering(low, high, levels)
        step, outside = (ends[1] - ends[0]) / (levels - 1), (values < ends[0]) | (values > ends[1])
        lost = math.fsum((np.square(values[outside] - np.clip(values[outside], *ends)) * shares[outside]).tolist())
        if lost > least:
            break
        if (error := lost + active * (step * step - 1) / 12) < least:
            best, least = ends, error
        low, high = low * _SHRINK, high * _SHRINK
    return best
