"""The stages after the accumulator, and the unit that works on their results."""

from typing import Annotated, Self

from pydantic import model_validator

from hwsim.arith.modes import Choice, Rounding
from hwsim.spec.base import FixedRounding, Named, Section, Shift, Whole, Width, between

MAX_LEFT_SHIFT = 16


class Method(Choice):
    MULTIPLIER = "multiplier"
    FLOAT32 = "float32"


class Division(Choice):
    """How a layer's scale and bias are divided by a scale."""

    FLOAT64 = "float64"
    FLOAT32 = "float32"
    RECIPROCAL = "reciprocal"


class Quantizer(Choice):
    RECIPROCAL = "reciprocal"
    FUSED = "fused"
    DIVIDE = "divide"
    UNFUSED = "unfused"


class Sum(Choice):
    MULTIPLIER = "multiplier"
    FLOAT32_RATIOS = "float32_ratios"
    DEQUANTIZED = "dequantized"
    FUSED = "fused"


class Rescale(Choice):
    MULTIPLIER = "multiplier"
    DEQUANTIZED = "dequantized"
    QUANTIZER = "quantizer"


class Average(Choice):
    MULTIPLIER = "multiplier"
    FLOAT32 = "float32"
    QUOTIENTS = "quotients"
    FUSED = "fused"


class Requantize(Section):
    method: Named[Method] = Method.MULTIPLIER
    division: Named[Division] = Division.FLOAT64
    rounding: Named[Rounding] = Rounding.NEAREST_EVEN
    multiplier_bits: Annotated[Whole, between(2, 32)] = 32
    shift: Shift | None = None
    max_shift: Shift = 62
    flush_small_scales: bool = False
    double_rounding: bool = False
    readout_shift: Annotated[Whole, between(-MAX_LEFT_SHIFT, 62)] = 0
    readout_bits: Width = 64
    readout_rounding: FixedRounding = Rounding.NEAREST_AWAY

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.method is Method.FLOAT32 and (self.double_rounding or self.shift is not None):
            raise ValueError("double_rounding and shift belong to method: multiplier, not float32")
        return self


class Elementwise(Section):
    """The unit beside the array that adds, averages and rescales activations."""

    multiplier_bits: Annotated[Whole, between(2, 32)] = 23
    rounding: FixedRounding = Rounding.NEAREST_EVEN
    add: Named[Sum] = Sum.MULTIPLIER
    rescale: Named[Rescale] = Rescale.MULTIPLIER
    average: Named[Average] = Average.MULTIPLIER
    window_average: Named[Average] = Average.MULTIPLIER
    quantize: Named[Quantizer] = Quantizer.RECIPROCAL
