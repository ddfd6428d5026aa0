"""Normal draws from a counter hash, in float32 lanes. `reference/analog.py` defines them."""

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.series import LOG2, MIXERS, NORMAL, NORMAL_SHIFT
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import load, store, width
from hwsim.arith.vector_floats import constant, minus, multiply_add, square_root, to_float

_SIGN, _MANTISSA, _ONE = -(1 << 31), (1 << 23) - 1, 127 << 23


@inlined
def mixed(x: Tile) -> Tile:
    x = x * MIXERS[0]
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MIXERS[1]
    return x ^ ((x >> 16) & 0xFFFF)


@inlined
def _quartic(c: tuple[float, ...], x: Tile) -> Tile:
    inner = multiply_add(multiply_add(constant(x, c[4]), x, constant(x, c[3])), x, constant(x, c[2]))
    return multiply_add(multiply_add(inner, x, constant(x, c[1])), x, constant(x, c[0]))


@inlined
def normal(bits: Tile) -> Tile:
    tail = to_float((bits & 0x7FFFFFFF) | 1)
    octaves = minus(constant(tail, 127 + 31 + NORMAL_SHIFT), to_float(tail >> 23))
    size = _quartic(NORMAL, square_root(minus(octaves, _quartic(LOG2, (tail & _MANTISSA) | _ONE))))
    return size ^ (bits & _SIGN)


@kernel
def normals(line: Shape, bits: Array, out: Array) -> None:
    for at in range(0, len(bits), width(line)):
        store(normal(load(line, bits, at, 0, 1, len(bits) - at)), out, at, 0, 1, len(bits) - at)
