"""Accuracy over many instances of one analog chip."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from scipy import stats

from hwsim.datapaths import datapath_of
from hwsim.errors import DataError, SpecError
from hwsim.frontend.simulation import Simulation
from hwsim.graph.program import spec_of
from hwsim.models.dataset import Dataset
from hwsim.models.evaluate import Evaluation, evaluate

if TYPE_CHECKING:
    from torch.nn import Module

CONFIDENCE = 0.95


@dataclass
class Population:
    """Intervals are over chips, on these samples; they leave out how far the samples are from other data."""

    seeds: list[int]
    top1: list[float]
    """Each chip's top-1. The list is empty without labels."""
    min_top1: float | None = None
    sqnr_db: list[float] = field(default_factory=list)
    """The SQNR of each chip's outputs against float's, where there are no labels."""

    @property
    def metric(self) -> str:
        return "top1" if self.top1 else "sqnr_db"

    @property
    def scores(self) -> list[float]:
        return self.top1 or self.sqnr_db

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def spread(self) -> float:
        return statistics.stdev(self.scores)

    @property
    def interval(self) -> tuple[float, float]:
        """The confidence interval of the mean, by Student's t."""
        count = len(self.scores)
        reach = float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1)) * self.spread / count**0.5
        low, high = self.mean - reach, self.mean + reach
        return (max(low, 0), min(high, 1)) if self.top1 else (low, high)

    @property
    def passing(self) -> int | None:
        return None if self.min_top1 is None else sum(top1 >= self.min_top1 for top1 in self.top1)

    @property
    def yield_interval(self) -> tuple[float, float] | None:
        """The Clopper-Pearson interval of the yield."""
        if self.passing is None:
            return None
        low, high = stats.binomtest(self.passing, len(self.top1)).proportion_ci(CONFIDENCE)
        return float(low), float(high)

    def to_dict(self) -> dict[str, object]:
        derived = {key: getattr(self, key) for key in ("metric", "mean", "spread", "interval", "yield_interval")}
        share = None if self.passing is None else self.passing / len(self.top1)
        return vars(self) | derived | {"yield": share, "confidence": CONFIDENCE}

    def lines(self) -> list[str]:
        name, shown = ("top-1", "{:.2%}".format) if self.top1 else ("output SQNR", "{:.1f} dB".format)
        (low, high), count = self.interval, len(self.scores)
        lines = [
            f"All of the above is the chip of seed {self.seeds[0]}. Over {count:,} chips:",
            f"  {name} {shown(self.mean)} on average (95% interval {shown(low)} to {shown(high)})",
            f"  one chip's σ {shown(self.spread)}, worst {shown(min(self.scores))}, best {shown(max(self.scores))}",
        ]
        if self.passing is not None and (interval := self.yield_interval):
            ends = f"95% interval {interval[0]:.0%} to {interval[1]:.0%}"
            lines.append(f"  yield at {self.min_top1:.2%}: {self.passing / count:.0%} ({self.passing} chips; {ends})")
        return lines


def check_population(
    sim: Simulation,
    data: Dataset,
    count: int,
    min_top1: float | None = None,
    float_model: "Module | None" = None,
) -> None:
    if count < 2:
        raise DataError(f"a spread needs at least 2 chips, not {count}")
    if not data.labelled and min_top1 is not None:
        raise DataError("a yield at a top-1 needs data with labels")
    if not data.labelled and float_model is None:
        raise DataError("comparing chips needs data with labels, or the float model, which a saved program lacks")
    if any(key == "seed" for rule in sim.program.spec.layers for key, _ in rule.settings):
        raise SpecError("a layer rule sets the seed, so that layer would be the same on every chip")
    if not any(datapath_of(spec_of(sim.program, node)).holds_weights_in_cells for node in sim.program.layers):
        raise SpecError("no layer runs on an analog array, so all chips are the same")


def evaluate_chips(
    sim: Simulation,
    data: Dataset,
    count: int,
    min_top1: float | None = None,
    batch_size: int = 16,
    advance: Callable[[int], None] | None = None,
    first: Evaluation | None = None,
    float_model: "Module | None" = None,
) -> Population:
    """The chips of the spec's `seed` and those after it. `first` is the first one's evaluation, if that has run."""
    check_population(sim, data, count, min_top1, float_model)
    seeds = [(sim.program.spec.seed + i) % (1 << 64) for i in range(count)]
    model, found = None if data.labelled else float_model, [] if first is None else [first]
    found += [evaluate(sim.on({"seed": seed}), data, model, batch_size, advance) for seed in seeds[len(found) :]]
    if data.labelled:
        return Population(seeds, [x.simulated.top1 or 0.0 for x in found], min_top1)
    levels = [x.sqnr_db for x in found if x.sqnr_db is not None]
    if len(levels) < count:
        raise DataError("the float model's outputs are all zero on these samples, so they cannot tell chips apart")
    return Population(seeds, [], None, levels)
