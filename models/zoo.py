"""The built-in models and their digits, which scripts/train_builtin.py writes to assets/."""

from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from hwsim.errors import ModelError, suggest

if TYPE_CHECKING:
    from torch import nn

ASSETS = Path(__file__).parent / "assets"
DIGITS_FILE = "digits.npz"
DIGIT_SHAPE = (1, 8, 8)
DIGIT_NAMES = tuple("0123456789")
# A pixel counts the inked dots in a 4×4 block of the scanned form.
FULL_INK = 16


@dataclass(frozen=True)
class Builtin:
    """The architecture is given by name, so that the list and the digits need no torch."""

    description: str
    architecture: str
    settings: dict[str, Any]

    def build(self) -> "nn.Module":
        """The model, untrained."""
        module: nn.Module = resolve_name(f"hwsim.models.{self.architecture}")(**self.settings, num_classes=10)
        return module


BUILTIN: dict[str, Builtin] = {
    "digits-resnet": Builtin(
        "a three-stage ResNet for 8×8 handwritten digits",
        "resnet:ResNet",
        {"depths": (1, 1, 1), "widths": (16, 32, 64), "in_channels": 1, "stem_kernel": 3, "stem_stride": 1},
    ),
    "digits-vit": Builtin(
        "a three-block vision transformer for 8×8 handwritten digits",
        "vit:VisionTransformer",
        {"image_size": 8, "patch_size": 2, "in_channels": 1, "width": 48, "depth": 3, "heads": 3, "mlp_width": 96},
    ),
    "digits-bnn": Builtin(
        "a binary network of three 256-input layers for 8×8 handwritten digits",
        "binary:BinaryNetwork",
        {"pixels": 64, "thresholds": tuple(ink / FULL_INK for ink in (2.5, 5.5, 8.5, 12.5)), "depth": 2},
    ),
}


def load_builtin(name: str) -> "nn.Module":
    """A trained built-in model in eval mode."""
    from safetensors.torch import load_file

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
