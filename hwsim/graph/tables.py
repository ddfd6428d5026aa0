"""A report as text, or as HTML for a notebook."""

import html
import io
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from hwsim.graph.report import LayerReport, Report

# Wide enough that rich never cuts a name or a number short.
_UNLIMITED_WIDTH = 1000
_PLACES = {"float": "In float", "integer": "In integers, beside the array", "conversion": "Conversions"}


def plain_table(*headings: str, left: int = 1) -> Table:
    """The first `left` columns hold words, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for position, heading in enumerate(headings):
        is_words = position < left
        table.add_column(heading, justify="left" if is_words else "right", overflow="fold", no_wrap=not is_words)
    return table


def share(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


def short(count: int | None) -> str:
    if count is None:
        return "-"
    for limit, suffix in ((10**12, "T"), (10**9, "G"), (10**6, "M")):
        if count >= limit:
            return f"{count / limit:.2f}{suffix}"
    return f"{count:,}"


def gemm_text(count: int, m: int, k: int, n: int) -> str:
    return f"{count}×({m}×{k}×{n})" if count != 1 else f"{m}×{k}×{n}"


def layer_cells(layer: "LayerReport") -> dict[str, str]:
    return {
        "layer": layer.name,
        "M×K×N": gemm_text(**layer.shape),
        "MACs": short(layer.macs),
        "cycles": short(layer.cycles),
        "N:M": layer.pattern or "-",
        "MACs\nsaved": short(layer.macs_saved),
        "cycles\nsaved": short(layer.cycles_saved),
        "util.": "-" if layer.utilization is None else f"{layer.utilization:.0%}",
        "bits\nneeded": short(layer.observed_bits),
        "bits\nproven": short(layer.proven_bits),
        "overflows": short(layer.overflows),
        "underflows": short(layer.underflows),
        "NaNs": short(layer.nans),
        "conversions": short(layer.conversions),
        "ADC\nclipped": share(
            layer.adc_clipped / layer.conversions if layer.conversions and layer.adc_clipped is not None else None
        ),
        "never\nmeasured": short(layer.unmeasured or None),
        "SNR\ndB": "-" if layer.snr_db is None else f"{layer.snr_db:.1f}",
        "SQNR\ndB": "-" if layer.sqnr_db is None else f"{layer.sqnr_db:.1f}",
    }


def report_view(report: "Report") -> RenderableType:
    """Without the columns that mean nothing on this datapath."""
    rows, proven = [layer_cells(layer) for layer in report.layers], [layer.proven_bits for layer in report.layers]
    totals = {
        "layer": "all layers",
        "MACs": short(report.macs),
        "cycles": short(report.cycles),
        "MACs\nsaved": short(report.macs_saved if rows else None),
        "cycles\nsaved": short(report.cycles_saved if rows else None),
        "conversions": short(sum(layer.conversions or 0 for layer in report.layers)),
        "bits\nneeded": short(max(filter(None, (layer.observed_bits for layer in report.layers)), default=None)),
        "bits\nproven": short(max(filter(None, proven), default=None) if all(proven) else None),
        **{heading: short(getattr(report, heading.lower())) for heading in ("overflows", "underflows", "NaNs")},
    }
    headings = [heading for heading in (rows or [totals])[0] if any(row[heading] != "-" for row in rows or [totals])]
    table = plain_table(*headings)
    for layer, row in zip(report.layers, rows, strict=True):
        table.add_row(
            *(Text(row[heading], style="red" if layer.overflows or layer.nans else "") for heading in headings)
        )
    table.add_row(*(totals.get(heading, "") for heading in headings), style="bold")

    lines = [f"MACs and cycles are for one sample; the other counts are over {report.samples:,}."]
    stages = sum((Counter(layer.overflows_by_stage) for layer in report.layers), Counter())
    if stages:
        lines.append("Overflows by stage: " + ", ".join(f"{stage} {n:,}" for stage, n in stages.items()))
    for place, heading in _PLACES.items():
        ops = Counter(op.op for op in report.off_array if op.place == place)
        if ops or place == "float":
            lines.append(f"{heading}: " + (", ".join(f"{op} ×{n}" for op, n in ops.items()) or "nothing"))
    if clipped := sum(op.clipped for op in report.off_array if op.place == "conversion"):
        lines.append(f"Floats that saturated as they were quantized: {clipped:,}")
    lines += [f"Note: {note}" for note in report.notes]
    return Group(table, Text("\n" + "\n".join(lines)))


def as_html(view: RenderableType) -> str:
    """Of tables, text and groups of those."""
    if isinstance(view, Group):
        return "".join(map(as_html, view.renderables))
    if not isinstance(view, Table):
        return "".join(f"<p>{_escaped(line)}</p>" for line in str(view).splitlines() if line)

    def row(tag: str, cells: Iterable[object]) -> str:
        aligned = zip(view.columns, cells, strict=True)
        return "".join(f'<{tag} style="text-align: {x.justify}">{_escaped(cell)}</{tag}>' for x, cell in aligned)

    body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in zip(*(x.cells for x in view.columns), strict=True))
    return f"<table><thead><tr>{row('th', (x.header for x in view.columns))}</tr></thead><tbody>{body}</tbody></table>"


def _escaped(text: object) -> str:
    """A notebook typesets what lies between two dollar signs, unless they are in elements of their own."""
    return html.escape(str(text)).replace("$", "<span>$</span>")


def as_text(view: RenderableType) -> str:
    out = io.StringIO()
    Console(file=out, width=_UNLIMITED_WIDTH, force_jupyter=False, color_system=None).print(view)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())
