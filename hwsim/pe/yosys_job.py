"""Synthesizes one module. It runs as a process of its own, since Yosys ends the process on an error.

It reads job.json in the folder that it is given, and writes result.json there: a netlist's fields, or an error.
A user's names and paths reach only slang, each as one argument. They are never part of a Yosys command.
"""

import itertools
import json
import re
import sys
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Bit = int | str
"""A net's number, or "0", "1", "x" or "z"."""
_UNDRIVEN = "undriven:nets"
_SLANG_OPTIONS = ("--single-unit", "--ignore-timing", "--ignore-assertions", "--compat", "vcs", "--diag-abs-paths")


class DesignError(Exception):
    pass


def place(thing: Json) -> str:
    """Such as 'mac.sv, line 12: ', if Yosys knows it."""
    sources = [x for x in thing.get("attributes", {}).get("src", "").split("|") if "techmap.v" not in x]
    found = re.fullmatch(r"(.*):(\d+)[\d.-]*", sources[0]) if sources else None
    return f"{Path(found[1]).name}, line {found[2]}: " if found else ""


def bits_of(cell: Json, direction: str) -> list[Bit]:
    directions = cell.get("port_directions", {})
    return [bit for port, bits in cell["connections"].items() if directions.get(port) == direction for bit in bits]


def named_net(module: Json, bits: list[Bit]) -> tuple[str, str]:
    """The place and the name of a wire of the user's that has one of these bits."""
    nets = [(name, net) for name, net in module["netnames"].items() if set(bits) & set(net["bits"])]
    name, net = min(nets, key=lambda pair: pair[1]["hide_name"], default=("", {"hide_name": 1}))
    return place(net), "a net" if net["hide_name"] else name


def with_roles(module: Json, job: Json) -> Json:
    """The module with its ties made, only the mapped ports, and one more input for the nets that nothing drives."""
    ports, roles, ties, top = module["ports"], job["ports"], job["ties"], job["top"]
    known = ", ".join(ports)
    for key, name in [*(("pe.ports", name) for name in roles.values()), *(("pe.ties", name) for name in ties)]:
        if name not in ports:
            raise DesignError(f"{place(module)}{key} names the port {name}, and {top} has only {known}")
    for name, port in ports.items():
        where, wanted = place(module["netnames"].get(name, {})), "output" if name == roles["out"] else "input"
        if (name in roles.values() or name in ties) and port["direction"] != wanted:
            raise DesignError(f"{where}{name} is an {port['direction']} of {top}, and is used as an {wanted}")
        if port["direction"] != "output" and (name in roles.values()) == (name in ties):
            raise DesignError(f"{where}the input {name} of {top} needs either a role in pe.ports or a value in pe.ties")
    tied: dict[Bit, Bit] = {}
    for name, value in ties.items():
        bits = ports[name]["bits"]
        if not -(1 << len(bits) - 1) <= value < 1 << len(bits):
            raise DesignError(
                f"{place(module['netnames'][name])}pe.ties: {name} has {len(bits)} bits, too few for {value}"
            )
        tied |= {bit: str(value >> i & 1) for i, bit in enumerate(bits)}
    cells = module["cells"].values()
    driven = [bit for name, port in ports.items() if port["direction"] == "input" for bit in port["bits"]]
    driven = [bit for bit in driven + [bit for cell in cells for bit in bits_of(cell, "output")] if type(bit) is int]
    if twice := [bit for bit, same in itertools.groupby(sorted(driven)) if len(list(same)) > 1]:
        raise DesignError("{}{} has more than one driver".format(*named_net(module, twice[:1])))
    read = {bit for cell in cells for bit in bits_of(cell, "input")} | set(ports[roles["out"]]["bits"])
    undriven = sorted(bit for bit in read - set(driven) if type(bit) is int)
    if any(bit in ("x", "z") for bit in ports[roles["out"]]["bits"]):
        raise DesignError(f"{place(module['netnames'][roles['out']])}some bits of {roles['out']} are not driven")
    for holder in (*(cell["connections"] for cell in cells), *module["netnames"].values(), *ports.values()):
        for key, bits in holder.items():
            if isinstance(bits, list):
                holder[key] = [tied.get(bit, bit) for bit in bits]
    # No name of the user's can meet these, which have a colon.
    mapped = {f"role:{role}": ports[name] for role, name in roles.items()}
    return module | {"ports": mapped | {_UNDRIVEN: {"direction": "input", "bits": undriven}}}


def estimated_gates(module: Json) -> int:
    """Of a design in words, before the slow steps."""
    total = 0
    for cell in module["cells"].values():
        widths = {port: len(bits) for port, bits in cell["connections"].items()}
        if cell["type"] in ("$mul", "$div", "$mod", "$divfloor", "$modfloor", "$pow"):
            total += 3 * widths["A"] * widths["B"]
        elif cell["type"].startswith("$mem"):
            total += len(cell["parameters"].get("INIT", "")) // 8
        else:
            total += max(widths.values(), default=0)
    return total


def check_registers(module: Json, job: Json) -> None:
    clock, edges = module["ports"].get("role:clock", {"bits": []})["bits"], set()
    for cell in module["cells"].values():
        where, name = named_net(module, cell["connections"].get("Q", []))
        where = place(cell) or where
        if cell["type"].startswith(("$_DLATCH", "$_SR_")):
            raise DesignError(f"{where}{name} is a latch; assign it on every path, or give it a clock")
        if "Q" not in cell["connections"]:
            continue
        if not clock:
            raise DesignError(f"{where}{name} is a register, so pe.ports needs the role clock, and not a tie")
        edges.add(cell["type"].split("_")[2][0])
        if cell["connections"].get("C") != clock or len(edges) > 1:
            raise DesignError(
                f"{where}the design has several clocks: {name} is not on the one edge of {job['ports']['clock']}"
            )


def in_order(module: Json, job: Json, undriven: list[tuple[str, str]]) -> Json:
    """The fields of a `Netlist`, with only what the output depends on."""
    ports = {name.removeprefix("role:"): port["bits"] for name, port in module["ports"].items()}
    inputs = {role: ports[role] for role in job["ports"] if role not in ("out", "clock")}
    drivers = {bit: cell for cell in module["cells"].values() for bit in bits_of(cell, "output")}
    flops: list[Bit] = []
    gates: list[Bit] = []
    done: set[Bit] = {"0", "1", "x", *(bit for bits in inputs.values() for bit in bits)}
    roots = list(ports["out"])
    for root in roots:
        path, on_path = [root] * (root not in done), {root}
        while path:
            if (cell := drivers.get(bit := path[-1])) is None:
                if bit in ports.get("clock", ()):
                    raise DesignError(f"the clock {job['ports']['clock']} is also used as data")
                lost = ports.get(_UNDRIVEN, [])
                where, name = undriven[lost.index(bit)] if bit in lost else named_net(module, [bit])
                raise DesignError(f"{where}{job['ports']['out']} depends on {name}, which nothing drives")
            is_flop = "Q" in cell["connections"]
            if not is_flop and cell["type"].strip("$_") not in job["gates"]:
                raise DesignError(f"{place(cell)}the cell {cell['type']} is no plain logic, and cannot be simulated")
            waiting = [] if is_flop else [x for x in bits_of(cell, "input") if x not in done]
            if waiting and waiting[0] in on_path:
                where, name = named_net(module, path[path.index(waiting[0]) :])
                raise DesignError(f"{place(cell) or where}a combinational loop runs through {name}")
            if waiting:
                path.append(waiting[0])
                on_path.add(waiting[0])
                continue
            done.add(path.pop())
            on_path.discard(bit)
            (flops if is_flop else gates).append(bit)
            roots += cell["connections"]["D"] if is_flop else []
    nets = itertools.chain(("0", "1"), *inputs.values(), flops, gates)
    number: dict[Bit, int] = {"x": 0} | {bit: i for i, bit in enumerate(nets)}

    def gate(cell: Json) -> list[Any]:
        wires = cell["connections"]
        return [cell["type"].strip("$_"), *(number[wires[port][0]] for port in "ABS" if port in wires)]

    return {
        "widths": {role: len(bits) for role, bits in inputs.items()},
        "next_state": [number[drivers[bit]["connections"]["D"][0]] for bit in flops],
        "gates": [gate(drivers[bit]) for bit in gates],
        "out": [number[bit] for bit in ports["out"]],
    }


def check_size(count: int, most: int, job: Json) -> None:
    if count > most:
        raise DesignError(
            f"{job['top']} has about {count:,} gates, past the limit of {job['max_gates']:,}; "
            "tie its modes in pe.ties, or take fewer products at a time"
        )


def synthesized(job: Json, folder: Path) -> Json:
    from pyosys import libyosys as yosys

    design, exchange, most = yosys.Design(), folder / "design.json", job["max_gates"]

    def after(script: str) -> Json:
        yosys.run_pass(script, design)
        yosys.Pass.call(design, ["write_json", str(exchange)])
        module: Json = next(iter(json.loads(exchange.read_text("utf-8", "replace"))["modules"].values()))
        return module

    options = [word for name, value in job["parameters"].items() for word in ("-G", f"{name}={value}")]
    options += [word for name, value in job["defines"].items() for word in ("-D", f"{name}={value}")]
    options += [word for path in job["include_dirs"] for word in ("-I", path)]
    yosys.Pass.call(design, ["read_slang", *_SLANG_OPTIONS, "--top", job["top"], *options, *job["verilog"]])
    source = after("flatten; memory_collect; delete t:$print t:$check t:$scopeinfo")
    places = {role: place(source["netnames"].get(name, {})) for role, name in job["ports"].items()}
    module = with_roles(source, job)
    exchange.write_text(json.dumps({"modules": {"pe": module}}), "utf-8")
    design = yosys.Design()
    yosys.Pass.call(design, ["read_json", str(exchange)])
    check_size(estimated_gates(after("opt -fast -keepdc; wreduce -keepdc; opt_clean")), 2 * most, job)
    check_registers(gates := after("synth -flatten -noabc -nofsm -top pe -run :check"), job)
    names = {
        bit: (place(net), name)
        for name, net in module["netnames"].items()
        if not net["hide_name"]
        for bit in net["bits"]
    }
    undriven = [names.get(bit, ("", "a net")) for bit in module["ports"][_UNDRIVEN]["bits"]]
    check_size(len(gates["cells"]), 2 * most, job)
    in_order(after("async2sync; dffunmap; techmap; opt_clean"), job, undriven)  # ABC would hide a loop.
    fields = in_order(after("abc -g AND,OR,XOR,MUX,ANDNOT,ORNOT,NAND,NOR,XNOR; opt_clean"), job, undriven)
    check_size(len(fields["gates"]) + len(fields["next_state"]), most, job)
    return fields | {"places": places}


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text("utf-8"))
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (job["max_bytes"], job["max_bytes"]))
        resource.setrlimit(resource.RLIMIT_CPU, (job["max_seconds"], job["max_seconds"]))  # Even if hwsim is killed.
    try:
        result = synthesized(job, folder)
    except DesignError as error:
        result = {"error": str(error)}
    (folder / "result.json").write_text(json.dumps(result), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
