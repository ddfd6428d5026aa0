"""What ten times the images, tokens or dump lines cost in time and in memory."""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.dumps import COLS, make_dumps
from benchmarks.names import RESNET, SMOLLM, VIT
from benchmarks.processes import HWSIM, timed
from benchmarks.tables import print_table

# The seconds of the work alone, or 0 if they are not reported; those of the whole command; and its peak bytes.
Costs = tuple[float, float, int]


def run(model: str, part: str, *flags: object) -> Costs:
    cost = timed([*HWSIM, "run", model, *map(str, flags), "--json"])
    return json.loads(cost.output)[part]["seconds"], cost.seconds, cost.peak_bytes


def compare(lines: int) -> Costs:
    with tempfile.TemporaryDirectory() as folder:
        make_dumps(folder, lines // COLS)
        cost = timed([*HWSIM, "compare", f"{folder}/golden", f"{folder}/stuck.hex", "--tensor", "accumulators"])
    return 0, cost.seconds, cost.peak_bytes


def row(title: str, count: int, job: Callable[[int], Costs]) -> list[str]:
    job(count)  # Compiles the kernels.
    (work, whole, peak), (more_work, more_whole, higher_peak) = job(count), job(10 * count)
    ratios = f"{more_work / work:.1f}" if work else "", f"{more_whole / whole:.1f}"
    return [title.format(f"{count:,}"), *ratios, f"{peak / 1e9:.2f}", f"{higher_peak / 1e9:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder that holds eval/ and calibration/")
    parser.add_argument("text", type=Path, help="a folder that holds wikitext2-test.txt and wikitext2-valid.txt")
    given = parser.parse_args()
    photos = "--data", given.photos / "eval", "--calibration", given.photos / "calibration", "--calibration-limit", 8
    text, prompt = ("--data", given.text / "wikitext2-test.txt"), ("--prompt", "1, 2, 3,")
    with tempfile.TemporaryDirectory() as folder:
        saved, calibration = f"{folder}/smol.hwsim", given.text / "wikitext2-valid.txt"
        flags = "--hw", "int8-llm", "--calibration", calibration, "--calibration-limit", 1, "--save", saved
        run(SMOLLM, "simulated", *text, *flags, "--limit", 1)
        jobs = {
            "{} photos, ResNet-18": (16, lambda n: run(RESNET, "simulated", *photos, "--limit", n)),
            "{} photos, ViT-B": (16, lambda n: run(VIT, "simulated", *photos, "--limit", n)),
            "{} tokens scored": (1024, lambda n: run(saved, "simulated", *text, "--limit", n // 512)),
            "{} tokens generated": (
                25,
                lambda n: run(saved, "generation", *prompt, "--max-new-tokens", n),
            ),
            "{} dump lines, with a stuck bit": (1_000_000, compare),
        }
        rows = [row(title, *job) for title, job in jobs.items()]
    print_table(
        ["Smaller workload", "Simulation time grows by", "Command time grows by", "Peak GB", "On ten times as much"],
        rows,
    )


if __name__ == "__main__":
    main()
