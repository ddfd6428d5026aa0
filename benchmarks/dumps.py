"""`hwsim compare` on dumps of 10 million lines, beside `wc -w`: whole commands, start-up included."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.processes import HWSIM, timed
from benchmarks.tables import print_table

ROWS, DEPTH, COLS, ROUNDS = 40_000, 8, 250, 3


def write_files(folder: Path, rows: int) -> None:
    import numpy as np

    import hwsim
    from hwsim.engine.output import OutputStage
    from hwsim.engine.quant_params import QuantParams
    from hwsim.verify.exports import Layout, write_export
    from hwsim.verify.vectors import Signal, Workload
    from hwsim.verify.vectors.layers import output_stage_tensors
    from hwsim.verify.words import Word

    spec, rng = hwsim.accelerator("int8", {"array.cols": 10}).spec, np.random.default_rng(0)
    grid = QuantParams.whole(hwsim.IntegerFormat(8), 1)
    a, b = (Signal(rng.integers(-128, 128, shape), Word(8)) for shape in ((1, rows, DEPTH), (1, DEPTH, COLS)))
    tensors = {"inputs": a, "weights": b} | output_stage_tensors(
        OutputStage(spec, (np.full((1, 1, 1), 1 / 300),), grid)
    )
    workload = Workload("fc", spec, tensors, grid)
    export = write_export(folder / "golden", [workload], Layout("tiles"))
    write_export(folder / "narrow", [workload.on(spec.updated({"accumulator.bits": 16}))], Layout("tiles"))
    sums = export.cases[0].in_file_order("accumulators").ravel()
    (folder / "decimal.txt").write_text("".join(f"{x}\n" for x in sums.tolist()))
    (folder / "stuck.hex").write_text("".join(f"{x:08x}\n" for x in (sums | 32).view(np.uint32).tolist()))
    for name in ("accumulators", "outputs"):
        (folder / f"{name}.hex").write_bytes((folder / f"golden/fc/{name}.hex").read_bytes())


def make_dumps(folder: str, rows: int) -> None:
    """In a process of its own, since a child's peak memory starts at its parent's."""
    subprocess.run([sys.executable, "-m", "benchmarks.dumps", folder, str(rows)], check=True)


def jobs(folder: Path) -> Iterator[tuple[str, Path, list[str]]]:
    golden, narrow = str(folder / "golden"), folder / "narrow/fc/accumulators.hex"
    sums = [golden, "--tensor", "accumulators"]
    yield "32-bit hex, equal", folder / "accumulators.hex", sums
    yield "8-bit hex, equal", folder / "outputs.hex", [golden]
    yield "decimal, equal", folder / "decimal.txt", sums
    yield "32-bit hex, a stuck bit, named", folder / "stuck.hex", sums
    yield "16-bit hex, a narrow accumulator, named", narrow, [*sums, "--bits", "16"]
    yield "32-bit hex, with a tolerance", folder / "stuck.hex", [*sums, "--tolerance", "32"]
    yield "two plain files, a stuck bit, named", folder / "stuck.hex", [str(folder / "accumulators.hex"), "--signed"]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        make_dumps(folder, ROWS)
        for title, dump, (expected, *flags) in jobs(Path(folder)):
            commands = ["wc", "-w", str(dump)], [*HWSIM, "compare", expected, str(dump), *flags]
            runs = [[timed(command, LC_ALL="C.UTF-8") for command in commands] for _ in range(ROUNDS)]
            counting, comparing = (statistics.median(run[side].seconds for run in runs) for side in (0, 1))
            peak = max(run[1].peak_bytes for run in runs)
            rows.append([title, f"{comparing:.1f}", f"{comparing / counting:.1f}", f"{peak / 1e9:.2f}"])
    print_table(["`hwsim compare`", "Seconds", "Times `wc -w`'s time", "Peak GB"], rows)


if __name__ == "__main__":
    write_files(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else main()
