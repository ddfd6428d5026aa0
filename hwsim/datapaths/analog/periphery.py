"""What lies around the cells: each column's errors, and the ADCs. Floats are float32 from here on."""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.random import stream_key
from hwsim.datapaths.analog.placement import Placement, normal_at, top_bits
from hwsim.reference.analog import MacroSettings, SliceSettings
from hwsim.spec import Spec
from hwsim.spec.analog import Columns, Reads
from hwsim.spec.arrays import array_of
from hwsim.spec.slicing import adc_ends, adc_values


class ColumnSettings(NamedTuple):
    """Each field has the shape (G, row groups, slices, N). The first nine are those of `reference.analog.Column`."""

    gain: Array
    offset: Array
    bow: Array
    bend: Array
    sigma: Array
    value_step: Array
    value_low: Array
    noise_key: Array
    table_key: Array
    table_number: Array


def _floats(x: Array | list[float]) -> list[float]:
    return list(np.asarray(x, np.float32).tolist())


def _steps(spec: Spec) -> tuple[Array, Array, Array]:
    """Return each slice's lowest ADC level, the highest, and the mean step."""
    low, high = np.array(adc_ends(spec, spec.slicing), np.float64).T
    return low, high, (high - low) / ((spec.adc.level_count or 2) - 1)


def macro_settings(spec: Spec) -> MacroSettings:
    adc, slicing, effects, (low, high, step) = spec.adc, spec.slicing, spec.macro.effects, _steps(spec)
    thresholds, values, edges = np.empty(0), np.empty(0), (low - step / 2, high + step / 2)
    if adc.thresholds is not None:
        thresholds, values = np.atleast_1d(array_of(adc.thresholds)), adc_values(spec)
        edges = (
            np.minimum(2 * low - thresholds[0], thresholds[0]),
            np.maximum(2 * high - thresholds[-1], thresholds[-1]),
        )
    sums = array_of(adc.table_sums) if effects and adc.table_sums is not None else np.empty(0)
    measured = array_of(adc.measured) if effects and adc.measured is not None else sums[[0, -1]] if len(sums) else sums
    full_scales = np.array(slicing.weights.full_scales)
    cell_variance = np.square(spec.reads.cell_noise * full_scales * effects) * slicing.cells_per_column
    full_load = slicing.inputs.most * full_scales << slicing.fraction_bits
    load_scale = spec.array.rows * spec.macro.wire_resistance * spec.cells.g_max * 1e-6 / full_load * effects
    adcs = np.transpose([*edges, step, (low + high) / 2, 2 / (high - low), load_scale, cell_variance])
    return MacroSettings(
        [SliceSettings(*_floats(row)) for row in adcs],
        _floats(thresholds),
        _floats(values),
        _floats((sums[1:] + sums[:-1]) / 2),
        [_floats(span) for span in measured.reshape(-1, 2) + np.array([-0.5, 0.5])],
    )


def code_tables(spec: Spec) -> Array:
    """Count the 32-bit draws that lie below each code but the first, as (tables, rows, levels − 1)."""
    if spec.adc.table is None or not spec.macro.effects:
        return np.empty((0, 0, 0), np.int64)
    table = array_of(spec.adc.table)
    running = np.cumsum(table.reshape(-1, *table.shape[-2:]), -1)
    return np.asarray(np.rint(running[..., :-1] / running[..., -1:] * 2**32), np.int64)


def column_settings(placement: Placement, groups: Array, row_groups: int, compensation: Array) -> ColumnSettings:
    """`groups` places each product, and `compensation` has a factor for each of its tiles."""
    spec, slicing, (low, _, step) = placement.spec, placement.spec.slicing, (x[:, None] for x in _steps(placement.spec))
    columns, reads = (spec.columns, spec.reads) if spec.macro.effects else (Columns(), Reads())
    g, outputs = groups[:, None, None, None], np.arange(placement.outputs)
    first_slots, digits = np.arange(row_groups)[:, None, None] * slicing.active_rows, np.arange(len(low))[:, None]
    site = placement.site(g, first_slots, outputs, digits)
    place = site.macro * spec.array.cols + site.column

    def own(setting: float | str, spread: Array | float = 0.0, stream: str = "") -> Array:
        table = array_of(setting)
        given = table[(site.macro, site.column)[2 - table.ndim :]] if table.ndim else table
        return np.asarray(given + spread * normal_at(placement.silicon_key(stream), place) if np.any(spread) else given)

    factor = compensation[np.arange(len(groups))[:, None, None, None], site.tile % placement.tiles_per_group]
    is_uniform = spec.adc.level_count is not None and spec.adc.thresholds is None
    inl, tables = columns.inl_spread * step, 0 if spec.adc.table is None else array_of(spec.adc.table).ndim - 2
    floats = (
        np.maximum(own(1.0, columns.gain_spread, "gain"), 0) * own(columns.gain),
        own(columns.offset, columns.offset_spread, "offset"),
        own(columns.bow, inl, "bow"),
        own(columns.bend, inl, "bend"),
        np.sqrt(np.square(own(reads.noise)) + np.square(reads.adc_noise * step)),
        factor * (step if is_uniform else 1),
        factor * (low if is_uniform else 0),
    )
    keys = (top_bits(stream_key(stream), g * len(outputs) + outputs) for stream in ("noise", "table"))
    parts = (*(x.astype(np.float32) for x in floats), *keys, (0, site.column, place)[tables])
    return ColumnSettings(*(np.broadcast_to(x, place.shape) for x in parts))
