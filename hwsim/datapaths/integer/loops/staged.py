"""The `staged` kernel: every stage, one product at a time, in lanes of 32, 64 or 128 bits."""

from typing import NamedTuple

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.registers import FixedRegister, aligned, limited, magnitude
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import across, bit_length, differs, down, fill, gather, load, merged, total, width
from hwsim.datapaths.layout import ENDS_PARTIAL, Rows, Share, Terms, TileCorner, load_terms, store_terms


class Stages(NamedTuple):
    product: FixedRegister
    partial: FixedRegister
    accumulator: FixedRegister


class ProductTable(NamedTuple):
    """A multiplier's products, by the two codes side by side; then a tile's width of −1. Empty for an exact one."""

    products: Array
    a_bits: int
    b_bits: int


def tile_shape(isa: str, bits: int) -> Shape:
    """A tile is one row of outputs: the order along k belongs to the hardware, so lanes run across columns."""
    return Shape(isa, bits, rows=1, vectors=4 if isa == "avx512" and bits <= 64 else 2)


@inlined
def _written(x: Tile, register: FixedRegister, events: Tile) -> tuple[Tile, Tile]:
    if register.bits == 0:
        return x, events
    held = limited(x, register)
    return held, events + differs(held, x)


@inlined
def _forced(x: Tile, masks: Array | None, stage: int, k: int, place: TileCorner) -> Tile:
    """`masks` is (stage, keep or toggle, k, column), where one column may stand for all."""
    if masks is None:
        return x
    keep, toggle = masks[stage, 0, k], masks[stage, 1, k]
    if len(keep) == 1:
        return x & keep[0] ^ toggle[0]
    return x & load(x, keep, place.col, 0, 1, place.cols) ^ load(x, toggle, place.col, 0, 1, place.cols)


@kernel
def accumulate(
    shape: Shape,
    job: Share,
    a: Rows,
    lanewise: bool,
    panels: Array,
    ends: Array,
    start: Terms,
    finish: Terms,
    table: ProductTable,
    stages: Stages,
    out: Terms,
    counts: Terms,
    masks: Array | None,
) -> tuple[int, int, int, int]:
    """Returns each stage's overflows, and the bit length of the largest unlimited running sum.

    If `lanewise`, column n takes its own a, n elements further on: a depthwise convolution.
    `counts`, unless it is empty, receives the overflows of each output. `masks` are those of faulty registers.
    """
    depth, cols, wide = len(ends), out.row_stride, width(shape)
    zero = fill(shape, 0)
    seen = merged(zero)
    in_products = in_partials = in_accumulators = 0
    for batch in range(job.first_batch, job.end_batch):
        for col in range(job.first_col, job.end_col, wide):
            b_at = (batch * -(-cols // wide) * wide + col) * depth
            # A table may give a product even where the panel has only filling.
            is_output = (
                load(shape, table.products, len(table.products) - wide, 0, 1, cols - col)
                if len(table.products)
                else zero
            )
            for row in range(job.first_row, job.end_row):
                a_at = a.batches[batch] + a.rows[row]
                place = TileCorner(batch, row, col, 1, cols - col)
                unlimited = load_terms(shape, start, place)
                seen |= merged(magnitude(unlimited))
                held, accumulator_events = _written(unlimited, stages.accumulator, zero)
                held = _forced(held, masks, 2, depth, place)
                tree = partial = product_events = partial_events = zero

                for k in range(depth):
                    if lanewise:
                        x = load(shape, a.data, a_at + a.ks[k] + col, 0, 1, cols - col)
                    else:
                        x = down(shape, a.data, a_at + a.ks[k], 0)
                    y = across(shape, panels, b_at + k * wide)
                    if len(table.products):
                        index = ((x & ((1 << table.a_bits) - 1)) << table.b_bits) | (y & ((1 << table.b_bits) - 1))
                        product = aligned(gather(index, table.products) & is_output, stages.product)
                    else:
                        product = aligned(x * y, stages.product)
                    product, product_events = _written(product, stages.product, product_events)
                    tree += _forced(product, masks, 0, k, place)
                    if ends[k]:
                        partial += aligned(tree, stages.partial)
                        partial, partial_events = _written(partial, stages.partial, partial_events)
                        partial, tree = _forced(partial, masks, 1, k, place), zero
                    if ends[k] == ENDS_PARTIAL:
                        addend = aligned(partial, stages.accumulator)
                        held, accumulator_events = _written(held + addend, stages.accumulator, accumulator_events)
                        held = _forced(held, masks, 2, k, place)
                        unlimited += addend
                        seen |= merged(magnitude(unlimited))
                        partial = zero

                last = load_terms(shape, finish, place)
                held, accumulator_events = _written(held + last, stages.accumulator, accumulator_events)
                seen |= merged(magnitude(unlimited + last))
                store_terms(held, out, place)
                store_terms(product_events + partial_events + accumulator_events, counts, place)
                if stages.product.bits or stages.partial.bits or stages.accumulator.bits:
                    in_products += total(product_events)
                    in_partials += total(partial_events)
                    in_accumulators += total(accumulator_events)
    return in_products, in_partials, in_accumulators, bit_length(seen)
