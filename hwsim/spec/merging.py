"""How new settings meet those that a spec has, and which of those they displace."""

from hwsim.errors import SpecError
from hwsim.formats.registry import key_of
from hwsim.spec.formats import EXACT_NAMES
from hwsim.spec.keys import Settings
from hwsim.spec.sections import EXACT, LayerSettings, Method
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
    if key_of(given.get("requantize.method")) == Method.FLOAT32:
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
        settings["adc.range"] = (
            "fixed" if is_fixed else "full" if before["adc.range"] == "fixed" else before["adc.range"]
        )
    return settings


def _kind(fmt: object) -> str:
    return "fixed" if fmt is None else EXACT if key_of(fmt) in EXACT_NAMES else "float"


def check_widths(given: Settings, spec: LayerSettings) -> None:
    for stage in ("product", "partial", "accumulator"):
        level, bits = getattr(spec, stage), as_whole(given.get(f"{stage}.bits"))
        if level.format is not None and str(bits).isdecimal() and int(str(bits)) != level.bits:
            raise SpecError(
                f"{stage} has either bits or a format, and {level.format} has {level.bits} bits, not {bits}"
            )
