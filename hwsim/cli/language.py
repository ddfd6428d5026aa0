"""`hwsim run` for a causal language model: perplexity, and a prompt's continuation."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from rich.console import Group, RenderableType
from rich.text import Text

from hwsim.cli.terminal import progress
from hwsim.errors import ModelError
from hwsim.frontend.simulation import Simulation
from hwsim.graph.report import Report
from hwsim.graph.tables import plain_table, report_view, share
from hwsim.models.dataset import Dataset
from hwsim.models.perplexity import Perplexity, perplexity
from hwsim.models.tokenizer import Tokenizer

_NEW_TOKENS = 32


@dataclass
class Generation:
    prompt: str
    text: str
    ids: list[int]
    seconds: float


@dataclass
class Outcome:
    scores: Perplexity | None
    generation: Generation | None
    report: Report

    def to_dict(self) -> dict[str, Any]:
        generation = {"generation": self.generation and vars(self.generation)}
        return (self.scores or self.report).to_dict() | generation

    def view(self, title: str) -> RenderableType:
        parts: list[RenderableType] = [Text(title + "\n", "bold")]
        if self.scores is not None:
            parts += _scores_view(self.scores)
        if (made := self.generation) is not None:
            lines = (made.prompt + made.text).split("\n")
            shown = "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)
            parts.append(Text(f"{shown}\n\nGenerated {len(made.ids):,} tokens in {made.seconds:.2f} s\n"))
        return Group(*parts, report_view(self.report))


def run_tasks(
    sim: Simulation, float_model: torch.nn.Module | None, windows: Dataset | None, prompt: str | None, count: int | None
) -> Outcome:
    """The report is of the windows, if there are any."""
    generation = None if prompt is None else _generated(sim, prompt, count)
    if windows is None:
        return Outcome(None, generation, sim.report())
    with progress("Simulating windows", len(windows)) as advance:
        scores = perplexity(sim, windows, float_model, advance)
    return Outcome(scores, generation, scores.report)


def _generated(sim: Simulation, prompt: str, count: int | None) -> Generation:
    if not (settings := sim.program.metadata.get("tokenizer")):
        raise ModelError("--prompt needs the model's tokenizer")
    tokenizer, began = Tokenizer.from_dict(settings), time.perf_counter()
    ids = np.concatenate([tokenizer.start_ids, tokenizer.ids(prompt)])
    if count is None:
        context = sim.program.metadata["context"]
        count = _NEW_TOKENS if context is None else max(min(_NEW_TOKENS, context - len(ids)), 1)
    with progress("Generating", count) as advance:
        whole = sim.generate(ids, count, until=lambda _: advance(1))[0].numpy()
    # Decoded alone, the new tokens could lose the space before them.
    text = tokenizer.text(whole).removeprefix(tokenizer.text(ids))
    return Generation(prompt, text, whole[len(ids) :].tolist(), time.perf_counter() - began)


def _scores_view(scores: Perplexity) -> list[RenderableType]:
    table = plain_table(f"{scores.tokens:,} tokens in {scores.windows:,} windows", "perplexity", "seconds")
    for side, score in (("float", scores.float_model), ("simulated", scores.simulated)):
        if score is not None:
            table.add_row(side, _number(score.perplexity, ",.3f"), f"{score.seconds:.2f}")
    lines = [f"Output SHA-256: {scores.output_sha256}", ""]
    if scores.agreement is not None:
        lines[:0] = [
            f"KL divergence from float: {_number(scores.kl_divergence, '.4f')} nats a token",
            f"Next-token agreement with float: {share(scores.agreement)}",
        ]
    return [table, Text("\n" + "\n".join(lines))]


def _number(x: float | None, style: str) -> str:
    return "not finite" if x is None else format(x, style)
