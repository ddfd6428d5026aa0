"""Arrays that lie in temporary files, for the weights of a model that would not fit in memory beside its floats.

The operating system caches such a file while it has room. The file has no name, and goes when its array does.
"""

import mmap
import tempfile
import weakref
from contextlib import suppress

import numpy as np

from hwsim.arith.arrays import Array

_LEAST_BYTES = 1 << 22
_MOST_FILES = 128
"""Each takes a file descriptor, and macOS allows a process 256."""
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def mapped_copy(x: Array) -> Array:
    """A copy in C order. It stays in memory if it is small, or if there is no room on disk."""
    if x.nbytes >= _LEAST_BYTES and len(_maps) < _MOST_FILES:
        with suppress(OSError), tempfile.TemporaryFile() as file:
            file.write(np.ascontiguousarray(x).data)
            file.flush()
            _maps.add(pages := mmap.mmap(file.fileno(), x.nbytes))
            return np.ndarray(x.shape, x.dtype, pages)
    return np.array(x, order="C")


def _pages_of(x: object) -> mmap.mmap | None:
    while isinstance(x, np.ndarray):
        x = x.base
    return x if isinstance(x, mmap.mmap) and x in _maps else None


def is_mapped(x: Array) -> bool:
    """Whether x is a `mapped_copy` in a file, or a view of one."""
    return _pages_of(x) is not None


def release(x: Array) -> None:
    """Hand a mapped array's pages back to the operating system. Reading it brings them in again."""
    if (pages := _pages_of(x)) is not None and hasattr(mmap, "MADV_DONTNEED"):
        pages.madvise(mmap.MADV_DONTNEED)
