"""A right operand on a datapath: its kernels are chosen, and it is packed, once for all the left ones that it meets."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from hwsim.arith.arrays import Array, locate
from hwsim.arith.modes import Overflow
from hwsim.arith.random import Keyed
from hwsim.datapaths.gather import Gather, Window, broadcastable, gather_for, k_axes
from hwsim.datapaths.layout import Requantization
from hwsim.datapaths.operands import Operand, Side
from hwsim.datapaths.result import Result, Sums
from hwsim.errors import OperandError, RegisterOverflowError
from hwsim.formats import QTensor
from hwsim.spec import Spec
from hwsim.spec.keys import DOCUMENT_KEYS
from hwsim.spec.sections import ZeroPoints
from hwsim.spec.stages import MAX_DEPTH_BITS

if TYPE_CHECKING:
    from hwsim.datapaths.interface import Datapath

T = TypeVar("T")
NOTHING = np.zeros((), np.int64)
"""This stands for a c or a bias that was not given."""


class Latest(Generic[T]):
    """Keeps what was made for the last two keys, since a last batch is often shorter. Threads may share it."""

    __slots__ = ("_kept",)

    def __init__(self) -> None:
        self._kept: tuple[tuple[object, T], ...] = ()

    def get(self, key: object, make: Callable[..., T], *arguments: object) -> T:
        for earlier, made in self._kept:
            if earlier == key:
                return made
        made = make(*arguments)
        self._kept = (key, made), *self._kept[:1]
        return made


class _AnyValue:
    def __contains__(self, value: object) -> bool:
        return True


ANY = _AnyValue()
"""Any value of a number, a name or a flag. A key with modes lists them instead, so that a new mode is not claimed."""
ROUNDINGS = ("nearest_even", "nearest_away", "nearest_up", "toward_zero", "floor", "ceil", "odd")
_DEFAULTS = Spec().flat()
# No kernel sees these: they choose scales, order the products, count cycles, or act before or after the kernel.
_BESIDE_THE_SUMS = frozenset(
    (
        *DOCUMENT_KEYS,
        *("outputs", "requantize", "elementwise", "nonlinear", "cache", "sparsity", "convolution", "seed", "read_seed"),
        *("array.rows", "array.cols", "array.dataflow", "array.timing", "array.burst"),
        *("faults", "protection", "memory", "array.clock_mhz", "array.batch", "array.vector_lanes"),
        *("bias.method", "bias.operand_bits", "inputs.dynamic"),
        *(
            f"{side}.{key}"
            for side in ("inputs", "weights")
            for key in ("format", "symmetric", "power_of_two", "calibration", "percentile", "headroom", "granularity")
        ),
    )
)


class ShortCuts(NamedTuple):
    """What a kernel may skip for a caller that wants only a layer's outputs and its totals. It need take none."""

    known_bits: int = 0
    """The caller has seen sums of this width, so a kernel may report it in place of any narrower one."""
    requantization: Requantization | None = None
    """A kernel may run this on each tile while that is in the cache, and keep no sums."""
    wants_floats: bool = False
    """The same, for an output stage that is only f32(sum·(row's scale·column's scale)), in float64."""


NO_SHORT_CUTS = ShortCuts()


@dataclass(slots=True)
class Call:
    """A left operand, and what else one run of a plan takes. `start` and `bias` broadcast against the result."""

    gather: Gather
    a: Operand
    start: Array
    bias: Array
    noise: Keyed | None
    short_cuts: ShortCuts = NO_SHORT_CUTS
    maps_overflows: bool = False
    records_adc_codes: bool = False
    laid_out: Any = field(default=None, init=False)
    """What a kernel made of it before declining, for the next kernel to use."""


PlainMatmul = Callable[[object, object, object], tuple[Sums, tuple[Array, Array, Array | None]] | None]
"""A function of a user's a, b and c. It returns their sums and copies of the three, or None if they need a `Plan`."""


class Kernel(ABC):
    """A fast way to a datapath's sums. It declares what it implements, and gets nothing else."""

    implements: ClassVar[Mapping[str, Container[Any]]]
    """The spec's keys, with the values that it takes beside their defaults. Any other key must have its default."""

    takes_forced_registers: ClassVar[bool] = False
    """Whether it obeys `Datapath.forced`."""

    def __init__(self, plan: "Plan", gather: Gather, isa: str) -> None:
        """A kernel serves one layout of the plan's right operand, and packs it only once it has accepted a call."""
        self.spec, self.isa = plan.datapath.spec, isa

    @classmethod
    def refusal(cls, datapath: "Datapath") -> str | None:
        """Why it cannot run this datapath, whatever the operands."""
        for key, value in datapath.spec.flat().items():
            section = key.partition(".")[0]
            is_unseen = key in _BESIDE_THE_SUMS or section in _BESIDE_THE_SUMS or section in datapath.unread
            if value != _DEFAULTS[key] and not is_unseen and value not in cls.implements.get(key, ()):
                return f"no kernel implements {key}: {value}"
        return None

    @classmethod
    def for_plain_matrices(cls, spec: Spec) -> PlainMatmul | None:
        """A plan that takes `chip.matmul`'s arguments as they come, where Python's own steps would be the cost."""
        return None

    @abstractmethod
    def run(self, plan: "Plan", call: Call) -> Sums | None:
        """Return None to leave these operands to the next kernel."""


class Plan:
    """Multiplies by one right operand: matrices that broadcast as in numpy, or, with a window, OIHW filters."""

    def __init__(
        self, datapath: "Datapath", b: QTensor, isa: str | None, layer: str, window: Window | None, groups: int
    ) -> None:
        """`layer` names the weights' place on an analog chip. Without a window, `groups` marks an unrolled one."""
        spec = datapath.spec
        if b.ndim == 0:
            raise OperandError("b is a single number; matmul needs at least one axis")
        if window is not None:
            if not isinstance(groups, int | np.integer) or groups < 1 or b.shape[0] % groups:
                raise OperandError(f"{b.shape[0]} filters cannot form {groups!r} groups")
            if spec.product.multiplier and np.any(window.padding) and spec.inputs.number_format.value_table[0] != 0:
                raise OperandError(
                    f"padding gives a multiplier's table the code 0, which in {spec.inputs.format} is not zero"
                )
        self.datapath, self.weights, self.isa = datapath, b, isa
        self.given = b
        """The right operand before any fault has changed `weights`."""
        self.layer, self.window, self.groups = layer, window, int(groups)
        self.a_axes, self.b_axes = k_axes(window, b.ndim)
        # The limit keeps counts within a 32-bit lane, and any integer sum within a 128-bit one.
        if (depth := math.prod(map(b.shape.__getitem__, self.b_axes))) > 1 << MAX_DEPTH_BITS:
            raise OperandError(f"a dot product of {depth:,} terms is past the limit of {1 << MAX_DEPTH_BITS:,}")
        self._takes_zero_points, self._order = spec.zero_points is not ZeroPoints.UNSUPPORTED, spec.convolution
        self.b = self._operand(b, "weights", "the filters" if window else "b", self.b_axes)
        self._kept: dict[Hashable, Any] = {}
        self._gather: Latest[Gather] = Latest()

    def _operand(self, x: QTensor, side: Side, name: str, axes: tuple[int, ...]) -> Operand:
        if not self._takes_zero_points and x.zero_point.any():
            raise OperandError(f"{name} has a zero point, and this accelerator has zero_points: unsupported")
        return self.datapath.operand(x, side, name, axes)

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something that is derived from the right operand, made on first use."""
        if key not in self._kept:
            self._kept[key] = make()
        made: T = self._kept[key]
        return made

    def __call__(
        self,
        a: QTensor,
        start: Array = NOTHING,
        bias: Array = NOTHING,
        noise: Keyed | None = None,
        short_cuts: ShortCuts = NO_SHORT_CUTS,
    ) -> Result:
        """`noise` keys stochastic sums, or an analog array's reads."""
        datapath, call = self.datapath, self.call(a, start, bias, noise)
        call.short_cuts = short_cuts
        sums, prove = self.run(call), partial(datapath.proven_bits, self, call)
        result = datapath.result_type(
            datapath,
            sums,
            self.scales(call),
            call.gather.gemm,
            self.window is not None,
            prove,
            lambda: self.run(replace(call, maps_overflows=True, short_cuts=NO_SHORT_CUTS)),
        )
        if any(sums.overflows.values()) and datapath.sees_overflows:
            _raise_fatal_overflows(result)
        return result

    def call(self, a: QTensor, start: Array = NOTHING, bias: Array = NOTHING, noise: Keyed | None = None) -> Call:
        shape, b_shape = a.stored.shape, self.weights.stored.shape
        gather = self._gather.get(shape, gather_for, shape, b_shape, self.window, self.groups, self._order)
        left = self._operand(a, "inputs", "the images" if self.window else "a", self.a_axes)
        start = start if start is NOTHING else broadcastable(start, gather.shape, "c")
        bias = bias if bias is NOTHING else broadcastable(bias, gather.shape, "the bias")
        return Call(gather, left, start, bias, noise)

    def scales(self, call: Call) -> tuple[Array, Array]:
        """The scales of the result's rows and of its columns."""
        return call.gather.of_rows(call.a.scale), call.gather.of_columns(self.b.scale)

    def run(self, call: Call) -> Sums:
        """Run the call on the first kernel that accepts it, or else on the reference."""
        gather, isa, kept = call.gather, self.isa, self._kept
        try:
            for kind in self.datapath.kernels if isa else ():
                if self.datapath.forced and not kind.takes_forced_registers:
                    continue
                if (kernel := kept.get((kind, gather.layout))) is None:
                    kernel = kept[kind, gather.layout] = kind(self, gather, str(isa))
                sums: Sums | None = kernel.run(self, call)
                if sums is not None:
                    return sums
            return self.datapath.reference(self, call)
        finally:
            call.laid_out = None  # A result keeps its call, and should not keep padded copies too.


def _raise_fatal_overflows(result: Result) -> None:
    for stage, count in result.overflows.by_stage.items():
        level = getattr(result.spec, stage)
        if count and stage != "bias" and level.overflow is Overflow.ERROR:
            where = ""
            if count == result.overflows:  # The map does not tell stages apart.
                counts = result.overflow_map()
                where = ", first in " + locate(counts > 0, counts, "output").partition(" =")[0]
            needs = f"; it needs {result.observed_bits} bits" if stage == "accumulator" and result.observed_bits else ""
            raise RegisterOverflowError(
                f"the {level.format or f'{level.bits}-bit'} {stage} register overflowed {count:,} times{where}, "
                f"and {stage}.overflow is 'error'{needs}"
            )
