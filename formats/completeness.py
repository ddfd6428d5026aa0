"""Finding out at once, and not in the middle of a run, whether a format works."""

import inspect
import re

import numpy as np

from hwsim.arith.modes import Rounding
from hwsim.errors import FormatError, HwsimError
from hwsim.formats.base import CODE_ORDERS, MAX_BITS, MAX_TABLE_BITS, Format, whole
from hwsim.formats.guards import is_ours
from hwsim.usercode import described_failure

NAME = re.compile(r"[a-z][a-z0-9_.+-]{0,63}", re.IGNORECASE | re.ASCII)
_SPOT_CHECKS = 256


def check_complete(fmt: Format) -> None:
    """Raise if a format lacks something or has a member that fails."""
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
