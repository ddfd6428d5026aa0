"""How long commands take on their first run after installing, and on their second."""

import argparse
import compileall
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import timed
from benchmarks.tables import print_table

COMMANDS = "--help", "formats list", "demo", "run digits-resnet", "run digits-resnet --hw h100-fp8"


def first_and_second(checkout: Path, command: str) -> list[float]:
    """The package is copied and compiled to bytecode, as pip would, and has no kernels or other caches."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(checkout / "hwsim", Path(folder, "hwsim"), ignore=shutil.ignore_patterns("__pycache__"))
        compileall.compile_dir(folder, quiet=1)
        places = dict.fromkeys(("PYTHONPATH", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), folder)
        return [timed([sys.executable, "-P", "-m", "hwsim", *command.split()], **places).seconds for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("other", nargs="?", type=Path, help="another checkout, to compare with")
    parser.add_argument("--command", action="append", help="a command to time, in place of the usual ones")
    given, rows = parser.parse_args(), []
    for command in given.command or COMMANDS:
        own = first_and_second(Path(__file__).parent.parent, command)
        rows.append([f"`hwsim {command}`", *(f"{seconds:.1f}" for seconds in own)])
        if given.other:
            pairs = zip(own, first_and_second(given.other, command), strict=True)
            rows[-1][1:] = [f"{new:.1f}, {new / old:.2f} of the other's {old:.1f}" for new, old in pairs]
    print_table(["Command", "Seconds, with no kernel compiled", "The second time"], rows)


if __name__ == "__main__":
    main()
