"""Analog settings that contradict each other, or that cannot be simulated exactly."""

from collections.abc import Iterator

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.formats.spans import span_of
from hwsim.spec import stages
from hwsim.spec.analog import IDEAL, MAX_ADC_BITS, AdcRange, Compute, WeightMapping
from hwsim.spec.arrays import array_of
from hwsim.spec.sections import LayerSettings
from hwsim.spec.slicing import MOST_CELL, Slicing, slicing_of

MAX_OPERAND_BITS, MAX_ROWS = 17, 1 << 14
_LEAST_CELL_STEPS = 256
_RRAM_DAY = 86_400


def analog_refusals(spec: LayerSettings) -> Iterator[str]:
    """The first one counts; later checks rely on the earlier ones."""
    if not stages.is_integer(spec) or any(
        span_of(x.number_format).most >> MAX_OPERAND_BITS - 1 for x in (spec.inputs, spec.weights)
    ):
        yield "an analog array takes operands of up to 16 bits in fixed point, with no scale along k and no float stage"
    if (
        spec.product.multiplier
        or spec.product.bits
        or spec.partial.bits
        or len(set(stages.fraction_bits(spec)[:4])) > 1
    ):
        yield "an analog array has no product or partial register, and its accumulator keeps the products' last place"
    macro, rows = spec.macro, spec.array.rows
    if max(rows, spec.array.cols) > MAX_ROWS:
        yield f"an analog array has at most {MAX_ROWS:,} rows and columns"
    if rows % (macro.active_rows or rows):
        yield f"macro.active_rows: {macro.active_rows} does not divide array.rows, {rows}"
    if macro.mapping is WeightMapping.XNOR and (macro.cell_bits or 1) > 1:
        yield "macro.cell_bits: an XNOR cell holds one bit"
    slicing = slicing_of(spec)
    if not slicing.outputs_per_macro:
        yield f"array.cols: a weight needs {len(slicing.weights.digits)} columns, and there are {spec.array.cols}"
    if (
        slicing.inputs.most > MOST_CELL
        or slicing.fraction_bits < 0
        or (has_cell_effects(spec) and slicing.weights.most << slicing.fraction_bits < _LEAST_CELL_STEPS)
    ):
        yield "a column's sums are too wide to simulate; lower macro.dac_bits, macro.cell_bits or macro.active_rows"
    yield from (f"cells.{reason}" for reason in _of_the_cells(spec, slicing))
    yield from (f"adc.{reason}" for reason in _of_the_adc(spec, slicing))
    for key in ("columns.gain", "columns.offset", "columns.bow", "columns.bend", "reads.noise"):
        section, name = key.split(".")
        yield from _misshapen(
            spec, key, array_of(getattr(getattr(spec, section), name)).shape, [(), (spec.array.cols,)]
        )


def has_cell_effects(spec: LayerSettings) -> bool:
    cells = spec.cells
    amounts = (
        cells.programming_error,
        cells.mismatch,
        cells.stuck_low,
        cells.stuck_high,
        cells.drift,
        cells.flicker_noise,
    )
    return spec.macro.effects and (any(amounts) or cells.faults is not None or cells.conductances is not None)


def draws_on_each_read(spec: LayerSettings) -> bool:
    reads = spec.reads
    is_noisy = array_of(reads.noise).any() or reads.adc_noise or reads.cell_noise or spec.adc.table is not None
    return spec.array.compute is Compute.ANALOG and spec.macro.effects and bool(is_noisy)


def _misshapen(spec: LayerSettings, key: str, shape: tuple[int, ...], allowed: list[tuple[int, ...]]) -> Iterator[str]:
    """The last of the allowed shapes may also come once for each macro."""
    count, for_one = spec.macro.count, allowed[-1]
    if shape not in (*allowed, (count, *for_one)):
        several = f"{(count, *for_one)}" if count else "that for each macro, with macro.count set"
        yield f"{key} has the shape {shape}, and not {for_one}, or {several}"


def _of_the_cells(spec: LayerSettings, slicing: Slicing) -> Iterator[str]:
    cells = spec.cells
    if cells.g_min >= cells.g_max:
        yield f"g_min, {cells.g_min:g}, must be below g_max, {cells.g_max:g}"
    if cells.stuck_low + cells.stuck_high > 1:
        yield "stuck_low and stuck_high are shares of all cells, and come to more than 1"
    if cells.model == "rram" and cells.drift and cells.time > _RRAM_DAY:
        yield f"time: the rram model was measured for a day, {_RRAM_DAY:,} s"
    for name in ("faults", "conductances"):
        if (given := getattr(cells, name)) is not None:
            yield from _misshapen(
                spec, name, array_of(given).shape, [(spec.array.rows, spec.array.cols * slicing.cells_per_column)]
            )
    if cells.faults is not None and (array_of(cells.faults) % 1).any():
        yield "faults holds 0 for a sound cell, −1 for one stuck at g_min and 1 for one stuck at g_max"
    parts = (cells.table_levels, cells.table_times, cells.table_shifts, cells.table_spreads)
    if [part is not None for part in parts] != [cells.model == "table"] * 4:
        yield "model: table goes with all of table_levels, table_times, table_shifts and table_spreads"
    if cells.model == "table":
        levels, times, shifts, spreads = (np.atleast_1d(array_of(part or 0.0)) for part in parts)
        if not (_ascends(levels) and _ascends(times) and times[0] > 0):
            yield "table_levels and table_times must ascend, and times be above 0"
        if not shifts.shape == spreads.shape == (len(times), len(levels)):
            yield f"table_shifts and table_spreads must be {len(times)} times by {len(levels)} levels"
        if cells.drift and cells.time > times[-1]:
            yield f"time: the table was measured for {times[-1]:g} s"


def _ascends(x: Array) -> bool:
    return x.ndim <= 1 and bool((np.diff(np.atleast_1d(x)) > 0).all())


def _of_the_adc(spec: LayerSettings, slicing: Slicing) -> Iterator[str]:
    adc, levels, digits = spec.adc, spec.adc.level_count, len(slicing.weights.digits)
    if levels is None and (adc.table is not None or spec.reads.adc_noise or spec.columns.inl_spread):
        yield f"bits: an {IDEAL} ADC has no steps, which adc.table, reads.adc_noise and columns.inl_spread need"
    if (adc.low is None) != (adc.high is None) or (adc.range is AdcRange.FIXED) != (
        adc.low is not None or adc.thresholds is not None
    ):
        yield "range: fixed goes with both adc.low and adc.high, or with adc.thresholds"
    if adc.low is not None and adc.high is not None:
        low, high = array_of(adc.low), array_of(adc.high)
        if adc.thresholds is not None or {low.shape, high.shape} - {(), (digits,)}:
            yield f"low and high take one number, or one for each of the {digits} weight slices, and no thresholds"
        if (high - low < 1e-3).any():
            yield "low must be below adc.high"
    if (levels or 0) > 1 << MAX_ADC_BITS:
        yield f"thresholds gives {levels:,} levels, past the limit of {MAX_ADC_BITS} bits"
    if adc.thresholds is not None and not _ascends(array_of(adc.thresholds)):
        yield "thresholds must be one ascending list"
    if adc.values is not None and (
        adc.thresholds is None or array_of(adc.values).shape != (levels,) or not _ascends(array_of(adc.values))
    ):
        yield "values goes with adc.thresholds: it ascends, and has one number more"
    if (adc.table is None) != (adc.table_sums is None):
        yield "table and adc.table_sums go together"
    if adc.table is not None and adc.table_sums is not None and levels is not None:
        table, sums = array_of(adc.table), array_of(adc.table_sums)
        if adc.range is AdcRange.CALIBRATED:
            yield "table was measured at one range, so adc.range cannot be calibrated"
        if sums.ndim != 1 or not _ascends(sums):
            yield "table_sums must be one ascending list"
        yield from _misshapen(spec, "table", table.shape, [(len(sums), levels), (spec.array.cols, len(sums), levels)])
        if (bad := np.abs(table.sum(-1) - 1) > 1e-3).any():
            at = np.unravel_index(bad.argmax(), bad.shape)
            yield f"table holds probabilities, but its row for the sum {sums[at[-1]]:g} adds up to {table[at].sum():g}"
    if adc.measured is not None:
        spans = array_of(adc.measured)
        if spans.ndim not in (1, 2) or spans.shape[-1] != 2 or (np.diff(spans.ravel()) < 0).any() or len(spans) > 64:
            yield "measured is [low, high], or up to 64 such ranges in ascending order"
