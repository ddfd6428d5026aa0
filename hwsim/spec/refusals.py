"""Combinations of settings that contradict each other, or that cannot be simulated exactly."""

from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Overflow, Rounding
from hwsim.formats import BlockFormat, IntegerFormat
from hwsim.formats.spans import least_normal, span_of
from hwsim.spec import stages
from hwsim.spec.analog import IDEAL, MAX_ADC_BITS, AdcRange, Compute, WeightMapping
from hwsim.spec.arrays import array_of
from hwsim.spec.sections import (
    EXACT,
    Approximation,
    BiasMethod,
    BiasPosition,
    Dataflow,
    Division,
    LayerSettings,
    RequantizeMethod,
    ZeroPoints,
)
from hwsim.spec.slicing import MOST_CELL, Slicing, slicing_of
from hwsim.spec.sparsity import has_zero

MAX_ROUNDED_TREE = 1 << 12
MAX_OPERAND_BITS, MAX_ROWS = 17, 1 << 14
_LEAST_CELL_STEPS = 256
_RRAM_DAY = 86_400


def refusals(spec: LayerSettings) -> Iterator[str]:
    """Yield the reasons to refuse a spec. Take only the first, since later checks rely on the earlier ones."""
    for section in ("inputs", "weights", "outputs"):
        port = getattr(spec, section)
        if spec.zero_points is ZeroPoints.UNSUPPORTED and not port.rule.symmetric:
            yield f"zero_points: unsupported needs {section}.symmetric: true"
        if getattr(port, "flush_subnormals", False) and not least_normal(port.number_format):
            yield f"{section}.flush_subnormals: {port.format} has no subnormals"
        if getattr(port, "flush_subnormals", False) and spec.product.multiplier:
            yield f"{section}.flush_subnormals: a multiplier's table reads the codes, so let it flush them"
    for section in ("inputs", "weights"):
        port = getattr(spec, section)
        if isinstance(port.number_format, BlockFormat) and (port.power_of_two or port.granularity == "token"):
            yield f"{port.format} chooses its scales by its own rule, so {section} takes no power_of_two or token"
    if spec.product.multiplier:
        spec.product.multiplier.table(spec.inputs.number_format, spec.weights.number_format)  # It raises if unfit.
    for stage in ("product", "tree", "partial", "accumulator"):
        yield from (f"{stage}.{reason}" for reason in _of_one_stage(spec, stage))
    if spec.array.compute is Compute.ANALOG:
        yield from _of_an_analog_array(spec)
    if spec.sparsity.is_on:
        yield from _of_sparsity(spec)
    yield from _of_the_fused_unit(spec)
    if spec.tree.order and (stages.is_integer(spec) or stages.has_blocks(spec)):
        yield "tree.order belongs to float datapaths without scales along k; here, set it to null"
    yield from _of_integers(spec) if stages.is_integer(spec) else _of_reals(spec)
    if spec.nonlinear.works_on_codes and not isinstance(spec.outputs.number_format, IntegerFormat):
        yield f"nonlinear.method: {spec.nonlinear.method} needs an integer outputs.format, not {spec.outputs.format}"
    if not spec.nonlinear.allow_float:
        yield from (f"nonlinear.allow_float is false, but {step} computes in float" for step in _float_steps(spec))


def _float_steps(spec: LayerSettings) -> Iterator[str]:
    if spec.nonlinear.method is Approximation.FLOAT:
        yield "nonlinear.method: float"
    for section in ("inputs", "outputs"):
        if not isinstance(getattr(spec, section).number_format, IntegerFormat):
            yield f"{section}.format: {getattr(spec, section).format}"
    if spec.inputs.dynamic:
        yield "inputs.dynamic: true"
    if not stages.is_integer(spec):
        yield "a datapath with float registers, wide operands or scales by group"
    # A preset may have this in a rule that matches no layer, so it is refused as a network is compiled.
    yield from (x for x in stages.float32_settings(spec) if x != "requantize.method: float64")


def _of_one_stage(spec: LayerSettings, stage: str) -> Iterator[str]:
    level = getattr(spec, stage)
    fmt = None if level.format in (None, EXACT) else level.format.meaning
    is_float = fmt is not None and fmt.float_fields is not None
    if isinstance(fmt, BlockFormat | IntegerFormat):
        yield f"format: {fmt} is no format for one register; for fixed point, set {stage}.bits and fraction_bits"
    if fmt is not None and not stages.has_known_rounding(fmt):
        yield f"format: {fmt} has its own encode, which takes float64 and so would round an exact sum twice"
    if fmt is None and level.overflow is Overflow.IEEE and stage != "tree":
        yield "overflow: an integer register has no infinity or NaN; use saturate, wrap or error"
    if fmt is not None and level.overflow is Overflow.WRAP:
        yield f"overflow: {fmt} cannot wrap; use ieee, saturate or error"
    if level.format is not None and getattr(level, "fraction_bits", None) is not None:
        yield f"fraction_bits belongs to {stage}.bits, not to {stage}.format"
    if level.flush_subnormals and not is_float:
        yield f"flush_subnormals needs a float as {stage}.format"
    if level.rounding is Rounding.STOCHASTIC and not is_float:
        yield f"rounding: only requantize.rounding can be stochastic, and sums in a float {stage}.format"
    elif level.rounding is Rounding.STOCHASTIC and fmt.mantissa_bits + level.random_bits > 50:  # type: ignore[union-attr]
        yield f"random_bits and the mantissa of {fmt} come to more than 50 bits"


def _of_sparsity(spec: LayerSettings) -> Iterator[str]:
    """A sparse array has the dense one's bits, so what it leaves out must add nothing, and move no other product."""
    sparsity = spec.sparsity
    key = "sparsity.pattern" if sparsity.pattern else "sparsity.skip"
    if spec.array.compute is Compute.ANALOG:
        yield f"{key} needs a digital array: in an analog one, a zero still takes a cell and adds to the noise"
    if spec.product.multiplier:
        yield f"{key} takes no product.multiplier, whose table may give a product for a zero"
    follows_rows = spec.array.dataflow is not Dataflow.OUTPUT_STATIONARY and not stages.has_blocks(spec)
    if spec.partial.bits is not None and spec.partial.terms is None and follows_rows:
        yield f"{key} changes which products share a column; set partial.terms to the slots of k in one partial sum"
    for side, is_sparse in (("weights", sparsity.pattern or sparsity.skips_weights), ("inputs", sparsity.skips_inputs)):
        if is_sparse and not has_zero(getattr(spec, side).number_format):
            yield f"sparsity needs zeros in the {side}, and {getattr(spec, side).format} has none"


def _of_the_fused_unit(spec: LayerSettings) -> Iterator[str]:
    fused, level = spec.fused, "accumulator" if spec.partial.bits is None else "partial"
    if fused.alignment_bits is None:
        return
    if spec.tree.format or spec.product.format or spec.product.multiplier:
        yield "a fused unit aligns exact products, so it takes no tree.format, product.format or product.multiplier"
    if getattr(stages.registers(spec), level).mantissa_bits is None:
        yield f"a fused unit rounds to a float, so it needs one as {level}.format; or set fused.alignment_bits to null"
    for key, bits in (("alignment_bits", fused.alignment_bits), ("sum_bits", (fused.sum_bits or -1) + 1)):
        if bits + 2 + (spec.tree.size + 1).bit_length() > 53:
            yield f"fused.{key} and the carries of tree.size products come to more than 53 bits"
    if (fused.group_size or fused.product_overflow) and not fused.takes_register:
        yield "fused.group_size and fused.product_overflow need fused.addend: early, or fused.sum_bits"
    ports = spec.inputs, spec.weights
    has_group_scales = any(port.block_size and not isinstance(port.number_format, BlockFormat) for port in ports)
    if has_group_scales and stages.scales_in_fused_unit(spec):
        remedy = "set partial.format, or fused.addend to late" + " and fused.sum_bits to null" * bool(fused.sum_bits)
        yield f"a group's sum is scaled before it meets the accumulator; {remedy}"


def _of_integers(spec: LayerSettings) -> Iterator[str]:
    for level in ("partial", "accumulator"):
        if (getattr(spec, level).bits or 0) > 64:
            yield f"{level}.bits: must be from 2 to 64 with integer operands, not {getattr(spec, level).bits}"
    if reason := stages.misplaced_point(spec):
        yield reason
    if spec.product.multiplier and spec.zero_points is ZeroPoints.SUBTRACT:
        yield "a multiplier's table is indexed by codes, so zero_points must be fold or unsupported, not subtract"
    is_float32_stage = spec.requantize.method is RequantizeMethod.FLOAT32 and spec.bias.position is BiasPosition.OUTPUT
    if spec.bias.method is not BiasMethod.INTEGER and not is_float32_stage:
        yield f"bias.method: {spec.bias.method} needs bias.position: output and requantize.method: float32"


def _of_reals(spec: LayerSettings) -> Iterator[str]:
    if spec.bias.method is not BiasMethod.INTEGER or spec.requantize.division is not Division.FLOAT64:
        yield "bias.method and requantize.division belong to integer datapaths; here, leave them integer and float64"
    if spec.product.drop_bits or (spec.product.bits and not spec.product.format):
        yield "product.drop_bits and product.bits belong to integer datapaths; here, set product.format"
    if spec.bias.position is BiasPosition.LAST:
        yield "bias.position: last belongs to integer datapaths; here, use first or output"
    if spec.tree.format and spec.tree.size > MAX_ROUNDED_TREE:
        yield f"tree.size: a tree that rounds has at most {MAX_ROUNDED_TREE} products"
    if spec.tree.format and spec.tree.size == 1:
        yield "tree.format does nothing while tree.size is 1"
    if spec.product.multiplier and not (spec.inputs.rule.symmetric and spec.weights.rule.symmetric):
        yield "this datapath subtracts zero points, but a multiplier's table reads codes; set inputs.symmetric: true"
    if stages.has_blocks(spec) and spec.convolution.order[-1] != "c":
        yield "blocks run along a convolution's channels, so convolution.order must end in c"


def _of_an_analog_array(spec: LayerSettings) -> Iterator[str]:
    if not stages.is_integer(spec) or any(
        span_of(x.number_format).most >> MAX_OPERAND_BITS - 1 for x in (spec.inputs, spec.weights)
    ):
        yield "an analog array takes operands of up to 16 bits in fixed point, with no scale along k and no float stage"
    moves_the_point = len(set(stages.fraction_bits(spec)[:4])) > 1
    if spec.product.multiplier or spec.product.bits or spec.partial.bits or moves_the_point:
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
    fits = slicing.inputs.most <= MOST_CELL and slicing.fraction_bits >= 0
    if not fits or (spec.has_cell_effects and slicing.weights.most << slicing.fraction_bits < _LEAST_CELL_STEPS):
        yield "a column's sums are too wide to simulate; lower macro.dac_bits, macro.cell_bits or macro.active_rows"
    yield from (f"cells.{reason}" for reason in _of_the_cells(spec, slicing))
    yield from (f"adc.{reason}" for reason in _of_the_adc(spec, slicing))
    for key in ("columns.gain", "columns.offset", "columns.bow", "columns.bend", "reads.noise"):
        yield from _misshapen(spec, key, array_of(attrgetter(key)(spec)).shape, [(), (spec.array.cols,)])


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
    one_macro = spec.array.rows, spec.array.cols * slicing.cells_per_column
    for name in ("faults", "conductances"):
        if (given := getattr(cells, name)) is not None:
            yield from _misshapen(spec, name, array_of(given).shape, [one_macro])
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
    is_given = adc.low is not None or adc.thresholds is not None
    if (adc.low is None) != (adc.high is None) or (adc.range is AdcRange.FIXED) != is_given:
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
