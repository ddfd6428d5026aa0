"""What a file holds before anyone has said which numbers it stands for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NoReturn, Self

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.formats import Format

_MOST_SHOWN_BITS = 256


@dataclass(frozen=True, kw_only=True)
class Contents:
    path: str
    items: Array
    unknown: Array | None = None
    """Has the shape of `items`, which are 0 wherever it is not."""
    shape: tuple[int, ...]
    where: Callable[[int], str]
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.items)

    def noting(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))

    def span(self, start: int, stop: int) -> Self:
        """It keeps its shape but for the first axis, if whole rows are dropped."""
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
class Numbers(Contents):
    """A vector of integers or floats, or of Python's integers or fractions."""

    is_text: bool = False
    last_places: Array | None = None
    """For text with fractions, the power of ten of each number's last printed digit."""
    format: Format | None = None
    """The array's own, where it is a float type."""

    @property
    def is_whole(self) -> bool:
        return self.last_places is None and self.items.dtype.kind != "f"

    def span(self, start: int, stop: int) -> Self:
        kept = super().span(start, stop)
        return kept if self.last_places is None else replace(kept, last_places=self.last_places[start:stop])


def shown(number: object, style: str = "") -> str:
    """For a message. Python refuses to print an integer of many thousand digits."""
    if isinstance(number, int | Fraction) and (bits := int(number).bit_length()) > _MOST_SHOWN_BITS:
        return f"a number of {bits:,} bits"
    return format(float(number) if isinstance(number, np.floating | Fraction) else number, style)
