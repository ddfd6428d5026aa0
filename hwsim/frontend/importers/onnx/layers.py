"""Convolutions, matrix products, pools and norms."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hwsim.errors import ModelError
from hwsim.frontend.importers.interpreter import pad_from_itself, pad_with
from hwsim.frontend.importers.onnx.nodes import OnnxNode, operator

WINDOW = "auto_pad dilations kernel_shape pads strides"
_SAME = ("SAME_UPPER", "SAME_LOWER")


class _Window(NamedTuple):
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, node: OnnxNode, x: Tensor, kernel: Any) -> "_Window":
        rank = len(kernel)
        if rank not in (1, 2, 3) or x.ndim != rank + 2:
            raise ModelError(f"it has a {rank}-D window on a {x.ndim}-D input; windows have one to three dimensions")
        strides, dilations = node.get("strides", [1] * rank), node.get("dilations", [1] * rank)
        pads, mode = node.get("pads", [0] * 2 * rank), node.choice("auto_pad", "NOTSET", "VALID", *_SAME)
        window = cls(list(kernel), strides, dilations, pads[:rank], pads[rank:])
        if mode not in _SAME or node.step.op == "ConvTranspose":
            return window
        axes = zip(x.shape[2:], window.spans, strides, strict=True)
        totals = [max(span - 1 - int((length - 1) % stride), 0) for length, span, stride in axes]
        return window.padded_by(totals, mode)

    def padded_by(self, totals: list[int], mode: str) -> "_Window":
        """An odd pixel goes after the image under SAME_UPPER, and else before it."""
        less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
        before, after = (less, more) if mode == _SAME[0] else (more, less)
        return self._replace(before=before, after=after)

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * dilation + 1 for n, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def suits_a_torch_pool(self) -> bool:
        return self.before == self.after and all(2 * n <= k for n, k in zip(self.before, self.kernel, strict=True))

    def rounded_up(self, size: Sequence[int]) -> "_Window":
        """The window with ceil_mode's padding: a last window may overhang, if it begins before the far padding."""
        after, axes = [], zip(size, self.spans, self.strides, self.before, self.after, strict=True)
        for length, span, stride, first, last in axes:
            room = int(length) + first + last - span
            overhang = -room % stride
            after.append(last + overhang if room + overhang < length + first else last)
        return self._replace(after=after)

    def at_least_2d(self) -> "_Window":
        added = 2 - len(self.kernel)
        return _Window(*([neutral] * added + part for neutral, part in zip((1, 1, 1, 0, 0), self, strict=True)))


@operator("Conv", f"{WINDOW} group")
def convolution(node: OnnxNode) -> Tensor:
    x, weights = node.tensor(), node.tensor(1)
    window = _Window.of(node, x, weights.shape[2:])
    padding = window.before
    if window.before != window.after:
        x, padding = pad_with(x, window.before, window.after), [0] * len(padding)
    run = (torch.conv1d, torch.conv2d, torch.conv3d)[x.ndim - 3]
    return run(x, weights, node.optional(2), window.strides, padding, window.dilations, node.get("group", 1))


@operator("ConvTranspose", f"{WINDOW} group output_padding output_shape")
def _transposed_convolution(node: OnnxNode) -> Tensor:
    x, weights = node.tensor(), node.tensor(1)
    window = _Window.of(node, x, weights.shape[2:])
    extra, lengths = node.get("output_padding", [0] * (x.ndim - 2)), node.get("output_shape")
    if lengths or node.get("auto_pad") in _SAME:
        # The padding is what must be cropped to reach those lengths, which are the input's times the stride by default.
        axes = list(zip(x.shape[2:], window.strides, window.spans, extra, strict=True))
        totals = [span + more - stride for _, stride, span, more in axes]
        if lengths:
            totals = [
                total + n * stride - new
                for total, (n, stride, *_), new in zip(totals, axes, lengths[2 - x.ndim :], strict=True)
            ]
        extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
        window = window.padded_by([max(total, 0) for total in totals], node.get("auto_pad"))
    shared = list(map(min, window.before, window.after))
    run = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)[x.ndim - 3]
    y = run(x, weights, node.optional(2), window.strides, shared, extra, node.get("group", 1), window.dilations)
    for axis, (first, last, done) in enumerate(zip(window.before, window.after, shared, strict=True), 2):
        if first != last:
            y = y.narrow(axis, first - done, y.shape[axis] - abs(first - last))
    return y


operator("MatMul")(lambda node: node.tensor() @ node.tensor(1))
operator("Einsum", "equation")(lambda node: torch.einsum(node["equation"], *node.tensors()))


@operator("Gemm", "alpha beta broadcast transA transB")
def gemm(node: OnnxNode) -> Tensor:
    a, b, c = node.tensor(), node.tensor(1), node.optional(2)
    a, b = a.transpose(0, 1) if node.get("transA") else a, b if node.get("transB") else b.transpose(0, 1)
    alpha, beta = node.get("alpha", 1), node.get("beta", 1)
    if alpha == beta == 1 and (c is None or c.shape == b.shape[:1]):
        return functional.linear(a, b, c)
    product = functional.linear(a, b) if alpha == 1 else functional.linear(a, b) * alpha
    return product if c is None else product + (c if beta == 1 else c * beta)


@operator("Attention", "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision")
def _attention(node: OnnxNode) -> Tensor:
    node.choice("softcap", 0)
    if any(map(node.has, range(4, len(node.values)))):
        raise ModelError("its inputs for a key-value cache are not supported")
    query, key, value = (node.tensor(index) for index in range(3))
    if is_flat := query.ndim == 3:
        query = query.unflatten(-1, (node["q_num_heads"], -1)).transpose(1, 2)
        key, value = (x.unflatten(-1, (node["kv_num_heads"], -1)).transpose(1, 2) for x in (key, value))
    mask, is_causal = node.optional(3), bool(node.get("is_causal"))
    if mask is not None and is_causal:
        raise ModelError("is_causal is not supported together with a mask")
    y = functional.scaled_dot_product_attention(
        query, key, value, mask, 0, is_causal, scale=node.get("scale"), enable_gqa=bool(query.shape[1] != key.shape[1])
    )
    return y.transpose(1, 2).flatten(2) if is_flat else y


def _pooled(node: OnnxNode) -> tuple[Tensor, _Window, bool]:
    """The input and the window in two or three dimensions, and whether lengths are rounded up."""
    x = node.tensor()
    window = _Window.of(node, x, node["kernel_shape"]).at_least_2d()
    return x if x.ndim > 3 else x.unsqueeze(2), window, bool(node.get("ceil_mode"))


@operator("MaxPool", f"{WINDOW} ceil_mode storage_order", keeps_codes=True)
def _max_pool(node: OnnxNode) -> Tensor:
    x, window, rounds_up = _pooled(node)
    padding = window.before
    if not window.suits_a_torch_pool:
        reach = window.rounded_up(x.shape[2:]) if rounds_up else window
        if max(window.dilations) > 1:
            raise ModelError("dilations are not supported together with uneven or wide pads")
        # A window that reaches into the padding holds the edge too, so copies of that change no maximum.
        x, padding, rounds_up = pad_from_itself(x, reach.before, reach.after, "edge"), [0] * len(padding), False
    pool = torch.max_pool2d if x.ndim == 4 else torch.max_pool3d
    y = pool(x, window.kernel, window.strides, padding, window.dilations, rounds_up)
    return y if len(node["kernel_shape"]) > 1 else y.squeeze(2)


@operator("AveragePool", f"{WINDOW} ceil_mode count_include_pad")
def average_pool(node: OnnxNode) -> Tensor:
    x, window, rounds_up = _pooled(node)
    node.choice("dilations", [1] * len(node["kernel_shape"]))
    counts_padding = bool(node.get("count_include_pad"))
    # ONNX Runtime's QLinearAveragePool also counts what overhangs the padding.
    counts_all = counts_padding and (not rounds_up or "QLinear" in node.step.op)
    pool = functional.avg_pool2d if x.ndim == 4 else functional.avg_pool3d
    if window.suits_a_torch_pool:
        divisor = math.prod(window.kernel) if counts_all and rounds_up else None
        y = pool(x, window.kernel, window.strides, window.before, rounds_up, counts_padding, divisor)
    else:
        reach = window.rounded_up(x.shape[2:]) if rounds_up else window
        y = pool(pad_with(x, reach.before, reach.after), window.kernel, window.strides)
        if not counts_all:
            counted = pad_with(torch.ones(1, *x.shape[2:]), window.before, window.after, counts_padding)
            overhang = [far - near for far, near in zip(reach.after, window.after, strict=True)]
            y = y / pool(pad_with(counted, [0] * len(overhang), overhang), window.kernel, window.strides)
    return y if len(node["kernel_shape"]) > 1 else y.squeeze(2)


@operator("GlobalAveragePool")
def global_average_pool(node: OnnxNode) -> Tensor:
    x = node.tensor()
    return functional.adaptive_avg_pool2d(x, 1) if x.ndim == 4 else x.mean(list(range(2, x.ndim)), True)


@operator("GlobalMaxPool", keeps_codes=True)
def _global_max_pool(node: OnnxNode) -> Tensor:
    x = node.tensor()
    return torch.max_pool2d(x, x.shape[2:]) if x.ndim == 4 else x.amax(list(range(2, x.ndim)), True)


@operator("BatchNormalization", "epsilon is_test momentum spatial training_mode")
def _batch_norm(node: OnnxNode) -> Any:
    """With `spatial=0`, each element of a sample has parameters of its own."""
    node.choice("training_mode", 0)
    node.choice("is_test", 1)
    x, weight, bias, mean, variance = node.tensors()
    epsilon = node.get("epsilon", 1e-5)
    if mean.ndim > 1:
        return (x - mean) * (weight / (variance + epsilon).sqrt()) + bias
    return functional.batch_norm(x, mean, variance, weight, bias, eps=epsilon)


@operator("LRN", "alpha beta bias size")
def _local_response_norm(node: OnnxNode) -> Any:
    x, size = node.tensor(), node["size"]
    squares = pad_with((x * x).movedim(1, -1), [(size - 1) // 2], [size // 2])
    sums = squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)
    return x / (sums * (node.get("alpha", 1e-4) / size) + node.get("bias", 1.0)) ** node.get("beta", 0.75)


@operator("LpNormalization", "axis p")
def _unit_norm(node: OnnxNode) -> Tensor:
    x = node.tensor()
    norm = torch.linalg.vector_norm(x, node.choice("p", 2, 1), node.get("axis", -1), True)
    return torch.where(norm == 0, 0, x / norm)


@operator("InstanceNormalization", "epsilon")
@operator("GroupNormalization", "epsilon num_groups stash_type")
def _group_norm(node: OnnxNode) -> Tensor:
    x, weight, bias = node.tensors()
    groups = node["num_groups"] if node.step.op == "GroupNormalization" else x.shape[1]
    return torch.group_norm(x, groups, weight, bias, node.get("epsilon", 1e-5))


@operator("LayerNormalization", "axis epsilon stash_type")
def _layer_norm(node: OnnxNode) -> Tensor:
    x = node.tensor()
    shape = x.shape[node.get("axis", -1) :]
    weight, bias = (None if part is None else part.expand(shape) for part in (node.tensor(1), node.optional(2)))
    return torch.layer_norm(x, shape, weight, bias, node.get("epsilon", 1e-5))


@operator("RMSNormalization", "axis epsilon stash_type")
def _rms_norm(node: OnnxNode) -> Tensor:
    x = node.tensor()
    shape = x.shape[node.get("axis", -1) :]
    return torch.rms_norm(x, shape, node.tensor(1).expand(shape), node.get("epsilon", 1e-5))
