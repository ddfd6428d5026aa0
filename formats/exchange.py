"""Sharing memory with torch's, numpy's and ml_dtypes' types, where a code has the same layout."""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array, as_numbers, pattern_dtype
from hwsim.errors import FormatError
from hwsim.formats.base import Format
from hwsim.formats.catalogue import DTYPES
from hwsim.formats.registry import get_format, key_of
from hwsim.formats.spans import element_of


def _dtype_name(fmt: Format) -> str:
    return next((dtype for dtype, name in DTYPES.items() if get_format(name) == element_of(fmt)), "")


def _patterns(codes: Any, fmt: Format) -> Array:
    """The caller's own array, if it has the unsigned type that `encode` gives."""
    given = as_patterns(codes, fmt)
    if given.dtype != pattern_dtype(fmt.bits) or (fmt.bits < 8 * given.itemsize and given.max(initial=0) >> fmt.bits):
        return fmt.checked_codes(given).astype(pattern_dtype(fmt.bits))
    return given


def to_numpy(codes: Any, format: Any) -> Array:
    """The codes, seen as the format's type in numpy or ml_dtypes."""
    fmt = get_format(format)
    name = _dtype_name(fmt)
    if not name:
        raise FormatError(f"neither numpy nor ml_dtypes has a type with the layout of {fmt}; use its decode")
    try:
        dtype = getattr(np, name, None) or getattr(import_module("ml_dtypes"), name)
    except (ImportError, AttributeError):
        raise FormatError(f"{name} needs a recent ml_dtypes: pip install --upgrade ml_dtypes") from None
    return np.asarray(_patterns(codes, fmt).view(dtype))


def to_torch(codes: Any, format: Any) -> Any:
    """The codes, seen as a tensor of the format's type in torch. Read-only or reversed arrays are copied."""
    torch, fmt = import_module("torch"), get_format(format)
    if fmt.bits < 8 or not hasattr(torch, _dtype_name(fmt)):
        hint = "use its decode, or hwsim.pack with order='lsb' for torch's packed types"
        raise FormatError(f"torch has no type with one code of {fmt} in each element; {hint}")
    patterns = _patterns(codes, fmt)
    is_shareable = patterns.flags.writeable and min(patterns.strides, default=0) >= 0
    return torch.from_numpy(patterns if is_shareable else patterns.copy()).view(getattr(torch, _dtype_name(fmt)))


def codes_of(array: Any) -> tuple[Array, Format]:
    """The bit patterns of a CPU tensor or an array, in its own memory, and their format."""
    name = key_of(getattr(array, "dtype", type(array)))
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(array, torch.Tensor)
    if name.endswith("_x2"):
        raise FormatError(f"{name} has two codes in each byte; use hwsim.unpack(x.view(torch.uint8), 4, order='lsb')")
    if name not in DTYPES or (is_tensor and get_format(name).bits < 8):
        raise FormatError(f"no format has the layout of {name}; encode the values instead")
    fmt = get_format(name)
    if is_tensor:
        return array.detach().cpu().view(getattr(torch, pattern_dtype(fmt.bits).name)).numpy(), fmt
    return np.asarray(array).view(pattern_dtype(fmt.bits)), fmt


def as_patterns(codes: Any, expected: Format | int) -> Array:
    """Where codes are asked for, an array of a narrow float type gives its bits, and never its values."""
    name = key_of(getattr(codes, "dtype", ""))
    if hasattr(codes, "codes"):
        raise FormatError(f"this takes codes; pass the {type(codes).__name__}'s .codes")
    if "float" not in name or name in ("float32", "float64", "float128"):
        return as_numbers(codes, "codes")
    patterns, fmt = codes_of(codes)
    if fmt.bits != expected if isinstance(expected, int) else fmt != element_of(expected):
        raise FormatError(
            f"an array of {name} holds codes of {fmt}, not of {expected}{' bits' * isinstance(expected, int)}"
        )
    return patterns
