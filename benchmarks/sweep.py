"""A 12-point accumulator sweep of ResNet-18, against its 12 simulations alone.

The simulations alone are the calls of 12 ready programs on photos that are already decoded. The sweep is one call
of `sweep` on a loaded model and an empty store: decoding, export, calibration, the float model, hashing, the
simulations and storing each point. Neither counts Python's start, loading the model, or numba's compiling.
"""

import argparse
import tempfile
import time
from pathlib import Path

import hwsim
from benchmarks.common import open_photos
from benchmarks.names import RESNET
from benchmarks.tables import print_table
from hwsim.explore.sweep import sweep
from hwsim.explore.sweep.points import held
from hwsim.frontend.capture import CALIBRATION_BATCH
from hwsim.models.evaluate import evaluate
from hwsim.models.sources import load_model

WIDTHS = range(13, 25)


def main(folder: Path, limit: int, calibration_limit: int | None) -> None:
    model = load_model(RESNET)
    calibration, data = open_photos(folder, model)
    calibration, data = calibration.take(calibration_limit), data.take(limit)

    def batches():
        return (inputs for inputs, _ in calibration.batches(CALIBRATION_BATCH))

    sim, decoded = hwsim.compile(model.module, "int8", batches()), held(data)
    alone = []
    for bits in WIDTHS:
        narrow = sim.on({"accumulator.bits": bits})
        evaluate(narrow, decoded.take(1))  # Loads this width's kernels, and packs the weights.
        alone.append(evaluate(narrow, decoded))
    plain = sum(one.simulated.seconds for one in alone)

    rows = [["the simulations alone", f"{plain:.1f}", "1.00"]]
    with tempfile.TemporaryDirectory() as store:

        def timed(label: str):
            began = time.perf_counter()
            result = sweep(model.module, "int8", {"accumulator.bits": WIDTHS}, data, batches(), store=store)
            seconds = time.perf_counter() - began
            rows.append([label, f"{seconds:.1f}", f"{seconds / plain:.2f}"])
            return result, seconds

        result, whole = timed("the sweep")
        inside, in_float = sum(x["simulated"]["seconds"] for x in result.points), result.float_model["seconds"]
        parts = {"simulations": inside, "the float model": in_float, "all the rest": whole - inside - in_float}
        rows += [[f"of which {name}", f"{seconds:.1f}", f"{seconds / plain:.2f}"] for name, seconds in parts.items()]
        timed("the sweep again, from its store")
    if [point["output_sha256"] for point in result.points] != [one.output_sha256 for one in alone]:
        raise SystemExit("the sweep's outputs differ from those of the simulations alone")
    print_table(["ResNet-18 at 12 widths", "Seconds", "Times the simulations' time"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder that holds eval/ and calibration/")
    parser.add_argument("--limit", type=int, default=100, help="photos to evaluate")
    parser.add_argument("--calibration-limit", type=int, help="photos to calibrate on; all unless given")
    arguments = parser.parse_args()
    main(arguments.photos, arguments.limit, arguments.calibration_limit)
