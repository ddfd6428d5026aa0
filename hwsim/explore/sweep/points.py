"""Measuring one point of a sweep, against float results that all points share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from hwsim.arith.arrays import Array
from hwsim.errors import HwsimError
from hwsim.explore.costs import costs
from hwsim.explore.store import Record
from hwsim.frontend.modules import in_eval_mode
from hwsim.frontend.simulation import Simulation
from hwsim.graph.executor import spec_of
from hwsim.models.dataset import Dataset
from hwsim.models.evaluate import Evaluation, FloatResults, Score, evaluate, float_results, scorable
from hwsim.models.perplexity import float_score, perplexity
from hwsim.progress import Progress
from hwsim.usercode import described_failure

MOST_BYTES_HELD = 1 << 30


def is_small(data: Dataset) -> bool:
    return len(data) * math.prod(data.sample_shape) * np.float32().itemsize <= MOST_BYTES_HELD


def held(data: Dataset) -> Dataset:
    """Decoded once for all points, if it is small. Texts are in memory anyway."""
    if type(data) is not Dataset or not is_small(data):
        return data
    batches = [inputs for inputs, _ in data.batches(16)]
    arrays = [x for x in batches if isinstance(x, np.ndarray) and x.shape[1:] == tuple(data.sample_shape)]
    return replace(data, read=Dataset.from_arrays(np.concatenate(arrays)).read) if len(arrays) == len(batches) else data


@dataclass(frozen=True)
class Measurement:
    """What is the same for every point."""

    data: Dataset
    batch_size: int
    is_language: bool
    float_record: Record | None = None
    metric: str = "top1"
    float_outputs: Mapping[int, Sequence[Array]] | None = None
    """They are too large for the store, so a resumed sweep computes them again."""

    @property
    def accuracy(self) -> str:
        """The key of the figure that ranks the points."""
        return "perplexity" if self.is_language else "sqnr_db" if self.metric == "sqnr" else self.metric

    @property
    def needs_float_outputs(self) -> bool:
        return self.float_record is not None and not self.is_language and not self.data.labelled

    @property
    def float_score(self) -> Record | None:
        return None if self.float_record is None else dict(self.float_record["score"])

    @property
    def exact(self) -> FloatResults | None:
        if (record := self.float_record) is None:
            return None
        score, is_constant = Score(**record["score"]), record.get("is_constant", False)
        return FloatResults(score, record["classes"], is_constant, self.float_outputs, self.metric == "agreement")

    def key(self, has_independent_samples: bool) -> list[object]:
        """What a point's result depends on here, beside the data. The float model's last bits depend on the batch."""
        record = self.float_record or {}
        batch_counts = not self.is_language and (self.needs_float_outputs or not has_independent_samples)
        in_float = bool(record), record.get("classes"), record.get("is_constant")
        return [self.metric, in_float, self.batch_size if batch_counts else None]

    def with_float(self, model: torch.nn.Module, sim: Simulation, progress: Progress) -> "Measurement":
        module = scorable(model)
        with progress("Running in float", len(self.data)) as advance, in_eval_mode(module):
            if self.is_language:
                return replace(self, float_record={"score": vars(float_score(module, self.data, advance))})
            results = float_results(module, sim, self.data, self.batch_size, advance)
        record = {"score": vars(results.score), "classes": results.classes, "is_constant": results.is_constant}
        return replace(self, float_record=record, float_outputs=results.outputs)

    def of(self, sim: Simulation) -> Record:
        if self.is_language:
            scores = perplexity(sim, self.data).to_dict() | {"cache_bits": sim.program.metadata.get("cache_bits")}
            return _record(sim, scores | {"float": self.float_score})
        return record_of(sim, evaluate(sim, self.data, self.exact, self.batch_size))


def record_of(sim: Simulation, evaluation: Evaluation) -> Record:
    return _record(sim, evaluation.to_dict())


def failure(error: BaseException) -> Record:
    return {"error": str(error) if isinstance(error, HwsimError) else described_failure(error)}


def _record(sim: Simulation, document: Record) -> Record:
    program, layers = sim.program, document["layers"]
    analog = [
        spec_of(program, node)
        for node, layer in zip(program.layers, layers, strict=True)
        if layer["conversions"] is not None
    ]
    adc_bits = [spec.adc.bits for spec in analog if spec.adc.bits is not None]
    figures = {
        "accumulator_bits": max((layer["accumulator_bits"] for layer in layers), default=None),
        "weight_bits": costs(sim).total.bits_stored,
        "adc_bits": max(adc_bits) if analog and len(adc_bits) == len(analog) else None,
        "conversions": sum(layer["conversions"] or 0 for layer in layers) if analog else None,
    } | {name: document[name] for name in ("cycles", "macs", "overflows")}
    return {"error": None, "cost_figures": figures} | document | {"spec": program.spec.to_dict()}
