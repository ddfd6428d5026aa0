"""What the bits in a test bench's memory mean, and how several numbers share one memory word."""

import math
import re
from dataclasses import dataclass

import numpy as np

from hwsim.arith.arrays import Array, integer_dtype, pattern_dtype
from hwsim.arith.modes import Choice
from hwsim.formats import Format, IntegerFormat, get_format
from hwsim.formats.packing import BitOrder
from hwsim.formats.spans import element_of

MAX_WORD_BITS = 1 << 16
_PIECE_BITS = 1 << 24


class ByteOrder(Choice):
    LITTLE = "little"
    BIG = "big"


@dataclass(frozen=True)
class Word:
    """One number of a port or a register: fixed point of any width, or a code of `format`.

    Arrays of words are in *stored* form: whole numbers of last places for fixed point, as Python's integers where
    int64 is too narrow, and unsigned codes otherwise.
    """

    bits: int
    signed: bool = True
    fraction_bits: int = 0
    format: Format | None = None

    @classmethod
    def of(cls, fmt: Format) -> "Word":
        fmt = element_of(fmt)
        if isinstance(fmt, IntegerFormat):
            return cls(fmt.bits, fmt.signed, fmt.fraction_bits)
        return cls(fmt.bits, False, 0, fmt)

    @classmethod
    def named(cls, name: str) -> "Word":
        """A format, or an integer of any width, such as int48."""
        if match := re.fullmatch(r"(u?)int([1-9]\d{0,3})", name.strip().lower()):
            return cls(int(match[2]), not match[1])
        return cls.of(get_format(name))

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the largest number in stored form."""
        low = -(1 << (self.bits - 1)) if self.signed else 0
        return low, low + (1 << self.bits) - 1

    @property
    def unit(self) -> str:
        return "LSB" if self.format is None else "ULP"

    def stored(self, patterns: Array) -> Array:
        """Convert unsigned patterns of exactly this width to stored form."""
        if not self.signed:
            return patterns
        if self.bits > 64:
            wide = patterns.astype(object)
            return np.asarray(wide - (wide >> (self.bits - 1) << self.bits), object)
        dtype = integer_dtype(*self.limits)
        spare = 8 * dtype.itemsize - self.bits
        signed = patterns.astype(pattern_dtype(self.bits), copy=False).view(dtype)
        return np.asarray(signed << spare >> spare) if spare else signed

    def patterns(self, stored: Array) -> Array:
        """The low `bits` of two's complement."""
        if self.bits > 64 or stored.dtype == object:
            wide = np.array([int(x) % (1 << self.bits) for x in stored.flat], object).reshape(stored.shape)
            return wide if self.bits > 64 else wide.astype(pattern_dtype(self.bits))
        return np.asarray(stored.astype(pattern_dtype(self.bits)) & (1 << self.bits) - 1)

    def values(self, stored: Array) -> Array:
        """Return the values as float64, which rounds fixed point of more than 53 bits."""
        if self.format is not None:
            return self.format.decode(stored)
        return np.asarray(np.ldexp(stored.astype(np.float64), -self.fraction_bits))

    def shown(self, stored: int) -> int | float | str:
        """One number as a report has it: fixed point in last places, and a NaN or an infinity with its code."""
        if self.format is None:
            return int(stored)
        value = float(self.format.decode(np.array([int(stored)]))[0])
        return value if math.isfinite(value) else f"{value} (0x{int(stored):x})"

    def __str__(self) -> str:
        if self.format is not None:
            return self.format.name
        stem = f"fixed{self.bits}_{self.fraction_bits}" if self.fraction_bits else f"int{self.bits}"
        return stem if self.signed else f"u{stem}"


@dataclass(frozen=True)
class Packing:
    """A memory word of `lanes` numbers, each extended to `lane_bits`. With `lsb`, the first has the lowest bits.

    Memory words are rows of bytes, the most significant first. `byte_order` is for raw binary files alone.
    """

    lane_bits: int
    lanes: int = 1
    lane_order: BitOrder = BitOrder.LSB
    byte_order: ByteOrder = ByteOrder.LITTLE

    @property
    def word_bits(self) -> int:
        return self.lane_bits * self.lanes

    @property
    def word_bytes(self) -> int:
        return -(-self.word_bits // 8)

    def words(self, stored: Array) -> Array:
        """Pack numbers that fill whole words into (count, word_bytes) bytes."""
        lanes = self._top_first(Word(self.lane_bits).patterns(stored).reshape(-1, self.lanes))
        return _regrouped(as_bytes(lanes, self.lane_bits), self.lanes, self.lane_bits, 1)

    def patterns(self, words: Array) -> Array:
        """The lanes of (count, word_bytes) words as unsigned patterns, in one run."""
        lanes = from_bytes(_regrouped(words, 1, self.word_bits, self.lanes))
        return self._top_first(lanes.reshape(-1, self.lanes)).reshape(-1)

    def _top_first(self, lanes: Array) -> Array:
        return lanes[:, ::-1] if self.lane_order is BitOrder.LSB else lanes


def as_bytes(patterns: Array, bits: int) -> Array:
    """A row of bytes for each unsigned pattern, the most significant first."""
    size = -(-bits // 8)
    if bits > 64:
        joined = b"".join(int(pattern).to_bytes(size, "big") for pattern in patterns.flat)
        return np.frombuffer(joined, np.uint8).reshape(-1, size)
    dtype = pattern_dtype(bits).newbyteorder(">")
    return np.ascontiguousarray(patterns, dtype).view(np.uint8).reshape(-1, dtype.itemsize)[:, dtype.itemsize - size :]


def from_bytes(rows: Array) -> Array:
    if rows.shape[1] > 8:
        return np.array([int.from_bytes(row.tobytes(), "big") for row in rows], object)
    dtype = pattern_dtype(8 * rows.shape[1])
    whole = np.zeros((len(rows), dtype.itemsize), np.uint8)
    whole[:, dtype.itemsize - rows.shape[1] :] = rows
    return whole.view(dtype.newbyteorder(">")).reshape(-1).astype(dtype)


def _regrouped(rows: Array, taken: int, bits: int, given: int) -> Array:
    """Join the low `bits` of every `taken` rows, and cut them into `given` rows of whole bytes."""
    new_bits = taken * bits // given
    size = -(-new_bits // 8)
    if taken == given or bits % 8 == new_bits % 8 == 0:
        return np.ascontiguousarray(rows).reshape(-1, size)
    step, pieces = taken * max(_PIECE_BITS // (taken * bits), 1), [np.empty((0, size), np.uint8)]
    for first in range(0, len(rows), step):
        digits = np.unpackbits(rows[first : first + step], axis=1)[:, -bits:].reshape(-1, new_bits)
        pieces.append(np.packbits(np.pad(digits, ((0, 0), (-new_bits % 8, 0))), axis=1))
    return np.concatenate(pieces)
