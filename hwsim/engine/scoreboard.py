"""`matmul` as a test bench's scoreboard calls it: small integer arrays, where Python's own steps would be the cost."""

from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Overflow
from hwsim.arith.rounding import signed_range
from hwsim.engine.backend import STAGES
from hwsim.engine.direct import is_direct
from hwsim.engine.matmul import matmul_gemm
from hwsim.engine.result import Overflows, Result
from hwsim.formats import IntegerFormat
from hwsim.kernels import small
from hwsim.spec import Spec

_MOST_MACS = 1 << 16
# With these, no sum leaves 64 bits.
_MOST_OPERAND_BITS, _MOST_REGISTER_BITS = 20, 62
_NO_OVERFLOWS = dict.fromkeys(STAGES, 0)


def _is_integer_matrix(x: object) -> TypeGuard[Array]:
    return type(x) is np.ndarray and x.ndim == 2 and (x.dtype.kind == "i" or (x.dtype.kind == "u" and x.itemsize < 8))


class Scoreboard:
    def __init__(self, spec: Spec, limits: Array) -> None:
        self.spec, self._limits = spec, limits

    @classmethod
    def of(cls, spec: Spec) -> "Scoreboard | None":
        """None for a datapath with more stages than the kernel has."""
        if not is_direct(spec) or spec.sparsity.is_on or spec.accumulator.bits > _MOST_REGISTER_BITS:
            return None
        limits: list[int] = []
        for fmt in (spec.inputs.number_format, spec.weights.number_format):
            if not isinstance(fmt, IntegerFormat) or fmt.fraction_bits or fmt.bits > _MOST_OPERAND_BITS:
                return None
            limits += fmt.low, fmt.high
        wraps = spec.accumulator.overflow is Overflow.WRAP
        return cls(spec, np.array([*limits, *signed_range(spec.accumulator.bits), wraps], np.int64))

    def matmul(self, a: object, b: object, c: object, in_general: Callable[[Any, Any, Any], Result]) -> Result | None:
        """None leaves the work, or the error, to `in_general`, which also answers what a result puts off."""
        if not (_is_integer_matrix(a) and _is_integer_matrix(b)):
            return None
        shape = len(a), b.shape[1]
        if a.shape[1] != len(b) or not 0 < a.size * shape[1] <= _MOST_MACS:
            return None
        if c is None:
            start, held = None, np.zeros(shape, np.int64)
        elif _is_integer_matrix(c) and c.shape == shape:
            start, held = c.copy(), c.astype(np.int64, "C")
        else:
            return None
        left, right, spec = a.astype(np.int64, "C"), b.astype(np.int64, "C"), self.spec
        overflows, seen = small.accumulate(left, right, held, held.copy(), self._limits)
        if overflows < 0 or (overflows and spec.accumulator.overflow is Overflow.ERROR):
            return None
        return Result(
            spec,
            held.astype(np.int32) if seen < 1 << 31 else held,
            np.array([[1.0]]),
            np.zeros((1, 1), np.int64),
            Overflows(_NO_OVERFLOWS | {"accumulator": overflows}),
            1 + seen.bit_length(),
            matmul_gemm(a.shape, b.shape),
            False,
            lambda: in_general(left, right, start).proven_bits,
            lambda: in_general(left, right, start).overflow_map(),
        )
