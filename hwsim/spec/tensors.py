"""The formats of inputs, weights and outputs, and how their scales are chosen."""

from typing import Annotated, Self

from pydantic import PlainSerializer, PlainValidator, model_validator

from hwsim.arith.modes import Choice
from hwsim.formats import BlockFormat, Format, IntegerFormat
from hwsim.formats.scaling import Calibration, ScaleRule
from hwsim.spec.base import Named, Section, between, group_size
from hwsim.spec.formats import FormatName, named


class Granularity(Choice):
    TENSOR = "tensor"
    CHANNEL = "channel"
    TOKEN = "token"


class ZeroPoints(Choice):
    SUBTRACT = "subtract"
    FOLD = "fold"
    UNSUPPORTED = "unsupported"


Headroom = Annotated[float, between(1, 1 << 16)]
Grouping = Annotated[
    Granularity | int, PlainValidator(lambda x: group_size(x) or Granularity.parse(x)), PlainSerializer(lambda x: x)
]


class Tensors(Section):
    """The format of one class of tensors, and how their scales are chosen."""

    format: FormatName = named("int8")
    symmetric: bool = True
    power_of_two: bool = False
    calibration: Named[Calibration] = Calibration.MINMAX
    percentile: Annotated[float, between(50, 100)] = 99.99
    headroom: Headroom = 1.0

    @property
    def number_format(self) -> Format:
        return self.format.meaning

    @property
    def rule(self) -> ScaleRule:
        """Only integers have zero points."""
        symmetric = self.symmetric or not isinstance(self.number_format, IntegerFormat)
        return ScaleRule(
            self.number_format, symmetric, self.power_of_two, self.calibration, self.percentile, self.headroom
        )


class Operands(Tensors):
    granularity: Grouping = Granularity.TENSOR
    flush_subnormals: bool = False

    @property
    def block_size(self) -> int | None:
        """How many values along k share a scale that is applied inside the sum."""
        if isinstance(self.granularity, int):
            return self.granularity
        return self.number_format.block_size if isinstance(self.number_format, BlockFormat) else None


class Inputs(Operands):
    symmetric: bool = False
    calibration: Named[Calibration] = Calibration.MSE
    dynamic: bool = False

    @model_validator(mode="after")
    def _check_granularity(self) -> Self:
        if self.granularity is Granularity.CHANNEL:
            raise ValueError("granularity is tensor, token or a group size: an input's channels lie along k")
        if self.granularity is not Granularity.TENSOR and not (
            self.dynamic or isinstance(self.number_format, BlockFormat)
        ):
            raise ValueError(f"a scale for each {'group' if self.block_size else 'token'} needs inputs.dynamic: true")
        return self


class Weights(Operands):
    granularity: Grouping = Granularity.CHANNEL

    @model_validator(mode="after")
    def _check_granularity(self) -> Self:
        if self.granularity is Granularity.TOKEN:
            raise ValueError("granularity is tensor, channel or a group size")
        return self


class Outputs(Tensors):
    format: FormatName = named("int16")
    headroom: Headroom = 2.0
