"""Directed vectors for a float datapath."""

import math
from collections.abc import Iterator

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths.floating.result import nearest_start
from hwsim.formats.spans import least_normal
from hwsim.spec.sections import EXACT
from hwsim.spec.stages import Register, has_blocks
from hwsim.verify.vectors.layers import in_accumulator
from hwsim.verify.vectors.recipes import Palette, Recipes, saturating
from hwsim.verify.vectors.workload import Workload

_ROWS, _COLS = 48, 24
_MOST_PRECISION = 56
_SHORT_SIGNIFICANDS = (1, 1, 1, 1.5, 1.25, 1.75, 2 - 2.0**-24)


class FloatCases(Recipes):
    def cases(self) -> Iterator[Workload | None]:
        spec = self.spec
        least, most = np.add(self.a.exponents, self.b.exponents).tolist()
        named = zip(("product", "tree", "partial", "accumulator"), spec.registers, strict=True)
        ranges = {stage: _exponents(register) for stage, register in named if register is not None}
        if spec.accumulator.format == EXACT:
            ranges["accumulator"] = least, most + 2, most - least
        precision = min(max(spec.fused.alignment_bits or 0, *(bits for _, _, bits in ranges.values())), _MOST_PRECISION)
        top = min(most, precision, *(high - 3 for _, high, _ in ranges.values()))

        yield self._extremes()
        yield self._dense("random", "dense operands of like size, with all their bits", top - 4, 3, 0)
        yield self._dense("spread", "dense operands of very different sizes", top - 2, precision // 2 + 4, 0)
        if has_blocks(spec):
            yield self._dense("scales", "blocks under different scales", top - 16, 3, 6)
        purpose = "a few short terms, up to a register's length apart: ties and sticky bits"
        yield self._sparse("ties", purpose, top, precision + 4)
        yield self._cancelling(top, precision + 4)
        yield self._sparse("subnormals", "the least operands", least + 10, 10)
        for stage, (low, high, bits) in ranges.items():
            if stage == "accumulator" and spec.accumulator.format == EXACT:
                continue
            if most + self.depth.bit_length() > high or stage == "accumulator":
                yield self._sparse(f"{stage}_overflow", f"sums at the {stage} register's largest value", high, 3)
            if least < low + bits or stage == "accumulator":
                purpose = f"sums at the {stage} register's least values"
                yield self._sparse(f"{stage}_underflow", purpose, low + 1, min(bits, 12) + 3)
        if self._has_specials:
            yield self._specials()

    def _extremes(self) -> Workload | None:
        def vectors(palette: Palette) -> Array:
            corners = np.append(palette.corners, -0.0)
            mixed = self.dice.choice(corners, 8, self.depth) * (self.dice.uniform(8, self.depth) < 0.2)
            return np.concatenate([np.repeat(corners[:, None], self.depth, 1), mixed])

        purpose = "whole vectors of corner values, and zeros of both signs"
        return self._started("extremes", purpose, vectors(self.a), vectors(self.b).T, 0.0)

    def _split(self, exponent: int) -> tuple[int, int]:
        """Split a product's exponent between its operands, so that each is as far from its ends as the other."""
        (a_low, a_high), (b_low, b_high) = self.a.exponents, self.b.exponents
        share = (exponent - a_low - b_low) / max(a_high + b_high - a_low - b_low, 1)
        of_a = a_low + round(min(max(share, 0), 1) * (a_high - a_low))
        return of_a, exponent - of_a

    def _numbers(self, top: int, span: int, *shape: int, is_short: bool = True) -> Array:
        dice = self.dice
        significands = dice.choice(_SHORT_SIGNIFICANDS, *shape) if is_short else 1 + dice.uniform(*shape)
        exponents = np.clip(top - dice.between(0, span, *shape), -1000, 1000)
        return np.asarray(np.ldexp(dice.signs(*shape) * significands, exponents))

    def _dense(self, name: str, purpose: str, top: int, span: int, spread: int) -> Workload | None:
        (a_top, b_top), size = self._split(top), max(self.edge, _COLS) + 1
        a = self._numbers(a_top, span, size, self.depth, is_short=False)
        b = self._numbers(b_top, span, self.depth, size, is_short=False)
        return self._started(name, purpose, a, b, self._numbers(top, span, size, is_short=False), spread)

    def _chosen(self) -> Array:
        """Choose two to four places along k for each row: in half of the rows close together, in the rest anywhere."""
        dice, depth = self.dice, self.depth
        reach = dice.choice([3, depth], _ROWS, 1)
        places = (dice.between(0, depth - 1, _ROWS, 1) + (dice.uniform(_ROWS, 4) * reach).astype(np.int64)) % depth
        return np.asarray(np.where(np.arange(4) < dice.between(2, 4, _ROWS, 1), places, places[:, :1]))

    def _sparse(self, name: str, purpose: str, top: int, span: int) -> Workload | None:
        (a_top, b_top), a = self._split(top), np.zeros((_ROWS, self.depth))
        a_span = min(span, max(a_top - self.a.exponents[0], span // 2))
        terms = self._numbers(a_top, a_span, _ROWS, 4)
        terms[:, 0] = self._numbers(a_top, 0, _ROWS)
        np.put_along_axis(a, self._chosen()[:, ::-1], terms[:, ::-1], 1)
        b = self._numbers(b_top, span - a_span, self.depth, _COLS)
        c = np.where(np.arange(_COLS) % 3, self._numbers(top, span, _COLS), 0)
        c[1::6] = self._numbers(top, 0, len(c[1::6]))
        return self._started(name, purpose, a, b, c)

    def _cancelling(self, top: int, span: int) -> Workload | None:
        """Two large terms at even k cancel, and leave what the alignment kept of a small one at odd k."""
        (a_top, b_top), dice, a = self._split(top), self.dice, np.zeros((_ROWS, self.depth))
        a_span = min(span, a_top - self.a.exponents[0])
        places, large, rows = self._chosen(), self._numbers(a_top, 0, _ROWS), np.arange(_ROWS)
        first = places[:, 0] // 2 * 2
        second = np.where(places[:, 1] // 2 * 2 == first, (first + 2) % (self.depth + 1), places[:, 1] // 2 * 2)
        a[rows, first], a[rows, second] = large, -large
        a[rows, np.minimum(places[:, 2] | 1, self.depth - 2)] = self._numbers(a_top, a_span, _ROWS, is_short=False)
        b = self._numbers(b_top, span - a_span, self.depth, _COLS, is_short=False)
        b[::2] = self._numbers(b_top, 0, _COLS)
        c = self._numbers(top, span, _COLS, is_short=False) * (dice.uniform(_COLS) < 0.5)
        purpose = "large terms that cancel beside small ones: the bits that alignment keeps"
        return self._started("alignment", purpose, a, b, c)

    @property
    def _has_specials(self) -> bool:
        fmt = self.spec.registers.accumulator.format
        in_operands = any(x.nan_codes or x.infinity_codes[0] for x in (self.a.format, self.b.format))
        return bool(fmt and fmt.nan_codes and in_operands and saturating(self.spec) is self.spec)

    def _specials(self) -> Workload | None:
        def sprinkled(count: int) -> Array:
            x = self.dice.choice([0, 1, -1, 1.5], count, self.depth)
            for line, row in enumerate(x[2:]):
                specials = self.dice.choice([np.inf, -np.inf, np.inf, np.nan], 1 + line % 2)
                row[self.dice.between(0, self.depth - 1, len(specials))] = specials
            return x

        b = sprinkled(12)
        b[2:8] = np.nan_to_num(b[2:8], posinf=1, neginf=-1)
        return self._started("specials", "infinities and NaNs: ∞·0, ∞ − ∞, and NaN's code", sprinkled(16), b.T, 0.0)

    def _started(
        self, name: str, purpose: str, a: Array, b: Array, c: Array | float, spread: int = 0
    ) -> Workload | None:
        if not self.spec.pe.takes_start:
            return self.case(name, purpose, a, b, None, spread)
        start = in_accumulator(self.spec, nearest_start(self.spec, np.atleast_1d(np.asarray(c, np.float64)))[0])
        return self.case(name, purpose, a, b, None, spread, start=start)


def _exponents(register: Register) -> tuple[int, int, int]:
    """Return the exponents of the register's least normal and largest values, and its precision in bits."""
    fmt = register.format
    if fmt is None:
        return -register.fraction_bits, register.bits - 2 - register.fraction_bits, register.bits
    low, high = (math.frexp(x)[1] - 1 for x in (least_normal(fmt) or fmt.least_positive, fmt.max_value))
    return low, high, 1 + (register.mantissa_bits if register.mantissa_bits is not None else fmt.bits)
