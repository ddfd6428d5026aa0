"""A convolution as matrix products, without copying its patches."""

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat
from hwsim.engine.schedule import convolution_taps
from hwsim.engine.window import Window
from hwsim.kernels.layout import Rows
from hwsim.spec.sections import Convolution


class Patches:
    """One product for each group: its pixels by k, times k by its filters."""

    def __init__(self, order: Convolution, filter_shape: tuple[int, ...], window: Window, groups: int) -> None:
        self.window, self.groups, (self.outputs, self.channels) = window, groups, filter_shape[:2]
        self.taps = convolution_taps(order, *filter_shape[1:])

    def matrices(self, filters: Array) -> Array:
        """OIHW as (G, K, N)."""
        by_k = filters[:, self.taps.channel, self.taps.row, self.taps.col]
        return by_k.reshape(self.groups, -1, by_k.shape[1]).transpose(0, 2, 1)

    def rows(self, images: Array) -> Rows:
        """Of padded NHWC images."""
        window, taps, (count, height, width, channels) = self.window, self.taps, images.shape
        sizes = ((n - window.span(axis)) // window.stride[axis] + 1 for axis, n in enumerate((height, width)))
        sample, y, x = np.ix_(*map(np.arange, (count, *sizes)))
        corners = ((sample * height + y * window.stride[0]) * width + x * window.stride[1]) * channels
        ks = (taps.row * window.dilation[0] * width + taps.col * window.dilation[1]) * channels + taps.channel
        return Rows(flat(images), flat(np.arange(self.groups) * self.channels), flat(corners), flat(ks))

    def by_group(self, nhwc: Array, pixels: tuple[int, ...]) -> Array:
        """As (G, M, N). Axes along which it repeats stay short."""
        if nhwc.size == 1:
            return nhwc.reshape(1, 1, 1)
        whole = np.broadcast_to(nhwc, (*((1, 1, 1) if nhwc.shape[:3] == (1, 1, 1) else pixels), self.outputs))
        return whole.reshape(-1, self.groups, self.outputs // self.groups).transpose(1, 0, 2)

    def by_pixel(self, grouped: Array, pixels: tuple[int, ...]) -> Array:
        rows = pixels if grouped.shape[1] == np.prod(pixels) else (1, 1, 1)
        whole = np.broadcast_to(grouped, (self.groups, grouped.shape[1], self.outputs // self.groups))
        return whole.transpose(1, 0, 2).reshape(*rows, self.outputs)
