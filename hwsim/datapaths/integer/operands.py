"""Integer operands as the kernels take them: their layout, their zero points and the bias register."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hwsim.arith.arrays import Array, integer_dtype
from hwsim.arith.buffers import largest_magnitude
from hwsim.arith.rounding import shift_to_even, signed_range
from hwsim.arith.threads import over_rows
from hwsim.datapaths.gather import Gather
from hwsim.datapaths.integer.loops.direct import row_sums
from hwsim.datapaths.layout import CONTINUES, ENDS_PARTIAL, ENDS_TREE, Rows
from hwsim.datapaths.operands import Side
from hwsim.datapaths.plan import NOTHING, Call, Latest, Plan
from hwsim.datapaths.result import AdcCounts, Sums
from hwsim.errors import HwsimError, OperandError
from hwsim.formats import IntegerFormat, QTensor
from hwsim.formats.spans import Span, as_steps, least_normal, span_of
from hwsim.spec import Spec
from hwsim.spec.sections import BiasPosition, ZeroPoints

T = TypeVar("T")
_WEIGHTS_AT_ONCE = 1 << 22
STAGES = ("bias", "product", "partial", "accumulator")
_NOTHING = np.zeros((1, 1, 1), np.int64)


def integers(spec: Spec, x: QTensor, side: Side) -> Array:
    """Each value in units of its format's last place."""
    if isinstance(x.format, IntegerFormat):
        return x.stored
    try:
        steps = as_steps(x.format, x.stored, "a" if side == "inputs" else "b")
    except HwsimError as error:
        raise OperandError(str(error)) from error
    least = np.ldexp(least_normal(x.format), span_of(x.format).fraction_bits)
    return steps * (np.abs(steps) >= least) if getattr(spec, side).flush_subnormals else steps


def sum_ends(spec: Spec, slots: Array) -> Array:
    """Mark the last product of each adder tree and partial sum. Without partial sums, each tree ends one."""
    if spec.partial.bits is None:
        partial = tree = slots // spec.tree.size
    elif spec.partial_terms is None:
        partial, tree = np.zeros_like(slots), slots // spec.tree.size
    else:
        partial, tree = slots // spec.partial_terms, slots % spec.partial_terms // spec.tree.size
    ends = np.full(len(slots), ENDS_PARTIAL, np.uint8)
    within_partial = np.where(tree[1:] != tree[:-1], ENDS_TREE, CONTINUES)
    ends[:-1] = np.where(partial[1:] != partial[:-1], ENDS_PARTIAL, within_partial)
    return ends


def _at_the_multipliers(spec: Spec, x: QTensor, zero: Array, side: Side) -> tuple[Array, Array, Span]:
    """An operand's integers after any subtraction, the zero point that is still in them, and their bounds."""
    steps, fmt = integers(spec, x, side), span_of(getattr(spec, side).number_format)
    if spec.zero_points is not ZeroPoints.SUBTRACT or not zero.any():
        return steps, zero, fmt
    span = fmt._replace(low=fmt.low - int(zero.max()), high=fmt.high - int(zero.min()))
    dtype = integer_dtype(min(-span.most, fmt.low), max(span.most, fmt.high), least_bytes=2)
    centred = np.subtract(steps, zero.astype(dtype), dtype=dtype, casting="unsafe")
    return centred, np.zeros((1,) * zero.ndim, np.int64), span


class LaidOutWeights:
    """The right operand as (G, K, N). Products of one column each lie side by side, as the columns of one."""

    def __init__(self, plan: Plan, gather: Gather) -> None:
        spec = plan.datapath.spec
        self.side_by_side = gather.has_lone_columns and not plan.datapath.holds_weights_in_cells
        b, zero, _ = _at_the_multipliers(spec, plan.b.tensor, plan.b.zero, "weights")
        self.b, self.zero = map(self.turned, (gather.matrices(b), gather.terms(gather.of_columns(zero))))
        self.slots = gather.taps.slot
        self.ends, self.most = sum_ends(spec, self.slots), largest_magnitude(self.b)
        self.has_zeros = bool(self.zero.any())
        self.loads: Latest[tuple[Any, ...]] = Latest()
        """What `LaidOutCall` made of the latest static bias and zero point."""

    def turned(self, x: Array) -> Array:
        return x.T if self.side_by_side else x

    @cached_property
    def centred_column_sums(self) -> Array:
        return np.asarray(self.b.sum(axis=1, keepdims=True, dtype=np.int64) - self.b.shape[1] * self.zero)

    @cached_property
    def heaviest_column(self) -> int:
        parts = np.array_split(self.b, 1 + self.b.size // _WEIGHTS_AT_ONCE, axis=1)
        return int(np.max(sum(np.abs(part, dtype=np.int64).sum(axis=1) for part in parts), initial=0))


class Totals(NamedTuple):
    """A kernel's sums as (G, M, N), with the overflows after the bias register."""

    registers: Array
    overflows: dict[str, int]
    observed_bits: int
    overflow_map: Array | None
    adc: AdcCounts | None = None
    clipped: int | None = None


@dataclass(slots=True)
class LaidOutCall:
    """A call as a GEMM, with its zero points folded into the bias, and that held in its register."""

    gather: Gather
    weights: LaidOutWeights
    a: Rows
    a_span: Span
    bias: Array
    first: Array
    """What joins the accumulator before the products: c, and a bias that comes first."""
    last: Array
    output_bias: Array
    bias_overflows: Array
    _kept: dict[Hashable, Any]

    @classmethod
    def of(cls, plan: Plan, call: Call) -> "LaidOutCall":
        if call.laid_out is not None:
            earlier: LaidOutCall = call.laid_out
            return earlier
        spec, gather = plan.datapath.spec, call.gather
        weights = plan.kept((LaidOutWeights, gather.layout), lambda: LaidOutWeights(plan, gather))
        a, a_zero, a_span = _at_the_multipliers(spec, call.a.tensor, call.a.zero, "inputs")
        rows = gather.rows(a, a_zero, np.int16 if a.itemsize <= 2 else np.int64, weights.side_by_side)
        # A layer with static scales loads its accumulators alike in every call.
        is_static = call.start is NOTHING and call.a.zero.size == 1 and call.bias.dtype == np.int64
        given = spec, call, rows, a_zero, a_span, weights
        if is_static and not weights.has_zeros:
            loads = weights.loads.get((call.a.zero.item(), call.bias.shape, call.bias.tobytes()), _loads, *given)
        else:
            loads = _loads(*given)
        call.laid_out = work = cls(gather, weights, rows, a_span, *loads)
        return work

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something that depends neither on the numbers of a nor on its rows, so that later calls may share it."""
        if key not in self._kept:
            self._kept[key] = make()
        made: T = self._kept[key]
        return made

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.a.batches), len(self.a.rows), self.weights.b.shape[2]

    def outputs(self, x: Array) -> Array:
        return self.gather.outputs(self.weights.turned(x))

    def sums(self, totals: Totals) -> Sums:
        """Give the totals the result's shape, and add the bias register's overflows."""
        clipped = self.bias_overflows
        counts = None if totals.overflow_map is None else totals.overflow_map + clipped
        lost = 0 if clipped is _NOTHING else int(np.broadcast_to(clipped, self.shape).sum())
        sums = Sums(
            totals.registers,
            self.output_bias,
            {"bias": lost} | totals.overflows,
            totals.observed_bits,
            counts,
            adc=totals.adc,
            clipped=totals.clipped,
        )
        return sums.rearranged(self.outputs)


def _loads(spec: Spec, call: Call, a: Rows, a_zero: Array, a_span: Span, b: LaidOutWeights) -> tuple[Any, ...]:
    """The fields of `LaidOutCall` from `bias` on."""
    gather = call.gather
    a_zero, start, bias = (b.turned(gather.terms(x)) for x in (gather.of_rows(a_zero), call.start, call.bias))
    if a_zero.any() or b.has_zeros:
        bias = _with_zero_points(spec, bias, a, a_zero, a_span, b)
    bias, clipped = _saturated(bias, spec.bias.bits)
    placed = dict.fromkeys(BiasPosition, _NOTHING) | {spec.bias.position: bias}
    first, last, waiting = (placed[x] for x in (BiasPosition.FIRST, BiasPosition.LAST, BiasPosition.OUTPUT))
    if start.any():
        exact = np.int64 if largest_magnitude(start) + largest_magnitude(first) < 1 << 63 else object
        first, more = _saturated(start.astype(exact) + first.astype(exact), 64)
        clipped = clipped + more
    return bias, first, last, waiting.astype(np.int64), clipped, {}


def _with_zero_points(spec: Spec, bias: Array, a: Rows, a_zero: Array, a_span: Span, b: LaidOutWeights) -> Array:
    """Σ(a − za)(b − zb) = Σab − za·Σ(b − zb) − zb·Σa."""
    shift = spec.fraction_bits.exact_product - spec.fraction_bits.bias
    b_most = b.most + largest_magnitude(b.zero)
    reach = (2 * a_span.most * b_most * len(a.ks) + 1 << abs(shift)) + largest_magnitude(bias)
    exact = np.int32 if reach < 1 << 30 else np.int64 if reach < 1 << 62 else object
    missing = -a_zero.astype(exact) * b.centred_column_sums.astype(exact)
    if not shift:  # Then the bias can join before the row sums spread it over every output.
        missing, bias = missing + bias.astype(exact), _NOTHING
    if b.has_zeros:
        sums = np.zeros((len(a.batches), len(a.rows), b.b.shape[2] if b.side_by_side else 1), np.int64)
        over_rows(lambda first, end: row_sums(first, end, a, sums), len(a.rows), len(a.ks) * sums[:, :1].size)
        missing = missing - b.zero.astype(exact) * sums.astype(exact)
    return np.asarray(bias.astype(exact) + shift_to_even(missing, shift) if shift else missing)


def _saturated(x: Array, bits: int) -> tuple[Array, Array]:
    """x as a signed register holds it, and 1 wherever that changed it."""
    least, most = signed_range(bits)
    if x.dtype != object and (8 * x.itemsize <= bits or largest_magnitude(x) <= most):
        return x, _NOTHING
    return np.clip(x, least, most).astype(np.int64), ((x < least) | (x > most)).astype(np.int64)
