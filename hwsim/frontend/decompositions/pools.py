"""Pools in one and three dimensions, and those that give indices, in terms of 2-D pools and indexing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hwsim.frontend.decompositions.selections import scatter

aten = torch.ops.aten


def _window_maxima(x: Tensor, rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
    """Each window's maximum and its first place in the image. `rows` and `cols` have a line of taps for each window."""
    places = (rows[:, None, :, None] * x.shape[-1] + cols[None, :, None, :]).flatten(2).flatten(0, 1)
    windows, size = x.flatten(-2)[..., places], (len(rows), len(cols))
    indices = places[torch.arange(len(places)), windows.argmax(-1)]
    return torch.max_pool2d(windows, (1, places.shape[1])).squeeze(-1).unflatten(-1, size), indices.unflatten(-1, size)


def _max_pool_with_indices(
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    values, lines = aten.max_pool2d(x, size, stride, padding, dilation, ceil_mode), []
    for axis, i in ((-2, 0), (-1, -1)):
        starts = torch.arange(values.shape[axis])[:, None] * (stride or size)[i] - padding[i]
        taps, last = starts + torch.arange(size[i]) * dilation[i], x.shape[axis] - 1
        # A tap in the padding repeats the window's nearest real one.
        lines.append(taps.maximum(taps % dilation[i]).minimum(last - (last - taps) % dilation[i]))
    return values, _window_maxima(x, *lines)[1]


def _adaptive_max_pool(x: Tensor, size: list[int]) -> Any:
    pairs = list(zip(x.shape[-2:], size, strict=True))
    if not any(n % m for n, m in pairs):
        return _max_pool_with_indices(x, [n // m for n, m in pairs])
    lines = []
    for n, m in pairs:
        number = torch.arange(m)[:, None]
        lines.append((number * n // m + torch.arange(n // m + 2)).minimum(((number + 1) * n - 1) // m))
    return _window_maxima(x, *lines)


def _maxima_3d(x: Tensor, over_image: Callable[..., Any], over_depth: Callable[..., Any]) -> tuple[Tensor, Tensor]:
    """Pool each image, and then the depth, with the pixels of an image in one row."""
    values, places = (y.unflatten(0, x.shape[:-3]) for y in over_image(x.flatten(0, -4)))
    size = values.shape[-2:]
    values, taken = over_depth(values.flatten(-2))
    indices = places.flatten(-3).gather(-1, taken.flatten(-2)).reshape(taken.shape)
    indices = indices + taken // math.prod(size) * math.prod(x.shape[-2:])
    return values.unflatten(-1, size), indices.unflatten(-1, size)


def _three(given: Sequence[int]) -> list[int]:
    return list(given) * (3 // len(given))


def _max_pool_3d(
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    window = [_three(given) for given in (size, stride or size, padding, dilation)]
    in_image: list[Any] = [*(given[1:] for given in window), ceil_mode]
    in_depth: list[Any] = [*([given[0], one] for given, one in zip(window, (1, 1, 0, 1), strict=True)), ceil_mode]
    return _maxima_3d(
        x,
        lambda y: _max_pool_with_indices(y, *in_image),
        lambda y: _max_pool_with_indices(y, *in_depth),
    )


def _adaptive_max_pool_3d(x: Tensor, size: list[int]) -> tuple[Tensor, Tensor]:
    return _maxima_3d(
        x, lambda y: _adaptive_max_pool(y, size[1:]), lambda y: _adaptive_max_pool(y, [size[0], y.shape[-1]])
    )


def _windows_3d(x: Tensor, lines: Sequence[Tensor]) -> Tensor:
    """x with each window's elements along a new last axis. Each axis has a line of taps for each of its windows."""
    for axis, taps in enumerate(lines, x.ndim - 3):
        length = x.shape[axis]
        x = functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [0, 1])  # Taps outside read this zero.
        x = x.index_select(axis, torch.where((taps >= 0) & (taps < length), taps, length).flatten())
        x = x.unflatten(axis, taps.shape).movedim(axis + 1, -1)
    return x.flatten(-3)


def _uneven_average(x: Tensor, lines: Sequence[Tensor], counted: Sequence[Tensor]) -> Tensor:
    depth, height, width = (taps.sum(1) for taps in counted)
    windows = _windows_3d(x, lines)
    return windows.mean(-1) * (windows.shape[-1] / (depth[:, None, None] * height[:, None] * width))


def _average_pool_3d(
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    lines, counted = [], []
    for n, k, step, pad in zip(x.shape[-3:], *map(_three, (size, stride or size, padding)), strict=True):
        count = (n + 2 * pad - k + (step - 1) * ceil_mode) // step + 1
        count -= int(ceil_mode and bool((count - 1) * step >= n + pad))
        lines.append(taps := torch.arange(count)[:, None] * step - pad + torch.arange(k))
        counted.append(taps < n + pad if count_include_pad else (taps >= 0) & (taps < n))
    if divisor_override:
        return _windows_3d(x, lines).mean(-1) * (math.prod(_three(size)) / divisor_override)
    if ceil_mode or (any(padding) and not count_include_pad):
        return _uneven_average(x, lines, counted)
    return _windows_3d(x, lines).mean(-1)


def _adaptive_average_pool_3d(x: Tensor, size: list[int]) -> Tensor:
    pairs, lines = list(zip(x.shape[-3:], size, strict=True)), []
    if not any(n % m for n, m in pairs):
        return _average_pool_3d(x, [n // m for n, m in pairs])
    for n, m in pairs:
        number = torch.arange(m)[:, None]
        taps = number * n // m + torch.arange(n // m + 2)
        lines.append(torch.where(taps * m < (number + 1) * n, taps, -1))
    return _uneven_average(x, lines, [taps >= 0 for taps in lines])


def _max_unpool(x: Tensor, indices: Tensor, size: list[int], *_: Any) -> Any:
    blank = torch.zeros((*x.shape[: -len(size)], math.prod(size)), dtype=x.dtype)
    return scatter(blank, -1, indices.flatten(-len(size)), x.flatten(-len(size))).unflatten(-1, size)


RULES: dict[Any, Callable[..., Any]] = {
    aten.max_pool2d_with_indices.default: _max_pool_with_indices,
    aten.max_unpool2d.default: _max_unpool,
    aten.adaptive_max_pool2d.default: _adaptive_max_pool,
    aten.max_pool3d_with_indices.default: _max_pool_3d,
    aten.max_unpool3d.default: _max_unpool,
    aten.adaptive_max_pool3d.default: _adaptive_max_pool_3d,
    aten.avg_pool3d.default: _average_pool_3d,
    aten._adaptive_avg_pool3d.default: _adaptive_average_pool_3d,
    aten.max_pool1d.default: lambda x, size, stride=(), padding=(0,), dilation=(1,), ceil_mode=False: torch.max_pool2d(
        x.unsqueeze(-2), (1, *size), (1, *(stride or size)), (0, *padding), (1, *dilation), ceil_mode
    ).squeeze(-2),
}
