"""What can be sized: for each, the layers that have it, their widths, and how to get a program with others."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from hwsim.arith.modes import Overflow
from hwsim.datapaths import datapath_of
from hwsim.engine.accelerator import Accelerator
from hwsim.errors import ModelError, OperandError, SpecError, suggest
from hwsim.formats import IntegerFormat, QTensor
from hwsim.frontend.capture import Capture
from hwsim.frontend.pipeline import simulation
from hwsim.frontend.simulation import Simulation
from hwsim.graph.executor import Event
from hwsim.graph.layer import Layer
from hwsim.graph.program import Node, spec_of
from hwsim.graph.report import LayerReport
from hwsim.spec import Spec
from hwsim.spec.analog import MAX_ADC_BITS

Widths = Mapping[str, int]


class SizingTarget(ABC):
    name: ClassVar[str]
    needs: ClassVar[str]
    least: ClassVar[int] = 2

    def __init__(self, sim: Simulation, capture: Capture | None = None) -> None:
        self.sim, self.capture = sim, capture
        self.specs = {node.name: spec_of(sim.program, node) for node in sim.program.layers}
        pes = {name: spec.pe.name for name, spec in self.specs.items() if spec.pe.name}
        sized = {x.name: x for x in sim.program.layers if x.name not in pes and self.applies(x, self.specs[x.name])}
        by_weights = defaultdict[str, list[str]](list)
        for name, node in sized.items():
            by_weights[node.args[2].weights_of or name].append(name)
        self.uses = {names[0]: names for names in by_weights.values()}
        """Layers that share a weight get one width, under the name of the first."""
        self.nodes = {name: sized[name] for name in self.uses}
        if pes and not self.nodes:
            pe = next(iter(pes.values()))
            raise SpecError(f"the PE {pe} fixes its own widths, so hwsim cannot size them; compare versions with sweep")
        if not self.nodes:
            raise SpecError(f"no layer has {self.needs} on {sim.program.spec.name}, so there is no {self.name} to size")

    @abstractmethod
    def applies(self, node: Node, spec: Spec) -> bool: ...

    @abstractmethod
    def given(self, name: str) -> int:
        """The layer's width in the spec."""

    @abstractmethod
    def settings(self, name: str, bits: int) -> dict[str, Any]: ...

    def bounds(self, report: LayerReport, events: Sequence[Event]) -> tuple[int | None, int | None]:
        """The proven and the observed width."""
        return None, None

    def bounds_of_uses(self, reports: Sequence[LayerReport], events: Sequence[Event]) -> tuple[int | None, int | None]:
        """The widest `bounds` among the layers that share a weight."""
        each = (self.bounds(x, [event for event in events if event.node.name == x.name]) for x in reports)
        proven, observed = (max(filter(None, widths), default=None) for widths in zip(*each, strict=True))
        return proven, observed

    def start(self, name: str, proven: int | None, observed: int | None) -> int:
        """A width that gives the baseline's results."""
        return self.given(name)

    def stake(self, name: str) -> float:
        """What one bit less saves in this layer, relative to the other layers."""
        return 1.0

    def narrowed(self, event: Event, bits: int) -> tuple[Spec, QTensor, Layer]:
        """The event's spec, right operand and layer at this width."""
        return event.step.spec.updated(self.settings(event.node.name, bits)), event.args[1], event.args[2]

    def simulation(self, widths: Widths) -> Simulation:
        """An analog layer's ADCs are ranged on what the digital layers before it give, so a mix is compiled anew."""
        if (
            self.capture is not None
            and len({datapath_of(spec).holds_weights_in_cells for spec in self.specs.values()}) > 1
        ):
            return self.recompiled(widths)
        return self.sim.on(self.rules(widths))

    def recompiled(self, widths: Widths) -> Simulation:
        assert self.capture is not None
        return simulation(
            self.capture, Accelerator(self.sim.program.spec.updated(self.rules(widths)), self.sim.chip.kernels)
        )

    def rules(self, widths: Widths) -> dict[str, Any]:
        """A pattern also covers what lies inside its layer, so the longer names come later and win."""
        taken = {rule.pattern for rule in self.sim.program.spec.layers}
        settings = {
            use: self.settings(name, bits)
            for name, bits in widths.items()
            for use in self.uses[name]
            if not use.startswith(f"{name}:")  # The first use's pattern covers it.
        }
        return {"layers": {_pattern(name, taken): settings[name] for name in sorted(settings)}}


def _pattern(name: str, taken: set[str]) -> str:
    """A pattern for this layer that no rule has yet: an existing rule keeps its place, and could be overridden."""
    first, *rest = (f"[{c}]" if c in "*?[" else c for c in name)
    repeats = 0
    while (pattern := "".join([f"[{name[0] * repeats}]" if repeats else first, *rest])) in taken:
        repeats += 1
    return pattern


class Accumulators(SizingTarget):
    name, needs = "accumulator", "an integer accumulator"

    def applies(self, node: Node, spec: Spec) -> bool:
        is_sizable = "accumulator.bits" in datapath_of(spec).widths
        if is_sizable and spec.accumulator.overflow is Overflow.ERROR:
            raise SpecError("accumulator.overflow: error stops at the first overflow; size with saturate or wrap")
        return is_sizable

    def given(self, name: str) -> int:
        return self.specs[name].accumulator.bits

    def settings(self, name: str, bits: int) -> dict[str, Any]:
        return {"accumulator.bits": bits}

    def bounds(self, report: LayerReport, events: Sequence[Event]) -> tuple[int | None, int | None]:
        return report.proven_bits, report.observed_bits

    def start(self, name: str, proven: int | None, observed: int | None) -> int:
        return max(observed or proven or self.given(name), self.least)


class Adcs(SizingTarget):
    name, needs, least = "adc", "an ADC", 1

    def applies(self, node: Node, spec: Spec) -> bool:
        is_sizable = "adc.bits" in datapath_of(spec).widths
        if is_sizable and (spec.adc.thresholds is not None or spec.adc.table is not None):
            raise SpecError("an ADC with adc.thresholds or adc.table has measured levels, which cannot be resized")
        return is_sizable

    def given(self, name: str) -> int:
        levels = self.specs[name].adc.level_count
        return min(self._lossless(name), MAX_ADC_BITS) if levels is None else (levels - 1).bit_length()

    def settings(self, name: str, bits: int) -> dict[str, Any]:
        levels = self.specs[name].adc.levels
        return {"adc.levels": levels} if levels and bits == self.given(name) else {"adc.bits": bits}

    def bounds(self, report: LayerReport, events: Sequence[Event]) -> tuple[int | None, int | None]:
        low = high = np.zeros(1, np.int64)
        for event in events:
            conversions = event.step.result.conversions if event.step.result else None
            assert conversions is not None
            sums = conversions.sums()
            all_but_slices = tuple(range(sums.ndim - 1))
            low, high = np.minimum(low, sums.min(all_but_slices)), np.maximum(high, sums.max(all_but_slices))
        return self._lossless(report.name), max(int((high - low).max()).bit_length(), 1)

    def _lossless(self, name: str) -> int:
        slicing = self.specs[name].slicing
        return max(high - low for low, high in map(slicing.sum_range, slicing.weights.digits)).bit_length()


class Precisions(SizingTarget):
    name, needs = "precision", "fixed weights in an integer format"

    def __init__(self, sim: Simulation, capture: Capture | None = None) -> None:
        if capture is None or capture.network.codes or capture.network.chosen_weights:
            raise ModelError("sizing precision rounds the weights anew, so it needs the model with its float weights")
        super().__init__(sim, capture)
        self._uniform: dict[int, dict[str, Node]] = {}

    def applies(self, node: Node, spec: Spec) -> bool:
        return node.kind != "matmul" and isinstance(spec.weights.number_format, IntegerFormat)

    def given(self, name: str) -> int:
        return self.specs[name].weights.number_format.bits

    def settings(self, name: str, bits: int) -> dict[str, Any]:
        fmt = self.specs[name].weights.number_format
        assert isinstance(fmt, IntegerFormat)
        resized = f"{'int' if fmt.signed else 'uint'}{bits}"
        return {"weights.format": str(self.specs[name].weights.format) if bits == fmt.bits else resized}

    def stake(self, name: str) -> float:
        return math.prod(self.nodes[name].args[1].shape)

    def narrowed(self, event: Event, bits: int) -> tuple[Spec, QTensor, Layer]:
        if bits not in self._uniform:
            program = self.simulation({name: min(bits, self.given(name)) for name in self.nodes}).program
            self._uniform[bits] = {node.name: node for node in program.layers}
        _, weights, layer = self._uniform[bits][event.node.name].args
        return super().narrowed(event, bits)[0], weights, layer

    def simulation(self, widths: Widths) -> Simulation:
        return self.recompiled(widths)


def target_named(what: str) -> type[SizingTarget]:
    targets: dict[str, type[SizingTarget]] = {"accumulator": Accumulators, "adc": Adcs, "precision": Precisions}
    if (name := what.strip().lower()) not in targets:
        raise OperandError(f"cannot size '{what}'; {suggest(what, targets)}")
    return targets[name]
