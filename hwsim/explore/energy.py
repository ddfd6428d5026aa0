"""A user's table of the energy that each event costs, and the area that each part takes."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import yaml

from hwsim.errors import DataError, suggest
from hwsim.explore.formulas import parsed
from hwsim.io import StrPath
from hwsim.io.tables import Row, Sheet
from hwsim.spec.yaml_text import Loader, parsing
from hwsim.verify.measurements.units import ENERGY, TableUnits, UnitFactor, heads_units

EVENTS = {
    "mac": "macs",
    "bit_operation": "bit_operations",
    "cycle": "cycles",
    "input_bit": "input_traffic_bits",
    "weight_bit": "weight_traffic_bits",
    "sum_bit": "sum_traffic_bits",
    "adc_conversion": "adc_conversions",
    "sram_bit": "sram_bits",
    "dram_bit": "dram_bits",
    "vector_element": "vector_elements",
    "toggle": "toggles",
}
"""Each event, with the count that it prices."""
AREAS = ("pe_area", "sram_area", "lane_area", "fixed_area")
"""Of one PE, one KiB of SRAM, one lane of the vector unit, and all the rest."""
MAX_BYTES = 64_000
_AREA_UNITS = {
    f"{length}{square}": size for length, size in (("um", 1), ("μm", 1), ("mm", 1e6)) for square in ("2", "²", "^2")
}
_FORMULA = re.compile(r"([^*×]*)[*×]?(.*)", re.DOTALL)
_PER = re.compile(r"(?:/|(?<![^\W_])per[\s_-])[\s_]*([^\W_]+)", re.I)
_ANY_EVENT = ("event", "op", "operation", "action", "use", "count", "unit")
_AMOUNT = re.compile(r"\+?([\d.,]++)(e[-+]?\d++)?\s*([\w^]*)")
_YAML_SUFFIXES = (".yaml", ".yml", ".json")


class _Price(NamedTuple):
    line: int
    event: str
    cost: str
    unit: UnitFactor | None
    """The unit of a cost that states none itself."""


@dataclass(frozen=True)
class EnergyTable:
    costs: Mapping[str, float]
    """The cost of each event."""
    unit: str | None = None
    """J, or None if the table names none, and its numbers are taken as they stand."""
    areas: Mapping[str, float] = field(default_factory=dict)
    """In µm²."""
    formulas: Mapping[str, str] = field(default_factory=dict)
    """What some of the costs and areas are multiplied by."""

    def __post_init__(self) -> None:
        for known, entries in ((EVENTS, self.costs), (AREAS, self.areas)):
            for event, cost in entries.items():
                _check_event(event, known)
                if not 0 <= cost < 1e100:
                    raise DataError(f"{event} must cost a number from 0 to 1e100, not {cost:g}")

    def price(self, entry: str, hardware: Mapping[str, float | None]) -> float:
        amount = (self.areas if entry in AREAS else self.costs)[entry]
        return amount * parsed(self.formulas[entry])(hardware) if entry in self.formulas else amount


def _check_event(event: str, known: Collection[str] = (*EVENTS, *AREAS)) -> None:
    if event not in known:
        raise DataError(f"unknown event '{event}'; {suggest(event, known)}")


def read_energy(path: StrPath) -> EnergyTable:
    """Read `event: cost` lines of YAML, or a table with a column of events and one of costs."""
    sheet = Sheet.read(path, MAX_BYTES)
    sheet, is_yaml = replace(sheet, text=sheet.text.replace("\xa0", " ")), Path(path).suffix.lower() in _YAML_SUFFIXES
    try:
        return _table(list(_yaml_rows(sheet.text) if is_yaml else _table_rows(sheet)))
    except DataError as error:
        raise DataError(f"{path}: {str(error).removeprefix(f'{path}, ')}") from error


def _event(cell: str) -> str:
    """Return the event that a cell names, also by its count's name or in the plural."""
    name = re.sub(r"[\s-]+", "_", cell.strip().casefold())
    return next((event for event, count in EVENTS.items() if name in (event, f"{event}s", count)), name)


def _yaml_rows(text: str) -> Iterator[_Price]:
    with parsing(DataError):
        document = Loader(text.expandtabs()).get_single_node()
    if not isinstance(document, yaml.MappingNode):
        raise DataError("an energy table has `event: cost` lines, such as mac: 1 pJ")
    rows = []
    for key, value in document.value:
        if not (isinstance(key, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode)):
            raise DataError(f"line {key.start_mark.line + 1}: expected `event: cost`, such as mac: 1 pJ")
        rows.append((key.start_mark.line + 1, key.value, value.value))
    units = [cost for _, event, cost in rows if heads_units(event)]
    if len(units) > 1:
        raise DataError("unit is given twice")
    return (_Price(line, event, cost, ENERGY.unit(*units)) for line, event, cost in rows if not heads_units(event))


def _table_rows(sheet: Sheet) -> Iterator[_Price]:
    """The header is the row that names the events' column."""
    for delimiter in sheet.tops(";\t|,"):
        rows = [row for row in sheet.rows(delimiter) if not row.cells[0].startswith("#")]
        for position, (line, cells) in enumerate(rows):
            names = [cell.casefold() for cell in cells]
            if len(cells) > 1 and "event" in names:
                return _under_header(line, cells, rows[position + 1 :])
            if len(cells) > 1 and _event(cells[0]) in (*EVENTS, *AREAS):
                if position:
                    raise DataError(
                        f"line {rows[position - 1][0]} is neither the header event,energy nor a known event"
                    )
                return _under_header(0, ["event", "energy", "unit"], rows)
    raise DataError("no table of events and costs is in it; start with the header event,energy")


def _under_header(header_line: int, headings: list[str], rows: list[Row]) -> Iterator[_Price]:
    names = [heading.casefold() for heading in headings]
    costs = [k for k, name in enumerate(names) if name.startswith(("energy", "cost")) or ENERGY.find(name)]
    if len(costs := [k for k in costs if not heads_units(names[k])]) != 1:
        raise DataError(f"line {header_line}: the header needs one column called energy, and has {len(costs)}")
    if wide := [line for line, cells in rows if any(cells[len(names) :])]:
        raise DataError(f"line {wide[0]} has more cells than the header; write decimals with a point")
    rows = [Row(line, cells + [""] * (len(names) - len(cells))) for line, cells in rows]
    rows = [row for row in rows if [cell.casefold() for cell in row.cells] != names]
    event, cost = names.index("event"), costs[0]
    has_units_row = bool(rows) and not _event(rows[0][1][event]).strip("_()[]:").removesuffix("s").removesuffix("unit")
    unit_rows = [rows.pop(0)[1]] if has_units_row and not _AMOUNT.match(rows[0][1][cost]) else []
    for line, cells in (row for row in rows if _event(row.cells[event]) in AREAS):
        amount, formula = _FORMULA.findall(cells[cost])[0]
        unit = "".join(cell for cell in cells if cell.casefold() in _AREA_UNITS)
        yield _Price(line, cells[event], f"{amount} {unit}" + f"*{formula}" * bool(formula), None)
    rows = [row for row in rows if _event(row.cells[event]) not in AREAS]

    def distinct(column: int) -> set[str]:
        return {_without_per(cells[column]) for _, cells in rows}

    others = {k: partial(distinct, k) for k in range(len(names)) if k not in (event, cost)}
    plain_headings, *plain_rows = ([*map(_without_per, row)] for row in (headings, *unit_rows))
    units = TableUnits(plain_headings, plain_rows, {cost: ENERGY}, others)
    for line, cells in rows:
        own = [cells[k] for k in units.unit_columns.values()]
        try:
            _check_per(_event(cells[event]), headings[cost], *(row[cost] for row in unit_rows), *own)
            yield _Price(line, cells[event], cells[cost], units.of(cost, *map(_without_per, own)))
        except DataError as error:
            raise DataError(f"line {line if own else header_line}: {error}") from error


def _without_per(text: str) -> str:
    """Turns pJ/op into pJ, and leaves `energy / pJ` as it is."""
    return _PER.sub(lambda found: found[0] if ENERGY.find(found[1]) else "", text)


def _check_per(event: str, *texts: str) -> None:
    for word in _PER.findall(" ".join(texts)):
        if not ENERGY.find(word) and word.casefold().removesuffix("s") not in (*_ANY_EVENT, *event.split("_")):
            raise DataError(f"the cost of {event[:40]} is per {word[:40]}; give that of one event")


def _table(rows: list[_Price]) -> EnergyTable:
    costs, areas, formulas, without_unit = dict[str, float](), dict[str, float](), dict[str, str](), list[int]()
    amounts = [_FORMULA.findall(row.cost)[0] for row in rows]
    has_commas = any("," in amount for amount, _ in amounts)
    for (line, name, _, unit), (cost, formula) in zip(rows, amounts, strict=True):
        try:
            if (event := _event(name)) in costs | areas:
                raise DataError(f"{event} is given twice")
            _check_event(event)
            if has_commas and "." in cost:
                raise DataError(f"'{cost}' has a point, but the table has commas too; use only decimal points")
            if formula:
                parsed(formulas.setdefault(event, formula.strip()))
            amount, spelling = _amount(cost)
            if event in AREAS and spelling not in _AREA_UNITS:
                raise DataError(f"{event} needs its unit, um2 or mm2, beside the number")
            if event in AREAS:
                areas[event] = amount * _AREA_UNITS[spelling]
                continue
            unit = ENERGY.unit(spelling) or unit
        except DataError as error:
            raise DataError(f"line {line}: {error}") from error
        costs[event] = amount * (unit.factor if unit else 1.0)
        without_unit += [line] * (unit is None and amount != 0)
    if not costs and not areas:
        raise DataError("it prices no event")
    if 0 < len(without_unit) < sum(map(bool, costs.values())):
        raise DataError(f"line {without_unit[0]}: this cost has no unit, though others have one")
    return EnergyTable(costs, None if without_unit else "J", areas, formulas)


def _amount(cost: str) -> tuple[float, str]:
    """Return a cost's number, and any unit after it."""
    found = _AMOUNT.fullmatch(cost.strip().casefold())
    if not found or not re.fullmatch(r"\d++[.,]?\d*|[.,]\d+", found[1]):
        raise DataError(f"the cost must be a number from 0, with or without a unit such as pJ, not '{cost}'")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", found[1]) and not found[2]:
        raise DataError(f"the comma in '{cost}' may mark decimals or thousands; write a point, or no separator")
    amount = float(found[1].replace(",", ".") + (found[2] or ""))
    if not math.isfinite(amount):
        raise DataError(f"the cost '{cost}' is too large")
    return amount, found[3]
