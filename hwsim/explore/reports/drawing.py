"""The look that all plots share. It needs no display, and leaves pyplot alone."""

import io
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from hwsim.errors import ignoring_warnings, printable
from hwsim.io.writing import REPORT_MARK

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, SKY, PINK = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7"
COLOURS, GREY, PALE = (BLUE, ORANGE, GREEN, RED, SKY, PINK), "#666666", "#cfd8dc"
WIDTH, _HEIGHT, _ROW, _MARGINS, _LETTER, _LEAST_BARS = 7.5, 3.6, 0.17, 1.1, 0.065, 4
"""These lengths are in inches."""
_LONGEST_LABEL, _ROWS_ON_A_SCREEN = 120, 30
_LABEL_HEIGHT = 0.05
"""As a share of the plot's."""
# It stands for control characters, which are illegal in SVG, and lone surrogates, which are illegal in UTF-8.
UNPRINTABLE = "\N{REPLACEMENT CHARACTER}"
_STYLE: dict[str, Any] = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.markersize": 4,
    "svg.fonttype": "none",
    "svg.hashsalt": "hwsim",
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
}
_UNDATED: dict[str, dict[str, None]] = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}
_style_lock = threading.Lock()
"""A style holds for the whole process."""


def picture(draw: Callable[[Figure], None], file_format: str) -> bytes:
    out = io.BytesIO()
    # matplotlib warns of each letter of a name that its font lacks.
    with _style_lock, matplotlib.style.context(["default", _STYLE]), ignoring_warnings(UserWarning):
        figure = Figure((WIDTH, _HEIGHT), layout="constrained")
        draw(figure)
        figure.savefig(out, format=file_format, dpi=200, metadata={"Creator": REPORT_MARK, **_UNDATED[file_format]})
    return out.getvalue()


def label(text: object) -> str:
    """A very long name keeps both ends."""
    whole, head = printable(str(text), UNPRINTABLE), _LONGEST_LABEL // 4
    return whole if len(whole) <= _LONGEST_LABEL else f"{whole[:head]}…{whole[head + 1 - _LONGEST_LABEL :]}"


def row_for_each(figure: Figure, names: Sequence[str], quantity: str) -> Axes:
    """The figure grows with the rows and their names, so that each can be read."""
    labels = [label(name) for name in names]
    width = max(WIDTH, _LEAST_BARS + _LETTER * max(map(len, labels)))
    figure.set_size_inches(width, _MARGINS + _ROW * max(len(names), 4))
    axes = figure.subplots()
    axes.set_yticks(range(len(names)), labels, fontsize=8)
    axes.set(ylim=(len(names) - 0.4, -0.6), xlabel=quantity)
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", labeltop=len(names) > _ROWS_ON_A_SCREEN)
    axes.grid(False, axis="y")
    return axes


def label_dots(axes: Axes, places: Mapping[str, tuple[float, float]], most_at_a_dot: int = 3) -> None:
    """Name the dots, in their order. One whose label would cover an earlier one's goes without."""
    axes.autoscale_view()
    spots, labelled = axes.transScale + axes.transLimits, list[tuple[float, float, float]]()
    for place in dict.fromkeys(places.values()):
        names = [label(name) for name, own in places.items() if own == place]
        if len(names) > most_at_a_dot:
            names[most_at_a_dot - 1 :] = [f"{names[most_at_a_dot - 1]} and {len(names) - most_at_a_dot} more"]
        (x, y), width = spots.transform(place), _LETTER * max(map(len, names)) / WIDTH
        is_leftwards = x + width > 1
        left = x - width * is_leftwards
        if not any(
            left <= end and start <= left + width and abs(y - level) <= _LABEL_HEIGHT for start, end, level in labelled
        ):
            labelled.append((left, left + width, y))
            side: dict[str, Any] = {"xytext": (-4 if is_leftwards else 4, 3), "ha": "right" if is_leftwards else "left"}
            axes.annotate("\n".join(names), place, textcoords="offset points", fontsize=8, **side)


def legend_above(figure: Figure, columns: int = 4) -> None:
    if any(axes.get_legend_handles_labels()[0] for axes in figure.axes):
        figure.legend(loc="outside upper right", ncols=columns)


def whole_numbers(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 4, 5, 10]))


def percentages(axis: Axis) -> None:
    axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.4g}%"))


def plain_numbers(axis: Axis) -> None:
    """Label a logarithmic axis in plain text, since mathtext is switched off."""
    axis.set_major_formatter(FuncFormatter(lambda number, _: f"{number:g}"))
    axis.set_minor_formatter(NullFormatter())


def three_ticks_a_decade(axis: Axis) -> None:
    """For a logarithmic axis that spans few."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))


def gaps(values: Sequence[float | None]) -> list[float]:
    return [float("nan") if value is None else value for value in values]
