"""Fitting the ADC codes that a bench gave for an export."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths.analog.placement import Placement
from hwsim.errors import DataError
from hwsim.files import StrPath
from hwsim.spec import Spec
from hwsim.verify.comparison.dumps import Dump, find_dumps
from hwsim.verify.exports import Case, Export
from hwsim.verify.fitting.adc_fit import AdcFit, fit_log
from hwsim.verify.fitting.converter import Converter, require_analog
from hwsim.verify.fitting.reads import log_of
from hwsim.verify.measurements import Reading
from hwsim.verify.vectors.signals import CONVERSIONS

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
    """With the number that are unknown."""
    case = dump.case
    if case.spec.slicing != spec.slicing or not np.array_equal(Converter.of(case.spec).edges, Converter.of(spec).edges):
        raise DataError(f"{case.name} was exported for other slices or another ADC range than the spec to be fitted")
    pair, sums = dump.read(reading), case.in_file_order(SUMS)
    is_known = np.ones(sums.shape, bool) if pair.unknown is None else ~pair.unknown
    columns = {"ideal": sums, "code": pair.measured} | (places(spec, sums.shape) if spec.macro.count else {})
    return {role: np.broadcast_to(x, sums.shape)[is_known] for role, x in columns.items()}, int((~is_known).sum())
