"""A finished sweep as a document, a table and a CSV file."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from hwsim.errors import printable
from hwsim.explore.pareto import (
    COSTS,
    Point,
    advice,
    cost_text,
    counts_of,
    heading,
    intervals_of,
    mark,
    metric_named,
    scores_beside,
    stated,
)
from hwsim.explore.sweep.designs import Limit
from hwsim.graph.report import inexact_text
from hwsim.graph.tables import as_html, as_text, plain_table, short
from hwsim.io import StrPath
from hwsim.io.writing import replacing
from hwsim.models.metrics import Metric, about
from hwsim.spec.keys import as_typed

_INTERVALS = ("score_low", "score_high", "difference", "difference_low", "difference_high")
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(repr=False)
class Sweep:
    model: str
    varied: list[str]
    metric: Metric
    costs: list[str]
    float_model: dict[str, Any] | None
    points: list[Point]
    reused: int
    """How many of the points were in the store already."""
    limits: Sequence[Limit] = ()
    choice: tuple[int, str] | None = None
    """The number of the point to take, and why."""

    @property
    def objectives(self) -> list[str]:
        return [self.metric.name, *self.costs]

    @property
    def front(self) -> list[Point]:
        return [point for point in self.points if point["pareto"]]

    @property
    def failed(self) -> list[Point]:
        return [point for point in self.points if point["error"] is not None]

    def to_dict(self) -> dict[str, Any]:
        head = {"model": self.model, "varied": self.varied, "objectives": self.objectives} | about(self.metric)
        head["limits"] = [{"name": x.name, "bound": x.bound, "text": x.text} for x in self.limits]
        head["choice"] = self.choice and dict(zip(("point", "reason"), self.choice, strict=True))
        return head | {"float": self.float_model, "reused": self.reused, "points": self.points}

    def save_csv(self, path: StrPath) -> None:
        figures = [*scores_beside(self.objectives[0]), *COSTS, *counts_of(self.points)]
        names = list(
            dict.fromkeys(
                [
                    *self.varied,
                    *figures,
                    "wall_seconds",
                    *_INTERVALS,
                    "meets_limits",
                    "output_sha256",
                    "pareto",
                    "error",
                ]
            )
        )
        rows: list[list[Any]] = [
            ["model", *names],
            *([self.model, *(_ends(point).get(x, stated(point, x)) for x in names)] for point in self.points),
        ]
        with replacing(path) as scratch, open(scratch, "w", newline="", encoding="utf-8", errors="replace") as file:
            csv.writer(file).writerows([_csv_cell(cell) for cell in row] for row in rows)

    def view(self) -> RenderableType:
        headings, *rows = self._cells()
        table = plain_table(left=len(self.varied))
        for position, title in enumerate(headings):
            table.add_column(Text(title), justify="left" if position < len(self.varied) else "right", overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        return Group(Text(printable(self.model) + "\n", "bold"), table, Text("\n" + "\n".join(self._notes())))

    def __repr__(self) -> str:
        return as_text(self.view())

    def _repr_html_(self) -> str:
        return as_html(self.view())

    def _cells(self) -> list[list[str]]:
        wanted = dict.fromkeys([*scores_beside(self.objectives[0]), *self.costs, *counts_of(self.points)])
        columns = {name: [stated(point, name) for point in self.points] for name in (*self.varied, *wanted)}
        names = [name for name in wanted if self._tells_more(name, columns)]
        shown = {heading(x, self.metric): [_shown(x, point, self.metric) for point in self.points] for x in names}
        if names[:1] == [self.metric.name]:
            shown = dict([*shown.items()][:1]) | intervals_of(self.points, self.metric) | shown
        rows = [[*self.varied, *shown, "Pareto"]]
        for point, *figures in zip(self.points, *shown.values(), strict=True):
            rows.append([*map(as_typed, point["settings"].values()), *figures, mark(point, "*")])
        return [[printable(cell) for cell in row] for row in rows]

    def _tells_more(self, name: str, columns: dict[str, list[Any]]) -> bool:
        """Whether a column is worth showing. An empty one is not, nor accumulator_bits beside accumulator.bits."""
        pairs = zip(columns[name], columns.get(name.replace("_", "."), ()), strict=False)
        repeats = name.replace("_", ".") in self.varied and all(own in (None, key) for own, key in pairs)
        return name not in self.varied and not repeats and any(x is not None for x in columns[name])

    def _notes(self) -> list[str]:
        metric, titles = self.metric, ", ".join(heading(name, self.metric) for name in self.objectives)
        notes = [f"* No other point is as good in {titles} and better in one of them."]
        if not self.front:
            notes = ["There is no Pareto front, which needs labels or the float model, and a design that never fails."]
        if self.limits and not any(point.get("meets_limits") for point in self.points):
            notes = [f"No point has {' and '.join(limit.text for limit in self.limits)}."]
        if metric.better is None:
            notes.append(f"Scores rank by their distance from float's, unless you set {metric.title}.higher_is_better.")
        if self.float_model and any(point.get("against") == "float" for point in self.points):
            notes.insert(0, "The scores are against the float model's outputs.")
        elif (exact := self.float_model or {}).get("score") is not None:
            within = exact["interval"] and f" (95% interval {metric.shown_interval(exact['interval'])})"
            notes.insert(0, f"Float {metric.title}: {metric.shown(exact['score'])}{within or ''}")
        if len(self.points) == 1 and not self.failed:
            notes.append(f"Output SHA-256: {self.points[0]['output_sha256']}")
        if self.reused:
            notes.append(f"{self.reused:,} of {len(self.points):,} points were in the store already.")
        for point in self.failed:
            settings = " ".join(f"{key}={as_typed(value)}" for key, value in point["settings"].items())
            notes.append(f"Failed at {settings}: {point['error']}")
        if self.choice:
            notes.append(advice(self.points[self.choice[0]], self.choice[1]))
        return [printable(note) for note in notes]


def _ends(point: Point) -> dict[str, float | None]:
    gap = point.get("difference") or {}
    own, paired = (x.get("interval") or (None, None) for x in (point.get("simulated", {}), gap))
    ends = dict(zip(_INTERVALS, (*own, gap.get("score"), *paired), strict=True))
    return ends | {"wall_seconds": point.get("simulated", {}).get("seconds")}


def _shown(name: str, point: Point, own: Metric) -> str:
    value = stated(point, name)
    if metric := metric_named(name, own):
        return metric.shown(value)
    if name == "inexact_share":
        return inexact_text(value)
    if isinstance(value, str):
        return value
    if text := cost_text(name, point):
        return text
    return f"{value:,.3f}" if isinstance(value, float) else short(value)


def _csv_cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    if not isinstance(value, str):
        return as_typed(value) if isinstance(value, bool) else value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
