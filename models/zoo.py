"""The built-in models and their digits, which scripts/train_builtin.py writes to assets/."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import nn

from hwsim.errors import ModelError, suggest
from hwsim.models.resnet import ResNet
from hwsim.models.vit import VisionTransformer

ASSETS = Path(__file__).parent / "assets"
DIGITS_FILE = "digits.npz"
DIGIT_SHAPE = (1, 8, 8)
DIGIT_NAMES = tuple("0123456789")
# A pixel counts the inked dots in a 4×4 block of the scanned form.
FULL_INK = 16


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


@dataclass(frozen=True)
class Builtin:
    """`build` makes the architecture, untrained."""

    description: str
    build: Callable[[], nn.Module]


BUILTIN: dict[str, Builtin] = {
    "digits-resnet": Builtin(
        "a three-stage ResNet for 8×8 handwritten digits",
        partial(ResNet, (1, 1, 1), (16, 32, 64), in_channels=1, num_classes=10, stem_kernel=3, stem_stride=1),
    ),
    "digits-vit": Builtin(
        "a three-block vision transformer for 8×8 handwritten digits",
        partial(
            VisionTransformer,
            image_size=8,
            patch_size=2,
            in_channels=1,
            width=48,
            depth=3,
            heads=3,
            mlp_width=96,
            num_classes=10,
        ),
    ),
    "digits-bnn": Builtin(
        "a binary network of three 256-input layers for 8×8 handwritten digits",
        partial(
            BinaryNetwork,
            pixels=64,
            thresholds=tuple(ink / FULL_INK for ink in (2.5, 5.5, 8.5, 12.5)),
            depth=2,
            num_classes=10,
        ),
    ),
}


def load_builtin(name: str) -> nn.Module:
    """A trained built-in model in eval mode."""
    if name not in BUILTIN:
        raise ModelError(f"no built-in model is called '{name}'; {suggest(name, BUILTIN)}")
    module = BUILTIN[name].build()
    module.load_state_dict(load_file(ASSETS / f"{name}.safetensors"))
    return module.eval()


def digit_inputs(ink: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Ink counts as the models take them: (N, 1, 8, 8), from 0 to 1."""
    return (ink / FULL_INK).astype(np.float32).reshape(-1, *DIGIT_SHAPE)


def load_digits(split: Literal["test", "calibration"]) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Inputs and labels. The calibration digits were trained on; the test digits were not."""
    with np.load(ASSETS / DIGITS_FILE) as archive:
        return digit_inputs(archive[f"{split}_ink"]), archive[f"{split}_labels"].astype(np.int64)
