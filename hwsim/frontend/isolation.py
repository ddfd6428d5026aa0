"""Keeping a compilation apart from other threads, and from the modes that its caller has put torch in."""

import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

import torch

from hwsim.errors import ignoring_warnings

_TORCH_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_lock = threading.RLock()


@contextmanager
def alone() -> Iterator[None]:
    """Hold the lock that any run of a user's model needs, or of a float network whose numbers choose scales.

    While torch.export runs, the model holds fake weights, and the whole process convolves in another way.
    """
    with _lock:
        yield


@contextmanager
def isolated() -> Iterator[None]:
    """Run `alone`, with new tensors on the CPU that can take gradients, and without autocast."""
    with alone(), ExitStack() as modes:
        if torch.get_default_device().type != "cpu":
            modes.enter_context(torch.device("cpu"))
        if torch.is_autocast_enabled("cpu"):
            modes.enter_context(torch.autocast("cpu", enabled=False))
        if torch.is_inference_mode_enabled():
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.no_grad())
        yield


class _Mute:
    """As a logging filter and as stderr, it drops what the thread that made it has to say."""

    def __init__(self) -> None:
        self._stream = sys.stderr
        self.thread: int | None = threading.get_ident()

    def filter(self, record: logging.LogRecord) -> bool:
        return threading.get_ident() != self.thread

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self.thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def muted() -> Iterator[None]:
    """Silence this thread's warnings, log records and stderr. Other threads are still heard.

    Exporting and loading a model both run in here, so this is also where torch gets its temporary folder.
    """
    with alone(), _temporary_folder_named(), ignoring_warnings(), ExitStack() as undo:
        mute: Any = _Mute()
        undo.callback(setattr, mute, "thread", None)  # A handler that is made meanwhile keeps it as its stream.
        undo.enter_context(redirect_stderr(mute))
        for logger in (logging.root, *logging.root.manager.loggerDict.values()):
            for handler in getattr(logger, "handlers", ()):
                handler.addFilter(mute)
                undo.callback(handler.removeFilter, mute)
        yield


@contextmanager
def _temporary_folder_named() -> Iterator[None]:
    """torch.export asks for a temporary folder but writes nothing, so on a read-only system any folder stands in."""
    with ExitStack() as undo:
        try:
            tempfile.gettempdir()
        except FileNotFoundError:
            undo.callback(setattr, tempfile, "tempdir", None)
            tempfile.tempdir = sys.prefix
            if _TORCH_CACHE not in os.environ:
                undo.callback(os.environ.pop, _TORCH_CACHE)
                os.environ[_TORCH_CACHE] = sys.prefix
        yield


def _renew_lock() -> None:
    """A forked child does not inherit the thread that may hold it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
