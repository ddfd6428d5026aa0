"""Splitting tables into cells, with pyarrow. A workbook becomes CSV first. Callers say what the rows mean."""

import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwsim.errors import DataError, FileError, HwsimError, first_line, ignoring_warnings
from hwsim.io import StrPath
from hwsim.io.text import read_bytes, read_text, worded

WORKBOOK_SUFFIX = ".xlsx"
MAX_WORKBOOK_BYTES = 256 << 20
"""The limit on a workbook, also once it is unzipped, and on its cells as CSV."""
MAX_COLUMNS = 1 << 14
MAX_CELL_CHARACTERS = 1 << 17
MAX_TITLE_ROWS = 50
STATED_DELIMITER = re.compile(r'\s*"?sep=([\t !#-~])"?[,;\t ]*$', re.I | re.M)
"""Excel's way to name the delimiter, in a first line."""
_TOP_LINES = re.compile(r"(?:\s*+.*+){,500}")
_WIDE = 256
_QUOTED = rb'"(?:[^"]++|"")*+"'
_Chooser = Callable[[int], Iterable[int]]
_Cells = dict[int, dict[int, str]]
"""A sheet's cells as CSV has them, by row and column from 0."""


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return next((k for k in range(len(self.cells), 0, -1) if self.cells[k - 1]), 0)

    def trimmed(self) -> "Row":
        return Row(self.line, self.cells[: self.width])


@dataclass(frozen=True)
class Sheet:
    """A table that is held whole, before its delimiter is known."""

    path: StrPath
    text: str
    stated_delimiter: str | None = None

    @classmethod
    def read(cls, path: StrPath, max_bytes: int) -> "Sheet":
        if Path(path).suffix.lower() == WORKBOOK_SUFFIX:
            return cls(path, workbook_as_csv(read_bytes(path, max_bytes), path), ",")
        # Joined files and DOS leave these marks behind.
        return cls(path, read_text(path, max_bytes).replace("\ufeff", "").removesuffix("\x1a"))

    def rows(self, delimiter: str, quoted: bool = True, strict: bool = False) -> Iterator[Row]:
        """Yield each row that holds something. With `strict`, a stray quotation mark is refused."""
        data = self.text.encode()
        if stated := STATED_DELIMITER.match(self.text):
            data = b"\n" * stated[0].count("\n") + data[len(stated[0].encode()) :]
        if quoted and strict and (line := _line_of_stray_quote(data + b"\n", delimiter, _QUOTED)):
            problem = 'a quotation mark is unmatched; inside a "quoted" cell, write each one twice'
            raise DataError(f"{self.path}, line {line}: {problem}")
        for row in split_rows(self.path, data, delimiter, MAX_COLUMNS, quoted):
            if max(map(len, row.cells)) > MAX_CELL_CHARACTERS:
                raise DataError(
                    f"{self.path}, line {row.line}: a cell is longer than the limit of {MAX_CELL_CHARACTERS:,} "
                    "characters, or never ends; is a quotation mark missing?"
                )
            yield row

    def tops(
        self, delimiters: str, unquoted: str = "", cleaned: Callable[[Iterator[Row]], Iterator[Row]] = iter
    ) -> dict[str, list[Row]]:
        """Return the first rows under each delimiter that could be the table's, so that a caller can seek its header.

        Between the `unquoted` delimiters, quotation marks are text. `cleaned` may drop or change rows.
        """
        stated = STATED_DELIMITER.match(self.text)
        top = Sheet(self.path, next(_TOP_LINES.finditer(self.text))[0])
        tops: dict[str, list[Row]] = {}
        faults = []
        for delimiter in self.stated_delimiter or (stated[1] if stated else delimiters):
            tops[delimiter] = []
            try:
                tops[delimiter].extend(islice(cleaned(top.rows(delimiter, delimiter not in unquoted)), MAX_TITLE_ROWS))
            except DataError as error:  # Most delimiters are the wrong one.
                faults.append(error)
        if faults and all(row.width == 1 for rows in tops.values() for row in rows):
            raise faults[0]
        return tops


def split_rows(path: StrPath, data: bytes, delimiter: str, max_columns: int, quoted: bool = True) -> Iterator[Row]:
    """Yield each row of UTF-8 text that holds something, with the line that it starts on. Rows may differ in width."""
    rows: dict[int, Sequence[str]] = {}
    for numbers, width, columns in _parse(path, data, 1, delimiter, quoted, max_columns, range):
        flat = list(chain.from_iterable(zip(*(column.to_pylist() for column in columns), strict=True)))
        rows |= {number: flat[k * width : (k + 1) * width] for k, number in enumerate(numbers.tolist())}
    line = 1
    for number in range(len(rows)):
        cells = rows.pop(number)
        if (joined := "".join(cells)).strip():
            yield Row(line, [cell.strip() for cell in cells])
        line += 1 + joined.count("\n")


class CellBlock(NamedTuple):
    """Cells as spans of `text`, so that a large table needs no Python object for each. Spans are rows by columns."""

    text: bytes
    starts: NDArray[np.int32]
    ends: NDArray[np.int32]
    lines: NDArray[np.int64]


def split_columns(path: str, data: bytes, line: int, delimiter: str, width: int, wanted: range) -> CellBlock:
    """Split whole lines, which start at `line`. Each is blank or has `width` cells, and perhaps empty ones after."""
    if stray := _line_of_stray_quote(data, delimiter, rb'"(?:[^"\n]++|"")*+"'):
        raise DataError(f"{path}, line {line + stray - 1}: a cell never ends; is a quotation mark missing?")
    # Quotation marks are the only way to write an empty cell in a single column.
    filler, raw_lines = b" \t" + delimiter.encode() + b'"' * (width > 1), list[bytes]()
    is_padded = b" " in data or (delimiter != "\t" and b"\t" in data)
    text, parts, misfits = bytearray(), [], []

    def kept(count: int) -> list[int]:
        return [0] if count < width else [*wanted, *range(width, count)]

    for numbers, count, columns in _parse(path, data, line, delimiter, True, width + MAX_COLUMNS, kept):
        offsets = np.stack([_append(column, text, is_padded) for column in columns])
        starts, ends = offsets[:, :-1], offsets[:, 1:]
        if starts.shape[1] > len(numbers):
            starts, ends = (spans.reshape(-1, count).T[kept(count)] for spans in (starts, ends))
        is_filled = ends > starts
        holds_something = np.asarray(is_filled.any(axis=0))
        if not holds_something.all():
            raw_lines, doubtful = raw_lines or data.split(b"\n"), numbers[~holds_something].tolist()
            holds_something[~holds_something] = [bool(raw_lines[number].strip(filler)) for number in doubtful]
        is_misfit = holds_something if count < width else is_filled[len(wanted) :].any(axis=0)
        misfits += [(number, count) for number in numbers[is_misfit][:1]]
        if count >= width:
            rows = slice(None) if holds_something.all() else holds_something
            parts.append((starts[: len(wanted), rows].T, ends[: len(wanted), rows].T, numbers[rows]))
    if misfits:
        number, count = min(misfits)
        raise DataError(
            f"{path}, line {line + number}: the table has {width} column{'s' * (width != 1)}, but this row has {count}"
        )
    if len(parts) == 1:
        return CellBlock(bytes(text), parts[0][0], parts[0][1], parts[0][2] + line)
    none = np.empty((0, len(wanted)), np.int32)
    starts, ends, numbers = map(np.concatenate, zip((none, none, np.empty(0, np.int64)), *parts, strict=True))
    order = np.argsort(numbers)
    return CellBlock(bytes(text), starts[order], ends[order], numbers[order] + line)


def _append(column: Any, text: bytearray, is_padded: bool) -> NDArray[np.int32]:
    """Add a column's cells to `text`, and return their offsets there. pyarrow's `to_numpy` would import pandas."""
    if is_padded:
        from pyarrow.compute import ascii_trim

        column = ascii_trim(column, " \t")
    _, offsets, characters = (column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()).buffers()
    start = len(text)
    text += memoryview(characters)
    return np.frombuffer(offsets, np.int32, len(column) + 1) + np.int32(start)


def _parse(
    path: StrPath, data: bytes, line: int, delimiter: str, quoted: bool, max_columns: int, kept: _Chooser
) -> Iterator[tuple[NDArray[np.int64], int, list[Any]]]:
    """For each width of row, yield those rows' numbers from 0, the width, and the columns that are `kept` of it.

    pyarrow is slow to set up a column, so wide rows without quotation marks come as one column of all their cells.
    """
    import pyarrow
    from pyarrow import csv

    others: dict[int, dict[int, str]] = defaultdict(dict)

    def set_aside(row: Any) -> str:
        others[row.actual_columns][row.number - 1] = row.text
        return "skip"

    def read(text: bytes, width: int, chosen: Iterable[int]) -> list[Any]:
        names, has_quotes = [str(k) for k in range(width)], quoted and b'"' in text
        types = dict.fromkeys(map(str, chosen), pyarrow.string())
        table = csv.read_csv(
            pyarrow.py_buffer(text),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
            csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if has_quotes else False,
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(column_types=types, include_columns=list(types), check_utf8=False),
        )
        return list(table.columns)

    # pyarrow takes one width at a time. The last row's is the likeliest.
    data = _without_padding(data, delimiter, quoted).removesuffix(b"\n") + b"\n"
    usual = min(data.count(delimiter.encode(), data.rfind(b"\n", 0, -1) + 1) + 1, max_columns)
    usual = 1 if usual > _WIDE else usual
    columns = read(data, usual, kept(usual))
    aside = [number for rows in others.values() for number in rows]
    if len(columns[0]):
        yield np.delete(np.arange(len(columns[0]) + len(aside)), aside), usual, columns
    for width, rows in list(others.items()):
        if width > max_columns:
            raise DataError(f"{path}, line {line + min(rows)}: {width:,} columns are past the limit of {max_columns:,}")
        text = "\n".join([*rows.values(), ""]).encode()
        if width > _WIDE and b'"' not in text:
            yield np.array(list(rows)), width, read(text.replace(delimiter.encode(), b"\n"), 1, [0])
        else:
            yield np.array(list(rows)), width, read(text, width, kept(width))


def _without_padding(data: bytes, delimiter: str, quoted: bool) -> bytes:
    """Drop the spaces before a quoted cell, which pyarrow takes for text. A run of blanks is one blank delimiter."""
    if delimiter != " ":
        is_padded = quoted and b'"' in data and b' "' in data
        pattern = rb"(?<![^%s\n]) *+(%s)" % (re.escape(delimiter.encode()), _QUOTED)
        return b"".join(re.split(pattern, data)) if is_padded else data
    data = data.lstrip(b" \t")
    parts = re.split(rb"(?<!\S)(%s)" % _QUOTED, data) if quoted and b'"' in data else [data]
    squeezed = (re.sub(b"  +", b" ", part.replace(b"\t", b" ")) for part in parts[::2])
    parts[::2] = [part.replace(b"\n ", b"\n").replace(b" \n", b"\n") for part in squeezed]
    return b"".join(parts)


def _line_of_stray_quote(data: bytes, delimiter: str, quoted_cell: bytes) -> int | None:
    """Find a quoted cell that never ends or has text after its end, both of which pyarrow lets pass."""
    if b'"' not in data:
        return None
    marks = b" \t" if delimiter == " " else re.escape(delimiter.encode())
    padding = b"" if delimiter == " " else b" *+"
    cell = rb'%s(?:%s%s|(?!")[^%s\n]*+)[%s\n]' % (padding, quoted_cell, padding, marks, marks)
    end = next(re.finditer(rb"(?:%s)*+" % cell, data)).end()
    return data.count(b"\n", 0, end) + 1 if end < len(data) else None


def workbook_as_csv(raw: bytes, path: StrPath, line_break: str = "\n") -> str:
    """Return a workbook's one visible sheet, not counting empty ones and notes. Formulas give their saved values."""
    try:
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(raw)).infolist()) > MAX_WORKBOOK_BYTES:
            raise FileError(f"{path} unzips to more than {worded(MAX_WORKBOOK_BYTES)}; save it as CSV")
        with ignoring_warnings():  # They are about styles and extensions.
            sheets = _filled_sheets(raw, path)
    except HwsimError:
        raise
    except Exception as error:  # On a damaged file, zipfile and the XML parser raise nearly anything.
        raise FileError(f"cannot read {path}: it is damaged, or no .xlsx workbook ({first_line(error)})") from error
    sheets = {title: rows for title, rows in sheets.items() if not _is_prose(rows)} or sheets
    if len(sheets) > 1:
        raise DataError(f"{path} has the sheets {', '.join(map(repr, sheets))}; hide or delete all but the table's")
    rows = next(iter(sheets.values()), {})
    columns = range(min(map(min, rows.values()), default=0), max(map(max, rows.values()), default=0) + 1)
    if sum(len(columns) + sum(map(len, row.values())) for row in rows.values()) > MAX_WORKBOOK_BYTES:
        raise FileError(f"{path}: as CSV, its cells are over {worded(MAX_WORKBOOK_BYTES)}")
    lines = [""] * (max(rows, default=-1) + 1)
    for number, row in rows.items():
        lines[number] = ",".join(row.get(k, "") for k in columns).replace("\n", line_break)
    return "".join(f"{line}\n" for line in lines)


def _is_prose(rows: _Cells) -> bool:
    """Whether a sheet is only notes: a few lines of several words, each alone in its row, under any title."""
    lines = [list(rows[number].values()) for number in sorted(rows)]
    is_short_column = len(lines) <= MAX_TITLE_ROWS and all(len(line) == 1 for line in lines)
    return is_short_column and all(" " in line[0] for line in lines[1:] or lines)


def _filled_sheets(raw: bytes, path: StrPath) -> dict[str, _Cells]:
    """Return the visible sheets that hold something. openpyxl shows formulas or their values, but not both at once."""
    sheets: dict[str, _Cells] = defaultdict(lambda: defaultdict(dict))
    formulas = set()

    def put(title: str, cell: Any) -> None:
        if cell.value is not None and (text := re.sub(r"(\r|_x000D_)\n?", "\n", str(cell.value)).strip()):
            quoted = '"' + text.replace('"', '""') + '"' if re.search('[,"\n]', text) else text
            sheets[title][cell.row - 1][cell.column - 1] = quoted

    for title, cell in _visible_cells(raw, with_formulas=True):
        if cell.data_type == "f":
            formulas.add((title, cell.row, cell.column))
        else:
            put(title, cell)
    for title, cell in _visible_cells(raw, with_formulas=False) if formulas else ():
        if (title, cell.row, cell.column) in formulas:
            if cell.value is None and cell.data_type != "str":  # A formula may give empty text.
                raise DataError(
                    f"{path}: the formula in {title}!{cell.coordinate} has no saved value; "
                    "open the workbook in a spreadsheet program and save it"
                )
            put(title, cell)
    return sheets


def _visible_cells(raw: bytes, with_formulas: bool) -> Iterator[tuple[str, Any]]:
    """Yield each cell that the file states, with its sheet's title."""
    import openpyxl
    from openpyxl.cell.read_only import EMPTY_CELL

    for sheet in openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=not with_formulas).worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # Some programs state them wrongly.
            yield from ((sheet.title, cell) for row in sheet.iter_rows() for cell in row if cell is not EMPTY_CELL)
