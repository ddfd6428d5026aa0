"""TFLite's bilinear resize: in fixed point for signed codes, and in float32 for unsigned ones."""

from collections.abc import Sequence

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.reference import tflite as reference

_ONE = 1 << 10


def _taps(length: int, size: int, align_corners: bool, half_pixel: bool, signed: bool) -> list[tuple[Array, Array]]:
    """Along one axis, each output's nearer and farther pixel, with their weights."""
    span, steps = (length - 1, size - 1) if align_corners and size > 1 else (length, size)
    at: Array
    if signed:
        stride = (_ONE * span + steps // 2) // steps
        one, at = _ONE, np.arange(size) * stride + half_pixel * (stride // 2 - _ONE // 2)
    else:
        half = np.float32(half_pixel / 2)
        one, at = 1, (np.arange(size, dtype=np.float32) + half) * (np.float32(span) / np.float32(steps)) - half
    near, far = (np.clip(x, 0, length - 1) for x in (at // one, -(-at // one)))
    return [(near.astype(int), one - (at - near * one)), (far.astype(int), at - near * one)]


def resized(x: Array, size: Sequence[int], align_corners: bool, half_pixel: bool, signed: bool) -> Array:
    down, across = (_taps(n, m, align_corners, half_pixel, signed) for n, m in zip(x.shape[-2:], size, strict=True))
    rows = [x[..., pixels, :].astype(weights.dtype) * weights[:, None] for pixels, weights in down]
    total = np.asarray(sum(row[..., pixels] * weights for pixels, weights in across for row in rows))
    rounded = (total + (_ONE**2 // 2 - (total < 0))) // _ONE**2 if signed else total + np.float32(0.5)
    return np.asarray(rounded.astype(x.dtype))


def by_reference(x: Array, size: Sequence[int], align_corners: bool, half_pixel: bool, signed: bool) -> Array:
    images = x.reshape(-1, *x.shape[-2:]).tolist()
    results = [reference.resize(image, size, align_corners, half_pixel, signed) for image in images]
    return np.array(results, x.dtype).reshape(*x.shape[:-2], *size)
