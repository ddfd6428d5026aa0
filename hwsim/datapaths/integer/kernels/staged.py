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
from hwsim.datapaths.jobs import as_panels, as_terms, jobs, new_outputs
from hwsim.datapaths.plan import ANY, Call, Kernel, Plan
from hwsim.datapaths.result import Sums
from hwsim.spec.stages import product_table

_STAGED_CHECK = SelfCheck("integer datapaths with stages", staged.accumulate)


class StagedKernel(Kernel):
    """Every stage, one product at a time, in lanes of 32 to 128 bits."""

    implements: ClassVar = WITH_STAGES | dict.fromkeys(("product.multiplier", "product.drop_bits"), ANY)
    _COST = 8
    """One product costs this many of the paired kernel's."""

    def run(self, plan: Plan, call: Call) -> Sums:
        work = LaidOutCall.of(plan, call)
        stages, reach, ends = bounded(self.spec, work, self._table)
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
            given = a, b.side_by_side, panels, ends, first, last, self._multiplier, stages, out, counts
            outcomes = run_all(
                lambda job: staged.accumulate(tile, job, *given), jobs(shape, self._COST * len(ends), tile)
            )
            overflows = {stage: sum(one[i] for one in outcomes) for i, stage in enumerate(stages._fields)}
            by_output = counts.data.reshape(shape) if call.maps_overflows else None
            return Totals(
                out.data.reshape(shape), overflows, 1 + max((one[3] for one in outcomes), default=0), by_output
            )

        return work.sums(_STAGED_CHECK(self.isa, launch))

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
