"""The runtime check: it passes on equal bits, names the first layer that differs, and its remedies work."""

import json
import sys

import numpy as np
import onnx
import pytest
import torch
from brevitas import nn as qnn
from torch import nn

import hwsim
from hwsim.errors import ModelError
from hwsim.frontend.pipeline import simulation
from tests.support import onnx_models, pt2e, torch_ao

X = torch.randn(6, 2, 6, 6, generator=torch.Generator().manual_seed(0))


def small_cnn():
    return nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(32, 4)).eval()


def on(sim, preset, keys=None):
    return simulation(sim.capture, hwsim.accelerator(preset, keys))


def test_a_converted_model_matches_its_preset_and_a_wrong_layer_is_named():
    model = torch_ao.converted_by_fx(small_cnn(), [X], "qnnpack")
    with torch_ao.engine("qnnpack"):
        sim = hwsim.compile(model, "qnnpack", example=X)
        check = hwsim.check_runtime(sim, model, X)
        assert check.matches
        assert not check.unpaired
        assert str(check).endswith(
            "on 6 samples: 1,416 codes are equal and 24 floats agree within 0.0001 of the largest."
        )

        narrow = on(sim, "qnnpack", {"layers.2.accumulator.bits": 14})
        check = hwsim.check_runtime(narrow, model, X)
    ours, theirs = (x.trace(X)["2"].outputs.values for x in (narrow, sim))
    assert (check.first.name, check.first.compared) == ("2", ours.size)
    assert (check.first.different, check.first.largest) == ((ours != theirs).sum(), abs(ours - theirs).max())
    assert (check.reason, check.preset) == ("the accumulator of 2 overflows", "qnnpack")
    assert check.keys == {"layers.2.accumulator.bits": 32}


def test_the_key_that_it_names_removes_the_difference():
    model = pt2e.quantized(small_cnn(), [X], "xnnpack")
    sim = hwsim.compile(model, hwsim.accelerator("fake-quant", {"requantize.rounding": "floor"}), example=X)
    check = hwsim.check_runtime(sim, model, X)
    assert (check.first.name, check.first.largest, check.preset) == ("0", 1, "fake-quant")
    assert check.keys == {"requantize.rounding": "nearest_even"}
    assert hwsim.check_runtime(on(sim, sim.chip, check.keys), model, X).matches


@pytest.mark.filterwarnings("ignore")
def test_a_coarse_bias_in_a_brevitas_model_is_found():
    layers = qnn.QuantIdentity(bit_width=3), qnn.QuantConv2d(2, 8, 3, weight_bit_width=3), qnn.QuantIdentity()
    model = nn.Sequential(*layers)
    model(X)
    check = hwsim.check_runtime(hwsim.compile(model, "int8", example=X), model, X)
    assert (check.runtime, check.first.name, check.preset) == ("Brevitas", "1", "fake-quant")
    assert check.keys == {"bias.position": "output", "requantize.readout_shift": -12}
    assert model.training


def test_the_command_passes_fails_or_says_why_it_did_not_check(hwsim_cli, tmp_path, monkeypatch):
    floats = onnx_models.exported(small_cnn(), {"x": X})
    onnx.save(floats, tmp_path / "float.onnx")
    onnx.save(onnx_models.quantized(floats, [{"x": X.numpy()}], "QDQ"), tmp_path / "int8.onnx")
    np.save(tmp_path / "x.npy", X.numpy())
    monkeypatch.chdir(tmp_path)
    run = "run --check-runtime --data x.npy"

    passed = hwsim_cli(f"{run} int8.onnx --hw onnxruntime --save saved.hwsim")
    assert passed.status == 0
    assert "The simulation matches ONNX Runtime on 6 samples" in passed.out
    failed = hwsim_cli(f"{run} int8.onnx --hw int8 --set requantize.rounding=floor --json")
    found = json.loads(failed.out)["runtime_check"]
    assert (failed.status, found["matches"], found["first"]["name"], found["preset"]) == (1, False, "0", "onnxruntime")

    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for model, cause in [
        ("saved.hwsim", "a saved program"),
        ("float.onnx", "in float"),
        ("int8.onnx", "not installed"),
    ]:
        refused = hwsim_cli(f"{run} {model}")
        assert (refused.status, refused.out) == (2, "")
        assert "the runtime check did not happen" in refused.err
        assert cause in refused.err


def test_a_kernel_that_needs_a_gpu_is_no_pass():
    from torchao.prototype.qat import NVFP4FakeQuantizeConfig
    from torchao.quantization import qat, quantize_

    model, x, config = nn.Sequential(nn.Linear(32, 16)), torch.randn(2, 32), NVFP4FakeQuantizeConfig()
    quantize_(model, qat.QATConfig(activation_config=config, weight_config=config, step="prepare"))
    sim = hwsim.compile(model, "b200-nvfp4", example=x)
    with pytest.raises(ModelError, match="did not happen, since torch cannot run the model here"):
        hwsim.check_runtime(sim, model, x)
