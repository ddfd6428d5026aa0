"""Resize and Upsample, with ONNX Runtime's float32 positions and its truncation of integers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwsim.errors import ModelError
from hwsim.frontend.importers.onnx.nodes import Codes, OnnxNode, Value, operator

# ONNX Runtime takes a position this near to halfway as a tie, since its float32 scale is inexact.
_TIE = 1e-6
_FIXED_POINT_ONE = 1 << 10
"""ONNX Runtime's weights for 8-bit images with their channels last have ten fraction bits."""
# From output positions, the scale and both lengths to positions in the input.
_POSITIONS: dict[str, Callable[[Tensor, float, int, int], Tensor]] = {
    "half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5 if new > 1 else x,
    "align_corners": lambda x, scale, old, new: x * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda x, scale, old, new: x / scale,
    "tf_half_pixel_for_nn": lambda x, scale, old, new: (x + 0.5) / scale,
}
_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: x.floor() + (x - x.floor() - 0.5 > _TIE),
    "round_prefer_ceil": lambda x: x.floor() + (x - x.floor() - 0.5 >= -_TIE),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


def _scaled_length(old: int, scale: float) -> int:
    """The product is rounded to float32 first, so 10 pixels at 0.7 give 7. A whole scale keeps a free length free."""
    return old * int(scale) if scale.is_integer() else int(np.float32(int(old)) * np.float32(scale))


def _positions(node: OnnxNode, shape: Any) -> dict[int, Tensor]:
    """For each axis that changes, where the output's pixels lie in the input."""
    is_old = node.step.opset < 11
    mode = "asymmetric" if is_old else node.choice("coordinate_transformation_mode", *_POSITIONS)
    scales, sizes = node.numbers(1 if is_old else 2, "scales"), node.numbers(3)
    axes = [axis % len(shape) for axis in node.get("axes", range(len(shape)))]
    lengths = sizes or [_scaled_length(shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    if all(new == shape[axis] for axis, new in zip(axes, lengths, strict=True)):
        return {}
    found = {}
    for number, (axis, new) in enumerate(zip(axes, lengths, strict=True)):
        old = shape[axis]
        if (new != old) if sizes else (scales[number] != 1):
            scale = new / old if sizes else scales[number]
            places = _POSITIONS[mode](torch.arange(new, dtype=torch.float32), scale, old, new).clamp(0, old - 1)
            if node.get("mode", "nearest") == "nearest":
                rounding = node.choice("nearest_mode", *_NEAREST)
                places = _NEAREST[("ceil" if scale < 1 else "floor") if is_old else rounding](places)
            found[axis] = places
    return found


@operator("Upsample", "mode scales")
@operator(
    "Resize",
    "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value "
    "keep_aspect_ratio_policy mode nearest_mode",
)
def _resize(node: OnnxNode) -> Value:
    for attribute, only in (("antialias", 0), ("exclude_outside", 0), ("keep_aspect_ratio_policy", "stretch")):
        node.choice(attribute, only)
    mode, source = node.choice("mode", "nearest", "linear"), node.value(0)
    x = source.floats if isinstance(source, Codes) else node.tensor()
    positions = _positions(node, x.shape)
    if mode == "nearest":
        for axis, places in positions.items():
            x = x.index_select(axis, places.long())
        return replace(source, floats=x) if isinstance(source, Codes) else x
    if isinstance(source, Codes):
        return source.with_integers(_linear_on_integers(node.tensor(), positions)) if positions else source
    if not x.is_floating_point():
        return _linear_on_integers(x, positions).to(x.dtype) if positions else x
    for axis, places in positions.items():
        share = _along(places.frac(), axis, x)
        below, above = (x.index_select(axis, end.long()) for end in (places.floor(), places.ceil()))
        x = below * (1 - share) + above * share
    return x


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis))


def _linear_on_integers(x: Tensor, positions: dict[int, Tensor]) -> Tensor:
    """The sum of four weighted corners is truncated, so its terms and their order must be ONNX Runtime's."""
    is_last = x.ndim == 4 and 1 in positions
    axes = (1, 2) if is_last else (x.ndim - 2, x.ndim - 1)
    if x.ndim not in (2, 4) or positions.keys() - axes:
        raise ModelError("mode='linear' on integers is supported only along an image's height and width")
    is_fixed_point = is_last and x.dtype.itemsize == 1
    one, sides = _FIXED_POINT_ONE if is_fixed_point else 1, []
    for axis in axes:
        places = positions.get(axis, torch.arange(x.shape[axis], dtype=torch.float32))
        below = places.floor()
        above = (below + 1).clamp(max=x.shape[axis] - 1)
        places = (places * one).floor().int() if is_fixed_point else places
        shares = [torch.where(above == below, one / 2, (places - end * one).abs()) for end in (above, below)]
        shares = [_along(share.int() if is_fixed_point else share, axis, x) for share in shares]
        sides.append(list(zip((below.long(), above.long()), shares, strict=True)))
    x = x.int() if is_fixed_point else x.float()
    first, *others = (
        across * down * x.index_select(axes[0], rows).index_select(axes[1], columns)
        for rows, down in sides[0]
        for columns, across in sides[1]
    )
    total = sum(others, first)
    return total.div(one * one, rounding_mode="trunc").float() if is_fixed_point else total.trunc()
