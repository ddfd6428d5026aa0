"""Sizing, on layers whose narrowest width is known."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import hwsim
from hwsim.errors import DataError, HwsimWarning, ModelError, OperandError, SpecError
from hwsim.explore.sizing import size
from hwsim.explore.sizing.targets import Accumulators
from hwsim.frontend.capture import Capture
from hwsim.frontend.pipeline import simulation
from hwsim.models.dataset import Dataset

UNSIGNED = {"inputs.format": "uint8", "inputs.calibration": "minmax"}


def linear(weights):
    layer = nn.Linear(len(weights[0]), len(weights), bias=False)
    layer.weight.data = torch.tensor(weights, dtype=torch.float32)
    return layer


def leading(*counts):
    """Rows of 16 that start with so many ones."""
    return (np.arange(16) < np.array(counts)[:, None]).astype(np.float32)


@pytest.fixture(scope="module")
def counter():
    """Class 1 sums all the ones, at 255·127 each, and class 0 the first 5. A tie goes to class 0."""
    return Capture(nn.Sequential(linear(leading(5, 16).tolist())), [torch.from_numpy(leading(16, 0))])


def counting(counter, overrides=None):
    return simulation(counter, hwsim.accelerator("int8", UNSIGNED | (overrides or {})))


def test_the_accumulator_keeps_the_bit_that_decides(counter):
    # 9 ones need 20 bits. 19 saturate above class 0's 161,925, and 18 below it.
    found = size(counting(counter), Dataset.from_arrays(leading(9, 9, 3, 3), np.array([1, 1, 0, 0])), budget=0)
    (layer,) = found.layers
    assert (layer.given, layer.proven, layer.observed, layer.chosen) == (32, 20, 20, 19)
    assert (found.search.sized, found.held_out.sized, found.holds) == (1, 1, True)


def test_widths_that_fail_on_the_held_out_samples_are_widened(counter):
    # The search sees 4 ones, and 17 bits do. The held-out 9 ones need 19.
    found = size(counting(counter), Dataset.from_arrays(leading(4, 9, 4, 9)), budget=0, metric="agreement")
    assert (found.layers[0].observed, found.layers[0].chosen, found.margin) == (18, 19, 2)
    assert (found.search.sized, found.held_out.sized, found.holds) == (1, 1, True)


def test_the_proven_width_is_the_last_resort(counter):
    found = size(counting(counter), Dataset.from_arrays(leading(1, 9, 1, 9)), budget=0, metric="agreement")
    assert (found.layers[0].observed, found.layers[0].chosen, found.margin, found.held_out.lost) == (16, 20, None, 0)


def test_no_spec_is_written_if_nothing_holds(counter, hwsim_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counting(counter).save("counter.hwsim")
    np.save("ones.npy", leading(1, 9, 2, 8))
    monkeypatch.setattr(Accumulators, "bounds", lambda *_: (12, 12))  # A wrong proof.
    done = hwsim_cli("size counter.hwsim --data ones.npy --out sized.yaml")
    assert (done.status, done.out, (tmp_path / "sized.yaml").exists()) == (1, "", False)
    assert "lose more than the budget" in done.err


def test_a_budget_buys_bits(counter):
    data = Dataset.from_arrays(leading(*[9, 9] + [3] * 6))
    tight, loose = (size(counting(counter), data, budget=points, metric="agreement") for points in (24, 25))
    assert (tight.layers[0].chosen, tight.search.lost, loose.search.lost) == (19, 0, 1)
    assert loose.layers[0].chosen < 19


def test_the_answer_outranks_the_specs_own_rules(counter):
    sim = counting(counter, {"layers.0.accumulator.bits": 30}).on({"layers.kind:linear.accumulator.bits": 17})
    with pytest.warns(HwsimWarning, match="already overflows"):
        found = size(sim, Dataset.from_arrays(leading(9, 9, 3, 3)), budget=0, metric="agreement")
    assert found.spec.for_layer("0", "linear").accumulator.bits == found.layers[0].chosen == 19


def test_adc_bits(counter):
    analog = {"array.compute": "analog", "macro.dac_bits": 1, "macro.cell_bits": 1, "adc.range": "calibrated"}
    sim, data = counting(counter, analog), Dataset.from_arrays(leading(6, 6, 5, 5))
    found = size(sim, data, "adc", 0, metric="agreement")
    (layer,) = found.layers
    # Columns sum from −16 to 16, and here to 6. Over 0 to 16, eight levels tell 5 from 6 and four do not.
    assert (layer.given, layer.proven, layer.observed, layer.chosen) == (8, 6, 3, 3)
    assert sim.on({"adc.bits": 2})(torch.from_numpy(leading(6))).argmax() == 0


def test_precision_goes_to_the_layer_that_needs_it():
    # Any width holds the first layer's weights. Below 5 bits, 0.95 rounds to 1, and the classes tie.
    model = nn.Sequential(linear([[1, 0], [0, 1]]), linear([[0.95, 1], [1, 0.95]]))
    sim = hwsim.compile(model, hwsim.accelerator("int8", UNSIGNED), [torch.eye(2)])
    data = Dataset.from_arrays(np.eye(2, dtype=np.float32)[[0, 0, 1, 1]])
    found = size(sim, data, "precision", 0, metric="agreement")
    assert [layer.chosen for layer in found.layers] == [2, 5]


@pytest.mark.parametrize(
    ("overrides", "arguments", "error", "message"),
    [
        ({}, {"what": "adc"}, SpecError, "no layer has an ADC"),
        ({}, {"what": "acumulator"}, OperandError, "did you mean 'accumulator'"),
        ({}, {"metric": "top1"}, DataError, "needs data with labels"),
        ({}, {"metric": "sqnr"}, OperandError, "size by the metric r2"),
        ({}, {"budget": float("nan")}, OperandError, "from 0 to 100"),
        ({"accumulator.overflow": "error"}, {}, SpecError, "saturate or wrap"),
        ({}, {}, DataError, "at least 2 samples"),
    ],
)
def test_refusals(counter, overrides, arguments, error, message):
    with pytest.raises(error, match=message):
        size(counting(counter, overrides), Dataset.from_arrays(leading(1)), **arguments)


def test_a_saved_program_has_no_weights_to_round_anew(counter):
    with pytest.raises(ModelError, match="float weights"):
        size(hwsim.Simulation(counting(counter).program), Dataset.from_arrays(leading(1, 2)), "precision")


def test_a_baseline_that_does_not_vary_judges_nothing(counter):
    with pytest.raises(DataError, match="do not vary"):
        size(counting(counter), Dataset.from_arrays(leading(3, 3, 3, 3)))


@pytest.mark.parametrize("what", ["accumulator", "precision"])
def test_run_takes_the_spec_and_repeats_its_scores(hwsim_cli, tmp_path, what):
    spec, model = tmp_path / "sized.yaml", "digits-resnet --limit 16 --calibration-limit 8 --json"
    found = json.loads(hwsim_cli(f"size {model} --what {what} --budget 30 --out {spec}").out)
    ran = json.loads(hwsim_cli(f"run {model} --hw {spec}").out)
    assert spec.read_text().startswith("base: int8\nname: int8\nlayers:\n")
    assert ran["spec"] == found["spec"]
    assert ran["simulated"]["top1"] == (found["search"]["sized"] + found["held_out"]["sized"]) / 2
    widths = [x["accumulator_bits"] if what == "accumulator" else int(x["weights_format"][3:]) for x in ran["layers"]]
    assert widths == [layer["chosen"] for layer in found["layers"]]
    assert all(layer["chosen"] < layer["given"] for layer in found["layers"])

    again = hwsim_cli(f"size {model} --out {spec}")
    assert again.status == 2
    assert "give --force" in again.err
