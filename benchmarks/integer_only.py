"""Transformers with no float step, and larger CNNs: accuracy, each method's largest error, and speed."""

import argparse
from functools import partial
from pathlib import Path

import torch

import hwsim
from benchmarks.common import median_seconds, open_photos
from benchmarks.names import VIT
from benchmarks.tables import print_table
from hwsim.cli.preparation import use_threads
from hwsim.compiler import compressed
from hwsim.frontend.capture import Capture
from hwsim.frontend.pipeline import simulation
from hwsim.graph.tables import share
from hwsim.models.data import open_dataset
from hwsim.models.evaluate import evaluate
from hwsim.models.sources import load_model
from hwsim.spec.sections import Nonlinear
from tests.support.nonlinear_errors import REAL, largest_error

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODELS = {
    "vit": VIT,
    "distilbert": DISTILBERT,
    "resnet50": "microsoft/resnet-50",
    "swin": "microsoft/swin-tiny-patch4-window7-224",
}
UNITS = {
    "table, 513 interpolated": {"method": "table"},
    "table, 65 interpolated": {"method": "table", "entries": 65},
    "table, 256 direct": {"method": "table", "entries": 256, "interpolate": False},
    "ibert": {"method": "ibert"},
    "ivit": {"method": "ivit"},
}
CALIBRATION_TEXTS = 128


def errors() -> None:
    rows = [[name, *(f"{largest_error(Nonlinear(**unit), f):.1e}" for f in REAL)] for name, unit in UNITS.items()]
    print_table(["largest error", *REAL], rows)


def accuracy(key: str, data: Path) -> None:
    model, rows = load_model(MODELS[key]), []
    if model.tokenizer is None:
        calibration, samples = open_photos(data / "photos", model)
    else:
        reading = partial(open_dataset, preprocess=None, tokenizer=model.tokenizer)
        calibration = reading(data / "text/wikitext2-valid.txt", for_calibration=True, limit=CALIBRATION_TEXTS)
        samples = reading(data / "text/sst2-dev.tsv", class_names=model.class_names)
    example = model.tokenizer and model.tokenizer.padded(["Two texts", "of different lengths need a mask."])
    capture = Capture(model.module, (group.inputs for group in calibration.groups(8)), example)
    capture.keep_batches()
    only = simulation(capture, hwsim.accelerator("int8-only"))
    runs = (
        {"int8-only": only} if key == "vit" else {"int8": simulation(capture, hwsim.accelerator()), "int8-only": only}
    )
    if key == "resnet50":
        runs["int8, bias_correction"] = compressed(capture.copy(), hwsim.accelerator(), "bias_correction")
    if key in ("vit", "distilbert"):
        runs |= {f"int8-only, {method}": only.on({"nonlinear.method": method}) for method in ("ibert", "ivit")}
    for name, sim in runs.items():
        outcome = evaluate(sim, samples, None if rows else model.module)
        if outcome.float_model is not None:
            rows.append(["float", share(outcome.float_model.top1), "-"])
        rows.append([name, share(outcome.simulated.top1), str(len(outcome.report.float_ops))])
    print_table([f"{MODELS[key]}, {len(samples)} samples", "top-1", "float steps"], rows)


def speed() -> None:
    model, x = load_model(VIT).module, torch.randn(16, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    sim, rows = hwsim.compile(model, "int8-only", [x[:2]]), []
    for threads in (1, 2):
        use_threads(threads)
        with torch.no_grad():
            peer, own = median_seconds([partial(model, x), partial(sim, x)], 3)
        rows.append([str(threads), f"{peer:.3f}", f"{own:.3f}", f"{own / peer:.2f}"])
    print_table(["ViT-B on int8-only, threads", "torch seconds", "hwsim seconds", "time ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds photos/ and text/")
    parser.add_argument("parts", nargs="*", help=f"some of errors, {', '.join(MODELS)} and speed; all unless given")
    given = parser.parse_args()
    for part in given.parts or ["errors", *MODELS, "speed"]:
        accuracy(part, given.data) if part in MODELS else {"errors": errors, "speed": speed}[part]()
