"""ResNet-18 from ONNX Runtime's quantizer beside ONNX Runtime, and Brevitas networks beside Brevitas."""

from pathlib import Path

import numpy as np
import torch

import hwsim
from benchmarks.common import open_photos, photos_folder
from benchmarks.names import RESNET
from benchmarks.tables import print_table
from hwsim.models.sources import load_model
from hwsim.models.zoo import load_digits
from tests.support.brevitas_models import DigitsNet, changed_weights, differences, trained
from tests.support.onnx_models import exported, quantized, session

PHOTOS = 100
FLOWS = {
    "QDQ, per channel": ("QDQ", {"per_channel": True}),
    "QOperator, per channel": ("QOperator", {"per_channel": True}),
    "QDQ, per tensor": ("QDQ", {}),
    "QOperator, per tensor": ("QOperator", {}),
    "QDQ, per channel, int8 activations": ("QDQ", {"per_channel": True, "activations": "QInt8"}),
}
SIGNED = {"inputs.format": "int8", "outputs.format": "int8"}
NETWORKS = {
    "8 bits, float bias": {"bits": 8},
    "8 bits, integer bias": {"bits": 8, "integer_bias": True},
    "4 bits, BatchNorm, float bias": {"bits": 4, "batch_norm": True},
    "4 bits, BatchNorm, integer bias": {"bits": 4, "batch_norm": True, "integer_bias": True},
}


def beside_onnx_runtime(folder: Path) -> None:
    model, rows = load_model(RESNET), []
    calibration, data = open_photos(folder, model)
    batches = [{"pixels": x} for x, _ in calibration.batches(10)]
    photos = [x for x, _ in data.take(PHOTOS).batches(10)]
    in_float = exported(model.module, {"pixels": torch.from_numpy(photos[0][:2])})
    for flow, (form, options) in FLOWS.items():
        graph = quantized(in_float, batches, form, **options)
        chip = hwsim.accelerator("onnxruntime", SIGNED if "activations" in options else None)
        runtime, sim = session(graph), hwsim.compile(graph, chip)
        differs = np.concatenate([sim(x).numpy() != runtime.run(None, {"pixels": x})[0] for x in photos])
        rows.append([flow, f"{differs.size:,}", f"{differs.sum():,}"])
    print_table(["`quantize_static`", "Output codes", "Differing on `onnxruntime`"], rows)


def beside_brevitas() -> None:
    training, labels = map(torch.from_numpy, load_digits("calibration"))
    images, rows = torch.from_numpy(load_digits("test")[0]), []
    for name, options in NETWORKS.items():
        torch.manual_seed(0)
        model = trained(DigitsNet(**options, width=32), training, labels, 100)
        sims = [hwsim.compile(model, preset, example=images[:2]) for preset in ("int8", "fake-quant")]
        changed = sum(sum(changed_weights(model, sim, images).values()) for sim in sims)
        plain, fine = (differences(model, sim, images) for sim in sims)
        worst = (f"{max(layer.differing / layer.outputs for layer in found):.4%}" for found in (plain, fine))
        rows.append([name, str(changed), str(max(layer.largest for layer in plain + fine)), *worst])
    print_table(["Brevitas", "Weight codes changed", "Largest difference", "`int8`", "`fake-quant`"], rows)


if __name__ == "__main__":
    beside_onnx_runtime(photos_folder(__doc__))
    beside_brevitas()
