"""The PE's keys that hold lists and maps: how they are typed, stacked and stored.

A spec holds each as JSON text, which keeps it and its rules hashable.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import yaml

from hwsim.errors import SpecError
from hwsim.spec.yaml_text import Loader, parsing

PATH_KEYS = ("pe.verilog", "pe.include_dirs")
MAP_KEYS = ("pe.ports", "pe.parameters", "pe.defines", "pe.ties")
RECIPE_KEYS = (*PATH_KEYS, "pe.top", *MAP_KEYS)
"""The keys that synthesis reads."""
NEEDED_ROLES = {"a", "b", "out"}
_ALL_OTHERS = "*"
"""A map with this entry set to null drops the entries before it."""
_ENTRY = re.compile(rf"((?:.*\.)?(?:{'|'.join(map(re.escape, MAP_KEYS))}))\.([^.]+)", re.IGNORECASE)


def _items(given: Any) -> Any:
    """Read text as the spec holds it, or as typed: [x, y], {a: x}, or items with commas between them."""
    if not isinstance(given, str):
        return given
    if not given.startswith(("[", "{")):
        return [item.strip() for item in given.split(",")]
    try:
        return json.loads(given)
    except (ValueError, RecursionError):
        with parsing(SpecError):
            return yaml.load(given, Loader)


def paths(given: Any) -> list[str]:
    found = [given] if isinstance(given, os.PathLike) else [] if given is None else _items(given)
    if not isinstance(found, list | tuple) or not all(isinstance(x, str | os.PathLike) and x for x in found):
        raise SpecError("sources and include folders are a path, or a list of paths")
    return [os.fspath(path) for path in found]


def entries(given: Any) -> dict[str, Any]:
    """Read a map. A list has NAME=VALUE items, in which a bare NAME has the value 1."""
    found = {} if given is None else _items(given)
    if isinstance(found, list | tuple):
        parts = (str(item).partition("=") for item in found)
        return {name.strip(): value.strip() if equals else 1 for name, equals, value in parts}
    if not isinstance(found, Mapping):
        raise SpecError(f"ports, parameters, defines and ties are names with their values, as in W=8, not {given!r}")
    return {str(name): value for name, value in found.items()}


def split_entry(key: str) -> tuple[str, str]:
    """'pe.parameters.W' gives the map's key and 'W', whose case matters. Any other key is followed by ''."""
    found = _ENTRY.fullmatch(key.strip())
    return (found[1], found[2]) if found else (key, "")


def by_entry(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with a key of its own for each entry of a map, such as pe.parameters.W."""
    maps = {key: entries(settings[key]) for key in MAP_KEYS if settings.get(key)}
    single = {f"{key}.{name}": x for key, found in maps.items() for name, x in found.items() if name != _ALL_OTHERS}
    return {key: value for key, value in settings.items() if key not in maps} | single


def with_pe_changes(before: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Add what the changes imply. A PE in one language replaces one in the other, and a map keeps its other entries."""
    dropped: list[str] = []
    if given.get("pe.model") is not None or given.get("pe.verilog", True) is None:
        dropped += [*RECIPE_KEYS, "pe.latency"]
    if given.get("pe.verilog") is not None:
        dropped.append("pe.model")
    changes = {key: None for key in dropped if before.get(key) is not None} | dict(given)
    for key in MAP_KEYS:
        if given.get(key) is not None and key in before:
            changes[key] = _stacked(key, before[key], entries(given[key]))
    return changes


def _stacked(key: str, earlier: Any, later: dict[str, Any]) -> dict[str, Any]:
    """Ports that name a, b and out describe a whole module, so they replace the earlier ones."""
    if _ALL_OTHERS in later or (key == "pe.ports" and later.keys() >= NEEDED_ROLES):
        return later
    return ({_ALL_OTHERS: None} if earlier is None else entries(earlier)) | later


def as_in_a_rule(given: Any, applied: str | None) -> str:
    """A rule keeps only its own entries of a map, so that the others go on following the spec."""
    found = entries(applied)
    return json.dumps({name: found.get(name.strip()) for name in entries(given)}, sort_keys=True)


def as_stored(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings with lists, maps and names as a file has them. `prefix` is what their keys lack."""

    def stored(key: str, value: Any) -> Any:
        if value is not None and key in (*PATH_KEYS, *MAP_KEYS):
            return json.loads(value)
        return value and str(value) if key == "pe.model" else value

    return {key: stored(prefix + key, value) for key, value in settings.items()}
