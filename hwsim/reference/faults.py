"""What faults do to a value: it is followed through each register that holds it, and through a memory's check bits."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations, islice
from operator import xor
from typing import NamedTuple

from hwsim.spec import Spec
from hwsim.spec.fault_sites import holder_of
from hwsim.spec.faults import Code, Fault, Kind, Site
from hwsim.spec.sections import Dataflow, Timing

LOAD = -1
"""In place of a k: the accumulator's first write, of c and the bias."""


class Stay(NamedTuple):
    """A value is in this PE's register from one cycle to another, both included."""

    row: int
    col: int
    first: int
    last: int


class FaultyArray:
    """`sizes` is (g, m, k, n), with k filled up to whole tiles. `writes` has the k of each write to a sum, by stage."""

    def __init__(self, spec: Spec, sizes: Sequence[int], period: int, writes: dict[str, list[int]]) -> None:
        self.spec, self.sizes, self.period, self.writes = spec, dict(zip("gmkn", sizes, strict=True)), period, writes
        self.columns = [col for col in range(spec.array.cols) if col not in spec.protection.dead]
        self.down, self.across, self.streamed = tuple({"ws": "knm", "os": "mnk", "is": "kmn"}[spec.array.dataflow])
        self.skew = int(spec.array.timing in (Timing.SYSTOLIC, Timing.OVERLAPPED))

    def place(self, **at: int) -> tuple[int, int, int, int]:
        """A product's row, its place among the columns that work, its tile's first cycle, and its own cycle."""
        array, lanes = self.spec.array, -(-self.spec.pe.rate // 1)
        beats = at | {"k": at["k"] // lanes}
        tiles_down = -(-self.sizes[self.down] // (array.rows * (lanes if self.down == "k" else 1)))
        tiles_across = -(-self.sizes[self.across] // len(self.columns))
        tile = (at["g"] * tiles_across + at[self.across] // len(self.columns)) * tiles_down
        start = (tile + beats[self.down] // array.rows) * self.period
        row, col = beats[self.down] % array.rows, at[self.across] % len(self.columns)
        loading = array.rows * self.skew * (self.down == "k") + (array.timing is Timing.OVERLAPPED)
        return row, col, start, start + loading + (row + col) * self.skew + beats[self.streamed]

    def flip_at(self, fault: Fault, bit: int, **at: int) -> Fault:
        """One of a rate's flips, which came in the cycle of this product."""
        row, col, _, cycle = self.place(**at)
        return fault.model_copy(update={"rate": None, "bit": bit, "pe": (row, self.columns[col]), "cycle": cycle})

    def masks(self, faults: Sequence[Fault], stage: str, **at: int) -> tuple[int, int]:
        """The value x that this stage has for a product becomes (x & keep) ^ toggle."""
        spec, keep, toggle = self.spec, -1, 0
        row, col, *_ = self.place(**at | {"k": max(at["k"], 0)})
        is_under_the_column = stage == "accumulator" and bool(spec.partial.bits) and self.down == "k"
        if [row, self.columns[col]] in spec.protection.bypassed and not is_under_the_column:
            return keep, toggle
        own = [(x, holder) for x in faults if (holder := holder_of(spec, x.site, x.net)).stage == stage]
        for stay in self._stays(stage, at):
            for fault, holder in sorted(own, key=lambda pair: pair[0].kind is not Kind.FLIP):
                assert fault.pe is not None
                if fault.pe[0] not in (None, stay.row) or fault.pe[1] not in (None, self.columns[stay.col]):
                    continue
                bits = holder.mask(fault.bits(holder.bits))
                if fault.cycle is None:
                    keep, toggle = keep & ~bits, toggle | bits if fault.kind is Kind.STUCK_1 else toggle & ~bits
                elif stay.first <= fault.cycle <= stay.last:
                    toggle ^= bits
        return keep, toggle

    def _stays(self, stage: str, at: dict[str, int]) -> Iterator[Stay]:
        array, k = self.spec.array, at["k"]
        row, col, start, now = self.place(**at | {"k": max(k, 0)})
        unchanged_along = {"inputs": "n", "weights": "m"}.get(stage)
        if k == LOAD and self.down == "k":  # It enters above the first PE, or an accumulator under the last.
            yield from [Stay(array.rows - 1, col, 0, -1)] * (stage == "accumulator" and bool(self.spec.partial.bits))
        elif k == LOAD:
            first_write = self.place(**at | {"k": self.writes["accumulator"][0]})[3]
            yield from [Stay(row, col, now, first_write - 1)] * (stage == "accumulator")
        elif unchanged_along == self.across:
            yield from (Stay(row, c, now - col + c, now - col + c) for c in range(col * (1 - self.skew), col + 1))
        elif unchanged_along == self.down:
            yield from (Stay(r, col, now - row + r, now - row + r) for r in range(row * (1 - self.skew), row + 1))
        elif unchanged_along and array.timing is Timing.SYSTOLIC:  # It is shifted in from the top, and then waits.
            loaded = start + array.rows
            yield from (Stay(r, col, loaded - row + r, loaded - row + r) for r in range(row))
            yield Stay(row, col, loaded, now)
        elif unchanged_along:
            yield Stay(row, col, now - at[self.streamed], now)
        elif stage == "product" or k in self.writes[stage]:
            yield Stay(row, col, now, self._last_cycle(stage, at, start, now))

    def _last_cycle(self, stage: str, at: dict[str, int], start: int, now: int) -> int:
        """A sum that stays in its PE is there until it is written again, handed on or unloaded."""
        is_handed_on = stage == "partial" and at["k"] in self.writes["accumulator"]
        if self.spec.array.dataflow is not Dataflow.OUTPUT_STATIONARY or stage in ("product", "net") or is_handed_on:
            return now
        if later := [k for k in self.writes[stage] if k > at["k"]]:
            return self.place(**at | {"k": later[0]})[3] - 1
        is_overlapped = self.spec.array.timing is Timing.OVERLAPPED
        return (self.place(**at | {"k": 0})[3] if is_overlapped else start) + self.period - 1


def check_columns(code: Code, check_bits: int, data_bits: int) -> list[int]:
    """The check bits that each data bit enters. SEC-DED is Hsiao's code (1970): distinct columns of odd weight."""
    odd = (
        sum(1 << i for i in ones) for n in range(3, check_bits + 1, 2) for ones in combinations(range(check_bits), n)
    )
    return [1] * data_bits if code is Code.PARITY else list(islice(odd, data_bits))


def check_word(spec: Spec, memory: Site, width: int, values: Sequence[int]) -> int:
    """The check bits of one word of bit patterns."""
    return reduce(xor, (column for (i, bit), column in _covered(spec, memory, width) if values[i] >> bit & 1), 0)


def read_word(spec: Spec, memory: Site, width: int, values: Sequence[int], check: int) -> list[int] | None:
    """The word after any correction. None if an error is found that cannot be corrected."""
    syndrome, read = check_word(spec, memory, width, values) ^ check, list(values)
    if getattr(spec.protection, memory) is Code.PARITY:
        return None if syndrome else read
    for (i, bit), column in _covered(spec, memory, width):
        if column == syndrome:
            read[i] ^= 1 << bit
            return read
    return read if syndrome.bit_count() <= 1 else None


def _covered(spec: Spec, memory: Site, width: int) -> Iterator[tuple[tuple[int, int], int]]:
    protection = spec.protection
    bits = [(i, bit) for i in range(protection.word) for bit in range(width - protection.covered_bits(width), width)]
    columns = check_columns(getattr(protection, memory), protection.check_bits(memory, width), len(bits))
    return zip(bits, columns, strict=True)
