"""What a Verilog PE may hold, what is refused, and what a spec cannot make Yosys do."""

import base64
import json
import re
import zlib
from importlib import metadata
from pathlib import Path

import numpy as np
import platformdirs
import pytest

import hwsim
from hwsim.errors import SpecError
from hwsim.pe import verilog
from hwsim.pe.netlist import Netlist

pytest.importorskip("pyosys")

PORTS = "input [7:0] a, b, input [15:0] acc, output logic [15:0] out"
ROLES = "a=a,b=b,acc=acc,out=out"
CLOCKED = {"ports": f"{PORTS}, input clk, rst", "pe.ports": f"{ROLES},clock=clk,reset=rst"}
OWN_SUM = {"ports": f"{PORTS}, input clk, ld", "pe.ports": f"{ROLES},clock=clk,load=ld"}
SUM = "assign out = acc + a + b;"
A, B, C = np.array([[1, 2, 3]]), np.array([[40], [50], [60]]), 700


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "cache")


def chip_of(body, ports=PORTS, path="pe.sv", **keys):
    """The body starts on line 2."""
    if body is not None:
        Path(path).write_text(f"module pe #(parameter N = 0, localparam L = 0) ({ports});\n{body}\nendmodule\n")
    given = {"pe.verilog": [path], "pe.top": "pe", "pe.ports": ROLES, "accumulator.bits": 16}
    return hwsim.accelerator("int8", given | keys)


def result_of(chip):
    fast, slow = (x.matmul(A, B, C).values.item() for x in (chip, hwsim.accelerator(chip.spec, kernels="reference")))
    assert fast == slow
    return fast


REFUSED = {
    "syntax": ("assign out = a +;", {}, "pe.sv, line 2: expected expression"),
    "missing top": (SUM, {"pe.top": "mac"}, "pe.top: the sources have no module mac"),
    "missing module": ("adder u(a, b, out);", {}, "line 2: unknown module 'adder'; list its file"),
    "black box": ("box u(out); endmodule (* blackbox *) module box(output [15:0] o);", {}, "line 2: box is a black"),
    "missing port": (SUM, {"pe.ports": "a=x,b=b,out=out"}, "line 1: pe.ports names the port x, and pe has a, b, acc"),
    "unmapped port": (SUM, {"pe.ports": "a=a,b=b,out=out"}, "line 1: the input acc of pe needs either a role"),
    "wide tie": (SUM, {"ports": f"{PORTS}, input m", "pe.ties": "m=2"}, "line 1: pe.ties: m has 1 bits, too few"),
    "wrong width": (SUM, {"accumulator.bits": 24}, "line 1: .* has 16 bits, and .* needs 24"),
    "no such parameter": (SUM, {"pe.parameters": "n=1"}, "pe.parameters: .*'n'"),
    "local parameter": (SUM, {"pe.parameters": "L=1"}, "pe.parameters: .*local"),
    "latch": ("always @* if (a[0]) out = b;", {}, "line 2: out is a latch"),
    "loop": ("assign out = a[0] ? b : ~out;", {}, "line 2: a combinational loop runs through out"),
    "two drivers": ("wire [7:0] s = a; assign s = b; assign out = s;", {}, "line 2: s has more than one driver"),
    "undriven": ("logic u; assign out = a ^ u;", {}, "line 2: out depends on a bit of u that nothing drives"),
    "x": ("assign out = a == 3 ? 'x : b;", {}, "line 2: out depends on an x or z .* a = 0x3"),
    "z": ("assign out = a == 3 ? 'z : b;", {}, "line 2: out depends on an x or z .* a = 0x3"),
    "x in a register": ("always @(posedge clk) if (a[0]) out <= a[1] ? 'x : b;", CLOCKED, "line 2: .* an x or z"),
    "index": ("logic [7:0] t[2] = '{5, 6}; assign out = t[a];", {}, "line 2: .* an index out of range"),
    "division": ("wire [1:0] q = a[1:0] / b[1:0]; assign out = q;", {}, "line 2: .* a division by zero"),
    "two clocks": ("always @(posedge a[0]) out <= b;", CLOCKED, "line 2: out is not clocked by clk itself"),
    "gated clock": ("wire g = clk & a[0]; always @(posedge g) out <= b;", CLOCKED, "line 2: .* gated clocks"),
    "two edges": ("logic r; always @(negedge clk) r <= a; always @(posedge clk) out <= r;", CLOCKED, "other edge"),
    "short latency": ("always @(posedge clk) out <= a ^ b;", CLOCKED, "line 1: .* set pe.latency to 1"),
    "wrong reset level": ("assign out = rst ? a : 0;", CLOCKED, "does not depend on the operands"),
    "flag without a reset": (
        "logic f; always @(posedge clk) begin if (a[0]) f <= 1; out <= ld ? acc : out ^ a ^ b ^ f; end",
        OWN_SUM,
        "line 1: the output keeps something of the last sum",
    ),
    "counter with an initial value": (
        "logic n = 0; always @(posedge clk) begin n <= !n; out <= ld ? acc : out ^ a ^ b ^ n; end",
        OWN_SUM,
        "line 1: the output keeps something of the last sum",
    ),
    "multiplier that holds its product": (
        "always @(posedge clk) if (rst) out <= 0; else if (a != 0) out <= a * b;",
        {
            "ports": "input [7:0] a, b, output logic [15:0] out, input clk, rst",
            "pe.ports": "a=a,b=b,out=out,clock=clk,reset=rst",
        },
        "line 1: the output holds the last product",
    ),
    "skewed operands": (
        "logic [7:0] r; always @(posedge clk) begin r <= b; out <= ld ? acc : out ^ a ^ r; end",
        OWN_SUM | {"pe.latency": 2},
        "a and b take 1 and 2 cycles",
    ),
    "late high half": (
        "logic [7:0] r; always @(posedge clk) begin r <= a & b; out <= ld ? acc : out ^ {r, a | b}; end",
        OWN_SUM,
        "set pe.latency to 2",
    ),
    "huge multiplier": ("wire [1023:0] x = {128{a}}, y = {128{b}}; assign out = ^(x * y);", {}, "limit of 50,000"),
    "huge memory": ("logic [15:0] t[16384]; assign out = t[acc[13:0]];", {}, "limit of 50,000"),
    "huge generate loop": ("for (genvar i = 0; i < 1 << 30; i++) wire w = a[0];", {}, "line 2: generate loop"),
}


@pytest.mark.parametrize(("body", "keys", "message"), REFUSED.values(), ids=REFUSED)
def test_a_faulty_design_gets_one_line(body, keys, message):
    with pytest.raises(SpecError, match=message) as refusal:
        chip_of(body, **keys)
    assert str(refusal.value).isprintable()


ACCEPTED = {
    "an x that cannot be chosen": ("logic u; assign out = acc + b + (a > b && a < b ? u : a);", {}),
    "ascending ports and structs": (
        "assign out = acc + {a[0:3], a[4:7]} + {b.high, b.low};",
        {"ports": "input [0:7] a, input struct packed {logic [3:0] high, low;} b, input [15:0] acc, output [0:15] out"},
    ),
    "a valid bit and a tied mode": (
        "logic v, m; logic [8:0] s;\n"
        "always @(posedge clk) begin v <= !rst; m <= mode; s <= m ? a + b : a * b; if (v) out <= acc + s; end",
        CLOCKED | {"ports": f"{PORTS}, input clk, rst, mode", "pe.ties": "mode=1", "pe.latency": 2},
    ),
    "a load that is delayed, and its value is not": (
        "logic l; logic [8:0] s; always @(posedge clk) begin l <= ld; s <= a + b; out <= l ? acc : out + s; end",
        OWN_SUM | {"pe.latency": 2},
    ),
    "a cell with a power pin": (
        "wire vdd = 1; add u(a, b, acc, vdd, out); endmodule\n"
        f"module add(input [7:0] a, b, input [15:0] acc, inout vdd, output [15:0] out); {SUM}",
        {},
    ),
    "an input that is wider than it need be": (SUM, {"ports": PORTS.replace("[15:0] acc", "[31:0] acc")}),
    "the simulator's branch": (f"`ifdef SYNTHESIS\nassign out = a;\n`else\n{SUM}\n`endif", {}),
    "the synthesis branch": (f"`ifdef SYNTHESIS\n{SUM}\n`else\nassign out = a;\n`endif", {"pe.defines": "SYNTHESIS"}),
    "code for simulation": (f"{SUM}\n// synopsys translate_off\ninitial $stop($time);\n// synopsys translate_on", {}),
}


@pytest.mark.parametrize(("body", "keys"), ACCEPTED.values(), ids=ACCEPTED)
def test_other_ways_to_write_a_sum(body, keys):
    assert result_of(chip_of(body, **keys)) == C + A.sum() + B.sum()


def test_a_source_as_windows_saves_it_under_an_odd_name():
    path = Path("my rtl; !touch made, $HOME/-f größe.sv")
    path.parent.mkdir()
    path.write_bytes(b"\xef\xbb\xbf// M\xfcller, 5 \xb5m\r\n" + f"module pe({PORTS});\r\n{SUM}\r\nendmodule".encode())
    assert result_of(chip_of(None, path=path)) == C + A.sum() + B.sum()
    assert not list(Path().rglob("made*"))


@pytest.mark.parametrize(
    ("body", "keys"),
    [
        (SUM, {"pe.top": "pe; write_json made"}),
        (SUM, {"pe.verilog": ["-f made"]}),
        (SUM, {"pe.parameters": {"N": "1; write_json made; !touch made"}}),
        (SUM, {"pe.parameters": {"N": "1\n!touch made"}}),
        ("assign out = `D;", {"pe.defines": {"D": "1; !touch made --diag-json made"}}),
        (f'{SUM} initial $system("touch made");', {}),
        (f'{SUM} logic t[2] = \'{{0, 1}}; initial $writememh("made", t);', {}),
        (f'{SUM} initial $fclose($fopen("made", "w"));', {}),
    ],
)
def test_a_spec_cannot_run_a_program_or_write_a_file(body, keys):
    with pytest.raises(SpecError):
        chip_of(body, **keys)
    assert [path.name for path in Path().iterdir()] == ["pe.sv"]


def test_a_missing_yosys_names_the_extra(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version(name.replace("pyosys", "not-installed")))
    with pytest.raises(SpecError, match=re.escape('pip install ".[verilog]"')):
        chip_of(SUM)


def test_the_cache_follows_included_files_and_tables(monkeypatch):
    runs, run_yosys = [], verilog._run_yosys
    monkeypatch.setattr(verilog, "_run_yosys", lambda job: runs.append(job) or run_yosys(job))
    Path("inc").mkdir()
    body = '`include "k.svh"\nlogic [7:0] t[1]; initial $readmemh("t.hex", t); assign out = (a & b) + `K + t[0];'

    def after(changes):
        for name, text in changes.items():
            Path(name).write_text(text)
        chip = chip_of(body, **{"pe.include_dirs": ["inc"]})
        return hwsim.accelerator(chip.spec, kernels="reference").matmul([[0]], [[0]]).values.item(), len(runs)

    assert after({"inc/k.svh": "`define K 1\n", "t.hex": "10"}) == (17, 1)
    assert after({}) == (17, 1)
    assert after({"t.hex": "20"}) == (33, 2)
    assert after({"inc/k.svh": "`define K 2\n"}) == (34, 3)
    assert after(dict.fromkeys(Path("cache/netlists").iterdir(), "damaged")) == (34, 4)


def test_a_table_with_a_computed_name_is_not_cached():
    Path("t.hex").write_text("10")
    chip_of('logic [7:0] t[1]; initial $readmemh({"t", ".hex"}, t); assign out = a ^ t[0];')
    assert not Path("cache").exists()


def test_a_damaged_netlist_is_refused():
    stored = chip_of(SUM).spec.to_dict(without_code=True)
    text = stored["netlists"][0]
    fields = json.loads(zlib.decompress(base64.b64decode(text.partition(":")[2])))
    changes = [
        {"gates": [["AND", 0, 999], *fields["gates"]]},
        {"gates": [["CALL", 0, 1], *fields["gates"]]},
        {"gates": [["AND", 0], *fields["gates"]]},
        {"out": [-1] * 16},
        {"out": []},
        {"next_state": [1.0]},
        {"widths": {"a": 8, "b": 24}},
        {"widths": fields["widths"] | {"a": 1 << 40}},
        {"places": {"out": 1}},
    ]
    flipped = text[:60] + text[60:70].swapcase() + text[70:]
    for damaged in (text[:-8], flipped, *(Netlist.text_of(fields | change) for change in changes)):
        with pytest.raises(SpecError, match="netlist is damaged"):
            hwsim.accelerator(stored | {"netlists": [damaged]})
    Path("pe.sv").unlink()
    assert result_of(hwsim.accelerator(stored)) == C + A.sum() + B.sum()


def test_an_accumulator_that_ignores_repeats_is_not_taken_for_a_multiplier():
    body = "always @(posedge clk) if (rst) out <= 0; else if (a + b > out) out <= a + b;"
    ports = "input [7:0] a, b, output logic [15:0] out, input clk, rst"
    chip = chip_of(body, ports, **{"pe.ports": "a=a,b=b,out=out,clock=clk,reset=rst"})
    assert chip.matmul([1, 9, 3], [40, 50, 6]).values == 59
