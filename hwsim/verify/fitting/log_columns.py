"""The columns of a bench's log as arrays by role, in µS and seconds. What could be read in two ways is refused."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, suggest
from hwsim.spec import Spec
from hwsim.verify.fitting.reads import LABELS, Converter, as_array, run_starts
from hwsim.verify.measurements import BenchTable
from hwsim.verify.measurements.layout import column_of, listed, probe_names
from hwsim.verify.measurements.units import (
    CONDUCTANCE,
    TIME,
    Quantity,
    TableUnits,
    UnitFactor,
    plain_number,
    without_unit,
)

Roles = Mapping[str, str]
"""Each role's other headings, with blanks between them."""

ADC_ROLES: Roles = {
    "ideal": "ideal_sum ideal_sums sum expected expected_sum ideal_mac mac bitcount xac",
    "code": "codes adc adc_code adc_codes adc_out adc_output output_code observed measured measured_code",
    "count": "counts n hits occurrences",
    "column": "col column_id col_id column_index bitline",
    "macro": "macro_id bank",
    "chip": "chip_id die device",
    "condition": "corner",
}
CELL_ROLES: Roles = {
    "cell": "cell_id address addr",
    "time": "t seconds minutes hours days",
    "conductance": "g resistance r ohms",
    "target": "g_target target_conductance",
    "first": "g0 g_first initial first_conductance",
    "level": "state",
}
ABSENT = "none"
"""In place of a column, this says that no column has the role."""


def plain_name(heading: str) -> str:
    return without_unit((heading, *probe_names(heading))[-1])


def find_columns(table: BenchTable, roles: Roles, stated: Mapping[str, str]) -> dict[str, int]:
    """Positions by role. What is stated, as a heading or a number from 1, comes before a role's name and synonyms."""
    if unknown := stated.keys() - roles.keys():
        role = min(unknown)
        raise DataError(f"--columns: '{role}' is no part of this kind of log; {suggest(role, roles)}")
    absent = {role for role, name in stated.items() if name.lower() == ABSENT and not table.has(name)}
    found = {
        role: column_of(table.path, table.names, table.width, name)
        for role, name in stated.items()
        if role not in absent
    }
    if len(set(found.values())) < len(found):
        raise DataError("--columns names one column twice")
    free = {k: plain_name(name) for k, name in enumerate(table.names) if k not in found.values()}
    for role in (role for role in roles if role not in stated):
        matches = [k for k, name in free.items() if name == role]
        matches = matches or [k for k, name in free.items() if name in roles[role].split()]
        if len(matches) > 1:
            names = " and ".join(repr(table.names[k]) for k in matches)
            raise DataError(f"{table.path}: {names} could each be the {role}; give --columns {role}={matches[0] + 1}")
        if matches:
            found[role] = matches[0]
    return found


def require(table: BenchTable, found: Mapping[str, int], *roles: str) -> None:
    if missing := [role for role in roles if role not in found]:
        there = f"its columns are {listed(table.names)}" if table.names else "it has no header"
        flag = ",".join(f"{role}={'HEADING' if table.names else 'NUMBER'}" for role in missing)
        raise DataError(f"{table.path} has no column {' or '.join(missing)}; {there}; give --columns {flag}")


def unused(table: BenchTable, used: Collection[int]) -> list[str]:
    names = tuple(name for k, name in enumerate(table.names) if name and k not in used)
    return [f"the columns {listed(names)} were not used; --columns gives one a role"] * bool(names)


_QUANTITIES = {
    "time": TIME,
    **dict.fromkeys(("conductance", "target", "first"), CONDUCTANCE),
    "ideal": plain_number("an ideal sum", "counts"),
    "code": plain_number("a code", "lsb lsbs codes counts"),
    "count": plain_number("a count", "counts"),
}
_SECOND = UnitFactor(1.0)
_LEAST_ROWS = 20
"""Fewer counts than this may rise from row to row by chance."""
# A word that a title or a comment presents as a unit, as in `times in hours` or `# t/ms`.
_PRESENTED = re.compile(r"(?:^|\bin |[(\[:=,;#_/\t])\s*([^\W\d_]+)\b(?!\s*[\d:=])")

Columns = tuple[dict[str, Array], list[str]]
"""A log's arrays by role, and notes."""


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


def read_cell_columns(table: BenchTable, stated: Mapping[str, str], given: GivenUnits) -> Columns:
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


def read_adc_columns(table: BenchTable, stated: Mapping[str, str], spec: Spec) -> Columns:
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
def _blaming(table: BenchTable) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{table.path}: {str(error).removeprefix(table.path).lstrip(':, ')}") from error


def _read(table: BenchTable, found: Mapping[str, int], has_negative_sums: bool = False) -> dict[str, Array]:
    """Where a logic analyzer gives bit patterns, only sums can be two's complement."""
    return {
        role: table.texts(k) if role in LABELS else table.numbers(k, signed=has_negative_sums and role == "ideal")
        for role, k in found.items()
    }


def _units(table: BenchTable, found: Mapping[str, int]) -> TableUnits:
    measured: dict[int, Quantity] = {k: _QUANTITIES[role] for role, k in found.items() if role in _QUANTITIES}
    distinct = cache(lambda column: set(table.texts(column).tolist()))
    others = {k: partial(distinct, k) for k in range(table.width) if k not in found.values()}
    return TableUnits(table.headings, table.unit_rows, measured, others)


def _rows_by_unit(table: BenchTable, units: TableUnits, column: int) -> Iterator[tuple[str, Array | slice]]:
    if column not in units.unit_columns:
        yield "", slice(None)
        return
    cells = table.texts(units.unit_columns[column])
    for text in sorted(set(cells.tolist())):
        yield text, cells == text


def _default_unit(table: BenchTable, role: str) -> UnitFactor:
    """Times are in seconds, unless a title or a comment suggests otherwise."""
    if role != "time":
        raise DataError(f"the unit of its {role} is not stated; give --unit {CONDUCTANCE.choices}")
    for word in _PRESENTED.findall("\n".join(table.remarks)):
        if TIME.find(word) not in (None, _SECOND) and not re.fullmatch(r".S", word):
            raise DataError(f"a title or comment mentions '{word}', but the times have no unit; give --time-unit")
    return _SECOND


def _check_resistance(table: BenchTable, column: int, unit: UnitFactor) -> None:
    if table.names and plain_name(table.names[column]) == "resistance" and not unit.is_reciprocal:
        raise DataError("a resistance cannot be in siemens; state its unit in its heading, as in resistance (ohm)")


def _converted(x: Array, unit: UnitFactor) -> Array:
    with np.errstate(divide="ignore", over="ignore"):
        return unit.factor / x if unit.is_reciprocal else unit.factor * x


def _check_sums(table: BenchTable, column: int, ideal: Array, adc: Converter) -> None:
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
    """Whether a column numbers the rows, even if they were sorted or dropped afterwards, or it starts again."""
    if len(x) < _LEAST_ROWS:
        return False
    steps = np.diff(x)
    return bool((steps > 0).all() or (steps == 1).mean() > 0.75 or (np.diff(np.sort(x)) == 1).mean() > 0.9)


def _check_counts(table: BenchTable, found: Mapping[str, int], data: Mapping[str, Array]) -> None:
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


def _could_be_counts(table: BenchTable, column: int) -> bool:
    try:
        x = table.numbers(column)
    except DataError:
        return False
    return bool(x.min() >= 0 and np.ptp(x)) and not _are_row_numbers(x)
