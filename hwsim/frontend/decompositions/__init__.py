"""Rewriting operators in terms of the few that programs have."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.export import ExportedProgram
from torch.nn import functional

from hwsim.errors import ModelError
from hwsim.frontend.decompositions import pools, selections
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


def _rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any) -> Any:
    return NotImplemented if training else functional.leaky_relu(x, (lower + upper) / 2)


def _fill(x: Tensor, value: float, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.full(x.shape, value, dtype=dtype or x.dtype)


def _fake_quantize_channels(x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int) -> Any:
    """Weights, which have their channels first, keep their codes."""
    if axis != 0 or zero_points.is_floating_point():
        return NotImplemented
    return fake_quantize_channels(x, scales, zero_points, 0, low, high)


_OWN: dict[Any, Callable[..., Any]] = {
    **pools.RULES,
    **selections.RULES,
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
    aten.signbit.default: lambda x: (x < 0) | (1 / x < 0),
    aten.rrelu.default: _rrelu,
    aten.rrelu_with_noise_functional.default: lambda x, noise, *settings: (
        NotImplemented if (y := _rrelu(x, *settings)) is NotImplemented else (y, noise)
    ),
    aten.prod.dim_int: lambda x, dim, keepdim=False, **_: math.prod(x.split(1, dim) if keepdim else x.unbind(dim)),
    aten.where.default: lambda mask: mask.nonzero().unbind(1),
    aten.full_like.default: _fill,
    aten.empty_like.default: lambda x, **options: _fill(x, 0, **options),
    aten.empty.memory_format: lambda size, dtype=None, **_: torch.full(size, 0.0, dtype=dtype),
    aten.copy.default: lambda x, source, non_blocking=False: source.to(x.dtype).expand(x.shape),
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


def decompose(program: ExportedProgram) -> ExportedProgram:
    """Rules apply to each other's results, so one pass does. It takes longer than the export itself."""
    for node in program.graph.nodes:
        if node.users and getattr(getattr(node.meta.get("val"), "dtype", None), "is_complex", False):
            where = f"{node.target} in {module_path(node) or 'the model'}"
            raise ModelError(f"{where} gives complex numbers; compute their real and imaginary parts apart")
    if _is_imported_in_known_operators(program):
        program.graph.eliminate_dead_code()
        return program
    # A rule may lay its result out in another order than torch's kernel, which a later view could not take.
    for node in program.graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default
    decomposed: ExportedProgram = program.run_decompositions(_torch_rules() | _OWN)
    return decomposed
