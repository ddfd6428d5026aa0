"""mmasim's model of each vendor preset's instruction, and dot products over the formats' whole range."""

import sys
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch

import hwsim

# On import, this part of mmasim compiles C++. Only its fp32 and fp64 instructions use it.
sys.modules.setdefault("mmasim.arithmetic.fma", ModuleType("fma"))
from mmasim.amd import MFMA  # noqa: E402
from mmasim.nv_ptx import MMA, WGMMA, TCGen05MMABlockScale  # noqa: E402


def _blackwell(shape, kind):
    return TCGen05MMABlockScale("Blackwell", f"m128n8{shape}.kind::{kind}")


INSTRUCTIONS = {
    "cdna1-fp16": MFMA("CDNA1", "f32_16x16x16f16"),
    "cdna1-bf16": MFMA("CDNA1", "f32_16x16x8bf16"),
    "cdna2-fp16": MFMA("CDNA2", "f32_16x16x16f16"),
    "cdna2-bf16": MFMA("CDNA2", "f32_16x16x16bf16_1k"),
    "cdna3-fp16": MFMA("CDNA3", "f32_16x16x16_f16"),
    "cdna3-bf16": MFMA("CDNA3", "f32_16x16x16_bf16"),
    "cdna3-tf32": MFMA("CDNA3", "f32_16x16x8_xf32"),
    "cdna3-fp8": MFMA("CDNA3", "f32_16x16x32_fp8_fp8"),
    "b200-mxfp8": _blackwell("k32", "mxf8f6f4.block32.f32.e4m3.e4m3.ue8m0"),
    "b200-mxfp4": _blackwell("k64", "mxf4.block32.f32.e2m1.e2m1.ue8m0"),
    "b200-nvfp4": _blackwell("k64", "mxf4nvf4.block16.f32.e2m1.e2m1.ue4m3"),
}


def _operands(a, b):
    return {"inputs.format": a, "weights.format": b}


# The other settings that the presets' comments offer, and the exponent floor of two recorded chips.
VARIANTS = [
    ("cdna2-bf16", {"tree.size": 2}, MFMA("CDNA2", "f32_16x16x8bf16")),
    ("cdna3-fp8", {"weights.format": "fp8_e5m2fnuz"}, MFMA("CDNA3", "f32_16x16x32_fp8_bf8")),
    ("b200-mxfp8", _operands("mxfp8_e5m2", "mxfp6_e3m2"), _blackwell("k32", "mxf8f6f4.block32.f32.e5m2.e3m2.ue8m0")),
    ("b200-mxfp8", _operands("mxfp6_e2m3", "mxfp4"), _blackwell("k32", "mxf8f6f4.block32.f32.e2m3.e2m1.ue8m0")),
    ("a100-bf16", {"fused.always_to_infinity": True}, MMA("Ampere", "m16n8k16.f32.bf16.bf16.f32")),
    ("h100-bf16", {"fused.always_to_infinity": True}, WGMMA("Hopper", "m64n8k16.f32.bf16.bf16")),
]


class Cases(NamedTuple):
    """Codes, with k last. Without block scales, `scales` is empty."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    scales: tuple


def _formats(spec):
    return spec.inputs.number_format, spec.weights.number_format


def _codes(rng, fmt, centres, depth):
    """Each row has any codes, or numbers near 2**centre. Short mantissas and zeros make for ties and cancellation."""
    shape, rows = (len(centres), depth), (len(centres), 1)
    steps = rng.choice([1, 4, 1 << 23], rows)
    exponents = centres + np.rint(rng.normal(size=shape) * rng.choice([0.3, 2, 8], rows))
    values = rng.choice([-1, 1], shape) * (1 + rng.integers(steps, size=shape) / steps) * 2.0**exponents
    values *= rng.random(shape) < rng.choice([0, 0.15, 0.6, 1, 1, 1, 1], rows)
    codes = np.where(rng.random(rows) < 0.15, rng.integers(1 << fmt.bits, size=shape), fmt.encode(values))
    specials = [code for code in (*fmt.infinity_codes, *(fmt.nan_codes or ())) if code is not None]
    return np.where(rng.random(shape) < 0.03 / depth, rng.choice(specials, shape), codes) if specials else codes


def full_range(rng, spec, count, depth):
    """Independent dot products. In most, c is near enough to the products to matter."""

    def centres(fmt):
        return np.rint(rng.uniform(np.log2(fmt.least_positive), np.log2(fmt.max_value), (count, 1)))

    codes, scales, exponents = [], [], 0
    for fmt in _formats(spec):
        element = getattr(fmt, "element", fmt)
        codes.append(_codes(rng, element, centre := centres(element), depth))
        exponents = exponents + centre
        if element is not fmt:
            exponents = exponents + (centre := centres(fmt.scale))
            shape, is_nan = (count, depth // fmt.block_size), rng.random((count, 1)) < 0.01
            values = rng.uniform(1, 2, shape) * 2.0 ** (centre + np.rint(4 * rng.normal(size=shape)))
            scales.append(fmt.scale.encode(np.where(is_nan, np.nan, values * (rng.random(shape) < 0.98))))
    c = _codes(rng, hwsim.get_format("fp32"), exponents + np.rint(12 * rng.normal(size=(count, 1))), 1)
    a, b = codes
    # Zeros of one sign against numbers of the other, since chance seldom makes every product −0.
    is_zeros, signs = rng.random((count, 1)) < 0.02, [1 << (fmt.bits - 1) for fmt in _formats(spec)]
    if "fnuz" not in spec.inputs.format:
        a, b = np.where(is_zeros, signs[0] + (rng.random(a.shape) < 0.1), a), np.where(is_zeros, b % signs[1], b)
        c = np.where(is_zeros, rng.choice([0, 1 << 31, (1 << 31) + 1], c.shape), c)
    return Cases(a, b, c[:, 0].astype(np.uint32).view(np.float32), tuple(scales))


def as_qtensor(fmt, codes, scales, axis):
    return hwsim.QTensor(codes, fmt) if scales is None else hwsim.QTensor.from_blocks(codes, fmt, scales, axis)


def as_torch(instruction, fmt, codes, scales):
    """An operand and its scales, as mmasim takes them. k is the last axis."""
    element = getattr(fmt, "element", fmt)
    if element.bits == 19:
        x = torch.from_numpy(element.decode(codes).astype(np.float32))
    elif element.bits >= 8:
        x = hwsim.to_torch(np.ascontiguousarray(codes), element)
    elif instruction.k == 64:
        x = torch.from_numpy((codes[..., ::2] << 4 | codes[..., 1::2]).astype(np.uint8))
    else:
        x = torch.from_numpy((codes << 6 - element.bits).astype(np.uint8))
    return x, None if scales is None else hwsim.to_torch(np.ascontiguousarray(scales), fmt.scale)


def by_mmasim(instruction, spec, cases):
    sides = zip(_formats(spec), cases[:2], cases.scales or (None, None), strict=True)
    (a, a_scales), (b, b_scales) = (as_torch(instruction, *side) for side in sides)
    return instruction.dpa(a, b, torch.from_numpy(cases.c), *[a_scales, b_scales] * bool(cases.scales)).numpy()


def by_hwsim(chip, cases):
    sides = zip(_formats(chip.spec), cases[:2], cases.scales or (None, None), (1, 2), strict=True)
    a, b = (
        as_qtensor(fmt, np.expand_dims(codes, at), None if scales is None else np.expand_dims(scales, at), 3 - at)
        for fmt, codes, scales, at in sides
    )
    return chip.matmul(a, b, cases.c[:, None, None]).codes.ravel().view(np.float32)


def differences(spec, ours, theirs):
    """Where the bits differ. Only the models that give all ones for a NaN fix its code."""
    is_any_nan = np.isnan(ours) & np.isnan(theirs) & (spec.accumulator.nan != "all_ones")
    return (ours.view(np.uint32) != theirs.view(np.uint32)) & ~is_any_nan
