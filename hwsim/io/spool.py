"""Keeping many things for later without holding them in memory."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from hwsim.errors import FileError

T = TypeVar("T")
_BYTES_IN_MEMORY = 64 << 20


class Spool(Mapping[int, T]):
    """Items by number. Once they are large they lie in a temporary file, which has no name and goes with the spool."""

    def __init__(self, items: Iterable[tuple[int, T]] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[int, int] = {}
        self._lock = threading.Lock()
        self.nbytes = 0
        for number, item in items:
            self.put(number, item)

    def put(self, number: int, item: T) -> None:
        with self._lock:
            try:
                self._offsets[number] = self._file.seek(self.nbytes)
                pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()
            except OSError as error:
                raise FileError(
                    f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}; "
                    "use fewer samples, or set TMPDIR"
                ) from error
            self.nbytes = self._file.tell()

    def __getitem__(self, number: int) -> T:
        with self._lock:
            self._file.seek(self._offsets[number])
            item: T = pickle.load(self._file)
        return item

    def __iter__(self) -> Iterator[int]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (list(self.items()),)
