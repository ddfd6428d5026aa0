"""Scoring a simulation beside its float model, a batch at a time."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from rich import console
from rich.text import Text

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, ModelError, OperandError, suggest
from hwsim.frontend.calls import ModelCall, as_keywords, flatten_call, is_tensor, tensors_in, to_torch
from hwsim.frontend.simulation import Simulation
from hwsim.graph.batches import checked_inputs, split
from hwsim.graph.program import Place, Program, Ref, refs
from hwsim.graph.report import Report, report_view
from hwsim.graph.tables import as_html, plain_table, share
from hwsim.models.dataset import Dataset, Group
from hwsim.models.fidelity import Fidelity

if TYPE_CHECKING:
    from torch.nn import Module

SQNR_SAMPLES = 8
MOST_OUTPUT_BYTES = 1 << 30
# Without labels, agreement is withheld if more of float's samples than this share one class,
_MOST_IN_ONE_CLASS = 0.9
# or if it is above this while R² is below it.
_GOOD_SCORE = 0.9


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
    """Each sample's class, or None if the output is not class scores."""
    is_constant: bool = False
    outputs: Mapping[int, Sequence[Array]] | None = None
    """Each sample's row of each output tensor, if they were kept."""
    is_classifier: bool = False
    """Whether the user has said that the outputs are class scores, as labels would."""


@dataclass
class Evaluation:
    samples: int
    float_model: Score | None
    simulated: Score
    agreement: float | None
    output_sha256: str
    """The hash of the simulated logits as little-endian float32, sample after sample."""
    report: Report
    sqnr_db: float | None = None
    """The SQNR of the model's outputs against float's, over all samples."""
    r2: float | None = None
    """Their R² against float's, for data without labels."""
    no_agreement: str | None = None
    """Why `agreement` is withheld."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "samples": self.samples,
            "float": self.float_model and vars(self.float_model),
            "simulated": vars(self.simulated),
            "agreement": self.agreement,
            "sqnr_db": self.sqnr_db,
            "r2": self.r2,
            "output_sha256": self.output_sha256,
        } | {key: value for key, value in self.report.to_dict().items() if key != "samples"}

    def view(self) -> console.Group:
        scores = plain_table(f"{self.samples:,} samples", "top-1", "seconds")
        for side, score in (("float", self.float_model), ("simulated", self.simulated)):
            if score is not None:
                scores.add_row(side, share(score.top1), f"{score.seconds:.2f}")
        lines = [f"Output SHA-256: {self.output_sha256}", ""]
        if self.sqnr_db is not None:
            r2 = "" if self.r2 is None else f", R² {share(self.r2)}"
            lines.insert(0, f"Outputs against float: SQNR {self.sqnr_db:.1f} dB{r2}")
        if self.agreement is not None:
            lines.insert(0, f"Agreement with float: {share(self.agreement)}")
        elif self.no_agreement is not None:
            lines.insert(0, f"No agreement is given, since {self.no_agreement}.")
        return console.Group(scores, Text("\n" + "\n".join(lines)), report_view(self.report))

    def _repr_html_(self) -> str:
        return as_html(self.view())


class BatchOutputs(NamedTuple):
    """What a model gave for one batch."""

    logits: Array
    tensors: list[Array]
    """Every float output, with a row for each sample."""


def with_metric(data: Dataset, metric: str | None, for_values: str) -> tuple[Dataset, str]:
    """The data to score and the metric's name. Without labels, only the user can say that outputs are classes."""
    known = ("top1", "agreement", for_values)
    name = (metric or ("top1" if data.labelled else for_values)).strip().lower().replace("-", "")
    if name not in known:
        raise OperandError(f"unknown metric '{metric}'; {suggest(name, known)}")
    if name == "top1" and not data.labelled:
        raise DataError(f"top-1 needs data with labels; without them, the metric is agreement or {for_values}")
    return data if name == "top1" else replace(data, labels=None), name


def _logits_in(output: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """The output called `logits`, or else the first."""
    while not is_leaf(output):
        if hasattr(output, "logits"):
            output = output.logits
        elif isinstance(output, Mapping) and output:
            output = output.get("logits", next(iter(output.values())))
        elif isinstance(output, list | tuple) and output:
            output = output[0]
        else:
            raise ModelError(f"the model returns {type(output).__name__}, with no tensor of logits in it")
    return output


def _holds_floats(x: Any) -> bool:
    return bool(x.dtype.kind == "f" if isinstance(x, np.ndarray) else x.is_floating_point() or x.is_quantized)


def _as_floats(x: Any) -> Array:
    if not isinstance(x, np.ndarray):
        x = (x.dequantize() if x.is_quantized else x).detach().float().cpu().numpy()
    return np.asarray(x, np.float32)


def logits_of(output: Any) -> Array:
    return _as_floats(_logits_in(output, is_tensor))


def outputs_of(output: Any, count: int) -> BatchOutputs:
    logits = logits_of(output)
    floats = [_as_floats(x) for x in tensors_in(output) if _holds_floats(x)]
    return BatchOutputs(logits, [_by_sample(x, count) for x in floats or [logits]])


def _by_sample(x: Array, count: int) -> Array:
    """A tensor with no axis for the samples belongs to each of them."""
    if count in x.shape:
        return np.moveaxis(x, x.shape.index(count), 0).reshape(count, -1)
    return np.broadcast_to(x.ravel(), (count, x.size))


def threshold_of(program: Program) -> float:
    """A lone output above this means class 1. It is 0 for a logit, and 0.5 where the model ends in a sigmoid."""
    value = program.outputs[_logits_in(program.structure, lambda x: isinstance(x, int))]
    while isinstance(value, Ref) and value.index >= len(program.inputs):
        node = program.nodes[value.index - len(program.inputs)]
        if node.place not in (Place.LAYOUT, Place.CONVERSION):
            return 0.5 if node.label == "sigmoid" else 0.0
        value = next(refs(node.args), None)
    return 0.0


def classes_of(logits: Array, count: int, labels: Array | None, threshold: float = 0.0) -> Array | None:
    """Each sample's class, or −1 if it has a NaN; None if the output is not one row of scores for each."""
    is_lone = logits.size == count
    if not is_lone and (logits.ndim < 2 or len(logits) != count or logits.size != count * max(logits.shape[1:])):
        if labels is not None:
            raise DataError(f"the data has labels, but the model's output of shape {logits.shape} is not class scores")
        return None
    scores = logits.reshape(count, -1)
    if labels is not None and labels.max() >= max(scores.shape[1], 2):
        has = "one output, for the classes 0 and 1" if is_lone else f"only {scores.shape[1]} classes"
        raise DataError(f"the data has the label {labels.max()}, but the model has {has}")
    return np.where(np.isnan(scores).any(axis=1), -1, scores[:, 0] > threshold if is_lone else scores.argmax(axis=1))


def scorable(model: "Module") -> "Module":
    """A fake-quantizer whose observer is still on would move its scale as the float model is scored."""
    from hwsim.frontend.importers.ao import from_torch_ao
    from hwsim.frontend.importers.ao.fake import is_fake_quantizer

    return from_torch_ao(model) if any(map(is_fake_quantizer, model.modules())) else model


def _run_float(model: "Module", sim: Simulation, group: Group) -> BatchOutputs:
    """Run the float model in the batches that the program takes, since an exported one may take only one size."""
    import torch

    from hwsim.frontend.isolation import alone

    weights = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    parts = []
    arrays = flatten_call(sim.program, ModelCall((), as_keywords(sim.program, group.inputs)))
    specs = sim.program.inputs[: len(arrays)]
    for count, batch in split(specs, checked_inputs(specs, arrays), None):
        tensors = [x.to(weights if x.is_floating_point() else weights.device) for x in map(to_torch, batch)]
        named = {spec.name: x for spec, x in zip(specs, tensors, strict=True)}
        with alone(), torch.no_grad():
            output = model(**named) if isinstance(group.inputs, dict) else model(*tensors)
        if not specs[0].is_batched:
            return outputs_of(output, len(group.numbers))
        logits, rows = outputs_of(output, len(batch[0]))
        # A model that ends in squeeze() drops the axis of a batch of one.
        parts.append([x[:count] for x in (logits.reshape(len(batch[0]), -1), *rows)])
    logits, *rows = map(np.concatenate, zip(*parts, strict=True))
    return BatchOutputs(logits, rows)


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
    """Turns a model's outputs, in batches of any order, into its scores."""

    def __init__(self, program: Program, data: Dataset, exact: FloatResults | None = None) -> None:
        self._data, self._threshold, self.exact = data, threshold_of(program), exact
        self._seconds, self._digest, self._fidelity = 0.0, _Digest(), Fidelity()
        self._classes: Array | None = np.empty(len(data), np.int64)
        self._first: Array | None = None
        self._is_constant = self._is_like_a_probability = True

    def add(
        self, numbers: Sequence[int], outputs: BatchOutputs, seconds: float, expected: Sequence[Array] | None = None
    ) -> None:
        """`expected` holds the float model's tensors for this batch, unless `exact` has kept them."""
        logits, labels = outputs.logits, None if self._data.labels is None else self._data.labels[list(numbers)]
        if labels is not None:
            self._data.check_classes(logits.size // len(numbers))
        self._seconds += seconds
        self._digest.add(numbers, logits)
        if self.exact is not None and (kept := self.exact.outputs) is not None:
            expected = [np.stack(rows) for rows in zip(*(kept[number] for number in numbers), strict=True)]
        if expected is not None:
            self._fidelity.add(outputs.tensors, expected)
        chosen = classes_of(logits, len(numbers), labels, self._threshold)
        if chosen is None or self._classes is None:
            self._classes = None
            return
        self._classes[list(numbers)], scores = chosen, logits.reshape(len(numbers), -1)
        self._first = scores[0] if self._first is None else self._first
        self._is_constant &= all(np.array_equal(row, self._first) for row in scores)
        self._is_like_a_probability &= scores.shape[1] == 1 and bool(((scores >= 0) & (scores <= 1)).all())

    @property
    def _score(self) -> Score:
        labels = self._data.labels
        return Score(None if labels is None else int(np.sum(self._classes == labels)) / len(labels), self._seconds)

    def as_float_results(self) -> FloatResults:
        classes, labels = None if self._classes is None else self._classes.tolist(), self._data.labels
        is_unclear = self._is_like_a_probability and not self._threshold and set(classes or ()) == {1}
        if is_unclear and labels is not None and not labels.all():
            raise ModelError(
                "the model's one output stays between 0 and 1, so its sign cannot give the labels; "
                "end the model in its logit or in a sigmoid, or give data without labels"
            )
        return FloatResults(self._score, classes, self._is_constant)

    def evaluation(self, report: Report) -> Evaluation:
        agreement, why_not = self._agreement()
        float_score, digest = None if self.exact is None else self.exact.score, self._digest.sha256.hexdigest()
        sqnr_db, r2 = self._fidelity.sqnr_db, None if self._data.labelled else self._fidelity.r2
        return Evaluation(len(self._data), float_score, self._score, agreement, digest, report, sqnr_db, r2, why_not)

    def _agreement(self) -> tuple[float | None, str | None]:
        """The share of samples with float's class, or why it would mislead."""
        if self.exact is None or self.exact.classes is None or self._classes is None:
            return None, None
        if self._is_constant and not self.exact.is_constant:
            return 0.0, None
        expected = np.array(self.exact.classes)
        agreement = float(np.mean((self._classes == expected) & (expected >= 0)))
        if self._data.labelled or self.exact.is_classifier:
            return agreement, None
        if np.unique(expected, return_counts=True)[1].max() > _MOST_IN_ONE_CLASS * len(expected):
            return None, "nearly all of float's outputs have one class or sign"
        if agreement > _GOOD_SCORE > (self._fidelity.r2 or 0):
            return None, "the values differ much, and no labels say that only their classes matter"
        return agreement, None


def _timed(run: Callable[[], BatchOutputs]) -> tuple[BatchOutputs, float]:
    began = time.perf_counter()
    return run(), time.perf_counter() - began


def groups_for(sim: Simulation, data: Dataset, batch_size: int) -> Iterator[Group]:
    # A call numbers its samples in a row, so they may be regrouped only where the numbers key nothing.
    return data.groups(batch_size, in_order=sim.uses_sample_numbers)


def simulate(sim: Simulation, group: Group) -> tuple[BatchOutputs, float]:
    """The outputs, and the seconds that they took."""
    inputs, numbers = as_keywords(sim.program, group.inputs), group.numbers
    return _timed(lambda: outputs_of(sim(**inputs, first_sample=numbers[0]), len(numbers)))


def float_results(
    model: "Module",
    sim: Simulation,
    data: Dataset,
    batch_size: int = 16,
    advance: Callable[[int], None] | None = None,
) -> FloatResults:
    """`sim` is any simulation of the model, and says how it is called. Without labels, the outputs are kept."""
    scorer, kept = Scorer(sim.program, data), dict[int, Sequence[Array]]()
    for group in data.groups(batch_size):
        outputs, seconds = _timed(partial(_run_float, model, sim, group))
        scorer.add(group.numbers, outputs, seconds)
        if not data.labelled:
            if (most := MOST_OUTPUT_BYTES // max(sum(x[0].nbytes for x in outputs.tensors), 1)) < len(data):
                raise DataError(
                    f"the float model's outputs would take over {MOST_OUTPUT_BYTES >> 30} GiB; "
                    f"use at most {most:,} samples (--limit), or no float model (--no-float)"
                )
            kept.update(zip(group.numbers, zip(*outputs.tensors, strict=True), strict=True))
        if advance is not None:
            advance(len(group.numbers))
    return replace(scorer.as_float_results(), outputs=kept or None)


def evaluate(
    sim: Simulation,
    data: Dataset,
    float_model: "Module | FloatResults | None" = None,
    batch_size: int = 16,
    advance: Callable[[int], None] | None = None,
) -> Evaluation:
    """With a float model, each layer's SQNR is measured too, on one batch. `advance` hears of each batch."""
    sim.reset()
    known, model = (float_model, None) if isinstance(float_model, FloatResults) else (None, float_model)
    if model is not None:
        # Not --batch-size, so that the figure is the same for all.
        sim.sqnr(**as_keywords(sim.program, next(data.groups(SQNR_SAMPLES)).inputs))
    simulated, exact = Scorer(sim.program, data, known), Scorer(sim.program, data)
    for group in groups_for(sim, data, batch_size):
        outputs, seconds = simulate(sim, group)
        expected = None
        if model is not None:
            (logits, expected), float_seconds = _timed(partial(_run_float, model, sim, group))
            exact.add(group.numbers, BatchOutputs(logits.reshape(outputs.logits.shape), expected), float_seconds)
        simulated.add(group.numbers, outputs, seconds, expected)
        if advance is not None:
            advance(len(group.numbers))
    if model is not None:
        simulated.exact = exact.as_float_results()
    return simulated.evaluation(sim.report())
