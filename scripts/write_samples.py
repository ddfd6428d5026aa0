"""Write tests/samples/ for the current format versions. A released version's samples must never change."""

import hashlib
from pathlib import Path

import torch
from torch import nn

import hwsim
from hwsim.explore.store import VERSION as STORE_VERSION
from hwsim.explore.store import Store
from hwsim.graph.storage import VERSION as PROGRAM_VERSION
from hwsim.models.resnet import ResNet
from hwsim.models.vit import VisionTransformer
from hwsim.models.zoo import load_digits
from hwsim.spec.model import VERSION as SPEC_VERSION
from hwsim.verify.exports import Layout, write_export
from hwsim.verify.exports.manifest import VERSION as EXPORT_VERSION
from hwsim.verify.vectors import Workload

SAMPLES = Path(__file__).parent.parent / "tests" / "samples"


class Both(nn.Module):
    """Small and untrained, with most kinds of operation."""

    def __init__(self) -> None:
        super().__init__()
        self.resnet = ResNet((1, 1), (4, 8), in_channels=1, num_classes=10, stem_kernel=3, stem_stride=1)
        self.vit = VisionTransformer(
            image_size=8, patch_size=4, in_channels=1, width=8, depth=1, heads=2, mlp_width=8, num_classes=10
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.resnet(x) + self.vit(x)


def write_export_sample(folder: Path) -> None:
    sim, image = hwsim.load(SAMPLES / "program-v1.hwsim"), load_digits("test")[0][:1]
    trace = sim.trace(image, layers=["resnet.conv1", "*.scores"])
    write_export(folder, map(Workload.from_trace, trace.layers), Layout(word_bits=128))


def write_store_sample(folder: Path) -> None:
    """The first sample's records, as they are written now."""
    first, store = Store(SAMPLES / "sweep-v1"), Store(folder)
    for section in ("point", "float"):
        for key in (file.stem.partition("-")[2] for file in first.path.glob(f"{section}-*")):
            store.put(section, key, first.get(section, key) or {})


def main() -> None:
    if not (store := SAMPLES / f"sweep-v{STORE_VERSION}-sha256").exists():
        write_store_sample(store)
    if not (export := SAMPLES / f"export-v{EXPORT_VERSION}").exists():
        write_export_sample(export)
    if not (program := SAMPLES / f"program-v{PROGRAM_VERSION}.hwsim").exists():
        write_program_sample(program)


def write_program_sample(program: Path) -> None:
    torch.manual_seed(0)
    rules = {"resnet.layer2": {"accumulator.bits": 16}, "*.fc1": {"inputs.dynamic": True, "weights.format": "int6"}}
    chip = hwsim.accelerator("int8", {"layers": rules})
    sim = hwsim.compile(Both(), chip, [load_digits("calibration")[0]])
    SAMPLES.mkdir(exist_ok=True)
    sim.save(program)
    chip.save(SAMPLES / f"spec-v{SPEC_VERSION}.yaml")
    logits = sim(load_digits("test")[0])
    program.with_suffix(".sha256").write_text(hashlib.sha256(logits.numpy().tobytes()).hexdigest() + "\n")


if __name__ == "__main__":
    main()
