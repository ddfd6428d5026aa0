"""The kernel for exact products of narrow operands, which runs most networks."""

from functools import cached_property, lru_cache, partial

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat, largest_magnitude
from hwsim.arith.mapped import is_mapped
from hwsim.arith.modes import Overflow
from hwsim.arith.registers import FixedRegister
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import over_rows, run_all
from hwsim.arith.tile import Shape, for_bytes, without_bytes
from hwsim.datapaths.integer.kernels import WITH_STAGES, bounded
from hwsim.datapaths.integer.loops import limited, narrow, paired
from hwsim.datapaths.integer.operands import LaidOutCall, Totals
from hwsim.datapaths.jobs import NO_REQUANTIZATION, as_panels, as_terms, jobs, sums_or_codes
from hwsim.datapaths.layout import Rows, Share, Terms
from hwsim.datapaths.plan import Call, Kernel, Plan, ShortCuts
from hwsim.datapaths.result import Sums
from hwsim.formats.spans import Span
from hwsim.spec.sections import Accumulator

_INT32, _NO_PANELS = np.dtype(np.int32), flat(np.empty(0, np.int16))
_BLOCK, _FEW_COLS, _DEEP = 64, 32, 768
_STRIP_BYTES, _STRIP_ROWS = 256_000, 128
_ROWS_TO_PACK_FOR = 256
"""Packing is a small part of a call with so many rows, so weights that are too large to keep are packed anew."""
_PAIRED_CHECK = SelfCheck("exact integer products", paired.pack, paired.accumulate, limited.accumulate)


class PairedKernel(Kernel):
    """Exact products of operands up to 12 bits into one register: two to a lane, or four bytes with VNNI."""

    implements = WITH_STAGES

    def run(self, plan: Plan, call: Call) -> Sums | None:
        work = LaidOutCall.of(plan, call)
        if work.weights.side_by_side or call.maps_overflows or work.a.data.dtype != np.int16:
            return None
        if (settings := work.kept(self, partial(self._settings, work))) is None:
            return None
        panels = plan.kept(self, lambda: PairedPanels(self.isa, self.spec.accumulator, work.weights.b))
        return work.sums(panels.run(work.a, work.a_span, *settings, work.shape, call.short_cuts))

    def _settings(self, work: LaidOutCall) -> tuple[Array, Terms, Terms] | None:
        """Where the sums end, and what joins them first and last. None if the sums do not suit the loop."""
        stages, reach, ends = bounded(self.spec, work)
        if any(stage.shift for stage in stages) or stages.product.bits or stages.partial.bits or not len(ends):
            return None
        # Its proofs hold a block's norm in 16 bits, and twice any sum and product of norms in 32.
        norms = [int(_BLOCK**0.5 * most) + 2 for most in (work.a_span.most, work.weights.most)]
        if max(norms) >= 1 << 15 or 2 * (reach + norms[0] * norms[1]) >= 1 << 31:
            return None
        return ends, as_terms(work.first, work.shape, _INT32), as_terms(work.last, work.shape, _INT32)


class PairedPanels:
    """A (G, K, N) right operand, packed for the `paired` kernel on first use."""

    def __init__(self, isa: str, accumulator: Accumulator, b: Array) -> None:
        self.isa, self.b = isa, b
        self._register = FixedRegister(0, 0, min(accumulator.bits, 32), int(accumulator.overflow is Overflow.WRAP))
        self._panels: dict[Shape, paired.Panels] = {}
        self._narrow_panels: dict[int, Array] = {}

    def run(
        self,
        a: Rows,
        span: Span,
        ends: Array,
        start: Terms,
        finish: Terms,
        shape: tuple[int, ...],
        short_cuts: ShortCuts,
    ) -> Totals:
        """The caller has proved that the sums fit the kernel."""
        takes_bytes = max(span.high, 0) - min(span.low, 0) < 256 and self._holds_bytes
        # The proofs keep every sum within 31 bits. A narrower register, or a last term, needs the sums themselves.
        stage = short_cuts.requantization if self._register.bits > 30 and not len(finish.data) else None

        def launch(isa: str) -> Totals:
            tile, (out, codes) = paired.tile_shape(isa), sums_or_codes(shape, stage is not None)
            copies, b, bits = _copies(a.ks.tobytes(), tile.cols), self._packed(tile), self._register.bits
            seen, fused = min(max(short_cuts.known_bits - 1, 0), 30), stage or NO_REQUANTIZATION

            def work(job: Share) -> tuple[int, int, int]:
                nonlocal seen
                strip = self._strip(tile, job, span)
                widest, has_doubts, clipped = paired.accumulate(
                    tile, job, a, copies, strip, b, ends, start, finish, out, fused, codes, bits, seen
                )
                seen = max(seen, widest)  # Only a head start for later jobs, so a lost update costs nothing.
                return sum_again(job) if has_doubts else 0, widest, clipped

            def sum_again(job: Share) -> int:
                pairs = paired.tile_shape(without_bytes(isa))
                is_narrow = bits <= 16 and span.most * self._b_most < 1 << 15 and ends.all()
                strip, b = self._strip(pairs, job, span), self._packed(pairs)
                narrow_b = self._packed_narrow(pairs.cols) if is_narrow else _NO_PANELS
                return limited.accumulate(
                    pairs, job, a, copies, strip, b, ends, start, finish, out, narrow_b, self._register
                )

            counts, widths, clipped = zip((0, 0, 0), *run_all(work, jobs(shape, len(ends), tile)), strict=True)
            overflows = {"product": 0, "partial": 0, "accumulator": sum(counts)}
            held = (codes if stage else out).data.reshape(shape)
            return Totals(held, overflows, 1 + max(widths), None, clipped=sum(clipped) if stage else None)

        totals = _PAIRED_CHECK(for_bytes(self.isa) if takes_bytes else self.isa, launch)
        if shape[1] >= _ROWS_TO_PACK_FOR and is_mapped(self.b):
            self._panels = {}
        return totals

    @cached_property
    def _b_most(self) -> int:
        return largest_magnitude(self.b)

    @cached_property
    def _holds_bytes(self) -> bool:
        return self.b.dtype == np.int8 or (self._b_most <= 128 and int(self.b.max(initial=0)) < 128)

    def _block(self, tile: Shape) -> int:
        """The k between two looks at the sums."""
        _, depth, cols = self.b.shape
        if cols <= _FEW_COLS:  # Few columns share the cost of a's norms, and short blocks seldom need them.
            return _BLOCK // 4
        # A deep sum is wide, so a block's share of it is small. Only bytes leave the proofs room for more.
        return 2 * _BLOCK if depth >= _DEEP and tile.terms == 4 else _BLOCK

    def _packed(self, tile: Shape) -> paired.Panels:
        if (panels := self._panels.get(tile)) is None:  # Another thread may drop them at any time.
            count, depth, cols = self.b.shape
            panel_count = count * -(-cols // tile.cols)
            b = flat(self.b, np.int8 if tile.terms == 4 else np.int16)
            lanes, blocks = panel_count * tile.cols, -(-depth // self._block(tile))
            totals, magnitudes, norms = (
                aligned(lanes * blocks, np.int16 if tile.terms == 4 else np.int32) for _ in range(3)
            )
            words = aligned(lanes * -(-depth // (tile.terms * paired.STEP)) * paired.STEP, np.int32)
            panels = paired.Panels(words, totals, magnitudes, norms, self._block(tile), blocks)
            over_rows(lambda i, j: paired.pack(tile, b, depth, cols, i, j, panels), panel_count, depth * tile.cols)
            self._panels[tile] = panels
        return panels

    def _packed_narrow(self, width: int) -> Array:
        if width not in self._narrow_panels:
            self._narrow_panels[width] = as_panels(narrow.skewed(self.b), width, np.int16)
        return self._narrow_panels[width]

    def _strip(self, tile: Shape, job: Share, span: Span) -> paired.Strip:
        depth = self.b.shape[1]
        # An odd number of cache lines keeps a tile's rows from falling into one set of the cache.
        stride = 16 * (-(-(depth + tile.cols) // (16 * tile.terms)) | 1)
        # A tall strip uses each panel of b many times.
        rows = min(max(_STRIP_BYTES // (4 * stride), 32), _STRIP_ROWS, job.end_row - job.first_row)
        rows = -(-rows // tile.rows) * tile.rows
        norms = 2 * rows // tile.rows * -(-depth // self._block(tile))  # `limited` has tiles of half the height.
        room, sums = aligned(rows * (stride + tile.cols) + norms, np.int32), rows * stride
        words = room[:sums]
        numbers, offset = (words.view(np.uint8), max(-span.low, 0)) if tile.terms == 4 else (words.view(np.int16), 0)
        return paired.Strip(rows, stride, numbers, words, room[-norms:], room[sums:-norms], offset, span.most)


@lru_cache(maxsize=256)
def _copies(offsets: bytes, lanes: int) -> paired.Copies:
    """Cut a row into runs that are contiguous in memory, and those into vectors."""
    sources = np.frombuffer(offsets, np.int64)
    ks = np.arange(len(sources))
    run_starts = np.maximum.accumulate(np.where(np.diff(sources, prepend=sources[:1]) != 1, ks, 0))
    firsts = ks[(ks - run_starts) % lanes == 0]
    return paired.Copies(flat(sources[firsts]), flat(firsts), int(sources[firsts].max()) + lanes)
