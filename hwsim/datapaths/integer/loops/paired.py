"""The `paired` kernel's first pass: exact sums of products, two to a 32-bit lane, as if the accumulator had no limit.

A tile of outputs is summed a block of k at a time. Inside a block, no running sum exceeds
(before + after + Σ|a·b|) / 2. The weights and a's format bound Σ|a·b|. If that is too coarse, the norms of both do, by
Cauchy-Schwarz. Only a block that might still hold a wider sum than any seen so far is walked, a word at a time.
A tile that might leave the accumulator's range is marked, and `limited` sums it again. Widths and counts are exact.

With VNNI, a lane takes four products of bytes. It wants a's unsigned, so they carry an offset. That makes the sums
drift by offset·Σb, which is taken out wherever they are looked at.
"""

import math
from typing import NamedTuple

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.registers import magnitude
from hwsim.arith.tile import VECTOR_BITS, Shape, Tile
from hwsim.arith.vector import (
    across,
    any_negative,
    bit_length,
    column_least,
    column_most,
    down,
    fill,
    half_lanes,
    height,
    in_each_row,
    keep_separate,
    load,
    maximum,
    one_row,
    prefetch,
    store,
    total,
    width,
)
from hwsim.arith.vector_dots import add_dots, pair_dot, seldom, term_magnitudes, terms
from hwsim.arith.vector_floats import square_root, to_float, to_integer, truncated
from hwsim.arith.vector_rows import across_rows
from hwsim.datapaths.layout import (
    Requantization,
    Rows,
    Share,
    Terms,
    TileCorner,
    load_terms,
    requantize_rows,
    store_terms,
)

STEP = 4
"""The words of k that one turn of the inner loop takes. Zero weights fill up the last."""
_LINE_NUMBERS = 32
_UNKNOWN = (1 << 15) - 1
DOUBTFUL = -(1 << 31)
"""The first output of a tile that might overflow. No sum is that large."""


class Panels(NamedTuple):
    """b, with several k in a word. For each block of k, a column has Σb, Σ|b| and its Euclidean norm, rounded up."""

    words: Array
    totals: Array
    magnitudes: Array
    norms: Array
    block: int
    """The k in a block, a multiple of those in a `STEP`."""
    blocks: int


class Copies(NamedTuple):
    """How to gather a row of a, with one vector for each entry: from where it lies, to its k."""

    sources: Array
    ks: Array
    reach: int
    """How far past a row's start the copies read."""


class Strip(NamedTuple):
    """Room for some rows of a."""

    rows: int
    stride: int
    """The words in a row, which has room for a vector after its end."""
    numbers: Array
    """a + offset, as int16, or as uint8 with VNNI."""
    words: Array
    """The same memory."""
    norms: Array
    """For each tile and block, the largest norm of a row, or `_UNKNOWN` until it is needed."""
    sums: Array
    """Room for its sums in one panel."""
    offset: int
    most: int
    """A bound on |a|."""


class Cursor(NamedTuple):
    """A tile's first row in the strip, and its panel of b."""

    row: int
    panel: int
    depth: int


def tile_shape(isa: str) -> Shape:
    """Half of the vector registers hold sums."""
    return Shape(isa, 32, rows=8 if VECTOR_BITS[isa] == 512 else 4, vectors=2)


@inlined
def _words(like: Shape, depth: int) -> int:
    return int((depth + STEP * terms(like) - 1) // (STEP * terms(like)) * STEP)


@kernel
def pack(shape: Shape, b: Array, depth: int, cols: int, first: int, end: int, panels: Panels) -> None:
    """Lay (G, depth, cols) out in panels as wide as a tile, each contiguous along k."""
    line, wide = one_row(shape), width(shape)
    panels_per_batch, words, blocks = -(-cols // wide), _words(shape, depth), panels.blocks
    bits, block_words = 32 // terms(shape), panels.block // terms(shape)
    for block in range(blocks):
        for panel in range(first, end):
            batch, col = panel // panels_per_batch, panel % panels_per_batch * wide
            squares = totals = magnitudes = zero = fill(line, 0)
            for word in range(block * block_words, min((block + 1) * block_words, words)):
                packed = zero
                for term in range(terms(shape)):
                    k = word * terms(shape) + term
                    one = load(line, b, (batch * depth + k) * cols + col, 0, max(depth - k, 0), cols - col)
                    packed |= (one & (1 << bits) - 1) << bits * term
                    squares, totals = squares + pair_dot(one & 0xFFFF, one), totals + one
                    magnitudes += maximum(one, zero - one)
                store(packed, panels.words, (panel * words + word) * wide, 0, 1, wide)
            at = (panel * blocks + block) * wide
            store(totals, panels.totals, at, 0, 1, wide)
            store(magnitudes, panels.magnitudes, at, 0, 1, wide)
            # The second step up covers float32's rounding.
            store(to_integer(truncated(square_root(to_float(squares)))) + 2, panels.norms, at, 0, 1, wide)


@inlined
def fill_strip(shape: Shape, strip: Strip, a: Rows, copies: Copies, batch: int, top: int, count: int) -> None:
    """A copy may run past its last k. A later one overwrites that, or it meets weights of zero."""
    tile, tall, wide, length = half_lanes(shape), height(shape), width(shape), strip.stride * terms(shape)
    line, start, last = one_row(tile), a.batches[batch], len(a.rows) - 1
    for first in range(0, count, tall):
        ahead = start + a.rows[min(top + first + strip.rows, last)] + copies.reach
        end = min(start + a.rows[min(top + first + strip.rows + tall, last)] + copies.reach, ahead + tall * length)
        for at in range(ahead, end, _LINE_NUMBERS):  # What the next strip reads, and this one does not.
            prefetch(line, a.data, at)
        # Rows ascend in memory, so only the last few can read past the end.
        if start + a.rows[min(top + first + tall - 1, last)] + copies.reach <= len(a.data):
            for i in range(len(copies.ks)):
                numbers = across_rows(tile, a.data, start + copies.sources[i], a.rows, top + first) + strip.offset
                store(numbers, strip.numbers, first * length + copies.ks[i], length, tall, wide)
            continue
        for row in range(first, min(first + tall, count)):
            for i in range(len(copies.ks)):
                source = start + a.rows[top + row] + copies.sources[i]
                row_numbers = load(line, a.data, source, 0, 1, len(a.data) - source) + strip.offset
                store(row_numbers, strip.numbers, row * length + copies.ks[i], 0, 1, wide)
    for at in range(count * length, -(-count // tall) * tall * length, wide):
        store(fill(line, strip.offset), strip.numbers, at, 0, 1, wide)
    for i in range(len(strip.norms)):
        strip.norms[i] = _UNKNOWN


@inlined
def _word(like: Tile, a: Strip, b: Panels, at: Cursor, word: int) -> tuple[Tile, Tile]:
    b_at = at.panel * _words(one_row(like), at.depth) + word
    return down(like, a.words, at.row * a.stride + word, a.stride), across(like, b.words, b_at * width(like))


@inlined
def add_block(sums: Tile, a: Strip, b: Panels, at: Cursor, first_k: int, end_k: int) -> Tile:
    first = first_k // terms(sums)
    while True:
        for word in range(STEP):
            left, right = _word(sums, a, b, at, first + word)
            sums = add_dots(sums, left, right)
        first += STEP
        if first * terms(sums) >= end_k:
            return sums


@inlined
def product(like: Tile, a: Strip, b: Panels, at: Cursor, word: int, term: int) -> Tile:
    """One product of a word that has two."""
    left, right = _word(like, a, b, at, word)
    return pair_dot(left, right & (0xFFFF << 16 * term))


@inlined
def _of_block(like: Tile, sums: Array, b: Panels, at: Cursor, block: int) -> Tile:
    return across(one_row(like), sums, (at.panel * b.blocks + block) * width(like))


@inlined
def _norm_slot(like: Tile, b: Panels, at: Cursor, block: int) -> int:
    return int(at.row // height(like) * b.blocks + block)


@inlined
def _largest_norm(like: Tile, a: Strip, first_row: int, first_k: int, end_k: int) -> int:
    """Among the rows of a tile, rounded up."""
    keep_separate(like)
    line, largest = one_row(like), 0
    for row in range(first_row, first_row + height(like)):
        squares = fill(line, 0)
        for k in range(first_k, end_k, width(line)):
            # (x − offset)² = x·(x − 2·offset) + offset², in which lanes past the end add nothing.
            x = load(line, a.numbers, row * a.stride * terms(like) + k, 0, 1, end_k - k)
            squares += pair_dot(x & 0xFFFF, x - 2 * a.offset)
        largest = max(largest, total(squares) + (end_k - first_k) * a.offset**2)
    return int(math.sqrt(largest)) + 1


@inlined
def travel(like: Tile, a: Strip, b: Panels, at: Cursor, block: int) -> Tile:
    """For each column, a bound on Σ|a·b| in a block, from the norms."""
    slot = _norm_slot(like, b, at, block)
    if a.norms[slot] == _UNKNOWN:
        a.norms[slot] = _largest_norm(like, a, at.row, block * b.block, min((block + 1) * b.block, at.depth))
    return pair_dot(_of_block(like, b.norms, b, at, block), a.norms[slot])


@inlined
def _extremes(sums: Tile, drift: Tile) -> tuple[Tile, Tile]:
    return column_least(sums) - drift, column_most(sums) - drift


@inlined
def _both_ends(before: tuple[Tile, Tile], after: tuple[Tile, Tile]) -> Tile:
    """For each column, a bound on |before + after|."""
    return maximum(before[1] + after[1], 0 - before[0] - after[0])


@inlined
def _park(sums: Tile, a: Strip, at: Cursor) -> None:
    store(sums, a.sums, at.row * width(sums), width(sums), height(sums), width(sums))


@inlined
def _parked(like: Shape, a: Strip, at: Cursor) -> Tile:
    return load(like, a.sums, at.row * width(like), width(like), height(like), width(like))


@inlined
def _walk_back(drift: Tile, like: Shape, a: Strip, b: Panels, at: Cursor, ends: Array, block: int, ceiling: int) -> int:
    """From the sums after a block, the bit length of the largest within it, if twice that passes the ceiling."""
    keep_separate(like)
    count, seen, zero = terms(like), fill(drift, 0), fill(drift, 0)
    ones = 0x01010101 if count == 4 else 0x00010001
    # Adding products to the negated sums undoes them.
    negated, negated_drift = 0 - _parked(like, a, at), 0 - drift
    after = _extremes(negated, negated_drift)
    for word in range((min((block + 1) * b.block, at.depth) - 1) // count, block * b.block // count - 1, -1):
        left, right = _word(like, a, b, at, word)
        negated, weights = add_dots(negated, left, right), column_most(right)
        negated_drift = add_dots(negated_drift, ones * a.offset, weights)
        before, magnitudes = _extremes(negated, negated_drift), add_dots(zero, term_magnitudes(weights), ones)
        if seldom(any_negative(ceiling - _both_ends(before, after) - magnitudes * a.most)):
            for taken in range(min(word, 1), min(count, at.depth - word * count) + 1):
                if not taken or ends[word * count + taken - 1]:
                    some = weights & (1 << 32 // count * taken) - 1
                    sums = add_dots(0 - negated, left, in_each_row(like, some))
                    low, high = _extremes(sums, add_dots(0 - negated_drift, ones * a.offset, some))
                    seen |= magnitude(low) | magnitude(high)
        after = before
    return int(bit_length(seen))


@inlined
def _sum_panel(
    shape: Shape, a: Strip, b: Panels, panel: int, ends: Array, start: Terms, place: TileCorner, bits: int, seen: int
) -> tuple[int, int]:
    """Leave a strip's sums for one panel in its room.

    Returns `seen`, raised to their largest bit length on the way, and a bit for each tile that may not fit `bits`.
    """
    keep_separate(shape)
    doubts, zero = 0, fill(one_row(shape), 0)
    shared = load_terms(one_row(shape), start, place)
    for row in range(0, place.rows, height(shape)):
        at, drift, limit = Cursor(row, panel, len(ends)), zero, min(bits - 1, 30)
        if start.row_stride:
            sums = load_terms(
                shape, start, TileCorner(place.batch, place.row + row, place.col, place.rows - row, place.cols)
            )
            before = _extremes(sums, drift)
        else:
            sums, before = in_each_row(shape, shared), (shared, shared)
        for block in range(b.blocks):
            sums = add_block(sums, a, b, at, block * b.block, min((block + 1) * b.block, at.depth))
            drift += pair_dot(_of_block(shape, b.totals, b, at, block), a.offset)
            after = _extremes(sums, drift)
            both_ends, before = _both_ends(before, after), after
            ceiling = (2 << min(seen, limit)) - 1  # This is twice the largest sum that would tell nothing new.
            if not any_negative(ceiling - both_ends - _of_block(shape, b.magnitudes, b, at, block) * a.most):
                continue
            a_norm = a.norms[_norm_slot(shape, b, at, block)]
            if seldom(
                a_norm == _UNKNOWN
                or any_negative(ceiling - both_ends - pair_dot(_of_block(shape, b.norms, b, at, block), a_norm))
            ):
                _park(sums, a, at)  # Left in registers, they would be saved and restored on the usual path too.
                length = bit_length(both_ends + travel(shape, a, b, at, block)) - 1
                if length > seen:
                    length = _walk_back(drift, shape, a, b, at, ends, block, ceiling)
                if length >= bits:
                    doubts, limit = doubts | 1 << row // height(shape), 30
                sums, seen = _parked(shape, a, at), max(seen, length)
        _park(sums - in_each_row(sums, drift), a, at)
    return seen, doubts


@inlined
def _store_sums(
    shape: Shape, a: Strip, finish: Terms, out: Terms, place: TileCorner, bits: int, doubts: int
) -> tuple[int, int]:
    """Add the last terms, and mark the tiles in doubt. Returns the largest bit length of the sums, and the doubts."""
    line, widest = one_row(shape), 0
    for row in range(place.rows):
        own = TileCorner(place.batch, place.row + row, place.col, 1, place.cols)
        sums = across(line, a.sums, row * width(line))
        if len(finish.data):
            sums += load_terms(line, finish, own)
            length = bit_length(magnitude(sums))
            widest, doubts = max(widest, length), doubts | (length >= bits) << row // height(shape)
        store_terms(sums, out, own)
    for row in range(0, place.rows, height(shape)):
        if doubts >> row // height(shape) & 1:
            out.data[place.batch * out.batch_stride + (place.row + row) * out.row_stride + place.col] = DOUBTFUL
    return widest, doubts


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
    stage: Requantization,
    codes: Terms,
    bits: int,
    seen: int,
) -> tuple[int, bool, int]:
    """Store the sums in `out`, or, if that is empty, their codes in `codes`.

    Returns `seen`, raised to the bit length of the largest running sum; whether any tile is `DOUBTFUL`; and how many
    codes were clipped.
    """
    cols, wide, has_doubts, clipped = out.row_stride, width(shape), False, 0
    for batch in range(job.first_batch, job.end_batch):
        for top in range(job.first_row, job.end_row, strip.rows):
            count = min(strip.rows, job.end_row - top)
            fill_strip(shape, strip, a, copies, batch, top, count)
            for col in range(job.first_col, job.end_col, wide):
                panel, place = batch * -(-cols // wide) + col // wide, TileCorner(batch, top, col, count, cols - col)
                seen, doubts = _sum_panel(shape, strip, b, panel, ends, start, place, bits, seen)
                if len(codes.data):
                    clipped += total(requantize_rows(strip.sums, stage, codes, place, fill(one_row(shape), 0)))
                else:
                    widest, doubts = _store_sums(shape, strip, finish, out, place, bits, doubts)
                    seen, has_doubts = max(seen, widest), has_doubts or doubts != 0
    return seen, has_doubts, clipped
