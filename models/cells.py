"""From a file to text, and from a table to cells, where a quotation mark may be syntax or part of a sentence."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hwsim.errors import DataError, FileError, warn
from hwsim.files import read_text

MAX_BYTES = 256 << 20
MAX_COLUMNS = 1 << 14
MAX_TITLE_ROWS = 50
_QUOTED_CELL = re.compile(r'(?<![^\t\n]) *"((?:[^"\t]|"")*+)" *(?![^\t\n])')


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_whole(path: Path) -> str:
    """Without the marks that joined files and DOS leave behind. A file with nothing to read is an error."""
    try:
        text = read_text(path, MAX_BYTES).replace("\ufeff", "").removesuffix("\x1a")
    except FileError as error:
        raise DataError(str(error)) from error
    if not text or text.isspace():
        raise DataError(f"{path} is empty")
    return text


def split_rows(path: Path, text: str, delimiter: str, quoted: bool, strict: bool = True) -> Iterator[Row]:
    """Each row that holds something, with the line it starts on, and without empty cells at its end."""
    source = io.StringIO(re.sub(r'" +$', '"', text, flags=re.MULTILINE) if quoted and strict else text)
    reader = csv.reader(
        source,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) > MAX_COLUMNS:
                raise DataError(f"{path}, line {line}: {len(cells):,} columns are past the limit of {MAX_COLUMNS:,}")
            if cells:
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        problem = 'a quotation mark is unmatched; inside a "quoted" cell, write each one twice'
        if "limit" in str(error):
            problem = f"a cell is longer than the limit of {csv.field_size_limit():,} characters, or never ends"
            problem += "; is a quotation mark missing?"
        raise DataError(f"{path}, line {line}: {problem}") from error


def is_quoted(path: Path, text: str) -> bool:
    """Whether a tab-separated table quotes its cells, as spreadsheets do. GLUE's marks belong to the sentences."""
    if '"' not in text or '"' in _QUOTED_CELL.sub("", text):
        return False
    cells = list(_QUOTED_CELL.finditer(text))
    is_on_every_line = all('"' in line for line in text.split("\n") if line.strip())
    if is_on_every_line or any('"' in cell[1] or "\n" in cell[1] for cell in cells):
        return True
    line = text.count("\n", 0, cells[0].start()) + 1
    warn(f"{path}, line {line}: the quotation marks around a cell are kept as text; if they are not, save it as .csv")
    return False
