"""`hwsim identify` on recordings of GPUs, a CPU and open RTL, and on 50 random integer datapaths."""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import numpy as np

import hwsim
from benchmarks.processes import HWSIM, timed
from benchmarks.tables import print_table
from hwsim.spec.keys import as_typed
from tests.support.hidden_chips import mispredicted, random_chip, recover
from tests.support.recordings import RECORDED_CHIPS, identify_flags

CHIPS = 50


def recordings(folder: Path) -> None:
    rows = []
    for gpu in sorted(path for path in folder.iterdir() if any(path.glob("*/d_*.txt"))):
        runs = [timed([*HWSIM, "identify", *identify_flags(path), "--json"]) for path in sorted(gpu.glob("*/d_*.txt"))]
        matched = min(json.loads(run.output)["matched"] for run in runs)
        seconds = statistics.median(run.seconds for run in runs)
        rows.append([gpu.name, str(len(runs)), f"{matched:,}", f"{seconds:.1f}"])
    print_table(["GPU", "Sets of 5,000 lines", "Fewest lines matched", "Median seconds"], rows)


def other_chips(data: Path) -> None:
    rows = []
    for name, chip in RECORDED_CHIPS.items():
        began = os.times()
        found = json.loads(timed([*HWSIM, "identify", *chip.flags(data), "--json"]).output)
        seconds = sum(os.times()[2:4]) - sum(began[2:4])  # The child's user and system time.
        if found["preset"] or found["multiplier"]:
            what = (
                f"the preset `{found['preset']}`"
                if found["preset"]
                else f"a multiplier that {found['multiplier']['rule']}"
            )
        else:
            what = ", ".join(f"`{key}: {as_typed(x)}`" for key, x in found["changes"].items()) or "no change"
        rows.append([name, f"{found['matched']:,} of {found['total']:,}", f"{seconds:.1f}", what])
    print_table(["Recording", "Outputs matched", "CPU seconds", "Found"], rows)


def integers() -> None:
    seconds, right, explained, outputs = [], 0, 0, 0
    for seed in range(CHIPS):
        (start, chip), began = random_chip(seed), time.process_time()
        found = recover(start, chip)
        seconds.append(time.process_time() - began)
        wrong, total = mispredicted(found.accelerator, chip)
        right, outputs = right + (wrong == 0), outputs + total
        rng, ports = np.random.default_rng(seed), (chip.spec.inputs.number_format, chip.spec.weights.number_format)
        a, b = (rng.integers(fmt.low, fmt.high + 1, (3000, 64)) for fmt in ports)
        explained += hwsim.identify(
            a[:, None], b[..., None], chip.matmul(a[:, None], b[..., None]).values, start=start
        ).fits
    rows = [
        ["specs that predict every fresh directed output", str(right)],
        ["fresh directed outputs", f"{outputs:,}"],
        ["median CPU seconds of a search", f"{statistics.median(seconds):.1f}"],
        ["datapaths that get a matching spec from 3,000 random dot products alone", str(explained)],
    ]
    print_table(["Over 50 random integer datapaths", "Measured"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "recordings", type=Path, nargs="?", help="the folder tensor-cores, with rtl/ and x86/ beside it"
    )
    if folder := parser.parse_args().recordings:
        recordings(folder)
        other_chips(folder.parent)
    integers()
