"""Digital datapaths with faults. A product runs on the sound kernels, and then the outputs that faults reach again."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from hwsim.arith.arrays import Array, with_axes
from hwsim.arith.random import Keyed, Noise, stream_key
from hwsim.arith.rounding import shift_to_even
from hwsim.datapaths.custom import FloatPeDatapath, FloatPePlan, IntegerPeDatapath, PePlan
from hwsim.datapaths.faults import memory, plain
from hwsim.datapaths.faults.dense import DenseProduct, in_pieces
from hwsim.datapaths.faults.hits import FaultMap, Part
from hwsim.datapaths.floating import FloatDatapath, FloatPlan, preloaded
from hwsim.datapaths.gather import Window, convolution_taps
from hwsim.datapaths.integer import IntegerDatapath
from hwsim.datapaths.integer.operands import LaidOutCall, integers
from hwsim.datapaths.interface import Datapath, Walk
from hwsim.datapaths.operands import Side
from hwsim.datapaths.plan import NOTHING, Call, Latest, Plan, ShortCuts
from hwsim.datapaths.result import Sums
from hwsim.datapaths.timing import Sizes
from hwsim.errors import OperandError
from hwsim.formats import QTensor
from hwsim.spec.faults import Fault, Site


def as_loaded(plan: Plan, call: Call) -> Call:
    """The call as kernels get it: a float datapath's bias has become its start."""
    is_float = isinstance(plan, FloatPlan)
    return replace(call, start=preloaded(plan.datapath.spec, call)[0], bias=NOTHING) if is_float else call


def fault_map(plan: Plan, call: Call, faults: list[Fault]) -> FaultMap:
    gemm, blocks = call.gather.gemm, [x.block for x in (call.a, plan.b) if x.block]
    if blocks and max(blocks) % min(blocks):
        raise OperandError(
            f"faults in PEs need one operand's blocks to divide the other's, not {blocks[0]} and {blocks[1]}"
        )
    tiling = plan.datapath.tiling(Sizes(gemm.count, gemm.m, gemm.slots, gemm.n))
    return FaultMap(plan.datapath.spec, faults, tiling, min(blocks, default=None))


def recomputed(
    plan: Plan, call: Call, faults: FaultMap, part: Part, sound: Array, kept: dict[int, plain.PlainPart]
) -> Iterator[tuple[Part, Sums]]:
    """A part's sums, in pieces. `sound` has all the accumulators without faults, as (G, M, N)."""
    is_alike = all(len(masks.keep) == 1 for masks in part.forced.values()) and len(part.m) == 1 and part.forced
    if plan.isa and is_alike and plain.takes(plan.datapath):
        work = LaidOutCall.of(plan, call)
        if id(part) not in kept:
            kept[id(part)] = plain.PlainPart(plan, work, part)
        if (registers := kept[id(part)].sums(plan.isa, work, sound)) is not None:
            yield kept[id(part)].part, Sums(registers, NOTHING, {}, None, None)
            return
    for piece in in_pieces(part, faults.sizes.k):
        yield piece, DenseProduct.of(plan, call, faults, piece).sums()


def with_faults(plan: Plan, call: Call, sums: Sums, faults: FaultMap, kept: dict[int, plain.PlainPart]) -> Sums:
    """The sound sums, changed in place where that is possible. Their counts of overflows and bits stay."""
    gather, fields = call.gather, dict[str, Array]()
    if not all(faults.sizes):
        return sums

    def whole(name: str, dtype: np.dtype) -> Array:
        """One of the sums' arrays as (G, M, N), in a type that also holds `dtype`."""
        if (x := fields.get(name)) is None:
            x = gather.terms(np.zeros(gather.shape) if getattr(sums, name) is None else getattr(sums, name))
            x = np.broadcast_to(x, gather.sizes).copy() if x.shape != gather.sizes or not _may_be_written(x) else x
        fields[name] = x.astype(np.result_type(x, dtype), copy=False)
        return fields[name]

    keys = _row_keys(plan, call, faults)
    for part in faults.parts(keys) if plan.isa else faults.reference_parts(keys):
        own = kept if any(part is lasting for lasting in faults.alike) else {}
        for piece, found in recomputed(plan, call, faults, part, whole("registers", sums.registers.dtype), own):
            for name in ("registers", "remainders", "codes"):
                if (x := getattr(found, name)) is not None and (name != "codes" or sums.codes is not None):
                    if x.shape == gather.sizes and len(piece.m) == 1:
                        fields[name] = x
                    else:
                        plain.put(whole(name, x.dtype), piece, x)
                elif name == "remainders" and sums.remainders is not None:
                    plain.put(whole(name, sums.remainders.dtype), piece, NOTHING)
    changed: dict[str, Any] = {name: gather.outputs(x) for name, x in fields.items()}
    return sums._replace(**changed)


def _may_be_written(x: Array) -> bool:
    """`Gather.terms` gives a read-only view, even of an array that has every element once."""
    if all(x.strides) and isinstance(x.base, np.ndarray) and x.base.flags.writeable:
        x.flags.writeable = True
    return bool(x.flags.writeable)


def _row_keys(plan: Plan, call: Call, faults: FaultMap) -> Array | None:
    """The key of each (g, m)'s random flips is that of its first output."""
    if all(fault.rate is None for fault in faults.faults):
        return None
    gather, noise = call.gather, call.noise or plan.datapath.noise(0)
    return np.broadcast_to(gather.terms(noise.keys(gather.shape)), gather.sizes)[..., 0]


class FaultyPlan(Plan):
    """`weights` are what the array gets. Zero points are folded with those that the compiler knew."""

    def __init__(
        self, datapath: Datapath, b: QTensor, isa: str | None, layer: str, window: Window | None, groups: int
    ) -> None:
        super().__init__(datapath, b, isa, layer, window, groups)  # It checks the operand.
        spec = datapath.spec
        key = np.array([stream_key(spec.seed, layer, Site.WEIGHT_MEMORY)], np.uint64)
        read = memory.read(spec, Site.WEIGHT_MEMORY, b, spec.weights.number_format, key, isa is not None)
        self.weights, self._known = self._pruned(read), self._pruned(b)
        self.b = self._operand(self.weights, "weights", "b", self.b_axes)
        self._has_errors = read is not b
        self._faults = [fault for fault in spec.fault_list if not fault.site.is_memory]
        self._maps: Latest[tuple[FaultMap, dict[int, plain.PlainPart]]] = Latest()

    def _pruned(self, b: QTensor) -> QTensor:
        """The weights of a bypassed PE count as the multiplier's zero."""
        spec, protection = self.datapath.spec, self.datapath.spec.protection
        if not protection.bypass:
            return b
        k: Array
        n: Array
        if self.window is not None:
            taps, k = convolution_taps(spec.convolution, *b.shape[1:]), np.zeros(b.shape[1:], int)
            k[taps.channel, taps.row, taps.col] = taps.slot
            n = (np.arange(b.shape[0]) % (b.shape[0] // self.groups)).reshape(-1, 1, 1, 1)
        elif b.ndim > 1:
            k, n = np.arange(b.shape[-2])[:, None], np.arange(b.shape[-1])
        else:
            k, n = np.arange(b.shape[0]), NOTHING
        edges, is_bypassed = self.datapath.tiling(Sizes(1, 1, 1, 1)).edges, np.zeros(b.shape, bool)
        for row, col in protection.bypassed:
            is_bypassed |= (k % edges["k"] * spec.array.rows // edges["k"] == row) & (
                n % edges["n"] == protection.live_column(col)
            )
        zero = memory.zero_of(
            QTensor.from_storage(b.stored, b.format, 1.0, 0) if self.datapath.folds_zero_points else b
        )
        return memory.holding(b, np.where(is_bypassed, zero.astype(b.stored.dtype), b.stored), b.format)

    def call(self, a: QTensor, start: Array = NOTHING, bias: Array = NOTHING, noise: Keyed | None = None) -> Call:
        call = super().call(a, start, bias, noise)
        if not (self._has_errors and self.datapath.folds_zero_points and call.a.zero.any()):
            return call
        # The kernels fold with the weights that they have, so the bias takes that back out.
        spec, gather = self.datapath.spec, call.gather
        shift = spec.fraction_bits.exact_product - spec.fraction_bits.bias
        if shift > 0 and self.b.zero.any():
            raise OperandError(
                "faults in weight_memory need symmetric weights where the bias is coarser than a product"
            )
        zero = gather.of_rows(call.a.zero).astype(
            object if spec.inputs.number_format.bits + spec.weights.number_format.bits - shift > 36 else np.int64
        )
        read, known = (
            shift_to_even(zero * gather.of_columns(x), shift) for x in self.kept("column sums", self._column_sums)
        )
        total = np.clip(with_axes(np.asarray(call.bias + read - known), len(gather.shape)), -(1 << 63), (1 << 63) - 1)
        return replace(call, bias=np.asarray(total, np.int64))

    def _column_sums(self) -> list[Array]:
        both = (integers(self.datapath.spec, x, "weights") for x in (self.weights, self._known))
        return [x.sum(self.b_axes, np.int64, keepdims=True) for x in both]

    def _map(self, call: Call) -> tuple[FaultMap, dict[int, plain.PlainPart]]:
        return self._maps.get((call.gather, call.a.block), lambda: (fault_map(self, call, self._faults), {}))

    def run(self, call: Call) -> Sums:
        if not self._faults:
            return super().run(call)
        # A kernel must not turn its sums into outputs before the faults have acted.
        own = replace(call, short_cuts=ShortCuts(call.short_cuts.known_bits))
        laid_out = LaidOutCall.of(self, own) if self.isa and plain.takes(self.datapath) else None
        sums = super().run(own)
        own.laid_out = laid_out
        return with_faults(self, own, sums, *self._map(call))

    def walks(self, call: Call, outputs: Array) -> Iterator[Walk]:
        """Trace these outputs, counted in the C order of (G, M, N), in the PEs where they lie."""
        call = as_loaded(self, call)
        faults, _ = self._map(call)
        for part in faults.reference_parts(_row_keys(self, call, faults), outputs):
            yield DenseProduct.of(self, call, faults, part).walk()


class FaultyDatapath(Datapath):
    """What the kinds with faults share."""

    injects_faults: ClassVar[bool] = True

    def read(self, x: QTensor, side: Side, layer: str, first_sample: int, is_fast: bool) -> QTensor:
        spec = self.spec
        key = stream_key(spec.seed, spec.read_seed, layer, side, Site.ACTIVATION_MEMORY)
        # A layer runs one sample at a time. Elsewhere the first axis counts the samples.
        keys = Noise(key, first_sample).keys((len(x.stored) if x.ndim > 1 and not layer else 1,))
        if side == "weights":  # An address is one of the left operand.
            spec = spec.with_faults(fault for fault in spec.fault_list if fault.address is None)
        return memory.read(spec, Site.ACTIVATION_MEMORY, x, getattr(spec, side).number_format, keys, is_fast)


class FaultyIntegerDatapath(FaultyDatapath, IntegerDatapath):
    plan_type = FaultyPlan


class FaultyFloatPlan(FloatPlan, FaultyPlan):
    pass


class FaultyFloatDatapath(FaultyDatapath, FloatDatapath):
    plan_type = FaultyFloatPlan


class FaultyPePlan(PePlan, FaultyPlan):
    pass


class FaultyIntegerPeDatapath(FaultyDatapath, IntegerPeDatapath):
    plan_type = FaultyPePlan


class FaultyFloatPePlan(FloatPePlan, FaultyPlan):
    pass


class FaultyFloatPeDatapath(FaultyDatapath, FloatPeDatapath):
    plan_type = FaultyFloatPePlan
