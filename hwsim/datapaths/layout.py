"""How operands and work are described to the kernels."""

from typing import NamedTuple

from hwsim.arith.arrays import Array
from hwsim.arith.clamping import ROUNDER, Clamp, clamped, double_row
from hwsim.arith.jit import inlined
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import across, fill, height, load, store, width
from hwsim.arith.vector_floats import constant, multiply_add, to_float

# What `ends[k]` says of product k: nothing ends there, or an adder tree does, or a partial sum too.
CONTINUES, ENDS_TREE, ENDS_PARTIAL = 0, 1, 2


class Rows(NamedTuple):
    """The left operand: a[g, m, k] is data[batches[g] + rows[m] + ks[k]]. That covers convolution patches."""

    data: Array
    batches: Array
    rows: Array
    ks: Array


class Terms(NamedTuple):
    """One number for each output: data[g·batch_stride + m·row_stride + n]. A stride of 0 repeats; no data is 0s."""

    data: Array
    batch_stride: int
    row_stride: int


class Requantization(NamedTuple):
    """An output stage that a loop can run on each tile: int16 codes of nearest_even(sum·scale), by column."""

    scales: Terms
    clamp: Clamp
    has_large_scales: bool
    """Whether any reaches 1, so that a product may pass 32 bits."""


class Share(NamedTuple):
    """One thread's share of the (G, M, N) outputs."""

    first_batch: int
    end_batch: int
    first_row: int
    end_row: int
    first_col: int
    end_col: int


class TileCorner(NamedTuple):
    """A tile's corner among the outputs, and how many rows and columns there are from it on."""

    batch: int
    row: int
    col: int
    rows: int
    cols: int


@inlined
def _offset(terms: Terms, place: TileCorner) -> int:
    return place.batch * terms.batch_stride + place.row * terms.row_stride + place.col


@inlined
def load_terms(shape: Shape, terms: Terms, place: TileCorner) -> Tile:
    if len(terms.data) == 0:
        return fill(shape, 0)
    return load(shape, terms.data, _offset(terms, place), terms.row_stride, place.rows, place.cols)


@inlined
def store_terms(tile: Tile, terms: Terms, place: TileCorner) -> None:
    if len(terms.data):
        store(tile, terms.data, _offset(terms, place), terms.row_stride, place.rows, place.cols)


@inlined
def requantize_rows(sums: Array, stage: Requantization, out: Terms, place: TileCorner, clipped: Tile) -> Tile:
    """Store the codes of `place.rows` rows of sums. `clipped` is one such row of counts, and comes back raised."""
    doubles = double_row(clipped)
    scales, rounder = load_terms(doubles, stage.scales, place), constant(doubles, ROUNDER)
    for row in range(place.rows):
        raised = multiply_add(to_float(across(doubles, sums, row * width(doubles))), scales, rounder)
        codes, clipped = clamped(raised, stage.has_large_scales, stage.clamp, clipped)
        store(codes, out.data, _offset(out, place) + row * out.row_stride, 0, 1, place.cols)
    return clipped


@inlined
def store_codes(sums: Tile, stage: Requantization, out: Terms, place: TileCorner, room: Array, clipped: Tile) -> Tile:
    """The same for a tile, which passes through `room`."""
    store(sums, room, 0, width(sums), height(sums), width(sums))
    own = TileCorner(place.batch, place.row, place.col, min(height(sums), place.rows), place.cols)
    return requantize_rows(room, stage, out, own, clipped)
