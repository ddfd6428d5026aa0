"""Presenting matrices and convolutions to the kernels: layout, zero points and the bias register."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from hwsim.arith.arrays import Array, integer_dtype
from hwsim.arith.buffers import flat, largest_magnitude, padded_channels_last
from hwsim.arith.rounding import shift_to_even, signed_range
from hwsim.engine.analog.summation import AnalogSummation, Assignment
from hwsim.engine.backend import Reads, Sums
from hwsim.engine.jobs import as_rows
from hwsim.engine.patches import Patches
from hwsim.engine.schedule import sum_ends
from hwsim.engine.summation import Summation
from hwsim.engine.window import Window
from hwsim.formats.spans import Span, span_of
from hwsim.kernels.layout import Rows
from hwsim.spec import Spec
from hwsim.spec.sections import BiasPosition, ZeroPoints

_NOTHING = np.zeros((1, 1, 1), np.int64)
_EXACT = Spec().updated({"accumulator.bits": 64})
_Program = Callable[[str, Spec, Array, Array], AnalogSummation]


def _port(spec: Spec, x: Array, zero: Array, fmt: Span) -> tuple[Array, Array, Span]:
    """An operand as the multipliers see it, the zero point that is still in it, and its bounds."""
    if spec.zero_points is not ZeroPoints.SUBTRACT or not zero.any():
        return x, zero, fmt
    span = fmt._replace(low=fmt.low - int(zero.max()), high=fmt.high - int(zero.min()))
    dtype = integer_dtype(min(-span.most, fmt.low), max(span.most, fmt.high), least_bytes=2)
    centred = np.subtract(x, zero.astype(dtype), dtype=dtype, casting="unsafe")
    return centred, np.zeros((1,) * zero.ndim, np.int64), span


def _kernel_dtype(x: Array) -> type:
    return np.int16 if x.itemsize <= 2 else np.int64


class _Array:
    """The (G, K, N) right operand with its zero points."""

    def __init__(
        self,
        isa: str,
        spec: Spec,
        b: Array,
        b_zero: Array,
        slots: Array,
        lanewise: bool,
        analog: _Program | None = None,
    ) -> None:
        self.spec = spec
        b, self.b_zero, _ = _port(spec, b, b_zero, span_of(spec.weights.number_format))
        self.summation = Summation(isa, spec, b, sum_ends(spec, slots), lanewise)
        self.analog = analog and analog(isa, spec, b, slots)

    def run(
        self, a: Rows, a_zero: Array, a_span: Span, start: Array, bias: Array, map_overflows: bool, reads: Reads | None
    ) -> Sums:
        shape = (len(a.batches), len(a.rows), self.summation.b.shape[2])
        if a_zero.any() or self.b_zero.any():
            bias = self._with_zero_points(bias, a, a_zero, a_span)
        bias, clipped = _saturated(bias, self.spec.bias.bits)
        placed = dict.fromkeys(BiasPosition, _NOTHING) | {self.spec.bias.position: bias}
        first = placed[BiasPosition.FIRST]
        if start.any():
            exact = np.int64 if largest_magnitude(start) + largest_magnitude(first) < 1 << 63 else object
            first, more = _saturated(start.astype(exact) + first.astype(exact), 64)
            clipped = clipped + more
        if self.analog is not None and reads is not None:
            totals = self.analog.run(a, first, placed[BiasPosition.LAST], map_overflows, reads)
        else:
            totals = self.summation.run(a, a_span, first, placed[BiasPosition.LAST], map_overflows)
        events = int(np.broadcast_to(clipped, shape).sum()) if clipped.any() else 0
        counts = None if totals.overflow_map is None else totals.overflow_map + clipped
        output_bias = placed[BiasPosition.OUTPUT].astype(np.int64)
        overflows = {"bias": events, **totals.overflows}
        return Sums(totals.registers, output_bias, overflows, totals.observed_bits, counts, adc=totals.adc)

    def _with_zero_points(self, bias: Array, a: Rows, a_zero: Array, a_span: Span) -> Array:
        """Σ(a − za)(b − zb) = Σab − za·Σ(b − zb) − zb·Σa."""
        point, depth = self.spec.fraction_bits, len(a.ks)
        shift = point.exact_product - point.bias
        b_most = self.summation.b_most + largest_magnitude(self.b_zero)
        reach = (2 * a_span.most * b_most * depth + 1 << abs(shift)) + largest_magnitude(bias)
        exact = np.int32 if reach < 1 << 30 else np.int64 if reach < 1 << 62 else object
        missing = -a_zero.astype(exact) * self._centred_column_sums.astype(exact)
        if not shift:  # Then the bias can join before the row sums spread it over every output.
            missing, bias = missing + bias.astype(exact), _NOTHING
        if self.b_zero.any():
            row_sums = self._adder.run(a, a_span, _NOTHING, _NOTHING, False).registers
            missing = missing - self.b_zero.astype(exact) * row_sums.astype(exact)
        return np.asarray(bias.astype(exact) + shift_to_even(missing, shift) if shift else missing)

    @cached_property
    def _centred_column_sums(self) -> Array:
        b = self.summation.b
        return np.asarray(b.sum(axis=1, keepdims=True, dtype=np.int64) - b.shape[1] * self.b_zero)

    @cached_property
    def _adder(self) -> Summation:
        """Multiplies by ones, which sums each row of the left operand."""
        main = self.summation
        count, depth, cols = main.b.shape
        ones = np.ones((count, depth, cols if main.lanewise else 1), np.int8)
        return Summation(main.isa, _EXACT, ones, main.ends, main.lanewise)


def _saturated(x: Array, bits: int) -> tuple[Array, Array]:
    """x as a signed register holds it, and 1 wherever that changed it."""
    least, most = signed_range(bits)
    if x.dtype != object and (8 * x.itemsize <= bits or largest_magnitude(x) <= most):
        return x, _NOTHING
    return np.clip(x, least, most).astype(np.int64), ((x < least) | (x > most)).astype(np.int64)


class Matrices:
    def __init__(self, isa: str, spec: Spec, b: Array, b_zero: Array, where: Assignment | None = None) -> None:
        """`where` is for an analog array."""
        # Many separate dot products would each fill one lane; side by side they fill them all.
        self.lanewise = b.shape[2] == 1 and len(b) > 1 and where is None
        analog = where and partial(AnalogSummation, where=where)
        self.array = _Array(
            isa, spec, self._turned(b), self._turned(b_zero), np.arange(b.shape[1]), self.lanewise, analog
        )

    def _turned(self, x: Array) -> Array:
        return x.T if self.lanewise else x

    def multiply(
        self, a: Array, a_zero: Array, start: Array, bias: Array, map_overflows: bool, reads: Reads | None = None
    ) -> Sums:
        spec = self.array.spec
        a, a_zero, a_span = _port(spec, a, a_zero, span_of(spec.inputs.number_format))
        if self.lanewise:
            strides = 0, len(a) * a.shape[2], len(a)
            source = as_rows(flat(a.transpose(1, 2, 0), _kernel_dtype(a)), (1, *a.shape[1:]), strides)
        else:
            source = as_rows(flat(a, _kernel_dtype(a)), a.shape)
        turned = self._turned
        reads = reads and reads._replace(keys=reads.keys[..., 0])
        sums = self.array.run(source, turned(a_zero), a_span, turned(start), turned(bias), map_overflows, reads)
        return sums.rearranged(turned)


class Filters:
    def __init__(
        self,
        isa: str,
        spec: Spec,
        filters: Array,
        zero: Array,
        window: Window,
        groups: int,
        where: Assignment | None = None,
    ) -> None:
        is_depthwise = groups > 1 and filters.shape[:2] == (groups, 1) and where is None
        analog = where and partial(AnalogSummation, where=where)
        self.patches = patches = Patches(spec.convolution, filters.shape, window, 1 if is_depthwise else groups)
        zeros = zero.reshape(patches.groups, 1, -1)
        self.array = _Array(isa, spec, patches.matrices(filters), zeros, patches.taps.slot, is_depthwise, analog)

    def multiply(
        self, a: Array, a_zero: Array, start: Array, bias: Array, map_overflows: bool, reads: Reads | None = None
    ) -> Sums:
        spec, patches = self.array.spec, self.patches
        a, a_zero, a_span = _port(spec, a, a_zero, span_of(spec.inputs.number_format))
        source = patches.rows(padded_channels_last(a, patches.window.padding, a_zero, _kernel_dtype(a)))
        pixels = (len(a), *patches.window.output_size(*a.shape[2:]))
        zeros, starts, biases = (patches.by_group(x, pixels) for x in (a_zero, start, bias))
        reads = reads and reads._replace(keys=reads.keys.reshape(1, -1))
        sums = self.array.run(source, zeros, a_span, starts, biases, map_overflows, reads)
        return sums.rearranged(lambda grouped: patches.by_pixel(grouped, pixels))
