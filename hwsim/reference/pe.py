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


def pe_dot(spec: Spec, steps: Sequence[PeStep], start: int, trace: list[int] | None = None) -> int:
    """Return the accumulator's last code. `trace` gets the code that the sum would end with after each step."""
    pe: _Function | _Module = _Function(spec, spec.pe.model) if spec.pe.model is not None else _Module(spec)
    state, modulus = pe.start(start), 1 << spec.accumulator.bits
    for operands in steps:
        state = pe.step(state, operands)
        if trace is not None:
            trace.append(pe.finish(state) % modulus)
    return pe.finish(state) % modulus


class _Function:
    def __init__(self, spec: Spec, pe: PythonPe) -> None:
        self.pe, self.start, self.modulus = pe, pe.methods.start, 1 << spec.accumulator.bits

    def step(self, state: Any, x: PeStep) -> Any:
        codes = (x.a[0], x.b[0]) if len(x.a) == 1 else (tuple(x.a), tuple(x.b))
        state = self.pe.methods.step(state, *codes, *(x[2:] if self.pe.takes_scales else ()))
        return state if self.pe.has_state else operator.index(state) % self.modulus

    def finish(self, state: Any) -> int:
        return operator.index(self.pe.methods.finish(state))


def run_cycle(netlist: Netlist, flip_flops: Sequence[int], **ports: int) -> tuple[int, list[int]]:
    """The output during a cycle, and the flip-flops after it. By default the module is enabled, and all else is 0."""
    ports = {"enable": -1, "reset_n": ~ports.get("reset", 0)} | ports
    nets = [0, 1, *(ports.get(role, 0) >> i & 1 for role, n in netlist.widths.items() for i in range(n)), *flip_flops]
    for kind, *inputs in netlist.gates:
        nets.append(_GATES[kind](*(nets[net] for net in inputs)))
    return sum(nets[net] << i for i, net in enumerate(netlist.out)), [nets[net] for net in netlist.next_state]


class _Module:
    """Drives a netlist.

    A pipeline has its inputs held for `pe.latency` cycles, and its output is then the next accumulator, or a product.
    A PE with its own accumulator is reset, then loaded, takes one step a cycle, and runs on with zeros until the last
    step has had `pe.latency` cycles.
    """

    def __init__(self, spec: Spec) -> None:
        assert spec.pe.netlist is not None
        self.spec, self.netlist, self.latency = spec, spec.pe.netlist, spec.pe.cycles_to_output
        self.accumulates, self.cleared = spec.pe.keeps_its_sum, [0] * len(self.netlist.next_state)

    def _after(self, cycles: int, flip_flops: list[int], **ports: int) -> list[int]:
        for _ in range(cycles):
            flip_flops = run_cycle(self.netlist, flip_flops, **ports)[1]
        return flip_flops

    def start(self, code: int) -> Any:
        if not self.accumulates:
            return code
        state = self.cleared
        if self.netlist.widths.keys() & {"reset", "reset_n"}:
            state = self._after(self.latency + 1, state, reset=-1)
            state = self._after(self.latency + 1, state, reset=-1, enable=0)
        return self._after(self.latency * ("load" in self.netlist.widths), state, load=-1, acc=code)

    def step(self, state: Any, x: PeStep) -> Any:
        spec, ports = self.spec, {"a_scale": x.a_scale, "b_scale": x.b_scale}
        formats = spec.inputs.number_format, spec.weights.number_format
        for role, codes, fmt in zip("ab", x[:2], formats, strict=True):
            ports[role] = sum(code << i * fmt.bits for i, code in enumerate(codes))
        if self.accumulates:
            return self._after(1, state, **ports)
        ports["acc"] = state
        out = run_cycle(self.netlist, self._after(self.latency, self.cleared, **ports), **ports)[0]
        if "acc" in self.netlist.widths:
            return out
        is_signed, bits = any(fmt.min_value < 0 for fmt in formats), spec.accumulator.bits
        product = fit(out, len(self.netlist.out), Overflow.WRAP) if is_signed else out
        return fit(fit(state, bits, Overflow.WRAP) + product, bits, spec.accumulator.overflow) % 2**bits

    def finish(self, state: Any) -> int:
        if not self.accumulates:
            return int(state)
        return run_cycle(self.netlist, self._after(self.latency - 1, state))[0]
