"""The `tiled` kernel: int16 operands, one product at a time, on several rows of outputs in 32-bit lanes.

Its inner loop writes one register: the partial sum if that has limits or rounds, and otherwise the accumulator.
Constant arguments give each kind of product and of register a copy of that loop, without the others' branches.

A tile is first summed as if the accumulator were unlimited, and summed again only if it then leaves the real range.
Each sum begins in a cheaper loop, which only notices when it leaves the range in which there is nothing to record.
"""

from typing import NamedTuple

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.tile import VECTOR_BITS, Shape, Tile
from hwsim.arith.vector import (
    across,
    bit_length,
    equal,
    fill,
    height,
    maximum,
    merged,
    minimum,
    one_row,
    total,
    where,
    width,
)
from hwsim.arith.vector_dots import pair_dot
from hwsim.arith.vector_rows import across_rows, count_where, down_rows, first_rows
from hwsim.datapaths.layout import Requantization, Rows, Share, Terms, TileCorner, load_terms, store_codes, store_terms

EXACT, FLOORED, ROUNDED, LANEWISE = range(4)
"""The kinds of product. Lanewise ones are floored too, and column n takes its own a, n elements further on."""
UNLIMITED, SATURATES, WRAPS = range(3)
_BLOCK = 32


class Stage(NamedTuple):
    """A register. A number x enters as (x + nudge) >> dropped << appended."""

    dropped: int
    appended: int
    probe: int
    nudges: tuple[int, int]
    """The nudge where x & probe is zero, and elsewhere. That covers every rounding mode but the stochastic one."""
    limit: int
    half: int
    """Half of its range, or 0 if unlimited. Sums carry this offset, so that those in range have no high bits."""


class Pipeline(NamedTuple):
    """What becomes of the products along k."""

    kind: int
    product: Stage
    inner: Stage
    accumulator: Stage
    has_trees: bool
    has_partials: bool
    """Whether `inner` is a partial sum. If not, it is the accumulator."""
    ends: Array
    first_ks: Array
    """Where each of the inner register's sums begins, and then the depth."""


class Outputs(NamedTuple):
    """Where the sums go, or, if `sums` is empty, their codes."""

    sums: Terms
    codes: Terms
    stage: Requantization
    room: Array
    """One tile, for this job alone."""


class _Operands(NamedTuple):
    """Where one tile's operands lie, and what is known before its sums."""

    a: Rows
    a_at: int
    row: int
    panels: Array
    b_at: int
    known_half: int
    """Half of a range that the accumulator has, and that earlier sums have already needed."""


def tile_shape(isa: str) -> Shape:
    """A quarter of the vector registers hold sums, and another their marks."""
    return Shape(isa, 32, rows=4 if VECTOR_BITS[isa] == 512 else 2, vectors=2)


@inlined
def _rounded(x: Tile, stage: Stage) -> Tile:
    return (x + where(equal(x & stage.probe, 0), stage.nudges[0], stage.nudges[1])) >> stage.dropped


@inlined
def _written(x: Tile, marks: Tile, limit: int, half: int) -> tuple[Tile, Tile]:
    """`marks` counts a limited register's overflows. For an unlimited one, its bit length is the width needed."""
    if limit == UNLIMITED:
        return x, marks | (x ^ (x + x))
    most = 2 * half - 1
    return x & most if limit == WRAPS else minimum(maximum(x, 0), most), count_where(x & ~most, marks)


@inlined
def _product(like: Tile, at: _Operands, k: int, kind: int, stage: Stage) -> Tile:
    a, offset = at.a, at.a_at + at.a.ks[k]
    if kind == LANEWISE:
        x = across_rows(like, a.data, offset, a.rows, at.row)
    else:
        x = down_rows(like, a.data, offset, a.rows, at.row)
    product = pair_dot(x, across(like, at.panels, at.b_at + k * width(like)))
    return product if kind == EXACT else _rounded(product, stage) if kind == ROUNDED else product >> stage.dropped


@inlined
def _add_quiet_blocks(
    sums: Tile, at: _Operands, ks: tuple[int, int], product: Stage, kind: int, half: int
) -> tuple[Tile, int]:
    """Add blocks of products for as long as the sums stay from 0 to below 2·half. Returns the next k too."""
    first_k = ks[0]
    while first_k + _BLOCK <= ks[1]:
        trial, bits = sums, merged(sums)
        for k in range(first_k, first_k + _BLOCK):
            trial += _product(sums, at, k, kind, product)
            bits |= merged(trial)
        if 1 << bit_length(bits) > 2 * half:
            break
        sums, first_k = trial, first_k + _BLOCK
    return sums, first_k


@inlined
def _add_products(
    sums: Tile, marks: Tile, at: _Operands, ks: tuple[int, int], line: Pipeline, kind: int, limit: int
) -> tuple[Tile, Tile]:
    for k in range(ks[0], ks[1]):
        sums, marks = _written(sums + _product(sums, at, k, kind, line.product), marks, limit, line.inner.half)
    return sums, marks


@inlined
def _add_kind(
    sums: Tile, marks: Tile, at: _Operands, ks: tuple[int, int], line: Pipeline, kind: int, limit: int
) -> tuple[Tile, Tile]:
    k, inner = ks[0], line.inner
    if kind != LANEWISE and not (inner.dropped or inner.appended):
        offset, half = (at.known_half, at.known_half) if limit == UNLIMITED else (0, inner.half)
        sums, k = _add_quiet_blocks(sums + offset, at, ks, line.product, kind, half)
        sums, ks = sums - offset, (k, ks[1])
    if line.has_trees:
        while k < ks[1]:
            tree, has_ended = fill(sums, 0), False
            while not has_ended:
                tree += _product(sums, at, k, kind, line.product)
                has_ended, k = line.ends[k] != 0, k + 1
            if inner.dropped or inner.appended:
                tree = _rounded(tree, inner) << inner.appended
            sums, marks = _written(sums + tree, marks, limit, inner.half)
        return sums, marks
    if limit == UNLIMITED:
        return _add_products(sums, marks, at, ks, line, kind, UNLIMITED)
    if limit == WRAPS:
        return _add_products(sums, marks, at, ks, line, kind, WRAPS)
    return _add_products(sums, marks, at, ks, line, kind, SATURATES)


@inlined
def _add(sums: Tile, marks: Tile, at: _Operands, ks: tuple[int, int], line: Pipeline, limit: int) -> tuple[Tile, Tile]:
    if line.kind == EXACT:
        return _add_kind(sums, marks, at, ks, line, EXACT, limit)
    if line.kind == FLOORED:
        return _add_kind(sums, marks, at, ks, line, FLOORED, limit)
    if line.kind == ROUNDED:
        return _add_kind(sums, marks, at, ks, line, ROUNDED, limit)
    return _add_kind(sums, marks, at, ks, line, LANEWISE, limit)


@inlined
def _sum(first: Tile, at: _Operands, line: Pipeline, limit: int, half: int) -> tuple[Tile, Tile, Tile]:
    """The accumulator with its offset, its marks, and those of the partial sums."""
    zero, accumulator = fill(first, 0), line.accumulator
    sums, marks = _written(first + half, zero, limit, half)
    inner, inner_marks, inner_limit = sums, marks, limit
    if line.has_partials:
        inner, inner_marks, inner_limit = zero + line.inner.half, zero, line.inner.limit
    for i in range(len(line.first_ks) - 1):
        inner, inner_marks = _add(inner, inner_marks, at, (line.first_ks[i], line.first_ks[i + 1]), line, inner_limit)
        if not line.has_partials:
            return inner, inner_marks, zero
        addend = _rounded(inner - line.inner.half, accumulator) << accumulator.appended
        sums, marks = _written(sums + addend, marks, limit, half)
        inner = zero + line.inner.half
    return sums, marks, inner_marks


@inlined
def _store(sums: Tile, out: Outputs, place: TileCorner, clipped: Tile) -> Tile:
    if len(out.codes.data):
        return store_codes(sums, out.stage, out.codes, place, out.room, clipped)
    store_terms(sums, out.sums, place)
    return clipped


@kernel
def accumulate(
    shape: Shape, job: Share, a: Rows, panels: Array, line: Pipeline, start: Terms, finish: Terms, out: Outputs
) -> tuple[int, int, int, int]:
    """Returns the overflows of partial sums and accumulators, the clipped codes, and the width that the sums need.

    A word of the panels has its weight in the low half and zero in the high one. A lanewise a can be read up to the
    end of the last tile.
    """
    depth, cols, tall, wide = len(line.ends), out.sums.row_stride, height(shape), width(shape)
    real, is_lanewise = line.accumulator, line.kind == LANEWISE
    # A panel serves a strip of rows while it is cached. Lanewise panels are short, so there a is read in order.
    strip = tall if is_lanewise else 64
    seen, clipped = merged(fill(shape, 1)), fill(one_row(shape), 0)
    in_partials = in_accumulators = 0
    for batch in range(job.first_batch, job.end_batch):
        for top in range(job.first_row, job.end_row, strip):
            for col in range(job.first_col, job.end_col, wide):
                b_at = (batch * -(-cols // wide) * wide + col) * depth
                for row in range(top, min(top + strip, job.end_row), tall):
                    known_half = min(1 << bit_length(seen) - 1, real.half or 1 << 30)
                    at = _Operands(a, a.batches[batch] + col * is_lanewise, row, panels, b_at, known_half)
                    place = TileCorner(batch, row, col, job.end_row - row, cols - col)
                    limit, half = UNLIMITED, 0
                    while True:
                        sums, marks, partial_marks = _sum(load_terms(shape, start, place), at, line, limit, half)
                        sums, marks = _written(sums + load_terms(shape, finish, place), marks, limit, half)
                        marks = first_rows(marks, place.rows)
                        if limit != UNLIMITED:
                            in_accumulators += total(marks)
                            break
                        seen |= merged(marks)
                        if real.limit == UNLIMITED or 1 << bit_length(marks) <= 2 * real.half:
                            break
                        limit, half = real.limit, real.half
                    clipped = _store(sums - half, out, place, clipped)
                    if line.has_partials and line.inner.limit != UNLIMITED:
                        in_partials += total(first_rows(partial_marks, place.rows))
    return in_partials, in_accumulators, total(clipped), bit_length(seen)


@kernel
def accumulate_plain_lanewise(
    shape: Shape, job: Share, a: Rows, panels: Array, line: Pipeline, start: Terms, finish: Terms, out: Outputs
) -> tuple[int, int, int, int]:
    """`accumulate` for a depthwise layer that only adds exact products to `start`, with less work for each tile."""
    depth, cols = len(line.ends), out.sums.row_stride
    seen, clipped = merged(fill(shape, 1)), fill(one_row(shape), 0)
    for row in range(job.first_row, job.end_row, height(shape)):
        for col in range(job.first_col, job.end_col, width(shape)):
            place = TileCorner(0, row, col, job.end_row - row, cols - col)
            sums, marks = _written(load_terms(shape, start, place), fill(shape, 0), UNLIMITED, 0)
            for k in range(depth):
                x = across_rows(shape, a.data, a.ks[k] + col, a.rows, row)
                product = pair_dot(x, across(shape, panels, col * depth + k * width(shape)))
                sums, marks = _written(sums + product, marks, UNLIMITED, 0)
            clipped = _store(sums, out, place, clipped)
            seen |= merged(first_rows(marks, place.rows))
    return 0, 0, total(clipped), bit_length(seen)
