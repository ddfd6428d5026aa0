"""Operators that sort, search, scatter and pool rows, in terms of indexing."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


@torch.library.custom_op("hwsim::top_indices", mutates_args=())
def _top_indices(x: Tensor, count: int, axis: int, largest: bool, by_topk: bool, in_order: bool) -> Tensor:
    """The float network breaks ties as the model does. Only the program follows hwsim's own rule."""
    if by_topk:
        return x.topk(count, axis, largest, in_order).indices.contiguous()
    return x.argsort(dim=axis, descending=largest, stable=True).contiguous()


@_top_indices.register_fake
def _(x: Tensor, count: int, axis: int, *settings: bool) -> Tensor:
    return x.new_empty([count if i == axis % x.ndim else n for i, n in enumerate(x.shape)], dtype=torch.int64)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    indices = _top_indices(x, k, dim, largest, True, sorted)
    return x.gather(dim, indices), indices


def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    indices = _top_indices(x, x.shape[dim], dim, descending, False, True)
    return x.gather(dim, indices), indices


def _running_maximum(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """A later place stands for the first, which changes no maximum. Of equal ones, torch gives the last."""
    rows, places = x.movedim(dim, -1), torch.arange(x.shape[dim])
    seen = torch.where(places <= places[:, None], places, 0)
    values = rows[..., seen].amax(-1)
    indices = torch.where(rows[..., seen] == values[..., None], seen, 0).amax(-1)
    return values.movedim(-1, dim), indices.movedim(-1, dim)


def _search_sorted(ends: Tensor, x: Tensor, *, right: bool = False, side: str | None = None, **options: Any) -> Any:
    if options.get("sorter") is not None:
        return NotImplemented
    is_before = (torch.le if right or side == "right" else torch.lt)(ends[..., None, :], x[..., None])
    return is_before.sum(-1).reshape(x.shape).to(torch.int32 if options.get("out_int32") else torch.int64)


def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, *, accumulate: bool = False) -> Tensor:
    others = [torch.arange(n).reshape(-1, *(1,) * (x.ndim - 1 - i)) for i, n in enumerate(index.shape)]
    places: list[Tensor | None] = [index if i == dim % x.ndim else other for i, other in enumerate(others)]
    if not isinstance(source, Tensor):
        return x.index_put(places, torch.full((), source, dtype=x.dtype), accumulate)
    return x.index_put(places, source[tuple(map(slice, index.shape))], accumulate)


def _embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """Modes 0, 1 and 2 are sum, mean and maximum. Ids that belong to no bag go to a spare one at each end."""
    rows, bags = functional.embedding(ids, table), offsets.shape[0]
    starts = torch.zeros(ids.shape[0] + 1, dtype=torch.int64).index_put([offsets], torch.full((), 1), True)
    owners = starts.cumsum(0)[:-1]
    if padding_idx is not None:
        owners = torch.where(ids == padding_idx % table.shape[0], 0, owners)
    counts = torch.zeros(bags + 1).index_put([owners], torch.full((), 1.0), True)[:, None]
    if mode == 2:
        is_member = owners[:, None] == torch.arange(bags + 1)[:, None, None]
        pooled = torch.where(counts > 0, torch.where(is_member, rows, -math.inf).amax(1), 0)
    else:
        rows = rows if weights is None else rows * weights[:, None]
        pooled = torch.zeros(bags + 1, table.shape[1], dtype=table.dtype).index_put([owners], rows, True)
        pooled = pooled / counts.clamp(min=1) if mode else pooled
    return pooled[1 : bags + 1 - include_last_offset], owners, owners, owners


def _fill_where(x: Tensor, indices: list[Tensor | None], value: Tensor, accumulate: bool = False) -> Any:
    """x[mask] = number."""
    mask = indices[0]
    if accumulate or len(indices) > 1 or mask is None or mask.dtype != torch.bool or value.ndim:
        return NotImplemented
    return torch.where(mask.reshape(*mask.shape, *(1,) * (x.ndim - mask.ndim)), value.to(x.dtype), x)


def _select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Any:
    return aten.slice_scatter(x, part.unsqueeze(dim), dim, index, index + 1 or None)


RULES: dict[Any, Callable[..., Any]] = {
    aten.topk.default: _topk,
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.cummax.default: _running_maximum,
    aten.searchsorted.Tensor: _search_sorted,
    aten.scatter.src: scatter,
    aten.scatter.value: scatter,
    aten.scatter_add.default: partial(scatter, accumulate=True),
    aten._unsafe_index_put.default: aten.index_put.default,
    aten.embedding_bag.default: _embedding_bag,
    aten.embedding_bag.padding_idx: _embedding_bag,
    aten.index_put.default: _fill_where,
    aten.select_scatter.default: _select_scatter,
}
