"""Networks on an analog array: layer rules, repeatable noise, the report, many chips, and exports."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import hwsim
from hwsim.models.chips import Population
from hwsim.models.zoo import load_builtin
from hwsim.verify.comparison import Tolerance, compare
from hwsim.verify.exports import Layout, open_export, write_export
from hwsim.verify.vectors import Workload
from tests.support.networks import compiled, digest
from tests.verify.test_export import Mixed

NOISY = {"array.rows": 8, "array.cols": 8, "macro.cell_bits": 4, "reads.adc_noise": 0.5, "columns.gain_spread": 0.02}


@pytest.fixture(scope="module")
def mixed():
    torch.manual_seed(0)
    x = torch.randn(12, 6, 3, 3) + 0.5
    return compiled(Mixed(), x, NOISY | {"layers.fc.array.compute": "digital"}, "pcm"), x


def test_layers_go_to_the_array_that_the_rules_name(mixed):
    sim, x = mixed
    sim.reset()
    sim(x)
    layers = {layer.name: layer for layer in sim.report().layers}
    analog = {name for name, layer in layers.items() if layer.conversions}
    assert analog == {name for name, layer in layers.items() if layer.kind != "matmul"} - {"fc"}
    conv = layers["conv"]
    assert conv.conversions == 12 * 10 * 10 * 3 * 2 == sim.trace(x)["conv"].adc_codes().size
    assert conv.cycles == 2 * 10 * 3 * 2
    exact = sim.on({"layers.conv.array.compute": "digital"}).trace(x)["conv"].accumulators.astype(float)
    errors = sim.trace(x)["conv"].accumulators - exact
    assert conv.snr_db == pytest.approx(10 * np.log10(np.square(exact).sum() / np.square(errors).sum()))
    assert "ADC" in str(sim.report())
    attention = sim.on({"layers.kind:matmul.array.compute": "analog", "array.cols": 16, "adc.range": "full"})
    assert digest(attention(x[5:], first_sample=5)) == digest(attention(x)[5:]) != digest(sim(x)[5:])


def test_attention_on_the_macros_has_ranges_of_its_own(tmp_path):
    x, rules = torch.randn(12, 6, 3, 3), {"layers.kind:matmul.array.compute": "analog", "macro.effects": False}
    compiled(Mixed(), x, rules, "pcm").save(tmp_path / "p.hwsim")
    sim = hwsim.load(tmp_path / "p.hwsim")
    sim(x)
    assert [layer.snr_db > 30 for layer in sim.report().layers if layer.kind == "matmul"] == [True, True]


class TokensFirst(nn.Linear):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).transpose(0, 1)


class OneSize(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(4, 2, 8))


@pytest.mark.parametrize("kind", [TokensFirst, OneSize])
def test_other_batch_layouts_repeat_too(kind):
    calibration, x = torch.randn(2, 4, 2, 8)
    calibration[1, 0] = calibration[0, 1]
    sim = compiled(kind(8, 3), calibration, {}, "sram-imc")
    assert digest(torch.cat([sim(x[:3]), sim(x[3:], first_sample=3)])) == digest(sim(x))


def test_an_example_is_not_enough_for_calibrated_adcs():
    with pytest.raises(hwsim.HwsimError, match="ranges from typical data"):
        hwsim.compile(nn.Linear(4, 2), hwsim.accelerator("pcm", {"inputs.dynamic": True}), example=torch.zeros(2, 4))


def test_noise_is_keyed_by_seed_layer_and_sample(mixed, tmp_path, use_threads):
    """nn.MultiheadAttention puts its tokens before its samples, so those run one at a time."""
    sim, x = mixed
    whole = sim(x)
    use_threads(1)
    sim.save(tmp_path / "p.hwsim")
    loaded = hwsim.load(tmp_path / "p.hwsim", kernels="portable")
    assert digest(torch.cat([loaded(x[i : i + 5], first_sample=i) for i in (0, 5, 10)])) == digest(whole)
    assert len({digest(sim.on(change)(x)) for change in ({}, {"seed": 1}, {"read_seed": 1})}) == 3
    assert digest(sim(x[:1], first_sample=1)) != digest(whole[:1])


def test_samples_in_one_batch_get_the_draws_that_they_get_alone():
    x = torch.randn(7, 2, 4, 4)
    sim = compiled(nn.Sequential(nn.Conv2d(2, 4, 3), nn.Flatten(2), nn.Linear(4, 3)), x, NOISY, "pcm")
    assert all(node.args[2].is_sample_major for node in sim.program.layers)
    assert digest(torch.cat([sim(x[i : i + 1], first_sample=i) for i in range(7)])) == digest(sim(x))


def test_an_ideal_macro_gives_the_digital_networks_bits(mixed):
    sim, x = mixed
    ideal = sim.on({"macro.effects": False, "adc.bits": 20})
    assert digest(ideal(x)) == digest(sim.on({"array.compute": "digital"})(x))
    with pytest.raises(hwsim.HwsimError, match="compile it again"):
        sim.on({"layers.fc.array.compute": "analog"})(x)


def test_calibrated_ranges_beat_the_full_one_and_stay_put(mixed):
    sim, x = mixed

    def snr(**changes):
        other = sim.on({"macro.effects": False, "adc.bits": 5} | changes)
        other(x)
        return other.report().layers[0].snr_db

    assert snr() > snr(**{"adc.range": "full"}) + 6
    assert sim.trace(x)["conv"].ranged_spec == sim.trace(3 * x[:2])["conv"].ranged_spec


def test_adc_codes_are_traced_and_exported(mixed, hwsim_cli, tmp_path):
    sim, x = mixed
    trace = sim.trace_samples([(2, x[2:3]), (9, x[9:10])])
    layers = [Workload.from_trace(layer) for layer in trace.layers]
    export = write_export(tmp_path / "v", layers, Layout(adc_codes=True, file_types=("hex", "npy")))
    codes, conv = np.load(tmp_path / "v/conv/adc_codes.npy"), trace["conv"]
    assert ("adc_codes" in export.cases[-1].entry.tensors, codes.shape) == (False, (2, 20, 5, 3, 1, 2))
    assert np.array_equal(codes[1, 13, 2], conv.adc_codes()[1, 7, 0, 3])
    steps = json.loads(hwsim_cli(f"trace {tmp_path}/v --layer conv --output 1,7,0,3 --json").out)["conversions"]
    assert [step["code"] for step in steps] == codes[1, 13, 2].ravel().tolist()
    assert [(step["tile"], step["column"]) for step in steps[:3]] == [(6, 4), (6, 5), (7, 4)]
    products = sum(step["ideal"] * step["weight"] for step in steps) + conv.bias[7]
    assert products == sim.on({"array.compute": "digital"}).trace(x[9:10])["conv"].accumulators[0, 7, 0, 3]
    codes[1, 13, 2, 1, 0, 1] += 1
    np.save(tmp_path / "codes.npy", codes)
    [found] = compare(tmp_path / "v", tmp_path / "codes.npy", layers=["conv"], tensor="adc_codes").differences
    assert (found.mismatches, found.first.index) == (1, (1, 7, 0, 3))
    assert "no PEs" in hwsim_cli(f"trace {tmp_path}/v --layer conv --tile 0").err

    case = open_export(tmp_path / "v").cases[0].workload()
    write_export(tmp_path / "again", [case.on(sim.on({"read_seed": 1}).trace(x[:1])["conv"].spec)], Layout("matrices"))
    write_export(tmp_path / "golden", [case], Layout("matrices"))
    assert not compare(tmp_path / "golden", tmp_path / "again").passes
    assert compare(
        tmp_path / "golden", tmp_path / "again", tensor="accumulators", tolerance=Tolerance(snr_db=10)
    ).passes
    assert "hwsim fit" in hwsim_cli(f"identify {tmp_path}/golden {tmp_path}/again").err


def test_accuracy_over_chips(hwsim_cli, digits, tmp_path):
    chip = hwsim.accelerator("xnor-sram", {"columns.offset_spread": 25, "seed": 4})
    sim = hwsim.compile(load_builtin("digits-bnn"), chip, [digits.calibration[:8]])
    sim.save(tmp_path / "p.hwsim")
    np.savez(tmp_path / "d.npz", x=digits.images[:100], y=digits.labels[:100])
    line = f"run {tmp_path}/p.hwsim --data {tmp_path}/d.npz --chips 5 --min-top1 0.8"
    found = json.loads(hwsim_cli(f"{line} --json").out)["chips"]
    own = [
        (sim.on({"seed": seed})(digits.images[:100]).argmax(1) == digits.labels[:100]).sum().item() / 100
        for seed in range(4, 9)
    ]
    assert (found["top1"], found["yield"]) == (own, np.mean(np.array(own) >= 0.8))
    assert len(set(own)) > 2
    assert found["interval"][0] == pytest.approx(np.mean(own) - 2.776445 * np.std(own, ddof=1) / 5**0.5)
    assert "Over 5 chips" in hwsim_cli(line).out
    assert "all chips are the same" in hwsim_cli(f"{line} --set array.compute=digital").err
    assert Population([], [1] * 10, 0.5).yield_interval == pytest.approx((0.025**0.1, 1))
