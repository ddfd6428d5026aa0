"""Laying operands out for the array's kernels, and cutting their work into jobs."""

from functools import lru_cache
from itertools import product

import numpy as np
from numpy.typing import DTypeLike

from hwsim.arith.arrays import Array, with_axes
from hwsim.arith.buffers import aligned, flat
from hwsim.arith.clamping import Clamp
from hwsim.arith.threads import get_threads, spans
from hwsim.arith.tile import Shape
from hwsim.datapaths.layout import Requantization, Rows, Share, Terms

NO_REQUANTIZATION = Requantization(Terms(flat(np.empty(0)), 0, 0), Clamp(0, 0, 0, 0, 0), False)
_LEAST_JOB_MACS, _MOST_JOB_MACS = 1 << 22, 1 << 31


def as_rows(data: Array, shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> Rows:
    """A flat (G, M, K) left operand. Without strides, which count elements, it lies in that order."""
    steps = strides or (shape[1] * shape[2], shape[2], 1)
    return Rows(data, *map(_offsets, shape, steps))


@lru_cache(maxsize=64)
def _offsets(count: int, step: int) -> Array:
    return flat(np.arange(count) * step)


def as_panels(b: Array, width: int, dtype: DTypeLike) -> Array:
    """(G, K, N) in panels of so many columns, the last filled up with zeros."""
    count, depth, cols = b.shape
    whole, rest = divmod(cols, width)
    panels = aligned(count * (whole + bool(rest)) * depth * width, dtype).reshape(
        count, whole + bool(rest), depth, width
    )
    panels[:, :whole] = b[:, :, : whole * width].reshape(count, depth, whole, width).transpose(0, 2, 1, 3)
    if rest:
        panels[:, whole, :, :rest], panels[:, whole, :, rest:] = b[:, :, whole * width :], 0
    return flat(panels)


def as_terms(x: Array, shape: tuple[int, ...], dtype: np.dtype) -> Terms:
    """Spell out the columns, and leave the axes along which x repeats."""
    count, rows, _ = with_axes(x, 3).shape
    cols = 0 if x.size == 1 and not (x.any() or np.signbit(x).any()) else shape[2]
    data = flat(np.broadcast_to(x, (count, rows, cols)), dtype)
    return Terms(data, rows * cols if count > 1 else 0, cols if rows > 1 else 0)


def new_outputs(shape: tuple[int, ...], dtype: np.dtype) -> Terms:
    count, rows, cols = shape
    return Terms(aligned(count * rows * cols, dtype), rows * cols, cols)


def sums_or_codes(shape: tuple[int, ...], wants_codes: bool) -> tuple[Terms, Terms]:
    """Room for int32 sums and for int16 codes. The one that is not wanted is empty."""
    count, rows, cols = shape
    sizes = (0, count * rows * cols) if wants_codes else (count * rows * cols, 0)
    return Terms(aligned(sizes[0], np.int32), rows * cols, cols), Terms(aligned(sizes[1], np.int16), rows * cols, cols)


def jobs(shape: tuple[int, ...], cost_per_output: int, tile: Shape) -> list[Share]:
    """Several jobs a thread, to even out noisy cores, and none so long that Ctrl-C would wait."""
    count, rows, cols = shape
    cost = count * rows * max(cols, tile.cols) * cost_per_output
    threads = get_threads()
    wanted = max(min(cost // _LEAST_JOB_MACS, 4 * threads if threads > 1 else 1), cost // _MOST_JOB_MACS, 1)
    if wanted == 1:
        return [Share(0, count, 0, rows, 0, cols)] if count * rows * cols else []
    batch_spans = spans(count, wanted)
    wanted = -(-wanted // max(len(batch_spans), 1))
    row_spans = spans(rows, min(wanted, rows // 32), tile.rows)
    col_spans = spans(cols, wanted // max(len(row_spans), 1), tile.cols)
    return [Share(*g, *m, *n) for g, m, n in product(batch_spans, row_spans, col_spans)]
