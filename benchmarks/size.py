"""What `hwsim size` costs on ResNet-18, in plain runs of the same photos."""

import argparse
import time
from pathlib import Path

from benchmarks.common import open_photos
from benchmarks.names import RESNET
from benchmarks.tables import print_table
from hwsim.engine.accelerator import accelerator
from hwsim.explore.sizing import size
from hwsim.frontend.capture import CALIBRATION_BATCH, Capture
from hwsim.frontend.pipeline import simulation
from hwsim.graph.tables import share
from hwsim.models.evaluate import evaluate
from hwsim.models.sources import load_model

# Its accumulators saturate, so that no kernel is compiled while the clock runs.
_WARM_UP = {"accumulator.bits": 18}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder that holds eval/ and calibration/")
    parser.add_argument("--limit", type=int, default=100, help="photos to size on")
    parser.add_argument("--calibration-limit", type=int, help="photos to calibrate on; all unless given")
    parser.add_argument("--what", nargs="+", default=["accumulator", "precision"])
    parser.add_argument("--budget", type=float, default=1.0)
    given = parser.parse_args()

    model = load_model(RESNET)
    calibration, photos = open_photos(given.photos, model)
    photos, batches = photos.take(given.limit), calibration.take(given.calibration_limit).batches(CALIBRATION_BATCH)
    capture = Capture(model.module, (inputs for inputs, _ in batches))
    sim = simulation(capture, accelerator("int8"))
    for warm in (sim, sim.on(_WARM_UP)):
        evaluate(warm, photos.take(2))

    # A plain run reads the photos and simulates them: no calibration, and no float model.
    began = time.perf_counter()
    evaluate(sim, photos)
    plain = time.perf_counter() - began
    rows = []
    for what in given.what:
        began = time.perf_counter()
        found = size(sim, photos, what, given.budget, capture=capture)
        seconds, chosen = time.perf_counter() - began, [layer.chosen for layer in found.layers]
        scores = [f"{share(half.baseline)} to {share(half.sized)}" for half in (found.search, found.held_out)]
        cost = [f"{seconds:.1f}", f"{seconds / plain:.1f}", f"{found.runs:.1f}"]
        rows.append([what, *cost, f"{min(chosen)} to {max(chosen)}", *scores])
    print(f"{RESNET}, {len(photos)} photos, budget {given.budget:g}; a plain run takes {plain:.2f} s")
    print_table(["what", "seconds", "plain runs", "passes", "bits", "searched", "held out"], rows)


if __name__ == "__main__":
    main()
