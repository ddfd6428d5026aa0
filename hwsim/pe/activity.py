"""A netlist's switching activity, without delays, and so without glitches."""

from collections.abc import Callable, Mapping, Sequence

from hwsim.pe.netlist import Netlist

# Each bit of a number is another copy of the module. Python's ~ sets all the bits above those, so results are masked.
_GATES: dict[str, Callable[..., int]] = {
    "NOT": lambda a: ~a,
    "AND": lambda a, b: a & b,
    "OR": lambda a, b: a | b,
    "XOR": lambda a, b: a ^ b,
    "NAND": lambda a, b: ~(a & b),
    "NOR": lambda a, b: ~(a | b),
    "XNOR": lambda a, b: ~(a ^ b),
    "ANDNOT": lambda a, b: a & ~b,
    "ORNOT": lambda a, b: a | ~b,
    "MUX": lambda a, b, select: a & ~select | b & select,
}
_WORKING = {"enable": 1, "reset_n": 1}


def toggles(netlist: Netlist, cycles: Sequence[Sequence[Mapping[str, int]]]) -> int:
    """Count the changes of its inputs, flip-flops and gates from each cycle to the next, over several copies.

    A cycle has each copy's ports, by role. Flip-flops start at 0, and the clock is not counted.
    """
    count, flip_flops, before = 0, [0] * len(netlist.next_state), None
    for copies in cycles:
        ones = (1 << len(copies)) - 1
        nets = [0, ones]
        for role, width in netlist.widths.items():
            words = [ports.get(role, _WORKING.get(role, 0)) for ports in copies]
            nets += [sum((word >> bit & 1) << copy for copy, word in enumerate(words)) for bit in range(width)]
        nets += flip_flops
        for kind, *inputs in netlist.gates:
            nets.append(_GATES[kind](*(nets[net] for net in inputs)) & ones)
        count += sum((old ^ new).bit_count() for old, new in zip(before or nets, nets, strict=True))
        flip_flops, before = [nets[net] for net in netlist.next_state], nets
    return count
