"""ResNet-18, as trained in float, on the pcm preset: top-1 against ADC bits, and against the time since programming."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.classifiers import on_photos
from benchmarks.names import RESNET
from benchmarks.tables import print_table
from hwsim.graph.tables import share
from hwsim.models.evaluate import evaluate

BATCH_SIZE = 10
DAY = 86_400
ADC_BITS = 4, 5, 6, 7, 8
TIMES = {"an hour": 3600, "a day": DAY, "a month": 30 * DAY, "a year": 365 * DAY}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder that holds eval/ and calibration/")
    parser.add_argument("--seed", type=int, default=0, help="the chip, which is the same one at every point")
    given = parser.parse_args()
    model = on_photos(RESNET, given.photos)
    sim = model.compiled("pcm", {"seed": given.seed})

    def top1(changes: dict[str, Any]) -> str:
        return share(evaluate(sim.on(changes), model.data, batch_size=BATCH_SIZE).simulated.top1)

    rows = [
        [str(bits), top1({"adc.bits": bits, "macro.effects": False}), top1({"adc.bits": bits})] for bits in ADC_BITS
    ]
    print_table(["ADC bits", "Ideal cells", "PCM cells, just programmed"], rows)
    rows = [
        [name, *(top1({"cells.time": seconds, "cells.compensate_drift": is_on}) for is_on in (True, False))]
        for name, seconds in TIMES.items()
    ]
    print_table(["Since programming", "Compensated", "Not compensated"], rows)


if __name__ == "__main__":
    main()
