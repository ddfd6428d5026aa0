"""The names of the rounding and overflow modes."""

from enum import StrEnum
from typing import Self

from hwsim.errors import FormatError, suggest


class Choice(StrEnum):
    """A set of names that users type, in any letter case."""

    @classmethod
    def parse(cls, name: object) -> Self:
        spelling = str(name).strip().lower().replace("-", "_")
        for member in cls:
            if member.value == spelling:
                return member
        raise FormatError(f"unknown choice '{name}'; {suggest(spelling, (m.value for m in cls))}")

    @property
    def number(self) -> int:
        """Stands for the name inside kernels."""
        return list(type(self)).index(self)


class Rounding(Choice):
    NEAREST_EVEN = "nearest_even"
    NEAREST_AWAY = "nearest_away"
    NEAREST_UP = "nearest_up"
    TOWARD_ZERO = "toward_zero"
    FLOOR = "floor"
    CEIL = "ceil"
    ODD = "odd"
    STOCHASTIC = "stochastic"


class Overflow(Choice):
    SATURATE = "saturate"
    WRAP = "wrap"
    ERROR = "error"
    IEEE = "ieee"


NOISE_BITS = 32
"""Stochastic rounding of x gives floor(x + noise / 2**NOISE_BITS), for a uniform integer noise."""
