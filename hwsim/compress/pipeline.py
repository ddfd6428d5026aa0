"""From a model, through the methods that were asked for, to a simulation or to a model that trains."""

from collections.abc import Iterable
from typing import Any

import torch

from hwsim.compress.job import Job, Method
from hwsim.compress.registry import maker_of, method_of
from hwsim.compress.training import Trainable
from hwsim.engine.accelerator import Accelerator, accelerator
from hwsim.errors import ModelError
from hwsim.files import StrPath
from hwsim.frontend.capture import Capture
from hwsim.frontend.compiler import simulation
from hwsim.frontend.isolation import isolated
from hwsim.frontend.simulation import Simulation
from hwsim.progress import Progress, silently


@isolated()
def compile(
    model: Any,
    chip: Accelerator | StrPath | None = None,
    calibration: Iterable[Any] | None = None,
    *,
    example: Any = None,
    methods: Any = (),
    progress: Progress = silently,
) -> Simulation:
    """Map a model to an accelerator, `int8` unless given. The model, which may also be an ONNX file, is left as it is.

    `calibration` is an iterable of batches, read once: tensors, dicts of keyword inputs, or (input, label)
    pairs. A model that is already quantized, or an accelerator with dynamic scales, needs only an `example`
    input: a tensor, a tuple of positional inputs or a dict. `methods`, such as "smoothquant", apply in order.
    """
    if isinstance(model, Trainable):
        if methods or calibration is not None:
            raise ModelError(
                "a trained model keeps its codes; give calibration= and methods= to prepare, before training"
            )
        return model.compile() if chip is None else model.compile().on(chip)
    chip, steps = accelerator("int8" if chip is None else chip), _methods(methods)
    job = Job(Capture(model, calibration, example), chip.spec, progress, pruned=_masked(model))
    return _simulated(job, chip, steps)


@isolated()
def compressed(capture: Capture, chip: Accelerator, methods: Any, progress: Progress = silently) -> Simulation:
    """The methods change the capture; pass a `copy()` to use it again."""
    return _simulated(Job(capture, chip.spec, progress), chip, _methods(methods))


@isolated()
def prepare(
    model: torch.nn.Module,
    chip: Accelerator | StrPath,
    calibration: Iterable[Any] | None = None,
    *,
    example: Any = None,
    quantizer: Any = "ste",
    inputs: Any = None,
    methods: Any = (),
    hardware_in_the_loop: bool = False,
    vary_chip: bool = False,
    progress: Progress = silently,
) -> Trainable:
    """A copy of the model for the user's own training loop. `inputs` is the activations' quantizer, if it differs.

    With `hardware_in_the_loop`, the forward pass is the simulator; with `vary_chip`, on another analog chip each call.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, Trainable):
        raise ModelError(f"prepare takes a float torch.nn.Module, not {type(model).__name__}")
    chip, steps = accelerator(chip), _methods(methods)
    makers = maker_of(quantizer), maker_of(quantizer if inputs is None else inputs)
    job = _applied(Job(Capture(model, calibration, example), chip.spec, progress, pruned=_masked(model)), steps)
    return Trainable(job, chip, makers, model, hardware_in_the_loop or vary_chip, vary_chip)


def _simulated(job: Job, chip: Accelerator, methods: list[Method]) -> Simulation:
    sim = simulation(_applied(job, methods).capture, chip)
    job.check(sim.program)
    return sim


def _masked(model: Any) -> set[str]:
    """The modules that our pruning, or torch's, has given a mask."""
    buffers = model.named_buffers() if isinstance(model, torch.nn.Module) else ()
    masks = (name.replace("parametrizations.", "") for name, _ in buffers if name.endswith("mask"))
    paths = {name.rpartition("weight")[0].rstrip("._") for name in masks if "weight" in name}
    return paths | {"linear", "conv"} if "" in paths else paths


def _methods(given: Any) -> list[Method]:
    return [method_of(one) for one in (given if isinstance(given, list | tuple) else [given])]


def _applied(job: Job, methods: list[Method]) -> Job:
    for method in methods:
        method(job)
    return job
