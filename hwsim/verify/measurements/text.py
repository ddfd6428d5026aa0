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
from hwsim.verify.measurements.reading import MAX_FILE_BYTES

CHUNK_BYTES = 1 << 20
MAX_LINE_BYTES = 128 << 20
MAX_WHOLE_BYTES = 256 << 20
_HEAD_BYTES = 1 << 16
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# What word processors put for a space and a minus, and marks that joined files carry in their middle.
_PLAINER = {"\xa0": b" ", "\u202f": b" ", "\u2212": b"-", "\ufeff": b"", "\u200b": b""}
_TEXT_BYTES = bytes([9, 10, 12, 13, 26, *range(32, 127)])


def suffix_of(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


@contextmanager
def opened(path: str) -> Iterator[io.BufferedIOBase]:
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise FileError(f"cannot read {path}: it is {'a folder' if Path(path).is_dir() else 'no ordinary file'}")
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise _too_large(path, MAX_FILE_BYTES)
        with gzip.open(path) if path.lower().endswith(".gz") else open(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from error


def is_text(path: str) -> bool:
    with opened(path) as file:
        start = file.read(_HEAD_BYTES)
    if start.startswith(_UTF16_MARKS):
        start = start.decode("utf-16", "replace").encode()
    # Only comments may have letters beyond ASCII.
    bare = re.sub(rb"(?s)(//|#)[^\r\n]*|/\*.*?(\*/|\Z)", b"", start.removeprefix(codecs.BOM_UTF8))
    return b"\0" not in start and not bare.translate(None, _TEXT_BYTES)


def chunks(path: str) -> Iterator[bytes]:
    """Each ends with a line feed. UTF-16 comes as UTF-8."""
    waiting: list[bytes] = []
    for block in _blocks(path):
        # A carriage return at the very end may be half of a pair.
        cut = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
        if cut:
            yield _plain(b"".join([*waiting, memoryview(block)[:cut], b"" if block[cut - 1] == 10 else b"\n"]))
            waiting = []
        waiting.append(block[cut:])
        if sum(map(len, waiting)) > MAX_LINE_BYTES:
            raise FileError(f"{path} has a line longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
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


def whole(path: str) -> bytes:
    """With plain line ends."""
    pieces, size = [], 0
    for chunk in chunks(path):
        if (size := size + len(chunk)) > MAX_WHOLE_BYTES:
            raise _too_large(path, MAX_WHOLE_BYTES)
        pieces.append(chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
    return b"".join(pieces)


def decoded(text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("cp1252", "replace")


def _blocks(path: str) -> Iterator[bytes]:
    with opened(path) as file:
        block, size = file.read(max(CHUNK_BYTES, 2)), 0
        utf16 = codecs.getincrementaldecoder("utf-16")("replace") if block.startswith(_UTF16_MARKS) else None
        while block:
            if (size := size + len(block)) > MAX_FILE_BYTES:
                raise _too_large(path, MAX_FILE_BYTES)
            text = utf16.decode(block).encode() if utf16 else block
            if size == len(block) and b"\0" in text:
                raise FileError(f"{path} is not a text file; save it as UTF-8, or name raw words .raw")
            yield text
            block = file.read(CHUNK_BYTES)
        if utf16:
            yield utf16.decode(b"", final=True).encode()


def _plain(chunk: bytes) -> bytes:
    if not chunk.isascii():
        for fancy, plain in _PLAINER.items():
            chunk = chunk.replace(fancy.encode(), plain)
    return chunk


def _too_large(path: str, limit: int) -> FileError:
    return FileError(f"{path} is larger than the limit of {limit >> 20:,} MiB")
