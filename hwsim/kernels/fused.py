"""A float32 multiply-add that rounds once, with or without an instruction for it."""

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel


@inlined
def _sum_to_odd(a: float, b: float) -> float:
    """An inexact sum gets an odd last bit, so that rounding it again to float32 is as good as rounding once."""
    total = a + b
    of_b = total - a
    error = (a - (total - of_b)) + (b - of_b)
    pattern = np.float64(total).view(np.int64)
    is_inexact = np.int64(abs(error) > 0)  # Not after an infinity, which leaves NaN here.
    overshoots = is_inexact & np.int64((error < 0) != (total < 0))
    return np.int64((pattern - overshoots) | is_inexact).view(np.float64)


@kernel
def multiply_add(
    first_row: int, end_row: int, cols: int, x: Array, factor: float, addends: Array, row_stride: int, out: Array
) -> None:
    """f32(f32(x)·factor + addend). The factor is a float32 number, so float64 holds the product."""
    for row in range(first_row, end_row):
        part = slice(row * cols, (row + 1) * cols)
        source, row_addends, target = x[part], addends[row * row_stride :], out[part]
        for i in range(len(source)):
            target[i] = _sum_to_odd(np.float64(np.float32(source[i])) * factor, row_addends[i])
