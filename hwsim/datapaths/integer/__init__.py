"""The integer datapath: multipliers, an adder tree, partial sums and an accumulator, all in fixed point."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array, as_integers, as_numbers, locate
from hwsim.arith.rounding import signed_range, signed_width
from hwsim.datapaths.gather import PADDING, Window, k_axes
from hwsim.datapaths.integer.bounds import ColumnSums, proven_bits
from hwsim.datapaths.integer.operands import STAGES, LaidOutCall, integers, sum_ends
from hwsim.datapaths.interface import Datapath, Mac, Walk
from hwsim.datapaths.layout import CONTINUES, ENDS_PARTIAL
from hwsim.datapaths.operands import SIDES, Operand, Side
from hwsim.datapaths.plan import NOTHING, Call, Plan
from hwsim.datapaths.result import Sums
from hwsim.errors import OperandError
from hwsim.formats import QTensor
from hwsim.formats.spans import span_of
from hwsim.reference.dot import Dot, Pair, dot
from hwsim.spec.sections import BiasPosition, ZeroPoints
from hwsim.spec.stages import product_table

Watch = Callable[[str, int, int], None]
"""A callback for each write to a register. It gets the stage, the number, and what the register made of it."""


def in_register(x: ArrayLike, name: str, bits: int, fraction_bits: int, register: str) -> Array:
    """A user's numbers as a fixed-point register holds them. It must hold them exactly."""
    given = as_numbers(x, name)
    held, bad = as_integers(given, *signed_range(bits), fraction_bits)
    if bad is not None:
        steps = f" in steps of {2.0**-fraction_bits:g}" if fraction_bits else ""
        raise OperandError(f"{locate(bad, given, name)} is not a value of the {bits}-bit {register}{steps}")
    return np.array(held, np.int64)


class IntegerDatapath(Datapath):
    """A subclass with other arithmetic on the same operands and registers need only override `dot`."""

    dtype = np.dtype(np.int64)
    stages: ClassVar[tuple[str, ...]] = STAGES
    widths: ClassVar[tuple[str, ...]] = ("accumulator.bits",)

    def dot(
        self, pairs: Sequence[Pair], zero_points: tuple[int, int], start: int, bias: int, watch: Watch | None = None
    ) -> Dot:
        """One output, in Python integers."""
        return dot(self.spec, pairs, zero_points, start, bias, self._multiply, watch)

    def _dot_of(self, g: int) -> Callable[..., Dot]:
        """`dot` for product g, with any registers that are forced."""

        def force(stage: str, k: int, x: int) -> int:
            keep, toggle = self.forced[stage].of(g, k) if stage in self.forced else (-1, 0)
            return x & keep ^ toggle

        def forced_dot(
            pairs: Sequence[Pair], zeros: tuple[int, int], start: int, bias: int, watch: Watch | None = None
        ) -> Dot:
            return dot(self.spec, pairs, zeros, start, bias, self._multiply, watch, force)

        return forced_dot if self.forced else self.dot

    @cached_property
    def _multiply(self) -> Callable[[int, int], int]:
        # A negative index counts from the end, as two's complement does.
        return operator.mul if (table := product_table(self.spec)) is None else table.item

    def reference(self, plan: Plan, call: Call) -> Sums:
        gather, meetings, dots = call.gather, call.gather.meetings(), []
        a, b = (
            integers(self.spec, x.tensor, side).ravel().tolist()
            for x, side in zip((call.a, plan.b), SIDES, strict=True)
        )
        given = gather.of_rows(call.a.zero), gather.of_columns(plan.b.zero), call.start, call.bias
        by_output = [np.broadcast_to(x, gather.shape) for x in given]
        for at in np.ndindex(gather.shape):
            a_zero, b_zero, start, bias = (int(x[at]) for x in by_output)
            pairs = [x and (a_zero if x.a == PADDING else a[x.a], b[x.b]) for x in meetings(at)]
            dots.append(self._dot_of(sum(at[:1]))(pairs, (a_zero, b_zero), start, bias))
        overflows = sum((one.overflows for one in dots), Counter())
        columns = np.array([(d.register, d.output_bias, d.overflows.total()) for d in dots], np.int64).reshape(-1, 3)
        registers, output_bias, overflow_map = (column.reshape(gather.shape) for column in columns.T)
        observed_bits = max((one.bits_needed for one in dots), default=1)
        return Sums(registers, output_bias, {x: overflows[x] for x in self.stages}, observed_bits, overflow_map)

    def operand(self, x: QTensor, side: Side, name: str, k_axes: tuple[int, ...]) -> Operand:
        scale, zero = x.spread(x.scale), x.spread(x.zero_point)
        if scale.size * zero.size != 1 and any(scale.shape[axis] > 1 or zero.shape[axis] > 1 for axis in k_axes):
            raise OperandError(
                f"the scales of {name} change along the axes that are summed, so they cannot leave an integer sum; "
                f"quantize it per tensor, or per channel with axis={k_axes[0]}, or set its granularity in the spec"
            )
        if x.stored.size == 0:  # It has no blocks, and so no scales.
            return Operand(x, np.ones((1,) * x.ndim), np.zeros((1,) * x.ndim, np.int64))
        return Operand(x, scale, zero)

    def start(self, c: ArrayLike) -> Array:
        return in_register(c, "c", self.spec.accumulator.bits, self.spec.fraction_bits.accumulator, "accumulator")

    @property
    def folds_zero_points(self) -> bool:
        return self.spec.zero_points is ZeroPoints.FOLD

    def nonzero(self, x: QTensor, side: Side) -> Array:
        return np.asarray(integers(self.spec, x, side) != (0 if self.folds_zero_points else x.spread(x.zero_point)))

    @property
    def takes_bias(self) -> bool:
        return True

    @property
    def bias_fraction_bits(self) -> int:
        return self.spec.fraction_bits.bias

    def quantized_bias(self, steps: Array) -> Array:
        """Round to the bias register's unit, ties to even. The register's own limit applies as it is loaded."""
        units = np.rint(np.ldexp(steps, self.spec.fraction_bits.bias))
        return np.asarray(np.clip(units, -(2.0**63), np.nextafter(2.0**63, 0)), np.int64)

    def loaded_bias(self, plan: Plan, call: Call) -> Array:
        work = LaidOutCall.of(plan, call)
        return work.outputs(work.bias.astype(np.int64))

    def bias_misfit(self, bias: Array) -> str | None:
        spec = self.spec
        is_preloaded = spec.bias.position is BiasPosition.FIRST and spec.accumulator.bits < spec.bias.bits
        bits, register = (spec.accumulator.bits, "accumulator") if is_preloaded else (spec.bias.bits, "bias register")
        least, most = signed_range(bits)
        if not (count := np.count_nonzero((bias < least) | (bias > most))):
            return None
        needed = signed_width(bias.min(), bias.max())
        return f"{count} of {bias.size} biases do not fit the {bits}-bit {register} (they need {needed} bits)"

    def proven_bits(self, plan: Plan, call: Call) -> int | None:
        spec, gather, b = self.spec, call.gather, plan.b
        sums = plan.kept(
            ColumnSums, lambda: ColumnSums.of(spec, integers(spec, b.tensor, "weights"), b.zero, plan.b_axes)
        )
        columns = ColumnSums(*map(gather.of_columns, sums[:3]), sums.depth)  # type: ignore[call-arg,arg-type]
        return proven_bits(spec, columns, gather.of_rows(call.a.zero), call.start, call.bias)

    def layer_proven_bits(
        self, b: QTensor | None, window: Window | None, depth: int, zero_points: Sequence[int | None], bias: Array
    ) -> int | None:
        spec = self.spec
        formats = span_of(spec.inputs.number_format), span_of(spec.weights.number_format)
        a_zeros, b_zeros = (
            np.array([fmt.low, fmt.high] if zero is None else [zero])
            for fmt, zero in zip(formats, zero_points, strict=True)
        )
        if b is None:
            columns = ColumnSums.worst(spec, b_zeros, depth)
        else:
            columns = ColumnSums.of(spec, integers(spec, b, "weights"), b.zero_point, k_axes(window, b.ndim)[1])
        bias = bias if window is None else bias.reshape(-1, 1, 1, 1)
        return max(proven_bits(spec, columns, zero, NOTHING, bias) for zero in a_zeros)

    @property
    def adds_exact_products(self) -> bool:
        spec = self.spec
        return type(self) is IntegerDatapath and not spec.product.multiplier and len(set(spec.fraction_bits[:4])) == 1

    def walks(self, a: QTensor, b: QTensor, start: Array, bias: Array, keys: Array) -> Iterator[Walk]:
        ends = sum_ends(self.spec, np.arange(a.shape[2])).tolist()
        left, right = (
            (integers(self.spec, x, side) - x.zero_point).reshape(a.shape[0], -1).tolist()
            for x, side in zip((a, b), SIDES, strict=True)
        )
        starts, biases = (np.broadcast_to(x.reshape(-1), len(left)).tolist() for x in (start, bias))
        for g, (row, col, first, loaded) in enumerate(zip(left, right, starts, biases, strict=True)):
            yield self._walk(g, list(zip(row, col, strict=True)), first, loaded, ends)

    def _walk(self, g: int, pairs: list[tuple[int, int]], start: int, bias: int, ends: list[int]) -> Walk:
        spec = self.spec
        writes: dict[str, list[tuple[int, int]]] = {stage: [] for stage in self.stages}
        end = self._dot_of(g)(pairs, (0, 0), start, bias, lambda stage, *write: writes[stage].append(write)).register
        queues = {stage: iter(found) for stage, found in writes.items()}
        first, steps, tree = next(queues["accumulator"])[1], [], 0
        for k, (pair, ends_here) in enumerate(zip(pairs, ends, strict=True)):
            steps.append(step := Mac(k, *pair, 0))
            written = ["product"] + ["partial"] * (ends_here != CONTINUES and spec.partial.bits is not None)
            for stage in written + ["accumulator"] * (ends_here == ENDS_PARTIAL):
                wanted, held = next(queues[stage])
                setattr(step, stage, held)
                step.overflows += [stage] * (wanted != held)
            tree += int(step.product or 0)
            step.tree, tree = tree if spec.tree.size > 1 else None, tree * (ends_here == CONTINUES)
        return Walk(first, steps, end)

    def wire_widths(self, steps: Sequence[Mac]) -> dict[str, int]:
        """An operand grows where its zero point is subtracted."""
        spec = self.spec
        widths = {}
        for name, port in (("a", spec.inputs), ("b", spec.weights)):
            span, seen = span_of(port.number_format), [getattr(step, name) for step in steps]
            low, high = min(span.low, *seen), max(span.high, *seen)
            widths[name] = max((~low).bit_length(), high.bit_length()) + 1 if low < 0 else high.bit_length()
        most = max(abs(int(step.product or 0)) for step in steps)
        product = spec.product.bits or max(widths["a"] + widths["b"] - spec.product.drop_bits, most.bit_length() + 1)
        tree = product + math.ceil(math.log2(spec.tree.size))
        return widths | {
            "product": product,
            "tree": tree,
            "partial": spec.partial.bits or 0,
            "accumulator": spec.accumulator.bits,
        }
