"""Running a user's own Python file, and saying in one line where it failed."""

import importlib.util
import sys
import sysconfig
import threading
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from hwsim.errors import HwsimError, first_line, suggest

USER_MODULES = "_hwsim_user_"
# Users' code runs with the process's arguments and output swapped, so one thread at a time runs it.
_running = threading.RLock()


def import_file(path: Path, failure: type[HwsimError], label: str | None = None) -> ModuleType:
    """Run a file as a module. Whatever it raises becomes a `failure`."""
    if not path.is_file():
        raise failure(f"there is no file '{path}'")
    whole = path.resolve()
    # The folder stays on the path, as a script's does: the code may import a sibling later.
    if sys.path[:1] != [str(whole.parent)]:
        sys.path.insert(0, str(whole.parent))
    # Under its own name, a file called resnet.py or random.py could displace another module.
    module = ModuleType(f"{USER_MODULES}{whole.stem.replace('.', '_')}_{zlib.crc32(bytes(whole)):08x}")
    module.__file__, module.__spec__ = str(whole), importlib.util.spec_from_file_location(module.__name__, whole)
    sys.modules[module.__name__] = module
    with running(path, failure, label or str(path)):
        # Not through a loader, whose bytecode cache misses an edit made within the same second.
        exec(compile(whole.read_bytes(), whole, "exec", dont_inherit=True), vars(module))
    return module


def function_in(module: ModuleType, path: Path, name: str, failure: type[HwsimError]) -> Callable[..., Any]:
    found: Callable[..., Any] | None = getattr(module, name, None)
    if callable(found):
        return found
    own = [key for key, item in vars(module).items() if getattr(item, "__module__", None) == module.__name__]
    raise failure(f"{path} has no function '{name}'; {suggest(name, own) if own else 'it defines none'}")


@contextmanager
def running(path: Path, failure: type[HwsimError], label: str) -> Iterator[None]:
    """Turn whatever the user's code raises into one line, and keep its prints out of a JSON document."""
    with _running, redirect_stdout(sys.stderr):
        arguments, sys.argv = sys.argv, [str(path)]  # Training scripts parse their arguments as they are imported.
        try:
            yield
        except (Exception, SystemExit) as error:
            raise failure(described_failure(error, label)) from error
        finally:
            sys.argv = arguments


def described_failure(error: BaseException, label: str = "") -> str:
    """The error, after the innermost line of the user's own code, which tells more than one inside a library."""
    kind, message = type(error).__name__, first_line(error)
    if isinstance(error, SyntaxError):
        where, message = f"{error.filename}, line {error.lineno}" if error.lineno else label, str(error.msg)
    else:
        frames = reversed(traceback.extract_tb(error.__traceback__))
        where = next((f"{frame.filename}, line {frame.lineno}" for frame in frames if _is_users(frame.filename)), label)
    detail = message if message == kind or isinstance(error, HwsimError) else f"{kind}: {message}"
    return f"{where}: {detail}" if where and ", line " not in detail else detail


def _is_users(filename: str) -> bool:
    file, package = Path(filename), Path(__file__).resolve().parent
    ours = [package, *((package / link).resolve() for link in ("formats", "models"))]
    libraries = [*ours, Path(sysconfig.get_path("stdlib")).resolve()]
    is_library = "site-packages" in file.parts or any(file.resolve().is_relative_to(folder) for folder in libraries)
    return file.is_file() and not is_library
