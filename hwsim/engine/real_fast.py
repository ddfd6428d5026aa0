"""Running the kernel for datapaths on real numbers. Outputs that it cannot hold exactly go to the reference."""

import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat, padded_channels_last
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import run_all
from hwsim.arith.tile import Shape
from hwsim.engine import real_plan
from hwsim.engine.backend import REAL_STAGES, Sums
from hwsim.engine.jobs import as_panels, as_rows, as_terms, check_depth, jobs
from hwsim.engine.patches import Patches
from hwsim.engine.ports import Reals
from hwsim.engine.real_proofs import Extent, method_for, operand_form
from hwsim.engine.real_slow import RealReference
from hwsim.engine.window import Window
from hwsim.errors import SlowPathWarning, warn
from hwsim.kernels import real, trees
from hwsim.kernels.chains import Order, Plan
from hwsim.kernels.layout import Job, Rows, Terms
from hwsim.kernels.real_registers import FIXED, LEAVES, LOST, UNDERFLOW, Memory
from hwsim.spec import Spec

_STRIP_BYTES = 400_000
_COST = 8
# About a second of the reference's work.
_NOTABLE_PRODUCTS = 30_000
_NONE = np.empty(0)
_CHECK = SelfCheck("datapaths on real numbers", real.accumulate)


class RealKernels:
    """Matrices are (G, M, K) by (G, K, N). With a window, it takes NCHW and OIHW, and gives NHWC."""

    def __init__(self, isa: str, spec: Spec, b: Reals, window: Window | None, groups: int) -> None:
        self.isa, self.spec, self.b, self.reference = isa, spec, b, RealReference(spec, b, window, groups)
        self.patches = None if window is None else Patches(spec.convolution, b.tensor.shape, window, groups)
        self._panels: dict[tuple[str, type, int], Array] = {}
        self._extents: dict[bool, Extent] = {}
        self._orders: dict[int | None, Order] = {}
        self._registers = None if real_plan.slow_reason(spec) else real_plan.Registers.of(spec)

    def multiply(self, a: Reals, start: Array, streams: Array | None) -> Sums:
        if self._registers is None:
            return self.reference.multiply(a, start, streams)
        return _CHECK(self.isa, partial(self._multiply, a, start, streams))

    def _multiply(self, a: Reals, start: Array, streams: Array | None, isa: str) -> Sums:
        sums = self._run(a, start, streams, isa)
        if sums is None:
            reason = "come near the ends of float64's range, so they run on the slow reference"
            warn(f"these operands {reason}", SlowPathWarning)
            return self.reference.multiply(a, start, streams)
        assert sums.overflow_map is not None
        if not (count := sums.overflows.pop("lost")):
            return sums
        if count * self._shape[1] > _NOTABLE_PRODUCTS:
            reason = "span more bits than the kernel holds, so they run on the slow reference"
            warn(f"the sums of some outputs {reason}", SlowPathWarning)
        return self.reference.completed(
            sums, map(tuple, np.argwhere(sums.overflow_map < 0).tolist()), a, start, streams
        )

    def _as_matrices(self, b: Array) -> Array:
        return b if self.patches is None else self.patches.matrices(b)

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        """(G, K, N)."""
        shape = self._as_matrices(self.b.move(np.broadcast_to(False, self.b.tensor.shape))).shape
        check_depth(shape[1])
        return shape

    def _b_extent(self, numbers: Callable[[], Array], is_scaled: bool) -> Extent:
        if is_scaled not in self._extents:
            self._extents[is_scaled] = Extent.of(numbers())
        return self._extents[is_scaled]

    def _order(self, a_block: int | None) -> Order:
        if a_block not in self._orders:
            slots = np.arange(self._shape[1]) if self.patches is None else self.patches.taps.slot
            channels, taps = (
                (slots, []) if self.patches is None else (self.patches.taps.channel, self.patches.taps[1:3])
            )
            blocks = [channels // size for size in (a_block, self.b.block) if size]
            self._orders[a_block] = real_plan.order_of(self.spec, slots, np.array([*blocks, *taps]) if blocks else None)
        return self._orders[a_block]

    def _packed(self, form: str, dtype: type, tile: Shape, make: Callable[[], Array]) -> Array:
        if (form, dtype, tile.cols) not in self._panels:
            self._panels[form, dtype, tile.cols] = as_panels(make(), tile.cols, dtype)
        return self._panels[form, dtype, tile.cols]

    def _rows(self, a: Array, fill: float = 0.0) -> Rows:
        if self.patches is not None:
            return self.patches.rows(padded_channels_last(a, self.patches.window.padding, np.array(fill), a.dtype))
        return as_rows(flat(a), a.shape)

    def _run(self, a: Reals, start: Array, streams: Array | None, isa: str) -> Sums | None:
        """None if the numbers come too near the ends of float64's range."""
        spec, b, order, table = self.spec, self.b, self._order(a.block), self.reference.table
        assert self._registers is not None
        terms = int(np.diff(order.ends).max(initial=1))
        dtype, is_scaled = operand_form(spec, a, b, terms)
        right: Callable[[], Array]
        if table is None:
            left = a.numbers(dtype, is_scaled)
            form = f"numbers {is_scaled}"
            right = cache(partial(b.numbers, dtype, is_scaled))
        else:
            left, form, right = a.codes().astype(dtype) * table.shape[1], "codes", b.codes
        extents = (lambda: Extent.of(left)), partial(self._b_extent, right, is_scaled)
        method = method_for(spec, a, b, terms, self._shape[1], is_scaled, extents, Extent.of(start))
        if method is None:
            return None
        tile = real.tile_shape(isa, 8 * method.lanes.itemsize)

        scales = real.Scales(flat(_NONE), flat(_NONE))
        if (a.block or b.block) and not is_scaled and len(order.steps):
            firsts = order.ends[order.sums[:-1]]
            b_scales = self._packed(
                f"scales {a.block}", np.float64, tile, lambda: self._as_matrices(b.scales())[:, firsts]
            )
            scales = real.Scales(self._rows(a.scales(), 1.0).data, b_scales)
        rows, patches = self._rows(left), self.patches
        shape = (len(rows.batches), len(rows.rows), self._shape[2])
        pixels = () if patches is None else (len(left), *patches.window.output_size(*left.shape[2:]))

        def as_outputs(x: Array, kind: np.dtype) -> Terms:
            return as_terms(x if patches is None else patches.by_group(x, pixels), shape, kind)

        given = _Arguments(
            rows,
            self._packed(form, dtype, tile, lambda: self._as_matrices(right())),
            scales,
            flat(_NONE if table is None else table),
            real_plan.plan_of(spec, self._registers, method, bool(a.block or b.block), self._shape[1]),
            order,
            as_outputs(start, method.lanes),
            as_outputs(np.zeros((1, 1, 1), np.int64) if streams is None else streams, np.dtype(np.int64)),
        )
        sums = _launched(tile, shape, given, self._registers.tables, terms)
        return sums if patches is None else sums.rearranged(lambda x: patches.by_pixel(x, pixels))


class _Arguments(NamedTuple):
    """Those of the kernel that all jobs share."""

    a: Rows
    panels: Array
    scales: real.Scales
    table: Array
    plan: Plan
    order: Order
    start: Terms
    streams: Terms


def _launched(tile: Shape, shape: tuple[int, ...], given: _Arguments, tables: tuple[Array, ...], terms: int) -> Sums:
    """The overflows include a count of lost outputs."""
    plan, lanes, depth, size = given.plan, given.start.data.dtype, len(given.a.ks), math.prod(shape)
    is_fixed = plan.accumulator.kind == FIXED
    registers = aligned(size, lanes)
    remainders = aligned(size * is_fixed, lanes)
    overflow_map = np.zeros(size, np.int32)
    outputs = [Terms(array, shape[1] * shape[2], shape[2]) for array in (registers, remainders, overflow_map)]
    stride = depth * (1 + (plan.tree.method == trees.FUSED)) + len(given.order.sums) * bool(len(given.scales.b))
    stride = (stride + 15) // 16 * 16 + 8  # The spare part keeps a tile's rows out of one set of the cache.
    strip_rows = -(-max(min(_STRIP_BYTES // (lanes.itemsize * stride), 64, shape[1]), 1) // tile.rows) * tile.rows
    cells = (LEAVES + terms * (plan.tree.method == trees.ROUNDED)) * tile.rows * tile.cols + 1

    def work(job: Job) -> Array:
        totals, strip = np.zeros(LOST + 2, np.int64), np.zeros(strip_rows * stride, lanes)
        memory = Memory(np.zeros(cells, f"i{lanes.itemsize}"), *tables)
        real.accumulate(
            tile, job, *given, real.Outputs(outputs[0], outputs[1], outputs[2], totals), strip, strip_rows, memory
        )
        return totals

    totals = np.array(run_all(work, jobs(shape, _COST * depth, tile)), np.int64).reshape(-1, LOST + 2)
    counts, peak = totals.sum(axis=0).tolist(), totals[:, LOST + 1].view(np.float64).max(initial=0)
    return Sums(
        registers.reshape(shape),
        np.zeros((1, 1, 1)),
        dict(zip(REAL_STAGES, [0, *counts[:UNDERFLOW]], strict=True)) | {"lost": counts[LOST]},
        1 + int(peak / plan.accumulator.least).bit_length() if 0 < peak < math.inf else 1,
        overflow_map.reshape(shape),
        counts[UNDERFLOW],
        remainders.reshape(shape) if is_fixed else None,
    )
