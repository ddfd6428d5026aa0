"""The short way through the commonest product: small integers, summed one at a time into one register.

A language model that decodes makes hundreds of one-row products a token. Laying each out in general, and proving
bounds from its numbers, would take several times as long as the sums. Here the formats alone give the bounds.
"""

import math
from functools import cached_property, partial

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat, largest_magnitude, spelled_out
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import over_rows
from hwsim.arith.tile import Shape
from hwsim.engine.backend import STAGES, Sums
from hwsim.engine.jobs import as_rows
from hwsim.engine.paired import PairedSummation
from hwsim.formats import Format, IntegerFormat
from hwsim.formats.spans import Span, span_of
from hwsim.kernels import direct
from hwsim.kernels.layout import ENDS_PARTIAL, Terms
from hwsim.spec import Spec
from hwsim.spec.sections import BiasPosition, ZeroPoints

# Within these, the `paired` kernel's proofs fit its lanes.
_MOST_OPERAND_BITS, _MOST_SUM_BITS = 11, 29
_FEW_ROWS, _FEW_MACS = 4, 1 << 20
# How many multiplications cost what one element does in an elementwise step.
_MACS_PER_ELEMENT = 16
_ZEROS = Terms(flat(np.empty(0, np.int32)), 0, 0)
_CHECK = SelfCheck("products with few rows", direct.pack, direct.starts, direct.accumulate)


def is_direct(spec: Spec) -> bool:
    if not spec.is_integer or spec.is_analog:
        return False
    point = spec.fraction_bits
    return (
        point.exact_product == point.product == point.partial == point.accumulator == point.bias
        and not (spec.product.bits or spec.partial.bits or spec.product.multiplier)
        and spec.tree.size == 1
        and spec.bias.position is BiasPosition.FIRST
    )


def is_small(fmt: Format) -> bool:
    return isinstance(fmt, IntegerFormat) and fmt.bits <= _MOST_OPERAND_BITS


class DirectProduct:
    """A right operand of a small format, with at least two axes and none empty, on a datapath that `is_direct`."""

    def __init__(self, isa: str, spec: Spec, b: Array, fmt: Format, zero: Array) -> None:
        self.isa, self.spec, self.b, self._most = isa, spec, b, span_of(fmt).most
        self._zeros = spelled_out(zero, (*b.shape[:-2], 1, b.shape[-1]), np.int32)
        self._has_zeros = bool(np.count_nonzero(zero))
        self._packed: dict[tuple[str, bool], tuple[Shape, direct.Right]] = {}

    def multiply(self, a: Array, fmt: Format, zero: Array, bias: Array) -> Sums | None:
        """None for what it cannot do. b is one matrix, or there is one for each of a's."""
        spec, (depth, cols) = self.spec, self.b.shape[-2:]
        if bias.shape not in ((), (cols,)) or bias.dtype != np.int64:
            return None
        has_zeros = self._has_zeros or bool(np.count_nonzero(zero))
        bias_most = largest_magnitude(bias) if bias.ndim else abs(int(bias))
        whole = depth * span_of(fmt).most * self._most
        start_most = bias_most + whole * (3 if self._has_zeros else has_zeros)
        if (
            (has_zeros and spec.zero_points is not ZeroPoints.FOLD)
            or start_most >> (spec.bias.bits - 1)
            or (start_most + whole) >> _MOST_SUM_BITS
        ):
            return None
        rows = a.shape[-2] if self.b.ndim > 2 else a.size // depth
        zeros = spelled_out(zero, (*a.shape[:-1], 1), np.int64)
        biases = spelled_out(bias, (cols,), np.int32) if bias_most else _ZEROS.data
        source, overflows, observed_bits = flat(a, np.int16), dict.fromkeys(STAGES, 0), None
        if rows <= _FEW_ROWS or a.size * cols <= _FEW_MACS:
            registers, observed_bits = _CHECK(self.isa, partial(self._row_by_row, rows, source, zeros, biases))
        if observed_bits is None or observed_bits > spec.accumulator.bits:
            start = _CHECK(self.isa, partial(self._starts, rows, source, zeros, biases)) if start_most else _ZEROS
            registers, counts, observed_bits = self._in_tiles(rows, source, span_of(fmt), start)
            overflows |= counts
        output_bias = np.zeros((1,) * a.ndim, np.int64)
        return Sums(registers.reshape(*a.shape[:-1], cols), output_bias, overflows, observed_bits, None)

    def _right(self, isa: str, has_panels: bool) -> tuple[Shape, direct.Right]:
        if (isa, has_panels) not in self._packed:
            tile, b, (depth, cols) = direct.tile_shape(isa), self.b, self.b.shape[-2:]
            dtype = np.int8 if b.dtype == np.int8 else np.int16
            panels = aligned(has_panels * b.size // cols * -(-cols // tile.cols) * tile.cols, dtype)
            right = direct.Right(panels, np.empty(len(self._zeros), np.int32), self._zeros, depth, cols)
            direct.pack(tile, flat(b, dtype), right, has_panels)
            self._packed[isa, has_panels] = tile, right
        return self._packed[isa, has_panels]

    def _row_by_row(self, rows: int, a: Array, zeros: Array, bias: Array, isa: str) -> tuple[Array, int]:
        """As if the accumulator had no limit."""
        tile, b = self._right(isa, True)
        out, panel_size = np.empty(len(zeros) * b.cols, np.int32), b.depth * tile.cols
        lengths = over_rows(
            lambda first, end: direct.accumulate(tile, first, end, rows, a, zeros, b, bias, out),
            len(b.panels) // panel_size,
            rows * panel_size // _MACS_PER_ELEMENT,
        )
        return out, 1 + max(lengths)

    def _starts(self, rows: int, a: Array, zeros: Array, bias: Array, isa: str) -> Terms:
        """Under static scales, one row of them serves all."""
        tile, b = self._right(isa, False)
        are_alike = self.b.ndim == 2 and not self._has_zeros and zeros.min() == zeros.max()
        count, stride = (1, 0) if are_alike else (len(zeros), b.cols)
        starts = aligned(count * b.cols, np.int32)
        over_rows(lambda first, end: direct.starts(tile, first, end, rows, a, zeros, b, bias, starts), count, b.cols)
        return Terms(flat(starts), rows * stride, stride)

    def _in_tiles(self, rows: int, a: Array, a_span: Span, start: Terms) -> tuple[Array, dict[str, int], int]:
        summation, ends = self._paired
        count, depth, cols = summation.b.shape
        totals = summation.run(as_rows(a, (count, rows, depth)), a_span, ends, start, _ZEROS, (count, rows, cols))
        return totals.registers, totals.overflows, totals.observed_bits

    @cached_property
    def _paired(self) -> tuple[PairedSummation, Array]:
        *batch, depth, cols = self.b.shape
        summation = PairedSummation(self.isa, self.spec.accumulator, self.b.reshape(math.prod(batch), depth, cols))
        return summation, flat(np.full(depth, ENDS_PARTIAL, np.uint8))
