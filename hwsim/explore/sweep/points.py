"""Measuring the points of a sweep, in this process or on Dask, against float results that they all share."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hwsim.arith.arrays import Array
from hwsim.engine.accelerator import Accelerator
from hwsim.errors import HwsimError
from hwsim.explore.costs import costs
from hwsim.explore.shards import Shard, ShardResult, Total, cut, run_shard
from hwsim.explore.store import Record
from hwsim.frontend.modules import in_eval_mode
from hwsim.frontend.simulation import Simulation
from hwsim.graph.program import spec_of
from hwsim.models.dataset import Dataset
from hwsim.models.evaluate import FloatResults, Score, evaluate, float_results, scorable
from hwsim.models.perplexity import float_score, perplexity
from hwsim.progress import Progress
from hwsim.spec import Spec
from hwsim.usercode import described_failure

if TYPE_CHECKING:
    from hwsim.explore.cluster import Cluster

Jobs = Iterable[tuple[str, Simulation]]
MOST_BYTES_HELD = 1 << 30


def is_small(data: Dataset) -> bool:
    return len(data) * math.prod(data.sample_shape) * np.float32().itemsize <= MOST_BYTES_HELD


def held(data: Dataset) -> Dataset:
    """Decode the data once for all points, if it is small. Texts are in memory anyway."""
    if type(data) is not Dataset or not is_small(data):
        return data
    batches = [inputs for inputs, _ in data.batches(16)]
    arrays = [x for x in batches if isinstance(x, np.ndarray) and x.shape[1:] == tuple(data.sample_shape)]
    return replace(data, read=Dataset.from_arrays(np.concatenate(arrays)).read) if len(arrays) == len(batches) else data


@dataclass(frozen=True)
class Bench:
    """The data, the metric and the float results that every point is measured with."""

    data: Dataset
    batch_size: int
    is_language: bool
    float_record: Record | None = None
    metric: str = "top1"
    float_outputs: Mapping[int, Sequence[Array]] | None = None
    """The float outputs are too large for the store, so a resumed sweep computes them again."""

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

    def with_float(self, model: torch.nn.Module, sim: Simulation, progress: Progress) -> "Bench":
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
        return _record(sim, evaluate(sim, self.data, self.exact, self.batch_size).to_dict())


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


def run_here(jobs: Jobs, bench: Bench) -> Iterator[tuple[str, Record]]:
    for key, sim in jobs:
        try:
            record = bench.of(sim)
        except Exception as error:
            record = failure(error)
        yield key, record


def run_on(cluster: "Cluster", jobs: Jobs, bench: Bench, shards: int) -> Iterator[tuple[str, Record]]:
    """Programs are compiled here, since calibration on another CPU could choose other scales."""
    from hwsim.explore.cluster import Task

    totals: dict[str, tuple[Simulation, Total]] = {}

    def tasks() -> Iterator[Task]:
        whole = cluster.share(bench) if shards == 1 else None
        nodes, program = None, None
        for key, sim in jobs:
            if sim.program.nodes is not nodes:
                if program is not None:
                    cluster.retire(program)
                nodes, program = sim.program.nodes, cluster.share(sim)
            if whole is not None:
                yield Task((key, 0), _whole_point, (program, sim.program.spec, whole))
                continue
            total = Total(sim, bench.data, bench.exact)
            totals[key] = sim, total
            for shard in cut(sim, bench.data, shards, bench.batch_size):
                if key not in totals or total.has_failure:
                    break
                yield Task((key, shard.samples_before), _shard_of_point, (program, sim.program.spec, shard))

    for (key, samples_before), outcome in cluster.run(tasks()):
        if shards == 1:
            yield key, failure(outcome) if isinstance(outcome, BaseException) else outcome
        elif key in totals and (record := _added(*totals[key], samples_before, outcome)) is not None:
            del totals[key]
            yield key, record


def _added(sim: Simulation, total: Total, samples_before: int, outcome: Any) -> Record | None:
    """The point's record, once it has all of its shards or one has failed."""
    try:
        total.add(samples_before, outcome)
        return _record(sim, total.evaluation().to_dict()) if total.is_whole else None
    except Exception as error:
        return failure(error)


def _whole_point(sim: Simulation, spec: Spec, bench: Bench) -> Record:
    return bench.of(_moved(sim, spec))


def _shard_of_point(sim: Simulation, spec: Spec, shard: Shard) -> ShardResult:
    return run_shard(_moved(sim, spec), shard)


def _moved(sim: Simulation, spec: Spec) -> Simulation:
    if spec.formats:  # A plug-in's format equals only itself, and the spec has brought a copy of it.
        known = {"formats": (*spec.formats, *sim.program.spec.formats), "multipliers": spec.multipliers}
        rules = {rule.pattern: dict(rule.settings) for rule in spec.layers}
        spec = Spec().model_copy(update=known).updated(spec.flat() | {"layers": rules, "netlists": spec.netlists})
    return sim.on(Accelerator(spec, sim.chip.kernels))
