"""The Verilog array of examples/rtl: tiles of ResNet-18 and ViT-B at two accumulator widths, and planted bugs."""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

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
        "ResNet-18, first convolution": ("resnet.embedder.embedder.convolution", {"rows": slice(6272, 6384)}),
        "ResNet-18, first convolution of the last block": (
            "resnet.encoder.stages.3.layers.1.layer.0.convolution",
            {"cols": slice(16)},
        ),
        "ResNet-18, classifier": ("classifier.1", {"cols": slice(960, 1000)}),
    },
    VIT: {
        "ViT-B, last block, queries": ("vit.layers.11.attention.q_proj", {"cols": slice(16)}),
        "ViT-B, last block, one head's scores": ("vit.layers.11.attention.scores", {"groups": slice(1)}),
        "ViT-B, last block, one head's context": ("vit.layers.11.attention.context", {"groups": slice(1)}),
    },
}


def measure(work: Workload) -> list[str]:
    """The table's figures. It stops unless the design gives hwsim's results in hwsim's cycles."""
    with tempfile.TemporaryDirectory() as scratch:
        write_export(Path(scratch, "export"), [work], Layout(arrangement="tiles"))
        done = run_bench(Path(scratch, "export"), Path(scratch, "dumps"))
    if done.err:
        sys.exit(done.err)
    [case], (g, m, k, n), array = done.cases, work.sizes, work.spec.array
    if not case.passed:
        sys.exit(f"{work.name} fails at {work.spec.accumulator.bits} bits: {case}")
    tiles = g * math.ceil(k / array.rows) * math.ceil(n / array.cols)
    return [f"{m}×{k}×{n}", *(f"{count:,}" for count in (tiles, case.results, case.cycles, int(work.sums().overflows)))]


def real_layers(folder: Path) -> None:
    rows = []
    for name, parts in PARTS.items():
        model = load_model(name)
        calibration, data = open_photos(folder, model)
        sim = hwsim.compile(model.module, "int8", calibration.take(CALIBRATION_PHOTOS).batches(8))
        photo, _ = next(data.batches(1))
        for title, (layer, part) in parts.items():
            # Only this layer narrows, so that it gets the inputs of a healthy network.
            for bits in ACCUMULATOR_BITS:
                trace = sim.on({"layers": {layer: {"accumulator.bits": bits}}}).trace(photo, layers=layer)[layer]
                figures = measure(Workload.from_trace(trace).part(**part))
            rows.append([title, *figures])
    print_table(["Layer", "M×K×N", "Tiles", "Results", "Cycles", "Overflows at 16 bits"], rows)


def planted_bugs() -> None:
    """Each bug against the whole set of directed vectors."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        export = Path(scratch, "export")
        write_export(export, directed(hwsim.accelerator("int8", SETTINGS).spec), Layout(arrangement="tiles"))
        for name, bug in BUGS.items():
            dumps = Path(scratch, name, "dumps")
            cases = run_bench(export, dumps, "--design", planted(bug.edits, Path(scratch, name, "design"))).cases
            command = [sys.executable, "-m", "hwsim", "compare", export, dumps, "--json"]
            findings = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["findings"]
            first = findings[0] if findings else {}
            if bug.part_of(first) != bug.finding:
                sys.exit(f"the first finding for '{name}' is {first}")
            failed = f"{sum(not case.passed for case in cases)} of {len(cases)}"
            rows.append([name, failed, f"`{first['kind']}`", named(bug.finding)])
    print_table(["Bug", "Cases that fail", "Finding", "What it names"], rows)


def named(finding: dict[str, Any]) -> str:
    facts = finding.get("settings") or {key: value for key, value in finding.items() if key != "kind"}
    return ", ".join(f"`{key}={value}`" for key, value in facts.items())


def main() -> None:
    real_layers(photos_folder(__doc__))
    planted_bugs()


if __name__ == "__main__":
    main()
