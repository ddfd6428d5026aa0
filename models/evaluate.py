"""Classification: a simulation beside its float model, a batch at a time."""

import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, ModelError
from hwsim.frontend.calls import Call, as_keywords, flatten_call, to_torch
from hwsim.frontend.simulation import Simulation
from hwsim.graph.batches import checked_inputs, split
from hwsim.graph.report import Report
from hwsim.models.dataset import Dataset, Inputs

SQNR_SAMPLES = 8


@dataclass
class Score:
    """`top1` is None without labels."""

    top1: float | None
    seconds: float


@dataclass
class Evaluation:
    samples: int
    float_model: Score | None
    simulated: Score
    agreement: float | None
    output_sha256: str
    """Of the simulated logits as little-endian float32, sample after sample."""
    report: Report

    def to_dict(self) -> dict[str, Any]:
        return {
            "samples": self.samples,
            "float": self.float_model and vars(self.float_model),
            "simulated": vars(self.simulated),
            "agreement": self.agreement,
            "output_sha256": self.output_sha256,
        } | {key: value for key, value in self.report.to_dict().items() if key != "samples"}


def logits_of(output: Any) -> Array:
    """The output called `logits`, or else the first."""
    while not isinstance(output, torch.Tensor):
        if hasattr(output, "logits"):
            output = output.logits
        elif isinstance(output, Mapping) and output:
            output = output.get("logits", next(iter(output.values())))
        elif isinstance(output, list | tuple) and output:
            output = output[0]
        else:
            raise ModelError(f"the model returns {type(output).__name__}, with no tensor of logits in it")
    return (output.dequantize() if output.is_quantized else output).detach().float().numpy()


def classes_of(logits: Array, count: int, labels: Array | None) -> Array | None:
    """Each sample's best class, or −1 if it has a NaN; None if the output is not one row of scores for each."""
    if logits.ndim < 2 or len(logits) != count or logits.size != count * max(logits.shape[1:]):
        if labels is not None:
            raise DataError(f"the data has labels, but the model's output of shape {logits.shape} is not class scores")
        return None
    scores = logits.reshape(count, -1)
    if labels is not None and labels.max() >= scores.shape[1]:
        raise DataError(f"the data has the label {labels.max()}, but the model has only {scores.shape[1]} classes")
    return np.where(np.isnan(scores).any(axis=1), -1, scores.argmax(axis=1))


def _run_float(model: torch.nn.Module, sim: Simulation, inputs: Inputs) -> Array:
    """In the batches that the program takes, since an exported model may take only one size."""
    weights = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    parts = []
    arrays = flatten_call(sim.program, Call((), as_keywords(sim.program, inputs)))
    specs = sim.program.inputs[: len(arrays)]
    for count, batch in split(specs, checked_inputs(specs, arrays), None):
        tensors = [x.to(weights.dtype) if x.is_floating_point() else x for x in map(to_torch, batch)]
        named = {spec.name: x for spec, x in zip(specs, tensors, strict=True)}
        with torch.no_grad():
            logits = logits_of(model(**named) if isinstance(inputs, dict) else model(*tensors))
        # A model that ends in squeeze() drops the axis of a batch of one.
        parts.append(logits.reshape(len(batch[0]), -1)[:count] if specs[0].is_batched else logits)
    return np.concatenate(parts)


@dataclass
class _Side:
    """The running score of the float model or the simulation."""

    seconds: float = 0.0
    right: int = 0

    def timed(self, run: Callable[[], Array]) -> Array:
        began = time.perf_counter()
        logits = run()
        self.seconds += time.perf_counter() - began
        return logits

    def classify(self, logits: Array, count: int, labels: Array | None) -> Array | None:
        chosen = classes_of(logits, count, labels)
        self.right += 0 if labels is None else int(np.sum(chosen == labels))
        return chosen

    def score(self, data: Dataset) -> Score:
        return Score(self.right / len(data) if data.labelled else None, self.seconds)


class _Digest:
    """Hashes logits in the order of their samples, whatever order they come in."""

    def __init__(self) -> None:
        self.sha256, self._next = hashlib.sha256(), 0
        self._waiting: dict[int, Array] = {}

    def add(self, numbers: Sequence[int], logits: Array) -> None:
        self._waiting.update(zip(numbers, np.array_split(logits.astype("<f4").ravel(), len(numbers)), strict=True))
        while self._next in self._waiting:
            self.sha256.update(self._waiting.pop(self._next).tobytes())
            self._next += 1


def evaluate(
    sim: Simulation,
    data: Dataset,
    float_model: torch.nn.Module | None = None,
    batch_size: int = 16,
    advance: Callable[[int], None] | None = None,
) -> Evaluation:
    """With a float model, SQNR is measured too, on one batch. `advance` hears of each finished batch."""
    sim.reset()
    if float_model is not None:
        # Not --batch-size, so that the figure is the same for all.
        sim.sqnr(**as_keywords(sim.program, next(data.groups(SQNR_SAMPLES)).inputs))

    def simulate(inputs: Inputs, first_sample: int) -> Array:
        return logits_of(sim(**as_keywords(sim.program, inputs), first_sample=first_sample))

    simulated, exact, digest, done = _Side(), _Side(), _Digest(), 0
    agreed = None if float_model is None else 0
    # A call numbers its samples in a row, so they may be regrouped only where the numbers key nothing.
    for numbers, inputs, labels in data.groups(batch_size, in_order=sim.uses_sample_numbers):
        logits = simulated.timed(partial(simulate, inputs, numbers[0]))
        digest.add(numbers, logits)
        chosen = simulated.classify(logits, len(numbers), labels)
        if float_model is not None:
            expected = exact.timed(partial(_run_float, float_model, sim, inputs)).reshape(logits.shape)
            same = exact.classify(expected, len(numbers), labels) == chosen
            agreed = None if chosen is None or agreed is None else agreed + int(np.sum(same))
        done += len(numbers)
        if advance is not None:
            advance(len(numbers))

    float_score, agreement = None if float_model is None else exact.score(data), agreed and agreed / done
    return Evaluation(done, float_score, simulated.score(data), agreement, digest.sha256.hexdigest(), sim.report())
