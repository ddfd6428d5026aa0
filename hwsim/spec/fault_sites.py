"""The registers that a datapath has for a fault to be in, and the refusal of faults that it cannot have."""

import math
from collections.abc import Iterator
from itertools import accumulate, product
from typing import TYPE_CHECKING, NamedTuple

from hwsim.arith.rounding import signed_width
from hwsim.formats import IntegerFormat
from hwsim.formats.spans import element_of, span_of
from hwsim.spec import stages
from hwsim.spec.faults import Fault, Kind, Site
from hwsim.spec.sections import Dataflow, Operands, Timing, ZeroPoints

if TYPE_CHECKING:
    from hwsim.spec.model import Spec

MAX_BITS = 64
_OPERANDS = {
    **dict.fromkeys((Site.INPUT, Site.ACTIVATION_MEMORY), "inputs"),
    **dict.fromkeys((Site.WEIGHT, Site.WEIGHT_MEMORY), "weights"),
}


class Holder(NamedTuple):
    """The register, or the net, that a fault is in."""

    stage: str
    """inputs, weights, product, partial, accumulator or net."""
    bits: int
    is_signed: bool
    first_bit: int = 0
    """Of a net, among all the nets that have faults."""

    def mask(self, bits: range) -> int:
        """These bits as an int64. A two's complement register's top bit takes all above it along."""
        ones = ((1 << len(bits)) - 1) << bits.start + self.first_bit
        top = self.bits - 1 if self.is_signed else MAX_BITS - 1
        return ones - (ones >> top << top + 1)


def holder_of(spec: "Spec", site: Site, net: str | None = None) -> Holder:
    if site in _OPERANDS:
        fmt = element_of(getattr(spec, _OPERANDS[site]).number_format)
        return Holder(_OPERANDS[site], fmt.bits, isinstance(fmt, IntegerFormat) and fmt.signed)
    if site is Site.NET:
        assert spec.tapped is not None
        widths = spec.tapped.taps
        return Holder(
            "net", widths[str(net)], False, dict(zip(widths, accumulate([0, *widths.values()]), strict=False))[str(net)]
        )
    if site is Site.PRODUCT:
        return Holder("product", spec.product.bits or _product_bits(spec), spec.product.format is None)
    stage = "partial" if site is Site.SUM and spec.partial.bits else "accumulator"
    return Holder(stage, getattr(spec, stage).bits, getattr(spec, stage).format in (None, "exact"))


def _product_bits(spec: "Spec") -> int:
    """The two's complement width that holds every product."""

    def ends(port: Operands) -> tuple[int, int]:
        span, fmt = span_of(port.number_format), port.number_format
        if not isinstance(fmt, IntegerFormat):
            return span.low, span.high
        if spec.zero_points is ZeroPoints.SUBTRACT:
            return 1 - (1 << fmt.bits), (1 << fmt.bits) - 1
        return (-(1 << fmt.bits - 1), (1 << fmt.bits - 1) - 1) if fmt.signed else (0, (1 << fmt.bits) - 1)

    table, dropped = stages.product_table(spec), spec.product.drop_bits
    products = [a * b for a, b in product(ends(spec.inputs), ends(spec.weights))]
    low, high = (min(products), max(products)) if table is None else (int(table.min()), int(table.max()))
    return signed_width(low >> dropped, -(-high >> dropped))


def sites_of(spec: "Spec") -> list[Site]:
    """The registers of a PE that a flip in one cycle may be in. The accumulator is left out where it is the sum."""
    sites = [Site.INPUT, Site.WEIGHT, Site.PRODUCT, Site.SUM, *[Site.ACCUMULATOR] * bool(spec.partial.bits)]
    return [site for site in sites if not any(_lacks(spec, site))]


def rows_with(spec: "Spec", site: Site) -> range:
    """Where sums pass down the columns, an adder tree or a partial sum has its register in its last row."""
    rows, lanes = spec.array.rows, math.ceil(spec.pe.rate)
    if site in (Site.INPUT, Site.WEIGHT, Site.PRODUCT) or spec.array.dataflow is Dataflow.OUTPUT_STATIONARY:
        return range(rows)
    is_last_level = site is Site.ACCUMULATOR and spec.partial.bits
    spans = [
        spec.partial_terms,
        None if is_last_level else spec.tree.size,
        spec.inputs.block_size,
        spec.weights.block_size,
    ]
    step = math.gcd(rows * lanes, *filter(None, spans))
    step = step // lanes if step % lanes == 0 else 1
    return range(step - 1, rows, step)


def fault_refusals(spec: "Spec") -> Iterator[str]:
    """The first one counts; later checks rely on the earlier ones."""
    protection, array = spec.protection, spec.array
    if spec.sparsity.is_on and spec.has_array_faults:
        yield "a sparse array has a storage and a schedule of its own, and takes no faults; turn sparsity off"
    for row, col in protection.bypassed:
        yield from (f"protection.bypass: {reason}" for reason in _missing_pe(spec, row, col))
    for col in protection.dead:
        yield from (f"protection.dead_columns: {reason}" for reason in _missing_pe(spec, None, col))
    if len(protection.dead) == array.cols:
        yield "protection.dead_columns leaves no column"
    if protection.bypass and array.dataflow is not Dataflow.WEIGHT_STATIONARY:
        yield "protection.bypass prunes a PE's weights, which needs array.dataflow: ws; use protection.dead_columns"
    if protection.bypass and not element_of(spec.weights.number_format).has_zero:
        yield f"protection.bypass prunes a PE's weights, and {spec.weights.format} has no zero"
    for number, fault in enumerate(spec.fault_list, 1):
        if fault.site is not Site.KV_MEMORY:
            yield from (f"faults: fault {number}: {reason}" for reason in _of_one(spec, fault))


def _missing_pe(spec: "Spec", row: int | None, col: int | None) -> Iterator[str]:
    for what, index, count in (("row", row, spec.array.rows), ("column", col, spec.array.cols)):
        if (index or 0) >= count:
            yield f"the array has {what}s 0 to {count - 1}, so there is no PE in {what} {index}"


def _of_one(spec: "Spec", fault: Fault) -> Iterator[str]:
    site, (row, col) = fault.site, fault.pe or (None, None)
    yield from _lacks(spec, site)
    holder = holder_of(spec, site, fault.net)
    name = f"the net {fault.net}" if fault.net else f"a value in {site}" if site.is_memory else f"the {site} register"
    yield from filter(None, [fault.misfit(holder.bits, name)])
    if holder.first_bit + holder.bits > MAX_BITS:
        yield f"{'the nets with faults have' if fault.net else name + ' has'} more than the limit of {MAX_BITS} bits"
    if site.is_memory:
        return
    yield from _missing_pe(spec, row, col)
    if row is not None and row not in (rows := rows_with(spec, site)):
        listed = ", ".join(map(str, rows[:4])) + "…" * (len(rows) > 4)
        yield f"this datapath adds {rows.step} rows of products at a time, so {name} is only in row {listed}"
    if fault.cycle is not None and spec.array.timing is Timing.UNMODELLED:
        yield "array.timing is unmodelled, so there are no cycles; set it, or give the flip a rate"
    if fault.kind is Kind.FLIP and spec.pe.rate not in (1, spec.tree.size):
        yield "a flip needs a PE that takes one product in a cycle, or one whole step; see pe.products_per_cycle"
    is_whole_sum = fault.kind is not Kind.FLIP and spec.array.dataflow is Dataflow.OUTPUT_STATIONARY
    if site is Site.NET and spec.pe.keeps_its_sum and not is_whole_sum:
        yield f"{spec.pe.name} keeps its own sum, so its nets take only stuck bits, under array.dataflow: os"


def _lacks(spec: "Spec", site: Site) -> Iterator[str]:
    """Why the datapath has no such site, or none that can be simulated."""
    pe = spec.pe
    if site in _OPERANDS:
        fmt = element_of(getattr(spec, _OPERANDS[site]).number_format)
        if not stages.takes_every_pattern(spec, _OPERANDS[site]):
            yield f"a fault could give a bit pattern that {fmt} leaves out; use a format that has them all"
    if site.is_memory:
        return
    if spec.tree.order:
        yield "tree.order moves products to other PEs than their operands', so only memories take faults here"
    if site is Site.NET and not pe.verilog:
        yield "only a PE in Verilog has nets; see pe.verilog"
    if site in _OPERANDS and pe.rate > 1:
        yield f"{pe.name} takes several operands in a cycle, so name its port as a net"
    if site is Site.PRODUCT and pe.name:
        yield f"the product is inside {pe.name}; name a net of a Verilog PE instead"
    if site is Site.PRODUCT and not stages.has_product_register(spec):
        yield "this datapath has no product register: its products join the sum unrounded; see product.format"
    if site in (Site.SUM, Site.ACCUMULATOR) and (pe.keeps_its_sum or (pe.model and pe.model.has_state)):
        yield f"{pe.name} keeps its sum in a form of its own; name a net of a Verilog PE instead"
