"""The fast paths for encoding and decoding.

Up to 16 bits, and in every mode but stochastic, encoding is a step function of a float64's bit pattern. Its steps
are found by asking the format's own slow path, so that kernel knows nothing of ties, signs or special values.
Ordinary floats of any width also have a pair of kernels that need no table.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hwsim.arith.arrays import Array, pattern_dtype, with_axes
from hwsim.arith.buffers import aligned, flat
from hwsim.arith.modes import Rounding
from hwsim.arith.threads import over_rows

if TYPE_CHECKING:
    from hwsim.formats.base import Format

CACHE = "_lookups"
# Below this many numbers, numpy is done before the tables are built and numba is loaded.
LEAST_SIZE = 1 << 12
CHUNK = 1024
_MOST_BUCKET_BITS = 7
_SIGN = np.uint64(1 << 63)


class Steps(NamedTuple):
    """Bit patterns from starts[i] on have codes[i].

    A pattern's bucket is its bits from `shift` up, and whether any lower one is set. buckets[b] is the step where
    the bucket begins, and `probes` halvings find the right one from there. With no probes it is the code itself.
    """

    buckets: Array
    shift: int
    probes: int
    starts: Array
    codes: Array


class Fields(NamedTuple):
    """The bit fields and the range of a signed float with subnormals."""

    mantissa_bits: int
    sign: int
    least_signed: int
    """1 where there is no −0, and else 0."""
    least_normal: float
    largest: float


class Powers(NamedTuple):
    """Each block's scale is `factor` times the power of two below its largest magnitude, from `least` to `most`."""

    block_size: int
    factor: float
    least: float
    most: float


class BlockLayout(NamedTuple):
    """A tensor as (outer, length, inner), with one scale for each `block` along the middle axis."""

    outer: int
    length: int
    inner: int
    block: int

    @classmethod
    def of(cls, shape: tuple[int, ...], block: tuple[int, ...] | None) -> "BlockLayout | None":
        """Return the layout of these blocks, or None if they cut more than one axis."""
        if block is None:
            return cls(1, math.prod(shape), 1, max(math.prod(shape), 1))
        axes = [axis for axis, size in enumerate(block) if size > 1] or [len(shape) - 1]
        spanned = slice(axes[0], axes[-1] + 1)
        if not shape or (len(axes) > 1 and shape[spanned] != block[spanned]):
            return None
        parts = shape[: spanned.start], shape[spanned], shape[spanned.stop :], block[spanned]
        return cls(*map(math.prod, parts))

    @property
    def blocks(self) -> int:
        return -(-self.length // self.block)


def laid_out(shape: tuple[int, ...], block: tuple[int, ...] | None, scales: Array) -> tuple[Array, BlockLayout] | None:
    """Pair a `QTensor`'s scales with their layout for the kernels. Return None if no layout fits them."""
    scales = with_axes(scales, len(shape))
    sizes = zip(shape, block or (1,) * len(shape), scales.shape, strict=True)
    layout = BlockLayout.of(
        shape, None if scales.size == 1 else tuple(n if have == 1 else size for n, size, have in sizes)
    )
    return layout and (scales, layout)


def steps_of(fmt: "Format", mode: Rounding, saturate: bool) -> Steps:
    cache: dict[tuple[Rounding, bool], Steps] = vars(fmt).setdefault(CACHE, {})
    if (mode, saturate) not in cache:
        marks = np.unique(np.concatenate([edges(fmt, False), edges(fmt, True)]))
        patterns = np.concatenate([marks, marks | _SIGN])
        with np.errstate(invalid="ignore"):
            codes = fmt.codes_or_none(patterns.view(np.float64), mode, saturate)
        changes = np.append(True, codes[1:] != codes[:-1])
        cache[mode, saturate] = _with_buckets(patterns[changes], codes[changes].astype(np.int32))
    return cache[mode, saturate]


def edges(fmt: "Format", negative: bool) -> Array:
    """The patterns of every magnitude at which the code could change."""
    magnitudes = np.abs(np.append(fmt.value_table[np.isfinite(fmt.value_table)], 0.0))
    with np.errstate(all="ignore"):
        gap = fmt.half_lines[negative].gap(magnitudes)
    marks = np.abs(np.concatenate([magnitudes, gap.outer, gap.midpoint, [math.inf]]))
    patterns = marks[~np.isnan(marks)].view(np.uint64)
    return np.concatenate([patterns, patterns + np.uint64(1)])


def _bucket(patterns: Array, shift: int) -> Array:
    low_bits = patterns & np.uint64((1 << shift) - 1)
    return np.asarray(2 * (patterns >> np.uint64(shift)).astype(np.int64) + (low_bits != 0))


def _with_buckets(starts: Array, codes: Array) -> Steps:
    """The coarsest buckets that leave the fewest probes."""

    def probes(shift: int) -> int:
        inside = starts[starts & np.uint64((1 << shift) - 1) > 1]
        return int(np.unique(_bucket(inside, shift), return_counts=True)[1].max(initial=0)).bit_length()

    shift = min(range(52, 51 - _MOST_BUCKET_BITS, -1), key=probes)
    # A step that begins inside a bucket is the first step of the next one.
    first_buckets = _bucket(starts, shift) + (starts & np.uint64((1 << shift) - 1) > 1)
    count = probes(shift)
    lengths = np.diff(first_buckets, append=2 << (64 - shift))
    buckets = np.repeat(np.arange(len(starts), dtype=np.int32) if count else codes, lengths)
    padding = (0, 1 << count)
    return Steps(buckets, shift, count, np.pad(starts, padding, "edge"), np.pad(codes, padding, "edge"))


def _lanes(fields: Fields, numbers: np.dtype, scales: Array) -> np.dtype:
    """float32 is twice as fast. It serves where every step is as exact in it as in float64."""
    from hwsim.formats import kernels

    is_narrow = (
        numbers == np.float32
        and fields.mantissa_bits < 22
        and 2.0**-100 < fields.least_normal < fields.largest < 2.0**100
    )
    return np.dtype(np.float32 if is_narrow and kernels.are_float32_powers(scales.view(np.int64)) else np.float64)


def _by_fields(kernel: Callable[..., bool], lanes: np.dtype, given: tuple[Any, ...], dtype: DTypeLike) -> Array | None:
    """Run a float kernel on the vector `given[0]`. Return None if it meets a number that it cannot convert."""
    from hwsim.arith.tile import Shape, instruction_sets
    from hwsim.formats import kernels

    def converted(isa: str) -> Array | None:
        shape, out = Shape(isa, 8 * lanes.itemsize, rows=1, vectors=2), np.empty(len(given[0]), dtype)

        def work(first: int, end: int) -> bool:
            spread = aligned(CHUNK, lanes)
            spread[:] = 1  # The last vector reads past the last scale.
            return kernel(shape, *given, first * CHUNK, min(end * CHUNK, out.size), spread, out)

        return out if all(over_rows(work, -(-out.size // CHUNK), CHUNK)) else None

    return kernels.CHECK(instruction_sets()[0], converted)


def encode(
    fmt: "Format", x: Array, mode: Rounding, saturate: bool, scaling: tuple[Array, BlockLayout] | None = None
) -> Array | None:
    """Encode x / scales, for float32 or float64. Return None if x needs the slow path, which also raises errors."""
    fields = fmt.float_fields if mode is Rounding.NEAREST_EVEN and saturate else None
    if x.size < LEAST_SIZE or mode is Rounding.STOCHASTIC or (fmt.bits > 16 and fields is None):
        return None
    from hwsim.formats import kernels

    scales, layout = scaling or (np.empty(0), BlockLayout(1, x.size, 1, x.size))
    given, dtype = (flat(x), flat(scales), layout), pattern_dtype(fmt.bits)
    codes = fields and _by_fields(kernels.encode_float, _lanes(fields, x.dtype, given[1]), (*given, fields), dtype)
    if codes is not None:
        return codes.reshape(x.shape)
    if fmt.bits > 16:
        return None
    steps, codes = steps_of(fmt, mode, bool(saturate)), np.empty(x.size, dtype)

    def work(first: int, end: int) -> int:
        quotients = aligned(CHUNK, np.float64)
        return kernels.encode(
            *given, steps, first, end, quotients, quotients.view(np.uint64), aligned(CHUNK, np.uint32), codes
        )

    return codes.reshape(x.shape) if min(over_rows(work, x.size, 1)) >= 0 else None


def encode_under_powers(fmt: "Format", x: Array, layout: BlockLayout, powers: Powers) -> tuple[Array, Array] | None:
    """Return the nearest codes and a vector of power-of-two scales, or None if x needs the general path."""
    fields, size = fmt.float_fields, powers.block_size
    # With a factor below 1, the least scale serves every block whose largest number is subnormal in float32.
    fits = 2.0**-100 < powers.factor < 1 and 2.0**-127 <= powers.least <= powers.most <= 2.0**127
    if x.size < LEAST_SIZE or fields is None or not fits or layout.inner > 1 or layout.length % size:
        return None
    from hwsim.arith.tile import Shape, instruction_sets
    from hwsim.formats import kernels

    line = partial(Shape, bits=32, rows=1, vectors=2)
    if size % line(instruction_sets()[0]).cols or _lanes(fields, x.dtype, flat(np.ones(1))) != np.float32:
        return None

    def encoded(isa: str) -> tuple[Array, Array] | None:
        scales, codes = np.empty(x.size // size), np.empty(x.size, pattern_dtype(fmt.bits))
        work = partial(kernels.encode_under_powers, line(isa), flat(x), fields, powers)
        is_done = all(over_rows(lambda first, end: work(first, end, scales, codes), len(scales), size))
        return (codes.reshape(x.shape), scales) if is_done else None

    return kernels.CHECK(instruction_sets()[0], encoded)


def decode(fmt: "Format", codes: Array, scaling: tuple[Array, BlockLayout], dtype: np.dtype) -> Array | None:
    """Compute value·scale in float64 and round it to `dtype`. Return None if the codes need the slow path."""
    fields = fmt.float_fields
    if codes.size < LEAST_SIZE or (fmt.bits > 16 and fields is None):
        return None
    from hwsim.formats import kernels

    given = flat(codes), flat(scaling[0]), scaling[1]
    out = fields and _by_fields(kernels.decode_float, _lanes(fields, dtype, given[1]), (*given, fields), dtype)
    if out is not None:
        return out.reshape(codes.shape)
    if fmt.bits > 16:
        return None
    table, out = fmt.value_table, np.empty(codes.size, dtype)
    over_rows(
        lambda first, end: kernels.decode(*given, table, first, end, aligned(CHUNK, np.float64), out), out.size, 1
    )
    return out.reshape(codes.shape)


def largest_magnitudes(x: Array, layout: BlockLayout) -> Array:
    """Return the largest magnitude of each block as a vector, with NaN where the block holds one."""
    from hwsim.formats import kernels

    patterns, rows = flat(x).view(f"i{x.itemsize}"), layout.outer * layout.blocks
    mask, out = np.array([np.iinfo(patterns.dtype).max], patterns.dtype), np.zeros(rows * layout.inner, patterns.dtype)
    over_rows(lambda i, j: kernels.largest(patterns, mask, layout, i, j, out), rows, layout.block * layout.inner)
    return out.view(x.dtype)
