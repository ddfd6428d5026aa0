"""Copies of a user's functions, bound to what their globals held when they were copied.

numba freezes what a function reads, and Python does not. A snapshot remembers each read, so it can tell when a change
to a global, a table or a helper has outdated it.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_LIBRARIES = sys.stdlib_module_names | {"numpy", "numba"}
_MISSING = object()


class CodeSnapshot:
    """The reference's copy. numpy's integers wrap at their own width, so tables give Python's integers in it."""

    def __init__(self, *namespaces: object) -> None:
        """The attributes of these objects, a PE's class and its instance, are copied as a module's are."""
        self._namespaces = namespaces
        self._reads: list[tuple[Callable[[], Any], Any]] = []
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._lock = threading.RLock()

    @property
    def is_current(self) -> bool:
        return all(_contents(get()) == seen for get, seen in self._reads)

    def copy(self, x: Any) -> Any:
        with self._lock:
            if id(x) not in self._copies:
                self._copies[id(x)] = x, x  # A function that calls itself finds the original.
                try:
                    self._copies[id(x)] = x, self.converted(x)
                except BaseException:
                    del self._copies[id(x)]
                    raise
            return self._copies[id(x)][1]

    def converted(self, x: Any) -> Any:
        is_wrapper = hasattr(type(x), "cache_info") or hasattr(type(x), "recompile")  # From functools, or numba.
        own = x.__wrapped__ if is_wrapper else x
        if inspect.isfunction(own) and is_users(own.__module__):
            return self.function(own)
        if inspect.ismethod(x) and any(x.__self__ is one for one in self._namespaces):
            return MethodType(self.copy(x.__func__), self.copy(x.__self__))
        if (inspect.ismodule(x) and is_users(x.__name__)) or any(x is one for one in self._namespaces):
            return self.namespace(x)
        if isinstance(x, tuple):
            return getattr(x, "_make", tuple)(map(self.copy, x))
        if isinstance(x, np.ndarray) and x.dtype.kind in "biu":
            return x.astype(object)
        return x.item() if isinstance(x, np.integer | np.bool_) else x

    def function(self, x: Any) -> Any:
        found = {name: self._read(partial(x.__globals__.get, name, _MISSING)) for name in _names(x.__code__)}
        names = {name: value for name, value in found.items() if value is not _MISSING}
        cells = [CellType(self._read(partial(getattr, cell, "cell_contents"))) for cell in x.__closure__ or ()]
        made = FunctionType(x.__code__, names, x.__name__, self.copy(x.__defaults__), tuple(cells))
        made.__kwdefaults__ = x.__kwdefaults__
        return made

    def namespace(self, x: Any) -> ModuleType:
        """Attributes are copied as they are first used. numba takes a module's as constants."""
        made = ModuleType(getattr(x, "__name__", type(x).__name__))

        def attribute(name: str) -> Any:
            if name.startswith("__") or name == "_numba_type_" or not hasattr(x, name):
                raise AttributeError(f"{made.__name__} has no attribute '{name}'")
            setattr(made, name, value := self._read(partial(getattr, x, name, _MISSING)))
            return value

        vars(made)["__getattr__"] = attribute
        return made

    def _read(self, get: Callable[[], Any]) -> Any:
        value = get()
        self._reads.append((get, _contents(value)))
        return value if value is _MISSING else self.copy(value)


def is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _contents(x: Any) -> Any:
    """Something that compares equal for as long as x holds the same."""
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, x.tobytes()
    if isinstance(x, dict):
        return _contents([*x, *x.values()])
    if isinstance(x, list | tuple):
        return list(x) if set(map(type, x)) == {int} else [_contents(item) for item in x]
    if isinstance(x, int | float | str | np.number):
        return type(x), repr(x)
    return x if inspect.ismethod(x) else id(x)
