"""A command's JSON document as a page, or as plots. Only writing one needs the `report` extra."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hwsim.errors import FileError, OperandError, needing_extra, suggest
from hwsim.io import StrPath
from hwsim.io.writing import replacing

KINDS = ("run", "sweep", "size", "faults", "compare", "fit")
_PAGES, _PICTURES = (".html", ".htm"), (".png", ".svg", ".pdf")


def check_report(path: StrPath) -> None:
    """Refuse a report that cannot be written, before the work that it is about."""
    target = Path(path)
    if target.suffix.lower() not in (*_PAGES, *_PICTURES):
        raise OperandError(f"a report's name ends in .html, .png, .svg or .pdf, and '{path}' does not")
    if target.is_dir():
        raise FileError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise FileError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is read-only")
    with needing_extra("report", "a report"):
        if not all(map(find_spec, ("matplotlib", "jinja2"))):
            raise ImportError


def write_report(
    path: StrPath, kind: str, document: Mapping[str, Any], command: Sequence[str] | None = None
) -> list[Path]:
    """Return the files written. `command` is shown as the way to repeat it: this process's, if that is hwsim."""
    if kind not in KINDS:
        raise OperandError(f"there is no report of the kind '{kind}'; {suggest(kind, KINDS)}")
    check_report(path)
    with needing_extra("report", "a report"):
        from hwsim.explore.reports.drawing import picture
        from hwsim.explore.reports.page import render

    content, target = import_module(f"{__package__}.{kind}").content_of(document), Path(path)
    suffix = target.suffix.lower()
    if suffix in _PAGES:
        files = {target: render(content, command or _own_command(), document.get("warnings", ())).encode()}
    elif content.plots:
        paths = [target, *(target.with_stem(f"{target.stem}-{plot.name}") for plot in content.plots[1:])]
        files = {one: picture(plot.draw, suffix[1:]) for one, plot in zip(paths, content.plots, strict=True)}
    else:
        raise OperandError(f"this {kind} has nothing to plot in {path}; a .html report has its tables")
    with ExitStack() as stack:  # No file appears unless all may.
        for one, data in files.items():
            stack.enter_context(replacing(one)).write_bytes(data)
    return list(files)


def _own_command() -> list[str] | None:
    program = Path(sys.argv[0])
    is_hwsim = program.stem == "hwsim" or program.parts[-2:] == ("hwsim", "__main__.py")
    return ["hwsim", *sys.argv[1:]] if is_hwsim else None
