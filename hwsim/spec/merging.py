"""How new settings meet those that a spec has: what they displace, and which would do nothing."""

from hwsim.errors import SpecError
from hwsim.formats.registry import key_of
from hwsim.spec import analog
from hwsim.spec.formats import EXACT_NAMES
from hwsim.spec.keys import Settings
from hwsim.spec.sections import EXACT, Datapath
from hwsim.spelling import as_whole


def merged(before: Settings, given: Settings) -> Settings:
    """A register has either `bits` or a `format`. Setting one drops the other, with what belonged to it."""
    settings, given = dict(before), dict(given)
    if key_of(given.get("accumulator.bits")) == EXACT:
        given["accumulator.format"] = given.pop("accumulator.bits")
    for stage in ("product", "partial", "accumulator"):
        bits, fmt, was = f"{stage}.bits", f"{stage}.format", _kind(before[f"{stage}.format"])
        new = _kind(given[fmt]) if fmt in given else "fixed" if bits in given else was
        if new != was:
            fresh: Settings = {
                "format": None,
                "bits": 32 if stage == "accumulator" else None,
                "flush_subnormals": False,
            }
            fresh |= {"overflow": "ieee" if new == "float" else "saturate", "fraction_bits": None}
            if stage == "product":
                fresh["rounding"] = "nearest_even" if new == "float" else "floor"
            settings |= {key: value for name, value in fresh.items() if (key := f"{stage}.{name}") in settings}
        if fmt in given and given[fmt] is not None and given.get(bits) is None:
            given.pop(bits, None)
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
        settings["adc.range"] = (
            "fixed" if is_fixed else "full" if before["adc.range"] == "fixed" else before["adc.range"]
        )
    return settings


def _kind(fmt: object) -> str:
    return "fixed" if fmt is None else EXACT if key_of(fmt) in EXACT_NAMES else "float"


def check_all_count(given: Settings, spec: Datapath, has_analog_layers: bool) -> None:
    for stage in ("product", "partial", "accumulator"):
        level, bits = getattr(spec, stage), as_whole(given.get(f"{stage}.bits"))
        if f"{stage}.overflow" in given and f"{stage}.bits" not in given and level.bits is None:
            raise SpecError(f"{stage}.overflow does nothing until {stage}.bits or {stage}.format is set")
        if level.format is not None and str(bits).isdecimal() and int(str(bits)) != level.bits:
            raise SpecError(
                f"{stage} has either bits or a format, and {level.format} has {level.bits} bits, not {bits}"
            )
    idle = [key for key in given if key.partition(".")[0] in analog.SECTIONS]
    if idle and not (spec.array.compute is analog.Compute.ANALOG or has_analog_layers or "array.compute" in given):
        raise SpecError(f"{idle[0]} does nothing until array.compute is analog")
    for keys, switches, is_on in _switched(spec):
        idle = [
            key for key, value in given.items() if key.startswith(keys) and value is not None and key != "tree.size"
        ]
        if idle and not is_on and not given.keys() & switches:
            raise SpecError(
                f"{idle[0]} does nothing until {' or '.join(switches)} is set{' to stochastic' * ('random' in keys)}"
            )


def _switched(spec: Datapath) -> list[tuple[str, list[str], object]]:
    """Keys by their beginning, the keys that switch them on, and whether those do."""
    return [
        ("fused.", ["fused.alignment_bits"], spec.fused.alignment_bits is not None),
        ("tree.", ["tree.format"], spec.tree.format),
        ("product.rounding", ["product.drop_bits", "product.format"], spec.product.drop_bits or spec.product.format),
        ("partial.rounding", ["partial.bits", "partial.format"], spec.partial.bits),
        ("partial.random_bits", ["partial.rounding"], spec.partial.rounding == "stochastic"),
        ("accumulator.random_bits", ["accumulator.rounding"], spec.accumulator.rounding == "stochastic"),
        ("cells.time", ["cells.drift", "cells.flicker_noise"], spec.cells.drift or spec.cells.flicker_noise),
        ("cells.compensate_drift", ["cells.drift"], spec.cells.drift or not spec.cells.compensate_drift),
        ("accumulator.nan", ["accumulator.format"], spec.accumulator.format),
    ]
