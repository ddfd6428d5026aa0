"""Evidence from a user's own operands and results, as arrays for `hwsim.identify`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array, as_float64, as_integers, as_numbers, locate
from hwsim.datapaths import datapath_of
from hwsim.datapaths.floating.result import nearest_start
from hwsim.datapaths.gather import broadcastable
from hwsim.engine.accelerator import Accelerator, accelerator
from hwsim.engine.output import can_requantize
from hwsim.engine.quant_params import QuantParams
from hwsim.errors import OperandError
from hwsim.formats import Format, IntegerFormat, QTensor, get_format
from hwsim.formats.qtensor import checked_zero_point, exact_codes
from hwsim.io import StrPath
from hwsim.spec import Spec
from hwsim.verify.identification.diagnosis import diagnose
from hwsim.verify.identification.evidence import Evidence
from hwsim.verify.identification.search import Identification
from hwsim.verify.vectors.layers import in_accumulator, in_bias_register
from hwsim.verify.vectors.recipes import saturating
from hwsim.verify.vectors.signals import Signal, accumulator_word
from hwsim.verify.vectors.workload import Workload
from hwsim.verify.words import Word


def identify(
    a: ArrayLike,
    b: ArrayLike,
    measured: ArrayLike,
    c: ArrayLike | None = None,
    start: Accelerator | Spec | StrPath | Mapping[str, Any] = "int8",
    *,
    scale: ArrayLike | None = None,
    zero_point: int = 0,
    format: str | Format | None = None,
) -> Identification:
    """The datapath on which `matmul(a, b, c).values` are the measured ones. `start` gives the formats.

    With a `scale`, `measured` holds what `requantize(result, scale, zero_point, format)` gives. Masked elements of it
    are left out.
    """
    chip = accelerator(start)
    spec, left, right = chip.operands(a, b)
    lenient = Accelerator(saturating(spec))
    trial, notes = lenient.matmul(left, right), list[str]()
    workload = Workload.of_matrices("operands", spec, left, right)
    if not math.prod(workload.sizes):
        raise OperandError("a and b are empty, so there is nothing to explain")
    matrices = workload.sizes.along("gmn")

    def per_output(x: Array, what: str) -> Array:
        return np.broadcast_to(broadcastable(x, trial.shape, what), trial.shape).reshape(matrices)

    known, measured = _unmasked(measured)
    if measured.squeeze().shape != trial.held.squeeze().shape:
        raise OperandError(f"measured has shape {measured.shape}, but a @ b has {trial.shape}")
    measured, tensors, grid = measured.reshape(matrices), {}, None
    if (datapath := datapath_of(spec)).folds_zero_points and (left.zero_point.any() or right.zero_point.any()):
        plan = datapath.plan(right, None)
        folded = np.asarray(datapath.loaded_bias(plan, plan.call(left)))
        tensors["bias"] = in_bias_register(spec, per_output(folded, "the bias"))
    if c is not None:
        tensors["start"] = _start(spec, per_output(as_numbers(c, "c"), "c"), notes)
    if scale is None:
        tensors["accumulators"] = _in_register(spec, measured, "measured")
    else:
        fmt, grid = output_grid(spec, format, zero_point)
        scales = per_output(finite_scales(as_float64(as_numbers(scale, "scale"))), "scale")
        tensors["float64_scales"] = Signal.of_float64_bits(scales / fmt.step)
        tensors["outputs"] = Signal.of(fmt.exact_steps(measured, "measured"), fmt)
    workload = replace(workload.with_tensors(**tensors), grid=grid)
    evidence = Evidence(workload, None if known is None else known.reshape(matrices), in_values=True)
    found = diagnose(spec, [evidence], notes)
    return replace(found, accelerator=Accelerator(found.accelerator.spec, chip.kernels))


def output_grid(spec: Spec, format: str | Format | None, zero_point: int) -> tuple[IntegerFormat, QuantParams]:
    """The format of requantized outputs, which is the inputs' unless given, and their range."""
    fmt = get_format(format or spec.inputs.format)
    if not (can_requantize(spec, fmt) and isinstance(fmt, IntegerFormat)):
        raise OperandError("a scale is for an integer datapath and an integer format; leave it out, and give raw sums")
    if (zero := checked_zero_point(zero_point, fmt)).size != 1:
        raise OperandError("the output stage takes one zero point")
    return fmt, QuantParams.whole(fmt, 1, zero.item())


def finite_scales(scales: Array) -> Array:
    if (bad := ~np.isfinite(scales)).any():
        raise OperandError(f"{locate(bad, scales, 'scale')}, but a scale must be finite")
    return scales


def _unmasked(measured: Any) -> tuple[Array | None, Array]:
    if np.ma.isMaskedArray(measured):
        return ~np.ma.getmaskarray(measured), as_numbers(measured.filled(0), "measured")
    return None, measured.values if isinstance(measured, QTensor) else as_numbers(measured, "measured")


def _start(spec: Spec, c: Array, notes: list[str]) -> Signal:
    """Hardware with a narrow float accumulator is often handed a float32."""
    if (fmt := spec.registers.accumulator.format) is None:
        return _in_register(spec, c, "c")
    wide = as_float64(c)
    held = np.where(np.isfinite(wide), nearest_start(spec, np.where(np.isfinite(wide), wide, 0))[0], wide)
    if rounded := np.count_nonzero((held != wide) & np.isfinite(wide)):
        notes.append(f"{rounded:,} values of c were rounded to the nearest {fmt}")
    return in_accumulator(spec, held)


def _in_register(spec: Spec, values: Array, what: str) -> Signal:
    """Fixed point has no set width yet, and the finest last place that a spec of these formats has."""
    word = accumulator_word(spec)
    if word.format is not None:
        return Signal(exact_codes(word.format, values, what), word)
    word = Word(max(word.bits, 64), True, max(word.fraction_bits, spec.fraction_bits.exact_product))
    if datapath_of(spec).dtype.kind == "f":
        if (bad := ~np.isfinite(steps := np.ldexp(as_float64(values), word.fraction_bits))).any():
            raise OperandError(f"{locate(bad, values, what)}, and a fixed-point accumulator has no infinity or NaN")
        if not (bad := steps != np.rint(steps)).any():
            return Signal(np.array([int(x) for x in steps.flat], object).reshape(steps.shape), word)
    else:
        steps, bad = as_integers(values, *word.limits, word.fraction_bits)  # type: ignore[assignment]
    if bad is not None:
        step = 2.0**-word.fraction_bits
        raise OperandError(f"{locate(bad, values, what)} is no multiple of {step:g} that a register holds")
    return Signal(steps.astype(np.int64), word)
