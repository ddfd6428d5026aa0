"""From real numbers to a `QTensor`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array, as_float64, as_numbers, integer_dtype, locate, with_axes
from hwsim.arith.modes import NOISE_BITS, Rounding
from hwsim.errors import FormatError, suggest
from hwsim.formats import lookup
from hwsim.formats.base import Format
from hwsim.formats.blocks import BlockFormat, Float32BlockFormat
from hwsim.formats.integer import IntegerFormat
from hwsim.formats.neighbours import TINY
from hwsim.formats.qtensor import (
    Block,
    QTensor,
    along_axis,
    block_counts,
    check_layout,
    checked_scale,
    checked_tensor_scale,
    checked_zero_point,
    exact_codes,
    in_block_shape,
    spread,
)
from hwsim.formats.registry import get_format
from hwsim.formats.scaling import Calibration, ScaleRule, quiet_where_zero

Granularity = str | int | Sequence[int]
SLAB = 1 << 16
"""About this many numbers are rounded to integers at a time."""


class Rounder(NamedTuple):
    """How elements are rounded."""

    rounding: Rounding = Rounding.NEAREST_EVEN
    seed: int = 0
    random_bits: int = NOISE_BITS


_NEAREST = Rounder()


def quantize(
    x: ArrayLike,
    format: str | Format,
    axis: int = -1,
    *,
    granularity: Granularity | None = None,
    symmetric: bool | None = None,
    power_of_two: bool = False,
    calibration: str = "minmax",
    percentile: float = 99.99,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    scale_rule: str | Callable[[Array], ArrayLike] | None = None,
    tensor_scale: float | None = None,
    rounding: str = "nearest_even",
    seed: int = 0,
    random_bits: int = NOISE_BITS,
) -> QTensor:
    """Scale x and round it to a format, saturating.

    `axis` is the reduction axis. `granularity` is "tensor"; "channel" or "token" (one scale for each vector
    along `axis`); a group size along `axis`; or a block over the last two axes, such as (128, 128). Unless given,
    it is a block format's own size, and otherwise "tensor".
    Scales come from x itself, by `calibration`, unless a static `scale` is given. Signed formats are
    symmetric, and unsigned integers get a zero point, unless `symmetric` says otherwise.
    A block format follows its own rule or `scale_rule`, under a static `tensor_scale` if one is given.
    """
    fmt, rounder = get_format(format), Rounder(Rounding.parse(rounding), seed, random_bits)
    numbers = as_numbers(x.dequantize() if isinstance(x, QTensor) else x, "x")
    numbers = numbers if numbers.dtype == np.float32 else as_float64(numbers)
    if granularity is None:
        granularity = fmt.block_size if isinstance(fmt, BlockFormat) else "tensor"
    block, method = _block(numbers.shape, axis, granularity), Calibration.parse(calibration)
    is_adjusted = power_of_two or method is not Calibration.MINMAX
    if not 50 <= percentile <= 100:
        raise FormatError(f"percentile must be from 50 to 100, not {percentile}")
    if percentile != ScaleRule.percentile and method is not Calibration.PERCENTILE:
        raise FormatError("percentile does nothing until calibration is 'percentile'")
    if symmetric is False and not isinstance(fmt, IntegerFormat):
        raise FormatError(f"only integer and fixed-point formats take a zero point, and {fmt} is neither")
    if scale is None and zero_point is not None:
        raise FormatError("a zero_point needs its scale")
    if scale_rule is not None and (scale is not None or not isinstance(fmt, BlockFormat)):
        raise FormatError("scale_rule chooses the scales of a block format, such as mxfp4 or int4_block32_e8m0")
    outer = None if tensor_scale is None else checked_tensor_scale(tensor_scale, fmt)

    if scale is not None:
        if symmetric is not None or is_adjusted:
            raise FormatError("symmetric, power_of_two and calibration choose a scale, so they do not go with scale=")
        scales, zeros = checked_scale(scale), checked_zero_point(0 if zero_point is None else zero_point, fmt)
        scales, zeros = (in_block_shape(given, numbers.shape, block) for given in (scales, zeros))
        if block is None and max(scales.size, zeros.size) > 1:
            raise FormatError("several scales or zero points need a granularity other than 'tensor'")
        check_layout(numbers.shape, block, scales, zeros)
        if not isinstance(fmt, BlockFormat):
            return apply_scales(numbers, fmt, scales, zeros, block, rounder)
        outer = np.ones(()) if outer is None else outer
        exact_codes(fmt.scale, scales / outer, "scale")
        return _in_blocks(numbers, fmt, scales / outer, outer, block, rounder)
    if isinstance(fmt, BlockFormat):
        if is_adjusted:
            raise FormatError(f"{fmt} chooses its scales by its own rule, so it takes no calibration or power_of_two")
        return quantize_blocks(numbers, fmt if scale_rule is None else fmt.with_rule(scale_rule), block, outer, rounder)
    rule = ScaleRule(fmt, fmt.min_value < 0 if symmetric is None else symmetric, power_of_two, method, percentile)
    low, high = choose_ranges(numbers, rule, block)
    scales, zeros = rule.for_range(low, high)
    if isinstance(fmt, IntegerFormat):
        scales = quiet_where_zero(scales, low == high)
    return apply_scales(numbers, fmt, scales, zeros, block, rounder)


def quantize_blocks(
    x: Array, fmt: BlockFormat, block: Block | None, tensor_scale: Array | None = None, rounder: Rounder = _NEAREST
) -> QTensor:
    """A block that holds a NaN gets a NaN scale, and one that holds an infinity the largest scale."""
    layout = lookup.BlockLayout.of(x.shape, block)
    if block and layout and rounder.rounding is Rounding.NEAREST_EVEN and (powers := fmt.powers(layout.block)):
        found = None if fmt.element.has_own_encode else lookup.encode_under_powers(fmt.element, x, layout, powers)
        if found is not None:
            return QTensor.from_storage(found[0], fmt, found[1].reshape(block_counts(x.shape, block)), 0, block)
    amax = largest_magnitudes(x, block)
    most = amax.max(initial=0.0)
    if tensor_scale is None and fmt.tensor_scale is not None and not np.isfinite(most):
        raise FormatError(f"{locate(~np.isfinite(x), x, 'x')}, so no scale can be chosen for the tensor")
    if np.isnan(most) and fmt.scale.nan_codes is None:
        raise FormatError(f"{locate(np.isnan(x), x, 'x')}, and the scales of {fmt} have no NaN")
    outer = fmt.tensor_scale_for(np.asarray(most)) if tensor_scale is None else tensor_scale
    return _in_blocks(x, fmt, fmt.block_scales(amax, outer), outer, block, rounder)


def _in_blocks(
    x: Array, fmt: BlockFormat, inner: Array, outer: Array, block: Block | None, rounder: Rounder
) -> QTensor:
    scales = inner if fmt.tensor_scale is None else inner * outer
    if np.isnan(scales.max(initial=0.0)):  # The elements of such a block mean nothing, and are left as zeros.
        x = np.where(np.isnan(spread(scales, x.shape, block)), 0, x)
        inner = np.where(np.isnan(inner), 1.0, inner)
    if isinstance(fmt, Float32BlockFormat):
        quotients = fmt.over_scales(x, spread(inner, x.shape, block), outer)
        codes = _encoded(quotients, fmt.element, np.ones(()), None, rounder)
    else:
        codes = _encoded(x, fmt.element, inner if fmt.tensor_scale is None else inner * outer, block, rounder)
    return QTensor.from_storage(codes, fmt, scales, 0, block, outer)


def largest_magnitudes(x: Array, block: Block | None) -> Array:
    """Return the largest magnitude of each block in float64, with NaN where the block holds one."""
    counts = () if block is None else block_counts(x.shape, block)
    if x.size >= lookup.LEAST_SIZE and (layout := lookup.BlockLayout.of(x.shape, block)):
        return lookup.largest_magnitudes(x, layout).astype(np.float64).reshape(counts)
    rows = x.reshape(1, -1) if block is None else _as_rows(x, block)
    return np.asarray(np.abs(rows).max(axis=1, initial=0), np.float64).reshape(counts)


def choose_ranges(x: Array, rule: ScaleRule, block: Block | None) -> tuple[Array, Array]:
    """The lowest and highest number to cover in each block of x; scalars if `block` is None."""
    if rule.calibration is Calibration.MINMAX and rule.format.min_value == -rule.format.max_value and rule.symmetric:
        amax = largest_magnitudes(x, block)
        if np.isfinite(amax).all():
            return -amax * rule.headroom, amax * rule.headroom
    if rule.calibration is Calibration.MINMAX and (ends := _ends(x, block)) and np.isfinite(ends).all():
        return ends[0] * rule.headroom, ends[1] * rule.headroom
    if (bad := ~np.isfinite(x)).any():
        raise FormatError(f"{locate(bad, x, 'x')}, so no scale can be chosen")
    x = as_float64(x)
    present: Array = np.ones(x.shape, bool)
    counts: tuple[int, ...] = ()
    if block is None:
        rows, present = x.reshape(1, -1), present.reshape(1, -1)
    else:
        counts, rows, present = block_counts(x.shape, block), _as_rows(x, block), _as_rows(present, block)
    low, high = rule.choose_range(rows, present)
    return low.reshape(counts) * rule.headroom, high.reshape(counts) * rule.headroom


def _ends(x: Array, block: Block | None) -> tuple[Array, Array] | None:
    """The least and greatest of 0 and each block, without a copy of x. None if a block is ragged."""
    axes = None
    if block is not None:
        if any(n % size for n, size in zip(x.shape, block, strict=True)):
            return None
        x = x.reshape([n for pair in zip(block_counts(x.shape, block), block, strict=True) for n in pair])
        axes = tuple(range(1, x.ndim, 2))
    return as_float64(np.asarray(x.min(axes, initial=0))), as_float64(np.asarray(x.max(axes, initial=0)))


def apply_scales(
    x: Array, fmt: Format, scales: Array, zeros: Array, block: Block | None = None, rounder: Rounder = _NEAREST
) -> QTensor:
    """Round x / scale, worked out in float64, and then add the zero point."""
    scales = np.asarray(scales, np.float64)
    if isinstance(fmt, IntegerFormat) and not fmt.has_own_encode:
        # A draw, and the words that locate a NaN, depend on an element's place in the whole.
        is_divisible = x.size > SLAB and rounder.rounding is not Rounding.STOCHASTIC and not np.isnan(x.min())
        stored = (_steps_by_slab if is_divisible else _steps)(x, fmt, scales, zeros, block, rounder)
    elif isinstance(fmt, IntegerFormat):
        stored = fmt.clipped(fmt.to_storage(_encoded(x, fmt, scales, block, rounder)) + spread(zeros, x.shape, block))
    else:
        stored = _encoded(x, fmt, scales, block, rounder)
    return QTensor.from_storage(stored, fmt, scales, zeros, block)


def _steps(x: Array, fmt: IntegerFormat, scales: Array, zeros: Array, block: Block | None, rounder: Rounder) -> Array:
    return fmt.clipped(fmt.round_to_steps(_quotients(x, scales, block), *rounder) + spread(zeros, x.shape, block))


def _steps_by_slab(
    x: Array, fmt: IntegerFormat, scales: Array, zeros: Array, block: Block | None, rounder: Rounder
) -> Array:
    """Round one slab at a time, since float64 temporaries for all of x would take many times its memory."""
    axis = max(range(x.ndim), key=lambda i: abs(x.strides[i]) * (x.shape[i] > 1))
    size = 1 if block is None else block[axis]
    count, outer = max(SLAB * x.shape[axis] // (x.size * size), 1), (slice(None),) * axis
    stored = np.empty_like(x, integer_dtype(fmt.low, fmt.high))
    for first in range(0, -(-x.shape[axis] // size), count):
        own_scales, own_zeros = (
            part[(*outer, slice(first, first + count))] if part.shape[axis] > 1 else part
            for part in (with_axes(scales, x.ndim), with_axes(zeros, x.ndim))
        )
        slab = (*outer, slice(first * size, (first + count) * size))
        stored[slab] = _steps(x[slab], fmt, own_scales, own_zeros, block, rounder)
    return stored


def _quotients(x: Array, scales: Array, block: Block | None) -> Array:
    """Divide x by its scales. A quotient never underflows to zero, so that directed rounding still sees it."""
    with np.errstate(over="ignore", under="ignore"):
        quotients = np.asarray(np.divide(x, spread(scales, x.shape, block), dtype=np.float64))
    lost = (quotients == 0) & (x != 0)
    return np.where(lost, np.copysign(TINY, quotients), quotients) if lost.any() else quotients


def _encoded(x: Array, fmt: Format, scales: Array, block: Block | None, rounder: Rounder) -> Array:
    scales = scales if scales.all() else np.where(scales == 0, 1.0, scales)
    scaling = None if fmt.has_own_encode else lookup.laid_out(x.shape, block, scales)
    if scaling and (codes := lookup.encode(fmt, x, rounder.rounding, True, scaling)) is not None:
        return codes
    return fmt.encode(_quotients(x, scales, block), rounder.rounding, True, rounder.seed, rounder.random_bits)


def _block(shape: tuple[int, ...], axis: int, granularity: Granularity) -> Block | None:
    name = granularity.strip().lower() if isinstance(granularity, str) else None
    if name == "tensor":
        return None
    if name not in (None, "channel", "token"):
        raise FormatError(f"unknown granularity '{name}'; {suggest(name, ['tensor', 'channel', 'token'])}")
    whole_vectors = along_axis(shape, axis, 1 << 62)
    if name:
        return whole_vectors
    sizes = np.asarray(granularity)
    if sizes.dtype.kind not in "iu" or sizes.shape not in ((), (2,)) or sizes.min() < 1:
        raise FormatError(f"granularity {granularity!r} is neither a positive group size nor a pair of them")
    if sizes.ndim == 0:
        return along_axis(shape, axis, int(sizes))
    if len(shape) < 2:
        raise FormatError(f"a 2-D block needs at least two axes, not shape {shape}")
    return (1,) * (len(shape) - 2) + tuple(
        min(size, max(n, 1)) for size, n in zip(sizes.tolist(), shape[-2:], strict=True)
    )


def _as_rows(x: Array, block: Block) -> Array:
    """One row for each block, with zeros where a ragged block ends."""
    counts = block_counts(x.shape, block)
    padded = np.pad(x, [(0, -n % size) for n, size in zip(x.shape, block, strict=True)])
    split = padded.reshape([n for pair in zip(counts, block, strict=True) for n in pair])
    order = [*range(0, split.ndim, 2), *range(1, split.ndim, 2)]
    return split.transpose(order).reshape(math.prod(counts), math.prod(block))
