"""ResNet-18, as trained in float, on the pcm preset: top-1 against ADC bits, or against the time since programming."""

import argparse
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hwsim
from benchmarks.common import open_photos
from benchmarks.format_accuracy import classes
from benchmarks.names import RESNET
from benchmarks.tables import print_table
from hwsim.graph.tables import share
from hwsim.models.evaluate import evaluate
from hwsim.models.sources import load_model

BATCH_SIZE = 10
DAY = 86_400
TIMES = {"0 s": 0, "an hour": 3600, "a day": DAY, "a month": 30 * DAY, "a year": 365 * DAY}


class Study(NamedTuple):
    """A point has the overrides of its row and of its column."""

    heading: str
    rows: dict[str, dict[str, Any]]
    columns: dict[str, dict[str, Any]]


STUDIES = {
    "adc": Study(
        "ADC bits",
        {str(bits): {"adc.bits": bits} for bits in (4, 5, 6, 7, 8)},
        {"ideal cells": {"macro.effects": False}, "PCM cells": {}},
    ),
    "drift": Study(
        "since programming",
        {name: {"cells.time": seconds} for name, seconds in TIMES.items()},
        {"compensated": {"cells.compensate_drift": True}, "not compensated": {"cells.compensate_drift": False}},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder that holds eval/ and calibration/")
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--seed", type=int, default=0, help="the chip, which is the same one at every point")
    arguments = parser.parse_args()
    study, model = STUDIES[arguments.study], load_model(RESNET)
    calibration, data = open_photos(arguments.photos, model)
    chip = hwsim.accelerator("pcm", {"seed": arguments.seed})
    sim = hwsim.compile(model.module, chip, calibration.batches(BATCH_SIZE))

    rows = []
    for name, settings in study.rows.items():
        points = (sim.on(settings | column) for column in study.columns.values())
        rows.append([name, *(share(evaluate(point, data, batch_size=BATCH_SIZE).simulated.top1) for point in points)])
        print(*rows[-1], file=sys.stderr, flush=True)
    batches, labels = zip(*data.batches(BATCH_SIZE), strict=True)
    in_float = np.mean(classes(model.module, batches) == np.concatenate(labels))
    print(f"Top-1 on {len(data)} photos, on the chip of seed {arguments.seed}; {share(in_float)} in float")
    print_table([study.heading, *study.columns], rows)


if __name__ == "__main__":
    main()
