"""Directed vectors for an integer datapath."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.rounding import signed_range
from hwsim.engine.multipliers import requantizer_settings
from hwsim.engine.output import OutputStage, bias_operand_bits
from hwsim.engine.quant_params import QuantParams
from hwsim.errors import OperandError
from hwsim.formats import IntegerFormat
from hwsim.formats.spans import span_of
from hwsim.spec.sections import BiasPosition, RequantizeMethod, ZeroPoints
from hwsim.verify.vectors.layers import output_stage_tensors
from hwsim.verify.vectors.recipes import Palette, Recipes, saturating
from hwsim.verify.vectors.signals import Signal, accumulator_word
from hwsim.verify.vectors.workload import Workload
from hwsim.verify.words import Word

MOST_DEPTH = 4096
_NEARBY = (-1, 0, 1)
_SHARED_SPREAD = 16
"""How far apart the scales of a case's columns may lie, where they share a shift."""


class IntegerCases(Recipes):
    def cases(self) -> Iterator[Workload | None]:
        yield from map(self._programmed, (self._products(), self._pes(), self._extremes(), self._runs()))
        yield from (self._programmed(self._limits()), self._programmed(self._bias(), is_split=True))
        yield from map(self._programmed, (self._random(), *self._zero_points()))
        yield from (self._programmed(case, is_split=True) for case in self._readout())
        for number, grid in enumerate(self._grids()):
            yield self._programmed(self._requantize("requantize" + "_wide" * number, grid), is_split=True)

    def _programmed(self, case: Workload | None, is_split: bool = False) -> Workload | None:
        """Give the columns the shifts that they must share. With `is_split`, each becomes a product of its own."""
        if case is None or case.grid is None or not (self.spec.requantize.shared_shift or bias_operand_bits(self.spec)):
            return case
        if is_split:
            tensors = {name: x.holding(x.stored.T) for name, x in case.tensors.items()}
            inputs = case.tensors["inputs"]
            case = replace(case, tensors=tensors | {"inputs": inputs.holding(inputs.stored.repeat(case.sizes.n, 0))})
        return case.programmed()

    def _products(self) -> Workload | None:
        def few_bits(palette: Palette) -> Array:
            powers = np.ldexp(1.0, np.arange(palette.exponents[0], palette.exponents[1] + 1))
            sparse = np.outer([1, -1, 3, -3], powers[:: 1 + len(powers) // 24]).ravel()
            return np.unique(np.concatenate([palette.corners, palette.nearest(sparse)]))

        purpose = "single products of corner values and of one or two bits: signs, ties, the product register"
        return self._summed("products", purpose, few_bits(self.a)[:, None], few_bits(self.b)[None])

    def _pes(self) -> Workload | None:
        def toggling(palette: Palette, *shape: int) -> Array:
            bits = self.dice.bits(*shape)
            return np.concatenate([palette.of_patterns(bits), palette.of_patterns(~bits)])

        rows = min(self.spec.array.rows, self.edge)
        a = np.tile(np.eye(2 * rows), (2, 1)) * toggling(self.a, 2 * rows, 1)
        purpose = "one product at a time in each PE, with each operand bit at 0 and at 1"
        return self._summed("pes", purpose, a, toggling(self.b, rows, self.edge))

    def _extremes(self) -> Workload | None:
        def vectors(palette: Palette) -> Array:
            ends = [palette.format.min_value, palette.format.max_value]
            steady = np.repeat(palette.corners[:, None], self.depth, 1)
            alternating = [np.resize(ends, self.depth), np.resize(ends[::-1], self.depth)]
            return np.concatenate([steady, alternating, self.dice.choice(palette.corners, 6, self.depth)])

        return self._summed("extremes", "whole vectors of corner values", vectors(self.a), vectors(self.b).T)

    def _swinging(self, rows: int, cols: int, depth: int) -> tuple[Array, Array]:
        """Return operands whose sums run far one way and back. The runs lie in a signed operand, if there is one."""
        if self.a.format.min_value >= 0 > self.b.format.min_value:
            return self._steady(self.a, rows, depth), self._running(self.b, cols, depth).T
        return self._running(self.a, rows, depth), self._steady(self.b, cols, depth).T

    def _running(self, palette: Palette, count: int, depth: int) -> Array:
        ends = np.where(self.runs(count, depth) > 0, palette.format.max_value, palette.format.min_value)
        return np.asarray(ends * (1 - self.dice.choice([0, 0.25, 1], count, 1) * self.dice.uniform(count, depth)))

    def _steady(self, palette: Palette, count: int, depth: int) -> Array:
        fmt = palette.format
        ends = np.resize([fmt.max_value or fmt.min_value, fmt.min_value or fmt.max_value], count)
        sizes = np.resize([1, 1, 0.9, 0.7, 0.5, 0.3, 0.12, 0.03], count)
        return np.asarray((ends * sizes)[:, None] * (1 - (sizes < 1)[:, None] * self.dice.uniform(count, depth) / 4))

    def _runs(self) -> Workload | None:
        spec, point, depth = self.spec, self.spec.fraction_bits, self.depth
        product = math.prod(span_of(palette.format).most for palette in (self.a, self.b))
        for bits, fraction_bits in ((spec.partial.bits, point.partial), (spec.accumulator.bits, point.accumulator)):
            terms = math.ceil(math.ldexp(3, (bits or 0) - 1 - fraction_bits + point.exact_product) / product)
            depth = max(depth, terms if terms <= MOST_DEPTH else 0)
        purpose = "long runs of large products of one sign, then of the other: overflow of each sum from zero"
        size = 32 if depth <= 256 else 12
        return self._summed("runs", purpose, *self._swinging(size, size * 2 // 3, depth))

    def _limits(self) -> Workload | None:
        """A step up and a step down at neighbouring k leave a mark at a limit only if a register lies between."""
        spec, depth = self.spec, self.depth
        edges = np.add.outer([spec.tree.size, spec.partial_terms or 1], [-2, -1, 0]).ravel()
        at = np.unique(np.clip([*range(min(depth - 1, 66)), *edges], 0, depth - 2))
        steps = np.zeros((len(at), depth))
        steps[np.arange(len(at)), at], steps[np.arange(len(at)), at + 1] = 1, -1
        a, b = self._swinging(8, 8, depth)
        if self.a.format.min_value < 0:
            a = np.concatenate([a, steps * self.a.format.max_value])
        elif self.b.format.min_value < 0:
            a = np.concatenate([a, np.abs(steps) * self.a.format.max_value])
            b = np.concatenate([b[:, :4], np.outer(np.resize([1, -1], depth), [1, -1]) * self.b.format.max_value], 1)
        low, high = signed_range(spec.accumulator.bits)
        starts = [low, high, low + 1, high - 1, low // 2, high // 2]
        purpose = (
            "sums that begin at the accumulator's limits: saturation, wrapping, and where trees and partial sums end"
        )
        loaded = self._loaded(start for start in starts for _ in range(b.shape[1]))
        return self._summed("limits", purpose, a, np.tile(b, len(starts)), **loaded)

    def _bias(self) -> Workload | None:
        spec = self.spec
        bits = min(spec.bias.bits, spec.accumulator.bits + 2)
        biases = [sign * ((1 << bit) - less) for bit in range(bits) for sign, less in ((1, 1), (-1, 0))]
        a, b = self._swinging(8, len(biases), self.depth)
        a[0] = 0
        purpose = "a bias at each power of two: carries, register widths, and when the bias joins"
        return self._summed("bias", purpose, a, b, bias=self._bias_of(biases))

    def _random_operands(self) -> tuple[Array, Array]:
        size = max(self.edge, 16) + 1
        a = self.a.of_patterns(self.dice.bits(size, self.depth))
        return a, self.b.of_patterns(self.dice.bits(self.depth, size))

    def _random(self) -> Workload | None:
        a, b = self._random_operands()
        reach = math.ldexp(np.abs(a @ b).mean(), self.spec.fraction_bits.bias)
        biases = [int(x) for x in (2 * self.dice.uniform(b.shape[1]) - 1) * reach]
        purpose = "operands from the whole range, in ragged tiles"
        return self._summed("random", purpose, a, b, bias=self._bias_of(biases))

    def _zero_points(self) -> Iterator[Workload | None]:
        spec, (a, b) = self.spec, self._random_operands()
        ports = {"input": (spec.inputs, self.a, (len(a), 1)), "weight": (spec.weights, self.b, (1, b.shape[1]))}
        zeros = {
            f"{side}_zero_points": palette.signal(np.resize(palette.corners, shape))
            for side, (port, palette, shape) in ports.items()
            if spec.zero_points is ZeroPoints.SUBTRACT and not port.rule.symmetric
        }
        if zeros and saturating(spec) is spec:
            case = self._summed("zero_points", "zero points at their corners, which widen the multipliers", a, b)
            yield case and case.with_tensors(**zeros)

    def _grids(self) -> list[QuantParams]:
        spec, grids = self.spec, {}
        for port in (spec.inputs, spec.outputs):
            if isinstance(fmt := port.number_format, IntegerFormat) and fmt not in grids:
                zero = 0 if port.rule.symmetric else (3 * fmt.low + 2 * fmt.high) // 5 | (fmt.bits > 2)
                grids[fmt] = QuantParams.whole(fmt, 1, zero)
        return list(grids.values())

    def _readout(self) -> Iterator[Workload | None]:
        stage, grids = self.spec.requantize, self._grids()
        shift, width = stage.readout_shift, self.spec.accumulator.bits - stage.readout_shift
        if not grids or (shift <= 0 and stage.readout_bits >= width):
            return
        ties = [(((2 * q + 1) << shift) // 2 + d, 1.0) for q in range(-4, 4) for d in _NEARBY] if shift > 0 else []
        limit, scale = 1 << max(stage.readout_bits - 1 + shift, 0), math.ldexp(grids[-1].high, -stage.readout_bits - 1)
        ends = [(sign * (limit * halves // 2 + d), scale) for sign in (1, -1) for halves in (1, 2, 3) for d in _NEARBY]
        sums, scales = zip(*ties, *ends, strict=True)
        purpose = "ties and saturation as the accumulator is read"
        yield self._scaled("readout", purpose, grids[-1], np.array(scales), self._loaded(sums))

    def _requantize(self, name: str, grid: QuantParams) -> Workload | None:
        spec, stage, dice = self.spec, self.spec.requantize, self.dice
        is_late = spec.bias.position is BiasPosition.OUTPUT
        room = spec.bias.bits if is_late else min(spec.accumulator.bits - stage.readout_shift, stage.readout_bits)
        room = min(room, bias_operand_bits(spec) or room)
        longest, reach = max(min(room, 62) - 4, 1), max(min(grid.high - grid.zero_point, grid.zero_point - grid.low), 2)
        pairs: list[tuple[int, float]] = []
        for shift in sorted({1, min(2, longest), (longest + 1) // 2, longest}):
            pairs += [((half << shift - 1) + d, 2.0**-shift) for half in (-5, -3, -2, -1, 1, 2, 3, 5) for d in _NEARBY]
        # Within the scale's last bit of a tie or a whole number, every bit of the multiplier and the product counts.
        for bits in dice.between(min(reach.bit_length(), longest), longest + 3, 96).tolist():
            x = int(math.ldexp(1 + dice.uniform(1).item(), bits - 1))
            goal = dice.between(1, 2 * reach - 2, 1).item() / 2
            scale = self._usable(goal / x)
            pairs.append((round(goal / (scale or 1)) * int(dice.signs(1).item()), scale))
        pairs += [(2 * (end - grid.zero_point) + d, 0.5) for end in (grid.low, grid.high) for d in (-2, -1, 1, 2)]
        pairs += [(end, scale) for end in signed_range(max(room, 2)) for scale in (1.0, math.ldexp(reach, -room))]
        pairs += [(x, scale) for x in (-3, 1, 5) for scale in (1.5, 4.0)]
        sums, scales = zip(*pairs, strict=True)
        if is_late:
            loaded = {"bias": self._bias_of(sums)}
        else:
            shift = stage.readout_shift
            loaded = self._loaded((x << shift if shift >= 0 else x >> -shift for x in sums), is_last_fine=True)
        purpose = f"ties, near ties and clamps of the requantizer, to {grid.format}"
        return self._scaled(name, purpose, grid, np.array(scales), loaded)

    def _scaled(
        self, name: str, purpose: str, grid: QuantParams, scales: Array, loaded: dict[str, Signal]
    ) -> Workload | None:
        """The first row adds nothing to what each column is loaded with, and the others a little."""
        a = np.ldexp([[0.0], [1.0], [-2.0]], self.a.exponents[0])
        b = np.full((1, len(scales)), 2.0 ** self.b.exponents[0])
        settings = {"bias": self._bias_of([0])} | loaded | self._output_stage(grid, scales)
        return self.case(name, purpose, a, b, grid, 0, **settings) if self._can_load(loaded) else None

    def _can_load(self, loaded: dict[str, Signal]) -> bool:
        """A user's PE may always start from its reset."""
        return "start" not in loaded or self.spec.pe.takes_start

    def _output_stage(self, grid: QuantParams, scales: Iterable[float]) -> dict[str, Signal]:
        """Each scale gets a shift of its own, since it lies in a row of its own."""
        return output_stage_tensors(OutputStage(self.spec, (np.array([[self._usable(x)] for x in scales]),), grid))

    def _usable(self, scale: float) -> float:
        """The nearest scale that the requantizer has a setting for."""
        stage = self.spec.requantize
        while True:
            try:
                multiplier, shift = requantizer_settings(stage, np.asarray(scale))
            except OperandError:
                scale /= 2
            else:
                return (
                    float(multiplier)
                    if stage.method is not RequantizeMethod.MULTIPLIER
                    else math.ldexp(int(multiplier), -int(shift))
                )

    def _summed(self, name: str, purpose: str, a: Array, b: Array, **loaded: Signal) -> Workload | None:
        """Make a case whose scales keep most outputs inside their format, so that wrong sums show there too."""
        spec, loaded, grids = self.spec, {"bias": self._bias_of([0])} | loaded, self._grids()
        bare = self.case(name, purpose, a, b, None, 0, **loaded) if self._can_load(loaded) else None
        if bare is None or not grids:
            return bare
        result, grid = bare.sums(), grids[-1]
        read = np.ldexp(result.registers.astype(np.float64), -spec.requantize.readout_shift) + result.output_bias
        sizes = np.maximum(np.abs(read).max(axis=(0, 1)), 1)
        wanted = np.minimum((grid.high - grid.low) / 2 / sizes, 1) * (0.5 + self.dice.uniform(len(sizes)) / 2)
        if spec.requantize.shared_shift:
            wanted = np.minimum(wanted, _SHARED_SPREAD * wanted.min())
        settings = {key: bare.tensors[key] for key in loaded} | self._output_stage(grid, wanted)
        a, b = (bare.tensors[side].values[0] for side in ("inputs", "weights"))
        return self.case(name, purpose, a, b, grid, 0, **settings)

    def _bias_of(self, biases: Iterable[int]) -> Signal:
        return _held(biases, Word(self.spec.bias.bits))

    def _loaded(self, sums: Iterable[int], is_last_fine: bool = False) -> dict[str, Signal]:
        """Preload the accumulators with these sums: by the bias where that can do it, and else by `start`."""
        spec, signal = self.spec, _held(sums, accumulator_word(self.spec))
        positions = (BiasPosition.FIRST, *[BiasPosition.LAST] * is_last_fine)
        if spec.bias.position in positions and spec.bias.bits >= spec.accumulator.bits:
            return {"bias": self._bias_of(signal.stored.tolist())}
        return {"start": signal}


def _held(numbers: Iterable[int], word: Word) -> Signal:
    low, high = word.limits
    return Signal(np.array([max(low, min(x, high)) for x in numbers], np.int64), word)
