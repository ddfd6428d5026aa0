"""Finding a table in the first lines of a file: its delimiter, its header and its first row."""

import csv
import re
from collections import Counter
from dataclasses import dataclass

from hwsim.errors import DataError, suggest
from hwsim.verify.measurements import text
from hwsim.verify.measurements.reading import Reading
from hwsim.verify.measurements.tokens import Cells, Source

HEAD_LINES = 300
MAX_COLUMNS = 1 << 20
_DECIMAL = r"(\d[\d_]*[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf"
_NUMBER = re.compile(rf"[+-]?({_DECIMAL}|(0x|\d*'s?[hbdo])?[\da-fxz?_]+)", re.I)
_BARE_HEX = re.compile(r"(?!0[xb].|[\d.]+e\d+$)[\dxz_]*[a-f][\da-fxz_]*", re.I)
_COMMENT = re.compile(r"(#(?![A-Z])|//)\s*")
_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    path: str
    delimiter: str
    first_line: int
    width: int
    names: tuple[str, ...]
    notes: tuple[str, ...]

    def source(self, column: int | None) -> Source:
        """One column, or all of them."""
        columns = range(self.width) if column is None else range(column, column + 1)
        return Source(self.path, cells=Cells(self.delimiter, self.first_line, self.width, columns), notes=self.notes)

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
        position = int(name) - 1 if name.isdecimal() and len(name) < 10 else -1
    else:
        position = wanted
    if 0 <= position < width:
        return position
    there = f"its columns are {listed(names)}" if names else f"it has no header, and {width} columns"
    near = suggest(str(wanted), names)
    raise DataError(f"{path} has no column {wanted!r}; {there}{f'; {near}' if near.endswith('?') else ''}")


def listed(names: tuple[str, ...]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + ", ..." * (len(names) > 20)


def find_layout(path: str, reading: Reading) -> Layout:
    lines = [(number, line) for number, line in enumerate(text.head(path, HEAD_LINES), 1) if line.strip(" \t,;\x1a")]
    stated = re.fullmatch(r'"?sep=([\t -~])"?[,;\s]*', lines[0][1], re.I) if lines else None
    lines = lines[1:] if stated else lines
    body = [(number, line) for number, line in lines if not _COMMENT.match(line)]
    if not body:
        raise DataError(f"{path} holds no numbers")
    delimiter = stated[1] if stated else _delimiter([line for _, line in body[len(body) // 2 :]])
    rows = [row for row in _rows(path, body, delimiter) if any(row[1])]
    if delimiter == "," and not stated and _has_decimal_commas([cells for _, cells in rows]):
        rows = _rows(path, body, delimiter := ";")
    first = _first_row(path, rows, reading)
    width = Counter(len(_trimmed(cells)) for _, cells in rows[first:]).most_common(1)[0][0]
    # np.savetxt writes its header as a comment.
    comments = [(n, _COMMENT.sub("", line, 1)) for n, line in lines if n < rows[first][0] and _COMMENT.match(line)]
    commented = [row for row in _rows(path, comments[-1:], delimiter) if len(_trimmed(row[1])) == width]
    is_heading = width > 1 and delimiter != " " or reading.name is not None or not rows[:first]
    header = _header(rows[:first] or (commented if is_heading else []), width, reading)
    names = tuple(cell.lower() for cell in _trimmed(header[1])) if header else ()
    if names and delimiter == " " and len(names) != width:
        names = (" ".join(names),) if width == 1 else ()
    # The last columns may be empty in most rows.
    width = max(width, len(names)) if names else _headless_width(rows[first:], width)
    if width > MAX_COLUMNS:
        raise DataError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns")
    notes = (f"the table starts on line {rows[first][0]}",) if first else ()
    return Layout(path, delimiter, rows[first][0], width, names, notes)


def _delimiter(lines: list[str]) -> str:
    bare = [re.sub(r'"[^"]*"', "q", line).strip(" ") for line in lines]
    for mark in ";\t|,":
        if 2 * sum(mark in line for line in bare) > len(bare):
            return "," if mark == "\t" and all(",\t" in line for line in bare) else mark
    return " " if 2 * sum(" " in line for line in bare) > len(bare) else ","


def _rows(path: str, lines: list[tuple[int, str]], delimiter: str) -> list[_Row]:
    rows = []
    for number, line in lines:
        spaced = line.replace("\t", " ").strip() if delimiter == " " else line
        try:
            cells = next(csv.reader([spaced], delimiter=delimiter, skipinitialspace=True), [])
        except (csv.Error, ValueError) as error:
            raise DataError(f"{path}, line {number}: cannot split the row into cells ({error})") from error
        rows.append((number, [cell.strip() for cell in cells]))
    return rows


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((k + 1 for k, cell in enumerate(cells) if cell), default=0)]


def _has_decimal_commas(rows: list[list[str]]) -> bool:
    """A single column of numbers such as 0,5 has no semicolon to give it away."""
    numeric = [k for k, row in enumerate(rows) if re.fullmatch(r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?", ",".join(row))]
    pairs = [rows[k] for k in numeric if len(rows[k]) == 2]
    if not pairs or numeric != list(range(numeric[0], len(rows))):
        return False
    if numeric[0]:
        return len(rows[numeric[0] - 1]) == 1 and (len(pairs) < len(numeric) or " " not in rows[numeric[0] - 1][0])
    return any(whole == "-0" or (len(part) > max(len(whole), 1) and part[0] == "0") for whole, part in pairs)


def _first_row(path: str, rows: list[_Row], reading: Reading) -> int:
    tail = [cells for _, cells in rows[len(rows) // 2 :]][-20:]
    votes = Counter(k for cells in tail for k, cell in enumerate(cells) if _NUMBER.fullmatch(cell))
    numeric = sorted(k for k, count in votes.items() if 2 * count >= len(tail))
    name = (reading.name or "").strip().lower()
    for index, (line, cells) in enumerate(rows):
        seen = [cells[k] if k < len(cells) else "" for k in numeric]
        marks = [bool(_NUMBER.fullmatch(cell)) for cell in seen if cell]
        if not marks or not (marks[0] or 2 * sum(marks) > len(marks)):
            continue
        if name and not name.isdecimal() and name in (cell.lower() for cell in cells):
            continue
        if not _is_heading(path, line, cells, numeric, [later for _, later in rows[index + 1 :]], reading):
            return index
    raise DataError(f"{path}, line {rows[-1][0]}: no row up to here holds numbers" if rows else f"{path} is empty")


def _is_heading(path: str, line: int, row: list[str], numeric: list[int], later: list[list[str]], how: Reading) -> bool:
    """Headings such as adc, d0 and x are also words of a dump."""
    cells = [row[k] for k in numeric if k < len(row) and row[k]]
    if not later or not all(cell[0].isalpha() for cell in cells):
        return False
    if not all(map(_NUMBER.fullmatch, cells)):
        return True
    below = [cells[k] for cells in later for k in numeric if k < len(cells)]
    if not any(map(_BARE_HEX.fullmatch, cells)) or how.radix == "hex":
        return False
    if any(map(_BARE_HEX.fullmatch, below)):
        return len({len(cell) for cell in below}) == 1 and len(cells[0]) != len(below[0])
    if how.radix is None and all(len(cell) == len(cells[0]) and cell.isalnum() for cell in cells + below):
        raise DataError(f"{path}, line {line}: {cells[0]!r} could be a heading or hex; give --radix hex|dec")
    return True


def _header(above: list[_Row], width: int, reading: Reading) -> _Row | None:
    name = (reading.name or "").strip().lower()
    if named := [row for row in above if name and not name.isdecimal() and name in map(str.lower, row[1])]:
        return named[-1]
    if not above or len(_trimmed(above[-1][1])) < width:
        return None
    # A row of units may follow the headings.
    if width > 1 and len(above) > 1 and above[-2][0] + 1 == above[-1][0]:
        cells = _trimmed(above[-2][1])
        is_units = all(len(cell) <= 3 or cell[0] in "([" for cell in above[-1][1])
        if is_units and len(cells) == width and all(cell[:1].isalpha() and len(cell) > 3 for cell in cells[-1:]):
            return above[-2]
    return above[-1]


def _headless_width(rows: list[_Row], usual: int) -> int:
    return max(usual, min(max(len(_trimmed(cells)) for _, cells in rows), min(len(cells) for _, cells in rows)))
