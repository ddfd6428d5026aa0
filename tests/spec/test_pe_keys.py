"""The keys of a user's own PE: as typed, in files, and in layer rules."""

import json
import os
import shutil
from pathlib import Path

import pytest

import hwsim
from hwsim.errors import SpecError
from hwsim.pe.netlist import Netlist, netlist_of
from hwsim.spec import Spec, load_spec
from hwsim.spec.pe_keys import entries
from hwsim.spec.reading import parse_assignment

PORTS = {"a": "x", "b": "w", "acc": "c", "out": "y"}
MAC = {"pe.verilog": ["mac.sv"], "pe.top": "mac", "pe.ports": PORTS}
FILE = "pe:\n  verilog: [rtl/mac.sv]\n  include_dirs: rtl\n  top: mac\n  ports: {a: x, b: w, acc: c, out: y}\n"


@pytest.fixture(autouse=True)
def recipes(monkeypatch, tmp_path):
    """Yosys is left out: each recipe that it would get is noted, and gives a module of bare wires."""
    monkeypatch.chdir(tmp_path)
    asked = []

    def synthesize(recipe):
        asked.append(recipe)
        widths = {"a": 8, "b": int(recipe["parameters"].get("WB", 8))}
        widths |= {"acc": 32} if "acc" in recipe["ports"] else {}
        wires = {"next_state": [], "gates": [], "out": [*range(6, 14)] * 4, "places": {}}
        return netlist_of(Netlist.text_of(wires | {"widths": widths, "recipe": recipe}))

    monkeypatch.setattr("hwsim.spec.pe.synthesize", synthesize)
    return asked


def typed(base, *assignments):
    return load_spec(base, dict(map(parse_assignment, assignments)))


def parameters(spec, layer, kind="linear"):
    return spec.for_layer(layer, kind).pe.netlist.recipe["parameters"]


@pytest.mark.parametrize(
    ("sources", "ports"),
    [
        ("a.sv, b.sv", ["pe.ports=a=x,b=w,acc=c,out=y"]),
        ("[a.sv, b.sv]", ["pe.ports={a: x, b: w, acc: c, out: y}"]),
        ('["a.sv","b.sv"]', [f"PE.ports.{role}={port}" for role, port in PORTS.items()]),
    ],
)
def test_lists_and_maps_as_people_type_them(sources, ports, recipes):
    rest = "pe.top=mac", "pe.parameters.Low=4", "pe.defines=FAST,MODE=true", "pe.ties.mode=3'b101"
    typed("int8", f"pe.verilog={sources}", *ports, *rest)
    assert recipes == [
        {"verilog": [os.path.abspath("a.sv"), os.path.abspath("b.sv")], "include_dirs": [], "top": "mac"}
        | {"ports": PORTS, "parameters": {"Low": "4"}, "defines": {"FAST": "1", "MODE": "1"}, "ties": {"mode": 5}}
    ]


def test_a_map_keeps_its_other_entries_however_one_is_given():
    spec = load_spec("int8", MAC | {"pe.parameters": {"A": 1, "B": 2}})
    for changes in ({"pe.parameters.B": 3}, {"pe": {"parameters": {"B": 3}}}, {"pe.parameters": "B=3"}):
        assert entries(load_spec(spec, changes).pe.parameters) == {"A": "1", "B": "3"}
    assert entries(typed(spec, "pe.parameters.A=null").pe.parameters) == {"B": "2"}
    assert entries(typed(spec, "pe.parameters=null", "pe.parameters.C=1").pe.parameters) == {"C": "1"}
    assert entries(typed(spec, "pe.ports=a=w,b=x").pe.ports) == PORTS | {"a": "w", "b": "x"}
    assert entries(typed(spec, "pe.ports=a=p,b=q,out=r").pe.ports) == {"a": "p", "b": "q", "out": "r"}


def test_a_file_and_its_saved_copy_move_with_their_folder(tmp_path):
    Path("chip").mkdir()
    rule = "layers:\n  fc: {pe.verilog: other.sv}\n"
    Path("chip/chip.yaml").write_text(FILE + "  defines: {VERILOG: true}\n" + rule)
    chip = hwsim.accelerator("chip/chip.yaml")
    assert entries(chip.spec.pe.defines) == {"VERILOG": "1"}
    chip.save("chip/saved.yaml")
    chip.save("outside.yaml")
    assert load_spec("outside.yaml").to_dict() == chip.spec.to_dict()
    shutil.move("chip", "moved")
    for spec in map(load_spec, ("moved/chip.yaml", "moved/saved.yaml")):
        assert json.loads(spec.pe.verilog) == [str(tmp_path / "moved/rtl/mac.sv")]
        assert json.loads(spec.pe.include_dirs) == [str(tmp_path / "moved/rtl")]
        assert json.loads(spec.for_layer("fc", "linear").pe.verilog) == [str(tmp_path / "moved/other.sv")]
    assert "netlist" not in Path("moved/saved.yaml").read_text()


def test_what_hwsim_presets_prints_loads_again(hwsim_cli):
    Path("chip.yaml").write_text(FILE + "layers:\n  fc: {pe.parameters.A: 1}\n  head: {pe: null}\n")
    Path("again.yaml").write_text(hwsim_cli("presets chip.yaml").out)
    assert load_spec("again.yaml").to_dict() == load_spec("chip.yaml").to_dict()
    assert "pe" not in json.loads(hwsim_cli("presets int8 --json").out)


def test_rules_stack_entry_by_entry_and_follow_the_spec():
    rules = {"layers.block.pe.parameters.A": 1, "layers.*.fc.pe.parameters": {"B": 2}, "layers.head.pe": None}
    spec = load_spec("int8", MAC | {"pe.parameters": "A=0,C=3"} | rules)
    assert parameters(spec, "block.fc") == {"A": "1", "B": "2", "C": "3"}
    assert parameters(load_spec(spec, {"pe.parameters.C": 4}), "other.fc") == {"A": "0", "B": "2", "C": "4"}
    assert spec.for_layer("head", "linear").pe == Spec().pe
    cleared = typed(spec, "layers.stem.pe.parameters=null", "layers.stem.pe.parameters.D=1")
    assert parameters(Spec().updated(cleared.to_dict()), "stem") == {"D": "1"}


def test_a_pe_in_one_language_replaces_one_in_the_other():
    in_verilog = {f"layers.block.fc.{key}": value for key, value in MAC.items()}
    spec = load_spec("int8", {"layers.block.pe.model": lambda acc, a, b: acc} | in_verilog)
    assert [spec.for_layer(x, "linear").pe.name for x in ("stem", "block.conv", "block.fc")] == [None, "lambda", "mac"]


def test_sources_are_read_again_only_if_a_change_names_them(recipes):
    spec = load_spec("int8", MAC | {"layers.fc.pe.verilog": "other.sv"})
    stored = Spec().updated(spec.to_dict(without_code=True))
    load_spec(stored, {"array.rows": 4, "pe.products_per_cycle": 2}).for_layer("fc", "linear")
    assert stored == spec
    assert len(recipes) == 2
    load_spec(spec, {"pe.verilog": "mac.sv"})
    assert len(recipes) == 4


def test_a_pe_never_meets_codes_that_it_was_not_meant_for():
    narrow = MAC | {"layers.fc.weights.format": "int4", "layers.fc.pe.parameters.WB": 4}
    assert parameters(load_spec("int8", narrow), "fc") == {"WB": "4"}
    unsigned = load_spec("int8", MAC | {"inputs.format": "uint8"})
    with pytest.raises(SpecError, match="uint8 by uint8, but mac reads codes of uint8 and int8; give kind:matmul"):
        unsigned.for_layer("scores", "matmul")
    assert typed(unsigned, "layers.kind:matmul.pe=null").for_layer("scores", "matmul").pe.name is None
    assert parameters(typed(unsigned, "layers.kind:matmul.pe.parameters.S=0"), "scores", "matmul") == {"S": "0"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"pe.{setting}", "does nothing until pe.verilog is set")
            for setting in ("top: m", "ports.a: x", "parameters.W: 1", "defines: X", "ties: t=1", "latency: 1")
        ),
        ("pe.include_dirs: rtl", "does nothing until pe.verilog is set"),
        ("pe.products_per_cycle: 1/2", "does nothing until pe.model or pe.verilog is set"),
        (FILE + "  defines: {FAST: }", "pe.defines.FAST is empty; give it a value"),
        (FILE + "  ties: {mode: high}", "a tie is a whole number"),
        (FILE + "  parameters: {W: [1]}", "one line of Verilog"),
        (FILE + "  products_per_cycle: 1/0", "products_per_cycle: must be a valid number"),
        (FILE + "netlists: 5", "netlists is damaged"),
        ("pe: {verilog: {a: b}}", "a path, or a list of paths"),
        ("pe: {verilog: mac.sv}", "needs pe.top"),
    ],
)
def test_a_slip_gets_one_line(text, message):
    Path("chip.yaml").write_text(text)
    with pytest.raises(SpecError, match=message):
        load_spec("chip.yaml")
