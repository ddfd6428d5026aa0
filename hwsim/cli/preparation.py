"""From the names on a command line to a simulation and its data. A saved program needs no torch."""

import contextlib
import hashlib
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from hwsim.arith.threads import set_threads
from hwsim.cli.options import Request, sample_numbers
from hwsim.cli.terminal import progress
from hwsim.engine.accelerator import accelerator
from hwsim.errors import DataError, ModelError, OperandError, warn
from hwsim.frontend.simulation import Simulation, load
from hwsim.graph.cache import is_language_model
from hwsim.graph.storage import is_program
from hwsim.graph.trace import has_unit
from hwsim.models.arguments import Arguments
from hwsim.models.arrays import are_pixels
from hwsim.models.audio import AudioFeatures
from hwsim.models.corpus import open_corpus
from hwsim.models.data import DataReader, holds_tensors
from hwsim.models.dataset import Dataset, Inputs
from hwsim.models.evaluate import scorable
from hwsim.models.loaded import InputType, chosen_preprocess
from hwsim.models.preprocess import NEEDS_PREPROCESS, ImageProcessor, Preprocess
from hwsim.models.prompts import prompt_ids
from hwsim.models.texts import TokenDataset
from hwsim.models.tokenizer import Tokenizer
from hwsim.models.zoo import BUILTIN, load_digits
from hwsim.spec.rules import matching

if TYPE_CHECKING:
    from torch.nn import Module

_SELF_CALIBRATION = 64
_CALIBRATION_SAMPLES, _CALIBRATION_WINDOWS = 512, 16
# One sample of these has hundreds of megabytes of activations, and as many values as dozens of a classifier's.
_LARGE_SAMPLES = ("speech", "ctc", "image2text", "detection", "segmentation")
# Of two lengths, so that the program keeps the mask that a padded batch needs.
_EXAMPLE_TEXTS = ("This is the longer one of the two.", "Yes.")


def use_threads(count: int | None, with_torch: bool = True) -> None:
    """Set the threads of both the simulator and the float model."""
    if count is not None:
        set_threads(count)
        if with_torch:
            import torch

            torch.set_num_threads(count)


@dataclass(frozen=True)
class FloatModel:
    """A float model with its data, before any accelerator is chosen."""

    module: "Module"
    all_data: Dataset
    calibration: Dataset
    calibration_batch: int
    example: Any
    about_data: dict[str, Any]
    calibrating: int
    """How many of the data's first samples are the calibration."""

    @cached_property
    def data(self) -> Dataset:
        """The samples to score."""
        return _held_out(self.all_data, self.calibrating)

    def batches(self) -> Generator[Inputs, None, None]:
        with progress("Calibrating", len(self.calibration)) as advance:
            for numbers, inputs, _ in self.calibration.groups(self.calibration_batch):
                yield inputs
                advance(len(numbers))


def is_saved(request: Request) -> bool:
    return request.model not in BUILTIN and is_program(request.model)


def prepare(request: Request) -> tuple[Simulation, "Module | None", Dataset]:
    """The simulation, the float model unless it is a saved program, and the samples to score."""
    sim, model, data = _simulation(request)
    if request.data is not None:
        pairs = zip(sim.program.metadata.get("calibrated_on", ()), _digests(data), strict=False)
        data = _held_out(data, sum(takewhile(bool, (kept == found for kept, found in pairs))))
    return sim, model, data


def prepare_unscored(request: Request) -> tuple[Simulation, Dataset]:
    """The simulation with every sample of the data, as --samples numbers them."""
    sim, _, data = _simulation(request)
    return sim, data


def _simulation(request: Request) -> tuple[Simulation, "Module | None", Dataset]:
    with contextlib.redirect_stdout(sys.stderr):  # A user's model may print.
        return _saved(request) if is_saved(request) else _compiled(request)


def scored_line(samples: Dataset) -> str:
    last = samples.first + len(samples) - 1
    return f"Scored: samples {samples.first:,} to {last:,}; the earlier ones calibrated." if samples.first else ""


def save_program(sim: Simulation, path: str) -> None:
    sim.save(path)
    if (name := sim.program.metadata.get("image_processor")) is not None:
        warn(f"{path}: {_lacks_processor(name)}")


def _lacks_processor(name: str) -> str:
    return f"a program cannot store {name}; to run it on images, give --preprocess the model's preprocessor_config.json"


def _held_out(data: Dataset, calibrating: int) -> Dataset:
    if calibrating >= len(data):
        raise DataError(
            "every sample of the data calibrates the model, which leaves none to score; "
            "give more samples, or compile with --calibration or a smaller --calibration-limit"
        )
    if calibrating:
        warn(f"without --calibration, the first {calibrating:,} of the data's samples calibrate, and are not scored")
    return data.drop(calibrating)


def _digests(data: Dataset) -> Iterator[str]:
    """A hash of each sample. A saved program keeps those of its calibration samples, so that it never scores them."""
    for inputs, _ in data.batches(1):
        arrays = inputs.values() if isinstance(inputs, dict) else [inputs]
        yield hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def _compiled(request: Request) -> tuple[Simulation, "Module", Dataset]:
    from hwsim.compiler import compile, compressed
    from hwsim.compress.registry import method_of
    from hwsim.frontend.capture import Capture

    chip = accelerator(request.hw or "int8", request.overrides, kernels=request.kernels)
    request.check_can_save(chip.spec)
    methods = [method_of(name) for name in request.methods]  # A slip is reported before the model has loaded.
    source = open_source(request)
    try:
        with contextlib.closing(source.batches()) as unread:
            if request.model in BUILTIN:
                sim = compressed(Capture(source.module, unread, builtin=request.model), chip, methods, progress)
            else:
                sim = compile(source.module, chip, unread, example=source.example, methods=methods, progress=progress)
    except DataError as error:
        name = request.calibration or request.data or request.model
        raise DataError(str(error) if name in str(error) else f"{name}: {error}") from error
    except ModelError as error:
        if "fails on inputs" in str(error) and _holds_bare_pixels(source.calibration):
            raise ModelError(f"{error}; for uint8 images, give --preprocess") from error
        raise
    program = sim.program
    program.metadata.update(source.about_data, builtin=request.model if request.model in BUILTIN else None)
    # An analog layer keeps some calibration inputs, from which its ADCs take their ranges.
    has_probes = any(node.args[2].probe is not None for node in program.layers)
    if source.calibrating and (methods or has_probes or program.metadata.get("calibrated")):
        if request.data is None:
            warn("without --calibration, scales were chosen on the prompt itself")
        else:
            program.metadata["calibrated_on"] = list(_digests(source.calibration))
    return sim, scorable(source.module), source.all_data


def open_source(request: Request) -> FloatModel:
    from hwsim.frontend.capture import CALIBRATION_BATCH
    from hwsim.frontend.causal import is_causal
    from hwsim.models.sources import load_model

    model = load_model(request.model, request.preprocess, request.image_size)
    reader, is_language = _with_prefix(model.reader, request.prefix), is_causal(model.module)
    tokenizer, reads_windows = reader.tokenizer, _reads_windows(request, is_language, reader.tokenizer)
    has_calibration = request.calibration is not None or model.calibration is not None
    usual = _CALIBRATION_SAMPLES if has_calibration else _SELF_CALIBRATION
    usual = _CALIBRATION_WINDOWS if is_language or reader.kind in _LARGE_SAMPLES else usual
    most, calibration = request.calibration_limit or usual, model.calibration
    # Enough is read that --limit cannot change which samples calibrate.
    data = _open(request, reader, reads_windows, model.data, spare=2 * most)
    if request.calibration is not None:
        if tokenizer is not None and reads_windows and not holds_tensors(request.calibration):
            calibration = open_corpus(request.calibration, tokenizer, request.context)
        else:
            calibration = reader.open(request.calibration, for_calibration=True, limit=most)
    _check_preprocessing(request, model.takes, data, calibration)
    if calibration is None:
        samples = data.take(request.calibration_limit or min(most, max(len(data) // 2, 1)))
    else:
        samples = calibration.take(most)
    is_padded = tokenizer is not None and isinstance(samples, TokenDataset) and not reads_windows
    example = tokenizer.padded(_EXAMPLE_TEXTS) if tokenizer is not None and is_padded else None
    # Not --batch-size: torch's float results, and so the scales, can change with it.
    batch = 1 if reads_windows or reader.kind in _LARGE_SAMPLES else CALIBRATION_BATCH
    return FloatModel(model.module, data, samples, batch, example, _about(reader), len(samples) * (calibration is None))


def _with_prefix(reader: DataReader, prefix: str | None) -> DataReader:
    if prefix is None:
        return reader
    translates = reader.kind == "text2text" and prefix.lstrip().lower().startswith("translate")
    return replace(reader, prefix=prefix, task={**(reader.task or {}), "metric": "bleu"} if translates else reader.task)


def _about(reader: DataReader) -> dict[str, Any]:
    """What a program keeps in its metadata, so that it can read data without the float model."""
    preprocess = reader.preprocess
    rarer = {
        "image_processor": preprocess.name if isinstance(preprocess, ImageProcessor) else None,
        "audio": reader.audio and dict(reader.audio.settings),
        "task": reader.task and dict(reader.task),
        "prefix": reader.prefix,
        "input_codes": reader.takes and reader.takes.scale and [reader.takes.scale, reader.takes.zero_point],
    }
    return {
        "preprocess": preprocess.to_dict() if isinstance(preprocess, Preprocess) else None,
        "tokenizer": reader.tokenizer and reader.tokenizer.to_dict(),
        "class_names": reader.class_names and list(reader.class_names),
    } | {key: value for key, value in rarer.items() if value}


def traced(
    request: Request, patterns: list[str] | None, samples: str, with_units: bool
) -> tuple[Simulation, list[str], Iterator[Any]]:
    """The names of the layers that the patterns match, and their traces. `with_units` adds the integer units."""
    sim, data = prepare_unscored(request)
    nodes = (x for x in sim.program.nodes if x.op == "layer" or (with_units and has_unit(sim.program, x)))
    names = matching(patterns, {node.name: node.kind for node in nodes})
    trace = sim.trace_samples(data.chosen(sample_numbers(samples, len(data))), names)
    return sim, names, (trace.pop(name) for name in names)


def _saved(request: Request) -> tuple[Simulation, None, Dataset]:
    if request.methods:
        raise OperandError("a saved program keeps its codes; --method needs the float model")
    if request.calibration is not None or request.calibration_limit is not None:
        raise OperandError("a saved program keeps its scales; --calibration and its limit need the float model")
    sim = load(request.model, kernels=request.kernels)
    if request.hw or request.overrides:
        sim = sim.on(accelerator(request.hw or sim.chip, request.overrides))
    request.check_can_save(sim.program.spec)
    metadata, first = sim.program.metadata, sim.program.inputs[0]
    shape = tuple(n if isinstance(n, int) else None for n in first.shape[1:])
    takes = InputType(first.dtype, shape, *metadata.get("input_codes", ()))
    stated = Preprocess.from_dict(metadata["preprocess"]) if metadata.get("preprocess") else None
    preprocess = chosen_preprocess(request.preprocess, request.image_size, stated, takes)
    if request.preprocess is not None and isinstance(preprocess, Preprocess):
        metadata.update(preprocess=preprocess.to_dict(), image_processor=None)
    own_data = Dataset.from_arrays(*load_digits("test")) if metadata.get("builtin") in BUILTIN else None
    tokenizer = Tokenizer.from_dict(metadata["tokenizer"]) if metadata.get("tokenizer") else None
    audio = AudioFeatures(metadata["audio"]) if metadata.get("audio") else None
    reader = DataReader(preprocess, metadata.get("class_names"), tokenizer, audio, metadata.get("task"), takes=takes)
    is_text = request.prompt is not None if request.data is None else not holds_tensors(request.data)
    reader = replace(reader, arguments=Arguments.of(sim.program), prefix=metadata.get("prefix", "") * is_text)
    reader = _with_prefix(reader, request.prefix)
    if request.prefix is not None:
        metadata.update(prefix=reader.prefix, task=reader.task)
    try:
        reads_windows = _reads_windows(request, is_language_model(sim.program), tokenizer)
        data = _open(request, reader, reads_windows, own_data, spare=len(metadata.get("calibrated_on", ())))
        _check_preprocessing(request, takes, data, None)
    except DataError as error:
        if metadata.get("image_processor") and NEEDS_PREPROCESS in str(error):
            raise DataError(f"{request.model}: {_lacks_processor(metadata['image_processor'])}") from error
        raise
    return sim, None, data


def _reads_windows(request: Request, is_language: bool, tokenizer: Tokenizer | None) -> bool:
    if is_language and tokenizer is not None:
        if request.prefix is not None:
            raise OperandError("--prefix goes before each text, and a language model reads one long text")
        return True
    if request.context is not None:
        raise OperandError("--context is for a causal language model with its tokenizer")
    return False


def _open(request: Request, reader: DataReader, reads_windows: bool, own: Dataset | None, spare: int) -> Dataset:
    """`spare` samples are read beyond --limit."""
    if request.prompt is not None:
        if reader.tokenizer is None or not (reads_windows or reader.kind == "text2text"):
            raise OperandError("--prompt is for a causal language model or a text-to-text one, with its tokenizer")
        ids = prompt_ids(reader.tokenizer, request.prompt, request.chat, not reads_windows, reader.prefix)
        if request.data is None:
            return TokenDataset.of([{"input_ids": ids}])
    if reads_windows and reader.tokenizer is not None and not (request.data and holds_tensors(request.data)):
        if request.data is None:
            raise DataError("a language model needs --data with a text for its perplexity, or --prompt")
        return open_corpus(request.data, reader.tokenizer, request.context)
    if request.data is not None:
        return reader.open(request.data, limit=request.limit and request.limit + spare)
    if own is None:
        raise DataError("--data must name the samples to run; only the built-in models bring their own")
    return own


def _check_preprocessing(request: Request, takes: InputType | None, data: Dataset, calibration: Dataset | None) -> None:
    """Pixels reach a float input only through preprocessing, and --preprocess must have pixels to act on."""
    for path, samples in ((request.data, data), (request.calibration, calibration)):
        if path and samples and takes and takes.is_float and _holds_bare_pixels(samples):
            raise DataError(f"{path}: {NEEDS_PREPROCESS}, or save the model's inputs as floats")
    if request.preprocess is not None and not data.holds_images and not (calibration and calibration.holds_images):
        raise DataError("--preprocess is for image files and uint8 images; this data reaches the model as it is")


def _holds_bare_pixels(samples: Dataset) -> bool:
    if samples.holds_images:
        return False
    inputs, _ = next(samples.batches(1))
    return isinstance(inputs, np.ndarray) and are_pixels(inputs.dtype, inputs.shape[1:])
