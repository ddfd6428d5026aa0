"""How much of a measurement file is read. A size that a header or an address states is checked before it is used."""

from hwsim.errors import DataError

MAX_FILE_BYTES = 4 << 30
"""Also once it is unzipped."""
MAX_WHOLE_BYTES = 1 << 30
"""Of a .coe, .mif or .h file, which is held whole; also with a .mif's ranges spelt out."""
MAX_LINE_BYTES = 128 << 20
MAX_WORDLESS_BYTES = 256 << 20
"""Of blanks and comments at a stretch."""

MAX_WORDS = 1 << 27
MAX_UNWRITTEN_WORDS = 1 << 24
MAX_ARRAY_BYTES = 1 << 30

MAX_COLUMNS = 1 << 20
HEAD_LINES = 300
"""A table's numbers begin within these."""
MAX_TABLE_ARRAYS = 1024
MAX_TABLE_BYTES = 2 << 30
MAX_NESTING = 8
MAX_ITEMS = 1 << 20
"""Tensors, lists and other values in a .pt file."""

MAX_VCD_TOKEN_BYTES = 4 << 20
MAX_VCD_NAME_LENGTH = 1 << 14
"""With all its scopes."""
MAX_VCD_SIGNALS = 1 << 23
MAX_VCD_NAMES_BYTES = 1 << 30
"""Of all signals' names together. Each repeats those of its scopes, which the file has only once."""


def check_size(name: str, words: int, bytes_each: int) -> None:
    if words > MAX_WORDS:
        raise DataError(f"{name} holds more than the limit of {MAX_WORDS:,} words")
    if words * bytes_each > MAX_ARRAY_BYTES:
        raise DataError(f"{name}: {words:,} words of {bytes_each:,} bytes are over {worded(MAX_ARRAY_BYTES)}")


def worded(limit_bytes: int) -> str:
    return f"the limit of {limit_bytes >> 20:,} MiB"
