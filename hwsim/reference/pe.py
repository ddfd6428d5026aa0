"""One output of a user's own PE: its function on Python integers, or its netlist one gate and one cycle at a time."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hwsim.arith.modes import Overflow
from hwsim.pe.netlist import Netlist
from hwsim.pe.python import PythonPe
from hwsim.reference.rounding import fit
from hwsim.spec import Spec

_GATES: dict[str, Callable[..., int]] = {
    "NOT": lambda a: 1 - a,
    "AND": lambda a, b: a & b,
    "OR": lambda a, b: a | b,
    "XOR": lambda a, b: a ^ b,
    "NAND": lambda a, b: 1 - (a & b),
    "NOR": lambda a, b: 1 - (a | b),
    "XNOR": lambda a, b: 1 - (a ^ b),
    "ANDNOT": lambda a, b: a & 1 - b,
    "ORNOT": lambda a, b: a | 1 - b,
    "MUX": lambda a, b, select: b if select else a,
}


class PeStep(NamedTuple):
    """The codes that a PE takes in one step: `tree.size` of each operand, and their blocks' scales."""

    a: Sequence[int]
    b: Sequence[int]
    a_scale: int = 0
    b_scale: int = 0
    netlist: Netlist | None = None
    """That of a PE with faulty nets."""
    before: tuple[int, int] = (-1, 0)
    after: tuple[int, int] = (-1, 0)
    """A faulty accumulator's code x is (x & keep) ^ toggle."""


def pe_dot(spec: Spec, steps: Sequence[PeStep], start: int, trace: list[int] | None = None) -> int:
    """Return the accumulator's last code. `trace` gets the code that the sum would end with after each step."""
    module = _Accumulator if spec.pe.keeps_its_sum else _Pipeline

    def pe_of(step: PeStep | None) -> Any:
        return module(spec, step and step.netlist) if spec.pe.model is None else _Function(spec, spec.pe.model)

    def forced(state: Any, masks: tuple[int, int]) -> Any:
        return state if masks == (-1, 0) else (state & masks[0] ^ masks[1]) % modulus

    pe = pe_of(steps[0] if steps else None)
    state, modulus = pe.start(start), 1 << spec.accumulator.bits
    for operands in steps:
        pe = pe_of(operands) if spec.pe.model is None else pe
        state = forced(pe.step(forced(state, operands.before), operands), operands.after)
        if trace is not None:
            trace.append(pe.finish(state) % modulus)
    return int(pe.finish(state) % modulus)


class _Function:
    def __init__(self, spec: Spec, pe: PythonPe) -> None:
        self.pe, self.methods, self.modulus = pe, pe.methods, 1 << spec.accumulator.bits
        self.start = self.methods.start

    def step(self, state: Any, x: PeStep) -> Any:
        codes = (x.a[0], x.b[0]) if len(x.a) == 1 else (tuple(x.a), tuple(x.b))
        state = self.methods.step(state, *codes, *((x.a_scale, x.b_scale) if self.pe.takes_scales else ()))
        return state if self.pe.has_state else operator.index(state) % self.modulus

    def finish(self, state: Any) -> int:
        return operator.index(self.methods.finish(state))


def run_cycle(netlist: Netlist, flip_flops: Sequence[int], **ports: int) -> tuple[int, list[int]]:
    """Return the output during a cycle, and the flip-flops after it. By default, enable is 1 and all else is idle."""
    ports = {"enable": 1, "reset_n": 1 - ports.get("reset", 0)} | ports
    nets = [0, 1, *(ports.get(role, 0) >> i & 1 for role, n in netlist.widths.items() for i in range(n)), *flip_flops]
    for kind, *inputs in netlist.gates:
        nets.append(_GATES[kind](*(nets[net] for net in inputs)))
    return sum(nets[net] << i for i, net in enumerate(netlist.out)), [nets[net] for net in netlist.next_state]


def operand_ports(spec: Spec, x: PeStep) -> dict[str, int]:
    """A block's first element is in a port's lowest bits."""
    ports = {"a_scale": x.a_scale, "b_scale": x.b_scale}
    for role, codes, port in zip("ab", (x.a, x.b), (spec.inputs, spec.weights), strict=True):
        ports[role] = sum(code << i * port.number_format.bits for i, code in enumerate(codes))
    return ports


class _Module:
    """Drives a netlist."""

    def __init__(self, spec: Spec, faulty: Netlist | None) -> None:
        assert spec.pe.netlist is not None
        self.spec, self.netlist, self.latency = spec, faulty or spec.pe.netlist, spec.pe.cycles_to_output
        self.formats = spec.inputs.number_format, spec.weights.number_format
        self.power_up = [0] * len(self.netlist.next_state)

    def after(self, cycles: int, flip_flops: list[int], **ports: int) -> list[int]:
        for _ in range(cycles):
            flip_flops = run_cycle(self.netlist, flip_flops, **ports)[1]
        return flip_flops


class _Pipeline(_Module):
    """Its inputs are held for `pe.latency` cycles. Its output is then the next accumulator, or a product."""

    def start(self, code: int) -> Any:
        return code

    def step(self, acc: Any, x: PeStep) -> Any:
        ports, accumulator = operand_ports(self.spec, x) | {"acc": acc}, self.spec.accumulator
        out = run_cycle(self.netlist, self.after(self.latency, self.power_up, **ports), **ports)[0]
        if "acc" in self.netlist.widths:
            return out
        is_signed = any(fmt.min_value < 0 for fmt in self.formats)
        product = fit(out, len(self.netlist.out), Overflow.WRAP) if is_signed else out
        total = fit(acc, accumulator.bits, Overflow.WRAP) + product
        return fit(total, accumulator.bits, accumulator.overflow) % 2**accumulator.bits

    def finish(self, acc: Any) -> int:
        return int(acc)


class _Accumulator(_Module):
    """It is reset, is loaded, takes one step a cycle, and gets zeros until the last step has had `pe.latency` cycles.

    The acc port has the first code all the time. The state is that code and the flip-flops.
    """

    def start(self, code: int) -> Any:
        flip_flops = self.power_up
        if self.netlist.widths.keys() & {"reset", "reset_n"}:
            for enable in (1, 0):
                flip_flops = self.after(self.latency + 1, flip_flops, acc=code, reset=1, enable=enable)
        if "load" in self.netlist.widths:
            flip_flops = self.after(self.latency, flip_flops, acc=code, load=1)
        return code, flip_flops

    def step(self, state: Any, x: PeStep) -> Any:
        code, flip_flops = state
        return code, self.after(1, flip_flops, acc=code, **operand_ports(self.spec, x))

    def finish(self, state: Any) -> int:
        code, flip_flops = state
        return run_cycle(self.netlist, self.after(self.latency - 1, flip_flops, acc=code), acc=code)[0]
