"""What training wins back on the built-in models: top-1 on the held-out digits, through the simulator, by seed."""

import argparse
import statistics
import warnings

import numpy as np
import torch
from torch.nn import functional

import hwsim
from benchmarks.digits import training_digits
from benchmarks.tables import print_table
from hwsim import compress
from hwsim.arith.rounding import signed_range
from hwsim.models.zoo import load_builtin, load_digits

SEEDS, STEPS, BATCH, CHIPS = range(3), 200, 32, 5
NOISY = {"cells.programming_error": 5, "cells.time": 86400, "adc.bits": 6, "reads.adc_noise": 0.5}
NARROW = {"weights.format": "int2", "inputs.format": "int3"}
# The model, the preset, its changes, and the options of training.
SETTINGS = {
    ("ResNet, int2 weights, int3 inputs", "lsq"): ("digits-resnet", "int8", NARROW, {"quantizer": "lsq"}),
    ("the same", "pact"): ("digits-resnet", "int8", NARROW, {"quantizer": "pact"}),
    ("ViT, int2 weights, int4 inputs", "lsq"): (
        "digits-vit",
        "int8",
        NARROW | {"inputs.format": "int4"},
        {"quantizer": "lsq"},
    ),
    ("ResNet on a noisy `pcm`", "vary_chip"): ("digits-resnet", "pcm", NOISY, {"vary_chip": True}),
    ("ResNet, int8, 16-bit accumulator", "accumulator_aware"): (
        "digits-resnet",
        "int8",
        {"accumulator.bits": 16},
        {"quantizer": "accumulator_aware"},
    ),
}


def train(model: compress.Trainable, seed: int, steps: int) -> None:
    images, labels = training_digits()
    optimizer, draws = torch.optim.Adam(model.parameters(), 3e-3), torch.Generator().manual_seed(seed)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        chosen = torch.randint(len(images), (BATCH,), generator=draws)
        optimizer.zero_grad()
        (functional.cross_entropy(model(images[chosen]), labels[chosen]) + model.penalty()).backward()
        optimizer.step()
        schedule.step()


def top1(model: torch.nn.Module) -> float:
    images, labels = map(torch.from_numpy, load_digits("test"))
    return float((model(images).argmax(1) == labels).float().mean())


def score(sim: hwsim.Simulation, seed: int) -> float:
    """On an analog array, the mean over chips that training never met."""
    if not sim.chip.spec.is_analog:
        return top1(sim)
    return statistics.mean(top1(sim.on({"seed": 10**9 + CHIPS * seed + chip})) for chip in range(CHIPS))


def worst_case_overflows(sim: hwsim.Simulation) -> int:
    """Each channel of each layer meets the two inputs that drive its sum furthest."""
    total, fmt = 0, sim.chip.spec.inputs.number_format
    for layer in sim.trace(load_digits("test")[0][:1]).layers:
        weights = layer.weights.values if layer.weights.ndim == 4 else layer.weights.values.T[:, :, None, None]
        extremes = np.where(np.concatenate([weights > 0, weights < 0]), fmt.high, fmt.low)
        inputs = hwsim.QTensor(fmt.encode(extremes), fmt, zero_point=layer.inputs.zero_point.item())
        bias = np.clip(layer.bias, *signed_range(sim.chip.spec.accumulator.bits))
        total += sim.chip.conv2d(inputs, weights, bias.reshape(-1, 1, 1)).overflows + int((bias != layer.bias).sum())
    return total


def overflows(title: str, sims: list[hwsim.Simulation]) -> list[str]:
    """The most of any of these, which have each run the test digits once."""
    on_digits = max(sim.report().overflows for sim in sims)
    return [title, f"{on_digits:,}", f"{max(map(worst_case_overflows, sims)):,}"]


def percents(shares: list[float]) -> str:
    return ", ".join(f"{100 * share:.1f}" for share in shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    given = parser.parse_args()
    warnings.simplefilter("ignore", hwsim.HwsimWarning)
    calibration, rows = [load_digits("calibration")[0]], []
    for (title, method), (name, preset, overrides, options) in SETTINGS.items():
        model, chip, trained = load_builtin(name), hwsim.accelerator(preset, overrides), []
        plain = hwsim.compile(model, chip, calibration)
        for seed in SEEDS:
            trainable = compress.prepare(model, chip, calibration, **options)
            train(trainable, seed, given.steps)
            trained.append(hwsim.compile(trainable))
        before = [score(plain, seed) for seed in (SEEDS if chip.spec.is_analog else SEEDS[:1])]
        after = list(map(score, trained, SEEDS))
        won_back = np.min(np.subtract(after, before) / np.subtract(top1(model), before))
        rows.append([title, f"`{method}`", percents(before), percents(after), f"{won_back:.0%}"])
        if method == "accumulator_aware":
            counts = [overflows("before training", [plain]), overflows("after training, worst seed", trained)]
    print_table(
        ["Model and hardware", "Training", "Before training", "After training", "Loss won back, worst seed"], rows
    )
    print_table(["Overflows of the 16-bit accumulator", "On the test digits", "On worst-case inputs"], counts)


if __name__ == "__main__":
    main()
