"""Convolutions of `QTensor`s."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.random import Keyed
from hwsim.engine.analog.ranging import RANDOM_ROWS, ideal_twin, needs_ranges, random_operand
from hwsim.engine.backend import Backend, Reads, Sums
from hwsim.engine.bounds import Columns, proven_bits, proven_real_bits
from hwsim.engine.operands import Filters
from hwsim.engine.products import NOTHING, Product, broadcastable
from hwsim.engine.result import Result
from hwsim.engine.schedule import Gemm, convolution_slots
from hwsim.engine.window import Window
from hwsim.errors import OperandError
from hwsim.formats import QTensor
from hwsim.spec import Spec


def convolution_gemm(spec: Spec, pixels: int, filter_shape: tuple[int, ...], groups: int) -> Gemm:
    slots = convolution_slots(spec.convolution, *filter_shape[1:])
    return Gemm(groups, pixels, filter_shape[0] // groups, math.prod(filter_shape[1:]), slots)


class Convolution(Product):
    """Convolves NCHW images with one set of (O, C / groups, h, w) filters, which are packed once."""

    is_convolution = is_grouped = True

    def __init__(
        self,
        backend: Backend,
        spec: Spec,
        filters: QTensor,
        window: Window,
        groups: int,
        layer: str = "",
        probe: QTensor | None = None,
    ) -> None:
        """On an analog array, `layer` picks the macros, and `probe` has the windows that set calibrated ADC ranges."""
        if not isinstance(groups, int | np.integer) or groups < 1 or filters.shape[0] % groups:
            raise OperandError(f"{filters.shape[0]} filters cannot form {groups!r} groups")
        super().__init__(backend, spec, filters, "the filters", (1, 2, 3), layer)
        self.shape, self.window, self.groups = filters.shape, window, int(groups)
        if spec.product.multiplier and np.any(window.padding) and spec.inputs.number_format.value_table[0] != 0:
            raise OperandError(
                f"padding gives a multiplier's table the code 0, which in {spec.inputs.format} is not zero"
            )
        zero = np.broadcast_to(self.zero.reshape(-1), filters.shape[0])
        if needs_ranges(spec):
            ideal = Convolution(backend, ideal_twin(spec), filters, replace(window, padding=((0, 0), (0, 0))), groups)
            windows = (RANDOM_ROWS, filters.shape[1] * self.groups, window.span(0), window.span(1))
            self._fix_ranges(ideal, probe or random_operand(spec.inputs, windows))
        self._loaded: Any
        if spec.is_analog:
            self._loaded = Filters(self._analog[0], self.spec, self.b, zero, window, self.groups, self._analog[1])
        elif self.is_integer:
            self._loaded = backend.load_filters(spec, self.b, zero, window, self.groups)
        else:
            self._loaded = backend.load_reals(spec, self.b, window, self.groups)

    def _on(self, spec: Spec) -> "Convolution":
        return Convolution(self.backend, spec, self._right, self.window, self.groups, self._layer)

    @cached_property
    def columns(self) -> Columns:
        # With the filters on the second axis, as in the result.
        return Columns.of(self.spec, self.b.swapaxes(0, 1), self.zero.swapaxes(0, 1), (0, 2, 3))

    def __call__(self, x: QTensor, start: Array = NOTHING, bias: Array = NOTHING, noise: Keyed | None = None) -> Result:
        outputs, channels = self.shape[:2]
        if x.ndim != 4 or x.shape[1] != channels * self.groups:
            raise OperandError(f"these filters take images of shape (N, {channels * self.groups}, H, W), not {x.shape}")
        images, scale, zero = self._operand(x, self.spec.inputs, "the images", (1, 2, 3))
        height, width = self.window.output_size(*x.shape[2:])
        shape = (x.shape[0], outputs, height, width)
        start, bias = broadcastable(start, shape, "c"), broadcastable(bias, shape, "the bias")
        gemm = convolution_gemm(self.spec, shape[0] * height * width, self.shape, self.groups)
        scales = scale * self.scale.reshape(1, -1, 1, 1)

        if not self.is_integer:
            if self.groups > 1 and channels > 1 and channels % (images.block or 1):
                raise OperandError(f"the images' blocks of {images.block} channels do not divide a group's {channels}")
            (first, is_clipped), streams = self._real_start(start, bias, shape), self._streams(noise, shape)
            sums = self._loaded.multiply(images, _nhwc(first), None if streams is None else _nhwc(streams)).rearranged(
                _nchw
            )
            return self._result(
                lambda _: sums, scales, gemm, lambda: proven_real_bits(self.spec, gemm.k, first), is_clipped
            )

        def run(map_overflows: bool, *reads: Reads) -> Sums:
            sums: Sums = self._loaded.multiply(images, zero, _nhwc(start), _nhwc(bias), map_overflows, *reads)
            return sums.rearranged(_nchw)

        if self.spec.is_analog:
            return self._analog_result(run, (shape[0], height, width), scales, gemm, (x, start, bias, noise))
        return self._result(run, scales, gemm, lambda: proven_bits(self.spec, self.columns, zero, start, bias))


def _nhwc(x: Array) -> Array:
    return x.transpose(0, 2, 3, 1)


def _nchw(x: Array) -> Array:
    return x.transpose(0, 3, 1, 2)
