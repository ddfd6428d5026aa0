"""The `paired` kernel: exact products of int16 operands, two to a 32-bit lane, into one register.

A tile of outputs is first summed as if the accumulator were unlimited, a block of k at a time. Inside a
block no running sum exceeds (|before| + |after| + ‖a‖·‖b‖) / 2, by Cauchy-Schwarz. Only a block where that
bound passes the widest sum seen so far is walked product by product, and only a tile that is then seen
to leave the accumulator's range is redone with the real register. Widths and counts are still exact.

With VNNI, the first pass takes bytes, four to a lane. It wants a's unsigned, so they carry an offset, whose share
each block takes out again.
"""

import math
from typing import NamedTuple

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.registers import FixedRegister, limited, magnitude
from hwsim.arith.tile import VECTOR_BITS, Shape, Tile
from hwsim.arith.vector import (
    across,
    any_negative,
    bit_length,
    column_peaks,
    copy,
    count_changes,
    differs,
    down,
    fill,
    half_height,
    half_lanes,
    height,
    keep_separate,
    load,
    merged,
    one_row,
    sign_extend,
    store,
    total,
    width,
)
from hwsim.arith.vector_dots import add_dots, pair_dot, terms
from hwsim.datapaths.integer.loops import narrow
from hwsim.datapaths.layout import CONTINUES, Rows, Share, Terms, TileCorner, load_terms, store_terms

BLOCK = 64
_BLOCK_PAIRS = BLOCK // 2


class Panels(NamedTuple):
    """b, with several k in a word. For each block of k, a column has its Euclidean norm, rounded up, and its total."""

    words: Array
    norms: Array
    totals: Array


class Strip(NamedTuple):
    """Zeroed room for some rows of a, and their blocks' norms."""

    rows: int
    pairs: Array
    halves: Array
    """The pairs, seen as int16."""
    words: Array
    """The pairs again, or with VNNI the bytes of a + offset."""
    bytes: Array
    """The words, seen as uint8."""
    offset: int
    norms: Array


class _Cursor(NamedTuple):
    """Where one tile's operands lie in a's pairs, b's words and the norms of both."""

    a_at: int
    a_stride: int
    b_at: int
    a_norms_at: int
    b_norms_at: int
    blocks: int


def tile_shape(isa: str) -> Shape:
    """Half of the vector registers hold sums."""
    return Shape(isa, 32, rows=8 if VECTOR_BITS[isa] == 512 else 4, vectors=2)


@inlined
def _norm(sum_of_squares: int) -> int:
    return int(math.sqrt(sum_of_squares)) + 1


@kernel
def pack(shape: Shape, b: Array, depth: int, cols: int, first: int, end: int, panels: Panels) -> None:
    """Lay (G, depth, cols) out in panels as wide as a tile, each contiguous along k."""
    line, wide = one_row(shape), width(shape)
    panels_per_batch, words, blocks = -(-cols // wide), -(-depth // terms(shape)), -(-depth // BLOCK)
    bits, block_words = 32 // terms(shape), BLOCK // terms(shape)
    for block in range(blocks):
        for panel in range(first, end):
            batch, col = panel // panels_per_batch, panel % panels_per_batch * wide
            squares = totals = fill(line, 0)
            for word in range(block * block_words, min((block + 1) * block_words, words)):
                packed = fill(line, 0)
                for term in range(terms(shape)):
                    k = word * terms(shape) + term
                    one = load(line, b, (batch * depth + k) * cols + col, 0, depth - k, cols - col)
                    packed |= (one & (1 << bits) - 1) << bits * term
                    squares, totals = squares + pair_dot(one & 0xFFFF, one), totals + one
                store(packed, panels.words, (panel * words + word) * wide, 0, 1, wide)
            at = (panel * blocks + block) * wide
            store(totals, panels.totals, at, 0, 1, wide)
            store(squares, panels.norms, at, 0, 1, wide)
            for i in range(at, at + wide):
                panels.norms[i] = _norm(panels.norms[i])


@inlined
def _gather(a: Rows, runs: Array, at: int, halves: Array, into: int) -> None:
    """Copy one row of a. `runs` lists the k at which a.ks stops counting up by one."""
    for run in range(len(runs) - 1):
        k, length = runs[run], runs[run + 1] - runs[run]
        if length == 1:
            halves[into + k] = a.data[at + a.ks[k]]
        else:
            copy(halves, into + k, a.data, at + a.ks[k], length)


@inlined
def _measure(shape: Shape, strip: Strip, row: int, stride: int, blocks: int) -> None:
    """For each block of the tile that begins at `row`, the largest norm among its rows."""
    line = one_row(shape)
    for block in range(blocks):
        largest = 0
        for at in range(row * stride + block * _BLOCK_PAIRS, (row + height(shape)) * stride, stride):
            squares = fill(line, 0)
            for pair in range(0, _BLOCK_PAIRS, width(line)):
                both = across(line, strip.pairs, at + pair)
                squares += pair_dot(both, both)
            largest = max(largest, total(squares))
        strip.norms[row * blocks + block] = _norm(largest)


@inlined
def _fill(shape: Shape, strip: Strip, a: Rows, runs: Array, batch: int, top: int, count: int, blocks: int) -> None:
    stride, tall, line = len(strip.pairs) // strip.rows, height(shape), half_lanes(one_row(shape))
    whole_tiles = -(-count // tall) * tall
    for row in range(count):
        _gather(a, runs, a.batches[batch] + a.rows[top + row], strip.halves, 2 * row * stride)
    strip.pairs[count * stride : whole_tiles * stride] = 0
    for row in range(0, count, tall):
        _measure(shape, strip, row, stride, blocks)
    if terms(shape) == 4:
        for at in range(0, 2 * whole_tiles * stride, width(line)):
            store(across(line, strip.halves, at) + strip.offset, strip.bytes, at, 0, 1, width(line))


@inlined
def _product(like: Tile, a: Strip, b: Panels, at: _Cursor, pair: int, half: int) -> Tile:
    """Product 2·pair + half."""
    if terms(like) == 4:
        four = across(like, b.words, at.b_at + (pair >> 1) * width(like))
        both = sign_extend(four >> 16 * (pair & 1) + 8 * half, 8) << 16 * half
    else:
        both = across(like, b.words, at.b_at + pair * width(like))
    return pair_dot(down(like, a.pairs, at.a_at + pair, at.a_stride), both & (0xFFFF << 16 * half))


@inlined
def _add_block(sums: Tile, a: Strip, b: Panels, at: _Cursor, block: int, length: int) -> Tile:
    first, shift = block * (BLOCK // terms(sums)), terms(sums) // 4
    for word in range(-(-length // terms(sums))):
        row_words = down(sums, a.words, (at.a_at >> shift) + first + word, at.a_stride >> shift)
        sums = add_dots(sums, row_words, across(sums, b.words, at.b_at + (first + word) * width(sums)))
    if terms(sums) == 4:
        sums -= pair_dot(across(sums, b.totals, at.b_norms_at + block * width(sums)), a.offset)
    return sums


@inlined
def _travel(like: Tile, a: Strip, b: Panels, at: _Cursor, block: int) -> Tile:
    """For each column, a bound on the summed magnitudes of a block's products."""
    b_norms = across(one_row(like), b.norms, at.b_norms_at + block * width(like))
    return pair_dot(b_norms, down(b_norms, a.norms, at.a_norms_at + block, 0))


@inlined
def _walk_back(sums: Tile, a: Strip, b: Panels, at: _Cursor, ends: Array, first_k: int, end_k: int) -> int:
    """From the sums after a block, the bit length of the largest that the accumulator held within it."""
    keep_separate(sums)
    seen = merged(fill(sums, 0))
    for k in range(end_k - 1, first_k - 1, -1):
        if ends[k]:
            seen |= merged(magnitude(sums))
        sums -= _product(sums, a, b, at, k >> 1, k & 1)
    return int(bit_length(seen))


@inlined
def _ceiling(own: int, seen: int, bits: int) -> int:
    """Twice the largest sum that would tell nothing new: neither a wider sum, nor this tile's first overflow."""
    known = max(own, seen)
    return (2 << min(known, bits - 1 if own < bits else known, 30)) - 1


@inlined
def _sum_unlimited(sums: Tile, a: Strip, b: Panels, at: _Cursor, ends: Array, bits: int, seen: int) -> tuple[Tile, int]:
    """The sums, and their largest bit length on the way; that is exact where it reaches `bits` or passes `seen`."""
    own, before = bit_length(magnitude(sums)), column_peaks(sums)
    ceiling = _ceiling(own, seen, bits)
    for block in range(at.blocks):
        first_k, end_k = block * BLOCK, (block + 1) * BLOCK
        if end_k <= len(ends):  # A constant length spares the loop its preamble.
            sums = _add_block(sums, a, b, at, block, BLOCK)
        else:
            sums, end_k = _add_block(sums, a, b, at, block, len(ends) - first_k), len(ends)
        after = column_peaks(sums)
        twice_bound = before + after + _travel(sums, a, b, at, block)
        if any_negative(ceiling - twice_bound):
            if ends[end_k - 1]:
                own = max(own, bit_length(magnitude(sums)))
            if any_negative(_ceiling(own, seen, bits) - twice_bound):
                own = max(own, _walk_back(sums, a, b, at, ends, first_k, end_k))
            ceiling = _ceiling(own, seen, bits)
        before = after
    return sums, own


@inlined
def _written(sums: Tile, events: Tile, register: FixedRegister) -> tuple[Tile, Tile]:
    held = limited(sums, register)
    return held, count_changes(held, sums, events)


@inlined
def _step_trees(
    sums: Tile, a: Strip, b: Panels, at: _Cursor, ends: Array, first_k: int, end_k: int, register: FixedRegister
) -> tuple[Tile, int]:
    events = fill(one_row(sums), 0)
    for k in range(first_k, end_k):
        sums += _product(sums, a, b, at, k >> 1, k & 1)
        if ends[k]:
            sums, events = _written(sums, events, register)
    return sums, total(events)


@inlined
def _step_products(
    sums: Tile, a: Strip, b: Panels, at: _Cursor, first_k: int, end_k: int, register: FixedRegister
) -> tuple[Tile, int]:
    """An odd depth ends with a product of zero, which changes nothing."""
    events = fill(one_row(sums), 0)
    for pair in range(first_k >> 1, (end_k + 1) >> 1):
        sums, events = _written(sums + _product(sums, a, b, at, pair, 0), events, register)
        sums, events = _written(sums + _product(sums, a, b, at, pair, 1), events, register)
    return sums, total(events)


@inlined
def _sum_limited(
    start: Tile, a: Strip, b: Panels, at: _Cursor, ends: Array, register: FixedRegister, has_trees: bool
) -> tuple[Tile, int]:
    """The sums in the real register, and their overflows."""
    keep_separate(start)
    sums = limited(start, register)
    overflows = total(differs(sums, start))
    for block in range(at.blocks):
        first_k, end_k = block * BLOCK, min((block + 1) * BLOCK, len(ends))
        if bit_length(column_peaks(sums) + _travel(sums, a, b, at, block)) < register.bits:
            sums, events = _add_block(sums, a, b, at, block, end_k - first_k), 0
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
    runs: Array,
    b: Panels,
    narrow_b: Array,
    ends: Array,
    start: Terms,
    finish: Terms,
    register: FixedRegister,
    out: Terms,
    strip: Strip,
    seen: int,
) -> tuple[int, int]:
    """Returns the overflows, and `seen` raised to the bit length of the largest unlimited running sum.

    `narrow_b` has b as `narrow` takes it, if the register and each product fit 16 bits and there are no trees.
    Otherwise it is empty.
    """
    depth, cols, tall, wide = len(ends), out.row_stride, height(shape), width(shape)
    words, blocks, stride = -(-depth // terms(shape)), -(-depth // BLOCK), len(strip.pairs) // strip.rows
    # Clamping and counting need registers of their own.
    half = half_height(shape)
    overflows, has_trees = 0, False
    for end in ends:
        has_trees |= end == CONTINUES
    for batch in range(job.first_batch, job.end_batch):
        for top in range(job.first_row, job.end_row, strip.rows):
            count = min(strip.rows, job.end_row - top)
            _fill(shape, strip, a, runs, batch, top, count, blocks)
            for col in range(job.first_col, job.end_col, wide):
                panel = batch * -(-cols // wide) * wide + col
                for row in range(0, count, tall):
                    at = _Cursor(row * stride, stride, panel * words, row * blocks, panel * blocks, blocks)
                    place = TileCorner(batch, top + row, col, count - row, cols - col)
                    sums, own = _sum_unlimited(load_terms(shape, start, place), strip, b, at, ends, register.bits, seen)
                    sums += load_terms(shape, finish, place)
                    own = max(own, bit_length(magnitude(sums)))
                    seen = max(seen, own)
                    if own < register.bits:
                        store_terms(sums, out, place)
                    elif len(narrow_b):
                        left, right = strip.halves[2 * at.a_at :], narrow_b[panel * (depth + 1) :]
                        first = load_terms(shape, start, place)
                        sums, events = _sum_narrow(first, left, 2 * stride, right, depth, register, out, place)
                        overflows += events + _finished(sums, finish, register, out, place)
                    else:
                        for part in range(row, min(row + tall, count), height(half)):
                            at = _Cursor(part * stride, stride, at.b_at, at.a_norms_at, at.b_norms_at, blocks)
                            place = TileCorner(batch, top + part, col, count - part, cols - col)
                            held = load_terms(half, start, place)
                            held, events = _sum_limited(held, strip, b, at, ends, register, has_trees)
                            overflows += events + _finished(held, finish, register, out, place)
    return overflows, seen
