"""Models that torch.ao has quantized, or still fake-quantizes."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn import quantized as nnq
from torch.ao.quantization import quantize_fx
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torch.nn import functional

import hwsim
from hwsim.frontend.calls import ModelCall
from hwsim.frontend.export import ImageSizes, export
from hwsim.frontend.folding import simplify
from hwsim.frontend.importers.ao import from_torch_ao
from hwsim.frontend.network import Network
from hwsim.frontend.quantizers import dequantize_per_tensor, on_grid
from hwsim.models.zoo import load_builtin
from tests.support import pt2e
from tests.support.networks import relative_error
from tests.support.torch_ao import (
    calibrated,
    changed_weights,
    converted_by_fx,
    converted_eagerly,
    engine,
    followed,
    qat_config,
    trained_by_fx,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def stubbed(*layers):
    return nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub())


def test_a_resnet_gives_qnnpacks_own_codes(digits):
    model = converted_by_fx(load_builtin("digits-resnet"), digits.calibration.split(32), "qnnpack")
    sim = hwsim.compile(model, "qnnpack", example=digits.images[:2])
    with engine("qnnpack"):
        assert torch.equal(sim(digits.images), model(digits.images))
    trace = sim.trace(digits.images[:1])
    assert len(sim.report().layers) == 10
    for layer in sim.report().layers:
        ours, theirs = trace[layer.name].weights, model.get_submodule(layer.name).weight()
        np.testing.assert_array_equal(ours.values.T if layer.kind == "linear" else ours.values, theirs.int_repr())
        assert ours.scale == theirs.q_scale()
    assert not sim.report().float_ops


class Branches(nn.Module):
    """Each result is one operation on the quantized input, and is returned as a quantized tensor."""

    def __init__(self):
        super().__init__()
        self.quantize, self.quantize_other = ao.QuantStub(), ao.QuantStub()
        self.layers = nn.ModuleDict(
            {
                "conv": nn.Conv2d(4, 6, 3, 2, 2, 2, groups=2),
                "conv_relu": nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU()),
                "transposed": nn.ConvTranspose2d(4, 3, 3, 2, 1, 1),
                "conv1d": nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 4, 3, 2, 1)),
                "linear": nn.Linear(8, 5),
                "batch_norm": nn.BatchNorm2d(4),
                "layer_norm": nn.LayerNorm(8),
                "group_norm": nn.GroupNorm(2, 4),
                "hardswish": nn.Hardswish(),
                "leaky_relu": nn.LeakyReLU(0.13),
                "elu": nn.ELU(0.7),
                "sigmoid": nn.Sigmoid(),
                "tanh": nn.Tanh(),
                "hardsigmoid": nn.Hardsigmoid(),
                "average": nn.AvgPool2d(3),
                "max": nn.MaxPool2d(2),
                "nearest": nn.Upsample(scale_factor=2),
            }
        )
        self.layers["batch_norm"].weight.data = torch.tensor([1.5, -0.5, 0.2, -2])
        ao.fuse_modules(self.layers["conv_relu"].eval(), ["0", "1"], inplace=True)
        self.joins = nn.ModuleDict(
            {name: nnq.FloatFunctional() for name in ("add", "add_relu", "mul", "cat", "number")}
        )

    def forward(self, images):
        x, y = self.quantize(images), self.quantize_other(images.flip(1) * 1.7 + 1)
        results = {name: layer(x) for name, layer in self.layers.items()}
        results |= {name: getattr(self.joins[name], name)(x, y) for name in ("add", "add_relu", "mul")}
        results["cat"] = self.joins["cat"].cat([x, y], 1)
        results["negated"] = self.joins["number"].mul_scalar(x, -0.3)
        results["moved"] = self.joins["number"].add_scalar(x, 0.9)
        results["stretched"] = self.joins["number"].add_scalar(x, 19.0)
        results["in_place"] = x.clone()
        functional.hardtanh(results["in_place"], -0.71, 0.52, inplace=True)
        return results


def test_each_operation_lands_on_torchs_codes():
    x = noise(16, 4, 8, 8)
    model = converted_eagerly(Branches(), [x], "qnnpack")
    sim = hwsim.compile(model, "fake-quant", example=x)
    with engine("qnnpack"):
        expected = model(x)
    shares = {}
    for name, ours in sim(x).items():
        distance = (ours - expected[name].dequantize()).abs() / expected[name].q_scale()
        assert torch.allclose(distance, distance.round(), atol=1e-3), name
        assert distance.max() < 1.5, name
        shares[name] = float((distance > 0.5).float().mean())
    assert max(shares.values()) < 0.02, shares
    names = ["layers.conv", "layers.conv_relu.0", "layers.transposed", "layers.conv1d.1", "layers.linear"]
    assert [layer.name for layer in sim.report().layers] == names


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.weight = nn.Linear(8, 8), nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        y = functional.linear(self.first(x).relu(), self.weight)
        return torch.cat([y * x, y + x], 1)


@pytest.mark.parametrize("convert", [quantize_fx.convert_fx, quantize_fx.convert_to_reference_fx])
def test_functional_layers_by_fx(convert):
    x = noise(64, 8)
    model = converted_by_fx(Functional(), [x], "x86", convert)
    sim = hwsim.compile(model, "fake-quant", example=x)
    assert (sim(x) != model(x)).float().mean() < 0.01
    assert len(sim.report().layers) == 2


@pytest.mark.parametrize("backend", ["x86", "qnnpack"])
def test_dynamic_layers_and_embeddings(backend):
    ids = torch.arange(12).reshape(2, 6)
    model = nn.Sequential(nn.Embedding(12, 16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    configs = {nn.Embedding: ao.float_qparams_weight_only_qconfig, nn.Linear: ao.default_dynamic_qconfig}
    with engine(backend):
        model = ao.quantize_dynamic(model, configs)
        expected = model(ids[:1])
    assert relative_error(hwsim.compile(model, "int8", example=ids)(ids)[:1], expected) < 1e-5


def assert_follows(model, sim, x):
    found, weights = followed(model, sim, x)
    assert len(found) > len(sim.report().layers)
    assert not changed_weights(sim, x, weights)
    assert max(layer.largest for layer in found) <= 1
    return found


def test_a_four_bit_resnet_after_training(digits):
    model = load_builtin("digits-resnet")
    model = trained_by_fx(model, qat_config(4), digits.calibration, model(digits.calibration).argmax(1), 3).train()
    before = copy.deepcopy(model.state_dict())
    chip = hwsim.accelerator("fake-quant", {"inputs.format": "uint4", "weights.format": "int4"})
    sim = hwsim.compile(model, chip, example=100 * digits.images[:2])
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(module.training for module in model.modules())
    found = assert_follows(model.eval(), sim, digits.images[:128])
    assert max(layer.differing / layer.outputs for layer in found) < 0.001
    assert not sim.report().float_ops


@pytest.mark.parametrize("quantizer", [ao.FusedMovingAvgObsFakeQuantize, _LearnableFakeQuantize])
def test_eager_training_with_fused_and_unfused_batch_norms(quantizer):
    x = noise(32, 3, 8, 8)
    model = stubbed(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    model[2].weight.data = model[5].weight.data = torch.tensor([1.5, -0.5, 0.2, -2])
    model.qconfig = qat_config(8, quantizer)
    if quantizer is _LearnableFakeQuantize:
        model.qconfig = model.qconfig._replace(weight=model.qconfig.weight.with_args(channel_len=4))
    model = calibrated(ao.prepare_qat(ao.fuse_modules_qat(model, ["1", "2", "3"])), [x, x]).eval()
    sim = hwsim.compile(model, "fake-quant", example=x)
    assert max(layer.differing / layer.outputs for layer in assert_follows(model, sim, x)) < 0.001


def test_an_average_without_a_quantizer_keeps_its_inputs_scale():
    x = noise(64, 3, 3, 3)
    model = stubbed(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4))
    model.qconfig = qat_config(8)
    model = calibrated(ao.prepare_qat(model), [x]).eval()
    sim = hwsim.compile(model, "fake-quant", example=x)
    with engine("x86"):
        assert (sim(x) != ao.convert(model)(x)).float().mean() < 0.01
    assert any("3: its input is an average" in note for note in sim.program.notes)


def test_a_pt2e_model_prepared_for_training():
    x = noise(64, 8)
    model = pt2e.prepared(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), [x], "xnnpack", is_qat=True)
    sim = hwsim.compile(model, "fake-quant", example=x)
    assert (sim(x) != model(x)).float().mean() < 0.01
    assert [layer.name for layer in sim.report().layers] == ["0", "2"]


def test_a_weight_near_a_tie_rounds_as_in_torch():
    quantizer = ao.FakeQuantize(observer=ao.MinMaxObserver, quant_min=-128, quant_max=127, dtype=torch.qint8)
    quantizer.disable_observer()
    quantizer.scale.fill_(0.0123)
    ties = (torch.arange(-128, 127) + 0.5) * quantizer.scale
    assert not torch.equal((ties / quantizer.scale).round() * quantizer.scale, quantizer(ties))
    assert torch.equal(from_torch_ao(quantizer)(ties), quantizer(ties))


class Handmade(nn.Module):
    """As the other importers write a model: an integer bias, and a BatchNorm with no quantizer before it."""

    def __init__(self, gain):
        super().__init__()
        self.register_buffer("codes", torch.randint(-127, 128, (8, 4), dtype=torch.int8))
        self.register_buffer("bias_codes", torch.tensor([301, -7, 0, 1234], dtype=torch.int32))
        self.norm, self.gain = nn.BatchNorm1d(4).eval(), gain
        self.norm.weight.data, self.norm.bias.data = gain * torch.tensor([1.3, -0.7, 0.01, -2.1]), gain * noise(4)

    def forward(self, x):
        y = on_grid(x, 2**-5, 0, -128, 127) @ dequantize_per_tensor(self.codes, 2**-8, 0)
        return on_grid(self.norm(y + dequantize_per_tensor(self.bias_codes, 2**-13, 0)), 0.03 * self.gain, 0, -128, 127)


@pytest.mark.parametrize("gain", [1e-5, 30])
def test_an_unfolded_batch_norm_needs_no_calibration(gain):
    model, x = Handmade(gain), noise(4096, 8)
    assert (hwsim.compile(model, "int8", example=x[:2])(x) != model(x)).float().mean() < 0.001


def test_folding_keeps_a_bias_s_codes():
    model = Handmade(1)
    network = Network.of(export(model, ModelCall((noise(2, 8),), {}), ImageSizes.FIXED)[0])
    simplify(network)
    (layer,) = network.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    assert torch.equal(network.codes[layer.args[2]][0], model.bias_codes)


def one_layer(bits=8, batches=None):
    model = stubbed(nn.Linear(8, 8))
    model.qconfig = qat_config(8)
    wide = ao.FakeQuantize.with_args(quant_min=0, quant_max=(1 << bits) - 1, dtype=torch.qint32)
    model.qconfig = model.qconfig._replace(activation=wide)
    return calibrated(ao.prepare_qat(model), [noise(8, 8)] if batches is None else batches)


def converted(*layers):
    return converted_eagerly(stubbed(*layers), [noise(8, 8)], "x86")


def observed():
    model = stubbed(nn.Linear(8, 8))
    model.qconfig = ao.default_qconfig
    return ao.prepare(model)


@pytest.mark.parametrize(
    ("build", "overrides", "message"),
    [
        (lambda: one_layer(9), {}, "layer 1 takes codes from 0 to 511, but inputs.format is int8"),
        (
            lambda: converted(nn.Linear(8, 8)),
            {"zero_points": "unsupported", "inputs.symmetric": True},
            "layer 1 .* zero_points is unsupported",
        ),
        (lambda: converted(nn.Linear(8, 8)), {"weights.granularity": "tensor"}, "layer 1 .* weights.granularity is"),
        (lambda: one_layer(batches=[]), {}, "^the fake-quantizer 0.activation_post_process has seen no data"),
        (lambda: one_layer().apply(ao.disable_fake_quant), {}, "layer 1 has no scale of its own .* calibration="),
        (observed, {}, "0.activation_post_process is an observer.*convert_fx"),
        (lambda: converted(nn.SiLU().eval()), {}, "^silu in 1 takes a quantized tensor"),
        (
            lambda: ao.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)), dtype=torch.float16),
            {},
            "^quantized.linear_dynamic_fp16 in 0 is a quantized operation that hwsim does not import",
        ),
        (
            lambda: ao.quantize_dynamic(nn.Sequential(nn.GRUCell(8, 8))),
            {},
            "^quantized.quantized_gru_cell_dynamic in 0",
        ),
    ],
)
def test_what_cannot_be_imported_is_named(build, overrides, message):
    with pytest.raises(hwsim.HwsimError, match=message) as caught:
        hwsim.compile(build(), hwsim.accelerator("int8", overrides), example=noise(2, 8))
    assert "\n" not in str(caught.value)


def test_other_models_are_handed_back():
    model = stubbed(nn.Linear(8, 8), nnq.FloatFunctional())
    assert from_torch_ao(model) is model
