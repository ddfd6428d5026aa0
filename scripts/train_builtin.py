"""Train the built-in models and write them, with their test and calibration digits, to models/assets/.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998; CC BY 4.0), in the
copy that scikit-learn ships. Every draw is seeded, but torch's float kernels differ between CPUs, so another
machine may reach slightly different weights.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save
from sklearn.datasets import load_digits
from torch import nn

from hwsim.io.writing import replacing
from hwsim.models.binary import BinaryNetwork, sign
from hwsim.models.zoo import ASSETS, BUILTIN, DIGITS_FILE, digit_inputs

SEED = 0
TEST_SAMPLES = 500
CALIBRATION_SAMPLES = 128
BATCH_SIZE = 64
EPOCHS = {"digits-resnet": 30, "digits-vit": 80, "digits-bnn": 200}
# The xnor-sram preset's ADC, and the range of noise that chips of that design show, in units of the sum.
ADC_STEP, ADC_LIMIT = 12, 60
NOISE = (4.0, 7.0)


def jitter(images: torch.Tensor) -> torch.Tensor:
    """Shear, stretch and shift each image a little: 1,297 digits are too few for a transformer otherwise."""
    transforms = torch.eye(2, 3) + 0.1 * (2 * torch.rand(len(images), 2, 3) - 1)
    grid = F.affine_grid(transforms, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = epochs * math.ceil(len(images) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=steps)
    model.train()
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            loss = F.cross_entropy(model(jitter(images[batch])), labels[batch], label_smoothing=0.05)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    model.eval()


def straight_through(value: torch.Tensor, surrogate: torch.Tensor) -> torch.Tensor:
    """`value`, with the gradient of `surrogate`."""
    return surrogate + (value - surrogate).detach()


class OnXnorMacro(nn.Module):
    """A binary network's training form: real weights stand behind the signs, and each sum is noisy and converted."""

    def __init__(self, network: BinaryNetwork) -> None:
        super().__init__()
        self.network = network

    def converted_sums(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        sums = F.linear(x, straight_through(sign(weight), weight))
        sums = sums + torch.empty(len(x), 1).uniform_(*NOISE) * torch.randn_like(sums)
        levels = (ADC_STEP * (sums / ADC_STEP).round()).clamp(-ADC_LIMIT, ADC_LIMIT)
        return straight_through(levels, ADC_LIMIT * torch.tanh(sums / ADC_LIMIT))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.network.thermometer_code(images)
        for layer in self.network.hidden:
            steps = self.converted_sums(x, layer.weight) / ADC_STEP + layer.bias  # Biases learn in ADC steps.
            x = straight_through(sign(steps), torch.tanh(steps / 2))
        return self.converted_sums(x, self.network.head.weight) / (2 * ADC_STEP)

    @torch.no_grad()
    def settle(self) -> None:
        """Leave signs for weights, and odd biases: sums and ADC levels are even, so no sign then sees a tie."""
        for layer in (*self.network.hidden, self.network.head):
            layer.weight.copy_(sign(layer.weight))
        for layer in self.network.hidden:
            layer.bias.copy_(2 * (layer.bias * ADC_STEP / 2).floor() + 1)


def trained(name: str, images: torch.Tensor, labels: torch.Tensor) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    """The model, and the tensors to save for it."""
    torch.manual_seed(SEED)
    model = BUILTIN[name].build()
    if not isinstance(model, BinaryNetwork):
        train(model, images, labels, EPOCHS[name])
        return model, model.state_dict()
    on_macro = OnXnorMacro(model)
    train(on_macro, images, labels, EPOCHS[name])
    on_macro.settle()
    return model, {key: tensor.to(torch.int8) for key, tensor in model.state_dict().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ASSETS, help="the folder to write to")
    parser.add_argument("--only", choices=BUILTIN, help="write this model alone, and leave the other files as they are")
    arguments = parser.parse_args()
    out = arguments.out
    out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    digits = load_digits()
    ink, classes = digits.images.astype(np.uint8), digits.target.astype(np.uint8)
    test, training = np.split(np.random.default_rng(SEED).permutation(len(ink)), [TEST_SAMPLES])
    calibration = training[:CALIBRATION_SAMPLES]
    if not arguments.only:
        with replacing(out / DIGITS_FILE) as scratch, open(scratch, "wb") as file:
            np.savez_compressed(
                file,
                test_ink=ink[test],
                test_labels=classes[test],
                calibration_ink=ink[calibration],
                calibration_labels=classes[calibration],
            )

    images, labels = torch.from_numpy(digit_inputs(ink)), torch.from_numpy(classes).long()
    for name in [arguments.only] if arguments.only else BUILTIN:
        model, tensors = trained(name, images[training], labels[training])
        with torch.no_grad():
            right = int((model(images[test]).argmax(1) == labels[test]).sum())
        with replacing(out / f"{name}.safetensors") as scratch:
            scratch.write_bytes(save(tensors))
        parameters = sum(parameter.numel() for parameter in model.parameters())
        print(f"{name}: {parameters:,} parameters, {right} of {len(test)} held-out digits right")


if __name__ == "__main__":
    main()
