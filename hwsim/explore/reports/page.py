"""What a report holds, and its form as one HTML file that loads nothing and runs nothing."""

import base64
import platform
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata, resources
from typing import Any

import jinja2
import yaml
from markupsafe import Markup
from matplotlib.figure import Figure

from hwsim import __version__
from hwsim.errors import printable
from hwsim.explore.reports.drawing import UNPRINTABLE, picture
from hwsim.io.writing import REPORT_MARK

Document = Mapping[str, Any]
_PACKAGES = ("numpy", "numba", "torch", "scipy", "transformers", "onnx", "matplotlib")


@dataclass(frozen=True)
class Plot:
    name: str
    """The name ends the file's name when plots are written on their own."""
    title: str
    caption: str
    draw: Callable[[Figure], None]


@dataclass(frozen=True)
class PageTable:
    title: str
    rows: Sequence[Mapping[str, str]]
    """Each row maps headings to cells."""
    words: int = 1
    """The first `words` columns hold words, and the rest numbers."""
    bad: Collection[int] = ()
    best: Collection[int] = ()
    caption: str = ""

    @property
    def headings(self) -> list[str]:
        """The headings, without those of numeric columns that are empty."""
        every = dict.fromkeys(heading for row in self.rows for heading in row)
        return [x for i, x in enumerate(every) if i < self.words or any(row.get(x, "-") != "-" for row in self.rows)]


@dataclass
class Content:
    title: str
    figures: dict[str, str] = field(default_factory=dict)
    """The headline numbers."""
    notes: list[str] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    tables: list[PageTable] = field(default_factory=list)
    spec: Document | None = None
    spec_title: str = "Spec"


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


def render(content: Content, command: Sequence[str] | None, warnings: Sequence[str] = ()) -> str:
    folder = resources.files(__package__)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_as_text
    )
    spec = content.spec and yaml.safe_dump(
        dict(content.spec), sort_keys=False, allow_unicode=True, default_flow_style=None, width=110
    )
    return environment.from_string((folder / "page.html").read_text("utf-8")).render(
        content=content,
        mark=REPORT_MARK,
        warnings=warnings,
        style=Markup((folder / "page.css").read_text("utf-8")),
        pictures=[base64.b64encode(picture(plot.draw, "svg")).decode() for plot in content.plots],
        command=command and shlex.join(command),
        spec=spec,
        versions=_versions(),
    )


def _as_text(value: object) -> object:
    return (
        value
        if isinstance(value, Markup)
        else "\n".join(printable(line, UNPRINTABLE) for line in str(value).split("\n"))
    )


def _versions() -> dict[str, str]:
    found = {"hwsim": __version__, "Python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | {"on": f"{platform.system()} {platform.machine()}"}
