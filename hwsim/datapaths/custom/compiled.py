"""A Python PE, compiled by numba with checked integers, and compared with the same function in Python."""

import inspect
import re
import threading
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core.errors import NumbaWarning
from numba.extending import intrinsic

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat
from hwsim.arith.random import hashed, stream_key
from hwsim.arith.threads import get_threads, run_all, spans
from hwsim.datapaths.custom.checked import MAX_TURNS, WIDE_BITS, EndlessLoop, TooWide, checked, constant, low_bits
from hwsim.datapaths.custom.steps import CODE_MASK, IDLE, SCALE_SHIFT, PeKernel, Vectors, output_code, word_dtype
from hwsim.datapaths.layout import Rows
from hwsim.datapaths.plan import ANY, Plan
from hwsim.errors import SpecError, ignoring_warnings
from hwsim.pe.python import PythonPe
from hwsim.pe.snapshot import CodeSnapshot, is_users
from hwsim.reference.pe import PeStep
from hwsim.spec import Spec

_PANEL, _MACS_A_TASK = 256, 1 << 24
_FIRST_COMPARED_PRODUCTS = 1 << 14
_SIMPLE_BYTECODE = 600
"""Up to this many bytes, a PE is cheap enough for the loop around it to matter."""
_compiling = threading.Lock()
_inlined = numba.njit(inline="always")
_USE_THE_REFERENCE = "or run it with the reference kernels"


def _sum(items: Any, start: int = 0) -> Any:
    for item in items:
        start = start + item
    return start


def _divmod(x: Any, y: Any) -> Any:
    return x // y, x % y


def _reversed(items: Any) -> Any:
    return [item for item in items][::-1]  # noqa: C416 - numba's list() takes no tuple.


class _CompiledSnapshot(CodeSnapshot):
    """Has the user's functions compiled, and their data in forms that numba takes."""

    def __init__(self, pe: PythonPe, bits: int) -> None:
        super().__init__(*pe.namespaces)
        self.bits, self.bytecode = bits, 0

    def function(self, x: Any) -> Any:
        made = super().function(x)
        self.bytecode += len(x.__code__.co_code)
        for name, own in (("sum", _sum), ("divmod", _divmod), ("reversed", _reversed)):  # numba has none that check.
            made.__globals__.setdefault(name, checked(own, self.bits))
        return checked(made, self.bits)

    def converted(self, x: Any) -> Any:
        if inspect.ismethod(x) and is_users(x.__module__):
            method, owner = self.copy(x.__func__), self.copy(x.__self__)
            return checked(lambda *arguments: method(owner, *arguments), self.bits)
        if isinstance(x, int | np.integer) and not isinstance(x, bool):
            return constant(int(x))
        if isinstance(x, list | tuple) and _is_table(x):
            return np.array(x, np.result_type(*map(np.min_scalar_type, (min(np.min(x), -1), -abs(np.max(x)) - 1))))
        if isinstance(x, list):
            return tuple(map(self.copy, x))
        if isinstance(x, np.ndarray):
            # Where a uint64 and an int64 can reach one variable, numba makes it a float.
            return x.astype(np.int64) if x.dtype == np.uint64 and x.max(initial=0) < 1 << 63 else x.copy()
        is_class, kind = inspect.isclass(x), x if inspect.isclass(x) else type(x)
        if is_users(kind.__module__) and not issubclass(kind, tuple | BaseException) and (is_class or not callable(x)):
            return self.namespace(x)
        return super().converted(x)


def _is_table(x: Any) -> bool:
    """Whether it is a long list of integers, or equal rows of them. numba takes minutes over a tuple of that size."""
    try:
        table = np.array(x)
    except ValueError:
        return False
    return table.size > 32 and table.dtype.kind == "i" and not hasattr(x, "_fields")


def _reader(size: int, bits: int) -> Any:
    """Compiles to the codes of one step, from words that lie `stride` apart: one number, or a tuple."""

    @intrinsic  # type: ignore[untyped-decorator]
    def read(context: Any, words: Any, at: Any, stride: Any) -> Any:
        returned = types.int64 if size == 1 else types.UniTuple(types.int64, size)

        def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
            data, index = context.make_array(words)(context, b, args[0]).data, args[1].type
            loaded = (b.load(b.gep(data, [b.add(args[1], b.mul(args[2], index(i)))])) for i in range(size))
            codes = [b.and_(b.zext(word, index), index((1 << bits) - 1)) for word in loaded]
            return codes[0] if size == 1 else context.make_tuple(b, returned, codes)

        return returned(words, types.int64, types.int64), emit

    return read


class _Widths(NamedTuple):
    """All that the compiled loop depends on, beside the PE."""

    a: int
    b: int
    size: int
    sums: int
    a_words: np.dtype[Any]
    b_words: np.dtype[Any]

    @classmethod
    def of(cls, spec: Spec) -> "_Widths":
        a, b = spec.inputs, spec.weights
        bits = a.number_format.bits, b.number_format.bits
        return cls(*bits, spec.tree.size, spec.accumulator.bits, word_dtype(a), word_dtype(b))

    @property
    def sum_dtype(self) -> np.dtype[Any]:
        """Narrow sums let a vector hold more columns."""
        return np.dtype(np.uint32 if self.sums <= 32 else np.int64)


def _row(pe: PythonPe, snapshot: _CompiledSnapshot, widths: _Widths) -> Any:
    """One row of a meets a flat (slots, columns) panel of b. `sums` has the first codes, and gets the last."""
    own_start, own_step, own_finish = map(snapshot.copy, pe.own_methods)
    read_a, read_b, size = _reader(widths.size, widths.a), _reader(widths.size, widths.b), widths.size
    mask = constant((1 << widths.sums) - 1)

    def with_scales(state: Any, a: Any, b: Any, a_word: int, b_word: int) -> Any:
        return own_step(
            state, a, b, np.int64(a_word) >> SCALE_SHIFT & CODE_MASK, np.int64(b_word) >> SCALE_SHIFT & CODE_MASK
        )

    step = _inlined(with_scales if pe.takes_scales else lambda state, a, b, a_word, b_word: own_step(state, a, b))
    code_in = (
        checked(lambda held: held & mask, 64) if widths.sums == 64 else _inlined(lambda held: np.int64(held) & mask)
    )

    def in_fours(a: Array, b: Array, sums: Array) -> int:
        """Four steps for each load and store of a sum. Return how many are done."""
        cols, end = len(sums), len(a) // 4 * 4
        for k in range(0, end, 4):
            a0, a1, a2, a3 = read_a(a, k, 1), read_a(a, k + 1, 1), read_a(a, k + 2, 1), read_a(a, k + 3, 1)
            for j in range(cols):
                code = low_bits(own_step(sums[j] & mask, a0, read_b(b, k * cols + j, 1)))
                code = low_bits(own_step(code & mask, a1, read_b(b, (k + 1) * cols + j, 1)))
                code = low_bits(own_step(code & mask, a2, read_b(b, (k + 2) * cols + j, 1)))
                sums[j] = low_bits(own_step(code & mask, a3, read_b(b, (k + 3) * cols + j, 1)))
        return end

    is_simple = size == 1 and not pe.takes_scales and snapshot.bits == 64 and snapshot.bytecode <= _SIMPLE_BYTECODE
    first_steps = _inlined(in_fours if is_simple else lambda a, b, sums: 0)

    def across_columns(a: Array, b: Array, sums: Array) -> None:
        """The inner loop has no dependence, so LLVM can put the columns in a vector's lanes."""
        cols = len(sums)
        for k in range(first_steps(a, b, sums), len(a), size):
            codes, word, line = read_a(a, k, 1), a[k], b[k * cols :]
            for j in range(cols):
                sums[j] = low_bits(step(code_in(sums[j]), codes, read_b(line, j, cols), word, line[j]))

    def with_state(a: Array, b: Array, sums: Array) -> None:
        cols = len(sums)
        for j in range(cols):
            state = own_start(code_in(sums[j]))
            for k in range(0, len(a), size):
                state = step(state, read_a(a, k, 1), read_b(b, k * cols + j, cols), a[k], b[k * cols + j])
            sums[j] = low_bits(own_finish(state))

    return _inlined(with_state if pe.has_state else across_columns)


def _loop(row: Any, widths: _Widths) -> Any:
    def loop(x: Rows, idle: int, batch: int, at: Array, b: Array, out: Array, a: Array, sums: Array) -> None:
        """`at` has the first row's number, and is kept up to date for the sake of a failure."""
        for i in range(len(out)):
            offset = x.batches[batch] + x.rows[at[0]]
            for slot in range(len(a)):
                a[slot] = idle if x.ks[slot] < 0 else x.data[offset + x.ks[slot]]
            for j in range(len(sums)):
                sums[j] = out[i, j]
            row(a, b, sums)
            for j in range(len(sums)):
                out[i, j] = sums[j]
            at[0] += 1

    a, b, sums = (numba.from_dtype(x)[::1] for x in (widths.a_words, widths.b_words, widths.sum_dtype))
    words, offsets = (x.copy(readonly=True) for x in (a, types.int64[::1]))
    rows = types.BaseTuple.from_types([words, offsets, offsets, offsets], Rows)
    signature = rows, types.int64, types.int64, types.int64[::1], b, types.int64[:, :], a, sums
    return numba.njit(signature, nogil=True, no_cfunc_wrapper=True)(loop)


class _Compiled:
    """A PE's loop for one set of widths, with integers of so many bits."""

    def __init__(self, pe: PythonPe, widths: _Widths, bits: int) -> None:
        self.snapshot = _CompiledSnapshot(pe, bits)
        with ignoring_warnings(NumbaWarning):
            self.loop = _loop(_row(pe, self.snapshot, widths), widths)
        self.compared_products = 0
        self.outgrown_at = ""
        """The file and line where a number did not fit."""


@lru_cache(maxsize=32)
def _kept(pe: PythonPe, widths: _Widths) -> dict[int, _Compiled]:
    return {}


def _compiled(pe: PythonPe, widths: _Widths, bits: int) -> _Compiled:
    """It is compiled again if the user has changed something that the PE reads."""
    with _compiling:
        kept = _kept(pe, widths)
        if bits not in kept or not kept[bits].snapshot.is_current:
            kept[bits] = _Compiled(pe, widths, bits)
        return kept[bits]


_PREAMBLES = (
    "Failed in",
    "No implementation",
    ">>>",
    "There are",
    "- Of which",
    "Overload",
    "With arg",
    "Rejected",
    "Intrinsic in",
)


def _compile_failure(pe: PythonPe, error: Exception) -> str:
    """One line from numba's many, which name the innermost failure first."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    places = re.findall(r'File "(?!.*(?:/numba/|datapaths.custom|<string>))(.+?)", line (\d+)', text)
    place = ", line ".join(places[0]) if places else pe.place()
    lines = (re.sub(r"^\w+Error: ", "", x.strip()) for x in text.splitlines())
    reason = next((x for x in lines if x and not x.startswith(_PREAMBLES)), type(error).__name__)
    if "yield" in text or "generator" in reason:
        reason = "it has a generator, which a list, as in sum([x for ...]), or a for loop can replace"
    elif name := re.match(r"Untyped global name '(\w+)'.*<class '(.+)'>", reason):
        kinds = {"function": "a library's function, or one that calls itself", "builtin_function_or_method": "built in"}
        reason = f"it cannot use {name[1]}, which is {kinds.get(name[2], f'a {name[2]}')}"
    elif both := re.match(r"Cannot unify (.+) for '_row__", reason):
        reason = f"start and step give states of two shapes, {both[1]}"
    elif "No match" in reason and (calls := re.findall(r">>> (.*)", text)):
        reason = f"there is no {calls[-1]}"
    return (
        f"{place}: numba cannot compile the PE {pe}: {reason[:200].rstrip('.:')}; "
        f"keep to integers, tuples, tables and plain functions, {_USE_THE_REFERENCE}"
    )


def _words(x: Vectors, batch: int, which: int | slice) -> Array:
    """Those of some vectors, with an axis for the slots."""
    rows = x.rows
    at = (rows.batches[batch] + rows.rows[which])[..., None] + np.maximum(rows.ks, 0)
    return np.where(rows.ks == IDLE, x.idle, rows.data[at])


def _panels(b: Vectors, dtype: np.dtype[Any]) -> dict[tuple[int, int], Array]:
    """By product and first column."""
    return {
        (batch, first): _words(b, batch, slice(first, first + _PANEL)).T.astype(dtype, "C").reshape(-1)
        for batch in range(len(b.rows.batches))
        for first in range(0, len(b.rows.rows), _PANEL)
    }


class _Product:
    """One call's (G, M, N) outputs, from compiled code or from Python."""

    def __init__(self, spec: Spec, a: Vectors, b: Vectors, panels: dict[tuple[int, int], Array], start: Array) -> None:
        assert spec.pe.model is not None
        self.spec, self.pe, self.widths, self.panels = spec, spec.pe.model, _Widths.of(spec), panels
        self.a, self.b = a._replace(rows=a.rows._replace(data=flat(a.rows.data, self.widths.a_words))), b
        self.starts = np.broadcast_to(start, (len(a.rows.batches), len(a.rows.rows), len(b.rows.rows)))
        self.depth = len(a.rows.ks)

    def codes(self) -> Array:
        """Integers have 64 bits, unless the accumulator needs more or a number has outgrown them."""
        if not self.starts.size:
            return np.zeros(self.starts.shape, np.int64)
        outgrown_at = ""
        for bits in (64, WIDE_BITS) if self.widths.sums < 63 else (WIDE_BITS,):
            try:
                compiled = _compiled(self.pe, self.widths, bits)
            except Exception as error:
                if outgrown_at:
                    break
                self._in_python(0, 0, 0)  # If it fails too, its message is the better one.
                raise SpecError(_compile_failure(self.pe, error)) from error
            if compiled.outgrown_at and bits < WIDE_BITS:
                outgrown_at = compiled.outgrown_at
                continue
            try:
                return self._compared(self._run(compiled.loop), compiled)
            except TooWide as error:
                outgrown_at = compiled.outgrown_at = str(error) or self.pe.place()
        raise SpecError(
            f"{outgrown_at}: a number in the PE {self.pe} is too wide to compile; integers have {WIDE_BITS} bits, "
            f"and 64 in lists, arrays and divisions; keep it narrower, {_USE_THE_REFERENCE}"
        )

    def _run(self, loop: Any) -> Array:
        out, (_, rows, cols) = np.array(self.starts, np.int64, order="C"), self.starts.shape

        def work(task: tuple[int, int, tuple[int, int]]) -> None:
            batch, col, (first, end) = task
            part, at = out[batch, first:end, col : col + _PANEL], np.array([first], np.int64)
            scratch = np.empty(self.depth, self.widths.a_words), np.empty(part.shape[1], self.widths.sum_dtype)
            try:
                loop(*self.a, batch, at, self.panels[batch, col], part, *scratch)
            except TooWide:
                raise
            except EndlessLoop as error:
                raise SpecError(
                    f"{error}: a loop in the PE {self.pe} has not ended after {MAX_TURNS:,} turns"
                ) from None
            except Exception as error:  # Compiled code names no line, so Python is left to meet the same failure.
                for n in range(col, col + part.shape[1]):
                    self._in_python(batch, at.item(), n)
                raise SpecError(f"compiled, the PE {self.pe} failed: {error}") from error

        # Enough tasks for the threads, and none so long that Ctrl-C would wait.
        macs = rows * min(cols, _PANEL) * self.depth
        parts = max(macs // _MACS_A_TASK, min(4 * (get_threads() - 1), macs >> 18), 1)
        run_all(work, [(*panel, span) for panel in self.panels for span in spans(rows, parts)])
        return out

    def _in_python(self, g: int, m: int, n: int) -> int:
        a, b = (_words(x, g, i).astype(np.int64).reshape(-1, self.widths.size) for x, i in ((self.a, m), (self.b, n)))
        fields = a, b, a[:, 0] >> SCALE_SHIFT, b[:, 0] >> SCALE_SHIFT
        steps = list(map(PeStep, *((x & CODE_MASK).tolist() for x in fields)))
        return output_code(self.spec, steps, self.starts.item(g, m, n))

    def _compared(self, out: Array, compiled: _Compiled) -> Array:
        """Many outputs at first, and then one a call, must equal Python's. That covers what the checks do not."""
        cost = max(self.depth, 16)
        count = min(max((_FIRST_COMPARED_PRODUCTS - compiled.compared_products) // cost, 1), out.size)
        drawn = hashed(stream_key(out.item(0), out.item(-1)), (count,)) % np.uint64(out.size)
        chosen: Iterable[int] = range(out.size) if count == out.size else drawn.tolist()
        for index in chosen:
            at = tuple(map(int, np.unravel_index(index, out.shape)))
            if (found := out.item(index) % (1 << self.widths.sums)) != (expected := self._in_python(*at)):
                raise SpecError(
                    f"{self.pe.place()}: compiled, the PE {self.pe} gives {found:#x}, and in Python {expected:#x}; "
                    f"keep to Python's own integers and to the PE's arguments, {_USE_THE_REFERENCE}"
                )
        compiled.compared_products += count * cost
        return out


class CompiledKernel(PeKernel):
    implements: ClassVar = PeKernel.implements | {"pe.model": ANY}

    def codes(self, plan: Plan, a: Vectors, b: Vectors, start: Array) -> Array:
        panels = plan.kept((self, id(b)), lambda: _panels(b, word_dtype(self.spec.weights)))
        return _Product(self.spec, a, b, panels, start).codes()
