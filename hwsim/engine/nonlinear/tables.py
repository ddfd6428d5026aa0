"""Filling a look-up table of a given size."""

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.reference.nonlinear import Table
from hwsim.spec.nonlinear import Nonlinear


def tabulated(unit: Nonlinear, least: int, exact: Array, fraction_bits: int = 0) -> Table:
    """`exact` has a result for each input from `least` on. An interpolated table keeps `fraction_bits` more bits.

    If there are more inputs than entries, the table leaves out the ends where the rounded result no longer changes.
    """
    first, last, whole = 0, len(exact) - 1, np.rint(exact)
    if len(exact) > unit.entries:
        changes = np.flatnonzero(np.diff(whole))
        first, last = (int(changes[0]), int(changes[-1]) + 1) if len(changes) else (0, 0)
    span = last - first
    interpolates = unit.interpolate and span >= unit.entries
    shift = next(s for s in range(64) if (span >> s) + 1 + interpolates <= unit.entries)
    short = -span % (1 << shift)
    if interpolates and short <= first and (span + short >> shift) + 2 <= unit.entries:
        first -= short  # With a knot on the last input, no entry lies beyond the results' range.
    starts = np.arange(first, last + 1, 1 << shift)
    if interpolates:
        slope = (exact[last] - exact[starts[-1]]) / max(last - starts[-1], 1)
        beyond = exact[starts[-1]] + slope * (1 << shift)
        beyond = np.clip(beyond, exact.min(), exact.max()) if short == 1 else beyond
        entries = np.ldexp(np.append(exact[starts], beyond), fraction_bits)
    else:
        ends = np.minimum(starts + (1 << shift) - 1, last)
        entries = (exact[(starts + ends) // 2] + exact[(starts + ends + 1) // 2]) / 2
        # The outer entries also serve all the inputs that were left out.
        entries[0] = whole[first] if first else entries[0]
        entries[-1] = whole[last] if last < len(exact) - 1 else entries[-1]
    words = tuple(np.rint(entries).astype(np.int64).tolist())
    return Table(least + first, least + last, shift, interpolates, words, 0)


def guard_bits(table: Table, fraction_bits: int = 0) -> int:
    """The bits that a table's results have below the unit of what it was filled from."""
    return table.shift + fraction_bits if table.interpolates else 0
