"""Patterns that take each column of an analog macro through its ideal sums. Random operands miss the tails."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths.analog import AnalogDatapath
from hwsim.formats import Format, IntegerFormat, QTensor
from hwsim.formats.spans import span_of
from hwsim.spec import Spec
from hwsim.spec.analog import AdcRange
from hwsim.spec.sections import Operands, ZeroPoints
from hwsim.spec.slicing import Digits, adc_ends
from hwsim.verify.vectors.recipes import Dice, saturating
from hwsim.verify.vectors.workload import Workload

MOST_SUMS = 2049
"""A column with more has its ADC's range covered instead, at `POINTS_PER_STEP`, and in at most as many points."""
POINTS_PER_STEP = 4
READS_IN_RANGE = 1024
"""Rounds are added, up to `MOST_ROUNDS`, until a column is read about so often within its ADC's range."""
MOST_ROUNDS, REPEATS, RANDOM_VECTORS = 12, 2, 64
_MOST_TRIED, _MIXINGS = 512, 3


@dataclass(frozen=True)
class _Operand:
    """Every value of a format under one zero point, with its digits."""

    format: Format
    zero_point: int
    stored: Array
    digits: Array
    """A row for each digit position, with a column for each value."""

    def tensor(self, chosen: Array) -> QTensor:
        return QTensor.from_storage(self.stored[chosen], self.format, 1.0, self.zero_point)

    def by_digit(self, position: int) -> "_Choices":
        """Of the values that share a digit, the one whose other digits are most like it exercises those too."""
        own = self.digits[position]
        order = np.lexsort((np.abs(self.digits - own).sum(0), own))
        digits, first = np.unique(own[order], return_index=True)
        return _Choices(digits.astype(np.int64), order[first])


@dataclass(frozen=True)
class _Choices:
    """The digits that one pass or slice can take, ascending, and a value of the operand for each."""

    digits: Array
    values: Array

    def nearest(self, wanted: Array) -> Array:
        return np.asarray(self.digits[np.searchsorted((self.digits[1:] + self.digits[:-1]) / 2, wanted)])

    def value_of(self, digits: Array) -> Array:
        return np.asarray(self.values[np.searchsorted(self.digits, digits)])

    def has(self, digits: Array) -> Array:
        return np.asarray(self.nearest(digits) == digits)

    @property
    def symmetric(self) -> "_Choices":
        return _Choices(self.digits[keep := self.has(-self.digits)], self.values[keep])

    @property
    def tried(self) -> Array:
        return self.digits[:: -(-len(self.digits) // _MOST_TRIED)]

    def split(self, totals: Array, rows: int) -> tuple[Array, Array, Array]:
        """Return how many rows take the highest digit, one row's digit, and the total. The rest take the lowest."""
        low, high = self.digits[[0, -1]]
        highs = np.clip((totals - rows * low) // (high - low), 0, max(rows - 1, 0)).astype(np.int64)
        others = highs * high + (rows - 1 - highs) * low
        between = self.nearest(totals - others)
        return highs, between, (others + between) * bool(rows)


def _operands(spec: Spec, port: Operands, digits: Digits) -> list[_Operand]:
    fmt, span = port.number_format, span_of(port.number_format)
    if isinstance(fmt, IntegerFormat):
        steps = np.arange(fmt.low, fmt.high + 1)
        stored = fmt.to_storage(fmt.encode(steps * fmt.step))
    else:
        codes = np.flatnonzero(np.isfinite(fmt.value_table))
        steps, stored = np.ldexp(fmt.value_table[codes], span.fraction_bits).astype(np.int64), fmt.to_storage(codes)
    subtracts = spec.zero_points is ZeroPoints.SUBTRACT and isinstance(fmt, IntegerFormat)
    zeros = (0, span.low, span.high) if subtracts and not (port.rule.symmetric and span.low < 0) else (0,)
    return [_Operand(fmt, zero, stored, digits.of(steps - zero)) for zero in dict.fromkeys(zeros)]


@dataclass(frozen=True)
class _Targets:
    """The sums that one weight slice still has to reach, each to within `slack`."""

    sums: Array
    slack: int

    def without(self, reached: Array) -> "_Targets":
        found = np.unique(reached)
        is_hit = np.searchsorted(found, self.sums - self.slack) < np.searchsorted(found, self.sums + self.slack + 1)
        return replace(self, sums=self.sums[~is_hit])


def _targets(spec: Spec, with_tails: bool) -> list[_Targets]:
    found, slicing = [], spec.slicing
    for digit, (low, high) in zip(slicing.weights.digits, adc_ends(spec, slicing), strict=True):
        least, most = slicing.sum_range(digit)
        step = (high - low) / ((spec.adc.level_count or MOST_SUMS) - 1)
        first, last = max(least, int(low - 2 * step)), min(most, int(high + 2 * step))
        if most - least < MOST_SUMS:
            found.append(_Targets(np.arange(least, most + 1) if with_tails else np.arange(first, last + 1), 0))
        else:
            stride = max(int(step / POINTS_PER_STEP), -(-(last - first) // (MOST_SUMS - 1)), 1)
            tails = np.linspace(least, most, 33 * with_tails).astype(np.int64)
            found.append(_Targets(np.union1d(np.arange(first, last + 1, stride), tails), (stride - 1) // 2))
    return found


class _Sweeps:
    """A sweep loads one weight into the bulk of the rows, and another into one that trims the sum."""

    def __init__(self, spec: Spec, dice: Dice) -> None:
        slicing = spec.slicing
        self.spec, self.dice, self.rows = spec, dice, slicing.active_rows
        self.groups, self.outputs = spec.array.rows // self.rows, slicing.outputs_per_macro * (spec.macro.count or 1)
        self.inputs = _operands(spec, spec.inputs, slicing.inputs)
        self.weights = _operands(spec, spec.weights, slicing.weights)

    def round(self, is_first: bool) -> Iterator[tuple[QTensor, QTensor]]:
        """The first round reaches every target. Later ones stay near the ADC's range, and vary the columns' signs."""
        left = _targets(self.spec, with_tails=is_first)
        for a, b, position in product(self.inputs, self.weights, range(len(left))):
            cells = b.by_digit(position)
            for drives, bulk, trim in self._loads(a, cells):
                totals, trims = self._drives_for(left[position], drives, bulk, trim)
                if not len(totals):
                    continue
                groups = [self._group(drives, cells, totals, trims, bulk, trim) for _ in range(self.groups)]
                x, w = (np.concatenate(part, axis=-1) for part in zip(*groups, strict=True))
                sums = a.digits[:, x[:, : self.rows]].astype(np.int64) @ b.digits[:, cells.value_of(w[: self.rows])].T
                left = [targets.without(sums[..., s]) for s, targets in enumerate(left)]
                is_mirrored = not is_first and cells.has(-w).all()
                signs = self.dice.choice([-1, 1] if is_mirrored else [1], self.outputs)
                yield a.tensor(np.tile(x, (REPEATS, 1))), b.tensor(cells.value_of(w[:, None] * signs))
                if not len(left[position].sums):
                    break

    def random(self) -> tuple[QTensor, QTensor]:
        a, b, depth = self.inputs[0], self.weights[0], self.spec.array.rows
        x = self.dice.between(0, len(a.stored) - 1, RANDOM_VECTORS, depth)
        w = self.dice.between(0, len(b.stored) - 1, depth, self.outputs)
        return a.tensor(np.tile(x, (REPEATS, 1))), b.tensor(w)

    @staticmethod
    def _loads(a: _Operand, cells: _Choices) -> Iterator[tuple[_Choices, int, int]]:
        """Digits that can change sign come first, since rows can then be signed at random."""
        passes = [a.by_digit(position) for position in range(len(a.digits))]
        distinct = {x.digits.tobytes(): x for x in [passes[0].symmetric, *passes] if len(x.digits) > 1}
        extremes = [int(x) for x in (*cells.symmetric.digits[-1:], *cells.symmetric.digits[:1], *cells.digits[[-1, 0]])]
        bulks = [bulk for bulk in dict.fromkeys(extremes) if bulk]
        yield from ((drives, bulk, bulk) for drives, bulk in product(distinct.values(), bulks))
        trims = sorted(cells.tried.tolist(), key=abs)
        yield from ((drives, bulk, trim) for trim, drives, bulk in product(trims, distinct.values(), bulks) if trim)

    def _drives_for(self, targets: _Targets, drives: _Choices, bulk: int, trim: int) -> tuple[Array, Array]:
        """Return, for each target within reach, the total input digit of the bulk rows, and the trimming row's."""
        trims = drives.tried
        reach = [self.rows * int(x) * w for x in drives.digits[[0, -1]] for w in (bulk, trim)]
        reach += [bulk * (self.rows - 1) * int(x) + trim * int(y) for x, y in product(drives.digits[[0, -1]], repeat=2)]
        sums = targets.sums[np.abs(targets.sums - np.clip(targets.sums, min(reach), max(reach))) <= targets.slack]
        if targets.slack >= abs(bulk) and self.rows > 1:  # The bulk rows alone are fine enough, short of the ends.
            trims = drives.digits[[0, len(drives.digits) // 2, -1]]
        totals = drives.split((sums[:, None] - trim * trims) / bulk, self.rows - 1)[2]
        errors = np.abs(bulk * totals + trim * trims - sums[:, None])
        best = (errors + self.dice.uniform(*errors.shape)).argmin(1)
        hit = np.flatnonzero(errors.min(1) <= targets.slack)
        return totals[hit, best[hit]], trims[best[hit]]

    def _group(
        self, drives: _Choices, cells: _Choices, totals: Array, trims: Array, bulk: int, trim: int
    ) -> tuple[Array, Array]:
        """The input values and the weight digits of rows that are active together."""
        highs, between, _ = drives.split(totals, self.rows - 1)
        ranks = self.dice.bits(len(totals), self.rows - 1).argsort(1) - highs[:, None]
        x = np.select([ranks < 0, ranks > 0], drives.digits[[-1, 0]].tolist(), between[:, None])
        x, w = np.column_stack([self._mixed(x, drives), trims]), np.array([bulk] * (self.rows - 1) + [trim])
        if drives.has(-drives.digits).all() and cells.has(-w).all():
            signs = self.dice.choice([-1, 1], self.rows)
            x, w = x * signs, w * signs
        order = self.dice.bits(self.rows).argsort()
        return drives.value_of(x[:, order]), w[order]

    def _mixed(self, x: Array, drives: _Choices) -> Array:
        """Pairs of rows trade some of their drive, so that a multi-bit DAC is not only at its ends."""
        half = x.shape[1] // 2
        for _ in range(_MIXINGS * (len(drives.digits) > 2)):
            x = np.roll(x, 1, axis=1)
            one, other = x[:, :half], x[:, half : 2 * half]
            traded = np.rint((other - one) * self.dice.uniform(*one.shape)).astype(np.int64)
            traded *= drives.has(one + traded) & drives.has(other - traded)
            one += traded
            other -= traded
        return x


def on_the_bench(spec: Spec) -> Spec:
    """The spec that the patterns assume: a calibrated range is fixed at full scale, and unnumbered macros are one."""
    AnalogDatapath.of(spec, f"{spec.name} is digital, and characterization patterns are for an analog array")
    changes: dict[str, object] = {} if spec.macro.count else {"macro.count": 1}
    if spec.adc.range is AdcRange.CALIBRATED and spec.adc.level_count:
        lows, highs = zip(*adc_ends(spec, spec.slicing), strict=True)
        changes |= {"adc.low": list(lows), "adc.high": list(highs)}
    return saturating(spec.model_copy(update={"layers": ()}).updated(changes))


def characterization(spec: Spec, seed: int = 0) -> list[Workload]:
    """Each case is one load of every macro, and the input vectors for it. Each vector comes `REPEATS` times."""
    spec = on_the_bench(spec)
    sweeps, cases = _Sweeps(spec, Dice("characterization", seed)), list[Workload]()
    is_complete = not any(targets.slack for targets in _targets(spec, with_tails=True))
    purpose = "every ideal sum, on every column" if is_complete else "the ADC's range and the tails, on every column"
    reads = 0
    for number in range(MOST_ROUNDS):
        for a, b in sweeps.round(is_first=not number):
            cases.append(replace(Workload.of_matrices(f"sweep_{len(cases)}", spec, a, b), purpose=purpose))
            reads += len(a.stored) * sweeps.groups * len(spec.slicing.inputs.digits) * bool(number)
        purpose = "the ADC's range again, on other rows"
        if reads >= READS_IN_RANGE:
            break
    random = Workload.of_matrices("random", spec, *sweeps.random())
    return [*cases, replace(random, purpose="each column with its own weights")]
