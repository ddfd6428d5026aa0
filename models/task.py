"""A task: the data, how the model is called on it, and the metric that scores what it gives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, OperandError, warn
from hwsim.frontend.calls import ModelCall, as_keywords, flatten_call, to_torch
from hwsim.frontend.decoding import checked_ids, fitted_inputs
from hwsim.frontend.generation import float_generate
from hwsim.frontend.generation_config import unsupported
from hwsim.frontend.kinds import WRITERS
from hwsim.frontend.simulation import Simulation
from hwsim.graph.batches import checked_inputs, split
from hwsim.graph.cache import is_encoder_decoder
from hwsim.graph.program import Program
from hwsim.graph.report import Tally
from hwsim.models.data import as_dataset
from hwsim.models.dataset import Dataset, Group, Inputs, first_input
from hwsim.models.measures import are_classes
from hwsim.models.metrics import METRICS, Metric, metric_of
from hwsim.models.outputs import Outputs, as_arrays, joined, logits_of, threshold_of
from hwsim.models.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch.nn import Module

T = TypeVar("T")
SQNR_SAMPLES = 8
SQNR_TOKENS = 64
NEW_TOKENS = 128
_PROBE_TOKENS = 16
_USUAL_METRICS = {
    "language": "perplexity",
    "text2text": "rouge",
    "speech": "wer",
    "image2text": "wer",
    "ctc": "wer",
    "detection": "map",
    "segmentation": "miou",
    "tokens": "f1",
    "embedding": "cosine",
}


class UndefinedScoreError(DataError):
    """The metric has no value on these samples."""


class Expected(NamedTuple):
    """What a reference gave for one sample. The reference is the float model, or sizing's baseline."""

    target: Any
    """It stands in for the label, where the metric is against the reference."""
    compared: Sequence[Array]
    """The sample's row of each tensor whose SQNR is measured. It may be empty."""
    tokens: Array | None = None
    """What it generated."""


@dataclass(frozen=True, eq=False)
class Task:
    """One call of the model for each batch. Subclasses call it in other ways."""

    data: Dataset
    metric: Metric
    facts: Mapping[str, Any] = field(default_factory=dict)
    """The program's `task` metadata, with its tokenizer."""
    fallback: Metric | None = None
    """The metric to use if hwsim chose this one, and it has no value here."""

    takes_one_sample: ClassVar[bool] = False

    @property
    def has_targets(self) -> bool:
        return self.data.labelled

    @property
    def has_classes(self) -> bool:
        """Whether a row of outputs might be class scores."""
        return self.facts.get("kind") in (None, "classification")

    def targets(self, group: Group) -> Any:
        return group.labels

    def groups(self, batch_size: int, in_order: bool = False) -> Iterator[Group]:
        return self.data.groups(min(batch_size, 1) if self.takes_one_sample else batch_size, in_order)

    def probe(self, sim: Simulation, inputs: Inputs) -> dict[str, Any]:
        """The keyword inputs of one plain call that exercises every layer on these samples."""
        return as_keywords(sim.program, inputs)

    def simulate(self, sim: Simulation, group: Group, expected: Sequence[Expected] | None = None) -> Outputs:
        returned = sim(**as_keywords(sim.program, group.inputs), first_sample=group.numbers[0])
        return self._read(returned, sim, group)

    def as_baseline(self, sim: Simulation, group: Group) -> Outputs:
        """`simulate`, for a simulation that others will be compared with."""
        return self.simulate(sim, group)

    def in_float(self, model: "Module", sim: Simulation, group: Group) -> Outputs:
        """It runs in the batches that the program takes, since an exported model may take only one size."""
        arrays = flatten_call(sim.program, ModelCall((), as_keywords(sim.program, group.inputs)))
        specs, parts = sim.program.inputs[: len(arrays)], []
        for count, batch in split(specs, checked_inputs(specs, arrays), None):
            named = {spec.name: x for spec, x in zip(specs, batch, strict=True)}
            call = ModelCall((), named) if isinstance(group.inputs, dict) else ModelCall(tuple(batch), {})
            if not specs[0].is_batched:
                return self._read(_called(model, call), sim, group)
            parts.append((len(batch[0]), count, _called(model, call)))
        return self._read(joined(parts), sim, group)

    def expected(self, outputs: Outputs) -> list[Expected]:
        stand_ins = None if self.has_targets else self.metric.stand_ins
        targets = [None] * outputs.count if stand_ins is None else stand_ins(outputs)
        return [Expected(target, [x[i] for x in outputs.compared]) for i, target in enumerate(targets)]

    def without_data(self) -> "Task":
        """The task for a worker that is handed its batches."""
        return replace(self, data=Dataset.from_arrays(np.zeros(1), self.data.labels_of([0])))

    def attempt(self, work: Callable[["Task"], T]) -> T:
        """Do the work, and again by the `fallback` if the metric has no value."""
        try:
            return work(self)
        except UndefinedScoreError as error:
            if self.fallback is None:
                raise
            warn(f"{error}, so the score is {self.fallback.title}")
            return work(replace(self, metric=self.fallback, fallback=None))

    def _read(self, returned: Any, sim: Simulation, group: Group) -> Outputs:
        outputs = replace(Outputs.of(returned, len(group.numbers), threshold_of(sim.program)), facts=self.facts)
        if self.facts.get("kind") == "ctc":
            return replace(outputs, texts=[self._transcript(row) for row in outputs.logits.argmax(-1).tolist()])
        if self.facts.get("pooling") == "cls":
            return replace(outputs, embeddings=outputs.logits[:, 0])
        if self.facts.get("pooling") == "mean":
            mask = group.inputs.get("attention_mask") if isinstance(group.inputs, dict) else None
            return replace(outputs, embeddings=outputs.logits.mean(1, where=mask is None or mask[..., None] != 0))
        return outputs

    def _transcript(self, ids: list[int]) -> str:
        """Greedy CTC decoding: repeats merge, and then blanks go."""
        letters = (self.facts["vocabulary"][index] for index, _ in groupby(ids) if index != self.facts["blank"])
        return "".join(" " if x == self.facts["space"] else x for x in letters).strip()


class NextToken(Task):
    """A causal language model predicts each token of a window from those before it."""

    takes_one_sample = True

    @property
    def has_targets(self) -> bool:
        return self.metric.takes_labels

    @property
    def has_classes(self) -> bool:
        return False

    def targets(self, group: Group) -> Any:
        return _window(group.inputs) if group.labels is None else group.labels

    def probe(self, sim: Simulation, inputs: Inputs) -> dict[str, Any]:
        ids, names = _window(inputs)[:, :SQNR_TOKENS], [x.name for x in sim.program.inputs]
        return fitted_inputs(sim.program, {"input_ids" if "input_ids" in names else names[0]: ids})

    def simulate(self, sim: Simulation, group: Group, expected: Sequence[Expected] | None = None) -> Outputs:
        return self._predicted(sim.logits(_window(group.inputs), first_sample=group.numbers[0]))

    def in_float(self, model: "Module", sim: Simulation, group: Group) -> Outputs:
        return self._predicted(_called(model, ModelCall((_window(group.inputs),), {"use_cache": False})))

    def _predicted(self, returned: Any) -> Outputs:
        logits = logits_of(returned)
        return Outputs(len(logits), logits, [logits[:, :SQNR_TOKENS].reshape(len(logits), -1)])


class Generation(Task):
    """An encoder-decoder writes a text greedily. Its logits are compared on the reference's text, as in training."""

    takes_one_sample = True

    @property
    def has_classes(self) -> bool:
        return False

    def probe(self, sim: Simulation, inputs: Inputs) -> dict[str, Any]:
        return _forced(sim, inputs, _greedy(sim.using(sim.chip.kernels), inputs, self._most(_PROBE_TOKENS)))

    def simulate(self, sim: Simulation, group: Group, expected: Sequence[Expected] | None = None) -> Outputs:
        taught = expected[0].tokens if expected and expected[0].compared else None
        return self._written(self._tokens(sim, group), None if taught is None else self._logits(sim, group, taught))

    def as_baseline(self, sim: Simulation, group: Group) -> Outputs:
        tokens = self._tokens(sim, group)
        return self._written(tokens, self._logits(sim, group, tokens) if self._compares(group) else None)

    def in_float(self, model: "Module", sim: Simulation, group: Group) -> Outputs:
        inputs = {name: to_torch(x) for name, x in _named(sim, group.inputs).items()}
        tokens = as_arrays(float_generate(model, inputs, self._most()))
        call = ModelCall((), _forced(sim, group.inputs, tokens) | {"use_cache": False})
        return self._written(tokens, logits_of(_called(model, call)) if self._compares(group) else None)

    def expected(self, outputs: Outputs) -> list[Expected]:
        return [one._replace(tokens=outputs.tree) for one in super().expected(outputs)]

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return Tokenizer.from_dict(self.facts["tokenizer"]) if self.facts.get("tokenizer") else None

    def _most(self, usual: int = NEW_TOKENS) -> int:
        context = self.facts.get("context")
        return int(self.facts.get("max_new_tokens") or min(usual, context // 2 if context else usual))

    def _compares(self, group: Group) -> bool:
        """That takes a second call, so it is for the first samples unless it is the metric."""
        return self.metric.rows is None or group.numbers[0] < SQNR_SAMPLES

    def _tokens(self, sim: Simulation, group: Group) -> Array:
        return _greedy(sim, group.inputs, self._most(), group.numbers[0])

    @staticmethod
    def _logits(sim: Simulation, group: Group, tokens: Array) -> Array:
        counted, sim.tally = sim.tally, Tally(sim.program)  # The report is of the request alone.
        try:
            return logits_of(sim(**_forced(sim, group.inputs, tokens), first_sample=group.numbers[0]))
        finally:
            sim.tally = counted

    def _written(self, tokens: Array, logits: Array | None) -> Outputs:
        if self._tokenizer is not None:
            texts = [self._tokenizer.text(row).strip() for row in tokens]
        elif self.data.labelled and isinstance(self.data.labels_of([0])[0], str):  # type: ignore[index]
            raise DataError("the labels are texts, and the model has no tokenizer to turn its tokens into one")
        else:
            texts = [" ".join(map(str, row[1:].tolist())) for row in tokens]
        return Outputs(1, tokens, [] if logits is None else [logits.reshape(1, -1)], texts=texts)


def _window(inputs: Inputs) -> Array:
    ids = checked_ids(inputs.get("input_ids", first_input(inputs)) if isinstance(inputs, dict) else inputs)
    if isinstance(inputs, dict) and not np.all(inputs.get("attention_mask", 1)):
        raise DataError("a language model's windows cannot be padded; give each one without its padding")
    if ids.shape[1] < 2:
        raise DataError("a window needs at least 2 tokens, since its first is not predicted")
    return ids


def _named(sim: Simulation, inputs: Inputs) -> dict[str, Array]:
    return inputs if isinstance(inputs, dict) else {sim.program.inputs[0].name: inputs}


def _greedy(sim: Simulation, inputs: Inputs, most: int, first_sample: int = 0) -> Array:
    settings: dict[str, Any] = _named(sim, inputs) | unsupported(sim.program.metadata.get("generation", {}))
    return np.asarray(sim.generate(**settings, max_new_tokens=most, first_sample=first_sample))


def _forced(sim: Simulation, inputs: Inputs, tokens: Array) -> dict[str, Any]:
    return _named(sim, inputs) | {"decoder_input_ids": np.asarray(sim.decoder_ids(tokens))}


def _called(model: "Module", call: ModelCall) -> Any:
    """What the float model returns for arrays, as arrays."""
    import torch

    from hwsim.frontend.isolation import alone
    from hwsim.frontend.modules import in_eval_mode

    weights = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))

    def beside_weights(x: Any) -> Any:
        return to_torch(x).to(weights if x.dtype.kind == "f" else weights.device) if isinstance(x, np.ndarray) else x

    with alone(), in_eval_mode(model), torch.no_grad():
        named = {name: beside_weights(x) for name, x in call.kwargs.items()}
        return as_arrays(model(*map(beside_weights, call.args), **named))


def task_for(program: Program, data: Any, metric: Any = None, for_values: str = "sqnr_db") -> Task:
    """The program's task on some data. `for_values` names the metric where nothing better is known."""
    if isinstance(data, Task):
        return data
    metadata, data = program.metadata, as_dataset(data, program)
    facts = dict(metadata.get("task") or {})
    kind: type[Task] = Task
    if is_encoder_decoder(program):
        kind = Generation
        facts = {"kind": "text2text"} | facts | {key: metadata.get(key) for key in ("tokenizer", "context")}
    elif "eos" in metadata:
        kind, facts = NextToken, facts | {"kind": "language"}
    chosen = metric_of(_usual_metric(facts, data, for_values) if metric is None else metric)
    if chosen.name == "perplexity" and kind is not NextToken:
        raise OperandError("perplexity is for a causal language model")
    if chosen.name == "perplexity" or not chosen.takes_labels:
        data = replace(data, labels=None)
    task = kind(data, chosen, facts, METRICS[for_values] if metric is None and not data.labelled else None)
    if chosen.takes_labels and not task.has_targets and chosen.stand_ins is None:
        raise DataError(f"{chosen.title} needs data with labels; without them, try agreement, sqnr or r2")
    return task


def limit_new_tokens(metadata: dict[str, Any], count: int | None) -> None:
    """Say in a program's metadata how many tokens it may write for a sample."""
    if count is not None:
        if (metadata.get("task") or {}).get("kind") not in WRITERS:
            raise OperandError("--max-new-tokens is for a model that writes a text for each sample, or for --prompt")
        metadata["task"] = metadata["task"] | {"max_new_tokens": count}


def _usual_metric(facts: Mapping[str, Any], data: Dataset, for_values: str) -> str:
    if facts.get("kind") in _USUAL_METRICS:
        return str(facts.get("metric") or _USUAL_METRICS[facts["kind"]])
    if data.labels is None:
        return for_values
    if facts.get("kind") == "classification" or are_classes(data.labels_of(range(min(len(data), 1000)))):
        return "top1"
    warn("the labels are not one class for each sample, so they go unused; --metric names a score for them")
    return for_values
