"""One tensor as it was simulated and as it was measured."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths.timing import Tiling
from hwsim.formats.base import MAX_TABLE_BITS
from hwsim.verify.exports import Case, UnitCase
from hwsim.verify.identification import Evidence
from hwsim.verify.measurements import Measurement
from hwsim.verify.vectors import Workload
from hwsim.verify.words import Packing, Word


@dataclass(frozen=True)
class Finding:
    """A pattern in the differences, or their cause."""

    kind: str
    text: str
    explains: float = 0.0
    """The share of the mismatches that it accounts for, bit for bit; 0 for a mere observation."""
    details: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "text": self.text, "explains": self.explains, **self.details}


@dataclass(frozen=True, eq=False)
class TensorPair:
    """`expected`, `measured` and `unknown` have the shape of the file, in which the numbers lie in C order."""

    tensor: str
    word: Word
    expected: Array
    measured: Array
    unknown: Array | None
    source: Measurement
    packing: Packing
    case: Case | None = None
    unit: UnitCase | None = None
    """It takes the place of `case` for an operation beside the array."""
    bench: Evidence | None = None
    """It takes the place of `case` for a bench's own operands."""

    @property
    def tiling(self) -> Tiling | None:
        """None for a tensor that the array did not make."""
        return self.case.tiling if self.case else self.bench.workload.tiling if self.bench else None

    def workload(self) -> Workload | None:
        """The operands that the array made this tensor from."""
        if self.bench is not None:
            return self.bench.on(self.bench.workload.spec)
        return None if self.case is None else self.case.workload(with_results=False)

    def as_matrices(self, in_file: Array) -> Array:
        """Arrange a file's numbers as (g, m, n), without padding. A plain file's last axis is its columns."""
        if self.case is not None:
            return self.case.as_matrices(self.tensor, in_file)
        if self.unit is not None:
            return self.unit.as_rows(self.tensor, in_file)[None]
        if self.bench is not None:
            return in_file.reshape(self.bench.workload.sizes.along("gmn"))
        return in_file.reshape(1, -1, in_file.shape[-1] if in_file.ndim > 1 else 1)

    @cached_property
    def matrices(self) -> tuple[Array, Array]:
        return self.as_matrices(self.expected), self.as_matrices(self.measured)

    @cached_property
    def known(self) -> Array | None:
        return None if self.unknown is None else ~self.as_matrices(self.unknown)

    @cached_property
    def wrong(self) -> Array:
        """Where a known number has other bits than expected."""
        differs = np.asarray(self.matrices[0] != self.matrices[1], bool)
        return differs if self.known is None else differs & self.known

    @cached_property
    def positions(self) -> Array:
        """Where each of the matrices' numbers lies in the file."""
        size = self.expected.size
        return self.as_matrices(np.arange(size, dtype=np.min_scalar_type(size)).reshape(self.expected.shape))

    def array_index(self, edge: str) -> tuple[int, int] | None:
        """Return the matrices' axis that runs along the array's `row` or `col`, and its PEs; None if k does."""
        if (tiling := self.tiling) is None:
            return None
        axis = tiling.axes[edge == "col"]
        return None if axis == "k" else ("gmn".index(axis), tiling.edges[axis])


def distance(word: Word, expected: Array, measured: Array) -> Array:
    """Return measured − expected in LSBs, or in steps between a format's values, as float64. NaN beside a NaN."""
    if word.format is not None:
        return np.asarray(_rank(word, measured) - _rank(word, expected))
    if max(expected.itemsize, measured.itemsize) < 8:
        return np.asarray(np.subtract(measured, expected, dtype=np.float64))
    near = np.subtract(measured.astype(np.float64), expected.astype(np.float64))
    if object in (expected.dtype, measured.dtype):
        return np.asarray((measured.astype(object) - expected.astype(object)).astype(np.float64))
    return np.where(np.abs(near) < 2.0**52, measured.astype(np.int64) - expected.astype(np.int64), near)


def _rank(word: Word, codes: Array) -> Array:
    fmt = word.format
    assert fmt is not None
    if fmt.bits <= MAX_TABLE_BITS:
        table = fmt.value_table
        ranks = np.searchsorted(np.unique(table[~np.isnan(table)]), table)
        return np.asarray(np.where(np.isnan(table), np.nan, ranks)[codes])
    patterns, sign = codes.astype(np.int64), 1 << (fmt.bits - 1)
    by_order = {"sign_magnitude": sign - patterns, "twos_complement": patterns - 2 * sign}
    negative = by_order.get(fmt.code_order or "", patterns)
    return np.where(np.isnan(fmt.decode(codes)), np.nan, np.where(patterns >= sign, negative, patterns))
