"""Activations in formats that are not integers, or with scales that run along k."""

import math
from dataclasses import replace

import numpy as np
from torch.fx import Node

from hwsim.formats import BlockFormat, FloatFormat, IntegerFormat
from hwsim.formats.scaling import Calibration
from hwsim.frontend.builder import Builder, chain
from hwsim.graph.program import Place, Ref
from hwsim.spec import Spec
from hwsim.spec.sections import Tensors


def encoded(
    builder: Builder, floats: Ref, node: Node, port: Tensors, name: str, axis: int = -1, channels: int = 0
) -> tuple[Ref, float | None]:
    """The codes, and the static scale that is left for after the sum; None if that changes from call to call.

    `node` is what calibration saw. Blocks run along `axis`, and do not span groups of so many `channels`.
    """
    fmt, size, what = port.number_format, getattr(port, "block_size", None), f"{name}.quantize"
    headroom = port.headroom
    if size is None and isinstance(fmt, BlockFormat):
        size = fmt.block_size
    if size is None:
        scale = builder.scaling(node, port, name)[0]
        return builder.emit("encode", what, Place.CONVERSION, floats, fmt, scale), scale

    outer: float | None = 1.0
    if isinstance(fmt, BlockFormat) and fmt.tensor_scale is not None:
        outer = None
        if not getattr(port, "dynamic", False):
            seen = builder.distribution(node, name)
            outer = fmt.tensor_scale_for(np.asarray(headroom * float(max(-seen.low, seen.high)))).item()
    size = block_size_within(size, channels)
    rule = replace(port.rule, calibration=Calibration.MINMAX)
    return builder.emit("encode_blocks", what, Place.CONVERSION, floats, rule, axis, size, outer), outer


def block_size_within(size: int, channels: int) -> int:
    """Blocks do not span a convolution's groups."""
    if channels <= 1 or channels % size == 0:
        return size
    common = math.gcd(size, channels)
    return common if common > 1 else max(n for n in range(1, min(size, channels) + 1) if channels % n == 0)


def rounded_outputs(builder: Builder, floats: Ref, node: Node, spec: Spec, name: str) -> Ref:
    """A layer's float results in `outputs.format`, unless they go straight back into the array."""
    fmt, end = spec.outputs.number_format, [*chain(node)][-1]
    holds_float32 = isinstance(fmt, FloatFormat) and fmt == FloatFormat(8, 23)
    if isinstance(fmt, IntegerFormat) or holds_float32 or builder.only_port(end) is not None:
        return floats
    codes, _ = encoded(builder, floats, end, spec.outputs, f"{name}.outputs")
    return builder.emit("decode", f"{name}.outputs.dequantize", Place.CONVERSION, codes)
