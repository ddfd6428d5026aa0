"""The digits that the built-in models were trained on. The package holds only the test and calibration ones."""

import numpy as np
import torch
from sklearn.datasets import load_digits as all_digits

from hwsim.models.zoo import digit_inputs, load_digits


def training_digits() -> tuple[torch.Tensor, torch.Tensor]:
    digits, held_out = all_digits(), {image.tobytes() for image in load_digits("test")[0]}
    images = digit_inputs(digits.images.astype(np.uint8))
    is_kept = np.array([image.tobytes() not in held_out for image in images])
    assert is_kept.sum() == len(images) - len(held_out)
    return torch.from_numpy(images[is_kept]), torch.from_numpy(digits.target[is_kept])
