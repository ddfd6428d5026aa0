"""Finding the narrowest width for each layer that keeps a model's accuracy.

Each layer is probed alone, and then the least harmful cuts are taken as far as the budget allows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from hwsim.datapaths.result import summed_squares
from hwsim.errors import (
    DataError,
    HwsimError,
    HwsimWarning,
    OperandError,
    SpecError,
    ignoring_warnings,
    warn,
)
from hwsim.explore.error_sources import PROBE_SAMPLES, program_inputs, real_values, rerun
from hwsim.explore.sizing.samples import Judge, Scores, halves, some
from hwsim.explore.sizing.targets import Accumulators, SizingTarget, target_named
from hwsim.frontend.capture import Capture
from hwsim.frontend.simulation import Simulation
from hwsim.graph.control import with_stand_ins
from hwsim.graph.executor import Event, Executor
from hwsim.models.dataset import Group
from hwsim.models.metrics import Metric, about
from hwsim.models.task import Task, task_for
from hwsim.progress import Progress, silently
from hwsim.spec import Spec

# A width that leaves more than this share of a layer's output power as error is not tried.
_MOST_NOISE = 0.5
_WIDEST_ACCUMULATOR = 64
# The check tries the search's widths with so many more bits in each layer, in this order.
_MARGINS = (2, 1, 0)


class OverBudgetError(HwsimError):
    """No widths stay within the budget on the held-out samples."""


@dataclass(frozen=True)
class LayerSize:
    """Widths in bits. `given` is the spec's."""

    name: str
    given: int
    proven: int | None
    observed: int | None
    chosen: int


@dataclass(frozen=True)
class Sizing:
    what: str
    budget: float
    scored_by: Metric
    search: Scores
    held_out: Scores
    runs: float
    """Samples simulated, as a multiple of the data's. Probes of single layers count as their share of the MACs."""
    layers: list[LayerSize]
    simulation: Simulation = field(repr=False)
    margin: int | None = 0
    """Bits that the check added to the search's widths. None if only the safe widths held: proven, or else given."""

    @property
    def metric(self) -> str:
        return self.scored_by.name

    @property
    def spec(self) -> Spec:
        return self.simulation.program.spec

    @property
    def verdict(self) -> str:
        within = (
            f"The held-out samples are within the {self.budget:g}{'-point' if self.scored_by.is_share else '%'} budget"
        )
        if self.margin is None:
            return f"{within} only at the widths that lose nothing. More samples may allow narrower ones."
        more = f", with up to {self.margin} more bit{'s' * (self.margin > 1)} a layer than the search found"
        return f"{within}{more * (self.margin > 0)}."

    @property
    def holds(self) -> bool:
        """Whether the held-out samples stay within the budget. `size` returns no other result."""
        return self.held_out.points_lost <= self.budget

    def to_dict(self) -> dict[str, Any]:
        return {
            **{key: getattr(self, key) for key in ("what", "budget", "holds", "margin", "runs")},
            **about(self.scored_by),
            "search": asdict(self.search),
            "held_out": asdict(self.held_out),
            "layers": [asdict(layer) for layer in self.layers],
            "spec": self.spec.to_dict(),
        }


class _Cut(NamedTuple):
    """Takes a layer down to `bits`. Cuts sort by harm, and then by how far down their layer they lie."""

    harm: float
    depth: int
    name: str
    bits: int


class _Trial(NamedTuple):
    widths: dict[str, int]
    sim: Simulation
    scores: Scores


def check_budget(budget: float) -> None:
    if not 0 <= budget <= 100:
        raise OperandError(f"the budget is in percentage points, from 0 to 100, not {budget:g}")


def size(
    sim: Simulation,
    data: Any,
    what: str = "accumulator",
    budget: float = 1.0,
    *,
    metric: Any = None,
    capture: Capture | None = None,
    batch_size: int = 16,
    progress: Progress = silently,
) -> Sizing:
    """Search on the even samples and check on the odd ones. Without a usual metric for the task, it is r2.

    `capture` is the one that `sim` was compiled from, unless given.
    """
    check_budget(budget)
    task = task_for(sim.program, data, metric, for_values="r2")
    if task.metric.name == "sqnr_db":
        raise OperandError("SQNR has no points to lose; size by the metric r2, where 1 point is an error 20 dB down")
    target = target_named(what)(sim, capture or sim.capture)
    return task.attempt(lambda task: _size(target, task, budget, batch_size, progress))


def _size(target: SizingTarget, task: Task, budget: float, batch_size: int, progress: Progress) -> Sizing:
    searched, held_out = (Judge(task, half) for half in halves(task, batch_size, target.sim.uses_sample_numbers))
    baseline, given = _baseline(target, searched, held_out)
    classes = {chosen for half in (searched, held_out) for chosen in (half.baseline.classes.chosen or {}).values()}
    if task.metric.counts_samples and len(classes) == 1:
        raise DataError(
            "the baseline gives every sample the same class, so a constant output would pass; "
            "use samples of several classes, or the metric r2"
        )
    with progress("Probing layers", len(target.nodes)) as advance:
        probes = _Probes(target, baseline, task, searched.batches[0])
        cuts: list[_Cut] = []
        for name in target.nodes:
            cuts += probes.cuts(name)
            advance(1)
    found = _bisected(target, probes.starts, sorted(cuts), searched, budget, progress)
    proven = {name: bits for name, (bits, _) in probes.bounds.items() if bits and isinstance(target, Accumulators)}
    margin, found, checked = _checked(target, found, given | proven, searched, held_out, budget, progress)
    found.sim.reset()
    layers = [LayerSize(name, target.given(name), *probes.bounds[name], found.widths[name]) for name in target.nodes]
    runs = (searched.simulated + held_out.simulated + probes.simulated) / len(task.data)
    return Sizing(target.name, budget, task.metric, found.scores, checked, runs, layers, found.sim, margin)


def _baseline(target: SizingTarget, searched: Judge, held_out: Judge) -> tuple[Simulation, dict[str, int]]:
    """Run the hardware as given, and return it with its widths. Its report covers only the searched samples."""

    def judged(sim: Simulation) -> list[Simulation]:
        copies = [sim.using(sim.chip.kernels) for _ in range(2)]
        searched.set_baseline(copies[0])
        held_out.set_baseline(copies[1])
        return copies

    runs = judged(target.sim)
    overflowing = [x.name for run in runs for x in run.report().layers if x.overflows_by_stage.get("accumulator")]
    if isinstance(target, Accumulators) and overflowing:
        warn(f"the accumulator of {overflowing[0]} already overflows, so the baseline has {_WIDEST_ACCUMULATOR} bits")
        widths = dict.fromkeys(target.nodes, _WIDEST_ACCUMULATOR)
        return judged(target.simulation(widths))[0], widths
    return runs[0], {name: target.given(name) for name in target.nodes}


class _Probes:
    """Runs each layer alone at ever narrower widths, on the inputs that the baseline gives it for a few samples."""

    def __init__(self, target: SizingTarget, baseline: Simulation, task: Task, batch: Group) -> None:
        self.target, report = target, baseline.report()
        self._events: dict[str, list[Event]] = {layer.name: [] for layer in report.layers}
        self._shares = {layer.name: layer.macs / report.macs for layer in report.layers}
        inputs = program_inputs(baseline, task, some(batch.inputs, slice(PROBE_SAMPLES)))
        Executor(with_stand_ins(baseline.program), baseline.chip.backend).run(inputs, batch.numbers[0], self._keep)
        self.simulated: float = min(len(batch.numbers), PROBE_SAMPLES)
        reports = {layer.name: layer for layer in report.layers}
        self._events = {name: [x for use in uses for x in self._events[use]] for name, uses in target.uses.items()}
        self.bounds = {
            name: target.bounds_of_uses([reports[use] for use in uses], self._events[name])
            for name, uses in target.uses.items()
        }
        self.starts = {name: target.start(name, *bounds) for name, bounds in self.bounds.items()}
        self._idle = {
            name
            for name, uses in target.uses.items()
            if not any(reports[use].macs or reports[use].observed_bits for use in uses)
        }

    def _keep(self, event: Event) -> None:
        if event.node.name in self._events:
            self._events[event.node.name].append(event)

    def cuts(self, name: str) -> Iterator[_Cut]:
        target, events, worst = self.target, self._events.pop(name), 0.0
        if name in self._idle:  # No token went to this expert, so no score could show the harm of a cut.
            return
        outputs = [real_values(event.output) for event in events]
        signal = sum(map(summed_squares, outputs))
        for depth, bits in enumerate(range(self.starts[name] - 1, target.least - 1, -1)):
            noise = 0.0
            for event, expected in zip(events, outputs, strict=True):
                try:
                    spec, b, layer = target.narrowed(event, bits)
                except SpecError:  # The rest of the datapath rules this width out.
                    return
                noise += summed_squares(real_values(rerun(event, spec, event.args[0], b, layer)[1]) - expected)
                self.simulated += event.samples * self._shares[event.node.name]
            if not noise <= _MOST_NOISE * signal:
                return
            worst = max(worst, noise and noise / signal)
            yield _Cut(worst / target.stake(name), depth, name, bits)


def _quietly(target: SizingTarget, widths: dict[str, int]) -> Simulation:
    with ignoring_warnings(HwsimWarning):  # Most trials are of hardware that nobody will build.
        return target.simulation(widths)


def _bisected(
    target: SizingTarget, starts: dict[str, int], cuts: Sequence[_Cut], judge: Judge, budget: float, progress: Progress
) -> _Trial:
    """Takes as many of the cuts, least harmful first, as the budget allows."""
    best, passed, failed = None, 0, len(cuts) + 1
    with progress("Searching", len(cuts).bit_length()) as advance:
        while failed - passed > 1:
            middle = (passed + failed) // 2
            widths = starts | {cut.name: cut.bits for cut in cuts[:middle]}
            if scores := judge.passing_score(sim := _quietly(target, widths), budget):
                passed, best = middle, _Trial(widths, sim, scores)
            else:
                failed = middle
            advance(1)
    return best or _Trial(starts, sim := _quietly(target, starts), judge.score(sim))


def _checked(
    target: SizingTarget,
    found: _Trial,
    safe: dict[str, int],
    searched: Judge,
    held_out: Judge,
    budget: float,
    progress: Progress,
) -> tuple[int | None, _Trial, Scores]:
    """The narrowest margin that holds, with its trial on the searched samples and its held-out scores.

    The candidates are fixed before the check, which goes from the widest down and stops at the first failure. In such a
    fixed-sequence test, widths that are too narrow pass no more often than if they alone were checked.
    """
    held: list[tuple[int | None, dict[str, int], Simulation, Scores]] = []

    def holds(margin: int | None, widths: dict[str, int]) -> bool:
        if held and held[-1][1] == widths:
            sim, scores = held[-1][2:]
        else:
            scores = held_out.score(sim := found.sim if widths == found.widths else _quietly(target, widths))
        if is_within := scores.points_lost <= budget:
            held.append((margin, widths, sim, scores))
        return is_within

    def passing() -> tuple[int | None, _Trial, Scores] | None:
        while held:
            margin, widths, sim, checked = held.pop()
            scores = found.scores if widths == found.widths else searched.score(sim)
            if scores.points_lost <= budget:
                return margin, _Trial(widths, sim, scores), checked
        return None

    with progress("Checking on held-out samples", len(_MARGINS)) as advance:
        for margin in _MARGINS:
            if not holds(margin, {name: min(x + margin, max(safe[name], x)) for name, x in found.widths.items()}):
                break
            advance(1)
    if result := passing() or (holds(None, safe) and passing()):
        return result
    raise OverBudgetError(f"even the widest {target.name} widths lose more than the budget of {budget:g} points")
