"""A Verilog PE's nets: faults in them, their toggles, and the area of their gates."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

import hwsim
from hwsim.errors import SpecError
from hwsim.explore.costs import costs
from hwsim.explore.energy import EnergyTable
from hwsim.pe.activity import toggles
from tests.support import ROOT

EXAMPLES = ROOT / "examples/pe"
RNG = np.random.default_rng(0)
A, B = RNG.integers(-128, 128, (5, 7)), RNG.integers(-128, 128, (7, 4))
SMALL = {"array.rows": 3, "array.cols": 2}


def chip(name, changes=None):
    return hwsim.accelerator(EXAMPLES / f"{name}.yaml", changes)


@pytest.mark.parametrize(
    ("net", "site", "fields"),
    [
        ("sum_o", "sum", {"kind": "stuck_1", "pe": [1, 0], "bit": 9}),
        ("w", "weight", {"kind": "stuck_0", "pe": [2, 1], "bit": 6}),
        ("sum_o", "sum", {"kind": "flip", "pe": [1, 1], "bit": 9, "cycle": 7}),
        ("sum_o", "sum", {"kind": "flip", "rate": 0.1, "bit": 9}),
    ],
)
def test_a_fault_in_a_net_equals_that_in_the_register_which_it_is(net, site, fields):
    exact = SMALL | {"accumulator": {"bits": 24, "overflow": "wrap"}, "array.timing": "broadcast"}
    own = chip("lower_or", exact | {"pe.parameters.LOW": 0, "faults": [fields | {"site": "net", "net": net}]})
    expected = hwsim.accelerator("int8", exact | {"faults": [fields | {"site": site}]}).matmul(A, B).values
    assert (expected != A @ B).any()
    for kernels in ("vector", "reference"):
        assert np.array_equal(own.using(kernels).matmul(A, B).values, expected)


def test_a_stuck_bit_inside_a_pe_that_keeps_its_sum(tmp_path):
    fault = {"site": "net", "net": "x", "kind": "stuck_1", "pe": [2, 1], "bit": 3}
    faulty, expected = chip("pipelined_mac", SMALL | {"faults": [fault]}), A @ B
    expected[2::3, 1::2] = ((A | 8) @ B)[2::3, 1::2]
    for kernels in ("vector", "reference"):
        assert np.array_equal(faulty.using(kernels).matmul(A, B).values, expected)
    sim, x = hwsim.compile(torch.nn.Linear(7, 4), faulty, [torch.randn(8, 7)]), torch.randn(3, 7)
    sim.save(tmp_path / "faulty.hwsim")
    assert torch.equal(hwsim.load(tmp_path / "faulty.hwsim")(x), sim(x))


def test_an_unknown_net_is_refused_with_those_that_there_are():
    with pytest.raises(SpecError, match=r"lower_or has no net prodcut; it has product, "):
        chip("lower_or", {"faults": [{"site": "net", "net": "prodcut", "kind": "stuck_0", "pe": [0, 0]}]})


GATES = {"NOT": "~{0}", "MUX": "{2} ? {1} : {0}", "ANDNOT": "{0} & ~{1}", "ORNOT": "{0} | ~{1}"}
GATES |= {"AND": "{0} & {1}", "OR": "{0} | {1}", "XOR": "{0} ^ {1}"}
GATES |= {"NAND": "~({0} & {1})", "NOR": "~({0} | {1})", "XNOR": "~({0} ^ {1})"}


def toggles_in_icarus(netlist, cycles, folder):
    """Each net is a wire of its own, and inputs change with the flip-flops, so a waveform has one value a cycle."""
    bits = [(role, bit) for role, width in netlist.widths.items() for bit in range(width)]
    first_flop = 2 + len(bits)
    first_gate = first_flop + len(netlist.next_state)
    lines = ["module top; wire n0 = 0, n1 = 1;", *(f"reg n{net} = 0;" for net in range(2, first_gate))]
    for net, (kind, *inputs) in enumerate(netlist.gates, first_gate):
        lines.append(f"wire n{net} = {GATES[kind].format(*(f'n{x}' for x in inputs))};")
    lines.append('initial begin $dumpfile("top.vcd"); $dumpvars;')
    for number, ports in enumerate(cycles):
        lines += [f"n{net} <= {ports[role] >> bit & 1};" for net, (role, bit) in enumerate(bits, 2)]
        lines += [f"n{net} <= n{x};" for net, x in enumerate(netlist.next_state, first_flop) if number] + ["#1;"]
    (folder / "top.v").write_text("\n".join([*lines, "end endmodule"]))
    for command in (["iverilog", "-o", "top", "top.v"], ["vvp", "-n", "top"]):
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    text, levels, count = (folder / "top.vcd").read_text(), {}, 0
    names = re.findall(r"\$var \w+ 1 (\S+) ", text)
    for level, name in re.findall(r"^([01])(\S+)$", text, re.MULTILINE):
        count += names.count(name) * (levels.get(name, level) != level)
        levels[name] = level
    return count


@pytest.mark.parametrize("name", ["lower_or", "pipelined_mac"])
def test_toggles_equal_those_in_icarus_waveform(name, tmp_path):
    if not shutil.which("iverilog"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("iverilog is not installed")
    netlist = chip(name).spec.pe.netlist
    copies = [
        [
            {role: int(RNG.integers(1 << bits)) for role, bits in netlist.widths.items()} | {"reset_n": 1}
            for _ in range(40)
        ]
        for _ in range(2)
    ]
    expected = sum(toggles_in_icarus(netlist, cycles, tmp_path) for cycles in copies)
    assert toggles(netlist, list(zip(*copies, strict=True))) == expected > 10_000


@pytest.mark.parametrize("name", ["lower_or", "pipelined_mac"])
def test_toggles_follow_the_operands(name):
    torch.manual_seed(0)
    sim, counts = hwsim.compile(torch.nn.Linear(40, 6), chip(name), [torch.randn(4, 40, 40)]), []
    for x in (torch.randn(1, 40, 40), torch.zeros(1, 40, 40)):
        sim.reset()
        sim(x)
        counts.append(costs(sim, EnergyTable({"toggle": 2})).total)
    assert counts[0].energy == 2 * counts[0].toggles > 2.2 * counts[1].toggles
    assert 0.1 < counts[0].toggles / counts[0].macs / len(sim.program.spec.pe.netlist.gates) < 0.7


def library(scale):
    def cell(name, area, inputs, function):
        pins = "".join(f"pin({pin}) {{ direction: input; }} " for pin in inputs)
        return (
            f'cell({name}) {{ area: {area * scale}; {pins} pin(Y) {{ direction: output; function: "{function}"; }} }}'
        )

    flip_flop = cell("DFF", 1000, "CD", "IQ").replace(
        "{ area", '{ ff(IQ, IQN) { clocked_on: "C"; next_state: "D"; } area'
    )
    gates = cell("BUF", 1, "A", "A"), cell("INV", 1, "A", "!A"), cell("NAND", 2, "AB", "!(A&B)")
    return "\n".join(["library(cells) {", *gates, flip_flop, "}"])


def test_a_liberty_file_gives_the_area(tmp_path):
    sim, path = (
        hwsim.compile(torch.nn.Linear(7, 4), chip("pipelined_mac"), [torch.randn(8, 7)]),
        tmp_path / "my cells.lib",
    )
    path.write_text(library(0.5))
    counted = costs(sim, liberty=path)
    gates, flip_flops, area = counted.pe.values()
    assert flip_flops == 16 + 24
    assert 2 * gates < 2 * area - 1000 * flip_flops < 12 * gates
    assert counted.area_mm2 == pytest.approx(256 * area / 1e6)
    path.write_text("library(cells) { }")
    with pytest.raises(SpecError, match=r"my cells\.lib cannot give pipelined_mac an area"):
        costs(sim, liberty=path)
