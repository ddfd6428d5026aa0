"""One tile of outputs on real numbers: from its trees, through partial sums and block scales, to the accumulator."""

from typing import NamedTuple

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined
from hwsim.arith.rounding import NEAREST_EVEN
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import (
    any_negative,
    fill,
    keep_separate,
    maximum,
    merged,
    where,
)
from hwsim.arith.vector_floats import (
    absolute,
    constant,
    exact_multiply_add,
    mantissa_bits,
    minus,
    multiply_add,
    plus,
    times,
)
from hwsim.datapaths.floating import trees
from hwsim.datapaths.floating.error_free import Pair, is_nonzero, pair_sum, two_product
from hwsim.datapaths.floating.fused import FusedUnit, block_scales, fused_sum, staged_sum
from hwsim.datapaths.floating.registers import (
    ABSENT,
    FIXED,
    FLOAT,
    LOST,
    PEAK,
    LaneRegister,
    Scratch,
    accumulated,
    added,
    count,
    remember,
    rounded,
)
from hwsim.datapaths.floating.trees import (
    CHECKED,
    FUSED,
    NATIVE,
    SHORT,
    SPLIT,
    STAGED,
    SumOrder,
    TileOperands,
    TreeSettings,
)


class ChainSettings(NamedTuple):
    tree: TreeSettings
    fused: FusedUnit
    partial: LaneRegister
    accumulator: LaneRegister


@inlined
def _calm_chain(
    shape: Shape,
    x: TileOperands,
    order: SumOrder,
    first: int,
    end: int,
    held: Tile,
    tree: TreeSettings,
    register: LaneRegister,
) -> tuple[Tile, int]:
    """Add trees, ties to even, while every sum is exact and normal. Returns the first tree that it did not add."""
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
    x: TileOperands,
    order: SumOrder,
    first: int,
    end: int,
    held: Tile,
    tree: TreeSettings,
    register: LaneRegister,
    memory: Scratch,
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
def _calm_fixed_chain(
    shape: Shape, x: TileOperands, order: SumOrder, held: Tile, register: LaneRegister, memory: Scratch
) -> tuple[Tile, bool]:
    """Sum all of k in fixed point, ties to even. Returns False if a sum overflowed, or outgrew one float."""
    keep_separate(shape)
    # Adding this makes the processor round to the register's last place.
    offset, sign = constant(shape, 3.0 * 2.0**51 * register.least), constant(shape, -0.0)
    highest, lowest, is_lone = (
        maximum(held, 0),
        maximum(held ^ sign, 1),
        len(order.steps) == order.ends[len(order.steps)],
    )
    for t in range(len(order.steps)):
        if is_lone:
            a, b = trees.operands(shape, x, t)
            raised = multiply_add(a, b, offset)
        else:
            raised = plus(trees.short_sum(shape, x, order.ends[t], order.ends[t + 1], 0.0), offset)
        held = plus(held, minus(raised, offset))
        highest, lowest = maximum(highest, held), maximum(lowest, held ^ sign)
    peak = maximum(highest, lowest - 1)
    if any_negative(constant(shape, min(register.largest, 2.0**49 * register.least)) - 1 - peak):
        return held, False
    remember(peak, memory, PEAK)
    return held, True


@inlined
def _native_chain(shape: Shape, x: TileOperands, order: SumOrder, held: Tile) -> Tile:
    """All of k, where the lanes round as the registers do. Products are exact, and a tree has at most four."""
    keep_separate(shape)
    if len(order.steps) == order.ends[len(order.steps)]:
        for k in range(len(order.steps)):
            a, b = trees.operands(shape, x, k)
            held = exact_multiply_add(a, b, held)
        return held
    for t in range(len(order.steps)):
        first, end = order.ends[t], order.ends[t + 1]
        half = min(first + 2, end)
        held = plus(
            held, plus(trees.short_sum(shape, x, first, half, -0.0), trees.short_sum(shape, x, half, end, -0.0))
        )
    return held


@inlined
def _fused_chain(
    shape: Shape,
    x: TileOperands,
    order: SumOrder,
    first: int,
    end: int,
    held: Tile,
    unit: FusedUnit,
    register: LaneRegister,
    memory: Scratch,
) -> Tile:
    keep_separate(shape)
    for t in range(first, end):
        total = fused_sum(shape, x, order.ends[t], order.ends[t + 1], unit, held, register.least)
        held = rounded(total, fill(shape, 0), register, memory, order.steps[t])
    return held


@inlined
def _tree_sum(
    shape: Shape, x: TileOperands, first: int, end: int, plan: ChainSettings, table: Array, memory: Scratch
) -> Pair:
    keep_separate(shape)
    tree, zero = plan.tree, fill(shape, 0)
    if tree.method == SHORT and tree.product.kind == ABSENT:
        return trees.short_sum(shape, x, first, end, tree.empty), zero
    if tree.method == SPLIT:
        return trees.split_sum(shape, x, first, end, tree)
    if tree.method == FUSED:
        return fused_sum(shape, x, first, end, plan.fused, zero, 0.0), zero
    return trees.checked_sum(shape, x, first, end, tree, table, memory)


@inlined
def _through_trees(
    shape: Shape,
    x: TileOperands,
    order: SumOrder,
    first: int,
    end: int,
    held: Pair,
    plan: ChainSettings,
    register: LaneRegister,
    table: Array,
    b_scales: Array,
    memory: Scratch,
) -> Pair:
    """The register after these trees."""
    high, low = held
    if plan.tree.method == SHORT and register.kind != FIXED:
        return _short_chain(shape, x, order, first, end, high, plan.tree, register, memory), low
    if plan.tree.method == FUSED and plan.fused.is_early:
        return _fused_chain(shape, x, order, first, end, high, plan.fused, register, memory), low
    for t in range(first, end):
        if plan.tree.method == STAGED:
            total = staged_sum(shape, x, order, t, plan.fused, b_scales, high, register, memory)
            high = rounded(total, low, register, memory, order.steps[t])
        else:
            total, total_low = _tree_sum(shape, x, order.ends[t], order.ends[t + 1], plan, table, memory)
            high, low = accumulated(high, low, total, total_low, register, memory, order.steps[t])
    return high, low


@inlined
def _scaled(x: Tile, x_low: Tile, scale: Tile, memory: Scratch) -> Pair:
    high, low = two_product(x, scale)
    more, more_low = two_product(x_low, scale)
    total, total_low, lost = pair_sum(high, low, more, more_low)
    count(lost, memory, LOST)
    return where(is_nonzero(x_low), total, high), where(is_nonzero(x_low), total_low, low)


@inlined
def tile_outputs(
    shape: Shape,
    x: TileOperands,
    order: SumOrder,
    start: Pair,
    plan: ChainSettings,
    table: Array,
    b_scales: Array,
    memory: Scratch,
) -> Pair:
    """`b_scales` begins at this tile's panel."""
    zero, has_partial = fill(shape, 0), plan.partial.kind != ABSENT
    if plan.tree.method == NATIVE:
        return _native_chain(shape, x, order, start[0]), zero
    if plan.fused.has_scales or not (has_partial or len(b_scales)):
        last, tree = plan.accumulator, plan.tree
        is_lone = tree.method == CHECKED and len(order.steps) == order.ends[len(order.steps)] and len(table) == 0
        has_exact_addends = tree.product.kind == ABSENT and (tree.method == SHORT or is_lone)
        if last.kind == FIXED and last.least != 0 and last.rounding == NEAREST_EVEN and has_exact_addends:
            held, is_done = _calm_fixed_chain(shape, x, order, start[0], last, memory)
            if is_done:
                return held, zero
        return _through_trees(
            shape, x, order, order.sums[0], len(order.steps), start, plan, plan.accumulator, table, b_scales, memory
        )
    high, low = start
    for n in range(len(order.sums) - 1):
        first, end = order.sums[n], order.sums[n + 1]
        if has_partial:
            part, part_low = _through_trees(
                shape, x, order, first, end, (zero, zero), plan, plan.partial, table, b_scales, memory
            )
        else:
            part, part_low = _tree_sum(shape, x, order.ends[first], order.ends[end], plan, table, memory)
        if len(b_scales):
            a_scale, b_scale = block_scales(shape, x, b_scales, n)
            part, part_low = _scaled(part, part_low, times(a_scale, b_scale), memory)
        high, low = accumulated(high, low, part, part_low, plan.accumulator, memory, 2 * n)
    return high, low
