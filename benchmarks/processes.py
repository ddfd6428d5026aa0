"""Timing whole commands. It imports little, since a child's peak memory starts at its parent's."""

import os
import subprocess
import sys
import time
from typing import NamedTuple

HWSIM = [sys.executable, "-m", "hwsim"]


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def timed(command: list[str], **environment: str) -> Cost:
    """Status 1, which reports a difference, is no failure."""
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1) or not output:
        raise SystemExit(f"{command} failed")
    return Cost(time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output)
