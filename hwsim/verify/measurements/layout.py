"""Finding a table's delimiter, titles, header and first row, so that a bad first row is never taken for a title."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

from hwsim.errors import DataError, suggest
from hwsim.io import text
from hwsim.io.tables import STATED_DELIMITER, WORKBOOK_SUFFIX, Row, split_rows
from hwsim.verify.measurements.contents import HEAD_LINES, MAX_COLUMNS, Reading
from hwsim.verify.measurements.tokens import COMMENT, Source, TableBody, table_chunks
from hwsim.verify.measurements.units import BIT_RANGE, fits_units_row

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


def _filled(row: Row, columns: list[int]) -> list[str]:
    """Return the row's cells in these columns that hold something."""
    return [row.cells[k] for k in columns if k < len(row.cells) and row.cells[k]]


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
        """The radix of each column for which a row under the header states one."""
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
        cells = _filled(row, self._numeric)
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
        below = [cell for later in self._rows[index + 1 :] for cell in _filled(later, self._numeric)]
        if any(map(_BARE_HEX.fullmatch, below)):
            return len({len(cell) for cell in below}) > 1 or len(cells[0]) == len(below[0])
        if self._radix is None and all(len(cell) == len(cells[0]) and cell.isalnum() for cell in cells + below):
            problem = f"{cells[0]!r} could be a heading or hex; give --radix hex|dec"
            raise DataError(f"{self._path}, line {row.line}: {problem}")
        return False

    def _header(self, above: list[Row]) -> tuple[Row, int] | None:
        """Return the header, and the line at which the body starts."""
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
        cells = _filled(row, self._numeric)
        is_worded = any(re.search(r"\w", cell) for cell in cells) and not any(map(_FAILED.fullmatch, cells))
        return row.width >= self.width and is_worded

    def _has_units(self, row: Row) -> bool:
        cells = _filled(row, self._numeric)
        is_plain = all(map(fits_units_row, cells)) or 2 * sum(bool(_SURELY_A_UNIT.fullmatch(x)) for x in cells) > len(
            cells
        )
        return bool(cells) and is_plain and not any(map(_FAILED.fullmatch, cells))

    def _headless_start(self, first: int) -> int:
        while first and len((row := self._rows[first - 1]).cells) >= self.width:
            if not any(map(_FAILED.fullmatch, _filled(row, self._numeric))):
                break
            first -= 1
        return self._rows[first].line if first else 1


_DELIMITERS = ";\t|,"
# Single letters are left out: they are more often part of a remark than hex.
_CELL = re.compile(rf"(?=.*[\dxz]|[a-f]{{2}}|nan|inf)({NUMBER.pattern})", re.I)
_COMMENT = re.compile(rf"({COMMENT})\s*")


@dataclass(frozen=True)
class TableLayout:
    path: str
    delimiter: str
    first_line: int
    width: int
    headings: tuple[str, ...]
    notes: tuple[str, ...]
    unit_rows: tuple[tuple[str, ...], ...]
    radixes: Mapping[int, str]
    """The radix of each column for which the file states one, as a logic analyzer's capture does."""
    remarks: tuple[str, ...]
    """Titles and comments."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(heading.lower() for heading in self.headings)

    def source(self, column: int | None) -> Source:
        """Return the words of one column, or of all."""
        columns = range(self.width) if column is None else range(column, column + 1)
        source = Source(
            self.path, cells=TableBody(self.delimiter, self.first_line, self.width, columns), notes=self.notes
        )
        if not any(k in columns for k in self.radixes):
            return source
        if len(columns) > 1:
            raise DataError(f"{self.path} has the columns {listed(self.names)}; give --name")
        return self._as_probe(source, columns[0])

    def _as_probe(self, source: Source, column: int) -> Source:
        """A probe holds bits in any radix, and its heading ends with their range."""
        heading, radix = "".join(self.headings[column : column + 1]), self.radixes[column]
        if radix.lower() not in RADIX_NAMES:
            raise DataError(f"{self.path}: {heading[:40]!r} is in the radix {radix[:40]!r}; export it as HEX")
        ends = BIT_RANGE.search(heading)
        bits = abs(int(ends[1]) - int(ends[2])) + 1 if ends else None
        return replace(source, radix=RADIX_NAMES[radix.lower()], bits=bits, is_memory=bits is not None)

    @property
    def is_matrix(self) -> bool:
        """Whether the columns are all of a kind: without headings, or headed k0, k1 and so on."""
        return len({re.sub(r"\d+", "", name) for name in self.names}) <= 1


def column_of(path: str, names: tuple[str, ...], width: int, wanted: str | int) -> int:
    """Find a column by its heading in any case, by a number from 1 in a string, or by a position from 0."""
    if isinstance(wanted, str):
        name = wanted.strip().lower()
        if names.count(name) > 1:
            raise DataError(f"{path} has {names.count(name)} columns named {name!r}; give one's number, from 1")
        if name in names:
            return names.index(name)
        if len(probes := [k for k, known in enumerate(names) if name in probe_names(known)]) == 1:
            return probes[0]
        position = int(name) - 1 if name.isdecimal() and len(name) < 10 else -1
    else:
        position = wanted
    if 0 <= position < width:
        return position
    there = f"its columns are {listed(names)}" if names else f"it has no header, and {width} columns"
    near = suggest(str(wanted), names)
    raise DataError(f"{path} has no column {wanted!r}; {there}{f'; {near}' if near.endswith('?') else ''}")


def probe_names(heading: str) -> tuple[str, ...]:
    """The shorter names of a probe such as top/y[7:0]."""
    if not BIT_RANGE.search(heading):
        return ()
    return heading.rpartition("/")[2], (path := BIT_RANGE.sub("", heading)), path.rpartition("/")[2]


def listed(names: tuple[str, ...]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + ", ..." * (len(names) > 20)


def find_layout(path: str, reading: Reading) -> TableLayout:
    head = text.first_lines(table_chunks(path), HEAD_LINES)
    lines = [(number, line) for number, line in enumerate(head, 1) if line.strip(" \t,;\x1a")]
    for number, line in lines:  # Before a line is split, which takes many times its size.
        if len(line) > MAX_COLUMNS and _cells_at_most(line) > MAX_COLUMNS:
            raise DataError(f"{path}, line {number}: the row has more than the limit of {MAX_COLUMNS:,} columns")
    statement = STATED_DELIMITER.match(lines[0][1]) if lines else None
    after_statement, lines = (lines[0][0] + 1, lines[1:]) if statement else (1, lines)
    body = [(number, line) for number, line in lines if not _COMMENT.match(line)]
    stated = "," if text.suffix_of(path) == WORKBOOK_SUFFIX else statement[1] if statement else None
    delimiter = stated or _delimiter([line for _, line in body])
    if not (rows := _rows(path, body, delimiter)):
        raise DataError(f"{path} holds no numbers")
    if delimiter == "," and not stated and _has_decimal_commas([row.cells for row in rows]):
        rows = _rows(path, body, delimiter := ";")
    top = Top(path, rows, reading)
    header, first_line = top.header, max(top.first_line, after_statement)
    notes = (f"line {header.line} is the header",) if header else ()
    if header is None and first_line > rows[0].line:
        notes = (f"the lines before line {first_line} are titles",)
    elif header is None:  # np.savetxt writes its header as a comment.
        comments = [(number, _COMMENT.sub("", line, 1)) for number, line in lines if number < rows[0].line]
        header = next((row for row in _rows(path, comments[-1:], delimiter) if row.width == top.width), None)
    # Between blanks, a row with another number of cells does not line up with the columns.
    aligned = [row for row in (header, *top.unit_rows) if row and (delimiter != " " or len(row.cells) == top.width)]
    if top.radixes and any(row not in aligned for row in top.unit_rows):
        raise DataError(f"{path}, line {top.unit_rows[0].line}: this row of radixes needs a cell for each column")
    headings = tuple(header.cells[: header.width]) if header in aligned and header else ()
    unit_rows = tuple(tuple(row.cells) for row in top.unit_rows if row in aligned)
    taken = {row.line for row in aligned}
    remarks = tuple(x for number, x in lines if number not in taken and (number < first_line or _COMMENT.match(x)))
    width = max(top.width, len(headings))
    return TableLayout(path, delimiter, first_line, width, headings, notes, unit_rows, top.radixes, remarks)


def _cells_at_most(line: str) -> int:
    """Bound a line's cells under any delimiter. Blanks are counted only as far as the limit."""
    marks = max(map(line.rstrip(" \t,;|").count, _DELIMITERS))
    return marks + 1 if marks else len(line.split(maxsplit=MAX_COLUMNS))


def _delimiter(lines: list[str]) -> str:
    last = tail(lines, lambda line: bool(re.search(r"\d", line)))
    bare = [re.sub(r'"[^"]*"', "0", line).strip(" ") for line in last]
    for mark in _DELIMITERS:
        # The mark may also be part of a remark in a cell, so it has to set a number apart.
        parts = [[cell.strip() for cell in line.split(mark)] for line in bare if mark in line]
        if 2 * sum(any(map(_CELL.fullmatch, cells)) for cells in parts) > len(bare):
            return "," if mark == "\t" and all(",\t" in line for line in bare) else mark
    return " " if 2 * sum(" " in line for line in bare) > len(bare) else ","


def _rows(path: str, lines: list[tuple[int, str]], delimiter: str) -> list[Row]:
    """A line with an unmatched quotation mark is split alone, so that a title cannot swallow the table."""
    matched = [(number, line) for number, line in lines if line.count('"') % 2 == 0]
    rows = []
    for group in (matched, *([(number, line)] for number, line in lines if line.count('"') % 2)):
        data = "\n".join(line for _, line in group).encode()
        rows += [Row(group[line - 1][0], cells) for line, cells in split_rows(path, data, delimiter, len(data) + 1)]
    return sorted(rows)


def _has_decimal_commas(rows: list[list[str]]) -> bool:
    """A single column of numbers such as 0,5 has no semicolon to give it away."""
    numeric = [k for k, row in enumerate(rows) if re.fullmatch(r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?", ",".join(row))]
    pairs = [rows[k] for k in numeric if len(rows[k]) == 2]
    if not pairs or numeric != list(range(numeric[0], len(rows))):
        return False
    if numeric[0]:
        return len(rows[numeric[0] - 1]) == 1 and (len(pairs) < len(numeric) or " " not in rows[numeric[0] - 1][0])
    return any(whole == "-0" or (len(part) > max(len(whole), 1) and part[0] == "0") for whole, part in pairs)
