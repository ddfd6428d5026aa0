"""What `--errors` and `--costs` add to a run's report."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from hwsim.explore.reports import drawing
from hwsim.explore.reports.content import Content, Document, Plot, Table, cell, words
from hwsim.graph.tables import share, short

_CAUSES = {"weights": "o", "inputs": "s", "accumulation": "^", "analog": "D"}
"""With their markers, for papers in black and white."""
_TRAFFIC = {"inputs": "input_traffic_bits", "weights": "weight_traffic_bits", "sums": "sum_traffic_bits"}


def add_errors(content: Content, errors: Sequence[Document]) -> None:
    ranked = sorted(errors, key=lambda layer: layer["rank"])
    caption = "Signal over each layer's own error, so lower is worse. Layers are ranked by their effect on the output."
    if any(layer["cause"] for layer in ranked):
        content.plots.append(Plot("errors", "Error by cause", caption, partial(_causes, ranked)))
    rows = [
        {"layer": layer["name"], "main cause": cell(layer["cause"]), "rank": cell(layer["rank"])}
        | {f"{part} dB": cell(layer[f"{part}_db"], ".1f") for part in (*_CAUSES, "total", "output")}
        for layer in ranked
    ]
    content.tables.append(Table("Errors", rows, words=2, caption=caption))


def add_costs(content: Content, costs: Document) -> None:
    energy, caption = costs["energy"], "For one sample, on the array alone."
    heading = "energy" + (f" ({energy['unit']})" if energy and energy["unit"] else "")
    if costs["layers"]:
        content.plots.append(Plot("traffic", "Operand traffic", caption, partial(_traffic, costs["layers"])))
    if energy:
        content.figures[f"{heading} a sample"] = cell(costs["total"]["energy"])
        if energy["unpriced"]:
            content.notes.append(f"Not in the energy table, so counted as free: {', '.join(energy['unpriced'])}.")
    rows = [
        {"layer": layer["name"], "cycles": short(layer["cycles"]), "utilization": share(layer["utilization"])}
        | {words(key): short(layer[key]) for key in ("bits_stored", *_TRAFFIC.values(), "bit_operations")}
        | {"ADC conversions": short(layer["adc_conversions"] or None), heading: cell(layer["energy"])}
        for layer in (*costs["layers"], costs["total"])
    ]
    content.tables.append(Table("Costs", rows, caption=caption))


def _causes(layers: Sequence[Document], figure: Figure) -> None:
    axes = drawing.row_for_each(figure, [layer["name"] for layer in layers], "signal over error (dB)")
    axes.grid(True, axis="y")
    for (cause, marker), colour in zip(_CAUSES.items(), drawing.COLOURS, strict=False):
        levels = [layer[f"{cause}_db"] for layer in layers]
        if any(level is not None for level in levels):
            axes.plot(drawing.gaps(levels), range(len(layers)), marker, color=colour, markersize=5, label=cause)
    drawing.legend_above(figure)


def _traffic(layers: Sequence[Document], figure: Figure) -> None:
    axes, starts = drawing.row_for_each(figure, [layer["name"] for layer in layers], "bits moved"), [0] * len(layers)
    for (name, key), colour in zip(_TRAFFIC.items(), drawing.COLOURS, strict=False):
        axes.barh(range(len(layers)), [layer[key] for layer in layers], 0.6, starts, color=colour, label=name)
        starts = [start + layer[key] for start, layer in zip(starts, layers, strict=True)]
    axes.xaxis.set_major_formatter(EngFormatter())
    drawing.legend_above(figure)
