"""Loading formats from a user's Python file."""

from pathlib import Path

from hwsim.errors import FormatError
from hwsim.files import StrPath
from hwsim.formats.base import Format
from hwsim.formats.multipliers import registered_multipliers
from hwsim.formats.registry import register_all, registered
from hwsim.usercode import import_file


def load_plugin(path: StrPath) -> list[Format]:
    """Run a Python file, and register the formats in it. It need not call `register_format` itself."""
    file, before, multipliers = Path(path).expanduser(), registered(), registered_multipliers()
    module = import_file(file, FormatError)
    try:
        listed = register_all(module)
    except FormatError as error:
        raise FormatError(str(error) if file.name in str(error) else f"{path}: {error}") from error
    found = [fmt for key, fmt in registered().items() if before.get(key) is not fmt]
    own = (item for item in vars(module).values() if isinstance(item, type) and item.__module__ == module.__name__)
    # Devices, quantizers and methods register themselves elsewhere.
    has_others = any(
        base.__module__.startswith("hwsim.") for item in own for base in item.__mro__ if not issubclass(item, Format)
    )
    if not (found or listed or has_others) and multipliers == registered_multipliers():
        raise FormatError(f"{path} defines no format and registers no multiplier; a format subclasses hwsim.Format")
    return found
