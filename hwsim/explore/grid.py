"""The points of a sweep: every combination of some spec keys' values."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, product
from typing import Any

import numpy as np

from hwsim.errors import SpecError
from hwsim.spec.keys import Settings, flatten
from hwsim.spec.reading import parse_assignment
from hwsim.spec.rules import apply_layer_changes

MOST_POINTS = 10_000
_WHOLE = r"[+-]?\d{1,20}"
_RANGE = re.compile(rf"({_WHOLE})\s*\.\.\s*({_WHOLE})(?:\s*:\s*(\d{{1,20}}))?")
_DECIMAL = re.compile(r"[+-]?(\d{1,20}\.?\d*|\.\d+)(e[+-]?\d{1,2})?", re.I)


class Grid:
    """Each key takes its values as Python objects, or as text such as `12..24`, `8..32:4` or `int4,int8`."""

    def __init__(self, varied: Mapping[str, Iterable[Any] | str]) -> None:
        self.values = {key: _listed(key, values) for key, values in varied.items()}
        if (size := math.prod(map(len, self.values.values()))) > MOST_POINTS:
            raise SpecError(f"the grid has {size:,} points, and the limit is {MOST_POINTS:,}; vary fewer values")
        # An unknown key is a slip in the whole sweep, where a bad value spoils only its own points.
        flatten(apply_layer_changes((), {key: values[0] for key, values in self.values.items()})[0])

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
