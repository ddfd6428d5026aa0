"""The short spec files that `size --out` and `identify --out` write."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import hwsim
from hwsim.explore.spec_changes import save_changes
from hwsim.spec import load_spec, preset_names


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(spec, hw, program=None):
    """The file's content, once it has loaded as the same spec."""
    save_changes(hwsim.Accelerator(spec), "out.yaml", hw, spec, program)
    assert load_spec("out.yaml") == spec
    return yaml.safe_load(Path("out.yaml").read_text(encoding="utf-8"))


def test_only_the_changed_keys_and_rules_are_written():
    spec = load_spec("int8", {"accumulator.bits": 20, "layers.fc.accumulator.bits": 17})
    expected = {"accumulator": {"bits": 20}, "layers": {"fc": {"accumulator.bits": 17}}}
    assert written(spec, "int8") == {"base": "int8", "name": "int8"} | expected


@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_is_a_base_and_loads_the_same_from_another(preset):
    assert written(load_spec(preset), preset) == {"base": preset, "name": preset}
    written(load_spec(preset), "int8")
    written(load_spec("int8"), preset)


def test_a_key_that_another_resets_is_stated():
    spec = load_spec("int8", {"accumulator.format": "fp32", "accumulator.overflow": "saturate"})
    assert spec.accumulator.overflow == load_spec("int8").accumulator.overflow
    assert written(spec, "int8")["accumulator"]["overflow"] == "saturate"


@pytest.mark.parametrize(("head", "base"), [("Base: TFLite\n", "tflite"), ("", None)])
def test_a_file_passes_on_its_own_base_and_its_keys(head, base):
    Path("npu.yaml").write_text(head + "array: {rows: 3}\n")
    found = written(load_spec("npu.yaml", {"accumulator.bits": 20}), "npu.yaml")
    assert found.pop("base", None) == base
    assert found == {"name": "npu", "array": {"rows": 3}, "accumulator": {"bits": 20}}


def test_a_copy_of_a_preset_gets_it_as_its_base():
    hwsim.accelerator("tflite").save("copy.yaml")
    assert written(load_spec("copy.yaml"), "copy.yaml") == {"base": "tflite", "name": "tflite"}


def test_without_a_file_the_specs_name_gives_the_base():
    Path("npu").write_bytes(b"\0no spec")
    assert written(load_spec("tflite"), None)["base"] == "tflite"
    assert written(load_spec("int8", {"name": "npu"}), None).keys() <= {"name", "description", "evidence"}


def test_long_arrays_go_beside_the_file():
    gains = np.random.default_rng(0).uniform(0.9, 1.1, 4096)
    found = written(load_spec("xnor-sram", {"array.cols": 4096, "columns.gain": gains}), "xnor-sram")
    assert found["base"] == "xnor-sram"
    np.testing.assert_array_equal(np.load(found["columns"]["gain"]), gains)


def test_a_key_that_would_be_refused_as_idle_needs_the_full_listing():
    spec = load_spec("int8").updated({"partial.overflow": "wrap"})
    assert "base" not in written(spec, "int8")


def test_a_rule_that_the_network_would_refuse_needs_the_full_listing():
    spec = load_spec("int8").updated({"layers": {"0": {"accumulator.bits": 20}, "[0]": {"accumulator.bits": 18}}})
    model, samples = torch.nn.Sequential(torch.nn.Linear(4, 2)), [torch.ones(2, 4)]
    program = hwsim.compile(model, hwsim.Accelerator(spec), samples).program
    assert "base" not in written(spec, "int8", program)
    assert hwsim.compile(model, "out.yaml", samples).program.spec == spec
