"""One evaluation in pieces, which add up to the output hash and the counts of the whole."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from hwsim.errors import OperandError
from hwsim.frontend.simulation import Simulation
from hwsim.graph.report import Counted, Tally
from hwsim.models.dataset import Group
from hwsim.models.evaluate import Evaluation, Evaluator, float_results, groups_for, timed
from hwsim.models.outputs import Outputs
from hwsim.models.scoring import Reference
from hwsim.models.task import Expected, Generation, Task, task_for


@dataclass
class Shard:
    """A run of whole batches, so that each runs as it would in one process."""

    samples_before: int
    task: Task
    """Without its data."""
    groups: list[tuple[Group, list[Expected] | None]]
    """Each batch, with the tokens on which its logits are compared if the model generates."""


@dataclass
class ShardResult:
    batches: list[tuple[Sequence[int], Any, Outputs, float]]
    """Each batch's sample numbers, targets, outputs and seconds."""
    counts: Counted

    @property
    def samples(self) -> int:
        return sum(len(numbers) for numbers, *_ in self.batches)


def check_shards(count: int) -> None:
    if not isinstance(count, int) or count < 1:
        raise OperandError(f"the number of shards must be at least 1, not {count!r}")


def cut(sim: Simulation, task: Task, exact: Reference | None, count: int, batch_size: int) -> Iterator[Shard]:
    """At most `count` shards of about the same size, read one after the other."""

    def placed() -> Iterator[tuple[int, Group]]:
        before = 0
        for group in groups_for(sim, task, batch_size):
            yield before, group
            before += len(group.numbers)

    for _, run in groupby(placed(), lambda pair: pair[0] * count // len(task.data)):
        starts, groups = zip(*run, strict=True)
        yield Shard(starts[0], task.without_data(), [(group, _tokens(task, exact, group)) for group in groups])


def _tokens(task: Task, exact: Reference | None, group: Group) -> list[Expected] | None:
    return exact.expected(group.numbers) if exact and isinstance(task, Generation) else None


def run_shard(sim: Simulation, shard: Shard) -> ShardResult:
    own = sim.using(sim.chip.kernels)  # A worker's other threads hold the same `sim`.
    own.tally = tally = Tally(sim.program, shard.samples_before)  # SNR is of the first samples of the whole.
    task = shard.task
    batches = [(x.numbers, task.targets(x), *timed(task.simulate, own, x, tokens)) for x, tokens in shard.groups]
    return ShardResult(batches, tally.counted())


class Total:
    """Adds up shards, in the order of the data whatever order they come in."""

    def __init__(self, sim: Simulation, task: Task, exact: Reference | None) -> None:
        self.tally = Tally(sim.program)
        self._scorer, self._exact, self._expected = Evaluator(task), exact, len(task.data)
        self._waiting: dict[int, ShardResult | BaseException] = {}
        self.has_failure = False

    @property
    def is_whole(self) -> bool:
        return self.tally.samples == self._expected

    def add(self, samples_before: int, outcome: ShardResult | BaseException) -> None:
        """Raises a shard's error in its turn, so that it is the one that a single process meets."""
        self._waiting[samples_before] = outcome
        self.has_failure |= isinstance(outcome, BaseException)
        while (due := self._waiting.pop(self.tally.samples, None)) is not None:
            if isinstance(due, BaseException):
                raise due
            for numbers, targets, outputs, seconds in due.batches:
                expected = self._exact.expected(numbers) if self._exact else None
                self._scorer.add(numbers, targets, outputs, seconds, expected)
            self.tally.add(due.counts, due.samples)

    def evaluation(self) -> Evaluation:
        return self._scorer.evaluation(self.tally.report(), self._exact)


def evaluate_in_shards(
    sim: Simulation,
    data: Any,
    scheduler: Any,
    shards: int,
    float_model: torch.nn.Module | None = None,
    batch_size: int = 16,
    advance: Callable[[int], None] | None = None,
    metric: Any = None,
) -> Evaluation:
    """`evaluate` on Dask, without the layers' SQNR. `scheduler` is an address or a client. Float runs here."""
    from hwsim.explore.cluster import Job, connected

    check_shards(shards)
    task = task_for(sim.program, data, metric)
    with connected(scheduler) as cluster:
        exact = None if float_model is None else float_results(float_model, sim, task, batch_size)
        total = Total(sim, task, exact)
        shared = cluster.share(sim)
        jobs = (Job(x.samples_before, run_shard, (shared, x)) for x in cut(sim, task, exact, shards, batch_size))
        for samples_before, outcome in cluster.run(jobs):
            total.add(samples_before, outcome)
            if advance is not None and isinstance(outcome, ShardResult):
                advance(outcome.samples)
    return total.evaluation()
