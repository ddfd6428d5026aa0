"""Synthesizes one module, or maps its netlist to a library's cells.

It runs as a process of its own, since Yosys ends the process on an error. It reads job.json in the folder that it is
given, and writes result.json there: a netlist's fields, an area, or an error.
A user's names and paths reach only slang, each as one argument. They are never part of a Yosys command.
"""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from itertools import chain, count
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Bit = int | str
"""A net's number, or "0", "1" or "x"."""

_SLANG = (
    "read_slang --single-unit --compat vcs --diag-abs-paths --ignore-timing --ignore-assertions --unroll-limit 20000 "
    "--no-implicit-memories"  # Yosys's memories wrap an index that is out of range, where Verilog gives x.
)
_AS_A_SIMULATOR = "--no-synthesis-define --no-default-translate-off-format"
_SIMPLIFY = "opt -keepdc -nodffe -nosdff; dffunmap; opt_dff -nodffe -nosdff t:$dff; wreduce -keepdc; opt_clean"
"""With -keepdc, x stays x. A register that takes a constant in every cycle, such as a tied mode, is removed."""
_MAP_TO_GATES = (
    "abc -g AND,OR,XOR,MUX,ANDNOT,ORNOT,NAND,NOR,XNOR "
    "-script +strash;&get,-n;&fraig,-x,-C,100;&put;dc2;&get,-n;&dch,-C,100;&nf;&put"
)
"""This is ABC's usual script with -C, which limits its searches. On a multiplier they take long, and gain nothing."""
_QUADRATIC_CELLS = ("$mul", "$div", "$mod", "$pow")
_CELLS_THAT_MAKE_X = ("$div", "$mod", "$shiftx", "$pmux")
_READING_SECONDS, _PROOF_SECONDS = 15, 60


class DesignError(Exception):
    pass


def place(thing: Json) -> str:
    """Return text such as 'mac.sv, line 12: ', if Yosys knows where a cell or a wire comes from."""
    sources = [x for x in thing.get("attributes", {}).get("src", "").split("|") if "techmap.v" not in x]
    found = re.fullmatch(r"(.*):([1-9]\d*)[\d.-]*", sources[0]) if sources else None
    return f"{Path(found[1]).name}, line {found[2]}: " if found and Path(found[1]).name.isprintable() else ""


def bits_of(cell: Json, direction: str) -> list[Bit]:
    directions = cell.get("port_directions", {})
    return [bit for port, bits in cell["connections"].items() if directions.get(port) == direction for bit in bits]


class Module:
    """One module in Yosys's JSON form."""

    def __init__(self, fields: Json) -> None:
        self.fields, self.cells = fields, list(fields["cells"].values())
        self.wires: dict[str, Json] = fields["netnames"]
        self.ports: dict[str, list[Bit]] = {name: port["bits"] for name, port in fields["ports"].items()}
        self.inputs = {name: self.ports[name] for name, x in fields["ports"].items() if x["direction"] == "input"}
        self.drivers = {bit: cell for cell in self.cells for bit in bits_of(cell, "output")}

    def rebuilt(self, cells: list[Json], inputs: dict[str, list[Bit]], outputs: dict[str, list[Bit]]) -> "Module":
        ports = {name: {"direction": "input", "bits": bits} for name, bits in inputs.items()}
        ports |= {name: {"direction": "output", "bits": bits} for name, bits in outputs.items()}
        # Yosys numbers its own names afresh in each design, so the old ones must go.
        wires = {f"$net{i}" if x["hide_name"] else name: x for i, (name, x) in enumerate(self.wires.items())}
        numbered = {f"$cell{i}": cell for i, cell in enumerate(cells)}
        return Module({"attributes": {}, "ports": ports, "cells": numbered, "netnames": wires})

    def wire_of(self, bits: list[Bit]) -> tuple[str, str]:
        """Return the place and the name of a wire of the user's that has one of these bits."""
        wanted = set(bits)
        wires = [
            (place(wire), name)
            for name, wire in self.wires.items()
            if wanted.intersection(wire["bits"]) and not wire["hide_name"] and not name.startswith(("role:", "flops:"))
        ]
        return max(wires, key=lambda wire: bool(wire[0]), default=("", "a net"))

    def estimated_gates(self) -> int:
        total = 0
        for cell in self.cells:
            widths = {port: len(bits) for port, bits in cell["connections"].items()}
            if cell["type"] in _QUADRATIC_CELLS:
                total += 3 * widths["A"] * widths["B"]
            elif cell["type"].startswith("$mem"):
                total += len(cell["parameters"].get("INIT", ""))
            else:
                total += max(widths.values(), default=0)
        return total


class Yosys:
    def __init__(self, folder: Path) -> None:
        from pyosys import libyosys

        self.library, self.design, self.folder = libyosys, libyosys.Design(), folder
        self.exchange = folder / "design.json"

    def call(self, *words: str | Path) -> None:
        """Run one command. Each word stays one argument, whatever it holds."""
        self.library.Pass.call(self.design, list(map(str, words)))

    def load(self, module: Module) -> None:
        self.exchange.write_text(json.dumps({"modules": {"pe": module.fields}}, ensure_ascii=False), "utf-8")
        self.design = self.library.Design()
        self.call("read_json", self.exchange)

    def cell_count(self) -> int:
        return sum(module.cells_size() for module in self.design.selected_modules())

    def simplify(self) -> None:
        """Each round takes the constants through one more stage of registers."""
        counts: list[int] = []
        while len(counts) < 2 or counts[-1] < counts[-2]:
            self.library.run_pass(_SIMPLIFY, self.design)
            counts.append(self.cell_count())

    def after(self, script: str) -> Module:
        self.library.run_pass(script, self.design)
        self.call("write_json", self.exchange)
        # Yosys writes each byte past ASCII as a negative number, and reads only the byte itself.
        text = re.sub(rb"\\uFFFFFF(..)", lambda found: bytes([int(found[1], 16)]), self.exchange.read_bytes())
        modules = json.loads(text.decode("utf-8", "replace"))["modules"]
        return Module(max(modules.values(), key=lambda module: "top" in module["attributes"]))


def read_sources(yosys: Yosys, job: Json) -> Module:
    command = [*_SLANG.split(), *_AS_A_SIMULATOR.split() * job["as_a_simulator"], *job["verilog"]]
    command += [word for name, value in job["defines"].items() for word in ("-D", f"{name}={value}")]
    command += [word for path in job["include_dirs"] for word in ("-I", path)]
    parameters = job["parameters"].items()
    yosys.call(*command, "--top", job["top"], *(word for name, x in parameters for word in ("-G", f"{name}={x}")))
    if not (modules := list(yosys.design.selected_modules())):
        raise DesignError(f"{job['top']} is a black box")
    widths = (wire.width for module in modules for wire in module.selected_wires())
    check_size(max(yosys.cell_count(), *widths, 0), 4, job)
    source = yosys.after("flatten; delete t:$print t:$check t:$scopeinfo; memory_memx; memory_collect")
    for name, type_name in port_types(yosys, command, list(source.ports), job).items():
        ranges = re.findall(r"\[(-?\d+):(-?\d+)\]", "".join(re.findall(r"\$([][\d:-]+)$", type_name)))
        source.ports[name] = lowest_index_first(source.ports[name], [(int(x), int(y)) for x, y in ranges])
    return source


def port_types(yosys: Yosys, command: list[str], ports: list[str], job: Json) -> dict[str, str]:
    """Return the types of the ports in use, such as 'logic[7:0]$[0:3]', which the netlist does not keep.

    They are read from an instance of the top module. Unlike -G, that also refuses a name that is no parameter.
    """
    names = [name for name in ports if name in (*job["ports"].values(), *job["ties"])]
    settings = ", ".join(f".{name}({x})" for name, x in job["parameters"].items())
    outputs = ", ".join(f"output wire [1023:0] type{i}" for i in range(len(names)))
    body = "typedef bit [1023:0] hwsim$text; "
    body += "".join(f"assign type{i} = hwsim$text'($typename(pe.{name})); " for i, name in enumerate(names))
    probe = yosys.folder / "pe.parameters"
    probe.write_text(f"module hwsim$probe({outputs}); {job['top']} #({settings}) pe(); {body}endmodule\n", "utf-8")
    yosys.design = yosys.library.Design()
    yosys.call(*command, probe, "--top", "hwsim$probe", "-Werror=undefined-param-override")
    answers = yosys.after("opt_clean").ports
    numbers = {name: int("".join(map(str, answers[f"type{i}"][::-1])), 2) for i, name in enumerate(names)}
    return {name: x.to_bytes(128).decode("latin-1") for name, x in numbers.items()}


def lowest_index_first(bits: list[Bit], ranges: list[tuple[int, int]]) -> list[Bit]:
    """Element 0 of an unpacked `x[4]` takes the first product, but slang puts it in the highest bits."""
    if not ranges:
        return bits
    (left, right), *inner = ranges
    width = len(bits) // (abs(left - right) + 1)
    elements = [lowest_index_first(bits[first : first + width], inner) for first in range(0, len(bits), width)]
    return [bit for element in (elements[::-1] if left < right else elements) for bit in element]


def check_size(gates: int, slack: int, job: Json) -> None:
    """A count from before the optimization gets some slack."""
    if gates > slack * job["max_gates"]:
        raise DesignError(
            f"{job['top']} has about {gates:,} gates, past the limit of {job['max_gates']:,}; {job['size_remedy']}"
        )


def check_ports(source: Module, job: Json) -> None:
    roles, ties, top, wires = job["ports"], job["ties"], job["top"], source.wires
    for key, name in [*(("pe.ports", name) for name in roles.values()), *(("pe.ties", name) for name in ties)]:
        if name not in source.ports:
            known = ", ".join(source.ports) or "no ports"
            raise DesignError(f"{place(source.fields)}{key} names the port {name}, and {top} has {known}")
    for name, port in source.fields["ports"].items():
        where, width, has_role = place(wires.get(name, {})), len(port["bits"]), name in roles.values()
        wanted = "output" if name == roles["out"] else "input"
        if (has_role or name in ties) and port["direction"] != wanted:
            raise DesignError(f"{where}{name} is an {port['direction']} of {top}, and is used as an {wanted}")
        if port["direction"] == "input" and has_role == (name in ties):
            raise DesignError(f"{where}the input {name} of {top} needs either a role in pe.ports or a value in pe.ties")
        if name in ties and not -(1 << width - 1) <= ties[name] < 1 << width:
            raise DesignError(f"{where}pe.ties: {name} has {width} bits, too few for {ties[name]}")
        if width > 1 and name in (roles.get(role) for role in ("clock", *job["control_roles"])):
            raise DesignError(f"{where}{name} has {width} bits, and its role needs 1")


def check_drivers(source: Module) -> None:
    for cell in source.cells:
        if not cell["type"].startswith("$"):
            raise DesignError(f"{place(cell)}{cell['type']} is a black box; list a source with its logic in pe.verilog")
    driven = [bit for cell in source.cells for bit in bits_of(cell, "output")]
    counts = Counter(driven + [bit for bits in source.inputs.values() for bit in bits])
    if twice := [bit for bit, drivers in counts.items() if drivers > 1 or isinstance(bit, str)]:
        raise DesignError("{}{} has more than one driver".format(*source.wire_of(twice)))


def with_roles(source: Module, job: Json) -> Module:
    """Make the ties, and name the ports by their roles. The colon keeps those apart from the user's names."""
    constants: dict[Bit, Bit] = {"z": "x"}
    for name, value in job["ties"].items():
        constants |= {bit: str(value >> i & 1) for i, bit in enumerate(source.ports[name])}

    def tied(bits: list[Bit]) -> list[Bit]:
        return [constants.get(bit, bit) for bit in bits]

    for thing in (*source.cells, *source.wires.values()):
        # Other attributes steer Yosys, and mean nothing to a simulator.
        thing["attributes"] = {key: x for key, x in thing["attributes"].items() if key in ("src", "init")}
    for wire in source.wires.values():
        wire["bits"] = tied(wire["bits"])
    for cell in source.cells:
        cell["type"] = {"$eqx": "$eq", "$nex": "$ne"}.get(cell["type"], cell["type"])  # No gate can tell an x.
        wires = cell["connections"] = {port: tied(bits) for port, bits in cell["connections"].items()}
        if cell["type"] == "$tribuf":
            cell["type"], cell["port_directions"] = "$mux", dict.fromkeys("ABS", "input") | {"Y": "output"}
            cell["connections"] = {"A": ["x"] * len(wires["A"]), "B": wires["A"], "S": wires["EN"], "Y": wires["Y"]}
    # slang drives a variable that nothing assigns with x. Left undriven, it keeps its name for the message.
    cells = [x for x in source.cells if x["type"] != "$buf" or set(x["connections"]["A"]) != {"x"}]
    ports = {f"role:{role}": tied(source.ports[name]) for role, name in job["ports"].items()}
    out = {"role:out": ports.pop("role:out")}
    return source.rebuilt(cells, ports, out)


def with_taps(module: Module, job: Json) -> Module:
    """Put (x & keep) ^ toggle between these nets and all that reads them. The masks are a new input."""
    names = sorted(name for name, wire in module.wires.items() if not wire["hide_name"])
    for name in job["taps"]:
        if name not in names:
            near = get_close_matches(name, names, 12, 0)
            raise DesignError(
                f"faults: {job['top']} has no net {name}; it has {', '.join(near)}" + "…" * (len(names) > 12)
            )
    nets = [bit for name in job["taps"] for bit in module.wires[name]["bits"]]
    if {*nets} & {*module.ports.get("role:clock", ())}:
        raise DesignError("faults: the clock takes no fault")
    used = (bit for thing in module.wires.values() for bit in thing["bits"])
    wired = (bit for cell in module.cells for bits in cell["connections"].values() for bit in bits)
    fresh = count(1 + max(bit for bit in chain(used, wired) if isinstance(bit, int)))
    keep, toggle, kept, forced = ([next(fresh) for _ in nets] for _ in range(4))
    # Two names may share a net, as a sign and its extension do. The taps then follow each other.
    latest: dict[Bit, Bit] = {}
    sources = []
    for net, after in zip(nets, forced, strict=True):
        sources.append(latest.get(net, net))
        latest |= {net: after} if isinstance(net, int) else {}
    for cell in module.cells:
        for port, bits in cell["connections"].items():
            if cell["port_directions"][port] == "input":
                cell["connections"][port] = [latest.get(bit, bit) for bit in bits]
    for kind, *ports in (("$_AND_", sources, keep, kept), ("$_XOR_", kept, toggle, forced)):
        for bits in zip(*ports, strict=True):
            directions = {"A": "input", "B": "input", "Y": "output"}
            wires = {port: [bit] for port, bit in zip(directions, bits, strict=True)}
            module.cells.append({"type": kind, "port_directions": directions, "connections": wires})
    out = [latest.get(bit, bit) for bit in module.ports["role:out"]]
    return module.rebuilt(module.cells, module.inputs | {"role:taps": [*keep, *toggle]}, {"role:out": out})


def check_registers(module: Module, job: Json) -> None:
    clock, edges = job["ports"].get("clock"), set()
    for cell in (cell for cell in module.cells if "Q" in cell["connections"]):
        edges.add(int(cell["parameters"].get("CLK_POLARITY", "1"), 2))
        if "CLK" not in cell["connections"]:
            fault = "is a latch; assign it on every path, or give it a clock"
        elif clock is None:
            fault = "is a register, so pe.ports needs the role clock, and not a tie"
        elif cell["connections"]["CLK"] != module.ports["role:clock"]:
            fault = f"is not clocked by {clock} itself; several clocks and gated clocks cannot be simulated"
        elif len(edges) > 1:
            fault = f"is on the other edge of {clock} than another register; several clocks cannot be simulated"
        else:
            continue
        where, name = module.wire_of(cell["connections"]["Q"])
        raise DesignError(f"{place(cell) or where}{name} {fault}")


def without_flip_flops(module: Module) -> Module:
    """Turn the flip-flops into ports. The rest is combinational, so no later step can assume a power-up value."""
    flops = [cell["connections"] for cell in module.cells if "Q" in cell["connections"]]
    return module.rebuilt(
        [cell for cell in module.cells if "Q" not in cell["connections"]],
        module.inputs | {"flops:q": [bit for flop in flops for bit in flop["Q"]]},
        {"role:out": module.ports["role:out"], "flops:d": [bit for flop in flops for bit in flop["D"]]},
    )


def gates_in_order(module: Module, job: Json) -> tuple[list[int], list[Bit]]:
    """Return what the output depends on: the flip-flops' positions, and the gates' nets in the order of evaluation."""
    positions = {bit: i for i, bit in enumerate(module.ports.get("flops:q", ()))}
    flops: list[int] = []
    gates: list[Bit] = []
    roots, done = list(module.ports["role:out"]), set()
    for root in roots:
        path = {} if root in done else {root: None}  # A dict is a stack that is quick to search.
        while path:
            cell = module.drivers.get(bit := next(reversed(path)))
            waiting = next((x for x in bits_of(cell, "input") if x not in done), None) if cell else None
            if waiting in path:
                where, name = module.wire_of(list(path)[list(path).index(waiting) :])
                raise DesignError(f"{place(cell or {}) or where}a combinational loop runs through {name}")
            if waiting is not None:
                path[waiting] = None
                continue
            done.add(path.popitem()[0])
            if cell and cell["type"].strip("$_") not in job["gates"]:
                raise DesignError(f"{place(cell)}Yosys cannot turn the operation {cell['type']} into gates")
            if bit in module.ports.get("role:clock", ()):
                raise DesignError(f"{job['places']['clock']}the clock {job['ports']['clock']} is also used as data")
            if cell:
                gates.append(bit)
            elif bit in positions:
                flops.append(positions[bit])
                roots.append(module.ports["flops:d"][positions[bit]])
    return flops, gates


def check_defined(yosys: Yosys, module: Module, flops: list[int], job: Json) -> None:
    """Prove that neither the output nor these flip-flops can get an x. Synthesis would make any number of it."""
    ends = [*module.ports["role:out"], *(module.ports["flops:d"][i] for i in flops)]
    given = {"0", "1", *(bit for bits in module.inputs.values() for bit in bits)}
    undriven = {*ends, *(bit for x in module.cells for bit in bits_of(x, "input"))} - given - module.drivers.keys()
    if not undriven and not any(cell["type"] in _CELLS_THAT_MAKE_X for cell in module.cells):
        return
    nets, log = [*given, *module.drivers], yosys.folder / "proof.txt"
    yosys.load(module.rebuilt(module.cells, module.inputs, {"sat:ends": ends, "sat:nets": nets}))
    yosys.call("setundef", "-undriven", "-undef")
    proof = f"sat -set-def-inputs -set-any-undef sat:ends -show sat:nets -timeout {_PROOF_SECONDS}"
    yosys.call("tee", "-q", "-o", log, *proof.split())
    if "no model found" in (text := log.read_text("utf-8", "replace")):
        return
    if not (model := re.search(rf"sat:nets .* ([01x]{{{len(nets)}}})$", text, re.MULTILINE)):
        raise DesignError(f"{job['top']} has x values or undriven nets, and Yosys could not prove them harmless")
    values = dict(zip(nets, model[1][::-1], strict=True))
    where, cause = origin_of_x(module, values, ends)
    example = ", ".join(
        f"{name} = {int(''.join(values[bit] for bit in reversed(module.ports[f'role:{role}'])), 2):#x}"
        for role, name in job["ports"].items()
        if role in ("a", "b") and not flops
    )
    where, when = where or job["places"]["out"], f" (for instance with {example})" * bool(example)
    raise DesignError(f"{where}{job['ports']['out']} depends on {cause}{when}; give it a value in every case")


def origin_of_x(module: Module, values: dict[Bit, str], bits: list[Bit]) -> tuple[str, str]:
    """Follow an x back from one of these bits. Return the place where it starts, and a description."""
    where, cell, seen = "", None, set()
    while (bit := next((x for x in bits if values.get(x, "x") == "x" and x not in seen), "x")) != "x":
        seen.add(bit)
        if (cell := module.drivers.get(bit)) is None:
            declared, name = module.wire_of([bit])
            return declared or where, f"a bit of {name} that nothing drives"
        where, bits = place(cell) or module.wire_of([bit])[0] or where, list(_selected(cell, bit, values))
    if cell and cell["type"] in ("$div", "$mod"):
        return where, "a division by zero, which gives x"
    return where, "an x or z from a constant, an unassigned bit, an index out of range or a violated unique case"


def _selected(cell: Json, bit: Bit, values: dict[Bit, str]) -> Iterator[Bit]:
    """Yield the inputs that decide this output bit: of a multiplexer, only its select and the chosen input."""
    wires = cell["connections"]
    if cell["type"] not in ("$mux", "$pmux"):
        yield from bits_of(cell, "input")
        return
    position, chosen = wires["Y"].index(bit), [i for i, x in enumerate(wires["S"]) if values.get(x) == "1"]
    yield from wires["S"]
    yield wires["B"][chosen[0] * len(wires["Y"]) + position] if chosen else wires["A"][position]


def netlist_fields(module: Module, job: Json) -> Json:
    flops, gates = gates_in_order(module, job)
    check_size(len(flops) + len(gates), 1, job)
    roles = [*job["ports"], *["taps"] * ("taps" in job)]
    inputs = {role: module.ports[f"role:{role}"] for role in roles if role not in ("out", "clock")}
    nets = ["0", "1", *(bit for bits in inputs.values() for bit in bits), *(module.ports["flops:q"][i] for i in flops)]
    numbers = {bit: i for i, bit in enumerate(nets + gates)}

    def numbered(bits: list[Bit]) -> list[int]:
        return [numbers.get(bit, 0) for bit in bits]  # Any x that is left has been proved harmless.

    def gate(cell: Json) -> list[Any]:
        return [cell["type"].strip("$_"), *numbered([x for port in "ABS" for x in cell["connections"].get(port, ())])]

    return {
        "widths": {role: len(bits) for role, bits in inputs.items()},
        "next_state": numbered([module.ports["flops:d"][i] for i in flops]),
        "gates": [gate(module.drivers[bit]) for bit in gates],
        "out": numbered(module.ports["role:out"]),
        "places": job["places"],
    }


def synthesized(job: Json, yosys: Yosys) -> Json:
    limit("CPU", _READING_SECONDS)
    source = read_sources(yosys, job)
    check_ports(source, job)
    check_drivers(source)
    job["places"] = {role: place(source.wires.get(name, {})) for role, name in job["ports"].items()}
    limit("CPU", job["max_seconds"])
    module = with_roles(source, job)
    yosys.load(with_taps(module, job) if "taps" in job else module)
    yosys.simplify()
    check_size(yosys.after("opt_clean").estimated_gates(), 2, job)
    check_registers(yosys.after("memory_map; opt_clean"), job)
    words = without_flip_flops(yosys.after("async2sync; dffunmap; simplemap t:$dff; opt_merge t:$_DFF_*; opt_clean"))
    yosys.load(words)
    gates = yosys.after("synth -booth -noabc -nofsm -top pe -run :check")  # Booth multipliers have far fewer gates.
    check_size(len(gates.cells), 2, job)
    flops, _ = gates_in_order(gates, job)  # ABC would hide a loop.
    mapped = yosys.after(f"setundef -undriven -zero; {_MAP_TO_GATES}; opt_clean")
    check_defined(yosys, words, flops, job)
    taps = {name: len(module.wires[name]["bits"]) for name in job.get("taps", ())}
    return netlist_fields(mapped, job) | ({"taps": taps} if taps else {})


def in_cells(job: Json, yosys: Yosys) -> Json:
    """Map a netlist to the cells of cells.lib, in the working folder, and add up their areas."""
    limit("CPU", job["max_seconds"])
    netlist, first_flop = job["netlist"], 2 + sum(job["netlist"]["widths"].values())
    first_gate = first_flop + len(netlist["next_state"])
    clock = first_gate + len(netlist["gates"])

    def cell(kind: str, inputs: dict[str, int], output: str, net: int) -> Json:
        wires = {port: [x if x > 1 else str(x)] for port, x in inputs.items()} | {output: [net]}
        return {
            "type": f"$_{kind}_",
            "port_directions": dict.fromkeys(inputs, "input") | {output: "output"},
            "connections": wires,
        }

    cells = [cell("DFF_P", {"C": clock, "D": x}, "Q", net) for net, x in enumerate(netlist["next_state"], first_flop)]
    cells += [
        cell(kind, dict(zip("ABS", x, strict=False)), "Y", net)
        for net, (kind, *x) in enumerate(netlist["gates"], first_gate)
    ]
    out: list[Bit] = [x if x > 1 else str(x) for x in netlist["out"]]
    empty = Module({"cells": {}, "netnames": {}, "ports": {}})
    yosys.load(empty.rebuilt(cells, {"inputs": [*range(2, first_flop), clock]}, {"out": out}))
    yosys.after(
        "dfflibmap -liberty cells.lib; abc -liberty cells.lib; opt_clean; tee -q -o area stat -liberty cells.lib"
    )
    text = Path("area").read_text("utf-8", "replace")
    if not (found := re.search(r"Chip area for module .*: ([\d.]+)", text)) or "is unknown" in text:
        raise DesignError(
            "it lacks cells, or their areas; it needs an inverter, a buffer, a NAND or a NOR, and a flip-flop"
        )
    return {"area": float(found[1])}


def limit(resource_name: str, most: int) -> None:
    """Limits hold for ABC too, and even if hwsim is killed. A lower limit of the user's stays."""
    if sys.platform != "win32":
        import resource

        kind = getattr(resource, f"RLIMIT_{resource_name}")
        with suppress(ValueError, OSError):
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text("utf-8"))
    limit("CORE", 0)
    limit("AS", job["max_bytes"])
    try:
        result = (in_cells if "netlist" in job else synthesized)(job, Yosys(folder))
    except DesignError as error:
        result = {"error": str(error)}
    (folder / "result.json").write_text(json.dumps(result), "utf-8")
    os._exit(0)  # Freeing a large design takes long.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
