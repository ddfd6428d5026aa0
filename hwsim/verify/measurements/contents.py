"""What the user says about a file, and what the file holds before its numbers have a meaning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NoReturn, Self

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, suggest
from hwsim.formats import Format
from hwsim.verify.measurements.limits import MAX_WORDS
from hwsim.verify.words import MAX_WORD_BITS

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
