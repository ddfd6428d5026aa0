"""What a batch costs: cycles, seconds and traffic, and by a user's table energy and area."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from functools import lru_cache
from typing import Any

from hwsim.datapaths import datapath_of
from hwsim.datapaths.timing import Gemm, Sizes
from hwsim.errors import DataError, SpecError
from hwsim.explore.costs.profile import Profile, Read, Stage, Tensor, profile_of
from hwsim.explore.costs.schedule import Blocking, Job, Room, Schedule, blockings, footprints, quickest
from hwsim.explore.energy import AREAS, EVENTS, EnergyTable
from hwsim.frontend.simulation import Simulation
from hwsim.graph.report import Product, cycles_and_utilization
from hwsim.io import StrPath
from hwsim.pe.verilog import cell_area
from hwsim.spec import Spec
from hwsim.spec.sections import Memory

_KIB, _UM2_A_MM2 = 8 * 1024, 1e6
_quickest = lru_cache(maxsize=256)(quickest)


@dataclass(frozen=True)
class LayerCosts:
    name: str
    macs: int
    """The MACs that run, without those that a sparse array skips."""
    cycles: int | None
    """The array's, the vector unit's and the stalls."""
    stall_cycles: int | None
    vector_cycles: int | None
    bits_stored: int
    """Fixed weights, with their scales, zero points and check bits. Shared ones count at their first use."""
    check_bits: int
    dram_bits: int
    sram_bits: int
    input_traffic_bits: int
    weight_traffic_bits: int
    sum_traffic_bits: int
    bit_operations: int
    adc_conversions: int
    vector_elements: int
    toggles: int
    seconds: float | None = None
    energy: float | None = None
    utilization: float | None = None
    bound: str | None = None
    """`memory`, `array` or `vector`: whichever is busy for longest."""
    block: tuple[int, int, int] | None = None
    """The m, k and n that the SRAM holds at a time."""
    energy_by_event: dict[str, float] = field(default_factory=dict)


_SUMMED = [x.name for x in fields(LayerCosts)][1:-4]


@dataclass(frozen=True)
class Costs:
    layers: list[LayerCosts]
    total: LayerCosts
    spec: Spec
    table: EnergyTable | None = None
    area_by_part: dict[str, float] = field(default_factory=dict)
    """In mm²."""
    pe: dict[str, Any] | None = None
    """A Verilog PE's `gates` and `flip_flops`, and its `area_um2` in a Liberty file's cells."""
    tokens: dict[str, Any] | None = None
    """A language model's `prompt_tokens`, `first_token_seconds` and `tokens_per_second`."""

    @property
    def energy_by_event(self) -> dict[str, float]:
        return self.total.energy_by_event

    @property
    def area_mm2(self) -> float | None:
        return math.fsum(self.area_by_part.values()) if self.area_by_part else None

    @property
    def pes(self) -> int:
        return self.spec.array.rows * self.spec.array.cols

    @property
    def unpriced(self) -> list[str]:
        """The events that happen, and that the table gives no cost."""
        priced = EVENTS if self.table is None else self.table.costs
        return [event for event, count in EVENTS.items() if event not in priced and getattr(self.total, count)]

    def to_dict(self) -> dict[str, Any]:
        energy = self.table and {"unit": self.table.unit, "by_event": self.energy_by_event, "unpriced": self.unpriced}
        array, peak = self.spec.array, self.pes / datapath_of(self.spec).steps_per_mac
        roof = array.clock_mhz and {"macs_per_second": peak * array.clock_mhz * 1e6}
        return {
            "layers": [asdict(layer) for layer in self.layers],
            "total": asdict(self.total),
            "batch": array.batch,
            "pes": self.pes,
            "roofline": roof and roof | {"dram_gb_per_s": self.spec.memory.dram_gb_per_s},
            "energy": energy,
            "area": {"mm2": self.area_mm2, "by_part": self.area_by_part} if self.area_by_part else None,
            "pe": self.pe,
            "tokens": self.tokens,
        }


def costs(sim: Simulation, energy: EnergyTable | None = None, liberty: StrPath | None = None) -> Costs:
    """For `array.batch` samples like the longest that has run, or else like the example.

    `liberty` is a cell library, which gives a Verilog PE its area.
    """
    spec = sim.program.spec
    return costs_of(profile_of(sim, toggles=True, tokens=spec.array.clock_mhz is not None), spec, energy, liberty)


def costs_of(profile: Profile, spec: Spec, table: EnergyTable | None = None, liberty: StrPath | None = None) -> Costs:
    specs = [spec.for_layer(stage.name, stage.kind) for stage in profile.stages]
    memory = _Occupancy(profile, spec.memory, spec.array.batch)
    layers = [_layer_costs(*one, memory) for one in zip(range(len(specs)), profile.stages, specs, strict=True)]
    pe, by_event = _pe_of(spec, liberty), Counter[str]()
    for number, (layer, own) in enumerate(zip(layers, specs, strict=True) if table else ()):
        assert table is not None
        if table.costs.get("cycle") and layer.cycles is None:
            raise DataError("the energy table prices cycles, but array.timing is unmodelled")
        counts = {event: getattr(layer, EVENTS[event]) for event in table.costs}
        spent = {
            event: count * table.price(event, _variables(own)) if count else 0.0 for event, count in counts.items()
        }
        by_event.update(spent)
        layers[number] = replace(layer, energy=math.fsum(spent.values()), energy_by_event=spent)
    sums: dict[str, Any] = {
        key: None if None in (x := [getattr(one, key) for one in layers]) else sum(x) for key in _SUMMED
    }
    total = LayerCosts("all layers", **sums, energy_by_event=dict(by_event))
    if total.cycles:
        pe_cycles = [(x.cycles or 0) * own.array.rows * own.array.cols for x, own in zip(layers, specs, strict=True)]
        busy = sum((x.utilization or 0) * n for x, n in zip(layers, pe_cycles, strict=True))
        total = replace(total, utilization=busy / sum(pe_cycles))
    return Costs(layers, total, spec, table, dict(_areas(spec, table, pe)), pe, _tokens(profile, spec))


def _tokens(profile: Profile, spec: Spec) -> dict[str, Any] | None:
    if profile.first_token is None or profile.next_token is None:
        return None
    first, each = (costs_of(phase, spec).total.seconds for phase in (profile.first_token, profile.next_token))
    rate = spec.array.batch / each if each else None
    return {"prompt_tokens": profile.prompt_tokens, "first_token_seconds": first, "tokens_per_second": rate}


def _pe_of(spec: Spec, liberty: StrPath | None) -> dict[str, Any] | None:
    if (netlist := spec.pe.netlist) is None:
        if liberty is not None:
            raise SpecError("a Liberty file gives the area of a PE in Verilog, and this accelerator has none")
        return None
    area = None if liberty is None else cell_area(netlist, liberty)
    return {"gates": len(netlist.gates), "flip_flops": len(netlist.next_state), "area_um2": area}


def _variables(spec: Spec) -> dict[str, float | None]:
    netlist, levels = spec.pe.netlist, datapath_of(spec).conversions_per_output(1) and spec.adc.level_count
    return {
        "input_bits": spec.inputs.number_format.bits,
        "weight_bits": spec.weights.number_format.bits,
        "accumulator_bits": spec.accumulator.bits,
        "adc_bits": math.log2(levels) if levels else None,
        **{key: getattr(spec.array, key) for key in ("rows", "cols", "clock_mhz")},
        "sram_kib": spec.memory.total_kib,
        "gates": netlist and len(netlist.gates),
        "flip_flops": netlist and len(netlist.next_state),
    }


def _areas(spec: Spec, table: EnergyTable | None, pe: dict[str, Any] | None) -> Iterator[tuple[str, float]]:
    array = spec.array
    counts = array.rows * array.cols, spec.memory.total_kib, array.vector_lanes, 1
    for part, count in zip(AREAS, counts, strict=True):
        if part == "pe_area" and pe and pe["area_um2"] is not None:
            yield "pe", array.rows * array.cols * pe["area_um2"] / _UM2_A_MM2
        elif table and part in table.areas and count:
            yield part.removesuffix("_area"), count * table.price(part, _variables(spec)) / _UM2_A_MM2


class _Occupancy:
    """Half of a shared SRAM is set aside for activations, or less if they need less.

    The share is fixed so that a larger SRAM never takes room from a layer's blocks, and so never slows a layer.
    """

    def __init__(self, profile: Profile, memory: Memory, batch: int) -> None:
        self.memory, self.batch, self.tensors = memory, batch, profile.tensors
        self.live = [0.0] * len(profile.stages)
        self.written: list[list[Tensor]] = [[] for _ in profile.stages]
        for tensor in profile.tensors:
            if tensor.first is not None and (tensor.last > tensor.first or tensor.is_output):
                self.written[tensor.first].append(tensor)
                for number in range(tensor.first, max(tensor.last, tensor.first) + 1):
                    self.live[number] += tensor.bits * batch
        for number, stage in enumerate(profile.stages):
            is_from_outside = all(profile.tensors[i].first is None for i in stage.left.tensors)
            self.live[number] += stage.left.bits * batch * is_from_outside
        most = memory.sram_kib / 2 if memory.sram_kib else memory.input_kib or math.inf
        self.fits = [bits <= most * _KIB for bits in self.live]

    def stays(self, tensor: Tensor) -> bool:
        """Whether there is room for it in every stage that it lasts through."""
        return tensor.first is not None and all(self.fits[tensor.first : max(tensor.last, tensor.first) + 1])

    def moves(self, read: Read) -> bool:
        return not read.tensors or not all(self.stays(self.tensors[number]) for number in read.tensors)

    def room(self, number: int) -> Room:
        memory = self.memory
        if memory.sram_kib is None:
            return Room(*((kib or math.inf) * _KIB for kib in (memory.input_kib, memory.weight_kib, memory.output_kib)))
        whole = memory.sram_kib * _KIB
        return Room(weights_and_sums=whole - min(self.live[number], whole / 2), total=whole)


def _batched(one: Product, batch: int, has_weights: bool) -> Product:
    """Samples share their weights, and so make one longer product."""
    gemm = one.gemm._replace(m=one.gemm.m * batch) if has_weights else one.gemm._replace(count=one.gemm.count * batch)
    return Product(gemm, one.runs, one.saved._replace(macs=one.saved.macs * batch))


def _job(number: int, stage: Stage, spec: Spec, gemm: Gemm, cycles: int, memory: _Occupancy) -> Job:
    written = memory.written[number]
    moved = [x.bits for x in written if x.is_output or not memory.stays(x)]
    moved += [stage.cache_bits, *(read.bits for read in stage.others if memory.moves(read))]
    lanes = spec.array.vector_lanes
    return Job(
        tiling=datapath_of(spec).tiling(Sizes(gemm.count, gemm.m, gemm.slots, gemm.n)),
        cycles=cycles,
        row_step=stage.image_width,
        row_bits=stage.row_bits,
        halo_bits=stage.halo_bits,
        weight_bits=stage.weight_bits * gemm.k / gemm.slots,
        sum_bits=spec.accumulator.bits,
        output_bits=sum(x.bits for x in written) / stage.outputs,
        moves_inputs=memory.moves(stage.left),
        moves_weights=memory.moves(stage.right),
        moved_output_bits=sum(moved) / stage.outputs,
        vector_cycles=stage.vector_elements / lanes / stage.outputs if lanes else 0,
        holds_inputs=memory.fits[number],
    )


def _scheduled(job: Job, room: Room, bits_per_cycle: float, name: str) -> Schedule:
    if (found := _quickest(job, room, bits_per_cycle)) is not None:
        return found
    least = footprints(job, Blocking(*(x[0] for x in blockings(job))))
    if room.total < math.inf:
        key, bits = "sram_kib", max(least.total, 2 * least.weights_and_sums)
    else:
        keys = zip(("input_kib", "weight_kib", "output_kib"), least, room, strict=False)
        key, bits = next((key, need) for key, need, most in keys if need > most)
    raise SpecError(
        f"memory.{key} is too small for one tile of {name}, which needs {math.ceil(bits / _KIB):,} KiB with its buffers"
    )


def _layer_costs(number: int, stage: Stage, spec: Spec, memory: _Occupancy) -> LayerCosts:
    datapath, array, bandwidth = datapath_of(spec), spec.array, memory.memory.dram_gb_per_s
    bits_per_cycle = 8e3 * bandwidth / array.clock_mhz if bandwidth and array.clock_mhz else math.inf
    input_bits, weight_bits = spec.inputs.number_format.bits, spec.weights.number_format.bits
    sums, block, (stall_free, utilization) = Counter[str](), None, cycles_and_utilization(datapath, stage.work)
    for alone in (one for one in stage.work if one.gemm.macs):
        gemm, runs, saved = _batched(alone, memory.batch, not stage.kind.startswith("matmul"))
        dense, sparse = datapath.cycles(alone.gemm) or 0, datapath.cycles(alone.gemm, alone.saved) or 0
        cycles = round((datapath.cycles(gemm) or 0) * sparse / (dense or 1))
        job = _job(number, stage, spec, gemm, cycles, memory)
        found = _scheduled(job, memory.room(number), bits_per_cycle, stage.name)
        outputs, visits = gemm.count * gemm.m * gemm.n, dict(_visits(job, found.blocking))
        inputs, weights = gemm.count * gemm.m * gemm.k * visits["n"], gemm.count * gemm.k * gemm.n * visits["m"]
        # Each tile along k writes the sums, and each but the first has read them.
        sum_bits = outputs * (2 * visits["k"] - 1) * spec.accumulator.bits
        beside = (sum(read.bits for read in stage.others) / stage.outputs + job.output_bits) * outputs
        counts = {
            "macs": gemm.macs - saved.macs,
            "cycles": found.cycles,
            "least_cycles": cycles + outputs * job.vector_cycles,
            "array_cycles": found.array_cycles,
            "vector_cycles": outputs * job.vector_cycles,
            "dram_bits": found.dram_bits,
            "sram_bits": found.dram_bits + inputs * input_bits + weights * stage.weight_bits + sum_bits + beside,
            "input_traffic_bits": inputs * input_bits,
            "weight_traffic_bits": weights * weight_bits * bool(stage.weight_bits),
            "sum_traffic_bits": sum_bits,
            "adc_conversions": outputs * datapath.conversions_per_output(gemm.slots),
            "vector_elements": stage.vector_elements / stage.outputs * outputs,
            "toggles": (stage.toggles_per_step or 0) * gemm.macs / spec.tree.size,
        }
        sums.update({key: float(runs * count) for key, count in counts.items()})
        block = max(block or (0, 0, 0), found.blocking[:3])
    whole: dict[str, Any] = {key: round(sums[key]) for key in _SUMMED} | _times(sums, bits_per_cycle, array.clock_mhz)
    if stall_free is None:
        whole |= dict.fromkeys(("cycles", "stall_cycles", "vector_cycles", "seconds", "bound"))
    elif whole["cycles"]:
        whole["utilization"] = (utilization or 0) * stall_free * memory.batch / whole["cycles"]
    own: dict[str, Any] = {
        "bits_stored": stage.stored_bits,
        "check_bits": stage.check_bits,
        "energy": None,
        "block": block,
    }
    return LayerCosts(stage.name, **whole | own | {"bit_operations": whole["macs"] * input_bits * weight_bits})


def _visits(job: Job, blocking: Blocking) -> Iterator[tuple[str, int]]:
    """A matrix crosses the array's edge once for each tile, or else each block, along the axis that it lacks."""
    for axis in "mkn":
        extent = getattr(blocking, axis)
        edge, (whole, rest) = job.tiling.edges.get(axis, extent), divmod(getattr(job.tiling.sizes, axis), extent)
        yield axis, whole * -(-extent // edge) + -(-rest // edge)


def _times(sums: Counter[str], bits_per_cycle: float, clock_mhz: float | None) -> dict[str, Any]:
    """Any wait counts as a whole cycle, unless it is less than half of one in all."""
    least = round(sums["least_cycles"])
    cycles = least if sums["cycles"] < least + 0.5 else math.ceil(sums["cycles"] - 1e-6)
    busy = {
        "array": sums["array_cycles"],
        "vector": sums["vector_cycles"],
        "memory": sums["dram_bits"] / bits_per_cycle,
    }
    return {
        "cycles": cycles,
        "stall_cycles": max(cycles - round(busy["array"] + busy["vector"]), 0),
        "seconds": clock_mhz and cycles / (clock_mhz * 1e6),
        "bound": max(busy, key=busy.__getitem__),
    }
