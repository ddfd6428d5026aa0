"""Finding a format by name, and loading, checking and registering users' formats."""

import inspect
import re
import threading
from collections.abc import Mapping
from functools import cache, cached_property, lru_cache
from importlib import metadata
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from hwsim.arith.modes import Rounding
from hwsim.errors import FormatError, HwsimError, suggest, warn
from hwsim.formats.base import CODE_ORDERS, MAX_BITS, MAX_TABLE_BITS, NAME, Format, whole
from hwsim.formats.blocks import BlockFormat, BlockRule
from hwsim.formats.catalogue import ALIASES, FAMILIES, PATTERNS, named_formats
from hwsim.formats.floats import FloatFormat
from hwsim.formats.guards import is_ours
from hwsim.formats.multipliers import registered_multipliers
from hwsim.io import StrPath
from hwsim.pe.python import registered_pes
from hwsim.usercode import USER_MODULES, described_failure, import_file

ENTRY_POINTS = "hwsim.formats"
F = TypeVar("F", bound=Format | type[Format])
Scope = Mapping[str, Format]
"""Formats by lower-case name that only one spec knows. They come before the registered ones."""

_COMPOSED = re.compile(r"(.+)_block(\d{1,8})_([^+]+)(?:\+(.+))?")
_BLOCK_FLOAT = re.compile(r"bfp(\d\d?)_(\d{1,8})")
_registered: dict[str, Format] = {}
_SPOT_CHECKS = 256
_loading, _is_loading = threading.RLock(), False


def key_of(name: object) -> str:
    """Names take any letter case. A dtype of torch, numpy or ml_dtypes stands for its name."""
    text = name.__name__ if isinstance(name, type) else str(name)
    return re.sub(r"^(torch|ml_dtypes|numpy|np)\.", "", text.strip().lower())


@lru_cache(maxsize=256)  # An instance keeps the tables that were derived for it.
def built_in(key: str) -> Format | None:
    key = ALIASES.get(key, key)
    if key in named_formats():
        return named_formats()[key]
    if match := _BLOCK_FLOAT.fullmatch(key):
        bits, size = map(int, match.groups())
        return BlockFormat(FloatFormat.sign_magnitude(bits, bits - 2), block_size=size, name=f"bfp{bits}_{size}")
    readers = (family.from_name for family in FAMILIES.values() if hasattr(family, "from_name"))
    return next(filter(None, (read(key) for read in readers)), None)


def _find(key: str, scope: Scope) -> Format | None:
    found = scope.get(key) or _registered.get(key) or built_in(key)
    if found is not None:
        return found
    stem, _, rule = key.rpartition("_")
    if rule in tuple(BlockRule) and isinstance(block := _find(stem, scope), BlockFormat):
        return block.with_rule(rule)
    if match := _COMPOSED.fullmatch(key):
        element, scale, tensor_scale = match.group(1, 3, 4)
        second_level = tensor_scale and get_format(tensor_scale, scope)
        return BlockFormat(get_format(element, scope), get_format(scale, scope), int(match[2]), None, second_level)
    return None


def get_format(name: Any, scope: Scope | None = None) -> Format:
    """The format of that name, in any letter case, or of that dtype. A format itself is returned as it is."""
    if isinstance(name, Format):
        if not is_ours(type(name)):
            check_complete(name)
        return name
    if isinstance(name, type) and issubclass(name, Format):
        raise FormatError(f"{name.__name__} is a class; pass an instance of it")
    key = key_of(name)
    if key in ("fp64", "float64", "double"):
        raise FormatError(f"formats have at most 32 bits, so there is no {key}; an accumulator can be `exact`")
    if len(key) > 256:
        raise FormatError(f"unknown format '{key[:40]}...'")
    found = _find(key, scope or {})
    if found is None:
        failures = _load_entry_points()
        found = _find(key, scope or {})
    if found is not None:
        return found
    if key in failures:
        raise FormatError(failures[key])
    examples = [example for names in PATTERNS for example in names.split(", ")]
    known = [*(scope or {}), *_registered, *examples[:2], *named_formats(), *examples, *ALIASES]
    broken = f" ({next(iter(failures.values()))})" if failures else ""
    raise FormatError(f"unknown format '{name}'; {suggest(key, known)}{broken}")


def check_name_is_free(name: str) -> None:
    """Built-in names mean one thing everywhere, and so do those that a family would read."""
    try:
        is_taken = _find(key_of(name), {}) is not None and key_of(name) not in _registered
    except FormatError:
        is_taken = False
    if is_taken:
        raise FormatError(f"the name '{name}' already belongs to a built-in format; choose another")


def register_format(fmt: F, *, replace: bool = False) -> F:
    """Make a format known under its name. As a decorator, it takes a class that needs no arguments.

    Registering the same format again changes nothing. Another plug-in's name is refused unless `replace` is set.
    """
    instance = _instance(fmt) if isinstance(fmt, type) and issubclass(fmt, Format) else fmt
    if not isinstance(instance, Format):
        raise FormatError(f"register_format takes an instance of a hwsim.Format subclass, not {fmt!r}")
    check_complete(instance)
    key = key_of(instance.name)
    if key not in _registered and is_built_in(instance):
        return fmt
    check_name_is_free(instance.name)
    # In one step, so that of two threads with one name the second is refused.
    if not replace and not _is_same(_registered.setdefault(key, instance), instance):
        raise FormatError(
            f"the name '{instance.name}' already belongs to another format; choose another, or pass replace=True"
        )
    _registered[key] = instance
    return fmt


def is_built_in(fmt: Format) -> bool:
    """Whether its name alone gives this format, with no plug-in."""
    parts = (fmt.element, fmt.scale, fmt.tensor_scale) if isinstance(fmt, BlockFormat) else ()
    if not all(is_built_in(part) for part in parts if part):
        return False
    try:
        return key_of(fmt.name) not in _registered and _find(key_of(fmt.name), {}) == fmt
    except FormatError:
        return False


def _instance(cls: type[Format]) -> Format:
    try:
        return cls()
    except Exception as error:
        raise FormatError(f"cannot make a {cls.__name__}: {described_failure(error)}") from error


def _is_same(old: Any, new: Any) -> bool:
    """Compare two formats, or two of their parts. A file that is run twice makes two classes or functions of one."""
    if old is new:
        return True
    if isinstance(old, FunctionType | type):
        is_rerun = old.__module__.startswith(USER_MODULES) and old.__module__ == getattr(new, "__module__", None)
        return is_rerun and old.__qualname__ == new.__qualname__
    if not isinstance(old, Format):
        return bool(np.array_equal(old, new)) or str(old) == str(new)
    if not _is_same(type(old), type(new)) or (
        type(old) is not type(new)
        and old.bits <= MAX_TABLE_BITS
        and old.value_table.tobytes() != new.value_table.tobytes()
    ):
        return False
    settings = (
        key for key in [*vars(old)] if key[0] != "_" and not isinstance(getattr(type(old), key, None), cached_property)
    )
    return all(_is_same(vars(old)[key], vars(new).get(key)) for key in settings)


def register_all(module: ModuleType) -> list[Format]:
    """Register a module's formats: its instances, also in lists and dicts, and its classes that have none yet."""
    items: list[Any] = []
    for item in (item for key, item in vars(module).items() if not key.startswith("_")):
        items += item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else [item]
    instances = [get_format(item) for item in items if isinstance(item, Format)]
    instances = [fmt for fmt in instances if not is_built_in(fmt)]
    made = {type(fmt) for fmt in (*instances, *_registered.values())}
    classes = [item for item in items if isinstance(item, type) and issubclass(item, Format) and not is_ours(item)]
    for cls in classes:
        is_only_a_base = not getattr(cls, "name", None) and (cls.__subclasses__() or cls.__module__ != module.__name__)
        if cls not in made and not is_only_a_base:
            instances.append(_instance(cls))
    return [register_format(fmt) for fmt in instances]


def plug_ins() -> dict[str, Format]:
    """The registered formats, with those of installed packages. One that fails to load gets a warning."""
    for failure in _load_entry_points().values():
        warn(failure)
    return dict(_registered)


def registered() -> dict[str, Format]:
    return dict(_registered)


def _load_entry_points() -> dict[str, str]:
    """Load installed plug-ins, and say why each failed one did. A plug-in may itself ask for a format as it loads."""
    global _is_loading
    with _loading:  # Another thread waits here, or it would miss the formats that are on their way.
        if _is_loading:
            return {}
        _is_loading = True
        try:
            return _entry_point_failures()
        finally:
            _is_loading = False


@cache
def _entry_point_failures() -> dict[str, str]:
    failures = {}
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            found = entry.load()
            if isinstance(found, ModuleType):
                register_all(found)
                continue
            found = found() if callable(found) else found
            for fmt in found if isinstance(found, list | tuple) else filter(None, [found]):
                register_format(fmt)
        except Exception as error:
            reason = described_failure(error)
            failures[key_of(entry.name)] = f"the plug-in {entry.name} = {entry.value} failed: {reason}"
    return failures


def check_complete(fmt: Format) -> None:
    """Raise at once, and not in the middle of a run, if a format lacks something or has a member that fails."""
    if vars(fmt).get("_is_complete"):
        return
    try:
        _check_members(fmt)
    except HwsimError:
        raise
    except Exception as error:
        raise FormatError(
            f"{type(fmt).__name__} does not work as a format ({described_failure(error)}); "
            "does it use the name of one of Format's members for something else?"
        ) from error
    vars(fmt)["_is_complete"] = True


def _check_members(fmt: Format) -> None:
    name, kind = getattr(fmt, "name", None), type(fmt).__name__
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise FormatError(
            f"{kind} needs a `name` of up to 64 letters, digits and _ . + - that begins with a letter, not {name!r}"
        )
    if type(getattr(fmt, "bits", None)) is not int:
        raise FormatError(f"{name} needs `bits`, a Python int, not {getattr(fmt, 'bits', None)!r}")
    whole(fmt.bits, f"{name}: bits", 1, MAX_BITS)
    if fmt.code_order not in (None, *CODE_ORDERS):
        raise FormatError(f"{name}: code_order is None or one of {', '.join(CODE_ORDERS)}, not {fmt.code_order!r}")
    for member in ("min_value", "max_value", "past_max", "full_scale"):
        if inspect.isfunction(inspect.getattr_static(fmt, member)):
            raise FormatError(f"{name}.{member} is a number, not a method; set it in the class, or add @property")
    if fmt.bits <= MAX_TABLE_BITS:
        fmt.half_lines  # noqa: B018
        table = fmt.value_table
        if fmt.past_max is not None and not fmt.past_max > np.abs(table[np.isfinite(table)]).max():
            raise FormatError(f"{name}.past_max must lie past its largest magnitude, not at {fmt.past_max}")
        fmt.codes_or_none(np.array([1.0, -1.0, np.nan, np.inf]), Rounding.NEAREST_EVEN, True)
        _check_scalars_agree(fmt)
        return
    try:
        fmt.min_value, fmt.max_value, fmt.encode(fmt.max_value)
    except FormatError as error:
        if "tables are derived" not in str(error):
            raise
        raise FormatError(f"{error}; give it its own `encode`, `min_value` and `max_value`") from None


def _check_scalars_agree(fmt: Format) -> None:
    """Code that was written for Python's integers may run on int64 arrays too, and overflow there in silence."""
    function, table = inspect.unwrap(type(fmt).decode), fmt.value_table
    if is_ours(function):
        return
    codes = np.linspace(0, len(table) - 1, min(len(table), _SPOT_CHECKS)).astype(np.int64)
    for code in codes[np.isfinite(table[codes])].tolist():
        try:
            with np.errstate(all="ignore"):
                alone = float(function(fmt, code))
        except Exception:  # It takes only arrays.
            return
        if not np.isclose(alone, table[code], rtol=1e-12, atol=0):
            raise FormatError(
                f"{fmt.name}.decode gives {alone} for code {code} alone, but {table[code]} in an int64 array; "
                "does an integer overflow there?"
            )


def load_plugin(path: StrPath) -> list[Format]:
    """Run a Python file, and register the formats in it. It need not call `register_format` itself."""
    file, before, multipliers = Path(path).expanduser(), registered(), registered_multipliers()
    pes = registered_pes()
    module = import_file(file, FormatError)
    try:
        listed = register_all(module)
    except FormatError as error:
        raise FormatError(str(error) if file.name in str(error) else f"{path}: {error}") from error
    found = [fmt for key, fmt in registered().items() if before.get(key) is not fmt]
    own = (item for item in vars(module).values() if isinstance(item, type) and item.__module__ == module.__name__)
    # Devices, quantizers, methods and PEs register themselves elsewhere.
    has_others = pes != registered_pes() or any(
        base.__module__.startswith("hwsim.") for item in own for base in item.__mro__ if not issubclass(item, Format)
    )
    if not (found or listed or has_others) and multipliers == registered_multipliers():
        raise FormatError(
            f"{path} defines no format and registers no multiplier or PE; a format subclasses hwsim.Format"
        )
    return found
