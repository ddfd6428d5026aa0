"""A text for a language model, cut into windows that do not overlap."""

import os
from pathlib import Path

import numpy as np

from hwsim.errors import DataError
from hwsim.files import StrPath
from hwsim.models.cells import read_whole
from hwsim.models.dataset import Dataset
from hwsim.models.text_files import TEXT_SUFFIXES, read_rows
from hwsim.models.texts import TokenDataset
from hwsim.models.tokenizer import Tokenizer

WINDOW = 512


def window_length(asked: int | None, context: int | None) -> int:
    """`context` is the model's."""
    if asked is None:
        return min(WINDOW, context or WINDOW)
    if asked < 2:
        raise DataError(f"a window needs at least 2 tokens, not {asked}")
    if asked > (context or asked):
        raise DataError(f"a window of {asked:,} tokens does not fit the model's context of {context:,}")
    return asked


def open_corpus(path: StrPath, tokenizer: Tokenizer, window: int | None = None) -> Dataset:
    """A .txt file as it is, or the texts of a table with blank lines between them."""
    source = Path(os.path.expanduser(path))
    if not source.exists():
        raise DataError(f"there is no file or folder '{path}'")
    if not source.is_file() or source.suffix.lower() not in TEXT_SUFFIXES:
        raise DataError(f"the model takes text, and {source} is not a .tsv, .csv, .jsonl or .txt file")
    is_plain = source.suffix.lower() == ".txt"
    text = read_whole(source) if is_plain else "\n\n".join(part for row in read_rows(source) for part in row.texts)
    return windows_of(text, tokenizer, window, str(source))


def windows_of(text: str, tokenizer: Tokenizer, window: int | None = None, source: str = "the text") -> Dataset:
    """Each starts as the tokenizer starts a text. The last may be short, and is dropped if it predicts nothing."""
    start, ids = tokenizer.start_ids, tokenizer.ids(text)
    stride = max(window_length(window, tokenizer.context) - len(start), 1)
    pieces = (np.concatenate([start, ids[first : first + stride]]) for first in range(0, len(ids), stride))
    samples = [{"input_ids": piece} for piece in pieces if len(piece) > 1]
    if not samples:
        raise DataError(f"{source} has fewer than 2 tokens")
    return TokenDataset.of(samples)
