"""`hwsim run`."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from hwsim.cli import options
from hwsim.cli.terminal import Json, Plugins, Settings, overrides, progress, show, show_json

if TYPE_CHECKING:
    from hwsim.models.evaluate import Evaluation


def run(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    hw: options.Hardware = None,
    settings: Settings = None,
    data: options.Data = None,
    calibration: options.Calibration = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Run only the first N samples.")] = None,
    calibration_limit: options.CalibrationLimit = 512,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Samples in one call.")] = 16,
    image_size: options.ImageSize = 224,
    threads: Annotated[int | None, typer.Option(metavar="N", help="One for each core unless given.")] = None,
    kernels: Annotated[
        str, typer.Option(metavar="PATH_NAME", help="vector, portable or reference. All give the same bits.")
    ] = "vector",
    save: options.Save = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Run a model on an accelerator: accuracy beside float, and each layer's cycles, bits and overflows."""
    from hwsim.spec import load_spec

    changes = overrides(settings)
    load_spec(hw or "int8", changes if hw else None)  # A slip is reported before torch has loaded.

    from hwsim.cli.preparation import Request, prepare, use_threads
    from hwsim.models.evaluate import evaluate

    use_threads(threads)
    # What a user's model prints must not end up inside the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        request = Request(model, hw, changes, data, calibration, calibration_limit, image_size, kernels)
        sim, float_model, samples = prepare(request)
        if save is not None:
            sim.save(save)
        samples = samples.take(limit)
        with progress("Simulating", len(samples)) as advance:
            evaluation = evaluate(sim, samples, float_model, batch_size, advance)
    if as_json:
        show_json(evaluation.to_dict() | {"model": model, "spec": sim.program.spec.to_dict()})
    else:
        _print(f"{model} on {sim.chip.summary}", evaluation)


def _print(title: str, evaluation: "Evaluation") -> None:
    from rich.console import Group
    from rich.text import Text

    from hwsim.graph.tables import plain_table, report_view, share

    scores = plain_table(f"{evaluation.samples:,} samples", "top-1", "seconds")
    for side, score in (("float", evaluation.float_model), ("simulated", evaluation.simulated)):
        if score is not None:
            scores.add_row(side, share(score.top1), f"{score.seconds:.2f}")
    lines = [f"Output SHA-256: {evaluation.output_sha256}", ""]
    if evaluation.agreement is not None:
        lines.insert(0, f"Agreement with float: {share(evaluation.agreement)}")
    show(Group(Text(title + "\n", "bold"), scores, Text("\n" + "\n".join(lines)), report_view(evaluation.report)))
