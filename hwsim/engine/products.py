"""Matrix products and convolutions of `QTensor`s: shapes, scales, and the `Result`."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array, locate, with_axes
from hwsim.arith.modes import Overflow, Rounding
from hwsim.arith.random import Noise, stream_key
from hwsim.engine import ports
from hwsim.engine.backend import Backend, Sums
from hwsim.engine.bounds import Columns, proven_bits, proven_real_bits
from hwsim.engine.ports import Reals
from hwsim.engine.real_result import RealResult, nearest_start
from hwsim.engine.result import Overflows, Result
from hwsim.engine.schedule import Gemm, convolution_slots
from hwsim.engine.window import Window
from hwsim.errors import OperandError, RegisterOverflowError
from hwsim.formats import QTensor
from hwsim.spec import Spec
from hwsim.spec.sections import Operands, ZeroPoints

NOTHING = np.zeros((), np.int64)


def _scaling(x: QTensor, name: str, k_axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Scales and zero points that broadcast against x, and are the same all along k."""
    scale, zero = x.spread(x.scale), x.spread(x.zero_point)
    if any(array.shape[axis] > 1 for array in (scale, zero) for axis in k_axes):
        raise OperandError(
            f"the scales of {name} change along the axes that are summed, so they cannot leave an integer sum; "
            f"quantize it per tensor, or per channel with axis={k_axes[0]}, or set its granularity in the spec"
        )
    if x.stored.size == 0:  # It has no blocks, and so no scales.
        return np.ones((1,) * x.ndim), np.zeros((1,) * x.ndim, np.int64)
    return scale, zero


def broadcastable(x: Array, shape: tuple[int, ...], name: str) -> Array:
    """x with as many axes as `shape`, to which it must broadcast."""
    if x.ndim > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise OperandError(f"{name} has shape {x.shape}, which does not broadcast to the result's {shape}")
    return with_axes(x, len(shape))


def matmul_gemm(a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> Gemm:
    """Operands have at least two axes. A single right matrix stays in the array while all rows stream by."""
    (rows, depth), cols = a_shape[-2:], b_shape[-1]
    count = math.prod(np.broadcast_shapes(a_shape[:-2], b_shape[:-2]))
    if len(b_shape) == 2:
        return Gemm(1, count * rows, cols, depth, depth)
    return Gemm(count, rows, cols, depth, depth)


def convolution_gemm(spec: Spec, pixels: int, filter_shape: tuple[int, ...], groups: int) -> Gemm:
    slots = convolution_slots(spec.convolution, *filter_shape[1:])
    return Gemm(groups, pixels, filter_shape[0] // groups, math.prod(filter_shape[1:]), slots)


class _Product:
    """What both kinds of product share. A subclass lays the operands out, and its `_loaded` multiplies them."""

    is_convolution: bool

    def __init__(self, backend: Backend, spec: Spec, b: QTensor, name: str, k_axes: tuple[int, ...]) -> None:
        self.backend, self.spec, self.is_integer = backend, spec, spec.is_integer
        self.b, self.scale, self.zero = self._operand(b, spec.weights, name, k_axes)

    def _operand(self, x: QTensor, port: Operands, name: str, k_axes: tuple[int, ...]) -> tuple[Any, Array, Array]:
        """Integers or `Reals`, the scale that is left for after the sum, and the zero point that is still in it."""
        if self.spec.zero_points is ZeroPoints.UNSUPPORTED and x.zero_point.any():
            raise OperandError(f"{name} has a zero point, and this accelerator has zero_points: unsupported")
        if self.is_integer:
            return ports.integers(x, port, name), *_scaling(x, name, k_axes)
        return *Reals.of(x, port, name, k_axes), np.zeros((1,) * x.ndim, np.int64)

    def _streams(self, noise: Noise | None, shape: tuple[int, ...]) -> Array | None:
        if Rounding.STOCHASTIC not in (self.spec.partial.rounding, self.spec.accumulator.rounding):
            return None
        return (noise or Noise(stream_key(self.spec.seed), 0)).keys(shape)

    def _real_start(self, start: Array, bias: Array, shape: tuple[int, ...]) -> tuple[Array, Array | None]:
        """A bias is rounded to the accumulator, and takes c's place. The second array marks where it saturated."""
        if not bias.any():
            return start.astype(np.float64), None
        held, is_clipped = nearest_start(self.spec, bias)
        return held, np.broadcast_to(is_clipped, shape) if is_clipped.any() else None

    def _result(
        self,
        run: Callable[[bool], Sums],
        scale: Array,
        gemm: Gemm,
        prove: Callable[[], int | None],
        is_clipped: Array | None = None,
    ) -> Result:
        spec, sums = self.spec, run(False)
        if is_clipped is not None:
            assert sums.overflow_map is not None
            sums = sums._replace(
                overflows=sums.overflows | {"bias": int(is_clipped.sum())}, overflow_map=sums.overflow_map + is_clipped
            )

        def overflow_map() -> Array:
            counts = run(True).overflow_map if sums.overflow_map is None else sums.overflow_map
            assert counts is not None
            return counts

        is_watched = self.is_integer or spec.accumulator.format is None
        _raise_fatal_overflows(spec, sums, overflow_map, is_watched)
        result = (Result if self.is_integer else RealResult)(
            spec,
            sums.registers,
            scale,
            sums.output_bias,
            Overflows(sums.overflows),
            sums.observed_bits if is_watched else None,
            gemm,
            self.is_convolution,
            prove,
            overflow_map,
            sums.underflows,
            sums.remainders,
        )
        if (
            not self.is_integer
            and getattr(spec.registers.accumulator.format, "nan_codes", None) is None
            and result.nans
        ):
            where = locate(np.isnan(result.held), result.held, "output").partition(" =")[0]
            raise OperandError(f"an infinity or a NaN reached {where}, and the accumulator has no NaN")
        return result


def _raise_fatal_overflows(spec: Spec, sums: Sums, overflow_map: Callable[[], Array], is_watched: bool) -> None:
    for stage, count in sums.overflows.items():
        level = getattr(spec, stage)
        if count and stage != "bias" and level.overflow is Overflow.ERROR:
            where = ""
            if count == sum(sums.overflows.values()):  # The map does not tell stages apart.
                counts = overflow_map()
                where = ", first in " + locate(counts > 0, counts, "output").partition(" =")[0]
            needs = f"; it needs {sums.observed_bits} bits" if stage == "accumulator" and is_watched else ""
            raise RegisterOverflowError(
                f"the {level.format or f'{level.bits}-bit'} {stage} register overflowed {count:,} times{where}, "
                f"and {stage}.overflow is 'error'{needs}"
            )


class MatrixProduct(_Product):
    """Multiplies by one right operand, which is packed once."""

    is_convolution = False

    def __init__(self, backend: Backend, spec: Spec, b: QTensor) -> None:
        if b.ndim == 0:
            raise OperandError("b is a single number; matmul needs at least one axis")
        super().__init__(backend, spec, b, "b", (-2 if b.ndim > 1 else -1,))
        self.b_shape = b.shape
        self.scale, self.zero = map(self._as_matrix, (self.scale, self.zero))
        self._loaded: dict[tuple[int, ...], Any] = {}

    def _as_matrix(self, x: Array) -> Array:
        return x[:, None] if len(self.b_shape) == 1 else x

    @cached_property
    def columns(self) -> Columns:
        return Columns.of(self.spec, self._as_matrix(self.b), self.zero, -2)

    def __call__(self, a: QTensor, start: Array = NOTHING, bias: Array = NOTHING, noise: Noise | None = None) -> Result:
        if a.ndim == 0:
            raise OperandError("a is a single number; matmul needs at least one axis")
        a_shape, b_shape = (1, *a.shape)[a.ndim > 1 :], (*self.b_shape, 1)[: max(len(self.b_shape), 2)]
        try:
            batch = np.broadcast_shapes(a_shape[:-2], b_shape[:-2])
        except ValueError:
            batch = None
        if batch is None or a_shape[-1] != b_shape[-2]:
            raise OperandError(f"cannot multiply a of shape {a.shape} by b of shape {self.b_shape}")
        left, scale, zero = self._operand(a, self.spec.inputs, "a", (-1,))
        scale, zero, gemm, is_one_b = (
            np.atleast_2d(scale),
            np.atleast_2d(zero),
            matmul_gemm(a_shape, b_shape),
            len(b_shape) == 2,
        )
        full = (*batch, a_shape[-2], gemm.n)
        # As in numpy, a vector's added axis leaves the result again.
        added = tuple(axis for axis, ndim in ((-2, a.ndim), (-1, len(self.b_shape))) if ndim == 1)
        shape = tuple(n for axis, n in enumerate(full, -len(full)) if axis not in added)
        start, bias = broadcastable(start, shape, "c"), broadcastable(bias, shape, "the bias")
        leading = full[:-1] if is_one_b else batch

        def stacked(x: Array, whole: bool = False) -> Array:
            """As (G, M, ·). Unless `whole`, axes along which x repeats stay short."""
            x = with_axes(x, len(full))
            tail = x.shape[len(leading) :]
            if whole or math.prod(x.shape[: len(leading)]) != 1:
                x = np.broadcast_to(x, (*leading, *tail))
            merged = x.reshape(math.prod(x.shape[: len(leading)]), *tail)
            return merged[None] if is_one_b else merged

        def as_outputs(x: Array) -> Array:
            return stacked(np.expand_dims(x, added))

        def as_right(x: Array) -> Array:
            return self._as_matrix(x)[None] if is_one_b else stacked(x, True)

        def unstacked(x: Array) -> Array:
            x = x[0] if is_one_b else x
            outer = leading if len(x) == math.prod(leading) else (1,) * len(leading)
            return x.reshape((*outer, *x.shape[1:])).squeeze(added)

        key = () if is_one_b else batch
        if key not in self._loaded and self.is_integer:
            self._loaded[key] = self.backend.load_matrices(
                self.spec, as_right(self.b), self.zero[None] if is_one_b else stacked(self.zero)
            )
        elif key not in self._loaded:
            self._loaded[key] = self.backend.load_reals(self.spec, self.b.moved(as_right), None, 1)
        loaded, scales = self._loaded[key], broadcastable(scale * self.scale, full, "the scale").squeeze(added)

        if not self.is_integer:
            (first, is_clipped), streams = self._real_start(start, bias, shape), self._streams(noise, shape)
            given = (
                left.moved(lambda x: stacked(x, True)),
                as_outputs(first),
                None if streams is None else as_outputs(streams),
            )
            sums = loaded.multiply(*given).rearranged(unstacked)
            return self._result(
                lambda _: sums, scales, gemm, lambda: proven_real_bits(self.spec, gemm.k, first), is_clipped
            )

        def run(map_overflows: bool) -> Sums:
            sums: Sums = loaded.multiply(
                stacked(left, True), stacked(zero), as_outputs(start), as_outputs(bias), map_overflows
            )
            return sums.rearranged(unstacked)

        terms = [np.expand_dims(x, added) for x in (start, bias)]
        return self._result(run, scales, gemm, lambda: proven_bits(self.spec, self.columns, zero, *terms))


class Convolution(_Product):
    """Convolves NCHW images with one set of (O, C / groups, h, w) filters, which are packed once."""

    is_convolution = True

    def __init__(self, backend: Backend, spec: Spec, filters: QTensor, window: Window, groups: int) -> None:
        if not isinstance(groups, int | np.integer) or groups < 1 or filters.shape[0] % groups:
            raise OperandError(f"{filters.shape[0]} filters cannot form {groups!r} groups")
        super().__init__(backend, spec, filters, "the filters", (1, 2, 3))
        self.shape, self.window, self.groups = filters.shape, window, int(groups)
        if spec.product.multiplier and np.any(window.padding) and spec.inputs.number_format.value_table[0] != 0:
            raise OperandError(
                f"padding gives a multiplier's table the code 0, which in {spec.inputs.format} is not zero"
            )
        zero = np.broadcast_to(self.zero.reshape(-1), filters.shape[0])
        self._loaded: Any = (
            backend.load_filters(spec, self.b, zero, window, self.groups)
            if self.is_integer
            else backend.load_reals(spec, self.b, window, self.groups)
        )

    @cached_property
    def columns(self) -> Columns:
        # With the filters on the second axis, as in the result.
        return Columns.of(self.spec, self.b.swapaxes(0, 1), self.zero.swapaxes(0, 1), (0, 2, 3))

    def __call__(self, x: QTensor, start: Array = NOTHING, bias: Array = NOTHING, noise: Noise | None = None) -> Result:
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

        def run(map_overflows: bool) -> Sums:
            sums: Sums = self._loaded.multiply(images, zero, _nhwc(start), _nhwc(bias), map_overflows)
            return sums.rearranged(_nchw)

        return self._result(run, scales, gemm, lambda: proven_bits(self.spec, self.columns, zero, start, bias))


def _nhwc(x: Array) -> Array:
    return x.transpose(0, 2, 3, 1)


def _nchw(x: Array) -> Array:
    return x.transpose(0, 3, 1, 2)
