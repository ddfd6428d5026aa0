"""What the user says about a file."""

from dataclasses import dataclass

from hwsim.errors import DataError, suggest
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
