"""The two commands that need no input: `hwsim presets` and `hwsim demo`."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer
from rich.console import Group
from rich.text import Text

from hwsim.arith.threads import get_threads
from hwsim.cli import options
from hwsim.cli.terminal import progress, show, show_file, show_json, tell
from hwsim.graph.tables import plain_table, share, short

_MODELS = ("digits-resnet", "digits-vit")
_WIDTHS = (32, 24, 20, 19, 18, 17, 16, 14)


def presets(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A preset to print, or a spec file to check.")
    ] = None,
    settings: options.Settings = None,
    every_key: Annotated[bool, typer.Option("--all", help="Print every key, defaults included.")] = False,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """List the presets, or print one as YAML to start your own from."""
    from hwsim.spec import load_spec, preset_names, preset_text, spec_to_yaml

    if name is None and not settings and not every_key:
        specs = [load_spec(preset) for preset in preset_names()]
        if as_json:
            show_json([{"name": s.name, "description": s.description, "evidence": s.evidence} for s in specs])
        else:
            print("\n".join(f"{s.name:<12}{s.description}\n{'':<12}{s.evidence}" for s in specs))
        return
    spec = load_spec(name or "int8", options.overrides(settings))
    if as_json:
        show_json(spec.to_dict())
    else:
        is_as_shipped = not every_key and spec.name in preset_names() and spec == load_spec(spec.name)
        show_file(preset_text(spec.name) if is_as_shipped else spec_to_yaml(spec))


def compile_the_largest_kernels() -> None:
    """Run a convolution with a wide accumulator, and with one that overflows."""
    import numpy as np

    from hwsim.engine.accelerator import accelerator

    images, filters = np.random.default_rng(0).integers(-127, 128, (2, 32, 16, 3, 3))
    for bits in (max(_WIDTHS), min(_WIDTHS)):
        accelerator("int8", {"accumulator.bits": bits}).conv2d(images, filters, padding=1)


@contextmanager
def _compiling_ahead() -> Iterator[None]:
    """A second core fills the kernels' cache while the block runs. If that fails, they compile when they are needed."""
    code = f"import gc, {__name__} as steps; gc.disable(); steps.{compile_the_largest_kernels.__name__}()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command, child = [sys.executable, "-P", "-c", code], None
    if get_threads() > 1 and sys.executable and not getattr(sys, "frozen", False):
        with suppress(OSError):
            child = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    if child is None:
        yield
        return
    with child:
        try:
            yield
            child.wait()
        finally:
            child.kill()


def demo() -> None:
    """Narrow the accumulator under two built-in networks, and watch accuracy hold and then collapse."""
    tell("Running the built-in networks. The first run can take a minute.")
    with _compiling_ahead():
        from hwsim.cli.preparation import prepare
        from hwsim.models.evaluate import evaluate
        from hwsim.models.zoo import BUILTIN

        prepared = [prepare(options.Request(name)) for name in _MODELS]
        at_full_width = [evaluate(sim, data, model, len(data)) for sim, model, data in prepared]

    for name, (sim, _, data), wide in zip(_MODELS, prepared, at_full_width, strict=True):
        table = plain_table("accumulator", "saturating\ntop-1", "\noverflows", "wrapping\ntop-1", "\noverflows")
        with progress(name, len(_WIDTHS)) as advance:
            for bits in _WIDTHS:
                cells = []
                for overflow in ("saturate", "wrap"):
                    narrow = sim.on({"accumulator.bits": bits, "accumulator.overflow": overflow})
                    outcome = evaluate(narrow, data, batch_size=len(data))
                    cells += [share(outcome.simulated.top1), short(outcome.report.overflows)]
                table.add_row(f"{bits} bits", *cells)
                advance(1)
        assert wide.float_model is not None
        layers = wide.report.layers
        summary = (
            f"Float top-1 on {len(data)} held-out digits: {share(wide.float_model.top1)}.\n"
            f"On the int8 array they need {max(layer.observed_bits or 0 for layer in layers)} accumulator bits; "
            f"{max(layer.proven_bits or 0 for layer in layers)} are proven safe for any input.\n"
        )
        show(Group(Text(f"\n{name}: {BUILTIN[name].description}", "bold"), Text(summary), table))
    print("\nSee each layer with: hwsim run digits-resnet --set accumulator.bits=18")
