"""Cutting memory words into their lanes."""

from dataclasses import replace

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.formats.packing import BitOrder
from hwsim.verify.measurements.contents import Patterns
from hwsim.verify.measurements.limits import check_size
from hwsim.verify.measurements.reading import Reading
from hwsim.verify.words import MAX_WORD_BITS, ByteOrder, Packing, Word, as_bytes


def packing_of(reading: Reading, stated: Packing | None, word: Word | None) -> Packing | None:
    """The flags over the manifest. Without either, a lane is taken to be as wide as the word."""
    lane_bits = reading.bits or (stated.lane_bits if stated else word.bits if word else None)
    if lane_bits is None:
        return None
    base = stated or Packing(lane_bits)
    packing = Packing(
        lane_bits,
        reading.lanes or base.lanes,
        BitOrder(reading.lane_order or base.lane_order),
        ByteOrder(reading.byte_order or base.byte_order),
    )
    if packing.word_bits > MAX_WORD_BITS:
        raise DataError(f"{packing.lanes} lanes of {lane_bits} bits are over the limit of {MAX_WORD_BITS:,} bits")
    return packing


def fitted(packing: Packing | None, reading: Reading, words: Patterns) -> Packing:
    """Where only the number of lanes was given, they share the width that the file's words have."""
    lanes = reading.lanes or 1
    if packing and (not words.is_fixed_width or 0 <= words.bits - packing.word_bits <= words.spare_bits):
        return packing
    if not words.is_fixed_width or words.bits % lanes:
        raise DataError(f"{words.where(0)}: cannot tell how {words.bits} bits make {lanes} lanes; give --bits")
    return Packing(words.bits // lanes, lanes, BitOrder(reading.lane_order or BitOrder.LSB))


def unpacked(words: Patterns, packing: Packing) -> Patterns:
    lanes, bits, where = packing.lanes, packing.word_bits, words.where
    check_size(words.path, len(words) * lanes, -(-packing.lane_bits // 8))
    if words.is_fixed_width and words.bits < bits:
        raise DataError(
            f"{where(0)}: a word of {words.bits} bits cannot hold {lanes} lanes of {packing.lane_bits}; "
            "check --lanes and --bits"
        )
    spare_bytes, spare_bits = divmod(max(8 * words.items.shape[1] - bits, 0), 8)
    too_wide = np.asarray(words.items[:, :spare_bytes].any(axis=1))
    if spare_bits:
        too_wide |= words.items[:, spare_bytes] >> (8 - spare_bits) != 0
    if too_wide.any():
        words.refuse(
            too_wide, lambda _: f"the word is wider than {lanes} × {packing.lane_bits} bits; check --lanes and --bits"
        )
    return replace(
        words,
        items=_lanes(words.items, packing),
        unknown=None if words.unknown is None else _lanes(words.unknown, packing, extends=True),
        shape=(*words.shape[:-1], words.shape[-1] * lanes),
        where=where if lanes == 1 else lambda index: f"{where(index // lanes)}, lane {index % lanes}",
        bits=packing.lane_bits,
        spare_bits=0,
        is_fixed_width=True,
        has_signs=False,
    )


def _lanes(rows: Array, packing: Packing, extends: bool = False) -> Array:
    if (missing := packing.word_bytes - rows.shape[1]) > 0:
        filling = (rows[:, :1] >> 7) * np.uint8(255 * extends)
        rows = np.hstack([np.repeat(filling, missing, axis=1), rows])
    rows = rows[:, -packing.word_bytes :].copy()
    rows[:, 0] &= 255 >> (-packing.word_bits % 8)
    if packing.lane_bits % 8:
        return as_bytes(packing.patterns(rows), packing.lane_bits)
    lanes = rows.reshape(len(rows), packing.lanes, -1)
    return (lanes[:, ::-1] if packing.lane_order is BitOrder.LSB else lanes).reshape(-1, packing.lane_bits // 8)
