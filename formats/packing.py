"""Codes of any width as dense bytes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array, as_numbers, locate, pattern_dtype
from hwsim.arith.modes import Choice
from hwsim.errors import FormatError
from hwsim.formats.base import Format, whole
from hwsim.formats.exchange import as_patterns
from hwsim.formats.registry import get_format

MAX_WIDTH = 1 << 16
# Codes at a time: a multiple of 8, so that each piece fills whole bytes.
_PIECE = 1 << 15


class BitOrder(Choice):
    MSB = "msb"
    """The first code's top bit is the first byte's top bit."""
    LSB = "lsb"
    """The first code's lowest bit is the first byte's lowest bit."""


def _width(bits: int | str | Format) -> int:
    return get_format(bits).bits if isinstance(bits, str | Format) else whole(bits, "the width", 1, MAX_WIDTH)


def _checked(codes: ArrayLike, width: int) -> Array:
    # numpy would make floats of a list with integers on both sides of 2**63.
    given = as_patterns(np.array(codes, object) if width > 53 and isinstance(codes, list | tuple) else codes, width)
    given = given.astype(np.float64) if given.dtype == np.float32 else given
    exact = given.astype(object) if width > 53 else given
    with np.errstate(invalid="ignore"):
        is_code = np.asarray((exact >= 0) & (exact <= (1 << width) - 1), bool)
        bad = ~(is_code & (given == np.floor(given))) if given.dtype.kind == "f" else ~is_code
    if bad.any():
        raise FormatError(f"{locate(bad, given, 'codes')} is not an unsigned pattern of {width} bits")
    return given.reshape(-1)


def pack(codes: ArrayLike, bits: int | str | Format, order: str = "msb") -> bytes:
    """Codes in C order with no gaps; zeros fill the last byte. `bits` is a width or a format."""
    width, is_msb = _width(bits), BitOrder.parse(order) is BitOrder.MSB
    flat = _checked(codes, width)
    if width > 64:
        return pack_slowly([int(code) for code in flat], width, is_msb)
    words = flat.astype(pattern_dtype(width).newbyteorder(">" if is_msb else "<"))
    bit_order: Any = "big" if is_msb else "little"
    pieces = []
    for first in range(0, len(words), _PIECE):
        stream = np.unpackbits(words[first : first + _PIECE].view(np.uint8), bitorder=bit_order)
        rows = stream.reshape(-1, 8 * words.itemsize)
        pieces.append(np.packbits(rows[:, -width:] if is_msb else rows[:, :width], bitorder=bit_order).tobytes())
    return b"".join(pieces)


def unpack(data: Any, bits: int | str | Format, count: int | None = None, order: str = "msb") -> Array:
    """The first `count` codes in bytes or a uint8 array: unsigned integers, or Python's above 64 bits.

    Without `count`, as many as fit; below 8 bits that may include the last byte's filling.
    """
    width, is_msb, raw = _width(bits), BitOrder.parse(order) is BitOrder.MSB, _as_bytes(data)
    most = 8 * len(raw) // width
    if count is None and 8 * len(raw) - most * width >= 8:
        raise FormatError(f"{len(raw):,} bytes end in the middle of a {width}-bit code; pass count to read fewer")
    count = most if count is None else whole(count, f"in {len(raw):,} bytes, the count of {width}-bit codes", 0, most)
    if width > 64:
        return np.array(unpack_slowly(raw.tobytes(), width, count, is_msb), object)
    dtype, codes = pattern_dtype(width).newbyteorder(">" if is_msb else "<"), np.empty(count, pattern_dtype(width))
    bit_order: Any = "big" if is_msb else "little"
    for first in range(0, count, _PIECE):
        length = min(_PIECE, count - first)
        piece = raw[first * width // 8 :][: _PIECE * width // 8]
        stream = np.unpackbits(piece, count=length * width, bitorder=bit_order)
        rows = np.zeros((length, 8 * dtype.itemsize), np.uint8)
        rows[:, slice(-width, None) if is_msb else slice(width)] = stream.reshape(length, width)
        codes[first : first + length] = np.packbits(rows, bitorder=bit_order).view(dtype)
    return codes


def _as_bytes(data: Any) -> Array:
    if isinstance(data, bytes | bytearray | memoryview):
        return np.frombuffer(bytes(data), np.uint8)
    array = None if isinstance(data, str) else as_numbers(data, "data")
    if array is None or array.dtype != np.uint8:
        raise FormatError(f"unpack takes bytes or a uint8 array, not {getattr(array, 'dtype', type(data).__name__)}")
    return array.reshape(-1)


def pack_slowly(codes: list[int], width: int, is_msb: bool) -> bytes:
    """The definition. `lsb` is `msb` from the other end: the bytes are one little-endian number."""
    from bitstring import Bits

    filling = Bits.from_zeros(-len(codes) * width % 8)
    fields = [Bits(u=code, length=width) for code in codes]
    packed: bytes = Bits.from_joined([*fields, filling] if is_msb else [filling, *fields[::-1]]).to_bytes()
    return packed if is_msb else packed[::-1]


def unpack_slowly(data: bytes, width: int, count: int, is_msb: bool) -> list[int]:
    from bitstring import Bits

    stream = Bits.from_bytes(data if is_msb else data[::-1])
    starts = (i * width if is_msb else len(stream) - (i + 1) * width for i in range(count))
    return [stream[start : start + width].u for start in starts]
