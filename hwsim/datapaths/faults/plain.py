"""The quick way to the outputs that faults reach, where exact integer products go into one accumulator."""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array, with_axes
from hwsim.arith.buffers import flat, largest_magnitude
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.modes import Overflow
from hwsim.arith.registers import FixedRegister, limited, magnitude
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import over_rows
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import across, any_negative, fill, height, merged, saturating_sum, width
from hwsim.arith.vector_dots import add_dots, down_pairs, pair_dot, seldom
from hwsim.datapaths.faults.hits import Part
from hwsim.datapaths.integer.operands import LaidOutCall
from hwsim.datapaths.interface import Datapath, Masks
from hwsim.datapaths.jobs import as_panels, as_terms, new_outputs
from hwsim.datapaths.layout import Terms, TileCorner, load_terms, store_terms
from hwsim.datapaths.plan import Plan
from hwsim.formats import IntegerFormat
from hwsim.reference.faults import LOAD
from hwsim.spec.fault_sites import holder_of
from hwsim.spec.faults import Site
from hwsim.spec.sections import BiasPosition, ZeroPoints

_ROWS, _LANE_BITS, _MOST_OPERAND_BITS = 8, 32, 15
_NO_LIMIT = 1 << 62


class Corners(NamedTuple):
    """Row i of all the products has its inputs at data[corners[i] + an offset]."""

    data: Array
    corners: Array
    rows: int


class Steps(NamedTuple):
    """A step takes two inputs that are neighbours in memory, or one. Faults act where a run of steps ends."""

    offsets: Array
    furthest: int
    weights: Array
    """For each product, panel of columns and step, the two weights in the halves of an int32."""
    ends: Array
    masks: Array
    """For each run: keep and toggle of its last product, which is then its last step's only one, and of the sum."""
    room: int
    """No run can overflow an accumulator whose magnitude is at most this."""


@inlined
def _added(held: Tile, x: Tile, register: FixedRegister) -> Tile:
    return limited(held + x if register.wraps else saturating_sum(held, x), register)


@kernel
def accumulate(
    shape: Shape, first: int, end: int, a: Corners, steps: Steps, register: FixedRegister, start: Terms, out: Terms
) -> None:
    """Work out the rows from `first` to `end`, counted through all products."""
    (data, corners, rows), cols = a, out.row_stride
    tall, wide, count = height(shape), width(shape), len(steps.offsets)
    reach = len(data) - 2 - steps.furthest
    row = first
    while row < end:
        # A tile takes the next rows that lie equally far apart, and reads on past them.
        stride = corners[row + 1] - corners[row] if row + 1 < end else 0
        stride = stride if 0 <= corners[row] + (tall - 1) * stride <= reach else 0
        taken = 1
        while taken < min(tall, end - row, rows - row % rows) and corners[row + taken] == corners[row] + taken * stride:
            taken += 1
        for col in range(0, cols, wide):
            b_at, step = (row // rows * -(-cols // wide) * wide + col) * count, 0
            place = TileCorner(row // rows, row % rows, col, taken, cols - col)
            held = load_terms(shape, start, place)
            for run in range(len(steps.ends)):
                keep, toggle = steps.masks[4 * run], steps.masks[4 * run + 1]
                last = steps.ends[run] - (keep != -1 or toggle != 0)
                if steps.room != _NO_LIMIT and seldom(
                    any_negative(fill(merged(held), steps.room) - merged(magnitude(held)))
                ):
                    for one in range(step, last):
                        x = down_pairs(shape, data, corners[row] + steps.offsets[one], stride)
                        y = across(shape, steps.weights, b_at + one * wide)
                        held = _added(
                            _added(held, pair_dot(x, y & 0xFFFF), register), pair_dot(x, y & -0x10000), register
                        )
                else:
                    for one in range(step, last):
                        x = down_pairs(shape, data, corners[row] + steps.offsets[one], stride)
                        held = add_dots(held, x, across(shape, steps.weights, b_at + one * wide))
                step = steps.ends[run]
                if last < step:
                    x = down_pairs(shape, data, corners[row] + steps.offsets[last], stride)
                    product = pair_dot(x, across(shape, steps.weights, b_at + last * wide))
                    held = _added(held, product & keep ^ toggle, register)
                held = held & steps.masks[4 * run + 2] ^ steps.masks[4 * run + 3]
            store_terms(held, out, place)
        row += taken


_CHECK = SelfCheck("faults in integer datapaths", accumulate)


def takes(datapath: Datapath) -> bool:
    spec = datapath.spec
    formats = spec.inputs.number_format, spec.weights.number_format
    has_stages = spec.product.multiplier or spec.product.bits or spec.partial.bits or spec.tree.size > 1 or spec.pe.name
    return (
        datapath.dtype == np.int64
        and not has_stages
        and all(isinstance(fmt, IntegerFormat) and fmt.bits <= _MOST_OPERAND_BITS for fmt in formats)
        and len(set(spec.fraction_bits[:4])) == 1
        and spec.accumulator.bits <= _LANE_BITS
        and spec.zero_points is not ZeroPoints.SUBTRACT
        and spec.bias.position is not BiasPosition.LAST
    )


class PlainPart:
    """A part whose outputs are all hit alike, prepared for every call of its size."""

    def __init__(self, plan: Plan, work: LaidOutCall, part: Part) -> None:
        spec, (g, m, n, forced) = plan.datapath.spec, part
        self.spec, self.slots, chosen = spec, work.weights.slots, n[0]
        if "inputs" in forced and 4 * len(chosen) > work.gather.gemm.n:  # Whole rows are quicker to put in place.
            n = np.arange(work.gather.gemm.n)[None]
        self.part = part._replace(n=n)
        batches = np.arange(work.gather.gemm.count) if work.weights.side_by_side else work.a.batches
        self.corners = flat(batches[g][:, None] + work.a.rows[m])
        self.masks = {stage: Masks(x.keep[0], x.toggle[0]) for stage, x in forced.items()}
        depth = next(iter(forced.values())).keep.shape[1] - 1
        self.offsets, self.b = np.zeros(depth, np.int64), np.zeros((len(g), depth, n.shape[1]), np.int16)
        self.offsets[self.slots] = work.a.ks
        self.b[:, self.slots] = work.weights.turned(work.weights.b).swapaxes(1, 2)[g[:, None], n].swapaxes(1, 2)
        self.b[..., ~np.isin(n[0], chosen)] = 0
        input_bits, weight_bits = (holder_of(spec, site).bits for site in (Site.INPUT, Site.WEIGHT))
        changes = (
            _reach(~x.keep | x.toggle, spec.accumulator.bits)
            for stage, x in self.masks.items()
            if stage in ("product", "accumulator")
        )
        self._growth = (depth << input_bits + weight_bits) + sum(int(x.sum()) for x in changes)
        """No sum, faulty or not, moves further than this."""
        self._steps: dict[int, Steps] = {}

    def sums(self, isa: str, work: LaidOutCall, clean: Array) -> Array | None:
        """Its accumulators, from all the sound ones as (G, M, N). None if it cannot work them out."""
        if "inputs" in self.masks:
            return self._with_faulty_inputs(isa, work, clean)
        bits = self.spec.accumulator.bits
        first = with_axes(work.weights.turned(work.first), 3)
        first = first[
            tuple(x if n > 1 else np.zeros((1, 1, 1), int) for x, n in zip(self.part.at, first.shape, strict=True))
        ].astype(np.int64)
        if self.spec.accumulator.overflow is Overflow.WRAP:
            first = first << 64 - bits >> 64 - bits
        first = np.clip(first, -(1 << bits - 1), (1 << bits - 1) - 1)
        if (masks := self.masks.get("accumulator")) is not None:
            first = first & masks.keep[LOAD] ^ masks.toggle[LOAD]
        return self._launch(isa, work.a.data, first, bits, largest_magnitude(first) + self._growth < 1 << bits - 1)

    def _with_faulty_inputs(self, isa: str, work: LaidOutCall, clean: Array) -> Array | None:
        """Where no sum can overflow, faults in input registers add the product of the inputs' errors."""
        masks, holder = self.masks["inputs"], holder_of(self.spec, Site.INPUT)
        kinds = {*zip(masks.keep[masks.acts].tolist(), masks.toggle[masks.acts].tolist(), strict=True)}
        most = largest_magnitude(work.first) + (work.weights.heaviest_column << holder.bits)
        if len(self.masks) > 1 or len(kinds) > 1 or most >= 1 << self.spec.accumulator.bits - 1:
            return None
        [(keep, toggle)], data = kinds, work.a.data
        errors = data & keep
        errors ^= toggle
        errors -= data
        return self._launch(isa, errors, taken(clean, self.part), _LANE_BITS, True)

    def _launch(self, isa: str, data: Array, first: Array, bits: int, cannot_overflow: bool) -> Array:
        register = FixedRegister(0, 0, bits, int(self.spec.accumulator.overflow is Overflow.WRAP))
        sizes = len(self.part.g), self.part.m.shape[1], self.part.n.shape[1]
        # A lone input is read with a neighbour, which a product of one term may lack.
        a = Corners(flat(data if self.offsets.any() else np.append(data, np.int16(0))), self.corners, sizes[1])
        start = as_terms(first, sizes, np.dtype(np.int32))

        def launch(isa: str) -> Array:
            shape, out = Shape(isa, _LANE_BITS, _ROWS, 1), new_outputs(sizes, np.dtype(np.int32))
            steps = self._steps.get(shape.cols) or self._steps.setdefault(shape.cols, self._in_steps(shape.cols, bits))
            steps = steps._replace(room=_NO_LIMIT) if cannot_overflow else steps
            cost = len(steps.offsets) * -(-sizes[2] // shape.cols)
            over_rows(lambda i, j: accumulate(shape, i, j, a, steps, register, start, out), len(self.corners), cost)
            return out.data.reshape(sizes)

        return _CHECK(isa, launch)

    def _in_steps(self, cols: int, bits: int) -> Steps:
        b, offsets, idle = self.b, self.offsets, Masks(*(x[0] for x in Masks.idle(len(self.offsets) + 1)))
        product, total = (
            Masks(*(x[:LOAD] for x in self.masks.get(stage, idle))) for stage in ("product", "accumulator")
        )
        if (masks := self.masks.get("weights")) is not None:  # An idle multiplier's input is 0, whatever its weight.
            b = np.zeros_like(b)
            b[:, self.slots] = (self.b & masks.keep[:LOAD, None] ^ masks.toggle[:LOAD, None])[:, self.slots]
        if "inputs" in self.masks:
            ks = np.flatnonzero(self.masks["inputs"].acts)
            b, offsets, product, total = b[:, ks], offsets[ks], *(Masks(*(x[ks] for x in y)) for y in (product, total))
        is_end, is_alone = product.acts | total.acts, product.acts
        is_end[-1] = True
        joins_the_last = np.append(False, (np.diff(offsets) == 1) & ~is_end[:-1] & ~is_alone[1:])
        since_a_start = np.arange(len(offsets)) - np.maximum.accumulate(
            np.where(joins_the_last, 0, np.arange(len(offsets)))
        )
        is_second = since_a_start % 2 == 1
        step = np.cumsum(~is_second) - 1
        # The last input in memory has a neighbour only before it.
        is_shifted = ~is_second & (offsets == self.offsets.max()) & (offsets > 0)
        starts = (offsets - is_shifted)[~is_second]
        pairs = np.zeros((len(b), step[-1] + 1, b.shape[2], 2), np.int16)
        pairs[:, step, :, (is_second | is_shifted).astype(int)] = b.swapaxes(0, 1)
        ends = np.flatnonzero(is_end)
        heaviest = int(np.add.reduceat(np.abs(b, dtype=np.int64), np.append(0, ends[:-1] + 1), 1).max())
        room = (1 << bits - 1) - 1 - (heaviest << holder_of(self.spec, Site.INPUT).bits)
        by_run = np.stack([x[ends] for x in (*product, *total)], 1)
        panels = as_panels(pairs.view(np.int32)[..., 0], cols, np.int32)
        return Steps(flat(starts), int(starts.max()), panels, flat(step[ends] + 1), flat(by_run), max(room, -1))


def _reach(touched: Array, bits: int) -> Array:
    """The most that a change of these bits can move a number. The sign bit makes a mask negative."""
    return np.where(touched < 0, 1 << bits, touched)


def _index(sums: Array, part: Part) -> tuple[Array | slice, ...]:
    """Slices are far quicker than index arrays, and one index array quicker than three."""
    if len(part.m) > 1 or len(part.n) > 1:
        return part.at
    spans: list[Array | slice] = []
    for x in (part.g, part.m[0], part.n[0]):
        step = x[1] - x[0] if len(x) > 1 else 1
        spans.append(slice(x[0], x[-1] + 1, step) if (np.diff(x) == step).all() else x)
    return tuple(spans) if sum(isinstance(x, np.ndarray) for x in spans) <= 1 else part.at


def taken(sums: Array, part: Part) -> Array:
    return np.asarray(sums[_index(sums, part)])


def put(sums: Array, part: Part, values: Array) -> None:
    sums[_index(sums, part)] = values
