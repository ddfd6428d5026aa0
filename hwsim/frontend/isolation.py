"""Keeping a compilation apart from other threads, and from the modes that its caller has put torch in."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_lock = threading.RLock()


@contextmanager
def alone() -> Iterator[None]:
    """Around any run of a user's model, or of a float network whose numbers choose scales.

    While torch.export runs, the model holds fake weights, and the whole process convolves in another way.
    """
    with _lock:
        yield


@contextmanager
def isolated() -> Iterator[None]:
    """Alone, with new tensors on the CPU, and without autocast."""
    with alone(), ExitStack() as modes:
        if torch.get_default_device().type != "cpu":
            modes.enter_context(torch.device("cpu"))
        if torch.is_autocast_enabled("cpu"):
            modes.enter_context(torch.autocast("cpu", enabled=False))
        yield


def _renew_lock() -> None:
    """A forked child does not inherit the thread that may hold it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
