"""Matrix products of `QTensor`s, broadcast as in numpy."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array, with_axes
from hwsim.arith.random import Keyed
from hwsim.engine.analog.ranging import RANDOM_ROWS, ideal_twin, needs_ranges, random_operand
from hwsim.engine.backend import Backend, Reads, Sums
from hwsim.engine.bounds import Columns, proven_bits, proven_real_bits
from hwsim.engine.direct import DirectProduct, is_direct, is_small
from hwsim.engine.factors import FactoredResult, Factors
from hwsim.engine.operands import Matrices
from hwsim.engine.products import NOTHING, Product, broadcastable
from hwsim.engine.result import Result
from hwsim.engine.schedule import Gemm
from hwsim.errors import OperandError
from hwsim.formats import QTensor
from hwsim.spec import Spec


def matmul_gemm(a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> Gemm:
    """Operands have at least two axes. A single right matrix stays in the array while all rows stream by."""
    (rows, depth), cols = a_shape[-2:], b_shape[-1]
    batch, other = a_shape[:-2], b_shape[:-2]
    count = math.prod(batch if other in ((), batch) else np.broadcast_shapes(batch, other))
    if len(b_shape) == 2:
        return Gemm(1, count * rows, cols, depth, depth)
    return Gemm(count, rows, cols, depth, depth)


class MatrixProduct(Product):
    """Multiplies by one right operand, which is packed once."""

    is_convolution = is_grouped = False

    def __init__(self, backend: Backend, spec: Spec, b: QTensor, layer: str = "", probe: QTensor | None = None) -> None:
        """On an analog array, `layer` picks the macros, and `probe` has the rows that set calibrated ADC ranges."""
        if b.ndim == 0:
            raise OperandError("b is a single number; matmul needs at least one axis")
        super().__init__(backend, spec, b, "b", (-2 if b.ndim > 1 else -1,), layer)
        self.b_shape = b.shape
        self.scale, self.zero = map(self._as_matrix, (self.scale, self.zero))
        self._loaded: dict[tuple[int, ...], Any] = {}
        self._direct = None
        isa = getattr(backend, "isa", None)
        # Separate dot products are better off side by side, as `Matrices` puts them.
        if isa and b.ndim > 1 and b.shape[-1] > 1 and b.stored.size and is_small(b.format) and is_direct(spec):
            self._direct = DirectProduct(isa, spec, self.b, b.format, self.zero)
        if needs_ranges(spec):
            depth = b.shape[-2 if b.ndim > 1 else -1]
            # Ranges must not depend on which matrices share a call.
            typical = b if b.ndim <= 2 else random_operand(spec.weights, (depth, RANDOM_ROWS))
            ideal = MatrixProduct(backend, ideal_twin(spec), typical)
            self._fix_ranges(ideal, probe or random_operand(spec.inputs, (RANDOM_ROWS, depth)))

    def _on(self, spec: Spec) -> "MatrixProduct":
        return type(self)(self.backend, spec, self._right, self._layer)

    def _as_matrix(self, x: Array) -> Array:
        return x[:, None] if len(self.b_shape) == 1 else x

    @cached_property
    def columns(self) -> Columns:
        return Columns.of(self.spec, self._as_matrix(self.b), self.zero, -2)

    def __call__(self, a: QTensor, start: Array = NOTHING, bias: Array = NOTHING, noise: Keyed | None = None) -> Result:
        result = self._directly(a, bias) if start is NOTHING else None
        return self._in_general(a, start, bias, noise) if result is None else result

    def _directly(self, a: QTensor, bias: Array) -> Result | None:
        """None unless the operands suit a `DirectProduct`."""
        shape, b_shape = a.shape, self.b_shape
        if self._direct is None or len(shape) < 2 or shape[-1] != b_shape[-2] or b_shape[:-2] not in ((), shape[:-2]):
            return None
        if not (a.stored.size and is_small(a.format)):
            return None
        left, scale, zero = self._operand(a, self.spec.inputs, "a", (-1,))
        if (sums := self._direct.multiply(left, a.format, zero, bias)) is None:
            return None

        def run(map_overflows: bool) -> Sums:
            if not map_overflows:
                return sums
            return sums._replace(overflow_map=self._in_general(a, NOTHING, bias, None).overflow_map())

        def prove() -> int:
            return proven_bits(self.spec, self.columns, zero, NOTHING, with_axes(bias, len(shape)))

        result = self._result(run, scale, matmul_gemm(shape, b_shape), prove)
        return FactoredResult.of(result, Factors(scale, self.scale))

    def _in_general(self, a: QTensor, start: Array, bias: Array, noise: Keyed | None) -> Result:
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
        scale = np.atleast_2d(scale)
        zero = np.atleast_2d(zero)
        gemm = matmul_gemm(a_shape, b_shape)
        is_one_b = len(b_shape) == 2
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
            right = (self.spec, as_right(self.b), self.zero[None] if is_one_b else stacked(self.zero))
            (isa, where) = self._analog
            self._loaded[key] = (
                Matrices(isa, *right, where) if self.spec.is_analog else self.backend.load_matrices(*right)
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

        def run(map_overflows: bool, *reads: Reads) -> Sums:
            keyed = (one._replace(keys=stacked(one.keys, True)) for one in reads)
            sums: Sums = loaded.multiply(
                stacked(left, True), stacked(zero), as_outputs(start), as_outputs(bias), map_overflows, *keyed
            )
            return sums.rearranged(unstacked)

        if self.spec.is_analog:
            return self._analog_result(run, full[:-1], scales, gemm, (a, start, bias, noise))
        terms = [np.expand_dims(x, added) for x in (start, bias)]
        return self._result(run, scales, gemm, lambda: proven_bits(self.spec, self.columns, zero, *terms))


class UnrolledConvolution(MatrixProduct):
    """Its matrices are a convolution's groups, which on an analog array have tiles of their own."""

    is_grouped = True
