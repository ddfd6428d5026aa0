"""Limits on a Hugging Face folder. transformers builds whatever its config claims before it looks at the weights."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from hwsim.errors import FileError, ModelError, first_line
from hwsim.files import read_text

MAX_JSON_BYTES = 256 << 20
MAX_LAYERS = 1024
MAX_LABELS = 1 << 20
MAX_UNSTORED_PARAMETERS = 1 << 24
MAX_UNSTORED_BUFFERS = 1 << 30
"""Numbers, beyond two for each byte in the folder. Buffers, such as causal masks, are often not stored."""
_SETTINGS = ("*config.json", "tokenizer.json", "vocab.json", "special_tokens_map.json", "added_tokens.json")
_COUNTS_LAYERS = re.compile(r"(.*[_ ])?(?<!per_)(layers?|blocks|depths?|repeats)|attention_types")


def check_folder(folder: Path) -> None:
    for file in (file for pattern in _SETTINGS for file in folder.glob(pattern)):
        if file.is_file() and file.stat().st_size > MAX_JSON_BYTES:
            raise ModelError(f"{file} is larger than the limit of {MAX_JSON_BYTES:,} bytes")
    file = folder / "config.json"
    try:
        numbers = list(_numbers("", json.loads(read_text(file, MAX_JSON_BYTES))))
    except (FileError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot load {file}: {first_line(error)}") from error
    numbers.append(("the sum of depths", sum(number for key, number in numbers if key == "depths")))
    for key, number in numbers:
        most = MAX_LABELS if key == "num_labels" else MAX_LAYERS if _COUNTS_LAYERS.fullmatch(key) else number
        if number > most:
            raise ModelError(f"{file}: {key} is past the limit of {most:,}")


def _numbers(key: str, value: object) -> Iterator[tuple[str, int]]:
    """Every integer in a document, with the nearest key above it."""
    if isinstance(value, int):
        yield key, value
    elif isinstance(value, dict | list) and key != "label2id":  # Its keys are class names.
        for inner, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from _numbers(inner, item)


def check_size(folder: Path, outline: nn.Module) -> None:
    """`outline` is the model on the meta device."""
    stored = sum(file.stat().st_size for file in folder.iterdir() if file.is_file())
    if (count := sum(x.numel() for x in outline.parameters())) > 2 * stored + MAX_UNSTORED_PARAMETERS:
        raise ModelError(
            f"{folder}: its config.json claims {count:,} parameters, but its files have only {stored:,} bytes; "
            "are the weights missing?"
        )
    if (count := sum(x.numel() for x in outline.buffers())) > (most := 2 * stored + MAX_UNSTORED_BUFFERS):
        raise ModelError(f"{folder}: its config.json claims buffers of {count:,} numbers, past the limit of {most:,}")
