"""`hwsim run`."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.text import Text

from hwsim.cli import options
from hwsim.cli.terminal import FOUND_A_DIFFERENCE, decibels, progress, show, show_json, text_table, write_report
from hwsim.errors import OperandError, printable

if TYPE_CHECKING:
    from torch.nn import Module

    from hwsim.explore.error_sources import LayerErrors
    from hwsim.frontend.runtime_check import RuntimeCheck
    from hwsim.frontend.simulation import Simulation
    from hwsim.models.chips import Population
    from hwsim.models.evaluate import Evaluation
    from hwsim.models.task import Task


@options.with_model_flags
def run(
    model: options.Model,
    *,
    request: options.Request,
    limit: options.Limit = None,
    batch_size: options.BatchSize = 16,
    threads: options.Threads = None,
    kernels: Annotated[
        str, typer.Option(metavar="PATH_NAME", help="vector, portable or reference. All give the same bits.")
    ] = "vector",
    chips: Annotated[int | None, typer.Option(min=2, metavar="N", help="Run N instances of an analog chip.")] = None,
    yield_at: Annotated[
        float | None, typer.Option(metavar="SCORE", help="With --chips: the share of them that reach this score.")
    ] = None,
    min_top1: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="SHARE", help="Short for --metric top1 --yield-at SHARE.")
    ] = None,
    metric: options.Score = None,
    save: options.Save = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
    methods: options.Methods = None,
    context: options.Window = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="For a language model to answer.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put --prompt in the model's chat template.")] = False,
    max_new_tokens: options.NewTokens = None,
    with_errors: Annotated[
        bool, typer.Option("--errors", help="Split each layer's error by cause, and rank the layers by it.")
    ] = False,
    with_costs: Annotated[
        bool, typer.Option("--costs", help="Time, stalls and traffic by layer. A spec with a clock implies it.")
    ] = False,
    energy: options.Energy = None,
    liberty: options.Liberty = None,
    check_runtime: Annotated[
        bool, typer.Option("--check-runtime", help="Run the model's own runtime too; name the first layer to differ.")
    ] = False,
    report: options.ReportFile = None,
    force: options.Force = False,
) -> None:
    """Run a model on an accelerator: accuracy beside float, and each layer's cycles, bits and overflows."""
    from hwsim.explore.energy import read_energy

    if (yield_at, min_top1) != (None, None) and chips is None:
        raise OperandError(f"{'--yield-at' if min_top1 is None else '--min-top1'} belongs to --chips")
    if min_top1 is not None:
        if (metric, yield_at) != (None, None):
            raise OperandError("--min-top1 sets both --metric and --yield-at; give those two, or it alone")
        metric, yield_at = "top1", min_top1
    if chat and prompt is None:
        raise OperandError("--chat needs --prompt")
    request.check_spec()
    prices = None if energy is None else read_energy(energy)

    from hwsim.cli.preparation import is_saved, prepare, save_program, scored_line, use_threads
    from hwsim.explore.costs import costs, costs_of
    from hwsim.explore.costs.profile import profile_of
    from hwsim.graph.cache import is_encoder_decoder
    from hwsim.graph.report import report_view
    from hwsim.models.metrics import metric_of
    from hwsim.models.prompts import replies
    from hwsim.models.task import limit_new_tokens, task_for

    scored_by = None if metric is None else metric_of(metric)
    use_threads(threads, with_torch=not is_saved(request))
    sim, float_model, samples = prepare(request)
    if save is not None:
        save_program(sim, save)
    samples = samples.take(limit)
    title = f"{model} on {sim.chip.summary}\n{scored_line(samples)}".rstrip()
    about: dict[str, Any] = {"model": model, "spec": sim.program.spec.to_dict()}
    about["scored"] = None if prompt is not None and request.data is None else samples.span
    if prompt is None or is_encoder_decoder(sim.program):
        limit_new_tokens(sim.program.metadata, max_new_tokens)
    if about["scored"] is None and (metric is not None or chips is not None):
        raise OperandError("--metric and --chips need --data")
    task = task_for(sim.program, samples, scored_by)
    analyses: list[RenderableType] = []
    # These three refuse some programs, which must not cost the long run.
    check = _checked(sim, task, float_model) if check_runtime else None
    spec = sim.program.spec
    if with_costs := bool(with_costs or prices or liberty or spec.array.clock_mhz or spec.memory.total_kib):
        costs_of(profile_of(sim), spec, prices, liberty)
    if with_errors:
        from hwsim.explore.error_sources import error_sources

        errors = error_sources(sim, task, progress=progress)
        about["errors"] = [asdict(layer) for layer in errors]
        analyses.append(_errors_view(errors))

    views: list[RenderableType] = []
    document: dict[str, Any] = {}
    with contextlib.redirect_stdout(sys.stderr):  # A user's model may print.
        generation = None if prompt is None else replies(sim, float_model, prompt, chat, max_new_tokens, progress)
        if "eos" in sim.program.metadata:
            document = {"generation": generation and generation.to_dict()}
            document["cache_bits"] = sim.program.metadata.get("cache_bits")
        if generation is not None:
            views.append(generation.view(with_request=about["scored"] is not None))
        if about["scored"] is None:
            views, document = [*views, report_view(sim.report())], sim.report().to_dict() | document
        else:
            found, population = _scored(sim, task, float_model, batch_size, chips, yield_at)
            views += [found.view(), *([Text("\n".join(["", *population.lines()]))] if population else [])]
            document = found.to_dict() | {"chips": population and population.to_dict()} | document
    if with_costs:
        about["costs"] = costs(sim, prices, liberty).to_dict()
        analyses.append(_costs_view(about["costs"]))
    if check is not None:
        about["runtime_check"] = check.to_dict()
        analyses.append(Text("\n".join(["", *map(printable, check.lines())])))
    if as_json:
        show_json(document | about)
    else:
        show(Group(Text(title + "\n", "bold"), *views))
        for view in analyses:
            show(view)
    write_report(report, "run", document | about)
    if check is not None and not check.matches:
        raise typer.Exit(FOUND_A_DIFFERENCE)


def _checked(sim: "Simulation", task: "Task", model: "Module | None") -> "RuntimeCheck":
    from hwsim.frontend.runtime_check import check_batches

    calls = (sim.program_inputs((), task.probe(sim, group.inputs)) for group in task.data.groups(1))
    with contextlib.redirect_stdout(sys.stderr), progress("Checking the runtime", len(task.data)) as advance:
        return check_batches(sim, model, calls, advance)


def _scored(
    sim: "Simulation", task: "Task", model: "Module | None", batch_size: int, chips: int | None, required: float | None
) -> tuple["Evaluation", "Population | None"]:
    from hwsim.models.evaluate import evaluate

    with progress("Simulating", len(task.data) * (chips or 1)) as advance:
        if chips is None:
            return evaluate(sim, task, model, batch_size, advance), None
        from hwsim.models.chips import check_population, evaluate_chips

        check_population(sim, task, chips, required, model)
        found = evaluate(sim, task, model, batch_size, advance)
        task = replace(task, metric=found.metric)
        return found, evaluate_chips(sim, task, chips, required, batch_size, advance, found, model)


def _table(rows: Sequence[dict[str, str]], note: str) -> RenderableType:
    """A table without its empty columns, above a note."""
    headings = [heading for heading in (rows or [{}])[0] if any(row[heading] != "-" for row in rows)]
    table = text_table(headings, ([row[heading] for heading in headings] for row in rows))
    return Group(Text(), table, Text("\n" + note))


def _errors_view(errors: Sequence["LayerErrors"]) -> RenderableType:
    def cells(layer: "LayerErrors") -> dict[str, str]:
        parts = ("weights", "inputs", "accumulation", "analog", "total", "output")
        levels = {f"{part}\ndB": decibels(getattr(layer, f"{part}_db")) for part in parts}
        return {"layer": layer.name, "rank": str(layer.rank), **levels, "main\ncause": layer.cause or "-"}

    note = "Signal over each layer's own error, on the first samples; lower is worse. Ranked by the model's output."
    return _table([cells(layer) for layer in sorted(errors, key=lambda x: x.rank)], note)


def _costs_view(document: dict[str, Any]) -> RenderableType:
    from hwsim.explore.cost_text import cost_notes, cost_rows

    return _table(cost_rows(document), "\n".join(cost_notes(document)))
