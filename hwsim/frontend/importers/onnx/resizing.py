"""Resize, as picks and weighted sums along one axis after another."""

from collections.abc import Callable

import torch
from torch import Tensor

from hwsim.frontend.importers.onnx.nodes import Node, operator

# From output positions, the scale and both lengths to positions in the input.
_POSITIONS: dict[str, Callable[[Tensor, float, int, int], Tensor]] = {
    "half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5 if new > 1 else x,
    "align_corners": lambda x, scale, old, new: x * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda x, scale, old, new: x / scale,
}
_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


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
    for axis, given in zip(node.get("axes", range(x.ndim)), sizes or scales, strict=True):
        old = x.shape[axis]
        if given == (old if sizes else 1):
            continue
        new, scale = (given, given / old) if sizes else (int(old * given), given)
        places = positions(torch.arange(new, dtype=torch.float32), scale, old, new).clamp(0, old - 1)
        if mode == "nearest":
            x = x.index_select(axis, rounded(places).long())
        else:
            share = places.frac().reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
            below, above = (x.index_select(axis, end.long()) for end in (places.floor(), places.ceil()))
            x = below * (1 - share) + above * share
    return x
