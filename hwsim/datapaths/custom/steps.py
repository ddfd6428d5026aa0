"""Operands as a user's PE takes them: codes, cut into steps of `tree.size` products."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat
from hwsim.datapaths.gather import PADDING, Dims, Gather
from hwsim.datapaths.interface import Datapath
from hwsim.datapaths.layout import Rows
from hwsim.datapaths.operands import SIDES, Operand, Side
from hwsim.datapaths.plan import ANY, ROUNDINGS, Call, Kernel, Plan
from hwsim.datapaths.result import Sums
from hwsim.errors import HwsimError, OperandError, SpecError
from hwsim.formats import IntegerFormat
from hwsim.formats.qtensor import exact_codes
from hwsim.formats.spans import element_of
from hwsim.reference.pe import PeStep, pe_dot
from hwsim.spec import Spec
from hwsim.spec.pe import scale_format
from hwsim.usercode import described_failure

IDLE = -1
SCALE_SHIFT = 32
"""A word has an operand's code in its low half, and its scale's code in its high half."""


class CodeDatapath(Datapath):
    """A datapath whose sums are worked out on codes."""

    @abstractmethod
    def starts(self, plan: Plan, call: Call) -> tuple[Array, Any]:
        """int64 that broadcasts against the result, with the first codes in its low bits; and what `sums_of` needs."""

    @abstractmethod
    def sums_of(self, codes: Array, loading: Any) -> Sums:
        """From int64 with the accumulators' last codes in its low bits."""

    def output(self, steps: Sequence[PeStep], start: int, trace: list[int] | None = None) -> int:
        """One accumulator's last code, by the reference."""
        check_start(self.spec, start)
        try:
            return pe_dot(self.spec, steps, start, trace)
        except HwsimError:
            raise
        except Exception as error:
            raise SpecError(f"the PE {self.spec.pe.name} failed: {described_failure(error)}") from error


def check_start(spec: Spec, start: Array | int) -> None:
    if not spec.pe.takes_start and np.any(start):
        raise OperandError(
            f"the PE {spec.pe.name} starts from its reset, and has no port for c, a bias or folded zero points; "
            "give pe.ports the roles acc and load, or set bias.position to output"
        )


def words(spec: Spec, x: Operand, side: Side) -> Array:
    """Each element's code in the port's format, with its scale's."""
    port, tensor = getattr(spec, side), x.tensor
    if tensor.zero_point.any() and not x.zero.any():
        raise OperandError(
            f"the PE {spec.pe.name} takes codes, so here it cannot take a zero point; set {side}.symmetric"
        )
    codes = port.number_format.from_storage(tensor.stored)
    if (fmt := scale_format(port)) is None:
        return np.asarray(codes)
    scales = exact_codes(fmt, tensor.spread(tensor.scale), f"the scales of the {side}").astype(np.int64)
    return np.asarray(codes | scales << SCALE_SHIFT)


def zero_words(spec: Spec, x: Operand, side: Side, is_needed: bool) -> tuple[Array, int]:
    """The word of a convolution's padding, for each sample or for all, and the code of an idle multiplier."""
    port = getattr(spec, side)
    fmt, scales = element_of(port.number_format), scale_format(port)
    idle = int(fmt.encode(0.0))
    if is_needed and fmt.decode(idle) != 0 and not x.zero.any():
        raise OperandError(f"the PE {spec.pe.name} needs a zero for padding or an idle multiplier, and {fmt} has none")
    padding = fmt.from_storage(x.zero) if isinstance(fmt, IntegerFormat) and x.zero.any() else np.array(idle)
    return padding.astype(np.int64) | (0 if scales is None else int(scales.encode(1.0)) << SCALE_SHIFT), idle


def _needs_zeros(plan: Plan, gather: Gather) -> bool:
    is_padded = plan.window is not None and bool(np.any(plan.window.padding))
    return is_padded or gather.gemm.k % plan.datapath.spec.tree.size > 0 or gather.gemm.k != gather.gemm.slots


def reference_steps(plan: Plan, call: Call) -> Iterator[tuple[Dims, list[PeStep], list[int]]]:
    """Each output's index, its steps, and the last slot of each. A step never spans two blocks of scales."""
    spec, gather, size, operands = plan.datapath.spec, call.gather, plan.datapath.spec.tree.size, (call.a, plan.b)
    a, b = (words(spec, x, side).ravel().tolist() for x, side in zip(operands, SIDES, strict=True))
    (padding, a_idle), (_, b_idle) = (
        zero_words(spec, x, side, _needs_zeros(plan, gather) and (side == "inputs" or size > 1))
        for x, side in zip(operands, SIDES, strict=True)
    )
    paddings, meetings = (
        np.broadcast_to(gather.of_rows(padding) if padding.ndim else padding, gather.shape),
        gather.meetings(),
    )
    blocks, low = [x.block for x in operands if x.block], (1 << SCALE_SHIFT) - 1
    for at in np.ndindex(gather.shape):
        slots = [(k, x) for k, x in enumerate(meetings(at)) if x is not None or not blocks]
        steps, ends = [], []
        for _, members in groupby(
            slots, lambda slot: blocks and slot[1] and (slot[1].tap, [slot[1].channel // n for n in blocks])
        ):
            in_block = list(members)
            for first in range(0, len(in_block), size):
                taken = in_block[first : first + size]
                left = [a_idle if x is None else int(paddings[at]) if x.a == PADDING else a[x.a] for _, x in taken]
                right = [b_idle if x is None else b[x.b] for _, x in taken]
                left, right = left + [a_idle] * (size - len(taken)), right + [b_idle] * (size - len(taken))
                codes = ([word & low for word in side] for side in (left, right))
                steps.append(PeStep(*codes, *(side[0] >> SCALE_SHIFT & low for side in (left, right))))  # type: ignore[arg-type]
                ends.append(taken[-1][0])
        yield at, steps, ends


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
        **{f"{stage}.rounding": (*ROUNDINGS, None) for stage in ("product", "tree", "partial", "accumulator", "fused")},
        **{f"{stage}.overflow": ("saturate", "wrap", "error", "ieee") for stage in ("product", "tree", "partial")},
        **{f"{stage}.flush_subnormals": ANY for stage in ("inputs", "weights", "accumulator")},
        **{f"fused.{key}": ANY for key in ("normalize", "addend", "result_bits", "result_rounding")},
    }

    @abstractmethod
    def codes(self, plan: Plan, a: Vectors, b: Vectors, start: Array) -> Array:
        """The accumulators' last codes as (G, M, N) int64. `start` broadcasts against that."""

    def run(self, plan: Plan, call: Call) -> Sums:
        spec, gather, datapath = self.spec, call.gather, plan.datapath
        assert isinstance(datapath, CodeDatapath)
        blocks = [x.block for x in (call.a, plan.b) if x.block]
        slots = plan.kept((_slots, *blocks), lambda: _slots(gather, spec.tree.size, blocks))
        padding, idle = zero_words(spec, call.a, "inputs", _needs_zeros(plan, gather))
        rows = gather.rows(words(spec, call.a, "inputs"), padding, np.int64)
        a = Vectors(rows._replace(ks=flat(np.where(slots == IDLE, IDLE, np.append(rows.ks, 0)[slots]))), idle)
        b = plan.kept((self, *blocks), lambda: self._weights(plan, gather, slots))
        start, loading = datapath.starts(plan, call)
        check_start(spec, start)
        return datapath.sums_of(gather.outputs(self.codes(plan, a, b, gather.terms(start))), loading)

    def _weights(self, plan: Plan, gather: Gather, slots: Array) -> Vectors:
        by_column = gather.matrices(words(self.spec, plan.b, "weights")).swapaxes(1, 2)
        count, cols, depth = by_column.shape
        offsets = flat(np.arange(count) * cols * depth), flat(np.arange(cols) * depth), flat(slots)
        idle = zero_words(self.spec, plan.b, "weights", _needs_zeros(plan, gather) and self.spec.tree.size > 1)[1]
        return Vectors(Rows(flat(by_column, np.int64), *offsets), idle)
