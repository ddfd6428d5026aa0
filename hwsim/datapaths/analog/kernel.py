"""The analog array's kernel: what it accepts, and how programmed macros are packed for it."""

import math
from functools import partial
from typing import ClassVar

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat
from hwsim.arith.modes import Overflow
from hwsim.arith.registers import FixedRegister
from hwsim.arith.self_check import SelfCheck
from hwsim.arith.threads import run_all
from hwsim.arith.tile import Shape
from hwsim.datapaths.analog import accumulate
from hwsim.datapaths.analog.conversion import COLUMN_FIELDS, AdcSettings, Readings
from hwsim.datapaths.analog.macros import Macros, MacroSums, read_macros
from hwsim.datapaths.integer.kernels import ONE_REGISTER
from hwsim.datapaths.jobs import as_terms, jobs
from hwsim.datapaths.layout import Rows, Share, Terms
from hwsim.datapaths.plan import ANY, Call, Kernel, Plan
from hwsim.datapaths.result import Sums
from hwsim.spec.slicing import Digits

_STRIP_BYTES, _MOST_STRIP_ROWS = 256_000, 64
_CONVERSION_COST = 64
_FLOAT_LISTS = ("adcs", "thresholds", "values", "table_edges", "measured")
_CHECK = SelfCheck("analog arrays", accumulate.accumulate)


class MacroKernel(Kernel):
    implements: ClassVar = ONE_REGISTER | {
        "array.compute": ("analog",),
        "bias.position": ("last", "output"),
        "macro.mapping": ("offset", "twos_complement", "xnor"),
        "macro.signed_inputs": ("twos_complement",),
        "tree.size": ANY,
        "adc.range": ("calibrated", "fixed"),
        **{
            f"macro.{key}": ANY
            for key in ("count", "active_rows", "cell_bits", "dac_bits", "wire_resistance", "effects")
        },
        **{f"columns.{key}": ANY for key in ("gain", "offset", "bow", "bend")},
        **{f"columns.{key}_spread": ANY for key in ("gain", "offset", "inl")},
        **{f"reads.{key}": ANY for key in ("noise", "adc_noise", "cell_noise")},
        **{f"adc.{key}": ANY for key in ("bits", "levels", "low", "high", "thresholds", "values", "measured")},
        **{f"adc.{key}": ANY for key in ("table", "table_sums")},
    }

    def run(self, plan: Plan, call: Call) -> Sums | None:
        if not plan.weights.stored.size:
            return None
        return read_macros(plan, call, lambda macros: plan.kept(self, lambda: _PackedMacros(self.isa, macros)).run)


class _PackedMacros:
    def __init__(self, isa: str, macros: Macros) -> None:
        spec, self.isa, self.groups, self.wide = macros.spec, isa, macros.groups, accumulate.tile_shapes(isa)[0].cols
        self.passes, self.slices = spec.slicing.counts
        self.cuts = _cut(spec.slicing.inputs), _cut(spec.slicing.weights)
        self.grid, self.converter = _grid(macros, self.wide), _converter(macros, self.wide)
        self.register = FixedRegister(0, 0, spec.accumulator.bits, int(spec.accumulator.overflow is Overflow.WRAP))
        self.length = 2 * int(self.grid.group_pairs[-1])

    def run(self, a: Rows, keys: Array, start: Array, finish: Array, codes: Array, map_overflows: bool) -> MacroSums:
        readout, codes[...] = _CHECK(self.isa, partial(self._run, a, keys, start, finish, codes.shape, map_overflows))
        return readout

    def _run(
        self,
        a: Rows,
        keys: Array,
        start: Array,
        finish: Array,
        recorded: tuple[int, ...],
        map_overflows: bool,
        isa: str,
    ) -> tuple[MacroSums, Array]:
        shapes, codes = accumulate.tile_shapes(isa), np.zeros(recorded, np.int32)
        shape = count, rows, cols = recorded[1:]
        recut = partial(_narrowed, count=count, cols=cols, wide=self.wide, narrow=shapes[0].cols)
        out, counts = (Terms(aligned(math.prod(shape) * n, np.int64), rows * cols, cols) for n in (1, map_overflows))
        # One type for all inputs spares a second compilation.
        operands = (
            a._replace(data=flat(a.data, np.int32)),
            Terms(flat(keys), rows * (len(keys) > 1), 1),
            *self.cuts,
            self.grid._replace(cells=recut(self.grid.cells)),
            self.converter._replace(columns=recut(self.converter.columns)),
        )
        first, last = (as_terms(x, shape, np.dtype(np.int64)) for x in (start, finish))
        registers = first, last, self.register, out, counts, codes.reshape(-1)

        def work(job: Share) -> tuple[int, int, int, int]:
            arguments = (*shapes, job, *operands, *registers, *self._scratch(shapes[0], rows))
            return accumulate.accumulate(*arguments)

        cost = (self.length * self.grid.planes + _CONVERSION_COST * self.groups) * self.passes * self.slices
        outcomes = np.array(run_all(work, jobs(shape, cost, shapes[0])), np.int64).reshape(-1, 4)
        overflows, _, clipped, unmeasured = outcomes.sum(0).tolist()
        bits, by_output = 1 + int(outcomes[:, 1].max(initial=0)), counts.data.reshape(shape) if map_overflows else None
        return MacroSums(out.data.reshape(shape), by_output, overflows, bits, clipped, unmeasured), codes

    def _scratch(self, tile: Shape, most_rows: int) -> tuple[accumulate.DigitStrip, Readings]:
        tall, size = tile.rows, tile.rows * tile.cols
        rows = min(max(_STRIP_BYTES // (2 * self.length * self.passes), 1), _MOST_STRIP_ROWS, most_rows)
        rows += -rows % tall
        pairs = aligned(min(self.grid.planes, 2) * self.passes * rows * self.length // 2, np.int32)
        pairs[:] = 0
        line, registers = np.zeros(self.length, np.int32), aligned(4 * size, np.int64)
        energies, sums = np.zeros(rows * self.groups * self.passes, np.float32), np.zeros(rows * self.groups, np.int64)
        by_row = np.zeros(tall, np.int32), np.zeros(tall, np.float32), np.zeros(tall, np.int32)
        readings = Readings(aligned(3 * size, np.int32), *by_row, aligned(size, np.float32), aligned(size, np.int32))
        return accumulate.DigitStrip(pairs, pairs.view(np.int16), line, energies, sums, registers), readings


def _narrowed(panels: Array, count: int, cols: int, wide: int, narrow: int) -> Array:
    """Panels of `wide` columns, cut into those that a narrower tile takes."""
    if narrow == wide:
        return panels
    pieces = panels.reshape(count, -(-cols // wide), -1, wide // narrow, narrow).swapaxes(2, 3)
    return flat(pieces.reshape(count, -1, *pieces.shape[3:])[:, : -(-cols // narrow)])


def _cut(digits: Digits) -> accumulate.Cut:
    rows = [(digit.shift, (1 << digit.bits) - 1, digit.weight < 0) for digit in digits.digits]
    return accumulate.Cut(flat(np.array(rows, np.int64)), int(digits.has_signs), digits.constant, digits.halvings)


def _grid(macros: Macros, wide: int) -> accumulate.CellGrid:
    """Each group of active rows begins a pair, and ends with its last row that is used."""
    planes, (slices, count, _, cols) = macros.planes, macros.planes[0].shape
    (group, row), used = np.divmod(macros.slots, macros.spec.slicing.active_rows), np.zeros(macros.groups, np.int64)
    np.maximum.at(used, group, row // 2 + 1)
    starts, panels = np.concatenate([[0], np.cumsum(used)]), -(-cols // wide)
    places = 2 * starts[group] + row
    cells = aligned(count * panels * len(planes) * slices * int(starts[-1]) * wide, np.int32)
    halves = cells.view(np.int16).reshape(count, panels, len(planes), slices, -1, wide, 2)
    padded = np.zeros((count, 2 * starts[-1], panels * wide), np.int16)
    for plane, digit in np.ndindex(len(planes), slices):
        padded[:, places, :cols] = planes[plane][digit]
        halves[:, :, plane, digit] = padded.reshape(count, -1, 2, panels, wide).transpose(0, 3, 1, 4, 2)
    return accumulate.CellGrid(flat(cells), len(planes), flat(starts), flat(places))


def _converter(macros: Macros, wide: int) -> AdcSettings:
    own, shared, (*outer, cols) = macros.columns, macros.shared, macros.columns.gain.shape
    fields = np.zeros((COLUMN_FIELDS, *outer, cols + -cols % wide), np.int32)
    table_at = own.table_number * math.prod(macros.tables.shape[1:])
    for field, x in zip(fields, (*(x.view(np.int32) for x in own[:-1]), table_at, -1), strict=True):
        field[..., :cols] = x
    has_cell_noise = any(adc.cell_variance for adc in shared.adcs)
    return AdcSettings(
        columns=flat(fields.reshape(COLUMN_FIELDS, *outer, -1, wide).transpose(1, 4, 2, 3, 0, 5)),
        fraction_bits=macros.spec.slicing.fraction_bits,
        top_code=(macros.spec.adc.level_count or 1) - 1,
        has_ir_drop=int(len(macros.planes) > 1),
        has_cell_noise=int(has_cell_noise),
        is_bent=int(own.bow.any() or own.bend.any()),
        is_noisy=int(own.sigma.any() or has_cell_noise),
        table=flat(macros.tables),
        **{name: flat(np.array(getattr(shared, name)), np.float32) for name in _FLOAT_LISTS},
    )
