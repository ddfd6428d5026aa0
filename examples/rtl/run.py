"""Runs each case of an export on the Verilog design, and saves what the design gave.

Exit status 1 means a mismatch, and 2 an export that cannot be run. It needs Icarus Verilog, but not hwsim.
"""

import argparse
import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from design_parameters import DESIGN, Unsupported, design_parameters

BENCH = Path(__file__).resolve().parent / "bench.v"
FIXED_WIDTHS = {"bias": 64, "multipliers": 32, "shifts": 8}

Case = dict[str, Any]
Parameters = dict[str, int | str]


@dataclass(frozen=True)
class Outcome:
    """The bench's verdict on one case. Results include the padding of the last n tile."""

    name: str
    passed: bool
    results: int
    wrong_accumulators: int
    wrong_outputs: int
    cycles: int
    expected_cycles: int

    def __str__(self) -> str:
        return (
            f"{'PASS' if self.passed else 'FAIL'} {self.name}: {self.results} results, {self.wrong_accumulators} wrong "
            f"accumulators, {self.wrong_outputs} wrong outputs; {self.cycles} cycles, {self.expected_cycles} expected"
        )


def read_cases(export: Path) -> list[Case]:
    path = export / "manifest.json"
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise Unsupported(f"cannot read {path}: {error}") from error
    if manifest.get("version") != 1:
        raise Unsupported(f"{path} is not a manifest of version 1")
    if manifest["layout"]["arrangement"] != "tiles":
        raise Unsupported("the bench reads tiles; export with --layout tiles")
    if manifest["layout"]["skew"]:
        raise Unsupported("the design skews its own inputs; export without --skew")
    return manifest["cases"]


def bench_parameters(case: Case, cases: list[Case]) -> Parameters:
    """Memories are sized for all of `cases`, so that cases on the same datapath share a build."""
    tensors = case["tensors"]
    words = {name: (tensor["bits"], tensor["signed"]) for name, tensor in tensors.items()}
    rows = max(other["sizes"]["m"] for other in cases)
    parameters = design_parameters(
        case["spec"], words["inputs"], words["weights"], words.get("outputs", (8, True)), rows
    )
    for name, tensor in tensors.items():
        if "hex" not in tensor["files"]:
            raise Unsupported("the bench reads hex files, and the export has none")
        if (tensor["lanes"], tensor["lane_bits"]) != (1, FIXED_WIDTHS.get(name, tensor["bits"])):
            raise Unsupported(f"the bench reads one number a line at its port's width, which {name} does not have")
    depth = max(math.prod(tensor["shape"]) for other in cases for tensor in other["tensors"].values())
    return parameters | {"DEPTH": depth}


def plusargs(case: Case) -> list[str]:
    groups, n_tiles, k_tiles, *_ = case["tensors"]["weights"]["shape"]
    job = {"groups": groups, "n_tiles": n_tiles, "k_tiles": k_tiles, "rows": case["sizes"]["m"]}
    job |= {"bias_by_row": case["tensors"]["bias"]["shape"][2] > 1, "cycles": case["cycles"]}
    if case["output_stage"]:
        job |= {key: case["output_stage"][key] for key in ("zero_point", "low", "high")}
    return [f"+{key}={int(value)}" for key, value in job.items()]


def call(command: list[str | Path], folder: Path) -> str:
    if not shutil.which(command[0]):
        raise Unsupported(f"{command[0]} is not on the path; install Icarus Verilog")
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise Unsupported(f"{command[0]} failed:\n{done.stdout}")
    return done.stdout


def build(parameters: Parameters, design: Path, program: Path) -> None:
    overrides = [f"-Pbench.{key}={value}" for key, value in parameters.items()]
    sources = [BENCH, *sorted(design.resolve().glob("*.v"))]
    call(["iverilog", "-g2012", "-s", "bench", "-o", program, *overrides, *sources], program.parent)


def simulate(program: Path, case: Case, export: Path, dumps: Path, trace: bool) -> Outcome:
    # The bench sees only fixed names in a folder of its own, since Verilog strings cannot hold every path.
    paths = {name: tensor["files"]["hex"]["path"] for name, tensor in case["tensors"].items()}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for tensor, path in paths.items():
            shutil.copyfile(export / path, folder / f"{tensor}.hex")
        log = call(["vvp", "-n", program, *plusargs(case), *(["+trace"] if trace else [])], folder)
        verdict = re.fullmatch(r"(PASS|FAIL) (.*)\n", log)
        if not verdict:  # Any other line is a warning, as of a file that is too short.
            raise Unsupported(f"{case['name']}: the bench says\n{log.rstrip()}")
        (dumps / case["folder"]).mkdir(parents=True, exist_ok=True)
        for tensor in paths.keys() & {"accumulators", "outputs"}:
            shutil.copyfile(folder / f"measured_{tensor}.hex", dumps / paths[tensor])
        if trace:
            shutil.copyfile(folder / "trace.csv", dumps / case["folder"] / "trace.csv")
    counts = {key: int(count) for key, count in re.findall(r"(\w+)=(\d+)", verdict[2])}
    return Outcome(case["name"], verdict[1] == "PASS", **counts)


def run_export(export: Path, dumps: Path, design: Path = DESIGN, trace: bool = False) -> Iterator[Outcome]:
    cases = read_cases(export)
    if (dumps / "manifest.json").exists():
        raise Unsupported(f"{dumps} is an export, whose expected results the dumps would replace")
    plans = []
    for case in cases:
        try:
            plans.append(bench_parameters(case, cases))
        except Unsupported as error:
            raise Unsupported(f"{case['name']}: {error}") from None
    with tempfile.TemporaryDirectory() as builds:
        for case, parameters in zip(cases, plans, strict=True):
            program = Path(builds, f"{plans.index(parameters)}.vvp")
            if not program.exists():
                build(parameters, design, program)
            yield simulate(program, case, export, dumps, trace)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="a folder from hwsim export --layout tiles")
    parser.add_argument("dumps", type=Path, help="the folder for the design's results")
    parser.add_argument("--design", type=Path, default=DESIGN, help="a folder of .v files to run in its place")
    parser.add_argument("--trace", action="store_true", help="also save every PE's registers in every cycle")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each case")
    options = parser.parse_args(arguments)
    status = 0
    try:
        for outcome in run_export(options.export, options.dumps, options.design, options.trace):
            print(json.dumps(asdict(outcome)) if options.json else outcome, flush=True)
            status |= not outcome.passed
    except (Unsupported, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return status


if __name__ == "__main__":
    sys.exit(main())
