"""ResNet-18 and ViT-B with both operands of every product in one format."""

import sys
from pathlib import Path

import numpy as np
import torch

import hwsim
from benchmarks.common import open_photos, photos_folder
from benchmarks.names import RESNET, VIT
from benchmarks.tables import print_table
from hwsim.graph.tables import share
from hwsim.models.evaluate import logits_of
from hwsim.models.sources import load_model

PHOTOS = {RESNET: 400, VIT: 100}
ROWS = [
    ("int8", "int8", {}),
    ("int4", "int8", {}),
    ("fp8_e4m3", "h100-fp8", {}),
    ("mxfp8_e4m3", "mxfp8", {}),
    ("mxfp6_e2m3", "mxfp8", {}),
    ("mxfp4", "mxfp8", {}),
    ("nvfp4", "mxfp8", {}),
    ("posit8_2", "fp16", {"accumulator.format": "exact", "bias.position": "output"}),
    ("my6", "int8", {}),
]


def classes(module: torch.nn.Module, batches: list[np.ndarray]) -> np.ndarray:
    with torch.no_grad():
        return np.concatenate([logits_of(module(torch.from_numpy(x))).argmax(axis=1) for x in batches])


def main() -> None:
    folder = photos_folder(__doc__)
    hwsim.load_plugin(Path(__file__).parent.parent / "examples/my6.py")
    rows = [["float32", "torch"], *([name, preset] for name, preset, _ in ROWS)]
    for model_name, count in PHOTOS.items():
        model = load_model(model_name)
        calibration, data = open_photos(folder, model)
        batches, labels = zip(*data.take(count).batches(10), strict=True)
        labels, expected = np.concatenate(labels), classes(model.module, batches)
        rows[0] += [share(np.mean(expected == labels)), ""]
        for row, (name, preset, overrides) in zip(rows[1:], ROWS, strict=True):
            chip = hwsim.accelerator(preset, {"inputs.format": name, "weights.format": name, **overrides})
            samples = calibration.take(8 if name.startswith("mx") else None)  # MX scales need no calibration.
            sim = hwsim.compile(model.module, chip, samples.batches(8))
            found, report = classes(sim, batches), sim.report()
            row += [share(np.mean(found == labels)), share(np.mean(found == expected))]
            print(model_name, *row, f"{report.overflows} overflows, {report.nans} NaNs", file=sys.stderr, flush=True)
    print_table(["operands", "preset", "ResNet-18 top-1", "agreement", "ViT-B top-1", "agreement"], rows)


if __name__ == "__main__":
    main()
