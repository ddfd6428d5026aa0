"""What matrix products and convolutions share: operands, scales, and the `Result`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array, locate, with_axes
from hwsim.arith.modes import Overflow
from hwsim.arith.random import Keyed, Noise, stream_key
from hwsim.engine import ports
from hwsim.engine.analog.conversions import Conversions, summed_squares
from hwsim.engine.analog.ranging import digital_twin, ideal_twin, ranged, some_of
from hwsim.engine.analog.summation import Assignment
from hwsim.engine.backend import Backend, Reads, Sums
from hwsim.engine.jobs import check_depth
from hwsim.engine.ports import Reals
from hwsim.engine.real_result import RealResult, nearest_start
from hwsim.engine.result import Overflows, Result
from hwsim.engine.schedule import Gemm
from hwsim.errors import OperandError, RegisterOverflowError, warn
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


def read_noise(spec: Spec, layer: str, first_sample: int) -> Noise:
    """Each chip has reads of its own."""
    return Noise(stream_key(spec.seed, spec.read_seed, layer, "reads"), first_sample)


def broadcastable(x: Array, shape: tuple[int, ...], name: str) -> Array:
    """x with as many axes as `shape`, to which it must broadcast."""
    if x.ndim > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise OperandError(f"{name} has shape {x.shape}, which does not broadcast to the result's {shape}")
    return with_axes(x, len(shape))


class Product(ABC):
    """What both kinds of product share. A subclass lays the operands out, and its `_loaded` multiplies them."""

    is_convolution: bool
    is_grouped: bool

    def __init__(
        self, backend: Backend, spec: Spec, b: QTensor, name: str, k_axes: tuple[int, ...], layer: str
    ) -> None:
        check_depth(math.prod(b.shape[axis] for axis in k_axes))
        self.backend, self.spec, self.is_integer = backend, spec, spec.is_integer
        self.b, self.scale, self.zero = self._operand(b, spec.weights, name, k_axes)
        self._right, self._layer, self._twins = b, layer, dict[object, Any]()

    @abstractmethod
    def __call__(self, a: QTensor, start: Array = NOTHING, bias: Array = NOTHING, noise: Keyed | None = None) -> Result:
        """`noise` keys stochastic sums, or an analog array's reads."""

    @abstractmethod
    def _on(self, spec: Spec) -> "Product":
        """The same right operand on other hardware."""

    @property
    def _analog(self) -> tuple[str, Assignment]:
        """The reference takes the operands as the kernels lay them out, on any instruction set."""
        isa = getattr(self.backend, "isa", None)
        return isa or "portable", Assignment(self._layer, isa is None, self.is_grouped)

    def _fix_ranges(self, ideal: "Product", probe: QTensor) -> None:
        def sums_of(rows: slice) -> Array:
            conversions = ideal(some_of(probe, rows)).conversions
            assert conversions is not None
            return conversions.codes()

        self.spec = ranged(self.spec, sums_of, probe.shape[0])

    def _analog_result(
        self,
        multiply: Callable[[bool, Reads], Sums],
        rows: tuple[int, ...],
        scale: Array,
        gemm: Gemm,
        arguments: tuple[QTensor, Array, Array, Keyed | None],
    ) -> Result:
        """`rows` counts the left vectors, and `arguments` are those of the call."""
        spec = self.spec
        keys = (arguments[3] or read_noise(spec, self._layer, 0)).keys(rows)[..., None]

        def on(twin: Callable[[Spec], Spec]) -> Result:
            if twin not in self._twins:
                self._twins[twin] = self._on(twin(spec))
            result: Result = self._twins[twin](*arguments)
            return result

        def codes() -> Array:
            adc = multiply(False, Reads(keys, records=True)).adc
            assert adc is not None
            assert adc.codes is not None
            by_digit = spec.slicing.counts
            return np.moveaxis(adc.codes, 0, -1).reshape(
                *adc.codes.shape[1:], len(adc.codes) // math.prod(by_digit), *by_digit
            )

        def conversions(sums: Sums) -> Conversions:
            def powers() -> tuple[float, float]:
                exact = on(digital_twin)
                whole = exact.registers + np.ldexp(
                    exact.output_bias.astype(np.float64), spec.fraction_bits.accumulator - spec.fraction_bits.bias
                )
                return summed_squares(whole), summed_squares(sums.registers - exact.registers)

            assert sums.adc is not None
            if sums.adc.unmeasured:
                where = f"layer {self._layer}" if self._layer else "this product"
                warn(f"{where} reaches sums that were never measured on this chip")
            return Conversions(*sums.adc[:3], codes, lambda: on(ideal_twin).conversions.codes(), powers)  # type: ignore[union-attr]

        return self._result(lambda maps: multiply(maps, Reads(keys)), scale, gemm, lambda: None, None, conversions)

    def _operand(self, x: QTensor, port: Operands, name: str, k_axes: tuple[int, ...]) -> tuple[Any, Array, Array]:
        """Integers or `Reals`, the scale that is left for after the sum, and the zero point that is still in it."""
        if self.spec.zero_points is ZeroPoints.UNSUPPORTED and x.zero_point.any():
            raise OperandError(f"{name} has a zero point, and this accelerator has zero_points: unsupported")
        if self.is_integer:
            return ports.integers(x, port, name), *_scaling(x, name, k_axes)
        return *Reals.of(x, port, name, k_axes), np.zeros((1,) * x.ndim, np.int64)

    def _streams(self, noise: Keyed | None, shape: tuple[int, ...]) -> Array | None:
        if not self.spec.sums_at_random:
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
        conversions: Callable[[Sums], Conversions] | None = None,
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
            conversions and conversions(sums),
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
