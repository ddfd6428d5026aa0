"""The Verilog array of examples/rtl: tiles of ResNet-18 and ViT-B at two accumulator widths, and planted bugs."""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hwsim
from benchmarks.common import open_photos, photos_folder
from benchmarks.names import RESNET, VIT
from benchmarks.tables import print_table
from hwsim.models.sources import load_model
from hwsim.verify.exports import Layout, write_export
from hwsim.verify.vectors import Workload, directed
from tests.support.rtl_bugs import BUGS, SETTINGS, planted
from tests.support.rtl_example import run_bench

ACCUMULATOR_BITS = (32, 16)
CALIBRATION_PHOTOS = 16

# Icarus takes minutes for a whole layer, so each is cut to some heads, rows and columns. All of k stays.
PARTS = {
    RESNET: {
        "resnet.embedder.embedder.convolution": {"rows": slice(6272, 6384)},
        "resnet.encoder.stages.3.layers.1.layer.0.convolution": {"cols": slice(16)},
        "classifier.1": {"cols": slice(960, 1000)},
    },
    VIT: {
        "vit.layers.11.attention.q_proj": {"cols": slice(16)},
        "vit.layers.11.attention.scores": {"groups": slice(1)},
        "vit.layers.11.attention.context": {"groups": slice(1)},
    },
}


def measure(work: Workload) -> tuple[list[str], bool]:
    """A row of the table, and whether the bench passed."""
    with tempfile.TemporaryDirectory() as scratch:
        write_export(Path(scratch, "export"), [work], Layout(arrangement="tiles"))
        began = time.perf_counter()
        done = run_bench(Path(scratch, "export"), Path(scratch, "dumps"))
        seconds = time.perf_counter() - began
    if done.err:
        sys.exit(done.err)
    [case], (g, m, k, n), array = done.cases, work.sizes, work.spec.array
    tiles = g * math.ceil(k / array.rows) * math.ceil(n / array.cols)
    mismatches = case.wrong_accumulators + case.wrong_outputs
    counts = tiles, case.results, int(work.sums().overflows), mismatches, case.cycles, case.expected_cycles
    row = [work.name, f"{m}×{k}×{n}", str(work.spec.accumulator.bits), *(f"{count:,}" for count in counts)]
    return [*row, f"{seconds:.0f}"], case.passed


def real_layers(folder: Path) -> bool:
    measured = []
    for name, parts in PARTS.items():
        model = load_model(name)
        calibration, data = open_photos(folder, model)
        sim = hwsim.compile(model.module, "int8", calibration.take(CALIBRATION_PHOTOS).batches(8))
        photo, _ = next(data.batches(1))
        for layer, part in parts.items():
            # Only this layer narrows, so that it gets the inputs of a healthy network.
            for bits in ACCUMULATOR_BITS:
                trace = sim.on({"layers": {layer: {"accumulator.bits": bits}}}).trace(photo, layers=layer)[layer]
                measured.append(measure(Workload.from_trace(trace).part(**part)))
    headings = ["layer", "M×K×N", "bits", "tiles", "results", "overflows", "mismatches", "cycles", "hwsim's", "seconds"]
    print_table(headings, [row for row, _ in measured])
    return all(passed for _, passed in measured)


def planted_bugs() -> bool:
    """Each bug against the whole set of directed vectors."""
    rows, named = [], []
    with tempfile.TemporaryDirectory() as scratch:
        export = Path(scratch, "export")
        write_export(export, directed(hwsim.accelerator("int8", SETTINGS).spec), Layout(arrangement="tiles"))
        for name, bug in BUGS.items():
            dumps = Path(scratch, name, "dumps")
            cases = run_bench(export, dumps, "--design", planted(bug.edits, Path(scratch, name, "design"))).cases
            command = [sys.executable, "-m", "hwsim", "compare", export, dumps, "--json"]
            findings = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["findings"]
            first = findings[0] if findings else {}
            named.append(bug.part_of(first) == bug.finding)
            failed = f"{sum(not case.passed for case in cases)} of {len(cases)}"
            mismatches = sum(case.wrong_accumulators + case.wrong_outputs for case in cases)
            rows.append([name, failed, f"{mismatches:,}", first.get("kind", "none"), "yes" if named[-1] else "no"])
    print_table(["bug", "cases that fail", "mismatches", "first finding", "is the cause"], rows)
    return all(named)


def main() -> None:
    passed = real_layers(photos_folder(__doc__)), planted_bugs()
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
