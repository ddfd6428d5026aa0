"""Vector primitives that load rows from anywhere in an array, as a convolution needs, and that count lanes."""

from dataclasses import replace
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types

from hwsim.arith.vector import Emitter, primitive

_I64 = ir.IntType(64)


def _row_starts(e: Emitter, array: Any, offset: Any, rows: Any, first: Any) -> list[Any]:
    b, start = e.builder, e.address(array, offset)
    last = b.sub(e.context.make_array(rows[0])(e.context, b, rows[1]).nitems, _I64(1))
    indices = (e.choose("<")(b.add(e.index(first), _I64(row)), last) for row in range(e.shape.rows))
    return [b.gep(start, [b.load(e.address(rows, (types.int64, index)))]) for index in indices]


@primitive()
def across_rows(e: Emitter, like: Any, array: Any, offset: Any, rows: Any, first: Any) -> Any:
    """Element (i, j) is array[offset + rows[first + i] + j]. Past the end of `rows`, its last one repeats."""
    starts = _row_starts(e, array, offset, rows, first)
    return e.tile([e.read(array, slot) for start in starts for slot in e.row_slots(array, start)])


@primitive()
def down_rows(e: Emitter, like: Any, array: Any, offset: Any, rows: Any, first: Any) -> Any:
    """Like `across_rows`, but each column has j = 0. An element narrower than a lane is repeated to fill it."""
    b, narrow = e.builder, Emitter(e.context, e.builder, replace(e.shape, bits=array[0].dtype.bitwidth))
    vectors = (narrow.broadcast(b.load(start)) for start in _row_starts(e, array, offset, rows, first))
    return e.tile([b.bitcast(vector, e.shape.vector_type) for vector in vectors for _ in range(e.shape.vectors)])


@primitive()
def first_rows(e: Emitter, x: Any, count: Any) -> Any:
    """x, with zeros from row `count` on."""
    b, columns = e.builder, e.shape.vectors
    is_kept = [b.icmp_signed("<", _I64(row), e.index(count)) for row in range(e.shape.rows)]
    return e.tile([b.select(is_kept[i // columns], v, v.type(None)) for i, v in enumerate(e.vectors(x))])


@primitive()
def count_where(e: Emitter, x: Any, counts: Any) -> Any:
    """`counts`, plus 1 where x is not zero."""
    b, one = e.builder, _I64(1)
    if e.shape.is_avx512:  # LLVM makes one masked addition of this only if it cannot see the constant.
        one = b.asm(ir.FunctionType(_I64, [_I64]), "", "=r,0", [one], side_effect=False)
        for attribute in ("readnone", "nounwind"):
            one.attributes.add(attribute)

    def count(v: Any, before: Any) -> Any:
        return b.select(b.icmp_signed("==", v, v.type(None)), before, b.add(before, e.broadcast(one)))

    return e.lanewise(count, x, counts)


@primitive(lambda shape: types.boolean)
def has_masks(e: Emitter, like: Any) -> Any:
    return ir.IntType(1)(int(e.shape.is_avx512))


@primitive(lambda shape: types.int64)
def differences(e: Emitter, x: Any, y: Any) -> Any:
    """The number of lanes in which x ≠ y."""
    b, pairs = e.builder, zip(e.vectors(x), e.vectors(y), strict=True)
    masks = (b.bitcast(b.icmp_signed("!=", u, v), ir.IntType(e.shape.lanes)) for u, v in pairs)
    return reduce(b.add, (b.ctpop(b.zext(mask, _I64)) for mask in masks))
