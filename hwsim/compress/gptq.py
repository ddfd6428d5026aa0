"""GPTQ (Frantar et al., 2023): weights are rounded one input at a time, and those still to come make up the error."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from hwsim.arith.arrays import Array
from hwsim.compress.job import Job, Method
from hwsim.compress.slots import WeightSlot
from hwsim.errors import DataError, SpecError
from hwsim.formats import IntegerFormat, QTensor
from hwsim.formats.spans import element_of
from hwsim.frontend.operators import arguments, kind

_BLOCK = 128
# Layers whose Hessians have this many numbers together share one pass over the data.
_NUMBERS_A_PASS = 1 << 26
_Source = tuple[Node, ...]


@dataclass
class Gptq(Method):
    name = "gptq"
    damp: float = 0.01
    """This share of the Hessian's mean diagonal is added to its diagonal."""
    by_importance: bool = True
    """The inputs with the most energy go first."""

    def __post_init__(self) -> None:
        if not 0 < self.damp <= 1:
            raise SpecError(f"gptq: damp must be above 0 and at most 1, not {self.damp}")

    def __call__(self, job: Job) -> None:
        batches, slots = job.batches(self.name), list(job.slots_to_round(self.name).weights.values())
        with job.progress("GPTQ", len(slots)) as advance:
            for group in _passes(slots):
                hessians = _hessians(job, group, batches)
                for slot in group:
                    if not hessians[_source(slot)].isfinite().all():
                        raise DataError(f"gptq: {slot.name} meets NaN or infinity on the calibration data")
                    job.choose(slot, self._rounded(slot, hessians[_source(slot)]))
                    advance(1)

    def _rounded(self, slot: WeightSlot, hessians: Tensor) -> QTensor:
        start, (groups, depth, _) = slot.start, hessians.shape
        energies = hessians.diagonal(dim1=1, dim2=2).mean(0)
        order = energies.argsort(descending=True, stable=True) if self.by_importance else torch.arange(depth)
        damping = torch.eye(depth, dtype=hessians.dtype) * (self.damp * float(energies.mean()) or 1)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky((hessians[:, order][:, :, order] + damping).double()))
        upper = torch.linalg.cholesky(inverse, upper=True).float()

        def by_input(x: Array) -> Array:
            """Lay x out as (group, input, output)."""
            whole = np.broadcast_to(x, start.shape).reshape(groups, -1, depth)
            return np.ascontiguousarray(whole[:, :, order.numpy()].swapaxes(1, 2), np.float32)

        weights = by_input(slot.weights)
        scales, zeros = by_input(start.spread(start.scale)), by_input(start.spread(start.zero_point))
        is_kept, remaining = weights != 0, torch.from_numpy(weights)  # Pruned weights stay pruned.
        for first in range(0, depth, _BLOCK):
            end = min(first + _BLOCK, depth)
            errors = torch.zeros_like(remaining[:, first:end])
            for k in range(first, end):
                remaining[:, k] -= (upper[:, None, first:k, k] @ errors[:, : k - first])[:, 0]
                nearest = torch.from_numpy(_nearest(slot, weights[:, k] * is_kept[:, k], scales[:, k], zeros[:, k]))
                errors[:, k - first] = (remaining[:, k] - nearest) / upper[:, k, k, None]
                remaining[:, k] = nearest
            remaining[:, end:] -= upper[:, first:end, end:].mT @ errors
        return slot.nearest(weights.swapaxes(1, 2)[:, :, order.argsort().numpy()].reshape(start.shape), start.scale)


def _nearest(slot: WeightSlot, x: Array, scales: Array, zeros: Array) -> Array:
    fmt, quotients = element_of(slot.format), x / np.where(scales == 0, 1, scales)
    if isinstance(fmt, IntegerFormat):
        values = np.clip(np.rint(quotients / fmt.step), fmt.low - zeros, fmt.high - zeros) * fmt.step
    else:
        values = fmt.decode(fmt.encode(quotients))
    return np.asarray(values * scales, np.float32)


def _source(slot: WeightSlot) -> _Source:
    """Linear layers that read the same tensors have one Hessian."""
    return tuple(use.node.all_input_nodes[0] if kind(use.node) == "linear" else use.node for use in slot.uses)


def _passes(slots: list[WeightSlot]) -> Iterator[list[WeightSlot]]:
    group: list[WeightSlot] = []
    sizes: dict[_Source, int] = {}
    for slot in slots:
        if _source(slot) not in sizes and sum(sizes.values()) > _NUMBERS_A_PASS:
            yield group
            group, sizes = [], {}
        sizes[_source(slot)] = arguments(slot.node).get("groups", 1) * slot.weights[0].size ** 2
        group.append(slot)
    yield group


def _hessians(job: Job, slots: list[WeightSlot], batches: list[list[Array]]) -> dict[_Source, Tensor]:
    """Σ x·xᵀ over each group's inputs in all uses, as the layers that are already rounded give them."""
    network, readers, sums = job.network, {_source(slot): slot for slot in slots}, dict[_Source, Any]()
    chosen = {
        layer.all_input_nodes[1]: codes
        for layer, codes in network.chosen_weights.items()
        if all(network.chosen_weights.get(user) is codes for user in layer.all_input_nodes[1].users)
    }
    rounded = {weights: torch.from_numpy(codes.dequantize(np.float32)) for weights, codes in chosen.items()}

    def watch(node: Node, value: Any) -> None:
        for source, slot in readers.items():
            for vectors in (_vectors(use, value) for use in slot.uses if node is use.node.args[0]):
                sums[source] = sums.get(source, 0) + vectors.mT @ vectors

    for batch in batches:
        replace(network, constants=network.constants | rounded).run(batch, watch)
    return sums


def _vectors(slot: WeightSlot, x: Tensor) -> Tensor:
    """The input vectors that meet the weights, as (group, vector, input)."""
    depth, size = slot.weights[0].size, slot.weights.shape[2:]
    if not size:
        return x.reshape(1, -1, depth)
    given = arguments(slot.node)
    stride, dilation = (np.broadcast_to(given[key] or 1, len(size)).tolist() for key in ("stride", "dilation"))
    spans = [(n - 1) * d for n, d in zip(size, dilation, strict=True)]
    if isinstance(given["padding"], str):
        totals = [span * (given["padding"] == "same") for span in spans]
    else:
        totals = (2 * np.broadcast_to(given["padding"] or 0, len(size))).tolist()
    padding = [n for total in totals[::-1] for n in (total // 2, total - total // 2)]
    x = functional.pad(x.reshape(-1, *x.shape[-1 - len(size) :]), padding)
    for axis, (span, step, gap) in enumerate(zip(spans, stride, dilation, strict=True), 2):
        x = x.unfold(axis, span + 1, step)[..., ::gap]
    return x.movedim(1, 1 + len(size)).reshape(-1, given["groups"], depth).transpose(0, 1)
