"""`hwsim size`."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Group
from rich.text import Text

from hwsim.cli import options
from hwsim.cli.terminal import FOUND_A_DIFFERENCE, decibels, progress, show, show_json, tell, write_report
from hwsim.graph.tables import plain_table, short

if TYPE_CHECKING:
    from hwsim.explore.sizing import Sizing


@options.with_model_flags
def size(
    model: options.Model,
    what: Annotated[
        str, typer.Option(metavar="accumulator|adc|precision", help="What to narrow. Precision is the weights'.")
    ] = "accumulator",
    budget: Annotated[
        float,
        typer.Option(metavar="POINTS", help="The points of a share that may be lost, or the percent of another score."),
    ] = 1.0,
    metric: options.Score = None,
    out: Annotated[str | None, typer.Option(metavar="SPEC.yaml", help="Write the sized spec, for --hw.")] = None,
    force: options.Force = False,
    *,
    request: options.Request,
    limit: Annotated[int, typer.Option(min=2, metavar="N", help="Use the first N samples.")] = 1000,
    batch_size: options.BatchSize = 16,
    context: options.Window = None,
    max_new_tokens: options.NewTokens = None,
    threads: options.Threads = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
    report: options.ReportFile = None,
) -> None:
    """Find each layer's narrowest accumulator, ADC or weights within an accuracy budget."""
    request.check_spec()

    from hwsim.cli.preparation import prepare, scored_line, use_threads
    from hwsim.explore import sizing
    from hwsim.explore.sizing.targets import target_named
    from hwsim.explore.spec_changes import save_changes
    from hwsim.models.metrics import metric_of
    from hwsim.models.task import limit_new_tokens

    sizing.check_budget(budget)
    target_named(what)
    scored_by = None if metric is None else metric_of(metric)
    use_threads(threads)
    sim, _, samples = prepare(request)
    limit_new_tokens(sim.program.metadata, max_new_tokens)
    samples = samples.take(limit)
    with contextlib.redirect_stdout(sys.stderr):
        try:
            found = sizing.size(sim, samples, what, budget, metric=scored_by, batch_size=batch_size, progress=progress)
        except sizing.OverBudgetError as error:
            tell(f"error: {error}")
            raise typer.Exit(FOUND_A_DIFFERENCE) from error
    if out is not None:
        save_changes(found.simulation.chip, out, request.hw, sim.program.spec, found.simulation.program)
    document = found.to_dict() | {"model": model, "out": out, "scored": samples.span}
    if as_json:
        show_json(document)
    else:
        _print(f"{model} on {sim.chip.summary}", found, out, scored_line(samples))
    write_report(report, "size", document)


def _print(title: str, found: "Sizing", out: str | None, scored: str) -> None:
    share = found.scored_by.shown
    columns = [x for x in ("given", "proven", "observed", "chosen") if any(getattr(y, x) for y in found.layers)]
    widths = plain_table(f"{found.what} bits", *columns)
    for layer in found.layers:
        widths.add_row(Text(layer.name), *(short(getattr(layer, column)) for column in columns))
    widest = (max(getattr(layer, column) or 0 for layer in found.layers) for column in columns)
    widths.add_row("widest", *map(short, widest), style="bold")
    scores = plain_table(found.scored_by.title, "samples", "baseline", "sized", "lost", "SQNR dB")
    for label, half in (("searched", found.search), ("held out", found.held_out)):
        sqnr = decibels(half.sqnr_db)
        scores.add_row(label, f"{half.samples:,}", share(half.baseline), share(half.sized), short(half.lost), sqnr)
    lines = [*filter(None, [scored]), found.verdict, f"Sizing took {found.runs:.1f} passes over the data."]
    lines.append(f"Wrote {out}; give it to --hw." if out else "--out FILE.yaml writes the spec.")
    show(Group(Text(title + "\n", "bold"), widths, Text(), scores, Text("\n" + "\n".join(lines))))
