"""Ctrl-C and SIGTERM, as real signals to a process of their own."""

import signal
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

# A plug-in runs before any command, and needs no torch.
PREAMBLE = """
import atexit, contextlib, gc, os, sys, time
from hwsim.io.writing import replacing

def wait():
    print("ready", file=sys.stderr, flush=True)
    while True:
        time.sleep(0.01)

class Finalized:
    def __del__(self):
        wait()

class FreedTwice:
    # As llvmlite's objects are, between a call that consumes them and the note of that.
    is_exiting = False
    def __del__(self):
        self.is_exiting or os._exit(139)

atexit.register(setattr, FreedTwice, "is_exiting", True)

with replacing("out.txt") as scratch:
    scratch.write_text("half")
"""
PLUG_INS = {
    "plain": "wait()",
    "dropped by a finalizer": "Finalized(); time.sleep(0.3); wait()",
    "beside an object that must not be freed": (
        "with contextlib.suppress(BaseException): (lambda module: wait())(FreedTwice())\n    gc.collect(); wait()"
    ),
    "swallowed": "with contextlib.suppress(BaseException): wait()\n    wait()",
    "turned into another error": "try: wait()\n    except BaseException: raise ImportError('no such module')",
    "with a slow clean-up": "try: wait()\n    finally: time.sleep(0.3); print('clean', file=sys.stderr)",
}


def interrupted(folder, arguments, cue, number=signal.SIGINT):
    """The status and what is said after the cue."""
    with subprocess.Popen(
        [sys.executable, "-m", "hwsim", *arguments],
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits SIG_IGN.
    ) as process:
        try:
            assert process.stderr.readline() == cue
            time.sleep(0.05)
            process.send_signal(number)
            return process.wait(60), process.stderr.read().replace(cue, "")
        finally:
            process.kill()


@pytest.mark.parametrize(("name", "number"), [*((name, signal.SIGINT) for name in PLUG_INS), ("plain", signal.SIGTERM)])
def test_a_signal_stops_a_command_and_keeps_the_old_file(tmp_path, name, number):
    (tmp_path / "busy.py").write_text(f"{PREAMBLE}    {PLUG_INS[name]}\n")
    (tmp_path / "out.txt").write_text("old")
    status, said = interrupted(tmp_path, ["--plugin", "busy.py", "presets"], "ready\n", number)
    assert (status, said) == (128 + number, "clean\n" * ("clean" in name))
    assert {path.name for path in tmp_path.iterdir()} == {"busy.py", "out.txt"}
    assert (tmp_path / "out.txt").read_text() == "old"


def test_a_clean_up_that_hangs_is_cut_short(tmp_path):
    hurry = "import hwsim.cli.process; hwsim.cli.process._MOST_SECONDS = 0.2"
    (tmp_path / "busy.py").write_text(f"{hurry}{PREAMBLE}try: wait()\nfinally: time.sleep(600)\n")
    assert interrupted(tmp_path, ["--plugin", "busy.py", "presets"], "ready\n") == (130, "")
