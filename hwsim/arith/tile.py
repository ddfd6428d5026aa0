"""A numba type for a block of integers that lives in vector registers.

A kernel is written once, against `Tile` values and the primitives of `vector`. The `Shape` that it is
called with sets the instruction set, the size of the block and the width of a lane: 16, 32, 64 or 128 bits.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.extending import NativeValue, models, register_model, unbox

PORTABLE = "portable"
VNNI = "avx512vnni"
"""AVX-512 with dot products of bytes. A kernel that has a use for them asks `for_bytes`."""
VECTOR_BITS = {VNNI: 512, "avx512": 512, "avx2": 256, PORTABLE: 128}


@cache
def _features() -> set[str]:
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten() if config.ENABLE_AVX else ""
    return set(features.split(","))


@cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that numba may emit on this host, widest first. `portable` has no target-specific code."""
    needs = {"avx512": "+avx512bw", "avx2": "+avx2"}
    return (*(isa for isa, feature in needs.items() if feature in _features()), PORTABLE)


def for_bytes(isa: str) -> str:
    return VNNI if isa == "avx512" and "+avx512vnni" in _features() else isa


def without_bytes(isa: str) -> str:
    return "avx512" if isa == VNNI else isa


@dataclass(frozen=True)
class Shape:
    """`rows` rows of `vectors` vectors of `bits`-bit lanes."""

    isa: str
    bits: int
    rows: int
    vectors: int

    @property
    def lanes(self) -> int:
        return 1 if self.bits > 64 else VECTOR_BITS[self.isa] // self.bits

    @property
    def is_avx512(self) -> bool:
        """Whether there are 32 vector registers, and masks."""
        return VECTOR_BITS[self.isa] == 512

    @property
    def terms(self) -> int:
        """How many products `add_dots` adds to each lane."""
        return 4 if self.isa == VNNI else 2

    @cached_property
    def cols(self) -> int:
        return self.lanes * self.vectors

    @property
    def vector_type(self) -> Any:
        return ir.VectorType(ir.IntType(self.bits), self.lanes)

    @cached_property
    def _numba_type_(self) -> "ShapeType":
        return _shape_type(self)

    def __reduce__(self) -> tuple[type["Shape"], tuple[str, int, int, int]]:
        """A pickle leaves out the numba type. That refers back to the shape, and numba cannot load such a cycle."""
        return Shape, (self.isa, self.bits, self.rows, self.vectors)


class ShapeType(types.Dummy):  # type: ignore[misc]
    """Carries a `Shape` into a kernel, at compile time."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        super().__init__(name=f"Shape_{shape.isa}_i{shape.bits}_{shape.rows}x{shape.vectors}")


_shape_type = cache(ShapeType)


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        super().__init__(name=f"Tile_{shape.isa}_i{shape.bits}_{shape.rows}x{shape.vectors}")


class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tile: TileType) -> None:
        shape = tile.shape
        super().__init__(manager, tile, ir.ArrayType(shape.vector_type, shape.rows * shape.vectors))


register_model(ShapeType)(models.OpaqueModel)
register_model(TileType)(_TileModel)
unbox(ShapeType)(lambda shape_type, python_object, c: NativeValue(c.context.get_dummy_value()))

Tile = Any
"""In annotations: a value of a `TileType`, which exists only inside kernels."""
