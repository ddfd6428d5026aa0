"""A PE written in Python: a function of codes, or a class with a state of its own."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

from hwsim.errors import SpecError, suggest

T = TypeVar("T")
_FORMS = "(acc, a, b), or (acc, a, b, a_scale, b_scale) to get block scales"


class Methods(NamedTuple):
    """A PE's functions, with any `self` bound. A function's state is the accumulator's code."""

    start: Callable[[int], Any]
    step: Callable[..., Any]
    finish: Callable[[Any], int]


def unchanged(code: int) -> int:
    return code


class PythonPe(str):
    """A name that stays bound to its function or class, whatever is registered later."""

    source: Any
    methods: Methods
    takes_scales: bool

    def __new__(cls, name: str, source: Any) -> Self:
        pe = super().__new__(cls, name)
        pe.source = source
        if inspect.isfunction(source):
            pe.methods = Methods(unchanged, source, unchanged)
        elif inspect.isclass(source) and callable(getattr(source, "step", None)):
            pe.methods = Methods(*(_method(source, method) for method in Methods._fields))
        else:
            raise SpecError(f"a PE is a function of {_FORMS}, or a class with a method step; {name} is neither")
        parameters = inspect.signature(pe.methods.step).parameters.values()
        if (count := sum(x.default is x.empty for x in parameters)) not in (3, 5):
            raise SpecError(f"the PE {name} takes {count} arguments; a step takes {_FORMS}")
        pe.takes_scales = count == 5
        return pe

    @property
    def has_state(self) -> bool:
        return inspect.isclass(self.source)

    def __reduce__(self) -> tuple[Any, ...]:
        return PythonPe, (str(self), self.source)

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) and (not isinstance(other, PythonPe) or self.source is other.source)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _method(source: type, name: str) -> Any:
    method = getattr(source, name, unchanged)
    if list(inspect.signature(method).parameters)[:1] != ["self"]:
        return method
    try:
        return getattr(source(), name)
    except TypeError as error:
        raise SpecError(f"the PE {source.__name__} must need no arguments; make them class attributes") from error


_registered: dict[str, PythonPe] = {}


def register_pe(source: T, name: str | None = None) -> T:
    """Make a function or a class known to `pe.model`, by its own name unless another is given.

    A function takes the codes of the accumulator, the input and the weight, and gives the accumulator's next code.
    A class has `step(state, a, b)`, and may have `start(code)` and `finish(state)`.
    A later PE of the same name replaces it.
    """
    key = str(name or getattr(source, "__name__", "")).lower()
    if not key.isidentifier():
        raise SpecError(f"a PE needs a plain name, not {key!r}; give register_pe one")
    _registered[key] = PythonPe(key, source)
    return source


def registered_pes() -> dict[str, PythonPe]:
    return dict(_registered)


def get_pe(given: object) -> PythonPe:
    """From a name, or from the function or class itself."""
    if isinstance(given, PythonPe):
        return given
    if callable(given):
        return PythonPe(getattr(given, "__name__", "pe").strip("<>").lower(), given)
    if (found := _registered.get(str(given).strip().lower())) is None:
        hint = suggest(str(given), _registered) if _registered else "none is registered"
        raise SpecError(f"unknown PE '{given}'; {hint}; a file with @hwsim.register_pe is loaded with --plugin FILE.py")
    return found
