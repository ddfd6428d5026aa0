"""The kernel for exact products of narrow operands, which runs most networks."""

from functools import cached_property, partial

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat, largest_magnitude
from hwsim.arith.modes import Overflow
from hwsim.arith.registers import FixedRegister
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import over_rows, run_all
from hwsim.arith.tile import Shape, for_bytes
from hwsim.datapaths.integer.kernels import WITH_STAGES, bounded
from hwsim.datapaths.integer.loops import narrow, paired
from hwsim.datapaths.integer.operands import LaidOutCall, Totals
from hwsim.datapaths.jobs import as_panels, as_terms, jobs, new_outputs
from hwsim.datapaths.layout import Rows, Share, Terms
from hwsim.datapaths.plan import Call, Kernel, Plan
from hwsim.datapaths.result import Sums
from hwsim.formats.spans import Span
from hwsim.spec.sections import Accumulator

_NO_PANELS = flat(np.empty(0, np.int16))
_PAIRED_CHECK = SelfCheck("exact integer products", paired.pack, paired.accumulate)


class PairedKernel(Kernel):
    """Exact products of operands up to 12 bits into one register: two to a lane, or four bytes with VNNI."""

    implements = WITH_STAGES

    def run(self, plan: Plan, call: Call) -> Sums | None:
        work = LaidOutCall.of(plan, call)
        if work.weights.side_by_side or call.maps_overflows or work.a.data.dtype != np.int16:
            return None
        stages, reach, ends = bounded(self.spec, work)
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
