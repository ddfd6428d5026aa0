"""The outputs that faults reach, as a product of their own that the sound datapath's kernels or reference can run."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.random import GivenKeys
from hwsim.datapaths.custom import FloatPeDatapath, IntegerPeDatapath
from hwsim.datapaths.custom.steps import CodeDatapath
from hwsim.datapaths.faults.hits import FaultMap, Part
from hwsim.datapaths.faults.memory import as_stored, zero_of
from hwsim.datapaths.floating.result import accumulator_codes
from hwsim.datapaths.interface import Datapath, Masks, Walk, datapath_of
from hwsim.datapaths.operands import SIDES, Operand, Side
from hwsim.datapaths.plan import NOTHING, Call, Plan
from hwsim.datapaths.result import Sums
from hwsim.errors import OperandError, SlowPathWarning, warn
from hwsim.formats import QTensor
from hwsim.formats.spans import element_of
from hwsim.reference.faults import LOAD
from hwsim.spec import Spec
from hwsim.spec.sections import BiasPosition

_FLOAT64_BITS, _QUICK_FOR_THE_REFERENCE = 53, 1 << 16


def picked(call: Call, x: Array, part: Part) -> Array:
    """What broadcasts against the result, for a part's outputs."""
    return np.asarray(np.broadcast_to(call.gather.terms(x), call.gather.sizes)[part.at])


@dataclass(frozen=True)
class DenseProduct:
    """(G′, M′, K) by (G′, K, N′), with idle multipliers as zeros. Faults in operand registers have acted."""

    plan: Plan
    faults: FaultMap
    a: QTensor
    b: QTensor
    start: Array
    bias: Array
    keys: Array
    forced: dict[str, Masks]
    """For the stages after the operands."""

    @classmethod
    def of(cls, plan: Plan, call: Call, faults: FaultMap, part: Part) -> "DenseProduct":
        datapath, forced = plan.datapath, dict(part.forced)
        operands = _Operands(plan, call, part, faults.sizes.k)
        a, b = (operands.taken(side, forced.pop(side, None)) for side in SIDES)
        if datapath.spec.is_integer and datapath.spec.product.multiplier and operands.is_idle.any():
            forced["product"] = _without_idle_products(forced.get("product"), operands.is_idle)
        bias = datapath.loaded_bias(plan, call)
        keys = call.noise.keys(call.gather.shape) if call.noise and datapath.spec.sums_at_random else NOTHING
        start, bias, keys = (
            x if x is NOTHING else picked(call, x, part) for x in (call.start, NOTHING if bias is None else bias, keys)
        )
        return cls(plan, faults, a, b.transposed((0, 2, 1)), start, bias, keys, forced)

    @property
    def _sound(self) -> Datapath:
        return datapath_of(self.plan.datapath.spec.without_faults)

    @property
    def _forcing(self) -> Datapath:
        datapath = copy(self._sound)
        datapath.forced, datapath.tapped = self.forced, self.plan.datapath.spec.tapped
        return datapath

    def sums(self) -> Sums:
        spec, isa = self._sound.spec, self.plan.isa
        if not self.forced:
            sums = self._run(self._sound, self.a, self.b, self.start, self.bias)
        elif isa and (cuts := self._cuts()) is not None:
            sums = self._in_segments(cuts)
        else:
            if isa and not spec.is_integer and self.a.stored.size * self.b.shape[2] > _QUICK_FOR_THE_REFERENCE:
                warn("no kernel takes these faults on this float datapath, so the slow reference does", SlowPathWarning)
            sums = self._run(self._forcing, self.a, self.b, self.start, self.bias)
        if spec.is_integer and spec.bias.position is BiasPosition.LAST and "accumulator" in self.forced:
            keep, toggle = (x[:, LOAD, None, None] for x in self.forced["accumulator"])
            sums = sums._replace(registers=sums.registers & keep ^ toggle & ~keep)  # Adding the bias is a write too.
        return sums

    def walk(self) -> Walk:
        """The trace of its one output."""
        [walk] = self._forcing.walks(self.a, self.b, self.start, self.bias, self.keys)
        return replace(walk, end=self.sums().registers.item()) if self._sound.spec.is_integer else walk

    def _run(self, datapath: Datapath, a: QTensor, b: QTensor, start: Array, bias: Array = NOTHING) -> Sums:
        plan = datapath.plan(b, self.plan.isa)
        return Plan.run(plan, plan.call(a, start, bias, GivenKeys(self.keys)))  # The start is loaded already.

    # Floats and users' own PEs run on their usual kernels, from one fault to the next.

    def _cuts(self) -> list[int] | None:
        """Where the runs along k begin and end. None if a run cannot start from the accumulator alone."""
        spec, depth = self._sound.spec, self.faults.sizes.k
        is_wide = spec.registers.accumulator.format is None and spec.accumulator.bits > _FLOAT64_BITS
        if not spec.pe.name and (
            spec.is_integer or spec.sums_at_random or is_wide or self.forced.keys() != {"accumulator"}
        ):
            return None
        steps = np.flatnonzero(self.faults.writes["accumulator"])
        cuts = {0, depth}
        if "accumulator" in self.forced:
            cuts |= {*(steps[self.forced["accumulator"].acts[steps]] + 1).tolist()}
        for by_step in (x[:, steps] for x in self.forced.get("net", ())):
            cuts |= {*(steps[:-1][(by_step[:, 1:] != by_step[:, :-1]).any(0)] + 1).tolist()}
        blocks = [x.block[axis] for x, axis in ((self.a, 2), (self.b, 1)) if x.block]
        splits_a_block = any(cut % block for block in blocks for cut in cuts - {depth})
        return None if splits_a_block else sorted(cuts)

    def _in_segments(self, cuts: list[int]) -> Sums:
        sound, spec = self._sound, self._sound.spec
        coder = sound if isinstance(sound, CodeDatapath) else FloatPeDatapath(spec)
        plan = sound.plan(self.b, None)
        codes, loading = coder.starts(plan, plan.call(self.a, self.start, self.bias))

        def written(codes: Array, k: int) -> Array:
            keep, toggle = (x[:, k, None, None] for x in self.forced.get("accumulator", Masks.idle(k + 2)))
            return np.asarray(codes.astype(np.int64) & keep ^ toggle)

        codes = written(codes, LOAD)
        for first, end in pairwise(cuts):
            a, b = along_k(self.a, 2, first, end), along_k(self.b, 1, first, end)
            nets = np.stack([x[:, end - 1] for x in self.forced.get("net", Masks.idle(end))], 1)
            before = codes
            for keep, toggle in np.unique(nets, axis=0).tolist():
                datapath = _with_forced_nets(self.plan.datapath.spec, keep, toggle)
                after = _codes_of(datapath, self._run(datapath, a, b, _start_at(coder, datapath, before)))
                codes = np.where((nets == (keep, toggle)).all(1)[:, None, None], after, codes)
            codes = written(codes, end - 1)
        return coder.sums_of(codes, loading)


@lru_cache(maxsize=64)
def _with_forced_nets(spec: Spec, keep: int, toggle: int) -> Datapath:
    sound = spec.without_faults
    if spec.tapped is not None and (keep, toggle) != (-1, 0):
        sound = sound.model_copy(
            update={"pe": spec.pe.model_copy(update={"netlist": spec.tapped.forced(keep, toggle)})}
        )
    return datapath_of(sound)


def _start_at(coder: CodeDatapath, datapath: Datapath, codes: Array) -> Array:
    """Codes as a call's start. A PE takes them as they are, since a NaN's value lacks its payload."""
    if isinstance(datapath, IntegerPeDatapath):
        spare = 64 - datapath.spec.accumulator.bits
        return np.asarray(codes << spare >> spare)
    return codes if datapath is coder or isinstance(datapath, CodeDatapath) else coder.sums_of(codes, None).registers


def _codes_of(datapath: Datapath, sums: Sums) -> Array:
    register = datapath.spec.registers.accumulator
    if isinstance(datapath, CodeDatapath):
        return np.asarray(sums.registers if sums.codes is None else sums.codes).astype(np.int64)
    if register.format is None:
        return np.asarray(np.ldexp(sums.registers.astype(np.float64), register.fraction_bits)).astype(np.int64)
    values = sums.registers.astype(np.float64)
    return accumulator_codes(datapath.spec, np.where(np.isnan(values), np.nan, values)).astype(np.int64)


def along_k(x: QTensor, axis: int, first: int, end: int) -> QTensor:
    def cut(y: Array, size: int) -> Array:
        return (
            y
            if y.ndim == 0 or y.shape[axis] == 1
            else y[(slice(None),) * axis + (slice(first // size, -(-end // size)),)]
        )

    size = x.block[axis] if x.block else 1
    return QTensor.from_storage(cut(x.stored, 1), x.format, cut(x.scale, size), cut(x.zero_point, size), x.block)


def _without_idle_products(masks: Masks | None, is_idle: Array) -> Masks:
    """A multiplier's table need not give 0 for two zeros, and an idle one does."""
    keep, toggle = masks or Masks.idle(len(is_idle) + 1)
    return Masks(np.where(np.append(is_idle, False), 0, keep), toggle)


class _Operands:
    """Gathers a part's operands, both as (G′, vectors, K)."""

    def __init__(self, plan: Plan, call: Call, part: Part, depth: int) -> None:
        self.plan, self.call, self.part, self.depth = plan, call, part, depth
        self.is_idle = ~np.isin(np.arange(depth), call.gather.taps.slot)

    def taken(self, side: Side, masks: Masks | None) -> QTensor:
        plan = self.plan
        operand, port = self.call.a if side == "inputs" else plan.b, getattr(plan.datapath.spec, side)
        x, fmt = operand.tensor, port.number_format
        has_padding = side == "inputs" and plan.window is not None and np.any(plan.window.padding)
        if (self.is_idle.any() or has_padding) and not element_of(fmt).has_zero:
            raise OperandError(f"faults in PEs need a zero for padding and for idle multipliers, and {fmt} has none")
        zero = zero_of(x if operand.block is None else QTensor.from_storage(x.stored, x.format, 1.0, 0))
        scale, zero_point, block = self._scaling(side, operand)
        stored = self._gathered(side, "codes", x.stored, zero, as_stored(NOTHING, fmt).dtype)
        if zero_point.any():
            idle_zeros = QTensor.from_storage(stored, fmt, 1.0, zero_point, block).spread(zero_point)
            stored[..., self.is_idle] = np.broadcast_to(idle_zeros, stored.shape)[..., self.is_idle]
        else:
            stored[..., self.is_idle] = zero_of(QTensor.from_storage(stored, fmt, 1.0, 0))
        if masks is not None:
            ks = np.flatnonzero(masks.acts)
            stored[..., ks] = as_stored(
                stored[..., ks].astype(np.int64) & masks.keep[:, None, ks] ^ masks.toggle[:, None, ks], fmt
            )
        return QTensor.from_storage(stored, fmt, scale, zero_point, block)

    def _scaling(self, side: Side, operand: Operand) -> tuple[Array, Array, tuple[int, ...] | None]:
        """The scales and zero points that act inside the array, and their blocks."""
        x, gather, block, part = operand.tensor, self.call.gather, operand.block, self.part
        if block is None and (self.plan.datapath.folds_zero_points or not x.zero_point.any()):
            return np.ones(()), NOTHING, None
        if block is None and side == "inputs":
            return (
                np.ones(()),
                picked(self.call, gather.of_rows(x.spread(x.zero_point)), part._replace(n=part.n[:, :1])),
                None,
            )
        if block is None:
            zeros = picked(self.call, gather.of_columns(x.spread(x.zero_point)), part._replace(m=part.m[:, :1]))
            return np.ones(()), zeros.swapaxes(1, 2), None
        taps = gather.taps
        names = np.array([taps.row, taps.col, taps.channel // block])
        if not np.array_equal(
            np.flatnonzero((names[:, 1:] != names[:, :-1]).any(0)) + 1, np.arange(block, gather.gemm.slots, block)
        ):
            raise OperandError(
                f"faults in PEs need a convolution's channels to fill its blocks of {block}, in the order hwc"
            )
        scale, zero = (
            self._gathered(side, name, np.broadcast_to(x.spread(y), x.shape), np.array(idle), y.dtype, idle)[
                ..., ::block
            ]
            for name, y, idle in (("scales", x.scale, 1.0), ("zero points", x.zero_point, 0))
        )
        return scale, zero, (1, 1, block)

    def _gathered(self, side: Side, what: str, x: Array, padding: Array, dtype: np.dtype, idle: float = 0) -> Array:
        gather, (g, m, n, _) = self.call.gather, self.part
        if side == "inputs":
            rows = gather.rows(x, padding, dtype)
            found = rows.data[(rows.batches[g][:, None] + rows.rows[m])[..., None] + rows.ks]
        else:
            found = self.plan.kept((what, gather.layout), lambda: gather.matrices(x).swapaxes(1, 2))[g[:, None], n]
        whole = np.full((*found.shape[:2], self.depth), idle, dtype)
        whole[..., gather.taps.slot if self.is_idle[: len(gather.taps.slot)].any() else slice(found.shape[2])] = found
        return whole


def in_pieces(part: Part, depth: int, most: int = 1 << 24) -> Iterator[Part]:
    """Cut a part by its rows, so that no piece has more than `most` inputs."""
    rows = max(most // (len(part.g) * depth), 1)
    for first in range(0, part.m.shape[1], rows):
        yield part._replace(m=part.m[:, first : first + rows])
