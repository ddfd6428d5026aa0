"""The sections of a spec. docs/spec.md explains each key, and docs/arithmetic.md what it does to the bits."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from hwsim.arith.modes import Choice, Overflow, Rounding
from hwsim.formats import IntegerFormat
from hwsim.formats.scaling import Calibration, ScaleRule
from hwsim.spec.formats import FormatName, named

MAX_LEFT_SHIFT = 16


class Dataflow(Choice):
    WEIGHT_STATIONARY = "ws"
    OUTPUT_STATIONARY = "os"
    INPUT_STATIONARY = "is"


class Timing(Choice):
    SYSTOLIC = "systolic"
    BROADCAST = "broadcast"
    UNMODELLED = "unmodelled"


class BiasPosition(Choice):
    FIRST = "first"
    LAST = "last"
    OUTPUT = "output"


class ZeroPoints(Choice):
    SUBTRACT = "subtract"
    FOLD = "fold"
    UNSUPPORTED = "unsupported"


class Order(Choice):
    """Kernel row (h), kernel column (w) and channel (c), outermost first."""

    HWC = "hwc"
    WHC = "whc"
    HCW = "hcw"
    WCH = "wch"
    CHW = "chw"
    CWH = "cwh"


class Method(Choice):
    MULTIPLIER = "multiplier"
    FLOAT32 = "float32"


class Granularity(Choice):
    TENSOR = "tensor"
    CHANNEL = "channel"
    TOKEN = "token"


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, given: Any) -> Any:
        for key, value in given.items() if isinstance(given, dict) else ():
            if isinstance(value, bool) and key in cls.model_fields and cls.model_fields[key].annotation is not bool:
                raise ValueError(f"{key} cannot be {str(value).lower()}")
        return given


def _not_stochastic(mode: Rounding) -> Rounding:
    if mode is Rounding.STOCHASTIC:
        raise ValueError("only requantize.rounding can be stochastic")
    return mode


def _integer_overflow(name: object) -> Overflow:
    if str(name).strip().lower() == Overflow.IEEE:
        raise ValueError("an integer register has no infinity or NaN; use saturate, wrap or error")
    return Overflow.parse(name, without=Overflow.IEEE)


def _named_granularity(given: object) -> Granularity:
    if not isinstance(given, str) or given.strip().isdigit():
        raise ValueError("scales that change along k cannot leave an integer sum; use tensor, channel or token")
    return Granularity.parse(given)


def between(low: int, high: int) -> AfterValidator:
    def check(value: float) -> float:
        if not low <= value <= high:
            raise ValueError(f"must be from {low} to {high}, not {value}")
        return value

    return AfterValidator(check)


Width = Annotated[int, between(2, 64)]
Count = Annotated[int, between(1, 1 << 24)]
Shift = Annotated[int, between(0, 62)]
AnyRounding = Annotated[Rounding, BeforeValidator(Rounding.parse)]
FixedRounding = Annotated[AnyRounding, AfterValidator(_not_stochastic)]
IntegerOverflow = Annotated[Overflow, BeforeValidator(_integer_overflow)]


class PeArray(Section):
    rows: Count = 16
    cols: Count = 16
    dataflow: Annotated[Dataflow, BeforeValidator(Dataflow.parse)] = Dataflow.WEIGHT_STATIONARY
    timing: Annotated[Timing, BeforeValidator(Timing.parse)] = Timing.SYSTOLIC


class Tensors(Section):
    """The format of one class of tensors, and how their scales are chosen."""

    format: FormatName = named("int8")
    symmetric: bool = True
    power_of_two: bool = False
    calibration: Annotated[Calibration, BeforeValidator(Calibration.parse)] = Calibration.MINMAX
    percentile: Annotated[float, between(50, 100)] = 99.99

    @property
    def number_format(self) -> IntegerFormat:
        fmt = self.format.meaning
        assert isinstance(fmt, IntegerFormat)
        return fmt

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        if not isinstance(self.format.meaning, IntegerFormat):
            raise ValueError(f"the datapath takes integer and fixed-point formats, not {self.format}")
        return self

    @property
    def rule(self) -> ScaleRule:
        return ScaleRule(self.number_format, self.symmetric, self.power_of_two, self.calibration, self.percentile)


class Inputs(Tensors):
    symmetric: bool = False
    calibration: Annotated[Calibration, BeforeValidator(Calibration.parse)] = Calibration.MSE
    dynamic: bool = False
    granularity: Annotated[Granularity, BeforeValidator(_named_granularity)] = Granularity.TENSOR

    @model_validator(mode="after")
    def _check_granularity(self) -> Self:
        if self.granularity is Granularity.CHANNEL:
            raise ValueError("granularity is tensor or token: an input's channels lie along k")
        if self.granularity is Granularity.TOKEN and not self.dynamic:
            raise ValueError("a scale for each token needs inputs.dynamic: true")
        return self


class Weights(Tensors):
    granularity: Annotated[Granularity, BeforeValidator(_named_granularity)] = Granularity.CHANNEL

    @model_validator(mode="after")
    def _check_granularity(self) -> Self:
        if self.granularity is Granularity.TOKEN:
            raise ValueError("granularity is tensor or channel")
        return self


class Outputs(Tensors):
    format: FormatName = named("int16")
    headroom: Annotated[float, between(1, 1 << 16)] = 2.0


class Product(Section):
    drop_bits: Shift = 0
    rounding: FixedRounding = Rounding.FLOOR
    bits: Width | None = None
    overflow: IntegerOverflow = Overflow.SATURATE


class Tree(Section):
    size: Count = 1


class Level(Section):
    """One level of summation."""

    bits: Width | None = None
    overflow: IntegerOverflow = Overflow.SATURATE
    fraction_bits: Annotated[int, between(-62, 160)] | None = None
    rounding: FixedRounding = Rounding.NEAREST_EVEN


class Partial(Level):
    terms: Count | None = None

    @model_validator(mode="after")
    def _check_present(self) -> Self:
        if self.bits is None and (self.terms is not None or self.fraction_bits is not None):
            raise ValueError("there is no partial sum until partial.bits is set")
        return self


class Accumulator(Level):
    bits: Width = 32


class Bias(Section):
    position: Annotated[BiasPosition, BeforeValidator(BiasPosition.parse)] = BiasPosition.FIRST
    bits: Width = 64


class Convolution(Section):
    order: Annotated[Order, BeforeValidator(Order.parse)] = Order.HWC
    channel_block: Count | None = None


class Requantize(Section):
    method: Annotated[Method, BeforeValidator(Method.parse)] = Method.MULTIPLIER
    rounding: AnyRounding = Rounding.NEAREST_EVEN
    multiplier_bits: Annotated[int, between(2, 32)] = 32
    shift: Shift | None = None
    max_shift: Shift = 62
    flush_small_scales: bool = False
    double_rounding: bool = False
    readout_shift: Annotated[int, between(-MAX_LEFT_SHIFT, 62)] = 0
    readout_bits: Width = 64
    readout_rounding: FixedRounding = Rounding.NEAREST_AWAY

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.method is Method.FLOAT32 and (self.double_rounding or self.shift is not None):
            raise ValueError("double_rounding and shift belong to method: multiplier, not float32")
        return self


class Elementwise(Section):
    """The unit beside the array that adds, averages and rescales activations."""

    multiplier_bits: Annotated[int, between(2, 32)] = 23
    rounding: FixedRounding = Rounding.NEAREST_EVEN


class Datapath(Section):
    """Everything that a layer may override."""

    array: PeArray = Field(default_factory=PeArray)
    inputs: Inputs = Field(default_factory=Inputs)
    weights: Weights = Field(default_factory=Weights)
    outputs: Outputs = Field(default_factory=Outputs)
    zero_points: Annotated[ZeroPoints, BeforeValidator(ZeroPoints.parse)] = ZeroPoints.FOLD
    product: Product = Field(default_factory=Product)
    tree: Tree = Field(default_factory=Tree)
    partial: Partial = Field(default_factory=Partial)
    accumulator: Accumulator = Field(default_factory=Accumulator)
    bias: Bias = Field(default_factory=Bias)
    convolution: Convolution = Field(default_factory=Convolution)
    requantize: Requantize = Field(default_factory=Requantize)
    elementwise: Elementwise = Field(default_factory=Elementwise)
    seed: Annotated[int, between(0, (1 << 64) - 1)] = 0
