"""The loops around a bit-sliced circuit: cutting codes into bit planes, calling it, and joining its planes again.

A plane holds one bit of many lanes, in `width` 64-bit words.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.datapaths.layout import Rows

SIGNATURE = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 4)
"""Of a compiled circuit: the addresses of the planes, the other operand's words and the accumulators; and the steps."""


class Strided(NamedTuple):
    """One number for each output, at data[at + lane·lane_stride + vector·vector_stride]."""

    data: Array
    at: int
    lane_stride: int
    vector_stride: int


@intrinsic  # type: ignore[untyped-decorator]
def _call(context: Any, address: Any, planes: Any, words: Any, sums: Any, steps: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.call(builder.inttoptr(arguments[0], SIGNATURE.as_pointer()), arguments[1:])

    return types.void(*[types.int64] * 5), emit


@inlined
def _plane_word(lanes: Array, bit: int) -> int:
    word = 0
    for lane in range(64):
        word |= ((lanes[lane] >> bit) & 1) << lane
    return word


@kernel
def cut(x: Rows, idle: int, batch: int, first: int, fields: Array, width: int, planes: Array, lanes: Array) -> None:
    """Fill in the planes of the vectors from `first` on. Each row of `fields` has a slot, a first bit and a count."""
    for word in range(width):
        count, plane, field = min(len(x.rows) - first - 64 * word, 64), 0, 0
        while field < len(fields) and count > 0:
            # Several fields share a lane's 64 bits, so that each cache line of x is read once.
            end, bits = field, 0
            while end < len(fields) and bits + fields[end, 2] <= 64:
                bits, end = bits + fields[end, 2], end + 1
            for lane in range(count):
                at, packed, shift = x.batches[batch] + x.rows[first + 64 * word + lane], 0, 0
                for one in range(field, end):
                    k = x.ks[fields[one, 0]]
                    code = idle if k < 0 else x.data[at + k]
                    packed |= ((code >> fields[one, 1]) & ((1 << fields[one, 2]) - 1)) << shift
                    shift += fields[one, 2]
                lanes[lane] = packed
            for bit in range(bits):
                planes[(plane + bit) * width + word] = _plane_word(lanes, bit)
            plane, field = plane + bits, end


@kernel
def accumulate(
    address: int,
    planes: Array,
    count: int,
    other: Rows,
    idle: int,
    batch: int,
    first: int,
    end: int,
    steps: int,
    start: Strided,
    out: Strided,
    sums: Array,
    words: Array,
    lanes: Array,
) -> None:
    """The `count` lanes of the planes meet each of the other operand's vectors from `first` to `end`."""
    bits = sums.shape[1]
    for vector in range(first, end):
        at = other.batches[batch] + other.rows[vector]
        for slot in range(len(words)):
            words[slot] = idle if other.ks[slot] < 0 else other.data[at + other.ks[slot]]
        for word in range(-(-count // 64)):
            at = start.at + vector * start.vector_stride + 64 * word * start.lane_stride
            if start.lane_stride == 0:
                for bit in range(bits):
                    sums[1, bit, word] = -((start.data[at] >> bit) & 1)
            elif start.vector_stride or vector == first:
                for lane in range(min(count - 64 * word, 64)):
                    lanes[lane] = start.data[at + lane * start.lane_stride]
                for bit in range(bits):
                    sums[1, bit, word] = _plane_word(lanes, bit)
        _call(address, planes.ctypes.data, words.ctypes.data, sums.ctypes.data, steps)
        for word in range(-(-count // 64)):
            lanes[:] = 0
            for bit in range(bits):
                plane = sums[0, bit, word]
                for lane in range(64):
                    lanes[lane] |= ((plane >> lane) & 1) << bit
            at = out.at + vector * out.vector_stride + 64 * word * out.lane_stride
            for lane in range(min(count - 64 * word, 64)):
                out.data[at + lane * out.lane_stride] = lanes[lane]
