"""The stages from two operands to the accumulator."""

from typing import Annotated, Self

from pydantic import model_validator

from hwsim.arith.modes import Choice, Overflow, Rounding
from hwsim.spec.base import Count, FixedRounding, Named, Section, Shift, Whole, Width, between
from hwsim.spec.formats import FormatName, FormatOrExact, MultiplierName

MAX_SUM_BITS = 8192
SumWidth = Annotated[Whole, between(2, MAX_SUM_BITS)]


class Addend(Choice):
    EARLY = "early"
    LATE = "late"


class NanCode(Choice):
    QUIET = "quiet"
    ALL_ONES = "all_ones"


class BiasPosition(Choice):
    FIRST = "first"
    LAST = "last"
    OUTPUT = "output"


class BiasMethod(Choice):
    INTEGER = "integer"
    FLOAT32 = "float32"
    FUSED = "fused"
    SCALED = "scaled"


class Product(Section):
    multiplier: MultiplierName | None = None
    drop_bits: Shift = 0
    rounding: FixedRounding = Rounding.FLOOR
    bits: Width | None = None
    format: FormatName | None = None
    overflow: Named[Overflow] = Overflow.SATURATE
    flush_subnormals: bool = False


class Tree(Section):
    size: Count = 1
    format: FormatName | None = None
    rounding: FixedRounding = Rounding.NEAREST_EVEN
    overflow: Named[Overflow] = Overflow.IEEE
    flush_subnormals: bool = False


class Fused(Section):
    """A dot-product unit that aligns a tree's products to the largest, adds them, and rounds once."""

    alignment_bits: Annotated[Whole, between(0, 48)] | None = None
    rounding: FixedRounding = Rounding.TOWARD_ZERO
    normalize: bool = False
    addend: Named[Addend] = Addend.EARLY
    result_bits: Annotated[Whole, between(1, 31)] | None = None
    result_rounding: FixedRounding = Rounding.NEAREST_EVEN


class Level(Section):
    """One level of summation. With a `format`, its `bits` follow from that."""

    bits: SumWidth | None = None
    overflow: Named[Overflow] = Overflow.SATURATE
    fraction_bits: Annotated[Whole, between(-MAX_SUM_BITS, MAX_SUM_BITS)] | None = None
    rounding: Named[Rounding] | None = Rounding.NEAREST_EVEN
    flush_subnormals: bool = False
    random_bits: Annotated[Whole, between(1, 32)] = 16


class Partial(Level):
    format: FormatName | None = None
    terms: Count | None = None

    @model_validator(mode="after")
    def _check_present(self) -> Self:
        if self.bits is None and self.format is None and (self.terms is not None or self.fraction_bits is not None):
            raise ValueError("there is no partial sum until partial.bits or partial.format is set")
        return self


class Accumulator(Level):
    bits: SumWidth = 32
    format: FormatOrExact | None = None
    nan: Named[NanCode] = NanCode.QUIET


class Bias(Section):
    position: Named[BiasPosition] = BiasPosition.FIRST
    bits: Width = 64
    method: Named[BiasMethod] = BiasMethod.INTEGER
