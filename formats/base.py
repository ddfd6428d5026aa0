"""What every number format provides, and all that can be derived from its `decode`."""

import math
import re
from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hwsim.arith.arrays import Array, as_float64, as_integers, as_numbers, bit_patterns, locate
from hwsim.arith.modes import NOISE_BITS, Rounding
from hwsim.arith.random import rounding_noise, stream_key
from hwsim.errors import FormatError
from hwsim.formats import guards, lookup
from hwsim.formats.neighbours import NO_CODE, TINY, HalfLine, rounded_codes, table_half_line

NAME = re.compile(r"[a-z][a-z0-9_.+-]{0,63}", re.IGNORECASE | re.ASCII)
MAX_BITS = 32
MAX_TABLE_BITS = 16
CODE_ORDERS = ("unsigned", "twos_complement", "sign_magnitude")
# numpy works on this many numbers at a time, which keeps its temporary arrays in the cache.
_PIECE = 1 << 14


class Format(ABC):
    """A map between `bits`-bit patterns (codes) and real numbers (values). It never scales, and never changes.

    Up to 16 bits, a subclass needs only `name`, `bits` and `decode`. docs/custom-formats.md lists the optional members.
    """

    name: str
    bits: int
    code_order: str | None = None
    """One of CODE_ORDERS, if values rise with the codes read that way. The conformance kit holds it to that."""
    redundant: bool = False
    """Whether several codes are meant to share a value, other than ±0 and NaN."""
    ties_go_up: bool = False
    """Whether a number on one of its own `midpoints` goes to the upper value in all the nearest modes."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        guards.protect(cls, Format)

    @abstractmethod
    def decode(self, codes: Any) -> NDArray[np.float64]:
        """The value of each code. A subclass gets checked codes as an int64 array, or one at a time if that fails."""

    def encode(
        self,
        x: ArrayLike,
        rounding: str = "nearest_even",
        saturate: bool = True,
        seed: int = 0,
        random_bits: int = NOISE_BITS,
    ) -> Array:
        """The code of each number, rounded once. `seed` and `random_bits` serve stochastic rounding.

        Without `saturate`, overflow gives infinity or else NaN, and is an error in a format that has neither.
        """
        given, mode = as_numbers(x, "x"), Rounding.parse(rounding)
        numbers = given if given.dtype == np.float32 else as_float64(given)
        if (found := lookup.encode(self, numbers, mode, saturate)) is not None:
            return found
        flat, codes = numbers.reshape(-1), np.empty(given.size, np.int64)
        key = stream_key(seed) if mode is Rounding.STOCHASTIC and checked_random_bits(random_bits) else None
        for first in range(0, flat.size, _PIECE):
            piece = as_float64(flat[first : first + _PIECE])
            noise = 0 if key is None else rounding_noise(key, piece.shape, random_bits, first)
            codes[first : first + _PIECE] = self.codes_or_none(piece, mode, saturate, noise)
        if (bad := (codes == NO_CODE).reshape(given.shape)).any():
            if np.isnan(flat[np.argmax(bad)]):
                raise FormatError(f"{locate(bad, given, 'x')}, and {self.name} has no NaN")
            raise FormatError(f"{locate(bad, given, 'x')} is outside {self.described()}, which has no infinity or NaN")
        return bit_patterns(codes, self.bits).reshape(given.shape)

    def scale_for(self, amax: Array) -> Array:
        """The scale for numbers whose largest magnitude is `amax`. This one takes it to the format's largest."""
        return amax / max(self.max_value, -self.min_value)

    @property
    def full_scale(self) -> float:
        """Where the scale rules of a block format put a block's largest magnitude."""
        return self.max_value if self.max_value > 0 else -self.min_value

    def midpoints(self, low: Array, high: Array) -> Array | None:
        """Where the nearest modes change from each `low` to the next value, `high`. None means halfway."""
        return None

    @cached_property
    def min_value(self) -> float:
        """The least finite value."""
        return float(self.decode(self.half_lines[1].last_code))

    @cached_property
    def max_value(self) -> float:
        """The greatest finite value."""
        return float(self.decode(self.half_lines[0].last_code))

    @cached_property
    def least_positive(self) -> float:
        if self.bits <= MAX_TABLE_BITS:
            return float(self.value_table.min(initial=math.inf, where=self.value_table > 0))
        return float(self.decode(self.encode(TINY, Rounding.CEIL)))

    @cached_property
    def value_table(self) -> NDArray[np.float64]:
        """The value of every code, with NaN for a bit pattern that is no code. Up to 16 bits."""
        if self.bits > MAX_TABLE_BITS:
            raise FormatError(f"{self.name} has {self.bits} bits, and tables are derived for at most {MAX_TABLE_BITS}")
        patterns = np.arange(1 << self.bits)
        table, used = np.full(len(patterns), np.nan), patterns[self.is_code(patterns)]
        table[used] = self.decode(used)
        table.flags.writeable = False
        return table

    @cached_property
    def nan_codes(self) -> tuple[int, int] | None:
        """What a positive and a negative NaN encode to."""
        table = self.value_table
        codes = np.flatnonzero(np.isnan(table) & self.is_code(np.arange(len(table))))
        if not codes.size:
            return None
        is_negative = np.signbit(table[codes])
        return int(codes[np.argmin(is_negative)]), int(codes[np.argmax(is_negative)])

    @cached_property
    def infinity_codes(self) -> tuple[int | None, int | None]:
        """The codes of +∞ and −∞."""
        positive, negative = (np.flatnonzero(self.value_table == end).tolist() for end in (math.inf, -math.inf))
        return min(positive, default=None), min(negative, default=None)

    @property
    def past_max(self) -> float | None:
        """The magnitude that would follow the largest; rounding to it overflows. None repeats the last gap.

        With `math.inf`, no finite number overflows.
        """
        return None

    @cached_property
    def half_lines(self) -> tuple[HalfLine, HalfLine]:
        """The positive values, and the negative ones."""
        table = guards.usable_table(self)
        ends = self.past_max, partial(guards.checked_midpoints, self), self.ties_go_up
        with np.errstate(invalid="ignore"):
            return table_half_line(table, False, *ends), table_half_line(table, True, *ends)

    def codes_or_none(self, x: Array, mode: Rounding, saturate: bool, noise: Array | int = 0) -> Array:
        """The codes of a float64 vector, with NO_CODE wherever `encode` would raise."""
        codes, signs, is_finite = np.empty(len(x), np.int64), np.signbit(x), np.isfinite(x)
        if self.min_value > 0 or self.max_value < 0:  # Both zeros are then out of range, at the same end.
            signs = np.where(x == 0, self.min_value > 0, signs)
        for negative, half in enumerate(self.half_lines):
            nan = NO_CODE if self.nan_codes is None else self.nan_codes[negative]
            infinity, on_side = self.infinity_codes[negative], signs == negative
            overflow = half.last_code if saturate else nan if infinity is None else infinity
            finite, others = np.flatnonzero(on_side & is_finite), np.flatnonzero(on_side & ~is_finite)
            magnitudes, draws = np.abs(x[finite]), noise if isinstance(noise, int) else noise[finite]
            if self.past_max == math.inf and (self.min_value < 0 if negative else self.max_value > 0):
                magnitudes = np.minimum(magnitudes, -self.min_value if negative else self.max_value)
            with np.errstate(all="ignore"):
                rounded = rounded_codes(half, magnitudes, bool(negative), mode, draws)
            codes[finite] = np.where(rounded == NO_CODE, overflow, rounded)
            codes[others] = np.where(np.isnan(x[others]), nan, overflow)
        return codes

    @property
    def float_fields(self) -> lookup.Fields | None:
        """The bit fields of an ordinary float, which has kernels of its own. None for any other format."""
        return None

    @property
    def has_own_encode(self) -> bool:
        return type(self).encode is not Format.encode

    @cached_property
    def has_zero(self) -> bool:
        return bool(self.decode(self.encode(0.0)) == 0)

    def is_code(self, patterns: Array) -> Array:
        """Which of these `bits`-bit patterns the format uses."""
        return np.ones(patterns.shape, bool)

    def checked_codes(self, codes: ArrayLike) -> Array:
        from hwsim.formats.exchange import as_patterns  # It knows the catalogue, which is made of formats.

        given = codes if isinstance(codes, np.ndarray) and codes.dtype.kind in "iu" else as_patterns(codes, self)
        integers, bad = as_integers(given, 0, (1 << self.bits) - 1)
        if bad is not None:
            raise FormatError(
                f"{locate(bad, given, 'codes')} is no code of {self.name}: "
                f"codes are unsigned bit patterns from 0 to {(1 << self.bits) - 1}"
            )
        integers = integers.astype(np.int64, copy=False)
        if not (used := self.is_code(integers)).all():
            raise FormatError(f"{locate(~used, given, 'codes')} is a bit pattern that {self.name} leaves out")
        return integers

    def to_storage(self, codes: ArrayLike) -> Array:
        """Codes in the form in which a `QTensor` holds them and kernels read them."""
        return bit_patterns(self.checked_codes(codes), self.bits)

    def from_storage(self, stored: Array) -> Array:
        return bit_patterns(stored, self.bits)

    def described(self) -> str:
        return f"{self.name} ({self.min_value:g} to {self.max_value:g})"

    def __str__(self) -> str:
        return self.name

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the derived tables, which hold closures and can be large."""
        return {key: item for key, item in dict(vars(self)).items() if key not in ("half_lines", lookup.CACHE)}


def checked_random_bits(random_bits: int) -> int:
    if not isinstance(random_bits, int | np.integer) or not 1 <= random_bits <= NOISE_BITS:
        raise FormatError(f"random_bits must be from 1 to {NOISE_BITS}, not {random_bits}")
    return int(random_bits)


def noise_for(rounding: Rounding, shape: tuple[int, ...], seed: int, random_bits: int) -> Array | int:
    """The draws that stochastic rounding adds; 0 for the other modes."""
    if rounding is not Rounding.STOCHASTIC:
        return 0
    return rounding_noise(stream_key(seed), shape, checked_random_bits(random_bits))


def settle(fmt: Format, **fields: Any) -> None:
    """Set the fields of a frozen format while it is being made."""
    for field, value in fields.items():
        object.__setattr__(fmt, field, value)


def whole(value: Any, what: str, low: int, high: int) -> int:
    """A family's parameter, as a Python integer: numpy's would overflow in shifts."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value <= high:
        raise FormatError(f"{what} must be a whole number from {low} to {high}, not {value!r}")
    return int(value)
