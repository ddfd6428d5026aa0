"""Running the array's kernels: prove which registers cannot overflow, then take the fastest kernel left."""

from functools import cached_property, partial

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat, largest_magnitude
from hwsim.arith.modes import Overflow, Rounding
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import run_all
from hwsim.engine.jobs import Totals, as_panels, as_terms, check_depth, jobs, new_outputs
from hwsim.engine.paired import PairedSummation
from hwsim.formats.spans import Span
from hwsim.kernels import paired, staged
from hwsim.kernels.layout import ENDS_PARTIAL, Rows, Terms
from hwsim.kernels.registers import Register
from hwsim.spec import Spec
from hwsim.spec.stages import product_table

_STAGED_COST = 8
_STAGED = SelfCheck("integer datapaths with stages", staged.accumulate)


class Summation:
    """A (G, K, N) right operand as the multipliers see it, packed for each kernel on first use.

    If `lanewise`, each column meets a left operand of its own.
    """

    def __init__(self, isa: str, spec: Spec, b: Array, ends: Array, lanewise: bool) -> None:
        check_depth(b.shape[1])
        self.isa, self.spec, self.b, self.ends, self.lanewise = isa, spec, b, ends, lanewise
        self.b_most, self._table = largest_magnitude(b), product_table(spec)
        self._paired = PairedSummation(isa, spec.accumulator, b)
        self._panels: dict[tuple[int, np.dtype], Array] = {}

    def run(self, a: Rows, a_span: Span, start: Array, finish: Array, map_overflows: bool) -> Totals:
        """`start` and `finish` join the accumulator before and after the products."""
        shape = (len(a.batches), len(a.rows), self.b.shape[2])
        a_most, outer = a_span.most, largest_magnitude(start) + largest_magnitude(finish)
        stages, reach = self._bounded(a_most, self.b_most * len(self.ends), outer)
        if reach >= 1 << 29:
            stages, reach = self._bounded(a_most, self._heaviest_column, outer)
        ends = self.ends
        if not (stages.partial.bits or stages.partial.shift):  # Then it is only a larger adder tree.
            ends = ends * (ends == ENDS_PARTIAL)
        lane_bits = next(bits for bits in (32, 64, 128) if reach < 1 << (bits - 1))
        first, last = (as_terms(x, shape, _stored_type(lane_bits)) for x in (start, finish))

        is_plain = not any(s.shift for s in stages) and not (stages.product.bits or stages.partial.bits)
        # Its proofs hold a block's norm in 16 bits, and twice any sum plus a product of norms in 32.
        norms = [int(paired.BLOCK**0.5 * most) + 2 for most in (a_most, self.b_most)]
        fits = max(norms) < 1 << 15 and 2 * reach + norms[0] * norms[1] < 1 << 31 and a.data.dtype == np.int16
        if is_plain and fits and not (self.lanewise or map_overflows) and self._table is None:
            return self._paired.run(a, a_span, flat(ends), first, last, shape)
        work = partial(self._run_staged, a, flat(ends), first, last, shape, stages, lane_bits, map_overflows)
        return _STAGED(self.isa, work)

    @cached_property
    def _multiplier(self) -> staged.Table:
        if self._table is None:
            return staged.Table(flat(np.empty(0, np.int64)), 0, 0)
        a_bits, b_bits = (n.bit_length() - 1 for n in self._table.shape)
        return staged.Table(flat(np.append(self._table, np.full(64, -1))), a_bits, b_bits)

    @cached_property
    def _fits_int16(self) -> bool:
        return self.b_most <= 1 << 15 and int(self.b.max(initial=0)) < 1 << 15

    @cached_property
    def _heaviest_column(self) -> int:
        return int(np.abs(self.b, dtype=np.int64).sum(axis=1).max(initial=0))

    def _bounded(self, a_most: int, column_weight: int, outer: int) -> tuple[staged.Stages, int]:
        """The stages, without the limits that cannot be reached, and a bound on every number in the kernel."""
        spec, depth, point = self.spec, len(self.ends), self.spec.fraction_bits
        # Bounds on one product and on a whole sum, in the units of the stage at hand.
        one, whole = a_most * self.b_most, a_most * column_weight
        if self._table is not None:
            one = max(largest_magnitude(self._table), self._table.size)
            whole = one * max(depth, 1)
        registers: list[Register] = []
        reach = whole
        for level, terms, shift in (
            (spec.product, 1, point.exact_product - point.product),
            (spec.partial, spec.partial_terms or depth, point.product - point.partial),
            (spec.accumulator, depth, point.partial - point.accumulator),
        ):
            if shift > 0:  # Each rounding adds less than 1.
                reach = max(reach, whole + (1 << shift))
                one, whole = (one >> shift) + 1, (whole >> shift) + depth
            else:
                one, whole = one << -shift, whole << -shift
            most = whole + outer if level is spec.accumulator else min(one * terms, whole)
            reach = max(reach, whole, most, 1 << abs(shift))
            bits = level.bits if level.bits and most >= 1 << (level.bits - 1) else 0
            registers.append(
                Register(
                    shift, (level.rounding or Rounding.NEAREST_EVEN).number, bits, int(level.overflow is Overflow.WRAP)
                )
            )
        return staged.Stages(*registers), reach

    def _in_panels(self, width: int, dtype: np.dtype) -> Array:
        if (width, dtype) not in self._panels:
            self._panels[width, dtype] = as_panels(self.b, width, dtype)
        return self._panels[width, dtype]

    def _run_staged(
        self,
        a: Rows,
        ends: Array,
        start: Terms,
        finish: Terms,
        shape: tuple[int, ...],
        stages: staged.Stages,
        lane_bits: int,
        map_overflows: bool,
        isa: str,
    ) -> Totals:
        tile = staged.tile_shape(isa, lane_bits)
        if not self._fits_int16:
            a = a._replace(data=flat(a.data, np.int64))
        panels, out = self._in_panels(tile.cols, a.data.dtype), new_outputs(shape, _stored_type(lane_bits))
        counts = new_outputs(shape if map_overflows else (0, 0, 0), np.dtype(np.int32))
        outcomes = run_all(
            lambda job: staged.accumulate(
                tile, job, a, self.lanewise, panels, ends, start, finish, self._multiplier, stages, out, counts
            ),
            jobs(shape, _STAGED_COST * len(ends), tile),
        )
        overflows = {stage: sum(one[i] for one in outcomes) for i, stage in enumerate(stages._fields)}
        observed_bits = 1 + max((one[3] for one in outcomes), default=0)
        return Totals(
            out.data.reshape(shape), overflows, observed_bits, counts.data.reshape(shape) if map_overflows else None
        )


def _stored_type(lane_bits: int) -> np.dtype:
    return np.dtype(np.int32 if lane_bits == 32 else np.int64)
