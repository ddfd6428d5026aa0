"""`hwsim size`."""

import contextlib
import sys
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwsim.cli import options
from hwsim.cli.reporting import ReportFile, write_report
from hwsim.cli.terminal import Json, Plugins, Settings, overrides, progress, show, show_json
from hwsim.errors import HwsimWarning

if TYPE_CHECKING:
    from hwsim.cli.preparation import Request
    from hwsim.explore.sizing import Sizing
    from hwsim.frontend.capture import Capture
    from hwsim.frontend.simulation import Simulation
    from hwsim.models.dataset import Dataset


def size(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    what: Annotated[
        str, typer.Option(metavar="accumulator|adc|precision", help="What to narrow. Precision is the weights'.")
    ] = "accumulator",
    budget: Annotated[float, typer.Option(metavar="POINTS", help="The top-1 that may be lost, in points.")] = 1.0,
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
    image_size: options.ImageSize = 224,
    threads: options.Threads = None,
    plugins: Plugins = None,
    as_json: Json = False,
    report: ReportFile = None,
) -> None:
    """Find each layer's narrowest accumulator, ADC or weights within an accuracy budget."""
    from hwsim.spec import load_spec

    changes = overrides(settings)
    spec = load_spec(hw or "int8", changes if hw else None)  # A slip is reported before torch has loaded.

    from hwsim.cli.preparation import Request, use_threads
    from hwsim.explore import sizing
    from hwsim.explore.sizing.targets import Precisions, target_named

    sizing.check_budget(budget)
    may_be_mixed = spec.is_analog or any("compute" in str(key) for key in (*changes, *spec.layers))
    needs_capture = target_named(what) is Precisions or may_be_mixed
    use_threads(threads)
    with contextlib.redirect_stdout(sys.stderr):
        request = Request(
            model, hw, changes, data, calibration, calibration_limit, image_size, limit=limit, preprocess=preprocess
        )
        sim, samples, capture = _prepared(request, needs_capture)
        found = sizing.size(
            sim, samples.take(limit), what, budget, capture=capture, batch_size=batch_size, progress=progress
        )
    if out is not None:
        found.simulation.chip.save(out)
    if not found.holds:
        lost = f"the held-out samples lose {found.held_out.points_lost:.2f} points, which is over the budget"
        warnings.warn(f"{lost}; search on more samples, or with a smaller budget", HwsimWarning, stacklevel=1)
    document = found.to_dict() | {"model": model, "out": out}
    if as_json:
        show_json(document)
    else:
        _print(f"{model} on {sim.chip.summary}", found, out)
    write_report(report, "size", document)


def _prepared(request: "Request", needs_capture: bool) -> tuple["Simulation", "Dataset", "Capture | None"]:
    from hwsim.cli.preparation import is_saved, prepare
    from hwsim.compress import Job, Method

    class KeepCapture(Method):
        """Changes nothing, so that the search lowers the same network with the same calibration."""

        capture: "Capture | None" = None

        def __call__(self, job: Job) -> None:
            job.capture.keep_batches()
            self.capture = job.capture

    keeper = KeepCapture()
    methods: Any = (keeper,) if needs_capture and not is_saved(request) else ()
    sim, _, samples = prepare(replace(request, methods=methods))
    return sim, samples, keeper.capture


def _print(title: str, found: "Sizing", out: str | None) -> None:
    from rich.console import Group
    from rich.text import Text

    from hwsim.graph.tables import plain_table, share, short

    columns = [x for x in ("given", "proven", "observed", "chosen") if any(getattr(y, x) for y in found.layers)]
    widths = plain_table(f"{found.what} bits", *columns)
    for layer in found.layers:
        widths.add_row(Text(layer.name), *(short(getattr(layer, column)) for column in columns))
    widest = (max(getattr(layer, column) or 0 for layer in found.layers) for column in columns)
    widths.add_row("widest", *map(short, widest), style="bold")
    scores = plain_table("top-1" if found.metric == "top1" else "agreement", "samples", "baseline", "sized", "lost")
    for label, half in (("searched", found.search), ("held out", found.held_out)):
        scores.add_row(label, f"{half.samples:,}", share(half.baseline), share(half.sized), f"{half.lost:,}")
    verdict = f"The held-out samples are {'within' if found.holds else 'over'} the {found.budget:g}-point budget."
    lines = [verdict, f"The search took {found.runs:.1f} passes over the data."]
    lines.append(f"Wrote {out}; give it to --hw." if out else "--out FILE.yaml writes the spec.")
    show(Group(Text(title + "\n", "bold"), widths, Text(), scores, Text("\n" + "\n".join(lines))))
