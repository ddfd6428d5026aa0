"""The kernel for depthwise layers, and for products or partial sums that round or overflow."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat
from hwsim.arith.registers import FixedRegister
from hwsim.arith.rounding import CEIL, FLOOR, NEAREST_AWAY, NEAREST_EVEN, NEAREST_UP, ODD, TOWARD_ZERO
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import run_all
from hwsim.datapaths.integer.kernels import WITH_STAGES, bounded
from hwsim.datapaths.integer.loops import tiled
from hwsim.datapaths.integer.loops.staged import Stages
from hwsim.datapaths.integer.operands import LaidOutCall, Totals
from hwsim.datapaths.jobs import NO_REQUANTIZATION, as_panels, as_terms, jobs, sums_or_codes
from hwsim.datapaths.layout import ENDS_PARTIAL, Share, Terms
from hwsim.datapaths.plan import ANY, Call, Kernel, Plan
from hwsim.datapaths.result import Sums

_TILED_CHECK = SelfCheck("narrow integer datapaths with stages", tiled.accumulate, tiled.accumulate_plain_lanewise)
_INT32 = np.dtype(np.int32)
_Loop = Callable[..., tuple[int, ...]]


class TiledKernel(Kernel):
    """Operands that fit int16 and sums that fit int32, through every stage but a product's limits or table."""

    implements: ClassVar = WITH_STAGES | {"product.drop_bits": ANY}
    _COST = 4
    """One product costs this many of the paired kernel's."""
    _MOST_DEPTH = 1 << 23
    """A tile's overflows are totalled in one lane."""

    def run(self, plan: Plan, call: Call) -> Sums | None:
        work = LaidOutCall.of(plan, call)
        b, shape, stage = work.weights, work.shape, call.short_cuts.requantization
        if call.maps_overflows or (settings := work.kept(self, partial(self._settings, work))) is None:
            return None
        loop, *common = settings

        def launch(isa: str) -> Totals:
            tile, (sums, codes) = tiled.tile_shape(isa), sums_or_codes(shape, stage is not None)
            a = work.a._replace(data=_with_spare(work.a.data, -shape[2] % tile.cols if b.side_by_side else 0))
            panels = plan.kept((self, tile.cols), lambda: as_panels(b.b.astype(np.uint16), tile.cols, _INT32))

            def run_job(job: Share) -> tuple[int, ...]:
                out = tiled.Outputs(sums, codes, stage or NO_REQUANTIZATION, np.empty(tile.rows * tile.cols, _INT32))
                return loop(tile, job, a, panels, *common, out)

            outcomes = run_all(run_job, jobs(shape, self._COST * len(a.ks), tile))
            in_partials, in_accumulators, clipped, widths = zip((0, 0, 0, 1), *outcomes, strict=True)
            overflows = {"product": 0, "partial": sum(in_partials), "accumulator": sum(in_accumulators)}
            held = (codes if stage else sums).data.reshape(shape)
            return Totals(held, overflows, max(widths), None, clipped=sum(clipped) if stage else None)

        return work.sums(_TILED_CHECK(self.isa, launch))

    def _settings(self, work: LaidOutCall) -> tuple[_Loop, tiled.Pipeline, Terms, Terms] | None:
        """The loop, the stages, and what joins the sums first and last. None if they do not suit a loop."""
        if max(work.a_span.most, work.weights.most) >= 1 << 15:
            return None
        stages, reach, ends = bounded(self.spec, work)
        kind = _kind(stages.product, work.weights.side_by_side)
        # A sum and its offset are each within the reach.
        if kind is None or 2 * reach >= 1 << 31 or len(ends) > self._MOST_DEPTH:
            return None
        first, last = (as_terms(x, work.shape, _INT32) for x in (work.first, work.last))
        is_plain = ends.all() and not len(last.data) and not any(stage.shift or stage.bits for stage in stages)
        loop = tiled.accumulate_plain_lanewise if kind == tiled.LANEWISE and is_plain else tiled.accumulate
        return loop, _pipeline(kind, stages, ends), first, last


def _kind(product: FixedRegister, is_lanewise: bool) -> int | None:
    """None if the loop has no copy for such products."""
    needs_nudge = product.shift and product.rounding != FLOOR
    if product.bits or (is_lanewise and needs_nudge):
        return None
    if is_lanewise:
        return tiled.LANEWISE
    return tiled.ROUNDED if needs_nudge else tiled.FLOORED if product.shift else tiled.EXACT


def _stage(register: FixedRegister) -> tiled.Stage:
    dropped = max(register.shift, 0)
    unit, sign = 1 << dropped, -(1 << 31)
    almost_half, half, almost_one = (unit - 1) // 2, unit // 2, unit - 1
    probe, nudges = {
        NEAREST_EVEN: (unit, (almost_half, half)),
        NEAREST_AWAY: (sign, (half, almost_half)),
        NEAREST_UP: (0, (half, 0)),
        TOWARD_ZERO: (sign, (0, almost_one)),
        FLOOR: (0, (0, 0)),
        CEIL: (0, (almost_one, 0)),
        ODD: (unit, (almost_one, 0)),
    }[register.rounding]
    limit = tiled.UNLIMITED if not register.bits else tiled.WRAPS if register.wraps else tiled.SATURATES
    return tiled.Stage(dropped, max(-register.shift, 0), probe, nudges, limit, (1 << register.bits) // 2)


def _pipeline(kind: int, stages: Stages, ends: Array) -> tiled.Pipeline:
    has_partials = bool(stages.partial.bits or stages.partial.shift)
    inner = stages.partial if has_partials else stages.accumulator
    first_ks = np.flatnonzero(np.append(True, ends == ENDS_PARTIAL)) if has_partials else np.array([0, len(ends)])
    has_trees = bool(inner.shift) or not ends.all()  # A product that the register rounds counts as a tree of one.
    registers = _stage(stages.product), _stage(inner), _stage(stages.accumulator)
    return tiled.Pipeline(kind, *registers, has_trees, has_partials, ends, flat(first_ks, np.int64))


def _with_spare(data: Array, spare: int) -> Array:
    """The data as int16, with room for the last tile to read past its end."""
    if not spare:
        return flat(data, np.int16)
    longer = aligned(len(data) + spare, np.int16)
    longer[: len(data)] = data
    return flat(longer)
