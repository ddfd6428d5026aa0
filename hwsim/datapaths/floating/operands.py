"""An operand of a float datapath: real numbers, under scales that may run along k."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwsim.arith.arrays import Array, with_axes
from hwsim.arith.buffers import memory_order
from hwsim.datapaths.operands import Operand, group_size
from hwsim.errors import OperandError
from hwsim.formats import QTensor
from hwsim.formats.spans import Span, least_normal, span_of
from hwsim.spec.sections import Operands


def split_scales(x: QTensor, port: Operands, name: str, k_axes: tuple[int, ...]) -> Operand:
    """The operand's tensor keeps the scales that are applied inside the sum, and its zero points."""
    size, length, no_zero = group_size(x, k_axes), x.shape[k_axes[0]], np.zeros((1,) * x.ndim, np.int64)
    if size == 1 and port.block_size != 1 and x.stored.size and x.block != (1,) * x.ndim:
        raise OperandError(f"the blocks of {name} do not run along k; quantize it with axis={k_axes[0]}")
    if not x.stored.size:
        return Operand(QTensor.from_storage(x.stored, x.format, 1.0, 0), np.ones((1,) * x.ndim), no_zero)
    if port.block_size is None:
        return Operand(QTensor.from_storage(x.stored, x.format, 1.0, x.zero_point, x.block), x.spread(x.scale), no_zero)
    outer = x.tensor_scale
    scale = x.scale if (outer == 1).all() else x.scale / outer
    inner = QTensor.from_storage(x.stored, x.format, scale, x.zero_point, x.block)
    stated = port.block_size if x.block is None else x.block[k_axes[0]]
    return Operand(inner, with_axes(outer, x.ndim), no_zero, size or min(stated if stated > 1 else length, length))


def flushed(x: Array, least: float, to_positive: bool) -> Array:
    """x with zeros in place of the numbers below `least` in magnitude."""
    return np.where(np.abs(x) < least, 0 if to_positive else np.copysign(0, x), x)


@dataclass(frozen=True, eq=False)
class FloatOperand:
    """The forms in which kernels and the reference read an operand. Each is worked out when asked for."""

    tensor: QTensor
    port: Operands
    block: int | None

    @classmethod
    def of(cls, x: Operand, port: Operands) -> "FloatOperand":
        return cls(x.tensor, port, x.block)

    @cached_property
    def span(self) -> Span:
        """The range of the operand's values, before scaling."""
        span = span_of(self.tensor.format)
        if not self.tensor.zero_point.any():
            return span
        return Span(span.low - span.high, span.high - span.low, span.fraction_bits, span.precision + 1)

    def numbers(self, dtype: type = np.float64, scaled: bool = False) -> Array:
        """The values less their zero point, and with the block scales if `scaled`. The type must hold them."""
        scaled = scaled and self.block is not None
        x, (order, back) = self.tensor, memory_order(self.tensor.stored)
        plain = QTensor.from_storage(x.stored, x.format, x.scale if scaled else 1.0, x.zero_point, x.block)
        values = plain.transposed(order).dequantize(dtype).transpose(back)
        if self.port.flush_subnormals:
            assert not scaled
            values = flushed(values, least_normal(x.format), self.port.flush_to_positive)
        return values

    def scales(self) -> Array:
        x = self.tensor
        return np.broadcast_to(x.spread(x.scale), x.shape)

    def codes(self) -> Array:
        """The codes in the port's format, which index a multiplier's table."""
        if self.tensor.zero_point.any():
            raise OperandError("this datapath subtracts zero points, but a multiplier's table reads codes")
        return self.port.number_format.from_storage(self.tensor.stored)
