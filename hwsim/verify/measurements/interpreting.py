"""Running a kernel's own source in Python, where the text is too short to be worth waiting for the compiler."""

from collections.abc import Callable
from typing import Any

import numpy as np

SHORT_BYTES = 1 << 15


def is_worth_compiling(compiled: Any, text: bytes) -> bool:
    return len(text) > SHORT_BYTES or bool(compiled.signatures)


def run(compiled: Callable[..., int], text: bytes, *arguments: object) -> int:
    """Such a kernel calls no other, and keeps its integers within int64, so that both ways give the same."""
    if is_worth_compiling(compiled, text):
        return compiled(np.frombuffer(text, np.uint8), *arguments)
    # Memory views give Python's integers, which are quicker than numpy's and do not wrap at 8 bits.
    views = (argument.data if isinstance(argument, np.ndarray) else argument for argument in arguments)
    return int(compiled.py_func(text, *views))  # type: ignore[attr-defined]
