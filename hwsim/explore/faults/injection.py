"""Random faults for one sample, and what each does to the model's outputs."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.random import hashed, stream_key
from hwsim.datapaths import datapath_of
from hwsim.datapaths.faults import as_loaded, fault_map, with_faults
from hwsim.datapaths.plan import NOTHING, Call
from hwsim.datapaths.timing import Sizes
from hwsim.errors import DataError, OperandError, RegisterOverflowError, SpecError, suggest
from hwsim.formats import QTensor
from hwsim.formats.spans import element_of
from hwsim.frontend.simulation import Simulation
from hwsim.graph.batches import checked_inputs, join, split
from hwsim.graph.cache import has_cache
from hwsim.graph.control import OPENERS
from hwsim.graph.executor import Event, Executor
from hwsim.graph.layer import outputs_of, run_layer
from hwsim.graph.program import Program, spec_of
from hwsim.graph.rerun import KeptRun, is_same, rerun_layer
from hwsim.spec import Spec
from hwsim.spec.fault_sites import holder_of, rows_with, sites_of
from hwsim.spec.faults import Fault, Kind, Site

TOLERANCE = 0.1
"""Where a model's answer is no choice of a class or a token, it has changed if its outputs move by this share."""


class Outcome(StrEnum):
    MASKED = "masked"
    OUTPUT = "output"
    ANSWER = "answer"


@dataclass(frozen=True)
class FaultSpace:
    """What a campaign draws from. Each site is as likely as any other."""

    sites: tuple[tuple[Site, str | None], ...]
    """Each with its net, if it is one."""
    is_permanent: bool
    seed: int
    chooses: bool
    """Whether the answer is the largest of the first output's last axis."""
    spec: Spec
    """The program's, with the netlist that can force the nets."""

    @classmethod
    def of(cls, program: Program, names: Sequence[str], is_permanent: bool, seed: int, chooses: bool) -> "FaultSpace":
        if not program.layers:
            raise OperandError("no layer of this model runs on the array, so it has no faults")
        spec = program.spec
        sites = tuple(dict.fromkeys(map(_site, names))) or tuple((site, None) for site in sites_of(spec))
        if not sites:
            raise OperandError("these PEs have no registers that take faults; name a memory or net:NAME as the site")
        # The spec refuses a site that it lacks, with the reason.
        trials = [_trial(spec, site, net, is_permanent) for site, net in sites]
        try:
            checked = spec.updated({"faults": [*spec.fault_list, *trials]})
            for node in program.layers:
                spec_of(replace(program, spec=checked), node)
        except SpecError as error:
            raise SpecError(str(error).rpartition("faults: fault ")[2].partition(": ")[2] or str(error)) from error
        if (Site.KV_MEMORY, None) in sites and not any(node.op == "extend_cache" for node in program.nodes):
            raise OperandError("this network has no KV cache; activation_memory holds its keys and values")
        return cls(sites, is_permanent, seed, chooses, checked)

    def spec_with(self, program: Program, fault: Fault) -> Spec:
        return self.spec.with_faults([*program.spec.fault_list, fault])


def _site(name: str) -> tuple[Site, str | None]:
    site, _, net = name.strip().partition(":")
    if (site := site.lower().replace("-", "_")) not in list(Site):
        raise OperandError(f"there is no site '{name}'; {suggest(site, map(str, Site))}")
    if (site == Site.NET) != bool(net):
        raise OperandError(f"a net of the Verilog PE is net:NAME, and no other site has a colon, so not '{name}'")
    return Site(site), net or None


def _trial(spec: Spec, site: Site, net: str | None, is_permanent: bool) -> Fault:
    place: dict[str, Any] = {"address": 0} if site.is_memory else {"pe": (spec.array.rows - 1, 0)}
    when: dict[str, Any] = {} if is_permanent or site.is_memory else {"cycle": 0}
    return Fault(site=site, net=net, bit=0, kind=Kind.STUCK_0 if is_permanent else Kind.FLIP, **place, **when)


class Injector:
    """One sample's sound run, from which each fault's run departs."""

    def __init__(self, sim: Simulation, space: FaultSpace, inputs: Sequence[Array], sample: int) -> None:
        self.sim, self.space, self.sample, specs = sim, space, sample, sim.program.inputs
        [(_, self._inputs)] = split(specs, checked_inputs(specs, inputs), 1)
        self._has_regions = any(node.op in OPENERS for node in sim.program.nodes)
        self._run = KeptRun(sim.executor, self._inputs, sample)
        self._sound = self._own(self._run.outputs)
        # A loop's layer has an event for each turn, and a fault meets them all.
        firsts = {event.node: position for position, event in reversed([*enumerate(self._run.events)])}
        self._layers = {node.name: position for node, position in reversed(firsts.items()) if node.op == "layer"}
        self._calls: dict[int, Call] = {}

    def faults(self, first: int, count: int) -> Iterator[Fault]:
        """A flip is as likely in any bit, cycle and PE of its site, or in any bit of its memory."""
        space, fields, spec_at = self.space, 6, cache(self.space.spec.for_layer)
        for numbers in hashed(stream_key(space.seed, self.sample, "faults"), (count, fields), first * fields).tolist():
            site, net = space.sites[numbers[0] % len(space.sites)]
            events, ends = self._extents[site if site.is_memory else None]
            place = numbers[1] % ends[-1]
            event, place = events[at := bisect_right(ends, place)], place - (ends[at - 1] if at else 0)
            is_everywhere = site is Site.KV_MEMORY or (space.is_permanent and not site.is_memory)
            spec = space.spec if is_everywhere else spec_at(event.node.name, event.node.typed_kind)
            found: dict[str, Any] = {"site": site, "net": net, "layer": None if is_everywhere else event.node.name}
            found["kind"] = (Kind.STUCK_0, Kind.STUCK_1)[numbers[2] % 2] if space.is_permanent else Kind.FLIP
            found["bit"] = numbers[3] % (
                _width(event.output) if site is Site.KV_MEMORY else holder_of(spec, site, net).bits
            )
            if site.is_memory:
                found["address"] = place
            else:
                rows = rows_with(spec, site)
                found["pe"] = rows[numbers[4] % len(rows)], numbers[5] % spec.array.cols
                found["cycle"] = None if space.is_permanent else place
            yield Fault(**found)

    @cached_property
    def _extents(self) -> dict[Site | None, tuple[list[Event], list[int]]]:
        """By memory, or under None for the PEs: where faults may be, and the running total of addresses or cycles."""
        layers, found = [self._run.events[position] for position in self._layers.values()], {}
        for key in {site if site.is_memory else None for site, _ in self.space.sites}:
            if key is Site.KV_MEMORY:  # The fault is at the same address of each cache.
                events = [next(event for event in self._run.events if event.node.op == "extend_cache")]
                sizes = [math.prod(events[0].output.shape[1:])]
            elif key:
                is_weights = key is Site.WEIGHT_MEMORY
                events = [event for event in layers if not (is_weights and event.node.kind == "matmul")]
                sizes = [event.args[is_weights].stored.size for event in events]
            else:
                events, sizes = layers, [(event.step.result and event.step.result.cycles) or 1 for event in layers]
            if not sum(sizes):
                raise OperandError(f"no layer of this model reads {key}")
            found[key] = events, list(accumulate(sizes))
        return found

    def outcome(self, fault: Fault) -> Outcome:
        try:
            faulty = self._own(self.outputs(fault))
        except (DataError, OperandError, RegisterOverflowError) as error:
            if not isinstance(error, RegisterOverflowError) and "nan" not in str(error).lower():
                raise
            return Outcome.ANSWER  # The run has stopped, and so has none.
        if all(map(is_same, faulty, self._sound)):
            return Outcome.MASKED
        if self.space.chooses:
            is_kept = np.array_equal(faulty[0].argmax(-1), self._sound[0].argmax(-1)) and not np.isnan(faulty[0]).any()
        else:
            is_kept = all(map(_is_near, faulty, self._sound))
        return Outcome.OUTPUT if is_kept else Outcome.ANSWER

    def _own(self, outputs: list[Any]) -> list[Array]:
        """The model's outputs for the sample, without a cache, and without the repeats that fill a batch."""
        program = self.sim.program
        pairs = zip(outputs[:1] if has_cache(program) else outputs, program.output_axes, strict=False)
        return [join([x], [1], axis) for x, axis in pairs if isinstance(x, np.ndarray)]

    @np.errstate(all="ignore")
    def outputs(self, fault: Fault) -> list[Any]:
        program = self.sim.program
        if fault.layer is None or self._has_regions:
            faulty = Executor(replace(program, spec=self.space.spec_with(program, fault)), self.sim.chip.backend)
            return faulty.run_batch(self._inputs, self.sample, 1, lambda event: None)
        position = self._layers[fault.layer]
        return self._run.after(position, self._layer_output(position, fault))

    def _layer_output(self, position: int, fault: Fault) -> QTensor | Array:
        event = self._run.events[position]
        step, (a, b, layer), spec = self._run.step(event), event.args, event.step.spec
        is_unprotected = fault.site is not Site.WEIGHT_MEMORY or spec.protection.weight_memory is None
        if spec.has_array_faults or fault.net or fault.kind is not Kind.FLIP or not is_unprotected:
            faulty = self.space.spec_with(self.sim.program, fault).for_layer(event.node.name, event.node.typed_kind)
            return run_layer(replace(step, spec=faulty, packed={}), a, b, layer)
        if fault.site is Site.ACTIVATION_MEMORY:
            read = datapath_of(spec.with_faults([fault])).read(a, "inputs", step.name, self.sample, True)
            return rerun_layer(step, event, read, b, layer)
        plan, result, call = event.step.plan, event.step.result, self._call(position)
        assert plan is not None
        assert result is not None
        faults = fault_map(plan, call, [] if fault.site.is_memory else [fault])
        if fault.address is not None:  # The weight is wrong for every row.
            places = plan.kept("addresses", lambda: _places(call, b))
            g, k, n = map(
                int, np.unravel_index(places[fault.address], (faults.sizes.g, call.gather.gemm.k, faults.sizes.n))
            )
            bits = holder_of(spec, fault.site).mask(fault.bits(0))
            faults.hits = [faults.flip("weights", Sizes(g, 0, int(call.gather.taps.slot[k]), n), faults.sizes.m, bits)]
        if not faults.alike:
            return event.output  # type: ignore[no-any-return]
        sums = with_faults(plan, call, result.sums.rearranged(lambda x: x.copy("K")), faults, {})
        if is_same(sums.registers, result.held) and sums.remainders is None:
            return event.output  # type: ignore[no-any-return]
        return outputs_of(step, b, layer, replace(result, sums=sums))

    def _call(self, position: int) -> Call:
        if position not in self._calls:
            step, (a, _, layer) = self._run.events[position].step, self._run.events[position].args
            assert step.plan is not None
            noise = step.plan.datapath.layer_noise(step.turn_name, self.sample, step.size)
            self._calls[position] = as_loaded(step.plan, step.plan.call(a, NOTHING, layer.array_bias, noise))
        return self._calls[position]


def _places(call: Call, b: QTensor) -> Array:
    """Where each weight lies among the (G, K, N) matrices."""
    addresses = call.gather.matrices(np.arange(b.stored.size, dtype=np.int32).reshape(b.shape)).ravel()
    places = np.empty(b.stored.size, np.int32)
    places[addresses] = np.arange(len(addresses))
    return places


def _width(x: QTensor | Array) -> int:
    return element_of(x.format).bits if isinstance(x, QTensor) else 8 * x.itemsize


def _is_near(x: Array, sound: Array) -> bool:
    if x.shape != sound.shape:
        return False
    is_finite = np.isfinite(sound)
    error, size = (
        np.square(y, dtype=np.float64).sum() for y in (x[is_finite] * 1.0 - sound[is_finite], sound[is_finite])
    )
    return bool(error <= TOLERANCE**2 * size)
