"""Telling a table's titles and header from its numbers, so that a bad first row is never taken for either."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, TypeVar

from hwsim.errors import DataError
from hwsim.verify.measurements.reading import Reading
from hwsim.verify.measurements.units import fits_units_row

T = TypeVar("T")

_DECIMAL = r"(\d[\d_]*([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|nan|inf"
# SignalTap's 0Ah, but not the headings Ch, Ah and each.
_SUFFIXED_HEX = r"(?-i:[A-FX]{2,}h)|[a-fx]*\d[\da-fx]*h"
NUMBER = re.compile(rf"[+-]?({_DECIMAL}|(0x|\d*'s?[hbdo])?[\da-fxz?_]+)|{_SUFFIXED_HEX}", re.I)
_BARE_HEX = re.compile(r"(?!0[xb].|[\d.]+e\d+$)[\dxz_]*[a-f][\da-fxz_]*", re.I)
# What stands in a cell that should have had a number.
_FAILED = re.compile(r"(?=.*\d)[\W\d]+|#[A-Z/]+.*|n/?a|null|none|err(or)?|ovld|overload", re.I)
RADIX_NAMES = {"hex": 16, "unsigned": 10, "signed": 10, "octal": 8, "oct": 8, "binary": 2, "bin": 2}
# Vivado's ILA writes this before the first cell of the row under its header.
_RADIX_ROW = re.compile(r"radix\s*-\s*(?=\w+$)", re.I)
_SURELY_A_UNIT = re.compile(r"[(\[].*[)\]]|[mnuµμ]S")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells at its end."""
        return max((k + 1 for k, cell in enumerate(self.cells) if cell), default=0)

    def at(self, columns: list[int]) -> list[str]:
        """The cells there that hold something."""
        return [self.cells[k] for k in columns if k < len(self.cells) and self.cells[k]]


def tail(rows: list[T], has_number: Callable[[T], bool]) -> list[T]:
    """The rows that are least likely to be titles or footers."""
    rows = [row for row in rows if has_number(row)] or rows
    return rows[-min(len(rows) // 4 * 2 + 1, 21) :] if len(rows) > 7 else rows[-1:]


class Top:
    """The first rows of a table. Its body starts at `first_line`, and has `width` columns."""

    def __init__(self, path: str, rows: list[Row], reading: Reading) -> None:
        self._path, self._rows, self._radix = path, rows, reading.radix
        name = (reading.name or "").strip().lower()
        self._name = "" if name.isdecimal() else name
        self.unit_rows: list[Row] = []
        self.radixes: dict[int, str] = {}
        """By column, where a row under the header states one."""
        for above, row in pairwise(rows):
            cells = [_RADIX_ROW.sub("", cell) for cell in row.cells[: row.width]]
            is_all_radixes = row.width == above.width and all(cell.lower() in RADIX_NAMES for cell in cells)
            if any(map(_RADIX_ROW.match, row.cells)) or (is_all_radixes and not self._is_named(row)):
                if row.width != above.width:
                    raise DataError(f"{path}, line {row.line}: {row.width} radixes stand under {above.width} headings")
                self.header: Row | None = above
                self.width, self.first_line, self.radixes = above.width, row.line + 1, dict(enumerate(cells))
                return
        last = tail(rows, lambda row: any(map(NUMBER.fullmatch, row.cells)))
        votes = Counter(k for row in last for k, cell in enumerate(row.cells) if NUMBER.fullmatch(cell))
        self._numeric = sorted(k for k, count in votes.items() if 2 * count >= len(last))
        first = next((index for index in range(len(rows)) if self._holds_numbers(index)), None)
        if first is None:
            raise DataError(f"{path}, line {rows[-1].line}: no row up to here holds numbers")
        body = rows[first:]
        usual = Counter(row.width for row in body).most_common(1)[0][0]
        # The last columns may be empty in most rows.
        self.width = max(usual, min(max(row.width for row in body), min(len(row.cells) for row in body)))
        found = self._header(rows[:first])
        self.header = found[0] if found else None
        self.first_line = found[1] if found else self._headless_start(first)

    def _is_named(self, row: Row) -> bool:
        return bool(self._name) and self._name in map(str.lower, row.cells)

    def _holds_numbers(self, index: int) -> bool:
        row = self._rows[index]
        cells = row.at(self._numeric)
        marks = [bool(NUMBER.fullmatch(cell)) for cell in cells]
        if not marks or not (marks[0] or 2 * sum(marks) > len(marks)) or self._is_named(row):
            return False
        if row is self._rows[-1] or not all(cell[0].isalpha() for cell in cells):
            return True
        # Headings such as adc, d0 and x are also words of a dump.
        if not all(marks):
            return False
        if self._radix == "hex" or not any(map(_BARE_HEX.fullmatch, cells)):
            return True
        below = [cell for later in self._rows[index + 1 :] for cell in later.at(self._numeric)]
        if any(map(_BARE_HEX.fullmatch, below)):
            return len({len(cell) for cell in below}) > 1 or len(cells[0]) == len(below[0])
        if self._radix is None and all(len(cell) == len(cells[0]) and cell.isalnum() for cell in cells + below):
            problem = f"{cells[0]!r} could be a heading or hex; give --radix hex|dec"
            raise DataError(f"{self._path}, line {row.line}: {problem}")
        return False

    def _header(self, above: list[Row]) -> tuple[Row, int] | None:
        """With the line at which the body starts."""
        named = [index for index, row in enumerate(above) if self._is_named(row)]
        found = named or [index for index, row in enumerate(above) if self._could_head(row)]
        if not found:
            return None
        index = found[-1]
        if not named and index - 1 in found and above[index - 1].line + 1 == above[index].line:
            is_remark = self.width == 1 and re.search(r"\s[+-]?[\d.,]+$", above[index].cells[0])
            index -= bool(is_remark or (self.width > 1 and self._has_units(above[index])))
        last = above[index]
        for row in above[index + 1 : index + 3]:
            if self._has_units(row):
                bare = [cell.strip("()[]") for cell in row.cells]
                self.radixes |= {k: cell for k, cell in enumerate(bare) if cell.lower() in RADIX_NAMES}
                self.unit_rows.append(Row(row.line, ["" if k in self.radixes else x for k, x in enumerate(row.cells)]))
            elif not all(re.fullmatch(r"([:=-]{3,})?", cell) for cell in row.cells):
                break
            last = row
        return above[index], last.line + 1

    def _could_head(self, row: Row) -> bool:
        cells = row.at(self._numeric)
        is_worded = any(re.search(r"\w", cell) for cell in cells) and not any(map(_FAILED.fullmatch, cells))
        return row.width >= self.width and is_worded

    def _has_units(self, row: Row) -> bool:
        cells = row.at(self._numeric)
        is_plain = all(map(fits_units_row, cells)) or 2 * sum(bool(_SURELY_A_UNIT.fullmatch(x)) for x in cells) > len(
            cells
        )
        return bool(cells) and is_plain and not any(map(_FAILED.fullmatch, cells))

    def _headless_start(self, first: int) -> int:
        while first and len((row := self._rows[first - 1]).cells) >= self.width:
            if not any(map(_FAILED.fullmatch, row.at(self._numeric))):
                break
            first -= 1
        return self._rows[first].line if first else 1
