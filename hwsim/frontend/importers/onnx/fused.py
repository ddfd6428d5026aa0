"""The fused operators that ONNX Runtime's optimizer writes for BERT, of which its quantizer has integer forms."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hwsim.errors import ModelError
from hwsim.frontend.importers.onnx.nodes import MICROSOFT, OnnxNode, operator
from hwsim.frontend.importers.onnx.quantized import dequantized

_TABLES = range(2, 7)
"""The inputs that hold the embeddings of words, positions and segments, and the norm's weight and bias."""


def _normalized(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.layer_norm(x, x.shape[-1:], weight, bias, node.get("epsilon", 1e-12))


@operator(f"{MICROSOFT}.SkipLayerNormalization", "epsilon")
def _skip_norm(node: OnnxNode) -> Tensor:
    total = node.tensor() + node.tensor(1)
    return _normalized(node, total + node.tensor(4) if node.has(4) else total, node.tensor(2), node.optional(3))


@operator(f"{MICROSOFT}.EmbedLayerNormalization", "epsilon mask_index_type", has_many_outputs=True)
def _embed(node: OnnxNode) -> list[Tensor]:
    """The normalized embeddings, each sample's count of tokens, and the embeddings before the norm."""
    ids = node.tensor().long()
    places = node.tensor(8).long() if node.has(8) else torch.arange(ids.shape[1])
    total = node.tensor(2)[ids] + node.tensor(3)[places]
    if node.has(1):
        total = total + node.tensor(4)[node.tensor(1).long()]
    lengths = (node.tensor(7) == 1).sum(1) if node.has(7) else torch.zeros(ids.shape[0])
    return [_normalized(node, total, node.tensor(5), node.optional(6)), lengths.int(), total]


@operator(f"{MICROSOFT}.QEmbedLayerNormalization", "epsilon mask_index_type", has_many_outputs=True)
def _embed_codes(node: OnnxNode) -> Any:
    """The tables' scales follow the mask, and their zero points follow those."""
    values = node.values
    tables = [
        dequantized(node.on(values[i], values[i + 6], values[i + 11]), 0) if node.has(i) else None for i in _TABLES
    ]
    return _embed(node.on(*values[:2], *tables, values[7]))


@operator(f"{MICROSOFT}.Attention", "mask_filter_value num_heads qkv_hidden_sizes scale unidirectional")
def _attention(node: OnnxNode) -> Tensor:
    node.choice("unidirectional", 0)
    if node.has(4):
        raise ModelError("its input for a key-value cache is not supported")
    projected = functional.linear(node.tensor(), node.tensor(1).transpose(0, 1), node.optional(2))
    parts = projected.split(node.get("qkv_hidden_sizes", [projected.shape[-1] // 3] * 3), -1)
    query, key, value = (x.unflatten(-1, (node["num_heads"], -1)).transpose(1, 2) for x in parts)
    bias = node.optional(5)
    if (mask := node.optional(3)) is not None:
        if mask.ndim > 3 or mask.shape[0] != query.shape[0]:
            raise ModelError("its mask must hold each sample's length, or a 0 or 1 for each token or pair of tokens")
        is_seen = torch.arange(key.shape[2]) < mask[:, None] if mask.ndim == 1 else mask > 0
        hidden = torch.where(is_seen, 0.0, node.get("mask_filter_value", -10000.0))
        hidden = hidden[:, None] if mask.ndim == 3 else hidden[:, None, None]
        bias = hidden if bias is None else bias + hidden
    y = functional.scaled_dot_product_attention(query, key, value, bias, scale=node.get("scale") or None)
    return y.transpose(1, 2).flatten(2)
