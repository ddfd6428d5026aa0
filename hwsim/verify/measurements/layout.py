"""Finding a table in the first lines of a file: its delimiter, its header and its first row."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hwsim.errors import DataError, suggest
from hwsim.verify.measurements import text
from hwsim.verify.measurements.headers import NUMBER, RADIX_NAMES, Row, Top, tail
from hwsim.verify.measurements.limits import HEAD_LINES, MAX_COLUMNS
from hwsim.verify.measurements.reading import Reading
from hwsim.verify.measurements.tokens import Cells, Source
from hwsim.verify.measurements.units import BIT_RANGE

_DELIMITERS = ";\t|,"
# Single letters are left out: they are more often part of a remark than hex.
_CELL = re.compile(rf"(?=.*[\dxz]|[a-f]{{2}}|nan|inf)({NUMBER.pattern})", re.I)
_COMMENT = re.compile(r"(#(?![A-Z])|//)\s*")


@dataclass(frozen=True)
class Layout:
    path: str
    delimiter: str
    first_line: int
    width: int
    headings: tuple[str, ...]
    notes: tuple[str, ...]
    unit_rows: tuple[tuple[str, ...], ...]
    radixes: Mapping[int, str]
    """By column, where the file states one, as a logic analyzer's capture does."""
    remarks: tuple[str, ...]
    """Titles and comments."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(heading.lower() for heading in self.headings)

    def source(self, column: int | None) -> Source:
        """One column, or all of them."""
        columns = range(self.width) if column is None else range(column, column + 1)
        source = Source(self.path, cells=Cells(self.delimiter, self.first_line, self.width, columns), notes=self.notes)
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
    """By heading in any case, by a number from 1 in a string, or by a position from 0."""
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


def find_layout(path: str, reading: Reading) -> Layout:
    lines = [(number, line) for number, line in enumerate(text.head(path, HEAD_LINES), 1) if line.strip(" \t,;\x1a")]
    for number, line in lines:  # Before a line is split, which takes many times its size.
        if len(line) > MAX_COLUMNS and _cells_at_most(line) > MAX_COLUMNS:
            raise DataError(f"{path}, line {number}: the row has more than the limit of {MAX_COLUMNS:,} columns")
    stated = re.fullmatch(r'"?sep=([\t -~])"?[,;\s]*', lines[0][1], re.I) if lines else None
    after_statement, lines = (lines[0][0] + 1, lines[1:]) if stated else (1, lines)
    body = [(number, line) for number, line in lines if not _COMMENT.match(line)]
    delimiter = stated[1] if stated else _delimiter([line for _, line in body])
    if not (rows := [row for row in _rows(path, body, delimiter) if row.width]):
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
    return Layout(path, delimiter, first_line, width, headings, notes, unit_rows, top.radixes, remarks)


def _cells_at_most(line: str) -> int:
    """Whichever the delimiter is. Blanks are counted only as far as the limit."""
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
    rows = []
    for number, line in lines:
        spaced = line.replace("\t", " ").strip() if delimiter == " " else line
        try:
            cells = next(csv.reader([spaced], delimiter=delimiter, skipinitialspace=True), [])
        except (csv.Error, ValueError) as error:
            raise DataError(f"{path}, line {number}: cannot split the row into cells ({error})") from error
        rows.append(Row(number, [cell.strip() for cell in cells]))
    return rows


def _has_decimal_commas(rows: list[list[str]]) -> bool:
    """A single column of numbers such as 0,5 has no semicolon to give it away."""
    numeric = [k for k, row in enumerate(rows) if re.fullmatch(r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?", ",".join(row))]
    pairs = [rows[k] for k in numeric if len(rows[k]) == 2]
    if not pairs or numeric != list(range(numeric[0], len(rows))):
        return False
    if numeric[0]:
        return len(rows[numeric[0] - 1]) == 1 and (len(pairs) < len(numeric) or " " not in rows[numeric[0] - 1][0])
    return any(whole == "-0" or (len(part) > max(len(whole), 1) and part[0] == "0") for whole, part in pairs)
