"""Checks around the methods that a subclass of `Format` gives, so that its author need write none."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from hwsim.arith.arrays import Array, as_float64, as_integers, as_numbers, bit_patterns, locate
from hwsim.arith.modes import NOISE_BITS, Rounding
from hwsim.errors import FormatError, HwsimError
from hwsim.usercode import described_failure

if TYPE_CHECKING:
    from hwsim.formats.base import Format

ENCODE_DEFAULTS: dict[str, Any] = {
    "rounding": Rounding.NEAREST_EVEN,
    "saturate": True,
    "seed": 0,
    "random_bits": NOISE_BITS,
}
# Half of every value, and the one that would follow the largest, must be float64 numbers too.
_LEAST, _MOST = 2.0**-1021, 2.0**1022
_SHORTCUTS = ("half_lines", "nan_codes", "infinity_codes", "past_max", "midpoints", "float_fields")


def protect(cls: type, base: type) -> None:
    if not is_ours(cls):
        _part_from_its_family(cls, base)
    for method, guard in (("decode", _guarded_decode), ("encode", _guarded_encode)):
        function = getattr(cls, method)
        if function is not getattr(base, method) and not hasattr(function, "is_guarded"):
            if isinstance(inspect.getattr_static(cls, method), staticmethod | classmethod):
                function = _taking_self(function)
            guarded = guard(function)
            guarded.is_guarded = True
            setattr(cls, method, guarded)


def _part_from_its_family(cls: type, base: type) -> None:
    """A built-in family's shortcuts hold for its own `decode`, and its constructor makes up a name."""
    family = next(parent for parent in cls.__mro__ if is_ours(parent))
    if family is base:
        return
    if family.__name__ in ("IntegerFormat", "BlockFormat") and (changed := vars(cls).keys() & {"decode", "scale_for"}):
        raise FormatError(f"a subclass of {family.__name__} cannot change {min(changed)}; subclass hwsim.Format")
    for member in _SHORTCUTS if "decode" in vars(cls) else ():
        if is_ours(next(parent for parent in cls.__mro__ if member in vars(parent))):
            setattr(cls, member, vars(base)[member])
    if isinstance(name := vars(cls).get("name"), str):
        construct = cls.__init__  # type: ignore[misc]

        @functools.wraps(construct)
        def named(self: Any, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **kwargs)
            object.__setattr__(self, "name", kwargs.get("name", name))

        cls.__init__ = named  # type: ignore[misc]


def is_ours(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("hwsim.")


def _taking_self(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    own = inspect.signature(function)
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = own.replace(parameters=[first, *own.parameters.values()])  # type: ignore[attr-defined]
    return method


def on_each(function: Callable[[Any], Any], x: Array, what: str) -> Array:
    """Call a function on a whole vector, or number by number if it was written for one."""
    vector = x.reshape(-1)
    try:
        with np.errstate(all="ignore"):
            try:
                out = np.asarray(_plain(function(vector.copy())))
            except HwsimError:
                raise
            except (TypeError, ValueError, AttributeError):
                out = np.empty(())
            if out.shape != vector.shape:
                out = np.array([_plain(function(number)) for number in vector.tolist()], object)
    except HwsimError:
        raise
    except Exception as error:
        raise FormatError(f"{what} failed: {described_failure(error)}") from error
    if out.shape != vector.shape:
        raise FormatError(f"{what} must return one number for each that it is given")
    return out.reshape(x.shape)


def _plain(result: Any) -> Any:
    """numpy cannot read torch's narrow types, nor a tensor that has a gradient."""
    element_type = getattr(getattr(result, "dtype", 0), "type", "")
    is_foreign = type(result).__module__.startswith("torch") or "ml_dtypes" in str(element_type)
    return as_numbers(result, "the result")[()] if is_foreign else result


def _exact_floats(values: Array, codes: Array, what: str) -> Array:
    if values.dtype.kind == "f" and values.itemsize <= 8:
        return values.astype(np.float64, copy=False)
    floats = np.empty(values.shape)
    for at, value in zip(np.ndindex(values.shape), values.reshape(-1).tolist(), strict=True):
        value = value.item() if isinstance(value, np.ndarray | np.generic) else value
        if not isinstance(value, numbers.Real) or (value == value and not _is_float64(value)):
            raise FormatError(
                f"{what} gives {value!r} for code {codes[at]}; a value is a real number that float64 holds"
            )
        floats[at] = value
    return floats


def _is_float64(value: Any) -> bool:
    try:
        return bool(float(value) == value)
    except OverflowError:
        return False


def _guarded_decode(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def decode(self: "Format", codes: Any) -> Array:
        checked, what = self.checked_codes(codes), f"{self.name}.decode"
        if type(self).decode is decode and self.bits <= 16 and checked.size > 1 << self.bits:
            return self.value_table[checked]
        return _exact_floats(on_each(lambda some: function(self, some), checked, what), checked, what)

    return decode


def options_taken(function: Callable[..., Any]) -> list[str]:
    """Those of `encode`'s options that a function has a parameter for."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters.values())
    return [option for option in ENCODE_DEFAULTS if takes_any or option in parameters]


def _guarded_encode(function: Callable[..., Any]) -> Any:
    taken = options_taken(function)

    @functools.wraps(function)
    def encode(
        self: "Format",
        x: Any,
        rounding: str = "nearest_even",
        saturate: bool = True,
        seed: int = 0,
        random_bits: int = NOISE_BITS,
    ) -> Array:
        given, what = as_numbers(x, "x"), f"{self.name}.encode"
        options = {"rounding": Rounding.parse(rounding), "saturate": saturate, "seed": seed, "random_bits": random_bits}
        for option, value in options.items():
            is_used = option in ("rounding", "saturate") or options["rounding"] is Rounding.STOCHASTIC
            if option not in taken and is_used and value != ENCODE_DEFAULTS[option]:
                raise FormatError(f"{self.name} has its own encode, which takes no `{option}` and so cannot do {value}")
        wide = as_float64(given)
        if self.bits <= 16 and self.nan_codes is None and (missing := np.isnan(wide)).any():
            raise FormatError(f"{locate(missing, given, 'x')}, and {self.name} has no NaN")
        out = on_each(
            lambda some: function(self, some, **{option: options[option] for option in taken}),
            wide,
            what + f" in the mode {options['rounding']}" * ("rounding" in taken),
        )
        try:
            out = as_numbers(out.tolist() if out.dtype == object else out, "its result")
        except HwsimError as error:
            raise FormatError(f"{what}: {error}") from error
        codes, bad = as_integers(out, 0, (1 << self.bits) - 1)
        bad = ~self.is_code(codes) if bad is None else bad
        if bad.any():
            code = out.reshape(-1)[np.argmax(bad)]
            raise FormatError(f"{what} gives {code} for {locate(bad, given, 'x')}, which is not one of its codes")
        return bit_patterns(codes, self.bits)

    return encode


def usable_table(fmt: "Format") -> Array:
    """The value table, if an encoding can be derived from it."""
    table = fmt.value_table
    finite = np.isfinite(table)
    if len(np.unique(table[finite])) < 2:
        raise FormatError(f"{fmt.name} needs at least two different finite values")
    if (bad := finite & (table != 0) & ((np.abs(table) < _LEAST) | (np.abs(table) > _MOST))).any():
        raise FormatError(
            f"{fmt.name}: code {np.argmax(bad)} has the value {table[bad][0]}, outside 2**-1021 to 2**1022"
        )
    return table


def checked_midpoints(fmt: "Format", low: Array, high: Array) -> Array | None:
    try:
        given = fmt.midpoints(low.copy(), high.copy())
    except (TypeError, ValueError):  # It may have been written for one gap at a time.
        given = np.array([fmt.midpoints(*ends) for ends in zip(low.tolist(), high.tolist(), strict=True)])
    if given is None:
        return None
    midpoints = np.broadcast_to(np.asarray(given, np.float64), low.shape)
    if (bad := ~((low <= midpoints) & (midpoints <= high)) & np.isfinite(low + high)).any():
        at = np.argmax(bad)
        raise FormatError(f"{fmt.name}.midpoints gives {midpoints[at]}, which is not between {low[at]} and {high[at]}")
    return midpoints
