"""Float primitives on tiles. A lane of 32 or 64 bits holds the bit pattern of a float of that width.

Loads and stores convert between an array's floats and a lane's. Every operation rounds once, ties to even.
"""

from typing import Any

from llvmlite import ir
from numba import types

from hwsim.arith.vector import Emitter, primitive


def _on_floats(e: Emitter, operation: Any, *arguments: Any) -> Any:
    def on_patterns(*vectors: Any) -> Any:
        return e.builder.bitcast(operation(*map(e.as_floats, vectors)), e.shape.vector_type)

    return e.lanewise(on_patterns, *arguments)


def _named(e: Emitter, name: str) -> Any:
    return lambda *floats: e.call(f"llvm.{name}.v{e.shape.lanes}f{e.shape.bits}", floats[0].type, *floats)


@primitive(lambda shape: types.int64)
def mantissa_bits(e: Emitter, like: Any) -> Any:
    return ir.IntType(64)(23 if e.shape.bits == 32 else 52)


@primitive()
def constant(e: Emitter, like: Any, number: Any) -> Any:
    """A float in every lane."""
    real = types.float32 if e.shape.bits == 32 else types.float64
    pattern = e.builder.bitcast(e.context.cast(e.builder, number[1], number[0], real), ir.IntType(e.shape.bits))
    return e.tile([e.broadcast(pattern)] * (e.shape.rows * e.shape.vectors))


@primitive()
def plus(e: Emitter, x: Any, y: Any) -> Any:
    return _on_floats(e, e.builder.fadd, x, y)


@primitive()
def minus(e: Emitter, x: Any, y: Any) -> Any:
    return _on_floats(e, e.builder.fsub, x, y)


@primitive()
def times(e: Emitter, x: Any, y: Any) -> Any:
    return _on_floats(e, e.builder.fmul, x, y)


@primitive()
def over(e: Emitter, x: Any, y: Any) -> Any:
    return _on_floats(e, e.builder.fdiv, x, y)


@primitive()
def absolute(e: Emitter, x: Any) -> Any:
    """Without their signs, floats are ordered as their patterns are, with NaN above all."""
    return _on_floats(e, _named(e, "fabs"), x)


@primitive()
def multiply_add(e: Emitter, x: Any, y: Any, z: Any) -> Any:
    """x·y + z with one rounding."""
    return _on_floats(e, _named(e, "fma"), x, y, z)


@primitive()
def exact_multiply_add(e: Emitter, x: Any, y: Any, z: Any) -> Any:
    """x·y + z where neither step rounds, so that a processor with no fused instruction can take two."""
    return _on_floats(e, _named(e, "fmuladd"), x, y, z)


@primitive()
def nearest_whole(e: Emitter, x: Any) -> Any:
    return _on_floats(e, _named(e, "rint"), x)


@primitive()
def truncated(e: Emitter, x: Any) -> Any:
    return _on_floats(e, _named(e, "trunc"), x)


@primitive()
def to_float(e: Emitter, x: Any) -> Any:
    """Integer lanes as floats."""
    return e.lanewise(lambda v: e.builder.bitcast(e.builder.sitofp(v, e.as_floats(v).type), v.type), x)


@primitive()
def to_integer(e: Emitter, x: Any) -> Any:
    """Floats that are small whole numbers, as integer lanes."""
    return e.lanewise(lambda v: e.builder.fptosi(e.as_floats(v), v.type), x)


@primitive(lambda shape: types.float32 if shape.bits == 32 else types.float64)
def first_float(e: Emitter, x: Any) -> Any:
    return e.builder.extract_element(e.as_floats(e.vectors(x)[0]), ir.IntType(32)(0))


@primitive()
def square_root(e: Emitter, x: Any) -> Any:
    return _on_floats(e, _named(e, "sqrt"), x)
