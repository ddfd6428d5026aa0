"""From the names on a command line to a simulation and its data."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from hwsim.arith.threads import set_threads
from hwsim.cli.options import sample_numbers
from hwsim.cli.terminal import progress
from hwsim.engine.accelerator import accelerator
from hwsim.errors import DataError, HwsimWarning
from hwsim.frontend.compiler import CALIBRATION_BATCH, compile
from hwsim.frontend.simulation import Simulation, load
from hwsim.graph.storage import is_program
from hwsim.graph.trace import UNIT_OPS
from hwsim.models.data import open_dataset
from hwsim.models.dataset import Dataset, Inputs
from hwsim.models.preprocess import Preprocess
from hwsim.models.sources import load_model
from hwsim.models.text_files import holds_text
from hwsim.models.tokenizer import Tokenizer
from hwsim.models.zoo import BUILTIN
from hwsim.spec.rules import matching
from hwsim.verify.vectors import Workload

_SELF_CALIBRATION = 64
# Of two lengths, so that the program keeps the mask that a padded batch needs.
_EXAMPLE_TEXTS = ("This is the longer one of the two.", "Yes.")


@dataclass(frozen=True)
class Request:
    model: str
    hw: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    data: str | None = None
    calibration: str | None = None
    calibration_limit: int | None = None
    image_size: int = 224
    kernels: str = "vector"
    limit: int | None = None


def use_threads(count: int | None) -> None:
    """For the simulator and the float model alike."""
    if count is not None:
        set_threads(count)
        torch.set_num_threads(count)


def prepare(request: Request) -> tuple[Simulation, torch.nn.Module | None, Dataset]:
    """The simulation, the float model unless it is a saved program, and the samples to run."""
    if request.model not in BUILTIN and is_program(request.model):
        return _saved(request)
    chip = accelerator(request.hw or "int8", request.overrides, kernels=request.kernels)
    model = load_model(request.model)
    preprocess, tokenizer = model.preprocess, model.tokenizer
    if preprocess is None and tokenizer is None:
        preprocess = _assumed(request, (3, request.image_size, request.image_size))
    data = _open(request, preprocess, tokenizer, model.class_names, model.data)
    calibration = model.calibration
    if request.calibration is not None:
        calibration = open_dataset(
            request.calibration,
            preprocess,
            model.class_names,
            for_calibration=True,
            tokenizer=tokenizer,
            limit=request.calibration_limit,
        )
    samples = (calibration or data.take(_SELF_CALIBRATION)).take(request.calibration_limit)

    with progress("Calibrating", len(samples)) as advance:

        def batches() -> Iterator[Inputs]:
            # Not --batch-size: torch's float results, and so the scales, can change with it.
            for numbers, inputs, _ in samples.groups(CALIBRATION_BATCH):
                yield inputs
                advance(len(numbers))

        try:
            sim = compile(model.module, chip, batches(), example=tokenizer and tokenizer.padded(_EXAMPLE_TEXTS))
        except DataError as error:
            source = request.calibration or request.data or request.model
            raise DataError(str(error) if source in str(error) else f"{source}: {error}") from error
    if calibration is None and sim.program.metadata.get("calibrated"):
        warnings.warn(
            f"without --calibration, scales were chosen on the first {len(samples)} samples of the data itself",
            HwsimWarning,
            stacklevel=1,
        )
    about_data = {
        "preprocess": preprocess and preprocess.to_dict(),
        "tokenizer": tokenizer and tokenizer.to_dict(),
        "class_names": model.class_names and list(model.class_names),
    }
    sim.program.metadata.update(about_data, builtin=request.model if request.model in BUILTIN else None)
    return sim, model.module, data


def traced(
    request: Request, patterns: list[str] | None, samples: str
) -> tuple[Simulation, list[str], Iterator[Workload]]:
    """The names of the layers that the patterns match, and those layers on some samples."""
    sim, names, traces = traced_nodes(request, patterns, samples, with_units=False)
    return sim, names, map(Workload.from_trace, traces)


def traced_nodes(
    request: Request, patterns: list[str] | None, samples: str, with_units: bool
) -> tuple[Simulation, list[str], Iterator[Any]]:
    """The same as traces, which can include those of the integer units beside the array."""
    with contextlib.redirect_stdout(sys.stderr):
        sim, _, data = prepare(request)
    ops = ("layer", *UNIT_OPS * with_units)
    names = matching(patterns, {node.name: node.kind for node in sim.program.nodes if node.op in ops})
    trace = sim.trace_samples(data.chosen(sample_numbers(samples, len(data))), names)
    return sim, names, (trace.pop(name) for name in names)


def _saved(request: Request) -> tuple[Simulation, None, Dataset]:
    sim = load(request.model, kernels=request.kernels)
    if request.hw or request.overrides:
        sim = sim.on(accelerator(request.hw or sim.chip, request.overrides))
    if request.calibration is not None:
        warnings.warn("a saved program keeps its scales, so --calibration is not used", HwsimWarning, stacklevel=1)
    metadata, shape = sim.program.metadata, sim.program.inputs[0].shape[1:]
    if metadata.get("preprocess"):
        preprocess: Preprocess | None = Preprocess.from_dict(metadata["preprocess"])
    else:
        is_image = len(shape) == 3 and shape[0] in (1, 3) and all(isinstance(n, int) for n in shape)
        preprocess = _assumed(request, shape) if is_image else None
    own_data = load_model(metadata["builtin"]).data if metadata.get("builtin") in BUILTIN else None
    tokenizer = Tokenizer.from_dict(metadata["tokenizer"]) if metadata.get("tokenizer") else None
    return sim, None, _open(request, preprocess, tokenizer, metadata.get("class_names"), own_data)


def _open(
    request: Request,
    preprocess: Preprocess | None,
    tokenizer: Tokenizer | None,
    classes: Sequence[str] | None,
    own: Dataset | None,
) -> Dataset:
    if request.data is not None:
        # Without --calibration the first samples serve for it, and --limit must not change the scales.
        limit = request.limit and max(request.limit, _SELF_CALIBRATION * (request.calibration is None))
        return open_dataset(request.data, preprocess, classes, tokenizer=tokenizer, limit=limit)
    if own is None:
        raise DataError("--data must name the samples to run; only the built-in models bring their own")
    return own


def _assumed(request: Request, shape: Any) -> Preprocess | None:
    """The usual preprocessing, if there are image files to read."""
    paths = [path for path in (request.data, request.calibration) if path is not None]
    if not any(os.path.isdir(path) or (path.lower().endswith(".csv") and not holds_text(Path(path))) for path in paths):
        return None
    preprocess = Preprocess.for_shape(shape)
    warnings.warn(
        f"the model does not say how to preprocess images; using {preprocess.describe()}", HwsimWarning, stacklevel=1
    )
    return preprocess
