"""Raw binary words."""

import os

import numpy as np

from hwsim.errors import DataError
from hwsim.verify.measurements import text
from hwsim.verify.measurements.contents import Patterns
from hwsim.verify.measurements.limits import MAX_ARRAY_BYTES, check_size
from hwsim.verify.words import ByteOrder, Packing


def is_raw(path: str, packing: Packing | None, count: int | None) -> bool:
    """A .bin file may also be binary digits."""
    suffix = text.suffix_of(path)
    if suffix != ".bin":
        return suffix == ".raw"
    if not text.is_text(path):
        return True
    if packing is None or count is None:
        return False
    # A few raw bytes may all be printable. Text of just their length gives itself away by its words.
    words = -(-count // packing.lanes)
    if os.path.getsize(path) != words * packing.word_bytes:
        return False
    content = text.all_bytes(path, MAX_ARRAY_BYTES)
    return not content.endswith(b"\n") or len(content.split()) not in (count, words)


def read_raw(path: str, packing: Packing | None) -> Patterns:
    if packing is None:
        raise DataError(f"{path} is raw binary, which does not say how wide its numbers are; give --bits")
    data, size = text.all_bytes(path, MAX_ARRAY_BYTES), packing.word_bytes
    check_size(path, len(data) // size, size)
    if not data:
        raise DataError(f"{path} holds no numbers")
    if len(data) % size:
        raise DataError(f"{path} ends inside a word: it has {len(data):,} bytes, and a word has {size}")
    rows = np.frombuffer(data, np.uint8).reshape(-1, size)
    return Patterns(
        path=path,
        items=rows[:, ::-1] if packing.byte_order is ByteOrder.LITTLE else rows,
        shape=(len(rows),),
        where=lambda index: f"{path}, byte {index * size}",
        notes=(f"read as raw {packing.byte_order}-endian words of {size} bytes",) if size > 1 else (),
        bits=8 * size,
        spare_bits=8 * size - packing.word_bits,
    )
