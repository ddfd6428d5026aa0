"""Operations that pick among codes, and so are exact."""

from collections.abc import Sequence

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.quant_params import QuantParams
from hwsim.formats import QTensor
from hwsim.graph.plain import OTHERS
from hwsim.graph.step import Step


def extreme(step: Step, x: QTensor, function: str, axes: int | Sequence[int] | None, keepdims: bool) -> QTensor | Array:
    """amax or amin, or the index of either."""
    found = np.asarray(OTHERS[function](x.stored, axes, keepdims))
    return found.astype(np.int64) if function.startswith("arg") else x.rearranged(lambda _: found)


def select(step: Step, test: Array, if_true: QTensor, if_false: QTensor, grid: QuantParams) -> QTensor:
    """Both lie on the grid."""
    return grid.tensor(np.where(test, if_true.stored, if_false.stored).astype(grid.dtype, copy=False))


def choose(step: Step, function: str, x: QTensor, y: QTensor, grid: QuantParams) -> QTensor:
    """The maximum or the minimum of two tensors on the grid."""
    return grid.tensor(
        np.asarray((np.maximum if function == "maximum" else np.minimum)(x.stored, y.stored), grid.dtype)
    )


def whole_numbers(step: Step, x: Array, grid: QuantParams) -> QTensor:
    """Integers or booleans, such as a mask, as codes at a scale of 1."""
    held = np.clip(x.astype(np.int64), grid.low, grid.high)
    step.clipped = int(np.count_nonzero(held != x))
    return grid.tensor(held.astype(grid.dtype))
