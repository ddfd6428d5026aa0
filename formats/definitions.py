"""Formats as plain data: the entries under `formats:` in an accelerator file."""

import dataclasses
import inspect
import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from hwsim.errors import FormatError, suggest
from hwsim.formats.base import MAX_TABLE_BITS, Format
from hwsim.formats.blocks import BlockFormat, has_own_scale_rule
from hwsim.formats.catalogue import FAMILIES
from hwsim.formats.codebooks import is_derived, tabulated
from hwsim.formats.registry import Scope, check_complete, check_name_is_free, get_format, is_built_in, key_of
from hwsim.io.spelling import as_whole, plain_key

MAX_DEFINITIONS = 64
_SWITCHES = ("signed", "subnormals", "zero", "narrow", "redundant")
_PARTS = ("element", "scale", "tensor_scale")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_definitions(entries: object, scope: Scope) -> dict[str, Format]:
    """`scope` with these entries added. An entry may use those before it."""
    if not isinstance(entries, Mapping):
        raise FormatError("formats maps each name to its definition, as in my2: {values: [-1, 0, 0.5, 1]}")
    if len(entries) > MAX_DEFINITIONS:
        raise FormatError(f"formats has {len(entries):,} entries, past the limit of {MAX_DEFINITIONS}")
    if len({key_of(name) for name in entries}) < len(entries):
        raise FormatError("formats has one name twice; names take any letter case")
    known = dict(scope)
    for name, entry in entries.items():
        try:
            check_name_is_free(str(name))
            known[key_of(name)] = _defined(str(name).strip(), entry, known)
        except FormatError as error:
            raise FormatError(f"formats.{name}: {error}") from error
    return known


def _defined(name: str, entry: object, scope: Scope) -> Format:
    if isinstance(entry, list | tuple):
        entry = {"values": entry}
    if not isinstance(entry, Mapping):
        raise FormatError("a definition is a list of values, or a `family` with its parameters")
    given = {plain_key(key): value for key, value in entry.items()}
    if len(given) < len(entry):
        raise FormatError("a parameter is set twice")
    implied = "codebook" if "values" in given else "block" if "element" in given else None
    if (family := given.pop("family", implied)) is None:
        raise FormatError(f"give its `values`, or its `family`: one of {', '.join(FAMILIES)}")
    if key_of(family) not in FAMILIES:
        raise FormatError(f"unknown family '{family}'; {suggest(key_of(family), FAMILIES)}")
    build: Any = FAMILIES[key_of(family)]
    parameters = {key: p for key, p in inspect.signature(build).parameters.items() if key != "name"}
    for key in given.keys() - parameters.keys():
        raise FormatError(f"unknown parameter '{key}'; {suggest(key, parameters)}")
    arguments = {key: _argument(key, value, scope) for key, value in given.items() if value is not None}
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise FormatError(f"a format of the family {family} needs `{key}`")
    fmt: Format = build(**arguments, name=name)
    check_complete(fmt)
    return fmt


def _argument(key: str, value: Any, scope: Scope) -> Any:
    """A YAML file leaves every scalar as text."""
    if key in ("values", "thresholds"):
        if not isinstance(value, list | tuple | np.ndarray) or len(value) > 1 << MAX_TABLE_BITS:
            raise FormatError(f"{key} is a list of up to {1 << MAX_TABLE_BITS:,} numbers, as in [-1, 0, 0.5, 1]")
        return [_number(item, f"{key}[{i}]") for i, item in enumerate(value)]
    if isinstance(value, Mapping | list):
        raise FormatError(f"{key} takes a single value")
    if key in _PARTS:
        return get_format(value, scope)
    text = str(value).strip().lower().replace("−", "-")
    if key in _SWITCHES:
        if text not in _TRUTH:
            raise FormatError(f"{key} is true or false, not '{value}'")
        return _TRUTH[text]
    if key in ("specials", "rule"):
        return value
    try:
        return int(as_whole(text))
    except ValueError:
        raise FormatError(f"{key} must be a whole number, not '{value}'") from None


def _number(item: object, what: str) -> float:
    """Decimal, a fraction such as 3/16, or inf or nan with or without YAML's dot."""
    text = str(item).strip().lower().replace("−", "-").replace(".inf", "inf").replace(".nan", "nan")
    try:
        number = float(Fraction(*map(int, text.split("/")))) if "/" in text else float(text)
    except (ValueError, TypeError, ArithmeticError):
        raise FormatError(f"{what} is not a number: {item!r:.40}") from None
    if math.isinf(number) and "inf" not in text:
        raise FormatError(f"{what} is beyond float64's range")
    return number


def write_definitions(formats: Iterable[Format], without_code: bool = False) -> dict[str, Any]:
    """Entries from which these formats are made again. Built-in ones need none.

    A plug-in with rounding or scaling of its own gets none either, and so still needs its code, unless
    `without_code` is set: then it keeps its values and its nearest rounding.
    """
    entries: dict[str, Any] = {}

    def add(fmt: Format) -> None:
        if is_built_in(fmt):
            return
        parts = {key: part for key in _PARTS if isinstance(fmt, BlockFormat) and (part := getattr(fmt, key))}
        for part in parts.values():
            add(part)
        if not _is_composed(fmt) and (without_code or _is_data(fmt)):
            entry = _definition(fmt, {key: part.name for key, part in parts.items()})
            if entries.setdefault(fmt.name, entry) != entry:
                raise FormatError(f"two different formats are called '{fmt.name}'")

    for fmt in formats:
        add(fmt)
    return entries


def _is_data(fmt: Format) -> bool:
    if type(fmt) in FAMILIES.values():
        return not callable(getattr(fmt, "rule", None))
    is_plain = is_derived(fmt) and not has_own_scale_rule(fmt) and fmt.past_max is None
    return is_plain and fmt.bits <= MAX_TABLE_BITS and type(fmt).is_code is Format.is_code


def _is_composed(fmt: Format) -> bool:
    """Whether its name follows from its parts, as my6_block32_e8m0 does."""
    if type(fmt) is not BlockFormat or callable(fmt.rule):
        return False
    return fmt.name == BlockFormat(fmt.element, fmt.scale, fmt.block_size, fmt.rule, fmt.tensor_scale).name


def _definition(fmt: Format, parts: dict[str, str]) -> dict[str, Any]:
    if isinstance(fmt, BlockFormat):  # Whoever stores it has seen to it that a rule which is code is not needed.
        rule = None if callable(fmt.rule) else fmt.rule
        fmt = BlockFormat(fmt.element, fmt.scale, fmt.block_size, rule, fmt.tensor_scale)
    family = next((name for name, cls in FAMILIES.items() if type(fmt) is cls), None)
    if family is None:
        return _definition(tabulated(fmt), {})
    fields = {field.name: getattr(fmt, field.name) for field in dataclasses.fields(fmt)} | parts  # type: ignore[arg-type]
    del fields["name"]
    plain = {key: [_text(x) for x in value] if isinstance(value, tuple) else value for key, value in fields.items()}
    return {"family": family} | {key: str(x) if isinstance(x, str) else x for key, x in plain.items() if x is not None}


def _text(number: float) -> float | str:
    """JSON has no infinity or NaN."""
    return number if math.isfinite(number) else ("-" if math.copysign(1, number) < 0 else "") + str(abs(number))
