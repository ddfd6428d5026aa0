"""Layer names that are safe as a folder, a C or Verilog identifier and a CSV cell."""

import re

MAX_LENGTH = 64
_WINDOWS_DEVICES = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)


def safe_name(name: str, taken: set[str]) -> str:
    """It joins `taken`, from whose names it differs in more than letter case."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[-MAX_LENGTH:].lstrip("_")
    if not stem[:1].isalpha() or _WINDOWS_DEVICES.fullmatch(stem):
        stem = f"layer_{stem}".rstrip("_")
    found, number = stem, 1
    while found.lower() in taken:
        number += 1
        found = f"{stem}_{number}"
    taken.add(found.lower())
    return found
