"""Reading text as editors really save it, and writing files whole or not at all."""

import codecs
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hwsim.errors import FileError

StrPath = str | os.PathLike[str]


def read_text(path: StrPath, max_bytes: int) -> str:
    """The text of a UTF-8, UTF-16 or Windows-1252 file, without a BOM and with plain line ends."""
    try:
        with open(path, "rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    if len(raw) > max_bytes:
        raise FileError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if is_utf16 else ["utf-8-sig", "cp1252"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise FileError(f"{path} is not a text file; save it as UTF-8")


def refuse_to_overwrite(path: StrPath) -> None:
    if os.path.lexists(path):
        raise FileError(f"{path} exists; give --force to replace it")


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has succeeded."""
    target = Path(os.path.realpath(path))
    scratch = target.parent / f".hwsim-{secrets.token_hex(6)}.part"
    try:
        scratch.touch(exist_ok=False)
        try:
            yield scratch
            with open(scratch, "r+b") as file:
                os.fsync(file.fileno())
            os.replace(scratch, target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
