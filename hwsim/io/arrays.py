"""Reading a .npy file, or one member of a .npz file, without pickle and without trusting its header."""

import io
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from hwsim.errors import DataError, first_line
from hwsim.io import StrPath
from hwsim.io.text import worded

MAX_HEADER_BYTES = 10_000
MAX_PIECE_BYTES = 256 << 20
"""The most that is read in one piece, unless the caller has a limit of its own."""
_SKIPPED_BYTES = 1 << 20


def archive_keys(path: StrPath) -> list[str]:
    """The names of the arrays in a .npz file."""
    with _reading(str(path)), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            archive.open(member).close()  # Each name is stored twice, and this compares the two.
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


class StoredArray:
    """An array whose header has been checked against the size of its file. `source` may be that file's bytes."""

    def __init__(self, source: StrPath | bytes, key: str | None = None) -> None:
        self._source, self._key = source, key
        self.name = "the array" if isinstance(source, bytes) else str(source) if key is None else f"{source}[{key!r}]"
        with self._open() as (file, size):
            start = io.BytesIO(file.read(MAX_HEADER_BYTES))
        self.shape, self._fortran_order, self.dtype = self._parsed_header(start)
        self._offset = start.tell()
        if self.dtype.hasobject:
            raise DataError(f"{self.name} holds pickled objects, which are never loaded; save plain numbers")
        self.size = math.prod(self.shape)
        self.nbytes, following = self.size * self.dtype.itemsize, size - self._offset
        # With too many bytes, as with too few, the shape is in doubt.
        if min(self.shape, default=0) < 0 or self.nbytes != following:
            fault = "cut short or damaged" if self.nbytes > following else "damaged, or holds more than one array"
            raise DataError(
                f"{self.name} is {fault}: its header claims the shape {self.shape}, but {following:,} bytes follow"
            )

    def whole(self, max_bytes: int = MAX_PIECE_BYTES) -> NDArray[Any]:
        """Return the array, which is read-only."""
        if self.nbytes > max_bytes:
            raise DataError(f"{self.name} is over {worded(max_bytes)}")
        with self._open() as (file, _):
            file.read(self._offset)
            return self._next(file, self.shape)

    def rows(self, count: int, batch_size: int) -> Iterator[NDArray[Any]]:
        """The first `count` rows in read-only batches."""
        spans = (slice(start, min(start + batch_size, count)) for start in range(0, count, batch_size))
        if self.nbytes > MAX_PIECE_BYTES * self.shape[0]:
            raise DataError(f"{self.name}: a sample of shape {self.shape[1:]} is over {worded(MAX_PIECE_BYTES)}")
        if self._fortran_order and self.nbytes > MAX_PIECE_BYTES:
            raise DataError(
                f"{self.name} is in Fortran order, which cannot be streamed, and is over {worded(MAX_PIECE_BYTES)}; "
                "save np.ascontiguousarray(x)"
            )
        if self._fortran_order:
            yield from map(self.whole().__getitem__, spans)
            return
        # Plain reads, since the pages of a memory map would count as ours until the run ends.
        with self._open() as (file, _):
            file.read(self._offset)  # From Python 3.12 on, a seek turns a member's checksum off.
            for span in spans:
                yield self._next(file, (span.stop - span.start, *self.shape[1:]))
            # zipfile compares the checksum only at the member's end.
            while self._key is not None and self.nbytes <= MAX_PIECE_BYTES and file.read(_SKIPPED_BYTES):
                pass

    def _next(self, file: IO[bytes], shape: tuple[int, ...]) -> NDArray[Any]:
        flat = np.frombuffer(file.read(math.prod(shape) * self.dtype.itemsize), self.dtype)
        return flat.reshape(shape, order="F" if self._fortran_order else "C")

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], int]]:
        """The array's bytes, header included, and how many there are."""
        with _reading(self.name), ExitStack() as stack:
            if isinstance(self._source, bytes):
                yield io.BytesIO(self._source), len(self._source)
            elif self._key is None:
                yield stack.enter_context(open(self._source, "rb")), os.path.getsize(self._source)
            else:
                archive = stack.enter_context(zipfile.ZipFile(self._source))
                member = archive.getinfo(f"{self._key}.npy")
                yield stack.enter_context(archive.open(member)), member.file_size

    def _parsed_header(self, start: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        try:
            if np.lib.format.read_magic(start) == (1, 0):
                return np.lib.format.read_array_header_1_0(start)
            return np.lib.format.read_array_header_2_0(start)
        except Exception as error:  # The header is a Python literal, and its parser raises many kinds.
            raise DataError(f"{self.name} is damaged, or was not written by np.save") from error


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile and each of its decompressors have kinds of their own.
        reason = getattr(error, "strerror", None) or f"it is damaged ({first_line(error)})"
        raise DataError(f"cannot read {name}: {reason}") from error
