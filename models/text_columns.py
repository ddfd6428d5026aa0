"""Which columns of a table, or keys of a record, hold the text and its label."""

from collections.abc import Sequence
from typing import NamedTuple

from hwsim.errors import DataError
from hwsim.models.classes import ClassLookup
from hwsim.models.headings import INDEX_HEADINGS, LABEL_HEADINGS, PATH_HEADINGS

# Without case, spaces or punctuation. Where a file has several, the earliest here wins.
_TEXT_HEADINGS = (
    *(("sentence1", "sentence2"), ("question1", "question2"), ("1string", "2string"), ("question", "sentence")),
    *(("premise", "hypothesis"), ("text1", "text2"), ("texta", "textb"), ("sentencea", "sentenceb")),
    *(("text", "textpair"), ("question", "passage")),
    *((name,) for name in ("sentence", "text", "review", "content", "tweet", "comment", "document", "question")),
)
_LABEL_HEADINGS = ("goldlabel", *LABEL_HEADINGS, "sentiment", "isduplicate", "quality")


class TextRow(NamedTuple):
    line: int
    texts: tuple[str, ...]
    """A text, or a pair."""
    label: str | None
    holds_index: bool = False


class Columns(NamedTuple):
    texts: tuple[int, ...]
    label: int | None
    holds_indices: bool = False


def named_columns(header: Sequence[str], where: str) -> Columns | None:
    """None if no heading names a text."""
    texts = next((names for names in _TEXT_HEADINGS if set(names) <= set(header)), None)
    if texts is None:
        return None
    label = next((name for name in _LABEL_HEADINGS if name in header), None)
    for name in filter(None, (*texts, label)):
        if header.count(name) > 1:
            raise DataError(f"{where}: two columns are headed '{name}'; rename the one that is not meant")
    return Columns(tuple(map(header.index, texts)), header.index(label) if label else None, label in INDEX_HEADINGS)


def names_only_text(header: Sequence[str]) -> bool:
    return set(header).isdisjoint(PATH_HEADINGS) and any(set(names) <= set(header) for names in _TEXT_HEADINGS)


def evident_columns(rows: Sequence[Sequence[str]], lookup: ClassLookup) -> Columns | None:
    """Of rows of one width without a header: a column of labels at either end, beside one or two of text."""
    columns = list(zip(*rows, strict=True))
    labels = [i for i, cells in enumerate(columns) if 2 * sum(map(lookup.knows, cells)) >= len(cells)]
    # GLUE's CoLA: the source, the label, the source's own mark and the sentence.
    if len(columns) == 4 and labels == [1] and not any(mark.strip("*?") for mark in columns[2]):
        return Columns((3,), 1)
    if len(columns) in (2, 3) and labels in ([0], [len(columns) - 1]):
        return Columns(tuple(i for i in range(len(columns)) if i not in labels), labels[0])
    return None
