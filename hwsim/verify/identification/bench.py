"""A bench's own operands and results, read from its files, for `hwsim compare` and `hwsim identify`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.multipliers import bias_settings
from hwsim.engine.output import bias_operand_bits
from hwsim.errors import DataError, HwsimError, OperandError
from hwsim.io import StrPath, text
from hwsim.spec import Spec
from hwsim.spec.stages import has_blocks
from hwsim.verify.identification.evidence import Evidence
from hwsim.verify.identification.operands import finite_scales, output_grid
from hwsim.verify.identification.other_formats import COMMON_FORMATS
from hwsim.verify.measurements import Measurement, Reading, read_array, read_measurement
from hwsim.verify.measurements.array_files import ARRAY_SUFFIXES, arrays_in
from hwsim.verify.measurements.contents import NO_FLAGS
from hwsim.verify.vectors.signals import FLOAT32, RESULTS, Signal, accumulator_word
from hwsim.verify.vectors.workload import Workload
from hwsim.verify.words import Word

_ARRAYS = {
    **{key: key for key in ("a", "b", "c", "bias", "scale", "zero_point")},
    "d": "measured",
    "measured": "measured",
}
"""The field of `BenchFiles` that each array of an archive stands for."""
_FORMAT_FLAGS = {
    "a": "--set inputs.format",
    "b": "--set weights.format",
    **dict.fromkeys(("c", "measured"), "--set accumulator.format"),
}
_FORMS = "EXPORT DUMPS, BENCH.npz, or A B MEASURED"
_Shape = tuple[int, int, int]


@dataclass(frozen=True)
class BenchFiles:
    """Each field but `archive` has a flag of the same name. FILE:NAME picks an array or a column."""

    archive: StrPath | None = None
    """A file of named arrays, which stand in for the fields that are not given."""
    a: StrPath | None = None
    b: StrPath | None = None
    c: StrPath | None = None
    measured: StrPath | None = None
    bias: StrPath | None = None
    scale: StrPath | float | None = None
    """With a scale, the measured numbers are requantized outputs."""
    zero_point: StrPath | int | None = None
    format: str | None = None
    """The format of requantized outputs."""
    depth: int | None = None

    def with_arguments(self, paths: Sequence[str]) -> "BenchFiles":
        """Add the files that a command line lists: ARCHIVE, ARCHIVE MEASURED, or A B MEASURED."""
        roles = {0: (), 1: ("archive",), 2: ("archive", "measured"), 3: ("a", "b", "measured")}.get(len(paths))
        if roles is None or any(getattr(self, role) for role in roles) or not (paths or any(vars(self).values())):
            raise OperandError(f"give {_FORMS}, or --a, --b and --measured")
        return replace(self, **dict(zip(roles, paths, strict=True)))  # type: ignore[arg-type]


class BenchData(NamedTuple):
    evidence: Evidence
    measured: Measurement
    notes: list[str]


def is_archive(path: StrPath) -> bool:
    return text.suffix_of(str(path)) in set(ARRAY_SUFFIXES) - {".npy"} and Path(path).is_file()


def has_operands(path: StrPath) -> bool:
    return is_archive(path) and {"a", "b"} <= {name.lower() for name in arrays_in(str(path))}


def read_bench(spec: Spec, files: BenchFiles, reading: Reading = NO_FLAGS, tensor: str | None = None) -> BenchData:
    """The counts say whether a and b have a line for each dot product, or are (M, K) and (K, N) matrices."""
    if has_blocks(spec):
        raise OperandError("loose files hold no block scales; use an export, or hwsim.identify")
    files, notes = _completed(files, reading, tensor)
    register, grid = accumulator_word(spec), None
    if files.scale is not None:
        fmt, grid = output_grid(spec, files.format, _zero_point(files.zero_point))
    words = {"a": Word.of(spec.inputs.number_format), "b": Word.of(spec.weights.number_format)}
    words |= {"measured": register if grid is None else Word.of(fmt), "c": register, "bias": register}
    read = {}
    for key, word in words.items():
        if path := getattr(files, key):
            is_another_register = grid is not None and key != "measured"
            read[key] = _read(key, path, word, replace(reading, bits=None) if is_another_register else reading)
    for note in dict.fromkeys(note for one in read.values() for note in one.notes):
        notes.append(f"{', '.join(key for key, one in read.items() if note in one.notes)}: {note}")

    measured = read["measured"]
    a, b = _operands(read["a"], read["b"], measured, files.depth) if "a" in read else _idle_operands(measured)
    shape = len(a), a.shape[1], b.shape[2]
    if _has_rows(measured) and len(a) == 1 and 1 not in shape[1:] and measured.shape[-1] != shape[2]:
        raise DataError(f"{measured.path} has the shape {measured.shape}, and a @ b has {shape[1:]}")
    tensors = {"inputs": Signal(a, words["a"]), "weights": Signal(b, words["b"])}
    tensors[RESULTS[grid is not None]] = Signal(measured.stored.reshape(shape), words["measured"])
    if c := read.get("c"):
        tensors["start"] = Signal(_per_output("c", c.path, c.stored.reshape(c.shape), shape, notes), register)
    if bias := read.get("bias"):
        if Workload("bench", spec, tensors).datapath.bias_fraction_bits is None:
            raise OperandError("only an integer datapath has a bias register; give the bias with --c")
        held = _per_output("bias", bias.path, bias.stored.reshape(bias.shape), shape, notes).astype(np.int64)
        if (bits := bias_operand_bits(spec)) and (np.left_shift(*bias_settings(held, bits, -1)) != held).any():
            remedy = "give the biases that the chip was programmed with, or --set bias.operand_bits=null"
            raise DataError(f"{bias.path}: these are no {bits}-bit numbers with one left shift; {remedy}")
        tensors["bias"] = Signal(held, Word(spec.bias.bits))
    if grid is not None:
        scales = _per_output("scale", str(files.scale), _scales(files.scale, reading, notes), shape, notes)
        tensors["float64_scales"] = Signal.of_float64_bits(scales / fmt.step)
    known = None if measured.unknown is None else ~measured.unknown.reshape(shape)
    evidence = Evidence(Workload("bench", spec, tensors, grid), known, in_values=grid is not None)
    return BenchData(evidence, measured, notes)


def _completed(files: BenchFiles, reading: Reading, tensor: str | None) -> tuple[BenchFiles, list[str]]:
    """Fill in the archive's arrays, and check that the files go together."""
    if tensor not in (None, *RESULTS):
        raise OperandError(f"a bench's own results are {' or '.join(RESULTS)}, not '{tensor}'")
    notes, names = [], list[str]()
    if files.archive is not None:
        if Path(files.archive).exists() and not is_archive(files.archive):
            raise OperandError(f"{files.archive} holds no named arrays; give {_FORMS}")
        names = list(arrays_in(str(files.archive)))
        fields = {name: _ARRAYS.get(name.lower()) for name in names}
        if reading.name and not files.measured:
            fields = {name: key for name, key in fields.items() if key != "measured"} | {reading.name: "measured"}
        unwanted = ("scale", "zero_point") if tensor == "accumulators" else ()
        taken = {x: key for x, key in fields.items() if key and key not in unwanted and getattr(files, key) is None}
        if len(set(taken.values())) < len(taken):
            raise DataError(f"{files.archive} has two arrays for one role among {', '.join(taken)}; give FILE:NAME")
        files = replace(files, **{key: f"{files.archive}:{name}" for name, key in taken.items()})  # type: ignore[arg-type]
        named = {str(path).lower() for path in vars(files).values()}
        if rest := [name for name in names if f"{files.archive}:{name}".lower() not in named]:
            notes.append(f"these arrays of {files.archive} were not read: {', '.join(rest)}")
    tests_the_output_stage = files.c and files.scale is not None and not (files.a or files.b)
    for key in ("measured",) if tests_the_output_stage else ("a", "b", "measured"):
        if not getattr(files, key):
            there = f"{files.archive} has {', '.join(names)}, and no array {'d' if key == 'measured' else key}; "
            raise OperandError(f"{there * bool(names)}give --{key} FILE{':NAME' * bool(names)}")
    if files.scale is None and (files.format or files.zero_point is not None or tensor == "outputs"):
        raise OperandError("requantized outputs need --scale; for raw sums, the spec gives the format")
    if files.scale is not None and tensor == "accumulators":
        raise OperandError("--scale is for requantized outputs, and not for --tensor accumulators")
    return files, notes


def _file_and_name(path: object) -> tuple[str, str | None]:
    file, _, name = str(path).rpartition(":")
    return (file, name) if file and not Path(str(path)).exists() and Path(file).is_file() else (str(path), None)


def _read(key: str, path: StrPath, word: Word, reading: Reading) -> Measurement:
    """Where the spec's format does not fit a file, the error names formats that do."""
    try:
        found = _read_as(key, path, word, reading)
    except DataError as error:
        is_register = key not in ("a", "b")
        if key not in _FORMAT_FLAGS or "--" in str(error).rpartition(": ")[2] or (is_register and not word.format):
            raise
        if not (fitting := [one for one in _fitting_formats(key, path, reading) if one.format or not is_register]):
            raise
        narrowest = [one for one in fitting if one.bits == fitting[0].bits]
        start = "; floats also need --hw fp16" * (not word.format and any(one.format for one in narrowest))
        names = ", ".join(map(str, narrowest))
        raise DataError(f"{error}; give {_FORMAT_FLAGS[key]}=NAME (the file fits {names}){start}") from error
    if key != "measured" and found.unknown is not None:
        raise DataError(f"{found.where(int(found.unknown.argmax()))}: an operand is unknown")
    return found


def _fitting_formats(key: str, path: StrPath, reading: Reading) -> Iterator[Word]:
    for word in map(Word.named, COMMON_FORMATS):
        with suppress(HwsimError):
            _read_as(key, path, word, reading)
            yield word


def _read_as(key: str, path: StrPath, word: Word, reading: Reading) -> Measurement:
    """The flags describe the measured file, and --bits also c and the bias, which meet in the same register.

    Another file takes the flags on digits and signs only if it cannot be read without them.
    """
    file, name = _file_and_name(path)
    own = reading if key == "measured" else NO_FLAGS
    own = replace(own, name=name) if name else own
    shared = replace(own, radix=reading.radix, signed=reading.signed, decimals=reading.decimals)
    widths = (reading.bits, None) if key in ("c", "bias") else (own.bits,)
    # Hardware with a narrow float accumulator is often handed a float32 c.
    rounds, errors = key == "c" and word.format is not None, []
    for attempt in dict.fromkeys(replace(flags, bits=bits) for bits in widths for flags in (own, shared)):
        try:
            found = read_measurement(file, word, attempt, rounds=rounds)
            break
        except DataError as error:
            errors.append(error)
    else:
        raise errors[-1]
    low, high = (Word(64) if key == "bias" else word).limits
    if key not in ("c", "measured") and (bad := np.asarray((found.stored < low) | (found.stored > high), bool)).any():
        raise DataError(f"{found.where(int(bad.argmax()))}: {found.stored[bad][0]} is not a value of {word}")
    return found


def _zero_point(given: StrPath | int | None) -> int:
    with suppress(ValueError):
        return int(str(given or 0))
    file, name = _file_and_name(given)
    found = np.unique(read_array(file, Reading(name=name)))
    if len(found) > 1 or found[0] % 1:
        raise DataError(f"{given} must hold one whole number, since the output stage takes one zero point")
    return int(found[0])


def _scales(given: object, reading: Reading, notes: list[str]) -> Array:
    """Read a number, or a file of real numbers or of float32 bit patterns."""
    (file, name), scales = _file_and_name(given), None
    with suppress(ValueError):
        scales = np.array([float(file)])
    if scales is None:
        with suppress(DataError):
            scales = read_array(file, Reading(name=name))
        if scales is None or not (np.isfinite(scales).all() and (scales % 1).any()):
            found = _read("scale", str(given), FLOAT32, replace(reading, radix=None))
            scales = found.word.values(found.stored).reshape(found.shape)
            notes += [f"scale: {note}" for note in found.notes]
            if 0 < np.abs(scales).max() < np.finfo(np.float32).tiny:
                raise DataError(f"{given}: a scale is a real number or a float32 code; give multiplier / 2^shift")
    return finite_scales(scales)


def _has_rows(file: Measurement) -> bool:
    return len(file.shape) > 1 and file.shape[-1] > 1


def _per_output(key: str, path: str, x: Array, shape: _Shape, notes: list[str]) -> Array:
    """x has one number, or one for each result, column or row."""
    _, rows, cols = shape
    if x.size == math.prod(shape):
        return x.reshape(shape)
    if (x == x.flat[0]).all():
        return x.reshape(-1, 1, 1)[:1]
    is_by_row = x.size == rows
    if x.size == rows == cols:
        # A text file has one number a line either way. A bias or a scale is then a channel's, as in an export.
        is_array = text.suffix_of(_file_and_name(path)[0]) in ARRAY_SUFFIXES
        is_by_row = x.shape[-1] == 1 and (is_array or key == "c")
        if x.ndim == 1 or not is_array:
            notes.append(f"{key} was taken to have a number for each {'row' if is_by_row else 'column'}")
    if not is_by_row and x.size != cols:
        counts = ", ".join(f"{n:,}" for n in sorted({1, rows, cols} - {math.prod(shape)}))
        raise DataError(f"{path}: {key} ends with {x.size:,} numbers, not {counts} or {math.prod(shape):,}")
    return x.reshape((1, -1, 1) if is_by_row else (1, 1, -1))


def _idle_operands(measured: Measurement) -> tuple[Array, Array]:
    """A bench of the output stage alone has only c."""
    cols = measured.shape[-1] if _has_rows(measured) else 1
    return np.zeros((1, len(measured.stored) // cols, 1), np.uint8), np.zeros((1, 1, cols), np.uint8)


def _operands(a: Measurement, b: Measurement, measured: Measurement, depth: int | None) -> tuple[Array, Array]:
    results, (left, right) = len(measured.stored), (len(x.stored) for x in (a, b))
    if depth is None and _has_rows(a):
        is_by_element = a.shape == b.shape and left == results and a.shape[-2] != a.shape[-1]
        depth = 1 if is_by_element else a.shape[-1]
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
