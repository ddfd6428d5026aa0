"""`hwsim sweep`."""

import contextlib
import sys
import warnings
from dataclasses import replace
from typing import Annotated, Any

import typer

from hwsim.cli import options
from hwsim.cli.terminal import FOUND_A_DIFFERENCE, progress, show, show_json, show_lines, write_report
from hwsim.errors import HwsimError, HwsimWarning, OperandError

_VARY_HELP = (
    "A spec key and its values: weights.format=int4,int8, accumulator.bits=12..24 or seed=0..90:10. "
    "hw=int8,cdna*,mine.yaml varies the accelerator. Repeatable."
)
_MINIMIZE_HELP = (
    "A cost for the Pareto front: seconds, energy, area, pes, sram_kib, dram_bits, cycles, accumulator_bits, "
    "weight_bits, adc_bits, conversions, macs, overflows, or a varied key. Repeatable; the usual ones unless given."
)
_REQUIRE_HELP = "A limit on a cost or on the score's loss in points, as in 'seconds<2ms' or 'loss<=1'. Repeatable."


@options.with_model_flags
def sweep(
    invocation: typer.Context,
    model: options.Model,
    vary: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUES", help=_VARY_HELP)] = None,
    out: options.StoreFolder = None,
    *,
    request: options.Request,
    limit: options.Limit = None,
    batch_size: options.BatchSize = 16,
    context: options.Window = None,
    methods: options.Methods = None,
    minimize: Annotated[list[str] | None, typer.Option(metavar="COST", help=_MINIMIZE_HELP)] = None,
    require: Annotated[list[str] | None, typer.Option(metavar="LIMIT", help=_REQUIRE_HELP)] = None,
    energy: options.Energy = None,
    liberty: options.Liberty = None,
    metric: options.Score = None,
    max_new_tokens: options.NewTokens = None,
    with_float: Annotated[bool, typer.Option("--float/--no-float", help="Whether the float model runs too.")] = True,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    shards: Annotated[
        int, typer.Option(min=1, metavar="N", help="With --scheduler: cut each point's samples into N tasks.")
    ] = 1,
    csv: Annotated[str | None, typer.Option(metavar="FILE", help="Write one row for each point.")] = None,
    report: options.ReportFile = None,
    force: options.Force = False,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Run a model on a grid of specs: accuracy against cost, with the Pareto front marked."""
    from hwsim.explore.energy import read_energy
    from hwsim.explore.grid import Grid
    from hwsim.explore.pareto import check_costs
    from hwsim.explore.store import Store
    from hwsim.spec import load_spec

    # Slips are reported before torch has loaded.
    grid = Grid.parse(vary or [])
    check_costs(minimize or (), grid)
    prices = None if energy is None else read_energy(energy)
    if grid.hardware_key and request.hw:
        raise OperandError(f"--hw contradicts --vary {grid.hardware_key}; add {request.hw} to its values instead")
    load_spec(request.hw or "int8")
    if report is not None and not grid.keys and not report.lower().endswith((".html", ".htm")):
        raise OperandError("without --vary there is nothing to plot; give --report a .html file")
    if shards > 1 and scheduler is None:
        raise OperandError("--shards belongs to --scheduler")
    if out is not None:
        Store(out)

    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        client = None
        if scheduler is not None:
            from hwsim.explore.cluster import connected

            client = stack.enter_context(connected(scheduler)).client

        from hwsim.cli.preparation import scored_line, use_threads
        from hwsim.explore.sweep import sweep as run_sweep
        from hwsim.models.metrics import metric_of
        from hwsim.models.task import limit_new_tokens

        scored_by = None if metric is None else metric_of(metric)
        use_threads(threads)
        subject = _subject(replace(request, overrides={}))  # They apply together with each point's values.
        limit_new_tokens(subject["metadata"], max_new_tokens)
        result = run_sweep(
            **subject,
            vary=grid,
            overrides=request.overrides,
            store=out,
            minimize=minimize,
            limits=require or (),
            energy=prices,
            liberty=liberty,
            metric=scored_by,
            with_float=with_float,
            batch_size=batch_size,
            scheduler=client,
            shards=shards,
            name=model,
            depends_on=options.loaded_plugins(invocation),
            progress=progress,
        )
    if len(result.failed) == len(result.points):
        raise HwsimError(f"every point failed, the first with: {result.failed[0]['error']}")
    if result.failed:
        warnings.warn(f"{len(result.failed):,} of {len(result.points):,} points failed", HwsimWarning, stacklevel=1)
    document = result.to_dict() | {"scored": subject["data"].span}
    if as_json:
        show_json(document)
    else:
        show(result.view())
        if line := scored_line(subject["data"]):
            show_lines([line])
    if csv is not None:
        result.save_csv(csv)
    write_report(report, "sweep", document)
    if result.failed:
        raise typer.Exit(FOUND_A_DIFFERENCE)


def _subject(request: options.Request) -> dict[str, Any]:
    """The arguments of a sweep that say what it runs."""
    from hwsim.cli.preparation import is_saved, open_source, prepare
    from hwsim.compress.registry import method_of
    from hwsim.engine.accelerator import accelerator

    if is_saved(request):
        sim, _, data = prepare(request)
        return {"model": sim, "chip": None, "data": data.take(request.limit), "metadata": dict(sim.program.metadata)}
    chip = accelerator(request.hw) if request.hw else None
    for name in request.methods:
        method_of(name)
    source = open_source(request)
    compiling = {"calibration": source.batches(), "example": source.example, "methods": request.methods}
    compiling["metadata"] = dict(source.about_data)
    return {"model": source.module, "chip": chip, "data": source.data.take(request.limit)} | compiling
