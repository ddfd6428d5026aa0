"""Running the float datapath's kernel. Outputs that it cannot hold exactly go to the reference."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import ClassVar, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import run_all
from hwsim.arith.tile import Shape
from hwsim.datapaths.floating import accumulate, settings, trees
from hwsim.datapaths.floating.chains import ChainSettings
from hwsim.datapaths.floating.operands import FloatOperand, flushed
from hwsim.datapaths.floating.proofs import Extent, method_for, operand_form
from hwsim.datapaths.floating.registers import FIXED, LEAVES, LOST, UNDERFLOW, Scratch
from hwsim.datapaths.floating.slow import STAGES, FloatReference
from hwsim.datapaths.floating.trees import SumOrder
from hwsim.datapaths.gather import Gather
from hwsim.datapaths.interface import Datapath
from hwsim.datapaths.jobs import as_panels, as_terms, jobs
from hwsim.datapaths.layout import Rows, Share, Terms
from hwsim.datapaths.plan import ANY, ROUNDINGS, Call, Kernel, Plan
from hwsim.datapaths.result import Sums
from hwsim.errors import SlowPathWarning, warn
from hwsim.spec import Spec
from hwsim.spec.sections import FlushC

_STRIP_BYTES = 400_000
_COST = 8
# About a second of the reference's work.
_NOTABLE_PRODUCTS = 30_000
_NONE = np.empty(0)
_CHECK = SelfCheck("float datapaths", accumulate.accumulate)


@lru_cache(maxsize=8)
def _registers_of(datapath: Datapath) -> settings.KernelRegisters:
    """A 16-bit posit register's table takes longer to make than most products take to run."""
    return settings.KernelRegisters.of(datapath.spec)


class FloatKernel(Kernel):
    implements: ClassVar = {
        "zero_points": ("subtract", "unsupported"),
        "bias.position": ("output",),
        "accumulator.nan": ("all_ones",),
        "accumulator.flush_c": ("positive", "never"),
        "accumulator.tininess": ("after_rounding",),
        "fused.addend": ("late",),
        **dict.fromkeys(("fused.rounding", "fused.result_rounding", "fused.sum_rounding"), ROUNDINGS),
        **dict.fromkeys(("fused.exponent_floor", "fused.group_size", "fused.exact_groups", "fused.sum_bits"), ANY),
        **dict.fromkeys(("fused.max_addend_shift", "fused.product_overflow", "fused.always_to_infinity"), ANY),
        **dict.fromkeys(("fused.negative_zero", "inputs.flush_to_positive", "weights.flush_to_positive"), ANY),
        **dict.fromkeys(("tree.order", "tree.signed_zero", "partial.follows_accumulator"), ANY),
        **dict.fromkeys(("fused.alignment_bits", "fused.normalize", "fused.result_bits", "bias.bits"), ANY),
        **dict.fromkeys(("inputs.flush_subnormals", "weights.flush_subnormals", "product.multiplier"), ANY),
        **dict.fromkeys(("product.bits", "tree.size", "partial.terms"), ANY),
        **{f"{stage}.rounding": (*ROUNDINGS, "stochastic", None) for stage in STAGES[1:]},
        **{f"{stage}.overflow": ("saturate", "wrap", "error", "ieee") for stage in STAGES[1:]},
        **{f"{stage}.{key}": ANY for stage in STAGES[1:] for key in ("format", "flush_subnormals")},
        **{f"{stage}.{key}": ANY for stage in STAGES[3:] for key in ("bits", "fraction_bits", "random_bits")},
    }

    @classmethod
    def refusal(cls, datapath: Datapath) -> str | None:
        return super().refusal(datapath) or settings.slow_reason(datapath.spec)

    def __init__(self, plan: Plan, gather: Gather, isa: str) -> None:
        super().__init__(plan, gather, isa)
        self._registers = _registers_of(plan.datapath)

    def run(self, plan: Plan, call: Call) -> Sums | None:
        return _CHECK(self.isa, partial(self._completed, plan, call))

    def _completed(self, plan: Plan, call: Call, isa: str) -> Sums | None:
        if (sums := self._run(plan, call, isa)) is None:
            reason = "come near the ends of float64's range, so they run on the slow reference"
            warn(f"these operands {reason}", SlowPathWarning)
            return None
        assert sums.overflow_map is not None
        if not (count := sums.overflows.pop("lost")):
            return sums
        if count * call.gather.gemm.k > _NOTABLE_PRODUCTS:
            reason = "span more bits than the kernel holds, so they run on the slow reference"
            warn(f"the sums of some outputs {reason}", SlowPathWarning)
        return FloatReference.of(plan).completed(sums, map(tuple, np.argwhere(sums.overflow_map < 0).tolist()), call)

    def _order(self, gather: Gather, *sizes: int | None) -> tuple[Array | slice, SumOrder]:
        taps = gather.taps
        ks, slots = settings.reordered(self.spec, taps.slot)
        blocks = [taps.channel // size for size in sizes if size]
        return ks, settings.order_of(self.spec, slots, np.array([*blocks, taps.row, taps.col]) if blocks else None)

    def _run(self, plan: Plan, call: Call, isa: str) -> Sums | None:
        """Return None if the numbers come too near the ends of float64's range."""
        spec, gather, reference = self.spec, call.gather, FloatReference.of(plan)
        a, b, table, depth = FloatOperand.of(call.a, spec.inputs), reference.b, reference.table, gather.gemm.k
        ks, order = plan.kept((self, a.block), lambda: self._order(gather, a.block, b.block))
        terms = int(np.diff(order.ends).max(initial=1))
        dtype, is_scaled = operand_form(spec, a, b, terms)
        right: Callable[[], Array]
        if table is None:
            left, form = a.numbers(dtype, is_scaled), f"numbers {is_scaled}"
            right = cache(partial(b.numbers, dtype, is_scaled))
        else:
            left, form, right = a.codes().astype(dtype) * table.shape[1], "codes", b.codes
        extents = (lambda: Extent.of(left)), lambda: plan.kept((Extent, is_scaled), lambda: Extent.of(right()))
        start = _flushed_start(spec, call.start)
        method = method_for(spec, a, b, terms, depth, is_scaled, extents, Extent.of(start))
        if method is None:
            return None
        tile = accumulate.tile_shape(isa, 8 * method.lanes.itemsize)

        def packed(form: str, dtype: type, make: Callable[[], Array]) -> Array:
            return plan.kept((self, form, dtype, tile.cols), lambda: as_panels(make(), tile.cols, dtype))

        scales = accumulate.Scales(flat(_NONE), flat(_NONE))
        if (a.block or b.block) and not is_scaled and len(order.steps):
            b_scales = packed(f"scales {a.block}", np.float64, lambda: gather.matrices(b.scales())[:, order.scaled])
            scales = accumulate.Scales(gather.rows(a.scales(), np.array(1.0), np.float64).data, b_scales)
        rows = gather.rows(left, np.array(0.0), left.dtype)
        given = _Arguments(
            rows._replace(ks=flat(rows.ks[ks])),
            packed(form, dtype, lambda: gather.matrices(right())[:, ks]),
            scales,
            flat(_NONE if table is None else table),
            settings.settings_of(spec, self._registers, method, bool(a.block or b.block), depth),
            order,
            as_terms(gather.terms(start), gather.sizes, method.lanes),
            as_terms(gather.terms(reference.keys(call)), gather.sizes, np.dtype(np.int64)),
        )
        return _launched(tile, gather.sizes, given, self._registers.tables, terms).rearranged(gather.outputs)


def _flushed_start(spec: Spec, c: Array) -> Array:
    register, mode = spec.registers.accumulator, spec.accumulator.flush_c
    if not register.flushes or mode is FlushC.NEVER:
        return c
    has_sign = mode is FlushC.SIGNED and getattr(register.format, "has_negative_zero", False)
    return flushed(c, register.least_normal, not has_sign)


class _Arguments(NamedTuple):
    """The kernel's arguments that all jobs share."""

    a: Rows
    panels: Array
    scales: accumulate.Scales
    table: Array
    plan: ChainSettings
    order: SumOrder
    start: Terms
    streams: Terms


def _launched(tile: Shape, shape: tuple[int, ...], given: _Arguments, tables: tuple[Array, ...], terms: int) -> Sums:
    """The overflows include a count of lost outputs."""
    plan, lanes, depth, size = given.plan, given.start.data.dtype, len(given.a.ks), math.prod(shape)
    is_fixed = plan.accumulator.kind == FIXED
    registers = aligned(size, lanes)
    remainders = aligned(size * is_fixed, lanes)
    overflow_map = np.zeros(size, np.int32)
    outputs = [Terms(array, shape[1] * shape[2], shape[2]) for array in (registers, remainders, overflow_map)]
    stride = depth * (1 + (plan.tree.method in (trees.FUSED, trees.STAGED))) + len(given.order.scaled) * bool(
        len(given.scales.b)
    )
    stride = (stride + 15) // 16 * 16 + 8  # The spare part keeps a tile's rows out of one set of the cache.
    strip_rows = -(-max(min(_STRIP_BYTES // (lanes.itemsize * stride), 64, shape[1]), 1) // tile.rows) * tile.rows
    leaves = terms if plan.tree.method == trees.ROUNDED else int(np.diff(given.order.first_parts).max(initial=0))
    cells = (LEAVES + leaves) * tile.rows * tile.cols + 1

    def work(job: Share) -> Array:
        totals, strip = np.zeros(LOST + 2, np.int64), np.zeros(strip_rows * stride, lanes)
        memory = Scratch(np.zeros(cells, f"i{lanes.itemsize}"), *tables)
        accumulate.accumulate(
            tile,
            job,
            *given,
            accumulate.OutputArrays(outputs[0], outputs[1], outputs[2], totals),
            strip,
            strip_rows,
            memory,
        )
        return totals

    totals = np.array(run_all(work, jobs(shape, _COST * depth, tile)), np.int64).reshape(-1, LOST + 2)
    counts, peak = totals.sum(axis=0).tolist(), totals[:, LOST + 1].view(np.float64).max(initial=0)
    return Sums(
        registers.reshape(shape),
        np.zeros((1, 1, 1)),
        dict(zip(STAGES, [0, *counts[:UNDERFLOW]], strict=True)) | {"lost": counts[LOST]},
        1 + int(peak / plan.accumulator.least).bit_length() if 0 < peak < math.inf else 1,
        overflow_map.reshape(shape),
        counts[UNDERFLOW],
        remainders.reshape(shape) if is_fixed else None,
    )
