"""The limits on a file, what the user says about it, and what it holds before its numbers have a meaning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NoReturn, Self

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, suggest
from hwsim.formats import Format
from hwsim.io.text import worded
from hwsim.verify.words import MAX_WORD_BITS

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


RADIXES = {"hex": 16, "bin": 2, "dec": 10}
_CHOICES = {
    "radix": tuple(RADIXES),
    "decimals": ("values", "codes"),
    "lane_order": ("lsb", "msb"),
    "byte_order": ("little", "big"),
}
_RANGES = {"bits": (1, MAX_WORD_BITS), "lanes": (1, MAX_WORD_BITS), "skip": (0, MAX_WORDS)}


@dataclass(frozen=True)
class Reading:
    """Each field has a flag of the same name, which messages ask for where a file is ambiguous."""

    radix: str | None = None
    signed: bool | None = None
    """Whether the file's integers carry a sign, or are two's complement."""
    bits: int | None = None
    """The width of one number in the file, where that is not the word's."""
    decimals: str | None = None
    """Whether decimal integers are `values`, or `codes`: bit patterns or counts of last places."""
    name: str | None = None
    """A column's heading or number from 1, an array, or a signal."""
    clock: str | None = None
    valid: str | None = None
    skip: int = 0
    """Leading words to drop."""
    lanes: int | None = None
    lane_order: str | None = None
    byte_order: str | None = None

    def __post_init__(self) -> None:
        for field, choices in _CHOICES.items():
            if (given := getattr(self, field)) is None:
                continue
            if (choice := str(given).strip().lower()) not in choices:
                raise DataError(f"--{field.replace('_', '-')} cannot be '{given}'; {suggest(choice, choices)}")
            object.__setattr__(self, field, choice)
        for field, (low, high) in _RANGES.items():
            if (given := getattr(self, field)) is not None and not low <= given <= high:
                raise DataError(f"--{field} must be from {low} to {high:,}, not {given}")


NO_FLAGS = Reading()


_MOST_SHOWN_BITS = 256


@dataclass(frozen=True, kw_only=True)
class Contents:
    path: str
    items: Array
    unknown: Array | None = None
    """A mask in the shape of `items`. Unknown items are 0."""
    shape: tuple[int, ...]
    where: Callable[[int], str]
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.items)

    def noting(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))

    def span(self, start: int, stop: int) -> Self:
        """Return some of the items. They keep their other axes if whole rows are dropped."""
        if (start, stop) == (0, len(self)):
            return self
        row, where = len(self) // self.shape[0], self.where
        return replace(
            self,
            items=self.items[start:stop],
            unknown=None if self.unknown is None else self.unknown[start:stop],
            shape=(stop - start,) if start % row or stop % row else ((stop - start) // row, *self.shape[1:]),
            where=lambda index: where(index + start),
        )

    def refuse(self, bad: Array, problem: Callable[[int], str]) -> NoReturn:
        """Raise for the first item that `bad` marks."""
        index = int(np.argmax(bad))
        raise DataError(f"{self.where(index)}: {problem(index)}")


@dataclass(frozen=True, kw_only=True)
class Patterns(Contents):
    """Rows of bytes, the most significant first. `unknown` marks single bits."""

    bits: int
    spare_bits: int = 0
    """How much narrower the register may have been: its top hex digit need not be full."""
    is_fixed_width: bool = True
    has_signs: bool = False
    """Whether the file itself says that they are two's complement."""


@dataclass(frozen=True, kw_only=True)
class Scalars(Contents):
    """A vector of integers or floats, or of Python's integers or fractions."""

    is_text: bool = False
    last_places: Array | None = None
    """For text with fractions, the power of ten of each number's last printed digit."""
    format: Format | None = None
    """The format of an array of floats."""

    @property
    def is_whole(self) -> bool:
        return self.last_places is None and self.items.dtype.kind != "f"

    def span(self, start: int, stop: int) -> Self:
        kept = super().span(start, stop)
        return kept if self.last_places is None else replace(kept, last_places=self.last_places[start:stop])


def shown(number: object, style: str = "") -> str:
    """Format a number for a message. Python refuses to print an integer of many thousand digits."""
    if isinstance(number, int | Fraction) and (bits := int(number).bit_length()) > _MOST_SHOWN_BITS:
        return f"a number of {bits:,} bits"
    return format(float(number) if isinstance(number, np.floating | Fraction) else number, style)
