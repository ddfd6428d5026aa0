"""What the recipes for directed vectors share: operands worth trying, and turning them into a workload."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Overflow, Rounding
from hwsim.arith.random import hashed, stream_key
from hwsim.engine.quant_params import QuantParams
from hwsim.formats import BlockFormat, Format
from hwsim.formats.qtensor import codes_with_specials
from hwsim.formats.spans import element_of, least_normal
from hwsim.spec import Spec
from hwsim.verify.vectors.signals import AXES, FLOAT32, PATTERN64, Signal
from hwsim.verify.vectors.workload import Workload
from hwsim.verify.words import Word

MOST_EDGE, MOST_GROUP = 256, 2048


class Dice:
    """A source of random draws that no version of numpy changes."""

    def __init__(self, *name: int | str) -> None:
        self._key, self._drawn = stream_key(*name), 0

    def bits(self, *shape: int) -> Array:
        self._drawn += math.prod(shape)
        return hashed(self._key, shape, self._drawn - math.prod(shape))

    def uniform(self, *shape: int) -> Array:
        return np.ldexp((self.bits(*shape) >> np.uint64(11)).astype(np.float64), -53)

    def between(self, low: int, high: int, *shape: int) -> Array:
        """Draw integers, with both ends included."""
        return low + (self.uniform(*shape) * (high - low + 1)).astype(np.int64)

    def choice(self, options: ArrayLike, *shape: int) -> Array:
        return np.asarray(np.asarray(options)[self.between(0, np.size(options) - 1, *shape)])

    def signs(self, *shape: int) -> Array:
        return self.choice([-1.0, 1.0], *shape)


@dataclass(frozen=True)
class Palette:
    """The values of one operand."""

    format: Format

    @property
    def exponents(self) -> tuple[int, int]:
        """The exponents of the format's least and largest magnitudes."""
        fmt = self.format
        most = max(fmt.max_value, -fmt.min_value)
        least = fmt.least_positive if fmt.max_value > 0 else most
        return math.frexp(least)[1] - 1, math.frexp(most)[1] - 1

    @cached_property
    def corners(self) -> Array:
        fmt, unit = self.format, 2.0 ** self.exponents[0]
        inner = [0, unit, 1, least_normal(fmt), least_normal(fmt) - unit, fmt.max_value / 2, fmt.max_value - unit]
        return np.unique(self.nearest([fmt.min_value, fmt.max_value, *inner, *np.negative(inner), -fmt.max_value]))

    def nearest(self, x: ArrayLike) -> Array:
        return self.format.decode(self.format.encode(np.asarray(x, np.float64)))

    def of_patterns(self, patterns: Array) -> Array:
        """Decode the low bits of any numbers. A pattern without a finite value gives the largest value."""
        fmt = self.format
        codes = (patterns & np.uint64((1 << fmt.bits) - 1)).astype(np.int64)
        values = fmt.decode(np.where(fmt.is_code(codes), codes, fmt.encode(fmt.max_value)))
        return np.where(np.isfinite(values), values, fmt.max_value)

    def signal(self, x: Array) -> Signal:
        word = Word.of(self.format)
        return Signal(word.stored(codes_with_specials(self.format, x))[None], word)


class Recipes:
    """The base of one spec's recipes. Each case is one matrix product, with its settings by column."""

    def __init__(self, spec: Spec, seed: int) -> None:
        self.spec, self.dice = spec.model_copy(update={"layers": ()}), Dice("directed", seed)
        self.a, self.b = (Palette(element_of(port.number_format)) for port in (spec.inputs, spec.weights))
        self.edge = min(max(spec.array.rows, spec.array.cols), MOST_EDGE)
        groups = (spec.tree.size, spec.partial_terms or 1, spec.inputs.block_size or 1, spec.weights.block_size or 1)
        self.depth = 2 * min(max(min(spec.array.rows, MOST_EDGE), 16, *groups), MOST_GROUP) + 3
        """A case's k holds two of the longest group, and a ragged end."""

    def runs(self, rows: int, depth: int) -> Array:
        """Draw ±1 in runs, from very short ones to whole rows."""
        lengths = np.ldexp(1.0, self.dice.between(0, depth.bit_length() + 1, rows, 1))
        turns = np.cumsum(self.dice.uniform(rows, depth) * lengths < 1, axis=1)
        return np.asarray(np.where(turns % 2, -1.0, 1.0) * self.dice.signs(rows, 1))

    def case(
        self,
        name: str,
        purpose: str,
        a: Array,
        b: Array,
        grid: QuantParams | None = None,
        spread: int = 0,
        **by_column: Signal,
    ) -> Workload | None:
        """Block scales lie within 2**±spread. Return None if every output would raise an overflow error."""
        spec, shape = self.spec, (1, len(a), b.shape[1])
        tensors = {"inputs": self.a.signal(a), "weights": self.b.signal(b)}
        tensors |= {key: x.holding(x.stored.reshape(1, 1, -1)) for key, x in by_column.items()}
        blocks = [port.block_size and min(port.block_size, max(len(b), 2)) for port in (spec.inputs, spec.weights)]
        for side, block in zip(("inputs", "weights"), blocks, strict=True):
            if block is not None:
                fmt = getattr(spec, side).number_format
                scales = Palette(fmt.scale if isinstance(fmt, BlockFormat) else FLOAT32.format)  # type: ignore[arg-type]
                counts = list(tensors[side].stored.shape)
                counts[AXES[side].index("k")] = -(-len(b) // block)
                fractions = 1 + bool(spread) * self.dice.uniform(*counts[1:])
                powers = self.dice.between(-spread, spread, *counts[1:])
                tensors[f"{side[:-1]}_scales"] = scales.signal(np.ldexp(fractions, powers))
        if grid is not None and spec.requantize.rounding is Rounding.STOCHASTIC:
            drawn = np.clip(self.dice.between(-(1 << 29), 9 << 29, *shape), 0, (1 << 32) - 1)  # Often at an end.
            tensors["draws"] = Signal(drawn, Word(32, signed=False))
        if spec.sums_at_random:
            tensors["keys"] = Signal(self.dice.bits(*shape), PATTERN64)
        return _without_errors(Workload(name, spec, tensors, grid, (blocks[0], blocks[1]), purpose=purpose))


def saturating(spec: Spec) -> Spec:
    """Return a spec that saturates where this one would raise an error, or the spec itself if it never does."""
    strict = [key for key, value in spec.flat().items() if key.endswith(".overflow") and value == Overflow.ERROR]
    return spec.updated(dict.fromkeys(strict, Overflow.SATURATE)) if strict else spec


def _without_errors(workload: Workload) -> Workload | None:
    """Leave out the columns, and then the rows, that would overflow where a spec forbids it."""
    if (lenient := saturating(workload.spec)) is workload.spec:
        return workload
    overflows = workload.on(lenient).sums().overflow_map()[0] > 0
    shares = overflows.mean(axis=0)
    cols = np.flatnonzero(shares <= np.median(shares))
    rows = np.flatnonzero(~overflows[:, cols].any(axis=1))
    return workload.taken({"m": rows, "n": cols}) if len(rows) else None
