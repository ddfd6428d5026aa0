"""Where the points of a sweep are simulated: in this process, or on Dask."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from hwsim.engine.accelerator import Accelerator
from hwsim.explore.shards import Shard, ShardResult, Total, cut, run_shard
from hwsim.explore.store import Record
from hwsim.explore.sweep_points import Measurement, failure, record_of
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
                yield Task(key, _whole_point, (program, sim.program.spec, whole))
                continue
            totals[key] = sim, Total(sim, measurement.data)
            for shard in cut(sim, measurement.data, shards, measurement.batch_size):
                if key not in totals:  # An earlier shard has failed.
                    break
                yield Task(key, _shard_of_point, (program, sim.program.spec, shard))

    for key, outcome in cluster.run(tasks()):
        if shards == 1:
            yield key, failure(outcome) if isinstance(outcome, BaseException) else outcome
        elif key in totals and (record := _added(*totals[key], outcome, measurement)) is not None:
            del totals[key]
            yield key, record


def _added(sim: Simulation, total: Total, outcome: Any, measurement: Measurement) -> Record | None:
    """The point's record, once it has all of its shards or one has failed."""
    if isinstance(outcome, BaseException):
        return failure(outcome)
    try:
        total.add(outcome)
        return record_of(sim, total.evaluation(measurement.exact)) if total.is_whole else None
    except Exception as error:
        return failure(error)


def _whole_point(sim: Simulation, spec: Spec, measurement: Measurement) -> Record:
    return measurement.of(sim.on(Accelerator(spec)))


def _shard_of_point(sim: Simulation, spec: Spec, shard: Shard) -> ShardResult:
    return run_shard(sim.on(Accelerator(spec)), shard)
