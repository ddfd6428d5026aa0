"""The points of a sweep: every combination of some spec keys' values, on one accelerator or several."""

import fnmatch
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, product
from typing import Any

import numpy as np

from hwsim.errors import SpecError
from hwsim.io.spelling import plain_key
from hwsim.spec import Spec, load_spec, preset_names
from hwsim.spec.keys import Settings, flatten
from hwsim.spec.reading import parse_assignment
from hwsim.spec.rules import apply_layer_changes

MOST_POINTS = 10_000
_HARDWARE_KEYS = ("hw", "preset")
_WHOLE = r"[+-]?\d{1,20}"
_RANGE = re.compile(rf"({_WHOLE})\s*\.\.\s*({_WHOLE})(?:\s*:\s*(\d{{1,20}}))?")
_DECIMAL = re.compile(r"[+-]?(\d{1,20}\.?\d*|\.\d+)(e[+-]?\d{1,2})?", re.I)


class Grid:
    """Each key takes its values as Python objects, or as text such as `12..24`, `8..32:4` or `int4,int8`.

    The key `hw` takes presets and spec files, to which the other keys apply.
    """

    def __init__(self, varied: Mapping[str, Iterable[Any] | str]) -> None:
        self.values = {key: (_named if is_hardware(key) else _listed)(key, x) for key, x in varied.items()}
        self.hardware_key, *others = [key for key in varied if is_hardware(key)] or [""]
        if others:
            raise SpecError(f"{self.hardware_key} and {others[0]} mean the same; list all the values under one")
        if (size := math.prod(map(len, self.values.values()))) > MOST_POINTS:
            raise SpecError(f"the grid has {size:,} points, and the limit is {MOST_POINTS:,}; vary fewer values")
        # An unknown key is a slip in the whole sweep, where a bad value spoils only its own points.
        flatten(apply_layer_changes((), {key: x[0] for key, x in self.values.items() if not is_hardware(key)})[0])
        self._bases = {name: load_spec(name) for name in self.values.get(self.hardware_key, ())}

    @classmethod
    def parse(cls, assignments: Sequence[str]) -> "Grid":
        """Read KEY=VALUES, as typed on a command line."""
        varied: dict[str, str] = {}
        for key, text in map(parse_assignment, assignments):
            if key in varied:
                raise SpecError(f"{key} is varied twice; list its values once, as in {key}=A,B")
            varied[key] = text or "null"
        return cls(varied)

    @property
    def keys(self) -> list[str]:
        return list(self.values)

    def points(self) -> list[Settings]:
        """Every combination of values. The last key changes fastest."""
        return [dict(zip(self.values, values, strict=True)) for values in product(*self.values.values())]

    def split(self, point: Settings, usual: Spec) -> tuple[Spec, Settings]:
        """The spec that a point starts from, and its changes to that."""
        base = self._bases[point[self.hardware_key]] if self.hardware_key else usual
        return base, {key: value for key, value in point.items() if not is_hardware(key)}


def is_hardware(key: str) -> bool:
    return plain_key(key) in _HARDWARE_KEYS


def _named(key: str, given: Iterable[Any] | str) -> list[Any]:
    """Presets and files. A name with * stands for all the presets that match it."""
    names: list[str] = []
    for one in given.split(",") if isinstance(given, str) else given if isinstance(given, Iterable) else [given]:
        if not isinstance(one, str | os.PathLike) or not (name := str(one).strip()):
            raise SpecError(f"{key} takes the names of presets and spec files, not {one!r}")
        is_pattern = "*" in name and not os.path.isfile(name)
        if not (found := fnmatch.filter(preset_names(), name.lower()) if is_pattern else [name]):
            raise SpecError(f"{key}: no preset matches '{name}'; `hwsim presets` lists them")
        names += found
    return _listed(key, names)


def _listed(key: str, given: Iterable[Any] | str) -> list[Any]:
    if not isinstance(given, Iterable):
        raise SpecError(f"{key} takes a list of values to vary, not {given!r}")
    each = (x for part in given.split(",") for x in _parsed(key, part.strip())) if isinstance(given, str) else given
    values = [x.item() if isinstance(x, np.generic) else x for x in islice(each, MOST_POINTS + 1)]
    if len(values) > MOST_POINTS:
        raise SpecError(f"{key} has more values than the limit of {MOST_POINTS:,} points")
    if not values:
        raise SpecError(f"{key} has no values to vary")
    for value in values:
        if not isinstance(value, int | float | str | None) or (isinstance(value, float) and not math.isfinite(value)):
            raise SpecError(f"{key}: a varied value is a finite number, a name or None, not {value!r}")
    return list(dict.fromkeys(values))


def _parsed(key: str, text: str) -> Iterable[Any]:
    if found := _RANGE.fullmatch(text):
        first, last, step = (int(part) for part in found.groups("1"))
        if last < first or not step:
            raise SpecError(f"{key}: the range {text} is empty; write it upwards, as in 12..24 or 12..24:2")
        return range(first, last + 1, step)
    if not text or (".." in text and "/" not in text):
        raise SpecError(f"{key}: '{text}' is neither a value nor a range of whole numbers such as 12..24")
    if _DECIMAL.fullmatch(text):
        return [int(text) if re.fullmatch(_WHOLE, text) else float(text)]
    return [None if text.lower() in ("null", "none", "~") else text]
