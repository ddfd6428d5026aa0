"""From the names on a command line to a simulation and its data."""

import contextlib
import os
import sys
import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hwsim.arith.threads import set_threads
from hwsim.cli.options import sample_numbers
from hwsim.cli.terminal import progress
from hwsim.compress import compile
from hwsim.compress.registry import method_of
from hwsim.engine.accelerator import accelerator
from hwsim.errors import DataError, HwsimWarning, OperandError
from hwsim.frontend.capture import CALIBRATION_BATCH
from hwsim.frontend.causal import is_causal
from hwsim.frontend.simulation import Simulation, load
from hwsim.graph.storage import is_program
from hwsim.graph.trace import UNIT_OPS
from hwsim.models.corpus import open_corpus
from hwsim.models.data import open_dataset
from hwsim.models.dataset import Dataset, Inputs
from hwsim.models.evaluate import scorable
from hwsim.models.preprocess import Preprocess
from hwsim.models.sources import load_model
from hwsim.models.text_files import holds_text
from hwsim.models.texts import TokenDataset
from hwsim.models.tokenizer import Tokenizer
from hwsim.models.zoo import BUILTIN
from hwsim.spec.rules import matching
from hwsim.verify.vectors import Workload

_SELF_CALIBRATION = 64
_CALIBRATION_SAMPLES, _CALIBRATION_WINDOWS = 512, 16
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
    methods: tuple[str, ...] = ()
    context: int | None = None
    prompt: str | None = None
    preprocess: str | None = None


def use_threads(count: int | None) -> None:
    """For the simulator and the float model alike."""
    if count is not None:
        set_threads(count)
        torch.set_num_threads(count)


@dataclass(frozen=True)
class Source:
    """A float model with its data, before any accelerator is chosen."""

    module: torch.nn.Module
    data: Dataset
    calibration: Dataset
    calibration_batch: int
    example: Any
    about_data: dict[str, Any]
    self_calibration: str | None
    """The warning for scales that are chosen on the data itself."""

    def batches(self) -> Generator[Inputs, None, None]:
        with progress("Calibrating", len(self.calibration)) as advance:
            for numbers, inputs, _ in self.calibration.groups(self.calibration_batch):
                yield inputs
                advance(len(numbers))


def is_saved(request: Request) -> bool:
    return request.model not in BUILTIN and is_program(request.model)


def prepare(request: Request) -> tuple[Simulation, torch.nn.Module | None, Dataset]:
    """The simulation, the float model unless it is a saved program, and the samples to run."""
    if is_saved(request):
        return _saved(request)
    chip = accelerator(request.hw or "int8", request.overrides, kernels=request.kernels)
    methods = [method_of(name) for name in request.methods]  # A slip is reported before the model has loaded.
    source = open_source(request)
    try:
        with contextlib.closing(source.batches()) as unread:
            sim = compile(source.module, chip, unread, example=source.example, methods=methods, progress=progress)
    except DataError as error:
        name = request.calibration or request.data or request.model
        raise DataError(str(error) if name in str(error) else f"{name}: {error}") from error
    if source.self_calibration and (methods or sim.program.metadata.get("calibrated")):
        warnings.warn(source.self_calibration, HwsimWarning, stacklevel=1)
    sim.program.metadata.update(source.about_data, builtin=request.model if request.model in BUILTIN else None)
    return sim, scorable(source.module), source.data


def open_source(request: Request) -> Source:
    model = load_model(request.model)
    preprocess, tokenizer, is_language = model.preprocess, model.tokenizer, is_causal(model.module)
    if preprocess is None and tokenizer is None:
        preprocess = _assumed(request, (3, request.image_size, request.image_size))
    reads_windows = _reads_windows(request, is_language, tokenizer)
    most = request.calibration_limit or (_CALIBRATION_WINDOWS if is_language else _CALIBRATION_SAMPLES)
    calibration = model.calibration
    if tokenizer is not None and reads_windows:
        data = _windows(request, tokenizer)
        if request.calibration is not None:
            calibration = open_corpus(request.calibration, tokenizer, request.context)
    else:
        data = _open(request, preprocess, tokenizer, model.class_names, model.data)
        if request.calibration is not None:
            calibration = open_dataset(
                request.calibration,
                preprocess,
                model.class_names,
                for_calibration=True,
                tokenizer=tokenizer,
                limit=most,
            )
    samples = (calibration or data.take(_SELF_CALIBRATION)).take(most)
    example = None if tokenizer is None or reads_windows else tokenizer.padded(_EXAMPLE_TEXTS)
    used = f"the first {len(samples)} samples of the data" if request.data or not reads_windows else "the prompt"
    warning = f"without --calibration, scales were chosen on {used} itself" if calibration is None else None
    about_data = {
        "preprocess": preprocess and preprocess.to_dict(),
        "tokenizer": tokenizer and tokenizer.to_dict(),
        "class_names": model.class_names and list(model.class_names),
    }
    # Not --batch-size: torch's float results, and so the scales, can change with it.
    batch = 1 if reads_windows else CALIBRATION_BATCH
    return Source(model.module, data, samples, batch, example, about_data, warning)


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
    if request.methods:
        raise OperandError("a saved program keeps its codes; --method needs the float model")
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
    if _reads_windows(request, "eos" in metadata, tokenizer) and tokenizer is not None:
        return sim, None, _windows(request, tokenizer)
    return sim, None, _open(request, preprocess, tokenizer, metadata.get("class_names"), own_data)


def _reads_windows(request: Request, is_language: bool, tokenizer: Tokenizer | None) -> bool:
    if is_language and tokenizer is not None:
        return True
    for flag, given in (("--context", request.context), ("--prompt", request.prompt)):
        if given is not None:
            raise OperandError(f"{flag} is for a causal language model with its tokenizer")
    return False


def _windows(request: Request, tokenizer: Tokenizer) -> Dataset:
    """Of the data, or else the prompt as the only one."""
    if request.prompt is not None and not len(tokenizer.ids(request.prompt)):
        raise DataError("--prompt is empty")
    if request.data is not None:
        return open_corpus(request.data, tokenizer, request.context)
    if request.prompt is None:
        raise DataError("a language model needs --data with a text for its perplexity, or --prompt")
    return TokenDataset.of([{"input_ids": np.concatenate([tokenizer.start_ids, tokenizer.ids(request.prompt)])}])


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
