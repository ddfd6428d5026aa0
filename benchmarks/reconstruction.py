"""ResNet-18 at 4 bits: plain rounding beside AdaRound and QDrop, through the simulator."""

import argparse
import time
from pathlib import Path

import hwsim
from benchmarks.common import open_photos
from benchmarks.names import RESNET
from benchmarks.tables import print_table
from hwsim.graph.tables import share
from hwsim.models.evaluate import evaluate
from hwsim.models.sources import load_model

W4A8 = {"weights.format": "int4"}
EIGHT_BITS = {"weights.format": "int8", "inputs.format": "int8"}
W4A4 = W4A8 | {"inputs.format": "int4", "layers": {"resnet.embedder": EIGHT_BITS, "classifier": EIGHT_BITS}}
ROWS = {
    "w4a8-plain": (W4A8, []),
    "w4a8-adaround": (W4A8, ["adaround"]),
    "w4a4-plain": (W4A4, []),
    "w4a4-qdrop": (W4A4, ["qdrop"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder that holds eval/ and calibration/")
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    options, model, rows = parser.parse_args(), load_model(RESNET), []
    calibration, data = open_photos(options.photos, model)
    for name in options.rows:
        overrides, methods = ROWS[name]
        chip, began = hwsim.accelerator("int8", overrides), (time.process_time(), time.perf_counter())
        sim = hwsim.compile(model.module, chip, calibration.batches(8), methods=methods)
        seconds = time.process_time() - began[0], time.perf_counter() - began[1]
        outcome = evaluate(sim, data, model.module)
        shares = outcome.float_model.top1, outcome.simulated.top1, outcome.agreement
        rows.append([name, str(outcome.samples), *map(share, shares), *(f"{x:.0f}" for x in seconds)])
    print_table(["row", "photos", "float top-1", "simulated top-1", "agreement", "CPU s", "wall s"], rows)


if __name__ == "__main__":
    main()
