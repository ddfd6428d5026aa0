"""hwsim beside torch float32, in the same run and on the same threads."""

import argparse
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import transformers

import hwsim
from benchmarks.common import median_seconds
from benchmarks.names import RESNET, VIT
from benchmarks.tables import print_table
from hwsim.cli.preparation import use_threads
from hwsim.models.sources import load_model

SIZE = 1024
SATURATING = ("int8", {"accumulator.bits": 16})
DATAPATHS = {
    "exact int8": ("int8", {}),
    "saturating to 16 bits after every product": SATURATING,
    "`gemmini-os`": ("gemmini-os", {}),
    "products truncated by 4 bits": ("int8", {"product.drop_bits": 4}),
}
MOBILENET = "MobileNetV2"
NETWORKS = {
    "ResNet-18 on `int8`": (RESNET, ("int8", {}), 9),
    "ResNet-50 on `int8`": ("microsoft/resnet-50", ("int8", {}), 5),
    "ViT-B on `int8`": (VIT, ("int8", {}), 3),
    "MobileNetV2 (depthwise) on `int8`": (MOBILENET, ("int8", {}), 9),
    "ResNet-18, saturating 16-bit accumulator": (RESNET, SATURATING, 5),
    "ResNet-18 on `h100-fp8`": (RESNET, ("h100-fp8", {}), 5),
}


def in_turns(peer: Callable[[], object], own: Callable[[], object], rounds: int) -> list[float]:
    """The seconds of both on one thread, and then on two. All four take turns."""
    calls = [call for threads in (1, 2) for job in (peer, own) for call in (partial(use_threads, threads), job)]
    return median_seconds(calls, rounds)[1::2]


def matmul(kernels: str) -> None:
    a, b = np.random.default_rng(0).integers(-128, 128, (2, SIZE, SIZE), np.int8)
    floats = torch.tensor(a).float(), torch.tensor(b).float()
    rows = []
    for name, description in DATAPATHS.items():
        chip = hwsim.accelerator(*description, kernels=kernels)
        peer, own, peer_2, own_2 = in_turns(partial(torch.matmul, *floats), lambda on=chip: on.matmul(a, b).values, 31)
        ratios = peer / own, peer_2 / own_2, own / own_2, peer / peer_2
        rows.append([name, f"{chip.matmul(a, b).overflows:,}", *(f"{ratio:.2f}" for ratio in ratios)])
    headings = "Overflows", "Times torch's speed, 1 thread", "2 threads", "Gain from a second thread", "torch's gain"
    print_table([f"`chip.matmul`, {SIZE}³", *headings], rows)


def scoreboard(kernels: str) -> None:
    chip, rows = hwsim.accelerator("int8", kernels=kernels), []
    for dtype in (np.int64, np.int32):
        a, b = np.random.default_rng(0).integers(-128, 128, (2, 16, 16), dtype)
        jobs = partial(np.matmul, a, b), lambda a=a, b=b: chip.matmul(a, b).values
        peer, own = median_seconds([partial(timeit.timeit, job, number=1000) for job in jobs], 15)
        rows.append([np.dtype(dtype).name, f"{own * 1000:.0f}", f"{own / peer:.0f}"])
    print_table(["`chip.matmul`, 16³, on", "Microseconds", "Times numpy's time"], rows)


def mobilenet(x: torch.Tensor) -> torch.nn.Module:
    """With random weights. BatchNorm takes x's statistics, or the activations would die out."""
    torch.manual_seed(0)
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(x)
    return model.eval()


@torch.no_grad()
def networks(kernels: str) -> None:
    x, rows = torch.randn(16, 3, 224, 224, generator=torch.Generator().manual_seed(0)), []
    for title, (name, description, rounds) in NETWORKS.items():
        model = mobilenet(x) if name == MOBILENET else load_model(name).module
        sim = hwsim.compile(model, hwsim.accelerator(*description, kernels=kernels), [x])
        peer, own, peer_2, own_2 = in_turns(partial(model, x), partial(sim, x), rounds)
        rows.append([title, *(f"{ratio:.2f}" for ratio in (own / peer, own_2 / peer_2, own / own_2))])
    print_table(["Batch of 16", "Times torch's time, 1 thread", "2 threads", "Gain from a second thread"], rows)


PARTS = {part.__name__: part for part in (matmul, scoreboard, networks)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all unless given")
    parser.add_argument("--kernels", default="vector")
    given = parser.parse_args()
    for part in given.parts or PARTS:
        PARTS[part](given.kernels)
