"""Whole networks on float, block and custom-format datapaths."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import hwsim
from hwsim.formats import multipliers, registry
from hwsim.models.zoo import load_builtin
from tests.support import ROOT

EXAMPLE = ROOT / "examples/my6.py"


def both(name):
    return {"inputs.format": name, "weights.format": name}


class Mixed(nn.Module):
    """Ordinary, grouped and depthwise convolutions, a residual sum, attention and a head."""

    def __init__(self):
        super().__init__()
        self.stem, self.grouped = nn.Conv2d(3, 12, 2, 2), nn.Conv2d(12, 12, 1, groups=2)
        self.depthwise, self.head = nn.Conv2d(12, 12, 3, padding=1, groups=12), nn.Linear(12, 5)

    def forward(self, x):
        x = self.stem(x).relu()
        tokens = (x + self.depthwise(self.grouped(x))).flatten(2).transpose(1, 2)
        return self.head((tokens @ tokens.transpose(1, 2)).softmax(-1) @ tokens).mean(1)


DATAPATHS = {
    "fp16": ("fp16", {}, 50),
    "stochastic bf16 sums": ("fp16", {"accumulator.format": "bf16", "accumulator.rounding": "stochastic"}, 30),
    "bf16 outputs": ("a100-bf16", {"outputs.format": "bf16"}, 35),
    "fp8, promoted": ("h100-fp8", {"partial.format": "fp32", "partial.terms": 8, "outputs.format": "mxfp8"}, 18),
    "fp8 by token": ("ada-fp8", {"inputs.dynamic": True, "inputs.granularity": "token"}, 20),
    "fp8 into fp16": ("fp16", {**both("fp8_e4m3"), "inputs.headroom": 16, "weights.headroom": 16}, 18),
    "mxfp8": ("mxfp8", {}, 18),
    "nvfp4": ("mxfp8", {**both("nvfp4"), "bias.position": "first"}, 10),
    "dynamic nvfp4": ("mxfp8", {**both("nvfp4"), "inputs.dynamic": True}, 10),
    "int4 groups": ("fp16", {"weights.format": "int4", "weights.granularity": 4}, 18),
    "int8 groups": ("int8", {"inputs.granularity": 4, "inputs.dynamic": True, "accumulator.format": "fp32"}, 30),
    "mx weights on int8": ("int8", {"weights.format": "mxfp6"}, 20),
    "posit quire": ("fp16", {**both("posit8_2"), "accumulator.format": "quire"}, 25),
    "logarithmic on int8": ("int8", {"weights.format": "log8_3"}, 25),
    "plug-in": ("int8", both("my6"), 18),
    "plug-in blocks": ("mxfp8", both("my6_blocks"), 20),
    "mitchell": ("int8", {"product.multiplier": "mitchell", "inputs.symmetric": True}, 15),
    "by layer": ("int8", {"layers": {"head": {**both("fp16"), "accumulator.format": "fp32"}}}, 30),
}


@pytest.fixture(scope="module")
def mixed():
    torch.manual_seed(0)
    x = torch.randn(16, 3, 4, 4)
    model = Mixed().eval()
    return torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module(), x


@pytest.mark.parametrize("name", DATAPATHS)
def test_follows_float_and_gives_the_same_bits_however_it_is_run(name, mixed, tmp_path):
    (preset, overrides, least_db), (model, x) = DATAPATHS[name], mixed
    hwsim.load_plugin(EXAMPLE)
    sim = hwsim.compile(model, hwsim.accelerator(preset, overrides), [x])
    found, expected = sim(x), model(x).detach()
    assert 10 * torch.log10(expected.square().sum() / (found - expected).square().sum()) > least_db
    assert torch.equal(sim.using("reference")(x[:2]), found[:2])
    assert torch.equal(sim(x[3:4], first_sample=3), found[3:4])
    assert json.dumps(sim.report().to_dict(), allow_nan=False)

    layer = sim.trace(x[:3])["head"]
    if not layer.spec.is_integer and "stochastic" not in name:
        start = None if layer.bias.dtype == np.float32 else layer.bias
        again = hwsim.accelerator(layer.spec).matmul(layer.inputs, layer.weights, start)
        np.testing.assert_array_equal(again.registers, layer.accumulators)

    sim.save(tmp_path / "program.hwsim")
    registry._registered.clear()
    assert torch.equal(hwsim.load(tmp_path / "program.hwsim")(x), found)


class Quirky(hwsim.Format):
    name, bits = "quirky", 5

    def decode(self, codes):
        return np.sinh((codes - 16) / 6)

    def encode(self, x):
        return np.clip(np.rint(np.arcsinh(x) * 6) + 16, 0, 31)

    def scale_for(self, amax):
        return amax / 6


def test_a_saved_program_needs_no_plug_in_even_for_its_own_rounding_or_multiplier(mixed, tmp_path):
    model, x = mixed
    hwsim.register_multiplier(lambda a, b: np.sinh((a - 16) / 6) * np.round(np.sinh((b - 16) / 6), 1), "coarse")
    for overrides in ({}, {"layers.head.product.multiplier": "coarse"}):
        sim = hwsim.compile(model, hwsim.accelerator("int8", both(Quirky()) | overrides), [x])
        sim.save(tmp_path / "program.hwsim")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(multipliers, "_registered", {})
            assert torch.equal(hwsim.load(tmp_path / "program.hwsim")(x), sim(x))
    dynamic = hwsim.compile(model, hwsim.accelerator("int8", {"inputs.format": Quirky(), "inputs.dynamic": True}), [x])
    with pytest.raises(hwsim.HwsimError, match="calls the scale rule of quirky as it runs"):
        dynamic.save(tmp_path / "program.hwsim")


@pytest.mark.parametrize("preset", ["v100-fp16", "b200-tf32", "h100-fp8"])
def test_a_transformer_keeps_its_accuracy(preset, digits):
    sim = hwsim.compile(load_builtin("digits-vit"), preset, [digits.calibration])
    assert (sim(digits.images[:100]).argmax(1) == digits.labels[:100]).sum() >= 95


@pytest.mark.filterwarnings("ignore:.*biases do not fit")
def test_scales_that_would_overflow_a_narrow_float_are_warned_of(mixed):
    with pytest.warns(hwsim.HwsimWarning, match="scaled products reach 200704, and the fp16 accumulator .*headroom"):
        hwsim.compile(mixed[0], hwsim.accelerator("fp16", both("fp8_e4m3")), [mixed[1]])


def test_the_report_counts_overflows_underflows_and_nans(digits):
    sim = hwsim.compile(load_builtin("digits-resnet"), "fp16", example=digits.images[:2])
    sim(digits.images[:20])
    assert (sim.report().overflows, sim.report().nans) == (0, 0)
    narrow = sim.on({"accumulator.format": "e2m8b3_ieee"})
    assert narrow(digits.images[:20]).isnan().any()
    report = narrow.report()
    assert min(report.overflows, report.underflows, report.nans) > 0
    assert "NaNs" in str(report)
    with pytest.raises(hwsim.HwsimError, match="compile the model again"):
        sim.on({"weights.format": "bf16"})


@pytest.mark.parametrize("options", [f"--plugin {EXAMPLE} --set weights.format=my6", "--hw mxfp8", "--hw npu.yaml"])
def test_the_command_line(hwsim_cli, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("npu.yaml").write_text(
        "base: fp16\nformats: {lut: [-1, -.55, -.3, -.1, .1, .3, .55, 1]}\nweights: {format: lut, calibration: mse}"
    )
    document = json.loads(hwsim_cli(f"run digits-resnet --limit 100 --json {options}").out)
    assert document["simulated"]["top1"] >= 0.95
    assert {"overflows", "underflows", "nans"} <= document["layers"][0].keys()
