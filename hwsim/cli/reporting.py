"""`--report`, which several commands share."""

from typing import Annotated

import typer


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
