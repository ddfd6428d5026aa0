"""The built-in models pruned to N:M patterns and fine-tuned, and what sparse arrays save on them."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import hwsim
from benchmarks.digits import training_digits
from benchmarks.tables import print_table
from hwsim.compress.pruning import GradualPruner, prune
from hwsim.graph.report import Report
from hwsim.models.zoo import load_builtin, load_digits
from scripts.train_builtin import BATCH_SIZE, jitter

MODELS, SEEDS, EPOCHS, LEARNING_RATE = ("digits-resnet", "digits-vit"), (0, 1, 2), 8, 2e-3
CALIBRATION = [torch.from_numpy(load_digits("calibration")[0])]
IMAGES, LABELS = map(torch.from_numpy, load_digits("test"))


def fine_tuned(name: str, chip: hwsim.Accelerator, seed: int, is_gradual: bool) -> nn.Module:
    torch.manual_seed(seed)
    model, (images, labels) = load_builtin(name).train(), training_digits()
    steps = EPOCHS * math.ceil(len(images) / BATCH_SIZE)
    pruner = GradualPruner(model, chip=chip, steps=steps // 2, every=4) if is_gradual else None
    if pruner is None:
        prune(model, chip=chip)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=steps)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            optimizer.zero_grad()
            F.cross_entropy(model(jitter(images[batch])), labels[batch], label_smoothing=0.05).backward()
            optimizer.step()
            schedule.step()
            if pruner is not None:
                pruner.step()
    return model.eval()


def simulated(model: nn.Module, chip: hwsim.Accelerator) -> tuple[str, Report]:
    sim = hwsim.compile(model, chip, CALIBRATION)
    top1, report = (sim(IMAGES).argmax(1) == LABELS).double().mean(), sim.report()
    assert all(layer.pattern == chip.spec.sparsity.pattern for layer in report.layers if layer.kind != "matmul")
    return f"{100 * top1:.1f}", report


def saved(report: Report) -> list[str]:
    dense_cycles = report.cycles + report.cycles_saved
    return [f"{report.macs_saved / report.macs:.1%}", f"{report.cycles_saved / dense_cycles:.1%}"]


def accuracy_row(name: str, pattern: str, dense: str, has_gradual: bool) -> list[str]:
    chip, model = hwsim.accelerator("int8", {"sparsity.pattern": pattern}), load_builtin(name)
    prune(model, chip=chip)
    alone, report = simulated(model, chip)
    tuned = [
        ", ".join(simulated(fine_tuned(name, chip, seed, is_gradual), chip)[0] for seed in SEEDS)
        for is_gradual in (False, True)[: 1 + has_gradual]
    ]
    return [f"`{name}`", dense, pattern, alone, *[*tuned, ""][:2], *saved(report)]


def skipping_rows() -> list[list[str]]:
    model, rows = load_builtin("digits-resnet"), []
    prune(model, 0.5, "global")
    for skip in ("weights", "inputs", "both"):
        top1, report = simulated(model, hwsim.accelerator("int8", {"sparsity.skip": skip, "zero_points": "subtract"}))
        rows.append([f"`{skip}`", top1, *saved(report)])
    return rows


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    for name in MODELS:
        dense = simulated(load_builtin(name), hwsim.accelerator("int8"))[0]
        rows += [accuracy_row(name, "2:4", dense, False), accuracy_row(name, "1:4", "", True)]
    print_table(
        ["Model", "Dense", "Pattern", "One-shot", "Then fine-tuned", "Gradual", "MACs saved", "Cycles saved"], rows
    )
    print_table(["`sparsity.skip`", "Top-1", "MACs saved", "Cycles saved"], skipping_rows())


if __name__ == "__main__":
    main()
