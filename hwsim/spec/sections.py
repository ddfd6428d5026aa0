"""The sections of a spec. docs/spec.md explains each key, and docs/arithmetic.md what it does to the bits."""

from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from hwsim.arith.modes import Choice, Overflow, Rounding
from hwsim.formats import BlockFormat, Format, IntegerFormat
from hwsim.formats.scaling import Calibration, ScaleRule
from hwsim.spec.analog import Adc, Cells, Columns, Compute, Macro, Reads
from hwsim.spec.base import Count, between
from hwsim.spec.base import Section as Section
from hwsim.spec.cache import Cache
from hwsim.spec.formats import EXACT as EXACT
from hwsim.spec.formats import FormatName, FormatOrExact, MultiplierName, named
from hwsim.spec.nonlinear import Nonlinear
from hwsim.spec.sparsity import Sparsity

MAX_LEFT_SHIFT = 16
MAX_SUM_BITS = 8192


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


class Division(Choice):
    """How a layer's scale and bias are divided by a scale."""

    FLOAT64 = "float64"
    FLOAT32 = "float32"
    RECIPROCAL = "reciprocal"


class BiasMethod(Choice):
    INTEGER = "integer"
    FLOAT32 = "float32"
    FUSED = "fused"
    SCALED = "scaled"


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


class Granularity(Choice):
    TENSOR = "tensor"
    CHANNEL = "channel"
    TOKEN = "token"


class Addend(Choice):
    EARLY = "early"
    LATE = "late"


class NanCode(Choice):
    QUIET = "quiet"
    ALL_ONES = "all_ones"


def _not_stochastic(mode: Rounding) -> Rounding:
    if mode is Rounding.STOCHASTIC:
        raise ValueError(
            "only requantize.rounding can be stochastic, and that of a partial sum or an accumulator in a float"
        )
    return mode


def _grouping(given: object) -> Granularity | int:
    if not str(given).strip().lstrip("+-").isdecimal():
        return Granularity.parse(given)
    if not 2 <= int(str(given)) <= 1 << 24:
        raise ValueError(f"a group has from 2 to {1 << 24} values, not {given}")
    return int(str(given))


Width = Annotated[int, between(2, 64)]
SumWidth = Annotated[int, between(2, MAX_SUM_BITS)]
Seed = Annotated[int, between(0, (1 << 64) - 1)]
Shift = Annotated[int, between(0, 62)]
Headroom = Annotated[float, between(1, 1 << 16)]
AnyRounding = Annotated[Rounding, BeforeValidator(Rounding.parse)]
FixedRounding = Annotated[AnyRounding, AfterValidator(_not_stochastic)]
AnyOverflow = Annotated[Overflow, BeforeValidator(Overflow.parse)]
Grouping = Annotated[Granularity | int, PlainValidator(_grouping), PlainSerializer(lambda x: x)]


class PeArray(Section):
    rows: Count = 16
    cols: Count = 16
    dataflow: Annotated[Dataflow, BeforeValidator(Dataflow.parse)] = Dataflow.WEIGHT_STATIONARY
    timing: Annotated[Timing, BeforeValidator(Timing.parse)] = Timing.SYSTOLIC
    compute: Annotated[Compute, BeforeValidator(Compute.parse)] = Compute.DIGITAL


class Tensors(Section):
    """The format of one class of tensors, and how their scales are chosen."""

    format: FormatName = named("int8")
    symmetric: bool = True
    power_of_two: bool = False
    calibration: Annotated[Calibration, BeforeValidator(Calibration.parse)] = Calibration.MINMAX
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
    calibration: Annotated[Calibration, BeforeValidator(Calibration.parse)] = Calibration.MSE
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


class Product(Section):
    multiplier: MultiplierName | None = None
    drop_bits: Shift = 0
    rounding: FixedRounding = Rounding.FLOOR
    bits: Width | None = None
    format: FormatName | None = None
    overflow: AnyOverflow = Overflow.SATURATE
    flush_subnormals: bool = False


class Tree(Section):
    size: Count = 1
    format: FormatName | None = None
    rounding: FixedRounding = Rounding.NEAREST_EVEN
    overflow: AnyOverflow = Overflow.IEEE
    flush_subnormals: bool = False


class Fused(Section):
    """A dot-product unit that aligns a tree's products to the largest, adds them, and rounds once."""

    alignment_bits: Annotated[int, between(0, 48)] | None = None
    rounding: FixedRounding = Rounding.TOWARD_ZERO
    normalize: bool = False
    addend: Annotated[Addend, BeforeValidator(Addend.parse)] = Addend.EARLY
    result_bits: Annotated[int, between(1, 31)] | None = None
    result_rounding: FixedRounding = Rounding.NEAREST_EVEN


class Level(Section):
    """One level of summation. With a `format`, its `bits` follow from that."""

    bits: SumWidth | None = None
    overflow: AnyOverflow = Overflow.SATURATE
    fraction_bits: Annotated[int, between(-MAX_SUM_BITS, MAX_SUM_BITS)] | None = None
    rounding: AnyRounding | None = Rounding.NEAREST_EVEN
    flush_subnormals: bool = False
    random_bits: Annotated[int, between(1, 32)] = 16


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
    nan: Annotated[NanCode, BeforeValidator(NanCode.parse)] = NanCode.QUIET


class Bias(Section):
    position: Annotated[BiasPosition, BeforeValidator(BiasPosition.parse)] = BiasPosition.FIRST
    bits: Width = 64
    method: Annotated[BiasMethod, BeforeValidator(BiasMethod.parse)] = BiasMethod.INTEGER


class Convolution(Section):
    order: Annotated[Order, BeforeValidator(Order.parse)] = Order.HWC
    channel_block: Count | None = None


class Requantize(Section):
    method: Annotated[Method, BeforeValidator(Method.parse)] = Method.MULTIPLIER
    division: Annotated[Division, BeforeValidator(Division.parse)] = Division.FLOAT64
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
    add: Annotated[Sum, BeforeValidator(Sum.parse)] = Sum.MULTIPLIER
    rescale: Annotated[Rescale, BeforeValidator(Rescale.parse)] = Rescale.MULTIPLIER
    average: Annotated[Average, BeforeValidator(Average.parse)] = Average.MULTIPLIER
    window_average: Annotated[Average, BeforeValidator(Average.parse)] = Average.MULTIPLIER
    quantize: Annotated[Quantizer, BeforeValidator(Quantizer.parse)] = Quantizer.RECIPROCAL


class Datapath(Section):
    """Everything that a layer may override."""

    array: PeArray = Field(default_factory=PeArray)
    inputs: Inputs = Field(default_factory=Inputs)
    weights: Weights = Field(default_factory=Weights)
    outputs: Outputs = Field(default_factory=Outputs)
    zero_points: Annotated[ZeroPoints, BeforeValidator(ZeroPoints.parse)] = ZeroPoints.FOLD
    product: Product = Field(default_factory=Product)
    tree: Tree = Field(default_factory=Tree)
    fused: Fused = Field(default_factory=Fused)
    partial: Partial = Field(default_factory=Partial)
    accumulator: Accumulator = Field(default_factory=Accumulator)
    bias: Bias = Field(default_factory=Bias)
    convolution: Convolution = Field(default_factory=Convolution)
    requantize: Requantize = Field(default_factory=Requantize)
    elementwise: Elementwise = Field(default_factory=Elementwise)
    nonlinear: Nonlinear = Field(default_factory=Nonlinear)
    sparsity: Sparsity = Field(default_factory=Sparsity)
    cache: Cache = Field(default_factory=Cache)
    macro: Macro = Field(default_factory=Macro)
    cells: Cells = Field(default_factory=Cells)
    columns: Columns = Field(default_factory=Columns)
    reads: Reads = Field(default_factory=Reads)
    adc: Adc = Field(default_factory=Adc)
    seed: Seed = 0
    read_seed: Seed = 0
