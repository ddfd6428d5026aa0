"""What a point of a sweep costs, and which points no other one beats."""

import math
import operator
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hwsim.errors import OperandError, suggest
from hwsim.explore.cost_text import with_unit
from hwsim.explore.grid import Grid
from hwsim.io.spelling import plain_key
from hwsim.models.metrics import Metric, builtin
from hwsim.spec.keys import as_typed

DEFAULT_COSTS = ("accumulator_bits", "weight_bits", "cycles", "adc_bits")
_OF_A_DESIGN = ("seconds", "energy", "area", "pes", "sram_kib")
COSTS = (*DEFAULT_COSTS, "conversions", "macs", "overflows", *_OF_A_DESIGN, "dram_bits", "first_token_seconds")
SEEDS = ("seed", "read_seed")
_SIZES = (
    "partial.bits",
    "product.bits",
    "requantize.multiplier_bits",
    "nonlinear.entries",
    "array.vector_lanes",
    "memory.dram_gb_per_s",
    "array.clock_mhz",
)

_HEADINGS = {"inexact_share": "inexact", "seconds": "time", "area": "area, mm²", "pes": "PEs", "sram_kib": "SRAM KiB"}

Point = dict[str, Any]


def check_costs(names: Sequence[str], grid: Grid) -> None:
    numeric = _numeric_keys(grid)
    for name in names:
        if name not in (*COSTS, *numeric):
            raise OperandError(
                f"cannot minimize '{name}', which is no cost and no varied number; {suggest(name, [*COSTS, *numeric])}"
            )


def default_costs(points: Sequence[Point], grid: Grid) -> list[str]:
    """The usual costs that the points have, and any varied size that those do not cover."""
    values = {name: {figure(point, name) for point in points} - {None} for name in (*DEFAULT_COSTS, *_OF_A_DESIGN)}
    # Seconds stand for cycles, and an area for the PEs and the SRAM.
    covered = {*["cycles"] * bool(values["seconds"]), *["pes", "sram_kib"] * (len(values["area"]) > 1)}
    names = [
        name for name, found in values.items() if len(found) > (name in ("pes", "sram_kib")) and name not in covered
    ]
    return [*names, *(key for key in _numeric_keys(grid) if key.lower() in _SIZES)]


def _numeric_keys(grid: Grid) -> list[str]:
    return [key for key, values in grid.values.items() if all(isinstance(x, int | float) for x in values)]


def heading(name: str, metric: Metric | None = None) -> str:
    """A figure's name for people. `metric` is the sweep's, which may be a user's own."""
    scored = metric_named(name, metric)
    return scored.title if scored else _HEADINGS.get(name, name.replace("_", " "))


def unit_of(name: str, point: Point) -> str | None:
    if name == "energy" and (energy := point.get("costs", {}).get("energy")):
        return energy["unit"]  # type: ignore[no-any-return]
    return "s" if name.endswith("seconds") else None


def cost_text(name: str, point: Point) -> str | None:
    """A time or an energy with its unit, an area or a memory's size. None for any other figure."""
    is_amount = name.endswith("seconds") or name in ("energy", "area", "sram_kib")
    return with_unit(figure(point, name), unit_of(name, point)) if is_amount else None


def named(point: Point) -> str:
    return " ".join(f"{key}={as_typed(value)}" for key, value in point["settings"].items() if not is_seed(key))


def advice(point: Point, reason: str) -> str:
    return f"Take {named(point) or 'the one design'}: {reason}."


def mark(point: Point, on_the_front: str) -> str:
    if point["error"] is not None:
        return "failed"
    return "past a limit" if not point.get("meets_limits", True) else on_the_front * point["pareto"]


def metric_named(name: str, own: Metric | None) -> Metric | None:
    return own if own is not None and own.name == name else builtin(name)


def scores_beside(accuracy: str) -> list[str]:
    """The scores that a table shows, with the front's first."""
    return list(dict.fromkeys([accuracy, "sqnr_db", "r2", "agreement"]))


def intervals_of(points: Sequence[Point], metric: Metric) -> dict[str, list[str]]:
    """A table's column of intervals: those of the difference from float where there is one, and else the scores'."""
    is_paired = any(point.get("difference") and point.get("against") == "labels" for point in points)
    key, sign = ("difference", "+") if is_paired else ("simulated", "")
    ends = [(point.get(key) or {}).get("interval") for point in points]
    title = "minus float, 95%" if is_paired else "95% interval"
    return {title: [metric.shown_interval(x, sign) for x in ends]} if any(ends) else {}


def design_of(point: Point) -> tuple[Any, ...]:
    """The point's varied values, without its seeds."""
    return tuple(value for key, value in point["settings"].items() if not is_seed(key))


def is_seed(key: str) -> bool:
    return plain_key(key.rpartition(".")[2]) in SEEDS


def figure(point: Point, name: str) -> Any:
    """An accuracy, a cost or a varied key. None where the point has no such figure."""
    places = (point["settings"], point.get("cost_figures", {}), point.get("simulated", {}), point)
    return next((place[name] for place in places if name in place), None)


def stated(point: Point, name: str) -> Any:
    """A figure for a table, in which an empty cell must not pass for no overflows."""
    value = figure(point, name)
    return "unknown" if name == "overflows" and value is None and point["error"] is None else value


def counts_of(points: Sequence[Point]) -> list[str]:
    """The figures that say how often sums went wrong."""
    return ["overflows", *["inexact_share"] * any(point.get("inexact_share") is not None for point in points)]


def on_front(
    points: Sequence[Point], accuracy: str, costs: Sequence[str], loss: Callable[[float], float] = operator.neg
) -> list[bool]:
    """Points that differ only in their seeds are one design, judged by its means: nobody can order a lucky chip."""
    by_design = defaultdict(list)
    for number, point in enumerate(points):
        by_design[design_of(point)].append(number)
    is_scored = [
        point["error"] is None and point.get("meets_limits", True) and figure(point, accuracy) is not None
        for point in points
    ]
    designs = {design: numbers for design, numbers in by_design.items() if all(is_scored[n] for n in numbers)}

    def mean(numbers: list[int], name: str) -> float:
        values = [figure(points[number], name) for number in numbers]
        return math.inf if None in values else float(statistics.mean(values))

    losses = np.array([[loss(mean(x, accuracy)), *(mean(x, name) for name in costs)] for x in designs.values()])
    front = {
        number
        for numbers, own in zip(designs.values(), losses, strict=True)
        if not math.isnan(own[0]) and not ((losses <= own).all(axis=1) & (losses < own).any(axis=1)).any()
        for number in numbers
    }
    return [number in front for number in range(len(points))]
