"""A tensor of codes with the scales that give them meaning."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from hwsim.arith.arrays import Array, as_float64, as_integers, as_numbers, locate, with_axes
from hwsim.errors import FormatError, OperandError
from hwsim.formats import lookup
from hwsim.formats.base import Format
from hwsim.formats.blocks import BlockFormat
from hwsim.formats.integer import IntegerFormat
from hwsim.formats.registry import get_format

Block = tuple[int, ...]


class QTensor:
    """Each element stands for scale · (value of its code − value of the zero point).

    `scale` and `zero_point` have one entry for each block of the tensor. Without `block` they broadcast
    against the codes, as in numpy. With it, an entry covers block[i] elements along axis i, and the last
    block may be short. A zero point is a whole number of the format's steps. In a block format, each scale is
    `tensor_scale` times a value of the format's own scale format.
    """

    __slots__ = ("block", "format", "scale", "stored", "tensor_scale", "zero_point")
    stored: Array
    format: Format
    scale: NDArray[np.float64]
    zero_point: NDArray[np.int64]
    block: Block | None
    tensor_scale: NDArray[np.float64]

    def __init__(
        self,
        codes: ArrayLike,
        format: str | Format,
        scale: ArrayLike = 1.0,
        zero_point: ArrayLike = 0,
        block: Sequence[int] | None = None,
        tensor_scale: float = 1.0,
    ) -> None:
        self.format = get_format(format)
        self.stored = self.format.to_storage(codes)
        self.scale, self.zero_point = checked_scale(scale), checked_zero_point(zero_point, self.format)
        self.block = None if block is None else tuple(np.atleast_1d(block).tolist())
        self.tensor_scale = checked_tensor_scale(tensor_scale, self.format)
        if isinstance(self.format, BlockFormat):
            exact_codes(self.format.scale, self.scale / self.tensor_scale, "scale")
            if block is None and self.scale.size > 1:
                self.block = along_axis(self.shape, -1, self.format.block_size)
        check_layout(self.shape, self.block, self.scale, self.zero_point)

    @classmethod
    def from_blocks(
        cls, codes: ArrayLike, format: str | Format, scale_codes: ArrayLike, axis: int = -1, tensor_scale: float = 1.0
    ) -> Self:
        """Make a tensor from the bit patterns of a block format's elements and scales, as hardware holds them."""
        fmt = get_format(format)
        if not isinstance(fmt, BlockFormat):
            raise FormatError(f"{fmt} is no block format, so its scales have no codes")
        stored, outer = fmt.to_storage(codes), checked_tensor_scale(tensor_scale, fmt)
        block, scales = along_axis(stored.shape, axis, fmt.block_size), fmt.scale.decode(scale_codes)
        if (bad := (scales < 0) | np.isinf(scales)).any():
            raise FormatError(f"{locate(bad, scales, 'scale')}, but a scale cannot be negative or infinite")
        scales = in_block_shape(scales, stored.shape, block)
        check_layout(stored.shape, block, scales)
        return cls.from_storage(stored, fmt, scales * outer, 0, block, outer)

    @classmethod
    def from_storage(
        cls,
        stored: Array,
        format: Format,
        scale: ArrayLike,
        zero_point: ArrayLike,
        block: Block | None = None,
        tensor_scale: ArrayLike = 1.0,
    ) -> Self:
        """Wrap an array that is known to be valid, without checking or copying it."""
        tensor = cls.__new__(cls)
        tensor.stored, tensor.format, tensor.block = np.asarray(stored), format, block
        tensor.scale, tensor.zero_point = np.asarray(scale, np.float64), np.asarray(zero_point, np.int64)
        tensor.tensor_scale = np.asarray(tensor_scale, np.float64)
        return tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def ndim(self) -> int:
        return self.stored.ndim

    @property
    def codes(self) -> Array:
        """The codes, as unsigned bit patterns."""
        return self.format.from_storage(self.stored)

    @property
    def values(self) -> Array:
        """What the codes mean before scale and zero point: int64 for integers, float64 otherwise."""
        if isinstance(self.format, IntegerFormat) and not self.format.fraction_bits:
            return self.stored.astype(np.int64)
        return self.format.decode(self.codes)

    @property
    def scale_codes(self) -> Array:
        """The bit patterns of a block format's scales."""
        if not isinstance(self.format, BlockFormat):
            raise FormatError(f"{self.format} is no block format, so its scales have no codes")
        return self.format.scale.encode(self.scale / self.tensor_scale)

    @property
    def bits_per_value(self) -> float:
        """The size, with scales and zero points. A scale with no format counts as float32, unless all are 1."""
        fmt = self.format
        if isinstance(fmt, BlockFormat):
            extra = fmt.scale.bits * self.scale.size + (fmt.tensor_scale.bits if fmt.tensor_scale else 0)
        else:
            extra = 32 * self.scale.size * bool((self.scale != 1).any())
        extra += fmt.bits * self.zero_point.size * bool(self.zero_point.any())
        return fmt.bits + extra / max(self.stored.size, 1)

    def dequantize(self, dtype: DTypeLike = np.float64) -> Array:
        """Return the real numbers. They are worked out in float64, and then rounded if `dtype` is float32."""
        fmt = self.format
        wanted = np.dtype(str(dtype).removeprefix("torch.") if str(dtype).startswith("torch.float") else dtype)
        if wanted not in (np.float32, np.float64):
            raise FormatError(f"dequantize gives float64 or float32, not {wanted}")
        with np.errstate(over="ignore", invalid="ignore"):
            if isinstance(fmt, IntegerFormat):
                centred = self.stored - self.spread(self.zero_point)
                return np.asarray(centred * (self.spread(self.scale) * fmt.step), wanted)
            scaling = lookup.laid_out(self.shape, self.block, self.scale)
            if scaling and (found := lookup.decode(fmt, self.stored, scaling, wanted)) is not None:
                return found
            return np.asarray(self.values * self.spread(self.scale), wanted)

    def spread(self, per_block: Array) -> Array:
        """Scales or zero points, repeated within their blocks so that they broadcast against the codes."""
        is_whole = self.block is None and per_block.ndim == self.stored.ndim
        return per_block if is_whole else spread(per_block, self.stored.shape, self.block)

    def rearranged(self, move: Callable[[Array], Array]) -> "QTensor":
        """Apply a function that only moves elements. The tensor must have a single scale."""
        return QTensor.from_storage(move(self.stored), self.format, self.scale.item(), self.zero_point.item())

    def transposed(self, axes: Sequence[int]) -> "QTensor":
        """Transpose the codes together with their scales and blocks."""
        scale, zero, outer = (
            x if x.ndim == 0 else with_axes(x, self.ndim).transpose(axes)
            for x in (self.scale, self.zero_point, self.tensor_scale)
        )
        block = self.block and tuple(self.block[axis] for axis in axes)
        return QTensor.from_storage(self.stored.transpose(axes), self.format, scale, zero, block, outer)

    def __array__(self, dtype: DTypeLike | None = None, copy: Any = None) -> Array:
        return np.asarray(self.values, dtype)

    def __repr__(self) -> str:
        if self.scale.size == self.zero_point.size == 1:
            scaling = f"scale={self.scale.item():.6g}, zero_point={self.zero_point.item()}"
        else:
            scaling = f"scales of shape {self.scale.shape}"
        return f"QTensor({self.format.name}, shape={self.shape}, {scaling})"


def block_counts(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return tuple(-(-n // size) for n, size in zip(shape, block, strict=True))


def along_axis(shape: tuple[int, ...], axis: int, size: int) -> Block:
    if not isinstance(axis, int | np.integer) or not -len(shape) <= axis < len(shape):
        raise FormatError(f"axis {axis} does not exist in shape {shape}")
    return tuple(min(size, max(n, 1)) if i == axis % len(shape) else 1 for i, n in enumerate(shape))


def in_block_shape(given: Array, shape: tuple[int, ...], block: Block | None) -> Array:
    """Put back the axes of length 1 that a list of per-channel scales leaves out."""
    counts = () if block is None else block_counts(shape, block)
    is_short = given.ndim < len(counts) and given.squeeze().shape == tuple(n for n in counts if n != 1)
    return given.reshape(counts) if is_short else given


def codes_with_specials(fmt: Format, x: Array) -> Array:
    """The nearest codes. NaN and ±∞ take their own, or zero's if the format has none."""
    is_special = ~np.isfinite(x)
    if not is_special.any():
        return fmt.encode(x)
    codes = fmt.encode(np.where(is_special, 0, x))
    own_codes = *fmt.infinity_codes, (fmt.nan_codes or [None])[0]
    for where, code in zip((x == np.inf, x == -np.inf, x != x), own_codes, strict=True):
        codes = codes if code is None else np.where(where, codes.dtype.type(code), codes)
    return codes


def exact_codes(fmt: Format, x: Array, what: str) -> Array:
    """The codes of numbers that must already be values of the format; NaN and ±∞ too, if it has them."""
    wide = x if x.dtype == np.float32 else as_float64(x)
    codes = codes_with_specials(fmt, wide)
    values = fmt.decode(codes)
    if (bad := (values != wide) & ~(np.isnan(values) & np.isnan(wide))).any() or (
        x.dtype.kind in "iuO" and (bad := (np.abs(wide) >= 2**53) & (wide.astype(object) != x.astype(object))).any()
    ):
        raise OperandError(f"{locate(bad, x, what)} is not a value of {fmt.described()}")
    return codes


def spread(per_block: Array, shape: tuple[int, ...], block: Block | None) -> Array:
    per_block = with_axes(per_block, len(shape))
    for axis, size in enumerate(block or ()):
        if size > 1 and per_block.shape[axis] > 1:
            per_block = per_block.take(np.arange(shape[axis]) // size, axis)
    return per_block


def checked_scale(scale: ArrayLike) -> NDArray[np.float64]:
    scales = as_numbers(scale, "scale").astype(np.float64)
    if (bad := ~(np.isfinite(scales) & (scales > 0))).any():
        raise FormatError(f"{locate(bad, scales, 'scale')}, but a scale must be positive and finite")
    return scales


def checked_tensor_scale(scale: ArrayLike, fmt: Format) -> NDArray[np.float64]:
    outer, own = checked_scale(scale), fmt.tensor_scale if isinstance(fmt, BlockFormat) else None
    if outer.size != 1 or (own is None and outer != 1):
        raise FormatError(f"{fmt} takes {'one' if own else 'no'} tensor_scale")
    if own is not None:
        exact_codes(own, outer, "tensor_scale")
    return outer.reshape(())


def checked_zero_point(zero_point: ArrayLike, fmt: Format) -> NDArray[np.int64]:
    low, high = (fmt.low, fmt.high) if isinstance(fmt, IntegerFormat) else (0, 0)
    given = as_numbers(zero_point, "zero_point")
    integers, bad = as_integers(given, low, high)
    if bad is not None:
        raise FormatError(f"{locate(bad, given, 'zero_point')}, but {fmt} takes integers from {low} to {high}")
    return integers.astype(np.int64)


def check_layout(shape: tuple[int, ...], block: Block | None, *per_block: Array) -> None:
    if block is not None and (len(block) != len(shape) or min(block, default=1) < 1):
        raise FormatError(f"block {block} must give a positive size for each axis of shape {shape}")
    counts = shape if block is None else block_counts(shape, block)
    for array in per_block:
        pairs = zip(reversed(array.shape), reversed(counts), strict=False)
        if array.ndim > len(counts) or any(have not in (1, want) for have, want in pairs):
            raise FormatError(f"scales or zero points of shape {array.shape} do not broadcast to {counts}")
