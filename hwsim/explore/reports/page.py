"""A report as one HTML file that loads nothing and runs nothing."""

import base64
import platform
import shlex
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata, resources

import jinja2
import yaml
from markupsafe import Markup

from hwsim import __version__
from hwsim.explore.reports.content import Content, printable
from hwsim.explore.reports.drawing import picture
from hwsim.files import REPORT_MARK

_PACKAGES = ("numpy", "numba", "torch", "scipy", "transformers", "onnx", "matplotlib")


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
        pictures=[base64.b64encode(picture(plot, "svg")).decode() for plot in content.plots],
        command=command and shlex.join(command),
        spec=spec,
        versions=_versions(),
    )


def _as_text(value: object) -> object:
    return value if isinstance(value, Markup) else "\n".join(map(printable, str(value).split("\n")))


def _versions() -> dict[str, str]:
    found = {"hwsim": __version__, "Python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | {"on": f"{platform.system()} {platform.machine()}"}
