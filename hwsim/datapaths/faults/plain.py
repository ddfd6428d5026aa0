"""The quick way to the outputs that faults reach, where exact integer products go into one accumulator."""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat, largest_magnitude
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.modes import Overflow
from hwsim.arith.registers import FixedRegister, limited, magnitude
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import over_rows
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import across, any_negative, fill, height, load, merged, saturating_sum, store, width
from hwsim.arith.vector_dots import add_dots, down_pairs, pair_dot, seldom
from hwsim.datapaths.faults.hits import Part
from hwsim.datapaths.integer.operands import LaidOutCall
from hwsim.datapaths.interface import Masks
from hwsim.datapaths.jobs import as_panels
from hwsim.datapaths.plan import Plan
from hwsim.formats import IntegerFormat
from hwsim.reference.faults import LOAD
from hwsim.spec import Spec
from hwsim.spec.fault_sites import holder_of
from hwsim.spec.faults import Site
from hwsim.spec.sections import BiasPosition, ZeroPoints

_ROWS, _LANE_BITS, _MOST_OPERAND_BITS = 8, 32, 15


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
    shape: Shape, first: int, end: int, data: Array, corners: Array, steps: Steps, register: FixedRegister, sums: Array
) -> None:
    """Add to rows `first` to `end` of `sums`, which is (G′, M′, N′). Their inputs start at `corners` in `data`."""
    _, rows, cols = sums.shape
    tall, wide, count, out = height(shape), width(shape), len(steps.offsets), sums.reshape(sums.size)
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
            held = load(shape, out, row * cols + col, cols, taken, cols - col)
            for run in range(len(steps.ends)):
                keep, toggle = steps.masks[4 * run], steps.masks[4 * run + 1]
                last = steps.ends[run] - (keep != -1 or toggle != 0)
                if seldom(any_negative(fill(merged(held), steps.room) - merged(magnitude(held)))):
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
            store(held, out, row * cols + col, cols, taken, cols - col)
        row += taken


_CHECK = SelfCheck("faults in integer datapaths", accumulate)


def takes(spec: Spec) -> bool:
    formats = spec.inputs.number_format, spec.weights.number_format
    has_stages = spec.product.multiplier or spec.product.bits or spec.partial.bits or spec.tree.size > 1 or spec.pe.name
    return (
        spec.is_integer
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
        self.part, self.spec, self.slots = part, spec, work.weights.slots
        batches = np.arange(work.gather.gemm.count) if work.weights.side_by_side else work.a.batches
        self.corners = flat(batches[g][:, None] + work.a.rows[m])
        self.masks = {stage: Masks(x.keep[0], x.toggle[0]) for stage, x in forced.items()}
        depth = next(iter(forced.values())).keep.shape[1] - 1
        self.offsets, self.b = np.zeros(depth, np.int64), np.zeros((len(g), depth, n.shape[1]), np.int16)
        self.offsets[self.slots] = work.a.ks
        self.b[:, self.slots] = work.weights.turned(work.weights.b).swapaxes(1, 2)[g[:, None], n].swapaxes(1, 2)
        self._steps: dict[int, Steps] = {}

    def sums(self, isa: str, work: LaidOutCall, clean: Array) -> Array | None:
        """Its accumulators, from all the sound ones as (G, M, N). None if it cannot work them out."""
        if "inputs" in self.masks:
            return self._with_faulty_inputs(isa, work, clean)
        bits = self.spec.accumulator.bits
        first = np.broadcast_to(work.weights.turned(work.first), clean.shape)[self.part.at].astype(np.int64)
        if self.spec.accumulator.overflow is Overflow.WRAP:
            first = first << 64 - bits >> 64 - bits
        first = np.clip(first, -(1 << bits - 1), (1 << bits - 1) - 1)
        if (masks := self.masks.get("accumulator")) is not None:
            first = first & masks.keep[LOAD] ^ masks.toggle[LOAD]
        return self._launch(isa, work.a.data, first.astype(np.int32), bits)

    def _with_faulty_inputs(self, isa: str, work: LaidOutCall, clean: Array) -> Array | None:
        """Where no sum can overflow, faults in input registers add the product of the inputs' errors."""
        masks, holder = self.masks["inputs"], holder_of(self.spec, Site.INPUT)
        kinds = {*zip(masks.keep[masks.acts].tolist(), masks.toggle[masks.acts].tolist(), strict=True)}
        most = largest_magnitude(work.first) + (work.weights.heaviest_column << holder.bits)
        if len(self.masks) > 1 or len(kinds) > 1 or most >= 1 << self.spec.accumulator.bits - 1:
            return None
        [(keep, toggle)], data = kinds, work.a.data
        return self._launch(
            isa, (data & keep ^ toggle) - data, taken(clean, self.part).astype(np.int32, order="C"), _LANE_BITS
        )

    def _launch(self, isa: str, data: Array, first: Array, bits: int) -> Array:
        register = FixedRegister(0, 0, bits, int(self.spec.accumulator.overflow is Overflow.WRAP))
        padded = aligned(len(data) + 2, np.int16)  # A lone last input is read with a neighbour.
        padded[:-2], padded[-2:] = data, 0

        def launch(isa: str) -> Array:
            shape, sums = Shape(isa, _LANE_BITS, _ROWS, 1), np.array(first, order="C")
            steps = self._steps.get(shape.cols) or self._steps.setdefault(shape.cols, self._in_steps(shape.cols, bits))
            given = flat(padded), self.corners, steps, register, sums
            cost = len(steps.offsets) * -(-sums.shape[2] // shape.cols)
            over_rows(lambda i, j: accumulate(shape, i, j, *given), len(self.corners), cost)
            return sums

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
        pairs = np.zeros((len(b), step[-1] + 1, b.shape[2], 2), np.int16)
        pairs[:, step, :, is_second.astype(int)] = b.swapaxes(0, 1)
        ends = np.flatnonzero(is_end)
        heaviest = int(np.add.reduceat(np.abs(b, dtype=np.int64), np.append(0, ends[:-1] + 1), 1).max())
        room = (1 << bits - 1) - 1 - (heaviest << holder_of(self.spec, Site.INPUT).bits)
        masks = np.stack([x[ends] for x in (*product, *total)], 1)
        panels = as_panels(pairs.view(np.int32)[..., 0], cols, np.int32)
        return Steps(
            flat(offsets[~is_second]), int(offsets.max()), panels, flat(step[ends] + 1), flat(masks), max(room, -1)
        )


def _index(sums: Array, part: Part) -> tuple[Array | slice, ...]:
    """Slices are far quicker than index arrays, and one index array quicker than three."""
    if len(part.m) > 1 or len(part.n) > 1:
        return part.at
    spans = [slice(x[0], x[-1] + 1) if x[-1] - x[0] + 1 == len(x) else x for x in (part.g, part.m[0], part.n[0])]
    return tuple(spans) if sum(isinstance(x, np.ndarray) for x in spans) <= 1 else part.at


def taken(sums: Array, part: Part) -> Array:
    return np.asarray(sums[_index(sums, part)])


def put(sums: Array, part: Part, values: Array) -> None:
    sums[_index(sums, part)] = values
