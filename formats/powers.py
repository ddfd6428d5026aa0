"""Formats for multiplier-free arithmetic: logarithmic numbers, powers of two and their sums."""

import re
from dataclasses import dataclass, field
from decimal import Context, Decimal
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwsim.arith.arrays import Array
from hwsim.errors import FormatError
from hwsim.formats.base import MAX_TABLE_BITS, Format, settle, whole

_LOG = re.compile(r"(u?)log(\d{1,3})_(\d{1,3})(?:_b(-?\d{1,7}))?")
_POWERS = re.compile(r"(u?)(?:pot(\d{1,3})|apot(\d{1,3})_(\d{1,3}))")


@cache
def _roots_of_two(fraction_bits: int) -> Array:
    """2**(i / 2**fraction_bits) for each i below 2**fraction_bits, rounded once. No math library is involved."""
    context = Context(prec=60)
    step, power, roots = context.power(2, context.divide(1, 1 << fraction_bits)), Decimal(1), []
    for _ in range(1 << fraction_bits):
        roots.append(float(power))
        power = context.multiply(power, step)
    return np.array(roots)


def _exp2(steps: Array, fraction_bits: int) -> Array:
    roots = _roots_of_two(fraction_bits)
    return np.asarray(np.ldexp(roots[steps & (len(roots) - 1)], steps >> fraction_bits))


def _with_sign(fmt: "LogFormat | PowerSumFormat", codes: Array, magnitudes: Array) -> NDArray[np.float64]:
    return np.where(codes >> (fmt.bits - fmt.signed) == 1, -magnitudes, magnitudes)


@dataclass(frozen=True)
class LogFormat(Format):
    """A sign, then a field c: zero if c is 0, and else the float64 nearest to 2**((c − bias) / 2**fraction_bits).

    The bias puts 1 in the middle of the field unless given. The nearest modes round the logarithm.
    """

    bits: int
    fraction_bits: int = 0
    signed: bool = True
    bias: int | None = None
    name: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        name = f"{'' if self.signed else 'u'}log{self.bits}_{self.fraction_bits}"
        bits = whole(self.bits, f"{name}: bits", 1 + self.signed, MAX_TABLE_BITS)
        fraction_bits = whole(self.fraction_bits, f"{name}: fraction_bits", 0, 15)
        middle = 1 << (bits - self.signed - 1)
        bias = middle if self.bias is None else whole(self.bias, f"{name}: bias", -(1 << 24), 1 << 24)
        settle(self, bits=bits, fraction_bits=fraction_bits, bias=bias)
        settle(self, name=self.name or name + ("" if bias == middle else f"_b{bias}"))
        settle(self, code_order="sign_magnitude" if self.signed else "unsigned")
        if max(abs(1 - bias), abs(2 * middle - bias)) >> fraction_bits > 1020:
            raise FormatError(f"{self.name} has values beyond float64's range; use more fraction bits")

    @classmethod
    def from_name(cls, name: str) -> "LogFormat | None":
        """`log8_3` (bits, fraction bits of the logarithm), `ulog8_3`, or `log8_3_b120` with a bias."""
        match = _LOG.fullmatch(name)
        return match and cls(int(match[2]), int(match[3]), not match[1], int(match[4]) if match[4] else None)

    def _magnitudes(self, fields: Array) -> Array:
        return np.where(fields == 0, 0.0, _exp2(fields - self.bias, self.fraction_bits))

    def decode(self, codes: Any) -> NDArray[np.float64]:
        return _with_sign(self, codes, self._magnitudes(codes & ((1 << (self.bits - self.signed)) - 1)))

    @property
    def past_max(self) -> float:
        return float(self._magnitudes(np.array(1 << (self.bits - self.signed))))

    def midpoints(self, low: Array, high: Array) -> Array:
        """Geometric means, as the nearest float64. Next to zero, which has no logarithm, they are halfway."""
        magnitudes = self._magnitudes(np.arange(1 << (self.bits - self.signed)))
        assert self.bias is not None
        inner = np.searchsorted(magnitudes, np.minimum(np.abs(low), np.abs(high)))
        geometric = _exp2(2 * (inner - self.bias) + 1, self.fraction_bits + 1)
        return np.asarray(np.copysign(np.where(inner == 0, magnitudes[1] / 2, geometric), low + high))


@dataclass(frozen=True)
class PowerSumFormat(Format):
    """A sign, then one field for each term. Each term is zero or a power of two.

    As in additive powers of two (Li, Dong and Wang, 2020), term i of n takes 2**-i, 2**-(i + n) and so on, with
    the largest for the field of all ones. Earlier fields get the spare bits. One term gives plain powers of two.
    """

    bits: int
    terms: int = 1
    signed: bool = True
    name: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        stem = f"pot{self.bits}" if self.terms == 1 else f"apot{self.bits}_{self.terms}"
        name = self.name or ("" if self.signed else "u") + stem
        bits = whole(self.bits, f"{name}: bits", 1 + self.signed, MAX_TABLE_BITS)
        settle(self, name=name, bits=bits, terms=whole(self.terms, f"{name}: terms", 1, bits - self.signed))
        if self.terms == 1:
            settle(self, code_order="sign_magnitude" if self.signed else "unsigned")
        deepest = max(term + ((1 << width) - 2) * self.terms for term, width in enumerate(self._widths))
        if deepest > (1021 if self.terms == 1 else 52):
            raise FormatError(f"{name} has terms down to 2**-{deepest}, and float64 cannot hold its values")

    @classmethod
    def from_name(cls, name: str) -> "PowerSumFormat | None":
        """`pot4`; `apot5_2` (bits, terms). `upot4` and `uapot4_2` have no sign."""
        match = _POWERS.fullmatch(name)
        return match and cls(int(match[2] or match[3]), int(match[4] or 1), not match[1])

    @property
    def _widths(self) -> list[int]:
        width, spare = divmod(self.bits - self.signed, self.terms)
        return [width + (term < spare) for term in range(self.terms)]

    def decode(self, codes: Any) -> NDArray[np.float64]:
        total, position = np.zeros(codes.shape), self.bits - self.signed
        for term, width in enumerate(self._widths):
            position, ones = position - width, (1 << width) - 1
            fields = (codes >> position) & ones
            total += np.ldexp(1.0 * (fields > 0), -term - (ones - fields) * self.terms)
        return _with_sign(self, codes, total)

    @property
    def past_max(self) -> float | None:
        return 2.0 if self.terms == 1 else None
