"""Whole networks on a user's own PE: reports, saved programs, sweeps, exports, traces and training."""

import csv
import json
import os
import pickle
import re
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import hwsim
from hwsim.compress import prepare
from hwsim.datapaths.timing import Sizes, Tiling
from hwsim.errors import FileError, OperandError, SpecError
from hwsim.explore.sizing import size
from hwsim.explore.sweep import sweep
from hwsim.explore.sweep.fingerprint import fingerprint
from hwsim.explore.sweep.points import _moved
from hwsim.frontend.capture import Capture
from hwsim.frontend.pipeline import simulation
from hwsim.models.dataset import Dataset
from hwsim.spec import load_spec
from hwsim.spec.sections import PeArray
from hwsim.verify.exports import open_export, write_export
from hwsim.verify.vectors import Workload, directed
from tests.frontend import test_language

pytest.importorskip("pyosys")

MODULE = """
`include "zero.svh"
module mac #(parameter LOW = 0, ADD = 0) (input signed [3:0] x, w, input signed [15:0] c, output signed [15:0] y);
  wire signed [15:0] p = x * w;
  assign y = c + (p >>> LOW <<< LOW) + ADD + `ZERO;
endmodule
"""
PLUGIN = """
import hwsim
def signed(code): return code - (code >> 3 << 4)
@hwsim.register_pe
def truncating(acc, a, b): return acc + (signed(a) * signed(b) >> 1 << 1)
"""
INT4 = {"inputs.format": "int4", "weights.format": "int4", "accumulator.bits": 16, "accumulator.overflow": "wrap"}
INT4 |= {"array.rows": 4, "array.cols": 4}
X = torch.randn(8, 2, 4, 4, generator=torch.Generator().manual_seed(0))
DATA = Dataset.from_arrays(X.numpy(), np.arange(8) % 3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(2, 3, 3, padding=1), nn.Linear(16, 3)

    def forward(self, x):
        y = self.conv(x).relu().flatten(2)
        return self.fc((y @ y.transpose(1, 2)).softmax(-1) @ y).mean(1)


def signed(code):
    return code - (code >> 3 << 4)


def truncating(acc, a, b):
    return acc + (signed(a) * signed(b) >> 1 << 1)


def largest_code(acc, a, b):
    return max(acc, a & 0x3FFF, b & 0x3FFF) if acc < 0x4000 else 0xFE01


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="module")
def on(net):
    capture = Capture(net, [X])
    capture.keep_batches()
    return lambda changes, preset="int8": simulation(
        capture, hwsim.accelerator(preset, (INT4 if preset == "int8" else {}) | changes)
    )


@pytest.fixture(scope="module")
def rtl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rtl")
    (folder / "mac.sv").write_text(MODULE)
    (folder / "zero.svh").write_text("`define ZERO 0\n")
    return folder


@pytest.fixture(scope="module")
def verilog(rtl):
    return {"pe.verilog": rtl / "mac.sv", "pe.top": "mac", "pe.ports": "a=x,b=w,acc=c,out=y", "pe.parameters.LOW": 1}


@pytest.fixture(params=["python", "verilog"])
def pe(request, verilog):
    return verilog if request.param == "verilog" else {"pe.model": truncating}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X.numpy())


def sums(sim):
    return {layer.name: layer for layer in sim.trace(X).layers}


def test_each_layer_follows_the_pe_and_counts_its_inexact_sums(on, pe):
    sim = on(pe)
    sim(X)
    document = json.loads(json.dumps(sim.report().to_dict()))
    for trace, layer in zip(sums(sim).values(), document["layers"], strict=True):
        work = Workload.from_trace(trace)
        a, b, bias = (work.tensors[name].stored.astype(np.int64) for name in ("inputs", "weights", "bias"))
        products = a[..., None] * b[:, None]
        assert np.array_equal(work.tensors["accumulators"].stored, (products >> 1 << 1).sum(2) + bias)
        is_inexact = (products & 1).any(2)
        assert (trace.overflows, layer["overflows"]) == (None, None)
        assert (trace.inexact, layer["inexact_share"]) == (is_inexact.sum(), is_inexact.mean())
    assert document["overflows"] is None
    assert re.search(r"all layers .* unknown +\d+\.\d\d%", str(sim.report()))


def test_a_float_pe_hides_its_underflows_and_keeps_its_own_nan(on):
    sim = on({"pe.model": largest_code, "product.format": None}, "fp16")
    conv = sums(sim)["conv"]
    assert (conv.underflows, sim.report().to_dict()["underflows"]) == (None, None)
    hwsim.register_pe(largest_code)
    [case] = write_export("out", [Workload.from_trace(conv)]).cases
    assert 0xFE01 in case.in_file_order("accumulators")


def test_a_language_model_gives_the_same_logits_with_its_cache():
    sim = test_language.compiled("gpt2", changes=INT4 | {"pe.model": truncating, "layers.kind:matmul.pe": None})
    ids = test_language.IDS[:1, :6]
    assert torch.equal(test_language.decoded(sim, ids)[0], sim.logits(ids))
    assert {(x.kind, x.overflows is None) for x in sim.report().layers} == {("linear", True), ("matmul", False)}


def test_a_saved_program_needs_neither_yosys_nor_the_sources(on, verilog, monkeypatch, hwsim_cli):
    sim = on(verilog | {"layers.kind:linear.pe.parameters.LOW": 0, "layers.fc.pe.parameters.ADD": 1})
    sim.save("net.hwsim")
    monkeypatch.setattr("hwsim.spec.pe.synthesize", None)
    hwsim.spec.model._resolved.cache_clear()
    loaded = hwsim.load("net.hwsim").on({"array.rows": 2})
    assert torch.equal(loaded(X), sim(X))
    exact = sums(sim.on({"layers.fc.pe": None}))["fc"].accumulators
    assert np.array_equal(sums(loaded)["fc"].accumulators, exact + 16)
    Path("energy.yaml").write_text("mac: 1\n")
    result = hwsim_cli("run net.hwsim --data x.npy --energy energy.yaml --report run.html")
    assert "Overflows inside your PE cannot be seen" in result.out
    assert re.search("overflows.{0,40}unknown|unknown.{0,40}overflows", Path("run.html").read_text(), re.DOTALL)


def test_a_worker_needs_neither_the_sources_nor_the_plug_in(on, verilog, monkeypatch):
    """A format of the spec's own makes the worker build the spec again."""
    rules = {"layers.kind:linear.pe.parameters.LOW": 0, "layers.fc.pe.parameters.ADD": 1}
    spare = {"formats": {"spare": [-1, 0, 0.5, 1]}}
    point = on({}).on(verilog | rules | spare | {"layers.conv.pe.model": truncating})
    parcel = pickle.dumps((on({}), point.program.spec))
    monkeypatch.setattr("hwsim.spec.pe.synthesize", None)
    hwsim.spec.model._resolved.cache_clear()
    assert torch.equal(_moved(*pickle.loads(parcel))(X), point(X))


def test_a_python_pe_is_not_saved_and_says_so_before_the_work(on, hwsim_cli):
    with pytest.raises(FileError, match="truncating is Python code"):
        on({"layers.fc.pe.model": truncating}).save("net.hwsim")
    Path("pe.py").write_text(PLUGIN)
    for command in ("run", "export --out out"):
        result = hwsim_cli(f"{command} missing.py:net --plugin pe.py --set pe.model=truncating --save net.hwsim")
        assert "truncating is Python code" in result.err


def test_no_command_replaces_a_source(rtl, hwsim_cli):
    result = hwsim_cli(f"run digits-resnet --save {rtl / 'zero.svh'} --force")
    assert "would replace a Verilog source" in result.err


def test_a_device_is_refused_as_an_output_before_the_work(hwsim_cli):
    assert "takes a file" in hwsim_cli(f"sweep missing.py:net --csv {os.devnull}").err


def test_directed_vectors_leave_out_the_starts_that_a_pe_cannot_load():
    Path("own.sv").write_text(
        "module own (input k, r, input [3:0] x, w, output logic [15:0] y);\n"
        "  always_ff @(posedge k) y <= r ? 0 : y ^ {x, w};\nendmodule\n"
    )
    own = {"pe.verilog": "own.sv", "pe.top": "own", "pe.ports": "a=x,b=w,out=y,clock=k,reset=r"}
    names = {case.name for case in directed(load_spec("int8", INT4 | own | {"bias.position": "last"}))}
    assert names == {case.name for case in directed(load_spec("int8", INT4))} - {"limits"}


def test_an_entry_that_every_layer_overrides_is_refused(on, verilog):
    with pytest.raises(SpecError, match=r"pe.parameters.LOW does nothing: layer rules override it everywhere"):
        on(verilog | {"layers.*.pe.parameters.LOW": 0})
    assert on(verilog | {"layers.*.pe.parameters.ADD": 1}).program.layers


def test_what_needs_the_inside_of_a_pe_is_refused(on, net, verilog):
    with pytest.raises(SpecError, match="the PE mac fixes its own widths"):
        size(on(verilog), DATA)
    with pytest.raises(SpecError, match="cannot bound the sums of the PE mac"):
        hwsim.compile(net, hwsim.accelerator("int8", INT4 | verilog), [X], methods=["accumulator_aware"])
    with pytest.raises(OperandError, match="cannot minimize overflows"):
        sweep(on(verilog), None, {"array.rows": "2,4"}, DATA, minimize=["overflows"])


def test_a_sweep_over_parameters_and_functions(on, verilog):
    hwsim.register_pe(truncating)
    by_parameter = sweep(on(verilog), None, {"pe.parameters.LOW": "0,1"}, DATA)
    by_function = sweep(on({}), None, {"pe.model": "null,truncating"}, DATA)
    hashes = [[point["output_sha256"] for point in found.points] for found in (by_parameter, by_function)]
    assert hashes[0] == hashes[1]
    assert len(set(hashes[0])) == 2
    by_function.save_csv("points.csv")
    rows = list(csv.DictReader(Path("points.csv").read_text().splitlines()))
    assert [(row["overflows"], bool(row["inexact_share"])) for row in rows] == [("0", False), ("unknown", True)]
    assert "unknown" in repr(by_function)


def test_a_stores_key_follows_the_sources_and_the_function(rtl, verilog):
    def key(changes):
        return fingerprint(load_spec("int8", INT4 | changes))

    def of_plugin(text):
        Path("pe.py").write_text(text)
        hwsim.formats.load_plugin("pe.py")
        return key({"layers.fc.pe.model": "truncating"})

    assert of_plugin(PLUGIN) == of_plugin(PLUGIN) != of_plugin(PLUGIN.replace(">> 3", ">> 2"))
    copy = verilog | {"pe.verilog": shutil.copytree(rtl, "rtl") + "/mac.sv"}
    before = key(copy)
    assert key(copy) == before
    Path("rtl/zero.svh").write_text("`define ZERO 1\n")
    assert key(copy) != before


@pytest.mark.parametrize(
    ("dataflow", "rate", "cycles", "place"),
    [
        ("ws", 1, 3 * 15, (2, 1, 2, 2 * 15 + 4 + 1 + 2 + 3)),
        ("ws", 4, 15, (0, 2, 2, 4 + 2 + 2 + 3)),
        ("ws", Fraction(1, 3), 3 * 45, (2, 1, 2, 2 * 45 + 3 * 10)),
        ("os", 4, 2 * (3 + 6), (0, 3, 2, 3 + 2 + 2)),
        ("os", Fraction(4, 3), 2 * 17, (0, 3, 2, 14)),
    ],
)
def test_the_rate_sets_cycles_and_places(dataflow, rate, cycles, place):
    tiling = Tiling(PeArray(rows=4, cols=4, dataflow=dataflow), Sizes(1, 5, 10, 3), Fraction(rate))
    assert (tiling.cycles, tiling.place(Sizes(0, 3, 9, 2))) == (cycles, place)


def test_reports_exports_and_traces_agree_on_cycles(on, verilog, hwsim_cli):
    sim = on(verilog | {"pe.products_per_cycle": 2})
    [case] = write_export("out", [Workload.from_trace(sim.trace(X[:1])["fc"])]).cases
    layer = sim.report().layers[-1]
    assert (layer.cycles, case.entry.cycles, case.entry.tiles) == (2 * 13, 2 * 13, 2)
    assert layer.utilization == pytest.approx(3 * 16 * 3 / (2 * 16 * 26))
    steps = json.loads(hwsim_cli("trace out --output 0,0 --json").out)["steps"]
    assert [step["cycle"] for step in steps] == [13 * (k // 8) + 4 + k % 8 // 2 for k in range(16)]
    assert {step["overflows"] for step in steps} == {None}
    assert steps[-1]["accumulator"] == case.in_file_order("accumulators").flat[0]
    hwsim_cli("trace out --tile 0 --vcd tile.vcd")
    waves = Path("tile.vcd").read_text()
    assert ("lane_1" in waves, "overflow" in waves) == (True, False)


def test_compare_names_what_it_sees_and_guesses_nothing_inside_the_pe(on, verilog, hwsim_cli):
    work = Workload.from_trace(sums(on(verilog))["conv"]).part(rows=slice(64))
    write_export("out", [work])
    assert open_export("out").cases[0].entry.overflows is None
    Path("dumps/conv").mkdir(parents=True)

    def verdict(accumulators):
        np.save("dumps/conv/accumulators.npy", accumulators)
        return hwsim_cli("compare out dumps").out

    right = work.tensors["accumulators"].stored
    assert "numbers match" in verdict(right)
    assert "bit 3 is stuck at 1, in array column 1" in verdict(right | np.array([0, 8, 0], right.dtype))
    text = verdict(work.on(load_spec(work.spec, {"pe": None})).solved().tensors["accumulators"].stored)
    assert "Faults inside the PE mac were not looked for" in text
    assert "Cause" not in text


def test_an_export_is_not_traced_on_a_plug_in_that_has_changed(on, hwsim_cli):
    write_export("out", [Workload.from_trace(sums(on({"pe.model": truncating}))["fc"])])
    assert "--plugin" in hwsim_cli("trace out --output 0,0").err
    hwsim.register_pe(truncating)
    assert "inside the PE cannot be seen" in hwsim_cli("trace out --output 0,0").out
    hwsim.register_pe(lambda acc, a, b: acc, "truncating")
    assert "does not give this export's sums" in hwsim_cli("trace out --output 0,0").err


def test_training_has_the_pe_in_its_loop(net, verilog):
    model = prepare(net, hwsim.accelerator("int8", INT4 | verilog), [X], hardware_in_the_loop=True)
    before = model(X)
    before.square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    sim = model.compile()
    assert not torch.equal(model(X), before)
    assert torch.equal(model(X), sim(X))
    assert not torch.equal(sim(X), sim.on({"pe": None})(X))
