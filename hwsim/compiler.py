"""Compiling a model: capture it, apply the methods that were asked for, and lower it to a simulation."""

from collections.abc import Iterable
from typing import Any

from hwsim.compress.job import Job, Method
from hwsim.compress.pruning import masked_modules
from hwsim.compress.registry import methods_of
from hwsim.compress.training import Trainable
from hwsim.engine.accelerator import Accelerator, accelerator
from hwsim.errors import ModelError
from hwsim.frontend.capture import Capture
from hwsim.frontend.isolation import isolated
from hwsim.frontend.pipeline import simulation
from hwsim.frontend.simulation import Simulation
from hwsim.io import StrPath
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
    chip, steps = accelerator("int8" if chip is None else chip), methods_of(methods)
    job = Job(Capture(model, calibration, example), chip.spec.without_faults, progress, pruned=masked_modules(model))
    return _simulated(job, chip, steps)


@isolated()
def compressed(capture: Capture, chip: Accelerator, methods: Any, progress: Progress = silently) -> Simulation:
    """Compile a captured model. The methods change the capture; pass a `copy()` to use it again."""
    return _simulated(Job(capture, chip.spec.without_faults, progress), chip, methods_of(methods))


def _simulated(job: Job, chip: Accelerator, methods: list[Method]) -> Simulation:
    for method in methods:
        method(job)
    sim = simulation(job.capture, chip)
    job.check(sim.program)
    return sim
