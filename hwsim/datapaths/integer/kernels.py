"""The integer datapath's kernels: what each accepts, and how it is packed and launched."""

import math
from functools import cached_property, partial
from typing import Any, ClassVar, TypeGuard

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat, largest_magnitude, spelled_out
from hwsim.arith.modes import Overflow, Rounding
from hwsim.arith.registers import FixedRegister
from hwsim.arith.rounding import signed_range
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import over_rows, run_all
from hwsim.arith.tile import Shape, for_bytes
from hwsim.datapaths.gather import Gather
from hwsim.datapaths.integer import direct, narrow, paired, staged
from hwsim.datapaths.integer.operands import STAGES, LaidOutCall, LaidOutWeights, Totals
from hwsim.datapaths.interface import Datapath
from hwsim.datapaths.jobs import as_panels, as_rows, as_terms, jobs, new_outputs
from hwsim.datapaths.layout import ENDS_PARTIAL, Rows, Share, Terms
from hwsim.datapaths.plan import ANY, NOTHING, ROUNDINGS, Call, Kernel, PlainMatmul, Plan
from hwsim.datapaths.result import Sums
from hwsim.formats import Format, IntegerFormat
from hwsim.formats.spans import Span, span_of
from hwsim.spec import Spec
from hwsim.spec.sections import Accumulator, ZeroPoints
from hwsim.spec.stages import product_table

_OVERFLOWS = ("saturate", "wrap", "error")
ONE_REGISTER: dict[str, Any] = {
    "zero_points": ("subtract", "unsupported"),
    "bias.bits": ANY,
    "accumulator.format": ("exact",),
    **dict.fromkeys(("accumulator.bits", "accumulator.fraction_bits"), ANY),
    **dict.fromkeys(("inputs.flush_subnormals", "weights.flush_subnormals"), ANY),
    **dict.fromkeys(("product.overflow", "partial.overflow", "accumulator.overflow"), _OVERFLOWS),
    **dict.fromkeys(("product.rounding", "partial.rounding", "accumulator.rounding"), (*ROUNDINGS, None)),
    # A float preset may have left these behind. They act only on float registers.
    **dict.fromkeys(("tree.rounding", "tree.overflow", "accumulator.nan", "accumulator.random_bits"), ANY),
    **dict.fromkeys(("partial.random_bits", "fused.rounding", "fused.normalize", "fused.addend"), ANY),
    **dict.fromkeys(("fused.result_bits", "fused.result_rounding"), ANY),
}
"""Exact products, added one at a time to an accumulator that starts with the bias."""
_WITH_STAGES: dict[str, Any] = ONE_REGISTER | {
    "bias.position": ("last", "output"),
    **dict.fromkeys(("product.bits", "tree.size", "partial.bits", "partial.fraction_bits", "partial.terms"), ANY),
}
_NO_OVERFLOWS = dict.fromkeys(STAGES, 0)
_NO_TERMS, _NO_PANELS = Terms(flat(np.empty(0, np.int32)), 0, 0), flat(np.empty(0, np.int16))
_DIRECT_CHECK = SelfCheck("products with few rows", direct.pack, direct.starts, direct.accumulate)
_PAIRED_CHECK = SelfCheck("exact integer products", paired.pack, paired.accumulate)
_STAGED_CHECK = SelfCheck("integer datapaths with stages", staged.accumulate)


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


def _bounded(spec: Spec, work: LaidOutCall, table: Array | None = None) -> tuple[staged.Stages, int, Array]:
    """The stages without the limits that cannot be reached, a bound on every number in a kernel, and where sums end."""
    b, outer = work.weights, largest_magnitude(work.first) + largest_magnitude(work.last)
    a_most, depth, point = work.a_span.most, len(b.ends), spec.fraction_bits

    def under(column_weight: int) -> tuple[staged.Stages, int]:
        # Bounds on one product and on a whole sum, in the units of the stage at hand.
        one, whole = a_most * b.most, a_most * column_weight
        if table is not None:
            one = max(largest_magnitude(table), table.size)
            whole = one * max(depth, 1)
        registers: list[FixedRegister] = []
        reach = whole
        for level, terms, shift in (
            (spec.product, 1, point.exact_product - point.product),
            (spec.partial, spec.partial_terms or depth, point.product - point.partial),
            (spec.accumulator, depth, point.partial - point.accumulator),
        ):
            if shift > 0:  # Each rounding adds less than 1.
                reach = max(reach, whole + (1 << shift))
                one, whole = (one >> shift) + 1, (whole >> shift) + depth
            else:
                one, whole = one << -shift, whole << -shift
            most = whole + outer if level is spec.accumulator else min(one * terms, whole)
            reach = max(reach, whole, most, 1 << abs(shift))
            bits = level.bits if level.bits and most >= 1 << (level.bits - 1) else 0
            registers.append(
                FixedRegister(
                    shift, (level.rounding or Rounding.NEAREST_EVEN).number, bits, int(level.overflow is Overflow.WRAP)
                )
            )
        return staged.Stages(*registers), reach

    stages, reach = under(b.most * depth)
    if reach >= 1 << 29:
        stages, reach = under(b.heaviest_column)
    # A partial sum that neither rounds nor overflows is only a larger adder tree.
    ends = b.ends if stages.partial.bits or stages.partial.shift else b.ends * (b.ends == ENDS_PARTIAL)
    return stages, reach, flat(ends)


class PairedKernel(Kernel):
    """Exact products of operands up to 12 bits into one register: two to a lane, or four bytes with VNNI."""

    implements = _WITH_STAGES

    def run(self, plan: Plan, call: Call) -> Sums | None:
        work = LaidOutCall.of(plan, call)
        if work.weights.side_by_side or call.maps_overflows or work.a.data.dtype != np.int16:
            return None
        stages, reach, ends = _bounded(self.spec, work)
        if any(stage.shift for stage in stages) or stages.product.bits or stages.partial.bits:
            return None
        # Its proofs hold a block's norm in 16 bits, and twice any sum plus a product of norms in 32.
        norms = [int(paired.BLOCK**0.5 * most) + 2 for most in (work.a_span.most, work.weights.most)]
        if max(norms) >= 1 << 15 or 2 * reach + norms[0] * norms[1] >= 1 << 31:
            return None
        panels = plan.kept(self, lambda: PairedPanels(self.isa, self.spec.accumulator, work.weights.b))
        first, last = (as_terms(x, work.shape, np.dtype(np.int32)) for x in (work.first, work.last))
        return work.sums(panels.run(work.a, work.a_span, ends, first, last, work.shape))


class PairedPanels:
    """A (G, K, N) right operand, packed for the `paired` kernel on first use."""

    def __init__(self, isa: str, accumulator: Accumulator, b: Array) -> None:
        self.isa, self.accumulator, self.b = isa, accumulator, b
        self._panels: dict[Shape, paired.Panels] = {}
        self._narrow_panels: dict[int, Array] = {}

    def run(self, a: Rows, span: Span, ends: Array, start: Terms, finish: Terms, shape: tuple[int, ...]) -> Totals:
        """The caller has proved that the sums fit the kernel."""
        is_narrow = self.accumulator.bits <= 16 and span.most * self._b_most < 1 << 15 and bool(ends.all())
        offset = max(-span.low, 0)
        isa = for_bytes(self.isa) if max(span.high, 0) + offset < 256 and self._holds_bytes else self.isa
        return _PAIRED_CHECK(isa, partial(self._run, a, offset, is_narrow, ends, start, finish, shape))

    @cached_property
    def _b_most(self) -> int:
        return largest_magnitude(self.b)

    @cached_property
    def _holds_bytes(self) -> bool:
        return self.b.dtype == np.int8 or (self._b_most <= 128 and int(self.b.max(initial=0)) < 128)

    def _packed(self, tile: Shape) -> paired.Panels:
        if tile not in self._panels:
            count, depth, cols = self.b.shape
            panel_count = count * -(-cols // tile.cols)
            b = flat(self.b, np.int8 if tile.terms == 4 else np.int16)
            lengths = (-(-depth // n) for n in (tile.terms, paired.BLOCK, paired.BLOCK))
            panels = paired.Panels(*(aligned(panel_count * tile.cols * length, np.int32) for length in lengths))
            over_rows(lambda i, j: paired.pack(tile, b, depth, cols, i, j, panels), panel_count, depth * tile.cols)
            self._panels[tile] = panels
        return self._panels[tile]

    def _packed_narrow(self, width: int) -> Array:
        if width not in self._narrow_panels:
            self._narrow_panels[width] = as_panels(narrow.skewed(self.b), width, np.int16)
        return self._narrow_panels[width]

    def _run(
        self,
        a: Rows,
        offset: int,
        is_narrow: bool,
        ends: Array,
        start: Terms,
        finish: Terms,
        shape: tuple[int, ...],
        isa: str,
    ) -> Totals:
        tile, depth = paired.tile_shape(isa), len(ends)
        b, narrow_b = self._packed(tile), self._packed_narrow(tile.cols) if is_narrow else _NO_PANELS
        register = FixedRegister(0, 0, min(self.accumulator.bits, 32), int(self.accumulator.overflow is Overflow.WRAP))
        out = new_outputs(shape, np.dtype(np.int32))
        breaks = np.flatnonzero(np.diff(a.ks) != 1) + 1
        runs = flat(np.concatenate([[0], breaks, [depth]] if depth else [[0]]), np.int64)
        seen = 0

        def work(job: Share) -> tuple[int, int]:
            nonlocal seen
            strip = _strip(tile, shape[1], depth, shape[2], offset)
            overflows, widest = paired.accumulate(
                tile, job, a, runs, b, narrow_b, ends, start, finish, register, out, strip, seen
            )
            seen = max(seen, widest)  # Only a head start for later jobs, so a lost update costs nothing.
            return overflows, widest

        outcomes = run_all(work, jobs(shape, depth, tile))
        overflows = {"product": 0, "partial": 0, "accumulator": sum(count for count, _ in outcomes)}
        return Totals(out.data.reshape(shape), overflows, 1 + max((w for _, w in outcomes), default=0), None)


def _strip(tile: Shape, rows: int, depth: int, cols: int, offset: int) -> paired.Strip:
    strip_bytes, cached_bytes = 256_000, 128_000
    blocks = -(-depth // paired.BLOCK)
    # The spare cache line keeps a tile's rows from falling into one set of the cache.
    stride = blocks * paired.BLOCK // 2 + 16
    # A tall strip uses each panel of b many times. If all of b stays cached, a low one writes the outputs in order.
    most_rows = tile.rows if 4 * depth * cols // tile.terms <= cached_bytes else 128
    rows = -(-min(max(strip_bytes // (4 * stride), 32), most_rows, rows) // tile.rows) * tile.rows
    pairs = aligned(rows * stride, np.int32)
    pairs[:] = 0
    words = aligned(len(pairs) // 2, np.int32) if tile.terms == 4 else pairs
    norms = np.zeros(rows * blocks, np.int32)
    return paired.Strip(rows, pairs, pairs.view(np.int16), words, words.view(np.uint8), offset, norms)


class StagedKernel(Kernel):
    """Every stage, one product at a time, in lanes of 32 to 128 bits."""

    implements: ClassVar = _WITH_STAGES | dict.fromkeys(("product.multiplier", "product.drop_bits"), ANY)
    _COST = 8
    """One product costs this many of the paired kernel's."""

    def run(self, plan: Plan, call: Call) -> Sums:
        work = LaidOutCall.of(plan, call)
        stages, reach, ends = _bounded(self.spec, work, self._table)
        lane_bits = next(bits for bits in (32, 64, 128) if reach < 1 << (bits - 1))
        dtype, b, a = np.dtype(np.int32 if lane_bits == 32 else np.int64), work.weights, work.a
        first, last = (as_terms(x, work.shape, dtype) for x in (work.first, work.last))
        if not plan.kept(self, partial(_fits_int16, b)):
            a = a._replace(data=flat(a.data, np.int64))

        def launch(isa: str) -> Totals:
            tile, shape = staged.tile_shape(isa, lane_bits), work.shape
            panels = plan.kept((self, tile.cols, a.data.dtype), lambda: as_panels(b.b, tile.cols, a.data.dtype))
            out = new_outputs(shape, dtype)
            counts = new_outputs(shape if call.maps_overflows else (0, 0, 0), np.dtype(np.int32))
            given = a, b.side_by_side, panels, ends, first, last, self._multiplier, stages, out, counts
            outcomes = run_all(
                lambda job: staged.accumulate(tile, job, *given), jobs(shape, self._COST * len(ends), tile)
            )
            overflows = {stage: sum(one[i] for one in outcomes) for i, stage in enumerate(stages._fields)}
            by_output = counts.data.reshape(shape) if call.maps_overflows else None
            return Totals(
                out.data.reshape(shape), overflows, 1 + max((one[3] for one in outcomes), default=0), by_output
            )

        return work.sums(_STAGED_CHECK(self.isa, launch))

    @cached_property
    def _table(self) -> Array | None:
        return product_table(self.spec)

    @cached_property
    def _multiplier(self) -> staged.ProductTable:
        if self._table is None:
            return staged.ProductTable(flat(np.empty(0, np.int64)), 0, 0)
        a_bits, b_bits = (n.bit_length() - 1 for n in self._table.shape)
        return staged.ProductTable(flat(np.append(self._table, np.full(64, -1))), a_bits, b_bits)


def _fits_int16(weights: LaidOutWeights) -> bool:
    return weights.most <= 1 << 15 and int(weights.b.max(initial=0)) < 1 << 15
