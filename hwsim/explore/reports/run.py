"""The report of `hwsim run`, with what `--errors` and `--costs` add."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from hwsim.explore.cost_text import cost_notes, cost_rows, with_unit
from hwsim.explore.reports import drawing
from hwsim.explore.reports.page import Content, Document, PageTable, Plot, cell, scored_notes, words
from hwsim.graph.report import UNSEEN_OVERFLOWS, LayerReport, count_text, inexact_text, layer_cells
from hwsim.graph.tables import share, short
from hwsim.models.metrics import documented

_CAUSES = {"weights": "o", "inputs": "s", "accumulation": "^", "analog": "D"}
"""Each cause has its own marker, for papers in black and white."""
_LABELLED = 8
_TRAFFIC = {"inputs": "input_traffic_bits", "weights": "weight_traffic_bits", "sums": "sum_traffic_bits"}


def content_of(run: Document) -> Content:
    layers = run["layers"]
    content = Content(f"{run.get('model', 'A model')} on {run['accelerator']}", _figures(run), spec=run.get("spec"))
    content.notes += [*scored_notes(run), *run["notes"]]
    if run["overflows"] is None:
        content.notes.append(UNSEEN_OVERFLOWS)
        caption = "The share of each layer's sums that differ from exact arithmetic on the same operands."
        content.plots.append(Plot("inexact", "Inexact sums by layer", caption, partial(_inexact, layers)))
    if run["float_ops"]:
        content.notes.append(f"{len(run['float_ops']):,} steps ran in float, beside the array.")
    if made := run.get("generation"):
        content.notes.append(f"Generated: {made['prompt']}{made['text']}")
    if any(layer["observed_bits"] or layer["proven_bits"] for layer in layers):
        caption = "The bits that each layer's sums needed on these samples, and the bits that no input can overflow."
        content.plots.append(Plot("headroom", "Accumulator headroom", caption, partial(_headroom, layers)))
    for key, title, caption in (
        ("sqnr_db", "SQNR", "Each layer's output against the float model's, with the errors of earlier layers."),
        ("snr_db", "Analog SNR", "Each layer's accumulators against a digital array's, on the same inputs."),
    ):
        if any(layer[key] is not None for layer in layers):
            draw = partial(_bars, layers, key, f"{title} (dB)")
            content.plots.append(Plot(key.removesuffix("_db"), f"{title} by layer", caption, draw))
    if layers and not content.plots:
        content.plots.append(Plot("macs", "Work by layer", "For one sample.", partial(_bars, layers, "macs", "MACs")))
    if chips := run.get("chips"):
        caption = f"Everything else on this page is the chip of seed {chips['seeds'][0]}."
        content.plots.append(Plot("chips", "Accuracy over chips", caption, partial(_chips, chips)))
    content.tables.append(_layers(run))
    if run.get("errors"):
        _add_errors(content, run["errors"])
    if run.get("costs"):
        _add_costs(content, run["costs"])
    content.tables.append(_off_array(run["off_array"]))
    return content


def _figures(run: Document) -> dict[str, str]:
    figures: dict[str, str] = {}
    chips = run.get("chips") or {}
    metric = documented(run, run.get("metric", "top1"))
    title = metric.title + " against float" * (run.get("against") == "float")
    for side in ("simulated", "float", "difference") if run.get("against") != "float" else ("simulated",):
        score, sign = run.get(side) or {}, "+" * (side == "difference")
        label = "minus float" if sign else f"{side} {title}"
        within = f" (95%: {metric.shown_interval(score['interval'], sign)})" if score.get("interval") else ""
        figures[label + within] = metric.shown(score.get("score", score.get(metric.name)), sign)
    return figures | {
        "agreement with float": share(run.get("agreement")),
        "SQNR of the outputs, dB": cell(run.get("sqnr_db"), ".1f"),
        "R² against float": share(run.get("r2")),
        f"mean {metric.title} of the chips": metric.shown(chips.get("mean")),
        "yield": share(chips.get("yield")),
        "samples": cell(run["samples"]),
        "cycles a sample": short(run["cycles"]),
        "overflows": count_text(run["overflows"]),
        "inexact sums": inexact_text(run.get("inexact_share")),
    }


def _layers(run: Document) -> PageTable:
    layers = run["layers"]
    rows = [layer_cells(LayerReport.from_dict(layer)) for layer in layers]
    caption = f"MACs and cycles are for one sample; the other counts are over {run['samples']:,}."
    caption += f" Output SHA-256: {digest}" if (digest := run.get("output_sha256")) else ""
    return PageTable(
        "Layers", rows, bad={i for i, x in enumerate(layers) if x["overflows"] or x["nans"]}, caption=caption
    )


def _off_array(steps: Sequence[Document]) -> PageTable:
    rows = [{"step": x["name"], "op": x["op"], "runs as": x["place"], "clipped": cell(x["clipped"])} for x in steps]
    return PageTable("Beside the array", rows, words=3)


def _headroom(layers: Sequence[Document], figure: Figure) -> None:
    axes = drawing.row_for_each(figure, [layer["name"] for layer in layers], "accumulator bits")
    for name, colour, height, bits in (
        ("proven safe", drawing.PALE, 0.8, [x["proven_bits"] for x in layers]),
        ("needed", drawing.BLUE, 0.5, [None if x["overflows"] else x["observed_bits"] for x in layers]),
        ("needed, and overflowed", drawing.RED, 0.5, [x["observed_bits"] if x["overflows"] else None for x in layers]),
    ):
        if rows := [row for row, width in enumerate(bits) if width]:
            axes.barh(rows, drawing.gaps([bits[row] for row in rows]), height, color=colour, label=name)
    widths = [layer["accumulator_bits"] for layer in layers]
    edges = [row - 0.5 for row in range(len(layers) + 1)]
    axes.stairs(widths, edges, orientation="horizontal", baseline=None, color="black", linewidth=1.3, label="register")
    drawing.whole_numbers(axes.xaxis)
    drawing.legend_above(figure)


def _bars(layers: Sequence[Document], key: str, quantity: str, figure: Figure) -> None:
    axes = drawing.row_for_each(figure, [layer["name"] for layer in layers], quantity)
    axes.barh(range(len(layers)), drawing.gaps([layer[key] for layer in layers]), 0.6, color=drawing.BLUE)


def _inexact(layers: Sequence[Document], figure: Figure) -> None:
    _bars([layer for layer in layers if layer["overflows"] is None], "inexact_share", "inexact sums", figure)
    figure.axes[0].set_xlim(left=0)
    drawing.percentages(figure.axes[0].xaxis)


def _chips(chips: Document, figure: Figure) -> None:
    axes = figure.subplots()
    metric, scores = documented(chips, chips["metric"]), chips["scores"]
    axes.ecdf(scores, complementary=metric.better != "lower", color=drawing.BLUE, label=f"{len(scores):,} chips")
    if chips["required"] is not None:
        axes.axvline(chips["required"], color=drawing.RED, linestyle="--", label="required")
    axes.set(xlabel=drawing.label(metric.title), ylabel="chips that reach it")
    if metric.is_share:
        drawing.percentages(axes.xaxis)
    drawing.percentages(axes.yaxis)
    drawing.legend_above(figure)


def _add_errors(content: Content, errors: Sequence[Document]) -> None:
    ranked = sorted(errors, key=lambda layer: layer["rank"])
    caption = "Signal over each layer's own error, so lower is worse. Layers are ranked by their effect on the output."
    if any(layer["cause"] for layer in ranked):
        content.plots.append(Plot("errors", "Error by cause", caption, partial(_causes, ranked)))
    rows = [
        {"layer": layer["name"], "main cause": cell(layer["cause"]), "rank": cell(layer["rank"])}
        | {f"{part} dB": cell(layer[f"{part}_db"], ".1f") for part in (*_CAUSES, "total", "output")}
        for layer in ranked
    ]
    content.tables.append(PageTable("Errors", rows, words=2, caption=caption))


def _add_costs(content: Content, costs: Document) -> None:
    layers, total, energy, (caption, *notes) = costs["layers"], costs["total"], costs["energy"], cost_notes(costs)
    content.notes += notes
    content.figures["time"] = with_unit(total["seconds"], "s")
    content.figures["energy"] = with_unit(total["energy"], energy and energy["unit"])
    content.figures["area, mm²"] = cell(costs["area"] and costs["area"]["mm2"])
    if layers and total["seconds"] and costs["roofline"]["dram_gb_per_s"]:
        text = "Layers on the slope wait for DRAM, and those far below the roof idle PEs. The slowest are named."
        content.plots.append(Plot("roofline", "Roofline", text, partial(_roofline, layers, costs["roofline"])))
    if layers and total["seconds"]:
        parts = {
            "array": [x["cycles"] - x["stall_cycles"] - x["vector_cycles"] for x in layers],
            "vector unit": [x["vector_cycles"] for x in layers],
            "waiting for DRAM": [x["stall_cycles"] for x in layers],
        }
        times = {name: np.multiply(cycles, total["seconds"] / total["cycles"]) for name, cycles in parts.items()}
        content.plots.append(Plot("time", "Time by layer", caption, partial(_stacked, layers, times, "time", "s")))
    if layers and total["energy"]:
        spent = {words(event): [x["energy_by_event"][event] for x in layers] for event in energy["by_event"]}
        draw = partial(_stacked, layers, spent, "energy", energy["unit"] or "")
        content.plots.append(Plot("energy", "Energy by layer", caption, draw))
    if layers:
        moved = {name: [x[key] for x in layers] for name, key in _TRAFFIC.items()}
        draw = partial(_stacked, layers, moved, "bits across the array's edge", "")
        content.plots.append(Plot("traffic", "Operand traffic", caption, draw))
    content.tables.append(PageTable("Costs", cost_rows(costs), caption=caption))


def _roofline(layers: Sequence[Document], roof: Document, figure: Figure) -> None:
    axes, peak, slope = figure.subplots(), roof["macs_per_second"], roof["dram_gb_per_s"] * 1e9
    timed = [x for x in layers if x["seconds"] and x["macs"]]
    # A layer that moves nothing lies at the right edge.
    most = 2 * max(peak / slope, *(8 * x["macs"] / x["dram_bits"] for x in timed if x["dram_bits"]), 1)
    places = {
        x["name"]: (8 * x["macs"] / x["dram_bits"] if x["dram_bits"] else most, x["macs"] / x["seconds"]) for x in timed
    }
    least = min(peak / slope, *(x for x, _ in places.values()), most) / 2
    axes.plot([least, peak / slope, most], [least * slope, peak, peak], color="black", linewidth=1.3)
    for bound, colour, marker in zip(("array", "memory", "vector"), drawing.COLOURS, "os^", strict=False):
        if own := [places[x["name"]] for x in timed if x["bound"] == bound]:
            axes.plot(*zip(*own, strict=True), marker, color=colour, markersize=5, label=f"bound by the {bound}")
    axes.set(xscale="log", yscale="log", xlabel="MACs for each byte of DRAM traffic", ylabel="MACs a second")
    slowest = sorted(timed, key=lambda x: -x["seconds"])
    drawing.label_dots(axes, {x["name"]: places[x["name"]] for x in slowest[:_LABELLED]}, 1)
    drawing.plain_numbers(axes.xaxis)
    drawing.plain_numbers(axes.yaxis)
    axes.yaxis.set_major_formatter(EngFormatter())
    drawing.legend_above(figure)


def _causes(layers: Sequence[Document], figure: Figure) -> None:
    axes = drawing.row_for_each(figure, [layer["name"] for layer in layers], "signal over error (dB)")
    axes.grid(True, axis="y")
    for (cause, marker), colour in zip(_CAUSES.items(), drawing.COLOURS, strict=False):
        levels = [layer[f"{cause}_db"] for layer in layers]
        if any(level is not None for level in levels):
            axes.plot(drawing.gaps(levels), range(len(layers)), marker, color=colour, markersize=5, label=cause)
    drawing.legend_above(figure)


def _stacked(layers: Sequence[Document], parts: Document, quantity: str, unit: str, figure: Figure) -> None:
    axes, starts = drawing.row_for_each(figure, [layer["name"] for layer in layers], quantity), np.zeros(len(layers))
    for (name, amounts), colour in zip(((x, y) for x, y in parts.items() if any(y)), cycle(drawing.COLOURS)):
        axes.barh(range(len(layers)), amounts, 0.6, starts, color=colour, label=name)
        starts = starts + amounts
    axes.set_xlim(0, 1.05 * starts.max() or 1)
    axes.xaxis.set_major_formatter(EngFormatter(unit))
    drawing.legend_above(figure)
