"""The float datapath's kernel: it lays operands out, walks the tiles, and adds up their events."""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.tile import Shape
from hwsim.arith.vector import (
    fill,
    height,
    load,
    one_row,
    store,
    width,
)
from hwsim.datapaths.floating.chains import ChainSettings, tile_outputs
from hwsim.datapaths.floating.fused import power_of
from hwsim.datapaths.floating.registers import (
    FIXED,
    LOST,
    PEAK,
    STREAM,
    UNDERFLOW,
    UNLIMITED,
    UNLIMITED_LOW,
    Scratch,
    note_unlimited,
    remember,
)
from hwsim.datapaths.floating.trees import FUSED, STAGED, SumOrder, TileOperands
from hwsim.datapaths.layout import Rows, Share, Terms, TileCorner, load_terms, store_terms


class Scales(NamedTuple):
    """Block scales, or empty. `a` lies as the left operand does; `b` has a row for each of `SumOrder.scaled`."""

    a: Array
    b: Array


class OutputArrays(NamedTuple):
    registers: Terms
    remainders: Terms
    counts: Terms
    """The overflows of each output, or −1 for one that was lost. Written only where there is an event."""
    totals: Array
    """The count of each event; then the largest bit pattern in `PEAK`."""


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
    plan: ChainSettings,
    order: SumOrder,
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
        if plan.tree.method in (FUSED, STAGED):
            for k in range(0, depth, width(shape)):
                power = power_of(load(one_row(shape), into, k, 0, 1, depth - k), plan.fused.least_normals[0])
                store(power, into, plan.fused.powers_at + k, 0, 1, depth - k)
        for n in range(len(order.scaled) if len(scales) else 0):
            into[stride - 1 - n] = scales[at + a.ks[order.scaled[n]]]


@inlined
def _tally(shape: Shape, memory: Scratch, place: TileCorner, out: OutputArrays, has_peak: bool) -> None:
    """Add up a tile's events, in the lanes that are outputs and were not lost."""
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
    job: Share,
    a: Rows,
    panels: Array,
    scales: Scales,
    table: Array,
    plan: ChainSettings,
    order: SumOrder,
    start: Terms,
    streams: Terms,
    out: OutputArrays,
    strip: Array,
    strip_rows: int,
    memory: Scratch,
) -> None:
    depth, cols, wide, zero = len(a.ks), out.registers.row_stride, width(shape), fill(shape, 0)
    stride, has_peak = len(strip) // strip_rows, plan.accumulator.kind == FIXED and plan.accumulator.least != 0
    for batch in range(job.first_batch, job.end_batch):
        for strip_row in range(job.first_row, job.end_row, strip_rows):
            rows = min(strip_rows, job.end_row - strip_row)
            _pack(shape, a, scales.a, batch, strip_row, rows, plan, order, strip, stride)
            for col in range(job.first_col, job.end_col, wide):
                panel = batch * -(-cols // wide) * wide + col
                b_scales = scales.b[panel * len(order.scaled) :]
                for row in range(0, rows, height(shape)):
                    place = TileCorner(batch, strip_row + row, col, rows - row, cols - col)
                    first = load_terms(shape, start, place)
                    if len(streams.data):
                        remember(load_terms(shape, streams, place), memory, STREAM)
                    if has_peak:
                        for cell in (UNLIMITED, UNLIMITED_LOW, PEAK):
                            remember(zero, memory, cell)
                        note_unlimited(first, zero, memory)
                    x = TileOperands(strip, row * stride, stride, panels, panel * depth)
                    high, low = tile_outputs(shape, x, order, (first, zero), plan, table, b_scales, memory)
                    store_terms(high, out.registers, place)
                    store_terms(low, out.remainders, place)
                    if has_peak or memory.cells[len(memory.cells) - 1]:
                        _tally(shape, memory, place, out, has_peak)


@kernel
def extent(patterns: Array, infinity: Array) -> tuple[int, int, int]:
    """Bit patterns of the least and the largest finite magnitude but zero, and of the largest of all."""
    whole, top = patterns.dtype.type, infinity[0]
    least, largest, outermost, unsigned = top, whole(0), whole(0), whole(np.iinfo(patterns.dtype).max)
    for i in range(len(patterns)):
        magnitude = whole(patterns[np.uint64(i)] & unsigned)
        least = min(least, magnitude if magnitude else top)
        largest, outermost = max(largest, magnitude if magnitude < top else whole(0)), max(outermost, magnitude)
    return least, largest, outermost
