"""A datapath is one object, and a kernel gets only what it has declared."""

import re
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch import nn

import hwsim
from hwsim.datapaths import interface
from hwsim.datapaths.integer.kernels.direct import DirectKernel, SmallMatmul
from hwsim.datapaths.integer.kernels.paired import PairedKernel
from hwsim.datapaths.integer.kernels.staged import StagedKernel
from hwsim.datapaths.integer.kernels.tiled import TiledKernel
from hwsim.datapaths.plan import ANY
from hwsim.errors import SlowPathWarning
from hwsim.spec import Spec
from hwsim.spec.reading import preset_names
from hwsim.verify.exports import open_export, write_export
from hwsim.verify.tracing import trace_output
from hwsim.verify.vectors import Workload, directed
from tests.support import toy_datapath
from tests.support.strategies import datapaths, unchecked_chip


@pytest.mark.filterwarnings("ignore::hwsim.errors.SlowPathWarning")
def test_a_new_datapath_runs_traces_and_exports_a_network(tmp_path):
    with pytest.warns(SlowPathWarning, match="has no kernel"):
        chip = hwsim.accelerator("int8", {"name": "toy", "array.rows": 2, "array.cols": 2})
    assert isinstance(chip.datapath, toy_datapath.LowerOr)
    assert chip.summary.endswith("lower-OR adders)")
    assert chip.matmul([3, 5, 16], [1, 1, 1]).values == 3 | 5 | 16

    model, x = (
        nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(48, 4)),
        torch.randn(4, 2, 4, 4),
    )
    sim, exact = (hwsim.compile(model, one, calibration=[x]) for one in (chip, "int8"))
    assert 0 < (sim(x) - exact(x)).abs().max() < 0.05
    assert sim.report().layers[0].cycles > 0

    layers = sim.trace(x[:1]).layers
    workloads = [Workload.from_trace(layer) for layer in layers]
    activity = trace_output(workloads[1], 0, 0, 2)
    assert activity.events[-1].step.accumulator == layers[1].accumulators[0, 2]
    activity.save_vcd(tmp_path / "pe.vcd")
    write_export(tmp_path / "vectors", [*workloads, directed(chip)[0]])  # It works each result out again.
    read = open_export(tmp_path / "vectors").cases[1].workload()
    np.testing.assert_array_equal(read.sums().registers[0], layers[1].accumulators)
    assert (read.on(exact.chip.spec).sums().registers != read.sums().registers).any()


@pytest.mark.parametrize(
    ("changes", "kernels"),
    [
        ({}, [SmallMatmul, DirectKernel, PairedKernel, TiledKernel, StagedKernel]),
        ({"inputs.format": "int24"}, [DirectKernel, PairedKernel, TiledKernel, StagedKernel]),
        ({"tree.size": 4}, [PairedKernel, TiledKernel, StagedKernel]),
        ({"product.drop_bits": 1}, [TiledKernel, StagedKernel]),
    ],
)
def test_kernels_are_chosen_by_what_they_declare(changes, kernels):
    assert hwsim.accelerator("int8", changes).datapath.kernels == kernels


def test_a_mode_that_no_kernel_claims_runs_on_the_reference(monkeypatch):
    for kernel in (SmallMatmul, DirectKernel, PairedKernel, TiledKernel, StagedKernel):
        monkeypatch.setattr(kernel, "implements", kernel.implements | {"accumulator.overflow": ()})
        monkeypatch.setattr(kernel, "run", None)
    with pytest.warns(SlowPathWarning, match="no kernel implements accumulator.overflow: wrap"):
        chip = hwsim.accelerator("int8", {"accumulator.bits": 16, "accumulator.overflow": "wrap"})
    assert chip.matmul(np.full((1, 3), 127), np.full((3, 2), 127)).values.tolist() == [[-17149] * 2]


def test_a_kernel_names_the_modes_that_it_implements():
    """But for those of float registers, which the integer kernels never meet."""
    for kernel in (kernel for _, _, kernels in interface._KINDS for kernel in kernels):
        for key in (key for key, values in kernel.implements.items() if values is ANY):
            section, _, name = key.partition(".")
            is_mode = isinstance(getattr(getattr(Spec(), section), name), Enum)
            assert not is_mode or section in ("tree", "fused") or name in ("nan", "flush_c", "tininess"), (kernel, key)


@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_has_a_kernel(preset):
    assert hwsim.accelerator(preset).datapath.slow_path_warning is None


@settings(max_examples=100)
@given(datapaths())
def test_the_property_tests_reach_a_kernel(changes):
    assert StagedKernel in unchecked_chip("int8", changes).datapath.kernels


def test_few_files_ask_for_the_kind_of_datapath():
    question = re.compile(r"\bis_analog\b|\bis_integer\b(?!\(\))|Compute\.ANALOG|(isinstance|type)\(.*[a-z]Datapath\b")
    root = Path(hwsim.__file__).parent
    sources = [*root.rglob("*.py"), *root.glob("formats/*.py"), *root.glob("models/*.py")]
    asking = {path.resolve() for path in sources if question.search(path.read_text("utf-8"))}
    assert 0 < len(asking) <= 10, sorted(asking)
