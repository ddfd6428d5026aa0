"""Writing files whole or not at all, and keeping some in the user's cache."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import platformdirs

from hwsim.errors import FileError, HwsimError
from hwsim.io import StrPath

REPORT_MARK = "an hwsim report"
"""This mark is in the metadata of each page and plot, so that a later run knows that it may replace them."""
_guard: ContextVar[Callable[[Path], None] | None] = ContextVar("guard", default=None)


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


def read_cached(folder: str, name: str) -> bytes:
    """What `write_cached` kept, or nothing. Another user's file counts as missing, since it might hold their code."""
    with suppress(OSError, RuntimeError), open(platformdirs.user_cache_path("hwsim") / folder / name, "rb") as file:
        if not hasattr(os, "geteuid") or os.fstat(file.fileno()).st_uid == os.geteuid():
            return file.read()
    return b""


def write_cached(folder: str, name: str, data: bytes) -> None:
    """Without room, or without a home folder (a RuntimeError), only the next run is slower."""
    with suppress(OSError, RuntimeError, HwsimError):
        (place := platformdirs.user_cache_path("hwsim") / folder).mkdir(0o700, parents=True, exist_ok=True)
        with replacing(place / name) as scratch:
            scratch.write_bytes(data)
