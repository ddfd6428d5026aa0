"""Measurements beside their operands, and how well a spec explains them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.rounding import signed_width
from hwsim.engine.multipliers import requantizer_settings
from hwsim.engine.output import after_readout
from hwsim.errors import HwsimError, OperandError, SlowPathWarning, ignoring_warnings
from hwsim.spec import Spec
from hwsim.spec.sections import RequantizeMethod
from hwsim.verify.vectors.signals import AXES, RESULTS, Signal
from hwsim.verify.vectors.workload import Workload

_SHORT = 128


class Agreement(NamedTuple):
    """How a spec's prediction compares with the measurement, for each output."""

    matches: Array
    likeness: Array
    """A share from 0 to 1, which guides the search where nothing matches yet."""
    predicted: Array


@dataclass(frozen=True, eq=False)
class Evidence:
    """A workload whose `accumulators`, `outputs` or both are what a chip gave."""

    workload: Workload
    known: Array | None = None
    in_values: bool = False
    """Whether its numbers keep their values when a spec moves the binary point. Otherwise they keep their bits."""
    takes_sums: bool = False
    """Whether the output stage reads the measured accumulators, so that only it is on trial."""
    ignores_nan_codes: bool = False
    scale_ends: Array | None = None
    """For each output of a sample, the least and greatest scale of its row, which set a shared shift."""

    @property
    def count(self) -> int:
        return int(np.prod(self.workload.sizes.along("gmn")) if self.known is None else self.known.sum())

    @property
    def positions(self) -> Array:
        """The flat positions of the known outputs."""
        return np.arange(self.count) if self.known is None else np.flatnonzero(self.known)

    @property
    def shape(self) -> tuple[int, ...]:
        """The results' shape as people have it: one axis for lines, two for a matrix, three for a batch."""
        g, m, n = self.workload.sizes.along("gmn")
        return (g,) if m == n == 1 else (m, n) if g == 1 else (g, m, n)

    def of_the_array(self) -> "Evidence":
        """Keep the accumulators alone; or the outputs, where those are all that was measured."""
        tensors = self.workload.tensors
        if "accumulators" not in tensors:
            return self
        by_output = ("start", "bias", "bias_shifts", "keys", "accumulators")
        kept = {name: x for name, x in tensors.items() if "k" in AXES[name] or name in by_output}
        return replace(self, workload=replace(self.workload, tensors=kept, grid=None))

    def of_the_output_stage(self) -> "Evidence | None":
        return replace(self, takes_sums=True) if all(name in self.workload.tensors for name in RESULTS) else None

    def predicted(self, spec: Spec) -> dict[str, Signal]:
        """Return the spec's results for the measured tensors. It raises an error if it cannot take these numbers."""
        measured, workload = self.workload.tensors, self.on(spec)
        if self.takes_sums:
            return {"outputs": workload.outputs_of(measured["accumulators"])}
        found = {"accumulators": (sums := Signal.of_result(workload.sums()))}
        if "outputs" in measured:
            found["outputs"] = workload.outputs_of(sums)
        if self.in_values and "accumulators" in measured and sums.word.format is None:
            found["accumulators"] = _at_point(sums, measured["accumulators"].word.fraction_bits)
        return {name: signal for name, signal in found.items() if name in measured}

    def on(self, spec: Spec) -> Workload:
        workload = self.workload.on(spec)
        if not (self.in_values and workload.datapath.dtype.kind == "i"):
            return workload
        changed = {}
        if start := workload.tensors.get("start"):
            changed["start"] = _at_point(start, spec.fraction_bits.accumulator)
        if scales := workload.tensors.get("float64_scales"):
            changed["float64_scales"] = Signal.of_float64_bits(self._programmed(spec, scales.as_float64_bits))
        return workload.with_tensors(**changed)

    def _programmed(self, spec: Spec, scales: Array) -> Array:
        """A sampled output has left its row, so its scale is rounded here, at the shift that the row would share."""
        stage = spec.requantize
        if self.scale_ends is None or not stage.shared_shift or stage.method is RequantizeMethod.FLOAT32:
            return after_readout(spec, scales)
        row = after_readout(spec, np.concatenate([scales, self.scale_ends], axis=2))
        multipliers, shifts = requantizer_settings(stage, row)
        return np.asarray(np.ldexp(multipliers, -shifts)[..., :1])

    def outcome(self, spec: Spec) -> Agreement:
        with ignoring_warnings(SlowPathWarning):  # They would be about specs that the user never named.
            matches, likeness, predicted = np.asarray(True), np.asarray(0.0), self.predicted(spec)
        for name, signal in predicted.items():
            measured = self.workload.tensors[name]
            is_same = np.asarray(signal.stored == measured.stored, bool)
            if (self.in_values or self.ignores_nan_codes) and signal.word.format is not None:  # A value has no payload.
                is_same |= np.isnan(signal.values) & np.isnan(measured.values)
            matches, likeness = matches & is_same, likeness + _likeness(signal, measured) / len(predicted)
        return Agreement(matches if self.known is None else matches & self.known, likeness, signal.stored)

    def missed(self, spec: Spec) -> Array:
        """The flat positions of the known outputs that the spec gets wrong."""
        wrong = ~self.outcome(spec).matches
        return np.flatnonzero(wrong if self.known is None else wrong & self.known)

    def ignores_inputs(self, spec: Spec) -> bool:
        """Whether inputs of zero would give the same known outputs on this spec."""
        inputs = self.workload.tensors["inputs"]
        zeros = inputs.holding(np.full_like(inputs.stored, self.workload.zero("inputs")))
        idle = replace(self, workload=self.workload.with_tensors(inputs=zeros))
        try:
            pairs = zip(self.predicted(spec).values(), idle.predicted(spec).values(), strict=True)
        except HwsimError:
            return False
        return all((x.stored == y.stored).flat[self.positions].all() for x, y in pairs)

    def at(self, flat: Array) -> "Evidence":
        shape, ends = self.workload.sizes.along("gmn"), self.scale_ends
        g, m, n = np.unravel_index(flat, shape)
        if ends is None and self.in_values and (scales := self.workload.tensors.get("float64_scales")):
            ends = np.stack([scales.as_float64_bits.min(axis=2), scales.as_float64_bits.max(axis=2)], axis=2)
        ends = None if ends is None else np.broadcast_to(ends, (*shape[:2], 2))[g, m, None]
        return replace(self, workload=self.workload.dots(g, m, n), known=None, scale_ends=ends)

    def sample(self, most_outputs: int, most_products: int) -> "Evidence":
        """Take known outputs from end to end, each as a product of its own."""
        return self.at(spaced(self.positions, max(min(most_outputs, most_products // self.workload.sizes.k), 16)))


def spaced(flat: Array, most: int) -> Array:
    """Sample these from end to end. The stride is irregular, so that it keeps in step with no tile."""
    if len(flat) <= most:
        return flat
    return np.asarray(flat[np.unique((np.arange(most) * 0.6180339887498949 % 1 * len(flat)).astype(np.int64))])


def _at_point(signal: Signal, fraction_bits: int) -> Signal:
    shift, x = fraction_bits - signal.word.fraction_bits, signal.stored
    if shift == 0:
        return signal
    x = x if x.dtype == object else x.astype(np.int64 if int(np.abs(x).max()).bit_length() + shift < 63 else object)
    if shift < 0 and (x & (1 << -shift) - 1).any():
        raise OperandError("these numbers have bits below this spec's last place")
    return Signal(x << shift if shift > 0 else x >> -shift, replace(signal.word, fraction_bits=fraction_bits))


def _likeness(predicted: Signal, measured: Signal) -> Array:
    """The share of bits that agree, from the top or the bottom: rounding spoils the one end, wrapping the other."""
    x, y = predicted.stored, measured.stored
    if x.dtype == object or y.dtype == object:
        return np.zeros(x.shape)
    x, y = x.astype(np.int64), y.astype(np.int64)
    difference = x - y
    length = np.frexp(np.abs(difference.astype(np.float64)))[1]
    if predicted.word.format is not None:
        return np.asarray(1 - length / (predicted.word.bits + 1))
    size = np.frexp(np.maximum(np.abs(x.astype(np.float64)), np.abs(y.astype(np.float64))))[1] + 1
    low = _lowest_one(difference) - _lowest_one(x | y)  # Zeros at the end of both prove nothing.
    return np.where(difference == 0, 1, np.maximum(size - length, low) / size)


def _lowest_one(x: Array) -> Array:
    return np.asarray(np.frexp((x & -x).astype(np.float64))[1])


def merged(parts: Iterable[Evidence]) -> list[Evidence]:
    """Gather single dot products into as few workloads as can hold them, since each costs a call of the engine."""
    alike: dict[object, list[Evidence]] = defaultdict(list)
    for part in parts:
        workload, spec = part.workload, part.workload.spec
        has_bias_register = workload.datapath.bias_fraction_bits is not None
        pads = has_bias_register and spec.product.multiplier is None  # A float sum of −0 would show the padding.
        depth = workload.sizes.k > _SHORT and not part.takes_sums if pads else workload.sizes.k
        words = frozenset((name, str(x.word)) for name, x in workload.tensors.items() if name not in ("start", "bias"))
        loaded = None if has_bias_register else ("start" in workload.tensors, "bias" in workload.tensors)
        reading = part.in_values, part.takes_sums, id(part.scale_ends)
        alike[depth, words, loaded, workload.grid, workload.blocks, reading].append(part)
    return [replace(group[0], workload=_joined([part.workload for part in group])) for group in alike.values()]


def _joined(workloads: Sequence[Workload]) -> Workload:
    depth = max(workload.sizes.k for workload in workloads)

    def pieces(name: str) -> Iterator[Array]:
        for workload in workloads:
            if name in ("inputs", "weights") and workload.sizes.k < depth:
                workload = workload.padded(workload.sizes._replace(k=depth))
            found = workload.tensors.get(name)
            yield np.zeros((workload.sizes.g, 1, 1), np.int64) if found is None else found.stored

    signals = {name: signal for workload in workloads for name, signal in workload.tensors.items()}
    tensors = {name: x.holding(np.concatenate(list(pieces(name)))) for name, x in signals.items()}
    return replace(workloads[0], tensors=tensors)


@dataclass(frozen=True)
class Clues:
    """What can be read off the evidence, to keep the search to what it could show."""

    depth: int
    has_sums: bool
    has_outputs: bool
    bias_bits: int
    """The width of the largest bias; 0 without one."""
    sum_bits: int
    """The width of the largest measured accumulator, in fixed point."""
    zero_bits: int
    """The number of zero bits that end every measured accumulator."""
    in_values: bool
    point: int
    """The fraction bits of the measured accumulators."""

    @classmethod
    def of(cls, evidence: Sequence[Evidence]) -> "Clues":
        sums, biases, ored, point = [0], [0], 0, 0
        for one in evidence:
            if (signal := one.workload.tensors.get("accumulators")) and one.count:
                x, point = signal.stored if one.known is None else signal.stored[one.known], signal.word.fraction_bits
                if signal.word.format is not None:
                    x = x[np.isfinite(signal.word.values(x))]
                sums += [int(x.min(initial=0)), int(x.max(initial=0))]
                ored |= int(np.bitwise_or.reduce(x, None, initial=0))
            if bias := one.workload.tensors.get("bias"):
                biases += [int(bias.stored.min()), int(bias.stored.max())]
        return cls(
            max(one.workload.sizes.k for one in evidence),
            all("accumulators" in one.workload.tensors for one in evidence),
            any("outputs" in one.workload.tensors for one in evidence),
            signed_width(min(biases), max(biases)) if any(biases) else 0,
            signed_width(min(sums), max(sums)),
            max((ored & -ored).bit_length() - 1, 0),
            evidence[0].in_values,
            point,
        )
