"""What a kind of datapath must answer. Everything that depends on the kind is asked here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array
from hwsim.arith.random import Keyed, Noise, stream_key
from hwsim.datapaths.gather import Window
from hwsim.datapaths.operands import Operand, Side
from hwsim.datapaths.plan import Call, Kernel, Plan
from hwsim.datapaths.result import Result, Sums
from hwsim.datapaths.timing import NO_SAVINGS, Gemm, Savings, Sizes, Tiling
from hwsim.errors import SpecError
from hwsim.formats import QTensor
from hwsim.pe.netlist import Netlist
from hwsim.reference.reals import Real
from hwsim.spec import Spec, analog
from hwsim.spec.sections import PeArray

Number = int | Real
"""On an integer datapath, what a register holds; otherwise a value."""


@dataclass
class Mac:
    """One product in a trace, and the registers after it. A register that it does not write is None."""

    k: int
    a: Number
    b: Number
    product: Number | None
    """None inside a user's own PE."""
    tree: Number | None = None
    partial: Number | None = None
    accumulator: Number | None = None
    aligned: Number | None = None
    """What a fused unit keeps of the product."""
    last_place: int | None = None
    """The exponent that the product is cut at."""
    aligned_register: Number | None = None
    """What a fused unit keeps of the register, shown beside its last product."""
    scale: Number | None = None
    overflows: list[str] = field(default_factory=list)

    @property
    def sum(self) -> Number | None:
        """What the PE hands on."""
        return next((x for x in (self.partial, self.accumulator, self.tree) if x is not None), None)


@dataclass
class Walk:
    """The trace of one output. `end` includes a bias that is added after the products."""

    start: Number
    steps: list[Mac]
    end: Number


class Masks(NamedTuple):
    """Faults turn a register's x into (x & keep) ^ toggle. Both are int64, by product and k; the last k is `LOAD`."""

    keep: Array
    toggle: Array

    @classmethod
    def idle(cls, length: int) -> "Masks":
        return cls(np.full((1, length), -1), np.zeros((1, length), np.int64))

    @property
    def acts(self) -> Array:
        """For each k, whether it may change anything."""
        return np.asarray(np.atleast_2d((self.keep != -1) | (self.toggle != 0)).any(0))

    def of(self, g: int, k: int) -> tuple[int, int]:
        """One product's. A single row serves all."""
        return self.keep.item(g % len(self.keep), k), self.toggle.item(g % len(self.toggle), k)


class Datapath(ABC):
    """The arithmetic of one spec's array, from its operands to its accumulators."""

    dtype: ClassVar[np.dtype[np.generic]]
    """In which c and the bias are handed over: int64 for a register's integer, or float64 for its value."""
    stages: ClassVar[tuple[str, ...]]
    """Those whose overflows are counted."""
    sees_overflows: ClassVar[bool] = True
    """Whether those are all the overflows. If not, results count their inexact outputs."""
    counters: ClassVar[tuple[str, ...]] = ()
    """The further fields of a layer's report that it fills in."""
    unread: ClassVar[tuple[str, ...]] = (*analog.SECTIONS, "pe")
    """The spec's sections that belong to other kinds."""
    result_type: ClassVar[type[Result]] = Result
    plan_type: ClassVar[type[Plan]] = Plan
    widths: ClassVar[tuple[str, ...]] = ()
    """The keys that `hwsim size` may narrow."""
    most_traced_products: ClassVar[int] = 4_000_000
    holds_weights_in_cells: ClassVar[bool] = False
    """Whether each weight has a place of its own, whose errors it keeps, and each read of them has a number."""
    injects_faults: ClassVar[bool] = False
    forced: Mapping[str, Masks] = MappingProxyType({})
    """By stage, in a copy that works out again the outputs that faults reach. Its operands have three axes."""
    tapped: Netlist | None = None
    """The netlist whose nets `forced` acts on."""

    def __init__(self, spec: Spec, table: Sequence[type[Kernel]] = ()) -> None:
        if spec.has_array_faults and not self.injects_faults:
            raise SpecError(f"{type(self).__name__} cannot inject faults")
        self.spec, self._table = spec, table

    # Running

    @abstractmethod
    def operand(self, x: QTensor, side: Side, name: str, k_axes: tuple[int, ...]) -> Operand:
        """A tensor as the multipliers take it. `name` is for messages."""

    @abstractmethod
    def start(self, c: ArrayLike) -> Array:
        """A user's c, as the accumulators are loaded with it. It must be a value that they hold."""

    @abstractmethod
    def reference(self, plan: Plan, call: Call) -> Sums:
        """The definition: each output from `hwsim.reference`, with its overflows."""

    def plan(self, b: QTensor, isa: str | None, layer: str = "", window: Window | None = None, groups: int = 1) -> Plan:
        """Load a right operand: filters if there is a window. With no instruction set, the reference runs."""
        return self.plan_type(self, b, isa, layer, window, groups)

    def plan_for_one_call(self, b: QTensor, isa: str | None, window: Window | None = None, groups: int = 1) -> Plan:
        """For `chip.matmul` and `chip.conv2d`, whose caller may well bring the same weights again."""
        return self.plan(b, isa, "", window, groups)

    def read(self, x: QTensor, side: Side, layer: str, first_sample: int, is_fast: bool) -> QTensor:
        """An activation as it comes out of its memory."""
        return x

    def adapted(self, x: QTensor, side: Side, k_axes: tuple[int, ...]) -> "Datapath":
        """The datapath for a user's operand, which may have scales that the spec does not mention."""
        return self

    def calibrated(
        self, isa: str | None, a: QTensor | None, b: QTensor, window: Window | None, groups: int, is_fixed: bool
    ) -> "Datapath":
        """The datapath with whatever it tunes to typical left operands `a`. `b` is typical too, unless it is fixed."""
        return self

    @property
    def needs_calibration(self) -> bool:
        return False

    @cached_property
    def kernels(self) -> list[type[Kernel]]:
        """Those of the table that accept this spec, in its order."""
        return [kernel for kernel in self._table if kernel.refusal(self) is None]

    @property
    def slow_path_warning(self) -> str | None:
        if self.kernels:
            return None
        reason = self._table[-1].refusal(self) if self._table else "this datapath has no kernel"
        return f"{reason}, so only the slow reference can run it"

    # Random draws

    def noise(self, first_sample: int) -> Keyed:
        """For `chip.matmul` and `chip.conv2d`."""
        return Noise(stream_key(self.spec.seed, "sums"), first_sample)

    def layer_noise(self, layer: str, first_sample: int, samples: int) -> Keyed | None:
        """A layer whose sums round or flip at random runs one sample at a time."""
        if not (self.spec.sums_at_random or self.spec.draws_faults):
            return None
        return Noise(stream_key(self.spec.seed, layer, first_sample, "sums"), 0)

    # Zero points, the bias and widths

    @property
    def folds_zero_points(self) -> bool:
        """Whether the multipliers take codes with their zero points still in them."""
        return False

    @abstractmethod
    def nonzero(self, x: QTensor, side: Side) -> Array:
        """Where the multipliers take something other than zero."""

    @property
    @abstractmethod
    def takes_bias(self) -> bool:
        """Whether a layer's bias is held in the accumulators' units. If not, it is added to the float outputs."""

    @property
    def bias_fraction_bits(self) -> int | None:
        """Of the bias register. None if there is no such register, and a bias takes c's place."""
        return None

    @abstractmethod
    def quantized_bias(self, steps: Array) -> Array:
        """A layer's bias as a program stores it, from multiples of the accumulators' scale."""

    @abstractmethod
    def loaded_bias(self, plan: Plan, call: Call) -> Array | None:
        """The bias as a test bench loads it, with any zero points folded in. None if nothing is loaded."""

    @abstractmethod
    def bias_misfit(self, bias: Array) -> str | None:
        """How many biases do not fit the register that takes them, in words."""

    @abstractmethod
    def proven_bits(self, plan: Plan, call: Call) -> int | None:
        """An accumulator width that no left operand of this format and zero point can overflow."""

    @abstractmethod
    def layer_proven_bits(
        self, b: QTensor | None, window: Window | None, depth: int, zero_points: Sequence[int | None], bias: Array
    ) -> int | None:
        """The same for a layer. Weights or zero points that change from call to call are None."""

    # Diagnosis and traces

    @property
    def without_noise(self) -> Spec:
        """The spec of an array with the same registers, and none of a physical array's errors."""
        return self.spec

    @property
    def adds_exact_products(self) -> bool:
        """Whether, short of an overflow, each accumulator holds the exact sum of its integer products."""
        return False

    @abstractmethod
    def walks(self, a: QTensor, b: QTensor, start: Array, bias: Array, keys: Array) -> Iterator[Walk]:
        """Trace each product of (G, 1, K) and (G, K, 1). The other arrays have an entry for each."""

    def wire_widths(self, steps: Sequence[Mac]) -> dict[str, int]:
        """For a waveform, by the fields of `Mac`. A field without a width is shown as a real number."""
        return {}

    # Time

    @cached_property
    def _live_array(self) -> PeArray:
        array = self.spec.array
        return array.model_copy(update={"cols": array.cols - len(self.spec.protection.dead)})

    def tiling(self, sizes: Sizes) -> Tiling:
        return Tiling(self._live_array, sizes, self.spec.pe.rate)

    def cycles(self, gemm: Gemm, saved: Savings = NO_SAVINGS) -> int | None:
        dense = self.tiling(Sizes(gemm.count, gemm.m, gemm.slots, gemm.n)).cycles
        return None if dense is None else dense - saved.cycles

    def utilization(self, gemm: Gemm, saved: Savings = NO_SAVINGS) -> float | None:
        """The share of PE cycles that do a multiply-accumulate."""
        taken, array = self.cycles(gemm, saved), self.spec.array
        return (gemm.macs - saved.macs) * self.steps_per_mac / (taken * array.rows * array.cols) if taken else None

    def conversions_per_output(self, slots: int) -> int:
        """Of ADCs, for a sum of so many products."""
        return 0

    @property
    def steps_per_mac(self) -> float:
        """The PE cycles that one product takes."""
        return float(1 / self.spec.pe.rate)

    # Words

    @property
    def summary(self) -> list[str]:
        """The phrases of the one line that describes an accelerator."""
        spec, array, sparsity = self.spec, self.spec.array, self.spec.sparsity
        operands = f"{spec.inputs.format}×{spec.weights.format}"
        is_fused = spec.fused.alignment_bits is not None
        return [
            f"fused blocks of {spec.tree.size}" if is_fused else f"{array.rows}×{array.cols} {array.dataflow}",
            f"{operands} by {spec.product.multiplier}" if spec.product.multiplier else operands,
            *[f"{sparsity.pattern} sparse"] * (sparsity.pattern is not None),
            *[f"skips zeros in {sparsity.skip}"] * (sparsity.skip is not None),
            f"{spec.accumulator_name} accumulator",
            spec.accumulator.overflow,
        ]


_KINDS: list[tuple[type[Datapath], Callable[[Spec], bool], tuple[type[Kernel], ...]]] = []


def register_datapath(kind: type[Datapath], claims: Callable[[Spec], bool], *kernels: type[Kernel]) -> None:
    """Add a kind of datapath for the specs that it claims, with its kernels from the fastest to the most general."""
    _KINDS.insert(0, (kind, claims, kernels))


def datapath_of(spec: Spec) -> Datapath:
    """It is chosen once, and kept with the spec's other derived values."""
    if "datapath" not in (derived := vars(spec)):
        derived["datapath"] = next(kind(spec, kernels) for kind, claims, kernels in _KINDS if claims(spec))
    datapath: Datapath = derived["datapath"]
    return datapath
