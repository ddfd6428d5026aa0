"""A workload's weights as a sparse array stores them: the kept values, and their indices."""

from typing import NamedTuple, Self

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.sparse import SlotOrder, kept_slots
from hwsim.spec.sparsity import Pattern
from hwsim.verify.vectors.signals import Signal
from hwsim.verify.vectors.workload import Workload
from hwsim.verify.words import Word


class PackedWeights(NamedTuple):
    """Both are (g, entries, n). Entry e of a column belongs at k = e // kept · group + its index."""

    values: Signal
    indices: Signal
    pattern: Pattern

    @classmethod
    def of(cls, workload: Workload) -> Self | None:
        """None if the array holds them dense. Zero skipping has one group, and keeps what the fullest column needs."""
        spec, (g, _, k, n) = workload.spec, workload.sizes
        held = workload.sparse_weights
        if held is None or not (held.pattern or spec.sparsity.skips_weights):
            return None
        columns = workload.datapath.nonzero(workload.operand("weights"), "weights").swapaxes(1, 2).reshape(g * n, k)
        pattern = held.pattern or Pattern(max(int(columns.sum(1).max()), 1), k)
        groups = SlotOrder.of(spec.convolution, columns.shape).in_groups(columns, pattern.group, False)
        slots = np.nonzero(kept_slots(groups, pattern.kept).reshape(g * n, -1))[1]
        slots = slots.reshape(g, n, -1)[..., : pattern.depth(k)].swapaxes(1, 2)
        values = workload.tensors["weights"].holding(np.take_along_axis(with_plain_zeros(workload), slots, 1))
        index = Word(max((pattern.group - 1).bit_length(), 1), signed=False)
        return cls(values, Signal(slots % pattern.group, index), pattern)

    def rebuilt(self, workload: Workload) -> Array:
        """As (g, k, n). The workload gives the shape, and the code of a zero."""
        firsts = np.arange(self.values.stored.shape[1]) // self.pattern.kept * self.pattern.group
        dense = _zeros(workload).copy()
        np.put_along_axis(dense, firsts[:, None] + self.indices.stored.astype(np.int64), self.values.stored, 1)
        return dense


def with_plain_zeros(workload: Workload) -> Array:
    """Its weights, with +0 for −0 and for flushed subnormals: a weight that is not stored has no sign."""
    is_nonzero = workload.datapath.nonzero(workload.operand("weights"), "weights")
    return np.where(is_nonzero, workload.tensors["weights"].stored, _zeros(workload))


def _zeros(workload: Workload) -> Array:
    stored, weights = workload.tensors["weights"].stored, workload.operand("weights")
    zero = weights.spread(weights.zero_point) if "weight_zero_points" in workload.tensors else workload.zero("weights")
    return np.broadcast_to(np.asarray(zero).astype(stored.dtype), stored.shape)
