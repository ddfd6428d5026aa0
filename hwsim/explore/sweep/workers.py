"""Where the points of a sweep are simulated: in this process, or on Dask."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from hwsim.engine.accelerator import Accelerator
from hwsim.explore.shards import Shard, ShardResult, Total, cut, run_shard
from hwsim.explore.store import Record
from hwsim.explore.sweep.points import Measurement, failure, record_of
from hwsim.frontend.simulation import Simulation
from hwsim.spec import Spec

if TYPE_CHECKING:
    from hwsim.explore.cluster import Cluster

Jobs = Iterable[tuple[str, Simulation]]


def run_here(jobs: Jobs, measurement: Measurement) -> Iterator[tuple[str, Record]]:
    for key, sim in jobs:
        try:
            record = measurement.of(sim)
        except Exception as error:
            record = failure(error)
        yield key, record


def run_on(cluster: "Cluster", jobs: Jobs, measurement: Measurement, shards: int) -> Iterator[tuple[str, Record]]:
    """Programs are compiled here, since calibration on another CPU could choose other scales."""
    from hwsim.explore.cluster import Task

    totals: dict[str, tuple[Simulation, Total]] = {}

    def tasks() -> Iterator[Task]:
        whole = cluster.share(measurement) if shards == 1 else None
        nodes, program = None, None
        for key, sim in jobs:
            if sim.program.nodes is not nodes:
                if program is not None:
                    cluster.retire(program)
                nodes, program = sim.program.nodes, cluster.share(sim)
            if whole is not None:
                yield Task((key, 0), _whole_point, (program, sim.program.spec, whole))
                continue
            total = Total(sim, measurement.data, measurement.exact)
            totals[key] = sim, total
            for shard in cut(sim, measurement.data, shards, measurement.batch_size):
                if key not in totals or total.has_failure:
                    break
                yield Task((key, shard.samples_before), _shard_of_point, (program, sim.program.spec, shard))

    for (key, samples_before), outcome in cluster.run(tasks()):
        if shards == 1:
            yield key, failure(outcome) if isinstance(outcome, BaseException) else outcome
        elif key in totals and (record := _added(*totals[key], samples_before, outcome, measurement)) is not None:
            del totals[key]
            yield key, record


def _added(sim: Simulation, total: Total, samples_before: int, outcome: Any, measurement: Measurement) -> Record | None:
    """The point's record, once it has all of its shards or one has failed."""
    try:
        total.add(samples_before, outcome)
        return record_of(sim, total.evaluation()) if total.is_whole else None
    except Exception as error:
        return failure(error)


def _whole_point(sim: Simulation, spec: Spec, measurement: Measurement) -> Record:
    return measurement.of(_moved(sim, spec))


def _shard_of_point(sim: Simulation, spec: Spec, shard: Shard) -> ShardResult:
    return run_shard(_moved(sim, spec), shard)


def _moved(sim: Simulation, spec: Spec) -> Simulation:
    if spec.formats:  # A plug-in's format equals only itself, and the spec has brought a copy of it.
        known = {"formats": (*spec.formats, *sim.program.spec.formats), "multipliers": spec.multipliers}
        settings = {key: value for key, value in spec.to_dict().items() if key != "formats"}
        spec = Spec().model_copy(update=known).updated(settings)
    return sim.on(Accelerator(spec, sim.chip.kernels))
