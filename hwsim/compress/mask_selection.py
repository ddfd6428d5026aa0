"""Choosing the weights that pruning keeps. They have torch's layout: (outputs, k), or (outputs, channels, ...)."""

from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array, as_numbers, locate
from hwsim.arith.modes import Choice
from hwsim.engine.sparse import SlotOrder
from hwsim.errors import FormatError, ModelError, SpecError
from hwsim.spec import Spec
from hwsim.spec.sections import Convolution
from hwsim.spec.sparsity import Pattern, has_zero

# Below any magnitude, so that it goes first.
GONE = -1.0
_IDLE = -2.0


class By(Choice):
    MAGNITUDE = "magnitude"
    GLOBAL = "global"
    CHANNEL = "channel"


class SparsityTarget(NamedTuple):
    """The sparsity that one layer should reach: a share of zeros, or a pattern along the array's `order`."""

    amount: float | Pattern
    by: By
    order: Convolution

    @classmethod
    def of(cls, sparsity: float | str | None, by: str, spec: Spec | None) -> "SparsityTarget":
        try:
            unit = By.parse(by)
        except FormatError as error:
            raise SpecError(f"pruning by: {error}") from None
        if spec is not None and not has_zero(spec.weights.number_format):
            raise SpecError(f"{spec.weights.format} has no zero, so it cannot hold a pruned weight")
        amount = _amount(spec.sparsity.pattern if sparsity is None and spec is not None else sparsity)
        if isinstance(amount, Pattern) and unit is not By.MAGNITUDE:
            raise SpecError(f"a {amount} pattern keeps the largest weights of each group, so it takes no by='{unit}'")
        return cls(amount, unit, Convolution() if spec is None else spec.convolution)


def _amount(sparsity: object) -> float | Pattern:
    if sparsity is None:
        raise SpecError("pruning needs a sparsity, such as 0.5 or '2:4', or a chip that has a sparsity.pattern")
    if isinstance(sparsity, str) and ":" in sparsity:
        return Pattern.parse(sparsity)
    try:
        share = float(sparsity) if isinstance(sparsity, str | Real) else np.nan
    except ValueError:
        share = np.nan
    if not 0 <= share < 1:
        raise SpecError(f"a sparsity is a share from 0 to below 1, or a pattern such as '2:4', not {sparsity!r}")
    return share


def weight_mask(
    weight: torch.Tensor | ArrayLike,
    sparsity: float | str | None = None,
    by: str = "magnitude",
    spec: Spec | None = None,
) -> torch.Tensor:
    """True where a weight is kept. The layer's `spec` gives the order along k, and a pattern if none is named."""
    tensor = weight if isinstance(weight, torch.Tensor) else torch.from_numpy(np.array(weight))
    (mask,) = chosen_masks([magnitudes(tensor)], [SparsityTarget.of(sparsity, by, spec)])
    return torch.from_numpy(mask).to(tensor.device)


def magnitudes(weight: torch.Tensor) -> Array:
    if weight.ndim < 2 or not weight.numel():
        raise ModelError(f"a weight to prune has two axes or more, none empty, not the shape {tuple(weight.shape)}")
    values = as_numbers(weight, "the weight")
    if (bad := ~np.isfinite(values)).any():
        raise ModelError(f"{locate(bad, values, 'weight')}, which has no magnitude to prune by")
    return np.asarray(np.abs(values))


def chosen_masks(scores: Sequence[Array], targets: Sequence[SparsityTarget], progress: float = 1.0) -> list[Array]:
    """Each layer's mask, with the share `progress` of its target's zeros. Global pruning ranks all together."""
    if targets[0].by is not By.GLOBAL:
        return [_of_layer(x, target, progress) for x, target in zip(scores, targets, strict=True)]
    share = targets[0].amount
    assert not isinstance(share, Pattern)
    together = _without_least(np.concatenate([x.ravel() for x in scores]), share * progress)
    parts = np.split(together, np.cumsum([x.size for x in scores])[:-1])
    return [part.reshape(x.shape) for part, x in zip(parts, scores, strict=True)]


def _of_layer(scores: Array, target: SparsityTarget, progress: float) -> Array:
    if isinstance(target.amount, Pattern):
        return _of_pattern(scores, target.amount, target.order, progress)
    return (_of_channels if target.by is By.CHANNEL else _without_least)(scores, target.amount * progress)


def _without_least(scores: Array, share: float) -> Array:
    """A mask without the lowest scores. Among equal scores, the first are pruned first."""
    flat, count = scores.ravel(), round(share * scores.size)
    if not count:
        return np.ones(scores.shape, bool)
    limit = np.partition(flat, count - 1)[count - 1]
    kept = flat >= limit
    kept[np.flatnonzero(flat == limit)[: count - np.count_nonzero(~kept)]] = False
    return np.asarray(kept.reshape(scores.shape))


def _of_channels(scores: Array, share: float) -> Array:
    """A mask without the channels of least L2 norm. A layer keeps at least one channel."""
    rows = np.maximum(scores.reshape(len(scores), -1), 0)
    kept = _without_least(np.square(rows, dtype=np.float64).sum(1), min(share, 1 - 1 / len(rows)))
    return np.repeat(kept, rows.shape[1]).reshape(scores.shape)


def _of_pattern(scores: Array, pattern: Pattern, convolution: Convolution, progress: float) -> Array:
    if scores.ndim > 4:
        raise ModelError(f"a weight of shape {scores.shape} has no order on the array, so it takes no N:M pattern")
    weights = scores[:, :, None] if scores.ndim == 3 else scores
    order = SlotOrder.of(convolution, weights.shape)
    groups = order.in_groups(weights, pattern.group, _IDLE)
    is_largest = np.zeros(groups.shape, bool)
    np.put_along_axis(is_largest, np.argsort(-groups, kind="stable")[..., : pattern.kept], True, -1)
    kept = order.restored(is_largest, weights.shape).reshape(scores.shape)
    if progress < 1:
        kept[~kept] = _without_least(scores[~kept], progress)
    return kept
