"""Data sets of text. Samples are never padded: a batch holds samples of one length."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from hwsim.errors import DataError, warn
from hwsim.models.classes import ClassLookup
from hwsim.models.dataset import (
    Dataset,
    Group,
    Inputs,
    Labels,
    Lazy,
    SampleDataset,
    each_input,
    first_input,
    spans,
    stacked,
)
from hwsim.models.text_files import SOURCE_AND_TARGET, TextRow, read_rows
from hwsim.models.tokenizer import Tokenizer, Tokens


@dataclass(frozen=True, eq=False)
class TokenDataset(SampleDataset):
    """Tokenized texts, which are held in memory. Those of one length may share a batch."""

    @classmethod
    def of(cls, samples: Sequence[Inputs], labels: Labels | None = None, holds_images: bool = False) -> Self:
        wide = Lazy(lambda number: each_input(lambda x: x.astype(np.int64), samples[number]), range(len(samples)))
        return replace(super().of(wide, labels), sample_shape=(max(map(_length, samples)),))

    def groups(self, batch_size: int, in_order: bool = False) -> Iterator[Group]:
        if in_order or batch_size <= 1:
            yield from super().groups(batch_size)
            return
        by_length = defaultdict(list)
        for number in range(self.count):
            by_length[_length(self.samples[number])].append(number)
        # By their first samples, so that the earliest batches are as varied as the data.
        for numbers in sorted(alike[span] for alike in by_length.values() for span in spans(len(alike), batch_size)):
            yield Group(numbers, stacked([self.samples[number] for number in numbers]), self.labels_of(numbers))


def _length(sample: Inputs) -> int:
    return len(first_input(sample))


def open_texts(
    path: Path,
    tokenizer: Tokenizer,
    class_names: Sequence[str] | None,
    with_labels: bool,
    limit: int | None,
    prefix: str,
) -> Dataset:
    """Texts or pairs to classify. The whole file is checked, but only the first `limit` samples are tokenized."""
    rows = read_rows(path, class_names, with_labels)
    labels = _labels(path, rows, class_names) if with_labels else None
    samples = tokenized(path, tokenizer, [(row.line, row.texts) for row in rows[:limit]], prefix)
    return TokenDataset.of(samples, None if labels is None else labels[:limit])


def open_text_pairs(path: Path, tokenizer: Tokenizer, with_labels: bool, limit: int | None, prefix: str) -> Dataset:
    """Sources, each with the text that the model should make of it, if the file has those."""
    rows = read_rows(path, None, with_labels, SOURCE_AND_TARGET)
    is_labelled = with_labels and any(row.label is not None for row in rows)
    if is_labelled and (bare := next((row for row in rows if not row.label), None)):
        raise DataError(f"{path}, line {bare.line}: the target is missing")
    samples = tokenized(path, tokenizer, [(row.line, row.texts) for row in rows[:limit]], prefix)
    return TokenDataset.of(samples, [row.label for row in rows[:limit]] if is_labelled else None)


def open_plain_texts(path: Path, tokenizer: Tokenizer, limit: int | None, prefix: str) -> Dataset:
    """Every text is a sample, both of a pair too, and labels are left unread."""
    texts = [(row.line, (text,)) for row in read_rows(path, with_labels=False) for text in row.texts]
    return TokenDataset.of(tokenized(path, tokenizer, texts[:limit], prefix))


def tokenized(
    path: Path, tokenizer: Tokenizer, rows: Sequence[tuple[int, tuple[str, ...]]], prefix: str = ""
) -> list[Tokens]:
    """`rows` hold a line's number, and its text or its pair."""
    samples, cut_lines = [], []
    prefix += " " * bool(prefix and not prefix[-1].isspace())
    for line, (text, *second) in rows:
        tokens, was_cut = tokenizer.encode(prefix + text, *second)
        if not _length(tokens):
            raise DataError(f"{path}, line {line}: the tokenizer finds no tokens in this text")
        samples.append(tokens)
        cut_lines += [line] * was_cut
    if cut_lines:
        warn(
            f"{path}: truncated {len(cut_lines):,} of {len(samples):,} samples to the model's "
            f"{tokenizer.context:,} tokens, the first on line {cut_lines[0]}"
        )
    return samples


def _labels(path: Path, rows: Sequence[TextRow], class_names: Sequence[str] | None) -> Labels | None:
    if all(row.label is None for row in rows):
        return None
    lookup = ClassLookup(class_names, (row.label for row in rows if row.label and not row.holds_index))
    labels = []
    for row in rows:
        if not row.label:
            raise DataError(f"{path}, line {row.line}: the label is missing")
        labels.append(lookup.index(row.label, f"{path}, line {row.line}"))
    return np.array(labels, np.int64)
