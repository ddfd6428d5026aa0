"""Printing results as the manual carries them."""

import platform
import re
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

_ALWAYS_NAMED = ("torch", "numpy", "numba")
_PEERS = ("transformers", "torchao", "ml_dtypes", "gfloat", "apytypes", "mmaemu", "onnxruntime", "brevitas", "aihwkit")


@cache
def _print_setting() -> None:
    """The CPU, and the version of each peer that this benchmark has imported."""
    from hwsim.arith.tile import instruction_sets

    cpu = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", cpu.read_text() if cpu.exists() else "", re.M))
    name = facts.get("model name", platform.processor() or platform.machine())
    if "cpu family" in facts:  # A virtual machine may hide the rest of the name.
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    versions = []
    for package in (*_ALWAYS_NAMED, *(peer for peer in _PEERS if peer in sys.modules)):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    print(f"{name}, {instruction_sets()[0]}; {', '.join(versions)}\n")


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    _print_setting()
    head, *body = (f"| {' | '.join(row)} |" for row in (headings, *rows))
    print(head, "|---" * len(headings) + "|", *body, "", sep="\n", flush=True)
