"""One output of the integer datapath: multiplier, adder tree, partial sum, accumulator and bias.

A convolution is such a dot product for each window.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from hwsim.arith.modes import Overflow, Rounding
from hwsim.reference.faults import LOAD
from hwsim.reference.rounding import bits_needed, fit, move_point
from hwsim.spec import Spec
from hwsim.spec.sections import BiasPosition, Convolution, ZeroPoints

Pair = tuple[int, int] | None
"""The operands of one multiplier, or None where it stands idle."""


class Dot(NamedTuple):
    register: int
    output_bias: int
    overflows: Counter[str]
    bits_needed: int


def dot(
    spec: Spec,
    pairs: Sequence[Pair],
    zero_points: tuple[int, int],
    start: int = 0,
    bias: int = 0,
    multiply: Callable[[int, int], int] = operator.mul,
    watch: Callable[[str, int, int], None] | None = None,
    force: Callable[[str, int, int], int] | None = None,
) -> Dot:
    """Compute one output. The accumulator is loaded with `start`, and the bias register with `bias`.

    `watch` is called on each write to a register, with its stage, the number written and the number then held.
    `force` gives what a faulty register holds, from its stage, the write's last k and the sound number.
    """
    overflows: Counter[str] = Counter()
    point = spec.fraction_bits
    partial_rounding, rounding = (x.rounding or Rounding.NEAREST_EVEN for x in (spec.partial, spec.accumulator))

    def write_register(stage: str, x: int, bits: int | None, mode: Overflow, k: int | None = None) -> int:
        fitted = x if bits is None else fit(x, bits, mode)
        overflows[stage] += fitted != x
        held = fitted if force is None or k is None else force(stage, k, fitted)
        if watch is not None:
            watch(stage, x + held - fitted, held)
        return held

    a_zero, b_zero = zero_points
    used = [pair for pair in pairs if pair is not None]
    if spec.zero_points is ZeroPoints.FOLD:
        missing = sum((a - a_zero) * (b - b_zero) - a * b for a, b in used)
        bias += move_point(missing, point.exact_product, point.bias, Rounding.NEAREST_EVEN)
        a_zero = b_zero = 0
    bias = write_register("bias", bias, spec.bias.bits, Overflow.SATURATE)

    products = []
    for k, pair in enumerate(pairs):
        exact = 0 if pair is None else multiply(pair[0] - a_zero, pair[1] - b_zero)
        kept = move_point(exact, point.exact_product, point.product, spec.product.rounding)
        products.append(write_register("product", kept, spec.product.bits, spec.product.overflow, k))

    ks = range(len(products))
    if spec.partial.bits is None:
        sums = {tree[-1]: sum(products[k] for k in tree) for tree in groups(ks, spec.tree.size)}
    else:
        sums = {}
        for terms in groups(ks, spec.partial_terms or max(len(products), 1)):
            partial = 0
            for tree in groups(terms, spec.tree.size):
                partial += move_point(sum(products[k] for k in tree), point.product, point.partial, partial_rounding)
                partial = write_register("partial", partial, spec.partial.bits, spec.partial.overflow, tree[-1])
            sums[terms[-1]] = partial

    position = spec.bias.position
    addends = [
        write_register("bias", start + (bias if position is BiasPosition.FIRST else 0), 64, Overflow.SATURATE),
        *(move_point(x, point.partial, point.accumulator, rounding) for x in sums.values()),
        bias if position is BiasPosition.LAST else 0,
    ]
    register = unlimited = least = most = 0
    for addend, last in zip(addends, [LOAD, *sums, None], strict=True):
        level = spec.accumulator
        register = write_register("accumulator", register + addend, level.bits, level.overflow, last)
        unlimited += addend
        least, most = min(least, unlimited), max(most, unlimited)
    output_bias = bias if position is BiasPosition.OUTPUT else 0
    return Dot(register, output_bias, overflows, max(bits_needed(least), bits_needed(most)))


def groups(items: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (items[first : first + size] for first in range(0, len(items), size))


Volume = Sequence[Sequence[Sequence[int]]]
"""An image or a filter, indexed by channel, row and column."""


def window_pairs(
    order: Convolution, image: Volume, kernel: Volume, corner: tuple[int, int], dilation: Sequence[int], padding: int
) -> list[Pair]:
    """List the operands of the convolution window at `corner`. Pixels outside the image have the value `padding`."""
    channels = len(kernel)
    block = order.channel_block or channels
    extents = {"c": block, "h": len(kernel[0]), "w": len(kernel[0][0])}
    pairs: list[Pair] = []
    for first_channel in range(0, channels, block):
        for indices in product(*(range(extents[axis]) for axis in order.order)):
            at = dict(zip(order.order, indices, strict=True))
            channel = first_channel + at["c"]
            if channel >= channels:
                pairs.append(None)
                continue
            plane = image[channel]
            row, col = corner[0] + at["h"] * dilation[0], corner[1] + at["w"] * dilation[1]
            inside = 0 <= row < len(plane) and 0 <= col < len(plane[0])
            pairs.append((plane[row][col] if inside else padding, kernel[channel][at["h"]][at["w"]]))
    return pairs
