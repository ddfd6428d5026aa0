"""The words of a text file, a batch at a time, so that nothing is kept for each line."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.verify.measurements import splitting, text
from hwsim.verify.measurements.digits import describe
from hwsim.verify.measurements.interpreting import run
from hwsim.verify.measurements.limits import MAX_WORDLESS_BYTES, MAX_WORDS, worded

BATCH_WORDS = 1 << 15
_TOTAL_ROW = re.compile(rb'(?i)[\r\n]([ "]*(?:(?:grand )?totals?|sum|mean|average):?"?[,;\t |][^\r\n]*[\s,;]*)\Z')


@dataclass(frozen=True)
class Batch:
    """Its arrays are used again for the next one."""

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
        word = text.decoded(self.text[self.starts[index] : self.ends[index]][:200])
        shown = word if len(word) <= 40 else word[:37] + "..."
        raise DataError(f"{self.path}, line {self.lines[index]}: {shown!r} {problem}")


class Spelling:
    """How each word of a batch is written; see `digits.describe`."""

    def __init__(self, batch: Batch) -> None:
        fields: list[Array] = [np.empty(len(batch), dtype) for dtype in ("i8", "u1", "u2", "i4", "i4")]
        self.firsts, self.kinds, self.traits, self.digits, self.extents = fields
        run(describe, batch.text, batch.starts, batch.ends, *fields)


@dataclass(frozen=True)
class Cells:
    """Some adjacent columns of a table."""

    delimiter: str
    first_line: int
    width: int
    columns: range


@dataclass(frozen=True)
class Source:
    """Words in text, and what the kind of file says about them."""

    path: str
    rewritten: bytes | None = None
    """Takes the place of the file's text, line for line."""
    cells: Cells | None = None
    separator: str = " "
    radix: int | None = None
    bits: int | None = None
    depth: int = 0
    is_memory: bool = False
    """Whether even decimals are bit patterns."""
    notes: tuple[str, ...] = ()

    def batches(self) -> Iterator[Batch]:
        state = np.zeros(6, np.int64)
        state[splitting.LINE] = 1
        split: Callable[..., int] = splitting.split_words
        layout: Array | int = ord(self.separator)
        room = BATCH_WORDS
        if cells := self.cells:
            split, room = splitting.split_cells, max(room, len(cells.columns))
            columns = cells.columns
            layout = np.array([ord(cells.delimiter), cells.first_line, cells.width, columns.start, columns.stop])
        fields = [np.empty(room, np.int64) for _ in range(4)]
        chunks: Iterable[bytes] = text.chunks(self.path) if self.rewritten is None else [self.rewritten + b"\n"]
        chunk, wordless = b"", 0
        for chunk in chunks:
            if wordless > MAX_WORDLESS_BYTES:
                raise DataError(f"{self.path} goes on without a number for more than {worded(MAX_WORDLESS_BYTES)}")
            state[splitting.POSITION], wordless = 0, wordless + len(chunk)
            while state[splitting.POSITION] < len(chunk):
                if count := run(split, chunk, state, layout, *fields):
                    wordless = 0
                    yield Batch(self.path, chunk, *(field[:count] for field in fields))
                if state[splitting.PROBLEM]:
                    raise DataError(f"{self.path}, line {state[splitting.LINE]}: {self._problem(state)}")
        if cells and (total := _TOTAL_ROW.search(chunk[-4096:])):
            line = state[splitting.LINE] - len(total[1].splitlines())
            raise DataError(f"{self.path}, line {line}: this row sums up the others; delete it")
        if state[splitting.COMMENT]:
            raise DataError(f"{self.path}, line {state[splitting.COMMENT]}: this /* comment never ends")

    def where(self, address: int) -> str:
        """Reads the file again."""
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

    def _problem(self, state: Array) -> str:
        width = self.cells.width if self.cells else 0
        return {
            splitting.BAD_ADDRESS: "an address is @ and then hex digits",
            splitting.HUGE_ADDRESS: f"the address is past the limit of {MAX_WORDS:,} words",
            splitting.OPEN_QUOTE: "a cell never ends; is a quotation mark missing?",
            splitting.WRONG_WIDTH: f"the table has {width} column{'s' * (width != 1)}, "
            f"but this row has {state[splitting.CELLS]}",
        }[int(state[splitting.PROBLEM])]
