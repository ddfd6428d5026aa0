"""Tables as text, or as HTML for a notebook, and the short forms of the numbers in them."""

import html
import io
from collections.abc import Iterable

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table

# Wide enough that rich never cuts a name or a number short.
_UNLIMITED_WIDTH = 1000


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


def as_html(view: RenderableType) -> str:
    """Render tables, text and groups of those as HTML."""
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
