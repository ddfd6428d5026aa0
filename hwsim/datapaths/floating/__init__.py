"""The float datapath, defined on real numbers: float registers, fused units, block scales and wide fixed point."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array, locate
from hwsim.arith.random import GivenKeys, Keyed
from hwsim.datapaths.floating.operands import FloatOperand, split_scales
from hwsim.datapaths.floating.result import FloatResult, exact_start, nearest_start
from hwsim.datapaths.floating.slow import STAGES, FloatReference
from hwsim.datapaths.gather import Window
from hwsim.datapaths.interface import Datapath, Walk, datapath_of
from hwsim.datapaths.operands import Operand, Side, group_size
from hwsim.datapaths.plan import NO_SHORT_CUTS, NOTHING, Call, Plan, ShortCuts
from hwsim.datapaths.result import Result, Sums
from hwsim.errors import OperandError, warn
from hwsim.formats import QTensor
from hwsim.spec import Spec
from hwsim.spec.sections import BiasPosition
from hwsim.spec.stages import exact_width


def preloaded(spec: Spec, call: Call) -> tuple[Array, Array]:
    """Where the accumulators start, and where that saturated. A bias is rounded to them, and takes c's place."""
    if call.start is not NOTHING or not (call.bias.any() or np.signbit(call.bias).any()):
        return call.start.astype(np.float64), np.zeros((), bool)
    return nearest_start(spec, call.bias)


class FloatPlan(Plan):
    def __call__(
        self,
        a: QTensor,
        start: Array = NOTHING,
        bias: Array = NOTHING,
        noise: Keyed | None = None,
        short_cuts: ShortCuts = NO_SHORT_CUTS,
    ) -> Result:
        result = super().__call__(a, start, bias, noise, short_cuts)
        if getattr(result.spec.registers.accumulator.format, "nan_codes", None) is None and result.nans:
            where = locate(np.isnan(result.held), result.held, "output").partition(" =")[0]
            raise OperandError(f"an infinity or a NaN reached {where}, and the accumulator has no NaN")
        return result

    def run(self, call: Call) -> Sums:
        spec, channels, block = self.datapath.spec, self.weights.shape[1:2], call.a.block or 1
        if self.window is not None and self.groups > 1 and channels[0] > 1 and channels[0] % block:
            raise OperandError(f"the images' blocks of {block} channels do not divide a group's {channels[0]}")
        start, is_clipped = preloaded(spec, call)
        sums = super().run(replace(call, start=start, bias=NOTHING))
        if is_clipped.any():
            overflows = sums.overflows | {"bias": int(np.broadcast_to(is_clipped, call.gather.shape).sum())}
            counts = None if sums.overflow_map is None else sums.overflow_map + is_clipped
            sums = sums._replace(overflows=overflows, overflow_map=counts)
        return sums if spec.accumulator.format is None else sums._replace(observed_bits=None)


class FloatDatapath(Datapath):
    dtype = np.dtype(np.float64)
    stages: ClassVar[tuple[str, ...]] = STAGES
    counters: ClassVar[tuple[str, ...]] = ("underflows", "nans")
    result_type = FloatResult
    plan_type = FloatPlan
    most_traced_products = 500_000

    def reference(self, plan: Plan, call: Call) -> Sums:
        return FloatReference.of(plan).sums(call)

    def operand(self, x: QTensor, side: Side, name: str, k_axes: tuple[int, ...]) -> Operand:
        return split_scales(x, getattr(self.spec, side), name, k_axes)

    def start(self, c: ArrayLike) -> Array:
        return exact_start(self.spec, c)

    def adapted(self, x: QTensor, side: Side, k_axes: tuple[int, ...]) -> Datapath:
        """A float datapath takes an operand's group scales as they come, so the spec follows the operand."""
        if x.scale.size * x.zero_point.size <= 1 or x.ndim <= max(*k_axes, 0) or getattr(self.spec, side).block_size:
            return self
        if (size := group_size(x, tuple(max(axis, -x.ndim) for axis in k_axes))) is None:
            return self
        return datapath_of(self.spec.updated({f"{side}.granularity": max(size, 2), "inputs.dynamic": True}))

    def nonzero(self, x: QTensor, side: Side) -> Array:
        numbers = FloatOperand(x, getattr(self.spec, side), None).numbers()
        if not np.isfinite(numbers).all():
            warn(f"the {side} hold an infinity or a NaN, which a skipped zero turns into NaN, as on a dense array")
        return np.asarray(numbers != 0)

    @property
    def takes_bias(self) -> bool:
        return self.spec.bias.position is BiasPosition.FIRST

    def quantized_bias(self, steps: Array) -> Array:
        """The bias stays in float64, and is rounded to the accumulator only as that is loaded."""
        return steps

    def loaded_bias(self, plan: Plan, call: Call) -> Array | None:
        return None if call.bias is NOTHING else nearest_start(self.spec, call.bias)[0]

    def bias_misfit(self, bias: Array) -> str | None:
        count = np.count_nonzero(nearest_start(self.spec, bias.astype(np.float64))[1] & (bias != 0))
        return (
            f"{count} of {bias.size} biases do not fit the {self.spec.accumulator_name} accumulator" if count else None
        )

    def proven_bits(self, plan: Plan, call: Call) -> int | None:
        return self.layer_proven_bits(None, None, call.gather.gemm.k, (), preloaded(self.spec, call)[0])

    def layer_proven_bits(
        self, b: QTensor | None, window: Window | None, depth: int, zero_points: Sequence[int | None], bias: Array
    ) -> int | None:
        """Only a fixed-point accumulator has a proven width, which follows from the formats alone."""
        spec = self.spec
        if spec.registers.accumulator.format is not None:
            return None
        (bits, exact_point), point = exact_width(spec, depth), spec.fraction_bits.accumulator
        most = Fraction(2) ** (bits - 1 - exact_point) + Fraction(float(np.abs(bias).max(initial=0)))
        return 1 + max(math.ceil(most * Fraction(2) ** point) + depth * (point < exact_point) - 1, 0).bit_length()

    def walks(self, a: QTensor, b: QTensor, start: Array, bias: Array, keys: Array) -> Iterator[Walk]:
        plan = self.plan(b, None)
        start, bias, keys = (x if x is NOTHING else x.reshape(-1, 1, 1) for x in (start, bias, keys))
        call = plan.call(a, start, bias, GivenKeys(keys))
        return FloatReference.of(plan).walks(replace(call, start=preloaded(self.spec, call)[0]))
