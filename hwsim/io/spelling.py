"""Names and whole numbers, in the many ways that people type them."""

import re
from decimal import Decimal
from typing import Any

_REAL = re.compile(r"[+-]?[0-9]{1,20}(\.[0-9]{0,20})?(e[+-]?[0-9]{1,2})?", re.IGNORECASE)


def plain_key(key: object) -> str:
    """Keys take any letter case, and - for _."""
    return str(key).strip().lower().replace("-", "_")


def as_whole(given: Any) -> Any:
    """An int for a whole number however it is written, such as 16.0 or 1e3. Anything else stays as it is."""
    if isinstance(given, str | float) and _REAL.fullmatch(text := str(given).strip()):
        numerator, denominator = Decimal(text).as_integer_ratio()
        return numerator if denominator == 1 else given
    return given
