"""Compiling kernels with numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from hwsim.arith.jit_cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts. Fast-math stays off: it would let LLVM
# reorder and fuse float operations differently on each CPU.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    """Compile a function that Python calls. It releases the GIL, and its code is kept on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    compiled._cache = KernelCache(function)
    return cast(F, compiled)


def inlined(function: F) -> F:
    """Compile a helper that only kernels call."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))
