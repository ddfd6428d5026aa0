"""Resize, as picks and weighted sums along one axis after another."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hwsim.errors import ModelError
from hwsim.frontend.importers.onnx.nodes import Node, operator

# From output positions, the scale and both lengths to positions in the input.
_POSITIONS: dict[str, Callable[[Tensor, float, int, int], Tensor]] = {
    "half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5 if new > 1 else x,
    "align_corners": lambda x, scale, old, new: x * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda x, scale, old, new: x / scale,
}
# ONNX Runtime takes a position this near to halfway as a tie, since its float32 scale is inexact.
_TIE = 1e-6
_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: x.floor() + (x - x.floor() - 0.5 > _TIE),
    "round_prefer_ceil": lambda x: x.floor() + (x - x.floor() - 0.5 >= -_TIE),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


def _scaled_length(old: int, scale: float) -> int:
    """The product is rounded to float32 first, so 10 pixels at 0.7 give 7. A whole scale keeps a free length free."""
    return old * int(scale) if scale.is_integer() else int(np.float32(int(old)) * np.float32(scale))


@operator(
    "Resize",
    "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value "
    "keep_aspect_ratio_policy mode nearest_mode",
)
def _resize(node: Node) -> Tensor:
    for attribute, only in (("antialias", 0), ("exclude_outside", 0), ("keep_aspect_ratio_policy", "stretch")):
        node.choice(attribute, only)
    mode, rounded = node.choice("mode", "nearest", "linear"), _NEAREST[node.choice("nearest_mode", *_NEAREST)]
    positions = _POSITIONS[node.choice("coordinate_transformation_mode", *_POSITIONS)]
    x, scales, sizes = node.tensor(), node.numbers(2), node.numbers(3)
    if mode == "linear" and not x.is_floating_point():
        raise ModelError("mode='linear' is not supported on integers")
    axes = node.get("axes", range(x.ndim))
    lengths = sizes or [_scaled_length(x.shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    if all(new == x.shape[axis] for axis, new in zip(axes, lengths, strict=True)):
        return x
    for number, (axis, new) in enumerate(zip(axes, lengths, strict=True)):
        old = x.shape[axis]
        if (new == old) if sizes else (scales[number] == 1):
            continue
        scale = new / old if sizes else scales[number]
        places = positions(torch.arange(new, dtype=torch.float32), scale, old, new).clamp(0, old - 1)
        if mode == "nearest":
            x = x.index_select(axis, rounded(places).long())
        else:
            share = places.frac().reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
            below, above = (x.index_select(axis, end.long()) for end in (places.floor(), places.ceil()))
            x = below * (1 - share) + above * share
    return x
