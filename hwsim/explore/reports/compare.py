"""The report of `hwsim compare`."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from hwsim.explore.reports import drawing
from hwsim.explore.reports.page import Content, Document, PageTable, Plot, cell
from hwsim.graph.tables import share


def content_of(found: Document) -> Content:
    cases, spec = found["cases"], found["spec"]
    failure = "incomplete" if all(case["passes"] for case in cases) else "differs"
    figures = {"verdict": "passes" if found["passes"] else failure, "numbers": cell(found["total"])}
    figures |= {key: cell(found[key]) for key in ("mismatches", "unknown")}
    title = "Measured against simulated" + (f" on {spec['name']}" if spec and spec.get("name") else "")
    content = Content(title, figures, _notes(found), spec=spec, spec_title="Spec of the first layer")
    for number, pes in enumerate(found["pe_maps"], 1):
        caption = "Mismatched and unknown numbers of all layers, by the PE that holds them."
        if len(pes["counts"]) < pes["rows"]:
            caption = "Mismatched and unknown numbers of all layers. Each sum passes through a whole column of PEs."
        title = f"Mismatches of {pes['tensor']} over the array"
        content.plots.append(Plot(f"array-{number}", title, caption, partial(_pe_map, pes)))
    by_column = [case for case in cases if case["largest_error"] and (case["columns"] or case["channels"])]
    if noisy := min(by_column, key=lambda case: case["passes"], default=None):
        caption = f"The mean and σ of the errors of {noisy['name']} {noisy['tensor']}."
        content.plots.append(Plot("columns", "Errors by column", caption, partial(_columns, noisy)))
    if cases:
        caption = "The share of each tensor that is mismatched or unknown, in the order in which they are computed."
        content.plots.append(Plot("layers", "Mismatches by layer", caption, partial(_by_layer, cases)))
    content.tables += [_cases(cases), _feedback(found.get("feedback") or [])]
    return content


def _notes(found: Document) -> list[str]:
    notes, failed = [], next((case for case in found["cases"] if not case["passes"]), None)
    if failed and (first := failed["first"]):
        measured = "x or z" if first["measured"] is None else first["measured"]
        place = f", in tile {first['tile']}, PE {tuple(first['pe'])}" if first["pe"] else ""
        place += "" if first["cycle"] is None else f", cycle {first['cycle']:,}"
        notes.append(
            f"First difference: {failed['name']} {failed['tensor']}{list(first['index'])} ({first['where']}): "
            f"expected {first['expected']}, measured {measured}{place}."
        )
    for finding in found["findings"]:
        explains = f" ({finding['explains']:.0%} of the mismatches)" if finding["explains"] else ""
        notes.append(f"{'Cause' if finding['explains'] >= 0.5 else 'Clue'}: {finding['text']}{explains}.")
    notes += (f"{sentence}." for sentence in found["omissions"])
    return notes + list(dict.fromkeys(note for case in found["cases"] for note in case["notes"]))


def _cases(cases: Sequence[Document]) -> PageTable:
    rows = [
        {"layer": case["name"], "tensor": case["tensor"], "numbers": cell(case["total"])}
        | {key: cell(case[key]) for key in ("mismatches", "unknown")}
        | {"largest error": f"{cell(case['largest_error'], ',.0f')} {case['unit']}"}
        | {"RMS error": cell(case["rms_error"], ",.2f"), "passes": cell(case["passes"])}
        for case in cases
    ]
    return PageTable("Tensors", rows, words=2, bad={i for i, case in enumerate(cases) if not case["passes"]})


def _feedback(costs: Sequence[Document]) -> PageTable:
    rows = [
        {"measured layer": cost["layer"], "top-1": share(cost["measured_top1"])}
        | {"simulated top-1": share(cost["simulated_top1"]), "agreement": share(cost["agreement"])}
        | {"SQNR dB": cell(cost["sqnr_db"], ".1f")}
        for cost in costs
    ]
    return PageTable("What the difference costs", rows, caption="The network, with one measured layer at a time.")


def _pe_map(pes: Document, figure: Figure) -> None:
    figure.set_size_inches(drawing.WIDTH, 4.6)
    axes, counts = figure.subplots(), np.broadcast_to(pes["counts"], (pes["rows"], pes["cols"]))
    # One mismatch must stand out from none.
    colours = colormaps["YlOrRd"].with_extremes(bad="#eef2f4")
    image = axes.imshow(np.ma.masked_equal(counts, 0), colours, vmin=0, aspect="auto", interpolation="none")
    axes.set(xlabel="array column", ylabel="array row")
    axes.grid(False)
    scale = figure.colorbar(image, label="mismatches (grey: none)")
    for axis in (axes.xaxis, axes.yaxis, scale.ax.yaxis):
        drawing.whole_numbers(axis)
    if max(counts.shape) <= 64:
        axes.vlines(np.arange(1, pes["cols"]) - 0.5, -0.5, pes["rows"] - 0.5, "white", linewidth=0.8)
        axes.hlines(np.arange(1, pes["rows"]) - 0.5, -0.5, pes["cols"] - 0.5, "white", linewidth=0.8)


def _columns(case: Document, figure: Figure) -> None:
    only_channels_fail = all(x["passes"] for x in case["columns"]) and not all(x["passes"] for x in case["channels"])
    by_channel, axes = only_channels_fail or not case["columns"], figure.subplots()
    for passes, name, colour in ((True, "passes", drawing.BLUE), (False, "fails", drawing.RED)):
        if lines := [line for line in case["channels" if by_channel else "columns"] if line["passes"] == passes]:
            column, bias, spread = ([line[key] for line in lines] for key in ("column", "bias", "spread"))
            axes.errorbar(column, bias, spread, fmt="o", color=colour, linewidth=0.8, label=name)
    axes.set(xlabel="output column" if by_channel else "array column", ylabel=f"error ({case['unit']})")
    drawing.whole_numbers(axes.xaxis)
    drawing.legend_above(figure)


def _by_layer(cases: Sequence[Document], figure: Figure) -> None:
    axes = drawing.row_for_each(figure, [f"{case['name']} {case['tensor']}" for case in cases], "mismatched or unknown")
    counts = [case["mismatches"] + case["unknown"] for case in cases]
    shares = [count / max(case["total"], 1) for count, case in zip(counts, cases, strict=True)]
    bars = axes.barh(range(len(cases)), shares, 0.6, color=drawing.RED)
    axes.bar_label(bars, [f"{count:,}" if count else "" for count in counts], padding=3, fontsize=8)
    axes.set_xlim(0, 1.15 * max(shares) or 1)
    drawing.percentages(axes.xaxis)
