"""From a file of any kind to the numbers that it holds, with packed words cut into their lanes."""

import codecs
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, FileError
from hwsim.formats.packing import BitOrder
from hwsim.io import StrPath, text
from hwsim.io.tables import WORKBOOK_SUFFIX
from hwsim.verify.measurements import array_files, c_arrays, memory_files, waveforms
from hwsim.verify.measurements.contents import (
    MAX_ARRAY_BYTES,
    NO_FLAGS,
    RADIXES,
    Patterns,
    Reading,
    Scalars,
    check_size,
    shown,
)
from hwsim.verify.measurements.layout import column_of, find_layout, listed
from hwsim.verify.measurements.meaning import Meaning, as_patterns, narrowest
from hwsim.verify.measurements.parsing import parse
from hwsim.verify.measurements.tokens import Source
from hwsim.verify.words import MAX_WORD_BITS, ByteOrder, Packing, Word, as_bytes

_DUMP_SUFFIXES = (".hex", ".memh", ".memb", ".mem", ".mti", ".dec", ".txt", ".dat", ".bin", ".raw")
_TABLE_SUFFIXES = (".csv", ".tsv", WORKBOOK_SUFFIX)
SUFFIXES = (*_DUMP_SUFFIXES, *_TABLE_SUFFIXES, *array_files.ARRAY_SUFFIXES, ".coe", ".mif", ".h", ".vcd")


@dataclass(frozen=True)
class Measurement:
    path: str
    word: Word
    stored: Array
    """The numbers, flat and in the word's stored form, with 0 where unknown. Fixed point may exceed its limits."""
    unknown: Array | None
    shape: tuple[int, ...]
    """An array's own shape, or (lines, numbers a line) if all lines are alike, or else (count,)."""
    notes: tuple[str, ...]
    """What was assumed."""
    _where: Callable[[int], str] = field(repr=False, compare=False)

    def where(self, index: int) -> str:
        """The file and the place in it of one of `stored`. This may read the file again."""
        return self._where(int(index))


def read_measurement(
    path: StrPath,
    word: Word | None,
    reading: Reading = NO_FLAGS,
    *,
    packing: Packing | None = None,
    count: int | None = None,
    rounds: bool = False,
) -> Measurement:
    """The numbers in a file, as `word`, or as the file's own type if that is None.

    `packing` is what a manifest says, and `reading` overrides it. `count` is how many numbers there must be.
    With `rounds`, a number that the word cannot hold is rounded to nearest even, and is no error.
    """
    name, layout = os.fspath(path), packing_of(reading, packing, word)
    if is_raw := is_raw_file(name, layout, count):
        # Nothing tells whether 18 bits were kept in three bytes or in four.
        is_open = layout is not None and not (packing or reading.bits) and layout.lane_bits not in (8, 16, 32, 64)
        contents: Patterns | Scalars = read_raw(name, None if is_open else layout)
    else:
        contents = _contents(name, word, reading, layout, count)
    if reading.skip >= len(contents):
        raise DataError(f"{contents.where(len(contents) - 1)}: the file ends here, before --skip {reading.skip} does")
    contents = contents.span(reading.skip, len(contents))

    per_word = reading.lanes or (packing.lanes if packing else 1)
    if per_word > 1 and (is_raw or _is_packed(contents, reading, layout, count)):
        if isinstance(contents, Scalars):
            contents = _as_words(contents, layout)
        if not (layout and (packing or reading.bits or is_raw)):
            layout = fitted(layout, reading, contents)
        contents = unpacked(contents, layout)
        reading = replace(reading, bits=_narrow_lane(layout, word))
    else:
        per_word = 1
        if is_raw and layout:
            reading = replace(reading, bits=reading.bits or _narrow_lane(layout, word))
    if count is not None:
        _check_count(contents, count, per_word, reading)
        contents = contents.span(0, count)

    word, found = Meaning(word, reading, rounds).of(contents)
    unknown = found.unknown if found.unknown is not None and found.unknown.any() else None
    return Measurement(name, word, narrowest(found.items, word), unknown, found.shape, found.notes, found.where)


def _narrow_lane(packing: Packing, word: Word | None) -> int | None:
    """A lane that is wider than the word may be extended either way, which `--bits` would rule out."""
    return packing.lane_bits if word is None or packing.lane_bits < word.bits else None


def _contents(
    path: str, word: Word | None, reading: Reading, packing: Packing | None, count: int | None
) -> Patterns | Scalars:
    suffix = text.suffix_of(path)
    if suffix == ".vcd":
        return waveforms.read_signal(path, reading)
    if suffix in array_files.ARRAY_SUFFIXES:
        return array_files.read_numbers(path, reading.name)
    widths: tuple[int, ...] = ()
    if packing:
        widths = (reading.bits or (word.bits if word else packing.lane_bits), packing.lane_bits, packing.word_bits)
    exact = word is not None and word.format is None and word.bits > 50
    return parse(_source(path, suffix, reading, count), RADIXES.get(reading.radix or ""), widths, exact)


def _source(path: str, suffix: str, reading: Reading, count: int | None) -> Source:
    if suffix == ".coe":
        return memory_files.coe_source(path)
    if suffix == ".mif":
        return memory_files.mif_source(path)
    if suffix in (".h", ".c"):
        return c_arrays.c_source(path, reading.name)
    head = "" if suffix == WORKBOOK_SUFFIX else "\n".join(text.head(path, 20))
    if saved_memory := memory_files.modelsim_source(path, head):
        return saved_memory
    if suffix not in _TABLE_SUFFIXES and reading.name is None:
        start = re.sub(r"(?s)(//|#)[^\n]*|/\*.*?(\*/|\Z)", "", head)
        if re.match(r"\s*:[\dA-F]{10,}\s", start + "\n", re.I):
            raise DataError(f"{path} is Intel HEX, which is not read; convert it with objcopy -I ihex -O verilog")
        if not re.search(r'[;",]', start):
            return Source(path)
        if not re.search(r'[;"]', start) and re.match(r"\s*(@|0[xX]|-?\d*')", start):
            return Source(path, separator=",")
    if reading.clock or reading.valid:
        raise DataError(f"{path} is a table, and --clock and --valid sample only a VCD; save the capture as .vcd")
    layout = find_layout(path, reading)
    if reading.name is not None:
        return layout.source(column_of(path, layout.names, layout.width, reading.name))
    source = layout.source(None)
    if not layout.is_matrix and (count is None or sum(map(len, source.batches())) != count + reading.skip):
        raise DataError(f"{path} has the columns {listed(layout.names)}; give --name")
    return source


def _is_packed(contents: Patterns | Scalars, reading: Reading, packing: Packing | None, count: int | None) -> bool:
    if isinstance(contents, Scalars):
        return reading.lanes is not None and contents.is_whole and len(contents) != count
    if packing is None or (contents.bits >= packing.word_bits and (contents.is_fixed_width or len(contents) != count)):
        return True
    if count is None:
        return reading.lanes is not None or contents.bits - contents.spare_bits > packing.lane_bits
    # With a wrong count as well, the nearer reading gives the more useful error.
    return abs(len(contents) - count) > abs(len(contents) - -(-count // packing.lanes)) or (
        count == 1 and contents.bits - contents.spare_bits > packing.lane_bits
    )


def _as_words(integers: Scalars, packing: Packing | None) -> Patterns:
    if packing is None:
        raise DataError(f"{integers.path}: integers do not say how wide their lanes are; give --bits")
    items, bits = integers.items, packing.word_bits
    if (bad := (items < -(1 << (bits - 1))) | (items >= 1 << bits)).any():
        integers.refuse(bad, lambda i: f"{shown(items[i])} does not fit in {packing.lanes} × {packing.lane_bits} bits")
    return as_patterns(integers, bits)


def _check_count(contents: Patterns | Scalars, count: int, per_word: int, reading: Reading) -> None:
    """The last word may be filled up with lanes that do not count."""
    found, skipped = len(contents), f" after --skip {reading.skip}" if reading.skip else ""
    if found < count:
        raise DataError(f"{contents.where(found - 1)}: the file ends with {found:,} numbers{skipped}, not {count:,}")
    if found - count >= per_word:
        raise DataError(
            f"{contents.where(count + -count % per_word)}: the file goes on to {found:,} numbers{skipped}, "
            f"not {count:,}; --skip N drops leading words"
        )


def packing_of(reading: Reading, stated: Packing | None, word: Word | None) -> Packing | None:
    """Flags override the manifest's packing. Without either, a lane is taken to be as wide as the word."""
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


_TEXT_BYTES = bytes([9, 10, 12, 13, 26, *range(32, 127)])


def _is_text(path: str) -> bool:
    with text.opened(path) as file:
        start = file.read(1 << 16)
    try:
        start = text.decode(start, path).encode() if b"\0" in start else start.removeprefix(codecs.BOM_UTF8)
    except FileError:
        return False
    # Only comments may have letters beyond ASCII.
    return not re.sub(rb"(?s)(//|#)[^\r\n]*|/\*.*?(\*/|\Z)", b"", start).translate(None, _TEXT_BYTES)


def is_raw_file(path: str, packing: Packing | None, count: int | None) -> bool:
    """A .bin file may also be binary digits."""
    suffix = text.suffix_of(path)
    if suffix != ".bin":
        return suffix == ".raw"
    if not _is_text(path):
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
