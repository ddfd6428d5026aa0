"""Which products of which outputs the faults in PEs reach, as the dataflow carries them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.random import hashed_at, rare_events, stream_key
from hwsim.datapaths.integer.operands import sum_ends
from hwsim.datapaths.interface import Masks
from hwsim.datapaths.layout import CONTINUES, ENDS_PARTIAL
from hwsim.datapaths.timing import Sizes, Tiling
from hwsim.errors import OperandError
from hwsim.reference.faults import LOAD, FaultyArray
from hwsim.spec import Spec
from hwsim.spec.fault_sites import holder_of
from hwsim.spec.faults import Fault, Kind
from hwsim.spec.sections import Timing
from hwsim.spec.stages import scales_in_fused_unit

MAX_FLIPPED_PRODUCTS = 1 << 24
_PRODUCTS_AT_ONCE = 1 << 20
_SHARED_ALONG = {"inputs": "n", "weights": "m"}
"""The axis whose outputs all use the same value of an operand."""


class Part(NamedTuple):
    """Some outputs, as G′ products of M′ rows by N′ columns, and what is forced in them, by stage."""

    g: Array
    m: Array
    """(G′, M′), or (1, M′) if all products have the same. `n` likewise."""
    n: Array
    forced: dict[str, Masks]

    @property
    def at(self) -> tuple[Array, Array, Array]:
        return self.g[:, None, None], self.m[:, :, None], self.n[:, None, :]


class Hit(NamedTuple):
    """A fault acts on every product whose g, m, k and n are all marked. The last k is `LOAD`."""

    stage: str
    step: int
    """Its place on the value's way through the array."""
    keep: int
    toggle: int
    marks: dict[str, Array]


class Flips(NamedTuple):
    """The products that random flips reach in one stage. `output` counts the outputs in C order."""

    output: Array
    k: Array
    step: Array
    toggle: Array

    def where(self, chosen: Array | slice) -> "Flips":
        return Flips(*(x[chosen] for x in self))


class FaultMap:
    """The faults of PEs, for a product of one size. `block` is the extent of the scales along k, if there are any."""

    def __init__(self, spec: Spec, faults: Sequence[Fault], tiling: Tiling, block: int | None) -> None:
        self.spec, self.faults, self.tiling, self._block = spec, faults, tiling, block
        # Zeros fill the last tile along k, and pass through PEs that may be faulty.
        self.sizes = tiling.sizes._replace(k=tiling.padded.k)
        for fault in faults:
            if fault.cycle is not None and fault.cycle >= (tiling.cycles or 0):
                raise OperandError(
                    f"this product takes {tiling.cycles:,} cycles, so there is no cycle {fault.cycle}; "
                    "in a network, name the fault's layer"
                )

    @cached_property
    def writes(self) -> dict[str, Array]:
        """By stage, whether each k is the last product before a write."""
        spec, k = self.spec, np.arange(self.sizes.k)
        block = None if scales_in_fused_unit(spec) else self._block
        ends = np.resize(sum_ends(spec, k[:block]), len(k))
        if block and not (
            spec.pe.name or spec.partial.bits or spec.tree.format or spec.fused.alignment_bits is not None
        ):
            ends[k % block < block - 1] = CONTINUES  # An exact tree takes a whole block.
        ends[-1] = ENDS_PARTIAL
        return {"partial": ends != CONTINUES, "accumulator": ends == ENDS_PARTIAL, "net": ends == ENDS_PARTIAL}

    def parts(self, keys: Array | None) -> Iterator[Part]:
        """All the outputs that are reached. A later part overrides an earlier one. `keys` are those of (g, m)."""
        yield from self.alike
        flips = {} if keys is None else self._flips(keys)
        outputs = np.unique(np.concatenate([np.zeros(0, np.int64), *(x.output for x in flips.values())]))
        size = max(_PRODUCTS_AT_ONCE // self.sizes.k, 1)
        for first in range(0, len(outputs), size):
            yield self._one_by_one(outputs[first : first + size], flips)

    def reference_parts(self, keys: Array | None, outputs: Array | None = None) -> Iterator[Part]:
        """The same by the reference, for these outputs or for all that are reached."""
        spec, sizes, shape = self.spec, self.sizes, self.sizes.along("gmn")
        # Without a timing model, any numbering of the cycles serves.
        array = self.tiling.array
        timed = array.model_copy(update={"timing": Timing.BROADCAST}) if array.timing is Timing.UNMODELLED else array
        writes = {stage: np.flatnonzero(marks).tolist() for stage, marks in self.writes.items()}
        model = FaultyArray(spec, sizes, replace(self.tiling, array=timed).cycles_per_tile or 0, writes)
        faults = [fault for fault in self.faults if fault.rate is None]
        for fault, bit, at in () if keys is None else self._draws(keys):
            faults += [
                model.flip_at(fault, bit, **Sizes(*one)._asdict())
                for one in zip(*(np.ravel(x).tolist() for x in at), strict=True)
            ]
        stages = {holder_of(spec, fault.site, fault.net).stage for fault in faults}
        for output in range(math.prod(shape)) if outputs is None else outputs.tolist():
            g, m, n = map(int, np.unravel_index(output, shape))
            ks = [*range(sizes.k), LOAD]
            masks = {x: np.array([[model.masks(faults, x, g=g, m=m, k=k, n=n) for k in ks]]) for x in stages}
            forced = _acting({stage: Masks(x[..., 0], x[..., 1]) for stage, x in masks.items()})
            if forced or outputs is not None:
                yield Part(np.array([g]), np.array([[m]]), np.array([[n]]), forced)

    # Where faults act

    def _pes(self, axis: str, index: Array) -> Array:
        """The row or the column of these positions along an axis that lies on the array."""
        tiling = self.tiling
        return np.asarray(index % tiling.edges[axis] // (tiling.lanes if axis == "k" else 1))

    def _everywhere(self) -> dict[str, Array]:
        return {axis: np.ones(size + (axis == "k"), bool) for axis, size in self.sizes._asdict().items()}

    def _in_pes(self, row: int | None, col: int | None, onwards_along: str = "") -> dict[str, Array]:
        marks = self._everywhere()
        for axis, line in zip(self.tiling.axes, (row, col), strict=False):
            if line is not None:
                pes = self._pes(axis, np.arange(len(marks[axis])))
                marks[axis] = pes >= line if axis == onwards_along else pes == line
        return marks

    def _step(self, stage: str, row: Array | int, col: Array | int) -> Array | int:
        return col if _SHARED_ALONG.get(stage) == self.tiling.axes[1] else row

    @cached_property
    def hits(self) -> list[Hit]:
        """In the order in which they act. A stuck bit also holds against a flip in its own register."""
        found: list[Hit] = []
        for fault in (fault for fault in self.faults if fault.rate is None):
            assert fault.pe is not None
            (row, col), holder = fault.pe, holder_of(self.spec, fault.site, fault.net)
            if col is not None and (col := self.spec.protection.live_column(col)) is None:
                continue
            stage, bits = holder.stage, holder.mask(fault.bits(holder.bits))
            if fault.cycle is None:
                found += self._stuck(stage, row, col, ~bits, bits * (fault.kind is Kind.STUCK_1))
            elif (at := self._product_in_cycle(stage, row or 0, col or 0, fault.cycle)) is not None:
                found.append(
                    self.flip(stage, at, int(self._reach(stage, at)), bits, int(self._step(stage, row or 0, col or 0)))
                )
        return sorted(found, key=lambda hit: (hit.step, hit.keep != -1))

    def _stuck(self, stage: str, row: int | None, col: int | None, keep: int, toggle: int) -> Iterator[Hit]:
        tiling, along = self.tiling, _SHARED_ALONG.get(stage, "")
        if along == tiling.axes[2]:  # What stays in the PEs is shifted in from the top.
            along = tiling.axes[0] * (tiling.array.timing is Timing.SYSTOLIC)
        along, is_across = along * tiling.is_skewed, along == tiling.axes[1]
        # With a fault in every PE on the way, the last to act is each product's own.
        has_all = (col if is_across else row) is None
        for line in range(tiling.array.cols if is_across else tiling.array.rows) if has_all and along else [None]:
            r, c = (row, col) if line is None else (row, line) if is_across else (line, col)
            marks = self._in_pes(r, c, along)
            is_under_the_column = bool(self.spec.partial.bits) and r in (None, tiling.array.rows - 1)
            marks["k"][LOAD] = stage == "accumulator" and (tiling.axes[2] == "k" or is_under_the_column)
            step = (
                self._step(stage, *(1 << 30 if x is None else x for x in (r, c))) if stage in _SHARED_ALONG else 1 << 30
            )
            yield Hit(stage, int(step), keep, toggle, marks)

    def flip(self, stage: str, at: Sizes, reach: int, bits: int, step: int = 0) -> Hit:
        """A flip in this product, and in the next that share its operand, up to `reach` in all."""
        marks = {axis: ~everywhere for axis, everywhere in self._everywhere().items()}
        for axis, first in at._asdict().items():
            marks[axis][slice(first, first + reach) if axis == _SHARED_ALONG.get(stage) else first] = True
        return Hit(stage, step, -1, bits, marks)

    def _reach(self, stage: str, at: Sizes) -> Array:
        """The products that a flip lasts for: along a PE's row or column, or until its operand is loaded again."""
        axis, tiling = _SHARED_ALONG.get(stage), self.tiling
        if axis is None or (axis != tiling.axes[2] and not tiling.is_skewed):
            return np.ones_like(at.g)
        first, edge = getattr(at, axis), tiling.edges.get(axis)
        left = getattr(self.sizes, axis) - first
        return np.asarray(left if edge is None else np.minimum(left, edge - first % edge))

    def _product_in_cycle(self, stage: str, row: int, col: int, cycle: int) -> Sizes | None:
        """The first product that takes what a register holds in this cycle. None if nothing ever does."""
        tiling, period = self.tiling, self.tiling.cycles_per_tile or 1
        (down, across, streamed), rows, timing = tuple(tiling.axes), tiling.array.rows, tiling.array.timing
        delay = tiling.lead + (row + col) * tiling.is_skewed
        tile = (cycle - delay * (timing is Timing.OVERLAPPED)) // period
        beat = cycle - tile * period - delay
        if _SHARED_ALONG.get(stage) == streamed:
            if timing is Timing.SYSTOLIC and (loaded := cycle % period) < rows:
                row += rows - loaded  # The operand on its way down is a lower row's.
            beat = max(beat, 0)
        if not 0 <= tile < tiling.count or beat < 0 or row >= rows:
            return None
        g, shares = tiling.extent(tile)
        at = {"g": g, down: shares[down].start + row, across: shares[across].start + col, streamed: beat}
        if tiling.lanes > 1:  # A PE writes once for all the products of a cycle.
            at["k"] += (beat if streamed == "k" else row) * (tiling.lanes - 1) + tiling.lanes - 1
            at["k"] = min(at["k"], self.sizes.k - 1) if at["k"] - tiling.lanes + 1 < self.sizes.k else at["k"]
        if streamed == "k" and stage in ("partial", "accumulator"):  # It holds its last write.
            written = max(np.flatnonzero(self.writes[stage][: at["k"] + 1]).tolist(), default=LOAD)
            if stage == "partial" and written != at["k"] and (written == LOAD or self.writes["accumulator"][written]):
                return None
            at["k"] = written
        return Sizes(**at) if all(at[axis] < size for axis, size in self.sizes._asdict().items()) else None

    def _draws(self, keys: Array) -> Iterator[tuple[Fault, int, Sizes]]:
        """Each rate and bit, with the products in whose cycles it flips. A sum's bit flips as it is written."""
        spec, (_, rows, depth, _) = self.spec, self.sizes
        for number, fault in enumerate(self.faults):
            holder, (row, col) = holder_of(spec, fault.site, fault.net), fault.pe or (None, None)
            if fault.rate is None or (col is not None and (col := spec.protection.live_column(col)) is None):
                continue
            marks = self._in_pes(row, col)
            marks["k"] = marks["k"][:depth] & self.writes.get(holder.stage, True)
            vectors, ks, ns = (np.flatnonzero(x) for x in (np.tile(marks["m"], self.sizes.g), marks["k"], marks["n"]))
            expected = len(vectors) * len(ks) * len(ns) * sum(map(fault.rate_of, fault.bits(holder.bits)))
            _check_count(expected)
            for bit in fault.bits(holder.bits):
                streams = hashed_at(stream_key(spec.read_seed, number, bit), keys.ravel()[vectors])
                vector, place = rare_events(streams, len(ks) * len(ns), fault.rate_of(bit))
                k, n = np.divmod(place, max(len(ns), 1))
                yield fault, bit, Sizes._make((*np.divmod(vectors[vector], rows), ks[k], ns[n]))

    def _flips(self, keys: Array) -> dict[str, Flips]:
        found: dict[str, list[Flips]] = {}
        count, (down, across, _) = 0, tuple(self.tiling.axes)
        for fault, bit, at in self._draws(keys):
            holder = holder_of(self.spec, fault.site, fault.net)
            stage, reach = holder.stage, self._reach(holder.stage, at)
            _check_count(count := count + int(reach.sum()))
            onwards = np.arange(reach.sum()) - np.repeat(reach.cumsum() - reach, reach)
            first = np.ravel_multi_index(at.along("gmn"), self.sizes.along("gmn"))
            output = np.repeat(first, reach) + onwards * (self.sizes.n if stage == "weights" else 1)
            step = self._step(stage, *(self._pes(axis, getattr(at, axis)) for axis in (down, across)))
            toggle = np.full(len(output), holder.mask(range(bit, bit + 1)))
            found.setdefault(stage, []).append(Flips(output, np.repeat(at.k, reach), np.repeat(step, reach), toggle))
        joined = {stage: Flips(*map(np.concatenate, zip(*each, strict=True))) for stage, each in found.items()}
        return {stage: flips.where(np.argsort(flips.output)) for stage, flips in joined.items()}

    # The outputs that they reach

    @cached_property
    def _bypasses(self) -> list[dict[str, Array]]:
        protection = self.spec.protection
        places = ((row, protection.live_column(col)) for row, col in protection.bypassed)
        return [self._in_pes(row, col) for row, col in places if col is not None]

    @cached_property
    def alike(self) -> list[Part]:
        """The outputs of the hits, in parts whose outputs are all hit alike."""
        if not self.hits:
            return []
        marks = [*(hit.marks for hit in self.hits), *self._bypasses]
        parts = []
        for g, m, n in product(*(_classes([x[axis] for x in marks]) for axis in "gmn")):
            if forced := self._forced(g[:1], m[:1], n[:1], {}):
                parts.append(Part(g, m[None], n[None], forced))
        return parts

    def _one_by_one(self, outputs: Array, flips: dict[str, Flips]) -> Part:
        g, m, n = np.unravel_index(outputs, self.sizes.along("gmn"))
        own = {
            stage: x.where(slice(*np.searchsorted(x.output, [outputs[0], outputs[-1] + 1])))
            for stage, x in flips.items()
        }
        numbered = {stage: x._replace(output=np.searchsorted(outputs, x.output)) for stage, x in own.items()}
        return Part(g, m[:, None], n[:, None], self._forced(g, m, n, numbered))

    def _forced(self, g: Array, m: Array, n: Array, flips: dict[str, Flips]) -> dict[str, Masks]:
        """The masks of single outputs, which `flips` counts from 0."""

        def products(marks: dict[str, Array]) -> tuple[Array, Array]:
            return np.flatnonzero(marks["g"][g] & marks["m"][m] & marks["n"][n])[:, None], np.flatnonzero(marks["k"])

        forced, shape = {}, (len(g), self.sizes.k + 1)
        for stage in {*flips, *(hit.stage for hit in self.hits)}:
            keep, toggle, waiting = np.full(shape, -1), np.zeros(shape, np.int64), flips.get(stage)
            for hit in [*(hit for hit in self.hits if hit.stage == stage), None]:
                if waiting is not None and (hit is None or hit.keep != -1):
                    is_due = waiting.step <= (math.inf if hit is None else hit.step)
                    due, waiting = waiting.where(is_due), waiting.where(~is_due)
                    np.bitwise_xor.at(toggle, (due.output, due.k), due.toggle)
                if hit is not None:
                    at = products(hit.marks)
                    keep[at], toggle[at] = keep[at] & hit.keep, toggle[at] & hit.keep ^ hit.toggle
            is_under_the_column = stage == "accumulator" and self.spec.partial.bits
            for at in () if is_under_the_column else map(products, self._bypasses):
                keep[at], toggle[at] = -1, 0
            if stage in self.writes:
                is_unwritten = np.append(~self.writes[stage], False)
                keep[:, is_unwritten], toggle[:, is_unwritten] = -1, 0
            forced[stage] = Masks(keep, toggle)
        return _acting(forced)


def _acting(forced: dict[str, Masks]) -> dict[str, Masks]:
    return {stage: masks for stage, masks in forced.items() if masks.acts.any()}


def _classes(marks: Sequence[Array]) -> list[Array]:
    """The positions that anything marks, grouped by what marks them."""
    positions = np.flatnonzero(np.any(marks, axis=0))
    labels = np.zeros(len(positions), np.int64)
    for one in marks if len(marks) > 1 else ():
        labels = np.unique(2 * labels + one[positions], return_inverse=True)[1]
    return [positions[labels == label] for label in range(labels.max(initial=-1) + 1)]


def _check_count(products: float) -> None:
    if products > MAX_FLIPPED_PRODUCTS:
        raise OperandError(
            f"at this rate, flips in the PEs reach about {products:,.0f} products of one call, past the limit of "
            f"{MAX_FLIPPED_PRODUCTS:,}; the rate is for each bit in each cycle, so lower it"
        )
