"""`--report`, which several commands share."""

from typing import Annotated, Any

import typer

from hwsim.cli.terminal import with_warnings


def _checked(path: str | None) -> str | None:
    """A slip in the name must not cost an hour's results."""
    if path is not None:
        from hwsim.explore.reports import check_report

        check_report(path)
    return path


ReportFile = Annotated[
    str | None,
    typer.Option(
        "--report",
        metavar="FILE",
        callback=_checked,
        help="Write a page with tables and plots (.html), or the plots alone (.png, .svg, .pdf).",
    ),
]


def write_report(path: str | None, kind: str, document: dict[str, Any]) -> None:
    if path is not None:
        from hwsim.explore import reports

        reports.write_report(path, kind, with_warnings(document))
