"""Keeping other libraries' chatter off the terminal."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hwsim.errors import ignoring_warnings

_turn = threading.RLock()


@contextmanager
def quietly() -> Iterator[None]:
    """Drop all logs and warnings, even those that transformers and torchao give on import.

    Threads take turns, since logging is switched for the whole process, as are some things that the loaders set.
    """
    with _turn, ignoring_warnings():
        previous = logging.root.manager.disable
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(previous)
