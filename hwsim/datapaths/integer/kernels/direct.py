"""Kernels for small products, where Python's own steps would cost more than the sums."""

import math
from functools import cached_property, partial
from typing import TypeGuard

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
from hwsim.datapaths.integer.operands import STAGES
from hwsim.datapaths.interface import Datapath
from hwsim.datapaths.jobs import as_rows
from hwsim.datapaths.layout import ENDS_PARTIAL, Terms
from hwsim.datapaths.plan import NOTHING, Call, Kernel, PlainMatmul, Plan
from hwsim.datapaths.result import Sums
from hwsim.formats import Format, IntegerFormat
from hwsim.formats.spans import Span, span_of
from hwsim.spec import Spec
from hwsim.spec.sections import ZeroPoints

_NO_OVERFLOWS = dict.fromkeys(STAGES, 0)
_NO_TERMS = Terms(flat(np.empty(0, np.int32)), 0, 0)
_DIRECT_CHECK = SelfCheck("products with few rows", direct.pack, direct.starts, direct.accumulate)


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


class DirectKernel(Kernel):
    """Matrices of small integers, with bounds from their formats alone and zero points folded by a kernel.

    A language model that decodes makes hundreds of one-row products a token. Proving bounds from the numbers of
    each would take several times as long as the sums.
    """

    implements = ONE_REGISTER
    # Within these, the `paired` kernel's proofs fit its lanes.
    _MOST_OPERAND_BITS, _MOST_SUM_BITS = 11, 29
    _FEW_ROWS, _FEW_MACS = 4, 1 << 20
    _MACS_PER_ELEMENT = 16
    """How many multiplications cost what one element does in an elementwise step."""

    @classmethod
    def refusal(cls, datapath: Datapath) -> str | None:
        return super().refusal(datapath) or _moves_the_point(datapath.spec)

    def __init__(self, plan: Plan, gather: Gather, isa: str) -> None:
        super().__init__(plan, gather, isa)
        b, self._zero = plan.weights, plan.b.zero
        # Products of one column are better off side by side, in the staged kernel.
        is_wide = plan.window is None and b.ndim > 1 and b.shape[-1] > 1 and b.stored.size
        self._suits = bool(is_wide) and _is_narrow(b.format, self._MOST_OPERAND_BITS)
        self.b, self._has_zeros = b.stored, bool(np.count_nonzero(self._zero))
        self._most = span_of(b.format).most if self._suits else 0
        self._packed: dict[tuple[str, bool], tuple[Shape, direct.PackedRight]] = {}

    def run(self, plan: Plan, call: Call) -> Sums | None:
        x, bias, spec = call.a.tensor, call.bias, self.spec
        if not (self._suits and call.start is NOTHING and x.ndim > 1 and x.stored.size) or call.maps_overflows:
            return None
        a, zero, (*batch, depth, cols) = x.stored, call.a.zero, self.b.shape
        if not _is_narrow(x.format, self._MOST_OPERAND_BITS) or (batch and tuple(batch) != a.shape[:-2]):
            return None
        if bias.dtype != np.int64 or (bias.ndim and bias.size != bias.shape[-1]):
            return None
        has_zeros = self._has_zeros or bool(np.count_nonzero(zero))
        bias_most = largest_magnitude(bias) if bias.ndim else abs(int(bias))
        whole = depth * span_of(x.format).most * self._most
        start_most = bias_most + whole * (3 if self._has_zeros else has_zeros)
        if (
            (has_zeros and spec.zero_points is not ZeroPoints.FOLD)
            or start_most >> (spec.bias.bits - 1)
            or (start_most + whole) >> self._MOST_SUM_BITS
        ):
            return None
        rows = a.shape[-2] if self.b.ndim > 2 else a.size // depth
        zeros = spelled_out(zero, (*a.shape[:-1], 1), np.int64)
        biases = spelled_out(bias.reshape(-1), (cols,), np.int32) if bias_most else _NO_TERMS.data
        source, overflows, observed_bits = flat(a, np.int16), dict(_NO_OVERFLOWS), None
        if rows <= self._FEW_ROWS or a.size * cols <= self._FEW_MACS:
            registers, observed_bits = _DIRECT_CHECK(self.isa, partial(self._row_by_row, rows, source, zeros, biases))
        if observed_bits is None or observed_bits > spec.accumulator.bits:
            start = (
                _DIRECT_CHECK(self.isa, partial(self._starts, rows, source, zeros, biases)) if start_most else _NO_TERMS
            )
            registers, counts, observed_bits = self._in_tiles(rows, source, span_of(x.format), start)
            overflows |= counts
        output_bias = np.zeros((1,) * a.ndim, np.int64)
        return Sums(registers.reshape(*a.shape[:-1], cols), output_bias, overflows, observed_bits, None)

    def _right(self, isa: str, has_panels: bool) -> tuple[Shape, direct.PackedRight]:
        if (isa, has_panels) not in self._packed:
            tile, b, (depth, cols) = direct.tile_shape(isa), self.b, self.b.shape[-2:]
            dtype = np.int8 if b.dtype == np.int8 else np.int16
            panels = aligned(has_panels * b.size // cols * -(-cols // tile.cols) * tile.cols, dtype)
            zeros = spelled_out(self._zero, (*b.shape[:-2], 1, cols), np.int32)
            right = direct.PackedRight(panels, np.empty(len(zeros), np.int32), zeros, depth, cols)
            direct.pack(tile, flat(b, dtype), right, has_panels)
            self._packed[isa, has_panels] = tile, right
        return self._packed[isa, has_panels]

    def _row_by_row(self, rows: int, a: Array, zeros: Array, bias: Array, isa: str) -> tuple[Array, int]:
        """The sums, and the bits that they need, as if the accumulator had no limit."""
        tile, b = self._right(isa, True)
        out, panel_size = np.empty(len(zeros) * b.cols, np.int32), b.depth * tile.cols
        lengths = over_rows(
            lambda first, end: direct.accumulate(tile, first, end, rows, a, zeros, b, bias, out),
            len(b.panels) // panel_size,
            rows * panel_size // self._MACS_PER_ELEMENT,
        )
        return out, 1 + max(lengths)

    def _starts(self, rows: int, a: Array, zeros: Array, bias: Array, isa: str) -> Terms:
        """Where the accumulators start. Under static scales, one row serves all."""
        tile, b = self._right(isa, False)
        are_alike = self.b.ndim == 2 and not self._has_zeros and zeros.min() == zeros.max()
        count, stride = (1, 0) if are_alike else (len(zeros), b.cols)
        starts = aligned(count * b.cols, np.int32)
        over_rows(lambda first, end: direct.starts(tile, first, end, rows, a, zeros, b, bias, starts), count, b.cols)
        return Terms(flat(starts), rows * stride, stride)

    def _in_tiles(self, rows: int, a: Array, a_span: Span, start: Terms) -> tuple[Array, dict[str, int], int]:
        panels, ends = self._paired
        count, depth, cols = panels.b.shape
        totals = panels.run(as_rows(a, (count, rows, depth)), a_span, ends, start, _NO_TERMS, (count, rows, cols))
        return totals.registers, totals.overflows, totals.observed_bits

    @cached_property
    def _paired(self) -> tuple["PairedPanels", Array]:
        *batch, depth, cols = self.b.shape
        panels = PairedPanels(self.isa, self.spec.accumulator, self.b.reshape(math.prod(batch), depth, cols))
        return panels, flat(np.full(depth, ENDS_PARTIAL, np.uint8))
