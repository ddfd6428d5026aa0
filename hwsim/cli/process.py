"""What can happen to a command's process: a signal, or a pipe that its reader closes.

Ctrl-C and a scheduler's SIGTERM end a command by unwinding it, so that it leaves nothing half-written.
"""

import _thread
import gc
import io
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

_REPEAT_SECONDS = 0.1
_MOST_SECONDS = 5


class _Stop(KeyboardInterrupt):
    """No `except Exception` takes it, and libraries that clean up after Ctrl-C do."""


# They keep the interrupted frames alive. LLVM may have just taken over a module there, which llvmlite would free again.
_raised: list[_Stop] = []


def _is_unwinding() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, _Stop):
        error = error.__context__
    return error is not None


def _insist(number: signal.Signals) -> None:
    """Python drops an exception in a finalizer or a callback from C, and numba's compiler runs many of both."""
    deadline = time.monotonic() + _MOST_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_REPEAT_SECONDS)
        _thread.interrupt_main(number)
    os._exit(128 + number)  # Cleaning up hangs, as it does on a cluster that has stopped answering.


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Inside this block, a signal ends the process with the status that a shell would give, and no message."""
    received: list[int] = []
    is_running = True

    def stop(number: int, frame: object) -> None:
        if not received:
            received.append(number)
            sys.unraisablehook = lambda _: None
            # Not a Thread, whose locks the interrupted code may hold.
            _thread.start_new_thread(_insist, (signal.Signals(number),))
        if is_running and not _is_unwinding():
            _raised.append(_Stop())
            raise _raised[-1]

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As it is for a shell's background job.
            signal.signal(number, stop)
    try:
        yield
    finally:
        is_running = False
        gc.freeze()  # Or Python spends a second on collecting torch's modules.
        if received:
            sys.exit(128 + received[0])


class _Pipe(io.FileIO):
    """A reader that has seen enough, as `head` does, changes neither the command's work nor its exit status."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def outliving_its_reader(stream: TextIO) -> TextIO:
    if stream is None or stream.isatty():
        return stream
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)
