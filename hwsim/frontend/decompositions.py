"""Rewriting operators in terms of the few that programs have."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.export import ExportedProgram
from torch.nn import functional

from hwsim.errors import ModelError
from hwsim.frontend.network import module_path
from hwsim.frontend.operators import DEQUANTIZERS, KNOWN, QUANTIZERS, VIEWS, is_unmapped_product, kind
from hwsim.frontend.quantizers import fake_quantize_channels, on_grid

aten = torch.ops.aten


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p:
        return NotImplemented
    if enable_gqa:
        share = query.shape[-3] // key.shape[-3]
        key, value = (x.unsqueeze(-3).expand(*x.shape[:-2], share, -1, -1).flatten(-4, -3) for x in (key, value))
    scores = query @ key.transpose(-2, -1) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        attn_mask = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
    if attn_mask is not None:
        scores = torch.where(attn_mask, scores, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return aten._safe_softmax(scores, -1) @ value


def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    factor = (1 if weight is None else weight) / torch.sqrt(variance + eps)
    offset = (0 if bias is None else bias) - mean * factor
    channels = (-1, *(1,) * (x.ndim - 2))
    return x * factor.reshape(channels) + offset.reshape(channels), mean[:0], mean[:0]


def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    rows = x.reshape(x.shape[0], groups, -1)
    out = torch.layer_norm(rows, rows.shape[-1:], eps=eps).reshape(x.shape)
    channels = (-1, *(1,) * (x.ndim - 2))
    out = out if weight is None else out * weight.reshape(channels)
    return out if bias is None else out + bias.reshape(channels)


def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> Tensor:
    """Zeros go between the pixels, and the filters are turned around."""
    axes, amounts = range(2 - weight.ndim, 0), list[int]()
    strides, paddings, extras, dilations = (
        list(given) * (len(axes) // len(given)) for given in (stride, padding, output_padding, dilation)
    )
    for axis in axes:
        if strides[axis] > 1:
            spread = functional.pad(x.unsqueeze(axis), [0, 0] * (-1 - axis) + [0, strides[axis] - 1])
            x = spread.flatten(axis - 1, axis)
        border = (weight.shape[axis] - 1) * dilations[axis] - paddings[axis]
        amounts = [border, border + extras[axis] + 1 - strides[axis], *amounts]
    filters = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(axes))
    convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[len(axes) - 1]
    return convolve(functional.pad(x, amounts), filters, bias, dilation=dilations, groups=groups)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    stride, padding, dilation, is_transposed, output_padding, groups = settings
    if not is_transposed:
        return NotImplemented
    return _transposed_convolution(x, weight, bias, stride, padding, output_padding, groups, dilation)


def _add_product(start: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = a @ b if alpha == 1 else a @ b * alpha
    return product if beta == 0 else product + (start if beta == 1 else start * beta)


def _split(x: Tensor, sizes: list[int], dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


def _variance(
    x: Tensor, dim: list[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    deviation = x - x.mean(dim, keepdim=True)
    squares = (deviation * deviation).sum(dim, keepdim=keepdim)
    return squares / (x.numel() // squares.numel() - (1 if correction is None else correction))


def _vector_norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if order == math.inf:
        return x.abs().amax(dim or (), keepdim)
    return (x.abs() ** order).sum(dim, keepdim) ** (1 / order) if order > 0 else NotImplemented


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


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, *, accumulate: bool = False) -> Tensor:
    others = [torch.arange(n).reshape(-1, *(1,) * (x.ndim - 1 - i)) for i, n in enumerate(index.shape)]
    places = [index if i == dim % x.ndim else other for i, other in enumerate(others)]
    if not isinstance(source, Tensor):
        return x.index_put(places, torch.full((), source, dtype=x.dtype), accumulate)
    return x.index_put(places, source[tuple(map(slice, index.shape))], accumulate)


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
    values, lines = torch.max_pool2d(x, size, stride, padding, dilation, ceil_mode), []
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
    in_depth = [[given[0], neutral] for given, neutral in zip(window, (1, 1, 0, 1), strict=True)]
    return _maxima_3d(
        x,
        lambda y: _max_pool_with_indices(y, *(given[1:] for given in window), ceil_mode),
        lambda y: _max_pool_with_indices(y, *in_depth, ceil_mode),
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


def _max_unpool(x: Tensor, indices: Tensor, size: list[int]) -> Tensor:
    blank = torch.zeros((*x.shape[: -len(size)], math.prod(size)), dtype=x.dtype)
    return _scatter(blank, -1, indices.flatten(-len(size)), x.flatten(-len(size))).unflatten(-1, size)


def _rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any) -> Any:
    return NotImplemented if training else functional.leaky_relu(x, (lower + upper) / 2)


def _fill(x: Tensor, value: float, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.full(x.shape, value, dtype=dtype or x.dtype)


def _fill_where(x: Tensor, indices: list[Tensor | None], value: Tensor, accumulate: bool = False) -> Any:
    """x[mask] = number."""
    mask = indices[0]
    if accumulate or len(indices) > 1 or mask is None or mask.dtype != torch.bool or value.ndim:
        return NotImplemented
    return torch.where(mask.reshape(*mask.shape, *(1,) * (x.ndim - mask.ndim)), value.to(x.dtype), x)


def _select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Any:
    return aten.slice_scatter(x, part.unsqueeze(dim), dim, index, index + 1 or None)


def _fake_quantize_channels(x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int) -> Any:
    """Weights, which have their channels first, keep their codes."""
    if axis != 0 or zero_points.is_floating_point():
        return NotImplemented
    return fake_quantize_channels(x, scales, zero_points, 0, low, high)


_OWN: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten.group_norm.default: _group_norm,
    aten.conv_transpose1d.default: _transposed_convolution,
    aten.conv_transpose2d.input: _transposed_convolution,
    aten.conv_transpose3d.input: _transposed_convolution,
    aten.convolution.default: _convolution,
    aten.addmm.default: _add_product,
    aten.baddbmm.default: _add_product,
    aten.addmv.default: _add_product,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: lambda x, dim=0: [x.select(dim, i) for i in range(x.shape[dim])],
    aten.t.default: lambda x: x.transpose(0, -1),
    aten.var.correction: _variance,
    aten.var_mean.correction: lambda x, dim=None, **k: (_variance(x, dim, **k), x.mean(dim, k.get("keepdim", False))),
    aten.linalg_vector_norm.default: _vector_norm,
    aten.max.default: lambda x: x.amax(),
    aten.min.default: lambda x: x.amin(),
    aten.max.dim: lambda x, dim, keepdim=False: (x.amax(dim, keepdim), x.argmax(dim, keepdim)),
    aten.min.dim: lambda x, dim, keepdim=False: (x.amin(dim, keepdim), x.argmin(dim, keepdim)),
    aten.topk.default: _topk,
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.cummax.default: _running_maximum,
    aten.signbit.default: lambda x: (x < 0) | (1 / x < 0),
    aten.searchsorted.Tensor: _search_sorted,
    aten.scatter.src: _scatter,
    aten.scatter.value: _scatter,
    aten.scatter_add.default: partial(_scatter, accumulate=True),
    aten._unsafe_index_put.default: aten.index_put.default,
    aten.rrelu.default: _rrelu,
    aten.rrelu_with_noise_functional.default: lambda x, noise, *settings: (
        NotImplemented if (y := _rrelu(x, *settings)) is NotImplemented else (y, noise)
    ),
    aten.max_pool2d_with_indices.default: _max_pool_with_indices,
    aten.max_unpool2d.default: _max_unpool,
    aten.adaptive_max_pool2d.default: _adaptive_max_pool,
    aten.max_pool3d_with_indices.default: _max_pool_3d,
    aten.max_unpool3d.default: lambda x, indices, size, *_: _max_unpool(x, indices, size),
    aten.adaptive_max_pool3d.default: _adaptive_max_pool_3d,
    aten.avg_pool3d.default: _average_pool_3d,
    aten._adaptive_avg_pool3d.default: _adaptive_average_pool_3d,
    aten.embedding_bag.default: _embedding_bag,
    aten.embedding_bag.padding_idx: _embedding_bag,
    aten.prod.dim_int: lambda x, dim, keepdim=False, **_: math.prod(x.split(1, dim) if keepdim else x.unbind(dim)),
    aten.max_pool1d.default: lambda x, size, stride=(), padding=(0,), dilation=(1,), ceil_mode=False: torch.max_pool2d(
        x.unsqueeze(-2), (1, *size), (1, *(stride or size)), (0, *padding), (1, *dilation), ceil_mode
    ).squeeze(-2),
    aten.where.default: lambda mask: mask.nonzero().unbind(1),
    aten.full_like.default: _fill,
    aten.empty_like.default: lambda x, **options: _fill(x, 0, **options),
    aten.empty.memory_format: lambda size, dtype=None, **_: torch.full(size, 0.0, dtype=dtype),
    aten.copy.default: lambda x, source, non_blocking=False: source.to(x.dtype).expand(x.shape),
    aten.index_put.default: _fill_where,
    aten.select_scatter.default: _select_scatter,
    aten.fake_quantize_per_tensor_affine.default: partial(on_grid, by_reciprocal=True),
    aten.fake_quantize_per_channel_affine.default: _fake_quantize_channels,
    aten.expm1.default: lambda x: x.exp() - 1,
    aten.log1p.default: lambda x: (x + 1).log(),
}


@cache
def _torch_rules() -> dict[Any, Callable[..., Any]]:
    """torch's rules for the operators that programs lack. Its full table would take attention and norms apart."""

    def is_wanted(op: Any) -> bool:
        if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or op._schema.is_mutable:
            return False
        return op.overloadpacket.__name__ not in KNOWN | VIEWS and not is_unmapped_product(op)

    rules = decomposition_table | torch.export.default_decompositions().materialize()
    return {op: rule for op, rule in rules.items() if is_wanted(op)}


def _is_imported_in_known_operators(program: ExportedProgram) -> bool:
    """An importer's graph often has nothing to rewrite."""
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    known = KNOWN | QUANTIZERS | DEQUANTIZERS
    is_imported = any(node.target is torch.ops.hwsim.dequantize_per_tensor.default for node in calls)
    return is_imported and all(kind(node) in known and node.target not in _OWN for node in calls)


def decompose(program: ExportedProgram, more_rules: Mapping[Any, Callable[..., Any]] | None = None) -> ExportedProgram:
    """Rules apply to each other's results, so one pass does. It takes longer than the export itself."""
    for node in program.graph.nodes:
        if node.users and getattr(getattr(node.meta.get("val"), "dtype", None), "is_complex", False):
            where = f"{node.target} in {module_path(node) or 'the model'}"
            raise ModelError(f"{where} gives complex numbers; compute their real and imaginary parts apart")
    if _is_imported_in_known_operators(program) and not more_rules:
        program.graph.eliminate_dead_code()
        return program
    # A rule may lay its result out in another order than torch's kernel, which a later view could not take.
    for node in program.graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default
    return program.run_decompositions({**_torch_rules(), **_OWN, **(more_rules or {})})
