"""Accuracy over many instances of one analog chip."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from scipy import stats

from hwsim.errors import DataError, SpecError
from hwsim.frontend.simulation import Simulation
from hwsim.graph.executor import spec_of
from hwsim.models.dataset import Dataset
from hwsim.models.evaluate import evaluate

CONFIDENCE = 0.95


@dataclass
class Population:
    """Intervals are over chips, on these samples; they leave out how far the samples are from other data."""

    seeds: list[int]
    top1: list[float]
    min_top1: float | None = None

    @property
    def mean(self) -> float:
        return statistics.fmean(self.top1)

    @property
    def spread(self) -> float:
        return statistics.stdev(self.top1)

    @property
    def interval(self) -> tuple[float, float]:
        """Of the mean, by Student's t."""
        reach = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(self.top1) - 1)) * self.spread / len(self.top1) ** 0.5
        return max(self.mean - reach, 0), min(self.mean + reach, 1)

    @property
    def passing(self) -> int | None:
        return None if self.min_top1 is None else sum(top1 >= self.min_top1 for top1 in self.top1)

    @property
    def yield_interval(self) -> tuple[float, float] | None:
        """Clopper and Pearson's."""
        if self.passing is None:
            return None
        low, high = stats.binomtest(self.passing, len(self.top1)).proportion_ci(CONFIDENCE)
        return float(low), float(high)

    def to_dict(self) -> dict[str, object]:
        derived = {key: getattr(self, key) for key in ("mean", "spread", "interval", "yield_interval")}
        share = None if self.passing is None else self.passing / len(self.top1)
        return vars(self) | derived | {"yield": share, "confidence": CONFIDENCE}


def check_population(sim: Simulation, data: Dataset, count: int) -> None:
    if count < 2:
        raise DataError(f"a spread needs at least 2 chips, not {count}")
    if not data.labelled:
        raise DataError("accuracy over chips needs data with labels")
    if any(key == "seed" for rule in sim.program.spec.layers for key, _ in rule.settings):
        raise SpecError("a layer rule sets the seed, so that layer would be the same on every chip")
    if not any(spec_of(sim.program, node).is_analog for node in sim.program.layers):
        raise SpecError("no layer runs on an analog array, so all chips are the same")


def evaluate_chips(
    sim: Simulation,
    data: Dataset,
    count: int,
    min_top1: float | None = None,
    batch_size: int = 16,
    advance: Callable[[int], None] | None = None,
    first_top1: float | None = None,
) -> Population:
    """The chips of the spec's `seed` and those after it. `first_top1` is the first one's, if that has run."""
    check_population(sim, data, count)
    seeds = [(sim.program.spec.seed + i) % (1 << 64) for i in range(count)]
    found = [first_top1] * (first_top1 is not None)
    found += [
        evaluate(sim.on({"seed": seed}), data, None, batch_size, advance).simulated.top1 for seed in seeds[len(found) :]
    ]
    return Population(seeds, [top1 for top1 in found if top1 is not None], min_top1)
