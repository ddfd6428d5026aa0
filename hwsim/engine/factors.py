"""A result whose scale is a row's times a column's, and stays in those two factors."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat, spelled_out
from hwsim.arith.threads import over_rows
from hwsim.engine.result import Result
from hwsim.kernels import direct


class Factors(NamedTuple):
    """The scales of a's rows and of b's columns, which broadcast against the result."""

    rows: Array
    cols: Array


class FactoredResult(Result):
    """Its `scale` may have an entry for every output, so it is multiplied out only when asked for."""

    factors: Factors | None = None

    @classmethod
    def of(cls, result: Result, factors: Factors) -> "FactoredResult":
        factored = cls.__new__(cls)
        vars(factored).update(vars(result), factors=factors)
        del vars(factored)["scale"]
        return factored

    @cached_property
    def scale(self) -> Array:
        assert self.factors is not None
        return np.asarray(self.factors.rows * self.factors.cols)


def scaled_to_floats(x: Array, factors: Factors, unit: float) -> Array:
    """f32(x·(the factors' product·unit)) of a stack of matrices, with the products taken in float64."""
    *batch, rows, cols = x.shape
    if factors.cols.size == factors.cols.shape[-1]:
        rows, b_scales = x.size // cols, spelled_out(factors.cols.reshape(-1), (cols,), np.float64)
    else:
        b_scales = spelled_out(factors.cols, (*batch, 1, cols), np.float64)
    source, a_scales = flat(x), spelled_out(factors.rows, (*x.shape[:-1], 1), np.float64)
    out = np.empty(x.size, np.float32)
    over_rows(lambda i, j: direct.to_floats(i, j, rows, source, a_scales, b_scales, unit, out), len(a_scales), cols)
    return out.reshape(x.shape)
