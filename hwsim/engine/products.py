"""What matrix products and convolutions share: operands, scales, and the `Result`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array, locate, with_axes
from hwsim.arith.modes import Overflow, Rounding
from hwsim.arith.random import Noise, stream_key
from hwsim.engine import ports
from hwsim.engine.backend import Backend, Sums
from hwsim.engine.ports import Reals
from hwsim.engine.real_result import RealResult, nearest_start
from hwsim.engine.result import Overflows, Result
from hwsim.engine.schedule import Gemm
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


class Product:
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
