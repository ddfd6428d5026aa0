"""Vector primitives on tiles, emitted as LLVM IR.

Tiles also take + - * & | ^ << >>, with each other and with integers. Nothing widens: a lane keeps its
width. Where a primitive's first argument is `like`, a `Shape` or a tile gives the result's shape.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin

from hwsim.arith.tile import Shape, ShapeType, TileType

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS = {32: ir.FloatType(), 64: ir.DoubleType()}


def _lane(llvm_type: Any) -> Any:
    return getattr(llvm_type, "element", llvm_type)


def _with_lanes(lane: Any, like: Any) -> Any:
    return ir.VectorType(lane, like.count) if isinstance(like, ir.VectorType) else lane


def _pairwise(combine: Callable[[Any, Any], Any], values: list[Any]) -> Any:
    half = len(values) // 2
    return combine(_pairwise(combine, values[:half]), _pairwise(combine, values[half:])) if half else values[0]


class Emitter:
    """Emits one primitive's instructions. Values are (numba type, LLVM value) pairs."""

    def __init__(self, context: Any, builder: Any, shape: Shape) -> None:
        self.context, self.builder, self.shape = context, builder, shape

    def resize(self, value: Any, target: Any, signed: bool = True) -> Any:
        have, want = _lane(value.type).width, _lane(target).width
        if have > want:
            return self.builder.trunc(value, target)
        return value if have == want else (self.builder.sext if signed else self.builder.zext)(value, target)

    def index(self, argument: Any) -> Any:
        return self.context.cast(self.builder, argument[1], argument[0], types.int64)

    def broadcast(self, scalar: Any) -> Any:
        vector = self.shape.vector_type
        first = self.builder.insert_element(vector(None), self.resize(scalar, vector.element), _I32(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(_I32, vector.count)(None))

    def vectors(self, argument: Any) -> list[Any]:
        """The vectors of a tile, row by row. An integer fills every lane."""
        count = self.shape.rows * self.shape.vectors
        if isinstance(argument[0], TileType):
            return [self.builder.extract_value(argument[1], i) for i in range(count)]
        return [self.broadcast(self.index(argument))] * count

    def tile(self, vectors: list[Any]) -> Any:
        return cgutils.pack_array(self.builder, vectors)

    def lanewise(self, operation: Callable[..., Any], *arguments: Any) -> Any:
        operands = zip(*(self.vectors(argument) for argument in arguments), strict=True)
        return self.tile([operation(*vectors) for vectors in operands])

    def call(self, name: str, result: Any, *operands: Any) -> Any:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), operands)

    def choose(self, comparison: str) -> Callable[[Any, Any], Any]:
        return lambda x, y: self.builder.select(self.builder.icmp_signed(comparison, x, y), x, y)

    def address(self, array: Any, offset: Any) -> Any:
        data = self.context.make_array(array[0])(self.context, self.builder, array[1]).data
        patterns = self.builder.bitcast(data, ir.IntType(array[0].dtype.bitwidth).as_pointer())
        return self.builder.gep(patterns, [self.index(offset)])

    def row_slots(self, array: Any, start: Any) -> list[Any]:
        """Pointers to the vectors of one row that begins at `start`."""
        vector = ir.VectorType(ir.IntType(array[0].dtype.bitwidth), self.shape.lanes)
        starts = (self.builder.gep(start, [_I64(v * vector.count)]) for v in range(self.shape.vectors))
        return [self.builder.bitcast(pointer, vector.as_pointer()) for pointer in starts]

    def as_floats(self, patterns: Any) -> Any:
        return self.builder.bitcast(patterns, _with_lanes(_FLOATS[_lane(patterns.type).width], patterns.type))

    def converted(self, value: Any, target: Any, dtype: Any) -> Any:
        """Convert between a lane's width and that of an array of this type."""
        have, want = _lane(value.type).width, _lane(target).width
        if not isinstance(dtype, types.Float) or have == want:
            return self.resize(value, target, getattr(dtype, "signed", True))
        change = self.builder.fpext if have < want else self.builder.fptrunc
        return self.builder.bitcast(change(self.as_floats(value), _with_lanes(_FLOATS[want], target)), target)

    def read(self, array: Any, slot: Any) -> Any:
        return self.converted(self.builder.load(slot, align=1), self.shape.vector_type, array[0].dtype)

    def window(self, array: Any, offset: Any, stride: Any, rows: Any, cols: Any, write: Any = None) -> Any:
        """Load a tile, or store `write`. A tile that overhangs `rows` or `cols` is masked, or goes through a buffer."""
        b, shape = self.builder, self.shape
        start, stride = self.address(array, offset), self.index(stride)
        rows = self.choose("<")(self.index(rows), _I64(shape.rows))
        cols = self.choose("<")(self.index(cols), _I64(shape.cols))
        ragged = b.icmp_signed("!=", b.mul(rows, cols), _I64(shape.rows * shape.cols))
        if shape.is_avx512 and shape.lanes > 1:
            return self._masked_window(array, start, stride, rows, cols, ragged, write)
        size = array[0].dtype.bitwidth // 8
        buffer = cgutils.alloca_once(b, ir.IntType(8 * size), size=shape.rows * shape.cols)

        def copy_rows() -> None:
            with cgutils.for_range(b, rows) as loop:
                inside = b.gep(buffer, [b.mul(loop.index, _I64(shape.cols))])
                outside = b.gep(start, [b.mul(loop.index, stride)])
                cgutils.raw_memcpy(b, *((inside, outside) if write is None else (outside, inside)), cols, size)

        base, step = b.select(ragged, buffer, start), b.select(ragged, _I64(shape.cols), stride)
        row_starts = (b.gep(base, [b.mul(step, _I64(row))]) for row in range(shape.rows))
        slots = [slot for row_start in row_starts for slot in self.row_slots(array, row_start)]
        if write is None:
            with b.if_then(ragged, likely=False):
                cgutils.memset(b, buffer, _I64(size * shape.rows * shape.cols), 0)
                copy_rows()
            return self.tile([self.read(array, slot) for slot in slots])
        for slot, vector in zip(slots, self.vectors(write), strict=True):
            b.store(self.converted(vector, slot.type.pointee, array[0].dtype), slot, align=1)
        with b.if_then(ragged, likely=False):
            copy_rows()
        return self.context.get_dummy_value()

    def _masked_window(self, array: Any, start: Any, stride: Any, rows: Any, cols: Any, ragged: Any, write: Any) -> Any:
        b, shape, dtype = self.builder, self.shape, array[0].dtype
        row_starts = (b.gep(start, [b.mul(stride, _I64(row))]) for row in range(shape.rows))
        slots = [slot for row_start in row_starts for slot in self.row_slots(array, row_start)]
        vector, mask_type = slots[0].type.pointee, ir.VectorType(ir.IntType(1), shape.lanes)
        suffix, counts = f"v{shape.lanes}i{dtype.bitwidth}.p0", self.broadcast(self.choose(">")(cols, _I64(0)))
        held = [cgutils.alloca_once(b, vector) for _ in slots]
        for place, value in zip(held, self.vectors(write) if write else (), strict=False):
            b.store(self.converted(value, vector, dtype), place)
        with b.if_else(ragged, likely=False) as (masked, whole):
            with masked:
                for i, (slot, place) in enumerate(zip(slots, held, strict=True)):
                    row, first = i // shape.vectors, i % shape.vectors * shape.lanes
                    inside = b.icmp_signed("<", counts.type(list(range(first, first + shape.lanes))), counts)
                    mask = b.select(b.icmp_signed("<", _I64(row), rows), inside, mask_type(None))
                    if write:
                        self.call(f"llvm.masked.store.{suffix}", ir.VoidType(), b.load(place), slot, _I32(1), mask)
                    else:
                        b.store(
                            self.call(f"llvm.masked.load.{suffix}", vector, slot, _I32(1), mask, vector(None)), place
                        )
            with whole:
                for slot, place in zip(slots, held, strict=True):
                    source, target = (place, slot) if write else (slot, place)
                    b.store(b.load(source, align=1), target, align=1)
        return self.context.get_dummy_value() if write else self.tile([self.read(array, place) for place in held])

    def across_lanes(self, operation: str, tile: Any) -> Any:
        """Reduce a whole tile to one lane's value, with `add` or `or`."""
        shape = self.shape
        merged = _pairwise(self.builder.add if operation == "add" else self.builder.or_, self.vectors(tile))
        return self.call(f"llvm.vector.reduce.{operation}.v{shape.lanes}i{shape.bits}", merged.type.element, merged)


def primitive(result: Callable[[Shape], Any] = TileType) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(emitter, *arguments)` into a function that kernels call. The first argument has the shape."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(typing_context: Any, *arguments: Any) -> Any:
            shape = arguments[0].shape

            def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0])
                return emit(Emitter(context, builder, shape), *zip(arguments, values, strict=True))

            return result(shape)(types.StarArgTuple.from_types(arguments)), generate

        typer.__name__, typer.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(typer)

    return define


def _integer(shape: Shape) -> Any:
    return types.int64


@primitive(_integer)
def height(e: Emitter, like: Any) -> Any:
    return _I64(e.shape.rows)


@primitive(_integer)
def width(e: Emitter, like: Any) -> Any:
    return _I64(e.shape.cols)


@primitive(lambda shape: ShapeType(replace(shape, rows=1)))
def one_row(e: Emitter, like: Any) -> Any:
    return e.context.get_dummy_value()


@primitive(lambda shape: ShapeType(replace(shape, rows=shape.rows // 2)))
def half_height(e: Emitter, like: Any) -> Any:
    return e.context.get_dummy_value()


def _half_lanes(shape: Shape) -> Shape:
    return replace(shape, bits=shape.bits // 2, vectors=shape.vectors // 2)


@primitive(lambda shape: TileType(_half_lanes(shape)))
def narrowed(e: Emitter, x: Any) -> Any:
    """The low half of each lane, in the shape that `half_lanes` gives."""
    b, half = e.builder, _half_lanes(e.shape).vector_type
    vectors, evens = [b.bitcast(v, half) for v in e.vectors(x)], list(range(0, 2 * half.count, 2))
    pairs = zip(vectors[::2], vectors[1::2], strict=True)
    return e.tile([b.shuffle_vector(*pair, ir.VectorType(_I32, half.count)(evens)) for pair in pairs])


@primitive(lambda shape: ShapeType(_half_lanes(shape)))
def half_lanes(e: Emitter, like: Any) -> Any:
    """A tile of as many rows and columns, in lanes of half the width."""
    return e.context.get_dummy_value()


@primitive(lambda shape: types.none)
def keep_separate(e: Emitter, like: Any) -> Any:
    """Do not inline the calling function: its tiles would crowd its caller's out of the registers."""
    e.builder.function.attributes.discard("alwaysinline")
    e.builder.function.attributes.add("noinline")
    return e.context.get_dummy_value()


@primitive()
def fill(e: Emitter, like: Any, value: Any) -> Any:
    return e.tile(e.vectors(value))


@primitive()
def across(e: Emitter, like: Any, array: Any, offset: Any) -> Any:
    """Column j holds array[offset + j], in every row."""
    return e.tile([e.read(array, slot) for slot in e.row_slots(array, e.address(array, offset))] * e.shape.rows)


@primitive()
def down(e: Emitter, like: Any, array: Any, offset: Any, stride: Any) -> Any:
    """Row i holds array[offset + i·stride], in every column."""
    b, start = e.builder, e.address(array, offset)
    scalars = (b.load(b.gep(start, [b.mul(e.index(stride), _I64(row))])) for row in range(e.shape.rows))
    scalars = (e.converted(scalar, e.shape.vector_type.element, array[0].dtype) for scalar in scalars)
    return e.tile([vector for scalar in scalars for vector in [e.broadcast(scalar)] * e.shape.vectors])


@primitive()
def down_in_twos(e: Emitter, like: Any, array: Any, offset: Any, stride: Any) -> Any:
    """Like `down`, but odd columns hold the next element. With 16-bit lanes that is a plain load, and no shuffle."""
    b, start = e.builder, e.address(array, offset)
    double = Emitter(e.context, b, replace(e.shape, bits=2 * e.shape.bits))
    places = (b.gep(start, [b.mul(e.index(stride), _I64(row))]) for row in range(e.shape.rows))
    twos = (b.load(b.bitcast(place, ir.IntType(double.shape.bits).as_pointer()), align=1) for place in places)
    vectors = (b.bitcast(double.broadcast(two), e.shape.vector_type) for two in twos)
    return e.tile([vector for vector in vectors for _ in range(e.shape.vectors)])


@primitive()
def gather(e: Emitter, indices: Any, array: Any) -> Any:
    """Each lane is array[that lane of `indices`]."""
    b, start, lane = e.builder, e.address(array, (types.int64, _I64(0))), e.shape.vector_type.element

    def look_up(vector: Any) -> Any:
        found = vector.type(None)
        for i in map(_I32, range(e.shape.lanes)):
            entry = b.load(b.gep(start, [e.resize(b.extract_element(vector, i), _I64, signed=False)]))
            found = b.insert_element(found, e.converted(entry, lane, array[0].dtype), i)
        return found

    return e.lanewise(look_up, indices)


@primitive()
def load(e: Emitter, like: Any, array: Any, offset: Any, stride: Any, rows: Any, cols: Any) -> Any:
    """Element (i, j) is array[offset + i·stride + j] for i < rows and j < cols, and 0 beyond."""
    return e.window(array, offset, stride, rows, cols)


@primitive(lambda shape: types.none)
def store(e: Emitter, tile: Any, array: Any, offset: Any, stride: Any, rows: Any, cols: Any) -> Any:
    """The inverse of `load`."""
    return e.window(array, offset, stride, rows, cols, write=tile)


@primitive(lambda shape: types.none)
def prefetch(e: Emitter, like: Any, array: Any, offset: Any) -> Any:
    """Start to fetch array[offset] into the cache. It may lie outside the array."""
    place = e.builder.bitcast(e.address(array, offset), ir.IntType(8).as_pointer())
    e.call("llvm.prefetch.p0", ir.VoidType(), place, _I32(0), _I32(3), _I32(1))
    return e.context.get_dummy_value()


@primitive()
def minimum(e: Emitter, x: Any, y: Any) -> Any:
    return e.lanewise(e.choose("<"), x, y)


@primitive()
def maximum(e: Emitter, x: Any, y: Any) -> Any:
    return e.lanewise(e.choose(">"), x, y)


@primitive()
def saturating_sum(e: Emitter, x: Any, y: Any) -> Any:
    name = f"llvm.sadd.sat.v{e.shape.lanes}i{e.shape.bits}"
    return e.lanewise(lambda u, v: e.call(name, u.type, u, v), x, y)


@primitive()
def negative(e: Emitter, x: Any) -> Any:
    """All ones where x < 0, and 0 elsewhere."""
    return e.lanewise(lambda v: e.builder.ashr(v, e.broadcast(_I64(e.shape.bits - 1))), x)


@primitive()
def differs(e: Emitter, x: Any, y: Any) -> Any:
    """1 where x ≠ y, and 0 elsewhere."""
    return e.lanewise(lambda u, v: e.builder.zext(e.builder.icmp_signed("!=", u, v), u.type), x, y)


@primitive()
def less(e: Emitter, x: Any, y: Any) -> Any:
    """All ones where x < y, and 0 elsewhere."""
    return e.lanewise(lambda u, v: e.builder.sext(e.builder.icmp_signed("<", u, v), u.type), x, y)


@primitive()
def equal(e: Emitter, x: Any, y: Any) -> Any:
    """All ones where x = y, and 0 elsewhere."""
    return e.lanewise(lambda u, v: e.builder.sext(e.builder.icmp_signed("==", u, v), u.type), x, y)


@primitive()
def where(e: Emitter, test: Any, x: Any, y: Any) -> Any:
    """x where the test is negative, as a comparison's all ones are, and y elsewhere."""
    return e.lanewise(lambda t, u, v: e.builder.select(e.builder.icmp_signed("<", t, t.type(None)), u, v), test, x, y)


@primitive(lambda shape: types.boolean)
def any_negative(e: Emitter, x: Any) -> Any:
    merged = _pairwise(e.builder.or_, e.vectors(x))
    signs = e.builder.bitcast(e.builder.icmp_signed("<", merged, merged.type(None)), ir.IntType(e.shape.lanes))
    return e.builder.icmp_unsigned("!=", signs, signs.type(0))


@primitive()
def sign_extend(e: Emitter, x: Any, bits: Any) -> Any:
    """The low `bits` bits of each lane, read as a signed number."""
    spare = e.broadcast(e.choose(">")(e.builder.sub(_I64(e.shape.bits), e.index(bits)), _I64(0)))
    return e.lanewise(lambda v: e.builder.ashr(e.builder.shl(v, spare), spare), x)


def _single_row(shape: Shape) -> Any:
    return TileType(replace(shape, rows=1))


@primitive(lambda shape: TileType(replace(shape, rows=1, vectors=1)))
def merged(e: Emitter, x: Any) -> Any:
    """The bitwise or of a tile's vectors, which takes one register."""
    return e.tile([_pairwise(e.builder.or_, e.vectors(x))])


def _by_column(e: Emitter, comparison: str, x: Any) -> Any:
    vectors, columns = e.vectors(x), e.shape.vectors
    return e.tile([_pairwise(e.choose(comparison), vectors[column::columns]) for column in range(columns)])


@primitive(_single_row)
def column_least(e: Emitter, x: Any) -> Any:
    return _by_column(e, "<", x)


@primitive(_single_row)
def column_most(e: Emitter, x: Any) -> Any:
    return _by_column(e, ">", x)


@primitive()
def in_each_row(e: Emitter, like: Any, row: Any) -> Any:
    """A tile of one row, repeated."""
    return e.tile([e.builder.extract_value(row[1], v) for v in range(e.shape.vectors)] * e.shape.rows)


@primitive(_single_row)
def count_changes(e: Emitter, x: Any, y: Any, counts: Any) -> Any:
    """`counts`, a single row, plus the number of places in each column where x ≠ y."""
    b, shape, one = e.builder, e.shape, e.broadcast(_I64(1))
    columns = [b.extract_value(counts[1], v) for v in range(shape.vectors)]
    if not shape.is_avx512:  # Without mask registers it is cheaper to count all, less the equal ones.
        columns = [b.add(column, e.broadcast(_I64(shape.rows))) for column in columns]
    for i, (u, v) in enumerate(zip(e.vectors(x), e.vectors(y), strict=True)):
        column, same = columns[i % shape.vectors], b.icmp_signed("==", u, v)
        masked = b.select(same, column, b.add(column, one))
        columns[i % shape.vectors] = masked if shape.is_avx512 else b.add(column, b.sext(same, u.type))
    return e.tile(columns)


@primitive(_integer)
def total(e: Emitter, x: Any) -> Any:
    """The sum of all lanes, which must fit one lane."""
    return e.resize(e.across_lanes("add", x), _I64)


@primitive()
def peak(e: Emitter, x: Any) -> Any:
    """The largest lane, in every lane."""
    larger, shape = _pairwise(e.choose(">"), e.vectors(x)), e.shape
    most = e.call(f"llvm.vector.reduce.smax.v{shape.lanes}i{shape.bits}", larger.type.element, larger)
    return e.tile([e.broadcast(most)] * (shape.rows * shape.vectors))


@primitive(_integer)
def bit_length(e: Emitter, x: Any) -> Any:
    """The position after the highest bit that is set in any lane."""
    zeros = e.builder.ctlz(e.across_lanes("or", x), ir.IntType(1)(0))
    return e.builder.sub(_I64(e.shape.bits), e.resize(zeros, _I64))


def _define_operator(instruction: str, *functions: Callable[..., Any]) -> None:
    class Typing(AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: Any, keywords: Any) -> Any:
            tiles = {argument for argument in arguments if isinstance(argument, TileType)}
            if len(tiles) == 1 and all(isinstance(a, TileType | types.Integer) for a in arguments):
                return tiles.pop()(*arguments)
            return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emitter = Emitter(context, builder, signature.return_type.shape)
        return emitter.lanewise(getattr(builder, instruction), *zip(signature.args, values, strict=True))

    for function in functions:
        infer_global(function)(Typing)
        for operands in ((TileType, TileType), (TileType, types.Integer), (types.Integer, TileType)):
            lower_builtin(function, *operands)(generate)


_define_operator("add", operator.add, operator.iadd)
_define_operator("sub", operator.sub, operator.isub)
_define_operator("mul", operator.mul)
_define_operator("and_", operator.and_)
_define_operator("or_", operator.or_, operator.ior)
_define_operator("xor", operator.xor)
_define_operator("shl", operator.lshift)
_define_operator("ashr", operator.rshift)
