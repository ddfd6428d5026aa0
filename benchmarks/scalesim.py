"""DRAM traffic and cycles of single layers, beside SCALE-Sim 3's.

SCALESIM_PYTHON names a Python that has `scalesim==3.0.0` and numpy below 2.3.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import suppress
from itertools import product
from pathlib import Path

import torch
from torch import nn

import hwsim
from benchmarks.tables import print_table
from hwsim.explore.costs import costs

SIDE, BYTES_A_CYCLE, KIB = 64, 32, (32, 128, 1024)
MOST_SECONDS = 120
JOB = Path(__file__).with_name("scalesim_job.py")
# The input's height and width with its padding, the filter's, channels, filters and stride, as SCALE-Sim takes them.
LAYERS = {
    "ResNet-18, 3×3 of 128": [30, 30, 3, 3, 128, 128, 1],
    "ViT-B, projection": [197, 768, 1, 768, 1, 768, 1],
    "ViT-B, one head's scores": [197, 64, 1, 64, 1, 197, 1],
}


def compiled(layer: list[int]) -> hwsim.Simulation:
    """The layer, with a small one after it, so that its outputs are 8-bit codes as SCALE-Sim's are."""
    height, width, *size, channels, filters, stride = layer
    if channels == 1:
        model, x = nn.Sequential(nn.Linear(width, filters, False), nn.Linear(filters, 1)), torch.randn(2, height, width)
    else:
        model = nn.Sequential(nn.Conv2d(channels, filters, size, stride, bias=False), nn.Conv2d(filters, 1, 1))
        x = torch.randn(2, channels, height, width)
    return hwsim.compile(model, "int8", [x]).on({"array": {"rows": SIDE, "cols": SIDE, "clock_mhz": 1000}})


def main(kept: Path | None) -> None:
    known = json.loads(kept.read_text("utf-8")) if kept and kept.exists() else {}

    def theirs(*settings: object) -> dict[str, int] | None:
        if (key := json.dumps([*settings[:3], SIDE, BYTES_A_CYCLE, settings[3]])) not in known:
            command = [os.environ.get("SCALESIM_PYTHON", sys.executable), "-P", JOB, key]
            known[key] = None
            with suppress(subprocess.TimeoutExpired):
                done = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=MOST_SECONDS)
                known[key] = json.loads(done.stdout.splitlines()[-1])
            if kept:
                kept.write_text(json.dumps(known), "utf-8")
        return known[key]

    rows = []
    for name, layer in LAYERS.items():
        sim = compiled(layer)
        for dataflow, kib in product(("ws", "os", "is"), KIB):
            memory = dict.fromkeys(("input_kib", "weight_kib", "output_kib"), kib) | {"dram_gb_per_s": BYTES_A_CYCLE}
            own = costs(sim.on({"array.dataflow": dataflow, "memory": memory})).layers[0]
            free, limited = (theirs(layer, dataflow, kib, mode) for mode in ("CALC", "USER"))
            parts = [free[key] / 1e3 for key in ("inputs", "weights", "outputs")]
            traffic = [f"{own.dram_bits / 8e3:,.0f}", f"{sum(parts):,.0f}", " + ".join(f"{x:,.0f}" for x in parts)]
            cycles = [f"{own.cycles:,}", f"{own.stall_cycles:,}"]
            cycles += [f"{limited['cycles']:,}", f"{limited['stalls']:,}"] if limited else ["unfinished", ""]
            rows.append([name, f"`{dataflow}`", str(kib), *traffic, *cycles])
    print_table(
        [
            "Layer",
            "Dataflow",
            "KiB each",
            "DRAM kB",
            "SCALE-Sim's",
            "Its inputs, weights and outputs",
            "Cycles",
            "Stalls",
            "SCALE-Sim's cycles",
            "Its stalls",
        ],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="a JSON file that keeps SCALE-Sim's counts, and resumes from them")
    main(parser.parse_args().results)
