"""A hash of the outputs, counts and exports of every preset. A refactor or a speed-up must print the same table."""

import hashlib
import json
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import hwsim
from benchmarks.tables import print_table
from hwsim.spec.reading import preset_names
from hwsim.verify.exports import write_export
from hwsim.verify.vectors import Workload, directed

VARIANTS: list[tuple[str, dict[str, Any]]] = [
    ("int8", {"accumulator.bits": 15}),
    ("int8", {"accumulator.bits": 15, "accumulator.overflow": "wrap", "bias.position": "last", "tree.size": 4}),
    ("int8", {"weights.format": "uint8", "weights.symmetric": False, "partial.bits": 16, "product.drop_bits": 2}),
    ("int8", {"zero_points": "subtract", "requantize.rounding": "stochastic", "convolution.channel_block": 5}),
    ("int8", {"inputs.format": "fp4_e2m1", "weights.format": "fp4_e2m1"}),
    ("int8", {"sparsity.skip": "both", "zero_points": "subtract"}),
    ("x86", {"bias.method": "scaled"}),
    ("fp16", {"accumulator.rounding": "stochastic"}),
    ("fp16", {"weights.format": "int4", "weights.granularity": 4}),
    ("fp16", {"accumulator.format": "exact"}),
    ("rram", {"macro.count": 2, "macro.wire_resistance": 0.1}),
]


class Network(nn.Module):
    """It has each kind of product: plain, depthwise and grouped convolutions, linear layers and attention."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, 2, 1, groups=16)
        self.grouped, self.qkv, self.head = nn.Conv2d(16, 8, 1, groups=2), nn.Linear(8, 24), nn.Linear(8, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.grouped(self.depthwise(self.stem(x).relu())).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(tokens).chunk(3, -1)
        logits: torch.Tensor = self.head((tokens + (q @ k.transpose(1, 2)).softmax(-1) @ v).mean(1))
        return logits


def digest(make: Callable[[], object]) -> str:
    try:
        return hashlib.sha256(json.dumps(make(), sort_keys=True).encode()).hexdigest()[:12]
    except hwsim.HwsimError as error:
        return f"refused: {str(error)[:60]}"


def checksums(workloads: list[Workload]) -> list[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        return [(file.path, file.sha256) for file in write_export(folder, workloads).manifest.files]


def row(preset: str, changes: dict[str, Any], model: nn.Module, x: torch.Tensor) -> list[str]:
    name = " ".join([preset, *(f"{key}={value}" for key, value in changes.items())])
    try:
        sim = hwsim.compile(model, hwsim.accelerator(preset, changes), calibration=[x])
    except hwsim.HwsimError as error:
        return [name, f"refused: {str(error)[:60]}", "", "", ""]
    parts = (
        lambda: np.asarray(sim(x)).tobytes().hex(),
        lambda: sim.report().to_dict(),
        lambda: checksums([Workload.from_trace(layer) for layer in sim.trace(x[:2]).layers]),
        lambda: checksums(directed(sim.chip)[:16]),
    )
    return [name, *map(digest, parts)]


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Calibration follows torch's float results.
    model, x = Network().eval(), torch.randn(6, 3, 8, 8)
    rows = [row(*case, model, x) for case in [*((name, {}) for name in preset_names()), *VARIANTS]]
    print_table(["Accelerator", "Outputs", "Report", "Export", "Directed vectors"], rows)


if __name__ == "__main__":
    main()
