"""Reading labels.csv or labels.xlsx, which lists image files and their classes, as people and spreadsheets save it."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hwsim.errors import DataError, FileError
from hwsim.io.tables import Row, Sheet
from hwsim.models.classes import ClassLookup, whole_number
from hwsim.models.images import IMAGE_SUFFIXES

MAX_BYTES = 256 << 20
# Headings without case, spaces or punctuation. Where a file has several, the earliest here wins.
PATH_HEADINGS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile"),
    *("image", "imagename", "img", "imageid"),
)
INDEX_HEADINGS = ("classindex", "classidx", "classid", "labelindex", "labelidx", "labelid")
LABEL_HEADINGS = (
    *INDEX_HEADINGS,
    *("label", "labels", "truelabel", "class", "classname", "labelname", "target", "category"),
)
_DELIMITERS = ",;\t| "
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\x1a"))


def headings(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]


def read_sheet(path: Path) -> Sheet:
    """Read a data set's table or text, which must not be empty."""
    try:
        sheet = Sheet.read(path, MAX_BYTES)
    except FileError as error:
        raise DataError(str(error)) from error
    if not sheet.text or sheet.text.isspace():
        raise DataError(f"{path} is empty")
    return sheet


@dataclass(frozen=True)
class _Layout:
    """Where the table is. Its samples start at `first_line`."""

    delimiter: str
    first_line: int
    path_column: int
    label_column: int
    width: int
    header: Sequence[str] = ()

    @property
    def holds_indices(self) -> bool:
        return bool(self.header) and self.header[self.label_column] in INDEX_HEADINGS


def read_labels(
    table: Path, class_names: Sequence[str] | None, with_labels: bool = True
) -> tuple[list[Path], list[int] | None]:
    """The images that a table lists, all of which exist, and their class indices."""
    sheet = read_sheet(table)
    sheet = replace(sheet, text=sheet.text.translate(_INVISIBLE))
    layout = _find_layout(sheet)
    samples = list(_samples(sheet, layout))
    if not samples:
        raise DataError(f"{table} lists no images")
    images = [_locate(table, line, name) for line, name, _ in samples]
    if not with_labels:
        return images, None

    lookup = ClassLookup(class_names, () if layout.holds_indices else (label for _, _, label in samples))
    labels = []
    first_listed: dict[Path, tuple[int, int]] = {}
    for image, (line, name, label) in zip(images, samples, strict=True):
        where = f"{table}, line {line}"
        if not label:
            raise DataError(f"{where}: {name!r} has no label")
        labels.append(lookup.index(label, where))
        first_line, first_label = first_listed.setdefault(image, (line, labels[-1]))
        if first_label != labels[-1]:
            raise DataError(f"{where}: {name!r} has another label on line {first_line}")
    return images, labels


def _without_comments(rows: Iterable[Row]) -> Iterator[Row]:
    """A header or an image's name may start with # too."""
    for row in map(Row.trimmed, rows):
        if not row.cells[0].startswith("#") or _is_header(row.cells) or any(map(_is_image, row.cells)):
            yield row


def _find_layout(sheet: Sheet) -> _Layout:
    tops = sheet.tops(_DELIMITERS, cleaned=_without_comments)
    if not any(tops.values()):
        raise DataError(f"{sheet.path} is empty")
    for find in (_by_header, _by_content):
        for delimiter, rows in tops.items():
            if layout := find(delimiter, rows):
                return layout
    raise DataError(
        f"{sheet.path}: cannot tell which columns hold the image and its class; head them 'path' and 'label'"
    )


def _by_header(delimiter: str, rows: Sequence[Row]) -> _Layout | None:
    for line, cells in rows:
        # A title split at its spaces could pass for a header.
        if _is_header(cells) and (delimiter != " " or len(cells) == 2):
            header = headings(cells)
            path_column = next(header.index(name) for name in PATH_HEADINGS if name in header)
            label_column = next(header.index(name) for name in LABEL_HEADINGS if name in header)
            return _Layout(delimiter, line + 1, path_column, label_column, len(header), header)
        if any(map(_is_image, cells)):
            break
    return None


def _by_content(delimiter: str, rows: Sequence[Row]) -> _Layout | None:
    """The layout of a table whose header is absent or in other words."""
    first = next((number for number, (_, cells) in enumerate(rows) if any(map(_is_image, cells))), None)
    if first is None:
        return None
    line, cells = rows[first]
    path_column = next(column for column, cell in enumerate(cells) if _is_image(cell))
    others = [column for column, cell in enumerate(cells) if cell and column != path_column]
    header = headings(rows[first - 1][1]) if first else []
    if headed := [header.index(name) for name in LABEL_HEADINGS if name in header]:
        return _Layout(delimiter, line, path_column, headed[0], max(len(header), len(cells)), header)
    if len(cells) == 1 and any(len(row) == 2 and _is_image(row[0]) for _, row in rows):
        return _Layout(delimiter, line, 0, 1, 2)  # The first sample lacks its label.
    if len(others) != 1:
        return None
    # A row above that has a number for a label is a sample with a misspelt file name, and not a title.
    for earlier_line, earlier in reversed(rows[:first]):
        is_sample = len(earlier) == len(cells) and whole_number(earlier[others[0]]) is not None
        if not is_sample or whole_number(earlier[path_column]) is not None:
            break
        line = earlier_line
    return _Layout(delimiter, line, path_column, others[0], len(cells))


def _samples(sheet: Sheet, layout: _Layout) -> Iterator[tuple[int, str, str]]:
    """The line, file name and label of each sample."""
    for line, cells in _without_comments(sheet.rows(layout.delimiter)):
        # The header comes again where tables were joined.
        if line < layout.first_line or (layout.header and headings(cells) == layout.header):
            continue
        if any("\n" in cell and any(map(_is_image, re.split(r"[,;|\s]", cell))) for cell in cells):
            raise DataError(f"{sheet.path}, line {line}: a cell runs over other rows; is a quotation mark missing?")
        if len(cells) > layout.width:
            if layout.label_column != layout.width - 1:
                raise DataError(f"{sheet.path}, line {line}: {len(cells)} cells in a table of {layout.width} columns")
            # Class names have commas in them, and people leave the quotation marks off.
            cells[layout.label_column :] = [", ".join(cells[layout.label_column :])]
        cells += [""] * (layout.width - len(cells))
        yield line, cells[layout.path_column], cells[layout.label_column]


def _locate(table: Path, line: int, name: str) -> Path:
    if not name:
        raise DataError(f"{table}, line {line}: no image is named")
    for spelling in _spellings(name):
        if os.path.isfile(image := table.parent / spelling):
            return image
    raise DataError(f"{table}, line {line}: the image {name[:200]!r} is missing from {table.parent}")


def _spellings(name: str) -> Iterator[str]:
    """The name as written, as another operating system would write it, and with a suffix put back."""
    yield name
    name = name.replace("\\", "/")
    # As bytes, so that a UTF-8 name is found under an ASCII locale too.
    yield from (os.fsdecode(unicodedata.normalize(form, name).encode()) for form in ("NFC", "NFD"))
    yield from (name + spelt for suffix in IMAGE_SUFFIXES for spelt in (suffix, suffix.upper()))


def _is_header(cells: Sequence[str]) -> bool:
    names = set(headings(cells))
    return not names.isdisjoint(PATH_HEADINGS) and not names.isdisjoint(LABEL_HEADINGS)


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)
