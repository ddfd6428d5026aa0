"""Formats that are simply a list of values."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwsim.arith.arrays import Array, as_numbers
from hwsim.errors import FormatError
from hwsim.formats.base import MAX_TABLE_BITS, Format, settle, whole


@dataclass(frozen=True, eq=False)
class Codebook(Format):
    """Code i has values[i], in any order. ±∞ and NaN are allowed. Patterns past the list's end are no codes.

    `thresholds` has one number between each two neighbouring values, rising. It takes the place of their midpoint,
    and a number on it goes up.
    """

    values: Sequence[float] = field(repr=False)
    name: str = "codebook"
    bits: int = 0
    """The fewest that hold the list, unless given."""
    redundant: bool = False
    thresholds: Sequence[float] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        listed = as_numbers(self.values, f"the values of {self.name}")
        if listed.ndim != 1 or not 2 <= len(listed) <= 1 << MAX_TABLE_BITS:
            raise FormatError(f"{self.name} needs a flat list of 2 to {1 << MAX_TABLE_BITS:,} values")
        least = (len(listed) - 1).bit_length()
        bits = whole(self.bits or least, f"{self.name}: with {len(listed)} values, bits", least, MAX_TABLE_BITS)
        exact = listed.tolist()
        if any(value == value and abs(value) > 1 << 53 and isinstance(value, int) for value in exact):
            raise FormatError(f"{self.name} has an integer past 2**53; give it as a float")
        settle(self, values=tuple(map(float, exact)), bits=bits)
        if self.thresholds is not None:
            given, rising = as_numbers(self.thresholds, f"the thresholds of {self.name}"), self._rising
            if given.shape != rising[1:].shape or not ((rising[:-1] < given) & (given <= rising[1:])).all():
                raise FormatError(f"{self.name} needs one threshold between each two neighbouring values, rising")
            settle(self, thresholds=tuple(map(float, given)), ties_go_up=True)
        self.half_lines  # noqa: B018  # Refuses a list that nothing can be rounded to.

    @cached_property
    def _listed(self) -> Array:
        return np.array(self.values)

    @cached_property
    def _rising(self) -> Array:
        return np.unique(self._listed[np.isfinite(self._listed)])

    def midpoints(self, low: Array, high: Array) -> Array | None:
        if self.thresholds is None:
            return None
        between = np.concatenate([[np.nan], self.thresholds, [np.nan]])[np.searchsorted(self._rising, high)]
        return np.where(np.isnan(between), low / 2 + high / 2, between)

    def is_code(self, patterns: Array) -> Array:
        return patterns < len(self.values)

    def decode(self, codes: Any) -> NDArray[np.float64]:
        return np.asarray(self._listed[codes])

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def _identity(self) -> tuple[int, bytes, Sequence[float] | None]:
        """As bytes, so that NaN equals NaN and −0 differs from 0."""
        return self.bits, self._listed.tobytes(), self.thresholds


def tabulated(fmt: Format) -> Codebook:
    """A codebook with the format's values, which rounds to the nearest as the format does."""
    table, is_code = fmt.value_table, fmt.is_code(np.arange(1 << fmt.bits))
    listed = table[: np.flatnonzero(is_code)[-1] + 1]
    plain = Codebook(listed.tolist(), fmt.name, fmt.bits, fmt.redundant)
    if is_derived(fmt):
        return plain
    low, high = (_ordinal(ends) for ends in (plain._rising[:-1], plain._rising[1:]))
    for _ in range(64):  # Bisect for the least float64 that rounds to each upper value.
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        goes_up = fmt.decode(fmt.encode(_ordinal(middle).view(np.float64))) >= plain._rising[1:]
        low, high = np.where(goes_up, low, middle), np.where(goes_up & (middle > low), middle, high)
    thresholds = _ordinal(high).view(np.float64)
    marks = np.concatenate([plain._rising, thresholds, plain._rising[1:] / 2 + plain._rising[:-1] / 2])
    probes = np.concatenate([marks, np.nextafter(marks, -np.inf), np.nextafter(marks, np.inf), [-0.0, -np.inf, np.inf]])
    right = fmt.decode(fmt.encode(probes))
    for candidate in (plain, replace(plain, thresholds=thresholds.tolist())):
        if np.array_equal(candidate.decode(candidate.encode(probes)), right):
            return candidate
    raise FormatError(f"{fmt} cannot be stored as a table: its encode does not rise through its values in turn")


def is_derived(fmt: Format) -> bool:
    """Whether its rounding follows from its values alone."""
    return not fmt.has_own_encode and type(fmt).midpoints is Format.midpoints


def _ordinal(x: Array) -> Array:
    """Floats as integers in the same order, with one zero, and back."""
    patterns = np.ascontiguousarray(x).view(np.int64)
    return np.where(patterns < 0, np.iinfo(np.int64).min - patterns, patterns)
