"""Python's integers in compiled code: each operation gives Python's result, or raises.

numba's own integers wrap at 64 bits, shift by the count's low bits, and lose a sign beside an unsigned type. So a
compiler pass sends every operator to `_operate`, which emits it with its check. LLVM knows the codes' widths, and
deletes each check that they make needless. A simple PE keeps none, and its loop is vectorized.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numba
from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils, ir
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.imputils import lower_cast, lower_constant
from numba.core.ir_utils import build_definitions, get_definition, guard
from numba.core.typeconv import Conversion
from numba.core.untyped_passes import ReconstructSSA
from numba.extending import intrinsic, models, overload_method, register_model, typeof_impl

WIDE_BITS, MAX_TURNS = 128, 1 << 24


class TooWide(ArithmeticError):
    """A number did not fit the integers that the code was compiled with. The argument is the file and line."""


class EndlessLoop(Exception):
    """A `while` loop passed `MAX_TURNS`. The argument is the file and line."""


class _WideType(types.Type):  # type: ignore[misc]
    """A signed integer of `WIDE_BITS`. Where numba wants an int64, as in `range`, it is narrowed with a check."""

    def unify(self, context: Any, other: Any) -> Any:
        return self if _is_whole(other) else None

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.safe if other == types.int64 else None

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if _is_whole(other) else None


class _WideConstant(int):
    """An integer that numba cannot hold."""


_WIDE = _WideType("wide integer")
typeof_impl.register(_WideConstant)(lambda value, context: _WIDE)
lower_constant(_WideType)(lambda context, builder, kind, value: llvm.IntType(WIDE_BITS)(int(value)))
register_model(_WideType)(lambda manager, kind: models.PrimitiveModel(manager, kind, llvm.IntType(WIDE_BITS)))


def constant(x: int) -> int:
    """An integer as compiled code can take it."""
    bits = max(x, ~x).bit_length() + 1
    if bits > WIDE_BITS:
        raise OverflowError(f"a constant has {bits} bits, and the limit is {WIDE_BITS}")
    return int(x) if bits <= 64 else _WideConstant(x)


def _is_whole(kind: Any) -> bool:
    return isinstance(kind, types.Integer | types.Boolean | _WideType)


def _plain(kind: Any) -> Any:
    """A cast to this type fails if the value is None."""
    return kind.type if isinstance(kind, types.Optional) else types.unliteral(kind)


class _Arithmetic(NamedTuple):
    """Emits operations on signed LLVM integers of one width. Each is named as Python's `operator` names it."""

    context: Any
    b: Any
    place: str

    def require(self, holds: Any, failure: type[Exception] = TooWide, message: str | None = None) -> None:
        with cgutils.if_unlikely(self.b, self.b.not_(holds)):
            self.context.call_conv.return_user_exc(self.b, failure, (message or self.place,))

    def resized(self, x: Any, kind: Any, wanted: Any) -> Any:
        """From one of numba's whole types to another, which must hold the number."""
        to, b = self.context.get_value_type(wanted), self.b
        if isinstance(wanted, types.Boolean):
            return self.bool(x)
        was_signed, is_signed = (getattr(one, "signed", one is _WIDE) for one in (kind, wanted))
        if kind == wanted or (is_signed and x.type.width < to.width):
            return (b.sext if was_signed else b.zext)(x, to)
        room = llvm.IntType(max(x.type.width, to.width) + 1)
        number = (b.sext if was_signed else b.zext)(x, room)
        self.require(b.icmp_signed("==", number, (b.sext if is_signed else b.zext)(b.trunc(number, to), room)))
        return b.trunc(number, to)

    def _unless_overflowed(self, outcome: Any) -> Any:
        self.require(self.b.not_(self.b.extract_value(outcome, 1)))
        return self.b.extract_value(outcome, 0)

    def add(self, x: Any, y: Any) -> Any:
        return self._unless_overflowed(self.b.sadd_with_overflow(x, y))

    def sub(self, x: Any, y: Any) -> Any:
        return self._unless_overflowed(self.b.ssub_with_overflow(x, y))

    def mul(self, x: Any, y: Any) -> Any:
        return self._unless_overflowed(self.b.smul_with_overflow(x, y))

    def neg(self, x: Any) -> Any:
        return self.sub(x.type(0), x)

    def abs(self, x: Any) -> Any:
        return self.max(x, self.neg(x))

    def min(self, x: Any, y: Any) -> Any:
        return self.b.select(self.b.icmp_signed("<", x, y), x, y)

    def max(self, x: Any, y: Any) -> Any:
        return self.b.select(self.b.icmp_signed(">", x, y), x, y)

    def bool(self, x: Any) -> Any:
        return self.b.icmp_signed("!=", x, x.type(0))

    def _count(self, n: Any) -> Any:
        self.require(self.b.icmp_signed(">=", n, n.type(0)), ValueError, "negative shift count")
        return self.min(n, n.type(n.type.width - 1))

    def rshift(self, x: Any, n: Any) -> Any:
        return self.b.ashr(x, self._count(n))

    def lshift(self, x: Any, n: Any) -> Any:
        b, count = self.b, self._count(n)
        shifted = b.shl(x, count)
        self.require(b.icmp_signed("==", b.ashr(shifted, count), x))
        self.require(b.or_(b.icmp_signed("==", count, n), b.not_(self.bool(x))))
        return shifted

    def _divided(self, x: Any, y: Any) -> tuple[Any, Any]:
        """The floored quotient and its remainder. Processors divide only 64 bits, so more need a power of two."""
        b, zero, one = self.b, x.type(0), x.type(1)
        self.require(self.bool(y), ZeroDivisionError, "division by zero")
        is_shift = b.and_(b.icmp_signed(">", y, zero), b.not_(self.bool(b.and_(y, b.sub(y, one)))))
        kind = _WIDE if x.type.width > 64 else types.int64
        narrow = [self.resized(b.select(is_shift, one, z), kind, types.int64) for z in (x, y)]
        self.require(b.icmp_signed("!=", narrow[0], narrow[0].type(-1 << 63)))
        quotient, rest = (b.sext(divide(*narrow), x.type) for divide in (b.sdiv, b.srem))
        was_rounded_up = b.and_(self.bool(rest), b.icmp_signed("<", b.xor(rest, y), zero))
        quotient = b.sub(quotient, b.zext(was_rounded_up, x.type))
        return (
            b.select(is_shift, b.ashr(x, b.cttz(y, cgutils.false_bit)), quotient),
            b.select(is_shift, b.and_(x, b.sub(y, one)), b.select(was_rounded_up, b.add(rest, y), rest)),
        )

    def floordiv(self, x: Any, y: Any) -> Any:
        return self._divided(x, y)[0]

    def mod(self, x: Any, y: Any) -> Any:
        return self._divided(x, y)[1]

    def pow(self, x: Any, n: Any) -> Any:
        b, zero = self.b, x.type(0)
        self.require(b.icmp_signed(">=", n, zero), ValueError, f"{self.place}: for a negative power, write 2.0 ** n")
        is_two, product = b.icmp_signed("==", x, x.type(2)), cgutils.alloca_once_value(b, x.type(1))
        with cgutils.for_range(b, b.select(is_two, zero, n)):
            b.store(self.mul(b.load(product), x), product)
        return self.lshift(b.load(product), b.select(is_two, n, zero))

    def emit(self, name: str, *operands: Any) -> Any:
        b = self.b
        if name in _COMPARISONS:
            return b.icmp_signed(_COMPARISONS[name], *operands)
        if name in _ROUNDINGS or name == "pos":
            return operands[0]
        unchecked = {"and_": b.and_, "or_": b.or_, "xor": b.xor, "invert": b.not_}
        unchecked["not_"] = lambda x: b.not_(self.bool(x))
        return (unchecked.get(name) or getattr(self, name))(*operands)


for _narrow in (types.Integer, types.Boolean):
    for _kinds in ((_narrow, _WideType), (_WideType, _narrow)):
        lower_cast(*_kinds)(lambda context, b, kind, to, x: _Arithmetic(context, b, "").resized(x, kind, to))

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_ROUNDINGS = ("int", "round", "floor", "ceil", "trunc")
_ARITY = dict.fromkeys((*_ROUNDINGS, "pos", "neg", "abs", "invert", "bool", "not_"), 1) | dict.fromkeys(
    (*_COMPARISONS, "add", "sub", "mul", "floordiv", "mod", "pow", "lshift", "rshift", "and_", "or_", "xor"), 2
)
_CALLS = (int, round, math.floor, math.ceil, math.trunc, abs, bool, pow, min, max)


class _Site(types.Opaque):  # type: ignore[misc]
    """One use of an operator. `fallback` is what numba does for operands other than integers."""

    def __init__(self, name: str, fallback: Any, word: Any, place: str) -> None:
        super().__init__(f"{name} ({getattr(fallback, '__name__', '')}) on {word} at {place}")
        self.operation, self.fallback, self.word, self.place = name, fallback, word, place


Emit = Callable[[_Arithmetic, list[Any]], Any]


def _on_integers(name: str, word: Any) -> tuple[Any, Emit]:
    """The result's type and its code. min and max may have more than two operands."""

    def emit(arithmetic: _Arithmetic, values: list[Any]) -> Any:
        return reduce(partial(arithmetic.emit, name), values[2:], arithmetic.emit(name, *values[:2]))

    return types.boolean if name in (*_COMPARISONS, "bool", "not_") else word, emit


def _on_others(typing: Any, site: _Site, kinds: list[Any]) -> tuple[Any, Emit]:
    """numba's own operation on floats, tuples and lists, with checks where integers and floats meet."""
    function = typing.resolve_value_type(site.fallback)
    try:
        signature = function.get_call_type(typing, tuple(kinds), {})
    except numba.TypingError:
        raise numba.TypingError(f"there is no {site.operation}({', '.join(map(str, kinds))})") from None

    def emit(arithmetic: _Arithmetic, values: list[Any]) -> Any:
        context, b, given = arithmetic.context, arithmetic.b, kinds
        for x, kind in zip(values, kinds, strict=True):
            if isinstance(kind, types.Float) and site.operation in _ROUNDINGS:
                arithmetic.require(b.fcmp_ordered(">=", x, x.type(-(2.0**63))))
                arithmetic.require(b.fcmp_ordered("<", x, x.type(2.0**63)))
            elif kind == types.int64 and (site.operation in _COMPARISONS or set(kinds) == {kind}):
                # Python divides two integers, and compares one with a float, without rounding it first.
                arithmetic.require(b.icmp_signed("<=", arithmetic.abs(x), x.type(1 << 53)))
        if isinstance(signature.args[0], types.StarArgTuple | types.StarArgUniTuple):
            values, given = [context.make_tuple(b, together := types.Tuple(kinds), values)], [together]
        cast = [context.cast(b, *conversion) for conversion in zip(values, given, signature.args, strict=True)]
        return context.get_function(function, signature)(b, cast)

    return signature.return_type, emit


@intrinsic  # type: ignore[untyped-decorator]
def _operate(typing: Any, site_type: Any, operands: Any) -> Any:
    site, kinds = site_type.instance_type, [_plain(x) for x in operands]
    arity = max(len(kinds), 2) if site.operation in ("min", "max") else _ARITY.get(site.operation)
    if all(map(_is_whole, kinds)) and arity == len(kinds):
        taken = [_WIDE if _WIDE in kinds else site.word] * len(kinds)
        returned, operation = _on_integers(site.operation, taken[0])
    else:
        taken = [types.int64 if _is_whole(kind) else kind for kind in kinds]
        returned, operation = _on_others(typing, site, taken)

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        arithmetic, values = _Arithmetic(context, b, site.place), []
        for x, given, kind, wanted in zip(cgutils.unpack_tuple(b, arguments[1]), operands, kinds, taken, strict=True):
            value = context.cast(b, x, given, kind)
            values.append(arithmetic.resized(value, kind, wanted) if _is_whole(kind) else value)
        return operation(arithmetic, values)

    return returned(site_type, operands), emit


@intrinsic  # type: ignore[untyped-decorator]
def _narrowed(typing: Any, index: Any) -> Any:
    """numba indexes only by its own integers."""
    parts = [types.int64 if x is _WIDE else x for x in (index if isinstance(index, types.BaseTuple) else [index])]
    returned = types.BaseTuple.from_types(parts) if isinstance(index, types.BaseTuple) else parts[0]
    return _conversion(index, returned)


@intrinsic  # type: ignore[untyped-decorator]
def _uniform(typing: Any, items: Any) -> Any:
    """numba loops only over a tuple of one type, so one wide item widens the others."""
    common = typing.unify_types(*map(types.unliteral, items))
    return _conversion(items, types.UniTuple(common, len(items)) if _WIDE.name in str(common) else items)


def _conversion(kind: Any, wanted: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        context.nrt.incref(b, wanted, x := context.cast(b, arguments[0], kind, wanted))
        return x

    return wanted(kind), emit


@intrinsic  # type: ignore[untyped-decorator]
def _count_turn(typing: Any, site_type: Any) -> Any:
    """Compiled code does not hear Ctrl-C, so a loop has to stop itself."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        counter = cgutils.alloca_once(b, word := llvm.IntType(64))  # It is cleared on entry to the function.
        b.store(turns := b.add(b.load(counter), word(1)), counter)
        arithmetic = _Arithmetic(context, b, site_type.instance_type.place)
        arithmetic.require(b.icmp_signed("<=", turns, word(MAX_TURNS)), EndlessLoop)
        return context.get_dummy_value()

    return types.none(site_type), emit


@intrinsic  # type: ignore[untyped-decorator]
def low_bits(typing: Any, x: Any) -> Any:
    """A PE's result as int64, which may wrap. It is an error if the result is no integer."""
    kind = _plain(x)
    if not _is_whole(kind):
        raise numba.TypingError(f"it returns {kind}, and a code is an integer")

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        value = context.cast(b, arguments[0], x, kind)
        return b.trunc(value, llvm.IntType(64)) if kind is _WIDE else context.cast(b, value, kind, types.int64)

    return types.int64(x), emit


@intrinsic  # type: ignore[untyped-decorator]
def _counts(typing: Any, x: Any) -> Any:
    """The length of x's magnitude in bits, and how many of those are ones."""
    returned = types.UniTuple(types.int64, 2)

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        value = arguments[0]
        if getattr(x, "signed", True):
            value = b.select(b.icmp_signed("<", value, value.type(0)), b.neg(value), value)
        counts = b.sub(value.type(value.type.width), b.ctlz(value, cgutils.false_bit)), b.ctpop(value)
        return context.make_tuple(b, returned, [context.cast(b, count, x, types.int64) for count in counts])

    return returned(x), emit


for _kind in (types.Integer, _WideType):
    overload_method(_kind, "bit_length")(lambda x: lambda x: _counts(x)[0])
    overload_method(_kind, "bit_count")(lambda x: lambda x: _counts(x)[1])


class _Rewriter:
    """Rewrites one function's numba IR."""

    def __init__(self, function: Any, word: Any) -> None:
        self.function, self.word = function, word

    def run(self) -> None:
        blocks = self.function.blocks
        heads = compute_cfg_from_blocks(blocks).loops()
        for label, block in blocks.items():
            is_while = label in heads and not any(block.find_exprs("iternext"))
            statements, block.body, self.block = block.body, [], block
            for statement in statements:
                self.loc = statement.loc
                if is_while and statement.is_terminator:
                    self._named(self._call(_count_turn, self._site("turn", None)))
                self._rewrite(statement)
                block.append(statement)
        self.function._definitions = build_definitions(blocks)

    def _named(self, value: Any) -> Any:
        variable = self.block.scope.redefine("$checked", self.loc)
        self.block.append(ir.Assign(value, variable, self.loc))
        return variable

    def _call(self, function: Any, *arguments: Any) -> Any:
        return ir.Expr.call(self._named(ir.Global("checked", function, self.loc)), arguments, (), self.loc)

    def _site(self, name: str, fallback: Any) -> Any:
        site = _Site(name, fallback, self.word, f"{self.loc.filename}, line {self.loc.line}")
        return self._named(ir.Global("site", site, self.loc))

    def _operation(self, function: Any, fallback: Any, *operands: Any) -> Any:
        together = self._named(ir.Expr.build_tuple(list(operands), self.loc))
        return self._call(_operate, self._site(function.__name__, fallback), together)

    def _rewrite(self, statement: Any) -> None:
        x = statement.value if isinstance(statement, ir.Assign) else statement
        op = x.op if isinstance(x, ir.Expr) else None
        if isinstance(x, ir.Const):
            x.value = _constants(x.value)
        elif op == "getitem" or isinstance(x, ir.SetItem):
            x.index = self._named(self._call(_narrowed, x.index))
        elif op in ("binop", "inplace_binop") and x.fn not in (operator.is_, operator.is_not, operator.contains):
            statement.value = self._operation(x.fn if op == "binop" else x.immutable_fn, x.fn, x.lhs, x.rhs)
        elif op == "build_tuple" and x.items and self.word is _WIDE:
            statement.value = self._call(_uniform, self._named(x))
        elif op == "unary":
            statement.value = self._operation(x.fn, x.fn, x.value)
        elif op == "call" and x.args and not x.kws and not x.vararg and (called := self._callee(x)) in _CALLS:
            statement.value = self._operation(called, called, *x.args)

    def _callee(self, call: Any) -> Any:
        """A global function or a module's, if it is one."""
        found = guard(get_definition, self.function, call.func)
        if isinstance(found, ir.Expr) and found.op == "getattr":
            owner = guard(get_definition, self.function, found.value)
            is_math = isinstance(owner, ir.Global | ir.FreeVar) and owner.value is math
            return getattr(math, found.attr, None) if is_math else None
        return found.value if isinstance(found, ir.Global | ir.FreeVar) else None


def _constants(x: Any) -> Any:
    return constant(x) if type(x) is int else tuple(map(_constants, x)) if type(x) is tuple else x


def _pipeline(word: Any) -> type:
    """numba's usual passes, with the rewriting just before the types are inferred."""

    @register_pass(mutates_CFG=False, analysis_only=False)
    class CheckIntegers(FunctionPass):  # type: ignore[misc]
        _name = f"hwsim checks on {word}"

        def __init__(self) -> None:
            super().__init__()

        def run_pass(self, state: Any) -> bool:
            _Rewriter(state.func_ir, word).run()
            return True

    class CheckingCompiler(CompilerBase):  # type: ignore[misc]
        def define_pipelines(self) -> list[Any]:
            passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
            passes.add_pass_after(CheckIntegers, ReconstructSSA)
            passes.finalize()
            return [passes]

    return CheckingCompiler


_PIPELINES = {64: _pipeline(types.int64), WIDE_BITS: _pipeline(_WIDE)}


def checked(function: Callable[..., Any], bits: int) -> Any:
    """The function, for other compiled code to call, with integers of 64 bits or `WIDE_BITS`."""
    options = {"boundscheck": True, "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, pipeline_class=_PIPELINES[bits], **options)
