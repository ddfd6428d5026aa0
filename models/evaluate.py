"""Classification: a simulation beside its float model, a batch at a time."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from rich import console
from rich.text import Text

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, ModelError
from hwsim.frontend.calls import Call, as_keywords, flatten_call, to_torch
from hwsim.frontend.importers.ao import from_torch_ao
from hwsim.frontend.importers.ao.fake import is_fake_quantizer
from hwsim.frontend.isolation import alone
from hwsim.frontend.simulation import Simulation
from hwsim.graph.batches import checked_inputs, split
from hwsim.graph.report import Report
from hwsim.graph.tables import as_html, plain_table, report_view, share
from hwsim.models.dataset import Dataset, Group, Inputs

SQNR_SAMPLES = 8


@dataclass
class Score:
    """`top1` is None without labels."""

    top1: float | None
    seconds: float


@dataclass
class FloatResults:
    """What any number of simulations of one model on the same data are compared with."""

    score: Score
    classes: list[int] | None
    """Of each sample; None if the output is not class scores."""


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

    def view(self) -> console.Group:
        scores = plain_table(f"{self.samples:,} samples", "top-1", "seconds")
        for side, score in (("float", self.float_model), ("simulated", self.simulated)):
            if score is not None:
                scores.add_row(side, share(score.top1), f"{score.seconds:.2f}")
        lines = [f"Output SHA-256: {self.output_sha256}", ""]
        if self.agreement is not None:
            lines.insert(0, f"Agreement with float: {share(self.agreement)}")
        return console.Group(scores, Text("\n" + "\n".join(lines)), report_view(self.report))

    def _repr_html_(self) -> str:
        return as_html(self.view())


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
    return (output.dequantize() if output.is_quantized else output).detach().float().cpu().numpy()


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


def scorable(model: torch.nn.Module) -> torch.nn.Module:
    """A fake-quantizer whose observer is still on would move its scale as the float model is scored."""
    return from_torch_ao(model) if any(map(is_fake_quantizer, model.modules())) else model


@alone()
def _run_float(model: torch.nn.Module, sim: Simulation, inputs: Inputs) -> Array:
    """In the batches that the program takes, since an exported model may take only one size."""
    weights = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    parts = []
    arrays = flatten_call(sim.program, Call((), as_keywords(sim.program, inputs)))
    specs = sim.program.inputs[: len(arrays)]
    for count, batch in split(specs, checked_inputs(specs, arrays), None):
        tensors = [x.to(weights if x.is_floating_point() else weights.device) for x in map(to_torch, batch)]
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


class Scorer:
    """Turns a simulation's logits, in batches of any order, into an evaluation."""

    def __init__(self, data: Dataset) -> None:
        self._data, self._side, self._digest = data, _Side(), _Digest()
        self._classes: Array | None = np.empty(len(data), np.int64)

    def add(self, numbers: Sequence[int], logits: Array, seconds: float) -> None:
        labels = None if self._data.labels is None else self._data.labels[list(numbers)]
        self._side.seconds += seconds
        self._digest.add(numbers, logits)
        chosen = self._side.classify(logits, len(numbers), labels)
        if chosen is None or self._classes is None:
            self._classes = None
        else:
            self._classes[list(numbers)] = chosen

    def as_float_results(self) -> FloatResults:
        return FloatResults(self._side.score(self._data), None if self._classes is None else self._classes.tolist())

    def evaluation(self, report: Report, exact: FloatResults | None) -> Evaluation:
        count, agreement = len(self._data), None
        if exact is not None and exact.classes is not None and self._classes is not None:
            agreement = int(np.sum(self._classes == exact.classes)) / count
        digest, float_score = self._digest.sha256.hexdigest(), None if exact is None else exact.score
        return Evaluation(count, float_score, self._side.score(self._data), agreement, digest, report)


def _timed(run: Callable[[], Array]) -> tuple[Array, float]:
    began = time.perf_counter()
    return run(), time.perf_counter() - began


def groups_for(sim: Simulation, data: Dataset, batch_size: int) -> Iterator[Group]:
    # A call numbers its samples in a row, so they may be regrouped only where the numbers key nothing.
    return data.groups(batch_size, in_order=sim.uses_sample_numbers)


def simulate(sim: Simulation, group: Group) -> tuple[Array, float]:
    """The logits, and the seconds that they took."""
    return _timed(lambda: logits_of(sim(**as_keywords(sim.program, group.inputs), first_sample=group.numbers[0])))


def float_results(
    model: torch.nn.Module,
    sim: Simulation,
    data: Dataset,
    batch_size: int = 16,
    advance: Callable[[int], None] | None = None,
) -> FloatResults:
    """`sim` is any simulation of the model. It only says how the model is called."""
    scorer = Scorer(data)
    for numbers, inputs, _ in data.groups(batch_size):
        scorer.add(numbers, *_timed(partial(_run_float, model, sim, inputs)))
        if advance is not None:
            advance(len(numbers))
    return scorer.as_float_results()


def evaluate(
    sim: Simulation,
    data: Dataset,
    float_model: torch.nn.Module | FloatResults | None = None,
    batch_size: int = 16,
    advance: Callable[[int], None] | None = None,
) -> Evaluation:
    """With a float model, SQNR is measured too, on one batch. `advance` hears of each finished batch."""
    sim.reset()
    known, model = (float_model, None) if isinstance(float_model, FloatResults) else (None, float_model)
    if model is not None:
        # Not --batch-size, so that the figure is the same for all.
        sim.sqnr(**as_keywords(sim.program, next(data.groups(SQNR_SAMPLES)).inputs))
    simulated, exact = Scorer(data), Scorer(data)
    for group in groups_for(sim, data, batch_size):
        logits, seconds = simulate(sim, group)
        simulated.add(group.numbers, logits, seconds)
        if model is not None:
            expected, seconds = _timed(partial(_run_float, model, sim, group.inputs))
            exact.add(group.numbers, expected.reshape(logits.shape), seconds)
        if advance is not None:
            advance(len(group.numbers))
    return simulated.evaluation(sim.report(), known if model is None else exact.as_float_results())
