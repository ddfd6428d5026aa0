"""What there is to say of a format: its range and precision, and what it does to a tensor."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.formats.base import MAX_TABLE_BITS, Format
from hwsim.formats.blocks import BlockFormat
from hwsim.formats.catalogue import ALIASES
from hwsim.formats.quantize import quantize
from hwsim.formats.registry import get_format
from hwsim.formats.spans import element_of


def facts(fmt: Format) -> dict[str, Any]:
    """Describe a format as plain data. A block format gives its elements' facts and its scaling."""
    element = element_of(fmt)
    least, steps = _least_and_steps(element)
    top = max(element.max_value, -element.min_value)
    has_tables = element.bits <= MAX_TABLE_BITS or not element.has_own_encode
    found: dict[str, Any] = {
        "name": fmt.name,
        "aliases": [alias for alias, name in ALIASES.items() if name == fmt.name],
        "bits": fmt.bits,
        "bits_per_value": fmt.bits_per_value if isinstance(fmt, BlockFormat) else fmt.bits,
        "min": element.min_value,
        "max": element.max_value,
        "least_magnitude": least,
        "binades": None if least is None else math.log2(top) - math.log2(least),
        "finest_relative_step": min(steps, default=None),
        "nan": element.nan_codes is not None if has_tables else None,
        "infinity": any(code is not None for code in element.infinity_codes) if has_tables else None,
    }
    if isinstance(fmt, BlockFormat):
        rule = getattr(fmt.rule, "__name__", "a function") if callable(fmt.rule) else str(fmt.rule)
        found["block"] = {"element": fmt.element.name, "size": fmt.block_size, "scale": fmt.scale.name, "rule": rule}
        found["block"]["tensor_scale"] = fmt.tensor_scale and fmt.tensor_scale.name
    return found


def _least_and_steps(fmt: Format) -> tuple[float | None, list[float]]:
    """The least magnitude but zero, and the gaps below some values as shares of those values."""
    if fmt.bits <= MAX_TABLE_BITS:
        values = np.unique(fmt.value_table[np.isfinite(fmt.value_table)])
        shares = np.diff(values) / np.maximum(np.abs(values[1:]), np.abs(values[:-1]))
        return float(np.abs(values[values != 0]).min()), shares.tolist()
    if fmt.has_own_encode:
        return None, []
    tops = fmt.decode(fmt.encode([1.0, 2.0, fmt.max_value], "floor"))
    tops = tops[tops > 0]
    below = fmt.decode(fmt.encode(np.nextafter(tops, 0), "floor"))
    return fmt.least_positive, ((tops - below) / tops).tolist()


@dataclass
class Error:
    """One format's error over all the tensors that it was tried on. `signal` and `noise` are Euclidean norms."""

    format: str
    values: int = 0
    bits: float = 0.0
    signal: float = 0.0
    noise: float = 0.0
    largest: float = 0.0
    underflows: int = 0

    def to_dict(self) -> dict[str, Any]:
        """`sqnr_db` is None where nothing was lost."""
        return {
            "format": self.format,
            "bits_per_value": self.bits / self.values,
            "sqnr_db": 20 * (math.log10(self.signal) - math.log10(self.noise)) if self.signal and self.noise else None,
            "rms_error": self.noise / math.sqrt(self.values),
            "max_error": self.largest,
            "flushed_to_zero": self.underflows / self.values,
        }


def _norm(x: Array) -> float:
    """Take the Euclidean norm without overflow or underflow in the squares."""
    largest = float(np.abs(x, dtype=np.float64).max(initial=0))
    return largest and largest * math.sqrt(np.square(np.divide(x, largest, dtype=np.float64)).sum())


def compare(tensors: Iterable[Array], formats: Iterable[Any], axis: int = -1, **options: Any) -> list[Error]:
    """Quantize each tensor to each format. `options` go to `quantize`, for formats that are not block formats."""
    resolved = [get_format(fmt) for fmt in formats]
    errors = [Error(fmt.name) for fmt in resolved]
    for x in tensors:
        signal = _norm(x)
        for fmt, error in zip(resolved, errors, strict=True):
            q = quantize(x, fmt, axis, **({} if isinstance(fmt, BlockFormat) else options))
            kept = q.dequantize()
            error.underflows += int(np.count_nonzero((kept == 0) & (x != 0)))
            lost = np.abs(kept - x)
            error.values, error.bits = error.values + x.size, error.bits + q.bits_per_value * x.size
            error.signal, error.noise = math.hypot(error.signal, signal), math.hypot(error.noise, _norm(lost))
            error.largest = max(error.largest, float(lost.max(initial=0)))
    return errors
