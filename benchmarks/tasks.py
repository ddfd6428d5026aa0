"""A translator, a speech recognizer and a detector: each scored on its task, swept over accumulators, and sized."""

import argparse
import csv
import io
import json
import subprocess
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import hwsim.cli
from benchmarks.tables import print_table

SENTENCES = Path(__file__).with_name("sentences.tsv")
WIDTHS = "accumulator.bits=22,24,26"
Words = list[str | int | Path]


def speak(folder: Path) -> Path:
    """The English sentences in espeak-ng's voice, each beside its transcript."""
    folder.mkdir(exist_ok=True)
    with SENTENCES.open(encoding="utf-8", newline="") as file:
        for number, row in enumerate(csv.DictReader(file, delimiter="\t")):
            sound = folder / f"{number:02}.wav"
            subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", sound, row["source"]], check=True)
            sound.with_suffix(".txt").write_text(row["source"], encoding="utf-8")
    return folder


def document(kept: Path, words: Words) -> Any:
    """What the command prints with --json."""
    if not kept.exists():
        try:
            with redirect_stdout(io.StringIO()) as printed:
                hwsim.cli.main([*map(str, words), "--json"])
        except SystemExit as stop:
            if stop.code:
                raise
        kept.write_text(printed.getvalue(), encoding="utf-8")
    return json.loads(kept.read_text(encoding="utf-8"))


def measured(model: str, data: Words, compiling: Words, folder: Path) -> tuple[list[str], list[str]]:
    """The model's row in each table."""
    name = model.partition("/")[2]
    program = folder / f"{name}.hwsim"
    run = document(folder / f"{name}.run.json", ["run", model, *data, *compiling, "--save", program])
    # Without labels, the sweep needs the float model.
    swept = [program] if run["against"] == "labels" else [model, *compiling]
    sweep = document(folder / f"{name}.sweep.json", ["sweep", *swept, *data, "--vary", WIDTHS])
    size = document(folder / f"{name}.size.json", ["size", program, *data, "--budget", 5])

    low, high = (run["difference"] or {}).get("interval") or (None, None)
    scores = [f"{run[side]['score']:.1%}" for side in ("float", "simulated")]
    metric = run["metric_title"] + " against float" * (run["against"] == "float")
    interval = "none" if low is None else f"{low:+.1%} to {high:+.1%}"
    chosen, held_out = [layer["chosen"] for layer in size["layers"]], size["held_out"]
    sized = [f"{min(chosen)} to {max(chosen)}", f"{held_out['baseline']:.1%} to {held_out['sized']:.1%}"]
    return (
        [name, metric, str(run["samples"]), *scores, interval, f"{run['sqnr_db']:.1f}"],
        [name, *(f"{point['simulated']['score']:.1%}" for point in sweep["points"]), *sized],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder that holds eval/ and calibration/")
    parser.add_argument("--keep", type=Path, help="a folder for each command's result; those in it are not run again")
    parser.add_argument("--only", default="", help="a part of one model's name")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        jobs: dict[str, tuple[Words, Words]] = {
            "google-t5/t5-small": (
                ["--data", SENTENCES, "--limit", 16, "--max-new-tokens", 24],
                ["--prefix", "translate English to German:", "--calibration-limit", 8],
            ),
            "openai/whisper-tiny": (
                ["--data", speak(folder / "speech"), "--limit", 6, "--max-new-tokens", 24],
                ["--calibration-limit", 4, "--hw", "int8-llm"],
            ),
            "facebook/detr-resnet-50": (
                ["--data", given.photos / "eval", "--limit", 16],
                ["--calibration", given.photos / "calibration", "--image-size", 256],
            ),
        }
        rows = [measured(model, *job, folder) for model, job in jobs.items() if given.only in model]
    print_table(
        ["Model", "Metric", "Samples", "Float", "At 8 bits", "Interval of the difference", "SQNR dB"],
        [x for x, _ in rows],
    )
    print_table(
        ["Model", "22 bits", "24 bits", "26 bits", "Bits chosen", "Held-out score, before and after sizing"],
        [x for _, x in rows],
    )


if __name__ == "__main__":
    main()
