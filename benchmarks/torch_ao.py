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
PRESETS = {"qnnpack": "qnnpack", "fbgemm": "fbgemm", "x86": "x86"}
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


def end_to_end(model: nn.Module, batches: list[torch.Tensor], photos: torch.Tensor, backend: str) -> list[list[str]]:
    converted, rows = converted_by_fx(model, batches, backend), []
    with engine(backend):
        theirs = torch.cat([converted(part) for part in photos.split(20)])
    for preset in (PRESETS[backend], "int8"):
        ours = hwsim.compile(converted, preset, example=photos[:2])(photos)
        distance = ((ours - theirs) / converted.fc.scale).round().abs()
        differing = f"{int(distance.count_nonzero())} of {distance.numel()}"
        same_class = int((ours.argmax(1) == theirs.argmax(1)).sum())
        rows.append([backend, preset, differing, str(int(distance.max())), f"{same_class} of {len(photos)}"])
    return rows


def layer_by_layer(label: str, model: nn.Module, x: torch.Tensor) -> list[list[str]]:
    rows = []
    for preset in ("int8", "fake-quant"):
        sim = hwsim.compile(model, preset, example=x[:2])
        found, weights = followed(model, sim, x)
        names = {layer.name for layer in sim.report().layers}
        groups = ([each for each in found if (each.name in names) == is_layer] for is_layer in (True, False))
        worst = (max(group, key=lambda each: each.differing / each.outputs) for group in groups)
        shares = [f"{each.differing / each.outputs:.4%} ({each.name})" for each in worst]
        changed, largest = len(changed_weights(sim, x, weights)), max(each.largest for each in found)
        rows.append([label, preset, str(changed), str(largest), *shares])
    return rows


def main() -> None:
    source = load_model(RESNET)
    calibration, data = open_photos(photos_folder(__doc__), source)
    batches = [torch.from_numpy(x) for x, _ in calibration.batches(20)]
    model, photos = traceable(source.module), torch.from_numpy(next(data.batches(PHOTOS))[0])
    rows = [row for backend in PRESETS for row in end_to_end(model, batches, photos, backend)]
    print_table(["engine", "preset", "output codes that differ", "largest difference", "same class"], rows)

    with engine("x86"):
        mapping = ao.get_default_qat_qconfig_mapping("x86")
        prepared = quantize_fx.prepare_qat_fx(copy.deepcopy(model).train(), mapping, (photos[:2],)).eval()
    rows = layer_by_layer("ResNet-18, 8 bits", calibrated(prepared, batches), photos[:FOLLOWED_PHOTOS])
    images, labels = map(torch.from_numpy, load_digits("calibration"))
    for bits in (8, 4):
        trained = trained_by_fx(load_builtin("digits-resnet"), qat_config(bits), images, labels, TRAINING_STEPS)
        rows += layer_by_layer(f"digits-resnet, {bits} bits", trained, torch.from_numpy(load_digits("test")[0]))
    print_table(
        ["model", "preset", "layers with other weights", "largest difference", "worst layer", "worst other"], rows
    )


if __name__ == "__main__":
    main()
