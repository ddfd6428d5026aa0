"""A netlist with its clock cycles unrolled: the combinational logic that starts a sum, adds to it and finishes it."""

import random
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

from hwsim.errors import SpecError
from hwsim.pe.netlist import CONTROL_ROLES, Netlist

MAX_LATENCY = 64
Bits = list[int]
"""Literals, from the lowest bit: twice a node's number, plus 1 for its complement. 0 and 1 are the constants."""
_UNKNOWN = "unknown"
"""The name of the input that stands for the flip-flops' values at power-up, or after an earlier sum."""
_IGNORES_OPERANDS = "the output does not depend on the operands; check pe.ties, and the roles reset and reset_n"


class Logic:
    """A graph of AND, XOR and MUX nodes that folds constants and never makes one node twice."""

    def __init__(self) -> None:
        self.nodes: list[tuple[str, int, int, int]] = [("0", 0, 0, 0)]
        """Each has its kind and its literals. An input has its name as the kind, and its bit's position."""
        self.sources: list[frozenset[str]] = [frozenset()]
        """The names of the inputs that each node depends on."""
        self._known: dict[tuple[str, int, int, int], int] = {}

    def _node(self, sources: frozenset[str], kind: str, x: int, y: int = 0, z: int = 0) -> int:
        if (key := (kind, x, y, z)) not in self._known:
            self._known[key] = 2 * len(self.nodes)
            self.nodes.append(key)
            self.sources.append(sources)
        return self._known[key]

    def sources_of(self, bits: Iterable[int]) -> frozenset[str]:
        return frozenset().union(*(self.sources[bit >> 1] for bit in bits))

    def cone(self, bits: Iterable[int], skipped: Container[int]) -> set[int]:
        """Return the nodes that these bits depend on, themselves included."""
        found: set[int] = set()
        stack = list(bits)
        while stack:
            if (node := stack.pop() >> 1) not in found and node not in skipped:
                found.add(node)
                kind, x, y, z = self.nodes[node]
                stack += (x, y, z) if kind in ("AND", "XOR", "MUX") else ()
        return found

    def input(self, name: str, width: int) -> Bits:
        return [self._node(frozenset([name]), name, position) for position in range(width)]

    def both(self, x: int, y: int) -> int:
        x, y = sorted((x, y))
        if x == 0 or x == y ^ 1:
            return 0
        return y if x in (1, y) else self._node(self.sources_of((x, y)), "AND", x, y)

    def either(self, x: int, y: int) -> int:
        return self.both(x ^ 1, y ^ 1) ^ 1

    def differ(self, x: int, y: int) -> int:
        complement, (x, y) = (x ^ y) & 1, sorted((x & ~1, y & ~1))
        return complement ^ (0 if x == y else y if x == 0 else self._node(self.sources_of((x, y)), "XOR", x, y))

    def choose(self, select: int, if_set: int, if_clear: int) -> int:
        if if_set == if_clear:
            return if_set
        if 1 in (if_set, if_clear):
            return self.both(self.either(select ^ 1, if_set), self.either(select, if_clear))
        if min(select, if_set, if_clear) < 2:
            return self.either(self.both(select, if_set), self.both(select ^ 1, if_clear))
        return self._node(self.sources_of((select, if_set, if_clear)), "MUX", select, if_set, if_clear)

    def gate(self, kind: str, x: int, y: int = 0, select: int = 0) -> int:
        if kind == "MUX":
            return self.choose(select, y, x)
        if kind in ("XOR", "XNOR", "NOT"):
            return self.differ(x, y) ^ (kind != "XOR")
        combine = self.both if "AND" in kind else self.either
        return combine(x, y ^ kind.endswith("NOT")) ^ kind.startswith("N")


@dataclass(frozen=True, eq=False)
class Circuit:
    """Three functions in one graph."""

    logic: Logic
    start: Bits
    """The first state, from the input `acc`."""
    step: Bits
    """The next state, from the input `state` and the inputs that are named by the operands' roles."""
    finish: Bits
    """The accumulator's code, from the input `state`."""


class Adder(NamedTuple):
    """The accumulator behind a module that only multiplies."""

    bits: int
    is_product_signed: bool
    wraps: bool


class _SymbolicModule:
    """A netlist that runs on literals."""

    def __init__(self, netlist: Netlist) -> None:
        self.netlist, self.logic, self.widths = netlist, Logic(), netlist.widths
        self.power_up = self.logic.input(_UNKNOWN, len(netlist.next_state))
        self.operands = {x: self.logic.input(x, n) for x, n in self.widths.items() if x not in (*CONTROL_ROLES, "acc")}
        self._cycles: dict[tuple[int, ...], tuple[Bits, Bits]] = {}

    def cycle(self, state: Bits, data: Mapping[str, Bits], **controls: int) -> tuple[Bits, Bits]:
        """Return the output during a cycle, and the state after it. By default, data is 0 and the module is enabled."""
        levels = {"enable": 1, "reset_n": 1 - controls.get("reset", 0)} | controls
        ports = ([*data.get(role, [levels.get(role, 0)]), *[0] * n][:n] for role, n in self.widths.items())
        if (given := (0, 1, *chain(*ports), *state)) not in self._cycles:
            nets = list(given)
            for kind, *wires in self.netlist.gates:
                nets.append(self.logic.gate(kind, *(nets[net] for net in wires)))
            self._cycles[given] = [nets[net] for net in self.netlist.out], [nets[x] for x in self.netlist.next_state]
        return self._cycles[given]

    def after(self, cycles: int, state: Bits, data: Mapping[str, Bits], **controls: int) -> Bits:
        for _ in range(cycles):
            state = self.cycle(state, data, **controls)[1]
        return state

    def drained(self, latency: int, state: Bits, data: Mapping[str, Bits]) -> Bits:
        """Return the output once the last step has had `latency` cycles."""
        return self.cycle(self.after(latency - 1, state, data), data)[0]

    def is_known(self, bits: Bits) -> bool:
        return _UNKNOWN not in self.logic.sources_of(bits)

    def outputs_known(self, state: Bits, data: Mapping[str, Bits]) -> list[bool]:
        """Tell, for each cycle, whether the output is free of power-up values. The last answer holds from then on."""
        known = self.logic.input("known", len(state))
        seen: list[Bits] = []
        answers: list[bool] = []
        for _ in range(4 * MAX_LATENCY):
            # Only constants and what is known are kept, so that the states soon repeat.
            state = [x if x < 2 else known[i] if self.is_known([x]) else self.power_up[i] for i, x in enumerate(state)]
            if state in seen:
                return [*answers, all(answers[seen.index(state) :])]
            seen.append(state)
            out, state = self.cycle(state, data)
            answers.append(self.is_known(out))
        return [*answers, False]

    def refusal(self, text: str) -> SpecError:
        return SpecError(self.netlist.places.get("out", "") + text)


@lru_cache(maxsize=32)
def pipeline_depth(netlist: Netlist) -> int | None:
    """Return the cycles after which held inputs alone decide the output, or None if the module keeps its own sum."""
    module = _SymbolicModule(netlist)
    acc = module.logic.input("acc", netlist.widths.get("acc", 0))
    known = module.outputs_known(module.power_up, module.operands | {"acc": acc})
    return max((cycle + 1 for cycle, x in enumerate(known) if not x), default=0) if known[-1] else None


@lru_cache(maxsize=32)
def circuit_of(netlist: Netlist, latency: int, adder: Adder) -> Circuit:
    """Drive the module as `reference/pe.py` does."""
    module, depth = _SymbolicModule(netlist), pipeline_depth(netlist)
    logic, acc = module.logic, module.logic.input("acc", adder.bits)
    if depth is None:
        return _with_own_accumulator(module, acc, latency)
    state = logic.input("state", adder.bits)
    held = module.operands | {"acc": state}
    out = module.cycle(module.after(depth, module.power_up, held), held)[0]
    if not logic.sources_of(out) & {"a", "b"}:
        raise module.refusal(_IGNORES_OPERANDS)
    return Circuit(logic, acc, out if "acc" in netlist.widths else _added(logic, state, out, adder), state)


def _with_own_accumulator(module: _SymbolicModule, acc: Bits, latency: int) -> Circuit:
    logic, start, flops = module.logic, module.power_up, len(module.power_up)
    if module.widths.keys() & {"reset", "reset_n"}:
        start = module.after(latency + 1, start, {"acc": acc}, reset=1)
        start = module.after(latency + 1, start, {"acc": acc}, reset=1, enable=0)
    if "load" in module.widths:
        start = module.after(latency, start, {"acc": acc}, load=1)

    _check_latency(module, latency)
    known = module.outputs_known(start, module.operands | {"acc": acc})
    if not (module.is_known(module.drained(latency, start, {"acc": acc})) and all(known[latency:]) and known[-1]):
        raise module.refusal(
            "the output keeps something of the last sum; give pe.ports a reset or a load that clears every register, "
            "and pe.latency the cycles from the operands to the output"
        )
    if "acc" not in module.widths and _keeps_only_last_product(module, start, latency):
        raise module.refusal(
            "the output holds the last product and adds nothing up; for a multiplier, write its registers in every "
            "cycle, or tie the signal that gates them"
        )
    # The acc port keeps its value for the whole sum, so that value is a part of the state.
    state = logic.input("state", flops + len(acc))
    registers, held = state[:flops], state[flops:]
    step = module.after(1, registers, module.operands | {"acc": held})
    return Circuit(logic, start + acc, step + held, module.drained(latency, registers, {"acc": held}))


def _keeps_only_last_product(module: _SymbolicModule, start: Bits, latency: int) -> bool:
    """A multiplier with gated registers has a memory too. There, repeating a step never matters, but order does."""

    def output(*steps: Mapping[str, Bits]) -> Bits:
        state = start
        for operands in steps:
            state = module.after(1, state, operands)
        return module.drained(latency, state, {})

    draw = random.Random(0).getrandbits
    steps = [{role: [draw(1) for _ in port] for role, port in module.operands.items()} for _ in range(32)]
    return all(output(x, x) == output(x) for x in steps) and any(
        output(x, y) != output(y, x) for x, y in pairwise(steps)
    )


def _check_latency(module: _SymbolicModule, latency: int) -> None:
    """A PE with its own accumulator takes new operands in each cycle, so they must arrive together, and in time."""
    logic, state = module.logic, module.logic.input("state", len(module.power_up))
    out, following = module.cycle(state, module.operands)
    input_of_flop = {flop >> 1: bit for flop, bit in zip(state, following, strict=True)}

    def delays_to(bits: Bits) -> dict[str, list[int]]:
        """Return the fewest cycles from each bit of each operand to any of these bits."""
        delays: dict[int, int] = {}
        cycles = 0
        while reached := logic.cone(bits, delays):
            delays |= dict.fromkeys(reached, cycles)
            bits, cycles = [input_of_flop[node] for node in reached if node in input_of_flop], cycles + 1
        return {role: [delays[x >> 1] for x in port if x >> 1 in delays] for role, port in module.operands.items()}

    arrivals = {role: delays for role, delays in delays_to(out).items() if delays}
    if not arrivals.keys() & {"a", "b"}:
        raise module.refusal(_IGNORES_OPERANDS)
    if "b" in arrivals and min(arrivals["b"]) != min(arrivals.get("a", arrivals["b"])):
        raise module.refusal(
            f"a and b take {min(arrivals['a'])} and {min(arrivals['b'])} cycles to reach the output, but each cycle "
            "brings a new pair; delay the quicker one in a wrapper"
        )
    firsts = [min((x for delays in delays_to([bit]).values() for x in delays), default=0) for bit in out]
    if (needed := max(*firsts, *map(max, arrivals.values()))) > latency:
        raise module.refusal(f"the operands take {needed} cycles to reach the output; set pe.latency to {needed}")


def _added(logic: Logic, acc: Sequence[int], product: Sequence[int], adder: Adder) -> Bits:
    """Add on a ripple-carry adder that is too wide to overflow, and then wrap or saturate."""
    width, carry, total = max(len(acc), len(product) + 1) + 1, 0, []
    extension = product[-1] if adder.is_product_signed else 0
    for x, y in zip([*acc, *[acc[-1]] * width][:width], [*product, *[extension] * width], strict=False):
        half = logic.differ(x, y)
        total.append(logic.differ(half, carry))
        carry = logic.choose(half, carry, x)
    overflows, sign = 0, total[-1]
    for bit in [] if adder.wraps else total[len(acc) - 1 :]:
        overflows = logic.either(overflows, logic.differ(bit, sign))
    limit = [sign ^ 1] * (len(acc) - 1) + [sign]
    return [logic.choose(overflows, end, bit) for end, bit in zip(limit, total, strict=False)]
