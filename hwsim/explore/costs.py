"""What one sample costs on the array, as counts, and as energy by a user's table."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from hwsim.datapaths import datapath_of
from hwsim.datapaths.timing import Gemm, Sizes
from hwsim.errors import DataError
from hwsim.explore.energy import EVENTS, EnergyTable
from hwsim.formats import QTensor
from hwsim.frontend.simulation import Simulation
from hwsim.graph.program import Node, spec_of
from hwsim.graph.report import LayerReport, Product, total_of
from hwsim.spec import Spec


@dataclass(frozen=True)
class LayerCosts:
    name: str
    macs: int
    """The MACs that run, without those that a sparse array skips."""
    cycles: int | None
    utilization: float | None
    bits_stored: int
    """Fixed weights, with their scales and zero points. Shared ones count at their first use."""
    input_traffic_bits: int
    weight_traffic_bits: int
    sum_traffic_bits: int
    bit_operations: int
    adc_conversions: int
    energy: float | None = None


@dataclass(frozen=True)
class Costs:
    layers: list[LayerCosts]
    total: LayerCosts
    table: EnergyTable | None = None

    @property
    def energy_by_event(self) -> dict[str, float]:
        return {} if self.table is None else _by_event(self.total, self.table)

    @property
    def unpriced(self) -> list[str]:
        """The events that happen, and that the table gives no cost."""
        priced = EVENTS if self.table is None else self.table.costs
        return [event for event, count in EVENTS.items() if event not in priced and getattr(self.total, count)]

    def to_dict(self) -> dict[str, Any]:
        energy = self.table and {"unit": self.table.unit, "by_event": self.energy_by_event, "unpriced": self.unpriced}
        return {"layers": [asdict(layer) for layer in self.layers], "total": asdict(self.total), "energy": energy}


def costs(sim: Simulation, energy: EnergyTable | None = None) -> Costs:
    """The costs of the longest sample that has run, or else of the example. Skipped zero inputs count after a run."""
    nodes, reports = sim.program.layers, sim.report().layers
    specs = [spec_of(sim.program, node) for node in nodes]
    layers = [_layer_costs(*one) for one in zip(specs, nodes, reports, map(sim.tally.work, nodes), strict=True)]
    counts = {key: sum(getattr(x, key) or 0 for x in layers) for key in (*EVENTS.values(), "bits_stored")}
    total = LayerCosts("all layers", utilization=None, **counts)
    if any(layer.cycles is None for layer in layers):
        total = replace(total, cycles=None)
    elif total.cycles:
        pe_cycles = [(x.cycles or 0) * spec.array.rows * spec.array.cols for x, spec in zip(layers, specs, strict=True)]
        busy = sum((x.utilization or 0) * n for x, n in zip(layers, pe_cycles, strict=True))
        total = replace(total, utilization=busy / sum(pe_cycles))
    if energy is not None:
        if energy.costs.get("cycle") and total.cycles is None:
            raise DataError("the energy table prices cycles, but array.timing is unmodelled")
        *layers, total = (replace(x, energy=math.fsum(_by_event(x, energy).values())) for x in (*layers, total))
    return Costs(layers, total, energy)


def _by_event(counts: LayerCosts, table: EnergyTable) -> dict[str, float]:
    return {event: cost * (getattr(counts, EVENTS[event]) or 0) for event, cost in table.costs.items()}


def _layer_costs(spec: Spec, node: Node, report: LayerReport, work: list[Product]) -> LayerCosts:
    (_, weights, layer), datapath = node.args, datapath_of(spec)
    is_fixed = isinstance(weights, QTensor)

    def visits(gemm: Gemm, axis: str) -> int:
        """A matrix crosses the array's edge once for each tile along the axis that it does not have."""
        tiling = datapath.tiling(Sizes(gemm.count, gemm.m, gemm.slots, gemm.n))
        return tiling.tiles_along(axis) if axis in tiling.edges else 1

    def total(of_one: Callable[[Gemm], int]) -> int:
        return total_of(work, lambda one: one.gemm.count * of_one(one.gemm))

    input_bits, weight_bits = spec.inputs.number_format.bits, spec.weights.number_format.bits
    stays_in_place = datapath.holds_weights_in_cells and is_fixed and spec.macro.count is None
    macs = report.macs - (report.macs_saved or 0)
    return LayerCosts(
        name=node.name,
        macs=macs,
        cycles=report.cycles,
        utilization=report.utilization,
        bits_stored=round(weights.bits_per_value * math.prod(weights.shape))
        if is_fixed and not layer.weights_of
        else 0,
        input_traffic_bits=total(lambda x: x.m * x.k * visits(x, "n") * input_bits),
        weight_traffic_bits=0 if stays_in_place else total(lambda x: x.k * x.n * visits(x, "m") * weight_bits),
        # Each tile along k writes the sums, and each but the first has read them.
        sum_traffic_bits=total(lambda x: x.m * x.n * (2 * visits(x, "k") - 1) * spec.accumulator.bits),
        bit_operations=macs * input_bits * weight_bits,
        adc_conversions=total(lambda x: x.m * x.n * datapath.conversions_per_output(x.slots)),
    )
