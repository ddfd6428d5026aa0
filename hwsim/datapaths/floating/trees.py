"""The sum of one adder tree's products in float lanes, by each kind of tree but a fused unit."""

from typing import NamedTuple

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import across, down, fill, gather, keep_separate, where, width
from hwsim.arith.vector_floats import (
    constant,
    exact_multiply_add,
    minus,
    multiply_add,
    plus,
    to_integer,
)
from hwsim.datapaths.floating.error_free import Pair, is_nonzero, normalized, pair_sum, two_product
from hwsim.datapaths.floating.registers import (
    ABSENT,
    LEAVES,
    LOST,
    LaneRegister,
    Scratch,
    added,
    count,
    recall,
    remember,
    rounded,
)

SHORT, SPLIT, CHECKED, ROUNDED, NATIVE, FUSED, STAGED = range(7)


class TileOperands(NamedTuple):
    """A tile's operands: a[i, k] is strip[a_at + i·stride + k], and b[k, j] is panels[b_at + k·width + j]."""

    strip: Array
    a_at: int
    stride: int
    panels: Array
    b_at: int


class TreeSettings(NamedTuple):
    method: int
    empty: float
    """What a sum starts from: −0 where a sum of zero has a sign, and otherwise +0."""
    rounds_down: int
    """For CHECKED: whether products that cancel give −0."""
    offset: float
    """For SPLIT: three times a power of two that no sum reaches."""
    is_in_range: int
    """Whether every sum is known to be zero or a normal number of the register that takes it."""
    product: LaneRegister
    adder: LaneRegister


class SumOrder(NamedTuple):
    """Tree t has the products from ends[t] to ends[t + 1], and addend n the trees from sums[n] to sums[n + 1]."""

    ends: Array
    sums: Array
    steps: Array
    """For each tree, the number of its draw for stochastic rounding."""
    parts: Array
    first_parts: Array
    """For STAGED: where each group or block of a tree ends, as in `ends`; and each tree's first one."""
    scaled: Array
    """The first product of each addend or part that has block scales of its own."""


@inlined
def operands(shape: Shape, x: TileOperands, k: int) -> Pair:
    return down(shape, x.strip, x.a_at + k, x.stride), across(shape, x.panels, x.b_at + k * width(shape))


@inlined
def short_sum(shape: Shape, x: TileOperands, first: int, end: int, start: float) -> Tile:
    """A tree's sum, where one float is known to hold every running sum."""
    total = constant(shape, start)
    for k in range(first, end):
        a, b = operands(shape, x, k)
        total = exact_multiply_add(a, b, total)
    return total


@inlined
def split_sum(shape: Shape, x: TileOperands, first: int, end: int, tree: TreeSettings) -> Pair:
    """A tree's sum in two floats. The offset fixes the first one's last place, so each step's error is known."""
    keep_separate(shape)
    high, low, zero = constant(shape, tree.offset), fill(shape, 0), constant(shape, tree.empty)
    for k in range(first, end):
        a, b = operands(shape, x, k)
        after = multiply_add(a, b, high)
        high, low = after, plus(low, multiply_add(a, b, minus(high, after)))
        zero = zero & (a ^ b)
    high, low = normalized(minus(high, constant(shape, tree.offset)), low)
    return where(is_nonzero(high), high, zero), low


@inlined
def _product(shape: Shape, x: TileOperands, k: int, tree: TreeSettings, table: Array, memory: Scratch) -> Pair:
    """One product. With a table, the operands are the two parts of an index."""
    a, b = operands(shape, x, k)
    high, low = (gather(to_integer(plus(a, b)), table), fill(shape, 0)) if len(table) else two_product(a, b)
    if tree.product.kind == ABSENT:
        return high, low
    return rounded(high, low, tree.product, memory, k), fill(shape, 0)


@inlined
def checked_sum(
    shape: Shape, x: TileOperands, first: int, end: int, tree: TreeSettings, table: Array, memory: Scratch
) -> Pair:
    """A tree's sum with a check at each step. A tree that rounds adds neighbours in pairs, level by level."""
    keep_separate(shape)
    high = low = signs = fill(shape, 0)
    for k in range(first, end):
        product, product_low = _product(shape, x, k, tree, table, memory)
        signs = signs | product
        if tree.method == ROUNDED:
            count(is_nonzero(product_low), memory, LOST)
            remember(product, memory, LEAVES + k - first)
        elif k == first:
            high, low = plus(product, constant(shape, tree.empty)), product_low
        else:
            high, low, lost = pair_sum(high, low, product, product_low)
            count(lost, memory, LOST)
    if tree.method != ROUNDED:
        return where(is_nonzero(high), high, signs & constant(shape, -0.0)) if tree.rounds_down else high, low
    reach = 1
    while reach < end - first:
        for cell in range(LEAVES, LEAVES + end - first - reach, 2 * reach):
            remember(
                added(recall(high, memory, cell), recall(high, memory, cell + reach), tree.adder, memory, cell),
                memory,
                cell,
            )
        reach *= 2
    return recall(high, memory, LEAVES), low
