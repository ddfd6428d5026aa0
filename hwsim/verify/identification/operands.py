"""Evidence from a user's own operands and results: arrays for `hwsim.identify`, or loose files."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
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
from hwsim.errors import DataError, OperandError
from hwsim.formats import Format, IntegerFormat, QTensor, get_format
from hwsim.formats.qtensor import checked_scale, checked_zero_point, exact_codes
from hwsim.io import StrPath
from hwsim.spec import Spec
from hwsim.spec.stages import has_blocks
from hwsim.verify.identification.evidence import Evidence
from hwsim.verify.identification.search import Identification, explain
from hwsim.verify.measurements import Measurement, Reading, read_measurement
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
        fmt = get_format(format or spec.inputs.format)
        if not (can_requantize(spec, fmt) and isinstance(fmt, IntegerFormat)):
            raise OperandError(
                "a requantizer is identified on an integer datapath with an integer format; leave out scale"
            )
        if (zero := checked_zero_point(zero_point, fmt)).size != 1:
            raise OperandError("the output stage takes one zero point")
        grid = QuantParams.whole(fmt, 1, zero.item())
        tensors["float64_scales"] = Signal.of_float64_bits(per_output(checked_scale(scale) / fmt.step, "scale"))
        tensors["outputs"] = Signal.of(fmt.exact_steps(measured, "measured"), fmt)
    workload = replace(workload.with_tensors(**tensors), grid=grid)
    evidence = Evidence(workload, None if known is None else known.reshape(matrices), in_values=True)
    found = explain(spec, [evidence], notes=notes)
    return replace(found, accelerator=Accelerator(found.accelerator.spec, chip.kernels))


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


def read_evidence(
    spec: Spec, paths: dict[str, Path | None], reading: Reading, depth: int | None = None
) -> tuple[Evidence, list[str]]:
    """Read the files `a`, `b`, `c` and `measured`, with notes on how that went. FILE:NAME picks from an archive.

    The counts say whether a and b have a line for each dot product, or are (M, K) and (K, N) matrices.
    """
    if has_blocks(spec):
        raise OperandError("loose files hold no block scales; identify from an export, or with hwsim.identify")
    words = {"a": Word.of(spec.inputs.number_format), "b": Word.of(spec.weights.number_format)}
    words |= dict.fromkeys(("c", "measured"), accumulator_word(spec))
    read = {key: _read(key, path, words[key], reading) for key, path in paths.items() if path is not None}
    for key, one in read.items():
        if key != "measured" and one.unknown is not None:
            raise DataError(f"{one.where(int(one.unknown.argmax()))}: an operand is unknown")
        low, high = words[key].limits
        if key in "ab" and (bad := np.asarray((one.stored < low) | (one.stored > high), bool)).any():
            raise DataError(f"{one.where(int(bad.argmax()))}: {one.stored[bad][0]} is not a value of {words[key]}")
    a, b = _operands(read["a"], read["b"], read["measured"], depth)
    shape, measured = (len(a), a.shape[1], b.shape[2]), read["measured"]
    tensors = {"inputs": Signal(a, words["a"]), "weights": Signal(b, words["b"])}
    if _has_rows(measured) and len(a) == 1 and 1 not in shape[1:] and measured.shape[-1] != shape[2]:
        raise DataError(f"{measured.path} has the shape {measured.shape}, and a @ b has {shape[1:]}")
    tensors["accumulators"] = Signal(measured.stored.reshape(shape), words["measured"])
    if c := read.get("c"):
        tensors["start"] = Signal(_broadcastable(c, shape), words["c"])
    known = None if measured.unknown is None else ~measured.unknown.reshape(shape)
    notes = [f"{key}: {note}" for key, one in read.items() for note in one.notes]
    notes += [f"{np.count_nonzero(~known):,} unknown results were left out"] if known is not None else []
    return Evidence(Workload("operands", spec, tensors), known), notes


def _has_rows(file: Measurement) -> bool:
    return len(file.shape) > 1 and file.shape[-1] > 1


def _broadcastable(c: Measurement, shape: tuple[int, int, int]) -> Array:
    """c has a number for each result, column or row. A list that could be either says which by its lines."""
    count, (_, rows, cols) = len(c.stored), shape
    if count == np.prod(shape):
        return c.stored.reshape(shape)
    is_column = count == rows and (count != cols or c.shape[-1] == 1)
    if not is_column and count not in (1, cols):
        raise DataError(f"{c.where(count - 1)}: c ends with {count:,} numbers, not {np.prod(shape):,}")
    return c.stored.reshape((1, -1, 1) if is_column else (1, 1, -1))


def _read(key: str, path: Path, word: Word, reading: Reading) -> Measurement:
    """The flags describe the measured file, and --bits also c, which is the same register.

    An operand's file takes the flags on digits and signs only if it cannot be read without them.
    """
    file, _, name = str(path).rpartition(":")
    has_name = not path.exists() and Path(file).is_file()
    own = reading if key == "measured" else Reading()
    own = replace(own, name=name) if has_name else own
    shared = replace(own, radix=reading.radix, signed=reading.signed, decimals=reading.decimals)
    widths = (reading.bits, None) if key == "c" else (own.bits,)
    # Hardware with a narrow float accumulator is often handed a float32 c.
    rounds, errors = key == "c" and word.format is not None, []
    for attempt in dict.fromkeys(replace(flags, bits=bits) for bits in widths for flags in (own, shared)):
        try:
            return read_measurement(file if has_name else path, word, attempt, rounds=rounds)
        except DataError as error:
            errors.append(error)
    raise errors[-1]


def _operands(a: Measurement, b: Measurement, measured: Measurement, depth: int | None) -> tuple[Array, Array]:
    results, (left, right) = len(measured.stored), (len(x.stored) for x in (a, b))
    if depth is None and len(a.shape) > 1 and a.shape[-1] > 1:
        depth = a.shape[-1]
    if depth is None:
        as_dots, as_matrices = left == right and left % results == 0, (left * right / results) ** 0.5
        fits = {left // results} if as_dots else set()
        if as_matrices.is_integer() and not (left % as_matrices or right % as_matrices):
            fits.add(int(as_matrices))
        if len(fits) != 1:
            raise DataError(f"{a.path} does not show how many products make one sum; give --depth K")
        [depth] = fits
    for one in (a, b):
        if (count := len(one.stored)) % depth:
            raise DataError(f"{one.where(count - 1)}: {count:,} numbers are no whole vectors of {depth}")
    rows, cols = left // depth, right // depth
    if rows == cols == results:
        return a.stored.reshape(rows, 1, depth), b.stored.reshape(rows, depth, 1)
    if len(a.shape) == len(b.shape) == 3 and a.shape[0] == b.shape[0] and rows * cols == results * a.shape[0]:
        if b.shape[1] == depth:
            return a.stored.reshape(a.shape), b.stored.reshape(b.shape)
    elif rows * cols == results and (len(b.shape) < 2 or b.shape[-1] in (1, cols)):
        return a.stored.reshape(1, rows, depth), b.stored.reshape(1, depth, cols)
    raise DataError(
        f"{measured.where(results - 1)}: it ends with {results:,} results, but a is {a.shape} and b {b.shape}; "
        "give each a line for each dot product, or give (M, K) and (K, N)"
    )
