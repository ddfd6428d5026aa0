"""The report of `hwsim faults`."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from hwsim.explore.faults.results import HEADINGS, share_cells
from hwsim.explore.reports import drawing
from hwsim.explore.reports.page import Content, Document, PageTable, Plot, cell, scored_notes, words
from hwsim.models.metrics import documented

_COLOURS = {"output": drawing.SKY, "answer": drawing.RED}


def content_of(found: Document) -> Content:
    content = Content(f"Faults in {found['model']} on {found['spec']['name']}", spec=found["spec"])
    content.figures = {heading: f"{found['shares'][key]['share']:.1%}" for key, heading in HEADINGS.items()}
    content.figures["faults"], content.notes = cell(found["shares"]["faults"]), [*found["notes"], *scored_notes(found)]
    caption = "The rest are masked. Whiskers are the interval of the share that changes the answer."
    if found["curve"]:
        title = f"Score against the error rate of the {words(found['curve']['site'])}"
        content.plots.append(Plot("error-rate", title, "A dot for each seed.", partial(_curve, found["curve"])))
    if found["by_pe"]:
        draw = partial(_array, found["by_pe"], found["spec"]["array"])
        content.plots.append(Plot("array", "The array's map", "A white PE has had no fault.", draw))
    content.plots.append(Plot("bits", "Outcomes by bit", caption, partial(_bits, found["by_bit"])))
    if found["by_layer"]:
        content.plots.append(Plot("layers", "Outcomes by layer", caption, partial(_layers, found["by_layer"])))
    for title, keys in (("site", ["site"]), ("layer", ["layer"]), ("bit", ["site", "bit"])):
        rows = [{key: str(one[key]) for key in keys} | share_cells(one) for one in found[f"by_{title}"]]
        content.tables.append(PageTable(f"By {title}", rows))
    return content


def _whiskers(groups: Sequence[Document]) -> tuple[list[float], list[list[float]]]:
    shares = [one["answer"]["share"] for one in groups]
    return shares, np.abs(np.transpose([one["answer"]["interval"] for one in groups]) - shares).tolist()


def _layers(layers: Sequence[Document], figure: Figure) -> None:
    axes, rows = drawing.row_for_each(figure, [one["layer"] for one in layers], "share of faults"), range(len(layers))
    answers, whiskers = _whiskers(layers)
    outputs = [one["output"]["share"] for one in layers]
    axes.barh(rows, outputs, 0.6, answers, color=_COLOURS["output"], label=HEADINGS["output"])
    axes.barh(rows, answers, 0.6, xerr=whiskers, color=_COLOURS["answer"], label=HEADINGS["answer"])
    drawing.percentages(axes.xaxis)
    drawing.legend_above(figure)


def _bits(bits: Sequence[Document], figure: Figure) -> None:
    sites = defaultdict(list)
    for one in bits:
        sites[one["site"]].append(one)
    panels = figure.subplots(
        1, len(sites), sharey=True, squeeze=False, width_ratios=[len(x) + 4 for x in sites.values()]
    )
    for axes, (site, own) in zip(panels[0], sites.items(), strict=True):
        places, (answers, whiskers) = [one["bit"] for one in own], _whiskers(own)
        labels = {key: heading if axes is panels[0, 0] else None for key, heading in HEADINGS.items()}
        outputs = [one["output"]["share"] for one in own]
        axes.bar(places, outputs, 0.8, answers, color=_COLOURS["output"], label=labels["output"])
        axes.bar(
            places,
            answers,
            yerr=whiskers,
            error_kw={"linewidth": 0.6},
            color=_COLOURS["answer"],
            label=labels["answer"],
        )
        axes.set(title=drawing.label(words(site)), xlabel="bit")
        drawing.whole_numbers(axes.xaxis)
    drawing.percentages(panels[0, 0].yaxis)
    drawing.legend_above(figure)


def _array(pes: Sequence[Document], array: Document, figure: Figure) -> None:
    rows, cols = np.transpose([one["pe"] for one in pes])
    for axes, title, shares in zip(
        figure.subplots(1, 2),
        ("not masked", "changes the answer"),
        ([1 - one["masked"]["share"] for one in pes], [one["answer"]["share"] for one in pes]),
        strict=True,
    ):
        grid = np.full((max(array["rows"], rows.max() + 1), max(array["cols"], cols.max() + 1)), np.nan)
        grid[rows, cols] = shares
        picture = axes.imshow(grid, "viridis", vmin=0, vmax=max(*shares, 0.01), interpolation="nearest")
        drawing.percentages(figure.colorbar(picture, shrink=0.8).ax.yaxis)
        axes.set(title=title, xlabel="column", ylabel="row")
        axes.grid(False)
        drawing.whole_numbers(axes.xaxis)
        drawing.whole_numbers(axes.yaxis)


def _curve(curve: Document, figure: Figure) -> None:
    axes, metric, scores = figure.subplots(), documented(curve, curve["metric"]), defaultdict[float, list[float]](list)
    for point in curve["points"]:
        scores[point["rate"]] += [point["score"]] * (point["score"] is not None)
    for rate, own in scores.items():
        axes.plot([rate] * len(own), own, "o", color=drawing.BLUE)
    axes.plot(
        list(scores), drawing.gaps([statistics.fmean(x) if x else None for x in scores.values()]), color=drawing.BLUE
    )
    if curve["sound"] is not None:
        axes.axhline(curve["sound"], color=drawing.GREY, linestyle="--", linewidth=1, label="without faults")
    axes.set(xscale="log", xlabel="bit error rate", ylabel=drawing.label(metric.title))
    drawing.plain_numbers(axes.xaxis)
    if metric.is_share:
        drawing.percentages(axes.yaxis)
    drawing.legend_above(figure)
