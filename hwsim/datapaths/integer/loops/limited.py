"""The `paired` kernel's second pass: tiles that might overflow are summed again, in the real register.

Operands are int16 here, two to a word. Blocks of k that provably cannot overflow skip the check after each product.
"""

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.registers import FixedRegister, limited
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import (
    bit_length,
    column_least,
    column_most,
    count_changes,
    differs,
    fill,
    half_height,
    half_lanes,
    height,
    keep_separate,
    maximum,
    one_row,
    total,
    width,
)
from hwsim.datapaths.integer.loops import narrow
from hwsim.datapaths.integer.loops.paired import (
    DOUBTFUL,
    Copies,
    Cursor,
    Panels,
    Strip,
    add_block,
    fill_strip,
    product,
    travel,
)
from hwsim.datapaths.layout import CONTINUES, Rows, Share, Terms, TileCorner, load_terms, store_terms


@inlined
def _written(sums: Tile, events: Tile, register: FixedRegister) -> tuple[Tile, Tile]:
    held = limited(sums, register)
    return held, count_changes(held, sums, events)


@inlined
def _step_trees(
    sums: Tile, a: Strip, b: Panels, at: Cursor, ends: Array, first_k: int, end_k: int, register: FixedRegister
) -> tuple[Tile, int]:
    events = fill(one_row(sums), 0)
    for k in range(first_k, end_k):
        sums += product(sums, a, b, at, k >> 1, k & 1)
        if ends[k]:
            sums, events = _written(sums, events, register)
    return sums, total(events)


@inlined
def _step_products(
    sums: Tile, a: Strip, b: Panels, at: Cursor, first_k: int, end_k: int, register: FixedRegister
) -> tuple[Tile, int]:
    """An odd depth ends with a product of zero, which changes nothing."""
    events = fill(one_row(sums), 0)
    for pair in range(first_k >> 1, (end_k + 1) >> 1):
        sums, events = _written(sums + product(sums, a, b, at, pair, 0), events, register)
        sums, events = _written(sums + product(sums, a, b, at, pair, 1), events, register)
    return sums, total(events)


@inlined
def _sum_limited(
    start: Tile, a: Strip, b: Panels, at: Cursor, ends: Array, register: FixedRegister, has_trees: bool
) -> tuple[Tile, int]:
    """The sums in the real register, and their overflows."""
    keep_separate(start)
    sums = limited(start, register)
    overflows = total(differs(sums, start))
    for block in range(b.blocks):
        first_k, end_k = block * b.block, min((block + 1) * b.block, len(ends))
        peaks = maximum(column_most(sums), 0 - column_least(sums))
        if bit_length(peaks + travel(sums, a, b, at, block)) < register.bits:
            sums, events = add_block(sums, a, b, at, first_k, end_k), 0
        elif has_trees:
            sums, events = _step_trees(sums, a, b, at, ends, first_k, end_k, register)
        elif register.wraps:  # Constant arguments give each case a loop of its own, without the other's branches.
            sums, events = _step_products(sums, a, b, at, first_k, end_k, FixedRegister(0, 0, register.bits, 1))
        else:
            sums, events = _step_products(sums, a, b, at, first_k, end_k, FixedRegister(0, 0, register.bits, 0))
        overflows += events
    return sums, overflows


@inlined
def _sum_narrow(
    start: Tile, a: Array, stride: int, b: Array, depth: int, register: FixedRegister, out: Terms, place: TileCorner
) -> tuple[Tile, int]:
    """`_sum_limited` in 16-bit lanes. The sums change their width by passing through `out`."""
    keep_separate(start)
    first = limited(start, register)
    store_terms(first, out, place)
    sums, overflows = narrow.add_products(load_terms(half_lanes(start), out, place), a, stride, b, depth, register)
    store_terms(sums, out, place)
    return load_terms(start, out, place), overflows + total(differs(first, start))


@inlined
def _finished(held: Tile, finish: Terms, register: FixedRegister, out: Terms, place: TileCorner) -> int:
    """Adds the last terms and stores the result. Returns the overflows of that."""
    held += load_terms(held, finish, place)
    final = limited(held, register)
    store_terms(final, out, place)
    return int(total(differs(final, held)))


@kernel
def accumulate(
    shape: Shape,
    job: Share,
    a: Rows,
    copies: Copies,
    strip: Strip,
    b: Panels,
    ends: Array,
    start: Terms,
    finish: Terms,
    out: Terms,
    narrow_b: Array,
    register: FixedRegister,
) -> int:
    """Replaces each `DOUBTFUL` tile, and returns the overflows.

    `narrow_b` has b as `narrow` takes it, if the register and each product fit 16 bits and there are no trees.
    Otherwise it is empty.
    """
    depth, cols, tall, wide = len(ends), out.row_stride, height(shape), width(shape)
    half = half_height(shape)  # Clamping and counting need registers of their own.
    overflows, has_trees = 0, False
    for end in ends:
        has_trees |= end == CONTINUES
    for batch in range(job.first_batch, job.end_batch):
        for top in range(job.first_row, job.end_row, strip.rows):
            count = min(strip.rows, job.end_row - top)
            fill_strip(shape, strip, a, copies, batch, top, count)
            for col in range(job.first_col, job.end_col, wide):
                panel = batch * -(-cols // wide) + col // wide
                for row in range(0, count, tall):
                    if out.data[batch * out.batch_stride + (top + row) * cols + col] != DOUBTFUL:
                        continue
                    if len(narrow_b):
                        place = TileCorner(batch, top + row, col, count - row, cols - col)
                        left, right = strip.numbers[2 * row * strip.stride :], narrow_b[panel * wide * (depth + 1) :]
                        first = load_terms(shape, start, place)
                        sums, events = _sum_narrow(first, left, 2 * strip.stride, right, depth, register, out, place)
                        overflows += events + _finished(sums, finish, register, out, place)
                        continue
                    for part in range(row, min(row + tall, count), height(half)):
                        place, at = (
                            TileCorner(batch, top + part, col, count - part, cols - col),
                            Cursor(part, panel, depth),
                        )
                        held, events = _sum_limited(
                            load_terms(half, start, place), strip, b, at, ends, register, has_trees
                        )
                        overflows += events + _finished(held, finish, register, out, place)
    return overflows
