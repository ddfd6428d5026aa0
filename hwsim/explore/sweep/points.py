"""Measuring the points of a sweep, in this process or on Dask, against float results that they all share."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hwsim.engine.accelerator import Accelerator
from hwsim.errors import DataError, HwsimError
from hwsim.explore.costs.profile import profile_of
from hwsim.explore.shards import Shard, ShardResult, Total, cut, run_shard
from hwsim.explore.store import Record
from hwsim.frontend.simulation import Simulation
from hwsim.graph.program import spec_of
from hwsim.io.spool import Spool
from hwsim.models.dataset import Dataset, Lazy, SampleDataset, each_input
from hwsim.models.evaluate import evaluate, float_results, scorable
from hwsim.models.scoring import Reference
from hwsim.models.task import Task
from hwsim.models.texts import TokenDataset
from hwsim.progress import Progress
from hwsim.spec import Spec
from hwsim.usercode import described_failure

if TYPE_CHECKING:
    from hwsim.explore.cluster import Cluster

Points = Iterable[tuple[str, Simulation]]
MOST_BYTES_HELD = 1 << 30


def is_small(data: Dataset) -> bool:
    return len(data) * math.prod(data.sample_shape) * np.float32().itemsize <= MOST_BYTES_HELD


def held(data: Dataset) -> Dataset:
    """Decode the data once for all points, if it is small. Texts are in memory anyway."""
    if isinstance(data, TokenDataset) or not is_small(data):
        return data

    def spooled(items: Iterable[Any]) -> Lazy[Any]:
        return Lazy(Spool(enumerate(items)).__getitem__, range(len(data)))

    samples = spooled(each_input(lambda x: x[0], inputs) for inputs, _ in data.batches(1))
    decoded = SampleDataset.of(samples, spooled(data.labels) if isinstance(data.labels, Lazy) else data.labels)
    return replace(decoded, class_folders=data.class_folders)


@dataclass(frozen=True)
class Bench:
    """The task and the float results that every point is measured with."""

    task: Task
    batch_size: int
    exact: Reference | None = None
    profiled: Mapping[str, bool] = field(default_factory=dict)
    """The options of `profile_of`."""

    def with_float(self, model: torch.nn.Module, sim: Simulation, progress: Progress) -> "Bench":
        def measured(task: Task) -> Bench:
            with progress("Running in float", len(task.data)) as advance:
                exact = float_results(scorable(model), sim, task, self.batch_size, advance)
            return replace(self, task=replace(task, fallback=None), exact=exact)

        return self.task.attempt(measured)

    def of(self, sim: Simulation) -> Record:
        return _record(sim, evaluate(sim, self.task, self.exact, self.batch_size).to_dict(), self.profiled)


def failure(error: BaseException) -> Record:
    return {"error": str(error) if isinstance(error, HwsimError) else described_failure(error)}


def _record(sim: Simulation, document: Record, profiled: Mapping[str, bool]) -> Record:
    program, layers = sim.program, document["layers"]
    analog = [
        spec_of(program, node)
        for node, layer in zip(program.layers, layers, strict=True)
        if layer["conversions"] is not None
    ]
    adc_bits = [spec.adc.bits for spec in analog if spec.adc.bits is not None]
    work = document["request"]["total"] if document["request"] else document
    figures = {
        "accumulator_bits": max((layer["accumulator_bits"] for layer in layers), default=None),
        "adc_bits": max(adc_bits) if analog and len(adc_bits) == len(analog) else None,
        "conversions": sum(layer["conversions"] or 0 for layer in layers) if analog else None,
    } | {"macs": work["macs"], "overflows": document["overflows"]}
    cache = {"cache_bits": program.metadata.get("cache_bits")} if "eos" in program.metadata else {}
    profile = profile_of(sim, **profiled).model_dump(mode="json")
    return {"error": None, "cost_figures": figures} | document | cache | {"profile": profile}


def run_here(points: Points, bench: Bench) -> Iterator[tuple[str, Record]]:
    for key, sim in points:
        try:
            record = bench.of(sim)
        except Exception as error:
            record = failure(error)
        yield key, record


def run_on(cluster: "Cluster", points: Points, bench: Bench, shards: int) -> Iterator[tuple[str, Record]]:
    """Programs are compiled here, since calibration on another CPU could choose other scales."""
    from hwsim.explore.cluster import Job

    totals: dict[str, tuple[Simulation, Total]] = {}
    if shards == 1 and bench.exact and bench.exact.kept and bench.exact.kept.nbytes > MOST_BYTES_HELD:
        raise DataError(
            f"more than {MOST_BYTES_HELD >> 30} GiB of float's outputs cannot go to each worker; use shards"
        )

    def tasks() -> Iterator[Job]:
        whole = cluster.share(bench) if shards == 1 else None
        nodes, program = None, None
        for key, sim in points:
            if sim.program.nodes is not nodes:
                if program is not None:
                    cluster.retire(program)
                nodes, program = sim.program.nodes, cluster.share(sim)
            if whole is not None:
                yield Job((key, 0), _whole_point, (program, sim.program.spec, whole))
                continue
            total = Total(sim, bench.task, bench.exact)
            totals[key] = sim, total
            for shard in cut(sim, bench.task, bench.exact, shards, bench.batch_size):
                if key not in totals or total.has_failure:
                    break
                yield Job((key, shard.samples_before), _shard_of_point, (program, sim.program.spec, shard))

    for (key, samples_before), outcome in cluster.run(tasks()):
        if shards == 1:
            yield key, failure(outcome) if isinstance(outcome, BaseException) else outcome
        elif key in totals and (record := _added(*totals[key], samples_before, outcome, bench)) is not None:
            del totals[key]
            yield key, record


def _added(sim: Simulation, total: Total, samples_before: int, outcome: Any, bench: Bench) -> Record | None:
    """The point's record, once it has all of its shards or one has failed."""
    try:
        total.add(samples_before, outcome)
        if not total.is_whole:
            return None
        sim = sim.using(sim.chip.kernels)
        sim.tally = total.tally
        return _record(sim, total.evaluation().to_dict(), bench.profiled)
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
