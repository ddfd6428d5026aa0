"""Models that torchao has already quantized."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization.pt2e import qat_utils

import hwsim
from hwsim.models.zoo import load_builtin
from tests.support.networks import relative_error
from tests.support.pt2e import FINE_BIAS, differences, prepared, quantized, with_integer_biases


def resnet(digits, quantizer, **options):
    model = load_builtin("digits-resnet").train(bool(options.get("is_qat")))
    return quantized(model, digits.calibration.split(32), quantizer, **options)


@pytest.fixture(autouse=True)
def only_conv2d_patterns(monkeypatch):
    """For QAT, torchao exports dozens of patterns for each of four kinds of convolution. These models have one kind."""

    def for_conv2d(helper):
        return lambda graph, conv, *rest, **named: helper(graph, conv, *rest, **named) if conv is F.conv2d else graph

    for name in ("_fuse_conv_bn_qat_helper", "_fold_conv_bn_qat_helper"):
        monkeypatch.setattr(qat_utils, name, for_conv2d(getattr(qat_utils, name)))


@pytest.fixture(scope="module")
def x86_resnet(digits):
    return resnet(digits, "x86")


@pytest.mark.parametrize(
    ("quantizer", "options"),
    [
        ("x86", {}),
        ("x86", {"is_qat": True}),
        ("xnnpack", {"is_per_channel": True}),
    ],
)
def test_each_layer_is_within_one_code_of_torchs(quantizer, options, digits):
    model = resnet(digits, quantizer, **options)
    sim = hwsim.compile(model, "int8", example=torch.zeros(1, 1, 8, 8))
    found, logits = differences(model, sim, digits.images)
    assert len(found) >= 10
    assert max(layer.largest for layer in found) <= 1
    assert sum(layer.differing for layer in found) < 0.001 * sum(layer.outputs for layer in found)
    assert relative_error(sim(digits.images), logits) < 1e-3
    assert not sim.report().float_ops
    found, _ = differences(with_integer_biases(model), sim, digits.images)
    assert max(layer.differing / layer.outputs for layer in found) < 0.001


def test_a_finer_bias_follows_torch_even_with_one_weight_scale(digits):
    model = resnet(digits, "xnnpack")
    sim = hwsim.compile(model, hwsim.accelerator("int8", FINE_BIAS), example=digits.images[:2])
    found, _ = differences(model, sim, digits.images)
    assert max(layer.differing / layer.outputs for layer in found) < 0.001


def test_weight_codes_and_scales_are_kept(x86_resnet, digits):
    sim = hwsim.compile(x86_resnet, "int8", [100 * digits.calibration])
    trace, state = sim.trace(digits.images[:2]), x86_resnet.state_dict()
    theirs = [node for node in x86_resnet.graph.nodes if "dequantize_per_channel" in str(node.target)]
    assert len(theirs) == len(sim.report().layers) == 10
    for node, layer in zip(theirs, sim.report().layers, strict=True):
        weights = trace[layer.name].weights
        np.testing.assert_array_equal(
            weights.values.T if layer.kind == "linear" else weights.values, state[node.args[0].target]
        )
        np.testing.assert_array_equal(weights.scale.ravel(), state[node.args[1].target])
    assert "layer1.0.conv1" in trace


def test_unsigned_and_signed_ports_give_the_same(x86_resnet, digits):
    x = digits.images[:16]
    signed, unsigned = (
        hwsim.compile(x86_resnet, hwsim.accelerator("int8", {"inputs.format": name}), example=x)
        for name in ("int8", "uint8")
    )
    assert torch.equal(signed(x), unsigned(x))


def test_a_model_exported_with_one_sample(digits):
    model = quantized(load_builtin("digits-resnet"), digits.calibration[:20].split(1), "x86", free_batch=False)
    x = digits.images[:5]
    expected = torch.cat([model(image) for image in x.split(1)])
    assert relative_error(hwsim.compile(model, "int8", example=x)(x), expected) < 0.02


def test_dynamic_quantization():
    x = torch.randn(4, 16)
    model = quantized(nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)), [x], "x86", is_dynamic=True)
    assert relative_error(hwsim.compile(model, "int8", example=x)(x)[:1], model(x[:1])) < 1e-5


def test_layers_that_the_flow_left_in_float_need_calibration(digits):
    model = quantized(load_builtin("digits-vit"), digits.calibration.split(32), "x86")
    with pytest.raises(hwsim.HwsimError, match=r"layer blocks\.0\.attn\.scores has no scale.*calibration="):
        hwsim.compile(model, "int8", example=digits.images[:2])
    sim = hwsim.compile(model, "int8", [digits.calibration])
    assert relative_error(sim(digits.images), model(digits.images)) < 0.05


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("int8", {"weights.format": "int4"}, "layer conv1 has weight codes from .* weights.format is int4"),
        (
            "int8",
            {"inputs.format": "int6"},
            "layer conv1 takes codes from 0 to 255, but inputs.format is int6",
        ),
        ("int8", {"weights.granularity": 16}, "layer conv1 .* weights.granularity asks for groups of 16"),
        ("mxfp8", {"inputs.format": "int8"}, "layer conv1 .* weights.format is mxfp8_e4m3"),
        ("int8", {"weights.granularity": "tensor"}, "layer conv1 .* weights.granularity is tensor"),
        ("nvdla", {}, "layer conv1 needs a zero point .* zero_points is unsupported"),
    ],
)
def test_what_the_accelerator_lacks_is_named(x86_resnet, preset, overrides, message):
    with pytest.raises(hwsim.HwsimError, match=message):
        hwsim.compile(x86_resnet, hwsim.accelerator(preset, overrides), example=torch.zeros(2, 1, 8, 8))


def test_an_unconverted_model_is_refused():
    x = torch.randn(2, 8)
    with pytest.raises(hwsim.HwsimError, match="convert_pt2e"):
        hwsim.compile(prepared(nn.Sequential(nn.Linear(8, 8)), [x], "x86"), "int8", example=x)
