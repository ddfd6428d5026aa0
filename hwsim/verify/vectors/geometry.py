"""How a layer's tensors lie in the matrices that the array multiplies."""

import math
from dataclasses import dataclass

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths.gather import Taps, Window, convolution_slots, convolution_taps
from hwsim.spec import Spec


@dataclass(frozen=True)
class Geometry:
    """A layer as (g, m, k) by (g, k, n). A convolution's m runs over samples and pixels, and g over its groups."""

    output_shape: tuple[int, ...]
    groups: int = 1
    """The number of products: a convolution's groups, or the batch where two activations meet."""
    window: Window | None = None
    corner: tuple[int, int, int] = (0, 0, 0)
    """The g, m and n at which a part of the layer begins."""

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        """The g, m and n of the whole layer."""
        cols = self.output_shape[-1] if self.window is None else self.output_shape[1] // self.groups
        return self.groups, math.prod(self.output_shape) // (self.groups * cols), cols

    def as_matrices(self, per_output: Array) -> Array:
        whole, (groups, rows, cols) = np.broadcast_to(per_output, self.output_shape), self.matrix_shape
        if self.window is None:
            return whole.reshape(groups, rows, cols)
        return whole.transpose(0, 2, 3, 1).reshape(rows, groups, cols).transpose(1, 0, 2)

    def as_outputs(self, matrices: Array) -> Array:
        if self.window is None:
            return matrices.reshape(self.output_shape)
        samples, channels, height, width = self.output_shape
        return matrices.transpose(1, 0, 2).reshape(samples, height, width, channels).transpose(0, 3, 1, 2)

    def index(self, g: int, m: int, n: int) -> tuple[int, ...]:
        """Return an output's index in the layer's own tensor."""
        (g, m, n), shape = np.add(self.corner, (g, m, n)).tolist(), self.output_shape
        if self.window is None:
            return tuple(map(int, np.unravel_index(np.ravel_multi_index((g, m, n), self.matrix_shape), shape)))
        sample, y, x = map(int, np.unravel_index(m, (shape[0], *shape[2:])))
        return sample, g * self.matrix_shape[2] + n, y, x

    def position(self, index: tuple[int, ...]) -> tuple[int, ...]:
        """The inverse of `index`."""
        shape = self.output_shape
        if self.window is None:
            whole = np.unravel_index(np.ravel_multi_index(index, shape), self.matrix_shape)
        else:
            g, n = divmod(index[1], self.matrix_shape[2])
            whole = (g, np.ravel_multi_index((index[0], *index[2:]), (shape[0], *shape[2:])), n)  # type: ignore[assignment]
        return tuple(np.subtract(whole, self.corner).tolist())


@dataclass(frozen=True)
class Unrolling:
    """A convolution's operands as matrices, in the array's order along k. Idle multipliers keep their slots."""

    taps: Taps
    depth: int
    block: int | None
    """The slots that share a scale, of either operand."""
    window: Window
    groups: int

    @classmethod
    def of(
        cls, spec: Spec, filter_shape: tuple[int, ...], window: Window, groups: int, blocks: tuple[int, ...] = ()
    ) -> "Unrolling":
        taps = convolution_taps(spec.convolution, *filter_shape[1:])
        if not blocks:
            return cls(taps, convolution_slots(spec.convolution, *filter_shape[1:]), None, window, groups)
        # Blocks start again at each tap. Those of matrices have one length, so short ones are filled.
        names = np.array([taps.row, taps.col, *(taps.channel // size for size in blocks)])
        is_first = np.append(True, (names[:, 1:] != names[:, :-1]).any(axis=0))
        number = np.cumsum(is_first) - 1
        within = np.arange(len(number)) - np.flatnonzero(is_first)[number]
        # An array that takes its channels a block of scales at a time fills each block itself.
        stated = min(filter(None, (spec.inputs.block_size, spec.weights.block_size)), default=0)
        length = stated if spec.convolution.channel_block == stated else int(within.max()) + 1
        slots = number * length + within
        return cls(taps._replace(slot=slots), int(slots[-1]) + 1, length, window, groups)

    def left(self, images: Array, padding: Array | int, idle: int = 0) -> Array:
        """Unroll NCHW images to (g, m, k). `padding` is one number, or one for each image."""
        taps, views = self.taps, self.window.views(images, np.reshape(padding, (-1, 1, 1, 1)), images.dtype)
        by_group = views.reshape(len(images), self.groups, -1, *views.shape[2:]).transpose(1, 0, 3, 4, 2, 5, 6)
        return self._in_slots(by_group[..., taps.channel, taps.row, taps.col], idle)

    def right(self, filters: Array, idle: Array | int = 0) -> Array:
        """Unroll OIHW filters to (g, k, n). `idle` is one number, or one for each filter."""
        by_k = filters[:, self.taps.channel, self.taps.row, self.taps.col]
        idle = np.reshape(idle, (self.groups, -1, 1)) if np.size(idle) > 1 else np.reshape(idle, ())
        return self._in_slots(by_k, idle).transpose(0, 2, 1)

    def _in_slots(self, by_k: Array, idle: Array | int) -> Array:
        by_k = by_k.reshape(self.groups, -1, by_k.shape[-1])
        if self.depth == by_k.shape[2]:
            return by_k
        slots = np.empty((*by_k.shape[:2], self.depth), by_k.dtype)
        slots[...] = idle
        slots[..., self.taps.slot] = by_k
        return slots
