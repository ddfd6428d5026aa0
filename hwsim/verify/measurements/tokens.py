"""The words of a dump or a table, a batch at a time, and a first pass that surveys their spelling."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.io import text
from hwsim.io.tables import MAX_WORKBOOK_BYTES, WORKBOOK_SUFFIX, CellBlock, split_columns, workbook_as_csv
from hwsim.io.text import worded
from hwsim.verify.measurements import lexer
from hwsim.verify.measurements.contents import MAX_UNWRITTEN_WORDS, MAX_WORDLESS_BYTES, MAX_WORDS, check_size
from hwsim.verify.measurements.lexer import describe, run
from hwsim.verify.words import MAX_WORD_BITS

BATCH_WORDS = 1 << 15
# A spreadsheet's #N/A or #DIV/0! is a bad cell, and no comment.
COMMENT = r"#(?![A-Z])|//"
_COMMENT_LINE = re.compile(rf"(?m)^(?:{COMMENT}).*".encode())
_TOTAL_ROW = re.compile(rb'(?i)[\r\n]([ "]*(?:(?:grand )?totals?|sum|mean|average):?"?[,;\t |][^\r\n]*[\s,;]*)\Z')


@dataclass(frozen=True)
class Batch:
    """Some words, as spans of `text`. The next batch may use the same arrays."""

    path: str
    text: bytes
    starts: Array
    ends: Array
    lines: Array
    addresses: Array

    def __len__(self) -> int:
        return len(self.starts)

    def words(self, chosen: Array | slice = slice(None)) -> list[bytes]:
        spans = zip(self.starts[chosen].tolist(), self.ends[chosen].tolist(), strict=True)
        return [self.text[start:end] for start, end in spans]

    def check(self, bad: Array, problem: str) -> None:
        if bad.any():
            self.refuse(np.argmax(bad != 0), problem)

    def refuse(self, index: int | np.integer, problem: str) -> NoReturn:
        word = self.text[self.starts[index] : self.ends[index]][:200].decode(errors="replace")
        shown = word if len(word) <= 40 else word[:37] + "..."
        raise DataError(f"{self.path}, line {self.lines[index]}: {shown!r} {problem}")


class Spelling:
    """How each word of a batch is written; see `lexer.describe`."""

    def __init__(self, batch: Batch) -> None:
        fields: list[Array] = [np.empty(len(batch), dtype) for dtype in ("i8", "u1", "u2", "i4", "i4")]
        self.firsts, self.kinds, self.traits, self.digits, self.extents = fields
        run(describe, batch.text, batch.starts, batch.ends, *fields)


def table_chunks(path: str) -> Iterator[bytes]:
    """Yield a table's lines in UTF-8."""
    if text.suffix_of(path) == WORKBOOK_SUFFIX:
        yield text.plain(workbook_as_csv(text.all_bytes(path, MAX_WORKBOOK_BYTES), path, line_break=" ").encode())
        return
    for chunk in text.chunks(path):
        yield chunk if chunk.isascii() else text.plain(text.decode(chunk, path).encode())


@dataclass(frozen=True)
class TableBody:
    """Some adjacent columns of a table, from its first row of numbers on."""

    delimiter: str
    first_line: int
    width: int
    columns: range

    def blocks(self, path: str) -> Iterator[CellBlock]:
        chunk, line, words, wordless = b"", 1, 0, 0
        for chunk in table_chunks(path):
            _check_wordless(path, wordless)
            titles = max(self.first_line - line, 0)
            body = chunk.split(b"\n", titles)[-1]
            if b"#" in body or b"/" in body:
                body = _COMMENT_LINE.sub(b"", body)
            block = split_columns(path, body, line + titles, self.delimiter, self.width, self.columns)
            check_size(path, words := words + block.starts.size, 1)
            line += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
            wordless = 0 if block.starts.size else wordless + len(chunk)
            if block.starts.size:
                yield block
        if total := _TOTAL_ROW.search(chunk[-4096:]):
            raise DataError(f"{path}, line {line - len(total[1].splitlines())}: this row sums up the others; delete it")


def _check_wordless(path: str, size: int) -> None:
    if size > MAX_WORDLESS_BYTES:
        raise DataError(f"{path} goes on without a number for more than {worded(MAX_WORDLESS_BYTES)}")


@dataclass(frozen=True)
class Source:
    """Words in text, and what the kind of file says about them."""

    path: str
    rewritten: bytes | None = None
    """Text that takes the place of the file's text, line for line."""
    cells: TableBody | None = None
    separator: str = " "
    radix: int | None = None
    bits: int | None = None
    depth: int = 0
    is_memory: bool = False
    """Whether even decimals are bit patterns."""
    notes: tuple[str, ...] = ()
    _blocks: list[CellBlock] = field(default_factory=list, init=False, repr=False, compare=False)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep a table's cells in memory inside the block, so that several passes split the file once."""
        self._blocks.extend(self.cells.blocks(self.path) if self.cells else ())
        try:
            yield
        finally:
            self._blocks.clear()

    def batches(self) -> Iterator[Batch]:
        return self._table_batches(self.cells) if self.cells else self._dump_batches()

    def _table_batches(self, body: TableBody) -> Iterator[Batch]:
        address = 0
        for block in self._blocks or body.blocks(self.path):
            step = max(BATCH_WORDS // len(body.columns), 1)
            for rows in (slice(first, first + step) for first in range(0, len(block.lines), step)):
                starts, ends = (spans[rows].astype(np.int64, order="C").ravel() for spans in (block.starts, block.ends))
                lines = np.repeat(block.lines[rows], len(body.columns))
                yield Batch(self.path, block.text, starts, ends, lines, np.arange(address, address + len(starts)))
                address += len(starts)

    def _dump_batches(self) -> Iterator[Batch]:
        state, wordless = np.zeros(5, np.int64), 0
        state[lexer.LINE] = 1
        arrays = [np.empty(BATCH_WORDS, np.int64) for _ in range(4)]
        for chunk in text.chunks(self.path) if self.rewritten is None else [self.rewritten + b"\n"]:
            _check_wordless(self.path, wordless)
            state[lexer.POSITION], wordless = 0, wordless + len(chunk)
            while state[lexer.POSITION] < len(chunk):
                if count := run(lexer.split_words, chunk, state, ord(self.separator), *arrays):
                    wordless = 0
                    yield Batch(self.path, chunk, *(array[:count] for array in arrays))
                if state[lexer.PROBLEM]:
                    problem = "an address is @ and then hex digits"
                    if state[lexer.PROBLEM] == lexer.HUGE_ADDRESS:
                        problem = f"the address is past the limit of {MAX_WORDS:,} words"
                    raise DataError(f"{self.path}, line {state[lexer.LINE]}: {problem}")
        if state[lexer.COMMENT]:
            raise DataError(f"{self.path}, line {state[lexer.COMMENT]}: this /* comment never ends")

    def where(self, address: int) -> str:
        """Read the file again to find a word's line."""
        line = None
        for batch in self.batches():
            if (found := np.flatnonzero(batch.addresses == address)).size:
                line = batch.lines[found[-1]]
                if self.cells:  # Only a dump can write an address again.
                    break
        if line is None:
            return f"{self.path}, address {address:x} (never written)"
        if self.cells and len(columns := self.cells.columns) > 1:
            return f"{self.path}, line {line}, column {columns[address % len(columns)] + 1}"
        return f"{self.path}, line {line}"


_LITERAL_DIGIT_BITS = {lexer.BASED_BINARY: 1, lexer.BASED_OCTAL: 3, lexer.BASED_DECIMAL: 0, lexer.BASED_HEX: 4}


@dataclass(frozen=True)
class WordTally:
    """The traits and lengths of some words: in bits for Verilog literals, 0 if that is open, and else in digits."""

    traits: int = 0
    shortest: int = 1 << 62
    longest: int = -1

    def __bool__(self) -> bool:
        return self.longest >= 0

    def __or__(self, other: "WordTally") -> "WordTally":
        return WordTally(
            self.traits | other.traits, min(self.shortest, other.shortest), max(self.longest, other.longest)
        )

    @property
    def width(self) -> int | None:
        return self.longest if self.shortest == self.longest else None

    def lengthened(self, more: int, traits: int) -> "WordTally":
        return WordTally(self.traits | traits, self.shortest + more, self.longest + more) if self else self


class _LastWord:
    """The last word's length, beside those of the words before it."""

    def __init__(self) -> None:
        self._last: list[int] = []
        self._others: set[int] = set()
        self._ends_its_line = False

    def follow(self, batch: Batch, body: TableBody | None) -> None:
        if len(self._others) < 2:
            lengths = batch.ends - batch.starts
            self._others.update(self._last, (lengths[:-1].min(), lengths[:-1].max()) if len(batch) > 1 else ())
            self._last = [lengths[-1]]
            self._ends_its_line = body.columns.stop == body.width if body else batch.ends[-1] == len(batch.text) - 1

    @property
    def looks_cut(self) -> bool:
        """Whether it is shorter than all the others, which have one length, and nothing follows it."""
        return self._ends_its_line and len(self._others) == 1 and self._last[0] < min(self._others)


class Survey:
    def __init__(self, source: Source) -> None:
        self.tallies = [WordTally()] * lexer.KINDS
        self.words, self.size, self.is_in_order = 0, source.depth, True
        self._line, self._lines, self._line_start, self._line_lengths = 0, 0, 0, set[int]()
        last_line, last = 0, _LastWord()
        for batch in source.batches():
            spelling = Spelling(batch)
            self._check(source, batch, spelling)
            self._count_kinds(spelling)
            self._count_lines(batch)
            last.follow(batch, source.cells)
            self.is_in_order &= bool(batch.addresses[0] == self.words and (np.diff(batch.addresses) == 1).all())
            if (end := int(batch.addresses.max()) + 1) > self.size:
                self.size, last_line = end, batch.lines[np.argmax(batch.addresses)]
            self.words += len(batch)
            check_size(source.path, self.words, 1)
        if not self.words:
            raise DataError(f"{source.path} holds no numbers")
        if self.size - self.words > MAX_UNWRITTEN_WORDS:
            raise DataError(
                f"{source.path}, line {last_line or 1}: address {self.size - 1:x} leaves more than the limit of "
                f"{MAX_UNWRITTEN_WORDS:,} words unwritten"
            )
        self.is_in_order &= self.size == self.words
        # A simulator that is stopped leaves its last word half written, which would read as a smaller number.
        is_padded = self.tallies[lexer.PLAIN].traits & (lexer.PADDED | lexer.REAL) == lexer.PADDED
        is_suspect = is_padded and self.words > 3 and last.looks_cut and source.rewritten is None
        if is_suspect and text.suffix_of(source.path) != WORKBOOK_SUFFIX and text.ends_within_a_word(source.path):
            raise DataError(
                f"{source.path}, line {self._line}: the last word is shorter than all others; "
                "is the file cut short? If not, end its last line"
            )

    @property
    def traits(self) -> int:
        return int(np.bitwise_or.reduce([tally.traits for tally in self.tallies]))

    @property
    def shape(self) -> tuple[int, ...]:
        is_even = self.is_in_order and self._line_lengths <= {self.words - self._line_start}
        return (self._lines, self.words // self._lines) if is_even else (self.size,)

    def _check(self, source: Source, batch: Batch, spelling: Spelling) -> None:
        if (bad := spelling.traits & lexer.MALFORMED).any():
            index = np.argmax(bad)
            may_be_heading = self.words + index == 0 and not source.cells and source.rewritten is None
            batch.refuse(index, "is not a number" + "; if the file is a table, give --name" * bool(may_be_heading))
        if max(spelling.digits.max(), spelling.extents.max()) > MAX_WORD_BITS:
            index = np.argmax(np.maximum(spelling.digits, spelling.extents))
            batch.refuse(index, f"is wider than the limit of {MAX_WORD_BITS:,} bits")

    def _count_kinds(self, spelling: Spelling) -> None:
        low, high = int(spelling.kinds.min()), int(spelling.kinds.max())
        for kind in range(low, high + 1):
            chosen: Array | slice = slice(None) if low == high else spelling.kinds == kind
            lengths = spelling.digits[chosen]
            if kind in _LITERAL_DIGIT_BITS:
                lengths = np.where(
                    spelling.extents[chosen], spelling.extents[chosen], lengths * _LITERAL_DIGIT_BITS[kind]
                )
            if lengths.size:
                traits = int(np.bitwise_or.reduce(spelling.traits[chosen]))
                self.tallies[kind] |= WordTally(traits, int(lengths.min()), int(lengths.max()))

    def _count_lines(self, batch: Batch) -> None:
        firsts = np.flatnonzero(batch.lines[1:] != batch.lines[:-1]) + (self.words + 1)
        if batch.lines[0] != self._line:
            firsts = np.insert(firsts, 0, self.words)
        if firsts.size:
            lengths = np.diff(firsts, prepend=self._line_start) if self._lines else np.diff(firsts)
            self._line_lengths |= {int(lengths.min()), int(lengths.max())} if lengths.size else set()
            self._lines, self._line_start = self._lines + firsts.size, int(firsts[-1])
        self._line = int(batch.lines[-1])
