"""numba's compiler, without the work that kernels have no use for.

By default numba optimizes each helper, makes machine code of it, and does both again inside every caller. Here a helper
stays LLVM IR until it is linked into a kernel, and the kernel is optimized once.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.typed_passes import NopythonRewrites


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pause Python's cycle collector, which takes a fifth of the time where millions of small objects are made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    """numba's other rounds of optimization serve to remove reference counts, and kernels have none."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _HelperLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> Any:
        """numba would write the address of the helper's Python objects into its machine code, and it has neither."""
        return SimpleNamespace(set_env=lambda *_: None)


class KernelCompiler(CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        state = self.state
        library = _HelperLibrary if state.flags.no_cpython_wrapper else _KernelLibrary
        state.library = library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipeline = DefaultPassBuilder.define_nopython_pipeline(state)
        # These rewrites fuse arithmetic on whole arrays, which would allocate.
        pipeline.passes = [step for step in pipeline.passes if step[0] is not NopythonRewrites]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        with without_collecting():
            return super().compile_extra(function)
