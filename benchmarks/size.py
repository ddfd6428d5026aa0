"""What `hwsim size` chooses for ResNet-18, and how many passes over the photos it takes."""

import argparse
from pathlib import Path

from benchmarks.classifiers import on_photos
from benchmarks.names import RESNET
from benchmarks.tables import print_table
from hwsim.explore.sizing import size

SIZED = {"accumulators": "accumulator", "weights": "precision"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder that holds eval/ and calibration/")
    parser.add_argument("--limit", type=int, default=100, help="photos to size on")
    parser.add_argument("--budget", type=float, default=1.0)
    given = parser.parse_args()

    resnet, rows = on_photos(RESNET, given.photos), []
    sim, photos = resnet.compiled("int8"), resnet.data.take(given.limit)
    for title, what in SIZED.items():
        found = size(sim, photos, what, given.budget, capture=resnet.capture)
        chosen = [layer.chosen for layer in found.layers]
        scores = [f"{half.baseline:.0%} to {half.sized:.0%}" for half in (found.search, found.held_out)]
        rows.append([title, f"{found.runs:.1f}", " to ".join(map(str, sorted({min(chosen), max(chosen)}))), *scores])
    print_table(["Sized", "Passes", "Bits chosen", "Top-1 on the searched half", "On the held-out half"], rows)


if __name__ == "__main__":
    main()
