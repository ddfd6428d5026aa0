"""A right operand that has been programmed into analog macros, and running left ones through it."""

import warnings
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat, largest_magnitude
from hwsim.arith.modes import Overflow
from hwsim.arith.threads import run_all
from hwsim.engine.analog.cells import program
from hwsim.engine.analog.periphery import code_tables, column_settings, macro_settings
from hwsim.engine.analog.placement import Placement
from hwsim.engine.backend import AdcCounts, Reads
from hwsim.engine.jobs import as_terms, check_depth, jobs
from hwsim.engine.summation import Totals
from hwsim.errors import HwsimWarning, OperandError
from hwsim.kernels import analog
from hwsim.kernels.conversion import COLUMN_FIELDS, Converter, Readings
from hwsim.kernels.layout import Job, Rows, Terms
from hwsim.kernels.registers import Register
from hwsim.reference.analog import Column, analog_dot
from hwsim.spec import Spec
from hwsim.spec.slicing import MOST_SUM, Digits

MAX_RECORDED_CODES = 1 << 29
_STRIP_BYTES = 256_000
_MOST_LOAD = 2


class Assignment(NamedTuple):
    """How a right operand comes to be on the macros."""

    layer: str
    on_reference: bool
    is_grouped: bool
    """Whether each of its G matrices has tiles of its own. Otherwise they take turns in the same ones."""


class AnalogSummation:
    def __init__(self, isa: str, spec: Spec, b: Array, slots: Array, where: Assignment) -> None:
        check_depth(b.shape[1])
        self.isa, self.spec, self.b, self.slots, self.on_reference = isa, spec, b, slots, where.on_reference
        self.b_most, slicing = largest_magnitude(b), spec.slicing
        check_digits(slicing.weights, b, "weights")
        placement = Placement(spec, where.layer, int(slots.max(initial=-1)) + 1, b.shape[2])
        self.groups, places = -(-placement.slots // slicing.active_rows), np.arange(len(b)) * where.is_grouped
        cells, compensation = program(placement, b, slots, places)
        self.macro, self.tables = macro_settings(spec), code_tables(spec)
        self.columns = column_settings(placement, places, self.groups, compensation)
        planes = [cells]
        if self.macro.load_scale and b.size:
            usual = (
                self.macro.load_scale
                * slicing.inputs.most
                / 2
                * np.abs(cells).mean()
                * min(slicing.active_rows, len(slots))
            )
            if usual > _MOST_LOAD:
                warnings.warn(
                    "macro.wire_resistance loads the columns past where its approximation holds", HwsimWarning, 2
                )
            nearness = 1 - slots % spec.array.rows / spec.array.rows
            planes += [np.abs(cells), np.rint(cells * (1 - nearness * nearness)[:, None]).astype(np.int16)]
        self._planes = planes if self.on_reference else []
        self._grid = None if self.on_reference or not b.size else self._packed(planes)

    @property
    def conversions(self) -> tuple[int, int, int]:
        """For each output: groups of active rows, passes and weight slices."""
        return self.groups, len(self.spec.slicing.inputs.digits), len(self.spec.slicing.weights.digits)

    def run(self, a: Rows, start: Array, finish: Array, map_overflows: bool, reads: Reads) -> Totals:
        """`reads.keys` is (G or 1, M)."""
        shape, (groups, passes, slices), slicing = (
            (len(a.batches), len(a.rows), self.b.shape[2]),
            self.conversions,
            self.spec.slicing,
        )
        check_digits(slicing.inputs, a.data, "inputs")
        reach = (
            groups
            * 2
            * MOST_SUM
            * np.prod([sum(abs(d.weight) for d in cut.digits) for cut in slicing[:2]], dtype=float)
        )
        if min(reach, self._adc_reach()) + largest_magnitude(start) + largest_magnitude(finish) >= 2**62:
            raise OperandError("an analog array's sums, with c and the bias, must stay below 2**62")
        count = int(np.prod(shape)) * groups * passes * slices
        if reads.records and count > MAX_RECORDED_CODES:
            raise OperandError(
                f"these are {count:,} ADC codes, past the limit of {MAX_RECORDED_CODES:,}; take fewer samples"
            )
        codes = np.zeros((groups * passes * slices * reads.records, *shape), np.int32)
        run = self._run_reference if self._grid is None else self._run_kernel
        registers, counts, (overflows, bits, clipped, unmeasured) = run(
            a, start, finish, map_overflows, reads.keys, codes, shape
        )
        adc = AdcCounts(count, clipped, unmeasured, codes if reads.records else None)
        return Totals(
            registers,
            {"product": 0, "partial": 0, "accumulator": overflows},
            bits,
            counts if map_overflows else None,
            adc,
        )

    def _adc_reach(self) -> float:
        """A bound on a sum of values, which an ideal ADC does not give."""
        if self.spec.adc.level_count is None:
            return np.inf
        level = max(max(-adc.low_edge, adc.high_edge) for adc in self.macro.adcs) * max(self._most_compensation, 1)
        weights = np.prod([sum(abs(d.weight) for d in cut.digits) for cut in self.spec.slicing[:2]], dtype=float)
        return float(self.groups * (level * weights + 2**48))

    @cached_property
    def _most_compensation(self) -> float:
        return float(self.columns.value_step.max(initial=1))

    def _packed(self, planes: list[Array]) -> analog.Grid:
        wide, active, (count, _, cols) = (
            analog.tile_shapes(self.isa)[0].cols,
            self.spec.slicing.active_rows,
            self.b.shape,
        )
        group, row = np.divmod(self.slots, active)
        used = np.zeros(self.groups, np.int64)
        np.maximum.at(used, group, row // 2 + 1)
        starts, panels = np.concatenate([[0], np.cumsum(used)]), -(-cols // wide)
        places, slices = 2 * starts[group] + row, len(planes[0])
        cells = aligned(count * panels * len(planes) * slices * int(starts[-1]) * wide, np.int32)
        halves = cells.view(np.int16).reshape(count, panels, len(planes), slices, -1, wide, 2)
        for number, plane in enumerate(planes):
            for digit, weights in enumerate(plane):
                padded = np.zeros((count, 2 * starts[-1], panels * wide), np.int16)
                padded[:, places, :cols] = weights
                halves[:, :, number, digit] = padded.reshape(count, -1, 2, panels, wide).transpose(0, 3, 1, 4, 2)
        return analog.Grid(flat(cells), len(planes), flat(starts), flat(places))

    @cached_property
    def _converter(self) -> Converter:
        own, macro, wide = self.columns, self.macro, analog.tile_shapes(self.isa)[0].cols
        count, groups, slices, cols = own.gain.shape
        fields = np.zeros((COLUMN_FIELDS, count, groups, slices, -(-cols // wide) * wide), np.int32)
        table_at = own.table_number * np.prod(self.tables.shape[1:])
        for field, x in zip(fields, (*(x.view(np.int32) for x in own[:-1]), table_at, -1), strict=True):
            field[..., :cols] = x
        return Converter(
            flat(fields.reshape(*fields.shape[:-1], -1, wide).transpose(1, 4, 2, 3, 0, 5)),
            _floats(macro.adcs),
            self.spec.slicing.fraction_bits,
            (self.spec.adc.level_count or 1) - 1,
            macro.load_scale,
            macro.cell_variance,
            int(own.bow.any() or own.bend.any()),
            int(own.sigma.any() or macro.cell_variance > 0),
            _floats(macro.thresholds),
            _floats(macro.values),
            _floats(macro.table_edges),
            flat(self.tables),
            _floats(macro.measured),
        )

    def _run_kernel(
        self, a: Rows, start: Array, finish: Array, maps: bool, keys: Array, codes: Array, shape: tuple[int, ...]
    ) -> tuple[Array, Array, tuple[int, ...]]:
        shapes, grid, (groups, passes, slices), slicing = (
            analog.tile_shapes(self.isa),
            self._grid,
            self.conversions,
            self.spec.slicing,
        )
        assert grid is not None
        tall, size, length = shapes[0].rows, shapes[0].rows * shapes[0].cols, 2 * int(grid.group_pairs[-1])
        strip_rows = -(-min(max(_STRIP_BYTES // (2 * length * passes), 1), 64, max(shape[1], 1)) // tall) * tall
        level, converter, a = (
            self.spec.accumulator,
            self._converter,
            a._replace(data=flat(a.data, np.int16 if a.data.itemsize <= 2 else np.int64)),
        )
        register = Register(0, 0, level.bits, int(level.overflow is Overflow.WRAP))
        out, counts = (
            Terms(aligned(int(np.prod(shape)) * n, np.int64), shape[1] * shape[2], shape[2]) for n in (1, maps)
        )
        read_keys = Terms(flat(keys), shape[1] * (len(keys) > 1), 1)
        ends, cuts = [as_terms(x, shape, np.dtype(np.int64)) for x in (start, finish)], [*map(_cut, slicing[:2])]

        def work(job: Job) -> tuple[int, int, int, int]:
            pairs = aligned((1 + (grid.planes > 1)) * passes * strip_rows * length // 2, np.int32)
            pairs[:] = 0
            by_group = np.zeros(strip_rows * groups * passes, np.float32), np.zeros(strip_rows * groups, np.int64)
            strip = analog.Strip(
                pairs, pairs.view(np.int16), np.zeros(length, np.int32), *by_group, aligned(4 * size, np.int64)
            )
            by_row = np.zeros(tall, np.int32), np.zeros(tall, np.float32), np.zeros(tall, np.int32)
            scratch = Readings(aligned(3 * size, np.int32), *by_row, aligned(size, np.float32), aligned(size, np.int32))
            return analog.accumulate(
                *shapes,
                job,
                a,
                read_keys,
                cuts[0],
                cuts[1],
                grid,
                converter,
                ends[0],
                ends[1],
                register,
                out,
                counts,
                codes.reshape(-1),
                strip,
                scratch,
            )

        cost = (length * grid.planes + 64 * groups) * passes * slices
        outcomes = np.array(run_all(work, jobs(shape, cost, shapes[0])), np.int64).reshape(-1, 4)
        overflows, _, clipped, unmeasured = outcomes.sum(0).tolist()
        found = overflows, 1 + int(outcomes[:, 1].max(initial=0)), clipped, unmeasured
        return out.data.reshape(shape), counts.data.reshape(shape if maps else 0), found

    def _run_reference(
        self, a: Rows, start: Array, finish: Array, maps: bool, keys: Array, codes: Array, shape: tuple[int, ...]
    ) -> tuple[Array, Array, tuple[int, ...]]:
        members = [np.flatnonzero(self.slots // self.spec.slicing.active_rows == group) for group in range(self.groups)]
        starts, finishes, keys = (
            np.broadcast_to(start, shape),
            np.broadcast_to(finish, shape),
            np.broadcast_to(keys, shape[:2]),
        )
        dots, tables = [], self.tables.tolist()

        def column(g: int, group: int, digit: int, n: int) -> Column:
            cells, far = (plane[digit, g, members[group], n].tolist() for plane in (self._planes[0], self._planes[-1]))
            *settings, table = (x[g, group, digit, n].item() for x in self.columns)
            return Column(cells, far, *settings, tables[table] if tables else ())  # type: ignore[call-arg]

        for g, m, n in np.ndindex(shape):
            inputs = [a.data[a.batches[g] + a.rows[m] + a.ks[ks]].tolist() for ks in members]
            columns = [
                [column(g, group, digit, n) for digit in range(self.conversions[2])] for group in range(self.groups)
            ]
            dots.append(
                analog_dot(
                    self.spec,
                    self.macro,
                    inputs,
                    columns,
                    int(keys[g, m]),
                    int(starts[g, m, n]),
                    int(finishes[g, m, n]),
                )
            )
            codes[:, g, m, n] = dots[-1].codes[: len(codes)]
        registers, counts = (np.array([dot[i] for dot in dots], np.int64).reshape(shape) for i in (0, 1))
        bits = max((dot.bits_needed for dot in dots), default=1)
        return (
            registers,
            counts,
            (int(counts.sum()), bits, sum(dot.clipped for dot in dots), sum(dot.unmeasured for dot in dots)),
        )


def _floats(numbers: object) -> Array:
    return flat(np.array(numbers), np.float32)


def _cut(digits: Digits) -> analog.Cut:
    rows = [(digit.shift, (1 << digit.bits) - 1, digit.weight < 0) for digit in digits.digits]
    return analog.Cut(flat(np.array(rows, np.int64)), int(digits.has_signs), digits.constant, digits.halvings)


def check_digits(cut: Digits, x: Array, side: str) -> None:
    """Only a zero point can take an operand out of the range that its digits were laid out for."""
    low, high = cut.range
    if x.size and not low <= int(x.min()) <= int(x.max()) <= high:
        raise OperandError(f"the {side} less their zero points leave {low} to {high}; set {side}.symmetric: false")
