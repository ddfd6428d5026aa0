"""Tables of P(code | ideal sum), counted from reads."""

from dataclasses import dataclass

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.spec.arrays import MAX_NUMBERS
from hwsim.verify.fitting.converter import Converter
from hwsim.verify.fitting.reads import Reads

MOST_ROWS = 2049
"""More sums than this share rows, a quarter of a step apart."""
_LEAST_SPANS = 32
"""A row stands for no more than this part of the sums, however wide a step is."""


def nearest(ascending: Array, x: Array) -> Array:
    return np.searchsorted((ascending[1:] + ascending[:-1]) / 2, x)


def _fill(table: Array, sums: Array) -> Array:
    """Turns counts into probabilities, in place. Returns how far each row is from the read one that it took."""
    total = table.sum(-1)
    read = np.flatnonzero(total)
    source = read[nearest(sums[read], sums)]
    table[:] = table[source] / total[source, None]
    return np.asarray(np.abs(sums[source] - sums))


@dataclass(frozen=True)
class CodeTables:
    sums: Array
    tables: Array
    """The last is that of the sound columns together."""
    of_unit: Array
    reads_in_a_row: float
    """In that of the average read."""
    borrowers: int
    """Columns with a table of their own that took rows from the others."""

    @classmethod
    def of(cls, adc: Converter, reads: Reads, has_own: Array, is_sound: Array, is_deaf: Array) -> "CodeTables":
        """A column that was not read at a sum takes its nearest row that was, if that is close or it `is_deaf`.

        Otherwise it takes the row of the sound columns that have its kind of ADC.
        """
        sums = np.unique(reads.ideal)
        if len(sums) > MOST_ROWS:
            stride = max(adc.step / 4, np.ptp(adc.edges[:, 1:-1]) / MOST_ROWS)
            _, bins = np.unique(np.rint(reads.ideal / stride), return_inverse=True)
            sums = np.bincount(bins, reads.count * reads.ideal) / np.bincount(bins, reads.count)
        if (size := len(sums) * adc.levels * (len(has_own) if has_own.any() else 1)) > MAX_NUMBERS:
            raise DataError(
                f"the tables would hold {size:,} numbers, past the limit of {MAX_NUMBERS:,}; drop --tabular"
            )
        has_own = has_own & (reads.total(1.0, len(has_own)) > 0)
        of_unit, rows = np.where(has_own, np.cumsum(has_own) - 1, has_own.sum()), nearest(sums, reads.ideal)
        counts = np.zeros((has_own.sum() + 1, len(sums), adc.levels))
        np.add.at(counts, (of_unit[reads.unit], rows, reads.code), reads.count * has_own[reads.unit])
        np.add.at(counts[-1], (rows, reads.code), reads.count * is_sound[reads.unit])
        totals = counts.sum(-1)
        gaps = np.array([_fill(table, sums) for table in counts])
        slices = reads.slice[np.searchsorted(reads.unit, np.flatnonzero(has_own))]
        close, borrowers = min(adc.step / 2, np.ptp(sums) / _LEAST_SPANS), 0
        for number in np.unique(slices[np.isin(slices, reads.slice[is_sound[reads.unit]])]):
            pooled = np.zeros(counts.shape[1:])
            np.add.at(pooled, (rows, reads.code), reads.count * is_sound[reads.unit] * (reads.slice == number))
            borrows = gaps[:-1] > _fill(pooled, sums) + close
            borrows &= ((slices == number) & ~is_deaf[has_own])[:, None]
            np.copyto(counts[:-1], pooled, where=borrows[..., None])
            borrowers += int(borrows.any(1).sum())
        used = totals[of_unit[is_sound]]
        return cls(sums, counts, of_unit, float((used**2).sum() / used.sum()), borrowers)

    @property
    def is_shared(self) -> bool:
        return len(self.tables) == 1

    def cumulative(self, reads: Reads) -> tuple[Array, Array]:
        """The probability of a lower code than each read's, and of one no higher."""
        at = self.of_unit[reads.unit], nearest(self.sums, reads.ideal), reads.code
        up_to = self.tables.cumsum(-1)[at]
        return up_to - self.tables[at], up_to
