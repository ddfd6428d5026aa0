"""From a file of any kind to the words that it holds."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.files import StrPath
from hwsim.verify.measurements import array_files, c_arrays, lanes, memory_files, raw_files, text, waveforms
from hwsim.verify.measurements.contents import Numbers, Patterns, shown
from hwsim.verify.measurements.layout import column_of, find_layout, listed
from hwsim.verify.measurements.meaning import Meaning, as_patterns, narrowest
from hwsim.verify.measurements.parsing import parse
from hwsim.verify.measurements.reading import NO_FLAGS, RADIXES, Reading
from hwsim.verify.measurements.tokens import Source
from hwsim.verify.words import Packing, Word

_DUMP_SUFFIXES = (".hex", ".memh", ".memb", ".mem", ".mti", ".dec", ".txt", ".dat", ".bin", ".raw")
_TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*_DUMP_SUFFIXES, *_TABLE_SUFFIXES, *array_files.ARRAY_SUFFIXES, ".coe", ".mif", ".h", ".vcd")


@dataclass(frozen=True)
class Measurement:
    path: str
    word: Word
    stored: Array
    """Flat, in the word's stored form, and 0 where unknown. Fixed point may lie outside the word's limits."""
    unknown: Array | None
    shape: tuple[int, ...]
    """The array's own, or (lines, numbers a line) if all lines are alike, or else (count,)."""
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
    name, layout = os.fspath(path), lanes.packing_of(reading, packing, word)
    if is_raw := raw_files.is_raw(name, layout, count):
        # Nothing tells whether 18 bits were kept in three bytes or in four.
        is_open = layout is not None and not (packing or reading.bits) and layout.lane_bits not in (8, 16, 32, 64)
        contents: Patterns | Numbers = raw_files.read_raw(name, None if is_open else layout)
    else:
        contents = _contents(name, word, reading, layout, count)
    if reading.skip >= len(contents):
        raise DataError(f"{contents.where(len(contents) - 1)}: the file ends here, before --skip {reading.skip} does")
    contents = contents.span(reading.skip, len(contents))

    per_word = reading.lanes or (packing.lanes if packing else 1)
    if per_word > 1 and (is_raw or _is_packed(contents, reading, layout, count)):
        if isinstance(contents, Numbers):
            contents = _as_words(contents, layout)
        if not (layout and (packing or reading.bits or is_raw)):
            layout = lanes.fitted(layout, reading, contents)
        contents = lanes.unpacked(contents, layout)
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
) -> Patterns | Numbers:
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
    head = "\n".join(text.head(path, 20))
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


def _is_packed(contents: Patterns | Numbers, reading: Reading, packing: Packing | None, count: int | None) -> bool:
    if isinstance(contents, Numbers):
        return reading.lanes is not None and contents.is_whole and len(contents) != count
    if packing is None or (contents.bits >= packing.word_bits and (contents.is_fixed_width or len(contents) != count)):
        return True
    if count is None:
        return reading.lanes is not None or contents.bits - contents.spare_bits > packing.lane_bits
    # With a wrong count as well, the nearer reading gives the more useful error.
    return abs(len(contents) - count) > abs(len(contents) - -(-count // packing.lanes)) or (
        count == 1 and contents.bits - contents.spare_bits > packing.lane_bits
    )


def _as_words(integers: Numbers, packing: Packing | None) -> Patterns:
    if packing is None:
        raise DataError(f"{integers.path}: integers do not say how wide their lanes are; give --bits")
    items, bits = integers.items, packing.word_bits
    if (bad := (items < -(1 << (bits - 1))) | (items >= 1 << bits)).any():
        integers.refuse(bad, lambda i: f"{shown(items[i])} does not fit in {packing.lanes} × {packing.lane_bits} bits")
    return as_patterns(integers, bits)


def _check_count(contents: Patterns | Numbers, count: int, per_word: int, reading: Reading) -> None:
    """The last word may be filled up with lanes that do not count."""
    found, skipped = len(contents), f" after --skip {reading.skip}" if reading.skip else ""
    if found < count:
        raise DataError(f"{contents.where(found - 1)}: the file ends with {found:,} numbers{skipped}, not {count:,}")
    if found - count >= per_word:
        raise DataError(
            f"{contents.where(count + -count % per_word)}: the file goes on to {found:,} numbers{skipped}, "
            f"not {count:,}; --skip N drops leading words"
        )
