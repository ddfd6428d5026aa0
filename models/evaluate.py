"""Running a task on a simulation, beside its float model."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from rich import console
from rich.text import Text

from hwsim.frontend.simulation import Simulation
from hwsim.graph.report import Report, report_view
from hwsim.graph.tables import as_html, plain_table, share
from hwsim.io.spool import Spool
from hwsim.models.dataset import Group
from hwsim.models.intervals import Interval
from hwsim.models.metrics import Metric, about
from hwsim.models.outputs import Outputs
from hwsim.models.scoring import Digest, Reference, Score, Scorer, TokenAgreement, finite
from hwsim.models.task import SQNR_SAMPLES, Expected, NextToken, Task, task_for

if TYPE_CHECKING:
    from torch.nn import Module

Advance = Callable[[int], None]
SQNR_BYTES = 256 << 20
"""Where SQNR is not the metric, a reference's outputs are kept for it only up to this size."""


@dataclass
class Evaluation:
    samples: int
    float_model: Score | None
    simulated: Score
    agreement: float | None
    """The share of samples with float's class, or of a language model's positions with its likeliest token."""
    output_sha256: str
    """The hash of the simulated logits, or generated tokens, as little-endian float32, sample after sample."""
    report: Report
    sqnr_db: float | None = None
    """The SQNR of the model's outputs against float's, over the first `sqnr_samples`."""
    r2: float | None = None
    """Their R² against float's, for data without labels."""
    no_agreement: str | None = None
    """Why `agreement` is withheld."""
    sqnr_samples: int = 0
    has_labels: bool = True
    """Otherwise the score is against the float model's outputs."""
    tokens: int | None = None
    """The tokens that a language model predicted: all but the first of each window."""
    kl_divergence: float | None = None
    """KL(float ‖ simulated), in nats a token."""

    @property
    def metric(self) -> Metric:
        return self.simulated.metric

    @property
    def difference(self) -> tuple[float, Interval | None] | None:
        """The simulated score minus float's, with its paired interval."""
        mine, theirs = self.simulated.estimate, self.float_model.estimate if self.float_model else None
        if mine is None or theirs is None or finite(mine.value - theirs.value) is None:
            return None
        return mine.value - theirs.value, mine.interval_of_difference(theirs)

    def to_dict(self) -> dict[str, Any]:
        gap, language = self.difference, () if self.tokens is None else ("tokens", "kl_divergence")
        figures = ("agreement", "sqnr_db", "sqnr_samples", "r2", *language, "output_sha256")
        return {
            "samples": self.samples,
            **about(self.metric),
            "against": "labels" if self.has_labels else "float",
            "float": self.float_model and self.float_model.to_dict(),
            "simulated": self.simulated.to_dict(),
            "difference": gap and {"score": gap[0], "interval": gap[1] and list(gap[1])},
            **{key: getattr(self, key) for key in figures},
        } | {key: value for key, value in self.report.to_dict().items() if key != "samples"}

    def view(self) -> console.Group:
        metric = self.metric
        counted = f"{self.samples:,} samples"
        counted = counted if self.tokens is None else f"{self.tokens:,} tokens in {self.samples:,} windows"
        title = metric.title + " against float" * (not self.has_labels and metric.name != "agreement")
        scores = plain_table(counted, title, "95% interval", "seconds")
        for side, x in (("float", self.float_model), ("simulated", self.simulated)):
            if x is not None:
                shown = "not finite" if x.estimate and x.score is None else metric.shown(x.score)
                scores.add_row(side, shown, metric.shown_interval(x.interval), f"{x.seconds:.2f}")
        if self.has_labels and (gap := self.difference):
            scores.add_row("difference", metric.shown(gap[0], "+"), metric.shown_interval(gap[1], "+"))
        lines = [*self._against_float(), f"Output SHA-256: {self.output_sha256}", ""]
        return console.Group(scores, Text("\n" + "\n".join(lines)), report_view(self.report))

    def _against_float(self) -> Iterator[str]:
        if self.agreement is not None and self.tokens is not None:
            divergence = "not finite" if self.kl_divergence is None else f"{self.kl_divergence:.4f}"
            yield f"KL divergence from float: {divergence} nats a token"
            yield f"Next-token agreement with float: {share(self.agreement)}"
        elif self.agreement is not None:
            yield f"Agreement with float: {share(self.agreement)}"
        elif self.no_agreement is not None and not self.has_labels:
            yield f"No agreement is given, since {self.no_agreement}."
        if self.sqnr_db is not None:
            r2 = "" if self.r2 is None else f", R² {share(self.r2)}"
            part = f", on {self.sqnr_samples:,} of the samples" * (self.sqnr_samples < self.samples)
            yield f"Outputs against float: SQNR {self.sqnr_db:.1f} dB{r2}{part}"

    def _repr_html_(self) -> str:
        return as_html(self.view())


class Evaluator(Scorer):
    """A scorer that also hashes the outputs, and ends in an `Evaluation`."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.next_tokens, self._digest, self._tokens = TokenAgreement(), Digest(), 0

    def add(
        self,
        numbers: Sequence[int],
        targets: Any,
        outputs: Outputs,
        seconds: float,
        expected: Sequence[Expected] | None = None,
    ) -> None:
        super().add(numbers, targets, outputs, seconds, expected)
        self._digest.add(numbers, outputs.logits)
        if isinstance(self.task, NextToken):
            self._tokens += outputs.logits[:, 1:, 0].size

    def evaluation(self, report: Report, exact: Reference | None) -> Evaluation:
        task, compared = self.task, self.next_tokens
        agreement, why_not = (None, None) if exact is None else self.agreement(exact)
        return Evaluation(
            samples=len(task.data),
            float_model=exact.score if exact else None,
            simulated=self.score(exact),
            agreement=compared.agreed / compared.positions if compared.positions else agreement,
            output_sha256=self._digest.sha256.hexdigest(),
            report=report,
            sqnr_db=self.sqnr_db,
            r2=None if task.metric.takes_labels else self.r2,
            no_agreement=why_not,
            sqnr_samples=len(self.powers),
            has_labels=task.has_targets,
            tokens=self._tokens or None,
            kl_divergence=finite(compared.divergence / compared.positions) if compared.positions else None,
        )


def scorable(model: "Module") -> "Module":
    """A fake-quantizer whose observer is still on would move its scale as the float model is scored."""
    from hwsim.frontend.importers.ao import from_torch_ao
    from hwsim.frontend.importers.ao.fake import is_fake_quantizer

    return from_torch_ao(model) if any(map(is_fake_quantizer, model.modules())) else model


def timed(run: Callable[..., Outputs], *arguments: Any) -> tuple[Outputs, float]:
    began = time.perf_counter()
    return run(*arguments), time.perf_counter() - began


def groups_for(sim: Simulation, task: Task, batch_size: int) -> Iterator[Group]:
    # A call numbers its samples in a row, so they may be regrouped only where the numbers key nothing.
    return task.groups(batch_size, in_order=sim.uses_sample_numbers)


def kept_results(
    task: Task, groups: Iterable[Group], run: Callable[[Group], Outputs], advance: Advance | None = None
) -> Reference:
    """Run a reference once, and keep what later simulations need of it."""
    scorer, kept = Scorer(task), Spool[Expected]()
    for group in groups:
        expected = scorer.add_reference(group.numbers, task.targets(group), *timed(run, group))
        for number, one in zip(group.numbers, expected, strict=True):
            has_room = not task.metric.takes_labels or kept.nbytes < SQNR_BYTES
            kept.put(number, one if has_room else one._replace(compared=()))
        if advance is not None:
            advance(len(group.numbers))
    return scorer.as_reference(kept)


def float_results(
    model: "Module", sim: Simulation, data: Any, batch_size: int = 16, advance: Advance | None = None
) -> Reference:
    """`sim` is any simulation of the model, and says how it is called. `data` may be a `Task`."""
    task = task_for(sim.program, data)
    return kept_results(task, task.groups(batch_size), partial(task.in_float, model, sim), advance)


def evaluate(
    sim: Simulation,
    data: Any,
    float_model: "Module | Reference | None" = None,
    batch_size: int = 16,
    advance: Advance | None = None,
    metric: Any = None,
) -> Evaluation:
    """Score a simulation on a data set, a DataLoader or a `Task`. `advance` hears of each batch.

    With a float model, each layer's SQNR is measured too, on one batch.
    """
    task = task_for(sim.program, data, metric)
    return task.attempt(lambda task: _evaluate(sim, task, float_model, batch_size, advance))


def _evaluate(
    sim: Simulation, task: Task, float_model: "Module | Reference | None", batch_size: int, advance: Advance | None
) -> Evaluation:
    sim.reset()
    exact, model = (float_model, None) if isinstance(float_model, Reference) else (None, float_model)
    if model is not None and sim.twin is not None:
        # Not --batch-size, so that the figure is the same for all.
        sim.sqnr(**task.probe(sim, next(task.groups(SQNR_SAMPLES)).inputs))
    simulated, in_float = Evaluator(task), Scorer(task)

    def add(group: Group) -> None:
        numbers, targets, floats = group.numbers, task.targets(group), None
        if model is None:
            expected = exact.expected(numbers) if exact else None
        else:
            floats, seconds = timed(task.in_float, model, sim, group)
            expected = in_float.add_reference(numbers, targets, floats, seconds)
        outputs, seconds = timed(task.simulate, sim, group, expected)
        simulated.add(numbers, targets, outputs, seconds, expected)
        if floats is not None and isinstance(task, NextToken):
            simulated.next_tokens.add(outputs, floats)

    for group in groups_for(sim, task, batch_size):
        add(group)  # Its outputs, which may be large, go before the next ones come.
        if advance is not None:
            advance(len(group.numbers))
    return simulated.evaluation(sim.report(), exact if model is None else in_float.as_reference())
