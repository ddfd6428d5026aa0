"""`hwsim identify` on the tensor-core recordings, and on 50 random integer datapaths."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import hwsim
from benchmarks.tables import print_table
from tests.support.hidden_chips import mispredicted, random_chip, recover
from tests.support.recordings import identify_flags

CHIPS = 50


def recordings(folder: Path) -> None:
    rows = []
    for path in sorted(folder.glob("*/*/d_*.txt")):
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "hwsim", "identify", *identify_flags(path), "--json"], capture_output=True
        )
        seconds, found = time.perf_counter() - began, json.loads(done.stdout)
        changes = " ".join(f"{key}={value}" for key, value in found["changes"].items())
        rows.append(
            [f"{' '.join(path.parts[-3:-1])} to {path.stem[-4:]}", str(found["matched"]), f"{seconds:.1f}", changes]
        )
    print_table(["recording", "matched", "seconds", "found"], rows)


def integers() -> None:
    seconds, right, explained, outputs = [], 0, 0, 0
    for seed in range(CHIPS):
        (start, chip), began = random_chip(seed), time.perf_counter()
        found = recover(start, chip)
        seconds.append(time.perf_counter() - began)
        wrong, total = mispredicted(found.accelerator, chip)
        right, outputs = right + (wrong == 0), outputs + total
        rng, ports = np.random.default_rng(seed), (chip.spec.inputs.number_format, chip.spec.weights.number_format)
        a, b = (rng.integers(fmt.low, fmt.high + 1, (3000, 64)) for fmt in ports)
        explained += hwsim.identify(
            a[:, None], b[..., None], chip.matmul(a[:, None], b[..., None]).values, start=start
        ).fits
    row = [
        str(CHIPS),
        str(right),
        f"{outputs:,}",
        f"{statistics.median(seconds):.1f}",
        f"{max(seconds):.1f}",
        str(explained),
    ]
    print_table(
        ["chips", "predicted", "fresh outputs", "median s", "longest s", "explained from random operands"], [row]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, nargs="?", help="the folder that holds V100/, A100/, Ada/ and H100/")
    if folder := parser.parse_args().recordings:
        recordings(folder)
    integers()
