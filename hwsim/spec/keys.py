"""Settings by dotted key: flattening them, nesting them again, and merging new ones into old."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from hwsim.errors import SpecError, suggest
from hwsim.formats.registry import key_of
from hwsim.io.spelling import as_whole, plain_key
from hwsim.spec.analog import ARRAY_KEYS
from hwsim.spec.base import EXACT_NAMES, Section
from hwsim.spec.faults import LIST_KEYS
from hwsim.spec.pe_keys import MAP_KEYS, RECIPE_KEYS, split_entry, with_pe_changes
from hwsim.spec.sections import EXACT, Fused, LayerSettings, RequantizeMethod

DOCUMENT_KEYS = ("version", "name", "description", "evidence")
REGISTERS = ("product", "partial", "accumulator")
"""The stages that have either `bits` or a `format`."""
FLOAT_DETAILS = (
    *(f"fused.{key}" for key in Fused.model_fields if key != "alignment_bits"),
    *("inputs.flush_to_positive", "weights.flush_to_positive", "accumulator.flush_c", "accumulator.tininess"),
    *("tree.signed_zero", "partial.follows_accumulator"),
)
"""A float preset may leave these set on another kind of datapath, where they do nothing."""
Settings = dict[str, Any]
FULL_LISTING = 50
"""A saved spec has at least so many keys."""
# For each key: what a saved spec that lacks it was computed with, and the keys without which that makes no difference.
_UNLISTED = {
    "tree.signed_zero": (False, ("partial.format", "accumulator.format")),
    "accumulator.flush_c": ("never", ("accumulator.flush_subnormals",)),
}


@cache
def datapath_keys() -> tuple[str, ...]:
    keys: list[str] = []
    for name, field in LayerSettings.model_fields.items():
        section = field.annotation
        if isinstance(section, type) and issubclass(section, Section):
            keys += [f"{name}.{key}" for key, own in section.model_fields.items() if not own.exclude]
        else:
            keys.append(name)
    return tuple(keys)


def as_typed(value: object) -> str:
    """A setting's value as a file or a command line has it."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def flatten(given: Mapping[Any, Any], allowed: tuple[str, ...] = ()) -> Settings:
    """Dotted keys from a mapping that may mix both forms. Keys are datapath keys, or else `allowed`."""
    flat: Settings = {}
    for key, value in _leaves(given, "", (*datapath_keys(), *allowed)):
        set_once(flat, key, value)
    return flat


def set_once(settings: Settings, key: str, value: Any) -> None:
    if key in settings:
        if key not in MAP_KEYS or value is None:
            raise SpecError(f"{key} is set twice")
        value = with_pe_changes(settings, {key: value})[key]
    settings[key] = value


def _leaves(given: Mapping[Any, Any], prefix: str, known: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        key, entry = split_entry(prefix + str(name).strip())
        key, value = plain_key(key), {entry: value} if entry else value
        if key == "pe" and value is None:  # The built-in PE.
            yield from (("pe.model", None), ("pe.verilog", None))
            continue
        if key in known:
            is_several = isinstance(value, Mapping | set) or (isinstance(value, list) and key not in ARRAY_KEYS)
            if is_several and key not in (*RECIPE_KEYS, *LIST_KEYS):
                raise SpecError(f"{key} takes a single value, not a list or a section")
            yield key, value
            continue
        inner = [candidate for candidate in known if candidate.startswith(key + ".")]
        if inner and isinstance(value, Mapping):
            yield from _leaves(value, key + ".", known)
        elif inner:
            raise SpecError(f"{key} is a section; set one of its keys, such as {inner[0]}")
        else:
            raise SpecError(f"unknown key '{key}'; {_nearest(key, known)}")


def _nearest(key: str, known: tuple[str, ...]) -> str:
    if key == "base":
        return "only a file can name a base preset"
    if key.startswith("formats."):
        return "formats are defined under a heading `formats:` in a file, each with all of its parameters"
    if key.endswith("<<"):
        return "YAML's merge keys are not supported"
    misplaced = [candidate for candidate in known if candidate.endswith("." + key)]
    if misplaced:
        return f"did you mean '{misplaced[-1]}'?" if len(misplaced) == 1 else f"choose from {', '.join(misplaced)}"
    section, dot, name = key.rpartition(".")
    siblings = [candidate.partition(".")[2] for candidate in known if candidate.startswith(section + ".")]
    if siblings:
        return suggest(name, siblings).replace("mean '", f"mean '{section}.")
    return suggest(key, known if dot else [*(k.partition(".")[0] for k in known), "layers", "formats", "base"])


def nest(flat: Mapping[str, Any]) -> Settings:
    nested: Settings = {}
    for key, value in flat.items():
        section, dot, name = key.partition(".")
        if dot:
            nested.setdefault(section, {})[name] = value
        else:
            nested[key] = value
    return nested


def as_saved(given: Settings, rules: Iterable[Settings]) -> Settings:
    """Complete a saved spec, so that it keeps its bits where it lacks a key. Other settings pass unchanged."""
    if len(given) < FULL_LISTING:
        return given
    used = {key for settings in (given, *rules) for key, value in settings.items() if value}
    return {key: value for key, (value, needs) in _UNLISTED.items() if used.intersection(needs)} | given


def overlaid(earlier: Settings, later: Settings) -> Settings:
    """Stack two layer rules. Later `bits` drop a register's earlier `format` and related keys, and vice versa."""
    dropped = {
        f"{stage}.{name}"
        for stage in REGISTERS
        for old, new in (("bits", "format"), ("format", "bits"))
        if earlier.get(f"{stage}.{old}") is not None and f"{stage}.{new}" in later
        for name in (old, "overflow", "fraction_bits", "flush_subnormals")
    }
    return {key: value for key, value in earlier.items() if key not in dropped} | with_pe_changes(earlier, later)


def merged(before: Settings, given: Settings) -> Settings:
    """Apply changes to a whole spec. Setting a register's `bits` or `format` resets the other and related keys."""
    settings, given = dict(before), with_pe_changes(before, given)
    if key_of(given.get("accumulator.bits")) == EXACT:
        given["accumulator.format"] = given.pop("accumulator.bits")
    if given.keys() & {"partial.format", "partial.bits"}:
        settings["partial.follows_accumulator"] = False
    last = (settings | given)["accumulator.format"]
    if key_of((settings | given)["partial.follows_accumulator"]) == "true" and _kind(last) == "float":
        given["partial.format"] = last
    for stage in REGISTERS:
        bits, fmt, was = f"{stage}.bits", f"{stage}.format", _kind(before[f"{stage}.format"])
        new = _kind(given[fmt]) if fmt in given else "fixed" if bits in given else was
        if new != was:
            fresh: Settings = {"format": None, "fraction_bits": None, "flush_subnormals": False}
            fresh["bits"] = 32 if stage == "accumulator" else None
            fresh["overflow"] = "ieee" if new == "float" else "saturate"
            if stage == "product":
                fresh["rounding"] = "nearest_even" if new == "float" else "floor"
            settings |= {key: value for name, value in fresh.items() if (key := f"{stage}.{name}") in settings}
        if fmt in given and given[fmt] is not None and given.get(bits) is None:
            given.pop(bits, None)
    if all(given.get(key, settings[key]) is None for key in ("partial.bits", "partial.format")):
        settings["partial.terms"] = None
    if key_of(given.get("requantize.method")) in (RequantizeMethod.FLOAT32, RequantizeMethod.FLOAT64):
        settings |= {"requantize.double_rounding": False, "requantize.shift": None}
    return _with_one_adc(settings, given)


def _with_one_adc(before: Settings, given: Settings) -> Settings:
    """An ADC's levels can be stated in several ways. A new statement drops the old one."""
    stated = {key.removeprefix("adc.") for key, value in given.items() if key.startswith("adc.") and value is not None}
    dropped: set[str] = set()
    if stated & {"bits", "levels"}:
        dropped |= {"levels", "thresholds", "values"}
    if stated & {"low", "high"}:
        dropped |= {"thresholds", "values"}
    if "thresholds" in stated:
        dropped |= {"levels", "low", "high", "values"}
    if "range" in stated and key_of(given["adc.range"]) != "fixed":
        dropped |= {"low", "high", "thresholds", "values"}
    settings = before | {f"adc.{name}": None for name in dropped} | given
    if "range" not in stated:
        is_fixed = any(settings[f"adc.{name}"] is not None for name in ("low", "high", "thresholds"))
        unfixed = "full" if before["adc.range"] == "fixed" else before["adc.range"]
        settings["adc.range"] = "fixed" if is_fixed else unfixed
    return settings


def _kind(fmt: object) -> str:
    return "fixed" if fmt is None else EXACT if key_of(fmt) in EXACT_NAMES else "float"


def check_widths(given: Settings, spec: LayerSettings) -> None:
    for stage in REGISTERS:
        level, bits = getattr(spec, stage), as_whole(given.get(f"{stage}.bits"))
        if level.format is not None and str(bits).isdecimal() and int(str(bits)) != level.bits:
            raise SpecError(
                f"{stage} has either bits or a format, and {level.format} has {level.bits} bits, not {bits}"
            )
