"""The sections of a spec that describe a digital datapath, in the order of the data, and the record of all sections.

docs/spec.md explains each key, and docs/arithmetic.md what it does to the bits.
"""

from typing import Annotated, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from hwsim.arith.modes import Choice, Overflow, Rounding
from hwsim.errors import suggest
from hwsim.formats import BlockFormat, Format, IntegerFormat
from hwsim.formats.scaling import Calibration, ScaleRule
from hwsim.spec.analog import Adc, Cells, Columns, Compute, Macro, Reads
from hwsim.spec.base import EXACT as EXACT
from hwsim.spec.base import (
    Count,
    FixedRounding,
    FormatName,
    FormatOrExact,
    MultiplierName,
    Named,
    Section,
    Shift,
    Whole,
    Width,
    between,
    group_size,
    named,
)
from hwsim.spec.faults import Faults, Protection
from hwsim.spec.pe import Pe
from hwsim.spec.sparsity import Sparsity

MAX_SUM_BITS, MAX_LEFT_SHIFT, MAX_ORDER = 8192, 16, 256
SumWidth = Annotated[Whole, between(2, MAX_SUM_BITS)]
Amount = Annotated[float, between(1e-6, 1e18)]
Seed = Annotated[Whole, between(0, (1 << 64) - 1)]


class Dataflow(Choice):
    WEIGHT_STATIONARY = "ws"
    OUTPUT_STATIONARY = "os"
    INPUT_STATIONARY = "is"


class Timing(Choice):
    SYSTOLIC = "systolic"
    OVERLAPPED = "overlapped"
    BROADCAST = "broadcast"
    UNMODELLED = "unmodelled"


class Order(Choice):
    """The order of a convolution's products: kernel row (h), kernel column (w) and channel (c), outermost first."""

    HWC = "hwc"
    WHC = "whc"
    HCW = "hcw"
    WCH = "wch"
    CHW = "chw"
    CWH = "cwh"


class PeArray(Section):
    rows: Count = 16
    cols: Count = 16
    dataflow: Named[Dataflow] = Dataflow.WEIGHT_STATIONARY
    timing: Named[Timing] = Timing.SYSTOLIC
    burst: Count = 1
    """Under overlapped timing, a tile's stream is padded to a multiple of this length."""
    compute: Named[Compute] = Compute.DIGITAL
    clock_mhz: Amount | None = None
    batch: Count = 1
    """The samples that are costed together. It changes no result."""
    vector_lanes: Count | None = None
    """The elements that the steps beside the array take in a cycle. Without it, they take no time."""


class Memory(Section):
    """One SRAM, or one for each operand. What is not given is endless."""

    sram_kib: Amount | None = None
    input_kib: Amount | None = None
    weight_kib: Amount | None = None
    output_kib: Amount | None = None
    dram_gb_per_s: Amount | None = None

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        parts = sum(x is not None for x in (self.input_kib, self.weight_kib, self.output_kib))
        if parts and (parts < 3 or self.sram_kib is not None):
            raise ValueError("give either sram_kib, or all of input_kib, weight_kib and output_kib")
        return self

    @property
    def total_kib(self) -> float | None:
        return self.sram_kib or sum(filter(None, (self.input_kib, self.weight_kib, self.output_kib))) or None


class Convolution(Section):
    order: Named[Order] = Order.HWC
    channel_block: Count | None = None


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
    flush_to_positive: bool = False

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
        scales_at_run_time = self.dynamic or isinstance(self.number_format, BlockFormat)
        if self.granularity is not Granularity.TENSOR and not scales_at_run_time:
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


class Addend(Choice):
    EARLY = "early"
    LATE = "late"


class FlushC(Choice):
    """What an accumulator that flushes subnormals makes of a subnormal c."""

    SIGNED = "signed"
    POSITIVE = "positive"
    NEVER = "never"


class Tininess(Choice):
    """Which number is compared with the least normal one: the result, or the sum rounded with no least exponent."""

    RESULT = "result"
    AFTER_ROUNDING = "after_rounding"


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


def _permutation(given: object) -> str:
    words = str(given).replace(",", " ").split()
    if not 2 <= len(words) <= MAX_ORDER or set(words) != set(map(str, range(len(words)))):
        raise ValueError(f"must have each number from 0 to n − 1 once, as in '1 0', with n from 2 to {MAX_ORDER}")
    return " ".join(words)


class Tree(Section):
    size: Count = 1
    order: Annotated[str, PlainValidator(_permutation)] | None = None
    signed_zero: bool = True
    format: FormatName | None = None
    rounding: FixedRounding = Rounding.NEAREST_EVEN
    overflow: Named[Overflow] = Overflow.IEEE
    flush_subnormals: bool = False

    @property
    def sequence(self) -> list[int]:
        """The order in which each run of so many products is taken."""
        return [int(word) for word in (self.order or "0").split()]


class Fused(Section):
    """A dot-product unit that aligns a tree's products to the largest, adds them, and rounds once."""

    alignment_bits: Annotated[Whole, between(0, 48)] | None = None
    rounding: FixedRounding = Rounding.TOWARD_ZERO
    normalize: bool = False
    addend: Named[Addend] = Addend.EARLY
    result_bits: Annotated[Whole, between(1, 31)] | None = None
    result_rounding: FixedRounding = Rounding.NEAREST_EVEN
    exponent_floor: Annotated[Whole, between(-64, 0)] | None = None
    """The least alignment exponent, counted from the register's minimum exponent."""
    group_size: Annotated[Whole, between(2, 1 << 12)] | None = None
    exact_groups: bool = False
    sum_bits: Annotated[Whole, between(1, 47)] | None = None
    sum_rounding: FixedRounding = Rounding.TOWARD_ZERO
    max_addend_shift: Shift | None = None
    product_overflow: bool = False
    always_to_infinity: bool = False
    negative_zero: bool = False

    @property
    def takes_register(self) -> bool:
        """Whether the register's value is cut and added inside the unit, and not exactly after it."""
        return self.alignment_bits is not None and (self.addend is Addend.EARLY or self.sum_bits is not None)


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
    follows_accumulator: bool = False

    @model_validator(mode="after")
    def _check_present(self) -> Self:
        if self.bits is None and self.format is None and (self.terms is not None or self.fraction_bits is not None):
            raise ValueError("there is no partial sum until partial.bits or partial.format is set")
        return self


class Accumulator(Level):
    bits: SumWidth = 32
    format: FormatOrExact | None = None
    nan: Named[NanCode] = NanCode.QUIET
    flush_c: Named[FlushC] = FlushC.SIGNED
    tininess: Named[Tininess] = Tininess.RESULT


class Bias(Section):
    position: Named[BiasPosition] = BiasPosition.FIRST
    bits: Width = 64
    operand_bits: Width | None = None
    """The output stage stores so many bits of each channel's bias, and one left shift for all channels."""
    method: Named[BiasMethod] = BiasMethod.INTEGER


class RequantizeMethod(Choice):
    MULTIPLIER = "multiplier"
    FLOAT32 = "float32"
    FLOAT64 = "float64"


class Division(Choice):
    """How a layer's scale and bias are divided by a scale."""

    FLOAT64 = "float64"
    FLOAT32 = "float32"
    RECIPROCAL = "reciprocal"


class QuantizeMethod(Choice):
    RECIPROCAL = "reciprocal"
    FUSED = "fused"
    DIVIDE = "divide"
    UNFUSED = "unfused"
    TFLITE = "tflite"


class Sum(Choice):
    MULTIPLIER = "multiplier"
    FLOAT32_RATIOS = "float32_ratios"
    DEQUANTIZED = "dequantized"
    FUSED = "fused"
    TFLITE = "tflite"


class Multiply(Choice):
    MULTIPLIER = "multiplier"
    TFLITE = "tflite"


class Rescale(Choice):
    MULTIPLIER = "multiplier"
    DEQUANTIZED = "dequantized"
    QUANTIZER = "quantizer"
    TFLITE = "tflite"


class Average(Choice):
    MULTIPLIER = "multiplier"
    FLOAT32 = "float32"
    QUOTIENTS = "quotients"
    FUSED = "fused"
    TFLITE_MEAN = "tflite_mean"
    TFLITE_POOL = "tflite_pool"


class Requantize(Section):
    method: Named[RequantizeMethod] = RequantizeMethod.MULTIPLIER
    division: Named[Division] = Division.FLOAT64
    rounding: Named[Rounding] = Rounding.NEAREST_EVEN
    multiplier_bits: Annotated[Whole, between(2, 32)] = 32
    reduced_bits: Annotated[Whole, between(2, 31)] | None = None
    """The multiplier is rounded a second time, to so many of its top bits."""
    shift: Shift | None = None
    shared_shift: bool = False
    max_shift: Shift = 62
    flush_small_scales: bool = False
    double_rounding: bool = False
    readout_shift: Annotated[Whole, between(-MAX_LEFT_SHIFT, 62)] = 0
    readout_bits: Width = 64
    readout_rounding: FixedRounding = Rounding.NEAREST_AWAY
    readout_guard_bits: Shift | None = None
    """The bits below the point that the readout's rounding sees. None means all of them."""

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.method is not RequantizeMethod.MULTIPLIER and (self.double_rounding or self.shift is not None):
            raise ValueError(f"double_rounding and shift belong to method: multiplier, not {self.method}")
        if self.double_rounding and self.shared_shift and self.shift is None:
            raise ValueError("double_rounding needs each multiplier at its full width; set shared_shift to false")
        return self


class Elementwise(Section):
    """The unit beside the array that adds, averages and rescales activations."""

    multiplier_bits: Annotated[Whole, between(2, 32)] = 23
    rounding: FixedRounding = Rounding.NEAREST_EVEN
    add: Named[Sum] = Sum.MULTIPLIER
    multiply: Named[Multiply] = Multiply.MULTIPLIER
    rescale: Named[Rescale] = Rescale.MULTIPLIER
    average: Named[Average] = Average.MULTIPLIER
    window_average: Named[Average] = Average.MULTIPLIER
    quantize: Named[QuantizeMethod] = QuantizeMethod.RECIPROCAL


class Approximation(Choice):
    FLOAT = "float"
    TABLE = "table"
    IBERT = "ibert"
    IVIT = "ivit"
    TFLITE = "tflite"


class Nonlinear(Section):
    """The unit beside the array that computes softmax, norms and activation functions."""

    method: Named[Approximation] = Approximation.FLOAT
    allow_float: bool = True
    entries: Annotated[Whole, between(2, 1 << 16)] = 513
    interpolate: bool = True
    value_bits: Annotated[Whole, between(4, 20)] = 16
    reciprocal_bits: Annotated[Whole, between(24, 38)] = 32
    multiplier_bits: Annotated[Whole, between(2, 23)] = 23

    @property
    def works_on_codes(self) -> bool:
        """Whether hwsim's own unit takes every function. TFLite's operators take only those that they know."""
        return self.method not in (Approximation.FLOAT, Approximation.TFLITE)


def _cache_granularity(given: object) -> str | int:
    size, name, names = group_size(given), str(given).strip().lower(), ("token", "tensor")
    if size is None and name not in names:
        raise ValueError(f"'{given}' is neither a group size nor a granularity; {suggest(name, names)}")
    return size or name


class Cache(Section):
    """A language model's KV cache. Without a `format`, it holds keys and values as the array takes them."""

    format: FormatName | None = None
    granularity: Annotated[str | int, PlainValidator(_cache_granularity), PlainSerializer(lambda x: x)] = "token"
    symmetric: bool = True
    static_values: bool = False
    """Whether the array takes values with a calibrated scale, in spite of `inputs.dynamic`."""


class LayerSettings(Section):
    """Everything that a layer may override."""

    array: PeArray = Field(default_factory=PeArray)
    memory: Memory = Field(default_factory=Memory)
    inputs: Inputs = Field(default_factory=Inputs)
    weights: Weights = Field(default_factory=Weights)
    outputs: Outputs = Field(default_factory=Outputs)
    zero_points: Named[ZeroPoints] = ZeroPoints.FOLD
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
    pe: Pe = Field(default_factory=Pe)
    faults: Faults = None
    protection: Protection = Field(default_factory=Protection)
    seed: Seed = 0
    read_seed: Seed = 0

    @property
    def has_cell_effects(self) -> bool:
        """Whether an analog cell may miss its target conductance."""
        cells = self.cells
        has_map = cells.faults is not None or cells.conductances is not None
        amounts = cells.programming_error, cells.mismatch, cells.stuck_low, cells.stuck_high, cells.drift
        return self.macro.effects and (any(amounts) or cells.flicker_noise > 0 or has_map)
