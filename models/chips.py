"""A task's score over many instances of one analog chip."""

import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from scipy import stats

from hwsim.datapaths import datapath_of
from hwsim.errors import DataError, SpecError
from hwsim.frontend.simulation import Simulation
from hwsim.graph.program import spec_of
from hwsim.models.evaluate import Advance, Evaluation, evaluate, float_results
from hwsim.models.intervals import CONFIDENCE, Interval, clipped, t_interval
from hwsim.models.metrics import METRICS, Metric, about, loss_of
from hwsim.models.task import Task, task_for

if TYPE_CHECKING:
    from torch.nn import Module


@dataclass
class Population:
    """Intervals are over chips, on these samples; they leave out how far the samples are from other data."""

    seeds: list[int]
    scores: list[float]
    required: float | None = None
    """The score at which a chip passes."""
    metric: Metric = METRICS["top1"]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def spread(self) -> float:
        return statistics.stdev(self.scores)

    @property
    def interval(self) -> Interval:
        """The confidence interval of the mean, by Student's t."""
        count = len(self.scores)
        return clipped(t_interval(self.mean, self.spread / count**0.5, count), self.metric.bounds)

    @property
    def passing(self) -> int | None:
        return None if self.required is None else sum(loss_of(self.metric, x, self.required) <= 0 for x in self.scores)

    @property
    def yield_interval(self) -> Interval | None:
        """The Clopper-Pearson interval of the yield."""
        if self.passing is None:
            return None
        low, high = stats.binomtest(self.passing, len(self.scores)).proportion_ci(CONFIDENCE)
        return float(low), float(high)

    def to_dict(self) -> dict[str, object]:
        keys = ("seeds", "scores", "required", "mean", "spread", "interval", "yield_interval")
        share = None if self.passing is None else self.passing / len(self.scores)
        named: dict[str, object] = {"top1": [], "min_top1": None, self.metric.name: self.scores}
        named |= {"min_top1": self.required} if self.metric.name == "top1" else {}
        known = {key: getattr(self, key) for key in keys}
        return about(self.metric) | named | known | {"yield": share, "confidence": CONFIDENCE}

    def lines(self) -> list[str]:
        metric, shown, count = self.metric, self.metric.shown, len(self.scores)
        ends = {"higher": ("worst", "best"), "lower": ("best", "worst"), None: ("lowest", "highest")}[metric.better]
        lines = [
            f"All of the above is the chip of seed {self.seeds[0]}. Over {count:,} chips:",
            f"  {metric.title} {shown(self.mean)} on average (95% interval {metric.shown_interval(self.interval)})",
            f"  one chip's σ {shown(self.spread)}, {ends[0]} {shown(min(self.scores))}, "
            f"{ends[1]} {shown(max(self.scores))}",
        ]
        if self.passing is not None and (interval := self.yield_interval):
            within = f"{self.passing} chips; 95% interval {interval[0]:.0%} to {interval[1]:.0%}"
            lines.append(f"  yield at {shown(self.required)}: {self.passing / count:.0%} ({within})")
        return lines


def check_population(
    sim: Simulation, task: Task, count: int, required: float | None = None, float_model: "Module | None" = None
) -> None:
    metric = task.metric
    if count < 2:
        raise DataError(f"a spread needs at least 2 chips, not {count}")
    if required is not None and metric.better is None:
        raise DataError(f"a yield needs to know which scores are good; set {metric.title}.higher_is_better")
    if required is not None and not metric.bounds[0] <= required <= metric.bounds[1]:
        raise DataError(f"{metric.title} cannot be {required:g}; write a share as a fraction, such as 0.9")
    if not task.has_targets and float_model is None:
        raise DataError("comparing chips needs data with labels, or the float model, which a saved program lacks")
    if any(key == "seed" for rule in sim.program.spec.layers for key, _ in rule.settings):
        raise SpecError("a layer rule sets the seed, so that layer would be the same on every chip")
    if not any(datapath_of(spec_of(sim.program, node)).holds_weights_in_cells for node in sim.program.layers):
        raise SpecError("no layer runs on an analog array, so all chips are the same")


def evaluate_chips(
    sim: Simulation,
    data: Any,
    count: int,
    required: float | None = None,
    batch_size: int = 16,
    advance: Advance | None = None,
    first: Evaluation | None = None,
    float_model: "Module | None" = None,
) -> Population:
    """The chips of the spec's `seed` and those after it. `first` is the first one's evaluation, if that has run."""
    task = task_for(sim.program, data)
    check_population(sim, task, count, required, float_model)
    seeds = [(sim.program.spec.seed + i) % (1 << 64) for i in range(count)]
    exact = None if task.has_targets or float_model is None else float_results(float_model, sim, task, batch_size)
    found = [] if first is None else [first]
    found += [evaluate(sim.on({"seed": seed}), task, exact, batch_size, advance) for seed in seeds[len(found) :]]
    scores = [x.simulated.score for x in found if x.simulated.score is not None]
    if len(scores) < count:
        why = task.metric.undefined or "it is not finite"
        raise DataError(f"{task.metric.title} cannot tell these chips apart, since {why}")
    return Population(seeds, scores, required, task.metric)
