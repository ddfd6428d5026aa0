"""Compiling kernels with numba, and caching them on disk."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

F = TypeVar("F", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts. Fast-math stays off: it would let LLVM
# reorder and fuse float operations differently on each CPU.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


@cache
def _sources_digest() -> str:
    package = Path(__file__).parent.parent
    sources = sorted(path for folder in ("arith", "kernels") for path in (package / folder).glob("*.py"))
    sources += [path for name in ("kernels.py", "lookup.py") for path in (package / "formats").glob(name)]
    return _digest(sources)


def _digest(sources: list[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def kernel(function: F) -> F:
    """Compile a function that Python calls. It releases the GIL, and its code is kept on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # No writable folder: each process compiles for itself.
        disk = FunctionCache(function)
        # numba looks only at the kernel's own file, and would miss an edit to a helper.
        disk._cache_file._source_stamp = _sources_digest() + _digest([Path(function.__code__.co_filename)])
        compiled._cache = disk
    return cast(F, compiled)


def inlined(function: F) -> F:
    """Compile a helper that only kernels call."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))
