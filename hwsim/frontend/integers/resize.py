"""TFLite's bilinear resize of codes, as an operator that survives torch.export. It is the same on every accelerator."""

import torch
from torch import Tensor


def interpolated(input: Tensor, size: list[int], align_corners: bool, half_pixel_centers: bool) -> Tensor:
    """Interpolate over the last two axes. A float model calls this, and a quantized one `resize_bilinear`."""
    for axis, count in zip((-2, -1), size, strict=True):
        length, half = input.shape[axis], half_pixel_centers / 2
        stride = (length - 1) / (count - 1) if align_corners and count > 1 else length / count
        at = ((torch.arange(count) + half) * stride - half).clamp(0, length - 1)
        near, far = (input.index_select(axis, pixels.long()) for pixels in (at.floor(), at.ceil()))
        input = near + (far - near) * at.frac().reshape(-1, *(1,) * (-1 - axis))
    return input.contiguous()


resize_bilinear = torch.library.custom_op("hwsim::resize_bilinear", interpolated, mutates_args=())
resize_bilinear.register_fake(lambda x, size, *_: x.new_empty((*x.shape[:-2], *size)))
