"""The report of `hwsim fit`."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from hwsim.explore.reports import drawing
from hwsim.explore.reports.page import Content, Document, PageTable, Plot, cell
from hwsim.graph.tables import share

_TERMS = ("gain", "offset", "bow", "bend", "sigma")
_MOST_DRAWN = 8
"""A report draws at most so many chips and conditions, or levels of a cell."""


def content_of(found: Document) -> Content:
    spec = found["start_spec"]
    content = Content(f"A fit of {spec['name']}", spec=spec, spec_title="Spec that the fit starts from")
    content.notes += found["notes"]
    (_add_cells if "levels" in found else _add_adc)(content, found)
    return content


def _add_adc(content: Content, found: Document) -> None:
    groups = found.get("groups") or [found]
    content.figures = {key: cell(found[key]) for key in ("gain", "offset", "sigma", "misfit", "adequate")}
    rows, columns, faults = [], [], []
    for group in groups:
        which = {key: group[key] for key in ("chip", "condition") if any(x[key] is not None for x in groups)}
        content.notes += [f"Not adequate{_of(group)}: {problem}." for problem in group["problems"]]
        rows.append(
            which | _estimates(group, group) | {key: cell(group[key]) for key in ("reads", "misfit", "adequate")}
        )
        columns += [which | _place(column) | _estimates(column, group) for column in group["columns"]]
        faults += [which | {"fault": fault["kind"]} | _place(fault) for fault in group["faults"]]
    caption = "In units of the ideal sum, with standard errors."
    content.tables += [
        PageTable(
            "Estimates", rows, len(which), {i for i, x in enumerate(groups) if not x["adequate"]}, caption=caption
        ),
        PageTable("Faulty columns", faults, len(which) + 1),
        PageTable("Columns", columns, len(which), caption=caption),
    ]
    if len(groups) > _MOST_DRAWN:
        content.notes.append(f"The first {_MOST_DRAWN} of {len(groups)} fits are drawn; --chip and --condition choose.")
    for number, group in enumerate(groups[:_MOST_DRAWN], 1):
        tail = f"-{number}" * (len(groups) > 1)
        caption = "The mean code of the sound columns with the σ of one read, and the mean that the fitted terms give."
        draw = partial(_transfer, group["transfer"])
        content.plots.append(Plot(f"transfer{tail}", f"Transfer curve{_of(group)}", caption, draw))
        if group["columns"]:
            caption = "Each column that was fitted alone, with its standard error. Red lines are faulty columns."
            draw = partial(_columns, group, found["start_spec"]["array"]["cols"])
            content.plots.append(Plot(f"columns{tail}", f"Fits by column{_of(group)}", caption, draw))


def _of(group: Document) -> str:
    return "".join(f", {key} {group[key]}" for key in ("chip", "condition") if group[key] is not None)


def _place(column: Document) -> dict[str, str]:
    return {key: str(column[key]) for key in ("macro", "column")}


def _estimates(fitted: Document, group: Document) -> dict[str, str]:
    errors = fitted["errors"] or {}
    terms = [term for term in _TERMS if group["nonlinear"] or term not in ("bow", "bend")]
    return {x: cell(fitted[x]) + ("" if errors.get(x) is None else f" ± {errors[x]:.2g}") for x in terms}


def _transfer(curves: Sequence[Document], figure: Figure) -> None:
    figure.set_size_inches(drawing.WIDTH, 4.8)
    codes, residuals = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    for number, curve in enumerate(curves):
        ideal, mean, spread, fitted = (np.array(curve[key]) for key in ("ideal", "measured", "spread", "fitted"))
        colour = drawing.COLOURS[number % len(drawing.COLOURS)]
        name = "measured" + f", slice {curve['slice']}" * (len(curves) > 1)
        codes.fill_between(ideal, mean - spread, mean + spread, color=colour, alpha=0.15, linewidth=0)
        codes.plot(ideal, mean, "o", color=colour, markersize=3, label=name)
        codes.plot(ideal, fitted, color="black", linewidth=1, label=None if number else "fitted")
        residuals.plot(ideal, mean - fitted, "o", color=colour, markersize=2)
    residuals.axhline(0, color="black", linewidth=1)
    codes.set(ylabel="ADC code")
    residuals.set(xlabel="ideal sum", ylabel="measured − fitted")
    drawing.legend_above(figure)


def _columns(group: Document, cols: int, figure: Figure) -> None:
    def position(column: Document) -> int:
        return int(column["macro"] * cols + column["column"])

    figure.set_size_inches(drawing.WIDTH, 4.8)
    columns, places = group["columns"], [position(column) for column in group["columns"]]
    for axes, term in zip(figure.subplots(3, sharex=True), ("gain", "offset", "sigma"), strict=True):
        errors = [(column["errors"] or {}).get(term) or 0 for column in columns]
        values = drawing.gaps([column[term] for column in columns])
        axes.errorbar(places, values, errors, fmt="o", color=drawing.BLUE, markersize=3, linewidth=0.8)
        for fault in group["faults"]:
            axes.axvline(position(fault), color=drawing.RED, linewidth=1)
        axes.set(ylabel=term)
    axes.set(xlabel="column" if max(places) < cols else f"macro × {cols} + column")
    drawing.whole_numbers(axes.xaxis)


def _add_cells(content: Content, found: Document) -> None:
    content.figures = {"reads": cell(sum(map(sum, found["counts"]))), "beyond 3σ": share(found["beyond_3_sigma"])}
    caption = "The mean and σ of the change since programming, for some of the levels."
    content.plots.append(Plot("cells", "Change of conductance", caption, partial(_relaxation, found)))
    rows = [
        {"level, µS": cell(level)}
        | {
            f"{time:.4g} s": f"{shifts[i]:+.2f} ± {spreads[i]:.2f}"
            for time, shifts, spreads in zip(found["times"], found["shifts"], found["spreads"], strict=True)
        }
        for i, level in enumerate(found["levels"])
    ]
    content.tables.append(PageTable("Cells", rows, caption="Mean ± σ of the change, in µS."))


def _relaxation(found: Document, figure: Figure) -> None:
    levels, (means, spreads) = found["levels"], figure.subplots(1, 2)
    for i in range(0, len(levels), -(-len(levels) // _MOST_DRAWN)):
        colour, name = colormaps["viridis"](0.9 * i / len(levels)), f"{levels[i]:.3g} µS"
        means.plot(found["times"], [row[i] for row in found["shifts"]], "o-", color=colour, label=name)
        spreads.plot(found["times"], [row[i] for row in found["spreads"]], "o-", color=colour)
    for axes, quantity in ((means, "mean change (µS)"), (spreads, "σ (µS)")):
        axes.set(xscale="log", xlabel="seconds since programming", ylabel=quantity)
        drawing.plain_numbers(axes.xaxis)
    drawing.legend_above(figure)
