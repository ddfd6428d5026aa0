"""The columns of a bench's log as arrays by role, in µS and seconds. What could be read in two ways is refused."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.spec import Spec
from hwsim.verify.fitting.converter import Converter
from hwsim.verify.fitting.headings import ABSENT, ADC_ROLES, CELL_ROLES, find_columns, plain_name, require, unused
from hwsim.verify.fitting.reads import LABELS, as_array, run_starts
from hwsim.verify.measurements import Table
from hwsim.verify.measurements.units import CONDUCTANCE, TIME, Quantity, TableUnits, Unit, plain_number

_QUANTITIES = {
    "time": TIME,
    **dict.fromkeys(("conductance", "target", "first"), CONDUCTANCE),
    "ideal": plain_number("an ideal sum", "counts"),
    "code": plain_number("a code", "lsb lsbs codes counts"),
    "count": plain_number("a count", "counts"),
}
_SECOND = Unit(1.0)
_LEAST_ROWS = 20
"""Fewer counts than this may rise from row to row by chance."""
# A word that a title or a comment presents as a unit, as in `times in hours` or `# t/ms`.
_PRESENTED = re.compile(r"(?:^|\bin |[(\[:=,;#_/\t])\s*([^\W\d_]+)\b(?!\s*[\d:=])")

Columns = tuple[dict[str, Array], list[str]]
"""By role, with notes."""


@dataclass(frozen=True)
class GivenUnits:
    """The user's units, for columns that state none."""

    conductance: str | None
    time: str | None

    def of(self, role: str) -> tuple[str, str]:
        """The flag for a role, and its value."""
        return ("--time-unit", self.time or "") if role == "time" else ("--unit", self.conductance or "")

    def applied(self, arrays: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
        converted = dict(arrays)
        for role in arrays.keys() & _QUANTITIES.keys():
            if unit := _QUANTITIES[role].unit(self.of(role)[1]):
                converted[role] = _converted(as_array(arrays[role], f"the column {role}"), unit)
        return converted


def read_cell_columns(table: Table, stated: Mapping[str, str], given: GivenUnits) -> Columns:
    found = find_columns(table, CELL_ROLES, stated)
    require(table, found, "time", "conductance")
    data, measured = _read(table, found), {role: k for role, k in found.items() if role in _QUANTITIES}
    with _blaming(table):
        units = _units(table, found)
        # A flag that no column needs must agree with the file, since it would otherwise do nothing.
        needed = {given.of(role)[0] for role, k in measured.items() if not units.is_stated(k)}
        for role, column in measured.items():
            flag, value = given.of(role)
            value = "" if flag in needed and units.is_stated(column) else value
            for text, rows in _rows_by_unit(table, units, column):
                unit = units.of(column, text, value)
                if unit is None and column in units.unit_columns:
                    raise DataError(f"some rows state the unit of their {role}, and others do not")
                unit = unit or _default_unit(table, role)
                _check_resistance(table, column, unit)
                data[role][rows] = _converted(data[role][rows], unit)
    for role in measured:
        if (is_infinite := np.isinf(data[role])).any():
            raise DataError(f"{table.where(int(is_infinite.argmax()))}: a resistance is 0, or a number is too large")
    return data, unused(table, [*found.values(), *units.unit_columns.values()])


def read_adc_columns(table: Table, stated: Mapping[str, str], spec: Spec) -> Columns:
    found = find_columns(table, ADC_ROLES, stated)
    require(table, found, "ideal", "code")
    data = _read(table, found, any(spec.slicing.sum_range(digit)[0] < 0 for digit in spec.slicing.weights.digits))
    with _blaming(table):
        units = _units(table, found)
        for column in (k for role, k in found.items() if role in _QUANTITIES):
            for text, _ in _rows_by_unit(table, units, column):
                units.of(column, text)
    if "ideal" not in stated:
        _check_sums(table, found["ideal"], data["ideal"], Converter.of(spec))
    if "count" in found and "count" not in stated and _are_row_numbers(data["count"]):
        del data["count"], found["count"]
    if "count" not in stated:
        _check_counts(table, found, data)
    return data, unused(table, [*found.values(), *units.unit_columns.values()])


@contextmanager
def _blaming(table: Table) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{table.path}: {str(error).removeprefix(table.path).lstrip(':, ')}") from error


def _read(table: Table, found: Mapping[str, int], has_negative_sums: bool = False) -> dict[str, Array]:
    """Where a logic analyzer gives bit patterns, only sums can be two's complement."""
    return {
        role: table.texts(k) if role in LABELS else table.numbers(k, signed=has_negative_sums and role == "ideal")
        for role, k in found.items()
    }


def _units(table: Table, found: Mapping[str, int]) -> TableUnits:
    measured: dict[int, Quantity] = {k: _QUANTITIES[role] for role, k in found.items() if role in _QUANTITIES}
    distinct = cache(lambda column: set(table.texts(column).tolist()))
    others = {k: partial(distinct, k) for k in range(table.width) if k not in found.values()}
    return TableUnits(table.headings, table.unit_rows, measured, others)


def _rows_by_unit(table: Table, units: TableUnits, column: int) -> Iterator[tuple[str, Array | slice]]:
    if column not in units.unit_columns:
        yield "", slice(None)
        return
    cells = table.texts(units.unit_columns[column])
    for text in sorted(set(cells.tolist())):
        yield text, cells == text


def _default_unit(table: Table, role: str) -> Unit:
    """Times are in seconds, unless a title or a comment suggests otherwise."""
    if role != "time":
        raise DataError(f"the unit of its {role} is not stated; give --unit {CONDUCTANCE.choices}")
    for word in _PRESENTED.findall("\n".join(table.remarks)):
        if TIME.find(word) not in (None, _SECOND) and not re.fullmatch(r".S", word):
            raise DataError(f"a title or comment mentions '{word}', but the times have no unit; give --time-unit")
    return _SECOND


def _check_resistance(table: Table, column: int, unit: Unit) -> None:
    if table.names and plain_name(table.names[column]) == "resistance" and not unit.is_reciprocal:
        raise DataError("a resistance cannot be in siemens; state its unit in its heading, as in resistance (ohm)")


def _converted(x: Array, unit: Unit) -> Array:
    with np.errstate(divide="ignore", over="ignore"):
        return unit.factor / x if unit.is_reciprocal else unit.factor * x


def _check_sums(table: Table, column: int, ideal: Array, adc: Converter) -> None:
    """Two of the headings for the ideal sum also stand for other things."""
    name, low = plain_name(table.names[column]), adc.low.min()
    is_code = name == "expected" and ideal.max() < adc.levels and (low, adc.step) != (0, 1)
    if ideal.min() >= 0 and (is_code or (name == "bitcount" and low < 0)):
        other = "codes" if is_code else "counts of matching bits"
        raise DataError(
            f"{table.path}: '{name}' may hold {other}, and a fit needs the ideal sums; "
            f"if it holds those, give --columns ideal={column + 1}"
        )


def _are_row_numbers(x: Array) -> bool:
    """Also if rows were sorted or dropped afterwards, or if the numbers start again."""
    if len(x) < _LEAST_ROWS:
        return False
    steps = np.diff(x)
    return bool((steps > 0).all() or (steps == 1).mean() > 0.75 or (np.diff(np.sort(x)) == 1).mean() > 0.9)


def _check_counts(table: Table, found: Mapping[str, int], data: Mapping[str, Array]) -> None:
    """A histogram has several codes for a sum and no row twice. Only then is a vague heading a count."""
    column = found.get("count")
    if column is None:
        candidates = [k for k in range(table.width) if k not in found.values()]
    else:
        candidates = [column] * (plain_name(table.names[column]) == "n")
    if not candidates:
        return
    inputs = [np.unique(x, return_inverse=True)[1] for role, x in data.items() if role not in ("code", "count")]
    order = np.lexsort((data["code"], *inputs))
    inputs, rows = [x[order] for x in inputs], len(order)
    is_distinct = len(run_starts(data["code"][order], *inputs)) == rows
    if column is not None:
        doubtful = [] if is_distinct else candidates
    else:
        is_histogram = is_distinct and len(run_starts(*inputs)) < 0.75 * rows
        doubtful = [k for k in candidates if is_histogram and _could_be_counts(table, k)]
    if doubtful:
        name = repr(table.names[doubtful[0]]) if doubtful[0] < len(table.names) else f"column {doubtful[0] + 1}"
        raise DataError(
            f"{table.path}: {name} may or may not count the reads of each row; "
            f"give --columns count={doubtful[0] + 1} or --columns count={ABSENT}"
        )


def _could_be_counts(table: Table, column: int) -> bool:
    try:
        x = table.numbers(column)
    except DataError:
        return False
    return bool(x.min() >= 0 and np.ptp(x)) and not _are_row_numbers(x)
