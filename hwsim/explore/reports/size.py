"""The report of `hwsim size`."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure

from hwsim.explore.reports import drawing
from hwsim.explore.reports.page import Content, Document, PageTable, Plot, cell, scored_notes
from hwsim.models.metrics import documented

_QUANTITIES = {"accumulator": "accumulator bits", "adc": "ADC bits", "precision": "weight bits"}
_HALVES = {"search": "searched", "held_out": "held-out"}


def content_of(found: Document) -> Content:
    layers, quantity = found["layers"], _QUANTITIES[found["what"]]
    scored = documented(found, found["metric"])
    metric, share = scored.title, scored.shown
    title = f"{found.get('model', 'A model')} on {found['spec']['name']}, with its {quantity} sized"
    content = Content(title, notes=scored_notes(found), spec=found["spec"], spec_title="Sized spec")
    content.figures = {"widest layer": f"{max(x['chosen'] for x in layers)} bits"}
    content.figures |= {f"{name} {metric}": share(found[key]["sized"]) for key, name in _HALVES.items()}
    content.figures |= {
        f"budget, in {'points' if scored.is_share else 'percent'}": cell(found["budget"]),
        "held-out samples within it": cell(found["holds"]),
    }
    content.figures["bits added by the check"] = cell(found.get("margin") or None)
    caption = "No input needs more than the proven width, and the observed one is what samples needed."
    caption = caption if any(x["proven"] for x in layers) else "The widths in the spec, and those that the search kept."
    content.plots.append(Plot("widths", "Widths by layer", caption, partial(_widths, layers, quantity)))
    scores = [
        {"samples": name, "count": cell(found[key]["samples"])}
        | {f"{side} {metric}": share(found[key][side]) for side in ("baseline", "sized")}
        | {"lost": cell(found[key]["lost"]), "SQNR dB": cell(found[key].get("sqnr_db"), ".1f")}
        for key, name in _HALVES.items()
    ]
    rows = [
        {"layer": x["name"]} | {key: cell(x[key]) for key in ("given", "proven", "observed", "chosen")} for x in layers
    ]
    caption = "The search never saw the held-out samples."
    content.tables += [PageTable("Accuracy", scores, bad=() if found["holds"] else {1}, caption=caption)]
    content.tables += [PageTable("Layers", rows, caption=f"In {quantity}.")]
    return content


def _widths(layers: Sequence[Document], quantity: str, figure: Figure) -> None:
    axes, rows = drawing.row_for_each(figure, [layer["name"] for layer in layers], quantity), range(len(layers))
    outer = "proven" if any(layer["proven"] for layer in layers) else "given"
    axes.barh(rows, drawing.gaps([layer[outer] for layer in layers]), 0.8, color=drawing.PALE, label=outer)
    axes.barh(rows, [layer["chosen"] for layer in layers], 0.5, color=drawing.GREEN, label="chosen")
    if any(observed := [layer["observed"] for layer in layers]):
        axes.plot(drawing.gaps(observed), rows, "D", color="black", label="observed")
    drawing.whole_numbers(axes.xaxis)
    drawing.legend_above(figure)
