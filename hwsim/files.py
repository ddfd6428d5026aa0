"""Reading text as editors really save it, and writing files whole or not at all."""

import codecs
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from hwsim.errors import FileError

StrPath = str | os.PathLike[str]
REPORT_MARK = "an hwsim report"
"""In the metadata of each page and plot, so that a later run knows that it may replace them."""
_guard: ContextVar[Callable[[Path], None] | None] = ContextVar("guard", default=None)


def read_text(path: StrPath, max_bytes: int) -> str:
    """The text of a UTF-8, UTF-16 or Windows-1252 file, without a BOM and with plain line ends."""
    try:
        with open(path, "rb") as file:
            is_too_large = os.fstat(file.fileno()).st_size > max_bytes
            raw = b"" if is_too_large else file.read(max_bytes + 1)  # A pipe has no size.
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if is_too_large or len(raw) > max_bytes:
        raise FileError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    text = _decoded(path, raw)
    if text is None or "\0" in text:
        raise FileError(f"{path} is not a text file; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decoded(path: StrPath, raw: bytes) -> str | None:
    with suppress(UnicodeDecodeError):
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return raw.decode("utf-16")
        try:
            return raw.decode("utf-8").removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            # Read as Windows-1252, UTF-8 with one bad byte would have all its other accents garbled.
            valid = raw.decode("utf-8", "ignore")
            if len(valid) - len(valid.encode("ascii", "ignore")) >= len(raw) - len(valid.encode()):
                line = raw.count(b"\n", 0, error.start) + 1
                raise FileError(f"{path}, line {line}: this is not UTF-8, though other parts of the file are") from None
        return raw.decode("cp1252")
    return None


@contextmanager
def guarding(check: Callable[[Path], None]) -> Iterator[None]:
    """Inside the block, `check` sees each file before it is written or removed, and may raise."""
    token = _guard.set(check)
    try:
        yield
    finally:
        _guard.reset(token)


def check_write(path: StrPath) -> None:
    if check := _guard.get():
        check(Path(path))


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has succeeded."""
    check_write(path)
    target = Path(os.path.realpath(path))
    scratch = target.parent / f".hwsim-{secrets.token_hex(6)}.part"
    try:
        if target.exists() and not target.is_file():
            raise FileError(f"cannot write {path}: it is {'a folder' if target.is_dir() else 'a device or a pipe'}")
        try:
            scratch.touch(exist_ok=False)
            yield scratch
            with open(scratch, "r+b") as file:
                os.fsync(file.fileno())
            with suppress(OSError):  # There may be no old file, or no modes on this file system.
                shutil.copymode(target, scratch)
            os.replace(scratch, target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
