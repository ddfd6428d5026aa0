"""Posits: a run of equal bits (the regime), then an exponent and a fraction in the bits that are left."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwsim.arith.arrays import Array
from hwsim.errors import FormatError
from hwsim.formats.base import MAX_BITS, Format, settle, whole
from hwsim.formats.neighbours import NO_CODE, Gap, HalfLine

_NAME = re.compile(r"posit(\d{1,3})(?:_(\d{1,3}))?")


@dataclass(frozen=True)
class PositFormat(Format):
    """The nearest modes round the bit string, as the posit standard does, and never give zero or overflow.

    NaR reads as NaN.
    """

    bits: int
    es: int = 2
    name: str = field(default="", compare=False)

    code_order = "twos_complement"

    def __post_init__(self) -> None:
        name = self.name or f"posit{self.bits}_{self.es}"
        settle(self, bits=whole(self.bits, f"{name}: bits", 2, MAX_BITS), es=whole(self.es, f"{name}: es", 0, 9))
        settle(self, name=name)
        if (self.bits - 2) << self.es > 1022:
            raise FormatError(f"{name} reaches 2**{(self.bits - 2) << self.es}, beyond float64; use a smaller es")

    @classmethod
    def from_name(cls, name: str) -> "PositFormat | None":
        """`posit8_1` (bits, es). `posit8` has the standard's es of 2."""
        match = _NAME.fullmatch(name)
        return match and cls(int(match[1]), int(match[2] or 2))

    def _magnitudes(self, codes: Array, bits: int) -> Array:
        """Decode positive posits of `bits` bits. Exponent bits that were cut off count as zeros."""
        width = bits - 1
        rises = codes >> (width - 1) == 1
        run = width - np.frexp(np.where(rises, ~codes & ((1 << width) - 1), codes))[1].astype(np.int64)
        left = np.maximum(width - run - 1, 0)
        tail = np.ldexp(1.0 * (codes & ((1 << left) - 1)), self.es - left)
        exponent = (np.where(rises, run - 1, -run) << self.es) + np.floor(tail).astype(np.int64)
        return np.where(codes == 0, 0.0, np.ldexp(1 + tail % 1, exponent))

    def decode(self, codes: Any) -> NDArray[np.float64]:
        sign = 1 << (self.bits - 1)
        magnitudes = self._magnitudes(np.where(codes >= sign, -codes, codes) & (sign - 1), self.bits)
        return np.where(codes == sign, np.nan, np.where(codes > sign, -magnitudes, magnitudes))

    @cached_property
    def nan_codes(self) -> tuple[int, int]:
        return 1 << (self.bits - 1), 1 << (self.bits - 1)

    @cached_property
    def infinity_codes(self) -> tuple[None, None]:
        return None, None

    @property
    def past_max(self) -> float:
        return math.inf

    @cached_property
    def half_lines(self) -> tuple[HalfLine, HalfLine]:
        sign = 1 << (self.bits - 1)
        return HalfLine(partial(self._gap, 1), sign - 1), HalfLine(partial(self._gap, -1), sign + 1)

    def _truncated(self, magnitudes: Array) -> Array:
        """The code of the greatest posit that does not exceed each magnitude."""
        width, limit = self.bits - 1, math.ldexp(1, (self.bits - 2) << self.es)
        fraction, exponent = np.frexp(np.clip(magnitudes, 1 / limit, limit))
        regime, exponent = np.divmod(exponent.astype(np.int64) - 1, 1 << self.es)
        taken = np.where(regime >= 0, regime + 2, 1 - regime)
        left = np.maximum(width - taken, 0)
        head = np.where(regime >= 0, (1 << width) - (1 << np.maximum(width - regime - 1, 0)), 1 << left)
        # The fraction is cut first, since adding all of it to the exponent could round up.
        tail = exponent + np.floor(np.ldexp(2 * fraction - 1, MAX_BITS)) / (1 << MAX_BITS)
        return np.where(magnitudes < 1 / limit, 0, head + np.ldexp(tail, left - self.es).astype(np.int64))

    def _gap(self, sign: int, magnitudes: Array) -> Gap:
        code, mask = self._truncated(magnitudes), (1 << self.bits) - 1
        is_last = code == mask >> 1
        inner, outer = (self._magnitudes(c, self.bits) for c in (code, code + ~is_last))
        outer_code = np.where(is_last, NO_CODE, sign * (code + 1) & mask)
        return Gap(sign * code & mask, outer_code, inner, outer, self._between(code))

    def _between(self, codes: Array) -> Array:
        """The posit of one more bit that follows each code."""
        return np.where(codes == 0, 0.0, self._magnitudes(2 * codes + 1, self.bits + 1))

    def midpoints(self, low: Array, high: Array) -> Array:
        inner = self._truncated(np.minimum(np.abs(low), np.abs(high)))
        return np.asarray(np.copysign(self._between(inner), low + high))

    @property
    def full_scale(self) -> float:
        """Posits are most precise near 1, so amax goes to 2**2**es, where the shortest regime ends."""
        return min(math.ldexp(1, 1 << self.es), self.max_value)

    def scale_for(self, amax: Array) -> Array:
        return amax / self.full_scale
