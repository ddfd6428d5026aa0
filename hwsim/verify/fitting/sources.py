"""From a file, arrays or a bench's dumps of an export, to the fit that they call for."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array
from hwsim.datapaths.analog.placement import Placement
from hwsim.errors import DataError, OperandError, suggest
from hwsim.io import StrPath, text
from hwsim.spec import Spec, load_spec
from hwsim.verify.comparison.dumps import Dump, find_dumps
from hwsim.verify.exports import Case, Export
from hwsim.verify.fitting.adc_fit import AdcFit, fit_log
from hwsim.verify.fitting.cell_fit import CellFit, fit_cells
from hwsim.verify.fitting.log_columns import (
    ADC_ROLES,
    CELL_ROLES,
    GivenUnits,
    find_columns,
    read_adc_columns,
    read_cell_columns,
)
from hwsim.verify.fitting.reads import Converter, log_of, log_of_matrix, require_analog
from hwsim.verify.measurements import BenchTable, Reading, array_files, read_array, read_table
from hwsim.verify.vectors.signals import CONVERSIONS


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
    time_unit: str | None = None,
) -> AdcFit | CellFit:
    """`data` is a file, arrays by role (by default in µS and s), or a matrix of probabilities. See docs/fit.md."""
    require_analog(spec := load_spec(hw))
    source, where, notes = "arrays", "row {}".format, list[str]()
    units, table, is_file = GivenUnits(unit, time_unit), None, isinstance(data, str | os.PathLike)
    if isinstance(data, str | os.PathLike):
        path, source, stated = os.fspath(data), Path(data).name, columns or {}
        if (table := _table(spec, path, name, stated)) is None:
            data = read_array(path, Reading(name=name))
        else:
            where = table.where  # type: ignore[assignment]
            is_cells = bool(stated.keys() & CELL_ROLES.keys()) if stated else _has_cell_headings(table)
            data, notes = read_cell_columns(table, stated, units) if is_cells else read_adc_columns(table, stated, spec)

    is_cells = isinstance(data, Mapping) and "conductance" in data
    idle: dict[str, object] = {"tabular": tabular or None, "chip": chip, "condition": condition}
    idle = idle if is_cells else {"unit": unit, "time-unit": time_unit}
    idle |= {"sums": sums} if isinstance(data, Mapping) else {}
    idle |= {"columns": columns or None} if table is None else {}
    idle |= {"name": name} if table is not None or not is_file else {}
    if given := [flag for flag, value in idle.items() if value is not None]:
        raise OperandError(f"--{given[0]} does nothing for {source}, which holds {'cell' if is_cells else 'ADC'} reads")
    if not isinstance(data, Mapping):
        return fit_log(spec, log_of_matrix(spec, data, sums, source), source, tabular, chip, condition)
    _check_roles(data, source, is_cells)
    if is_cells:
        cells = fit_cells(spec, data if is_file else units.applied(data), source)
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


def _table(spec: Spec, path: str, name: str | None, stated: Mapping[str, str]) -> BenchTable | None:
    """Return None for a matrix: a lone array, or text with a column for each code and none of a log's headings."""
    if text.suffix_of(path) in array_files.ARRAY_SUFFIXES:
        return None if name is not None or len(array_files.arrays_in(path)) == 1 else read_table(path)
    table = read_table(path)
    if stated or any(find_columns(table, roles, {}) for roles in (ADC_ROLES, CELL_ROLES)):
        return table
    is_wider_than_a_log = not table.names and table.width > len(ADC_ROLES)
    return None if table.width == spec.adc.level_count or is_wider_than_a_log else table


def _has_cell_headings(table: BenchTable) -> bool:
    """Whether a log is of cells, even without a conductance, so that a message asks for that and not for codes."""
    if "code" in (for_adc := find_columns(table, ADC_ROLES, {})):
        return False
    for_cells = find_columns(table, CELL_ROLES, {})
    return "conductance" in for_cells or ("time" in for_cells and "ideal" not in for_adc)


CODES, SUMS = CONVERSIONS


def places(spec: Spec, shape: tuple[int, ...]) -> dict[str, Array]:
    """The `macro` and `column` of conversions with the axes g, m, n, row group, pass and slice."""
    g, _, n, group, _, digit = np.ogrid[tuple(map(slice, shape))]
    rows = spec.slicing.active_rows
    site = Placement(spec, "", shape[3] * rows, shape[2]).site(g, group * rows, n, digit)
    return {"macro": site.macro, "column": site.column}


def fit_dumps(
    export: Export,
    dumps: StrPath,
    spec: Spec | None = None,
    *,
    layers: Iterable[str] | None = None,
    reading: Reading | None = None,
    tabular: bool = False,
) -> AdcFit:
    """The spec is the export's own unless given."""
    if not any(CODES in case.entry.tensors for case in export.cases):
        raise DataError(f"{export.root} has no {CODES}; write patterns with hwsim export --characterize")
    found, missing = find_dumps(export, Path(dumps), layers, CODES)
    require_analog(spec := spec or found[0].case.spec)
    parts, unknown = zip(*(_conversions(spec, dump, reading or Reading()) for dump in found), strict=True)
    columns = {role: np.concatenate([part[role] for part in parts]) for role in parts[0]}
    ends = np.cumsum([len(part["code"]) for part in parts])
    log = log_of(spec, columns, lambda row: str(found[int(np.searchsorted(ends, row, side="right"))].path))
    notes = [f"left out, since they have no dump: {', '.join(missing)}"] * bool(missing)
    notes += [f"{sum(unknown):,} unknown codes were left out"] * any(unknown)
    return replace(fit_log(spec, log, Path(dumps).absolute().name, tabular, None, None), notes=tuple(notes))


def _conversions(spec: Spec, dump: Dump[Case], reading: Reading) -> tuple[dict[str, Array], int]:
    """Return a dump's known conversions by role, and the number of unknown ones."""
    case = dump.case
    if case.spec.slicing != spec.slicing or not np.array_equal(Converter.of(case.spec).edges, Converter.of(spec).edges):
        raise DataError(f"{case.name} was exported for other slices or another ADC range than the spec to be fitted")
    pair, sums = dump.read(reading), case.in_file_order(SUMS)
    is_known = np.ones(sums.shape, bool) if pair.unknown is None else ~pair.unknown
    columns = {"ideal": sums, "code": pair.measured} | (places(spec, sums.shape) if spec.macro.count else {})
    return {role: np.broadcast_to(x, sums.shape)[is_known] for role, x in columns.items()}, int((~is_known).sum())
