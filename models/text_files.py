"""Reading samples of text from .txt and .jsonl files, and from tables as benchmarks and spreadsheets save them."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hwsim.errors import DataError
from hwsim.io.tables import MAX_TITLE_ROWS, WORKBOOK_SUFFIX, Row, Sheet
from hwsim.models.classes import ClassLookup, label_text, whole_number
from hwsim.models.images import IMAGE_SUFFIXES
from hwsim.models.labels_csv import INDEX_HEADINGS, LABEL_HEADINGS, PATH_HEADINGS, headings, read_sheet

TEXT_SUFFIXES = (".txt", ".tsv", ".csv", WORKBOOK_SUFFIX, ".jsonl")
_HEADER_CHARACTERS = 1 << 12
_SURROGATE = re.compile("[\ud800-\udfff]")
_DELIMITERS = "\t,;|"
_QUOTED_CELL = re.compile(r'(?<![^\t\n]) *"((?:[^"\t]|"")*+)" *(?![^\t\n])')
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum):?")
_ROW_NUMBER_HEADINGS = ("", "id", "idx", "index", "unnamed0")
# Headings without case, spaces or punctuation. Where a file has several, the earliest here wins.
_TEXT_HEADINGS = (
    *(("sentence1", "sentence2"), ("question1", "question2"), ("1string", "2string"), ("question", "sentence")),
    *(("premise", "hypothesis"), ("text1", "text2"), ("texta", "textb"), ("sentencea", "sentenceb")),
    *(("text", "textpair"), ("question", "passage")),
    *((name,) for name in ("sentence", "text", "review", "content", "tweet", "comment", "document", "question")),
)
_LABEL_HEADINGS = ("goldlabel", *LABEL_HEADINGS, "sentiment", "isduplicate", "quality")


class Headings(NamedTuple):
    """What the columns of a kind of table are called."""

    texts: tuple[tuple[str, ...], ...]
    labels: tuple[str, ...]
    usual: tuple[str, str] = ("sentence", "label")
    """The two headings that messages advise."""


CLASSIFIED = Headings(_TEXT_HEADINGS, _LABEL_HEADINGS)
_SOURCES = ("source", "src", "sourcetext", "input", "inputs", "inputtext", "prompt", "article", "document", "dialogue")
_TARGETS = ("target", "tgt", "targettext", "targets", "output", "reference", "summary", "highlights", "translation")
SOURCE_AND_TARGET = Headings(
    tuple((name,) for name in (*_SOURCES, "question", "text", "sentence")),
    (*_TARGETS, "answer", "completion", "response"),
    ("source", "target"),
)


class TextRow(NamedTuple):
    line: int
    texts: tuple[str, ...]
    """A text, or a pair."""
    label: str | None
    holds_index: bool = False


class _TextColumns(NamedTuple):
    texts: tuple[int, ...]
    label: int | None
    holds_indices: bool = False


def _named_columns(header: Sequence[str], where: str, known: Headings) -> _TextColumns | None:
    """Return None if no heading names a text."""
    texts = next((names for names in known.texts if set(names) <= set(header)), None)
    if texts is None:
        return None
    label = next((name for name in known.labels if name in header), None)
    for name in filter(None, (*texts, label)):
        if header.count(name) > 1:
            raise DataError(f"{where}: two columns are headed '{name}'; rename the one that is not meant")
    return _TextColumns(
        tuple(map(header.index, texts)), header.index(label) if label else None, label in INDEX_HEADINGS
    )


def _names_only_text(header: Sequence[str]) -> bool:
    return set(header).isdisjoint(PATH_HEADINGS) and any(set(names) <= set(header) for names in _TEXT_HEADINGS)


def _evident_columns(rows: Sequence[Sequence[str]], lookup: ClassLookup) -> _TextColumns | None:
    """In rows of one width without a header, find a column of labels at either end, beside one or two of text."""
    columns = list(zip(*rows, strict=True))
    labels = [i for i, cells in enumerate(columns) if 2 * sum(map(lookup.knows, cells)) >= len(cells)]
    # GLUE's CoLA: the source, the label, the source's own mark and the sentence.
    if len(columns) == 4 and labels == [1] and not any(mark.strip("*?") for mark in columns[2]):
        return _TextColumns((3,), 1)
    if len(columns) in (2, 3) and labels in ([0], [len(columns) - 1]):
        return _TextColumns(tuple(i for i in range(len(columns)) if i not in labels), labels[0])
    return None


def read_rows(
    path: Path, class_names: Sequence[str] | None = None, with_labels: bool = True, known: Headings = CLASSIFIED
) -> list[TextRow]:
    """Return every sample, with its label as written. Class names help to find a column of labels."""
    sheet, suffix = read_sheet(path), path.suffix.lower()
    if suffix == ".jsonl":
        rows = list(_json_rows(path, sheet.text, known))
    elif suffix == ".txt" and not all("\t" in line for _, line in numbered_lines(sheet.text)):
        rows = [TextRow(number, (line,), None) for number, line in numbered_lines(sheet.text)]
    else:  # Spreadsheets save tab-separated tables as .txt too.
        rows = list(_table_rows(sheet, class_names, with_labels, known))
    if not rows:
        raise DataError(f"{path} has a header, but no samples")
    *others, last = (whole_number(row.label or "") or 0 for row in rows)
    if (
        known is CLASSIFIED
        and rows[-1].label
        and others
        and last == sum(others)
        and _TOTAL.fullmatch(rows[-1].texts[0])
    ):
        raise DataError(f"{path}, line {rows[-1].line}: this row sums up the others; delete it")
    for row in rows:
        if not all(row.texts):
            raise DataError(f"{path}, line {row.line}: the text is missing")
    return rows


def holds_text(path: Path) -> bool:
    """The suffix tells, but a .csv or .xlsx may list images instead, so there the header does."""
    suffix = path.suffix.lower()
    if not path.is_file() or suffix not in TEXT_SUFFIXES:
        return False
    if suffix not in (".csv", WORKBOOK_SUFFIX):
        return True
    top = read_sheet(path).text.lstrip()[:_HEADER_CHARACTERS]
    names = headings(re.split(r"[,;\t|]", top.partition("\n")[0]))
    return not any(one in top.lower() for one in IMAGE_SUFFIXES) and _names_only_text(names)


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also breaks at characters that occur inside sentences.
    return ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def json_records(path: Path, text: str) -> Iterator[tuple[int, object]]:
    for number, line in numbered_lines(text):
        try:
            yield number, json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}, line {number}: this is not JSON; write one whole object on each line") from error


def _json_rows(path: Path, text: str, known: Headings) -> Iterator[TextRow]:
    for number, found in json_records(path, text):
        where = f"{path}, line {number}"
        record = {"text": found} if isinstance(found, str) else found if isinstance(found, dict) else {}
        if (columns := _named_columns(headings(list(record)), where, known)) is None:
            keys = "'text', or with 'sentence1' and 'sentence2'" if known is CLASSIFIED else _both(known)
            raise DataError(f"{where}: expected an object with {keys}")
        values = list(record.values())
        texts = [values[column] for column in columns.texts]
        if not all(isinstance(one, str) and not _SURROGATE.search(one) for one in texts):
            raise DataError(f"{where}: the text is not a string of whole characters")
        if known is not CLASSIFIED and columns.label is not None and isinstance(values[columns.label], list | dict):
            raise DataError(f"{where}: the {known.usual[1]} is not one string")
        label = None if columns.label is None else label_text(values[columns.label])
        yield TextRow(number, tuple(one.strip() for one in texts), label, columns.holds_indices)


def _both(known: Headings) -> str:
    return " and ".join(map(repr, known.usual))


def _table_rows(
    sheet: Sheet, class_names: Sequence[str] | None, with_labels: bool, known: Headings
) -> Iterator[TextRow]:
    path, lookup, has_classes = Path(sheet.path), ClassLookup(class_names), known is CLASSIFIED
    # LJSpeech has bars between its cells, and its quotation marks belong to the sentences.
    tops = sheet.tops(_DELIMITERS, unquoted="\t" if has_classes else "\t|", cleaned=partial(map, Row.trimmed))
    found = _by_header(path, tops, known) or (_by_content(path, tops, lookup) if has_classes else _two_columns(tops))
    if not found:
        line = next((rows[0].line for rows in tops.values() if rows), 1)
        if not has_classes:
            raise DataError(f"{path}, line {line}: cannot tell what the columns hold; head them {_both(known)}")
        raise DataError(
            f"{path}, line {line}: cannot tell which columns hold the text and its class; head them 'sentence' "
            "(or 'sentence1' and 'sentence2') and 'label', or save text without labels as .txt"
        )
    delimiter, header, columns = found
    if with_labels and header and columns.label is None:
        _refuse_unheaded_labels(path, header, tops[delimiter], columns, class_names, known)
    is_quoted = _is_quoted(sheet) if delimiter == "\t" else delimiter != "|" or has_classes or header is not None
    rows = map(Row.trimmed, sheet.rows(delimiter, is_quoted, strict=True))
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


def _is_quoted(sheet: Sheet) -> bool:
    """Whether a tab-separated table quotes its cells, as spreadsheets do. GLUE's marks belong to the sentences."""
    text = sheet.text
    if '"' not in text or '"' in _QUOTED_CELL.sub("", text):
        return False
    cells = list(_QUOTED_CELL.finditer(text))
    is_on_every_line = all('"' in line for line in text.split("\n") if line.strip())
    if is_on_every_line or any('"' in cell[1] or "\n" in cell[1] for cell in cells):
        return True
    line = text.count("\n", 0, cells[0].start()) + 1
    raise DataError(
        f"{sheet.path}, line {line}: the quotation marks around a cell may or may not belong to its text; "
        "save the table as .csv, .xlsx or .jsonl"
    )


def _refuse_unheaded_labels(
    path: Path, header: Row, top: list[Row], columns: _TextColumns, class_names: Sequence[str] | None, known: Headings
) -> None:
    """A column under an unknown heading may hold the labels, if its cells are classes or as few in kind."""
    lookup = ClassLookup(class_names)
    for column, name in enumerate(headings(header.cells)):
        cells = [cell for row in top if row.line > header.line for cell in row.cells[column : column + 1] if cell]
        if column in columns.texts or not cells or name in _ROW_NUMBER_HEADINGS:
            continue
        are_few = len(set(cells)) <= len(class_names or ()) < len(cells)
        if known is not CLASSIFIED or are_few or 2 * sum(map(lookup.knows, cells)) > len(cells):
            raise DataError(
                f"{path}, line {header.line}: {header.cells[column][:60]!r} may hold the {known.usual[1]}s; "
                f"head it {known.usual[1]!r} if it does, or else 'id'"
            )


def _two_columns(tops: dict[str, list[Row]]) -> tuple[str, Row | None, _TextColumns] | None:
    """A table without a header. LJSpeech has a third column, with the numbers spelt out."""
    for delimiter in sorted(tops, key="\t|;,".find):
        widths = [len(row.cells) for row in tops[delimiter]]
        if widths and widths[0] in ((2, 3) if delimiter == "|" else (2,)) and 2 * widths.count(widths[0]) > len(widths):
            # Bare words, such as "en" and "de", may be headings.
            could_be_header = all(cell.replace("_", "").isalpha() for cell in tops[delimiter][0].cells)
            return None if could_be_header else (delimiter, None, _TextColumns((0,), widths[0] - 1))
    return None


def _by_header(path: Path, tops: dict[str, list[Row]], known: Headings) -> tuple[str, Row, _TextColumns] | None:
    found = []
    for delimiter, rows in tops.items():
        for position, row in enumerate(rows):
            columns = _named_columns(headings(row.cells), f"{path}, line {row.line}", known)
            # Further down, one word is a sample or a title.
            is_widest = all(len(above.cells) < len(row.cells) for above in rows[:position])
            if columns and (is_widest or columns.label is not None):
                found.append((delimiter, row, columns))
                break
    usual = "," if path.suffix.lower() == ".csv" else "\t"
    return max(found, key=lambda one: (len(one[1].cells), one[0] == usual), default=None)


def _by_content(
    path: Path, tops: dict[str, list[Row]], lookup: ClassLookup
) -> tuple[str, Row | None, _TextColumns] | None:
    for delimiter, rows in tops.items():
        if any(cell.lower().endswith(IMAGE_SUFFIXES) and " " not in cell for row in rows[:2] for cell in row.cells):
            raise DataError(f"{path} lists images, but the model takes text")
        alike = [row.cells for row in rows if len(row.cells) == len(rows[0].cells)]
        columns = _evident_columns(alike, lookup) if 2 * len(alike) > len(rows) else None
        if columns is None or columns.label is None:
            continue
        first, label = rows[0], rows[0].cells[columns.label]
        if lookup.knows(label):
            _refuse_row_numbers(path, [cells[columns.label] for cells in alike])
            return delimiter, None, columns
        if (name := headings([label])[0]) in _LABEL_HEADINGS:
            return delimiter, first, columns._replace(holds_indices=name in INDEX_HEADINGS)
        raise DataError(
            f"{path}, line {first.line}: {label[:60]!r} is no class; mend it, or if this line is the header, "
            "head the columns 'sentence' (or 'sentence1' and 'sentence2') and 'label'"
        )
    return None


def _refuse_row_numbers(path: Path, labels: Sequence[str]) -> None:
    numbers = list(map(whole_number, labels))
    if len(numbers) == MAX_TITLE_ROWS and any(numbers == list(range(n, n + len(numbers))) for n in (0, 1)):
        raise DataError(f"{path}: cannot tell labels from row numbers; head the columns 'label' or 'index', and 'text'")
