"""When each key acts, and the refusal of keys that the user set and that would do nothing."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

from hwsim.arith.modes import Rounding
from hwsim.errors import SpecError
from hwsim.formats import BlockFormat, IntegerFormat
from hwsim.formats.scaling import Calibration
from hwsim.formats.spans import is_cast
from hwsim.io.spelling import plain_key
from hwsim.spec.analog import BUILT_IN_DEVICES
from hwsim.spec.arrays import array_of
from hwsim.spec.keys import DOCUMENT_KEYS, FULL_LISTING, Settings, flatten, overlaid
from hwsim.spec.model import Spec
from hwsim.spec.pe_keys import by_entry, split_entry
from hwsim.spec.rules import UserChoice, apply_layer_changes
from hwsim.spec.sections import EXACT, Addend, BiasPosition, RequantizeMethod, Tensors, Timing, ZeroPoints


class Reader(Enum):
    """The steps of a network that read a key. Each value finishes the sentence "it is for ..."."""

    ANY = "operations that compute"
    LAYER = "layers on the array"
    WEIGHTS = "layers with weights"
    CONVOLUTION = "convolutions"
    REQUANTIZER = "layers that requantize integer sums, which takes static scales (inputs.dynamic: false)"
    OUTPUTS = "results with a static scale (inputs.dynamic: false) that do not go straight back into the array"
    ELEMENTWISE = "integer operations beside the array"
    SUM = "sums of two integer tensors"
    PRODUCT = "elementwise products of two integer tensors"
    RESCALE = "changes of an integer tensor's scale"
    AVERAGE = "adaptive pools, means and sums of integers"
    WINDOW_AVERAGE = "avg_pool2d on integers"
    QUANTIZER = "conversions from floats to integers with a static scale"
    NONLINEAR = "softmax, norms and activation functions in integers"
    TABLE = "functions that are read from a table"
    CACHE = "a language model's KV cache"


class Need(NamedTuple):
    """A condition on the rest of the spec. `reason` finishes the sentence "KEY does nothing ..."."""

    holds: Callable[[Spec], object]
    reason: str
    switches: tuple[str, ...] = ()
    """A key that is set while one of these is turned off is not refused, so a loop over drop_bits can start at 0."""


class Acts(NamedTuple):
    """A key acts on the steps that read it, if their spec meets all its needs."""

    reader: Reader
    needs: tuple[Need, ...]


def _until(holds: Callable[[Spec], object], *switches: str) -> Need:
    return Need(holds, f"until {' or '.join(switches)} is set", switches)


def _keys(section: str, names: str, reader: Reader, *needs: Need) -> dict[str, Acts]:
    return {f"{section}.{name}".lstrip("."): Acts(reader, needs) for name in names.split()}


def _of_tensors(section: str, reader: Reader) -> dict[str, Acts]:
    def need(holds: Callable[[Tensors], object], reason: str) -> Need:
        return Need(lambda spec: holds(getattr(spec, section)), reason)

    def has_range(port: Tensors) -> bool:
        return not (isinstance(port.number_format, BlockFormat) or is_cast(port.number_format))

    def is_minmax(spec: Spec) -> bool:
        return getattr(spec, section).calibration is Calibration.MINMAX

    def takes_headroom(port: Tensors) -> object:
        return has_range(port) or (section == "outputs" and getattr(port.number_format, "tensor_scale", None))

    no_range = f"since no range is chosen for this {section}.format: blocks scale themselves, and wide floats are cast"
    has_a_range = [need(lambda port: has_range(port) or port.calibration is Calibration.MINMAX, no_range)]
    if section == "inputs":
        reason = "while inputs.dynamic is true, which takes each input's minimum and maximum"
        has_a_range.append(Need(lambda s: not s.inputs.dynamic or s.cache.static_values or is_minmax(s), reason))
    by_share = need(lambda x: x.calibration is Calibration.PERCENTILE, f"until {section}.calibration is percentile")
    has_zero_point = need(
        lambda port: port.symmetric or isinstance(port.number_format, IntegerFormat),
        f"until {section}.format is an integer, since only those have zero points",
    )
    return (
        _keys(section, "format", reader)
        | _keys(section, "symmetric", reader, has_zero_point)
        | _keys(section, "power_of_two", reader, need(has_range, no_range))
        | _keys(section, "headroom", reader, need(takes_headroom, no_range))
        | _keys(section, "calibration", reader, *has_a_range)
        | _keys(section, "percentile", reader, by_share, *has_a_range)
    )


def _of_a_sum(stage: str, before: str, *needs: Need) -> dict[str, Acts]:
    def may_round(spec: Spec) -> bool:
        points = spec.fraction_bits
        is_moved = getattr(spec, stage).fraction_bits is not None or getattr(points, stage) < getattr(points, before)
        return is_moved or not spec.is_integer

    rounds = _until(may_round, f"{stage}.fraction_bits", f"{stage}.format")
    draws = Need(lambda s: getattr(s, stage).rounding is Rounding.STOCHASTIC, f"until {stage}.rounding is stochastic")
    return (
        _keys(stage, "bits format", Reader.LAYER)
        | _keys(stage, "overflow", Reader.LAYER, *needs, _SEES_OVERFLOW)
        | _keys(stage, "fraction_bits", Reader.LAYER, *needs)
        | _keys(stage, "flush_subnormals", Reader.LAYER, *needs, _BUILT_IN_PE)
        | _keys(stage, "rounding", Reader.LAYER, *needs, rounds, _BUILT_IN_PE)
        | _keys(stage, "random_bits", Reader.LAYER, draws)
    )


def _flushes(section: str) -> Need:
    return _until(lambda s: getattr(s, section).flush_subnormals, f"{section}.flush_subnormals")


def _has_flicker(spec: Spec) -> bool:
    return bool(spec.cells.flicker_noise and _FLICKERS.holds(spec))


def _reads_differ(spec: Spec) -> bool:
    return (
        spec.draws_faults or spec.draws_on_each_read or (spec.is_analog and spec.macro.effects and _has_flicker(spec))
    )


def _chips_differ(spec: Spec) -> bool:
    cells, columns = spec.cells, spec.columns
    spreads = (
        *(cells.programming_error, cells.mismatch, cells.stuck_low, cells.stuck_high),
        *(columns.gain_spread, columns.offset_spread, columns.inl_spread),
        cells.drift and cells.model != "linear",
    )
    if any(fault.rate is not None for fault in spec.fault_list):
        return True
    return spec.rounds_at_random or _reads_differ(spec) or (spec.is_analog and spec.macro.effects and any(spreads))


def _cache_has_scales(spec: Spec) -> bool:
    fmt = spec.cache.format and spec.cache.format.meaning
    return isinstance(spec.cache.granularity, int) or not (isinstance(fmt, BlockFormat) or (fmt and is_cast(fmt)))


def _block_size_is_chosen(section: str) -> Need:
    def holds(spec: Spec) -> bool:
        port = getattr(spec, section)
        return isinstance(port.granularity, int) or not isinstance(port.number_format, BlockFormat)

    return Need(holds, f"with a block format as {section}.format, unless it is a number, which sets the block size")


_INTEGER = Need(lambda s: s.is_integer, "on a float datapath (float registers, wide operands or scales along k)")
_SUBTRACTS = Need(
    lambda s: s.is_integer or s.zero_points is not ZeroPoints.FOLD, "on a float datapath, which subtracts zero points"
)
_BUILT_IN_PE = Need(lambda s: not s.pe.name, "with a PE of your own, which takes codes and does that itself")
_SEES_OVERFLOW = Need(lambda s: not s.pe.name or s.is_integer, _BUILT_IN_PE.reason)
_OWN_PE = _until(lambda s: s.pe.name, "pe.model", "pe.verilog")
_VERILOG = _until(lambda s: s.pe.verilog, "pe.verilog")
_DIGITAL = Need(lambda s: not s.is_analog, "until array.compute is digital")
_TIMED = Need(lambda s: s.array.timing is not Timing.UNMODELLED, "while array.timing is unmodelled")
_OVERLAPPED = Need(lambda s: s.array.timing is Timing.OVERLAPPED, "until array.timing is overlapped")
_PRODUCT = _until(lambda s: s.product.bits, "product.bits", "product.format")
_SHORT_PRODUCT = _until(lambda s: s.product.drop_bits or s.product.format, "product.drop_bits", "product.format")
_ROUNDED_TREE = _until(lambda s: s.tree.format, "tree.format")
_FUSED = _until(lambda s: s.fused.alignment_bits is not None, "fused.alignment_bits")
_FUSED_ROUNDS = Need(
    lambda s: (s.partial if s.partial.bits else s.accumulator).rounding is None,
    "until the register's own rounding (partial.rounding, or else accumulator.rounding) is null",
)
_EXACT_TREE = Need(
    lambda s: not s.is_integer and s.tree.format is None and s.fused.alignment_bits is None,
    "until the tree is an exact one on a float datapath",
)
_GROUPS = _until(lambda s: s.fused.group_size, "fused.group_size")
_LATE = Need(lambda s: s.fused.addend is Addend.LATE, "until fused.addend is late")
_NARROW_SUM = _until(lambda s: s.fused.sum_bits, "fused.sum_bits")
_CUTS_SUMS = _until(lambda s: s.fused.group_size or s.fused.sum_bits, "fused.group_size", "fused.sum_bits")
_PARTIAL = _until(lambda s: s.partial.bits, "partial.bits", "partial.format")
_HAS_NAN = _until(lambda s: s.accumulator.format not in (None, EXACT), "accumulator.format")

_LATE_BIAS = Need(lambda s: s.bias.position is BiasPosition.OUTPUT, "until bias.position is output")
_MULTIPLIER = Need(
    lambda s: s.requantize.method is RequantizeMethod.MULTIPLIER, "until requantize.method is multiplier"
)
_REDUCES = Need(
    lambda s: (s.requantize.reduced_bits or 0) < s.requantize.multiplier_bits,
    "until it is below requantize.multiplier_bits",
)
_FREE_SHIFT = Need(lambda s: s.requantize.shift is None, "while requantize.shift fixes the shift")
_DROPS_BITS = Need(
    lambda s: s.requantize.readout_shift > 0, "until requantize.readout_shift is above 0", ("requantize.readout_shift",)
)
_UNIT = Need(lambda s: s.nonlinear.works_on_codes, "until nonlinear.method is table, ibert or ivit")

_STORED = _until(lambda s: s.cache.format, "cache.format")
_SCALED_CACHE = Need(_cache_has_scales, "with a block format or a wide float as cache.format, unless it is a number")
_INTEGER_CACHE = Need(
    lambda s: s.cache.symmetric or (s.cache.format and isinstance(s.cache.format.meaning, IntegerFormat)),
    "until cache.format is an integer, since only those have zero points",
)
_DYNAMIC = Need(
    lambda s: s.inputs.dynamic and not s.inputs.block_size, "until inputs.dynamic is true, with no groups or blocks"
)

_ANALOG = Need(lambda s: s.is_analog, "until array.compute is analog", ("array.compute",))
_EFFECTS = _ANALOG, Need(lambda s: s.macro.effects, "while macro.effects is false", ("macro.effects",))
_SIGNED = Need(
    lambda s: not s.is_analog or s.slicing.inputs.range[0] < 0, "while no input is negative; see inputs.format"
)
_DEVICE = _until(
    lambda s: s.cells.programming_error or s.cells.drift or s.cells.flicker_noise,
    *("cells.programming_error", "cells.drift", "cells.flicker_noise"),
)
_DRIFTS = _until(lambda s: s.cells.drift, "cells.drift")
_HAS_AGED = _until(lambda s: s.cells.time or s.cells.model not in BUILT_IN_DEVICES, "cells.time")
_AGES = _until(lambda s: s.cells.drift or _has_flicker(s), "cells.drift", "cells.flicker_noise")
_FLICKERS = Need(
    lambda s: s.cells.model not in ("linear", "rram", "table"), "until cells.model is one that has it, such as pcm"
)
_NO_TABLE = Need(
    lambda s: s.cells.model != "table", "with a table, which holds the change since programming: that is cells.drift"
)
_EVEN_STEPS = Need(lambda s: s.adc.thresholds is None, "while adc.thresholds gives the levels")
_WHOLE_BITS = Need(lambda s: s.adc.levels is None, "while adc.levels gives the size")
_RANGED = Need(
    lambda s: s.adc.level_count or array_of(s.columns.bow).any() or array_of(s.columns.bend).any(),
    "while adc.bits is ideal",
    ("adc.bits",),
)
_RANDOM = Need(
    _chips_differ,
    "until a rounding is stochastic, a fault has a rate, or an analog array has a random effect",
    ("array.compute", "macro.effects"),
)
_RANDOM_READS = Need(
    _reads_differ,
    "until a fault outside weight_memory has a rate, or an analog array has read noise, flicker noise or an adc.table",
    ("array.compute", "macro.effects"),
)

_CHECKED = _until(
    lambda s: s.protection.has_codes, *(f"protection.{name}_memory" for name in ("weight", "activation", "kv"))
)

# A key that contradicts another is not idle but wrong: refusals.py has those.
CONDITIONS: dict[str, Acts] = (
    _keys("array", "rows cols timing compute", Reader.LAYER)
    | _keys("array", "dataflow", Reader.LAYER, _DIGITAL)
    | _keys("array", "burst", Reader.LAYER, _DIGITAL, _OVERLAPPED)
    | _keys("array", "clock_mhz vector_lanes", Reader.LAYER, _TIMED)
    | _keys("array", "batch", Reader.LAYER)
    | _keys("memory", "sram_kib input_kib weight_kib output_kib", Reader.LAYER)
    | _keys("memory", "dram_gb_per_s", Reader.LAYER, _until(lambda s: s.array.clock_mhz, "array.clock_mhz"), _TIMED)
    | _of_tensors("inputs", Reader.LAYER)
    | _keys("inputs", "dynamic", Reader.LAYER)
    | _keys("inputs", "flush_subnormals", Reader.LAYER, _BUILT_IN_PE)
    | _keys("inputs", "flush_to_positive", Reader.LAYER, _flushes("inputs"), _BUILT_IN_PE)
    | _keys("inputs", "granularity", Reader.LAYER, _block_size_is_chosen("inputs"))
    | _of_tensors("weights", Reader.WEIGHTS)
    | _keys("weights", "flush_subnormals", Reader.WEIGHTS, _BUILT_IN_PE)
    | _keys("weights", "flush_to_positive", Reader.WEIGHTS, _flushes("weights"), _BUILT_IN_PE)
    | _keys("weights", "granularity", Reader.WEIGHTS, _block_size_is_chosen("weights"))
    | _of_tensors("outputs", Reader.OUTPUTS)
    | _keys("", "zero_points", Reader.LAYER, _SUBTRACTS)
    | _keys("product", "multiplier drop_bits bits format flush_subnormals", Reader.LAYER)
    | _keys("product", "rounding", Reader.LAYER, _SHORT_PRODUCT)
    | _keys("product", "overflow", Reader.LAYER, _PRODUCT)
    | _keys("tree", "size format", Reader.LAYER, _DIGITAL)
    | _keys("tree", "rounding overflow flush_subnormals", Reader.LAYER, _ROUNDED_TREE)
    | _keys("tree", "order", Reader.LAYER)
    | _keys("tree", "signed_zero", Reader.LAYER, _EXACT_TREE, _BUILT_IN_PE)
    | _keys("fused", "alignment_bits", Reader.LAYER)
    | _keys("fused", "rounding normalize addend result_bits", Reader.LAYER, _FUSED)
    | _keys("fused", "result_rounding", Reader.LAYER, _FUSED, _FUSED_ROUNDS)
    | _keys("fused", "exponent_floor group_size", Reader.LAYER, _FUSED)
    | _keys("fused", "product_overflow always_to_infinity negative_zero", Reader.LAYER, _FUSED)
    | _keys("fused", "exact_groups", Reader.LAYER, _FUSED, _GROUPS)
    | _keys("fused", "sum_bits", Reader.LAYER, _FUSED, _LATE)
    | _keys("fused", "sum_rounding", Reader.LAYER, _FUSED, _CUTS_SUMS)
    | _keys("fused", "max_addend_shift", Reader.LAYER, _FUSED, _LATE, _NARROW_SUM)
    | _of_a_sum("partial", "product", _PARTIAL)
    | _keys("partial", "terms follows_accumulator", Reader.LAYER, _PARTIAL)
    | _of_a_sum("accumulator", "partial")
    | _keys("accumulator", "nan", Reader.LAYER, _HAS_NAN, _BUILT_IN_PE)
    | _keys("accumulator", "flush_c tininess", Reader.LAYER, _flushes("accumulator"), _BUILT_IN_PE)
    | _keys("bias", "position method", Reader.LAYER)
    | _keys("bias", "bits", Reader.LAYER, _INTEGER)
    | _keys("bias", "operand_bits", Reader.LAYER, _INTEGER, _LATE_BIAS)
    | _keys("convolution", "order channel_block", Reader.CONVOLUTION)
    | _keys("requantize", "readout_shift readout_bits division", Reader.LAYER, _INTEGER)
    | _keys("requantize", "readout_rounding readout_guard_bits", Reader.LAYER, _INTEGER, _DROPS_BITS)
    | _keys("requantize", "rounding", Reader.REQUANTIZER)
    | _keys("requantize", "method", Reader.REQUANTIZER, _INTEGER)
    | _keys("requantize", "multiplier_bits shift double_rounding", Reader.REQUANTIZER, _INTEGER, _MULTIPLIER)
    | _keys("requantize", "reduced_bits", Reader.REQUANTIZER, _INTEGER, _MULTIPLIER, _REDUCES)
    | _keys("requantize", "max_shift flush_small_scales", Reader.REQUANTIZER, _INTEGER, _MULTIPLIER, _FREE_SHIFT)
    | _keys("requantize", "shared_shift", Reader.REQUANTIZER, _INTEGER, _MULTIPLIER, _FREE_SHIFT)
    | _keys("elementwise", "multiplier_bits rounding", Reader.ELEMENTWISE)
    | _keys("elementwise", "add", Reader.SUM)
    | _keys("elementwise", "multiply", Reader.PRODUCT)
    | _keys("elementwise", "rescale", Reader.RESCALE)
    | _keys("elementwise", "average", Reader.AVERAGE)
    | _keys("elementwise", "window_average", Reader.WINDOW_AVERAGE)
    | _keys("elementwise", "quantize", Reader.QUANTIZER)
    | _keys("nonlinear", "method allow_float", Reader.ANY)
    | _keys("nonlinear", "value_bits reciprocal_bits multiplier_bits", Reader.NONLINEAR, _UNIT)
    | _keys("nonlinear", "entries interpolate", Reader.TABLE, _UNIT)
    | _keys("sparsity", "pattern skip", Reader.LAYER)
    | _keys("cache", "format", Reader.CACHE)
    | _keys("cache", "granularity", Reader.CACHE, _STORED, _SCALED_CACHE)
    | _keys("cache", "symmetric", Reader.CACHE, _STORED, _INTEGER_CACHE)
    | _keys("cache", "static_values", Reader.CACHE, _DYNAMIC)
    | _keys("macro", "count active_rows mapping cell_bits dac_bits effects", Reader.LAYER, _ANALOG)
    | _keys("macro", "signed_inputs", Reader.LAYER, _ANALOG, _SIGNED)
    | _keys("macro", "wire_resistance", Reader.LAYER, *_EFFECTS)
    | _keys("cells", "g_min g_max", Reader.LAYER, _ANALOG)
    | _keys("cells", "model", Reader.LAYER, *_EFFECTS, _DEVICE)
    | _keys("cells", "programming_error", Reader.LAYER, *_EFFECTS, _NO_TABLE)
    | _keys("cells", "flicker_noise", Reader.LAYER, *_EFFECTS, _FLICKERS)
    | _keys("cells", "drift", Reader.LAYER, *_EFFECTS, _HAS_AGED)
    | _keys("cells", "mismatch stuck_low stuck_high faults conductances", Reader.LAYER, *_EFFECTS)
    | _keys("cells", "time", Reader.LAYER, *_EFFECTS, _AGES)
    | _keys("cells", "compensate_drift", Reader.LAYER, *_EFFECTS, _DRIFTS)
    | _keys("cells", "table_levels table_times table_shifts table_spreads", Reader.LAYER, *_EFFECTS, _DRIFTS)
    | _keys("columns", "gain offset bow bend gain_spread offset_spread inl_spread", Reader.LAYER, *_EFFECTS)
    | _keys("reads", "noise adc_noise cell_noise", Reader.LAYER, *_EFFECTS)
    | _keys("adc", "bits", Reader.LAYER, _ANALOG, _EVEN_STEPS, _WHOLE_BITS)
    | _keys("adc", "levels", Reader.LAYER, _ANALOG, _EVEN_STEPS)
    | _keys("adc", "range low high", Reader.LAYER, _ANALOG, _RANGED)
    | _keys("adc", "thresholds values measured", Reader.LAYER, _ANALOG)
    | _keys("adc", "table table_sums", Reader.LAYER, *_EFFECTS)
    | _keys("pe", "model verilog", Reader.LAYER)
    | _keys("pe", "top ports parameters defines include_dirs ties latency", Reader.LAYER, _VERILOG)
    | _keys("pe", "products_per_cycle", Reader.LAYER, _OWN_PE)
    | _keys("", "faults", Reader.LAYER)
    | _keys("protection", "weight_memory", Reader.WEIGHTS)
    | _keys("protection", "activation_memory bypass dead_columns", Reader.LAYER)
    | _keys("protection", "kv_memory", Reader.CACHE)
    | _keys("protection", "word top_bits", Reader.LAYER, _CHECKED)
    | _keys("", "seed", Reader.LAYER, _RANDOM)
    | _keys("", "read_seed", Reader.LAYER, _RANDOM_READS)
)


def conditions_of(key: str) -> Acts:
    """An entry of a map, such as pe.parameters.W, acts where its map does."""
    return CONDITIONS[split_entry(key)[0]]


_OFF = (None, 0, "digital", "ideal")


def chosen(base: Spec, changes: Mapping[Any, Any], preset: Spec | None = None) -> Spec:
    """Apply the user's changes to `base`, and remember them for the check against a network.

    A file passes the `preset` that it builds on or is a copy of. It describes a chip, which runs many networks, so
    one of them need not use all of its keys.
    """
    spec = base.updated(changes)
    choices = choices_in(preset or base, spec, changes)
    for choice in choices:
        if reason := idle_in_spec(spec, choice):
            raise SpecError(reason)
    if preset is not None:
        unused_by_all = (Reader.REQUANTIZER, Reader.OUTPUTS) if spec.inputs.dynamic else ()
        choices = [x for x in choices if x.pattern or (x.must_act and conditions_of(x.key).reader in unused_by_all)]
    vars(spec)["choices"] = tuple(choices)
    return spec


def choices_in(base: Spec, spec: Spec, changes: Mapping[Any, Any]) -> list[UserChoice]:
    """List the choices that made `spec` from `base`. Of the base's own choices, only its rules' patterns are kept."""
    own, rules = apply_layer_changes((), changes)
    given = flatten({key: x for key, x in own.items() if plain_key(key) not in ("formats", "netlists")}, DOCUMENT_KEYS)
    if len(given) >= FULL_LISTING:  # It lists keys whether or not they act, and so none is a choice.
        return []
    found = by_entry(spec.flat())
    choices = list(_choices(None, {x: found.get(x) for x in by_entry(given) if x not in DOCUMENT_KEYS}, base, spec))
    inherited = {choice.pattern for choice in base.choices}
    for rule in spec.layers:
        is_new = rule.pattern in rules and rule not in base.layers
        if is_new or rule.pattern in inherited:
            choices.append(UserChoice(rule.pattern))
        if is_new:
            keys, settings = by_entry(rules[rule.pattern]), by_entry(dict(rule.settings))
            choices += _choices(rule.pattern, {key: x for key, x in settings.items() if key in keys}, spec, None)
    return choices


def _choices(pattern: str | None, settings: Settings, before: Spec, after: Spec | None) -> Iterator[UserChoice]:
    """A key need not act if it keeps its value, is cleared, or goes with a switch that is turned off."""
    old, off = by_entry(before.flat()), {key for key, value in settings.items() if value in _OFF}
    for key, value in settings.items():
        needs = conditions_of(key).needs
        unmet = [need for need in needs if after is None or not need.holds(after)]
        is_cleared = value is None or (value == _defaults().get(key) and all(need.holds(before) for need in needs))
        rests = bool(unmet) and (is_cleared or any(off.intersection(need.switches) for need in unmet))
        yield UserChoice(pattern, key, value, value != old.get(key) and not rests)


@cache
def _defaults() -> Settings:
    return Spec().flat()


def idle_in_spec(spec: Spec, choice: UserChoice) -> str | None:
    """Say why a key cannot act whatever runs on this spec. A rule's keys are judged against the network."""
    if choice.pattern is None and choice.must_act:
        for need in conditions_of(choice.key).needs:
            if not any(map(need.holds, _layer_specs(spec))):
                return unmet_need(choice, need)
    return None


def unmet_need(choice: UserChoice, need: Need) -> str:
    return f"{choice} does nothing {need.reason}; change that, or leave {choice.key} out"


def _layer_specs(spec: Spec) -> Iterator[Spec]:
    """Yield the specs that a layer may get: with no rule, as a product of two activations, and under each rule."""
    yield spec
    with suppress(SpecError):
        yield spec.under({"array.compute": "digital"})
    stacked: Settings = {}
    for rule in spec.layers:
        with suppress(SpecError):
            yield spec.under(dict(rule.settings))
        with suppress(SpecError):
            yield spec.under(stacked := overlaid(stacked, dict(rule.settings)))
