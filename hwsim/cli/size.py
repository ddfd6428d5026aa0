"""`hwsim size`."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from hwsim.cli import options
from hwsim.cli.reporting import ReportFile, write_report
from hwsim.cli.terminal import FOUND_A_DIFFERENCE, Json, Plugins, Settings, overrides, progress, show, show_json, tell

if TYPE_CHECKING:
    from hwsim.explore.sizing import Sizing

_METRIC_HELP = "The score: top1 with labels, and else R² against the outputs of the hardware as given."


def size(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    what: Annotated[
        str, typer.Option(metavar="accumulator|adc|precision", help="What to narrow. Precision is the weights'.")
    ] = "accumulator",
    budget: Annotated[float, typer.Option(metavar="POINTS", help="The points of the score that may be lost.")] = 1.0,
    metric: Annotated[str | None, typer.Option(metavar="top1|agreement|r2", help=_METRIC_HELP)] = None,
    out: Annotated[str | None, typer.Option(metavar="SPEC.yaml", help="Write the sized spec, for --hw.")] = None,
    force: options.Force = False,
    hw: options.Hardware = None,
    settings: Settings = None,
    data: options.Data = None,
    calibration: options.Calibration = None,
    limit: Annotated[
        int, typer.Option(min=2, metavar="N", help="Use the first N samples. They are held in memory.")
    ] = 1000,
    calibration_limit: options.CalibrationLimit = None,
    batch_size: options.BatchSize = 16,
    preprocess: options.Preprocessing = None,
    image_size: options.ImageSize = None,
    threads: options.Threads = None,
    plugins: Plugins = None,
    as_json: Json = False,
    report: ReportFile = None,
) -> None:
    """Find each layer's narrowest accumulator, ADC or weights within an accuracy budget."""
    from hwsim.spec import load_spec

    changes = overrides(settings)
    load_spec(hw or "int8", changes if hw else None)  # A slip is reported before torch has loaded.

    from hwsim.cli.preparation import Request, prepare, scored_line, use_threads
    from hwsim.explore import sizing
    from hwsim.explore.sizing.targets import target_named

    sizing.check_budget(budget)
    target_named(what)
    use_threads(threads)
    with contextlib.redirect_stdout(sys.stderr):
        request = Request(
            model, hw, changes, data, calibration, calibration_limit, image_size, limit=limit, preprocess=preprocess
        )
        sim, _, samples = prepare(request)
        samples = samples.take(limit)
        try:
            found = sizing.size(sim, samples, what, budget, metric=metric, batch_size=batch_size, progress=progress)
        except sizing.OverBudgetError as error:
            tell(f"error: {error}")
            raise typer.Exit(FOUND_A_DIFFERENCE) from error
    if out is not None:
        found.simulation.chip.save(out)
    document = found.to_dict() | {"model": model, "out": out, "scored": samples.span}
    if as_json:
        show_json(document)
    else:
        _print(f"{model} on {sim.chip.summary}", found, out, scored_line(samples))
    write_report(report, "size", document)


def _print(title: str, found: "Sizing", out: str | None, scored: str) -> None:
    from rich.console import Group
    from rich.text import Text

    from hwsim.explore.pareto import heading
    from hwsim.graph.tables import plain_table, share, short

    columns = [x for x in ("given", "proven", "observed", "chosen") if any(getattr(y, x) for y in found.layers)]
    widths = plain_table(f"{found.what} bits", *columns)
    for layer in found.layers:
        widths.add_row(Text(layer.name), *(short(getattr(layer, column)) for column in columns))
    widest = (max(getattr(layer, column) or 0 for layer in found.layers) for column in columns)
    widths.add_row("widest", *map(short, widest), style="bold")
    scores = plain_table(heading(found.metric), "samples", "baseline", "sized", "lost", "SQNR dB")
    for label, half in (("searched", found.search), ("held out", found.held_out)):
        sqnr = "-" if half.sqnr_db is None else f"{half.sqnr_db:.1f}"
        scores.add_row(label, f"{half.samples:,}", share(half.baseline), share(half.sized), short(half.lost), sqnr)
    lines = [*filter(None, [scored]), found.verdict, f"Sizing took {found.runs:.1f} passes over the data."]
    lines.append(f"Wrote {out}; give it to --hw." if out else "--out FILE.yaml writes the spec.")
    show(Group(Text(title + "\n", "bold"), widths, Text(), scores, Text("\n" + "\n".join(lines))))
