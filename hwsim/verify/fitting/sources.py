"""From a file, or from arrays, to the fit that they call for."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, OperandError, suggest
from hwsim.files import StrPath
from hwsim.spec import Spec, load_spec
from hwsim.verify.fitting import headings
from hwsim.verify.fitting.adc_fit import AdcFit, fit_log
from hwsim.verify.fitting.cell_fit import CellFit, fit_cells
from hwsim.verify.fitting.converter import require_analog
from hwsim.verify.fitting.headings import ADC_ROLES, CELL_ROLES
from hwsim.verify.fitting.reads import LABELS, log_of, log_of_matrix
from hwsim.verify.measurements import Reading, Table, array_files, read_array, read_table, text

_MICROSIEMENS = {"s": 1e6, "ms": 1e3, "us": 1.0, "µs": 1.0, "μs": 1.0}
_OHMS = ("ohm", "ohms", "ω")
_SECONDS = {None: 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "min": 60.0, "h": 3600.0}


def fit(
    data: StrPath | Mapping[str, ArrayLike] | Array,
    hw: Spec | StrPath,
    *,
    tabular: bool = False,
    chip: str | None = None,
    condition: str | None = None,
    sums: tuple[float, float] | None = None,
    columns: Mapping[str, str] | None = None,
    unit: str | None = None,
    name: str | None = None,
) -> AdcFit | CellFit:
    """`data` is a file, arrays by role (conductances in µS), or a matrix of probabilities. See docs/fit.md."""
    require_analog(spec := load_spec(hw))
    source, where, notes = "arrays", "row {}".format, list[str]()
    if isinstance(data, str | os.PathLike):
        path, source, stated = os.fspath(data), Path(data).name, columns or {}
        if (table := _table(spec, path, name, stated)) is None:
            data = read_array(path, Reading(name=name))
        else:
            data, notes = _read_columns(table, stated, unit)
            where = table.where  # type: ignore[assignment]

    is_cells = isinstance(data, Mapping) and "conductance" in data
    for_codes = {"tabular": tabular or None, "chip": chip, "condition": condition}
    idle = (for_codes if is_cells else {"unit": unit}) | ({"sums": sums} if isinstance(data, Mapping) else {})
    if given := [flag for flag, value in idle.items() if value is not None]:
        raise OperandError(f"--{given[0]} does nothing for {source}, which holds {'cell' if is_cells else 'ADC'} reads")
    if not isinstance(data, Mapping):
        return fit_log(spec, log_of_matrix(spec, data, sums, source), source, tabular, chip, condition)
    _check_roles(data, source, is_cells)
    if is_cells:
        cells = fit_cells(spec, data, source)
        return replace(cells, notes=(*cells.notes, *notes))
    found = fit_log(spec, log_of(spec, data, where), source, tabular, chip, condition)
    return replace(found, notes=(*found.notes, *notes))


def _check_roles(data: Mapping[str, ArrayLike], source: str, is_cells: bool) -> None:
    roles = CELL_ROLES if is_cells else ADC_ROLES
    if unknown := data.keys() - roles.keys():
        role = min(unknown)
        raise DataError(f"'{role}' is no part of this kind of log; {suggest(role, roles)}")
    for choices in (["time"], ["target", "first", "cell"]) if is_cells else (["ideal"], ["code"]):
        if not data.keys() & choices:
            raise DataError(f"{source} has no column {' or '.join(choices)}")


def _table(spec: Spec, path: str, name: str | None, stated: Mapping[str, str]) -> Table | None:
    """None for a matrix: a lone array, or text with a column for each code and no heading that a log would have."""
    if text.suffix_of(path) in array_files.ARRAY_SUFFIXES:
        return None if name is not None or len(array_files.arrays_in(path)) == 1 else read_table(path)
    table = read_table(path)
    if stated or any(headings.find_columns(table, roles, {}) for roles in (ADC_ROLES, CELL_ROLES)):
        return table
    is_wider_than_a_log = not table.names and table.width > len(ADC_ROLES)
    return None if table.width == spec.adc.level_count or is_wider_than_a_log else table


def _has_cell_headings(table: Table) -> bool:
    """Also without a conductance, so that a message asks for that, and not for codes."""
    if "code" in (for_adc := headings.find_columns(table, ADC_ROLES, {})):
        return False
    for_cells = headings.find_columns(table, CELL_ROLES, {})
    return "conductance" in for_cells or ("time" in for_cells and "ideal" not in for_adc)


def _read_columns(table: Table, stated: Mapping[str, str], unit: str | None) -> tuple[dict[str, Array], list[str]]:
    is_cells = bool(stated.keys() & CELL_ROLES.keys()) if stated else _has_cell_headings(table)
    found = headings.find_columns(table, CELL_ROLES if is_cells else ADC_ROLES, stated)
    headings.require(table, found, *(("time", "conductance") if is_cells else ("ideal", "code")))
    data = {role: table.texts(k) if role in LABELS else table.numbers(k) for role, k in found.items()}
    for role in data.keys() & {"time", "conductance", "target", "first"}:
        heading = table.names[found[role]] if table.names else ""
        base, own = headings.split_unit(heading)
        if role != "time":
            data[role] = _in_microsiemens(table, data[role], role, own or (base if base in _OHMS else None), unit)
        elif own not in _SECONDS:
            raise DataError(f"{table.path}: '{heading}' is not in a unit of time")
        else:
            data[role] = data[role] * _SECONDS[own]
    return data, headings.unused(table, found)


def _in_microsiemens(table: Table, x: Array, role: str, in_heading: str | None, given: str | None) -> Array:
    unit = in_heading or (given or "").strip().lower()
    if unit in _MICROSIEMENS:
        return x * _MICROSIEMENS[unit]
    if unit not in _OHMS:
        problem = f"'{unit}' is no unit of conductance" if unit else f"the unit of its {role} is not stated"
        raise DataError(f"{table.path}: {problem}; give --unit S, mS, uS or ohm")
    if (x == 0).any():
        raise DataError(f"{table.where(int((x == 0).argmax()))}: a resistance is 0")
    return 1e6 / x
