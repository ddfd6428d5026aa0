"""Two datapaths that are fed the same codes, and the codes that they can be fed."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array
from hwsim.datapaths import datapath_of
from hwsim.datapaths.floating.result import accumulator_codes
from hwsim.datapaths.operands import SIDES
from hwsim.engine.accelerator import Accelerator
from hwsim.errors import SpecError
from hwsim.formats import Format
from hwsim.formats.qtensor import codes_with_specials
from hwsim.formats.spans import element_of
from hwsim.spec import Spec
from hwsim.spec.keys import Settings
from hwsim.spec.pe import scale_format
from hwsim.verify.identification.search import changes
from hwsim.verify.vectors.recipes import Dice, Palette, saturating
from hwsim.verify.vectors.signals import Signal, accumulator_word
from hwsim.verify.vectors.workload import Workload
from hwsim.verify.words import Word

_CHUNK = 1 << 18
_ARITHMETIC = re.compile(r"^(product|tree|fused|partial|accumulator|pe)\.(?!products_per_cycle)|flush_subnormals")


@dataclass(frozen=True, eq=False)
class CodeSet:
    """The codes that a port can be given, as uint64 bit patterns."""

    word: Word
    format: Format | None
    """None for a fixed-point accumulator."""
    accepts: Callable[[Array, Array], Array] | None = None
    """Which codes are in the set, given the codes and their values. None stands for all."""
    zero_bits: int = 0
    """The number of low bits that are 0 in every code."""

    @property
    def bits(self) -> int:
        """The set has at most 2**bits codes."""
        return self.word.bits - self.zero_bits

    def contains(self, codes: Array) -> Array:
        if self.format is None:
            return np.ones(codes.shape, bool)
        is_in = np.array(self.format.is_code(codes.astype(np.int64)))
        if self.accepts is not None:
            is_in[is_in] = self.accepts(codes[is_in], self.values(codes[is_in]))
        return is_in

    def masked(self, patterns: Array) -> Array:
        return patterns.astype(np.uint64, copy=False) & np.uint64((1 << self.word.bits) - (1 << self.zero_bits))

    def repaired(self, patterns: Array, otherwise: Array) -> Array:
        codes = self.masked(patterns)
        return np.where(self.contains(codes), codes, otherwise)

    def signal(self, codes: Array) -> Signal:
        return Signal(self.word.stored(codes), self.word)

    def values(self, codes: Array) -> Array:
        return self.signal(codes).values

    def nearest(self, values: ArrayLike) -> Array:
        x = np.asarray(values, np.float64)
        if self.format is not None:
            return self.masked(np.asarray(codes_with_specials(self.format, x)))
        low, high = self.word.limits
        steps = np.rint(np.ldexp(np.nan_to_num(x), self.word.fraction_bits))
        return self.masked(np.clip(steps, low, min(high, np.nextafter(2.0**63, 0))).astype(np.int64))

    @cached_property
    def zero(self) -> Array:
        return self.nearest([0.0])

    def chunks(self) -> Iterator[Array]:
        """Yield every code, in ascending order."""
        for first in range(0, 1 << self.bits, _CHUNK):
            codes = self.masked(
                np.arange(first, min(first + _CHUNK, 1 << self.bits), dtype=np.uint64) << self.zero_bits
            )
            yield codes[self.contains(codes)]

    @cached_property
    def corners(self) -> Array:
        """The ends of the range, the special values and the powers of two, with their neighbours. Zero is first."""
        top, ends = 1 << self.word.bits - 1, [0, 1, -1]
        if self.format is not None:
            ends += self.nearest([-0.0, np.inf, -np.inf, np.nan, *Palette(self.format).corners]).tolist()
        ends += [top, top - 1, *(1 << bit for bit in range(self.word.bits))]
        beside = [code + step for step in (0, -1, 1) for code in ends]
        patterns = [int(self.zero[0]), *(x % (2 * top) for code in beside for x in (code, -code, code ^ top))]
        codes = np.array(list(dict.fromkeys(self.masked(np.array(patterns, np.uint64)).tolist())), np.uint64)
        return codes[self.contains(codes)]

    def uniform(self, dice: Dice, *shape: int) -> Array:
        codes = self.masked(dice.bits(*shape))
        while (is_out := ~self.contains(codes)).any():
            codes[is_out] = self.masked(dice.bits(int(is_out.sum())))
        return codes


class Stimulus(NamedTuple):
    """The codes of g matrix products: a is (g, m, k), b is (g, k, n), and `start` broadcasts against (g, m, n)."""

    a: Array
    b: Array
    start: Array
    scales: tuple[Array | None, Array | None] = (None, None)
    """Shaped like a and b; a block's first entry counts. None stands for scales of 1."""

    @property
    def depth(self) -> int:
        return int(self.a.shape[2])

    def single_sums(self, g: Array, m: Array, n: Array) -> Self:
        """Pick outputs, each as a product of its own."""
        start = np.broadcast_to(self.start, (*self.a.shape[:2], self.b.shape[2]))[g, m, n]
        a_scales, b_scales = self.scales
        return type(self)(
            self.a[g, m][:, None],
            self.b[g, :, n][..., None],
            start[:, None, None],
            (
                None if a_scales is None else a_scales[g, m][:, None],
                None if b_scales is None else b_scales[g, :, n][..., None],
            ),
        )


def arithmetic_changes(first: Spec, second: Spec) -> Settings:
    """The second's settings that differ from the first's, among those that can change a sum."""
    found = {key: x for key, x in changes(first, second).items() if _ARITHMETIC.search(key)}
    if first.partial_terms != second.partial_terms:  # It may follow from the array.
        found["partial.terms"] = second.partial_terms
    return found


def require_comparable(first: Spec, second: Spec) -> None:
    for spec in (first, second):
        if datapath_of(spec).holds_weights_in_cells or spec.sums_at_random:
            raise SpecError(f"{spec.name} is analog or rounds at random, so it has no one result to compare")
        if saturating(spec) is not spec:
            raise SpecError(f"the check makes sums overflow, so set each overflow of {spec.name} to other than error")
        if spec.accumulator.bits > 64:
            raise SpecError(f"{spec.name} has a {spec.accumulator.bits}-bit accumulator; the check takes up to 64 bits")
    for side in SIDES:
        ports = [getattr(spec, side) for spec in (first, second)]
        codings = [(element_of(port.number_format), scale_format(port), port.block_size) for port in ports]
        if codings[0] != codings[1]:
            one, other = (f"{x.format}{f' in blocks of {x.block_size}' * bool(x.block_size)}" for x in ports)
            raise SpecError(f"the {side} are {one} on one side and {other} on the other; give both one {side}.format")
    one_word, other_word = accumulator_word(first), accumulator_word(second)
    if one_word != other_word:
        key = "format" if one_word.format or other_word.format else "bits"
        key = "fraction_bits" if key == "bits" and one_word.bits == other_word.bits else key
        value = one_word.format if key == "format" else getattr(one_word, key)
        remedy = f"bits={one_word.bits}" if value is None else f"{key}={value}"
        raise SpecError(
            f"the accumulator is {one_word} on one side and {other_word} on the other, so their codes cannot be "
            f"compared; give the second accumulator.{remedy}"
        )
    if not arithmetic_changes(first, second):
        hint = "name another to check it against" if first.pe.name else "set pe.model or pe.verilog, or name another"
        raise SpecError(f"both sides are the same datapath, so there is nothing to check; {hint}")


class Miter:
    """Runs a stimulus on two chips, and compares their accumulators. The codes are those of the second's ports."""

    def __init__(self, first: Accelerator, second: Accelerator, exact_nans: bool = False) -> None:
        self.chips, self.specs, self.exact_nans = (first, second), (first.spec, second.spec), exact_nans
        spec, word = second.spec, accumulator_word(second.spec)
        self.step = max(one.tree.size for one in self.specs)
        self.blocks = spec.inputs.block_size, spec.weights.block_size
        self.takes_start = all(one.pe.takes_start for one in self.specs)
        self.has_nan = word.format is not None and word.format.nan_codes is not None
        formats = [element_of(port.number_format) for port in (spec.inputs, spec.weights)]
        has_zeros = all(fmt.has_zero for fmt in formats)
        self.least_depth = 1 if has_zeros else math.lcm(*(one.tree.size for one in self.specs if one.pe.name))
        self.a, self.b = (CodeSet(Word.of(fmt), fmt, None if self.has_nan else is_finite) for fmt in formats)
        self.scales = [
            None if fmt is None else CodeSet(Word.of(fmt), fmt, lambda _, values: np.isfinite(values) & (values > 0))
            for fmt in map(scale_format, (spec.inputs, spec.weights))
        ]
        # A float datapath is handed its start as a float64.
        unloadable = 0 if all(chip.datapath.dtype.kind == "i" for chip in self.chips) else max(word.bits - 53, 0)
        self.starts = CodeSet(word, word.format, self._is_loadable, unloadable if self.takes_start else word.bits)

    def _is_loadable(self, codes: Array, values: Array) -> Array:
        """A start is loaded as a value, so only one code of each value can be one."""
        is_own_code = accumulator_codes(self.specs[1], values) == codes
        return np.asarray(is_own_code & (self.has_nan | np.isfinite(values)))

    def in_whole_steps(self, stimulus: Stimulus) -> Stimulus:
        """Fill up the last step, where a PE has no zero for its idle multipliers."""
        if not (missing := -stimulus.depth % self.least_depth):
            return stimulus
        along_a, along_b = ((0, 0), (0, 0), (0, missing)), ((0, 0), (0, missing), (0, 0))
        a_scales, b_scales = stimulus.scales
        return Stimulus(
            np.pad(stimulus.a, along_a, constant_values=self.a.zero[0]),
            np.pad(stimulus.b, along_b, constant_values=self.b.zero[0]),
            stimulus.start,
            (
                None if a_scales is None else np.pad(a_scales, along_a, "edge"),
                None if b_scales is None else np.pad(b_scales, along_b, "edge"),
            ),
        )

    def workload(self, stimulus: Stimulus) -> Workload:
        stimulus = self.in_whole_steps(stimulus)
        tensors = {"inputs": self.a.signal(stimulus.a), "weights": self.b.signal(stimulus.b)}
        tensors["start"] = self.starts.signal(stimulus.start)
        a_block, b_block = (block and min(block, max(stimulus.depth, 2)) for block in self.blocks)
        places = ("input_scales", np.s_[:, :, ::a_block]), ("weight_scales", np.s_[:, ::b_block])
        for (name, firsts), codes, given, operand in zip(
            places, self.scales, stimulus.scales, stimulus[:2], strict=True
        ):
            if codes is not None:
                spread = np.broadcast_to(codes.nearest(1.0), operand.shape) if given is None else given
                tensors[name] = codes.signal(spread[firsts])
        return Workload("stimulus", self.specs[1], tensors, blocks=(a_block, b_block))

    def results(self, stimulus: Stimulus) -> list[Signal]:
        workload = self.workload(stimulus)
        return [Signal.of_result(workload.on(chip.spec).sums(chip.kernels)) for chip in self.chips]

    def differing(self, first: Signal, second: Signal) -> tuple[Array, int]:
        """Return where the results differ, and how many more differ only in the code of a NaN."""
        differs = np.asarray(first.stored != second.stored)
        if self.exact_nans or not self.has_nan or not differs.any():
            return differs, 0
        are_nans = differs & np.isnan(first.values) & np.isnan(second.values)
        return differs & ~are_nans, int(np.count_nonzero(are_nans))


def is_finite(codes: Array, values: Array) -> Array:
    return np.asarray(np.isfinite(values))
