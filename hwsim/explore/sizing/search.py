"""The search: each layer is probed alone, and then the least harmful cuts are taken as far as the budget allows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from hwsim.engine.analog.conversions import summed_squares
from hwsim.errors import HwsimWarning, ModelError, OperandError, SpecError, ignoring_warnings, warn
from hwsim.explore.replay import PROBE_SAMPLES, program_inputs, real_values, rerun
from hwsim.explore.sizing.samples import Batch, Judge, Scores, halves, some
from hwsim.explore.sizing.targets import Accumulators, Target, target_named
from hwsim.frontend.capture import Capture
from hwsim.frontend.simulation import Simulation
from hwsim.graph.cache import is_language_model
from hwsim.graph.executor import Event, Executor
from hwsim.models.dataset import Dataset
from hwsim.progress import Progress, silently
from hwsim.spec import Spec

# A width that leaves more than this share of a layer's output power as error is not tried.
_MOST_NOISE = 0.5
_WIDEST_ACCUMULATOR = 64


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
    metric: str
    """`top1`, or `agreement` with the baseline where the data has no labels."""
    search: Scores
    held_out: Scores
    runs: float
    """Samples simulated, as a multiple of the data's. Probes of single layers count as their share of the MACs."""
    layers: list[LayerSize]
    simulation: Simulation = field(repr=False)

    @property
    def spec(self) -> Spec:
        return self.simulation.program.spec

    @property
    def holds(self) -> bool:
        """Whether the held-out samples also stay within the budget."""
        return self.held_out.points_lost <= self.budget

    def to_dict(self) -> dict[str, Any]:
        return {
            **{key: getattr(self, key) for key in ("what", "budget", "metric", "holds", "runs")},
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


def check_budget(budget: float) -> None:
    if not 0 <= budget <= 100:
        raise OperandError(f"the budget is in points of top-1, from 0 to 100, not {budget:g}")


def size(
    sim: Simulation,
    data: Dataset,
    what: str = "accumulator",
    budget: float = 1.0,
    *,
    capture: Capture | None = None,
    batch_size: int = 16,
    progress: Progress = silently,
) -> Sizing:
    """Search on the even samples and check on the odd ones. `precision` needs the capture that `sim` was made from."""
    check_budget(budget)
    if is_language_model(sim.program):
        raise ModelError("sizing compares top-1, which a language model does not have")
    target = target_named(what)(sim, capture)
    searched, held_out = map(Judge, halves(data, batch_size, sim.uses_sample_numbers))
    baseline = _baseline(target, searched)
    with progress("Probing layers", len(target.nodes)) as advance:
        probes = _Probes(target, baseline, searched.batches[0])
        cuts: list[_Cut] = []
        for name in target.nodes:
            cuts += probes.cuts(name)
            advance(1)
    widths, sized, scores = _bisected(target, probes.starts, sorted(cuts), searched, budget, progress)
    with progress("Checking on held-out samples", 2) as advance:
        held_out.set_baseline(baseline)
        advance(1)
        checked = held_out.score(sized)
        advance(1)
    assert checked is not None
    sized.reset()
    layers = [LayerSize(name, target.given(name), *probes.bounds[name], widths[name]) for name in target.nodes]
    runs = (searched.simulated + held_out.simulated + probes.simulated) / len(data)
    return Sizing(target.name, budget, "top1" if data.labelled else "agreement", scores, checked, runs, layers, sized)


def _baseline(target: Target, judge: Judge) -> Simulation:
    """The hardware as given, after a run on the judge's samples. The caller's report is left alone."""
    sim = target.sim.using(target.sim.chip.kernels)
    judge.set_baseline(sim)
    overflowing = [x.name for x in sim.report().layers if x.overflows_by_stage.get("accumulator")]
    if isinstance(target, Accumulators) and overflowing:
        warn(f"the accumulator of {overflowing[0]} already overflows, so the baseline has {_WIDEST_ACCUMULATOR} bits")
        sim = target.simulation(dict.fromkeys(target.nodes, _WIDEST_ACCUMULATOR))
        judge.set_baseline(sim)
    return sim


class _Probes:
    """Each layer alone at ever narrower widths, on the inputs that the baseline gives it for a few samples."""

    def __init__(self, target: Target, baseline: Simulation, batch: Batch) -> None:
        self.target, report = target, baseline.report()
        self._events: dict[str, list[Event]] = {name: [] for name in target.nodes}
        self._shares = {layer.name: layer.macs / report.macs for layer in report.layers}
        inputs = program_inputs(baseline.program, some(batch.inputs, slice(PROBE_SAMPLES)))
        Executor(baseline.program, baseline.chip.backend).run(inputs, batch.first_sample, self._keep)
        self.simulated: float = min(batch.size, PROBE_SAMPLES)
        self.bounds = {x.name: target.bounds(x, self._events[x.name]) for x in report.layers if x.name in target.nodes}
        self.starts = {name: target.start(name, observed) for name, (_, observed) in self.bounds.items()}

    def _keep(self, event: Event) -> None:
        if event.node.name in self._events:
            self._events[event.node.name].append(event)

    def cuts(self, name: str) -> Iterator[_Cut]:
        target, events, worst = self.target, self._events.pop(name), 0.0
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
                self.simulated += event.samples * self._shares[name]
            if not noise <= _MOST_NOISE * signal:
                return
            worst = max(worst, noise and noise / signal)
            yield _Cut(worst / target.stake(name), depth, name, bits)


def _bisected(
    target: Target, starts: dict[str, int], cuts: Sequence[_Cut], judge: Judge, budget: float, progress: Progress
) -> tuple[dict[str, int], Simulation, Scores]:
    """Takes as many of the cuts, least harmful first, as the budget allows."""

    def trial(count: int, most_lost: int | None) -> tuple[dict[str, int], Simulation, Scores] | None:
        widths = starts | {cut.name: cut.bits for cut in cuts[:count]}
        with ignoring_warnings(HwsimWarning):  # Most trials are of hardware that nobody will build.
            sim = target.simulation(widths)
        scores = judge.score(sim, most_lost)
        return None if scores is None else (widths, sim, scores)

    allowed, best = math.floor(round(budget * judge.samples / 100, 9)), None
    passed, failed = 0, len(cuts) + 1
    with progress("Searching", len(cuts).bit_length()) as advance:
        while failed - passed > 1:
            middle = (passed + failed) // 2
            if found := trial(middle, allowed):
                passed, best = middle, found
            else:
                failed = middle
            advance(1)
    best = best or trial(0, None)
    assert best is not None
    return best
