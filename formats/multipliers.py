"""Multipliers that are not exact: a function or a table over the operands' codes."""

import hashlib
import os
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import numpy as np

from hwsim.arith.arrays import Array, as_numbers
from hwsim.errors import FormatError, HwsimError, suggest
from hwsim.formats.base import NAME, Format
from hwsim.formats.spans import Span, element_of, span_of
from hwsim.io.arrays import StoredArray
from hwsim.usercode import described_failure

MAX_INDEX_BITS = 20
F = TypeVar("F", bound=Callable[..., Any])
Source = Callable[[Format, Format], Any]
"""It gives the table for two formats."""


class Multiplier(str):
    """A name, bound to what gives table[a's code, b's code], the product's value."""

    source: Source
    tables: dict[tuple[Any, ...], tuple[Array, Span]]

    def __new__(cls, name: str, source: Source) -> Self:
        multiplier = super().__new__(cls, name)
        multiplier.source, multiplier.tables = source, {}
        return multiplier

    def __reduce__(self) -> tuple[Any, ...]:
        return Multiplier, (str(self), self.source)

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) and (not isinstance(other, Multiplier) or self.source == other.source)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def table(self, a: Format, b: Format) -> tuple[Array, Span]:
        """Return the products for two formats as a float64 table, and the span of its entries."""
        a, b = element_of(a), element_of(b)
        if a.bits + b.bits > MAX_INDEX_BITS:
            raise FormatError(f"a multiplier's two operands have at most {MAX_INDEX_BITS} bits, not {a} and {b}")
        # Two specs may give one name to different formats.
        key = a.name, b.name, *(fmt.value_table.tobytes() if fmt.bits <= 16 else b"" for fmt in (a, b))
        if key not in self.tables:
            shape = 1 << a.bits, 1 << b.bits
            given = as_numbers(self.source(a, b), f"the products of {self}")
            if given.shape != shape:
                raise FormatError(f"for {a} by {b}, {self} must be a table of shape {shape}, not {given.shape}")
            table = given.astype(np.float64, order="C")
            if given.dtype.kind != "f" and (np.abs(table) >= 1 << 53).any():
                raise FormatError(f"{self} has a product past 2**53")
            table[~a.is_code(np.arange(shape[0]))] = table[:, ~b.is_code(np.arange(shape[1]))] = 0
            table.flags.writeable = False
            self.tables[key] = table, Span.of(table)
        return self.tables[key]


class Stored:
    """Tables for given pairs of formats, or one under the key None for any pair."""

    def __init__(self, tables: Mapping[tuple[str, str] | None, Array]) -> None:
        self.tables = dict(tables)
        contents = [(key, table.dtype, table.shape, table.tobytes()) for key, table in tables.items()]
        self.digest = hashlib.sha256(repr(contents).encode()).hexdigest()

    def __call__(self, a: Format, b: Format) -> Array:
        table = self.tables.get((a.name, b.name), self.tables.get(None))
        if table is None:
            raise FormatError(f"no table of this multiplier was stored for {a} by {b}")
        return _from_bit_patterns(table, a, b) if table.dtype.kind in "iu" else table

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stored) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def _from_bit_patterns(table: Array, a: Format, b: Format) -> Array:
    """Integers that cannot be these formats' products as they stand are bit patterns, as a test bench dumps them."""
    x, y = span_of(a), span_of(b)
    ends = [i * j for i in (x.low, x.high) for j in (y.low, y.high)]
    if x.fraction_bits + y.fraction_bits > 0:
        if table.dtype.kind == "u" and min(ends) < 0:
            raise FormatError(f"a table of {table.dtype} cannot hold products of {a} and {b}; save their float values")
        return table
    if min(ends) >= 0:
        is_wrapped = table.dtype.kind == "i" and max(ends).bit_length() == 8 * table.itemsize
        return table.astype(f"u{table.itemsize}") if is_wrapped else table
    width = int(table.max(initial=0)).bit_length()
    if table.min(initial=0) < 0 or width <= max(max(ends), ~min(ends)).bit_length():
        return table
    return (table.astype(np.uint64) << np.uint64(64 - width)).view(np.int64) >> (64 - width)


class _OverCodes:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name

    def __call__(self, a: Format, b: Format) -> Any:
        rows, cols = np.indices((1 << a.bits, 1 << b.bits))
        try:
            try:
                return np.broadcast_to(self.function(rows.copy(), cols.copy()), rows.shape)
            except (TypeError, ValueError, AttributeError):  # It was written for one pair.
                return [[self.function(i, j) for j in range(1 << b.bits)] for i in range(1 << a.bits)]
        except Exception as error:
            raise FormatError(f"the multiplier {self.name} failed: {described_failure(error)}") from error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OverCodes) and self.function is other.function

    def __hash__(self) -> int:
        return id(self.function)


def _mitchell(a: Format, b: Format) -> Array:
    """Mitchell (1962): 2**e·(1 + f) is taken to have the logarithm e + f, and the sum is turned back likewise."""
    x, y = a.value_table[:, None], b.value_table[None, :]
    (f, e), (g, h) = np.frexp(np.abs(x)), np.frexp(np.abs(y))
    with np.errstate(invalid="ignore", over="ignore"):
        fractions, exact = 2 * f + 2 * g - 2, x * y
        magnitudes = np.ldexp(np.where(fractions < 1, 1 + fractions, 2 * fractions), e + h - 2)
    return np.where(np.isfinite(exact) & (exact != 0), np.copysign(magnitudes, exact), exact)


_BUILT_IN = {"mitchell": Multiplier("mitchell", _mitchell)}
_registered: dict[str, Multiplier] = {}


def register_multiplier(function: F, name: str | None = None) -> F:
    """Make `function(a_code, b_code)`, which gives the product's value, known to `product.multiplier`.

    It gets two int64 arrays, or one pair at a time if that fails. A later function of the same name replaces it.
    """
    key = str(name or getattr(function, "__name__", "")).lower()
    if not callable(function) or not NAME.fullmatch(key) or key.endswith(".npy"):
        raise FormatError(f"register_multiplier takes a function of two codes and a plain name, not {key!r}")
    if key in _BUILT_IN:
        raise FormatError(f"the name '{key}' already belongs to a built-in multiplier; choose another")
    _registered[key] = Multiplier(key, _OverCodes(function, key))
    return function


def registered_multipliers() -> dict[str, Multiplier]:
    return dict(_registered)


def knows_formats(name: str) -> bool:
    """A built-in multiplier works on values, and so suits any formats. A user's reads codes."""
    return name in _BUILT_IN


def is_findable(multiplier: Multiplier) -> bool:
    """Whether its name alone leads to it."""
    return multiplier.lower().endswith(".npy") or (_BUILT_IN | _registered).get(multiplier) == multiplier


def get_multiplier(given: Any, scope: Mapping[str, Multiplier]) -> Multiplier:
    """Find or make a multiplier from a name, a .npy file, a function or a table."""
    if isinstance(given, Multiplier):
        return given
    if callable(given):
        name = getattr(given, "__name__", "").strip("<>").lower() or "function"
        known, source = _registered.get(name), _OverCodes(given, name)
        return known if known and known.source == source else Multiplier(f"{name}@{id(given):x}", source)
    if not isinstance(given, str | os.PathLike):
        stored = Stored({None: np.array(as_numbers(given, "a multiplier's table"))})
        return Multiplier(f"table@{stored.digest[:8]}", stored)
    name, known_names = str(given).strip(), {**_BUILT_IN, **_registered, **scope}
    if found := known_names.get(name) or known_names.get(name.lower()):
        return found
    if not name.lower().endswith(".npy"):
        raise FormatError(f"unknown multiplier '{name}', which is no .npy file either; {suggest(name, known_names)}")
    path = os.path.abspath(os.path.expanduser(name))
    return Multiplier(path, Stored({None: _read_table(path)}))


def _read_table(path: str) -> Array:
    try:
        stored = StoredArray(path)
        if stored.size > 1 << MAX_INDEX_BITS:
            raise FormatError(f"{path} must hold one table of at most 2**{MAX_INDEX_BITS} products")
        return as_numbers(stored.whole(), path)
    except HwsimError as error:
        raise FormatError(str(error)) from error
