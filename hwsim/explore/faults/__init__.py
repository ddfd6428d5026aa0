"""A campaign of random faults. Like a sweep, it stores each finished job, and can run its jobs on Dask."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hwsim import __version__
from hwsim.errors import DataError, HwsimError, OperandError
from hwsim.explore.faults.injection import FaultSpace, Injector
from hwsim.explore.faults.results import Campaign
from hwsim.explore.store import Record, Store, code_hash
from hwsim.explore.sweep.fingerprint import fingerprint
from hwsim.explore.sweep.points import held, is_small
from hwsim.frontend.simulation import Simulation
from hwsim.io import StrPath
from hwsim.models.data import as_dataset
from hwsim.models.evaluate import evaluate, kept_results
from hwsim.models.scoring import Reference
from hwsim.models.task import Task, task_for
from hwsim.progress import Progress, silently
from hwsim.spec.faults import Fault, Kind, Site

if TYPE_CHECKING:
    from hwsim.explore.cluster import Cluster

__all__ = ["Campaign", "campaign"]

RATES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
MOST_FAULTS, _FAULTS_A_ROUND, _SEEDS_A_RATE, _BATCH = 1_000_000, 1024, 3, 16
_CHOOSING_TASKS = ("classification", "language", "text2text", "speech", "image2text", "ctc", "tokens")
_Work = tuple[Callable[..., Record], tuple[Any, ...]]
"""A function of a `_Subject` and these arguments."""


@dataclass(frozen=True)
class _Subject:
    """What all jobs share. It travels to each worker once."""

    sim: Simulation
    space: FaultSpace
    task: Task
    sound: Reference | None = None


def campaign(
    sim: Simulation,
    data: Any,
    *,
    sites: Sequence[str] = (),
    permanent: bool = False,
    confidence: float = 0.95,
    margin: float = 0.01,
    most: int = 20_000,
    rates: Sequence[float] = RATES,
    metric: Any = None,
    seed: int = 0,
    store: StrPath | None = None,
    scheduler: Any = None,
    name: str = "model",
    depends_on: Sequence[StrPath] = (),
    progress: Progress = silently,
) -> Campaign:
    """Inject single faults, each into one sample, until each share is known within `margin`, or `most` have run.

    `sites` are a PE's registers unless given; a net is `net:NAME`. The model is also scored at each of `rates`, with
    flips in the first memory among the sites, or else in the weights'.
    """
    _check_settings(confidence, margin, most, rates)
    samples, kind = as_dataset(data, sim.program), (sim.program.metadata.get("task") or {}).get("kind")
    if not is_small(samples):
        raise DataError("a campaign keeps its samples in memory, and these take more than 1 GiB; take fewer")
    task = task_for(sim.program, held(samples), metric, "agreement" if kind == "classification" else "sqnr_db")
    chooses = task.facts.get("kind") in _CHOOSING_TASKS or task.metric.name in ("top1", "top5", "agreement")
    subject = _Subject(sim, FaultSpace.of(sim.program, sites, permanent, seed, chooses), task)
    memory = next((site for site, _ in subject.space.sites if site.is_memory), Site.WEIGHT_MEMORY)
    for rate in rates[:1]:  # A refusal must not wait for the campaign's end.
        _at_rate(sim, memory, rate, seed)
    files = [Path(path).expanduser().read_bytes() for path in depends_on]
    shared = fingerprint((__version__, code_hash()), sim, task.data.batches(1), files, [task.metric, task.facts, seed])
    found = Campaign(name, sim, subject.space, task.metric, len(task.data), confidence, margin, memory)
    with ExitStack() as stack:
        cluster = None
        if scheduler is not None:
            from hwsim.explore.cluster import connected

            cluster = stack.enter_context(connected(scheduler))
        runner = _Runner(shared, None if store is None else Store(store), cluster)
        for jobs in _rounds(subject, most):
            with progress(f"Injecting faults, after {len(found.faults):,}", len(jobs)) as advance:
                found.faults += [one for record in runner.run(subject, jobs, advance) for one in record["faults"]]
            if found.is_precise:
                break
        if rates:
            sound = kept_results(task, task.groups(_BATCH, in_order=True), partial(task.as_baseline, sim))
            points = [(memory, float(rate), seed + i) for rate in sorted(set(rates)) for i in range(_SEEDS_A_RATE)]
            with progress("Scoring at each error rate", len(points)) as advance:
                found.curve = runner.run(replace(subject, sound=sound), [(_scored, x) for x in points], advance)
            found.sound_score = sound.score.score
    found.reused = runner.reused
    return found


def _check_settings(confidence: float, margin: float, most: int, rates: Sequence[float]) -> None:
    for what, share in (("confidence", confidence), ("margin", margin), *(("an error rate", rate) for rate in rates)):
        if not 0 < share < 1:
            raise OperandError(f"{what} is a share above 0 and below 1, not {share:g}")
    if not 1 <= most <= MOST_FAULTS:
        raise OperandError(f"a campaign has from 1 to {MOST_FAULTS:,} faults, not {most:,}")


def _rounds(subject: _Subject, most: int) -> Iterator[list[_Work]]:
    """A round gives every sample as many faults, so that no sample weighs more than another."""
    samples, space = len(subject.task.data), subject.space
    if most < samples:
        raise OperandError(f"{most:,} faults are fewer than the {samples:,} samples; allow more, or take fewer samples")
    each, limit = -(-_FAULTS_A_ROUND // samples), most // samples
    drawn_from = [*map(list, space.sites), space.is_permanent, space.chooses]
    for first in count(0, each):
        if first >= limit:
            return
        yield [(_injected, (sample, first, min(each, limit - first), drawn_from)) for sample in range(samples)]


def _injected(subject: _Subject, sample: int, first: int, size: int, drawn_from: object) -> Record:
    """`drawn_from` is here to be part of the job's key."""
    sim, task = subject.sim, subject.task
    [(_, given)] = task.data.chosen([sample])
    inputs = sim.program_inputs((), task.probe(sim, given))
    injector = Injector(sim, subject.space, inputs, sample)
    faults = injector.faults(first, size)
    return {"faults": [{"sample": sample, "fault": x.to_dict(), "outcome": injector.outcome(x)} for x in faults]}


def _at_rate(sim: Simulation, memory: Site, rate: float, seed: int) -> Simulation:
    faults = [*sim.program.spec.fault_list, Fault(site=memory, kind=Kind.FLIP, rate=(rate,))]
    return sim.on({"faults": faults, "seed": seed})


def _scored(subject: _Subject, memory: Site, rate: float, seed: int) -> Record:
    faulty, point = _at_rate(subject.sim, memory, rate, seed), {"rate": rate, "seed": seed}
    try:
        return point | {"score": evaluate(faulty, subject.task, subject.sound, _BATCH).simulated.score, "error": None}
    except HwsimError as error:  # Such as a NaN that reaches a quantizer.
        return point | {"score": None, "error": str(error)}


@dataclass
class _Runner:
    shared: str
    store: Store | None
    cluster: "Cluster | None"
    reused: int = 0

    def run(self, subject: _Subject, jobs: Sequence[_Work], advance: Callable[[int], None]) -> list[Record]:
        """The jobs' records, in their order."""
        keyed = {fingerprint(self.shared, work.__name__, json.dumps(given)): (work, given) for work, given in jobs}
        records = {key: found for key in keyed if self.store and (found := self.store.get(key))}
        self.reused += len(records)
        advance(len(records))
        for key, record in self._finished(subject, {key: job for key, job in keyed.items() if key not in records}):
            records[key] = json.loads(json.dumps(record))  # As it would come back from the store.
            if self.store is not None:
                self.store.put(key, record)
            advance(1)
        return [records[key] for key in keyed]

    def _finished(self, subject: _Subject, jobs: Mapping[str, _Work]) -> Iterator[tuple[str, Record]]:
        if self.cluster is None or not jobs:
            yield from ((key, work(subject, *given)) for key, (work, given) in jobs.items())
            return
        from hwsim.explore.cluster import Job

        shared = self.cluster.share(subject)
        for key, outcome in self.cluster.run(Job(key, work, (shared, *given)) for key, (work, given) in jobs.items()):
            if isinstance(outcome, BaseException):
                raise outcome
            yield key, outcome
        self.cluster.retire(shared)
