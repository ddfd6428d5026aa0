"""ResNet-18 and ViT-B on `int8`: accuracy beside float, and one program's hash however it is run."""

import tempfile
from pathlib import Path

import hwsim
from benchmarks.common import open_photos, photos_folder
from benchmarks.names import RESNET, VIT
from benchmarks.tables import print_table
from hwsim.graph.tables import share
from hwsim.models.evaluate import evaluate
from hwsim.models.sources import load_model

HASHED_PHOTOS = 16


def main() -> None:
    folder, scores, hashes = photos_folder(__doc__), [], []
    for name in (RESNET, VIT):
        model = load_model(name)
        calibration, data = open_photos(folder, model)
        hwsim.set_threads(2)
        sim = hwsim.compile(model.module, "int8", calibration.batches(8))
        outcome = evaluate(sim, data, model.module)
        shares = outcome.float_model.top1, outcome.simulated.top1, outcome.agreement
        widths = (
            max(getattr(layer, kind) for layer in outcome.report.layers) for kind in ("observed_bits", "proven_bits")
        )
        scores.append([name, str(outcome.samples), *map(share, shares), *map(str, widths)])

        with tempfile.TemporaryDirectory() as scratch:
            sim.save(Path(scratch, "program.hwsim"))
            loaded = hwsim.load(Path(scratch, "program.hwsim"))
        for way, runner, threads, batch in (
            ("2 threads, batch 16", sim, 2, 16),
            ("1 thread", sim, 1, 16),
            ("batch 1", sim, 2, 1),
            ("portable kernels", sim.using("portable"), 2, 16),
            ("saved and loaded", loaded, 2, 16),
        ):
            hwsim.set_threads(threads)
            hashes.append(
                [f"{name}, {way}", evaluate(runner, data.take(HASHED_PHOTOS), batch_size=batch).output_sha256[:16]]
            )
    print_table(
        ["model", "photos", "float top-1", "simulated top-1", "agreement", "bits needed", "bits proven"], scores
    )
    print_table([f"first {HASHED_PHOTOS} photos", "output SHA-256"], hashes)


if __name__ == "__main__":
    main()
