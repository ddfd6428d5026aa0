"""The unit of a table's column, from its heading, a row of units or a column of units.

Nothing here splits text into cells, so any reader of tables can use it.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hwsim.errors import DataError

BIT_RANGE = re.compile(r"\s*\[(\d{1,5}):(\d{1,5})\]$")
_PREFIXES = {"atto": 1e-18, "femto": 1e-15, "pico": 1e-12, "nano": 1e-9, "micro": 1e-6, "milli": 1e-3, "": 1.0}
_WORD = re.compile(r"[^\W_]+|[/%]")
_BRACKETS = re.compile(r"[(\[{]([^()\[\]{}]*)[)\]}]")
_FOREIGN = re.compile(r"%|[gkmnpuμ]?([vaswfωj]|hz|ohms?)|°?c|db|lsbs?|ulps?|volts?|amps?|codes|counts|hex|bin|oct")
_FACTOR = re.compile(r"(?<![^\W_])([x×*] ?\d+|\d*e[-−+]\d+|\d+e\d+|10[\^*⁻-]\S)")
_LOOSE_PREFIX = re.compile(rf"[afpnuμmk]|kilo|mega|{'|'.join(filter(None, _PREFIXES))}")
_RUN_TOGETHER = re.compile(r"^(time|elapsed|conductance|resistance|target|energy)(?=[^\W\d_]{2})", re.I)
_UNIT_HEADINGS = {"unit", "units", "uom"}
_NO_UNIT = re.compile(r"[-–—#:=]*|n/?a|units?:?", re.I)


class UnitFactor(NamedTuple):
    """A value in this unit is `factor * value` in the quantity's own, or `factor / value` if `is_reciprocal`."""

    factor: float
    is_reciprocal: bool = False


@dataclass(frozen=True, eq=False)
class Quantity:
    name: str
    choices: str
    """The units as messages list them."""
    units: Mapping[str, UnitFactor]
    """The unit of each spelling. A spelling in lower case matches any case."""
    is_dimensionless: bool = False

    def find(self, spelling: str) -> UnitFactor | None:
        text = _unbracketed(spelling).removesuffix(".")
        return self.units.get(text[:1] + text[1:].casefold()) or self.units.get(text.casefold())

    def unit(self, *spellings: str, column: str = "") -> UnitFactor | None:
        """The unit that all these places state, or None if none does. A remark may stand beside a unit."""
        given = [text for text in map(_unbracketed, spellings) if not _NO_UNIT.fullmatch(text)]
        known = {unit: text for text in given if (unit := self.find(text))}
        for text in given:
            is_remark = (known or self.is_dimensionless) and not _mentions_unit(text)
            if not self.find(text) and not is_remark:
                which = f"in {column}, '{text[:40]}'," if column else f"'{text[:40]}'"
                raise DataError(f"the unit {which} is not one of {self.name}; use {self.choices}")
        if len(known) > 1:
            raise DataError(f"the unit of {column or self.name} is stated as both {' and '.join(known.values())}")
        return next(iter(known), None)

    def in_heading(self, heading: str) -> str:
        """The part of a heading that is meant as a unit, as in `G (µS)`, `time_ms` or `hours since programming`."""
        text = _RUN_TOGETHER.sub(r"\1 ", BIT_RANGE.sub("", heading[:200]))
        brackets, outside = _BRACKETS.findall(text), _BRACKETS.sub(" ", text)
        if scaled := [part for part in (*brackets, outside) if _FACTOR.search(part.casefold())]:
            return scaled[0]
        for part in (*brackets, outside):
            words = _WORD.findall(part)
            for index in reversed(range(len(words))):
                word, is_last = words[index], index == len(words) - 1
                is_vague = part is outside and (len(word) == 1 or word.casefold() == "min")
                if self.find(word) and (is_last or not is_vague):
                    before = next((x.casefold() for x in reversed(words[:index]) if x != "/"), "")
                    is_scaled = _LOOSE_PREFIX.fullmatch(before) or (before.isdecimal() and part is not outside)
                    return part if is_scaled or {"/", "per"} & set(words[index:]) else word
        last = [word for word in _WORD.findall(outside)[1:][-1:] if word.casefold() not in ("min", "bin")]
        return " ".join(brackets + [word for word in last if len(word) > 1 and is_unit(word)])


def _prefixed(symbol: str, names: str, smallest: str, own: float) -> dict[str, UnitFactor]:
    """Every spelling of an SI unit and its fractions, for a quantity that is counted in `own` of it."""
    units: dict[str, UnitFactor] = {}
    for prefix, size in _PREFIXES.items():
        if size >= _PREFIXES[smallest]:
            letters = "uμ" if prefix == "micro" else [prefix[:1]]
            spellings = [letter + x for letter in letters for x in symbol.split()] + [prefix + x for x in names.split()]
            units |= dict.fromkeys(spellings, UnitFactor(float(f"{size / own:g}")))
    return units


def _spelt(factors: Mapping[str, float], is_reciprocal: bool = False) -> dict[str, UnitFactor]:
    return {name: UnitFactor(factor, is_reciprocal) for names, factor in factors.items() for name in names.split()}


_LONG_TIMES = {"min mins minute minutes": 60, "h hr hrs hour hours": 3600, "d day days": 86400}
_LONG_TIMES |= {"wk week weeks": 7 * 86400, "yr yrs year years": 31_557_600}
_RESISTANCES = {"ω ohm ohms": 1e6, "kω kohm kohms kiloohm kiloohms": 1e3, "Mω Mohm Mohms megohm megohms megaohm": 1}

TIME = Quantity(
    "time",
    "ns, us, ms, s, min, h, days, weeks or years",
    _prefixed("s sec secs", "second seconds", "nano", 1) | _spelt(_LONG_TIMES),
)
"""Times are counted in seconds."""
CONDUCTANCE = Quantity(
    "conductance",
    "S, mS, uS, nS, ohm, kohm or Mohm",
    _prefixed("s", "siemens", "nano", 1e-6) | _spelt(_RESISTANCES, is_reciprocal=True),
)
"""Conductances are counted in µS."""
ENERGY = Quantity("energy", "aJ, fJ, pJ, nJ, uJ, mJ or J", _prefixed("j", "joule joules", "atto", 1))
"""Energies are counted in joules."""


def plain_number(name: str, spellings: str) -> Quantity:
    """A quantity without a dimension, whose column may be marked with these words and with no other unit."""
    return Quantity(name, "plain decimal numbers", _spelt({spellings: 1}), is_dimensionless=True)


def is_unit(text: str) -> bool:
    """Whether this spells a unit of any quantity, including those that hwsim does not read."""
    return bool(_FOREIGN.fullmatch(text.casefold())) or any(x.find(text) for x in (TIME, CONDUCTANCE, ENERGY))


def fits_units_row(cell: str) -> bool:
    return bool(re.fullmatch(r"[-#]|[(\[].*[)\]]|units?:?", cell, re.I)) or is_unit(cell)


def heads_units(heading: str) -> bool:
    return bool(_words(heading) & _UNIT_HEADINGS) and "per" not in _words(heading)


def without_unit(heading: str) -> str:
    """A heading in lower case, with underscores between its words: `Read time (ms)` gives read_time."""
    words = re.findall(r"[^\W_]+", heading.casefold())
    if len(words) > 1 and is_unit(last := words[-1]) and (len(last) > 1 or last in "shω" or heading[-1] in ")]"):
        words = words[: -2 if words[1:][-2:-1] == ["in"] else -1]
    return "_".join(words)


def _unbracketed(text: str) -> str:
    found = _BRACKETS.fullmatch(text.strip())
    return (found[1] if found else text).strip()


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


def _mentions_unit(text: str) -> bool:
    return bool(_FACTOR.search(text.casefold())) or any(map(is_unit, _WORD.findall(text)))


class TableUnits:
    """The units that a table states for its `measured` columns. Columns go by their position."""

    def __init__(
        self,
        headings: Sequence[str],
        unit_rows: Sequence[Sequence[str]],
        measured: Mapping[int, Quantity],
        others: Mapping[int, Callable[[], Collection[str]]],
    ) -> None:
        """`others` has the columns without a role, each as a function that gives its distinct cells."""
        self._headings, self._measured, self._others = dict(enumerate(headings)), measured, others
        self._above = {
            k: [quantity.in_heading(self._headings.get(k, "")), *(row[k] for row in unit_rows if k < len(row))]
            for k, quantity in measured.items()
        }
        claims = {column: self._owners(column) for column in others}
        self.unit_columns = {k: column for column, (_, heirs) in claims.items() for k in heirs}
        """The column that holds the unit of each row, for the measured columns that have one."""
        self.unit_columns |= {k: column for column, (owners, _) in claims.items() for k in owners}
        for column, (owners, heirs) in claims.items():
            if (owners or heirs) and column not in self.unit_columns.values():
                raise DataError(f"two columns hold the unit of {self._name((owners or heirs)[0])}; keep one")

    def of(self, column: int, *spellings: str) -> UnitFactor | None:
        """`spellings` are further statements of the unit, such as a row's cell in the column of units."""
        quantity, name = self._measured[column], self._name(column)
        for text in spellings:  # These are meant as units, so none may pass as a remark.
            replace(quantity, is_dimensionless=False).unit(text, column=name)
        return quantity.unit(*self._above[column], *spellings, column=name)

    def is_stated(self, column: int) -> bool:
        return column in self.unit_columns or self._is_stated_above(column)

    def _is_stated_above(self, column: int) -> bool:
        return any(map(self._measured[column].find, self._above[column]))

    def _name(self, column: int) -> str:
        return f"'{heading[:40]}'" if (heading := self._headings.get(column)) else f"column {column + 1}"

    def _owners(self, column: int) -> tuple[list[int], list[int]]:
        """The measured columns whose unit this one holds, and those that share it unless they have their own."""
        heading = self._headings.get(column, "")
        is_headed = heads_units(heading)
        subject = _words(heading) - _UNIT_HEADINGS - {"of"} if is_headed else set()
        named = [k for k, text in self._headings.items() if subject & _words(text) and not heads_units(text)]
        named = [k for k in named if subject == _words(without_unit(self._headings[k]))] or named
        if named := named or [k for k, quantity in self._measured.items() if quantity.name in subject]:
            return [k for k in named if k in self._measured], []

        quantities = list(dict.fromkeys(self._measured.values()))
        if not is_headed and all(quantity.is_dimensionless for quantity in quantities):
            return [], []
        cells = [cell for cell in self._others[column]() if not _NO_UNIT.fullmatch(cell)]
        fitting = [x for x in quantities if cells and (any if is_headed else all)(map(x.find, cells))]
        if not fitting and not (is_headed and any(not cell[-1].isdigit() for cell in cells)):
            return [], []  # Numbered units are devices under test.
        left = self._measured.get(column - 1)
        follows_numbers = column - 1 in self._others and all(
            re.fullmatch(r"[-+\d.,e]*", cell, re.I) for cell in self._others[column - 1]()
        )
        if not fitting and follows_numbers:
            return [], []
        if {TIME, CONDUCTANCE} <= set(fitting):  # Only case tells ms from mS.
            by_case = {CONDUCTANCE if _unbracketed(cell).endswith("S") else TIME for cell in cells}
            fitting = list(by_case) if left is None or by_case == {left} else fitting
        if not fitting and left:
            return [column - 1], []
        if (
            not fitting
            or (len(fitting) > 1 and not fitting[0].is_dimensionless)
            or (follows_numbers and TIME in fitting)
        ):
            raise DataError(
                f"{self._name(column)} holds units such as '{min(cells)[:40]}', but not of which column; "
                "head it with that column's name and the word unit"
            )
        alike = [k for k, quantity in self._measured.items() if quantity in fitting]
        heirs = [k for k in alike if not self._is_stated_above(k)]
        return [column - 1] if left in fitting else [] if heirs else alike, heirs
