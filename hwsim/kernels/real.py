"""The datapath on real numbers, in float lanes: trees, then partial sums, then block scales and the accumulator."""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.rounding import NEAREST_EVEN
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import (
    across,
    any_negative,
    down,
    fill,
    height,
    keep_separate,
    load,
    merged,
    one_row,
    store,
    where,
    width,
)
from hwsim.arith.vector_floats import absolute, constant, mantissa_bits, minus, plus, times
from hwsim.kernels import trees
from hwsim.kernels.exact import Pair, is_nonzero, pair_sum, two_product
from hwsim.kernels.layout import Job, Place, Rows, Terms, load_terms, store_terms
from hwsim.kernels.real_registers import (
    ABSENT,
    FIXED,
    FLOAT,
    LOST,
    PEAK,
    STREAM,
    UNDERFLOW,
    UNLIMITED,
    UNLIMITED_LOW,
    Memory,
    Register,
    accumulated,
    added,
    count,
    note_unlimited,
    remember,
    rounded,
)
from hwsim.kernels.trees import FUSED, SHORT, SPLIT, Fused, Operands, Tree


class Plan(NamedTuple):
    tree: Tree
    fused: Fused
    partial: Register
    accumulator: Register


class Order(NamedTuple):
    """Tree t has the products from ends[t] to ends[t + 1], and addend n the trees from sums[n] to sums[n + 1]."""

    ends: Array
    sums: Array
    steps: Array
    """For each tree, the number of its draw for stochastic rounding."""


class Scales(NamedTuple):
    """Empty without them. `a` lies as the left operand does; `b` has panels with one row for each addend."""

    a: Array
    b: Array


class Outputs(NamedTuple):
    registers: Terms
    remainders: Terms
    counts: Terms
    """The overflows of each output, or −1 for one that was lost. Written only where there is an event."""
    totals: Array
    """Of each event; then the largest bit pattern in `PEAK`."""


def tile_shape(isa: str, bits: int) -> Shape:
    return Shape(isa, bits, rows=2 if isa == "portable" else 4, vectors=2)


@inlined
def _pack(
    shape: Shape,
    a: Rows,
    scales: Array,
    batch: int,
    row: int,
    rows: int,
    plan: Plan,
    order: Order,
    strip: Array,
    stride: int,
) -> None:
    """Each row of the strip holds the operands, then for a fused unit their powers of two, then their scales."""
    depth = len(a.ks)
    for i in range(rows):
        at, into = a.batches[batch] + a.rows[row + i], strip[i * stride :]
        source = a.data[at:]
        for k in range(depth):
            into[k] = source[np.uint64(a.ks[k])]
        if plan.tree.method == FUSED:
            for k in range(0, depth, width(shape)):
                power = trees.power_of(load(one_row(shape), into, k, 0, 1, depth - k), plan.fused.a_least)
                store(power, into, plan.fused.powers_at + k, 0, 1, depth - k)
        for n in range(len(order.sums) - 1 if len(scales) else 0):
            into[stride - 1 - n] = scales[at + a.ks[order.ends[order.sums[n]]]]


@inlined
def _calm_chain(
    shape: Shape, x: Operands, order: Order, first: int, end: int, held: Tile, tree: Tree, register: Register
) -> tuple[Tile, int]:
    """Ties to even, for as long as every sum is exact and normal. Returns the first tree that it did not add."""
    keep_separate(shape)
    dropped, is_lone = mantissa_bits(shape) - register.mantissa_bits, order.ends[end] - order.ends[first] == end - first
    least, largest, k = constant(shape, register.least), constant(shape, register.largest), order.ends[first]
    for t in range(first, end):
        if is_lone:
            total = trees.short_sum(shape, x, k + t - first, k + t - first + 1, tree.empty)
        else:
            total = trees.short_sum(shape, x, order.ends[t], order.ends[t + 1], tree.empty)
        after = plus(held, total)
        if any_negative(0 - absolute(merged((minus(after, held) ^ total) | (minus(after, total) ^ held)))):
            return held, t
        if not tree.is_in_range and any_negative((largest - absolute(after)) | (absolute(after - 1) - least)):
            return held, t
        held = (after + ((after >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) & (-1 << dropped)
    return held, end


@inlined
def _short_chain(
    shape: Shape,
    x: Operands,
    order: Order,
    first: int,
    end: int,
    held: Tile,
    tree: Tree,
    register: Register,
    memory: Memory,
) -> Tile:
    keep_separate(shape)
    may_be_calm = register.kind == FLOAT and register.rounding == NEAREST_EVEN and register.has_negative_zero != 0
    t = first
    while t < end:
        if may_be_calm and tree.product.kind == ABSENT:
            held, t = _calm_chain(shape, x, order, t, end, held, tree, register)
        if t < end:
            total = trees.short_sum(shape, x, order.ends[t], order.ends[t + 1], -0.0)
            if tree.product.kind != ABSENT:
                total = rounded(total, fill(shape, 0), tree.product, memory, t)
            held, t = added(held, plus(total, constant(shape, tree.empty)), register, memory, order.steps[t]), t + 1
    return held


@inlined
def _fused_chain(
    shape: Shape,
    x: Operands,
    order: Order,
    first: int,
    end: int,
    held: Tile,
    unit: Fused,
    register: Register,
    memory: Memory,
) -> Tile:
    keep_separate(shape)
    for t in range(first, end):
        total = trees.fused_sum(shape, x, order.ends[t], order.ends[t + 1], unit, held, register.least)
        held = rounded(total, fill(shape, 0), register, memory, order.steps[t])
    return held


@inlined
def _tree_sum(shape: Shape, x: Operands, first: int, end: int, plan: Plan, table: Array, memory: Memory) -> Pair:
    keep_separate(shape)
    tree, zero = plan.tree, fill(shape, 0)
    if tree.method == SHORT and tree.product.kind == ABSENT:
        return trees.short_sum(shape, x, first, end, tree.empty), zero
    if tree.method == SPLIT:
        return trees.split_sum(shape, x, first, end, tree.offset)
    if tree.method == FUSED:
        return trees.fused_sum(shape, x, first, end, plan.fused, zero, 0.0), zero
    return trees.checked_sum(shape, x, first, end, tree, table, memory)


@inlined
def _through_trees(
    shape: Shape,
    x: Operands,
    order: Order,
    first: int,
    end: int,
    held: Pair,
    plan: Plan,
    register: Register,
    table: Array,
    memory: Memory,
) -> Pair:
    """The register after these trees."""
    high, low = held
    if plan.tree.method == SHORT and register.kind != FIXED:
        return _short_chain(shape, x, order, first, end, high, plan.tree, register, memory), low
    if plan.tree.method == FUSED and plan.fused.is_early:
        return _fused_chain(shape, x, order, first, end, high, plan.fused, register, memory), low
    for t in range(first, end):
        total, total_low = _tree_sum(shape, x, order.ends[t], order.ends[t + 1], plan, table, memory)
        high, low = accumulated(high, low, total, total_low, register, memory, order.steps[t])
    return high, low


@inlined
def _scaled(x: Tile, x_low: Tile, scale: Tile, memory: Memory) -> Pair:
    high, low = two_product(x, scale)
    more, more_low = two_product(x_low, scale)
    total, total_low, lost = pair_sum(high, low, more, more_low)
    count(lost, memory, LOST)
    return where(is_nonzero(x_low), total, high), where(is_nonzero(x_low), total_low, low)


@inlined
def _outputs(
    shape: Shape, x: Operands, order: Order, start: Pair, plan: Plan, table: Array, b_scales: Array, memory: Memory
) -> Pair:
    """`b_scales` begins at this tile's panel."""
    zero, has_partial = fill(shape, 0), plan.partial.kind != ABSENT
    if not (has_partial or len(b_scales)):
        return _through_trees(
            shape, x, order, order.sums[0], len(order.steps), start, plan, plan.accumulator, table, memory
        )
    high, low = start
    for n in range(len(order.sums) - 1):
        first, end = order.sums[n], order.sums[n + 1]
        if has_partial:
            part, part_low = _through_trees(
                shape, x, order, first, end, (zero, zero), plan, plan.partial, table, memory
            )
        else:
            part, part_low = _tree_sum(shape, x, order.ends[first], order.ends[end], plan, table, memory)
        if len(b_scales):
            a_scale = down(shape, x.strip, x.a_at + x.stride - 1 - n, x.stride)
            part, part_low = _scaled(part, part_low, times(a_scale, across(shape, b_scales, n * width(shape))), memory)
        high, low = accumulated(high, low, part, part_low, plan.accumulator, memory, 2 * n)
    return high, low


@inlined
def _tally(shape: Shape, memory: Memory, place: Place, out: Outputs, has_peak: bool) -> None:
    """Only lanes that are outputs count, and only those that were not lost."""
    size, cells = height(shape) * width(shape), memory.cells
    for i in range(min(place.rows, height(shape))):
        for j in range(min(place.cols, width(shape))):
            lane, overflows = i * width(shape) + j, -1
            if not cells[LOST * size + lane]:
                overflows = 0
                for event in range(LOST):
                    out.totals[event] += cells[event * size + lane]
                    overflows += cells[event * size + lane] if event != UNDERFLOW else 0
                if has_peak:
                    out.totals[LOST + 1] = max(out.totals[LOST + 1], cells[PEAK * size + lane])
            out.totals[LOST] += overflows < 0
            if overflows:
                at = place.batch * out.counts.batch_stride + (place.row + i) * out.counts.row_stride
                out.counts.data[at + place.col + j] = overflows
    cells[: (LOST + 1) * size] = 0
    cells[len(cells) - 1] = 0


@kernel
def accumulate(
    shape: Shape,
    job: Job,
    a: Rows,
    panels: Array,
    scales: Scales,
    table: Array,
    plan: Plan,
    order: Order,
    start: Terms,
    streams: Terms,
    out: Outputs,
    strip: Array,
    strip_rows: int,
    memory: Memory,
) -> None:
    depth, cols, wide, zero = len(a.ks), out.registers.row_stride, width(shape), fill(shape, 0)
    stride, has_peak = len(strip) // strip_rows, plan.accumulator.kind == FIXED and plan.accumulator.least != 0
    for batch in range(job.first_batch, job.end_batch):
        for strip_row in range(job.first_row, job.end_row, strip_rows):
            rows = min(strip_rows, job.end_row - strip_row)
            _pack(shape, a, scales.a, batch, strip_row, rows, plan, order, strip, stride)
            for col in range(job.first_col, job.end_col, wide):
                panel = batch * -(-cols // wide) * wide + col
                b_scales = scales.b[panel * (len(order.sums) - 1) :]
                for row in range(0, rows, height(shape)):
                    place = Place(batch, strip_row + row, col, rows - row, cols - col)
                    first = load_terms(shape, start, place)
                    if len(streams.data):
                        remember(load_terms(shape, streams, place), memory, STREAM)
                    if has_peak:
                        for cell in (UNLIMITED, UNLIMITED_LOW, PEAK):
                            remember(zero, memory, cell)
                        note_unlimited(first, zero, memory)
                    x = Operands(strip, row * stride, stride, panels, panel * depth)
                    high, low = _outputs(shape, x, order, (first, zero), plan, table, b_scales, memory)
                    store_terms(high, out.registers, place)
                    store_terms(low, out.remainders, place)
                    if has_peak or memory.cells[len(memory.cells) - 1]:
                        _tally(shape, memory, place, out, has_peak)


@kernel
def extent(patterns: Array, infinity: Array) -> tuple[int, int, int]:
    """Of floats, as bit patterns: the least and the largest finite magnitude but zero, and the largest of all."""
    whole, top = patterns.dtype.type, infinity[0]
    least, largest, outermost, unsigned = top, whole(0), whole(0), whole(np.iinfo(patterns.dtype).max)
    for i in range(len(patterns)):
        magnitude = whole(patterns[np.uint64(i)] & unsigned)
        least = min(least, magnitude if magnitude else top)
        largest, outermost = max(largest, magnitude if magnitude < top else whole(0)), max(outermost, magnitude)
    return least, largest, outermost
