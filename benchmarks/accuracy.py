"""What classifiers score on `int8`, with no float step, and with both operands of every product in one format."""

import argparse
import tempfile
from functools import cache
from pathlib import Path

import torch

import hwsim
from benchmarks.classifiers import Classifier, on_photos, on_sst2, top1_and_agreement
from benchmarks.names import RESNET, RESNET_50, VIT
from benchmarks.tables import print_table
from hwsim.graph.tables import share
from hwsim.models.evaluate import evaluate
from hwsim.models.zoo import BUILTIN, load_builtin, load_digits
from hwsim.spec.sections import Nonlinear
from tests.support.nonlinear_errors import REAL, largest_error

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODELS = {
    "ResNet-18": RESNET,
    "ResNet-50": RESNET_50,
    "ViT-B": VIT,
    "Swin-T": "microsoft/swin-tiny-patch4-window7-224",
    "DistilBERT": DISTILBERT,
}
HASHED_PHOTOS = 16
UNITS = {
    "`table`, 513 interpolated": {"method": "table"},
    "`table`, 65 interpolated": {"method": "table", "entries": 65},
    "`table`, 256 direct": {"method": "table", "entries": 256, "interpolate": False},
    "`ibert`": {"method": "ibert"},
    "`ivit`": {"method": "ivit"},
}
FORMAT_PHOTOS = {"ResNet-18": 400, "ViT-B": 100}
# Each format's preset, and its other changes.
FORMATS = {
    "int8": ("int8", {}),
    "int4": ("int8", {}),
    "fp8_e4m3": ("h100-fp8", {}),
    "mxfp8_e4m3": ("mxfp8", {}),
    "mxfp6_e2m3": ("mxfp8", {}),
    "mxfp4": ("mxfp8", {}),
    "nvfp4": ("mxfp8", {}),
    "posit8_2": ("fp16", {"accumulator.format": "exact", "bias.position": "output"}),
    "my6": ("int8", {}),
}


@cache
def classifier(title: str, photos: Path, text: Path) -> Classifier:
    return on_sst2(DISTILBERT, text) if MODELS[title] == DISTILBERT else on_photos(MODELS[title], photos)


def built_in(*_: Path) -> None:
    images, labels = map(torch.from_numpy, load_digits("test"))
    right = {name: int((load_builtin(name)(images).argmax(1) == labels).sum()) for name in BUILTIN}
    rows = [[f"`{name}`", f"{count / len(labels):.1%} ({count} of {len(labels)})"] for name, count in right.items()]
    print_table(["Model", "Float top-1 on the test digits"], rows)


def int8(*folders: Path) -> None:
    rows, runs = [], [(title, ()) for title in MODELS]
    runs.insert(2, ("ResNet-50", ("bias_correction",)))
    for title, methods in runs:
        model = classifier(title, *folders)
        outcome = model.score(model.compiled("int8", None, *methods))
        layers = outcome.report.layers
        widths = max(layer.observed_bits for layer in layers), max(layer.proven_bits for layer in layers)
        name = title + "".join(f", with `{method}`" for method in methods)
        rows.append([name, model.float_top1(), *top1_and_agreement(outcome), *map(str, widths)])
    print_table(["Model", "Float top-1", "Top-1 on `int8`", "Agreement", "Bits needed", "Bits proven"], rows)


def hashes(*folders: Path) -> None:
    rows, threads_before = [], hwsim.get_threads()
    for title in FORMAT_PHOTOS:
        model = classifier(title, *folders)
        sim, found = model.compiled("int8"), []
        with tempfile.TemporaryDirectory() as scratch:
            sim.save(Path(scratch, "program.hwsim"))
            loaded = hwsim.load(Path(scratch, "program.hwsim"))
        portable = sim.using("portable")
        for runner, threads, batch in (sim, 1, 16), (sim, 2, 16), (sim, 2, 1), (portable, 2, 16), (loaded, 2, 16):
            hwsim.set_threads(threads)
            found.append(evaluate(runner, model.data.take(HASHED_PHOTOS), batch_size=batch).output_sha256)
        if len(set(found)) > 1:
            raise SystemExit(f"{title} gives different logits: {found}")
        rows.append([title, *(digest[:8] for digest in found)])
    hwsim.set_threads(threads_before)
    print_table(["SHA-256", "1 thread", "2 threads", "Batches of 1", "Portable kernels", "Saved and loaded"], rows)


def errors(*_: Path) -> None:
    rows = [[name, *(f"{largest_error(Nonlinear(**unit), f):.5f}" for f in REAL)] for name, unit in UNITS.items()]
    print_table(["Method", "GELU", "SiLU", "sigmoid", "tanh", "softmax", "LayerNorm", "RMSNorm"], rows)


def integer_only(*folders: Path) -> None:
    rows = []
    for title in "ResNet-50", "ViT-B", "Swin-T", "DistilBERT":
        model, methods = classifier(title, *folders), ("ibert", "ivit") if title in ("ViT-B", "DistilBERT") else ()
        sim = model.compiled("int8-only")
        outcomes = [model.score(each) for each in (sim, *(sim.on({"nonlinear.method": name}) for name in methods))]
        float_steps = max(len(outcome.report.float_ops) for outcome in outcomes)
        scores = [share(outcome.simulated.top1) for outcome in outcomes]
        rows.append([title, str(float_steps), *scores, *[""] * (3 - len(scores))])
    print_table(["Model", "Float steps", "Top-1 on `int8-only`", "With `ibert`", "With `ivit`"], rows)


def formats(*folders: Path) -> None:
    hwsim.load_plugin(Path(__file__).parent.parent / "examples/my6.py")
    models, rows = [(classifier(title, *folders), count) for title, count in FORMAT_PHOTOS.items()], []
    for name, (preset, changes) in FORMATS.items():
        changes = {"inputs.format": name, "weights.format": name, **changes}
        outcomes = [model.score(model.compiled(preset, changes), count) for model, count in models]
        scores = (cell for outcome in outcomes for cell in top1_and_agreement(outcome))
        rows.append([f"`{name}`", f"`{preset}`", *scores, f"{sum(each.report.overflows for each in outcomes):,}"])
    in_float = (cell for model, count in models for cell in (model.float_top1(count), ""))
    print_table(
        ["Operands", "Datapath", "ResNet-18 top-1", "Agreement", "ViT-B top-1", "Agreement", "Overflows"],
        [["float32", "torch", *in_float, ""], *rows],
    )


PARTS = {part.__name__: part for part in (built_in, errors, int8, hashes, integer_only, formats)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder that holds eval/ and calibration/")
    parser.add_argument("text", type=Path, help="a folder that holds sst2-dev.tsv and wikitext2-valid.txt")
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all unless given")
    given = parser.parse_args()
    for part in given.parts or PARTS:
        PARTS[part](given.photos, given.text)
