"""Loading formats from a user's Python file."""

from pathlib import Path

from hwsim.errors import FormatError
from hwsim.files import StrPath
from hwsim.formats.base import Format
from hwsim.formats.registry import register_all, registered
from hwsim.usercode import import_file


def load_plugin(path: StrPath) -> list[Format]:
    """Run a Python file, and register the formats in it. It need not call `register_format` itself."""
    file, before = Path(path).expanduser(), registered()
    module = import_file(file, FormatError)
    try:
        register_all(module)
    except FormatError as error:
        raise FormatError(str(error) if file.name in str(error) else f"{path}: {error}") from error
    found = [fmt for key, fmt in registered().items() if before.get(key) is not fmt]
    if not found and not any(callable(item) for key, item in vars(module).items() if not key.startswith("_")):
        raise FormatError(f"{path} defines no format; it needs a subclass of hwsim.Format with a name, bits and decode")
    return found
