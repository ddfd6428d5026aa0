"""The CPU, and the versions of the libraries that hwsim runs on or is compared with."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

from benchmarks.tables import print_table
from hwsim.arith.tile import VNNI, for_bytes, instruction_sets

LIBRARIES = "torch", "numpy", "numba", "transformers"
PEERS = "onnxruntime", "torchao", "brevitas", "aihwkit", "ml_dtypes", "gfloat", "apytypes", "mmaemu"


def has_vnni() -> bool:
    return for_bytes(instruction_sets()[0]) == VNNI


def cpu_name() -> str:
    cpu = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", cpu.read_text() if cpu.exists() else "", re.M))
    name = facts.get("model name", platform.processor() or platform.machine())
    # A virtual machine may hide the rest of the name.
    return f"{name} (family {facts['cpu family']}, model {facts['model']})" if "cpu family" in facts else name


def versions(packages: tuple[str, ...]) -> str:
    return ", ".join(f"{name} {found.version}" for name in packages for found in metadata.distributions(name=name))


def main() -> None:
    rows = [
        ["CPU", f"{cpu_name()}, {os.cpu_count()} cores"],
        ["Widest kernels", f"`{instruction_sets()[0]}`, {'with' if has_vnni() else 'without'} AVX-512 VNNI"],
        ["Libraries", versions(LIBRARIES)],
        ["Compared with", versions(PEERS)],
    ]
    print_table(["Machine", "Used for the timings"], rows)


if __name__ == "__main__":
    main()
