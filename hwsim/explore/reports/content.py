"""What a report holds, whichever form it takes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Document = Mapping[str, Any]


@dataclass(frozen=True)
class Plot:
    name: str
    """For its file."""
    title: str
    caption: str
    draw: Callable[["Figure"], None]


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Mapping[str, str]]
    """Cells by heading."""
    words: int = 1
    """So many columns hold words, and the rest numbers."""
    bad: Collection[int] = ()
    best: Collection[int] = ()
    caption: str = ""

    @property
    def headings(self) -> list[str]:
        """Without the columns of numbers that no row has."""
        every = dict.fromkeys(heading for row in self.rows for heading in row)
        return [x for i, x in enumerate(every) if i < self.words or any(row.get(x, "-") != "-" for row in self.rows)]


@dataclass
class Content:
    title: str
    figures: dict[str, str] = field(default_factory=dict)
    """The headline numbers."""
    notes: list[str] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    spec: Document | None = None
    spec_title: str = "Spec"


def printable(text: object) -> str:
    """Control characters are illegal in SVG, and lone surrogates in UTF-8."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in str(text))


def cell(value: Any, form: str = ".4g") -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return format(value, form) if isinstance(value, float) else str(value)


def scored_notes(document: Document) -> list[str]:
    """Say which samples were scored, if the first ones were not."""
    span = document.get("scored") or {}
    if not (first := span.get("first")):
        return []
    return [f"Scored: samples {first:,} to {first + span['count'] - 1:,}; the earlier ones calibrated."]


def words(key: str) -> str:
    return key.replace("_", " ")
