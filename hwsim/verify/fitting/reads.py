"""A spec's ADCs, and their reads as a histogram, so that a raw log and its counts give one fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array, as_numbers
from hwsim.datapaths.analog import AnalogDatapath
from hwsim.errors import DataError, SpecError
from hwsim.spec import Spec
from hwsim.spec.analog import AdcRange
from hwsim.spec.arrays import array_of
from hwsim.spec.slicing import adc_ends


def require_analog(spec: Spec) -> None:
    AnalogDatapath.of(spec, f"{spec.name} is digital, and a fit needs an analog array, such as --hw xnor-sram")


@dataclass(frozen=True)
class Converter:
    """A spec's ADCs. Arrays have an entry for each weight slice, whose ADCs may differ in range."""

    low: Array
    high: Array
    edges: Array
    """Code c stands for inputs from edges[:, c] to edges[:, c + 1]; the outer two are infinite."""

    @classmethod
    def of(cls, spec: Spec) -> "Converter":
        require_analog(spec)
        if (levels := spec.adc.level_count) is None:
            raise SpecError("an ideal ADC has no codes to fit; give --set adc.bits=N")
        if spec.adc.range is AdcRange.CALIBRATED:
            raise SpecError(
                f"{spec.name} calibrates its ADC's range for each layer; "
                "give the bench's, as --set adc.low=SUM --set adc.high=SUM, or --set adc.range=full"
            )
        low, high = np.array(adc_ends(spec, spec.slicing), np.float64).T
        if spec.adc.thresholds is None:
            inner = low[:, None] + (high - low)[:, None] * (np.arange(1, levels) - 0.5) / (levels - 1)
        else:
            inner = np.broadcast_to(array_of(spec.adc.thresholds), (len(low), levels - 1))
        return cls(low, high, np.pad(inner, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf)))

    @property
    def levels(self) -> int:
        return int(self.edges.shape[1]) - 1

    @property
    def step(self) -> float:
        """The mean step between levels."""
        return float(np.mean(self.high - self.low)) / (self.levels - 1)

    @property
    def is_shared(self) -> bool:
        return bool((self.edges == self.edges[0]).all())

    def position(self, y: Array, slices: Array) -> Array:
        """Scale inputs to −1 at the lowest level and 1 at the highest."""
        return np.asarray((2 * y - (self.low + self.high)[slices]) / (self.high - self.low)[slices])

    def holds(self, y: Array, slices: Array) -> Array:
        return np.asarray(np.abs(self.position(y, slices)) <= 1)

    def codes(self, y: Array, slices: Array) -> Array:
        codes = np.empty(len(y), np.int64)
        for number, edges in enumerate(self.edges):
            codes[slices == number] = np.searchsorted(edges[1:-1], y[slices == number], side="right")
        return codes

    def values(self, codes: Array, slices: Array) -> Array:
        """Return the input midway between each code's edges, and the level itself for the outer two."""
        values = (self.edges[:, :-1] + self.edges[:, 1:]) / 2
        values[:, 0], values[:, -1] = self.low, self.high
        return np.asarray(values[slices, codes])


HELD_OUT = 0.25
NOMINAL_READS = 1000
"""What a row of probabilities is taken to rest on, where a test of significance needs a number."""
MOST_GROUPS = 1024
LABELS = ("chip", "condition", "cell", "level")
_MOST_COUNT, _ROUNDING = 1e12, 0.02


@dataclass(frozen=True)
class Histogram:
    """Counts of ADC reads. Rows are distinct, and sorted by their fields in order."""

    unit: Array
    """macro · array.cols + column."""
    slice: Array
    ideal: Array
    code: Array
    count: Array
    names_columns: bool = False
    names_macros: bool = False
    is_counted: bool = True
    """If this is false, the counts are probabilities times `NOMINAL_READS`."""

    def __len__(self) -> int:
        return len(self.count)

    def __getitem__(self, rows: Array) -> "Histogram":
        unit, slices, ideal, code, count = (x[rows] for x in (self.unit, self.slice, self.ideal, self.code, self.count))
        return replace(self, unit=unit, slice=slices, ideal=ideal, code=code, count=count)

    def merged(self) -> "Histogram":
        kept = self[self.count > 0]
        rows = kept[np.lexsort((kept.code, kept.ideal, kept.slice, kept.unit))]
        starts = run_starts(rows.unit, rows.slice, rows.ideal, rows.code)
        return replace(rows[starts], count=np.add.reduceat(rows.count, starts))

    def pooled(self) -> "Histogram":
        """Return the reads as if they came from one column."""
        return replace(self, unit=np.zeros_like(self.unit)).merged() if self.unit.any() else self

    def split(self) -> tuple["Histogram", "Histogram"]:
        """Return reads to fit on and reads to score on. Probabilities have no single reads, so they give up sums."""
        if self.is_counted:
            held = np.random.default_rng(0).binomial(self.count.astype(np.int64), HELD_OUT).astype(np.float64)
        else:
            held = self.count * (np.unique(self.ideal, return_inverse=True)[1] % round(1 / HELD_OUT) == 1)
        one, other = (replace(self, count=count)[count > 0] for count in (self.count - held, held))
        return one, other

    def total(self, x: Array | float, units: int) -> Array:
        """Sum `x` over each unit's reads."""
        return np.bincount(self.unit, self.count * x, units)


def run_starts(*keys: Array) -> Array:
    is_new = np.arange(len(keys[0])) == 0
    for key in keys:
        is_new[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(is_new)


def as_array(given: ArrayLike, name: str, is_numeric: bool = True) -> Array:
    if hasattr(given, "detach"):  # A torch tensor, perhaps of bfloat16 or on another device.
        given = as_numbers(given, name)
    try:
        x = np.asarray(given)
    except ValueError:
        raise DataError(f"{name} has rows of different lengths") from None
    if is_numeric and x.dtype.kind == "c":
        raise DataError(f"{name} holds complex numbers")
    try:
        return np.asarray(x, np.float64) if is_numeric else x
    except (ValueError, TypeError, OverflowError):
        raise DataError(f"{name} holds something that is not a number") from None


def flattened(columns: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """Broadcast the columns together. All but the `LABELS` become floats."""
    arrays = [as_array(x, f"the column {role}", role not in LABELS) for role, x in columns.items()]
    try:
        together = np.broadcast_arrays(*arrays)
    except ValueError:
        raise DataError(f"the columns' shapes differ: {', '.join(str(x.shape) for x in arrays)}") from None
    return {role: x.ravel() for role, x in zip(columns, together, strict=True)}


Log = Mapping[tuple[str | None, str | None], Histogram]
"""The reads of each chip and condition."""


def log_of(spec: Spec, columns: Mapping[str, ArrayLike], where: Callable[[int], str] = "row {}".format) -> Log:
    """Count `ideal` and `code`, with any of `count`, `column`, `macro`, `chip` and `condition`, which broadcast."""
    adc, slices = Converter.of(spec), len(spec.slicing.weights.digits)
    given = flattened(columns)
    ideal = given["ideal"]

    def refuse(name: str, bad: Array, why: str) -> None:
        if bad.any():
            raise DataError(f"{where(int(bad.argmax()))}: {name} is {given[name][bad.argmax()]:.12g}, but {why}")

    def whole(name: str, default: int, end: float, why: str) -> Array:
        x = given[name] if name in given else np.full(len(ideal), default)
        refuse(name, ~((x >= 0) & (x < end)), why)
        refuse(name, x % 1 != 0, "it must be a whole number")
        return x.astype(np.int64)

    ranges = np.array([spec.slicing.sum_range(digit) for digit in spec.slicing.weights.digits])
    least, most, macros = ranges.min(), ranges.max(), spec.macro.count or 1
    refuse("ideal", ~((ideal >= least) & (ideal <= most)), f"the sums of {spec.name} run from {least:,} to {most:,}")
    code = whole("code", 0, adc.levels, f"the ADC's codes run from 0, its lowest level, to {adc.levels - 1}")
    count = whole("count", 1, _MOST_COUNT, f"a count is from 0 to {_MOST_COUNT:g}")
    column = whole("column", 0, spec.array.cols, f"array.cols is {spec.array.cols}, and columns count from 0")
    macro = whole("macro", 0, macros, f"macro.count is {spec.macro.count or 'not set'}, and macros count from 0")
    if "column" not in given and not adc.is_shared:
        raise DataError("the weight slices have ADCs of different ranges, so the log needs a column named column")
    if not count.any():
        raise DataError("the log has no reads")

    unit = (macro * spec.array.cols + column) * ("column" in given)
    names = "column" in given, "column" in given and "macro" in given
    reads = Histogram(unit, column % slices * (not adc.is_shared), ideal, code, count.astype(np.float64), *names)
    (chips, chip), (conditions, condition) = (_labels(given.get(name), len(ideal)) for name in ("chip", "condition"))
    group = chip * len(conditions) + condition
    if len(groups := np.unique(group[count > 0])) > MOST_GROUPS:
        raise DataError(f"the log has {len(groups):,} pairs of chip and condition, past the limit of {MOST_GROUPS:,}")
    return {(chips[g // len(conditions)], conditions[g % len(conditions)]): reads[group == g].merged() for g in groups}


def _labels(texts: Array | None, rows: int) -> tuple[list[str | None], Array]:
    if texts is None:
        return [None], np.zeros(rows, np.int64)
    numbers: dict[str | None, int] = {}
    found = np.array([numbers.setdefault(str(text), len(numbers)) for text in texts.tolist()], np.int64)
    return list(numbers), found


def log_of_matrix(spec: Spec, matrix: ArrayLike, sums: tuple[float, float] | None, name: str = "the matrix") -> Log:
    """P(code | ideal sum), for the macro or for each column. Its rows are evenly spaced from sums[0] to sums[1]."""
    table, levels = as_array(matrix, name), Converter.of(spec).levels
    if table.ndim not in (2, 3) or table.shape[-2] < 2:
        raise DataError(f"{name} has the shape {table.shape}, and not sums by codes, or columns by sums by codes")
    if table.shape[-1] != levels:
        advice = "transpose it" if table.shape[-2] == levels else "--set adc.levels, adc.low and adc.high"
        raise DataError(f"{name} has {table.shape[-1]} codes in a row, but the ADC has {levels} levels; {advice}")
    totals = table.sum(-1)
    if (bad := ~((table >= 0).all(-1) & (np.abs(totals - 1) <= _ROUNDING))).any():
        at = np.unravel_index(bad.argmax(), bad.shape)
        why = f"holds {table[at].min():g}" if table[at].min() < 0 else f"adds up to {totals[at]:g}"
        raise DataError(f"{name} is no table of probabilities: row {at[-1] + 1} {why}")
    rows = table.shape[-2]
    first, last = sums or _all_sums(spec, rows, name)
    columns: dict[str, Array] = {"ideal": np.linspace(first, last, rows)[:, None], "code": np.arange(levels)}
    columns |= {"column": np.arange(len(table))[:, None, None]} if table.ndim == 3 else {}
    # Counts are whole, so probabilities pass through as very many reads.
    many = _MOST_COUNT / 2
    [reads] = log_of(spec, columns | {"count": np.rint(table / totals[..., None] * many)}, lambda _: name).values()
    return {(None, None): replace(reads, count=reads.count * NOMINAL_READS / many, is_counted=False)}


def _all_sums(spec: Spec, rows: int, name: str) -> tuple[int, int]:
    slicing = spec.slicing
    low, high = slicing.sum_range(slicing.weights.digits[0])
    is_even = slicing.inputs.most == slicing.weights.most == 1 and low == -high  # Sums of ±1 go in steps of 2.
    if rows not in (high - low + 1, (high + 1) * is_even):
        raise DataError(
            f"{name} has {rows} rows, and the sums run from {low} to {high}; give its own as --sums LOW:HIGH"
        )
    return low, high
