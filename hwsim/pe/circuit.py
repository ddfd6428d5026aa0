"""A netlist with its clock cycles unrolled: the combinational logic that starts a sum, adds to it and finishes it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from hwsim.errors import SpecError
from hwsim.pe.netlist import CONTROL_ROLES, Netlist

MAX_LATENCY = 64
Bits = list[int]
"""Literals, from the lowest bit: twice a node's number, plus 1 for its complement. 0 and 1 are the constants."""
_UNKNOWN = "unknown"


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
        if min(select, if_set, if_clear) < 2:
            if if_set == 1 or if_clear == 1:
                return self.choose(select, if_set ^ 1, if_clear ^ 1) ^ 1 if select > 1 else (if_clear, if_set)[select]
            return self.either(self.both(select, if_set), self.both(select ^ 1, if_clear))
        return self._node(self.sources_of((select, if_set, if_clear)), "MUX", select, if_set, if_clear)

    def gate(self, kind: str, x: int, y: int = 0, select: int = 0) -> int:
        if kind == "MUX":
            return self.choose(select, y, x)
        if kind in ("XOR", "XNOR", "NOT"):
            return self.differ(x, y) ^ (kind != "XOR")
        combine = self.both if "AND" in kind else self.either
        return combine(x, y ^ kind.endswith("NOT")) ^ kind.startswith("N")


class Circuit(NamedTuple):
    """Three functions in one graph: of the input `acc`; of `state` and the operands' roles; and of `state`."""

    logic: Logic
    start: Bits
    step: Bits
    finish: Bits


class Adder(NamedTuple):
    """The accumulator behind a module that only multiplies."""

    bits: int
    is_product_signed: bool
    wraps: bool


class _Module:
    """A netlist that runs on literals."""

    def __init__(self, netlist: Netlist) -> None:
        self.netlist, self.logic, self.widths = netlist, Logic(), netlist.widths
        self.unknown = self.logic.input(_UNKNOWN, len(netlist.next_state))
        self.operands = {x: self.logic.input(x, n) for x, n in self.widths.items() if x not in (*CONTROL_ROLES, "acc")}

    def cycle(self, state: Bits, data: Mapping[str, Bits], **controls: int) -> tuple[Bits, Bits]:
        """The output during a cycle, and the state after it. Data that is not given is 0, and the module is enabled."""
        levels = {"enable": 1, "reset_n": 1 - controls.get("reset", 0)} | controls
        nets = [
            0,
            1,
            *(x for role, n in self.widths.items() for x in data.get(role, [levels.get(role, 0)] * n)),
            *state,
        ]
        for kind, *inputs in self.netlist.gates:
            nets.append(self.logic.gate(kind, *(nets[net] for net in inputs)))
        return [nets[net] for net in self.netlist.out], [nets[net] for net in self.netlist.next_state]

    def after(self, cycles: int, state: Bits, data: Mapping[str, Bits], **controls: int) -> Bits:
        for _ in range(cycles):
            state = self.cycle(state, data, **controls)[1]
        return state

    def is_known(self, bits: Bits) -> bool:
        return _UNKNOWN not in self.logic.sources_of(bits)

    def settled(self, data: Mapping[str, Bits]) -> tuple[int, Bits] | None:
        """The cycles after which held inputs alone decide the output, and that output. None if it has a memory."""
        state, earlier = self.unknown, None
        for cycles in range(MAX_LATENCY + 1):
            out, state = self.cycle(state, data)
            if self.is_known(out):
                return cycles, out
            if earlier == (earlier := [bit if bit < 2 else self.is_known([bit]) + 2 for bit in state]):
                break
        return None


@lru_cache(maxsize=32)
def pipeline_depth(netlist: Netlist) -> int | None:
    """The cycles from a module's inputs to its output. None if it keeps its own accumulator."""
    module = _Module(netlist)
    found = module.settled(module.operands | {"acc": module.logic.input("state", netlist.widths.get("acc", 0))})
    return found and found[0]


@lru_cache(maxsize=32)
def circuit_of(netlist: Netlist, latency: int, adder: Adder) -> Circuit:
    module = _Module(netlist)
    logic, acc = module.logic, module.logic.input("acc", adder.bits)
    if pipeline_depth(netlist) is None:
        return _with_own_accumulator(module, acc, latency)
    state = logic.input("state", adder.bits)
    found = module.settled(module.operands | {"acc": state})
    assert found is not None
    return Circuit(logic, acc, found[1] if "acc" in netlist.widths else _added(logic, state, found[1], adder), state)


def _with_own_accumulator(module: _Module, acc: Bits, latency: int) -> Circuit:
    """`reference/pe.py` states the protocol."""
    logic, where, start = module.logic, module.netlist.places.get("out", ""), module.unknown
    for enable in (1, 0) if module.widths.keys() & {"reset", "reset_n"} else ():
        start = module.after(latency + 1, start, {}, reset=1, enable=enable)
    if "load" in module.widths:
        start = module.after(latency, start, {"acc": acc}, load=1)

    def finished(state: Bits) -> Bits:
        return module.cycle(module.after(latency - 1, state, {}), {})[0]

    running = start
    for _ in range(latency + 2):
        if not module.is_known(finished(running)):
            raise SpecError(
                f"{where}the output keeps something of the last sum; give pe.ports a reset or a load that clears "
                "every register, and pe.latency the cycles from the operands to the output"
            )
        running = module.after(1, running, module.operands)
    state = logic.input("state", len(start))
    step = module.after(1, state, module.operands)
    if not {"a", "b"} <= logic.sources_of(finished(step)):
        raise SpecError(f"{where}the operands have not reached the output after {latency} cycles; raise pe.latency")
    return Circuit(logic, start, step, finished(state))


def _added(logic: Logic, acc: Sequence[int], product: Sequence[int], adder: Adder) -> Bits:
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
