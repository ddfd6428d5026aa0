"""How long commands take to start, and what compiling the kernels adds to the first run."""

import tempfile

from benchmarks.processes import HWSIM, timed
from benchmarks.tables import print_table

COMMANDS = "--help", "formats list", "run digits-resnet", "run digits-resnet --hw h100-fp8"


def main() -> None:
    rows = []
    for command in COMMANDS:
        with tempfile.TemporaryDirectory() as cache:
            runs = [timed([*HWSIM, *command.split()], NUMBA_CACHE_DIR=cache) for _ in range(2)]
        rows.append([f"`hwsim {command}`", *(f"{run.seconds:.1f}" for run in runs)])
    print_table(["Command", "Seconds, with no kernel compiled", "The second time"], rows)


if __name__ == "__main__":
    main()
