"""`hwsim faults`."""

import contextlib
import json
import shlex
import sys
from typing import Annotated

import typer
from rich.console import Group
from rich.text import Text

from hwsim.cli import options
from hwsim.cli.terminal import progress, show, show_json, show_lines, write_report
from hwsim.errors import OperandError

_SITE_HELP = (
    "input, weight, product, sum, accumulator, weight_memory, activation_memory, kv_memory or net:NAME. "
    "Repeatable; a PE's registers unless given."
)
_REPLAYS_SHOWN = 3


@options.with_model_flags
def faults(
    invocation: typer.Context,
    model: options.Model,
    sites: Annotated[list[str] | None, typer.Option("--site", metavar="SITE", help=_SITE_HELP)] = None,
    permanent: Annotated[bool, typer.Option("--permanent", help="Stuck bits, in place of single flips.")] = False,
    confidence: Annotated[float, typer.Option(metavar="SHARE", help="Of the intervals.")] = 0.95,
    margin: Annotated[float, typer.Option(metavar="SHARE", help="Stop once each share is known within this.")] = 0.01,
    most: Annotated[int, typer.Option(metavar="N", help="Stop after so many faults in any case.")] = 20_000,
    rates: Annotated[
        str, typer.Option(metavar="RATES|none", help="The memory's bit error rates to score the model at.")
    ] = "1e-6,1e-5,1e-4,1e-3,1e-2",
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="It chooses the faults.")] = 0,
    out: options.StoreFolder = None,
    *,
    request: options.Request,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Use the first N samples.")] = 16,
    context: options.Window = None,
    methods: options.Methods = None,
    metric: options.Score = None,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    report: options.ReportFile = None,
    force: options.Force = False,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Inject random faults: the shares that are masked, change an output and change the answer."""
    from hwsim.explore.store import Store

    request.check_spec()
    try:
        listed = [] if rates.strip().lower() == "none" else [float(rate) for rate in rates.split(",")]
    except ValueError:
        raise OperandError(f"--rates takes numbers such as 1e-5,1e-4, or none, not '{rates}'") from None
    if out is not None:
        Store(out)

    from hwsim.cli.preparation import prepare, scored_line, use_threads
    from hwsim.explore.faults import campaign

    use_threads(threads)
    sim, _, samples = prepare(request)
    samples = samples.take(limit)
    with contextlib.redirect_stdout(sys.stderr):
        found = campaign(
            sim,
            samples,
            sites=sites or (),
            permanent=permanent,
            confidence=confidence,
            margin=margin,
            most=most,
            rates=listed,
            metric=metric,
            seed=seed,
            store=out,
            scheduler=scheduler,
            name=model,
            depends_on=options.loaded_plugins(invocation),
            progress=progress,
        )
    document = found.to_dict() | {"scored": samples.span}
    if as_json:
        show_json(document)
    else:
        show(
            Group(Text(f"{model} on {sim.chip.summary}\n{scored_line(samples)}".rstrip() + "\n", "bold"), found.view())
        )
        worst = [number for number, one in enumerate(found.faults) if one["outcome"] == "answer"][:_REPLAYS_SHOWN]
        lines = ["", "Some that change the answer. Give these flags to `trace` or `export`; --json lists all."]
        for number in worst:
            setting = shlex.quote(f"faults={json.dumps(found.settings(number)['faults'])}")
            lines.append(f"  --samples {samples.span['first'] + found.faults[number]['sample']} --set {setting}")
        if worst:
            show_lines(lines)
    write_report(report, "faults", document)
