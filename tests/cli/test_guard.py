"""No command replaces its inputs, a stranger's file, or its own status."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import typer
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from safetensors.torch import save_file

from hwsim.cli import app
from hwsim.cli.guard import OUTPUTS
from hwsim.verify.exports import open_export

NET = "net.py:build --data d.npy --calibration d.npy"
SWEEP = f"sweep {NET} --vary accumulator.bits=20,24"
DIRECTED = "export --directed --set array.rows=2 --set array.cols=2"
PLUGIN = "import hwsim\nhwsim.register_multiplier(lambda a, b: a * b, name='mine')\n"
SOURCE = """
import torch
from safetensors.torch import load_file
import sizes_of_the_net
def build():
    layer = torch.nn.Linear(sizes_of_the_net.INPUTS, 4)
    layer.load_state_dict(torch.load("weights.pt") | load_file("bias.safetensors"))
    return layer
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "sizes_of_the_net", raising=False)
    Path("net.py").write_text(SOURCE)
    Path("sizes_of_the_net.py").write_text("INPUTS = 8\n")
    Path("plugin.py").write_text(PLUGIN + "open('table.txt').close()\n")
    Path("table.txt").write_text("1\n")
    Path("chip.yaml").write_text("base: int8\n")
    Path("energy.yaml").write_text("mac: 1\n")
    torch.save({"weight": torch.randn(4, 8)}, "weights.pt")
    save_file({"bias": torch.zeros(4)}, "bias.safetensors")
    np.save("d.npy", np.random.default_rng(0).normal(size=(8, 8)).astype("f4"))
    os.symlink("d.npy", "link.npy")
    os.mkdir("images")
    for name in "ab":
        Image.new("L", (8, 8), 99).save(f"images/{name}.png")
    Path("images/labels.csv").write_text("path,label\na.png,1\nb.png,1\n")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


def assert_refused(hwsim_cli, line, message):
    before = contents()
    done = hwsim_cli(line)
    assert (done.status, contents()) == (2, before)
    assert message in done.err


@pytest.mark.parametrize(
    "line",
    [
        *(f"run {NET} --save {name}" for name in ("d.npy", "link.npy", "./images/../d.npy", "net.py")),
        *(f"run {NET} --save {name}" for name in ("weights.pt", "bias.safetensors", "sizes_of_the_net.py")),
        f"run {NET} --energy energy.yaml --save energy.yaml",
        f"--plugin plugin.py run {NET} --save plugin.py",
        f"run {NET} --plugin plugin.py --save table.txt",
        f"size {NET} --hw chip.yaml --out chip.yaml",
        f"trace {NET} --output 0,0 --vcd d.npy",
        f"export {NET} --out vectors --save net.py",
        "sweep digits-bnn --data images --csv images/labels.csv",
        "run digits-bnn --data images --limit 1 --report images/b.png",
        "identify d.npy d.npy d.npy:x --out d.npy",
        "fit table.txt --hw xnor-sram --out table.txt",
        "compare table.txt images --report images/a.png",
    ],
)
def test_not_even_force_replaces_an_input(hwsim_cli, line):
    assert_refused(hwsim_cli, f"{line} --force", "would replace an input")


def test_the_weights_beside_an_onnx_model_are_an_input(hwsim_cli):
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 8])] for name in "xy")
    weights = [numpy_helper.from_array(np.eye(8, dtype="f4"), "w")]
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "g", *ends, weights)
    onnx.save(helper.make_model(graph), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    assert_refused(hwsim_cli, "run m.onnx --data d.npy --save m.data --force", "would replace an input")


def test_an_export_is_no_place_for_the_vectors_that_it_leaves_open(hwsim_cli):
    assert hwsim_cli(f"{DIRECTED} --out v").status == 0
    assert_refused(hwsim_cli, "identify v images --vectors v --force", "would replace an input")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (f"run {NET} --save", "p.hwsim"),
        (f"{SWEEP} --csv", "t.csv"),
        *((f"run {NET} --report", f"r.{suffix}") for suffix in ("html", "png", "svg", "pdf")),
    ],
)
def test_only_its_own_kind_of_file_is_replaced_without_force(hwsim_cli, command, name):
    Path(name).write_text("model,my notes\n")
    assert_refused(hwsim_cli, f"{command} {name}", f"{name} exists; give --force")
    assert hwsim_cli(f"{command} {name} --force").status == 0
    assert hwsim_cli(f"{command} {name}").status == 0
    other = f"{SWEEP} --csv" if "--save" in command else f"run {NET} --save"
    assert_refused(hwsim_cli, f"{other} {name}", "give --force")


def test_the_plots_beside_a_report_are_guarded(hwsim_cli):
    line = f"run {NET} --errors --report r.svg"
    assert hwsim_cli(line).status == 0
    next(Path().glob("r-*.svg")).write_text("my drawing")
    Path("r.svg").unlink()
    assert_refused(hwsim_cli, line, "exists; give --force")


def test_two_outputs_may_not_share_a_name(hwsim_cli):
    assert_refused(hwsim_cli, f"run {NET} --save r.html --report r.html --force", "would replace --save")
    assert "would replace another" in hwsim_cli(f"export {NET} --out v --save v/topology.csv --force").err
    assert open_export("v").cases


def test_the_guard_knows_every_flag_that_writes():
    for name, command in typer.main.get_command(app).commands.items():
        flags = [
            x.name for x in command.params if (getattr(x, "help", "") or "").startswith(("Write", "Save", "Export"))
        ]
        assert set(flags) <= set(OUTPUTS), name
        assert not flags or "force" in [x.name for x in command.params], name


@pytest.mark.parametrize("moves", [0, 3, 100])
def test_a_rerun_removes_what_a_killed_export_left(hwsim_cli, moves):
    assert hwsim_cli(f"{DIRECTED} --out v").status == 0
    before = contents()
    assert len(open_export("v").manifest.files) in range(51, 99)  # So the last kill comes among the new files.
    if (child := os.fork()) == 0:
        replace, left = os.replace, iter(range(moves, -1, -1))
        os.replace = lambda *paths: replace(*paths) if next(left) else os.kill(os.getpid(), signal.SIGKILL)
        try:
            hwsim_cli(f"{DIRECTED} --out v --as bin --force")
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert list(Path("v").glob(".hwsim-*"))
    assert "--force" in hwsim_cli(f"{DIRECTED} --out v").err
    assert contents() == before


def test_a_closed_pipe_changes_neither_the_status_nor_the_report():
    Path("a.hex").write_text("01\n02\n")
    Path("b.hex").write_text("01\n7f\n")
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-m", "hwsim", "compare", "a.hex", "b.hex", "--format", "int8", "--report", "r.html"]
    assert subprocess.run(line, stdout=writer, stderr=writer).returncode == 1
    assert Path("r.html").exists()


def test_warnings_reach_documents_and_pages_and_outlast_a_failure(hwsim_cli):
    Path("plugin.py").write_text(PLUGIN + "hwsim.errors.warn('mind the <gap>')\n")
    Path("other.txt").write_text("2\n")
    done = hwsim_cli("compare table.txt other.txt --format int8 --plugin plugin.py --json --report r.html")
    assert (done.status, json.loads(done.out)["warnings"]) == (1, ["mind the <gap>"])
    assert "warning: mind the <gap>" in done.err
    assert "mind the &lt;gap&gt;" in Path("r.html").read_text()
    assert "warning: mind the <gap>" in hwsim_cli("compare table.txt absent.txt --plugin plugin.py").err
