"""Floating point of any exponent and mantissa width."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Choice
from hwsim.errors import FormatError
from hwsim.formats.base import MAX_BITS, MAX_TABLE_BITS, Format, settle, whole
from hwsim.formats.lookup import Fields
from hwsim.formats.neighbours import NO_CODE, Gap, HalfLine, table_half_line

_NAME = re.compile(
    r"(?:fp(?P<bits>\d\d?)_)?(?P<unsigned>u?)e(?P<e>\d\d?)m(?P<m>\d\d?)(?:_?b(?P<bias>-?\d{1,4}))?"
    r"(?:_?(?P<specials>ieee|fnuz|fn|finite|p3109))?(?:_(?P<least>nosub|nozero))?"
)
_P3109 = re.compile(r"(?:p3109_k|binary)(\d\d?)p(\d\d?)([su]?)([ef]?)")
_SIGN_MAGNITUDE = re.compile(r"sm(\d\d?)(?:_(\d\d?))?")
_FLOAT64_MAX = float(np.finfo(np.float64).max)


class Specials(Choice):
    IEEE = "ieee"
    """The top exponent holds ±∞ and NaNs."""
    FN = "fn"
    """No infinity; all ones is NaN."""
    FNUZ = "fnuz"
    """No infinity; −0's code is the only NaN, or all ones if there is no sign."""
    P3109 = "p3109"
    """As FNUZ, with the largest magnitude that is left as infinity."""
    FINITE = "finite"
    """Every code is a number."""


@dataclass(frozen=True)
class FloatFormat(Format):
    """Sign, exponent and mantissa, from the top bit down.

    The bias is 2**(exponent_bits − 1) where −0 is NaN, and one less otherwise, unless given. Without
    `subnormals`, codes with the exponent 0 read as zero. Without `zero`, they are one more binade, as in E8M0.
    """

    exponent_bits: int
    mantissa_bits: int
    specials: str = Specials.IEEE
    bias: int | None = None
    signed: bool = True
    subnormals: bool = True
    zero: bool = True
    name: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        e, m = whole(self.exponent_bits, "exponent_bits", 0, 11), whole(self.mantissa_bits, "mantissa_bits", 0, 31)
        specials = Specials.parse(self.specials)
        usual_bias = (1 << e >> 1) - (specials not in (Specials.FNUZ, Specials.P3109))
        bias = usual_bias if self.bias is None else whole(self.bias, "bias", -1100, 1100)
        least = "_nozero" if not self.zero else "" if self.subnormals else "_nosub"
        name = f"{'' if self.signed else 'u'}e{e}m{m}{'' if bias == usual_bias else f'b{bias}'}_{specials}{least}"
        settle(self, exponent_bits=e, mantissa_bits=m, specials=specials, bias=bias, name=self.name or name)
        settle(self, bits=self.signed + e + m, subnormals=self.subnormals and self.zero)
        settle(self, code_order="sign_magnitude" if self.signed else "unsigned", redundant=least == "_nosub")
        if self.bits > (MAX_BITS if self.zero else MAX_TABLE_BITS):
            raise FormatError(f"{self.name}: a float has at most {MAX_BITS} bits, and {MAX_TABLE_BITS} without a zero")
        if self._top < (1 << m if self.redundant else 1) or (specials is Specials.IEEE and not e):
            raise FormatError(f"{self.name} has too few bits for any number but zero beside its special values")
        if self._least_exponent - m < -1073 or max(self._top >> m, 1) - bias > 1023:
            raise FormatError(f"{self.name} has values beyond float64's range; use fewer exponent bits or another bias")

    @classmethod
    def from_name(cls, name: str) -> "FloatFormat | None":
        """`e4m3_fn`, `ue5m2b20_ieee_nosub`; `p3109_k8p4se` or `binary8p4`; `sm8` or `sm8_6`."""
        if match := _P3109.fullmatch(name):
            return cls.p3109(int(match[1]), int(match[2]), match[3] != "u", match[4] != "f")
        if match := _SIGN_MAGNITUDE.fullmatch(name):
            return cls.sign_magnitude(int(match[1]), int(match[2] or 0))
        if not (match := _NAME.fullmatch(name)):
            return None
        if not match["specials"]:
            choices = ", ".join(f"_{kind}" for kind in Specials)
            raise FormatError(f"'{name}' does not say which codes are infinity and NaN; add one of {choices}")
        bias, least = int(match["bias"]) if match["bias"] else None, match["least"]
        signed, subnormals, zero = not match["unsigned"], not least, least != "nozero"
        fmt = cls(int(match["e"]), int(match["m"]), match["specials"], bias, signed, subnormals, zero)
        if match["bits"] and int(match["bits"]) != fmt.bits:
            raise FormatError(f"the fields of '{name}' add up to {fmt.bits} bits, not {match['bits']}")
        return fmt

    @classmethod
    def p3109(cls, bits: int, precision: int, signed: bool = True, infinities: bool = True) -> "FloatFormat":
        """IEEE P3109's binaryKpP. The precision counts the hidden bit."""
        name = f"p3109_k{bits}p{precision}{'s' if signed else 'u'}{'e' if infinities else 'f'}"
        precision = whole(precision, f"{name}: the precision", 1, whole(bits, f"{name}: the width", 2, MAX_BITS))
        exponent_bits = whole(bits - precision + (not signed), f"{name}: the exponent's width", 0, 11)
        specials = Specials.P3109 if infinities else Specials.FNUZ
        return cls(exponent_bits, precision - 1, specials, None, signed, name=name)

    @classmethod
    def sign_magnitude(cls, bits: int, fraction_bits: int = 0) -> "FloatFormat":
        """Integers or fixed point with a sign bit: a float with no exponent, whose every value is subnormal."""
        name = f"sm{bits}_{fraction_bits}" if fraction_bits else f"sm{bits}"
        bits = whole(bits, f"{name}: the width", 2, MAX_BITS)
        return cls(0, bits - 1, Specials.FINITE, fraction_bits + 2 - bits, name=name)

    @property
    def _least_exponent(self) -> int:
        assert self.bias is not None
        return self.zero - self.bias

    @property
    def _sign(self) -> int:
        return 1 << (self.exponent_bits + self.mantissa_bits)

    @cached_property
    def _top(self) -> int:
        """The code of the largest finite value."""
        one_nan = not self.signed
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1, "fnuz": one_nan, "p3109": one_nan + 1, "finite": 0}
        return self._sign - 1 - reserved[self.specials]

    @property
    def has_negative_zero(self) -> bool:
        return self.signed and self.zero and self.specials not in (Specials.FNUZ, Specials.P3109)

    @cached_property
    def infinity_codes(self) -> tuple[int | None, int | None]:
        if self.specials not in (Specials.IEEE, Specials.P3109):
            return None, None
        return self._top + 1, self._sign + self._top + 1 if self.signed else None

    @cached_property
    def nan_codes(self) -> tuple[int, int] | None:
        if self.specials == Specials.FINITE or (self.specials == Specials.IEEE and not self.mantissa_bits):
            return None
        if self.signed and self.specials in (Specials.FNUZ, Specials.P3109):
            return self._sign, self._sign
        quiet = self._top + 1 + (1 << self.mantissa_bits >> 1) if self.specials == Specials.IEEE else self._sign - 1
        return quiet, quiet + self._sign * self.signed

    @cached_property
    def float_fields(self) -> Fields | None:
        is_ordinary = type(self) is FloatFormat and self.signed and self.subnormals and self.mantissa_bits > 0
        if not is_ordinary or self._top >> self.mantissa_bits == 0 or self._least_exponent < -1022:
            return None
        least_normal, least_signed = math.ldexp(1, self._least_exponent), int(not self.has_negative_zero)
        fields = Fields(self.mantissa_bits, self._sign, least_signed, least_normal, self.max_value)
        return fields if self.max_value < 2.0**970 else None

    def _magnitudes(self, codes: Any) -> Array:
        """Decode codes without their sign, as if none were special."""
        binade = np.maximum((codes >> self.mantissa_bits) - self.zero, 0)
        significand = codes - ((binade - (not self.zero)) << self.mantissa_bits)
        if self.redundant:
            significand = significand * (codes >> self.mantissa_bits > 0)
        with np.errstate(over="ignore"):
            return np.asarray(np.ldexp(1.0 * significand, binade + self._least_exponent - self.mantissa_bits))

    def decode(self, codes: Any) -> NDArray[np.float64]:
        unsigned = codes & (self._sign - 1)
        is_infinity = (unsigned == self._top + 1) & (self.specials in (Specials.IEEE, Specials.P3109))
        special = np.where(is_infinity, np.inf, np.nan)
        magnitudes = np.where(unsigned > self._top, special, self._magnitudes(unsigned))
        values = np.where(codes >= self._sign, -magnitudes, magnitudes)
        if self.specials in (Specials.FNUZ, Specials.P3109):
            return np.where(codes == self._sign, np.nan, values)
        return values

    @cached_property
    def past_max(self) -> float:
        return min(float(self._magnitudes(self._top + 1)), _FLOAT64_MAX)

    @cached_property
    def half_lines(self) -> tuple[HalfLine, HalfLine]:
        if not self.zero:
            return super().half_lines
        positive = HalfLine(partial(self._gap, 0), self._top)
        if not self.signed:
            return positive, table_half_line(np.array([0.0, 1.0]), True, None, self.midpoints)
        return positive, HalfLine(partial(self._gap, self._sign), self._sign + self._top)

    def _gap(self, sign: int, magnitudes: Array) -> Gap:
        m, least = self.mantissa_bits, self._least_exponent
        x = np.minimum(magnitudes, self._magnitudes(self._top))
        exponent = np.frexp(np.maximum(x, math.ldexp(1, least)))[1].astype(np.int64) - 1
        step = np.ldexp(1.0, exponent - m)
        significand = np.floor(x / step)
        code, stride = ((exponent - least) << m) + significand.astype(np.int64), np.ones_like(exponent)
        if not self.subnormals:
            is_low = code >> m == 0
            significand[is_low], code[is_low], stride[is_low], step[is_low] = 0, 0, 1 << m, math.ldexp(1, least)
        inner, inner_sign = significand * step, sign if self.has_negative_zero else sign * (code > 0)
        outer_code = np.where(code == self._top, NO_CODE, code + stride + sign)
        return Gap(code + inner_sign, outer_code, inner, np.minimum(inner + step, _FLOAT64_MAX), inner + step / 2)

    @property
    def is_wide(self) -> bool:
        return self.bits >= 16 and self.exponent_bits >= 5

    def scale_for(self, amax: Array) -> Array:
        """Floats with fp16's range or more are plain casts, unless the numbers do not fit."""
        if not self.is_wide:
            return super().scale_for(amax)
        return np.where(amax <= self.max_value, 1.0, np.ldexp(1.0, np.frexp(amax / self.max_value)[1]))
