"""Compiling kernels with numba, and caching them on disk."""

import hashlib
import re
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


_PACKAGE = Path(__file__).parent.parent
_IMPORTS = re.compile(r"^from hwsim\.(kernels|formats)(?:\.(\w+))? import (.*)", re.MULTILINE)


def _with_imports(source: Path) -> set[Path]:
    """A file, and the kernels' and formats' modules whose code it can inline."""
    found = {source}
    for folder, module, names in _IMPORTS.findall(source.read_text(encoding="utf-8")):
        for name in [module] if module else re.findall(r"\w+", names):
            if (path := _PACKAGE / folder / f"{name}.py").is_file():
                found |= _with_imports(path) if folder == "kernels" else {path}
    return found


@cache
def _digest(source: Path) -> str:
    sources = _with_imports(source) | set((_PACKAGE / "arith").glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()


def kernel(function: F) -> F:
    """Compile a function that Python calls. It releases the GIL, and its code is kept on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # No writable folder: each process compiles for itself.
        disk = FunctionCache(function)
        # numba looks only at the kernel's own file, and would miss an edit to a helper.
        disk._cache_file._source_stamp = _digest(Path(function.__code__.co_filename))
        compiled._cache = disk
    return cast(F, compiled)


def inlined(function: F) -> F:
    """Compile a helper that only kernels call."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))
