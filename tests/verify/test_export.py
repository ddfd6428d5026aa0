"""Exports: what lies in the files, and what a failed or repeated export leaves."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hwsim
from hwsim.errors import FileError, OperandError
from hwsim.verify.exports import Layout, open_export, write_export
from hwsim.verify.exports.writing import safe_name
from hwsim.verify.vectors import Signal, Workload, directed
from hwsim.verify.words import Packing, Word
from tests.support import SAMPLES
from tests.support.networks import compiled

ALL_TYPES = ("hex", "bin", "coe", "mif", "raw", "npy", "c")
SMALL = {"array.rows": 2, "array.cols": 3}


def matrices(a, b, overrides=None, name="case"):
    tensors = {"inputs": Signal(np.array([a]), Word(8)), "weights": Signal(np.array([b]), Word(8))}
    return Workload(name, hwsim.accelerator("int8", SMALL | (overrides or {})).spec, tensors).solved()


TINY = matrices([[1, -2, 3], [4, 5, -128]], [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, -12]])


def words(path):
    return [line for line in Path(path).read_text().splitlines() if not line.startswith("//")]


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(6, 10, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2)
        self.attention, self.fc = nn.MultiheadAttention(10, 2, batch_first=True), nn.Linear(10, 3)

    def forward(self, x):
        tokens = self.conv(x).relu().flatten(2).transpose(1, 2)
        return self.fc(self.attention(tokens, tokens, tokens, need_weights=False)[0].mean(1))


def traced(preset="int8", overrides=None):
    x = torch.randn(4, 6, 3, 3) + 0.5
    sim = compiled(Mixed(), x, {"array.rows": 4, "array.cols": 3} | (overrides or {}), preset)
    trace = sim.trace_samples([(1, x[1:2]), (3, x[3:])], [node.name for node in sim.program.layers])
    return trace, [Workload.from_trace(layer) for layer in trace.layers]


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return traced()


def test_tiles_lie_as_the_array_takes_them(tmp_path):
    write_export(tmp_path / "plain", [TINY], Layout("tiles", lanes="row"))
    assert words(tmp_path / "plain/case/inputs.hex") == ["fe01", "0504", "0003", "0080"]
    assert words(tmp_path / "plain/case/weights.hex") == [
        *("030201", "070605", "0b0a09", "000000"),
        *("000004", "000008", "0000f4", "000000"),
    ]
    write_export(tmp_path / "skewed", [TINY], Layout("tiles", skew=True, lanes={"inputs": "row"}, lane_order="msb"))
    assert words(tmp_path / "skewed/case/inputs.hex") == ["0100", "04fe", "0005", "0300", "8000", "0000"]
    sums = [int(word, 16) - (int(word, 16) >> 31 << 32) for word in words(tmp_path / "skewed/case/accumulators.hex")]
    assert sums == [18, 20, 22, -1123, -1242, -1361, -48, 0, 0, 1592, 0, 0]


def test_each_file_type(tmp_path):
    layout = Layout(file_types=ALL_TYPES, word_bits={"inputs": 16, "accumulators": 12}, byte_order="big", orders="nk")
    write_export(tmp_path, [TINY], layout)
    folder = tmp_path / "case"
    assert words(folder / "inputs.hex") == ["fe01", "0003", "0504", "0080"]
    assert words(folder / "inputs.memb")[0] == "1111111000000001"
    assert (folder / "inputs.bin").read_bytes().hex() == "fe01000305040080"
    assert (
        (folder / "inputs.coe")
        .read_text()
        .endswith("radix=16;\nmemory_initialization_vector=\nfe01,\n0003,\n0504,\n0080;\n")
    )
    assert "DEPTH = 4;\nWIDTH = 16;" in (text := (folder / "inputs.mif").read_text())
    assert text.endswith("BEGIN\n0 : fe01;\n1 : 0003;\n2 : 0504;\n3 : 0080;\nEND;\n")
    assert np.load(folder / "weights.npy").tolist() == [[[1, 5, 9], [2, 6, 10], [3, 7, 11], [4, 8, -12]]]
    assert words(folder / "accumulators.hex")[3] == "fd0"
    assert (tmp_path / "topology.csv").read_text() == "Layer,M,N,K,\ncase,2,4,3,\n"


@settings(max_examples=60)
@given(st.data(), st.integers(1, 80), st.integers(1, 5), st.sampled_from(["lsb", "msb"]))
def test_packing_is_shifting_and_adding(data, bits, lanes, order):
    word, packing = Word(bits), Packing(bits, lanes, Layout(lane_order=order).lane_order)
    numbers = data.draw(st.lists(st.integers(*word.limits), min_size=2 * lanes, max_size=2 * lanes))
    packed = packing.words(np.array(numbers, object if bits > 64 else np.int64))
    first = numbers[:lanes] if order == "lsb" else numbers[:lanes][::-1]
    assert int.from_bytes(packed[0].tobytes()) == sum(x % 2**bits << bits * i for i, x in enumerate(first))
    assert word.stored(packing.patterns(packed)).tolist() == numbers


def test_files_alone_give_the_traced_outputs_in_plain_numpy(network, tmp_path):
    """The first layer pads with its zero point, and attention's probabilities meet a zero point on each side."""
    trace, workloads = network
    export = write_export(tmp_path, workloads, Layout("matrices", file_types="npy"))
    assert trace["conv"].inputs.zero_point != 0
    for case in export.cases:
        files = {path.stem: np.load(path).astype(object) for path in (tmp_path / case.entry.folder).iterdir()}
        sums = files["inputs"] @ files["weights"] + files["bias"]
        whole, rest = divmod((sums * files["multipliers"]).astype(np.int64), (2 ** files["shifts"]).astype(np.int64))
        rounded, stage = whole + (2 * rest + whole % 2 > 2 ** files["shifts"]), case.entry.output_stage
        outputs = np.clip(rounded + stage.zero_point, stage.low, stage.high)
        assert np.array_equal(case.geometry.as_outputs(sums), trace[case.name].accumulators)
        assert np.array_equal(case.geometry.as_outputs(outputs), trace[case.name].outputs.values)
        assert case.entry.samples == (1, 3)


def test_a_whole_convolution_keeps_its_tensors(network, tmp_path):
    trace, workloads = network
    write_export(tmp_path, workloads[:1], Layout(file_types="npy", orders=("nhwc", "ohwi")))
    layer = trace["conv"]
    for name, own in (("inputs", layer.inputs), ("weights", layer.weights), ("outputs", layer.outputs)):
        assert np.array_equal(np.load(tmp_path / f"conv/{name}.npy"), own.values.transpose(0, 2, 3, 1))
    assert np.load(tmp_path / "conv/padding.npy") == layer.inputs.zero_point


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        (
            "tflite",
            {
                "array.timing": "systolic",
                "array.dataflow": "os",
                "weights.symmetric": False,
                "convolution.channel_block": 2,
            },
        ),
        ("gemmini-ws", {"array.dataflow": "is", "requantize.rounding": "stochastic", "weights.format": "fp4_e2m1"}),
        (
            "int8",
            {"inputs.dynamic": True, "inputs.granularity": "token", "product.multiplier": lambda a, b: a * b // 3},
        ),
        ("mxfp8", {"accumulator.rounding": "stochastic", "weights.format": "int4", "weights.granularity": 2}),
        ("fp16", {"accumulator.format": "exact", "outputs.format": "int16"}),
    ],
)
def test_any_datapath_is_read_back_and_recomputed(preset, overrides, tmp_path):
    workloads = traced(preset, overrides)[1]
    for number, layout in enumerate(
        [Layout(word_bits=256, file_types=ALL_TYPES), Layout("tiles", skew=True, lanes="row")]
    ):
        write_export(tmp_path / str(number), workloads, layout)
        for case, own in zip(open_export(tmp_path / str(number)).cases, workloads, strict=True):
            again = case.workload()
            assert np.array_equal(
                again.on(again.spec).solved().tensors["outputs"].stored, own.tensors["outputs"].stored
            )


def test_a_part_knows_its_place(network):
    trace, workloads = network
    part = workloads[0].part(groups=slice(1, 2), rows=slice(7, 12), cols=slice(2, 4))
    index = part.geometry.index(0, 4, 1)
    assert part.tensors["accumulators"].stored[0, 4, 1] == trace["conv"].accumulators[index]
    assert (index, part.geometry.position(index)) == ((1, 8, 0, 1), (0, 4, 1))
    with pytest.raises(OperandError, match="20 rows, so 20: takes no"):
        workloads[0].part(rows=slice(20, None))


def test_results_that_the_files_do_not_give_are_not_exported(tmp_path):
    sums = TINY.tensors["accumulators"]
    with pytest.raises(OperandError, match=r"not exported: from its files, accumulators\[0, 0, 0\] = 18, and not 19"):
        write_export(tmp_path / "new/out", [TINY, TINY.with_tensors(accumulators=sums.holding(sums.stored + 1))])
    assert tree(tmp_path) == {}


def test_nothing_is_overwritten_without_force(tmp_path):
    write_export(tmp_path, [TINY, replace(TINY, name="old")])
    (tmp_path / "case/mine.txt").write_text("a user's")
    before = tree(tmp_path)
    with pytest.raises(FileError, match="--force"):
        write_export(tmp_path, [TINY])
    assert tree(tmp_path) == before
    write_export(tmp_path, [TINY], Layout(file_types="npy"), force=True)
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == sorted(
        ["accumulators.npy", "inputs.npy", "weights.npy", "mine.txt", "manifest.json", "topology.csv"]
    )
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(FileError, match="exists; give --force"):
        write_export(tmp_path, [TINY])


@pytest.mark.parametrize("failing_move", [0, 3, 7, 9])
def test_a_failure_while_files_move_restores_the_old_export(tmp_path, monkeypatch, failing_move):
    write_export(tmp_path, [TINY])
    before, moves, move = tree(tmp_path), iter(range(99)), os.replace

    def flaky(source, target):
        if next(moves) == failing_move:
            raise OSError(28, "No space left on device")
        move(source, target)

    monkeypatch.setattr(os, "replace", flaky)
    with pytest.raises(FileError, match="No space left"):
        write_export(tmp_path, [replace(TINY, name="other")], force=True)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("last_move", [0, 4, 9])
def test_ctrl_c_just_after_a_move_restores_the_old_export(tmp_path, monkeypatch, last_move):
    write_export(tmp_path, [TINY])
    before, moves, move = tree(tmp_path), iter(range(99)), os.replace

    def interrupted(source, target):
        move(source, target)
        if next(moves) == last_move:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_export(tmp_path, [replace(TINY, name="other")], force=True)
    assert tree(tmp_path) == before


NAMES = ["../../up", "/etc/x", "0", "a*/b\n#error", "A*/B", "con", "層", "=cmd|x,y", "x" * 400, "a_b", "..", "int"]


def test_layer_names_stay_inside_and_break_no_file(tmp_path):
    export = write_export(
        tmp_path / "out", [replace(TINY, name=name) for name in NAMES], Layout(file_types=("hex", "c"))
    )
    assert os.listdir(tmp_path) == ["out"]
    assert [case.name for case in open_export(tmp_path / "out").cases] == NAMES
    folders = [case.entry.folder for case in export.cases]
    assert len({name.lower() for name in folders}) == len(NAMES)
    assert all(name.isidentifier() and name.isascii() and len(name) < 80 for name in folders)
    assert [line.split(",")[0] for line in (tmp_path / "out/topology.csv").read_text().splitlines()[1:]] == folders
    assert all(len(words(tmp_path / "out" / name / "inputs.hex")) == 6 for name in folders)
    assert safe_name("layer1.0.conv1", set()) == "layer1_0_conv1"


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_c_headers_compile_together(tmp_path):
    extreme = TINY.with_tensors(bias=Signal(np.array([[[-(2**63), 2**63 - 1, 0, -1]]]), Word(64))).solved()
    cases = [replace(extreme, name=name) for name in NAMES]
    write_export(tmp_path, cases, Layout(file_types="c", lanes={"weights": 4, "accumulators": 4}))
    includes = "".join(f'#include "{path}"\n' for path in tmp_path.rglob("*.h"))
    check = "up_inputs[5] == -128 && up_weights[2] == 0xf40b0a09 && up_bias[0] < 0 && up_accumulators[3] == 0x80"
    (tmp_path / "main.c").write_text(f"{includes}int main(void) {{ return !({check}); }}\n")
    flags = ["-std=c99", "-pedantic-errors", "-Werror", "-Woverflow"]
    subprocess.run(["cc", *flags, tmp_path / "main.c", "-o", tmp_path / "main"], check=True)
    subprocess.run([tmp_path / "main"], check=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: m.update(version=2), "exports of version 1"),
        (lambda m: m["cases"][0]["tensors"].pop("inputs"), "lists no inputs"),
        (lambda m: m["cases"][0]["sizes"].update(n=3), "sizes of case do not fit"),
        (lambda m: m["topology"].update(path="../x.csv"), "damaged: topology.path"),
        (lambda m: m["cases"][0]["tensors"]["inputs"].update(shape=[1, 3, 4]), "does not fill its words"),
        (lambda m: m["cases"][0]["tensors"]["inputs"].update(lane_bits=16), "does not fit the files"),
        (lambda m: m["cases"][0]["tensors"]["inputs"]["files"]["hex"].update(sha256="0"), "has changed"),
    ],
)
def test_a_damaged_export_is_refused(tmp_path, damage, message):
    write_export(tmp_path, [TINY])
    damage(manifest := json.loads((tmp_path / "manifest.json").read_text()))
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"checksum": None}))
    with pytest.raises(hwsim.HwsimError, match=message):
        open_export(tmp_path).cases[0].workload()


def test_a_manifest_may_be_saved_anew_but_not_changed(tmp_path):
    written, path = write_export(tmp_path, [TINY]).manifest, tmp_path / "manifest.json"
    text = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True)
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert open_export(tmp_path).manifest.model_dump(mode="json") == written.model_dump(mode="json")
    path.write_text(text.replace('"saturate"', '"wrap"'))
    with pytest.raises(FileError, match="has changed since it was exported"):
        open_export(tmp_path)


def test_a_stored_version_1_export_still_gives_its_results():
    cases = open_export(SAMPLES / "export-v1").cases
    assert len(cases) == 2
    for workload in (case.workload() for case in cases):
        again = workload.on(workload.spec).solved()
        assert all(np.array_equal(again.tensors[x].stored, workload.tensors[x].stored) for x in workload.tensors)


def test_the_command(hwsim_cli, tmp_path):
    line = f"export digits-resnet --out {tmp_path}/v --layer conv1 --layer fc --samples 5,2:4 --layout tiles --json"
    done = hwsim_cli(f"{line} --calibration-limit 8 --save {tmp_path}/p.hwsim")
    [conv, fc] = json.loads(done.out)["cases"]
    assert (conv["samples"], conv["sizes"]["m"], fc["sizes"]["m"]) == ([2, 3, 5], 192, 3)
    assert conv["cycles"] == -(-conv["sizes"]["n"] // 16) * (2 * 16 + 16 + 192 - 2)
    assert "--force" in hwsim_cli(line).err
    for flags, message in [("--samples 9999", "the data has"), ("--layer conv9", "did you mean 'conv1'")]:
        assert message in hwsim_cli(f"export {tmp_path}/p.hwsim --out {tmp_path}/w {flags}").err
    (tmp_path / "q.hwsim").write_text("It is no program, so it is not replaced.")
    assert "q.hwsim exists" in hwsim_cli(f"export digits-vit --out {tmp_path}/w --save {tmp_path}/q.hwsim").err
    assert not (tmp_path / "w").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "name a MODEL"),
        ("--directed --skew", "--layout tiles"),
        ("--directed --skew --layout tiles --hw nvdla", "systolic"),
        ("--directed --as pdf", "unknown choice"),
        ("--directed --word-bits 16", "multipliers is int32, and does not fit"),
        ("--directed --word-bits 100 --lanes 3", "3 equal lanes"),
        ("--directed --lanes input=2", "did you mean 'inputs'"),
        ("--directed --lanes 0", "from 1 to"),
        ("--directed --order xyz", "letters"),
        ("--directed --order nhwc", "fits no tensor"),
        ("--directed --samples 3", "belong to a MODEL"),
        ("--directed --rows 1-4", "A:B"),
        ("--directed --layout tiles --set array.rows=16000000", "limit"),
    ],
)
def test_bad_flags(hwsim_cli, tmp_path, flags, message):
    done = hwsim_cli(f"export --out {tmp_path}/v {flags}")
    assert (done.status, done.err.count("\n"), tree(tmp_path)) == (2, 1, {})
    assert message in done.err


def test_directed_vectors_depend_on_the_seed_alone(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        write_export(tmp_path / name, directed(hwsim.accelerator("int8", SMALL), seed), Layout(file_types="raw"))
    assert tree(tmp_path / "a") == tree(tmp_path / "b") != tree(tmp_path / "c")


def test_padding_that_the_inputs_have_no_code_for_is_refused(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 3, padding=1)), torch.randn(2, 2, 3, 3)
    trace = hwsim.compile(model, hwsim.accelerator("int8", {"inputs.format": "binary"}), calibration=[x]).trace(x)
    assert len(write_export(tmp_path, [Workload.from_trace(trace["0"])]).cases) == 1
    with pytest.raises(OperandError, match="pads its inputs with zeros"):
        Workload.from_trace(trace["1"])


@pytest.mark.parametrize(("preset", "block"), [("b200-mxfp8", 32), ("b200-nvfp4", 16)])
def test_a_convolution_keeps_the_idle_slots_of_its_short_blocks(preset, block, tmp_path):
    torch.manual_seed(0)
    x = torch.randn(1, 3, 4, 4)
    (layer,) = hwsim.compile(torch.nn.Conv2d(3, 4, 3), preset, [x]).trace(x).layers
    workload = Workload.from_trace(layer)
    write_export(tmp_path, [workload])
    assert workload.tensors["weights"].stored.shape == (1, 8 * block + 3, 4)
