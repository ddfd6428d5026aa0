"""The report of `hwsim sweep`."""

import re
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
from hwsim.explore.reports.page import Content, Document, PageTable, Plot, cell, scored_notes
from hwsim.graph.report import inexact_text
from hwsim.models.metrics import Metric, builtin, documented, loss_of
from hwsim.spec.keys import as_typed

_MOST_NAMED, _MOST_TICKS = 12, 16
_SPEEDS, _PRICES = ("seconds", "cycles"), ("area", "energy", "pes", "sram_kib")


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
    if choice := sweep.get("choice"):
        taken = points[choice["point"]]
        content.notes.insert(0, pareto.advice(taken, choice["reason"]))
        content.figures |= {f"{heading(x)} of the design to take": _shown(x, taken) for x in ("seconds", "area")}
    moved = [cost for cost in dict.fromkeys([*costs, *_SPEEDS, *_PRICES]) if _moves(scored, cost)]
    speed = next((cost for cost in _SPEEDS if cost in moved), None)
    # An area has the PEs and the SRAM in it.
    for price in [x for x in _PRICES if x in moved and speed and (x in _PRICES[:2] or "area" not in moved)]:
        pair = [price, str(speed)]
        costed = [point for point in scored if None not in (pareto.figure(point, cost) for cost in pair)]
        title, caption = (
            f"{_capitalized(heading(pair[1]))} against {heading(price)}",
            "Ringed designs are on the Pareto front.",
        )
        content.plots.append(
            Plot(
                _file_name(pair[1], "against", price),
                title,
                caption,
                partial(_trade_off, sweep, costed, pair, accuracy),
            )
        )
    for varied in (varied for varied in sweep["varied"] if _depends_on(scored, key, varied)):
        caption = "A dot for each point." + " Lines join the means of the seeds." * (bool(seeds) and _has_lines(varied))
        title, draw = f"{_capitalized(accuracy.name)} against {varied}", partial(_against, scored, varied, accuracy)
        content.plots.append(Plot(_file_name(key, "against", varied), title, caption, draw))
    for cost in (cost for cost in costs if cost in moved and _moves(scored, key)):
        costed = [point for point in scored if pareto.figure(point, cost) is not None]
        caption = f"The front is over {', '.join([accuracy.name, *map(heading, costs)])}. The line is the best "
        caption += f"{accuracy.name} within this one cost." + " Each dot is the mean of its seeds." * bool(seeds)
        draw = partial(_front, costed, cost, accuracy)
        content.plots.append(Plot(_file_name("pareto", cost), f"Pareto front: {heading(cost)}", caption, draw))
    for name in (name for name in ("sqnr_db", *_SPEEDS) if not content.plots):  # Then show what else moved.
        other = _Accuracy(builtin(name) or Metric(name, heading(name), None, style="g"), None)
        known = [point for point in scored if pareto.figure(point, name) is not None]
        for varied in (varied for varied in sweep["varied"] if _depends_on(known, name, varied)):
            title, draw = f"{_capitalized(other.name)} against {varied}", partial(_against, known, varied, other)
            content.plots.append(Plot(_file_name(name, "against", varied), title, "A dot for each point.", draw))
    if len(scored) > 1 and not _moves(scored, key):
        content.notes.append(f"All points have the same {accuracy.name}.")
    content.tables += _tables(sweep, done, accuracy.metric)
    return content


def _moves(points: Sequence[Point], name: str) -> bool:
    return len({pareto.figure(point, name) for point in points} - {None}) > 1


def _depends_on(points: Sequence[Point], name: str, varied: str) -> bool:
    """Whether a figure differs between two points that differ in this key alone."""
    lines = defaultdict(list)
    for point in points:
        lines[tuple(x for key, x in point["settings"].items() if key != varied)].append(point)
    return any(_moves(line, name) for line in lines.values())


def _file_name(*words: str) -> str:
    return re.sub(r"[\W_]+", "-", "-".join(words)).strip("-").lower()


def _capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def _tables(sweep: Document, done: Sequence[Point], metric: Metric) -> list[PageTable]:
    varied, (accuracy, *costs) = sweep["varied"], sweep["objectives"]
    wanted = dict.fromkeys([*pareto.scores_beside(accuracy), *costs, *pareto.counts_of(done)])
    names = [name for name in wanted if name not in (accuracy, *varied)]
    intervals = pareto.intervals_of(done, metric)
    rows = [
        _settings(point)
        | {metric.title: metric.shown(pareto.figure(point, accuracy))}
        | {title: column[number] for title, column in intervals.items()}
        | {heading(name): _shown(name, point) for name in names}
        | {"Pareto": pareto.mark(point, "yes")}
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


def _shown(name: str, point: Point) -> str:
    value = pareto.stated(point, name)
    if name == "inexact_share":
        return inexact_text(value)
    return metric.shown(value) if (metric := builtin(name)) else pareto.cost_text(name, point) or cell(value, ",.3f")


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
    first = sorted(front, key=lambda name: places[name] not in corners)
    drawing.label_dots(axes, {name: (places[name][0], places[name][1]) for name in first})
    axes.set_xlabel(drawing.label(heading(cost)))
    axes.xaxis.set_major_formatter(EngFormatter() if axes.get_xlim()[1] > 1e4 else "{x:g}")
    if all(x.is_integer() for x, _ in places.values()):
        drawing.whole_numbers(axes.xaxis)
    _accuracy_axis(axes, accuracy)
    drawing.legend_above(figure)


def _trade_off(
    sweep: Document, points: Sequence[Point], costs: Sequence[str], accuracy: _Accuracy, figure: Figure
) -> None:
    axes, (across, up) = figure.subplots(), ([pareto.figure(point, cost) for point in points] for cost in costs)
    scores = [pareto.figure(point, accuracy.key) for point in points]
    rings = ["black" if point["pareto"] else "none" for point in points]
    if len(set(scores)) > 1:
        colours = "viridis_r" if accuracy.loss(max(scores)) > accuracy.loss(min(scores)) else "viridis"
        bar = figure.colorbar(
            axes.scatter(across, up, 28, scores, cmap=colours, edgecolors=rings), label=drawing.label(accuracy.name)
        )
        if accuracy.metric.is_share:
            drawing.percentages(bar.ax.yaxis)
    else:
        axes.scatter(across, up, 28, drawing.SKY, edgecolors=rings)
        axes.set_title(f"All have {drawing.label(accuracy.name)} {accuracy.metric.shown(scores[0])}", fontsize=9)
    for name, values, cost in zip("xy", (across, up), costs, strict=True):
        axis, is_wide = getattr(axes, f"{name}axis"), 0 < 10 * min(values) < max(values)
        axes.set(**{f"{name}scale": "log" if is_wide else "linear", f"{name}label": drawing.label(heading(cost))})
        drawing.plain_numbers(axis)
        if is_wide and max(values) < 1000 * min(values):
            drawing.three_ticks_a_decade(axis)
        axis.set_major_formatter(EngFormatter(pareto.unit_of(cost, points[0]) or "") if cost != "area" else "{x:g}")
        for limit in (limit for limit in sweep.get("limits", ()) if limit["name"] == cost):
            line = axes.axvline if name == "x" else axes.axhline
            line(limit["bound"], color=drawing.RED, linestyle="--", linewidth=1, label=drawing.label(limit["text"]))
    if choice := sweep.get("choice"):
        taken = sweep["points"][choice["point"]]
        shown = drawing.label("take " + pareto.named(taken))
        axes.plot(*([pareto.figure(taken, cost)] for cost in costs), "*", color=drawing.RED, markersize=14, label=shown)
    drawing.legend_above(figure, 1 if choice else 4)


def _accuracy_axis(axes: Axes, accuracy: _Accuracy) -> None:
    if accuracy.in_float is not None:
        axes.axhline(accuracy.in_float, color=drawing.GREY, linestyle="--", linewidth=1, label="float")
    axes.set_ylabel(drawing.label(accuracy.name))
    if accuracy.metric.is_share:
        drawing.percentages(axes.yaxis)
    elif accuracy.key == "perplexity" and axes.dataLim.ymax > 20 * axes.dataLim.ymin:
        axes.set_yscale("log")
        drawing.plain_numbers(axes.yaxis)
