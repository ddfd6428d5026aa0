"""Dotted keys: flattening nested settings, and nesting them again."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from hwsim.errors import SpecError, suggest
from hwsim.spec.analog import ARRAY_KEYS
from hwsim.spec.base import Section
from hwsim.spec.sections import LayerSettings
from hwsim.spelling import plain_key

DOCUMENT_KEYS = ("version", "name", "description", "evidence")
Settings = dict[str, Any]


@cache
def datapath_keys() -> tuple[str, ...]:
    keys: list[str] = []
    for name, field in LayerSettings.model_fields.items():
        section = field.annotation
        is_section = isinstance(section, type) and issubclass(section, Section)
        keys += [f"{name}.{key}" for key in section.model_fields] if is_section else [name]  # type: ignore[union-attr]
    return tuple(keys)


def as_typed(value: object) -> str:
    """A setting's value as a file or a command line has it."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def flatten(given: Mapping[Any, Any], allowed: tuple[str, ...] = ()) -> Settings:
    """Dotted keys from a mapping that may mix both forms. Keys are datapath keys, or else `allowed`."""
    flat: Settings = {}
    for key, value in _leaves(given, "", (*datapath_keys(), *allowed)):
        if key in flat:
            raise SpecError(f"{key} is set twice")
        flat[key] = value
    return flat


def _leaves(given: Mapping[Any, Any], prefix: str, known: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        key = prefix + plain_key(name)
        if key in known:
            if isinstance(value, Mapping | set) or (isinstance(value, list) and key not in ARRAY_KEYS):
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


def overlaid(earlier: Settings, later: Settings) -> Settings:
    """`later` on top. Its `bits` drop an earlier `format` of that register, with what went with it, and vice versa."""
    dropped = {
        f"{stage}.{name}"
        for stage in ("product", "partial", "accumulator")
        for old, new in (("bits", "format"), ("format", "bits"))
        if earlier.get(f"{stage}.{old}") is not None and f"{stage}.{new}" in later
        for name in (old, "overflow", "fraction_bits", "flush_subnormals")
    }
    return {key: value for key, value in earlier.items() if key not in dropped} | later
