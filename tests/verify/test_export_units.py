"""Exports of softmax, norms, activation functions and products, and their dumps."""

import json
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

import hwsim
from hwsim.engine.nonlinear.settings import MASKED
from hwsim.engine.nonlinear.units import Unit
from hwsim.errors import FileError, OperandError
from hwsim.graph.trace import OpTrace, ProductScale
from hwsim.reference import nonlinear
from hwsim.verify.comparison import compare
from hwsim.verify.exports import Layout, open_export, write_export
from hwsim.verify.vectors import Operation, Workload, directed_operations
from tests.support.networks import Function, compiled

NAMES = ["fc", "layer_norm", "gelu", "mul", "softmax"]
X = torch.randn(3, 4, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def sim():
    def forward(self, x):
        x = nn.functional.layer_norm(self.fc(x), (6,), self.gain, self.shift)
        return torch.softmax(nn.functional.gelu(x) * x[:, :1], 1)

    torch.manual_seed(0)
    parts = {"gain": torch.randn(6), "shift": torch.randn(6)}
    return compiled(Function(forward, fc=nn.Linear(6, 6), **parts).eval(), X, preset="int8-only")


@pytest.fixture(scope="module")
def trace(sim):
    return sim.trace_samples([(i, X[i : i + 1]) for i in range(3)], NAMES)


@pytest.fixture(scope="module")
def vectors(trace):
    return [(Operation if isinstance(x, OpTrace) else Workload).from_trace(x) for x in map(trace.get, NAMES)]


@pytest.fixture(scope="module")
def golden(vectors, tmp_path_factory):
    return write_export(tmp_path_factory.mktemp("golden"), vectors).root


def numbers(root, unit, name):
    tensor = unit["tensors"][name]
    lines = (root / tensor["files"]["hex"]["path"]).read_text().splitlines()[1:]
    assert len(lines) == tensor["words"]
    top = tensor["signed"] << (tensor["bits"] - 1)
    return tuple((int(line, 16) ^ top) - top for line in lines)


def dump(folder, name, codes):
    (path := folder / f"{name}_outputs.hex").write_text("".join(f"{x % 65536:04x}\n" for x in np.ravel(codes).tolist()))
    return path


def test_a_trace_shows_the_programmed_unit(trace):
    op = trace["gelu"]
    assert (op.unit.source.scale, op.unit.target.scale) == (op.operands[0].scale, op.outputs.scale)
    assert np.array_equal(op.unit(op.operands[0].stored)[0], op.outputs.stored)
    assert (trace["softmax"].row_axes, trace["mul"].operands[1].shape) == ((1,), (3, 4, 6))


@pytest.mark.parametrize("name", NAMES[1:])
def test_the_files_and_the_reference_give_the_outputs(golden, name):
    [unit] = (unit for unit in json.loads((golden / "manifest.json").read_text())["units"] if unit["name"] == name)
    kinds = {kind.lower(): part for kind, part in vars(nonlinear).items() if isinstance(part, type)}

    def built(given):
        if isinstance(given, dict):
            return kinds[given["kind"]](**{key: built(x) for key, x in given.items() if key != "kind"})
        return numbers(golden, unit, given) if isinstance(given, str) else given

    settings, n, stage = unit["settings"], unit["row_length"], unit["output_stage"]
    q = [x - unit["sources"][0]["zero_point"] for x in numbers(golden, unit, "inputs")]
    if name == "mul":
        assert settings["rounding"] == "nearest_even"
        other = [y - unit["sources"][1]["zero_point"] for y in numbers(golden, unit, "second_inputs")]
        ratio = Fraction(settings["multiplier"], 2 ** settings["shift"])
        results = [round(x * y * ratio) for x, y in zip(q, other, strict=True)]
    elif name == "gelu":
        results = [nonlinear.activate(built(settings), x) for x in q]
    else:
        function = nonlinear.softmax if name == "softmax" else nonlinear.normalize
        results = [y for i in range(0, len(q), n) for y in function(built(settings), q[i : i + n])]
    held = tuple(max(stage["low"], min(y + stage["zero_point"], stage["high"])) for y in results)
    assert held == numbers(golden, unit, "outputs")
    assert len(set(held)) > 20


def test_every_file_type_and_packing_and_force(vectors, tmp_path):
    types = ("hex", "bin", "coe", "mif", "raw", "npy", "c")
    layout = Layout(orders="nm", file_types=types, lanes={"*": 5, "table": 2}, word_bits={"table": 40})
    write_export(tmp_path, vectors[1:], layout)
    for unit, own in zip(open_export(tmp_path).units, vectors[1:], strict=True):
        assert unit.operation().settings == own.settings
        assert np.array_equal(unit.in_file_order("outputs"), own.outputs.T)
    assert "WIDTH = 40;" in (tmp_path / "softmax/table.mif").read_text()
    write_export(tmp_path, [replace(vectors[2], name="../con")], force=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["layer_con", "manifest.json", "topology.csv"]


@pytest.mark.parametrize("number", range(1, 5))
def test_outputs_that_the_files_do_not_give_are_refused(vectors, tmp_path, number):
    with pytest.raises(OperandError, match="was not exported: from its files"):
        write_export(tmp_path / "v", [replace(vectors[number], outputs=vectors[number].outputs ^ 1)])
    assert not (tmp_path / "v").exists()


def test_a_damaged_manifest_is_one_error(golden, tmp_path):
    manifest = json.loads((golden / "manifest.json").read_text())
    manifest["units"][0]["rows"] += 1
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(FileError, match="its sizes do not fit its inputs"):
        open_export(tmp_path)


@pytest.mark.parametrize("method", ["table", "ibert", "ivit"])
def test_directed_vectors_agree_with_the_reference(method):
    chip = hwsim.accelerator("int8-only", {"nonlinear.method": method, "outputs.format": "int8"})
    cases = {op.name: op for op in directed_operations(chip)}
    for op in cases.values():
        if not isinstance(op.settings, ProductScale):
            rows = op.operands[0][:: 9 if "long" in op.name or "masked" in op.name else 1]
            expected = Unit(op.settings, op.sources[0], op.target, is_reference=True)(rows)[0]
            assert np.array_equal(replace(op, operands=(rows,)).computed()[0], expected), op.name
    assert cases["silu"].operands[0].ravel().tolist() == list(range(-128, 128))
    masked, norm = cases["softmax_masked"], cases["layer_norm"]
    assert (masked.operands[0][-1] == MASKED).all()
    assert not masked.computed()[0][masked.operands[0] == MASKED].any()
    assert (np.ptp(norm.operands[0], axis=1) == 0).any()
    assert {-16, 16} <= set(norm.operands[0].sum(1).tolist())  # Means of −½ and ½.
    assert norm.settings.offsets[0] % 2**norm.settings.shift == 2 ** (norm.settings.shift - 1)
    assert directed_operations(hwsim.accelerator("int8")) == []


def test_the_command_exports_what_layer_matches(hwsim_cli, sim, trace, tmp_path):
    sim.save(tmp_path / "p.hwsim")
    np.savez(tmp_path / "d.npz", x=X)
    model = f"export {tmp_path}/p.hwsim --data {tmp_path}/d.npz --out {tmp_path}/v --force"
    assert hwsim_cli(model).status == 0
    assert [case.name for case in open_export(tmp_path / "v").in_order] == NAMES
    assert "only --rows" in hwsim_cli(f"{model} --layer softmax --cols 0:2").err
    assert hwsim_cli(f"{model} --layer soft* --samples 0:3 --rows 7:16").status == 0
    [unit] = open_export(tmp_path / "v").in_order
    codes = unit.in_file_order("outputs").copy()
    codes[1, 3] += 1
    done = hwsim_cli(f"compare {tmp_path}/v {dump(tmp_path, 'softmax', codes)}")
    assert done.status == 1
    assert "First difference: softmax outputs[1, 3, 2]" in done.out
    assert f"expected {trace['softmax'].outputs.stored[1, 3, 2]}," in done.out
    assert hwsim_cli(f"export --directed --hw int8-only --layer rms_norm --out {tmp_path}/d").status == 0
    assert [unit.name for unit in open_export(tmp_path / "d").in_order] == ["rms_norm"]


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("stuck_bit", lambda x: x | 8), ("signedness", np.abs), ("transposed", np.transpose)],
)
def test_a_wrong_dump_fails_beside_right_ones(golden, vectors, tmp_path, kind, fault):
    dump(tmp_path, "fc", vectors[0].tensors["outputs"].stored)
    dump(tmp_path, "softmax", vectors[4].outputs)
    found = compare(golden, tmp_path)
    assert (found.passes, found.missing) == (True, NAMES[1:4])
    right = vectors[1].outputs
    dump(tmp_path, "layer_norm", fault(right))
    found = compare(golden, tmp_path)
    assert [(one.name, one.passes) for one in found.differences] == [
        ("fc", True),
        ("layer_norm", False),
        ("softmax", True),
    ]
    assert found.first.mismatches == np.count_nonzero(fault(right).ravel() != right.ravel())
    assert found.findings[0].kind == kind
    assert not compare(golden / "layer_norm/outputs.hex", tmp_path / "layer_norm_outputs.hex").passes
