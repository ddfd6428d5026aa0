"""torch.ao models in hwsim: a converted ResNet-18 end to end, and fake-quantized ResNets layer by layer."""

import copy
import re

import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx

import hwsim
from benchmarks.common import open_photos, photos_folder
from benchmarks.names import RESNET
from benchmarks.tables import print_table
from hwsim.models.resnet import ResNet
from hwsim.models.sources import load_model
from hwsim.models.zoo import load_builtin, load_digits
from tests.support.torch_ao import (
    calibrated,
    changed_weights,
    converted_by_fx,
    engine,
    followed,
    qat_config,
    trained_by_fx,
)

PHOTOS, FOLLOWED_PHOTOS, TRAINING_STEPS = 100, 16, 20
BACKENDS = "qnnpack", "fbgemm", "x86"
PARTS = {"convolution": "conv", "normalization": "bn"}


def traceable(source: nn.Module) -> ResNet:
    """The same weights in a ResNet that FX can trace."""

    def renamed(key: str) -> str:
        key = re.sub(r".*stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}", key)
        key = re.sub(r"layer\.(\d)\.(\w+)", lambda m: f"{PARTS[m[2]]}{int(m[1]) + 1}", key)
        key = re.sub(r".*embedder\.(\w+)(?=\.\w+$)", lambda m: f"{PARTS[m[1]]}1", key)
        key = re.sub(r"shortcut\.(\w+)", lambda m: f"downsample.{list(PARTS).index(m[1])}", key)
        return re.sub(r".*classifier\.1", "fc", key)

    model = ResNet()
    model.load_state_dict({renamed(key): value for key, value in source.state_dict().items()})
    return model.eval()


def end_to_end(model: nn.Module, batches: list[torch.Tensor], photos: torch.Tensor, backend: str) -> list[str]:
    converted = converted_by_fx(model, batches, backend)
    with engine(backend):
        theirs = torch.cat([converted(part) for part in photos.split(20)])
    own, plain = (hwsim.compile(converted, preset, example=photos[:2])(photos) for preset in (backend, "int8"))
    distances = [((ours - theirs) / converted.fc.scale).round().abs() for ours in (own, plain)]
    same_class = (plain.argmax(1) == theirs.argmax(1)).sum()
    counts = *(distance.count_nonzero() for distance in distances), distances[1].max(), same_class
    return [f"`{backend}`", *(f"{int(count):,}" for count in counts)]


def layer_by_layer(label: str, model: nn.Module, x: torch.Tensor) -> list[str]:
    changed, largest, shares = 0, 0, []
    for preset in ("int8", "fake-quant"):
        sim = hwsim.compile(model, preset, example=x[:2])
        found, weights = followed(model, sim, x)
        names = {layer.name for layer in sim.report().layers}
        shares.append(f"{max(each.differing / each.outputs for each in found if each.name in names):.4%}")
        changed += len(changed_weights(sim, x, weights))
        largest = max(largest, *(each.largest for each in found))
    return [label, str(changed), str(largest), *shares]


def main() -> None:
    source = load_model(RESNET)
    calibration, data = open_photos(photos_folder(__doc__), source)
    batches = [torch.from_numpy(x) for x, _ in calibration.batches(20)]
    model, photos = traceable(source.module), torch.from_numpy(next(data.batches(PHOTOS))[0])
    print_table(
        ["Engine", "Codes that differ on its preset", "On `int8`", "Largest difference", "Photos with the same class"],
        [end_to_end(model, batches, photos, backend) for backend in BACKENDS],
    )

    with engine("x86"):
        mapping = ao.get_default_qat_qconfig_mapping("x86")
        prepared = quantize_fx.prepare_qat_fx(copy.deepcopy(model).train(), mapping, (photos[:2],)).eval()
    rows = [layer_by_layer("ResNet-18, 8 bits", calibrated(prepared, batches), photos[:FOLLOWED_PHOTOS])]
    images, labels = map(torch.from_numpy, load_digits("calibration"))
    for bits in (8, 4):
        trained = trained_by_fx(load_builtin("digits-resnet"), qat_config(bits), images, labels, TRAINING_STEPS)
        rows.append(layer_by_layer(f"`digits-resnet`, {bits} bits", trained, torch.from_numpy(load_digits("test")[0])))
    print_table(["torch.ao", "Layers with changed weights", "Largest difference", "`int8`", "`fake-quant`"], rows)


if __name__ == "__main__":
    main()
