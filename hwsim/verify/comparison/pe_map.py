"""Mismatches, counted by the PE that made them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.verify.comparison.pair import Pair


@dataclass(frozen=True, eq=False)
class PeMap:
    tensor: str
    rows: int
    cols: int
    counts: Array
    """Rows by columns; a single row where each sum passes through a whole column."""

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"counts": self.counts.tolist()}


def pe_map(pair: Pair, bad: Array) -> PeMap | None:
    """None for a tensor that the array did not make."""
    if pair.case is None:
        return None
    edges = pair.array_index("row"), pair.array_index("col")
    per_output = bad.sum(axis=tuple({0, 1, 2} - {edge[0] for edge in edges if edge}), keepdims=True)
    outputs = np.nonzero(per_output)
    rows, cols = (outputs[edge[0]] % edge[1] if edge else 0 * outputs[0] for edge in edges)
    counts = np.zeros([edge[1] if edge else 1 for edge in edges], np.int64)
    np.add.at(counts, (rows, cols), per_output[outputs])
    array = pair.case.tiling.array
    return PeMap(pair.tensor, array.rows, array.cols, counts)


def merged(maps: Iterable[PeMap]) -> list[PeMap]:
    """One for each tensor and array. A wrong accumulator is also a wrong output, so those are not added."""
    totals: dict[tuple[object, ...], PeMap] = {}
    for one in maps:
        key = one.tensor, one.rows, one.cols, one.counts.shape
        totals[key] = replace(one, counts=one.counts + totals[key].counts) if key in totals else one
    return list(totals.values())
