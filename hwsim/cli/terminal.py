"""The commands' output. Results go to stdout, and everything else to stderr."""

import io
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from rich.console import Console, RenderableType
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from hwsim.errors import HwsimWarning, SlowPathWarning, printable
from hwsim.graph.tables import as_text, plain_table

_results: list[TextIO] = []
_warnings: dict[str, bool] = {}
"""The running command's warnings, and whether each has been printed."""


@contextmanager
def collecting_warnings() -> Iterator[None]:
    """Print warnings last, beside the results that they concern. One that explains a wait is printed at once."""

    def keep(message: Warning | str, category: type[Warning], *where: object, **more: object) -> None:
        if issubclass(category, HwsimWarning) and str(message) not in _warnings:
            _warnings[str(message)] = is_urgent = issubclass(category, SlowPathWarning)
            if is_urgent:
                tell(f"warning: {message}")

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("always", category=HwsimWarning, append=True)
            warnings.showwarning = keep
            yield
    finally:
        for message in [message for message, is_told in _warnings.items() if not is_told]:
            tell(f"warning: {message}")
        _warnings.clear()


def with_warnings(document: Any) -> Any:
    return document | {"warnings": list(_warnings)} if _warnings and isinstance(document, dict) else document


@contextmanager
def keeping_stdout_for_json() -> Iterator[None]:
    _results.append(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _results.pop()


FOUND_A_DIFFERENCE, BAD_INPUT = 1, 2
_LOG_SECONDS = 10


def tell(message: str) -> None:
    """Print one line to stderr, whatever characters a file's name holds."""
    print(printable(message), file=sys.stderr, flush=True)


def text_table(headings: Sequence[str], rows: Iterable[Iterable[str]], left: int = 1) -> Table:
    """A table whose cells are never read as markup. The first `left` columns hold words."""
    table = plain_table(*headings, left=left)
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def decibels(level: float | None) -> str:
    return "-" if level is None else f"{level:.1f}"


def show(view: RenderableType) -> None:
    if sys.stdout.isatty():
        Console(markup=False, highlight=False, emoji=False).print(view)
    else:
        print(as_text(view))


def show_lines(lines: Iterable[str]) -> None:
    """Print lines without the control characters that a layer's or a file's name may hold."""
    print("\n".join(map(printable, lines)))


def show_file(text: str) -> None:
    """Print a file's text. When redirected it is UTF-8 in any locale, so that no character is lost."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    print(text, end="")


def show_json(document: Any) -> None:
    print(json.dumps(with_warnings(document), indent=2, allow_nan=False), file=(_results or [sys.stdout])[-1])


def write_report(path: str | None, kind: str, document: dict[str, Any]) -> None:
    if path is not None:
        from hwsim.explore import reports

        if len(files := reports.write_report(path, kind, with_warnings(document))) > 1:
            tell(f"wrote {', '.join(map(str, files))}")


@contextmanager
def progress(activity: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes each further count: a bar on a terminal, and a line now and then in a log."""
    if sys.stderr.isatty():
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(activity, total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, last_line = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last_line
        done += count
        if time.monotonic() - last_line > _LOG_SECONDS:
            tell(f"{activity}: {done}" + (f" of {total}" if total else ""))
            last_line = time.monotonic()

    yield advance
