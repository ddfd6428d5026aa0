"""The report of `hwsim run`."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure

from hwsim.explore.reports import analyses, drawing
from hwsim.explore.reports.content import Content, Document, Plot, Table, cell, scored_notes
from hwsim.graph.report import LayerReport
from hwsim.graph.tables import layer_cells, share, short


def content_of(run: Document) -> Content:
    layers = run["layers"]
    content = Content(f"{run.get('model', 'A model')} on {run['accelerator']}", _figures(run), spec=run.get("spec"))
    content.notes += [*scored_notes(run), *run["notes"]]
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
        analyses.add_errors(content, run["errors"])
    if run.get("costs"):
        analyses.add_costs(content, run["costs"])
    content.tables.append(_off_array(run["off_array"]))
    return content


def _figures(run: Document) -> dict[str, str]:
    figures: dict[str, str] = {}
    chips = run.get("chips") or {}
    for side in ("simulated", "float"):
        score = run.get(side) or {}
        figures |= {f"{side} top-1": share(score.get("top1")), f"{side} perplexity": cell(score.get("perplexity"))}
    return figures | {
        "agreement with float": share(run.get("agreement")),
        "SQNR of the outputs, dB": cell(run.get("sqnr_db"), ".1f"),
        "R² against float": share(run.get("r2")),
        "mean top-1 of the chips": share(chips["mean"] if chips.get("top1") else None),
        "mean SQNR of the chips, dB": cell(chips["mean"] if chips.get("sqnr_db") else None, ".1f"),
        "yield": share(chips.get("yield")),
        "samples": cell(run["samples"]),
        "cycles a sample": short(run["cycles"]),
        "overflows": short(run["overflows"]),
    }


def _layers(run: Document) -> Table:
    layers = run["layers"]
    rows = [layer_cells(LayerReport.from_dict(layer)) for layer in layers]
    caption = f"MACs and cycles are for one sample; the other counts are over {run['samples']:,}."
    caption += f" Output SHA-256: {digest}" if (digest := run.get("output_sha256")) else ""
    return Table("Layers", rows, bad={i for i, x in enumerate(layers) if x["overflows"] or x["nans"]}, caption=caption)


def _off_array(steps: Sequence[Document]) -> Table:
    rows = [{"step": x["name"], "op": x["op"], "runs as": x["place"], "clipped": cell(x["clipped"])} for x in steps]
    return Table("Beside the array", rows, words=3)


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


def _chips(chips: Document, figure: Figure) -> None:
    axes = figure.subplots()
    scores = chips["top1"] or chips["sqnr_db"]
    axes.ecdf(scores, complementary=True, color=drawing.BLUE, label=f"{len(scores):,} chips")
    if chips["min_top1"] is not None:
        axes.axvline(chips["min_top1"], color=drawing.RED, linestyle="--", label="required")
    axes.set(xlabel="top-1" if chips["top1"] else "SQNR of the outputs (dB)", ylabel="chips that reach it")
    if chips["top1"]:
        drawing.percentages(axes.xaxis)
    drawing.percentages(axes.yaxis)
    drawing.legend_above(figure)
