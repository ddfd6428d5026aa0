"""Tables of text, as benchmarks publish them and as people and spreadsheets save them."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from hwsim.errors import DataError, warn
from hwsim.models.cells import MAX_TITLE_ROWS, Row, is_quoted, split_rows
from hwsim.models.classes import ClassLookup, whole_number
from hwsim.models.headings import headings
from hwsim.models.images import IMAGE_SUFFIXES
from hwsim.models.text_columns import Columns, TextRow, evident_columns, named_columns

_DELIMITERS = "\t,;|"


def table_rows(path: Path, text: str, class_names: Sequence[str] | None) -> Iterator[TextRow]:
    lookup = ClassLookup(class_names)
    tops, faults = _tops(path, text)
    if not (found := _by_header(path, tops) or _by_content(path, tops, lookup)):
        line = next((rows[0].line for rows in tops.values() if rows), 1)
        raise faults.get(_usual_delimiter(path)) or DataError(
            f"{path}, line {line}: cannot tell which columns hold the text and its class; head them 'sentence' "
            "(or 'sentence1' and 'sentence2') and 'label', or save text without labels as .txt"
        )
    delimiter, header, columns = found
    rows = split_rows(path, text, delimiter, delimiter != "\t" or is_quoted(path, text))
    names = [] if header is None else headings(header.cells)
    width = len(names) or max(*columns.texts, columns.label or 0) + 1
    for line, cells in rows:
        # The header comes again where tables were joined.
        if header is not None and (line <= header.line or (len(cells) == width and headings(cells) == names)):
            continue
        if len(cells) > width:
            advice = (
                "take the tabs out of the text" if delimiter == "\t" else f'put text with a {delimiter} in "quotes"'
            )
            raise DataError(f"{path}, line {line}: {len(cells)} cells in a table of {width} columns; {advice}")
        cells += [""] * (width - len(cells))
        label = None if columns.label is None else cells[columns.label]
        yield TextRow(line, tuple(cells[column] for column in columns.texts), label, columns.holds_indices)


def _usual_delimiter(path: Path) -> str:
    return "," if path.suffix.lower() == ".csv" else "\t"


def _tops(path: Path, text: str) -> tuple[dict[str, list[Row]], dict[str, DataError]]:
    """The first rows under each delimiter, and what cut them short. Most delimiters are the wrong one."""
    tops: dict[str, list[Row]] = {delimiter: [] for delimiter in _DELIMITERS}
    faults = {}
    for delimiter, rows in tops.items():
        try:
            for row in islice(split_rows(path, text, delimiter, delimiter != "\t", strict=False), MAX_TITLE_ROWS):
                rows.append(row)
        except DataError as error:
            faults[delimiter] = error
    return tops, faults


def _by_header(path: Path, tops: dict[str, list[Row]]) -> tuple[str, Row, Columns] | None:
    found = []
    for delimiter, rows in tops.items():
        for position, row in enumerate(rows):
            columns = named_columns(headings(row.cells), f"{path}, line {row.line}")
            # Further down, one word is a sample or a title.
            is_widest = all(len(above.cells) < len(row.cells) for above in rows[:position])
            if columns and (is_widest or columns.label is not None):
                found.append((delimiter, row, columns))
                break
    if not found:
        return None
    delimiter, header, columns = max(found, key=lambda one: (len(one[1].cells), one[0] == _usual_delimiter(path)))
    others = [cell for i, cell in enumerate(header.cells) if i not in columns.texts and cell]
    if columns.label is None and (others := [cell for cell in others if cell.lower() not in ("id", "idx", "index")]):
        warn(f"{path}, line {header.line}: no column is headed 'label', so {others[0][:60]!r} is not used")
    return delimiter, header, columns


def _by_content(path: Path, tops: dict[str, list[Row]], lookup: ClassLookup) -> tuple[str, Row | None, Columns] | None:
    for delimiter, rows in tops.items():
        if any(cell.lower().endswith(IMAGE_SUFFIXES) and " " not in cell for row in rows[:2] for cell in row.cells):
            raise DataError(f"{path} lists images, but the model takes text")
        alike = [row.cells for row in rows if len(row.cells) == len(rows[0].cells)]
        columns = evident_columns(alike, lookup) if 2 * len(alike) > len(rows) else None
        if columns is None or columns.label is None:
            continue
        first, label = rows[0], rows[0].cells[columns.label]
        if lookup.knows(label):
            _refuse_row_numbers(path, [cells[columns.label] for cells in alike])
            return delimiter, None, columns
        warn(f"{path}, line {first.line}: {label[:60]!r} is no class, so this line is taken as the header")
        return delimiter, first, columns
    return None


def _refuse_row_numbers(path: Path, labels: Sequence[str]) -> None:
    numbers = list(map(whole_number, labels))
    if len(numbers) == MAX_TITLE_ROWS and any(numbers == list(range(n, n + len(numbers))) for n in (0, 1)):
        raise DataError(f"{path}: cannot tell labels from row numbers; head the columns 'label' or 'index', and 'text'")
