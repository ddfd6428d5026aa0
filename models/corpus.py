"""A text for a language model, cut into windows that do not overlap."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from hwsim.errors import DataError
from hwsim.io import StrPath
from hwsim.models.data import check_is_text, existing
from hwsim.models.dataset import Dataset
from hwsim.models.labels_csv import read_sheet
from hwsim.models.text_files import read_rows
from hwsim.models.texts import TokenDataset
from hwsim.models.tokenizer import Tokenizer

WINDOW = 512
# A tokenizer takes over a hundred bytes for each character that it is given at once.
_PIECE_CHARACTERS = 1 << 16
_CONTEXT_CHARACTERS = 1 << 9
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")


def window_length(asked: int | None, context: int | None) -> int:
    """Return the tokens in a window. `context` is the model's."""
    if asked is None:
        return min(WINDOW, context or WINDOW)
    if asked < 2:
        raise DataError(f"a window needs at least 2 tokens, not {asked}")
    if asked > (context or asked):
        raise DataError(f"a window of {asked:,} tokens does not fit the model's context of {context:,}")
    return asked


def open_corpus(path: StrPath, tokenizer: Tokenizer, window: int | None = None) -> Dataset:
    """A .txt file as it is, or the texts of a table with blank lines between them."""
    check_is_text(source := existing(path))
    if source.suffix.lower() == ".txt":
        text = read_sheet(source).text
    else:
        text = "\n\n".join(part for row in read_rows(source, with_labels=False) for part in row.texts)
    return windows_of(text, tokenizer, window, str(source))


def windows_of(text: str, tokenizer: Tokenizer, window: int | None = None, source: str = "the text") -> Dataset:
    """Each window starts as the tokenizer starts a text. A short last one is dropped if it predicts nothing."""
    start, ids = tokenizer.start_ids, np.concatenate(list(_ids_in_pieces(text, tokenizer)))
    stride = max(window_length(window, tokenizer.context) - len(start), 1)
    pieces = (np.concatenate([start, ids[first : first + stride]]) for first in range(0, len(ids), stride))
    samples = [{"input_ids": piece} for piece in pieces if len(piece) > 1]
    if not samples:
        raise DataError(f"{source} has fewer than 2 tokens")
    return TokenDataset.of(samples)


def _ids_in_pieces(text: str, tokenizer: Tokenizer) -> Iterator[NDArray[np.int32]]:
    """Yield the whole text's ids. A piece ends only where no token crosses, and is read with the text before it."""
    before, known, start, earliest = "", 0, 0, _PIECE_CHARACTERS
    while gap := _BETWEEN_WORDS.search(text, earliest):
        end = gap.start()
        left, earliest = text[max(end - _CONTEXT_CHARACTERS, 0) : end], end + _PIECE_CHARACTERS
        alone, joined = tokenizer.ids(left), tokenizer.ids(left + text[end : end + _CONTEXT_CHARACTERS])
        if np.array_equal(joined[: len(alone)], alone):
            yield tokenizer.ids(before + text[start:end])[known:]
            before, known, start = left, len(alone), end
    yield tokenizer.ids(before + text[start:])[known:]
