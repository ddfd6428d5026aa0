"""How a matrix product and a convolution gather their operands into a GEMM's, and put its outputs back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from hwsim.arith.arrays import Array, with_axes
from hwsim.arith.buffers import flat, padded_channels_last
from hwsim.datapaths.jobs import as_rows
from hwsim.datapaths.layout import Rows
from hwsim.datapaths.timing import Gemm
from hwsim.errors import OperandError
from hwsim.reference.dot import window_pairs
from hwsim.spec.sections import Convolution

Sides = tuple[int, int]
Dims = tuple[int, ...]
PADDING = -1


@dataclass(frozen=True)
class Window:
    """A sliding window. Each field is (height, width), and padding is (before, after) on each axis."""

    size: Sides
    stride: Sides = (1, 1)
    padding: tuple[Sides, Sides] = ((0, 0), (0, 0))
    dilation: Sides = (1, 1)

    @classmethod
    def of(cls, size: object, stride: object = 1, padding: object = 0, dilation: object = 1) -> "Window":
        """Take torch's forms: one number or two for each, and also "same" or "valid" for the padding."""
        sizes, strides = sides(size, "kernel size", 1), sides(stride, "stride", 1)
        dilations = sides(dilation, "dilation", 1)
        if isinstance(padding, str) and padding in ("same", "valid"):
            if padding == "same" and strides != (1, 1):
                raise OperandError("padding 'same' needs a stride of 1; give the padding as numbers")
            height, width = ((n - 1) * d * (padding == "same") for n, d in zip(sizes, dilations, strict=True))
        else:
            height, width = (2 * n for n in sides(padding, "padding", 0))
        return cls(sizes, strides, ((height // 2, -(-height // 2)), (width // 2, -(-width // 2))), dilations)

    def span(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def padded_size(self, height: int, width: int) -> Sides:
        return height + sum(self.padding[0]), width + sum(self.padding[1])

    def output_size(self, height: int, width: int) -> Sides:
        padded = self.padded_size(height, width)
        if padded[0] < self.span(0) or padded[1] < self.span(1):
            raise OperandError(
                f"a {self.span(0)}×{self.span(1)} window does not fit a padded input of {padded[0]}×{padded[1]}"
            )
        rows, cols = ((padded[axis] - self.span(axis)) // self.stride[axis] + 1 for axis in (0, 1))
        return rows, cols

    def views(self, images: Array, fill: Array | int, dtype: DTypeLike) -> Array:
        """NCHW, padded with `fill`, as (N, C, output row, output column, tap row, tap column)."""
        (count, channels, height, width), ((top, _), (side, _)) = images.shape, self.padding
        padded = np.full((count, channels, *self.padded_size(height, width)), fill, dtype)
        padded[:, :, top : top + height, side : side + width] = images
        views = sliding_window_view(padded, (self.span(0), self.span(1)), (2, 3))
        return views[:, :, :: self.stride[0], :: self.stride[1], :: self.dilation[0], :: self.dilation[1]]


def sides(given: object, what: str, least: int) -> Sides:
    listed = given.tolist() if isinstance(given, np.ndarray) else given
    numbers: list[Any] = list(listed) if isinstance(listed, list | tuple) else [listed]
    if len(numbers) not in (1, 2) or not all(hasattr(n, "__index__") and n >= least for n in numbers):
        raise OperandError(f"{what} must be one or two whole numbers of at least {least}, not {given!r}")
    return int(numbers[0]), int(numbers[-1])


class Taps(NamedTuple):
    """The channel, kernel row and kernel column of each k of a convolution, and its slot in the array's sequence."""

    channel: Array
    row: Array
    col: Array
    slot: Array


def convolution_taps(order: Convolution, channels: int, height: int, width: int) -> Taps:
    block = order.channel_block or channels
    channel, row, col = np.indices((channels, height, width)).reshape(3, -1)
    position = {"c": (channel % block, block), "h": (row, height), "w": (col, width)}
    slot = channel // block
    for axis in order.order:
        slot = slot * position[axis][1] + position[axis][0]
    ascending = np.argsort(slot)
    return Taps(channel[ascending], row[ascending], col[ascending], slot[ascending])


def convolution_slots(order: Convolution, channels: int, height: int, width: int) -> int:
    block = order.channel_block or channels
    return -(-channels // block) * block * height * width


def matmul_gemm(a_shape: Dims, b_shape: Dims) -> Gemm:
    """Operands have at least two axes. A single right matrix stays in the array while all rows stream by."""
    (rows, depth), cols = a_shape[-2:], b_shape[-1]
    batch, other = a_shape[:-2], b_shape[:-2]
    count = math.prod(batch if other in ((), batch) else np.broadcast_shapes(batch, other))
    if len(b_shape) == 2:
        return Gemm(1, count * rows, cols, depth, depth)
    return Gemm(count, rows, cols, depth, depth)


def convolution_gemm(order: Convolution, pixels: int, filter_shape: Dims, groups: int) -> Gemm:
    slots = convolution_slots(order, *filter_shape[1:])
    return Gemm(groups, pixels, filter_shape[0] // groups, math.prod(filter_shape[1:]), slots)


def k_axes(window: Window | None, b_ndim: int) -> tuple[Dims, Dims]:
    """The axes of the left and the right operand that are summed. Blocks of scales run along the first."""
    return ((1, 2, 3), (1, 2, 3)) if window else ((-1,), (-2 if b_ndim > 1 else -1,))


def broadcastable(x: Array, shape: tuple[int, ...], name: str) -> Array:
    """x with as many axes as `shape`, to which it must broadcast."""
    if x.ndim > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise OperandError(f"{name} has shape {x.shape}, which does not broadcast to the result's {shape}")
    return with_axes(x, len(shape))


class Meeting(NamedTuple):
    """The operands of one multiplier, by their positions in C order, with the kernel tap and the channel."""

    a: int
    """`PADDING` outside the image."""
    b: int
    tap: int
    channel: int


class Gather(ABC):
    """A product of operands of two given shapes, as G products of (M, K) by (K, N)."""

    shape: Dims
    """The result's shape."""
    gemm: Gemm
    vectors: Dims
    """The axes along which the left operand's vectors, the GEMM's rows, are numbered."""
    taps: Taps
    layout: Dims
    """Gathers with an equal layout lay the right operand out alike."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        """(G, M, N)."""
        return self.gemm[:3]

    @property
    def has_lone_columns(self) -> bool:
        """Whether there are several products of one column each, which fill a vector's lanes only side by side."""
        return self.gemm.n == 1 and self.gemm.count > 1

    @abstractmethod
    def matrices(self, b: Array) -> Array:
        """The right operand as (G, K, N)."""

    @abstractmethod
    def rows(self, a: Array, padding: Array, dtype: DTypeLike, side_by_side: bool = False) -> Rows:
        """The left operand for a kernel. Side by side, there is one product, whose lane g reads product g's rows."""

    @abstractmethod
    def of_rows(self, x: Array) -> Array:
        """A number for each vector of the left operand, such as its scale, made to broadcast against the result."""

    @abstractmethod
    def of_columns(self, x: Array) -> Array:
        """The same for the right operand."""

    @abstractmethod
    def terms(self, x: Array) -> Array:
        """What broadcasts against the result, made to broadcast against (G, M, N)."""

    @abstractmethod
    def outputs(self, x: Array) -> Array:
        """The inverse of `terms`."""

    @abstractmethod
    def meetings(self) -> Callable[[Dims], list[Meeting | None]]:
        """For the reference: from an index of the result to its products in order. None is an idle multiplier.

        It uses none of the methods above, so that the reference checks them too.
        """


class MatrixGather(Gather):
    def __init__(self, a_shape: Dims, b_shape: Dims) -> None:
        if not a_shape:
            raise OperandError("a is a single number; matmul needs at least one axis")
        self._a_shape, self._b_shape = (1, *a_shape)[len(a_shape) > 1 :], (*b_shape, 1)[: max(len(b_shape), 2)]
        try:
            batch = np.broadcast_shapes(self._a_shape[:-2], self._b_shape[:-2])
        except ValueError:
            batch = None
        if batch is None or a_shape[-1] != self._b_shape[-2]:
            raise OperandError(f"cannot multiply a of shape {a_shape} by b of shape {b_shape}")
        self.gemm, self._has_one_b = matmul_gemm(self._a_shape, self._b_shape), len(b_shape) <= 2
        self._full = (*batch, self._a_shape[-2], self.gemm.n)
        # As in numpy, the axis that a vector gains leaves the result again.
        self._added = tuple(axis for axis, shape in ((-2, a_shape), (-1, b_shape)) if len(shape) == 1)
        self.shape = tuple(n for axis, n in enumerate(self._full, -len(self._full)) if axis not in self._added)
        self.vectors, self.layout = self._full[:-1], () if self._has_one_b else batch
        self._leading = self.vectors if self._has_one_b else batch

    @property
    def taps(self) -> Taps:  # type: ignore[override]
        k = np.arange(self.gemm.k)
        return Taps(k, 0 * k, 0 * k, k)

    def _stacked(self, x: Array, is_whole: bool = False) -> Array:
        """Reshape x to (G, M, ·). Unless `is_whole`, axes along which x repeats stay short."""
        x, leading = with_axes(x, len(self._full)), self._leading
        tail = x.shape[len(leading) :]
        if is_whole or math.prod(x.shape[: len(leading)]) != 1:
            x = np.broadcast_to(x, (*leading, *tail))
        merged = x.reshape(math.prod(x.shape[: len(leading)]), *tail)
        return merged[None] if self._has_one_b else merged

    def matrices(self, b: Array) -> Array:
        return b.reshape(1, *self._b_shape) if self._has_one_b else self._stacked(b, True)

    def rows(self, a: Array, padding: Array, dtype: DTypeLike, side_by_side: bool = False) -> Rows:
        a = self._stacked(a, True)
        if side_by_side:
            return as_rows(flat(a.transpose(1, 2, 0), dtype), (1, *a.shape[1:]), (0, len(a) * a.shape[2], len(a)))
        return as_rows(flat(a, dtype), a.shape)

    def of_rows(self, x: Array) -> Array:
        return with_axes(x, len(self._full)).squeeze(self._added) if self._added else x

    def of_columns(self, x: Array) -> Array:
        return self.of_rows(x)

    def terms(self, x: Array) -> Array:
        return self._stacked(np.expand_dims(with_axes(x, len(self.shape)), self._added))

    def outputs(self, x: Array) -> Array:
        x = x[0] if self._has_one_b else x
        outer = self._leading if len(x) == math.prod(self._leading) else (1,) * len(self._leading)
        return x.reshape((*outer, *x.shape[1:])).squeeze(self._added)

    def meetings(self) -> Callable[[Dims], list[Meeting | None]]:
        a, b = (np.arange(math.prod(shape)).reshape(shape) for shape in (self._a_shape, self._b_shape))
        pairs = np.broadcast_arrays(a[..., None, :], b.swapaxes(-1, -2)[..., None, :, :])
        left, right = (x.squeeze(tuple(axis - 1 for axis in self._added)) for x in pairs)
        return lambda at: [
            Meeting(*pair, 0, k) for k, pair in enumerate(zip(left[at].tolist(), right[at].tolist(), strict=True))
        ]


class PatchGather(Gather):
    """One product for each group: its pixels by k, times k by its filters. Patches are indexed, and never copied."""

    layout = ()

    def __init__(self, a_shape: Dims, b_shape: Dims, window: Window, groups: int, order: Convolution) -> None:
        channels = b_shape[1] * groups
        if len(a_shape) != 4 or a_shape[1] != channels:
            raise OperandError(f"these filters take images of shape (N, {channels}, H, W), not {a_shape}")
        self._a_shape, self._b_shape, self._window, self._order = a_shape, b_shape, window, order
        self.vectors = (a_shape[0], *window.output_size(*a_shape[2:]))
        self.shape = (a_shape[0], b_shape[0], *self.vectors[1:])
        self.gemm = convolution_gemm(order, math.prod(self.vectors), b_shape, groups)
        self.taps = convolution_taps(order, *b_shape[1:])

    @property
    def has_lone_columns(self) -> bool:
        """Only a depthwise layer has its groups' pixels side by side in memory."""
        return super().has_lone_columns and self._b_shape[1] == 1

    def matrices(self, b: Array) -> Array:
        by_k = b[:, self.taps.channel, self.taps.row, self.taps.col]
        return by_k.reshape(self.gemm.count, -1, by_k.shape[1]).transpose(0, 2, 1)

    @cached_property
    def _offsets(self) -> tuple[Array, Array, Array]:
        """The offsets of each group, each window's corner and each tap, in padded NHWC images."""
        window, taps, channels = self._window, self.taps, self._a_shape[1]
        height, width = window.padded_size(*self._a_shape[2:])
        sample, y, x = np.ix_(*map(np.arange, self.vectors))
        corners = ((sample * height + y * window.stride[0]) * width + x * window.stride[1]) * channels
        ks = (taps.row * window.dilation[0] * width + taps.col * window.dilation[1]) * channels + taps.channel
        return flat(np.arange(self.gemm.count) * self._b_shape[1]), flat(corners), flat(ks)

    def rows(self, a: Array, padding: Array, dtype: DTypeLike, side_by_side: bool = False) -> Rows:
        groups, corners, ks = self._offsets
        images = padded_channels_last(a, self._window.padding, padding, dtype)
        return Rows(flat(images), groups[:1] if side_by_side else groups, corners, ks)

    def of_rows(self, x: Array) -> Array:
        return x

    def of_columns(self, x: Array) -> Array:
        return x.reshape(1, -1, 1, 1)

    def terms(self, x: Array) -> Array:
        if x.size == 1:
            return x.reshape(1, 1, 1)
        nhwc, (groups, _, cols) = x.transpose(0, 2, 3, 1), self.sizes
        whole = np.broadcast_to(nhwc, (*((1, 1, 1) if nhwc.shape[:3] == (1, 1, 1) else self.vectors), groups * cols))
        return whole.reshape(-1, groups, cols).transpose(1, 0, 2)

    def outputs(self, x: Array) -> Array:
        if x.size == 1:
            return x.reshape(1, 1, 1, 1)
        groups, rows, cols = self.sizes
        whole = (x if x.shape[::2] == (groups, cols) else np.broadcast_to(x, (groups, x.shape[1], cols))).transpose(
            1, 0, 2
        )
        return whole.reshape(*(self.vectors if x.shape[1] == rows else (1, 1, 1)), groups * cols).transpose(0, 3, 1, 2)

    def meetings(self) -> Callable[[Dims], list[Meeting | None]]:
        window, (channels, *kernel_size) = self._window, self._b_shape[1:]
        plane, taps = math.prod(self._a_shape[2:]), math.prod(kernel_size)
        image = np.arange(channels * plane).reshape(channels, *self._a_shape[2:]).tolist()
        kernel = np.arange(channels * taps).reshape(channels, *kernel_size).tolist()

        def of(at: Dims) -> list[Meeting | None]:
            sample, output, y, x = at
            first_a = (sample * self._a_shape[1] + output // self.gemm.n * channels) * plane
            corner = y * window.stride[0] - window.padding[0][0], x * window.stride[1] - window.padding[1][0]
            pairs = window_pairs(self._order, image, kernel, corner, window.dilation, PADDING)
            return [None if pair is None else meeting(*pair, first_a, output * channels * taps) for pair in pairs]

        def meeting(a: int, b: int, first_a: int, first_b: int) -> Meeting:
            return Meeting(a if a == PADDING else first_a + a, first_b + b, b % taps, b // taps)

        return of


@lru_cache(maxsize=256)
def gather_for(a_shape: Dims, b_shape: Dims, window: Window | None, groups: int, order: Convolution) -> Gather:
    return MatrixGather(a_shape, b_shape) if window is None else PatchGather(a_shape, b_shape, window, groups, order)
