"""A text file of any size, perhaps gzipped, as chunks of whole lines."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hwsim.errors import FileError, first_line
from hwsim.verify.measurements.limits import MAX_FILE_BYTES, MAX_LINE_BYTES, MAX_WHOLE_BYTES, worded

CHUNK_BYTES = 1 << 20
_HEAD_BYTES = 1 << 16
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# What word processors put for a space and a minus, and marks that joined files carry in their middle.
_PLAINER = {"\xa0": b" ", "\u202f": b" ", "\u2212": b"-", "\ufeff": b"", "\u200b": b""}
_TEXT_BYTES = bytes([9, 10, 12, 13, 26, *range(32, 127)])


def suffix_of(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


def is_gzipped(path: str) -> bool:
    return path.lower().endswith(".gz")


@contextmanager
def opened(path: str, max_bytes: int = MAX_FILE_BYTES) -> Iterator[io.BufferedIOBase]:
    """A pipe or a device is refused: files are read more than once, and opening a pipe can wait for ever."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise FileError(f"cannot read {path}: it is {'a folder' if Path(path).is_dir() else 'no ordinary file'}")
        if Path(path).stat().st_size > max_bytes:
            raise _too_large(path, max_bytes)
        with gzip.open(path) if is_gzipped(path) else open(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from error


def all_bytes(path: str, max_bytes: int) -> bytes:
    return b"".join(_raw_blocks(path, max_bytes))


def is_text(path: str) -> bool:
    with opened(path) as file:
        start = file.read(_HEAD_BYTES)
    if start.startswith(_UTF16_MARKS):
        start = start.decode("utf-16", "replace").encode()
    # Only comments may have letters beyond ASCII.
    bare = re.sub(rb"(?s)(//|#)[^\r\n]*|/\*.*?(\*/|\Z)", b"", start.removeprefix(codecs.BOM_UTF8))
    return b"\0" not in start and not bare.translate(None, _TEXT_BYTES)


def chunks(path: str, max_bytes: int = MAX_FILE_BYTES) -> Iterator[bytes]:
    """Each ends with a line feed. UTF-16 comes as UTF-8."""
    waiting: list[bytes] = []
    for block in _blocks(path, max_bytes):
        # A carriage return at the very end may be half of a pair.
        cut = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
        if cut:
            yield _plain(b"".join([*waiting, memoryview(block)[:cut], b"" if block[cut - 1] == 10 else b"\n"]))
            waiting = []
        waiting.append(block[cut:])
        if sum(map(len, waiting)) > MAX_LINE_BYTES:
            raise FileError(f"{path} has a line longer than {worded(MAX_LINE_BYTES)}")
    if rest := b"".join(waiting).rstrip(b"\x1a"):
        yield _plain(rest + b"\n")


def head(path: str, most: int) -> list[str]:
    """The first lines."""
    lines: list[bytes] = []
    for chunk in chunks(path):
        lines += chunk[: chunk.find(b"\n", CHUNK_BYTES) + 1 or None].splitlines()
        if len(lines) >= most or len(chunk) > CHUNK_BYTES // 2:
            break
    return [decoded(line) for line in lines[:most]]


def ends_within_a_word(path: str) -> bool:
    last = b""
    for block in _blocks(path, MAX_FILE_BYTES):
        last = block[-1:] or last
    return last.isalnum()


def whole(path: str) -> bytes:
    """With plain line ends."""
    return b"".join(chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") for chunk in chunks(path, MAX_WHOLE_BYTES))


def decoded(text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("cp1252", "replace")


def _raw_blocks(path: str, max_bytes: int) -> Iterator[bytes]:
    with opened(path, max_bytes) as file:
        while block := file.read(CHUNK_BYTES):
            if file.tell() > max_bytes:
                raise _too_large(path, max_bytes)
            yield block


def _blocks(path: str, max_bytes: int) -> Iterator[bytes]:
    utf16 = None
    for number, block in enumerate(_raw_blocks(path, max_bytes)):
        if number == 0 and block.startswith(_UTF16_MARKS):
            utf16 = codecs.getincrementaldecoder("utf-16")("replace")
        text = utf16.decode(block).encode() if utf16 else block
        if number == 0 and b"\0" in text:
            raise FileError(f"{path} is not a text file; save it as UTF-8, or name raw words .raw")
        yield text
    if utf16:
        yield utf16.decode(b"", final=True).encode()


def _plain(chunk: bytes) -> bytes:
    if not chunk.isascii():
        for fancy, plain in _PLAINER.items():
            chunk = chunk.replace(fancy.encode(), plain)
    return chunk


def _too_large(path: str, limit: int) -> FileError:
    return FileError(f"{path} is larger than {worded(limit)}")
