"""How much of a measurement file is read. A size that a header or an address states is checked before it is used."""

from hwsim.errors import DataError
from hwsim.io.text import MAX_FILE_BYTES as MAX_FILE_BYTES
from hwsim.io.text import worded

MAX_WHOLE_BYTES = 1 << 30
"""The limit on a .coe, .mif or .h file, which is held whole, also with a .mif's ranges spelt out."""
MAX_WORDLESS_BYTES = 256 << 20
"""The longest stretch of blanks and comments."""

MAX_WORDS = 1 << 27
MAX_UNWRITTEN_WORDS = 1 << 24
MAX_ARRAY_BYTES = 1 << 30

MAX_COLUMNS = 1 << 20
HEAD_LINES = 300
"""A table's numbers begin within this many lines."""
MAX_TABLE_ARRAYS = 1024
MAX_TABLE_BYTES = 2 << 30
MAX_NESTING = 8
MAX_ITEMS = 1 << 20
"""The most tensors, lists and other values in a .pt file."""

MAX_VCD_TOKEN_BYTES = 4 << 20
MAX_VCD_NAME_LENGTH = 1 << 14
"""The longest name of a signal, with all its scopes."""
MAX_VCD_SIGNALS = 1 << 23
MAX_VCD_NAMES_BYTES = 1 << 30
"""The limit on all signals' names together. Each repeats those of its scopes, which the file has only once."""


def check_size(name: str, words: int, bytes_each: int) -> None:
    if words > MAX_WORDS:
        raise DataError(f"{name} holds more than the limit of {MAX_WORDS:,} words")
    if words * bytes_each > MAX_ARRAY_BYTES:
        raise DataError(f"{name}: {words:,} words of {bytes_each:,} bytes are over {worded(MAX_ARRAY_BYTES)}")
