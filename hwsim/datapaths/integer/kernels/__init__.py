"""The integer datapath's kernels: what each accepts, and how it packs operands and launches its loop."""

from typing import Any

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat, largest_magnitude
from hwsim.arith.modes import Overflow, Rounding
from hwsim.arith.registers import FixedRegister
from hwsim.datapaths.integer.loops.staged import Stages
from hwsim.datapaths.integer.operands import LaidOutCall
from hwsim.datapaths.layout import ENDS_PARTIAL
from hwsim.datapaths.plan import ANY, ROUNDINGS
from hwsim.spec import Spec
from hwsim.spec.keys import FLOAT_DETAILS

_OVERFLOWS = ("saturate", "wrap", "error")
ONE_REGISTER: dict[str, Any] = {
    "zero_points": ("subtract", "unsupported"),
    "bias.bits": ANY,
    "accumulator.format": ("exact",),
    **dict.fromkeys(("accumulator.bits", "accumulator.fraction_bits"), ANY),
    **dict.fromkeys(("inputs.flush_subnormals", "weights.flush_subnormals"), ANY),
    **dict.fromkeys(("product.overflow", "partial.overflow", "accumulator.overflow"), _OVERFLOWS),
    **dict.fromkeys(("product.rounding", "partial.rounding", "accumulator.rounding"), (*ROUNDINGS, None)),
    # A float preset may have left these behind. They act only on float registers.
    **dict.fromkeys(("tree.rounding", "tree.overflow", "accumulator.nan", "accumulator.random_bits"), ANY),
    **dict.fromkeys(("partial.random_bits", *FLOAT_DETAILS), ANY),
}
"""Exact products, added one at a time to an accumulator that starts with the bias."""
WITH_STAGES: dict[str, Any] = ONE_REGISTER | {
    "bias.position": ("last", "output"),
    **dict.fromkeys(("product.bits", "tree.size", "partial.bits", "partial.fraction_bits", "partial.terms"), ANY),
}


def bounded(spec: Spec, work: LaidOutCall, table: Array | None = None) -> tuple[Stages, int, Array]:
    """The stages without the limits that cannot be reached, a bound on every number in a kernel, and where sums end."""
    b, outer = work.weights, largest_magnitude(work.first) + largest_magnitude(work.last)
    a_most, depth, point = work.a_span.most, len(b.ends), spec.fraction_bits

    def under(column_weight: int) -> tuple[Stages, int]:
        # Bounds on one product and on a whole sum, in the units of the stage at hand.
        one, whole = a_most * b.most, a_most * column_weight
        if table is not None:
            one = max(largest_magnitude(table), table.size)
            whole = one * max(depth, 1)
        registers: list[FixedRegister] = []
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
                FixedRegister(
                    shift, (level.rounding or Rounding.NEAREST_EVEN).number, bits, int(level.overflow is Overflow.WRAP)
                )
            )
        return Stages(*registers), reach

    stages, reach = under(b.most * depth)
    if reach >= 1 << 29:
        stages, reach = under(b.heaviest_column)
    # A partial sum that neither rounds nor overflows is only a larger adder tree.
    ends = b.ends if stages.partial.bits or stages.partial.shift else b.ends * (b.ends == ENDS_PARTIAL)
    return stages, reach, flat(ends)
