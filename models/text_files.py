"""Reading samples of text from .txt, .tsv, .csv and .jsonl files."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hwsim.errors import DataError
from hwsim.models.cells import read_whole
from hwsim.models.headings import headings
from hwsim.models.images import IMAGE_SUFFIXES
from hwsim.models.text_columns import TextRow, named_columns, names_only_text
from hwsim.models.text_tables import table_rows

TEXT_SUFFIXES = (".txt", ".tsv", ".csv", ".jsonl")
_HEADER_CHARACTERS = 1 << 12
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_rows(path: Path, class_names: Sequence[str] | None = None) -> list[TextRow]:
    """Every sample, with its label as written. Class names help to find the labels in a table without a header."""
    text, suffix = read_whole(path), path.suffix.lower()
    if suffix == ".txt":
        rows = _plain_rows(path, text, class_names)
    else:
        rows = list(_json_rows(path, text) if suffix == ".jsonl" else table_rows(path, text, class_names))
    if not rows:
        raise DataError(f"{path} has a header, but no samples")
    for row in rows:
        if not all(row.texts):
            raise DataError(f"{path}, line {row.line}: the text is missing")
    return rows


def holds_text(path: Path) -> bool:
    """By its suffix; a .csv may list images instead, so by its header."""
    suffix = path.suffix.lower()
    if not path.is_file() or suffix not in TEXT_SUFFIXES:
        return False
    if suffix != ".csv":
        return True
    top = read_whole(path).lstrip()[:_HEADER_CHARACTERS]
    names = headings(re.split(r"[,;\t|]", top.partition("\n")[0]))
    return not any(one in top.lower() for one in IMAGE_SUFFIXES) and names_only_text(names)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also breaks at characters that occur inside sentences.
    return ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _plain_rows(path: Path, text: str, class_names: Sequence[str] | None) -> list[TextRow]:
    lines = list(_lines(text))
    # Spreadsheets save tab-separated tables as .txt.
    if all("\t" in line for _, line in lines):
        return list(table_rows(path, text, class_names))
    return [TextRow(number, (line,), None) for number, line in lines]


def _json_rows(path: Path, text: str) -> Iterator[TextRow]:
    for number, line in _lines(text):
        where = f"{path}, line {number}"
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{where}: this is not JSON; write one whole object on each line") from error
        record = {"text": record} if isinstance(record, str) else record
        columns = named_columns(headings(list(record)), where) if isinstance(record, dict) else None
        if columns is None:
            raise DataError(f"{where}: expected an object with 'text', or with 'sentence1' and 'sentence2'")
        values = list(record.values())
        texts = [values[column] for column in columns.texts]
        if not all(isinstance(one, str) and not _SURROGATE.search(one) for one in texts):
            raise DataError(f"{where}: the text is not a string of whole characters")
        label = None if columns.label is None else _label_text(values[columns.label])
        yield TextRow(number, tuple(one.strip() for one in texts), label, columns.holds_indices)


def _label_text(value: Any) -> str:
    return "" if value is None else str(int(value) if isinstance(value, bool) else value).strip()
