"""The loops around a bit-sliced circuit: cutting codes into bit planes, calling it, and joining its planes again.

A block is one vector register's worth of lanes, each with one row or column of the sliced operand. Blocks are numbered
through all batches. A plane holds one bit of each lane of a block, so 64 planes have as many words as there are lanes.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.datapaths.layout import Rows

SIGNATURE = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 5)
"""A compiled circuit takes the addresses of the planes, the shared words, the starts and the sums; and the steps."""
_LOW_HALVES = tuple(sum(1 << bit for bit in range(64) if not bit >> stage & 1) for stage in range(6))
"""For each stage of a transposition, the lower half of every run of 2, 4, ... 64 bits."""
_ROWS_AT_ONCE = 32
"""Rows that lie a power of two apart share a few sets of the cache, so more of them would push each other out."""


class Strided(NamedTuple):
    """One number for each output. An output has a batch, a sliced vector (its lane) and a shared vector."""

    data: Array
    batch_stride: int
    lane_stride: int
    vector_stride: int


class SlicedTask(NamedTuple):
    """Some blocks of the sliced operand, and the vectors of the shared one that they meet."""

    first_block: int
    end_block: int
    first_vector: int
    end_vector: int


@intrinsic  # type: ignore[untyped-decorator]
def _call(context: Any, address: Any, planes: Any, words: Any, starts: Any, sums: Any, steps: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.call(builder.inttoptr(arguments[0], SIGNATURE.as_pointer()), arguments[1:])

    return types.void(*[types.int64] * 6), emit


@inlined
def _exchanged(x: int, y: int, stage: int) -> tuple[int, int]:
    """The upper half of each run of bits in x changes places with the lower half in y."""
    difference = ((x >> (1 << stage)) ^ y) & _LOW_HALVES[stage]
    return x ^ (difference << (1 << stage)), y ^ difference


@inlined
def _to_planes(words: Array, spare: Array) -> None:
    """Transpose a word for each lane into 64 planes, in place. Each stage is one long loop, which LLVM vectorizes."""
    half = len(words) // 2
    for stage in range(6):
        upper = spare[half:]
        for i in range(half):
            spare[i], upper[i] = _exchanged(words[2 * i], words[2 * i + 1], stage)
        words, spare = spare, words


@inlined
def _to_lanes(words: Array, spare: Array) -> None:
    """The inverse of `_to_planes`."""
    half = len(words) // 2
    for stage in range(5, -1, -1):
        upper = words[half:]
        for i in range(half):
            spare[2 * i], spare[2 * i + 1] = _exchanged(words[i], upper[i], stage)
        words, spare = spare, words


@inlined
def _locate(block: int, vectors: int, lanes: int) -> tuple[int, int, int]:
    """A block's batch, its first vector, and how many of its lanes are used."""
    batch, index = divmod(block, -(-vectors // lanes))
    return batch, index * lanes, min(vectors - index * lanes, lanes)


@inlined
def _pack(data: Array, rows: Array, ks: Array, idle: int, fields: Array, words: Array) -> None:
    """Put these fields side by side in the word of each row."""
    words[:], shift = 0, 0
    for field in range(len(fields)):
        k, first_bit, mask = ks[fields[field, 0]], fields[field, 1], (1 << fields[field, 2]) - 1
        for lane in range(len(rows)):  # An unsigned index spares numba's test for a negative one.
            word = idle if k < 0 else data[np.uint64(rows[lane] + k)]
            words[lane] |= (word >> first_bit & mask) << shift
        shift += fields[field, 2]


@kernel
def cut(x: Rows, idle: int, fields: Array, first_block: int, planes: Array, spare: Array) -> None:
    """Fill each row of `planes`, which has room for 64 planes more, with one block's.

    A row of `fields` has a slot along k, a first bit and a count of bits.
    """
    lanes = len(spare)
    for block in range(len(planes)):
        batch, first, count = _locate(first_block + block, len(x.rows), lanes)
        data, rows, plane, end = x.data[x.batches[batch] :], x.rows[first : first + count], 0, 0
        while end < len(fields):
            # As many fields as fit in 64 bits go through one transposition.
            words, bits, field = planes[block, plane * lanes // 64 :][:lanes], 0, end
            while end < len(fields) and bits + fields[end, 2] <= 64:
                bits, end = bits + fields[end, 2], end + 1
            for lane in range(0, count, _ROWS_AT_ONCE):
                some = slice(lane, lane + _ROWS_AT_ONCE)
                _pack(data, rows[some], x.ks, idle, fields[field:end], words[some])
            _to_planes(words, spare)
            plane += bits


@kernel
def accumulate(
    address: int,
    steps: int,
    task: SlicedTask,
    planes: Array,
    sliced_vectors: int,
    shared: Rows,
    idle: int,
    start: Strided,
    out: Strided,
    words: Array,
    scratch: Array,
) -> None:
    """Run the circuit on the task's outputs. `planes` has the task's blocks, and `scratch` three rows of lanes."""
    starts, sums, spare, lanes = scratch[0], scratch[1], scratch[2], scratch.shape[1]
    for block in range(task.first_block, task.end_block):
        batch, first, count = _locate(block, sliced_vectors, lanes)
        own_planes = planes[block - task.first_block].ctypes.data
        for vector in range(task.first_vector, task.end_vector):
            at = shared.batches[batch] + shared.rows[vector]
            for slot in range(len(words)):
                words[slot] = idle if shared.ks[slot] < 0 else shared.data[at + shared.ks[slot]]
            if start.vector_stride or vector == task.first_vector:
                at = batch * start.batch_stride + first * start.lane_stride + vector * start.vector_stride
                for lane in range(count):
                    starts[lane] = start.data[at + lane * start.lane_stride]
                _to_planes(starts, spare)
            _call(address, own_planes, words.ctypes.data, starts.ctypes.data, sums.ctypes.data, steps)
            _to_lanes(sums, spare)
            at = batch * out.batch_stride + first * out.lane_stride + vector * out.vector_stride
            for lane in range(count):
                out.data[at + lane * out.lane_stride] = sums[lane]
