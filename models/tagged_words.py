"""Sentences with a tag on each word, in CoNLL's columns or as JSON lines, for models that classify tokens."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hwsim.errors import DataError
from hwsim.models.classes import ClassLookup, label_text
from hwsim.models.dataset import Dataset
from hwsim.models.labels_csv import headings, read_sheet
from hwsim.models.text_files import json_records
from hwsim.models.texts import TokenDataset, tokenized
from hwsim.models.tokenizer import Tokenizer

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
UNSCORED = -100
"""The target of special tokens, and of a word's pieces after its first, as in transformers."""
_WORD_KEYS = ("tokens", "words", "token", "word")
_TAG_KEYS = ("labels", "tags", "nertags", "postags", "upos", "label", "tag")
_COMMENT = re.compile(r"-DOCSTART-|# ?(\w+ ?=|new(doc|par)\b)|\d+[-.]\d+\t(.*\t){8}")
_SPAN_TAG = re.compile(r"O|[BIESLU]-\S+")


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]
    lines: list[int]
    """The line of each word."""


def open_tagged(
    path: Path, tokenizer: Tokenizer, class_names: Sequence[str] | None, with_labels: bool, limit: int | None
) -> Dataset | None:
    """None if the file holds plain texts."""
    if (suffix := path.suffix.lower()) in (".csv", ".xlsx"):
        if _is_tagged_header(re.split(r"[,;\t]", read_sheet(path).text.lstrip().partition("\n")[0])):
            raise DataError(f"{path}: save tagged words as .conll, with a word and its tag on each line, or as .jsonl")
        return None
    text, lookup = read_sheet(path).text, ClassLookup(class_names)
    sentences = list(_json_sentences(path, text) if suffix == ".jsonl" else _conll_sentences(path, text, lookup))
    if not sentences:
        return None
    # The space makes a first word like the others, for tokenizers that mark a word's start by one.
    texts = [(each.lines[0], (" " + " ".join(each.words),)) for each in sentences[:limit]]
    samples = tokenized(path, tokenizer, texts)
    if not with_labels or not any(each.tags for each in sentences):
        return TokenDataset.of(samples)
    labels = []
    for sentence, sample, (line, (joined,)) in zip(sentences, samples, texts, strict=False):
        if len(sentence.tags) != len(sentence.words):
            raise DataError(f"{path}, line {line}: {len(sentence.words)} words have {len(sentence.tags)} tags")
        targets = np.full(len(sample["input_ids"]), UNSCORED, np.int64)
        starts = np.cumsum([1] + [len(word) + 1 for word in sentence.words[:-1]]).tolist()
        for token, tag, place in zip(tokenizer.tokens_at(joined, starts), sentence.tags, sentence.lines, strict=True):
            index = lookup.index(tag, f"{path}, line {place}")
            if token is not None:
                targets[token] = index
        labels.append(targets)
    return TokenDataset.of(samples, labels)


def _is_tagged_header(cells: Sequence[str]) -> bool:
    names = set(headings(cells))
    return bool(names.intersection(_WORD_KEYS) and names.intersection(_TAG_KEYS))


def _json_sentences(path: Path, text: str) -> Iterator[Sentence]:
    for count, (line, record) in enumerate(json_records(path, text)):
        values = dict(zip(headings(list(record)), record.values(), strict=True)) if isinstance(record, dict) else {}
        words = next((values[key] for key in _WORD_KEYS if key in values), None)
        if words is None and not count:
            return
        tags: Any = next((values[key] for key in _TAG_KEYS if key in values), [])
        if not (
            isinstance(words, list) and isinstance(tags, list) and words and all(isinstance(x, str) for x in words)
        ):
            raise DataError(f"{path}, line {line}: expected an object with a list of 'tokens' and a list of 'tags'")
        yield Sentence(words, list(map(label_text, tags)), [line] * len(words))


def _conll_sentences(path: Path, text: str, lookup: ClassLookup) -> Iterator[Sentence]:
    """A blank line ends a sentence. The tags are in the column that has the most of the model's classes."""
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if not _COMMENT.match(line)]
    rows = [(number, [x.strip() for x in line.split("\t")] if "\t" in line else line.split()) for number, line in lines]
    if (first := next((row for row in rows if row[1]), None)) and _is_tagged_header(first[1]):
        rows.remove(first)
    top = [cells for _, cells in rows[:2000] if cells]
    width = max(map(len, top), key=list(map(len, top)).count, default=0)
    top = [cells for cells in top if len(cells) == width]
    word = int(width > 2 and all(cells[0].isdecimal() for cells in top))  # CoNLL-U numbers the words.
    # Names go before numbers, which other columns hold too.
    scores = {
        (sum(lookup.knows(x[at]) and not x[at].isdecimal() for x in top), sum(lookup.knows(x[at]) for x in top)): at
        for at in range(word + 1, width)
    }
    column = scores[max(scores)] if scores else 0
    tagged = sum(lookup.knows(cells[column]) or bool(_SPAN_TAG.fullmatch(cells[column])) for cells in top)
    if not scores or 2 * tagged <= sum(bool(cells) for _, cells in rows[:2000]):
        if path.suffix.lower() in CONLL_SUFFIXES:
            raise DataError(f"{path}: no column holds the model's classes; write a word and its tag on each line")
        return
    for is_filled, group in groupby(rows, lambda row: bool(row[1])):
        if is_filled:
            numbers, sentence = zip(*group, strict=True)
            for number, cells in zip(numbers, sentence, strict=True):
                if len(cells) != width:
                    raise DataError(f"{path}, line {number}: {len(cells)} cells in a table of {width} columns")
            yield Sentence([cells[word] for cells in sentence], [cells[column] for cells in sentence], list(numbers))
