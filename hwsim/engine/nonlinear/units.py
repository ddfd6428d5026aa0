"""A programmed unit, on the kernels or on the reference."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.grid import Grid
from hwsim.engine.nonlinear import fast
from hwsim.engine.slow import on_grid
from hwsim.reference import nonlinear
from hwsim.reference.nonlinear import Activation, Norm, Softmax

Settings = Activation | Softmax | Norm


@dataclass(frozen=True)
class Unit:
    settings: Settings
    source: Grid
    target: Grid
    is_reference: bool = False

    def __call__(self, x: Array) -> tuple[Array, int]:
        """The target's integers, and how many were clipped. Softmax and norms work along the last axis."""
        if not x.size:
            return np.empty(x.shape, self.target.dtype), 0
        return self._by_reference(x) if self.is_reference else self._kernels(x)

    @cached_property
    def _kernels(self) -> fast.Run:
        if isinstance(self.settings, Activation):
            return fast.activation(self.settings, self.source, self.target)
        if isinstance(self.settings, Softmax):
            return fast.softmax(self.settings, self.source, self.target)
        return fast.norm(self.settings, self.source, self.target)

    def _by_reference(self, x: Array) -> tuple[Array, int]:
        unit, results = self.settings, []
        for row in (np.atleast_2d(x).reshape(-1, *x.shape[-1:] or (1,)) - np.int64(self.source.zero_point)).tolist():
            if isinstance(unit, Activation):
                results += [nonlinear.activate(unit, q) for q in row]
            else:
                results += nonlinear.softmax(unit, row) if isinstance(unit, Softmax) else nonlinear.normalize(unit, row)
        return on_grid(results, x.shape, self.target)
