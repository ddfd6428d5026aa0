"""How long work tells its caller how far it has come."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Progress = Callable[[str, int | None], AbstractContextManager[Callable[[int], None]]]
"""Takes an activity and its total, and yields a function that takes each further count."""


@contextmanager
def silently(activity: str, total: int | None) -> Iterator[Callable[[int], None]]:
    yield lambda count: None
