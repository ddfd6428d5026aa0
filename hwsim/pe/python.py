"""A PE written in Python: a function of codes, or a class with a state of its own."""

import inspect
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar, overload

from hwsim.errors import SpecError, first_line, suggest
from hwsim.pe.nvdla import NvdlaFp16
from hwsim.pe.snapshot import CodeSnapshot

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
    own_methods: Methods
    """As the user wrote them."""
    namespaces: tuple[object, ...]
    """The class and the instance that the methods may read constants and helpers from."""
    takes_scales: bool
    _snapshot: CodeSnapshot | None = None

    def __new__(cls, name: str, source: Any) -> Self:
        pe = super().__new__(cls, name)
        pe.source = source
        if inspect.isclass(source) and hasattr(source, "step"):
            pe.namespaces = source, _instance(source)
            methods = [_method(*pe.namespaces, method) for method in Methods._fields]
        else:
            pe.namespaces, methods = (), [unchanged, source, unchanged]
        pe.own_methods = Methods(*(getattr(method, "py_func", method) for method in methods))  # Less numba's own jit.
        if not all(inspect.isfunction(getattr(method, "__func__", method)) for method in pe.own_methods):
            raise SpecError(f"a PE is a function of {_FORMS}, or a class with a method step; {name} is neither")
        parameters = inspect.signature(pe.own_methods.step).parameters.values()
        if (count := sum(x.default is x.empty for x in parameters)) not in (3, 5):
            raise SpecError(f"{pe.place()}: the PE {name} takes {count} arguments; a step takes {_FORMS}")
        pe.takes_scales = count == 5
        return pe

    @property
    def methods(self) -> Methods:
        """As the reference runs them, with Python's integers in their tables."""
        if (snapshot := self._snapshot) is None or not snapshot.is_current:
            snapshot = self._snapshot = CodeSnapshot(*self.namespaces)
        methods: Methods = snapshot.copy(self.own_methods)
        return methods

    def place(self, error: BaseException | None = None) -> str:
        """The file and line of the step, or the last line in that file before an error."""
        code = self.own_methods.step.__code__
        frames = traceback.extract_tb(error.__traceback__ if error else None)
        lines = [code.co_firstlineno, *(frame.lineno for frame in frames if frame.filename == code.co_filename)]
        return f"{code.co_filename}, line {lines[-1]}"

    @property
    def has_state(self) -> bool:
        return inspect.isclass(self.source)

    @property
    def is_built_in(self) -> bool:
        """Whether it ships with hwsim, so that its name is enough to find it in any process."""
        return _BUILT_IN.get(self) == self

    @property
    def required_settings(self) -> dict[str, object]:
        """The settings that a PE which ships with hwsim was written for."""
        return _REQUIRED_SETTINGS[self] if self.is_built_in else {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PythonPe, (str(self), self.source)

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) and (not isinstance(other, PythonPe) or self.source is other.source)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _instance(source: type) -> object:
    try:
        return source()
    except Exception as error:
        raise SpecError(f"{source.__name__}() failed: {first_line(error)}; a PE's class takes no arguments") from error


def _method(source: object, instance: object, name: str) -> Any:
    """A method may leave out `self`, even if it is not marked as static."""
    method = getattr(source, name, unchanged)
    takes_self = inspect.isfunction(method) and list(inspect.signature(method).parameters)[:1] == ["self"]
    return getattr(instance, name) if takes_self else method


_BUILT_IN = {"nvdla_fp16": PythonPe("nvdla_fp16", NvdlaFp16)}
_REQUIRED_SETTINGS: dict[str, dict[str, object]] = {
    "nvdla_fp16": {"inputs.format": "fp16", "weights.format": "fp16", "accumulator.format": "fp32", "tree.size": 64}
}
_registered: dict[str, PythonPe] = {}


@overload
def register_pe(source: T, name: str | None = None) -> T: ...
@overload
def register_pe(*, name: str) -> Callable[[T], T]: ...
def register_pe(source: Any = None, name: str | None = None) -> Any:
    """Make a function or a class known to `pe.model`, by its own name unless another is given.

    A function takes the codes of the accumulator, the input and the weight, and gives the accumulator's next code.
    A class has `step(state, a, b)`, and may have `start(code)` and `finish(state)`.
    A later PE of the same name replaces it.
    """
    if source is None:
        return partial(register_pe, name=name)
    key = str(name or getattr(source, "__name__", "")).lower()
    if not key.isidentifier():
        raise SpecError(f"a PE needs a plain name, not {key!r}; give register_pe one")
    if key in _BUILT_IN:
        raise SpecError(f"the name '{key}' already belongs to a PE that ships with hwsim; choose another")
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
    if not isinstance(given, str):
        raise SpecError(f"a PE is a name, a function or a class, not an instance of {type(given).__name__}")
    if (found := (known := _BUILT_IN | _registered).get(str(given).strip().lower())) is None:
        hint = suggest(str(given), known)
        raise SpecError(f"unknown PE '{given}'; {hint}; a file with @hwsim.register_pe is loaded with --plugin FILE.py")
    return found
