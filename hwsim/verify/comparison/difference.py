"""How far one measured tensor is from the simulated one."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import OperandError
from hwsim.verify.comparison.pair import Finding, TensorPair, distance
from hwsim.verify.comparison.patterns import folded

_PIECE = 1 << 20


@dataclass(frozen=True, eq=False)
class PeMap:
    """Mismatches, counted by the PE that made them."""

    tensor: str
    rows: int
    cols: int
    counts: Array
    """Rows by columns; a single row where each sum passes through a whole column."""

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"counts": self.counts.tolist()}


def _pe_map(pair: TensorPair, bad: Array) -> PeMap | None:
    """Return None for a tensor that the array did not make."""
    if (tiling := pair.tiling) is None:
        return None
    edges = pair.array_index("row"), pair.array_index("col")
    per_output = bad.sum(axis=tuple({0, 1, 2} - {edge[0] for edge in edges if edge}), keepdims=True)
    outputs = np.nonzero(per_output)
    rows, cols = (outputs[edge[0]] % edge[1] if edge else 0 * outputs[0] for edge in edges)
    counts = np.zeros([edge[1] if edge else 1 for edge in edges], np.int64)
    np.add.at(counts, (rows, cols), per_output[outputs])
    return PeMap(pair.tensor, tiling.array.rows, tiling.array.cols, counts)


def summed_maps(maps: Iterable[PeMap]) -> list[PeMap]:
    """Add up the maps of each tensor and array. A wrong accumulator is also a wrong output, so those stay apart."""
    totals: dict[tuple[object, ...], PeMap] = {}
    for one in maps:
        key = one.tensor, one.rows, one.cols, one.counts.shape
        totals[key] = replace(one, counts=one.counts + totals[key].counts) if key in totals else one
    return list(totals.values())


@dataclass(frozen=True)
class Tolerance:
    """The errors that a noisy chip may have. With none of these set, every bit must be the same."""

    error: float | None = None
    """The largest error of a number, in LSBs or ULPs."""
    bias: float | None = None
    """The largest mean error of a column."""
    snr_db: float | None = None
    """The least SNR that a column may have."""

    def __post_init__(self) -> None:
        if any(limit is not None and not math.isfinite(limit) for limit in (self.error, self.bias, self.snr_db)):
            raise OperandError("a tolerance cannot be NaN or infinite, since every dump would be within it")

    @property
    def is_exact(self) -> bool:
        return self == Tolerance()


class ColumnErrors(NamedTuple):
    """The errors of one column, in LSBs or ULPs. `snr_db` is None without an error, or without a signal."""

    column: int
    count: int  # type: ignore[assignment]
    bias: float
    spread: float
    snr_db: float | None
    passes: bool


@dataclass(frozen=True)
class Mismatch:
    index: tuple[int, ...]
    """The index in the layer's own tensor, or in a plain file's shape."""
    where: str
    expected: int | float | str
    measured: int | float | str | None
    error: float | None
    position: dict[str, int] | None = None
    """Its g, m and n; beside the array, its row m and its place n in it."""
    tile: int | None = None
    pe: tuple[int, int] | None = None
    cycle: int | None = None


@dataclass
class Difference:
    name: str
    tensor: str
    file: str
    unit: str
    total: int
    mismatches: int = 0
    """Known numbers that differ; with a tolerance for each, those beyond it."""
    unknown: int = 0
    passes: bool = True
    largest_error: float | None = 0.0
    rms_error: float | None = 0.0
    first: Mismatch | None = None
    columns: list[ColumnErrors] = field(default_factory=list)
    """The errors by column of the array, where outputs have one."""
    channels: list[ColumnErrors] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    is_diagnosed: bool = False
    """Whether causes were looked for. Outputs of wrong accumulators have none of their own."""
    notes: tuple[str, ...] = ()
    pes: PeMap | None = field(default=None, compare=False, repr=False)
    """The PEs of the mismatched and unknown numbers. A document has only the sum over all layers."""

    def to_dict(self) -> dict[str, Any]:
        lines = {key: [line._asdict() for line in getattr(self, key)] for key in ("columns", "channels")}
        findings = [finding.to_dict() for finding in self.findings]
        own = {key: value for key, value in vars(self).items() if key != "pes"}
        return own | lines | {"first": self.first and asdict(self.first), "findings": findings}


def measure(pair: TensorPair, name: str, tolerance: Tolerance) -> Difference:
    wrong, unknown = pair.wrong, 0 if pair.known is None else int(np.count_nonzero(~pair.known))
    found = Difference(name, pair.tensor, pair.source.path, pair.word.unit, wrong.size)
    found.unknown, found.notes = unknown, pair.source.notes
    if tolerance.is_exact and not unknown and not wrong.any():
        return found
    errors, is_differing = np.zeros(wrong.shape, np.float64), wrong.any()
    step = max(_PIECE // wrong[:, 0].size, 1)
    for rows in (np.s_[:, first : first + step] for first in range(0, wrong.shape[1], step)):
        np.copyto(errors[rows], distance(pair.word, *(x[rows] for x in pair.matrices)), where=wrong[rows])
    is_far = np.isnan(errors)
    errors[is_far] = 0
    if pair.word.format is not None and tolerance.error is None:  # No mean or SNR can vouch for an infinity.
        is_far[wrong] |= ~np.isfinite([pair.word.values(x[wrong]) for x in pair.matrices]).all(axis=0)
    if tolerance.error is not None:
        is_far |= (errors > tolerance.error) | (errors < -tolerance.error)
    beyond = wrong if tolerance.is_exact else is_far
    found.mismatches = int(np.count_nonzero(beyond))
    if is_differing:
        found.largest_error = float(max(errors.max(), -errors.min()))
        found.rms_error = math.sqrt(float(np.vdot(errors, errors)) / max(wrong.size - unknown, 1))
    if found.mismatches or unknown:
        bad = beyond if pair.known is None else beyond | ~pair.known
        found.first, found.pes = _first(pair, bad), _pe_map(pair, bad)
    if not tolerance.is_exact:
        found.channels, found.columns = _lines(pair, errors, tolerance)
    lines = (*found.channels, *found.columns)
    found.passes = not (found.mismatches or unknown) and all(line.passes for line in lines)
    return found


def _first(pair: TensorPair, bad: Array) -> Mismatch:
    """Describe the first mismatch in the file, which for tiles is also the first in time."""
    positions, word, case = pair.positions, pair.word, pair.case
    flat = int(positions[bad].min())
    g, m, n = map(int, np.unravel_index(np.argmax(positions == flat), positions.shape))
    expected, measured = (x.reshape(-1)[flat : flat + 1] for x in (pair.expected, pair.measured))
    is_known = pair.unknown is None or not pair.unknown.reshape(-1)[flat]

    error = distance(word, expected, measured).item() if is_known else math.nan
    lanes, row = pair.packing.lanes, pair.expected.shape[-1]
    in_file = flat // row * (row + -row % lanes) + flat % row if len(pair.source.stored) > pair.expected.size else flat
    where, got = pair.source.where(in_file), word.shown(measured[0]) if is_known else None
    numbers = where, word.shown(expected[0]), got, None if math.isnan(error) else error
    if pair.unit is not None:
        origin = pair.unit.origin
        return Mismatch((m, n) if origin is None else origin.own_index(m, n), *numbers, {"m": m, "n": n})
    index = tuple(map(int, np.unravel_index(flat, pair.expected.shape)))
    if (tiling := pair.tiling) is None or (pair.bench and len(index) == 1):  # Lines have no place on the array.
        return Mismatch(index, *numbers)
    m //= positions.shape[1] // tiling.sizes.m  # ADC codes have several rows for each of the outputs'.
    place = tiling.last_place(g, m, n)
    if case is not None:
        index = (g, m, n) if case.geometry is None else case.geometry.index(g, m, n)
    sparsity = case and case.entry.sparsity
    saved = pair.bench.workload.savings.cycles if pair.bench else sparsity and sparsity.cycles_saved
    if saved:  # Places are known for the dense schedule only.
        return Mismatch(index, *numbers, {"g": g, "m": m, "n": n})
    return Mismatch(index, *numbers, {"g": g, "m": m, "n": n}, place.tile, (place.row, place.col), place.cycle)


def _lines(pair: TensorPair, errors: Array, tolerance: Tolerance) -> tuple[list[ColumnErrors], list[ColumnErrors]]:
    """Return the errors by output channel and by array column. SNR sets the values' spread against their errors."""
    word, (expected, measured) = pair.word, pair.matrices
    known = np.broadcast_to(True, errors.shape) if pair.known is None else pair.known
    if word.format is None:
        signal, noise = expected.astype(np.float64), errors
    else:
        signal = word.values(expected)
        with np.errstate(invalid="ignore"):
            noise = word.values(measured) - signal
        known = known & np.isfinite(noise)
        noise = np.where(known, noise, 0)
    signal[~known] = 0

    overall = float(signal.var(where=known)) or float(np.square(signal).max()) if known.any() else 0.0

    def along(axis: int, period: int, groups: int) -> list[ColumnErrors]:
        def total(x: Array) -> Array:
            return x.sum(axis=1).ravel() if groups > 1 else folded(x, axis, period)

        counts = total(known)
        n = np.maximum(counts, 1)
        bias, mean = total(errors) / n, total(signal) / n
        spread, power = (np.maximum(total(x * x) / n - centre**2, 0) for x, centre in ((errors, bias), (signal, mean)))
        # A column of one number, or of one value, has no variance of its own.
        power, lines = np.where(power > 0, power, overall), []
        for i, noise_power in enumerate((total(noise * noise) / n).tolist()):
            snr = 10 * math.log10(power[i] / noise_power) if noise_power and power[i] else None
            is_biased = tolerance.bias is not None and abs(bias[i]) > tolerance.bias
            is_noisy = tolerance.snr_db is not None and noise_power > 0 and (snr is None or snr < tolerance.snr_db)
            passes = not (is_biased or is_noisy)
            lines.append(ColumnErrors(i, int(counts[i]), float(bias[i]), math.sqrt(spread[i]), snr, passes))
        return lines

    geometry, on_array = pair.case and pair.case.geometry, pair.array_index("col")
    channels = along(2, errors.shape[2], len(errors) if geometry and geometry.window else 1)
    return channels, [] if on_array is None else along(*on_array, 1)
