"""Options and output that the commands share. Results go to stdout, and everything else to stderr."""

import io
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any, TextIO

import typer
from rich.console import Console, RenderableType
from rich.progress import MofNCompleteColumn, Progress

from hwsim.errors import HwsimWarning, SlowPathWarning

Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change one key of the spec, as in accumulator.bits=16. Repeatable."
    ),
]
_results: list[TextIO] = []
_warnings: dict[str, bool] = {}
"""The running command's warnings, and whether each has been printed."""


class _Pipe(io.FileIO):
    """A reader that has seen enough, as `head` does, changes neither the command's work nor its exit status."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def outliving_its_reader(stream: TextIO) -> TextIO:
    if stream is None or stream.isatty():
        return stream
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)


@contextmanager
def collecting_warnings() -> Iterator[None]:
    """Warnings come last, beside the results that they concern, but for one that explains a wait."""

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
def _stdout_kept_clear() -> Iterator[None]:
    _results.append(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _results.pop()


def _for_json(context: typer.Context, as_json: bool) -> bool:
    """What a user's model or plug-in prints must not end up inside the document."""
    if as_json:
        context.with_resource(_stdout_kept_clear())
    return as_json


Json = Annotated[bool, typer.Option("--json", callback=_for_json, is_eager=True, help="Print one JSON document.")]

FOUND_A_DIFFERENCE, BAD_INPUT = 1, 2
_LOG_SECONDS = 10


def loaded_plugins(invocation: typer.Context) -> list[str]:
    """Those given before the command's name too."""
    paths: list[str] = invocation.meta.setdefault("plugins", [])
    return paths


def _load_plugins(invocation: typer.Context, paths: list[str] | None) -> list[str] | None:
    loaded_plugins(invocation).extend(paths or ())
    for path in paths or ():
        from hwsim.formats import load_plugin, register_format
        from hwsim.spec import load_spec

        if path.lower().endswith((".yaml", ".yml")):
            for fmt in load_spec(path).scope.values():
                register_format(fmt)
        else:
            with redirect_stdout(sys.stderr):
                load_plugin(path)
    return paths


Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin",
        metavar="FILE",
        callback=_load_plugins,
        help="Run a Python file that defines formats, multipliers, devices, quantizers or methods, "
        "or read the formats of a YAML file. Repeatable.",
    ),
]


def overrides(settings: list[str] | None) -> dict[str, Any]:
    from hwsim.spec.reading import parse_assignment

    return dict(map(parse_assignment, settings or []))


def tell(message: str) -> None:
    """One line, whatever a file's name may hold."""
    print(_printable(message), file=sys.stderr, flush=True)


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def show(view: RenderableType) -> None:
    from hwsim.graph.tables import as_text

    if sys.stdout.isatty():
        Console(markup=False, highlight=False, emoji=False).print(view)
    else:
        print(as_text(view))


def show_lines(lines: Iterable[str]) -> None:
    """As they are, but for what a layer's or a file's name could do to a terminal."""
    print("\n".join(map(_printable, lines)))


def show_file(text: str) -> None:
    """Redirected, it is UTF-8 in any locale, so that no character of it is lost."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    print(text, end="")


def show_json(document: Any) -> None:
    print(json.dumps(with_warnings(document), indent=2, allow_nan=False), file=(_results or [sys.stdout])[-1])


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
