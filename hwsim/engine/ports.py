"""What an operand is to the multipliers: integers, or real numbers under scales that run along k."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array, as_float64, as_numbers, with_axes
from hwsim.arith.buffers import memory_order
from hwsim.errors import HwsimError, OperandError
from hwsim.formats import BlockFormat, Format, IntegerFormat, QTensor
from hwsim.formats.qtensor import along_axis, exact_codes
from hwsim.formats.quantize import quantize_blocks
from hwsim.formats.spans import Span, as_steps, element_of, least_normal, span_of
from hwsim.spec.sections import Operands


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


def integers(x: QTensor, port: Operands, name: str) -> Array:
    """For the integer datapath: each value in units of its format's last place."""
    if isinstance(x.format, IntegerFormat):
        return x.stored
    try:
        steps = as_steps(x.format, x.stored, name)
    except HwsimError as error:
        raise OperandError(str(error)) from error
    least = np.ldexp(least_normal(x.format), span_of(x.format).fraction_bits)
    return steps * (np.abs(steps) >= least) if port.flush_subnormals else steps


def group_size(x: QTensor, k_axes: tuple[int, ...]) -> int | None:
    """How many values along the first of these axes share a scale; None if one scale serves all of them."""
    shapes = [with_axes(part, x.ndim).shape for part in (x.scale, x.zero_point)]
    if all(shape[axis] == 1 for shape in shapes for axis in k_axes):
        return None
    if all(shape[k_axes[0]] == 1 for shape in shapes):
        return max(x.shape[k_axes[0]], 2)
    return 1 if x.block is None else x.block[k_axes[0]]


@dataclass(frozen=True, eq=False)
class Reals:
    """An operand of a datapath on real numbers. Each form is worked out when asked for, and then laid out by `move`."""

    tensor: QTensor
    """Its scales are those that are applied inside the sum."""
    port: Operands
    block: int | None
    """Their extent along k; None if there are none."""
    move: Callable[[Array], Array] = np.asarray

    @classmethod
    def of(cls, x: QTensor, port: Operands, name: str, k_axes: tuple[int, ...]) -> tuple["Reals", Array]:
        """With the scale that is left for after the sum. The first of `k_axes` is the one that blocks run along."""
        size, length = group_size(x, k_axes), x.shape[k_axes[0]]
        if size == 1 and port.block_size != 1 and x.stored.size and x.block != (1,) * x.ndim:
            raise OperandError(f"the blocks of {name} do not run along k; quantize it with axis={k_axes[0]}")
        if not x.stored.size:
            return cls(QTensor.from_storage(x.stored, x.format, 1.0, 0), port, None), np.ones((1,) * x.ndim)
        if port.block_size is None:
            inner = QTensor.from_storage(x.stored, x.format, 1.0, x.zero_point, x.block)
            return cls(inner, port, None), x.spread(x.scale)
        outer = x.tensor_scale
        inner = QTensor.from_storage(
            x.stored, x.format, x.scale if (outer == 1).all() else x.scale / outer, x.zero_point, x.block
        )
        stated = port.block_size if x.block is None else x.block[k_axes[0]]
        return cls(inner, port, size or min(stated if stated > 1 else length, length)), with_axes(outer, x.ndim)

    def moved(self, move: Callable[[Array], Array]) -> "Reals":
        return replace(self, move=move)

    @cached_property
    def span(self) -> Span:
        """Of its numbers before any scale."""
        span = span_of(self.tensor.format)
        if not self.tensor.zero_point.any():
            return span
        return Span(span.low - span.high, span.high - span.low, span.fraction_bits, span.precision + 1)

    def numbers(self, dtype: type = np.float64, scaled: bool = False) -> Array:
        """The caller sees to it that the type holds them."""
        scaled = scaled and self.block is not None
        x, (order, back) = self.tensor, memory_order(self.tensor.stored)
        plain = QTensor.from_storage(x.stored, x.format, x.scale if scaled else 1.0, x.zero_point, x.block)
        values = plain.transposed(order).dequantize(dtype).transpose(back)
        if self.port.flush_subnormals:
            assert not scaled
            values = np.where(np.abs(values) < least_normal(x.format), np.copysign(0, values), values)
        return self.move(values)

    def scales(self) -> Array:
        x = self.tensor
        return self.move(np.broadcast_to(x.spread(x.scale), x.shape))

    def codes(self) -> Array:
        """In the port's format, for a multiplier's table."""
        if self.tensor.zero_point.any():
            raise OperandError("this datapath subtracts zero points, but a multiplier's table reads codes")
        return self.move(self.port.number_format.from_storage(self.tensor.stored))
