"""`hwsim run`."""

import contextlib
import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwsim.cli import options
from hwsim.cli.reporting import ReportFile, write_report
from hwsim.cli.terminal import Json, Plugins, Settings, overrides, progress, show, show_json, show_lines
from hwsim.errors import OperandError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from hwsim.models.evaluate import Evaluation


def run(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    hw: options.Hardware = None,
    settings: Settings = None,
    data: options.Data = None,
    calibration: options.Calibration = None,
    limit: options.Limit = None,
    calibration_limit: options.CalibrationLimit = None,
    batch_size: options.BatchSize = 16,
    preprocess: options.Preprocessing = None,
    image_size: options.ImageSize = None,
    threads: options.Threads = None,
    kernels: Annotated[
        str, typer.Option(metavar="PATH_NAME", help="vector, portable or reference. All give the same bits.")
    ] = "vector",
    chips: Annotated[int | None, typer.Option(min=2, metavar="N", help="Run N instances of an analog chip.")] = None,
    min_top1: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="SHARE", help="With --chips: the yield at this top-1, such as 0.9."),
    ] = None,
    save: options.Save = None,
    plugins: Plugins = None,
    as_json: Json = False,
    methods: options.Methods = None,
    context: options.Window = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="For a language model to continue.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="With --prompt: unless given, 32 or as many as fit.")
    ] = None,
    with_errors: Annotated[
        bool, typer.Option("--errors", help="Split each layer's error by cause, and rank the layers by it.")
    ] = False,
    with_costs: Annotated[
        bool, typer.Option("--costs", help="Count bits stored and moved, bit-operations and ADC conversions.")
    ] = False,
    energy: Annotated[
        str | None, typer.Option(metavar="FILE", help="A YAML or CSV table of energy per event. Implies --costs.")
    ] = None,
    report: ReportFile = None,
    force: options.Force = False,
) -> None:
    """Run a model on an accelerator: accuracy beside float, and each layer's cycles, bits and overflows."""
    from hwsim.explore.energy import read_energy
    from hwsim.spec import load_spec

    if min_top1 is not None and chips is None:
        raise OperandError("--min-top1 belongs to --chips")
    if max_new_tokens is not None and prompt is None:
        raise OperandError("--max-new-tokens belongs to --prompt")
    changes = overrides(settings)
    load_spec(hw or "int8", changes if hw else None)  # A slip is reported before torch has loaded.
    prices = None if energy is None else read_energy(energy)

    from hwsim.cli.analyses import costs_view, errors_view
    from hwsim.cli.preparation import Request, prepare, save_program, scored_line, use_threads
    from hwsim.explore.costs import costs
    from hwsim.explore.error_sources import error_sources
    from hwsim.graph.cache import is_language_model
    from hwsim.models.evaluate import evaluate

    use_threads(threads)
    # What a user's model prints must not end up inside the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        request = Request(model, hw, changes, data, calibration, calibration_limit, image_size, kernels, limit)
        request = replace(request, methods=tuple(methods or ()), context=context, prompt=prompt, preprocess=preprocess)
        sim, float_model, samples = prepare(request)
        if save is not None:
            save_program(sim, save)
    samples = samples.take(limit)
    title = f"{model} on {sim.chip.summary}\n{scored_line(samples)}".rstrip()
    about: dict[str, Any] = {"model": model, "spec": sim.program.spec.to_dict()}
    about["scored"] = None if prompt is not None and data is None else samples.span
    analyses: list[RenderableType] = []
    # These two refuse some programs, which must not cost the long run.
    if prices is not None:
        costs(sim, prices)
    if with_errors:
        errors = error_sources(sim, samples, progress=progress)
        about["errors"] = [asdict(layer) for layer in errors]
        analyses.append(errors_view(errors))

    def finish(document: dict[str, Any]) -> None:
        if with_costs or prices is not None:
            counted = costs(sim, prices)
            about["costs"] = counted.to_dict()
            analyses.append(costs_view(counted))
        if as_json:
            show_json(document | about)
        else:
            for view in analyses:
                show(view)
        write_report(report, "run", document | about)

    if is_language_model(sim.program):
        from hwsim.cli.language import run_tasks

        if chips is not None:
            raise OperandError(
                "--chips compares top-1, which a language model does not have; run each with --set seed=N"
            )
        with contextlib.redirect_stdout(sys.stderr):
            outcome = run_tasks(sim, float_model, samples if data else None, prompt, max_new_tokens)
        if not as_json:
            show(outcome.view(title))
        finish(outcome.to_dict() | {"cache_bits": sim.program.metadata.get("cache_bits")})
        return
    with contextlib.redirect_stdout(sys.stderr):
        population = None
        with progress("Simulating", len(samples) * (chips or 1)) as advance:
            if chips is not None:
                from hwsim.models.chips import check_population, evaluate_chips

                check_population(sim, samples, chips, min_top1, float_model)
            evaluation = evaluate(sim, samples, float_model, batch_size, advance)
            if chips is not None:
                population = evaluate_chips(sim, samples, chips, min_top1, batch_size, advance, evaluation, float_model)
    if not as_json:
        _print(title, evaluation)
        if population is not None:
            show_lines(["", *population.lines()])
    finish(evaluation.to_dict() | {"chips": population and population.to_dict()})


def _print(title: str, evaluation: "Evaluation") -> None:
    from rich.console import Group
    from rich.text import Text

    show(Group(Text(title + "\n", "bold"), evaluation.view()))
