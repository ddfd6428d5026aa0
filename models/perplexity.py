"""A language model's predictions of a text: a simulation beside its float model, a window at a time."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hwsim.errors import DataError
from hwsim.frontend.calls import to_torch
from hwsim.frontend.generation import checked_ids
from hwsim.frontend.isolation import alone
from hwsim.frontend.modules import in_eval_mode
from hwsim.frontend.simulation import Simulation
from hwsim.graph.cache import has_cache
from hwsim.graph.report import Report
from hwsim.models.dataset import Dataset

SQNR_TOKENS = 64
# Logarithms are taken in float64, of so many positions at once.
_ROWS = 32


@dataclass
class PerplexityScore:
    """`perplexity` is None if the logits hold a NaN or an infinity."""

    perplexity: float | None
    seconds: float


@dataclass
class Perplexity:
    windows: int
    tokens: int
    """The tokens that were predicted: all but the first of each window."""
    float_model: PerplexityScore | None
    simulated: PerplexityScore
    kl_divergence: float | None
    """KL(float ‖ simulated), in nats a token."""
    agreement: float | None
    """The share of positions at which both find the same token the likeliest."""
    output_sha256: str
    report: Report

    def to_dict(self) -> dict[str, Any]:
        return {
            "samples": self.windows,
            "tokens": self.tokens,
            "float": self.float_model and vars(self.float_model),
            "simulated": vars(self.simulated),
            "kl_divergence": self.kl_divergence,
            "agreement": self.agreement,
            "output_sha256": self.output_sha256,
        } | {key: value for key, value in self.report.to_dict().items() if key != "samples"}


def log_probabilities(logits: Tensor) -> Iterator[Tensor]:
    """Yield the log-probabilities of a few positions at a time."""
    return (part.double().log_softmax(-1) for part in logits.split(_ROWS))


def log_likelihood(logits: Tensor, targets: Tensor) -> float:
    pairs = zip(log_probabilities(logits), targets.split(_ROWS), strict=True)
    return sum(float(logs.gather(-1, wanted[:, None]).sum()) for logs, wanted in pairs)


def _divergence(exact: Tensor, simulated: Tensor) -> float:
    pairs = zip(log_probabilities(exact), log_probabilities(simulated), strict=True)
    return sum(float((p.exp() * (p - q))[p > -math.inf].sum()) for p, q in pairs)


@dataclass
class _Side:
    """The running score of the float model or the simulation."""

    logits_of: Callable[[Tensor, int], Tensor]
    seconds: float = 0.0
    loss: float = 0.0

    def run(self, ids: Tensor, number: int) -> Tensor:
        began = time.perf_counter()
        with torch.no_grad():
            logits = self.logits_of(ids, number)[0].float()
        self.seconds += time.perf_counter() - began
        self.loss -= log_likelihood(logits[:-1], ids[0, 1:])
        return logits

    def score(self, tokens: int) -> PerplexityScore:
        return PerplexityScore(
            _finite(float(torch.tensor(self.loss / tokens, dtype=torch.float64).exp())), self.seconds
        )


def _finite(x: float) -> float | None:
    return x if math.isfinite(x) else None


def _float_logits(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    with alone(), in_eval_mode(model):
        logits: torch.Tensor = model(ids.to(next(model.parameters()).device), use_cache=False).logits
    return logits.cpu()


def _ids(windows: Dataset) -> Iterator[Tensor]:
    for inputs, _ in windows.batches(1):
        ids = to_torch(checked_ids(inputs["input_ids"] if isinstance(inputs, dict) else inputs))
        if ids.shape[1] < 2:
            raise DataError("a window needs at least 2 tokens, since its first is not predicted")
        yield ids


def float_score(
    model: torch.nn.Module, windows: Dataset, advance: Callable[[int], None] | None = None
) -> PerplexityScore:
    """The perplexity of the float model alone."""
    exact, tokens = _Side(lambda ids, _: _float_logits(model, ids)), 0
    for number, ids in enumerate(_ids(windows)):
        exact.run(ids, number)
        tokens += ids.shape[1] - 1
        if advance is not None:
            advance(1)
    return exact.score(tokens)


def perplexity(
    sim: Simulation,
    windows: Dataset,
    float_model: torch.nn.Module | None = None,
    advance: Callable[[int], None] | None = None,
) -> Perplexity:
    """With a float model, SQNR is measured too, on the first tokens. `advance` hears of each finished window."""
    sim.reset()
    simulated = _Side(lambda ids, number: sim.logits(ids, first_sample=number))
    exact = None if float_model is None else _Side(lambda ids, _: _float_logits(float_model, ids))
    digest, tokens, agreed, divergence = hashlib.sha256(), 0, 0, 0.0
    for number, ids in enumerate(_ids(windows)):
        if number == 0 and exact is not None and has_cache(sim.program):
            sim.sqnr(ids[:, :SQNR_TOKENS])
        logits = simulated.run(ids, number)
        digest.update(logits.numpy().astype("<f4", copy=False).data)
        tokens += ids.shape[1] - 1
        if exact is not None:
            expected, found = exact.run(ids, number)[:-1], logits[:-1]
            divergence += _divergence(expected, found)
            agreed += int(((expected.argmax(-1) == found.argmax(-1)) & ~found.isnan().any(-1)).sum())
            del expected, found
        del logits  # They may take hundreds of megabytes.
        if advance is not None:
            advance(1)
    return Perplexity(
        len(windows),
        tokens,
        None if exact is None else exact.score(tokens),
        simulated.score(tokens),
        None if exact is None else _finite(divergence / tokens),
        None if exact is None else agreed / tokens,
        digest.hexdigest(),
        sim.report(),
    )
