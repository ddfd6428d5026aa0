"""hwsim against the Verilog array in examples/rtl, healthy and with planted bugs."""

import csv
import json
import os
import shutil
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

import hwsim
from benchmarks.common import open_photos
from benchmarks.names import RESNET, VIT
from hwsim.errors import ModelError
from hwsim.models.sources import load_model
from hwsim.verify.exports import Layout, open_export, write_export
from hwsim.verify.vectors import Workload, directed
from hwsim.verify.vectors.signals import Signal
from hwsim.verify.words import Word
from tests.support.rtl_bugs import BUGS, COLS, ROWS, SETTINGS, planted
from tests.support.rtl_example import EXAMPLE, run_bench
from tests.support.rtl_faults import trial

TILES = Layout(arrangement="tiles")


@pytest.fixture(scope="module", autouse=True)
def icarus():
    if not shutil.which("iverilog"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("iverilog is not installed")


def first_block(name, photos):
    """The real model as far as the end of its first block, compiled, and a photo."""
    try:
        model = load_model(name)
    except ModelError as error:
        pytest.skip(str(error))
    trunk = model.module.base_model
    if name == RESNET:
        del trunk.encoder.stages[1:], trunk.encoder.stages[0].layers[1:]
    else:
        del trunk.layers[1:]
    calibration, data = open_photos(photos, model)
    chip = hwsim.accelerator("int8", {"array.rows": ROWS, "array.cols": COLS, "inputs.calibration": "minmax"})
    return hwsim.compile(trunk, chip, calibration.take(2).batches(2)), next(data.batches(1))[0]


@pytest.fixture(scope="module")
def resnet(photos):
    return first_block(RESNET, photos)


@pytest.fixture(scope="module")
def vit(photos):
    return first_block(VIT, photos)


class Part(NamedTuple):
    model: str
    cut: dict
    sizes: tuple
    narrow_bits: int
    """A width at which some sums overflow."""


PARTS = {
    "embedder.embedder.convolution": Part("resnet", {"rows": slice(6272, 6288), "cols": slice(8)}, (1, 16, 147, 8), 16),
    "encoder.stages.0.layers.0.layer.0.convolution": Part(
        "resnet", {"rows": slice(8), "cols": slice(6)}, (1, 8, 576, 6), 17
    ),
    "layers.0.attention.q_proj": Part("vit", {"rows": slice(4), "cols": slice(6)}, (1, 4, 768, 6), 16),
    "layers.0.attention.scores": Part("vit", {"groups": slice(1), "cols": slice(6)}, (1, 197, 64, 6), 14),
    "layers.0.attention.context": Part(
        "vit", {"groups": slice(2), "rows": slice(8), "cols": slice(6)}, (2, 8, 197, 6), 16
    ),
}


@pytest.mark.filterwarnings("ignore:.*biases do not fit")
@pytest.mark.parametrize("is_narrow", [False, True])
@pytest.mark.parametrize("layer", PARTS)
def test_real_layers_pass_in_the_predicted_cycles(layer, is_narrow, request, tmp_path):
    model, part, sizes, narrow_bits = PARTS[layer]
    bits = narrow_bits if is_narrow else 32
    sim, photo = request.getfixturevalue(model)
    # Only this layer narrows, so that it gets the inputs of a healthy network.
    trace = sim.on({"layers": {layer: {"accumulator.bits": bits}}}).trace(photo, layers=layer)[layer]
    work = Workload.from_trace(trace).part(**part)
    assert tuple(work.sizes) == sizes
    sums = work.sums()
    assert (sums.overflows > 0) == is_narrow

    write_export(tmp_path / "export", [work], TILES)
    done = run_bench(tmp_path / "export", tmp_path / "dumps")
    assert (done.status, done.err) == (0, "")
    [case] = done.cases
    assert (case.wrong_accumulators, case.wrong_outputs, case.cycles) == (0, 0, sums.cycles)
    assert case.results >= sums.values.size


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    """Exports of the directed vectors: all of them, and by its name each case that a bug needs."""
    folder, cases = tmp_path_factory.mktemp("directed"), list(directed(hwsim.accelerator("int8", SETTINGS).spec))
    write_export(folder / "all", cases, TILES)
    for case in cases:
        if any(case.name == bug.case for bug in BUGS.values()):
            write_export(folder / case.name, [case], TILES)
    return folder


def test_the_healthy_design_passes_the_directed_vectors(vectors, hwsim_cli, tmp_path):
    done = run_bench(vectors / "all", tmp_path)
    assert (done.status, done.err) == (0, "")
    assert {case.name for case in done.cases} >= {bug.case for bug in BUGS.values()}
    assert hwsim_cli(f"compare {vectors}/all {tmp_path}").status == 0


@pytest.mark.parametrize("name", BUGS)
def test_directed_vectors_catch_a_bug_and_compare_names_it(name, vectors, hwsim_cli, tmp_path):
    bug = BUGS[name]
    done = run_bench(vectors / bug.case, tmp_path / "dumps", "--design", planted(bug.edits, tmp_path / "design"))
    assert (done.status, done.err) == (1, "")
    compared = hwsim_cli(f"compare {vectors / bug.case} {tmp_path}/dumps --json")
    assert compared.status == 1
    assert bug.part_of(json.loads(compared.out)["findings"][0]) == bug.finding


def test_identify_recovers_two_bugs_at_once(vectors, hwsim_cli, tmp_path):
    edits = BUGS["wrap for saturate"].edits + BUGS["truncation for rounding"].edits
    assert (
        run_bench(vectors / "extremes", tmp_path / "dumps", "--design", planted(edits, tmp_path / "design")).status == 1
    )
    found = json.loads(hwsim_cli(f"identify {vectors}/extremes {tmp_path}/dumps --json").out)
    assert found["matched"] == found["total"]
    assert found["changes"] == {"accumulator.overflow": "wrap", "requantize.rounding": "floor"}


@pytest.mark.parametrize(
    ("edit", "wrong_outputs", "cycles"),
    [
        (("controller.v", "rows - 3", "rows - 2"), 0, 58),
        (("requantizer.v", "code > high ? high : code", "code > high ? high : 'bx"), 96, 56),
    ],
)
def test_the_bench_fails_on_an_idle_cycle_and_on_x(edit, wrong_outputs, cycles, vectors, tmp_path):
    done = run_bench(vectors / "pes", tmp_path / "dumps", "--design", planted([edit], tmp_path / "design"))
    [case] = done.cases
    assert (done.status, case.wrong_accumulators, case.wrong_outputs, case.cycles) == (1, 0, wrong_outputs, cycles)


def overlapped(settings, groups, m, k, n):
    chip = hwsim.accelerator("int8", SETTINGS | {"array.timing": "overlapped"} | settings)
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (groups, m, k)), rng.integers(-128, 128, (groups, k, n))
    bias = Signal(rng.integers(-999, 999, (groups, 1, n)), Word(64))
    return Workload.of_matrices(f"m{m}", *chip.operands(a, b)).with_tensors(bias=bias)


@pytest.mark.parametrize("settings", [{}, {"array.burst": 3}, {"array.rows": 1, "array.cols": 1}])
def test_overlapped_loading_passes_in_the_predicted_cycles(settings, tmp_path):
    """With streams that are shorter than a load, as long, and longer."""
    cases = [overlapped(settings, 2, m, 2 * ROWS + 1, COLS + 1) for m in (1, ROWS, ROWS + 1, 3 * ROWS)]
    write_export(tmp_path / "export", cases, TILES)
    done = run_bench(tmp_path / "export", tmp_path / "dumps")
    assert (done.status, done.err) == (0, "")
    assert [case.cycles for case in done.cases] == [case.cycles for case in cases]


@pytest.mark.parametrize("timing", ["systolic", "overlapped"])
def test_a_trace_equals_the_registers_in_every_cycle(timing, vectors, hwsim_cli, tmp_path):
    case = open_export(vectors / "extremes").cases[0].workload()
    write_export(tmp_path / "export", [case.on(case.spec.updated({"array.timing": timing}))], TILES)
    assert run_bench(tmp_path / "export", tmp_path, "--trace").status == 0
    with open(tmp_path / "extremes/trace.csv", newline="") as file:
        seen = {(int(step["cycle"]), int(step["row"]), int(step["col"])): step for step in csv.DictReader(file)}
    overflows = 0
    for tile in (0, 7, 16):  # Of a first k tile, which takes the bias; and later ones, of two n tiles.
        steps = json.loads(hwsim_cli(f"trace {tmp_path}/export --tile {tile} --json").out)["steps"]
        assert len(steps) == ROWS * COLS * len({step["m"] for step in steps}) > 0
        for step in steps:
            registers = seen[step["cycle"], step["row"], step["col"]]
            assert registers == {key: str(step[key]) for key in registers}
            overflows += len(step["overflows"])
    assert overflows


@pytest.mark.parametrize(
    ("settings", "layout", "message"),
    [
        ({"tree.size": 2}, TILES, "tree.size is 2, but the design implements only 1"),
        ({}, Layout(arrangement="matrices"), "export with --layout tiles"),
        ({}, Layout(arrangement="tiles", skew=True), "export without --skew"),
        ({}, Layout(arrangement="tiles", lanes="row"), "one number a line"),
    ],
)
def test_the_runner_refuses_what_the_design_does_not_implement(settings, layout, message, tmp_path):
    write_export(tmp_path / "export", list(directed(hwsim.accelerator("int8", SETTINGS | settings).spec))[:1], layout)
    done = run_bench(tmp_path / "export", tmp_path / "dumps")
    assert (done.status, done.cases) == (2, [])
    assert message in done.err


def test_the_runner_keeps_the_expected_results(vectors):
    done = run_bench(vectors / "pes", vectors / "pes")
    assert (done.status, done.cases) == (2, [])
    assert "is an export" in done.err


def test_the_cocotb_scoreboard():
    """On the parameters that the other tests leave alone."""
    settings = "accumulator.bits=14 accumulator.overflow=wrap inputs.format=uint8 weights.format=int6"
    settings += " outputs.format=uint8 requantize.rounding=nearest_away"
    command = [sys.executable, EXAMPLE / "scoreboard.py", *settings.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"COCOTB_RANDOM_SEED": "1"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "TESTS=1 PASS=1" in done.stdout


@pytest.mark.parametrize("number", range(16))
def test_a_forced_fault_is_predicted_and_a_permanent_one_is_found(number, tmp_path):
    found = trial(number, tmp_path)
    assert found.is_predicted
    assert found.fault in found.named or found.fault["kind"] == "flip"
