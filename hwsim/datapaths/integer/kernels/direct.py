"""Kernels for small products, where Python's own steps would cost more than the sums."""

import math
from functools import cached_property, partial
from typing import NamedTuple, TypeGuard

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat, largest_magnitude, spelled_out
from hwsim.arith.modes import Overflow
from hwsim.arith.rounding import signed_range
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import over_rows
from hwsim.arith.tile import Shape
from hwsim.datapaths.gather import Gather
from hwsim.datapaths.integer.kernels import ONE_REGISTER
from hwsim.datapaths.integer.kernels.paired import PairedPanels
from hwsim.datapaths.integer.loops import direct
from hwsim.datapaths.integer.operands import STAGES, Totals
from hwsim.datapaths.interface import Datapath
from hwsim.datapaths.jobs import as_panels, as_rows
from hwsim.datapaths.layout import ENDS_PARTIAL, Terms
from hwsim.datapaths.plan import NOTHING, Call, Kernel, Latest, PlainMatmul, Plan, ShortCuts
from hwsim.datapaths.result import Sums
from hwsim.formats import Format, IntegerFormat
from hwsim.formats.spans import Span, span_of
from hwsim.spec import Spec
from hwsim.spec.sections import ZeroPoints

_NO_OVERFLOWS = dict.fromkeys(STAGES, 0)
_NO_TERMS, _NO_NUMBERS = Terms(flat(np.empty(0, np.int32)), 0, 0), flat(np.empty(0, np.int8))
_NO_SCALES = flat(np.empty(0))
_DIRECT_CHECK = SelfCheck("products with few rows", direct.column_sums, direct.starts, direct.accumulate)


def _moves_the_point(spec: Spec) -> str | None:
    return "a stage moves the binary point" if len(set(spec.fraction_bits)) > 1 else None


def _is_narrow(fmt: Format, most_bits: int) -> TypeGuard[IntegerFormat]:
    return isinstance(fmt, IntegerFormat) and fmt.bits <= most_bits


class SmallMatmul(Kernel):
    """Plain integer matrices of a test bench's size. One compiled call checks the operands and sums them."""

    implements = ONE_REGISTER
    _MOST_MACS = 1 << 16
    # With these, no sum leaves 64 bits.
    _MOST_OPERAND_BITS, _MOST_REGISTER_BITS = 20, 62

    @classmethod
    def refusal(cls, datapath: Datapath) -> str | None:
        spec = datapath.spec
        formats = spec.inputs.number_format, spec.weights.number_format
        is_whole = all(_is_narrow(fmt, cls._MOST_OPERAND_BITS) and not fmt.fraction_bits for fmt in formats)
        if not is_whole or spec.accumulator.bits > cls._MOST_REGISTER_BITS or spec.sparsity.is_on:
            return "it takes narrow whole numbers on a dense array"
        return super().refusal(datapath) or _moves_the_point(spec)

    @classmethod
    def for_plain_matrices(cls, spec: Spec) -> PlainMatmul:
        a_span, b_span, mode = (
            span_of(spec.inputs.number_format),
            span_of(spec.weights.number_format),
            spec.accumulator.overflow,
        )
        limits = np.array(
            [*a_span[:2], *b_span[:2], *signed_range(spec.accumulator.bits), mode is Overflow.WRAP], np.int64
        )

        def run(a: object, b: object, c: object) -> tuple[Sums, tuple[Array, Array, Array | None]] | None:
            if not (_is_integer_matrix(a) and _is_integer_matrix(b)):
                return None
            shape = len(a), b.shape[1]
            if a.shape[1] != len(b) or not 0 < a.size * shape[1] <= cls._MOST_MACS:
                return None
            if c is None:
                start, held = None, np.zeros(shape, np.int64)
            elif _is_integer_matrix(c) and c.shape == shape:
                start, held = c.copy(), c.astype(np.int64, "C")
            else:
                return None
            left, right = a.astype(np.int64, "C"), b.astype(np.int64, "C")
            count, seen = direct.small_product(left, right, held, held.copy(), limits)
            if count < 0 or (count and mode is Overflow.ERROR):  # The general path words the error.
                return None
            registers, overflows = (
                held.astype(np.int32) if seen < 1 << 31 else held,
                _NO_OVERFLOWS | {"accumulator": count},
            )
            return Sums(registers, np.zeros((1, 1), np.int64), overflows, 1 + seen.bit_length(), None), (
                left,
                right,
                start,
            )

        return run

    def run(self, plan: Plan, call: Call) -> None:
        """Tensors with scales go to the next kernel, which keeps its packed weights."""


def _is_integer_matrix(x: object) -> TypeGuard[Array]:
    return type(x) is np.ndarray and x.ndim == 2 and (x.dtype.kind == "i" or (x.dtype.kind == "u" and x.itemsize < 8))


class _Left(NamedTuple):
    """A call's left operand, with so many rows in each matrix, and its bias."""

    data: Array
    rows: int
    zeros: Array
    has_zeros: bool
    bias: Array


def _by_row(x: Array, a: Array) -> Array:
    """One scale or zero point, or one for each row of a."""
    return flat(x) if x.size == 1 else spelled_out(x, (*a.shape[:-1], 1), x.dtype.type)


class DirectKernel(Kernel):
    """Matrices of small integers, with bounds from their formats alone and zero points folded by a kernel.

    A language model that decodes makes hundreds of one-row products a token. Proving bounds from the numbers of
    each would take several times as long as the sums.
    """

    implements = ONE_REGISTER
    # Within these, the `paired` kernel's proofs fit its lanes.
    _MOST_OPERAND_BITS, _MOST_SUM_BITS = 11, 29
    _FEW_ROWS, _FEW_MACS = 4, 1 << 18
    _MACS_PER_ELEMENT = 16
    """How many multiplications cost what one element does in an elementwise step."""

    @classmethod
    def refusal(cls, datapath: Datapath) -> str | None:
        return super().refusal(datapath) or _moves_the_point(datapath.spec)

    def __init__(self, plan: Plan, gather: Gather, isa: str) -> None:
        super().__init__(plan, gather, isa)
        fmt, self.b, self._zero, self._scale = plan.weights.format, plan.weights.stored, plan.b.zero, plan.b.scale
        # Products of one column are better off side by side, in the tiled kernel.
        is_wide = plan.window is None and self.b.ndim > 1 and self.b.shape[-1] > 1 and self.b.size
        self._suits = is_wide and _is_narrow(fmt, self._MOST_OPERAND_BITS)
        if not self._suits:
            return
        self._span, self._bits = span_of(fmt), self.spec.accumulator.bits
        self._dtype = np.int8 if self._span.low >= -128 and self._span.high < 128 else np.int16
        if self.b.ndim > 2:  # A stack of matrices is an activation. One copy serves every loop that reads it.
            self.b = flat(self.b, self._dtype).reshape(self.b.shape)
        self._has_zeros = bool(np.count_nonzero(self._zero))
        self._biases: Latest[Array | None] = Latest()
        self._shared_start: Latest[Terms] = Latest()
        self._layouts: dict[tuple[str, bool, bool], tuple[Shape, direct.RightOperand]] = {}

    def run(self, plan: Plan, call: Call) -> Sums | None:
        if not self._suits or call.start is not NOTHING or call.maps_overflows:
            return None
        a, fmt, zero, bias, b = call.a.tensor.stored, call.a.tensor.format, call.a.zero, call.bias, self.b
        if a.ndim < 2 or not a.size or (b.ndim > 2 and b.shape[:-2] != a.shape[:-2]):
            return None
        a_has_zeros = bool(zero.item() if zero.size == 1 else np.count_nonzero(zero))
        key = fmt, a_has_zeros, bias.shape, bias.dtype, bias.tobytes()
        if (biases := self._biases.get(key, self._admitted, fmt, a_has_zeros, bias)) is None:
            return None
        cols, rows = b.shape[-1], a.shape[-2] if b.ndim > 2 else a.size // a.shape[-1]
        left = _Left(flat(a, np.int16), rows, _by_row(zero, a), a_has_zeros, biases)
        if rows <= self._FEW_ROWS or a.size * cols <= self._FEW_MACS:
            scales = _by_row(call.a.scale, a) if call.short_cuts.wants_floats else _NO_SCALES
            held, bits = _DIRECT_CHECK(self.isa, partial(self._row_by_row, left, scales))
            if bits <= self._bits:
                clipped = 0 if len(scales) else None
                return Sums(held.reshape(call.gather.shape), NOTHING, _NO_OVERFLOWS, bits, None, clipped=clipped)
        totals = self._in_tiles(left, span_of(fmt), call.short_cuts)
        registers, overflows = totals.registers.reshape(call.gather.shape), _NO_OVERFLOWS | totals.overflows
        return Sums(registers, NOTHING, overflows, totals.observed_bits, None, clipped=totals.clipped)

    def _admitted(self, fmt: Format, a_has_zeros: bool, bias: Array) -> Array | None:
        """The bias as the loops take it, or None if such a left operand and bias are beyond them."""
        if not _is_narrow(fmt, self._MOST_OPERAND_BITS):
            return None
        if bias.dtype != np.int64 or (bias.ndim and bias.size != bias.shape[-1]):
            return None
        spec, bias_most = self.spec, largest_magnitude(bias) if bias.ndim else abs(int(bias))
        whole = self.b.shape[-2] * span_of(fmt).most * self._span.most
        start_most = bias_most + whole * (3 if self._has_zeros else a_has_zeros)
        if (
            ((a_has_zeros or self._has_zeros) and spec.zero_points is not ZeroPoints.FOLD)
            or start_most >> (spec.bias.bits - 1)
            or (start_most + whole) >> self._MOST_SUM_BITS
        ):
            return None
        return spelled_out(bias.reshape(-1), self.b.shape[-1:], np.int32) if bias_most else _NO_TERMS.data

    def _right(self, isa: str, with_numbers: bool, with_sums: bool) -> tuple[Shape, direct.RightOperand]:
        if (found := self._layouts.get((isa, with_numbers, with_sums))) is None:
            tile, b, (depth, cols) = direct.tile_shape(isa), self.b, self.b.shape[-2:]
            if with_numbers and b.ndim == 2:  # Weights stream from memory fastest in panels.
                layout = as_panels(b[None], direct.PANEL, self._dtype), direct.PANEL, depth * direct.PANEL
            else:
                layout = flat(b, self._dtype), cols, direct.PANEL
            columns, sums = (*b.shape[:-2], 1, cols), np.empty(with_sums * b.size // depth, np.int32)
            zeros = spelled_out(self._zero, columns, np.int32) if self._has_zeros else _NO_TERMS.data
            scales = spelled_out(self._scale, columns, np.float64)
            right = direct.RightOperand(*layout, depth, cols, zeros, sums, scales)
            if with_sums:
                direct.column_sums(tile, right, b.size // (depth * cols), sums)
            found = tile, right if with_numbers else right._replace(data=_NO_NUMBERS)
            self._layouts[isa, with_numbers, with_sums] = found
        return found

    def _row_by_row(self, a: _Left, scales: Array, isa: str) -> tuple[Array, int]:
        """The sums, as floats if there are scales, and the bits that they need in an accumulator with no limit."""
        tile, b = self._right(isa, True, a.has_zeros)
        all_rows = len(a.data) // b.depth
        out = aligned(all_rows * b.cols, np.int32)
        floats = aligned(len(out) if len(scales) else 0, np.float32)
        lengths = over_rows(
            lambda i, j: direct.accumulate(tile, i, j, a.rows, a.data, a.zeros, scales, b, a.bias, out, floats),
            all_rows // a.rows * -(-b.cols // direct.PANEL),
            a.rows * b.depth * direct.PANEL // self._MACS_PER_ELEMENT,
        )
        return floats if len(scales) else out, 1 + max(lengths)

    def _starts(self, a: _Left, count: int) -> Terms:
        """Where the accumulators of the first `count` rows start. A single row serves all."""

        def fold(isa: str) -> Array:
            tile, b = self._right(isa, False, a.has_zeros)
            out = aligned(count * b.cols, np.int32)
            over_rows(lambda i, j: direct.starts(tile, i, j, a.rows, a.data, a.zeros, b, a.bias, out), count, b.cols)
            return out

        stride = self.b.shape[-1] * (count > 1)
        return Terms(flat(_DIRECT_CHECK(self.isa, fold)), a.rows * stride, stride)

    def _in_tiles(self, a: _Left, a_span: Span, short_cuts: ShortCuts) -> Totals:
        panels, ends = self._paired
        count, depth, cols = panels.b.shape
        if not (a.has_zeros or self._has_zeros):
            start = Terms(a.bias, 0, 0)
        elif count == len(a.zeros) == 1 and not self._has_zeros:
            start = self._shared_start.get((a.zeros.item(), a.bias.tobytes()), self._starts, a, 1)
        else:
            start = self._starts(a, count * a.rows)
        left = as_rows(a.data, (count, a.rows, depth))
        return panels.run(left, a_span, ends, start, _NO_TERMS, (count, a.rows, cols), short_cuts)

    @cached_property
    def _paired(self) -> tuple["PairedPanels", Array]:
        *batch, depth, cols = self.b.shape
        panels = PairedPanels(self.isa, self.spec.accumulator, self.b.reshape(math.prod(batch), depth, cols))
        return panels, flat(np.full(depth, ENDS_PARTIAL, np.uint8))
