"""Text files as editors really save them: whole, or in chunks of lines if they are large or gzipped."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hwsim.errors import FileError, first_line
from hwsim.io import StrPath

MAX_FILE_BYTES = 4 << 30
"""The limit on a file that is read in chunks, also once it is unzipped."""
MAX_LINE_BYTES = 128 << 20
CHUNK_BYTES = 1 << 20
_START_BYTES = 1 << 12
_EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# What word processors put for a space and a minus, and marks that joined files carry in their middle.
_PLAINER = {"\xa0": b" ", "\u202f": b" ", "\u2212": b"-", "\ufeff": b"", "\u200b": b""}


def decode(raw: bytes, path: StrPath, remedy: str = "save it as UTF-8") -> str:
    """Return the text of UTF-8, UTF-16 or Windows-1252 bytes, without a byte-order mark and with plain line ends."""
    from bs4 import UnicodeDammit
    from ftfy.badness import is_bad

    if raw in _EMPTY_FILES:  # The library takes empty text for a failure, and logs it.
        return ""
    # Latin-1 takes any bytes, so the library never goes on to guess by statistics.
    found = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252", "latin-1"])
    text = found.unicode_markup or ""
    if found.original_encoding == "latin-1" or "\0" in text:
        raise FileError(f"{path} is not a text file; {remedy}")
    if found.original_encoding == "cp1252" and is_bad(text):
        raise FileError(f"{path} is UTF-8 only in part, so its accents would be garbled; {remedy}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: StrPath, max_bytes: int) -> str:
    return decode(read_bytes(path, max_bytes), path)


def read_bytes(path: StrPath, max_bytes: int) -> bytes:
    """Read a file or a pipe once, as it is."""
    try:
        with open(path, "rb") as file:
            is_too_large = os.fstat(file.fileno()).st_size > max_bytes
            raw = b"" if is_too_large else file.read(max_bytes + 1)  # A pipe has no size.
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if is_too_large or len(raw) > max_bytes:
        raise FileError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    return raw


def worded(limit_bytes: int) -> str:
    return f"the limit of {limit_bytes >> 20:,} MiB"


def suffix_of(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


def is_gzipped(path: str) -> bool:
    return path.lower().endswith(".gz")


@contextmanager
def opened(path: str, max_bytes: int = MAX_FILE_BYTES) -> Iterator[io.BufferedIOBase]:
    """Open a file that may be gzipped. A pipe is refused, since callers read the file more than once."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise FileError(f"cannot read {path}: it is {'a folder' if Path(path).is_dir() else 'no ordinary file'}")
        if Path(path).stat().st_size > max_bytes:
            raise FileError(f"{path} is larger than {worded(max_bytes)}")
        with gzip.open(path) if is_gzipped(path) else open(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from error


def all_bytes(path: str, max_bytes: int) -> bytes:
    """Return a file's bytes, unzipped."""
    return b"".join(_raw_blocks(path, max_bytes))


def chunks(path: str, max_bytes: int = MAX_FILE_BYTES) -> Iterator[bytes]:
    """Yield whole lines for a lexer that needs only ASCII. Each line ends with a line feed alone."""
    waiting: list[bytes] = []
    for block in _blocks(path, max_bytes):
        # A carriage return at the very end may be half of a pair.
        if cut := block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1:
            yield plain(b"".join([*waiting, memoryview(block)[:cut]]))
            waiting = []
        waiting.append(block[cut:])
        if sum(map(len, waiting)) > MAX_LINE_BYTES:
            raise FileError(f"{path} has a line longer than {worded(MAX_LINE_BYTES)}")
    if rest := b"".join(waiting).rstrip(b"\x1a"):
        yield plain(rest + b"\n")


def plain(chunk: bytes) -> bytes:
    """Replace other line ends, and the typographic spaces and minus of UTF-8."""
    if not chunk.isascii():
        for fancy, replacement in _PLAINER.items():
            chunk = chunk.replace(fancy.encode(), replacement)
    return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk


def first_lines(pieces: Iterator[bytes], most: int) -> list[str]:
    """Return the first lines of some chunks, for a look at their ASCII. Very long lines cut the count short."""
    lines: list[bytes] = []
    for chunk in pieces:
        lines += chunk[: chunk.find(b"\n", CHUNK_BYTES) + 1 or None].split(b"\n", most)[:-1]
        if len(lines) >= most or len(chunk) > CHUNK_BYTES // 2:
            break
    return [line.decode(errors="replace") for line in lines[:most]]


def head(path: str, most: int) -> list[str]:
    return first_lines(chunks(path), most)


def ends_within_a_word(path: str) -> bool:
    last = b""
    for block in _blocks(path, MAX_FILE_BYTES):
        last = block[-1:] or last
    return last.isalnum()


def _raw_blocks(path: str, max_bytes: int) -> Iterator[bytes]:
    with opened(path, max_bytes) as file:
        while block := file.read(CHUNK_BYTES):
            if file.tell() > max_bytes:
                raise FileError(f"{path} is larger than {worded(max_bytes)}")
            yield block


def _blocks(path: str, max_bytes: int) -> Iterator[bytes]:
    """A lexer cannot take the zero bytes of UTF-16, so such a file is decoded whole."""
    with opened(path, max_bytes) as file:
        start = file.read(_START_BYTES)
    if b"\0" not in start:
        return _raw_blocks(path, max_bytes)
    decode(start, path, "save it as UTF-8, or name raw words .raw")  # This refuses a binary file at once.
    whole = decode(all_bytes(path, max_bytes), path).encode()
    return (whole[at : at + CHUNK_BYTES] for at in range(0, len(whole), CHUNK_BYTES))
