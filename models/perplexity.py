"""A language model's perplexity on windows of a text."""

from typing import TYPE_CHECKING

from hwsim.frontend.simulation import Simulation
from hwsim.models.dataset import Dataset
from hwsim.models.evaluate import Advance, Evaluation, evaluate
from hwsim.models.metrics import METRICS
from hwsim.models.task import NextToken

if TYPE_CHECKING:
    from torch.nn import Module


def perplexity(
    sim: Simulation, windows: Dataset, float_model: "Module | None" = None, advance: Advance | None = None
) -> Evaluation:
    """It takes any program that gives logits for each token, whether or not transformers made its model."""
    return evaluate(sim, NextToken(windows, METRICS["perplexity"]), float_model, advance=advance)
