"""Operands as a user's PE takes them: codes, cut into steps of `tree.size` products."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from hwsim.arith.arrays import Array, pattern_dtype
from hwsim.arith.buffers import flat
from hwsim.datapaths.gather import PADDING, Dims, Gather, Meeting
from hwsim.datapaths.interface import Datapath, Masks
from hwsim.datapaths.layout import Rows
from hwsim.datapaths.operands import Operand, Side
from hwsim.datapaths.plan import ANY, ROUNDINGS, Call, Kernel, Plan
from hwsim.datapaths.result import Sums
from hwsim.errors import OperandError, SpecError
from hwsim.formats import Format, IntegerFormat
from hwsim.formats.qtensor import exact_codes
from hwsim.formats.spans import element_of
from hwsim.reference.faults import LOAD
from hwsim.reference.pe import PeStep, pe_dot
from hwsim.spec import Spec
from hwsim.spec.keys import FLOAT_DETAILS
from hwsim.spec.pe import scale_format
from hwsim.spec.sections import Operands
from hwsim.usercode import described_failure

IDLE = -1
SCALE_SHIFT = 32
"""A word has an operand's code in its low bits, and any scale's code from this bit up."""
CODE_MASK = (1 << SCALE_SHIFT) - 1


class CodeDatapath(Datapath):
    """A datapath whose sums are worked out on codes."""

    @abstractmethod
    def starts(self, plan: Plan, call: Call) -> tuple[Array, Any]:
        """int64 that broadcasts against the result, with the first codes in its low bits; and what `sums_of` needs."""

    @abstractmethod
    def sums_of(self, codes: Array, loading: Any) -> Sums:
        """`codes` is int64 with the accumulators' last codes in its low bits."""


def output_code(spec: Spec, steps: Sequence[PeStep], start: int, trace: list[int] | None = None) -> int:
    """One accumulator's last code, by the reference. The low bits of `start` are its first."""
    _check_start(spec, start)
    try:
        return pe_dot(spec, steps, start % (1 << spec.accumulator.bits), trace)
    except Exception as error:
        if spec.pe.model is None:
            raise
        failure = described_failure(error, spec.pe.model.place(error))
        raise SpecError(f"the PE {spec.pe.name} failed: {failure}") from error


def _check_start(spec: Spec, start: Array | int) -> None:
    if not spec.pe.takes_start and np.any(start):
        raise OperandError(
            f"the PE {spec.pe.name} starts from its reset, and has no port for c, a bias or folded zero points; "
            "give pe.ports the roles acc and load, or set bias.position to output"
        )


def word_dtype(port: Operands) -> np.dtype[Any]:
    return pattern_dtype(port.number_format.bits) if scale_format(port) is None else np.dtype(np.int64)


def _words(spec: Spec, x: Operand, side: Side) -> Array:
    """Each element's code in the port's format, with its scale's."""
    port, tensor = getattr(spec, side), x.tensor
    if not tensor.stored.size:
        return np.zeros(tensor.shape, word_dtype(port))
    if tensor.zero_point.any() and not x.zero.any():
        raise OperandError(
            f"the PE {spec.pe.name} takes codes, so here it cannot take a zero point; set {side}.symmetric"
        )
    codes = port.number_format.from_storage(tensor.stored)
    if (fmt := scale_format(port)) is None:
        return np.asarray(codes)
    scales = exact_codes(fmt, tensor.spread(tensor.scale), f"the scales of the {side}").astype(np.int64)
    return np.asarray(codes | scales << SCALE_SHIFT)


class _Zeros(NamedTuple):
    """The codes that an idle multiplier takes, and the word of a convolution's padding, for each sample or for all."""

    a: int
    b: int
    padding: Array

    @classmethod
    def of(cls, plan: Plan, call: Call) -> "_Zeros":
        spec, gemm, zero_point = plan.datapath.spec, call.gather.gemm, call.a.zero
        a_format, b_format = element_of(spec.inputs.number_format), element_of(spec.weights.number_format)
        a, b, a_is_zero, b_is_zero = plan.kept(_nearest_to_zero, lambda: _nearest_to_zero(a_format, b_format))
        has_idle_slots = gemm.k % spec.tree.size > 0 or gemm.k != gemm.slots
        if has_idle_slots and not a_is_zero and not b_is_zero:
            raise OperandError(
                f"the PE {spec.pe.name} needs a zero for its idle multipliers, and neither {a_format} nor {b_format} "
                f"has one; make the {gemm.k} terms of each sum fill whole steps"
            )
        if isinstance(a_format, IntegerFormat) and zero_point.any():
            return cls(a, b, a_format.from_storage(zero_point))
        if plan.window is not None and np.any(plan.window.padding) and not a_is_zero:
            raise OperandError(f"the PE {spec.pe.name} needs a zero for padding, and {a_format} has none")
        scales = scale_format(spec.inputs)
        return cls(a, b, np.array(a if scales is None else a | int(scales.encode(1.0)) << SCALE_SHIFT))


def _nearest_to_zero(a_format: Format, b_format: Format) -> tuple[int, int, bool, bool]:
    a, b = int(a_format.encode(0.0)), int(b_format.encode(0.0))
    return a, b, bool(a_format.decode(a) == 0), bool(b_format.decode(b) == 0)


Slot = tuple[int, Meeting | None]


def _in_steps(meetings: list[Meeting | None], size: int, blocks: list[int]) -> Iterator[list[Slot]]:
    """A step never spans two blocks of scales. Blocks also leave out the idle slots of `convolution.channel_block`."""

    def block_of(slot: Slot) -> object:
        return (slot[1].tap, [slot[1].channel // block for block in blocks]) if blocks and slot[1] else None

    for _, members in groupby(((k, x) for k, x in enumerate(meetings) if x or not blocks), block_of):
        slots = list(members)
        yield from (slots[first : first + size] for first in range(0, len(slots), size))


def reference_steps(plan: Plan, call: Call) -> Iterator[tuple[Dims, list[PeStep], list[int]]]:
    """Each output's index, its steps, and the last slot of each step."""
    spec, gather, zeros = plan.datapath.spec, call.gather, _Zeros.of(plan, call)
    a, b = _words(spec, call.a, "inputs").ravel().tolist(), _words(spec, plan.b, "weights").ravel().tolist()
    paddings = np.broadcast_to(gather.of_rows(zeros.padding) if zeros.padding.ndim else zeros.padding, gather.shape)
    size, blocks, meetings = spec.tree.size, [x.block for x in (call.a, plan.b) if x.block], gather.meetings()

    def step_of(slots: list[Slot], padding: int) -> PeStep:
        filled = [x for _, x in slots] + [None] * (size - len(slots))
        left = [zeros.a if x is None else padding if x.a == PADDING else a[x.a] for x in filled]
        right = [zeros.b if x is None else b[x.b] for x in filled]
        a_scale, b_scale = (words[0] >> SCALE_SHIFT & CODE_MASK for words in (left, right))
        return PeStep([x & CODE_MASK for x in left], [x & CODE_MASK for x in right], a_scale, b_scale)

    for at in np.ndindex(gather.shape):
        steps = list(_in_steps(meetings(at), size, blocks))
        found, ends = [step_of(slots, int(paddings[at])) for slots in steps], [slots[-1][0] for slots in steps]
        yield at, _forced(plan.datapath, at[0], found, ends) if plan.datapath.forced else found, ends


def _forced(datapath: Datapath, g: int, steps: list[PeStep], ends: list[int]) -> list[PeStep]:
    total, nets = (datapath.forced.get(stage, Masks.idle(ends[-1] + 2)) for stage in ("accumulator", "net"))
    tapped, steps = datapath.tapped, [steps[0]._replace(before=total.of(g, LOAD)), *steps[1:]]
    return [
        step._replace(after=total.of(g, k), netlist=tapped and tapped.forced(*nets.of(g, k)))
        for step, k in zip(steps, ends, strict=True)
    ]


def _slots(gather: Gather, size: int, blocks: list[int]) -> Array:
    """For each product of each step, its k in the GEMM, or `IDLE`."""
    taps, depth = gather.taps, gather.gemm.k
    places, count = taps.slot, gather.gemm.slots
    if blocks and depth:
        names = np.array([taps.row, taps.col, *(taps.channel // block for block in blocks)])
        firsts = np.flatnonzero(np.append(True, (names[:, 1:] != names[:, :-1]).any(axis=0)))
        lengths = np.diff(firsts, append=depth)
        filled = -(-lengths // size) * size
        places, count = np.arange(depth) + np.repeat(np.cumsum(filled) - filled - firsts, lengths), int(filled.sum())
    slots = np.full(-(-count // size) * size, IDLE)
    slots[places] = np.arange(depth)
    return slots


class Vectors(NamedTuple):
    """An operand for a kernel. Vector i of product g has the word rows.data[batches[g] + rows[i] + ks[slot]]."""

    rows: Rows
    idle: int
    """The word wherever ks is `IDLE`."""


class PeKernel(Kernel):
    """Lays out both operands as vectors of words along k."""

    implements: ClassVar[dict[str, Any]] = {
        "zero_points": ("unsupported",),
        "bias.position": ("last", "output"),
        "accumulator.overflow": ("wrap", "ieee"),
        **dict.fromkeys(("tree.size", "bias.bits", "pe.products_per_cycle"), ANY),
        **{f"accumulator.{key}": ANY for key in ("bits", "format", "fraction_bits", "nan", "random_bits")},
        **{f"pe.{key}": ANY for key in ("top", "ports", "parameters", "defines", "include_dirs", "ties", "latency")},
        # A preset may have left these behind. They belong to the stages that the PE replaces.
        **{f"{stage}.rounding": (*ROUNDINGS, None) for stage in ("product", "tree", "partial", "accumulator")},
        **{f"{stage}.overflow": ("saturate", "wrap", "error", "ieee") for stage in ("product", "tree", "partial")},
        **{f"{stage}.flush_subnormals": ANY for stage in ("inputs", "weights", "accumulator")},
        **dict.fromkeys(FLOAT_DETAILS, ANY),
    }

    @abstractmethod
    def codes(self, plan: Plan, a: Vectors, b: Vectors, start: Array) -> Array:
        """The accumulators' last codes as (G, M, N) int64. `start` broadcasts against that."""

    def run(self, plan: Plan, call: Call) -> Sums:
        spec, gather, datapath = self.spec, call.gather, cast(CodeDatapath, plan.datapath)
        blocks = [x.block for x in (call.a, plan.b) if x.block]
        slots = plan.kept((_slots, *blocks), lambda: _slots(gather, spec.tree.size, blocks))
        zeros = _Zeros.of(plan, call)
        rows = gather.rows(_words(spec, call.a, "inputs"), zeros.padding, word_dtype(spec.inputs))
        ks = np.append(rows.ks, IDLE)[slots]  # As an index, IDLE finds the one that is appended.
        a = Vectors(rows._replace(ks=flat(ks)), zeros.a)
        b = plan.kept((self, *blocks), lambda: Vectors(self._weights(plan, gather, slots), zeros.b))
        start, loading = datapath.starts(plan, call)
        _check_start(spec, start)
        return datapath.sums_of(gather.outputs(self.codes(plan, a, b, gather.terms(start))), loading)

    def _weights(self, plan: Plan, gather: Gather, slots: Array) -> Rows:
        by_column = gather.matrices(_words(self.spec, plan.b, "weights")).swapaxes(1, 2)
        count, cols, depth = by_column.shape
        offsets = flat(np.arange(count) * cols * depth), flat(np.arange(cols) * depth), flat(slots)
        return Rows(flat(by_column, word_dtype(self.spec.weights)), *offsets)
