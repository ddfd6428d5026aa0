"""The datapath on real numbers, with every output handed to the reference."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cached_property, partial

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.random import rounding_noise
from hwsim.engine.backend import REAL_STAGES, Sums
from hwsim.engine.ports import Reals
from hwsim.engine.window import Window
from hwsim.formats.spans import least_normal
from hwsim.reference.convolution import window_pairs
from hwsim.reference.neighbours import Value
from hwsim.reference.real_dot import Datapath, Term
from hwsim.reference.reals import real
from hwsim.spec import Spec
from hwsim.spec.stages import Register

Index = tuple[int, ...]


def neighbours(register: Register, x: Fraction) -> tuple[Value, Value, Fraction]:
    """Where a number lies among a format's values. How it is rounded is left to the reference."""
    fmt, is_negative = register.format, x < 0
    assert fmt is not None
    magnitude = float(abs(x))
    magnitude = math.nextafter(magnitude, 0) if magnitude > abs(x) else magnitude
    with np.errstate(all="ignore"):
        gap = [np.ravel(part)[0].item() for part in fmt.half_lines[is_negative].gap(np.array([magnitude]))]
    sign = -1 if is_negative else 1
    inner, outer = Value(sign * Fraction(gap[2]), gap[0]), Value(sign * Fraction(gap[3]), gap[1])
    below, above = (outer, inner) if is_negative else (inner, outer)
    return below, above, sign * (Fraction(gap[4]) + Fraction(gap[5]))


class _Side:
    """An operand's numbers, scales and codes, by position in C order. Position −1 is padding."""

    def __init__(self, x: Reals, has_table: bool) -> None:
        numbers = x.numbers()
        self.positions, self.block = np.arange(numbers.size).reshape(numbers.shape), x.block
        self.numbers, self.scales = np.append(numbers, 0.0), np.append(x.scales(), 1.0)
        self.codes = np.append(x.codes(), 0) if has_table else None


class RealReference:
    """Matrices are (G, M, K) by (G, K, N). With a window, it takes NCHW and OIHW, and gives NHWC."""

    def __init__(self, spec: Spec, b: Reals, window: Window | None, groups: int) -> None:
        self.spec, self.b, self.window, self.groups = spec, b, window, groups
        formats, multiplier = (spec.inputs.number_format, spec.weights.number_format), spec.product.multiplier
        self.table = None if multiplier is None else multiplier.table(*formats)[0]
        self.least_normals = least_normal(formats[0]), least_normal(formats[1])

    @cached_property
    def _right(self) -> _Side:
        return _Side(self.b, self.table is not None)

    def multiply(self, a: Reals, start: Array, streams: Array | None) -> Sums:
        left: tuple[int, ...] = a.move(np.broadcast_to(False, a.tensor.shape)).shape
        right: tuple[int, ...] = self._right.positions.shape
        shape = (
            (*left[:2], right[2]) if self.window is None else (left[0], *self.window.output_size(*left[2:]), right[0])
        )
        nothing = Sums(
            np.zeros(shape), np.zeros((1,) * len(shape)), dict.fromkeys(REAL_STAGES, 0), 1, np.zeros(shape, np.int32)
        )
        return self.completed(nothing, np.ndindex(shape), a, start, streams)

    def completed(self, sums: Sums, outputs: Iterable[Index], a: Reals, start: Array, streams: Array | None) -> Sums:
        """The sums, with these outputs worked out."""
        shape, left, events = sums.registers.shape, _Side(a, self.table is not None), Counter[str]()
        datapath, bits = Datapath(self.spec, self.least_normals, neighbours), sums.observed_bits
        is_fixed = self.spec.registers.accumulator.format is None
        registers, counts = sums.registers.astype(np.float64), np.array(sums.overflow_map)
        remainders = np.zeros(shape) if sums.remainders is None else np.array(sums.remainders)
        starts, keys = np.broadcast_to(start, shape), np.broadcast_to(0 if streams is None else streams, shape)
        for at in outputs:
            dot = datapath.dot(self._terms(left, at), real(starts.item(at)), partial(draw, int(keys[at])))
            registers[at] = nearest = _nearest_float(dot.register)
            rest = dot.register - Fraction(nearest) if isinstance(dot.register, Fraction) else 0
            if rest != _nearest_float(rest):
                remainders = remainders.astype(object, copy=False)
            remainders[at], counts[at] = rest, dot.events.total() - dot.events["underflow"]
            events, bits = events + dot.events, max(bits, dot.bits_needed)
        overflows = {stage: sums.overflows[stage] + events[stage] for stage in REAL_STAGES}
        underflows = sums.underflows + events["underflow"]
        return Sums(registers, sums.output_bias, overflows, bits, counts, underflows, remainders if is_fixed else None)

    def terms(self, a: Reals, outputs: Iterable[Index]) -> Iterator[list[Term]]:
        left = _Side(a, self.table is not None)
        return (self._terms(left, at) for at in outputs)

    def _terms(self, left: _Side, at: Index) -> list[Term]:
        right, window = self._right, self.window
        if window is None:
            group, row, col = at
            pairs = list(zip(left.positions[group, row].tolist(), right.positions[group, :, col].tolist(), strict=True))
            places = [(0, k) for k in range(len(pairs))]
        else:
            sample, y, x, output = at
            kernel = right.positions[output]
            first = output // (len(right.positions) // self.groups) * len(kernel)
            corner = y * window.stride[0] - window.padding[0][0], x * window.stride[1] - window.padding[1][0]
            image = left.positions[sample, first : first + len(kernel)]
            pairs = window_pairs(self.spec.convolution, image, kernel, corner, window.dilation, -1)  # type: ignore[arg-type,assignment]
            places = [divmod(pair[1] % kernel.size, kernel[0].size)[::-1] if pair else (0, 0) for pair in pairs]
        sizes = [size for size in (left.block, right.block) if size]
        return [
            Term(
                left.numbers.item(pair[0]),
                right.numbers.item(pair[1]),
                slot,
                (tap, *(channel // size for size in sizes)) if sizes else None,
                left.scales.item(pair[0]) * right.scales.item(pair[1]),
                None if self.table is None else self.table.item(left.codes[pair[0]], right.codes[pair[1]]),  # type: ignore[index]
            )
            for slot, (pair, (tap, channel)) in enumerate(zip(pairs, places, strict=True))
            if pair is not None
        ]


def draw(key: int, number: int) -> int:
    return int(rounding_noise(key % (1 << 64), (), first=number))


def _nearest_float(x: Fraction | float) -> float:
    try:
        return float(x)
    except OverflowError:
        return float(np.finfo(np.float64).max) * (1 if x > 0 else -1)
