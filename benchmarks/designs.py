"""A sweep of 200 array shapes and memory sizes on ResNet-18, against one run. Both are whole commands."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common import median_seconds, photos_folder
from benchmarks.names import RESNET
from benchmarks.tables import print_table

TABLE = Path(__file__).parent.parent / "examples/costs/45nm.yaml"
VARIED = (
    *(f"array.{side}=8,16,32,64,128" for side in ("rows", "cols")),
    "memory.sram_kib=128,192,256,384,512,768,1024,2048",
)


def main(folder: Path) -> None:
    shared = [RESNET, "--data", folder / "eval", "--limit", "100", "--calibration", folder / "calibration"]
    shared += ["--set", "array.clock_mhz=1000", "--set", "memory.dram_gb_per_s=12.8", "--energy", TABLE, "--force"]
    with tempfile.TemporaryDirectory() as scratch:

        def command(name: str, *words: str) -> None:
            arguments = [name, *shared, *words, "--report", Path(scratch, "page.html")]
            subprocess.run([sys.executable, "-m", "hwsim", *arguments], check=True, capture_output=True)

        one = partial(command, "run", "--set", "memory.sram_kib=512")
        many = partial(command, "sweep", *(word for key in VARIED for word in ("--vary", key)))
        run_seconds, sweep_seconds = median_seconds([one, many], 1)
    row = ["100", f"{run_seconds:.1f}", f"{sweep_seconds:.1f}", f"{sweep_seconds / run_seconds:.2f}"]
    print_table(["Photos", "Seconds for one run", "For 200 designs", "Ratio"], [row])


if __name__ == "__main__":
    main(photos_folder(__doc__))
