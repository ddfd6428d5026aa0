"""The non-linear unit's passes over a tensor. Its curves come as tables with an entry for every input."""

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.clamping import Clamp
from hwsim.arith.jit import inlined, kernel


@inlined
def _held(y: int, clamp: Clamp) -> tuple[int, int]:
    """The code, and whether it counts as clipped."""
    y += clamp.zero_point
    is_clipped = (y < clamp.low) & clamp.counts_low | (y > clamp.high) & clamp.counts_high
    return min(max(y, clamp.low), clamp.high), is_clipped


@kernel
def look_up(x: Array, least: int, results: Array, clamp: Clamp, out: Array) -> int:
    """Like the other kernels here, it returns how many outputs were clipped."""
    clipped, last = 0, len(results) - 1
    for i in range(len(x)):
        out[i], is_clipped = _held(results[np.uint64(min(max(x[i] - least, 0), last))], clamp)
        clipped += is_clipped
    return clipped


@kernel
def softmax(
    x: Array,
    masked: int,
    powers: Array,
    dividend: int,
    multiplier: int,
    shift: int,
    clamp: Clamp,
    line: Array,
    out: Array,
) -> int:
    """`powers` is indexed by the distance below the row's largest input."""
    clipped, half, last = 0, (1 << shift) >> 1, len(powers) - 1
    for row in range(len(x)):
        scores, codes = x[row], out[row]
        largest, total = scores[0], 0
        for i in range(len(scores)):
            largest = max(largest, scores[i])
        for i in range(len(scores)):
            line[i] = powers[np.uint64(min(largest - scores[i], last))] * (scores[i] != masked)
            total += line[i]
        factor = dividend // max(total, 1) * multiplier
        for i in range(len(scores)):
            codes[i], is_clipped = _held((line[i] * factor + half) >> shift, clamp)
            clipped += is_clipped
    return clipped


@kernel
def moments(x: Array, zero: int, drop: int, subtracts_mean: bool, means: Array, squares: Array) -> None:
    count = x.shape[1]
    for row in range(len(x)):
        numbers, total, squared = x[row], 0, 0
        for i in range(count):
            q = (numbers[i] - zero) >> drop
            total += q
            squared += q * q
        mean = (2 * total + count) // (2 * count) if subtracts_mean else 0
        means[row], squares[row] = mean, squared - mean * (2 * total - mean * count)


@kernel
def normalize(
    x: Array,
    zero: int,
    drop: int,
    means: Array,
    factors: Array,
    after: int,
    multipliers: Array,
    offsets: Array,
    shift: int,
    clamp: Clamp,
    out: Array,
) -> int:
    clipped, half = 0, (1 << shift) >> 1
    for row in range(len(x)):
        numbers, codes, mean, factor = x[row], out[row], means[row], factors[row]
        for i in range(len(numbers)):
            y = ((((numbers[i] - zero) >> drop) - mean) * factor) >> after
            codes[i], is_clipped = _held((y * multipliers[i] + offsets[i] + half) >> shift, clamp)
            clipped += is_clipped
    return clipped
