"""The datapath of a user's own PE. Operands, zero points and the bias are as on its formats' built-in datapath."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from hwsim.arith.arrays import Array, bit_patterns
from hwsim.arith.buffers import largest_magnitude
from hwsim.arith.modes import Overflow
from hwsim.arith.random import Keyed
from hwsim.datapaths.custom.steps import CodeDatapath, output_code, reference_steps
from hwsim.datapaths.floating import FloatDatapath, FloatPlan, preloaded
from hwsim.datapaths.floating.operands import FloatOperand
from hwsim.datapaths.floating.result import FloatResult, accumulator_codes, nearest_start
from hwsim.datapaths.gather import PADDING, Window
from hwsim.datapaths.integer import IntegerDatapath
from hwsim.datapaths.integer.operands import LaidOutCall, integers
from hwsim.datapaths.interface import Mac, Walk, datapath_of
from hwsim.datapaths.operands import Side
from hwsim.datapaths.plan import NO_SHORT_CUTS, NOTHING, Call, Plan, ShortCuts
from hwsim.datapaths.result import Result, Sums
from hwsim.errors import OperandError
from hwsim.formats import QTensor
from hwsim.reference.dot import Pair, dot
from hwsim.reference.pe import PeStep
from hwsim.reference.reals import real
from hwsim.reference.rounding import fit
from hwsim.spec import analog
from hwsim.spec.sections import BiasPosition
from hwsim.spec.stages import MAX_DEPTH_BITS

_ONE_TREE = {"tree.size": 1 << MAX_DEPTH_BITS}


def _sign_extended(codes: Array, bits: int) -> Array:
    extended = np.asarray(codes << 64 - bits)
    extended >>= 64 - bits
    return extended


class PeResult(Result):
    """What happens inside the PE cannot be seen, so `overflows` is None and `inexact` takes its place."""

    @property
    def overflows(self) -> None:  # type: ignore[override]
        return None

    def overflow_map(self) -> Array:
        raise OperandError(f"overflows inside the PE {self.spec.pe.name} cannot be seen; see `inexact`")


class FloatPeResult(PeResult, FloatResult):
    @property
    def underflows(self) -> None:  # type: ignore[override]
        return None

    @property
    def codes(self) -> Array:
        """The PE's own, with any NaN's sign and payload."""
        assert self.sums.codes is not None
        return np.array(self.sums.codes, order="C")


class PePlan(Plan):
    datapath: "PeDatapath"

    def __call__(
        self,
        a: QTensor,
        start: Array = NOTHING,
        bias: Array = NOTHING,
        noise: Keyed | None = None,
        short_cuts: ShortCuts = NO_SHORT_CUTS,
    ) -> Result:
        result = super().__call__(a, start, bias, noise, short_cuts)
        result.count_inexact = partial(self._count_inexact, result.held, a, start, bias)
        return result

    def _count_inexact(self, held: Array, a: QTensor, start: Array, bias: Array) -> int:
        return int(np.count_nonzero(self.datapath.differences(self, held, a, start, bias)))

    def twin(self, changes: dict[str, Any]) -> Plan:
        """The same weights on the sound, built-in datapath, with these changes to the spec."""

        def made() -> Plan:
            spec = self.datapath.spec.without_faults.updated({"pe.model": None, "pe.verilog": None} | changes)
            return datapath_of(spec).plan(self.given, self.isa, self.layer, self.window, self.groups)

        return self.kept(tuple(changes.items()), made)


class FloatPePlan(PePlan, FloatPlan):
    pass


class PeDatapath(CodeDatapath):
    """What the two kinds share."""

    stages: ClassVar[tuple[str, ...]] = ("bias",)
    sees_overflows = False
    unread = analog.SECTIONS
    widths: ClassVar[tuple[str, ...]] = ()
    most_traced_products = 100_000

    @abstractmethod
    def differences(self, plan: PePlan, held: Array, a: QTensor, start: Array, bias: Array) -> Array:
        """Where the accumulators differ from exact arithmetic, rounded once."""

    @abstractmethod
    def register_of(self, code: int) -> Any:
        """An accumulator's code, as a trace shows it."""

    @abstractmethod
    def operand_numbers(self, x: QTensor, side: Side) -> Array:
        """An operand, as a trace shows it."""

    def loaded(self, call: Call) -> Call:
        """The call as kernels get it."""
        return call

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
        ends = self.reference(plan, call).registers
        firsts = np.broadcast_to(self.starts(plan, call)[0], ends.shape)
        left, right = self.operand_numbers(a, "inputs")[:, 0], self.operand_numbers(b, "weights")[..., 0]
        for at, steps, last_slots in reference_steps(plan, call):
            pairs = zip(left[at[0]].tolist(), right[at[0]].tolist(), strict=True)
            macs = [Mac(k, *pair, None) for k, pair in enumerate(pairs)]
            codes: list[int] = []
            output_code(self.spec, steps, firsts.item(at), codes)
            for slot, code in zip(last_slots, codes, strict=True):
                macs[slot].accumulator = self.register_of(code)
            yield Walk(self.register_of(firsts.item(at)), macs, ends.item(at))

    @property
    def summary(self) -> list[str]:
        array, operands, accumulator, _ = super().summary
        return [array, f"{operands} by the PE {self.spec.pe.name}", accumulator]


class IntegerPeDatapath(PeDatapath, IntegerDatapath):
    counters = ("inexact", "outputs")
    result_type = PeResult
    plan_type = PePlan

    def differences(self, plan: PePlan, held: Array, a: QTensor, start: Array, bias: Array) -> Array:
        """With one tree over all of k, a coarser accumulator rounds only once, and only a final sum can overflow."""
        point = self.spec.fraction_bits.accumulator
        twin = plan.twin(_ONE_TREE | {"accumulator.bits": 64, "accumulator.fraction_bits": point, "bias.bits": 64})
        exact = twin(a, start, bias)
        return np.asarray((exact.held != held) | (exact.overflow_map() > 0 if exact.overflows else False))

    def _written(self, x: Array) -> tuple[Array, Array]:
        """x in the accumulator, by `accumulator.overflow`, and where it did not fit."""
        bits, half = self.spec.accumulator.bits, 1 << self.spec.accumulator.bits - 1
        if self.spec.accumulator.overflow is not Overflow.WRAP:
            held = np.clip(x, -half, half - 1)
        else:
            held = (x + half) % (2 * half) - half if x.dtype == object else _sign_extended(x, bits)
        return np.asarray(held).astype(np.int64), np.asarray(held != x)

    def starts(self, plan: Plan, call: Call) -> tuple[Array, Any]:
        work = LaidOutCall.of(plan, call)
        first, is_lost = self._written(work.outputs(work.first).astype(np.int64))
        return first, (work, is_lost)

    def sums_of(self, codes: Array, loading: Any) -> Sums:
        work, is_lost = loading
        bits, last = self.spec.accumulator.bits, work.outputs(work.last)
        registers, events = _sign_extended(codes, bits), is_lost + work.outputs(work.bias_overflows)
        if last.any():
            fits = max(1 << bits - 1, largest_magnitude(last)) < 1 << 62
            registers, is_lost = self._written(np.asarray(np.add(registers, last, dtype=np.int64 if fits else object)))
            events = events + is_lost
        count = int(np.broadcast_to(events, codes.shape).sum()) if events.any() else 0
        return Sums(registers, work.outputs(work.output_bias), {"bias": count}, None, None)

    def reference(self, plan: Plan, call: Call) -> Sums:
        spec, gather, meetings, outputs = self.spec, call.gather, call.gather.meetings(), []
        a = integers(spec, call.a.tensor, "inputs").ravel().tolist()
        b = integers(spec, plan.b.tensor, "weights").ravel().tolist()
        given = gather.of_rows(call.a.zero), gather.of_columns(plan.b.zero), call.start, call.bias
        by_output = [np.broadcast_to(x, gather.shape) for x in given]
        for at, steps, _ in reference_steps(plan, call):
            a_zero, b_zero, start, bias = (int(x[at]) for x in by_output)
            pairs = [x and (a_zero if x.a == PADDING else a[x.a], b[x.b]) for x in meetings(at)]
            outputs.append(self._output(steps, pairs, (a_zero, b_zero), start, bias))
        registers, output_bias, events = (x.reshape(gather.shape) for x in np.array(outputs, np.int64).reshape(-1, 3).T)
        return Sums(registers, output_bias, {"bias": int(events.sum())}, None, None)

    def _output(
        self, steps: list[PeStep], pairs: Sequence[Pair], zero_points: tuple[int, int], start: int, bias: int
    ) -> tuple[int, int, int]:
        """One register, its bias for the output stage, and the overflows outside the PE."""
        spec, bits = self.spec, self.spec.accumulator.bits
        writes: dict[str, list[tuple[int, int]]] = defaultdict(list)
        # With products of zero, the built-in reference does just what happens around the PE.
        around = dot(spec, pairs, zero_points, start, bias, lambda a, b: 0, lambda stage, *x: writes[stage].append(x))
        (_, held_bias), (_, first) = writes["bias"][0], writes["accumulator"][0]
        total = fit(output_code(spec, steps, first), bits, Overflow.WRAP)
        total += held_bias if spec.bias.position is BiasPosition.LAST else 0
        register = fit(total, bits, spec.accumulator.overflow)
        outside = [*writes["bias"], writes["accumulator"][0], (total, register)]
        return register, around.output_bias, sum(wanted != held for wanted, held in outside)

    def register_of(self, code: int) -> int:
        return fit(code, self.spec.accumulator.bits, Overflow.WRAP)

    def operand_numbers(self, x: QTensor, side: Side) -> Array:
        return integers(self.spec, x, side)


class FloatPeDatapath(PeDatapath, FloatDatapath):
    counters = ("inexact", "outputs", "nans")
    result_type = FloatPeResult
    plan_type = FloatPePlan

    def differences(self, plan: PePlan, held: Array, a: QTensor, start: Array, bias: Array) -> Array:
        """All NaNs are equal, and so are both zeros."""
        call = self.loaded(plan.call(a, start, bias))
        sums = plan.twin({"tree.size": 1, "accumulator.format": "exact"}).run(call)
        exact = FloatResult(self, sums, plan.scales(call), call.gather.gemm, False, lambda: None, lambda: sums)
        is_number = ~np.isnan(exact.held)
        rounded, is_outside = self._rounded(np.where(is_number, exact.rounded_to_odd, 0))
        if not is_number.all():  # An exact register has no infinity, so a float one tells those from NaNs.
            floats = plan.twin(_ONE_TREE | {"accumulator.format": "fp32"}).run(call).registers
            rounded = np.where(is_number, rounded, floats)
        return np.asarray(is_outside | ((rounded != held) & ~(np.isnan(rounded) & np.isnan(held))))

    def _rounded(self, x: Array) -> tuple[Array, Array]:
        """The accumulator's nearest values, and where x is past a range that does not end in infinity."""
        fmt = self.spec.registers.accumulator.format
        if fmt is None or None in fmt.infinity_codes:
            return nearest_start(self.spec, x)
        return fmt.decode(fmt.encode(x, saturate=False)), np.zeros((), bool)

    def loaded(self, call: Call) -> Call:
        return replace(call, start=preloaded(self.spec, call)[0], bias=NOTHING)

    def starts(self, plan: Plan, call: Call) -> tuple[Array, Any]:
        register = self.spec.registers.accumulator
        if call.start.dtype == np.int64:  # A sum goes on from its codes after a fault.
            return call.start, None
        if register.format is not None:
            return accumulator_codes(self.spec, call.start).astype(np.int64), None
        return np.asarray(np.ldexp(call.start, register.fraction_bits)).astype(np.int64), None

    def sums_of(self, codes: Array, loading: Any) -> Sums:
        register, remainders = self.spec.registers.accumulator, None
        patterns = bit_patterns(codes, self.spec.accumulator.bits)
        if register.format is not None:
            values = register.format.decode(patterns)
        else:  # A float64 holds each half of the register, and their sum's error.
            steps, point = _sign_extended(codes, self.spec.accumulator.bits), register.fraction_bits
            high, low = np.ldexp(steps >> 32, 32 - point), np.ldexp(steps & 0xFFFFFFFF, -point)
            values = high + low
            remainders = np.asarray(low - (values - high))
        no_bias = np.zeros((1,) * codes.ndim)
        return Sums(np.asarray(values, np.float64), no_bias, {"bias": 0}, None, None, 0, remainders, codes=patterns)

    def reference(self, plan: Plan, call: Call) -> Sums:
        firsts = np.broadcast_to(self.starts(plan, call)[0], call.gather.shape)
        codes = [output_code(self.spec, steps, firsts.item(at)) for at, steps, _ in reference_steps(plan, call)]
        return self.sums_of(np.array(codes, np.uint64).view(np.int64).reshape(firsts.shape), None)

    def register_of(self, code: int) -> Any:
        return real(self.sums_of(np.array([fit(code, 64, Overflow.WRAP)]), None).registers.item())

    def operand_numbers(self, x: QTensor, side: Side) -> Array:
        return FloatOperand(x, getattr(self.spec, side), None).numbers()
