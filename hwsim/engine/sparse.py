"""What an array with N:M support or zero skipping leaves out. It changes the counts, and never the bits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths import datapath_of
from hwsim.datapaths.gather import Window, convolution_slots, convolution_taps
from hwsim.datapaths.timing import Gemm, Savings, Sizes
from hwsim.formats import QTensor
from hwsim.spec import Spec
from hwsim.spec.sections import Convolution
from hwsim.spec.sparsity import Pattern

_EXACT_IN_FLOAT32 = 1 << 24


class SlotOrder(NamedTuple):
    """The map between weights, as (outputs, k) or OIHW, and each output's slots in the array's order."""

    at: tuple[Array | slice, ...]
    slots: Array | slice
    depth: int

    @classmethod
    def of(cls, order: Convolution, shape: tuple[int, ...]) -> "SlotOrder":
        if len(shape) == 2:
            return cls((slice(None), slice(None)), slice(None), shape[1])
        taps = convolution_taps(order, *shape[1:])
        return cls((slice(None), *taps[:3]), taps.slot, convolution_slots(order, *shape[1:]))

    def in_groups(self, weights: Array, group: int, idle: float) -> Array:
        """Lay weights out as (outputs, groups, group). `idle` fills the slots without one, and a short last group."""
        filled = np.full((len(weights), -(-self.depth // group) * group), idle, weights.dtype)
        filled[:, : self.depth][:, self.slots] = weights[self.at]
        return filled.reshape(len(weights), filled.shape[1] // group, group)

    def restored(self, groups: Array, shape: tuple[int, ...]) -> Array:
        weights = np.empty(shape, groups.dtype)
        weights[self.at] = groups.reshape(len(groups), math.prod(groups.shape[1:]))[:, : self.depth][:, self.slots]
        return weights


def kept_slots(is_nonzero: Array, kept: int) -> Array:
    """Mark the slots that each group on the last axis keeps. A group with too few weights keeps its first zeros too."""
    spare = kept - is_nonzero.sum(-1, keepdims=True)
    return np.asarray(is_nonzero | (np.cumsum(~is_nonzero, -1, np.int32) <= spare))


class SparseWeights:
    """A right operand as the array holds it. A pattern needs weights that are fixed, and so were packed beforehand."""

    def __init__(
        self, spec: Spec, b: QTensor, window: Window | None = None, groups: int = 1, is_fixed: bool = True
    ) -> None:
        self.spec, self.datapath, self.window, self.groups = spec, datapath_of(spec), window, groups
        self.pattern: Pattern | None = None
        self.misfit: str | None = None
        is_nonzero = self.datapath.nonzero(b, "weights")
        if window is None:
            is_nonzero = is_nonzero[None] if b.ndim == 1 else is_nonzero.swapaxes(-1, -2)
        # As (..., n, k), or OIHW.
        self._kept = is_nonzero if spec.sparsity.skips_weights else np.broadcast_to(True, is_nonzero.shape)
        if is_fixed and (pattern := spec.sparsity.n_of_m):
            self._pack(is_nonzero, pattern)
            if self.misfit and self.datapath.folds_zero_points and b.zero_point.any():
                self.misfit = "the weights' zero points are folded, so the multipliers do not see their zeros"

    def _pack(self, is_nonzero: Array, pattern: Pattern) -> None:
        shape = is_nonzero.shape
        by_output = is_nonzero if self.window else is_nonzero.reshape(math.prod(shape[:-1]), shape[-1])
        order = SlotOrder.of(self.spec.convolution, by_output.shape)
        groups = order.in_groups(by_output, pattern.group, False)
        if crowded := np.count_nonzero(groups.sum(-1) > pattern.kept):
            self.misfit = (
                f"{crowded:,} of {math.prod(groups.shape[:2]):,} groups of {pattern.group} weights "
                f"have more than {pattern.kept} that are not zero"
            )
            return
        self.pattern = pattern
        self._kept = self._kept & order.restored(kept_slots(groups, pattern.kept), by_output.shape).reshape(shape)

    def savings(self, gemm: Gemm, a: QTensor | None = None) -> Savings:
        """Without the left operand, none of the inputs counts as zero."""
        return self._saved(gemm, self._depths(gemm, a))

    def savings_by_sample(self, gemm: Gemm, share: Gemm, a: QTensor) -> Sequence[Savings]:
        """The savings of each `share` of a batch, as if it ran alone."""
        depths = np.broadcast_to(self._depths(gemm, a), gemm[:3])
        axis = 0 if share.count != gemm.count else 1
        return [self._saved(share, part) for part in np.split(depths, gemm[axis] // max(share[axis], 1) or 1, axis)]

    def _saved(self, gemm: Gemm, depths: Array) -> Savings:
        if not gemm.macs:
            return Savings(0, 0, self.misfit)
        spec, depths = self.spec, np.broadcast_to(depths, gemm[:3])
        if spec.sparsity.skip is not None:
            cycles = self.datapath.tiling(Sizes(gemm.count, gemm.m, gemm.slots, gemm.n)).cycles_at(depths)
        else:
            cycles = self.datapath.cycles(gemm._replace(slots=self.pattern.depth(gemm.slots)) if self.pattern else gemm)
        return Savings(gemm.macs - int(depths.sum()), (self.datapath.cycles(gemm) or 0) - (cycles or 0), self.misfit)

    def _depths(self, gemm: Gemm, a: QTensor | None) -> Array:
        """How many products each output still takes. It broadcasts to (count, m, n)."""
        if not gemm.macs:
            return np.zeros((1, 1, 1), np.int64)
        # An infinity matters wherever it meets a skipped weight, so inputs that can hold one are always looked at.
        is_looked_at = self.spec.sparsity.skips_inputs or "nans" in self.datapath.counters
        left = self.datapath.nonzero(a, "inputs") if a is not None and is_looked_at else None
        left = left if self.spec.sparsity.skips_inputs else None
        dtype = np.float32 if gemm.k <= _EXACT_IN_FLOAT32 else np.float64
        if self.window is not None:
            if left is None or a is None:
                return np.asarray(self._kept.sum((1, 2, 3)).reshape(self.groups, 1, -1))
            return self._of_windows(left, a.spread(a.zero_point), self.window, dtype).astype(np.int64)
        if left is not None:
            depths = np.atleast_2d(left).astype(dtype) @ self._kept.swapaxes(-1, -2).astype(dtype)
            return np.asarray(depths.reshape(gemm[:3]), np.int64)
        depths = self._kept.sum(-1)
        if a is not None and depths.ndim > 1:
            depths = np.broadcast_to(depths, (*np.broadcast_shapes(a.shape[:-2], depths.shape[:-1]), gemm.n))
        depths = depths.reshape(-1, 1, gemm.n)
        return np.asarray(np.tile(depths, (gemm.count // len(depths), 1, 1)))

    def _of_windows(self, images: Array, zero_points: Array, window: Window, dtype: type) -> Array:
        # Padding is the zero point's code.
        views = window.views(images, zero_points != 0 if self.datapath.folds_zero_points else 0, dtype)
        channels = images.shape[1]
        filters: Array = self._kept.reshape(self.groups, -1, *self._kept.shape[1:]).astype(dtype)

        def of_tap(row: int, col: int) -> Array:
            pixels = views[..., row, col].transpose(1, 0, 2, 3).reshape(self.groups, channels // self.groups, -1)
            return np.asarray(pixels.swapaxes(1, 2) @ np.ascontiguousarray(filters[..., row, col]).swapaxes(1, 2))

        return np.asarray(sum(of_tap(*tap) for tap in np.ndindex(window.size)))
