"""Vectors for the units beside the array: softmax, norms, activation functions, products and TFLite's operators."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.backend import backend_named
from hwsim.engine.nonlinear.units import Settings, Unit
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.rescaling import ScaledTerm
from hwsim.engine.tflite.operators import Operator
from hwsim.errors import OperandError
from hwsim.formats import QTensor
from hwsim.graph.elementwise import params_of
from hwsim.graph.trace import OpTrace, ProductScale
from hwsim.reference import tflite
from hwsim.spec.sections import Elementwise
from hwsim.verify.vectors.workload import run_of


class Origin(NamedTuple):
    """Where an operation's rows lie in its own tensor."""

    shape: tuple[int, ...]
    row_axes: tuple[int, ...]
    first_row: int = 0

    @property
    def _order(self) -> list[int]:
        return [*(axis for axis in range(len(self.shape)) if axis not in self.row_axes), *self.row_axes]

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.row_axes)

    def as_rows(self, x: Array) -> Array:
        return x.transpose(self._order).reshape(-1, self.row_length)

    def own_index(self, m: int, n: int) -> tuple[int, ...]:
        found = np.unravel_index((self.first_row + m) * self.row_length + n, [self.shape[i] for i in self._order])
        return tuple(int(found[i]) for i in np.argsort(self._order))


@dataclass(frozen=True, eq=False)
class Operation:
    """A programmed unit, and rows of codes for it: one operand, or two."""

    name: str
    settings: Settings | ProductScale | tflite.Settings
    sources: tuple[QuantParams, ...]
    target: QuantParams
    operands: tuple[Array, ...]
    outputs: Array | None = None
    origin: Origin | None = None
    samples: tuple[int, ...] = ()
    purpose: str = ""

    @classmethod
    def from_trace(cls, op: OpTrace) -> "Operation":
        unit = op.operator or op.unit
        settings = unit.settings if unit else op.product
        if settings is None or op.target is None:
            raise OperandError(
                f"{op.name} is no integer softmax, norm, activation function, product or TFLite operator"
            )
        if 0 in op.row_axes and len(op.samples) > 1:
            raise OperandError(f"the rows of {op.name} run along its first axis; take one sample at a time")
        if not math.prod(op.outputs.shape):
            raise OperandError(f"{op.name} is empty")
        origin, grids, rows = Origin(op.outputs.shape, op.row_axes), [], []
        operands = map(QuantParams.tensor, op.operator.sources, op.operator_inputs) if op.operator else op.operands
        for x in (*operands, op.outputs):
            assert isinstance(x, QTensor)
            grids.append(params_of(x))
            rows.append(origin.as_rows(x.stored))
        return cls(op.name, settings, tuple(grids[:-1]), op.target, tuple(rows[:-1]), rows[-1], origin, op.samples)

    def computed(self) -> tuple[Array, int]:
        """The outputs, from the integers alone, and how many of them are clipped."""
        if isinstance(self.settings, tflite.Settings):
            operands = (x.astype(grid.dtype) for x, grid in zip(self.operands, self.sources, strict=True))
            return Operator(self.settings, self.sources, self.target)(*operands)
        if not isinstance(self.settings, ProductScale):
            return Unit(self.settings, self.sources[0], self.target)(self.operands[0].astype(self.sources[0].dtype))
        x, y = (x.astype(np.int64) - grid.zero_point for x, grid in zip(self.operands, self.sources, strict=True))
        # The widest multiplier holds M / 2**s exactly, whatever width M was rounded to.
        unit = Elementwise(multiplier_bits=32, rounding=self.settings.rounding)
        term = ScaledTerm(0, math.ldexp(self.settings.multiplier, -self.settings.shift))
        return backend_named("vector").combiner(unit, [term], 0.0, self.target)(x * y)

    def part(self, rows: slice) -> "Operation":
        span = run_of(self.name, len(self.operands[0]), "rows", rows)
        return replace(
            self,
            operands=tuple(x[rows] for x in self.operands),
            outputs=None if self.outputs is None else self.outputs[rows],
            origin=self.origin and self.origin._replace(first_row=self.origin.first_row + span.start),
        )
