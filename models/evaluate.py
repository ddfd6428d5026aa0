"""Classification: a simulation beside its float model, a batch at a time."""

import hashlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, ModelError
from hwsim.frontend.calls import to_torch
from hwsim.frontend.simulation import Simulation
from hwsim.graph.batches import checked_inputs, split
from hwsim.graph.report import Report
from hwsim.models.dataset import Dataset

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
    return output.detach().float().numpy()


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


def _run_float(model: torch.nn.Module, sim: Simulation, inputs: Array) -> Array:
    """In the batches that the program takes, since an exported model may take only one size."""
    specs = sim.program.inputs
    weights = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    parts = []
    for count, [batch] in split(specs, checked_inputs(specs, [inputs]), None):
        x = to_torch(batch)
        with torch.no_grad():
            logits = logits_of(model(x.to(weights.dtype) if x.is_floating_point() else x))
        # A model that ends in squeeze() drops the axis of a batch of one.
        parts.append(logits.reshape(len(batch), -1)[:count] if specs[0].is_batched else logits)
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


def evaluate(
    sim: Simulation,
    data: Dataset,
    float_model: torch.nn.Module | None = None,
    batch_size: int = 16,
    advance: Callable[[int], None] | None = None,
) -> Evaluation:
    """With a float model, SQNR is measured too, on the first samples. `advance` hears of each finished batch."""
    if len(sim.program.inputs) != 1:
        raise ModelError(
            f"the model takes {len(sim.program.inputs)} tensors, but a data set gives one; run it from Python"
        )
    sim.reset()
    name = sim.program.inputs[0].name
    if float_model is not None:
        sim.sqnr(**{name: next(data.take(SQNR_SAMPLES).batches(SQNR_SAMPLES))[0]})

    def simulate(inputs: Array, first_sample: int) -> Array:
        return logits_of(sim(**{name: inputs}, first_sample=first_sample))

    simulated, exact, digest, done = _Side(), _Side(), hashlib.sha256(), 0
    agreed = None if float_model is None else 0
    for inputs, labels in data.batches(batch_size):
        logits = simulated.timed(partial(simulate, inputs, done))
        digest.update(logits.astype("<f4").tobytes())
        chosen = simulated.classify(logits, len(inputs), labels)
        if float_model is not None:
            expected = exact.timed(partial(_run_float, float_model, sim, inputs)).reshape(logits.shape)
            same = exact.classify(expected, len(inputs), labels) == chosen
            agreed = None if chosen is None or agreed is None else agreed + int(np.sum(same))
        done += len(inputs)
        if advance is not None:
            advance(len(inputs))

    float_score, agreement = None if float_model is None else exact.score(data), agreed and agreed / done
    return Evaluation(done, float_score, simulated.score(data), agreement, digest.hexdigest(), sim.report())
