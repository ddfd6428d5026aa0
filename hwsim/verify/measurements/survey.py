"""A first pass over a text file: how many words it has, and how they are spelt."""

from dataclasses import dataclass

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.verify.measurements import digits, text
from hwsim.verify.measurements.limits import MAX_UNWRITTEN_WORDS, check_size
from hwsim.verify.measurements.tokens import Batch, Source, Spelling
from hwsim.verify.words import MAX_WORD_BITS

_DIGIT_BITS = {digits.BASED_BINARY: 1, digits.BASED_OCTAL: 3, digits.BASED_DECIMAL: 0, digits.BASED_HEX: 4}


@dataclass(frozen=True)
class Tally:
    """The traits and lengths of some words: in bits for Verilog literals, 0 if that is open, and else in digits."""

    traits: int = 0
    shortest: int = 1 << 62
    longest: int = -1

    def __bool__(self) -> bool:
        return self.longest >= 0

    def __or__(self, other: "Tally") -> "Tally":
        return Tally(self.traits | other.traits, min(self.shortest, other.shortest), max(self.longest, other.longest))

    @property
    def width(self) -> int | None:
        return self.longest if self.shortest == self.longest else None

    def lengthened(self, more: int, traits: int) -> "Tally":
        return Tally(self.traits | traits, self.shortest + more, self.longest + more) if self else self


class _LastWord:
    """Its length, beside those of the words before it."""

    def __init__(self) -> None:
        self._last: list[int] = []
        self._others: set[int] = set()
        self._ends_its_line = False

    def follow(self, batch: Batch) -> None:
        if len(self._others) < 2:
            lengths = batch.ends - batch.starts
            self._others.update(self._last, (lengths[:-1].min(), lengths[:-1].max()) if len(batch) > 1 else ())
            self._last, self._ends_its_line = [lengths[-1]], batch.ends[-1] == len(batch.text) - 1

    @property
    def looks_cut(self) -> bool:
        """Whether it is shorter than all the others, which have one length, and nothing follows it."""
        return self._ends_its_line and len(self._others) == 1 and self._last[0] < min(self._others)


class Survey:
    def __init__(self, source: Source) -> None:
        self.tallies = [Tally()] * digits.KINDS
        self.words, self.size, self.is_in_order = 0, source.depth, True
        self._line, self._lines, self._line_start, self._line_lengths = 0, 0, 0, set[int]()
        last_line, last = 0, _LastWord()
        for batch in source.batches():
            spelling = Spelling(batch)
            self._check(source, batch, spelling)
            self._count_kinds(spelling)
            self._count_lines(batch)
            last.follow(batch)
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
        is_padded = self.tallies[digits.PLAIN].traits & (digits.PADDED | digits.REAL) == digits.PADDED
        is_suspect = is_padded and self.words > 3 and last.looks_cut and source.rewritten is None
        if is_suspect and text.ends_within_a_word(source.path):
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
        if (bad := spelling.traits & digits.MALFORMED).any():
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
            if kind in _DIGIT_BITS:
                lengths = np.where(spelling.extents[chosen], spelling.extents[chosen], lengths * _DIGIT_BITS[kind])
            if lengths.size:
                traits = int(np.bitwise_or.reduce(spelling.traits[chosen]))
                self.tallies[kind] |= Tally(traits, int(lengths.min()), int(lengths.max()))

    def _count_lines(self, batch: Batch) -> None:
        firsts = np.flatnonzero(batch.lines[1:] != batch.lines[:-1]) + (self.words + 1)
        if batch.lines[0] != self._line:
            firsts = np.insert(firsts, 0, self.words)
        if firsts.size:
            lengths = np.diff(firsts, prepend=self._line_start) if self._lines else np.diff(firsts)
            self._line_lengths |= {int(lengths.min()), int(lengths.max())} if lengths.size else set()
            self._lines, self._line_start = self._lines + firsts.size, int(firsts[-1])
        self._line = int(batch.lines[-1])
