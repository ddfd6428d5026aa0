"""A network whose weights and activations are single bits."""

import torch
from torch import nn


def sign(x: torch.Tensor) -> torch.Tensor:
    """The sign of x, which unlike torch.sign is never 0."""
    return torch.where(x >= 0, 1.0, -1.0)


class BinaryNetwork(nn.Module):
    """A binary perceptron (Courbariaux et al., 2016) whose every layer multiplies ±1 inputs by ±1 weights.

    Each pixel becomes one input for each of `thresholds`, and the hidden layers are as wide as that code.
    A hidden layer's bias is all that a BatchNorm ahead of a sign amounts to. The weights are signs once trained.
    """

    thresholds: torch.Tensor

    def __init__(self, pixels: int, thresholds: tuple[float, ...], depth: int, num_classes: int) -> None:
        super().__init__()
        width = pixels * len(thresholds)
        self.register_buffer("thresholds", torch.tensor(thresholds), persistent=False)
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.head = nn.Linear(width, num_classes, bias=False)

    def thermometer_code(self, images: torch.Tensor) -> torch.Tensor:
        return sign(images.flatten(1).unsqueeze(2) - self.thresholds).flatten(1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.thermometer_code(images)
        for layer in self.hidden:
            x = sign(layer(x))
        logits: torch.Tensor = self.head(x)
        return logits
