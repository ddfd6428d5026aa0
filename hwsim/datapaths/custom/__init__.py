"""The datapath of a user's own PE. Operands, zero points and the bias are as on its formats' built-in datapath."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Overflow
from hwsim.arith.random import Keyed
from hwsim.datapaths.custom.steps import CodeDatapath, reference_steps
from hwsim.datapaths.floating import FloatDatapath, FloatPlan, preloaded
from hwsim.datapaths.floating.operands import FloatOperand
from hwsim.datapaths.floating.result import FloatResult, accumulator_codes, nearest_start
from hwsim.datapaths.gather import PADDING, Window
from hwsim.datapaths.integer import IntegerDatapath
from hwsim.datapaths.integer.operands import LaidOutCall, integers
from hwsim.datapaths.interface import Mac, Walk, datapath_of
from hwsim.datapaths.operands import SIDES
from hwsim.datapaths.plan import NOTHING, Call, Plan
from hwsim.datapaths.result import Result, Sums
from hwsim.datapaths.timing import NO_SAVINGS, Gemm, Savings, Sizes, Tiling
from hwsim.errors import OperandError
from hwsim.formats import QTensor
from hwsim.reference.dot import dot
from hwsim.reference.reals import real
from hwsim.reference.rounding import fit
from hwsim.spec import analog
from hwsim.spec.sections import BiasPosition, Timing


class PeResult(Result):
    """What happens inside the PE cannot be seen, so `overflows` is None and `inexact` takes its place."""

    @property
    def overflows(self) -> None:  # type: ignore[override]
        return None

    def overflow_map(self) -> Array:
        raise OperandError(f"overflows inside the PE {self.spec.pe.name} cannot be seen; see `inexact`")


class FloatPeResult(PeResult, FloatResult):
    @property
    def codes(self) -> Array:
        """The PE's own, with any NaN's sign and payload."""
        assert self.sums.codes is not None
        return self.sums.codes.astype(super().codes.dtype)


class PePlan(Plan):
    def __call__(self, a: QTensor, start: Array = NOTHING, bias: Array = NOTHING, noise: Keyed | None = None) -> Result:
        result = super().__call__(a, start, bias, noise)
        result.count_inexact = partial(self._count_inexact, result.held, a, start, bias)
        return result

    def _count_inexact(self, held: Array, *given: Any) -> int:
        datapath, where = self.datapath, (self.weights, self.isa, self.layer, self.window, self.groups)
        assert isinstance(datapath, PeDatapath)
        exact = datapath.exact_sums(self.kept("exact", lambda: datapath_of(datapath.exact_twin).plan(*where)), *given)
        return int(np.count_nonzero((exact != held) & ((exact == exact) | (held == held))))


class FloatPePlan(PePlan, FloatPlan):
    pass


class PeDatapath(CodeDatapath):
    """What the two kinds share."""

    stages: ClassVar[tuple[str, ...]] = ("bias",)
    sees_overflows = False
    unread = analog.SECTIONS
    widths: ClassVar[tuple[str, ...]] = ()
    most_traced_products = 100_000

    @cached_property
    def exact_twin(self) -> Any:
        """The spec of the same operands without the PE, and with an accumulator that loses nothing."""
        raise NotImplementedError

    def exact_sums(self, twin: Plan, a: QTensor, start: Array, bias: Array) -> Array:
        """What the accumulators would hold under exact arithmetic."""
        return twin(a, start, bias).held

    def shown(self, code: int) -> Any:
        """An accumulator's code, as a trace shows it."""
        raise NotImplementedError

    def proven_bits(self, plan: Plan, call: Call) -> None:
        """Nothing is known of the PE's sums."""

    def layer_proven_bits(
        self, b: QTensor | None, window: Window | None, depth: int, zero_points: Sequence[int | None], bias: Array
    ) -> None:
        """Nothing is known of the PE's sums."""

    def walks(self, a: QTensor, b: QTensor, start: Array, bias: Array, keys: Array) -> Iterator[Walk]:
        """The accumulator is shown beside a step's last product."""
        plan = self.plan(b, None)
        start, bias = (x if x is NOTHING else x.reshape(-1, 1, 1) for x in (start, bias))
        call = self.loaded(plan.call(a, start, bias))
        firsts, ends = self.starts(plan, call)[0], self.reference(plan, call).registers
        left, right = (
            self.operand_numbers(x, side).reshape(len(ends), -1) for x, side in zip((a, b), SIDES, strict=True)
        )
        for (at, steps, slots), first in zip(
            reference_steps(plan, call), np.broadcast_to(firsts, ends.shape).flat, strict=True
        ):
            codes: list[int] = []
            self.output(steps, int(first) % (1 << self.spec.accumulator.bits), codes)
            macs = [
                Mac(k, *pair, None)
                for k, pair in enumerate(zip(left[at[0]].tolist(), right[at[0]].tolist(), strict=True))
            ]
            for last, code in zip(slots, codes, strict=True):
                macs[last].accumulator = self.shown(code)
            yield Walk(self.shown(int(first)), macs, ends[at].item())

    def loaded(self, call: Call) -> Call:
        """The call as kernels get it."""
        return call

    def operand_numbers(self, x: QTensor, side: Any) -> Array:
        raise NotImplementedError

    def tiling(self, sizes: Sizes) -> Tiling:
        """A trace has cycle numbers only at one product a cycle."""
        if self.spec.pe.products_per_cycle == 1:
            return Tiling(self.spec.array, sizes)
        return Tiling(self.spec.array.model_copy(update={"timing": Timing.UNMODELLED}), sizes)

    def cycles(self, gemm: Gemm, saved: Savings = NO_SAVINGS) -> int | None:
        """A PE that takes several products a cycle shortens k, and a slower one takes several cycles for each."""
        rate = self.spec.pe.products_per_cycle
        cycles = Tiling(self.spec.array, Sizes(gemm.count, gemm.m, math.ceil(gemm.slots / max(rate, 1)), gemm.n)).cycles
        return cycles and math.ceil(cycles / min(rate, 1))

    @property
    def steps_per_mac(self) -> float:
        return 1 / self.spec.pe.products_per_cycle

    @property
    def summary(self) -> list[str]:
        array, operands, accumulator, _ = super().summary
        return [array, f"{operands} by the PE {self.spec.pe.name}", accumulator]


class IntegerPeDatapath(PeDatapath, IntegerDatapath):
    counters = ("inexact", "outputs")
    result_type = PeResult
    plan_type = PePlan

    @cached_property
    def exact_twin(self) -> Any:
        point = self.spec.fraction_bits
        changes = {"accumulator.bits": 64, "accumulator.fraction_bits": point.accumulator}
        # One tree over all of k, so that a coarser accumulator rounds only once.
        size = 1 if point.accumulator >= point.exact_product else 1 << 24
        return self.spec.updated({"pe.model": None, "pe.verilog": None, "tree.size": size, **changes})

    def _written(self, x: Array) -> tuple[Array, Array]:
        """x in the accumulator, by `accumulator.overflow`, and where it did not fit."""
        spare, half = 64 - self.spec.accumulator.bits, 1 << self.spec.accumulator.bits - 1
        held = (x + half) % (2 * half) - half if x.dtype == object else x << spare >> spare
        held = held if self.spec.accumulator.overflow is Overflow.WRAP else np.clip(x, -half, half - 1)
        return np.asarray(held).astype(np.int64), np.asarray(held != x)

    def starts(self, plan: Plan, call: Call) -> tuple[Array, Any]:
        work = LaidOutCall.of(plan, call)
        first, is_lost = self._written(work.outputs(work.first).astype(np.int64))
        return first, (work, is_lost)

    def sums_of(self, codes: Array, loading: Any) -> Sums:
        work, is_lost = loading
        spare = 64 - self.spec.accumulator.bits
        registers, events = codes << spare >> spare, is_lost + work.outputs(work.bias_overflows)
        if work.last.any():
            registers, is_lost = self._written(
                registers.astype(object if spare < 2 else np.int64) + work.outputs(work.last)
            )
            events = events + is_lost
        count = int(np.broadcast_to(events, codes.shape).sum()) if events.any() else 0
        return Sums(registers, work.outputs(work.output_bias), {"bias": count}, None, None)

    def reference(self, plan: Plan, call: Call) -> Sums:
        spec, gather, meetings, rows = self.spec, call.gather, call.gather.meetings(), []
        a, b = (
            integers(spec, x.tensor, side).ravel().tolist() for x, side in zip((call.a, plan.b), SIDES, strict=True)
        )
        given = gather.of_rows(call.a.zero), gather.of_columns(plan.b.zero), call.start, call.bias
        by_output, bits = [np.broadcast_to(x, gather.shape) for x in given], spec.accumulator.bits
        for at, steps, _ in reference_steps(plan, call):
            a_zero, b_zero, start, bias = (int(x[at]) for x in by_output)
            pairs = [x and (a_zero if x.a == PADDING else a[x.a], b[x.b]) for x in meetings(at)]
            # With products of zero, the built-in reference does just what happens before the PE.
            writes: list[tuple[str, int, int]] = []
            empty = dot(spec, pairs, (a_zero, b_zero), start, bias, lambda a, b: 0, lambda *x: writes.append(x))  # noqa: B023
            loads = [write for write in writes if write[0] == "bias"] + [
                next(x for x in writes if x[0] == "accumulator")
            ]
            total = fit(self.output(steps, loads[-1][2] % 2**bits), bits, Overflow.WRAP)
            total += loads[0][2] if spec.bias.position is BiasPosition.LAST else 0
            register = fit(total, bits, spec.accumulator.overflow)
            rows.append((register, empty.output_bias, sum(x != held for _, x, held in loads) + (register != total)))
        registers, output_bias, events = (x.reshape(gather.shape) for x in np.array(rows, np.int64).reshape(-1, 3).T)
        return Sums(registers, output_bias, {"bias": int(events.sum())}, None, None)

    def shown(self, code: int) -> int:
        half = 1 << self.spec.accumulator.bits - 1
        return (code + half) % (2 * half) - half

    def operand_numbers(self, x: QTensor, side: Any) -> Array:
        return integers(self.spec, x, side)


class FloatPeDatapath(PeDatapath, FloatDatapath):
    counters = ("inexact", "outputs", "nans")
    result_type = FloatPeResult
    plan_type = FloatPePlan

    @cached_property
    def exact_twin(self) -> Any:
        return self.spec.updated({"pe.model": None, "pe.verilog": None, "tree.size": 1, "accumulator.format": "exact"})

    def exact_sums(self, twin: Plan, a: QTensor, start: Array, bias: Array) -> Array:
        """The exact sum, rounded once to the accumulator."""
        result = twin(a, start, bias if bias is NOTHING else nearest_start(self.spec, bias)[0])
        assert isinstance(result, FloatResult)
        exact = result.rounded_to_odd
        return np.where(np.isfinite(exact), nearest_start(self.spec, np.where(np.isfinite(exact), exact, 0))[0], exact)

    def loaded(self, call: Call) -> Call:
        return replace(call, start=preloaded(self.spec, call)[0], bias=NOTHING)

    def starts(self, plan: Plan, call: Call) -> tuple[Array, Any]:
        register = self.spec.registers.accumulator
        if register.format is not None:
            return accumulator_codes(self.spec, call.start).astype(np.int64), None
        return np.asarray(np.ldexp(call.start, register.fraction_bits)).astype(np.int64), None

    def sums_of(self, codes: Array, loading: Any) -> Sums:
        register, spare = self.spec.registers.accumulator, 64 - self.spec.accumulator.bits
        patterns, remainders = (codes << spare).view(np.uint64) >> np.uint64(spare), None
        if register.format is not None:
            values = register.format.decode(patterns.astype(np.int64))
        else:  # A float64 holds each half, and their sum's error.
            steps = codes << spare >> spare
            high, low = (
                np.ldexp(steps >> 32, 32 - register.fraction_bits),
                np.ldexp(steps & 0xFFFFFFFF, -register.fraction_bits),
            )
            values = high + low
            remainders = np.asarray(low - (values - high))
        none = np.zeros((1,) * codes.ndim)
        return Sums(np.asarray(values, np.float64), none, {"bias": 0}, None, None, 0, remainders, codes=patterns)

    def reference(self, plan: Plan, call: Call) -> Sums:
        shape, modulus = call.gather.shape, 1 << self.spec.accumulator.bits
        firsts = np.broadcast_to(self.starts(plan, call)[0], shape)
        codes = [self.output(steps, int(firsts[at]) % modulus) for at, steps, _ in reference_steps(plan, call)]
        return self.sums_of(np.array(codes, np.uint64).view(np.int64).reshape(shape), None)

    def shown(self, code: int) -> Any:
        return real(self.sums_of(np.array([code % (1 << 64)], np.uint64).view(np.int64), None).registers.item())

    def operand_numbers(self, x: QTensor, side: Any) -> Array:
        return FloatOperand(x, getattr(self.spec, side), None).numbers()
