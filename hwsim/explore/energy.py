"""A user's table of the energy that each event costs."""

import csv
import io
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from hwsim.errors import DataError, suggest
from hwsim.files import StrPath, read_text
from hwsim.spec.yaml_text import Loader, parsing

EVENTS = {
    "mac": "macs",
    "bit_operation": "bit_operations",
    "cycle": "cycles",
    "input_bit": "input_traffic_bits",
    "weight_bit": "weight_traffic_bits",
    "sum_bit": "sum_traffic_bits",
    "adc_conversion": "adc_conversions",
}
"""Each with the count that it prices."""
MAX_BYTES = 64_000
_JOULES = {"aj": 1e-18, "fj": 1e-15, "pj": 1e-12, "nj": 1e-9, "uj": 1e-6, "μj": 1e-6, "mj": 1e-3, "j": 1.0}
_UNITS = "aJ, fJ, pJ, nJ, uJ, mJ and J"
_UNIT = re.compile(r"(?<![^\W_])[afpnuμm]?j(?![^\W_])")
# As in "pico J" and "1e-12 J", whose unit is not the joule.
_FACTOR = re.compile(
    r"(?<![^\W_])([afpnuμm]|atto|femto|pico|nano|micro|milli|[x×] ?\d+|\d*e[-−]\d+|10[\^*⁻-]\S+)[ _-]*$"
)
_AMOUNT = re.compile(r"\+?([\d.,]++)(e[-+]?\d++)?\s*(\w*)")
_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class EnergyTable:
    costs: Mapping[str, float]
    """By event."""
    unit: str | None = None
    """J, or None if the table names none, and its numbers are taken as they stand."""

    def __post_init__(self) -> None:
        for event, cost in self.costs.items():
            _check_event(event)
            if not 0 <= cost < 1e100:
                raise DataError(f"{event} must cost a number from 0 to 1e100, not {cost:g}")


def _check_event(event: str) -> None:
    if event not in EVENTS:
        raise DataError(f"unknown event '{event}'; {suggest(event, EVENTS)}")


def read_energy(path: StrPath) -> EnergyTable:
    """From `event: cost` lines of YAML, or a CSV file with a column of events and one of costs."""
    text = read_text(path, MAX_BYTES).replace("\ufeff", "").replace("\xa0", " ").removesuffix("\x1a")
    try:
        rows = _yaml_rows(text) if Path(path).suffix.lower() in (".yaml", ".yml", ".json") else _csv_rows(text)
        return _table(list(rows))
    except (DataError, csv.Error) as error:
        raise DataError(f"{path}: {error}") from error


def _event(cell: str) -> str:
    """Also from the name of its count, and from a plural."""
    name = re.sub(r"[\s-]+", "_", cell.strip().casefold())
    return next((event for event, count in EVENTS.items() if name in (event, f"{event}s", count)), name)


def _yaml_rows(text: str) -> Iterator[_Row]:
    """(line, [event, cost, unit])."""
    with parsing(DataError):
        document = Loader(text.expandtabs()).get_single_node()
    if not isinstance(document, yaml.MappingNode):
        raise DataError("an energy table has `event: cost` lines, such as mac: 1 pJ")
    rows = []
    for key, value in document.value:
        if not (isinstance(key, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode)):
            raise DataError(f"line {key.start_mark.line + 1}: expected `event: cost`, such as mac: 1 pJ")
        rows.append((key.start_mark.line + 1, key.value, value.value))
    units = [cost for _, event, cost in rows if _event(event) == "unit"]
    if len(units) > 1:
        raise DataError("unit is given twice")
    return ((line, [event, cost, "".join(units)]) for line, event, cost in rows if _event(event) != "unit")


def _split(text: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("#")]


def _csv_rows(text: str) -> Iterator[_Row]:
    """(line, [event, cost, unit]). The header is the row that names the events' column."""
    for delimiter in ";\t|,":
        rows = [row for row in _split(text, delimiter) if row[1][0].casefold() != f"sep={delimiter}"]
        for position, (line, cells) in enumerate(rows):
            names = [cell.casefold() for cell in cells]
            if len(cells) > 1 and "event" in names:
                return _under_header(line, names, rows[position + 1 :])
            if len(cells) > 1 and _event(cells[0]) in EVENTS:
                if position:
                    raise DataError(
                        f"line {rows[position - 1][0]} is neither the header event,energy nor a known event"
                    )
                return _under_header(0, ["event", "energy", "unit"], rows)
    raise DataError("no table of events and costs is in it; start with the header event,energy")


def _under_header(header_line: int, names: list[str], rows: list[_Row]) -> Iterator[_Row]:
    costs = [i for i, name in enumerate(names) if name.startswith(("energy", "cost")) or _UNIT.fullmatch(name)]
    if len(costs) != 1:
        raise DataError(f"line {header_line}: the header needs one column called energy, and has {len(costs)}")
    stated = _UNIT.search(heading := names[costs[0]])
    if _FACTOR.search(heading[: stated.start()][-40:]) if stated else re.search(r"[(\[]", heading):
        raise DataError(f"line {header_line}: the unit in '{heading}' is none of {_UNITS}")
    for line, cells in rows:
        if [cell.casefold() for cell in cells] == names:
            continue
        if any(cells[len(names) :]):
            raise DataError(f"line {line} has more cells than the header; write decimals with a point")
        named = dict(zip(names, cells, strict=False))
        unit = named.get("unit") or (stated[0] if stated else "")
        yield line, [named.get("event", ""), named.get(heading, ""), unit]


def _table(rows: list[_Row]) -> EnergyTable:
    costs: dict[str, float] = {}
    without_unit: list[int] = []
    has_commas = any("," in cost for _, (_, cost, _) in rows)
    for line, (name, cost, unit) in rows:
        try:
            if (event := _event(name)) in costs:
                raise DataError(f"{event} is given twice")
            _check_event(event)
            if has_commas and "." in cost:
                raise DataError(f"'{cost}' has a point, but the table has commas too; use only decimal points")
            costs[event], has_unit = _amount(cost, unit)
        except DataError as error:
            raise DataError(f"line {line}: {error}") from error
        without_unit += [line] * (not has_unit and costs[event] != 0)
    if not costs:
        raise DataError("it prices no event")
    if 0 < len(without_unit) < sum(map(bool, costs.values())):
        raise DataError(f"line {without_unit[0]}: this cost has no unit, though others have one")
    return EnergyTable(costs, None if without_unit else "J")


def _amount(cost: str, default_unit: str) -> tuple[float, bool]:
    """In joules if it has a unit, and whether it has."""
    found = _AMOUNT.fullmatch(cost.strip().casefold())
    if not found or not re.fullmatch(r"\d++[.,]?\d*|[.,]\d+", found[1]):
        raise DataError(f"the cost must be a number from 0, with or without a unit such as pJ, not '{cost}'")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", found[1]) and not found[2]:
        raise DataError(f"the comma in '{cost}' may mark decimals or thousands; write a point, or no separator")
    unit = found[3] or default_unit.strip().casefold()
    if unit and unit not in _JOULES:
        raise DataError(f"the unit '{unit}' is none of {_UNITS}")
    amount = float(found[1].replace(",", ".") + (found[2] or "")) * _JOULES.get(unit, 1.0)
    if not math.isfinite(amount):
        raise DataError(f"the cost '{cost}' is too large")
    return amount, bool(unit)
