"""A PT2E ResNet-18: each layer's codes beside torch's, on equal inputs."""

import torch

import hwsim
from benchmarks.common import open_photos, photos_folder
from benchmarks.names import RESNET
from benchmarks.tables import print_table
from hwsim.models.sources import load_model
from tests.support.pt2e import FINE_BIAS, differences, quantized

FLOWS = {
    "x86, weights per channel": ("x86", {}),
    "XNNPACK, per channel": ("xnnpack", {"is_per_channel": True}),
    "XNNPACK, per tensor": ("xnnpack", {}),
}


def main() -> None:
    model, rows = load_model(RESNET), []
    calibration, data = open_photos(photos_folder(__doc__), model)
    batches = [torch.from_numpy(x) for x, _ in calibration.batches(20)]
    photos = torch.from_numpy(next(data.batches(32))[0])
    for flow, (quantizer, options) in FLOWS.items():
        graph = quantized(model.module, batches, quantizer, **options)
        plain, fine = (
            differences(graph, hwsim.compile(graph, hwsim.accelerator("int8", changes), example=photos), photos)[0]
            for changes in (None, FINE_BIAS)
        )
        worst = (f"{max(layer.differing / layer.outputs for layer in found):.3%}" for found in (plain, fine))
        rows.append([flow, str(max(layer.largest for layer in plain + fine)), *worst])
    print_table(["Quantizer", "Largest difference", "`int8`", "With a finer bias"], rows)


if __name__ == "__main__":
    main()
