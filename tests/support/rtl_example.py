"""Runs examples/rtl as its users do."""

import json
import subprocess
import sys
from types import SimpleNamespace

from tests.support import ROOT

EXAMPLE = ROOT / "examples/rtl"


def run_bench(export, dumps, *options):
    """The runner's exit status, its errors, and its verdict on each case."""
    command = [sys.executable, EXAMPLE / "run.py", export, dumps, "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    cases = [SimpleNamespace(**json.loads(line)) for line in done.stdout.splitlines()]
    return SimpleNamespace(status=done.returncode, err=done.stderr, cases=cases)
