"""Errors that a user can cause. Each message is one line that names the cause."""

import difflib
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import cast


class HwsimError(Exception):
    """Base of every error that bad input can cause."""


class FormatError(HwsimError, ValueError):
    """An unknown number format, or a value or code that a format cannot hold."""


class SpecError(HwsimError, ValueError):
    """An accelerator description that is malformed or cannot be simulated exactly."""


class OperandError(HwsimError, ValueError):
    """Operands whose shapes, formats or scales do not suit the accelerator or the program."""


class RegisterOverflowError(HwsimError, OverflowError):
    """A register whose overflow mode is `error` overflowed."""


class ModelError(HwsimError):
    """A model that cannot be found, exported or mapped to the accelerator."""


class DataError(HwsimError, ValueError):
    """Samples or labels that are missing or unusable."""


class FileError(HwsimError):
    """A file that cannot be read or written."""


class UnknownNameError(HwsimError, KeyError):
    """A layer or a stage that was looked up and does not exist."""

    __str__ = Exception.__str__


class HwsimWarning(UserWarning):
    """The simulation goes on, but probably not as the user intends."""


class SlowPathWarning(HwsimWarning):
    """What comes next runs on slower code, mostly the reference, which takes about a second for 20,000 products."""


def warn(message: str, category: type[HwsimWarning] = HwsimWarning) -> None:
    """Warn at the line of the user's code that led here, however deep inside hwsim or a module's call we are."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("hwsim.", "torch.nn.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


class _ThisThread:
    """Takes the place of a warning filter's pattern."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self.thread


@contextmanager
def ignoring_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore warnings in this thread alone. Two threads in `catch_warnings` can leave its filter in place for good."""
    pattern = _ThisThread()
    entry, filters = ("ignore", pattern, category, None, 0), cast(list[object], warnings.filters)
    filters.insert(0, entry)
    try:
        yield
    finally:
        pattern.thread = None  # Another thread may hold a copy of the list.
        with suppress(ValueError):
            filters.remove(entry)


def suggest(name: str, known: Iterable[str]) -> str:
    """The tail of a message about a misspelt name: the nearest known one, or else the choices."""
    choices = list(dict.fromkeys(known))
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.6)
    if nearest:
        return f"did you mean '{by_lower_case[nearest[0]]}'?"
    shown = ", ".join(choices[:12])
    return f"choose from {shown}{', ...' if len(choices) > 12 else ''}"


@contextmanager
def needing_extra(extra: str, task: str, failure: type[HwsimError] = HwsimError) -> Iterator[None]:
    """Turn the failed import of an optional package into one line with the install command."""
    try:
        yield
    except ImportError as error:
        raise failure(f'{task} needs an extra: run pip install ".[{extra}]" in a clone of hwsim') from error


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of our messages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0] if lines else type(error).__name__
    return text if len(text) <= 200 else text[:197] + "..."


def printable(text: str, filler: str = " ") -> str:
    """Replace the control characters and lone surrogates that a user's name may hold."""
    return text if text.isprintable() else "".join(c if c.isprintable() else filler for c in text)
