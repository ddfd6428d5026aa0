"""The kernel that takes every integer spec."""

from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import run_all
from hwsim.datapaths.integer.kernels import WITH_STAGES, bounded
from hwsim.datapaths.integer.loops import staged
from hwsim.datapaths.integer.operands import LaidOutCall, LaidOutWeights, Totals
from hwsim.datapaths.interface import Masks
from hwsim.datapaths.jobs import as_panels, as_terms, jobs, new_outputs
from hwsim.datapaths.plan import ANY, Call, Kernel, Plan
from hwsim.datapaths.result import Sums
from hwsim.spec.fault_sites import holder_of
from hwsim.spec.faults import Site
from hwsim.spec.stages import product_table

_STAGED_CHECK = SelfCheck("integer datapaths with stages", staged.accumulate)


class StagedKernel(Kernel):
    """Every stage, one product at a time, in lanes of 32 to 128 bits."""

    implements: ClassVar = WITH_STAGES | dict.fromkeys(("product.multiplier", "product.drop_bits"), ANY)
    takes_forced_registers = True
    _COST = 8
    """One product costs this many of the paired kernel's."""

    def run(self, plan: Plan, call: Call) -> Sums:
        work = LaidOutCall.of(plan, call)
        stages, reach, ends = bounded(self.spec, work, self._table)
        masks = None
        if plan.datapath.forced:
            (stages, reach), ends = self._without_bounds(stages, reach, len(ends)), flat(work.weights.ends)
            idle, lanes = Masks.idle(len(ends) + 1), max(len(x.keep) for x in plan.datapath.forced.values())
            by_stage = [plan.datapath.forced.get(stage, idle) for stage in stages._fields]
            masks = np.array(
                [[np.broadcast_to(x.T, (len(ends) + 1, lanes)) for x in pair] for pair in by_stage], order="C"
            )
        lane_bits = next(bits for bits in (32, 64, 128) if reach < 1 << (bits - 1))
        dtype, b, a = np.dtype(np.int32 if lane_bits == 32 else np.int64), work.weights, work.a
        first, last = (as_terms(x, work.shape, dtype) for x in (work.first, work.last))
        if not plan.kept(self, partial(_fits_int16, b)):
            a = a._replace(data=flat(a.data, np.int64))

        def launch(isa: str) -> Totals:
            tile, shape = staged.tile_shape(isa, lane_bits), work.shape
            panels = plan.kept((self, tile.cols, a.data.dtype), lambda: as_panels(b.b, tile.cols, a.data.dtype))
            out = new_outputs(shape, dtype)
            counts = new_outputs(shape if call.maps_overflows else (0, 0, 0), np.dtype(np.int32))
            given = a, b.side_by_side, panels, ends, first, last, self._multiplier, stages, out, counts, masks
            outcomes = run_all(
                lambda job: staged.accumulate(tile, job, *given), jobs(shape, self._COST * len(ends), tile)
            )
            overflows = {stage: sum(one[i] for one in outcomes) for i, stage in enumerate(stages._fields)}
            by_output = counts.data.reshape(shape) if call.maps_overflows else None
            return Totals(
                out.data.reshape(shape), overflows, 1 + max((one[3] for one in outcomes), default=0), by_output
            )

        return work.sums(_STAGED_CHECK(self.isa, launch))

    def _without_bounds(self, stages: staged.Stages, reach: int, depth: int) -> tuple[staged.Stages, int]:
        """A faulty register may hold any of its values, whatever the operands."""
        spec, (_, partial, accumulator) = self.spec, stages
        widths = spec.product.bits, spec.partial.bits, spec.accumulator.bits
        guard = max(-partial.shift, 0) + max(-accumulator.shift, 0)
        tree = holder_of(spec, Site.PRODUCT).bits + depth.bit_length()
        limited = staged.Stages(*(x._replace(bits=bits or 0) for x, bits in zip(stages, widths, strict=True)))
        return limited, reach + (1 << min(max(max(tree, widths[1] or 0) + guard, widths[2]) + 1, 125))

    @cached_property
    def _table(self) -> Array | None:
        return product_table(self.spec)

    @cached_property
    def _multiplier(self) -> staged.ProductTable:
        if self._table is None:
            return staged.ProductTable(flat(np.empty(0, np.int64)), 0, 0)
        a_bits, b_bits = (n.bit_length() - 1 for n in self._table.shape)
        return staged.ProductTable(flat(np.append(self._table, np.full(64, -1))), a_bits, b_bits)


def _fits_int16(weights: LaidOutWeights) -> bool:
    return weights.most <= 1 << 15 and int(weights.b.max(initial=0)) < 1 << 15
