"""Block formats: small groups of elements that share a scale, which has a format of its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hwsim.arith.arrays import Array
from hwsim.arith.modes import NOISE_BITS, Choice, Rounding
from hwsim.errors import FormatError
from hwsim.formats import lookup
from hwsim.formats.base import Format, settle, whole
from hwsim.formats.floats import FloatFormat
from hwsim.formats.guards import is_ours, on_each
from hwsim.formats.neighbours import HalfLine

_EXPONENT_FIELD = np.uint64(0x7FF << 52)


class BlockRule(Choice):
    FLOOR = "floor"
    """OCP MX: 2**(⌊log2 amax⌋ − ⌊log2 largest element⌋). A block's largest numbers may saturate."""
    CEIL = "ceil"
    """The least that is at least amax / largest element."""
    NEAREST = "nearest"
    """The nearest to amax / largest element."""


def _format(given: "str | Format") -> Format:
    from hwsim.formats.registry import get_format  # The registry's catalogue is made of these.

    fmt = get_format(given)
    if isinstance(fmt, BlockFormat):
        raise FormatError(f"{fmt} is a block format, and cannot be a part of another")
    return fmt


@dataclass(frozen=True, init=False)
class BlockFormat(Format):
    """`encode` and `decode` are those of the elements. `quantize` chooses the scales.

    `rule` is a `BlockRule`, or a function from the blocks' largest magnitudes to scales, which are then rounded to
    the nearest of the `scale` format. It is `floor` for E8M0 and its like, and otherwise `nearest`, unless given.
    With a `tensor_scale` format, one more scale takes the tensor's largest block scale to the top of its range.
    """

    element: Format
    scale: Format
    block_size: int
    rule: BlockRule | Callable[[Array], ArrayLike]
    tensor_scale: Format | None
    name: str = field(compare=False)

    def __init__(
        self,
        element: str | Format,
        scale: str | Format = "e8m0",
        block_size: int = 32,
        rule: str | Callable[[Array], ArrayLike] | None = None,
        tensor_scale: str | Format | None = None,
        name: str = "",
    ) -> None:
        parts = {"element": _format(element), "scale": _format(scale)}
        settle(self, **parts, tensor_scale=None if tensor_scale is None else _format(tensor_scale))
        for part in filter(None, (self.scale, self.tensor_scale)):
            if part.max_value <= 0:
                raise FormatError(f"{part} has no positive value, so it cannot hold a scale")
        is_like_mx = _is_exponent(self.scale) and not has_own_scale_rule(self.element)
        usual = BlockRule.FLOOR if is_like_mx else BlockRule.NEAREST
        settle(self, rule=usual if rule is None else rule if callable(rule) else BlockRule.parse(rule))
        settle(self, block_size=whole(block_size, "block_size", 1, 1 << 24), bits=self.element.bits)
        suffix = "" if self.rule == usual else "_custom" if callable(rule) else f"_{self.rule}"
        scales = f"{self.scale}+{self.tensor_scale}" if self.tensor_scale else f"{self.scale}"
        settle(self, name=name or f"{self.element}_block{block_size}_{scales}{suffix}")
        settle(self, code_order=self.element.code_order, redundant=self.element.redundant)

    def with_rule(self, rule: str | Callable[[Array], ArrayLike]) -> "BlockFormat":
        name = f"{self.name}_{'custom' if callable(rule) else BlockRule.parse(rule)}"
        changed = BlockFormat(self.element, self.scale, self.block_size, rule, self.tensor_scale, name)
        return self if changed == self else changed

    @property
    def bits_per_value(self) -> float:
        """An element's bits plus its share of the block's scale. The tensor's own scale is not counted."""
        return self.bits + self.scale.bits / self.block_size

    def tensor_scale_for(self, amax: Array) -> Array:
        if self.tensor_scale is None:
            return np.ones(())
        wanted = self._covering(amax) / self.scale.max_value
        return np.where(amax == 0, 1.0, _rounded(self.tensor_scale, wanted, Rounding.NEAREST_EVEN))

    def powers(self, block_size: int) -> lookup.Powers | None:
        """Describe the scaling for the kernel, if it follows the OCP MX rule."""
        if self.rule is not BlockRule.FLOOR or self.tensor_scale is not None or not _is_exponent(self.scale):
            return None
        return lookup.Powers(block_size, self._floor_factor, self.scale.least_positive, self.scale.max_value)

    @property
    def _floor_factor(self) -> float:
        return math.ldexp(1, 1 - math.frexp(self.element.full_scale)[1])

    def _covering(self, amax: Array) -> Array:
        if has_own_scale_rule(self.element):
            return checked_rule(self.element.scale_for, amax, self.name)
        return np.asarray(amax / self.element.full_scale)

    def block_scales(self, amax: Array, tensor_scale: Array) -> Array:
        """Values of the scale format, for blocks with these largest magnitudes."""
        with np.errstate(over="ignore", under="ignore"):
            amax = amax if self.tensor_scale is None else np.asarray(amax / tensor_scale)
            if self.rule is BlockRule.FLOOR:
                powers = np.asarray(amax.view(np.uint64) & _EXPONENT_FIELD).view(np.float64)
                powers *= self._floor_factor
                if _is_exponent(self.scale):  # It has every power of two in its range.
                    scales = np.clip(powers, self.scale.least_positive, self.scale.max_value, out=powers)
                else:
                    scales = _rounded(self.scale, powers, Rounding.FLOOR)
            else:
                wanted = checked_rule(self.rule, amax, self.name) if callable(self.rule) else self._covering(amax)
                mode = Rounding.CEIL if self.rule is BlockRule.CEIL else Rounding.NEAREST_EVEN
                scales = _rounded(self.scale, wanted, mode)
        if not self.element.has_zero and self.scale.has_zero:
            scales = np.where(amax == 0, 0.0, scales)
        return np.where(np.isnan(amax), np.nan, scales) if np.isnan(amax.max(initial=0)) else scales

    def decode(self, codes: Any) -> NDArray[np.float64]:
        return np.asarray(self.element.decode(codes))

    def encode(
        self,
        x: ArrayLike,
        rounding: str = "nearest_even",
        saturate: bool = True,
        seed: int = 0,
        random_bits: int = NOISE_BITS,
    ) -> Array:
        return self.element.encode(x, rounding, saturate, seed, random_bits)

    def is_code(self, patterns: Array) -> Array:
        return self.element.is_code(patterns)

    @cached_property
    def half_lines(self) -> tuple[HalfLine, HalfLine]:
        return self.element.half_lines

    @property
    def float_fields(self) -> lookup.Fields | None:
        return self.element.float_fields

    @property
    def full_scale(self) -> float:
        return self.element.full_scale

    @cached_property
    def min_value(self) -> float:
        return self.element.min_value

    @cached_property
    def max_value(self) -> float:
        return self.element.max_value

    @cached_property
    def nan_codes(self) -> tuple[int, int] | None:
        return self.element.nan_codes

    @cached_property
    def infinity_codes(self) -> tuple[int | None, int | None]:
        return self.element.infinity_codes


class Float32BlockFormat(BlockFormat):
    """NVFP4 as torchao works it out: in float32 steps, by reciprocals, and with no subnormal scale."""

    def block_scales(self, amax: Array, tensor_scale: Array) -> Array:
        wanted = amax.astype(np.float32) / np.float32(self.element.max_value) / tensor_scale.astype(np.float32)
        return self.scale.decode(self.scale.encode(np.maximum(wanted, 2.0**-6)))

    def over_scales(self, x: Array, block_scales: Array, tensor_scale: Array) -> Array:
        with np.errstate(all="ignore"):
            factors = np.float32(1) / tensor_scale.astype(np.float32) / block_scales.astype(np.float32)
            quotients = x.astype(np.float32) * factors
        # A tiny tensor's reciprocals overflow.
        return np.asarray(np.where(np.isfinite(factors), quotients, x / (block_scales * tensor_scale)))


def has_own_scale_rule(fmt: Format) -> bool:
    """Whether choosing its scales runs a user's code."""
    if isinstance(fmt, BlockFormat):
        return callable(fmt.rule) or (
            has_own_scale_rule(fmt.element) and (fmt.rule is not BlockRule.FLOOR or bool(fmt.tensor_scale))
        )
    return not is_ours(fmt.scale_for)


def _is_exponent(fmt: Format) -> bool:
    return type(fmt) is FloatFormat and fmt.mantissa_bits == 0


def _rounded(fmt: Format, wanted: Array, mode: Rounding) -> Array:
    """Round scales to the format, saturating at its least and greatest positive values."""
    codes = fmt.encode(np.fmax(wanted, fmt.least_positive), mode)
    values = lookup.decode(
        fmt, codes, (np.ones(1), lookup.BlockLayout(1, codes.size, 1, codes.size)), np.dtype(np.float64)
    )
    return np.asarray(fmt.decode(codes) if values is None else values)


def checked_rule(rule: Callable[[Array], ArrayLike], amax: Array, name: str) -> Array:
    """What a scale rule gives, which may be a user's. It sees a vector, or else one number at a time."""
    amax = np.where(np.isnan(amax), 0.0, amax)
    if is_ours(rule):
        return np.asarray(rule(amax))
    what, scales, is_live = f"the scale rule of {name}", np.zeros(amax.shape), amax > 0
    try:
        scales[is_live] = on_each(rule, amax[is_live], what)
    except (TypeError, ValueError) as error:
        raise error if isinstance(error, FormatError) else FormatError(f"{what} must give numbers") from None
    if (bad := is_live & np.isfinite(amax) & ~(np.isfinite(scales) & (scales > 0))).any():
        raise FormatError(f"{what} gives {scales[bad][0]} for {amax[bad][0]}; a scale is positive and finite")
    return scales
