"""One tensor as a file of each type, and back. All text in them is ours: names come from `safe_name`."""

import binascii
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array, integer_dtype, pattern_dtype
from hwsim.io import arrays as npy
from hwsim.io.text import MAX_FILE_BYTES
from hwsim.verify.exports.layout import FileType
from hwsim.verify.measurements import Reading, read_measurement
from hwsim.verify.words import ByteOrder, Packing, Word, as_bytes, from_bytes

SUFFIXES = dict(zip(FileType, (".hex", ".memb", ".coe", ".mif", ".bin", ".npy", ".h"), strict=True))
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_PIECE_BITS = 1 << 24
_C_LINE = 12


class Memory(NamedTuple):
    """What a file is to hold."""

    identifier: str
    word: Word
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    packing: Packing

    @property
    def depth(self) -> int:
        return math.prod(self.shape[:-1]) * -(-self.shape[-1] // self.packing.lanes)

    @property
    def caption(self) -> str:
        lanes = self.packing.lanes
        axes = "".join(f"[{axis}={n}]" for axis, n in zip(self.axes, self.shape, strict=True))
        packed = f", {lanes} lanes each, the first at the {self.packing.lane_order}" if lanes > 1 else ""
        kind = "".join(c if c.isascii() and c.isalnum() else "_" for c in str(self.word))
        return f"{self.identifier} {axes} {kind}: {self.depth} words of {self.packing.word_bits} bits{packed}"

    def pieces(self, stored: Array) -> Iterator[tuple[int, Array]]:
        """Yield its words in pieces, with their addresses. Each row begins a word, and zeros fill its last one."""
        lanes = self.packing.lanes
        if spare := -stored.shape[-1] % lanes:
            stored = np.concatenate([stored, np.zeros((*stored.shape[:-1], spare), stored.dtype)], -1)
        flat, step = stored.reshape(-1), max(_PIECE_BITS // self.packing.word_bits, 1)
        for first in range(0, self.depth, step):
            yield first, self.packing.words(flat[first * lanes : (first + step) * lanes])

    def shaped(self, lanes: Array) -> Array:
        """Give lanes the tensor's shape, without the zeros that fill each row's last word."""
        return lanes.reshape(*self.shape[:-1], -1)[..., : self.shape[-1]]

    def unpacked(self, words: Array) -> Array:
        lane = Word(self.packing.lane_bits, self.word.signed)
        return self.shaped(lane.stored(self.packing.patterns(words)))


def write_file(path: Path, kind: FileType, memory: Memory, stored: Array) -> None:
    with open(path, "xb") as file:
        if kind is FileType.NPY:
            np.save(file, _as_npy(memory, stored))
        else:
            file.writelines(_WRITERS[kind](memory, stored))


def read_file(path: Path, kind: FileType, memory: Memory, as_a_dump: bool = False) -> Array:
    """Read what `write_file` wrote, in stored form. With `as_a_dump`, hex goes through the reader for dumps."""
    if kind is FileType.HEX and not as_a_dump:
        return memory.unpacked(_from_hex(path, memory))
    if kind is FileType.NPY:
        array = read_npy(path)
        if memory.word.bits > 64:
            array = memory.word.stored(from_bytes(array.reshape(-1, array.shape[-1])[:, ::-1]))
        return np.asarray(array).reshape(memory.shape)
    if kind is FileType.RAW:
        words = np.fromfile(path, np.uint8).reshape(memory.depth, memory.packing.word_bytes)
        return memory.unpacked(_in_byte_order(words, memory.packing))
    if kind is FileType.C:
        return _from_c(path.read_text(), memory)
    lane = Word(memory.packing.lane_bits, memory.word.signed)
    reading = Reading(radix="bin" if kind is FileType.BIN else "hex")
    count = memory.depth * memory.packing.lanes
    return memory.shaped(read_measurement(path, lane, reading, packing=memory.packing, count=count).stored)


def read_npy(path: Path) -> Array:
    """Return a writable array, as the readers of the other file types do."""
    return npy.StoredArray(path).whole(MAX_FILE_BYTES).copy()


def _as_npy(memory: Memory, stored: Array) -> Array:
    """Numbers too wide for numpy get a last axis of little-endian bytes."""
    word = memory.word
    if word.bits > 64:
        return np.ascontiguousarray(as_bytes(word.patterns(stored), word.bits)[:, ::-1]).reshape(*memory.shape, -1)
    return np.ascontiguousarray(stored, integer_dtype(*word.limits) if word.signed else pattern_dtype(word.bits))


def _hex(words: Array, bits: int) -> Array:
    digits = _HEX_DIGITS[np.stack([words >> 4, words & 15], -1)].reshape(len(words), -1)
    return np.asarray(digits[:, -((bits + 3) // 4) :])


def _from_hex(path: Path, memory: Memory) -> Array:
    with open(path, "rb") as file:
        file.readline()
        lines = np.fromfile(file, np.uint8).reshape(memory.depth, -(-memory.packing.word_bits // 4) + 1)
    digits = np.full((memory.depth, 2 * memory.packing.word_bytes), ord("0"), np.uint8)
    digits[:, 1 - lines.shape[1] :] = lines[:, :-1]
    del lines
    return np.frombuffer(binascii.unhexlify(digits.data), np.uint8).reshape(memory.depth, -1)


def _binary(words: Array, bits: int) -> Array:
    return np.asarray(np.unpackbits(words, axis=1)[:, -bits:] + ord("0"), np.uint8)


def _lines(*columns: Array | bytes) -> bytes:
    count = next(len(column) for column in columns if not isinstance(column, bytes))
    parts = [np.tile(np.frombuffer(x, np.uint8), (count, 1)) if isinstance(x, bytes) else x for x in columns]
    return np.concatenate(parts, 1).tobytes()


def _readmem(digits: Callable[[Array, int], Array]) -> Callable[[Memory, Array], Iterator[bytes]]:
    def text(memory: Memory, stored: Array) -> Iterator[bytes]:
        yield f"// {memory.caption}\n".encode()
        yield from (_lines(digits(words, memory.packing.word_bits), b"\n") for _, words in memory.pieces(stored))

    return text


def _coe(memory: Memory, stored: Array) -> Iterator[bytes]:
    yield f"; {memory.caption}\nmemory_initialization_radix=16;\nmemory_initialization_vector=\n".encode()
    for first, words in memory.pieces(stored):
        lines = _lines(_hex(words, memory.packing.word_bits), b",\n")
        yield lines if first + len(words) < memory.depth else lines[:-2] + b";\n"


def _mif(memory: Memory, stored: Array) -> Iterator[bytes]:
    bits, address_bits = memory.packing.word_bits, max((memory.depth - 1).bit_length(), 1)
    yield (
        f"-- {memory.caption}\nDEPTH = {memory.depth};\nWIDTH = {bits};\n"
        "ADDRESS_RADIX = HEX;\nDATA_RADIX = HEX;\nCONTENT\nBEGIN\n"
    ).encode()
    for first, words in memory.pieces(stored):
        addresses = _hex(as_bytes(np.arange(first, first + len(words)), address_bits), address_bits)
        yield _lines(addresses, b" : ", _hex(words, bits), b";\n")
    yield b"END;\n"


def _in_byte_order(words: Array, packing: Packing) -> Array:
    return words if packing.byte_order is ByteOrder.BIG else words[:, ::-1]


def _raw(memory: Memory, stored: Array) -> Iterator[bytes]:
    return (_in_byte_order(words, memory.packing).tobytes() for _, words in memory.pieces(stored))


def _is_signed_in_c(memory: Memory) -> bool:
    return memory.word.signed and memory.packing.lanes == 1 and memory.packing.word_bits <= 64


def _c(memory: Memory, stored: Array) -> Iterator[bytes]:
    """Single signed numbers are decimals, other words are hex, and those over 64 bits are rows of bytes."""
    packing, guard = memory.packing, f"HWSIM_{memory.identifier.upper()}_H"
    is_wide = packing.word_bits > 64
    bits = 8 if is_wide else 8 * pattern_dtype(packing.word_bits).itemsize
    kind = f"{'' if _is_signed_in_c(memory) else 'u'}int{bits}_t"
    length = f"[{memory.depth * (packing.word_bytes if is_wide else 1)}]"
    bytes_note = f"; {packing.word_bytes} bytes a word, {packing.byte_order}-endian" if is_wide else ""
    yield (
        f"/* {memory.caption}{bytes_note} */\n#ifndef {guard}\n#define {guard}\n#include <stdint.h>\n\n"
        f"static const {kind} {memory.identifier}{length} = {{\n"
    ).encode()
    for _, words in memory.pieces(stored):
        numbers = _in_byte_order(words, packing).reshape(-1) if is_wide else from_bytes(words)
        if _is_signed_in_c(memory):
            # C has no literal for the least int64: its magnitude is too large to be negated.
            signed = Word(packing.word_bits).stored(numbers).tolist()
            texts = [str(x) if x > -(1 << 63) else "INT64_MIN" for x in signed]
        else:
            texts = [f"0x{x:0{bits // 4}x}" for x in numbers.tolist()]
        yield "".join(f"    {', '.join(texts[i : i + _C_LINE])},\n" for i in range(0, len(texts), _C_LINE)).encode()
    yield b"};\n\n#endif\n"


def _from_c(text: str, memory: Memory) -> Array:
    body = text[text.index("{") + 1 : text.index("}")].replace("INT64_MIN", str(-(1 << 63)))
    numbers, packing = [int(literal, 0) for literal in body.split(",")[:-1]], memory.packing
    if _is_signed_in_c(memory):
        return memory.shaped(np.array(numbers, np.int64))
    if packing.word_bits > 64:
        return memory.unpacked(_in_byte_order(np.array(numbers, np.uint8).reshape(memory.depth, -1), packing))
    return memory.unpacked(as_bytes(np.array(numbers, np.uint64), packing.word_bits))


_WRITERS = {
    FileType.HEX: _readmem(_hex),
    FileType.BIN: _readmem(_binary),
    FileType.COE: _coe,
    FileType.MIF: _mif,
    FileType.RAW: _raw,
    FileType.C: _c,
}
