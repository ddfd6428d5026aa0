"""A Python PE, compiled by numba, and held to the same function on Python's unbounded integers."""

import inspect
import re
from collections import namedtuple
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core.errors import NumbaWarning
from numba.extending import intrinsic, overload_method, register_jitable

from hwsim.arith.arrays import Array, pattern_dtype
from hwsim.arith.buffers import flat
from hwsim.arith.random import hashed, stream_key
from hwsim.arith.threads import get_threads, run_all, spans
from hwsim.datapaths.custom.steps import IDLE, SCALE_SHIFT, CodeDatapath, PeKernel, Vectors
from hwsim.datapaths.layout import Rows
from hwsim.datapaths.plan import ANY, Plan
from hwsim.errors import SpecError, ignoring_warnings
from hwsim.formats.spans import element_of
from hwsim.pe.python import PythonPe
from hwsim.reference.pe import PeStep
from hwsim.spec import Spec
from hwsim.spec.pe import scale_format

_PANEL, _MACS_A_TASK = 256, 1 << 27
_CODE_MASK = (1 << SCALE_SHIFT) - 1
_TRIAL_PRODUCTS = 1 << 16
_jitable: set[Callable[..., Any]] = set()
_tried: set[object] = set()


@intrinsic  # type: ignore[untyped-decorator]
def _leading_zeros(context: Any, x: Any) -> Any:
    return types.int64(types.int64), lambda context, b, signature, args: b.ctlz(
        args[0], context.get_constant(types.boolean, False)
    )


@overload_method(types.Integer, "bit_length")  # type: ignore[untyped-decorator]
def _bit_length(x: Any) -> Any:
    """Float PEs need it, and numba lacks it."""
    return lambda x: 64 - _leading_zeros(abs(np.int64(x)))


def _allow_helpers(function: Callable[..., Any]) -> None:
    """Let numba compile the plain functions that a PE calls, and those that they call."""
    names = {name for code in _codes(function.__code__) for name in code.co_names}
    reached = [function.__globals__.get(name) for name in names] + [x.cell_contents for x in function.__closure__ or ()]
    reached += [vars(x).get(name) for x in reached if inspect.ismodule(x) for name in names]
    for helper in filter(inspect.isfunction, reached):
        if not (helper.__module__ or "").startswith(("numpy", "numba")) and helper not in _jitable:
            _jitable.add(helper)
            register_jitable(boundscheck=True)(helper)
            _allow_helpers(helper)


def _codes(code: Any) -> Iterator[Any]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _codes(constant)


def _jitted(method: Any) -> Any:
    """In a method, `self` stands for the object's public constants."""
    function = getattr(method, "__func__", method)
    _allow_helpers(function)
    compiled = numba.njit(function, boundscheck=True, forceinline=True)
    if not inspect.ismethod(method):
        return compiled
    owner = method.__self__
    constants = {name: x for name in dir(owner) if name[0] != "_" and not callable(x := getattr(owner, name))}
    own = namedtuple("self", [*constants, "unused"])(*constants.values(), 0)  # type: ignore[call-arg]
    return numba.njit(lambda *arguments: compiled(own, *arguments), forceinline=True)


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


class Widths(NamedTuple):
    a: int
    b: int
    size: int
    sums: int
    has_scales: bool

    @property
    def panel_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int64) if self.has_scales else pattern_dtype(self.b)


def _loop(pe: PythonPe, widths: Widths) -> Any:
    """One row of a meets a (slots, columns) panel of b. `sums` has the first codes, and gets the last."""
    start, own_step, finish = map(_jitted, pe.methods)
    read_a, read_b, size = _reader(widths.size, widths.a), _reader(widths.size, widths.b), widths.size
    mask = np.int64(-1 if widths.sums == 64 else (1 << widths.sums) - 1)
    step = own_step if pe.takes_scales else numba.njit(lambda x, a, b, *scales: own_step(x, a, b), forceinline=True)

    def across_columns(a: Array, b: Array, sums: Array) -> None:
        """The inner loop has no dependence, so LLVM can put the columns in a vector's lanes."""
        cols = len(sums)
        for k in range(0, len(a), size):
            codes, scale, line = read_a(a, k, 1), a[k] >> SCALE_SHIFT & _CODE_MASK, b[k * cols :]
            for j in range(cols):
                other = np.int64(line[j]) >> SCALE_SHIFT & _CODE_MASK
                sums[j] = step(np.int64(sums[j]) & mask, codes, read_b(line, j, cols), scale, other) & mask

    def with_state(a: Array, b: Array, sums: Array) -> None:
        cols = len(sums)
        for j in range(cols):
            state = start(np.int64(sums[j]) & mask)
            for k in range(0, len(a), size):
                scales = a[k] >> SCALE_SHIFT & _CODE_MASK, np.int64(b[k * cols + j]) >> SCALE_SHIFT & _CODE_MASK
                state = step(state, read_a(a, k, 1), read_b(b, k * cols + j, cols), *scales)
            sums[j] = finish(state) & mask

    row = numba.njit(with_state if pe.has_state else across_columns)

    def loop(x: Rows, idle: int, batch: int, first: int, b: Array, out: Array, a: Array, sums: Array) -> None:
        for i in range(len(out)):
            at = x.batches[batch] + x.rows[first + i]
            for slot in range(len(a)):
                a[slot] = idle if x.ks[slot] < 0 else x.data[at + x.ks[slot]]
            for j in range(len(sums)):
                sums[j] = out[i, j]
            row(a, b, sums)
            for j in range(len(sums)):
                out[i, j] = sums[j]

    return numba.njit(loop, nogil=True)


@lru_cache(maxsize=32)
def _compiled(pe: PythonPe, widths: Widths) -> Any:
    vector = types.Array(types.int64, 1, "C", readonly=True)
    rows, sums = types.NamedUniTuple(vector, 4, Rows), types.uint32 if widths.sums <= 32 else types.int64
    panel = types.Array(numba.from_dtype(widths.panel_dtype), 1, "C")
    try:
        with ignoring_warnings(NumbaWarning):
            loop = _loop(pe, widths)
            loop.compile((rows, *[types.int64] * 3, panel, types.int64[:, :], types.int64[::1], sums[::1]))
    except Exception as error:
        raise SpecError(_compile_failure(pe, error)) from error
    loop.disable_compile()
    return loop


def _compile_failure(pe: PythonPe, error: Exception) -> str:
    """numba names the innermost failure first."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    places = [x for x in re.findall(r'File "(.+?)", line (\d+)', text) if not re.search(r"numba|compiled\.py$", x[0])]
    code = getattr(pe.methods.step, "__code__", None)
    file, line = places[0] if places else (code and code.co_filename, code and code.co_firstlineno)
    noise = (
        "Failed in",
        "No implementation",
        ">>>",
        "There are",
        "- Of which",
        "Overload",
        "With argument",
        "Rejected",
        "TypingError: Failed",
    )
    reasons = [x for x in map(str.strip, text.splitlines()) if x and not x.startswith(noise)]
    unknown = re.search(r">>> (.*)", text)
    reason = f"there is no {unknown[1]}" if unknown and "No match" in text else reasons[0]
    return (
        f"{file}, line {line}: numba cannot compile the PE {pe}: {reason[:200]}; "
        "keep to integers, tuples, numpy arrays and plain functions, or run it with the reference kernels"
    )


class CompiledKernel(PeKernel):
    implements: ClassVar = PeKernel.implements | {"pe.model": ANY}

    def codes(self, plan: Plan, a: Vectors, b: Vectors, start: Array) -> Array:
        datapath = plan.datapath
        assert isinstance(datapath, CodeDatapath)
        assert self.spec.pe.model is not None
        _try_out(datapath, self.spec.pe.model, _widths(self.spec))
        panels = plan.kept((self, id(b)), lambda: _panels(b, _widths(self.spec)))
        out = _run(datapath, a, b, panels, start)
        if out.size:  # A trial cannot reach every state, so each call has one of its own outputs checked.
            at = np.unravel_index(stream_key(int(out.flat[0]), int(out.flat[-1])) % out.size, out.shape)
            _check(datapath, a, b, start, out, [tuple(map(int, at))])
        return out


def _widths(spec: Spec) -> Widths:
    bits, has_scales = (spec.inputs.number_format.bits, spec.weights.number_format.bits), spec.weights.block_size
    return Widths(*bits, spec.tree.size, spec.accumulator.bits, bool(has_scales))


def _vectors(x: Vectors, batch: int, which: Any) -> Array:
    rows = x.rows
    at = (rows.batches[batch] + rows.rows[which])[..., None] + np.maximum(rows.ks, 0)
    return np.where(rows.ks == IDLE, x.idle, rows.data[at] if len(rows.data) else 0)


def _panels(b: Vectors, widths: Widths) -> dict[tuple[int, int], Array]:
    return {
        (batch, first): _vectors(b, batch, slice(first, first + _PANEL)).T.astype(widths.panel_dtype, "C").reshape(-1)
        for batch in range(len(b.rows.batches))
        for first in range(0, len(b.rows.rows), _PANEL)
    }


def _run(datapath: CodeDatapath, a: Vectors, b: Vectors, panels: dict[tuple[int, int], Array], start: Array) -> Array:
    pe, widths = datapath.spec.pe.model, _widths(datapath.spec)
    loop, rows, cols, depth = _compiled(pe, widths), len(a.rows.rows), len(b.rows.rows), len(a.rows.ks)
    out = np.array(np.broadcast_to(start, (len(a.rows.batches), rows, cols)), np.int64, order="C")

    def work(task: tuple[int, int, tuple[int, int]]) -> None:
        batch, col, (first, end) = task
        part = out[batch, first:end, col : col + _PANEL]
        sums = np.empty(part.shape[1], np.uint32 if widths.sums <= 32 else np.int64)
        loop(*a, batch, first, panels[batch, col], part, np.empty(depth, np.int64), sums)

    macs = rows * min(cols, _PANEL) * depth
    parts = max(macs // _MACS_A_TASK, min(4 * (get_threads() - 1), macs >> 18), 1)
    try:
        run_all(work, [(*panel, span) for panel in panels for span in spans(rows, parts)])
    except Exception as error:  # Compiled code names no line, so Python is left to meet the same failure.
        _check(datapath, a, b, start, None, list(np.ndindex(out.shape))[: _TRIAL_PRODUCTS // max(depth, 1) + 1])
        raise SpecError(f"the PE {pe} failed: {type(error).__name__}: {error}") from error
    return out


def _check(datapath: CodeDatapath, a: Vectors, b: Vectors, start: Array, out: Array | None, outputs: list[Any]) -> None:
    spec, size, modulus = datapath.spec, datapath.spec.tree.size, 1 << datapath.spec.accumulator.bits
    starts = np.broadcast_to(start, (len(a.rows.batches), len(a.rows.rows), len(b.rows.rows)))

    @lru_cache(maxsize=1024)
    def in_steps(is_left: bool, batch: int, index: int) -> tuple[list[list[int]], list[int]]:
        words = _vectors(a if is_left else b, batch, index).reshape(-1, size)
        return (words & _CODE_MASK).tolist(), (words[:, 0] >> SCALE_SHIFT & _CODE_MASK).tolist()

    for g, m, n in outputs:
        (left, a_scales), (right, b_scales), first = in_steps(True, g, m), in_steps(False, g, n), starts.item(g, m, n)
        steps = list(map(PeStep, left, right, a_scales, b_scales))
        expected = datapath.output(steps, first % modulus)
        if out is not None and (found := out.item(g, m, n) % modulus) != expected:
            operands = f", a = {left[0]} and b = {right[0]}" if len(steps) == 1 and size <= 4 else ""
            raise SpecError(
                f"compiled, the PE {spec.pe.name} gives {found:#x}, and in Python {expected:#x}, from the code "
                f"{first % modulus:#x}{operands}; keep every number within 64 signed bits and every shift below 64, "
                "and change no global that it reads"
            )


def _try_out(datapath: CodeDatapath, pe: PythonPe, widths: Widths) -> None:
    """Compare both on single steps, with every pair of 8-bit codes or corners and random ones, and on long sums."""
    spec, key = datapath.spec, stream_key("trial")
    if (pe, widths, formats := (spec.inputs.format, spec.weights.format)) in _tried:
        return

    def patterns(bits: int, *shape: int) -> Array:
        nonlocal key
        key, top = stream_key(key), 1 << bits - 1
        random, corners = (
            hashed(key, shape) >> np.uint64(64 - bits),
            np.array([0, 1, top - 1, top, 2 * top - 1], np.uint64),
        )
        return np.where(random % np.uint64(3) == 0, corners[hashed(key + 1, shape) % np.uint64(5)], random).view(
            np.int64
        )

    def vectors(port: Any, count: int, depth: int) -> Vectors:
        fmt, scales = element_of(port.number_format), scale_format(port)
        words = patterns(fmt.bits, count, depth)
        if depth == 1 and 1 << fmt.bits <= count:
            words = np.arange(1 << fmt.bits)[:, None]
        words = np.where(fmt.is_code(words), words, fmt.encode(0.0)).astype(np.int64)
        if scales is not None:
            words |= scales.encode(np.ldexp(1.0, patterns(3, *words.shape) - 4)).astype(np.int64) << SCALE_SHIFT
        offsets = np.zeros(1, np.int64), np.arange(len(words)) * depth, np.arange(depth)
        return Vectors(Rows(*map(flat, (words, *offsets))), 0)

    for steps, budget in ((1, _TRIAL_PRODUCTS), (24, _TRIAL_PRODUCTS // 4)):
        depth = steps * widths.size
        a, b = (vectors(port, max(int((budget / depth) ** 0.5), 4), depth) for port in (spec.inputs, spec.weights))
        start = patterns(widths.sums, 1, len(a.rows.rows), len(b.rows.rows))
        out = _run(datapath, a, b, _panels(b, widths), start)
        _check(datapath, a, b, start, out, list(np.ndindex(out.shape)))
    _tried.add((pe, widths, formats))
