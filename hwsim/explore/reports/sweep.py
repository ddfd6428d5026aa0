"""The report of `hwsim sweep`."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from hwsim.explore import pareto
from hwsim.explore.grid import is_hardware
from hwsim.explore.pareto import Point, heading, is_seed
from hwsim.explore.reports import drawing
from hwsim.explore.reports.page import Content, Document, PageTable, Plot, cell, scored_notes, words
from hwsim.graph.report import inexact_text
from hwsim.models.metrics import Metric, builtin, documented, loss_of
from hwsim.spec.keys import as_typed

_MOST_NAMED, _MOST_AT_A_DOT, _MOST_TICKS = 12, 3, 16
# A label's width and height, as shares of the plot's.
_LABEL_WIDTH, _LABEL_HEIGHT = 0.1, 0.05


class _Accuracy(NamedTuple):
    metric: Metric
    in_float: float | None

    @property
    def key(self) -> str:
        return self.metric.name

    @property
    def name(self) -> str:
        return self.metric.title

    def loss(self, score: float) -> float:
        return loss_of(self.metric, score, self.in_float)


def content_of(sweep: Document) -> Content:
    points, (key, *costs) = sweep["points"], sweep["objectives"]
    accuracy = _Accuracy(documented(sweep, key), (sweep["float"] or {}).get(key))
    done = [point for point in points if point["error"] is None]
    scored = [point for point in done if pareto.figure(point, key) is not None]
    content = Content(f"A sweep of {sweep['model']}", notes=scored_notes(sweep), spec_title="Spec of the first point")
    content.spec = done[0]["spec"] if done else None
    best = min((pareto.figure(point, key) for point in scored), key=accuracy.loss, default=None)
    content.figures = {
        f"best {accuracy.name}": accuracy.metric.shown(best),
        f"float {accuracy.name}": accuracy.metric.shown(accuracy.in_float),
        "points": cell(len(points)),
        "on the Pareto front": cell(sum(point["pareto"] for point in points)),
        "failed": cell(len(points) - len(done) or None),
    }
    seeds = {varied for varied in sweep["varied"] if is_seed(varied)}
    for number, varied in enumerate(sweep["varied"] if scored else (), 1):
        caption = "A dot for each point." + " Lines join the means of the seeds." * (bool(seeds) and _has_lines(varied))
        draw = partial(_against, scored, varied, accuracy)
        content.plots.append(
            Plot(f"key-{number}", f"{accuracy.name[0].upper()}{accuracy.name[1:]} against {varied}", caption, draw)
        )
    for cost in costs:
        costed = [point for point in scored if pareto.figure(point, cost) is not None]
        if len({pareto.figure(point, cost) for point in costed}) > 1:
            caption = f"The front is over {', '.join([accuracy.name, *map(words, costs)])}. The line is the best "
            caption += f"{accuracy.name} within this one cost." + " Each dot is the mean of its seeds." * bool(seeds)
            name = "pareto-" + "".join(c if c.isalnum() else "-" for c in cost)
            draw = partial(_front, costed, cost, accuracy)
            content.plots.append(Plot(name, f"Pareto front: {words(cost)}", caption, draw))
    content.tables += _tables(sweep, done, accuracy.metric)
    return content


def _tables(sweep: Document, done: Sequence[Point], metric: Metric) -> list[PageTable]:
    varied, (accuracy, *costs) = sweep["varied"], sweep["objectives"]
    wanted = dict.fromkeys([*pareto.scores_beside(accuracy), *costs, *pareto.counts_of(done)])
    names = [name for name in wanted if name not in (accuracy, *varied)]
    intervals = pareto.intervals_of(done, metric)
    rows = [
        _settings(point)
        | {metric.title: metric.shown(pareto.figure(point, accuracy))}
        | {title: column[number] for title, column in intervals.items()}
        | {heading(name): _shown(name, pareto.stated(point, name)) for name in names}
        | {"Pareto": "yes" if point["pareto"] else ""}
        for number, point in enumerate(done)
    ]
    failures = [_settings(point) | {"error": point["error"]} for point in sweep["points"] if point["error"] is not None]
    front = {i for i, point in enumerate(done) if point["pareto"]}
    chips = {
        point["settings"][key]: {key: point["settings"][key]}
        | {x: point["spec"][x] for x in ("description", "evidence")}
        for key in filter(is_hardware, varied)
        for point in done
        if point["spec"]["description"] or point["spec"]["evidence"]
    }
    return [
        PageTable("Points", rows, len(varied), best=front),
        PageTable("Failed points", failures, len(varied) + 1),
        PageTable("Accelerators", list(chips.values()), 3, caption="Those that some point runs unchanged."),
    ]


def _shown(name: str, value: Any) -> str:
    if name == "inexact_share":
        return inexact_text(value)
    return metric.shown(value) if (metric := builtin(name)) else cell(value, ",.3f")


def _settings(point: Point) -> dict[str, str]:
    return {key: as_typed(value) for key, value in point["settings"].items()}


def _positions(axes: Axes, values: Sequence[Any]) -> list[float]:
    """Set up the x axis. Numbers lie at their values, and anything else in the order in which it was given."""
    distinct = list(dict.fromkeys(values))
    if not all(isinstance(value, int | float) and not isinstance(value, bool) for value in distinct):
        labels = [drawing.label(as_typed(value)) for value in distinct]
        slant = 60 if len(labels) > _MOST_TICKS else 30 if sum(map(len, labels)) > 60 else 0
        axes.set_xticks(range(len(distinct)), labels, rotation=slant, ha="right" if slant else "center")
        return [distinct.index(value) for value in values]
    if min(distinct) > 0 and statistics.median(distinct) < max(distinct) / 3:
        axes.set_xscale("log")
        drawing.plain_numbers(axes.xaxis)
    if len(distinct) <= _MOST_TICKS:
        axes.set_xticks(sorted(distinct))
    elif axes.get_xscale() == "linear" and all(isinstance(value, int) for value in distinct):
        drawing.whole_numbers(axes.xaxis)
    return list(values)


def _has_lines(key: str) -> bool:
    """Seeds and accelerators have no order for a line to follow."""
    return not (is_seed(key) or is_hardware(key))


def _against(points: Sequence[Point], key: str, accuracy: _Accuracy, figure: Figure) -> None:
    axes = figure.subplots()
    series: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for point, x in zip(points, _positions(axes, [point["settings"][key] for point in points]), strict=True):
        name = ", ".join(
            f"{other}={text}" for other, text in _settings(point).items() if other != key and not is_seed(other)
        )
        series[name][x].append(pareto.figure(point, accuracy.key))
    colours, is_named = drawing.COLOURS, len(series) <= _MOST_NAMED
    for number, (name, scores) in enumerate(series.items()):
        colour, places = colours[number % len(colours)] if is_named else drawing.SKY, sorted(scores)
        is_second_round = is_named and number >= len(colours)
        shown = drawing.label(name) if is_named and name else None
        dots = [(x, y) for x in places for y in scores[x]]
        axes.plot(*zip(*dots, strict=True), "x" if is_second_round else "o", color=colour, label=shown)
        if _has_lines(key):
            means = [statistics.fmean(scores[x]) for x in places]
            axes.plot(places, means, ":" if is_second_round else "-", color=colour)
    axes.set_xlabel(drawing.label(key))
    _accuracy_axis(axes, accuracy)
    drawing.legend_above(figure, max(1, min(4, 110 // (max(map(len, series)) + 10))))


def _front(points: Sequence[Point], cost: str, accuracy: _Accuracy, figure: Figure) -> None:
    axes, designs = figure.subplots(), defaultdict(list)
    for point in points:
        designs[", ".join(map(as_typed, pareto.design_of(point)))].append(point)
    places = {
        name: [statistics.fmean(pareto.figure(point, key) for point in seeds) for key in (cost, accuracy.key)]
        for name, seeds in designs.items()
    }
    front = [name for name, seeds in designs.items() if seeds[0]["pareto"]]
    beaten = [name for name in designs if name not in front]
    for names, colour, shown in ((beaten, "#a9b4ba", "beaten"), (front, drawing.GREEN, "on the front")):
        if names:
            axes.plot(*zip(*map(places.__getitem__, names), strict=True), "o", color=colour, markersize=5, label=shown)
    corners: list[list[float]] = []
    for x, y in sorted(map(places.__getitem__, front), key=lambda place: (place[0], accuracy.loss(place[1]))):
        if not corners or accuracy.loss(y) < accuracy.loss(corners[-1][1]):
            corners.append([x, y])
    if corners:
        end = [max(x for x, _ in places.values()), corners[-1][1]]
        axes.step(*zip(*corners, end, strict=True), where="post", color=drawing.GREEN, linewidth=1)
    _label_dots(axes, {name: places[name] for name in front}, corners)
    axes.set_xlabel(drawing.label(words(cost)))
    axes.xaxis.set_major_formatter(EngFormatter() if axes.get_xlim()[1] > 1e4 else "{x:g}")
    if all(x.is_integer() for x, _ in places.values()):
        drawing.whole_numbers(axes.xaxis)
    _accuracy_axis(axes, accuracy)
    drawing.legend_above(figure)


def _label_dots(axes: Axes, places: dict[str, list[float]], first: Sequence[list[float]]) -> None:
    """Name the designs at each dot, from `first` on. A dot that is too near a labelled one goes without."""
    width, height = axes.dataLim.width * _LABEL_WIDTH, axes.dataLim.height * _LABEL_HEIGHT
    labelled: list[list[float]] = []
    for x, y in (*first, *places.values()):
        if any(abs(x - other_x) <= width and abs(y - other_y) <= height for other_x, other_y in labelled):
            continue
        labelled.append([x, y])
        names = [drawing.label(name) for name, place in places.items() if place == [x, y]]
        if len(names) > _MOST_AT_A_DOT:
            names[_MOST_AT_A_DOT - 1 :] = [f"and {len(names) - _MOST_AT_A_DOT + 1} more"]
        axes.annotate("\n".join(names), (x, y), (4, 3), textcoords="offset points", fontsize=8)


def _accuracy_axis(axes: Axes, accuracy: _Accuracy) -> None:
    if accuracy.in_float is not None:
        axes.axhline(accuracy.in_float, color=drawing.GREY, linestyle="--", linewidth=1, label="float")
    axes.set_ylabel(drawing.label(accuracy.name))
    if accuracy.metric.is_share:
        drawing.percentages(axes.yaxis)
    elif accuracy.key == "perplexity" and axes.dataLim.ymax > 20 * axes.dataLim.ymin:
        axes.set_yscale("log")
        drawing.plain_numbers(axes.yaxis)
