"""Compiling kernels with numba, and keeping them on disk. Code for the host's vectors is kept once it is checked."""

import hashlib
import logging
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler_lock import global_compiler_lock

from hwsim.arith.compiling import KernelCompiler
from hwsim.arith.tile import PORTABLE, ShapeType

_LOG = logging.getLogger("hwsim.compiling")
_PACKAGE = Path(__file__).parent.parent
_IMPORTS = re.compile(r"^from hwsim\.((?:arith|datapaths|engine|formats)[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


class KernelCache:
    """Stands in for the cache of one numba dispatcher."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = f"{function.__module__}.{function.__name__}"
        self.unchecked: list[tuple[Any, Any]] = []
        """The signatures, and their code, that this process compiled for the host. `keep` saves them."""
        self._disk: Any = None
        with suppress(RuntimeError):  # No writable folder: each process compiles for itself.
            self._disk = FunctionCache(function)
            source = Path(function.__code__.co_filename)
            self._disk._cache_file = _Files(self._disk.cache_path, self.name, _digest(source))

    @property
    def cache_path(self) -> str | None:
        return None if self._disk is None else str(self._disk.cache_path)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # `load_overload` would first spend half a second on loading numba's compiler, which kept code does not need.
        code = self._disk and self._disk._load_overload(signature, context)
        if code is None:
            _LOG.info("compiling %s", self.name, extra={"is_kept": self._disk is not None})
        return code

    def save_overload(self, signature: Any, code: Any) -> None:
        if any(isinstance(part, ShapeType) and part.shape.isa != PORTABLE for part in signature):
            self.unchecked.append((signature, code))
        else:
            self.keep(signature, code)

    def keep(self, signature: Any, code: Any) -> None:
        if self._disk is not None:
            with global_compiler_lock, suppress(OSError):  # A full disk only costs the next run its time.
                self._disk.save_overload(signature, code)

    def flush(self) -> None:
        if self._disk is not None:
            self._disk.flush()


class _Files(IndexDataCacheFile):  # type: ignore[misc]
    """Each file is named by what it holds. numba numbers them, and two processes may then take the same number."""

    def __init__(self, folder: str, name: str, sources: str) -> None:
        self._cache_path, self._kernel, self._stem = folder, name, f"{name}.{sources}"

    def _file(self, key: Any) -> str:
        signature, *target = key
        return f"{self._stem}.{_hashed(str([*map(str, signature), *target, numba.__version__]).encode())}.nbc"

    def load(self, key: Any) -> Any:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return self._load_data(self._file(key))
        return None

    def save(self, key: Any, data: Any) -> None:
        self._save_data(self._file(key), data)
        self.flush(but=self._stem)

    def flush(self, but: str | None = None) -> None:
        for path in Path(self._cache_path).glob(f"{self._kernel}.*.nbc"):
            if but is None or not path.name.startswith(but):
                with suppress(OSError):
                    path.unlink()


def _hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


@cache
def _digest(source: Path) -> str:
    """numba looks only at the kernel's own file, and would miss an edit to a helper."""
    sources, waiting = set[Path](), [source, Path(__file__)]
    while waiting:
        if (path := waiting.pop()) not in sources:
            sources.add(path)
            waiting += _imports(path)
    return _hashed(b"".join(path.read_bytes() for path in sorted(sources)))


@cache
def _imports(source: Path) -> list[Path]:
    """The modules whose code or constants a file can inline."""
    found: list[Path] = []
    for module, names in _IMPORTS.findall(source.read_text(encoding="utf-8")):
        base = _PACKAGE.joinpath(*module.split("."))
        found += [base.with_suffix(".py"), *(base / f"{name}.py" for name in re.findall(r"\w+", names))]
    return [path for path in found if path.is_file()]


F = TypeVar("F", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts. Fast-math stays off: it would let LLVM
# reorder and fuse float operations differently on each CPU.
_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "pipeline_class": KernelCompiler,
}


def kernel(function: F) -> F:
    """Compile a function that Python calls. It releases the GIL, and its code is kept on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    compiled._cache = KernelCache(function)
    return cast(F, compiled)


def inlined(function: F) -> F:
    """Compile a helper that only kernels call."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))
