"""The report of `hwsim sweep`."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hwsim.explore.reports import drawing
from hwsim.explore.reports.content import Content, Document, Plot, Table, cell
from hwsim.graph.tables import share, short

_SEEDS = ("seed", "read_seed")
_MOST_NAMED, _MOST_TICKS = 12, 16


class _Measure(NamedTuple):
    key: str
    name: str
    is_share: bool
    best: Any = max

    def of(self, point: Document) -> Any:
        return (point.get("simulated") or {}).get(self.key, point.get(self.key))

    def text(self, value: Any) -> str:
        return share(value) if self.is_share else cell(value)


_QUALITIES = (
    _Measure("top1", "top-1", True),
    _Measure("perplexity", "perplexity", False, min),
    _Measure("agreement", "agreement with float", True),
)


def content_of(sweep: Document) -> Content:
    points = sweep["points"]
    done = [point for point in points if point["error"] is None]
    content = Content(f"A sweep of {sweep['model']}", spec_title="Spec of the first point")
    content.spec = done[0].get("spec") if done else None
    content.figures = {"points": cell(len(points)), "failed": cell(len(points) - len(done) or None)}
    content.figures["on the Pareto front"] = cell(sum(point["pareto"] for point in points))
    qualities = [x for x in _QUALITIES if done and all(x.of(point) is not None for point in done)]
    if qualities:
        quality = qualities[0]
        exact = (sweep["float"] or {}).get(quality.key)
        content.figures[f"best {quality.name}"] = quality.text(quality.best(map(quality.of, done)))
        content.figures[f"float {quality.name}"] = quality.text(exact)
        for number, key in enumerate(sweep["varied"], 1):
            has_seeds = any(other in _SEEDS and other != key for other in sweep["varied"])
            caption = "A dot for each point" + (", and lines through the means of the seeds." if has_seeds else ".")
            draw = partial(_against, done, key, quality, exact)
            content.plots.append(Plot(f"key-{number}", f"{quality.name.capitalize()} against {key}", caption, draw))
    content.tables += _tables(points, qualities)
    return content


def _tables(points: Sequence[Document], qualities: Sequence[_Measure]) -> list[Table]:
    rows, failures = [], []
    for point in points:
        settings = {key: _setting(value) for key, value in point["settings"].items()}
        if point["error"] is not None:
            failures.append(settings | {"error": point["error"]})
            continue
        row = settings | {quality.name: quality.text(quality.of(point)) for quality in qualities}
        row |= {key: short(point.get(key)) for key in ("cycles", "overflows")}
        rows.append(row | {"Pareto": "yes" if point["pareto"] else ""})
    best, keys = {i for i, row in enumerate(rows) if row["Pareto"]}, len(points[0]["settings"]) if points else 0
    return [Table("Points", rows, keys, best=best), Table("Failed points", failures, keys + 1)]


def _setting(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _named(point: Document, without: Sequence[str] = ()) -> str:
    return ", ".join(f"{key}={_setting(value)}" for key, value in point["settings"].items() if key not in without)


def _positions(axes: Axes, values: Sequence[Any]) -> list[float]:
    """Along x: numbers at their values, and anything else in the order in which it was given."""
    texts = [_setting(value) for value in values]
    distinct = list(dict.fromkeys(texts))
    try:
        numbers = [float(text) for text in texts]
    except ValueError:
        slant = 30 if sum(map(len, distinct)) > 60 else 0
        labels = [drawing.label(text) for text in distinct]
        axes.set_xticks(range(len(distinct)), labels, rotation=slant, ha="right" if slant else "center")
        return [distinct.index(text) for text in texts]
    if min(numbers) > 0 and max(numbers) >= 16 * min(numbers) and statistics.median(set(numbers)) < max(numbers) / 3:
        axes.set_xscale("log")
        drawing.plain_numbers(axes.xaxis)
    if len(distinct) <= _MOST_TICKS:
        axes.set_xticks(sorted(set(numbers)))
    elif axes.get_xscale() == "linear" and all(number.is_integer() for number in numbers):
        drawing.whole_numbers(axes.xaxis)
    return numbers


def _against(points: Sequence[Document], key: str, quality: _Measure, exact: float | None, figure: Figure) -> None:
    axes = figure.subplots()
    series: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for point, x in zip(points, _positions(axes, [point["settings"][key] for point in points]), strict=True):
        series[_named(point, without=(key, *_SEEDS))][x].append(quality.of(point))
    colours, is_named = drawing.COLOURS, len(series) <= _MOST_NAMED
    for number, (name, scores) in enumerate(series.items()):
        colour, places = colours[number % len(colours)] if is_named else drawing.SKY, sorted(scores)
        dots = [(x, y) for x in places for y in scores[x]]
        axes.plot(*zip(*dots, strict=True), "o", color=colour)
        line = "" if key in _SEEDS else "-." if is_named and number >= len(colours) else "-"
        means, shown = [statistics.fmean(scores[x]) for x in places], drawing.label(name) if is_named else ""
        axes.plot(places, means, color=colour, linestyle=line, marker="" if line else "o", label=shown or None)
    if exact is not None:
        axes.axhline(exact, color=drawing.GREY, linestyle="--", linewidth=1, label="float")
    axes.set(xlabel=drawing.label(key), ylabel=quality.name)
    if quality.is_share:
        drawing.percentages(axes.yaxis)
    elif max(map(quality.of, points)) > 20 * min(map(quality.of, points)):
        axes.set_yscale("log")
        drawing.plain_numbers(axes.yaxis)
    drawing.legend_above(figure, max(1, min(4, 110 // (max(map(len, series)) + 8))))
