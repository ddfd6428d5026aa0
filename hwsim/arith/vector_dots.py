"""Vector primitives that multiply the int16 values or the bytes of each 32-bit lane, and add the products."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hwsim.arith.tile import PORTABLE, VNNI
from hwsim.arith.vector import Emitter, primitive


def _pair_dot(e: Emitter) -> Callable[[Any, Any], Any]:
    b, shape = e.builder, e.shape

    def native(u: Any, v: Any) -> Any:
        name = "llvm.x86.avx512.pmaddw.d.512" if shape.is_avx512 else "llvm.x86.avx2.pmadd.wd"
        halves = ir.VectorType(ir.IntType(16), 2 * shape.lanes)
        return e.call(name, u.type, b.bitcast(u, halves), b.bitcast(v, halves))

    def portable(u: Any, v: Any) -> Any:
        sixteen = e.broadcast(ir.IntType(32)(16))
        low = b.mul(b.ashr(b.shl(u, sixteen), sixteen), b.ashr(b.shl(v, sixteen), sixteen))
        return b.add(low, b.mul(b.ashr(u, sixteen), b.ashr(v, sixteen)))

    return portable if shape.isa == PORTABLE else native


@primitive()
def pair_dot(e: Emitter, x: Any, y: Any) -> Any:
    """Each lane is two int16 values: multiply them pairwise and add the two products."""
    return e.lanewise(_pair_dot(e), x, y)


@primitive()
def down_pairs(e: Emitter, like: Any, array: Any, offset: Any, stride: Any) -> Any:
    """Each lane of row i holds the two int16 values from array[offset + i·stride] on."""
    b, start = e.builder, e.address(array, offset)
    places = (b.gep(start, [b.mul(e.index(stride), ir.IntType(64)(row))]) for row in range(e.shape.rows))
    pairs = (b.load(b.bitcast(place, ir.IntType(32).as_pointer()), align=1) for place in places)
    return e.tile([vector for pair in pairs for vector in [e.broadcast(pair)] * e.shape.vectors])


@primitive(lambda shape: types.int64)
def terms(e: Emitter, like: Any) -> Any:
    return ir.IntType(64)(e.shape.terms)


@primitive()
def add_dots(e: Emitter, sums: Any, x: Any, y: Any) -> Any:
    """sums + pair_dot(x, y). Where a lane has four `terms`, they are x's unsigned bytes times y's signed ones."""
    if e.shape.isa == VNNI:
        return e.lanewise(lambda s, u, v: e.call("llvm.x86.avx512.vpdpbusd.512", s.type, s, u, v), sums, x, y)
    return e.lanewise(lambda s, u, v: e.builder.add(s, _pair_dot(e)(u, v)), sums, x, y)


@primitive()
def term_magnitudes(e: Emitter, x: Any) -> Any:
    """The magnitude of each signed term in a lane."""
    b, count = e.builder, e.shape.terms
    parts = ir.VectorType(ir.IntType(32 // count), count * e.shape.lanes)
    return e.lanewise(lambda v: b.bitcast(e.choose(">")(b.bitcast(v, parts), b.neg(b.bitcast(v, parts))), v.type), x)


def _seldom(typing_context: Any, test: Any) -> Any:
    """The test itself. LLVM then favours the path on which it is false."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bit = ir.IntType(1)
        expect = builder.module.declare_intrinsic("llvm.expect", [bit], ir.FunctionType(bit, [bit, bit]))
        return builder.call(expect, [values[0], bit(0)])

    return types.boolean(types.boolean), generate


seldom = intrinsic(_seldom)
