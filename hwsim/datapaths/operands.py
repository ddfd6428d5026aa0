"""Operands as they enter the array."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array, as_float64, as_numbers, with_axes
from hwsim.errors import OperandError
from hwsim.formats import BlockFormat, Format, IntegerFormat, QTensor
from hwsim.formats.qtensor import along_axis, exact_codes
from hwsim.formats.quantize import quantize_blocks
from hwsim.formats.spans import element_of
from hwsim.spec.sections import Operands

Side = Literal["inputs", "weights"]
SIDES: tuple[Side, Side] = ("inputs", "weights")


@dataclass(slots=True)
class Operand:
    """A tensor as the multipliers take it. Its scales and zero points broadcast against it."""

    tensor: QTensor
    scale: Array
    """What is left to apply after the sum."""
    zero: Array
    """The zero point that is still in its numbers."""
    block: int | None = None
    """The extent along k of the scales that are applied inside the sum; None if there are none."""


def on_port(x: ArrayLike, name: str, port: Operands, section: str, k_axis: int) -> QTensor:
    """A user's operand. Plain numbers must be values of the port's format."""
    fmt = port.number_format
    if isinstance(x, QTensor):
        if not _suits(x.format, fmt):
            raise OperandError(f"{name} is {x.format}, but {section}.format is {fmt}")
        return x
    if isinstance(fmt, IntegerFormat):
        return QTensor.from_storage(fmt.exact_steps(x, name), fmt, 1.0, 0)
    given = as_numbers(x, name)
    block = (
        along_axis(given.shape, max(k_axis, -given.ndim), port.block_size)
        if port.block_size and given.ndim > max(k_axis, 0)
        else None
    )
    try:
        return QTensor.from_storage(exact_codes(element_of(fmt), given, name), fmt, 1.0, 0, block)
    except OperandError as error:
        if isinstance(fmt, BlockFormat) and np.isfinite(wide := as_float64(given)).all():
            for rule in (fmt.rule, "ceil"):
                if np.array_equal(
                    (scaled := quantize_blocks(wide, fmt.with_rule(rule), block, np.ones(()))).dequantize(), wide
                ):
                    return scaled
            raise OperandError(
                f"{error}, also under the usual scales; use hwsim.quantize, or QTensor.from_blocks"
            ) from None
        raise


def _suits(own: Format, port: Format) -> bool:
    if isinstance(own, BlockFormat) and isinstance(port, BlockFormat):
        return _suits(own.element, port.element) and _suits(own.scale, port.scale) and own.bits == port.bits
    if isinstance(own, IntegerFormat) and isinstance(port, IntegerFormat):
        return own.step == port.step and port.low <= own.low <= own.high <= port.high
    if own is port or isinstance(own, BlockFormat | IntegerFormat) or isinstance(port, BlockFormat | IntegerFormat):
        return own is port
    return (
        np.array_equal(own.value_table, port.value_table, equal_nan=True)
        if own.bits == port.bits <= 16
        else own == port
    )


def group_size(x: QTensor, k_axes: tuple[int, ...]) -> int | None:
    """How many values along the first of these axes share a scale; None if one scale serves all of them."""
    shapes = [with_axes(part, x.ndim).shape for part in (x.scale, x.zero_point)]
    if all(shape[axis] == 1 for shape in shapes for axis in k_axes):
        return None
    if all(shape[k_axes[0]] == 1 for shape in shapes):
        return max(x.shape[k_axes[0]], 2)
    return 1 if x.block is None else x.block[k_axes[0]]
